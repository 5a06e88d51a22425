package e2e

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// issueCertificate writes a new self-signed certificate for 127.0.0.1, and returns it.
func issueCertificate(t *testing.T, certFile, keyFile string) tls.Certificate {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, publicKey, privateKey)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(privateKey)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
	require.NoError(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
	require.NoError(t, err)
	return certificate
}

// newConnectProxyHandler returns an HTTP CONNECT proxy that requires a password and connects only to target.
func newConnectProxyHandler(target *httptest.Server) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Proxy-Authorization") != "Basic dXNlcjpjYW5hcnk=" || r.Host != target.Listener.Addr().String() {
			http.Error(w, "refused: "+r.Header.Get("Proxy-Authorization"), http.StatusForbidden)
			return
		}
		targetConn, err := net.Dial("tcp", r.Host)
		if err != nil {
			panic(err)
		}
		clientConn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = io.WriteString(clientConn, "HTTP/1.1 200 Connection established\r\n\r\n")
		go func() { _, _ = io.Copy(targetConn, clientConn); _ = targetConn.Close() }()
		_, _ = io.Copy(clientConn, targetConn)
		_ = clientConn.Close()
	}
}

func TestTLSProxyAndPrivateCA(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	certFile, keyFile, caFile := filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem"), filepath.Join(dir, "ca.pem")
	serverCertificate := issueCertificate(t, certFile, keyFile)
	wiki := newFakeUpstream(t, sequenceHandlers(respondWithJSON(http.StatusOK, `{}`), dropConnection))
	t.Cleanup(wiki.Close)
	wiki.Server = httptest.NewUnstartedServer(wiki.Config.Handler)
	wiki.TLS = &tls.Config{Certificates: []tls.Certificate{issueCertificate(t, caFile, filepath.Join(dir, "ca-key.pem"))}}
	wiki.StartTLS()
	proxy := newFakeUpstream(t, newConnectProxyHandler(wiki.Server))

	requireCommandError(t, "must be given together", nil, "serve", "--data", dir, "--listen", "127.0.0.1:0", "--tls-cert", certFile)
	requireCommandError(t, "contains no PEM certificate", nil, "serve", "--data", dir, "--listen", "127.0.0.1:0", "--upstream-ca", keyFile)
	s := newServer(createDatabaseDir(t), "--tls-cert", certFile, "--tls-key", keyFile, "--upstream-ca", caFile)
	s.Env = []string{"TOOLGATE_PROXY=" + strings.Replace(proxy.URL, "//", "//user:canary@", 1)}
	s.start(t)
	httpsURL, err := url.Parse(s.URL)
	require.NoError(t, err)
	require.Equal(t, "https", httpsURL.Scheme)

	// The test client does not trust the self-signed certificate, so it connects through a reverse proxy that does.
	roots := x509.NewCertPool()
	roots.AddCert(serverCertificate.Leaf)
	reverseProxy := httputil.NewSingleHostReverseProxy(httpsURL)
	reverseProxy.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}
	s.URL = newFakeUpstream(t, reverseProxy.ServeHTTP).URL
	c := s.createCompany(t)
	c.allowAllTools()
	c.connectHTTP("wiki", wiki, "")
	agent := c.createAgent()

	agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")).requireField("status", "succeeded")
	agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")).requireField("error.code", "outcome_unknown")
	assert.Len(t, wiki.listRequests(), 2, "a dropped request is not resent through the proxy")
	require.NotEmpty(t, proxy.listRequests())
	for _, request := range proxy.listRequests() {
		assert.Equal(t, http.MethodConnect, request.Method)
		assert.NotContains(t, fmt.Sprint(request), wiki.key)
	}
	assert.Empty(t, wiki.listRequests()[0].Header.Get("Proxy-Authorization"))

	blockedUpstream := newFakeUpstream(t, nil)
	c.connectHTTP("barred", blockedUpstream, "")
	failure := agent.waitForResult(agent.invoke("barred.write", blockedUpstream.formatWrite(`{}`)).requireAccepted("allow")).requireField("error.retryable", "true")
	assert.Contains(t, failure.requireString("error.message"), "the proxy returned HTTP 403")
	assert.NotContains(t, failure.String(), "dXNlcjpjYW5hcnk")
	assert.Empty(t, blockedUpstream.listRequests())
	assert.NotContains(t, s.ReadLog(), "canary")

	issueCertificate(t, certFile, keyFile)
	waitUntil(t, "the renewed certificate was served", func() bool {
		_, err := runCommand(t, []string{"SSL_CERT_FILE=" + certFile}, "health", "--url", httpsURL.String())
		return err == nil
	})
}
