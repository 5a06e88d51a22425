package mcphttp

import (
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

func newCallerCredential() connectors.Credential {
	return connectors.Credential{Caller: connectors.Caller{Type: connectors.AgentCaller, AgentID: ids.New()}}
}

// waitForDeletes returns the headers of the DELETE requests once there are exactly count.
func (f *fixture) waitForDeletes(count int) (deletes []http.Header) {
	f.t.Helper()
	require.Eventually(f.t, func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		deletes = slices.Clone(f.deleteHeaders)
		return len(deletes) == count
	}, 20*time.Second, 5*time.Millisecond)
	return deletes
}

func (f *fixture) callConcurrently(callerCount int) {
	var calls sync.WaitGroup
	for range callerCount {
		calls.Go(func() {
			_, err := f.Call(f.t.Context(), connectors.Call{Tool: "select_project", Credential: newCallerCredential()})
			assert.NoError(f.t, err)
		})
	}
	calls.Wait()
}

func countMethod(methods []string, method string) int {
	return len(slices.DeleteFunc(slices.Clone(methods), func(m string) bool { return m != method }))
}

func TestCallersShareHandshakeOfStatelessServer(t *testing.T) {
	sessionless := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		writeResult(w, peekMessage(r), `{"protocolVersion":"2025-06-18","tools":[]}`)
	})
	modernServer := newSDKServer(mcp.StreamableHTTPOptions{Stateless: true}, mcpproto.ModernRevision)
	for expectedHandshakeRequests, server := range map[int]http.Handler{3: sessionless, 1: modernServer} {
		kind := newTestKind(limits.NewDefault())
		f := newFixture(t, kind, server, "")
		f.callConcurrently(20)
		assert.Len(t, f.drainMethods(), 20+expectedHandshakeRequests)
		_, err := f.ListTools(t.Context(), connectors.Credential{})
		require.NoError(t, err)
		assert.Contains(t, f.drainMethods(), "tools/list")
		kind.Close()
		f.waitForDeletes(0)
	}
}

func TestConcurrentCallersGetOneSessionEachAndCloseDeletesThem(t *testing.T) {
	kind := newTestKind(limits.NewDefault())
	f := newFixture(t, kind, newSDKServer(mcp.StreamableHTTPOptions{}), "")
	f.callConcurrently(20)
	methods := f.drainMethods()
	assert.Equal(t, 20, countMethod(methods, "initialize"))
	assert.Equal(t, 1, countMethod(methods, "server/discover"))
	kind.Close()
	sessionIDs := map[string]bool{}
	for _, header := range f.deleteHeaders {
		sessionIDs[header.Get(mcpproto.SessionHeader)] = true
	}
	assert.Len(t, sessionIDs, 20)
}

func TestDiscoveryUsesOneSessionForAllPagesAndDeletesIt(t *testing.T) {
	f := newFixture(t, newTestKind(limits.NewDefault()), newSDKServer(mcp.StreamableHTTPOptions{}), "")
	for listingCount := 1; listingCount <= 2; listingCount++ {
		_, err := f.ListTools(t.Context(), connectors.Credential{})
		require.NoError(t, err)
		assert.Equal(t, 1, countMethod(f.drainMethods(), "initialize"))
		f.waitForDeletes(listingCount)
	}
}

func TestEvictedSessionIsDeletedWithLatestCredential(t *testing.T) {
	instanceLimits := limits.NewDefault()
	instanceLimits.UpstreamSessions = 2
	f := newFixture(t, newTestKind(instanceLimits), newSDKServer(mcp.StreamableHTTPOptions{}), "")
	evicted, retained := newCallerCredential(), newCallerCredential()
	f.requireSuccess(connectors.Call{Tool: "select_project", Credential: retained})
	f.requireSuccess(connectors.Call{Tool: "select_project", Credential: evicted})
	evicted.Headers = http.Header{"X-Key": {"rotated"}}
	f.requireSuccess(connectors.Call{Tool: "select_project", Credential: evicted})
	f.requireSuccess(connectors.Call{Tool: "select_project", Credential: retained})

	assert.NotContains(t, f.requireSuccess(connectors.Call{Tool: "current_project", Credential: newCallerCredential()}), "apollo")
	assert.Equal(t, "rotated", f.waitForDeletes(1)[0].Get("X-Key"))
	assert.Contains(t, f.requireSuccess(connectors.Call{Tool: "current_project", Credential: retained}), "apollo")
}

func TestIdleSessionIsDeletedOnlyAfterCallCompletes(t *testing.T) {
	instanceLimits := limits.NewDefault()
	instanceLimits.UpstreamSessionIdle = 10 * time.Millisecond
	var f *fixture
	f = newFixture(t, newTestKind(instanceLimits), newLegacyServer(func(w http.ResponseWriter, r *http.Request, m mcpwire.Message) {
		if r.Method == http.MethodPost {
			time.Sleep(5 * instanceLimits.UpstreamSessionIdle)
			f.mu.Lock()
			assert.Empty(t, f.deleteHeaders)
			f.mu.Unlock()
			writeResult(w, m, "{}")
		}
	}), "")
	f.requireSuccess(connectors.Call{Tool: "t", Credential: newCallerCredential()})
	assert.Equal(t, "session", f.waitForDeletes(1)[0].Get(mcpproto.SessionHeader))
}
