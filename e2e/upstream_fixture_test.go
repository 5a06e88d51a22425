package e2e

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

// fakeUpstream is an HTTP server that records every request.
type fakeUpstream struct {
	*httptest.Server
	key string // the credential that connectHTTP configures

	mu       sync.Mutex
	requests []recordedRequest
}

type recordedRequest struct {
	Method, Target string
	Header         http.Header
	Body           string
}

// newFakeUpstream serves handler, or a small JSON page if that is nil.
func newFakeUpstream(t *testing.T, handler http.HandlerFunc) *fakeUpstream {
	u := &fakeUpstream{key: "canary/" + rand.Text() + "+key"}
	if handler == nil {
		handler = respondWithJSON(http.StatusOK, `{"title":"Page 42"}`)
	}
	u.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		u.mu.Lock()
		u.requests = append(u.requests, recordedRequest{r.Method, r.RequestURI, r.Header.Clone(), string(body)})
		u.mu.Unlock()
		r.Body = io.NopCloser(bytes.NewReader(body))
		handler(w, r)
	}))
	t.Cleanup(func() {
		u.CloseClientConnections()
		u.Close()
		reservePort(u.Listener.Addr())
	})
	return u
}

// reservePort listens on address until the suite ends. The shared server continues to retry the webhooks of a finished test,
// and those requests must not reach another test's upstream on the same port.
func reservePort(address net.Addr) {
	if listener, err := net.Listen("tcp", address.String()); err == nil {
		go func() { _ = http.Serve(listener, respondWithJSON(http.StatusGone, `{}`)) }()
	}
}

func respondWithJSON(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// blockUntilDisconnect blocks until the client disconnects.
func blockUntilDisconnect(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// dropConnection closes the connection without a response, after the request has been received.
func dropConnection(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

// blockUntilReleased returns a handler that blocks each request until release is called, and then runs next.
func blockUntilReleased(next http.HandlerFunc) (handler http.HandlerFunc, release func()) {
	released := make(chan struct{})
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-released:
			next(w, r)
		case <-r.Context().Done():
		}
	}, func() { close(released) }
}

// sequenceHandlers passes the nth request to the nth handler, and all further requests to the last handler.
func sequenceHandlers(handlers ...http.HandlerFunc) http.HandlerFunc {
	var requestCount atomic.Int64
	return func(w http.ResponseWriter, r *http.Request) {
		handlers[min(int(requestCount.Add(1)), len(handlers))-1](w, r)
	}
}

func (u *fakeUpstream) listRequests() []recordedRequest {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.requests)
}

func (u *fakeUpstream) getLastRequest() recordedRequest {
	requests := u.listRequests()
	return requests[len(requests)-1]
}

func (u *fakeUpstream) waitForRequests(t *testing.T, count int) {
	t.Helper()
	waitUntil(t, "the upstream received the expected requests", func() bool { return len(u.listRequests()) >= count })
}

// formatRead returns the HTTP connector's arguments for a GET of page 42.
func (u *fakeUpstream) formatRead() string {
	return fmt.Sprintf(`{"method": "GET", "url": %q}`, u.URL+"/api/page/42")
}

func (u *fakeUpstream) formatWrite(body string) string {
	return fmt.Sprintf(`{"method": "POST", "url": %q, "body": %s}`, u.URL+"/api/page/42", body)
}
