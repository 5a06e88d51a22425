package mcphttp

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

// newSSEServer returns an official SDK server on the HTTP+SSE transport, and the number of its open streams.
func newSSEServer() (_ http.Handler, streamCount *atomic.Int64) {
	server, streamCount := newSDKToolServer(), &atomic.Int64{}
	handler := mcp.NewSSEHandler(func(*http.Request) *mcp.Server { return server }, nil)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			streamCount.Add(1)
			defer streamCount.Add(-1)
		}
		handler.ServeHTTP(w, r)
	}), streamCount
}

func TestSSETransportUsesOneStreamPerCallerAndClosesIt(t *testing.T) {
	kind := newTestKind(limits.NewDefault())
	server, streamCount := newSSEServer()
	f := newFixture(t, kind, server, "")
	t.Cleanup(kind.Close)
	waitForStreams := func(count int64) {
		require.Eventually(t, func() bool { return streamCount.Load() == count }, 2*time.Minute, time.Millisecond)
	}
	tools, err := f.ListTools(t.Context(), connectors.Credential{})
	require.NoError(t, err)
	assert.Len(t, tools, 7)
	waitForStreams(0)

	first, second := newCallerCredential(), newCallerCredential()
	first.Query = url.Values{"key": {"secret"}}
	var progressCount atomic.Int64
	f.requireSuccess(connectors.Call{Tool: "slow", Credential: first, OnProgress: func(connectors.Progress) { progressCount.Add(1) }})
	assert.EqualValues(t, 1, progressCount.Load())
	assert.Contains(t, f.requireSuccess(connectors.Call{Tool: "ping", Credential: second}), `pong \u003cnil\u003e`)
	f.drainMethods()
	assert.Greater(t, len(f.requireSuccess(connectors.Call{Tool: "large", Credential: first})), 3<<20)
	assert.Equal(t, []string{"tools/call"}, f.drainMethods())
	waitForStreams(2)
	kind.Close()
	waitForStreams(0)
}

func TestSSETransportNeverResendsAfterStreamCloses(t *testing.T) {
	kind := newTestKind(limits.NewDefault())
	server, _ := newSSEServer()
	var closeStream atomic.Pointer[context.CancelFunc]
	var dropsCall atomic.Bool
	f := newFixture(t, kind, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			ctx, cancel := context.WithCancel(r.Context())
			closeStream.Store(&cancel)
			r = r.WithContext(ctx)
		} else if peekMessage(r).Method == "tools/call" && dropsCall.Swap(false) {
			(*closeStream.Load())()
			w.WriteHeader(http.StatusAccepted)
			return
		}
		server.ServeHTTP(w, r)
	}), "")
	t.Cleanup(kind.Close)
	dropsCall.Store(true)
	call := connectors.Call{Tool: "select_project"}
	assert.Equal(t, connectors.EffectUnknown, f.requireFailure(call).Effect)
	assert.Equal(t, 1, countMethod(f.drainMethods(), "tools/call"))
	f.requireSuccess(call)
	assert.Equal(t, 1, countMethod(f.drainMethods(), "tools/call"))
}

func TestHandshakeRejectsAnotherOrigin(t *testing.T) {
	other := newFixture(t, newTestKind(smallLimits), http.NotFoundHandler(), "")
	target := other.GetDestination() + "/mcp"
	for name, handler := range map[string]http.Handler{
		"redirect": http.RedirectHandler(target+"?token=secret", http.StatusTemporaryRedirect),
		"endpoint": http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { // a POST opens a stream too
			w.Header().Set("Content-Type", eventStreamType)
			_, _ = fmt.Fprintf(w, "event: endpoint\ndata: %s?token=secret\n\n", target)
		}),
	} {
		failure := newFixture(t, newTestKind(smallLimits), handler, "").requireFailure(testCall)
		assert.Equal(t, connectors.EffectNone, failure.Effect, name)
		assert.Contains(t, failure.Message, target, name)
		assert.NotContains(t, failure.Message, "secret", name)
	}
	assert.Empty(t, other.drainMethods())
}

func TestOnlyHandshakeFollowsRedirect(t *testing.T) {
	for _, options := range []mcp.StreamableHTTPOptions{{}, {Stateless: true}} {
		server := newSDKServer(options)
		mountAt := func(path string) http.HandlerFunc {
			return func(w http.ResponseWriter, r *http.Request) {
				if assert.Equal(t, "key=secret", r.URL.RawQuery); r.URL.Path == path {
					server.ServeHTTP(w, r)
				} else {
					http.Redirect(w, r, path+"?"+r.URL.RawQuery, http.StatusTemporaryRedirect)
				}
			}
		}
		f := newFixture(t, newTestKind(limits.NewDefault()), mountAt("/mcp/"), "")
		call := connectors.Call{Tool: "select_project", Credential: connectors.Credential{Query: url.Values{"key": {"secret"}}}}
		f.requireSuccess(call)
		assert.Equal(t, 1, countMethod(f.drainMethods(), "tools/call"))
		f.setHandler(mountAt("/v2/"))
		assert.Contains(t, f.requireFailure(call).Message, "/v2/")
		assert.Equal(t, []string{"tools/call"}, f.drainMethods())
		f.requireSuccess(call)
	}
	loop := newFixture(t, newTestKind(smallLimits), http.RedirectHandler("/", http.StatusPermanentRedirect), "")
	assert.Equal(t, connectors.EffectNone, loop.requireFailure(testCall).Effect)
}

func TestCookiesAreReturnedOnlyByTheirCaller(t *testing.T) {
	for _, c := range []struct{ sessionID, cookieMethod string }{{"session", "initialize"}, {"", "initialize"}, {"", "tools/call"}} {
		var cookieCount atomic.Int64
		f := newFixture(t, newTestKind(smallLimits), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			m := peekMessage(r)
			if _, err := r.Cookie("node"); err != nil && m.Method == c.cookieMethod {
				http.SetCookie(w, &http.Cookie{Name: "node", Value: fmt.Sprint(cookieCount.Add(1))})
				http.SetCookie(w, &http.Cookie{Name: "deleted", Value: "x", MaxAge: -1})
				http.SetCookie(w, &http.Cookie{Name: "login", Value: "replaced"})
			}
			w.Header().Set(mcpproto.SessionHeader, c.sessionID)
			writeResult(w, m, fmt.Sprintf(`{"protocolVersion":"2025-06-18","cookie":%q}`, r.Header.Get("Cookie")))
		}), "")
		for callerNumber := 1; callerNumber <= 2; callerNumber++ {
			call := connectors.Call{Tool: "t", Credential: newCallerCredential()}
			call.Credential.Headers = http.Header{"Cookie": {"login=configured"}}
			f.requireSuccess(call)
			assert.Contains(t, f.requireSuccess(call), fmt.Sprintf(`"login=configured; node=%d"`, callerNumber), c)
		}
	}
}

func TestExpiredSessionFailsOneCallAndIsNotResent(t *testing.T) {
	for _, c := range []struct {
		status  int
		message string
	}{{400, "This session has expired"}, {200, "Reconnect"}, {410, "Gone"}} {
		var isExpired atomic.Bool
		server := newLegacyServer(func(w http.ResponseWriter, _ *http.Request, m mcpwire.Message) {
			if !isExpired.Load() {
				writeResult(w, m, "{}")
				return
			}
			w.WriteHeader(c.status)
			_, _ = fmt.Fprintf(w, `{"id":%s,"error":{"code":-32000,"message":%q}}`, m.ID, c.message)
		})
		f := newFixture(t, newTestKind(smallLimits), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if peekMessage(r).Method == "initialize" {
				isExpired.Store(false)
			}
			if r.Method != http.MethodDelete {
				server(w, r)
			}
		}), "")
		f.requireSuccess(testCall)
		isExpired.Store(true)
		_ = f.requireFailure(testCall)
		f.requireSuccess(testCall)
		assert.Equal(t, 3, countMethod(f.drainMethods(), "tools/call"), c)
	}
}

func TestToolErrorRetainsSession(t *testing.T) {
	f := newFixture(t, newTestKind(smallLimits), newStaticServer(200, "application/json", `{"id":$ID,"error":{"code":-32603,"message":"no"}}`), "")
	_ = f.requireFailure(testCall)
	f.drainMethods()
	f.setHandler(newStaticServer(200, "application/json", `{"id":$ID,"result":{}}`))
	f.requireSuccess(testCall)
	f.requireSuccess(testCall)
	assert.Equal(t, []string{"ping", "tools/call", "tools/call"}, f.drainMethods())
}

func TestInterruptedCallSendsCancellation(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	messages := make(chan mcpwire.Message, 2)
	f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(_ http.ResponseWriter, r *http.Request, m mcpwire.Message) {
		if messages <- m; m.Method == "tools/call" {
			cancel()
			<-r.Context().Done()
		}
	}), "")
	_, err := f.Call(ctx, testCall)
	assert.Equal(t, connectors.EffectUnknown, mcpwire.AsFailure(err).Effect)
	call, cancellation := <-messages, <-messages
	assert.Equal(t, "notifications/cancelled", cancellation.Method)
	assert.JSONEq(t, `{"requestId":`+string(call.ID)+`}`, string(cancellation.Params))
}

func TestRepeatedCursorIsFollowed(t *testing.T) {
	var pageCount atomic.Int64
	f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(w http.ResponseWriter, r *http.Request, m mcpwire.Message) {
		if r.Method == http.MethodPost {
			page := pageCount.Add(1)
			writeResult(w, m, fmt.Sprintf(`{"tools":[{"name":"tool%d"}],"nextCursor":%q}`, page, strings.Repeat("scan-1", int(min(3-page, 1)))))
		}
	}), "")
	tools, err := f.ListTools(t.Context(), connectors.Credential{})
	require.NoError(t, err)
	assert.Len(t, tools, 3)
}

func TestTaskIDIsNotTrustedInAnotherSession(t *testing.T) {
	var isRestarted atomic.Bool
	f := newFixture(t, newTestKind(smallLimits), newLegacyServer(func(w http.ResponseWriter, _ *http.Request, m mcpwire.Message) {
		switch {
		case m.Method == "tools/call":
			writeResult(w, m, `{"task":{"taskId":"1","status":"working","createdAt":"2027-01-01T00:00:00Z"}}`)
		case !isRestarted.Swap(true):
			w.WriteHeader(http.StatusNotFound)
		default:
			writeResult(w, m, `{"taskId":"1","status":"working","createdAt":"2027-01-01T00:05:00Z"}`)
		}
	}), "")
	_, err := f.Call(t.Context(), testCall)
	var task *connectors.Task
	require.ErrorAs(t, err, &task)
	task.ShouldCancel = true
	_, err = f.Upstream.(connectors.TaskPoller).PollTask(t.Context(), task, testCall)
	assert.Equal(t, connectors.TaskFinished, task.Status)
	assert.Equal(t, connectors.EffectUnknown, mcpwire.AsFailure(err).Effect)
	assert.False(t, slices.Contains(f.drainMethods(), "tasks/cancel"))
}
