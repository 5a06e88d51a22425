package egress

import (
	"bufio"
	"context"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type dialFunc func(address string) net.Conn

func (f dialFunc) DialContext(_ context.Context, _, address string) (net.Conn, error) {
	return f(address), nil
}

func lookupFakeHost(_ context.Context, _, host string) (addrs []netip.Addr, err error) {
	addrsByHost := map[string]string{
		"public.example": "203.0.113.7", "private.example": "10.1.0.1", "other.example": "10.2.0.1",
		"mixed.example": "203.0.113.7 10.2.0.1", "metadata.example": "169.254.169.254", "localhost": "127.0.0.1",
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{addr}, nil
	}
	for text := range strings.FieldsSeq(addrsByHost[host]) {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	if addrs == nil {
		return nil, &net.DNSError{IsNotFound: true}
	}
	return addrs, nil
}

// resolveRoute returns how address would be reached. It uses fake dialers, and opens no socket.
func resolveRoute(t *testing.T, proxy *Proxy, encrypted bool, address string) (route string) {
	rules := Rules{Proxy: proxy, AllowPrivate: mustParsePrefixes("10.1.0.0/16", "127.0.0.0/8"), InternalServices: []netip.AddrPort{netip.MustParseAddrPort("10.1.0.1:5432")}}
	d := newProxyDialer(rules, encrypted)
	d.lookup = lookupFakeHost
	d.direct = dialFunc(func(address string) net.Conn { route = "direct " + address; return nil })
	d.proxyHostDialer = dialFunc(func(string) net.Conn {
		clientConn, serverConn := net.Pipe()
		go func() {
			request, err := http.ReadRequest(bufio.NewReader(serverConn))
			assert.NoError(t, err)
			route = request.Method + " " + request.RequestURI
			_, _ = io.WriteString(serverConn, "HTTP/1.1 200 OK\r\n\r\n")
		}()
		return clientConn
	})
	_, err := d.DialContext(t.Context(), "tcp", address)
	if _, isDenied := errors.AsType[*Error](err); isDenied {
		return route + "denied"
	} else if err != nil {
		return route + "unresolved"
	}
	return route
}

func TestProxyDialerAppliesAddressRules(t *testing.T) {
	direct := []string{".Corp.example", " 10.1.9.0/24", "10.1.8.8"}
	byAddress, err := NewProxy("http://proxy.example:3128", direct, false)
	require.NoError(t, err)
	connectsByName, err := NewProxy("http://proxy.example:3128", direct, true)
	require.NoError(t, err)
	for address, expected := range map[string][2]string{
		"public.example:443":    {"CONNECT 203.0.113.7:443", "CONNECT public.example:443"},
		"private.example:443":   {"CONNECT 10.1.0.1:443", "CONNECT private.example:443"},
		"[2001:db8::1]:443":     {"CONNECT [2001:db8::1]:443", "CONNECT [2001:db8::1]:443"},
		"other.example:443":     {"denied", "denied"},
		"mixed.example:443":     {"denied", "denied"},
		"metadata.example:443":  {"denied", "denied"},
		"169.254.169.254:443":   {"denied", "denied"},
		"private.example:5432":  {"denied", "denied"},
		"localhost:443":         {"direct 127.0.0.1:443", "direct 127.0.0.1:443"},
		"10.1.9.1:443":          {"direct 10.1.9.1:443", "direct 10.1.9.1:443"},
		"10.1.8.8:443":          {"direct 10.1.8.8:443", "direct 10.1.8.8:443"},
		"wiki.corp.example:443": {"direct wiki.corp.example:443", "direct wiki.corp.example:443"},
		"notcorp.example:443":   {"unresolved", "CONNECT notcorp.example:443"},
		"intranet:443":          {"unresolved", "unresolved"},
		"0x7f.1:443":            {"unresolved", "unresolved"},
		"a.localhost.:443":      {"unresolved", "unresolved"},
		"a.b.internal:443":      {"unresolved", "unresolved"},
	} {
		assert.Equal(t, expected, [2]string{resolveRoute(t, byAddress, true, address), resolveRoute(t, connectsByName, true, address)}, address)
	}
	assert.Equal(t, "denied", resolveRoute(t, connectsByName, false, "public.example:80"))
	assert.Equal(t, "unresolved", resolveRoute(t, connectsByName, false, "notcorp.example:80"))
	assert.Equal(t, "CONNECT 10.1.0.1:80", resolveRoute(t, byAddress, false, "private.example:80"))
}

func TestNewProxyRejectsInvalidFlags(t *testing.T) {
	for _, address := range []string{
		"proxy.example:3128", "socks5://proxy.example:1080", "http://user:canary@proxy.example", "http://user:canary%@p:1", "http://p:0", "http://p:65536",
		"http://user:12/canary@p:1", "http://user:12?canary@p:1", "http://user:12#canary@p:1",
	} {
		_, err := NewProxy(address, nil, false)
		require.ErrorContains(t, err, "--proxy", address)
		assert.NotContains(t, err.Error(), "canary")
	}
	for _, direct := range []string{"*", "", "10.0.0.0/33", "wiki.example:443"} {
		_, err := NewProxy("http://proxy.example:3128", []string{direct}, false)
		assert.ErrorContains(t, err, "--no-proxy", direct)
	}
}

func TestHTTPSProxyIsVerifiedBeforePasswordIsSent(t *testing.T) {
	upstream := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.Empty(t, r.Header.Get("Proxy-Authorization"))
		w.WriteHeader(http.StatusCreated)
	}))
	defer upstream.Close()
	var tunnelCount atomic.Int32
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tunnelCount.Add(1)
		assert.Equal(t, "CONNECT "+upstream.Listener.Addr().String(), r.Method+" "+r.Host)
		assert.Equal(t, "Basic dXNlcjphL2I=", r.Header.Get("Proxy-Authorization"))
		serverConn, err := net.Dial("tcp", upstream.Listener.Addr().String())
		if !assert.NoError(t, err) {
			return
		}
		clientConn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = io.WriteString(clientConn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(serverConn, clientConn); _ = serverConn.Close() }()
		_, _ = io.Copy(clientConn, serverConn)
		_ = clientConn.Close()
	}))
	defer server.Close()
	proxy, err := NewProxy(strings.Replace(server.URL, "//", "//user:a%2Fb@", 1)+"/", nil, false)
	require.NoError(t, err)
	sendPost := func(roots *x509.CertPool) (int, error) {
		request, err := NewRequest(t.Context(), http.MethodPost, upstream.URL, nil, nil)
		require.NoError(t, err)
		resp, err := NewClient(Rules{Local: true, Proxy: proxy, RootCAs: roots}).Do(request)
		if err != nil {
			return 0, err
		}
		return resp.StatusCode, resp.Body.Close()
	}

	roots := x509.NewCertPool()
	_, err = sendPost(roots)
	egressErr, ok := errors.AsType[*Error](err)
	require.True(t, ok, err)
	assert.False(t, egressErr.RequestSent)
	assert.Regexp(t, "connect to the proxy: .*unknown authority", egressErr.Message)
	assert.Zero(t, tunnelCount.Load())

	roots.AddCert(server.Certificate())
	status, err := sendPost(roots)
	require.NoError(t, err)
	assert.Equal(t, http.StatusCreated, status)
	assert.EqualValues(t, 1, tunnelCount.Load())
}
