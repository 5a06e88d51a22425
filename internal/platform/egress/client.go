// Package egress is the transport for all outbound HTTP requests. It validates each address that it dials,
// sends each request at most once, and reports in each Error whether the request was sent.
package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/url"
	"time"

	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/telemetry"
)

const (
	// A request that races with the server closing an idle connection has an unknown outcome, so idleTimeout is shorter
	// than the timeouts of common servers: 2 s (Gunicorn), 5 s (Node, Uvicorn, Apache) or longer.
	idleTimeout = 1500 * time.Millisecond
	// maxStaleConns is the maximum number of closed pooled connections that one request skips.
	maxStaleConns = 8
)

var errAlreadySent = errors.New("the request may already have been sent")

// Client sends requests over keep-alive connections to the addresses that its Rules allow. It is safe for concurrent use.
type Client struct {
	transport         *http.Transport
	inProcessHandlers map[string]http.Handler // by host
}

// NewClient returns a Client that dials only the addresses that rules allow.
func NewClient(rules Rules) *Client {
	tlsConfig := &tls.Config{RootCAs: rules.RootCAs, ClientSessionCache: tls.NewLRUClientSessionCache(0)}
	return newClient(rules.newDialer(false), tlsDialer{rules.newDialer(true), tlsConfig})
}

func newClient(httpDialer, httpsDialer dialer) *Client {
	// The HTTP/2 transport retries without calling any hook, and bytes on a multiplexed connection cannot be attributed to a request.
	var http1 http.Protocols
	http1.SetHTTP1(true)
	return &Client{inProcessHandlers: map[string]http.Handler{}, transport: &http.Transport{
		Protocols:              &http1,
		Proxy:                  rejectResend,
		DialContext:            newCountingDialFunc(httpDialer),
		DialTLSContext:         newCountingDialFunc(httpsDialer),
		IdleConnTimeout:        idleTimeout,
		MaxIdleConnsPerHost:    512,
		MaxResponseHeaderBytes: 256 << 10,
	}}
}

// Do sends req at most once and follows no redirect. An error is an *Error.
func (c *Client) Do(req *http.Request) (*http.Response, error) {
	if handler := c.inProcessHandlers[req.URL.Host]; handler != nil {
		return serveInProcess(handler, req), nil
	}
	return telemetry.ObserveOutboundRequest(req, c.sendOnce)
}

func (c *Client) sendOnce(req *http.Request) (*http.Response, error) {
	s := &sendState{}
	ctx := context.WithValue(req.Context(), sendStateKey{}, s)
	req = req.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: s.recordConn}))
	for staleCount := 0; ; staleCount++ {
		resp, err := c.transport.RoundTrip(req)
		switch {
		case err == nil:
			if resp.Body != http.NoBody {
				resp.Body = limits.ThrottleBody(ctx, resp.Body)
			}
			return resp, nil
		case s.hasWrittenBytes():
			return nil, NewInterruptedError(req)
		}
		// No byte was written. If the cause is a pooled connection that was already closed, retry on another connection.
		rewound, ok := rewindBody(req)
		if !ok || !s.reused || staleCount == maxStaleConns || ctx.Err() != nil {
			return nil, newUnsentError(req, err)
		}
		req = rewound
	}
}

type sendStateKey struct{}

// sendState tracks the connection of a request's current attempt. net/http calls its hooks on the caller's goroutine.
type sendState struct {
	conn             *countingConn
	initialByteCount int64
	reused           bool
}

func (s *sendState) recordConn(info httptrace.GotConnInfo) {
	s.conn = info.Conn.(*countingConn)
	s.initialByteCount, s.reused = s.conn.written.Load(), info.Reused
}

// hasWrittenBytes reports whether the attempt wrote any byte. The count is final, because net/http waits for its writer before it fails an attempt.
func (s *sendState) hasWrittenBytes() bool {
	return s.conn != nil && s.conn.written.Load() > s.initialByteCount
}

// rejectResend is a Transport.Proxy function that selects no proxy. That is the only hook that net/http calls before every attempt and that can abort it.
func rejectResend(req *http.Request) (*url.URL, error) {
	s := req.Context().Value(sendStateKey{}).(*sendState)
	if s.hasWrittenBytes() {
		return nil, errAlreadySent
	}
	*s = sendState{}
	return nil, nil
}

// rewindBody returns req with a fresh body, and reports whether the body could be recreated.
func rewindBody(req *http.Request) (*http.Request, bool) {
	if req.Body == nil || req.Body == http.NoBody {
		return req, true
	}
	if req.GetBody == nil {
		return req, false
	}
	rewound := *req
	var err error
	rewound.Body, err = req.GetBody()
	return &rewound, err == nil
}

// RegisterInProcessHandler serves requests for host with handler instead of dialing. handler must not block.
// Registration must precede the first use of c.
func (c *Client) RegisterInProcessHandler(host string, handler http.Handler) {
	c.inProcessHandlers[host] = handler
}

func serveInProcess(handler http.Handler, req *http.Request) *http.Response {
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, req.Clone(context.Background())) // the context of req may contain the values of an inbound request
	resp := recorder.Result()
	resp.Request = req
	return resp
}
