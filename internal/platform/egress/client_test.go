package egress

import (
	"compress/gzip"
	"context"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var localRules = Rules{Local: true}

func startServer(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

func sendRequest(ctx context.Context, c *Client, method, target, body string, headers ...http.Header) (string, *Error) {
	req, err := NewRequest(ctx, method, target, []byte(body), nil, headers...)
	if err != nil {
		panic(err)
	}
	var response []byte
	resp, err := c.Do(req)
	if err == nil {
		response, err = ReadBody(resp, 1000)
		_ = resp.Body.Close()
	}
	egressErr, _ := errors.AsType[*Error](err)
	return string(response), egressErr
}

func TestRequestIsNotResentOnReusedConnection(t *testing.T) {
	for _, usesTLS := range []bool{false, true} {
		var dropCount atomic.Int32
		var lastPeer atomic.Value
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			assert.Equal(t, 1, r.ProtoMajor)
			if previous := lastPeer.Swap(r.RemoteAddr); r.URL.Path == "/drop" {
				assert.Equal(t, previous, r.RemoteAddr, "the connection must be reused")
				dropCount.Add(1)
				panic(http.ErrAbortHandler)
			}
		}))
		roots := x509.NewCertPool()
		if server.EnableHTTP2 = usesTLS; usesTLS {
			server.StartTLS()
			roots.AddCert(server.Certificate())
		} else {
			server.Start()
		}
		t.Cleanup(server.Close)
		client := NewClient(Rules{Local: true, RootCAs: roots})

		for _, method := range []string{"GET", "HEAD", "OPTIONS", "POST", "PUT", "DELETE"} {
			for _, body := range []string{"", "x"} {
				for _, header := range []http.Header{nil, {"Idempotency-Key": {"k"}}} {
					_, egressErr := sendRequest(t.Context(), client, "GET", server.URL, "")
					require.Nil(t, egressErr)
					_, egressErr = sendRequest(t.Context(), client, method, server.URL+"/drop?key=canary", body, header)
					require.NotNil(t, egressErr)
					assert.True(t, egressErr.RequestSent)
					assert.Equal(t, CodeDropped, egressErr.Code)
					assert.NotContains(t, egressErr.Message, "canary")
					assert.EqualValues(t, 1, dropCount.Swap(0), "%s %q %v", method, body, header)
				}
			}
		}
	}
}

// closingDialer returns connections that close at their second write, which simulates a stale idle connection.
type closingDialer struct{}

type closingConn struct {
	net.Conn
	used bool
}

func (closingDialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := newGuardedDialer(localRules, false).DialContext(ctx, network, address)
	return &closingConn{Conn: conn}, err
}

func (c *closingConn) Write(p []byte) (int, error) {
	if c.used {
		_ = c.Close()
	}
	c.used = true
	return c.Conn.Write(p)
}

func TestStaleIdleConnectionIsReplacedWithoutError(t *testing.T) {
	var requestCount atomic.Int32
	server := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		requestCount.Add(1)
		_, _ = io.Copy(w, r.Body)
	})
	client := newClient(closingDialer{}, closingDialer{})
	for range 50 {
		response, egressErr := sendRequest(t.Context(), client, "POST", server.URL, "body")
		require.Nil(t, egressErr)
		require.Equal(t, "body", response)
	}
	assert.EqualValues(t, 50, requestCount.Load())
}

func TestDialFailureReportsRequestNotSent(t *testing.T) {
	failingHandler := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the request arrived") })
	server, untrusted := startServer(t, failingHandler), httptest.NewTLSServer(failingHandler)
	t.Cleanup(untrusted.Close)
	internalService := netip.MustParseAddrPort(server.Listener.Addr().String())
	for _, c := range []struct {
		rules                      Rules
		url, code, expectedMessage string
	}{
		{Rules{}, server.URL, CodeDenied, "--allow-private 127.0.0.1/32"},
		{Rules{}, untrusted.URL, CodeDenied, "--allow-private 127.0.0.1/32"},
		{Rules{Local: true, InternalServices: []netip.AddrPort{internalService}}, server.URL, CodeDenied, internalService.String()},
		{localRules, untrusted.URL, CodeUnreachable, "certificate"},
	} {
		_, egressErr := sendRequest(t.Context(), NewClient(c.rules), "POST", c.url+"?key=canary", "x")
		require.NotNil(t, egressErr)
		assert.False(t, egressErr.RequestSent)
		assert.Equal(t, c.code, egressErr.Code)
		assert.Contains(t, egressErr.Message, c.expectedMessage)
		assert.NotContains(t, egressErr.Message, "canary")
	}
}

func TestResponseLimitsAndErrors(t *testing.T) {
	server := startServer(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/redirect":
			w.Header().Set("Location", "/exact")
			w.WriteHeader(http.StatusTemporaryRedirect)
		case "/exact":
			_, _ = w.Write(make([]byte, 1000))
		case "/declared":
			w.Header().Set("Content-Length", "1001")
		case "/short":
			w.Header().Set("Content-Length", "10")
		case "/brotli":
			w.Header().Set("Content-Encoding", "br")
			_, _ = w.Write([]byte("x"))
		case "/gzip":
			w.Header().Set("Content-Encoding", "gzip")
			zipped := gzip.NewWriter(w)
			_, _ = zipped.Write(make([]byte, 100_000))
			_ = zipped.Close()
		case "/hang":
			<-r.Context().Done()
		}
	})
	client := NewClient(Rules{AllowPrivate: mustParsePrefixes("127.0.0.0/8")})
	for path, size := range map[string]int{"/redirect": 0, "/exact": 1000} {
		response, egressErr := sendRequest(t.Context(), client, "GET", server.URL+path, "")
		assert.Nil(t, egressErr)
		assert.Len(t, response, size)
	}
	for path, expectedMessage := range map[string]string{
		"/declared": "--max-result-bytes", "/gzip": "--max-result-bytes", "/short": "before the response was complete", "/brotli": "Content-Encoding",
	} {
		_, egressErr := sendRequest(t.Context(), client, "GET", server.URL+path, "")
		require.NotNil(t, egressErr, path)
		assert.Contains(t, egressErr.Message, expectedMessage)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, egressErr := sendRequest(ctx, client, "GET", server.URL+"/hang", "")
	require.NotNil(t, egressErr)
	assert.Equal(t, CodeTimeout, egressErr.Code)
}
