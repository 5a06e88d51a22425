package mcphttp

import (
	"context"
	"encoding/json/jsontext"
	"fmt"
	"net/http"
	"slices"
	"strings"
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

const paramHeaderSchema = `{"type":"object","properties":{"region":{"type":"string","x-mcp-header":"Region"},
	"page":{"type":"object","properties":{"size":{"type":"integer","x-mcp-header":"Size"}}},"dry":{"type":"boolean","x-mcp-header":"Dry"}}}`

// newSDKServer returns an official SDK server with seven tools and a page size of three.
func newSDKServer(options mcp.StreamableHTTPOptions, revisions ...string) http.Handler {
	server := newSDKToolServer(revisions...)
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &options)
}

func newSDKToolServer(revisions ...string) *mcp.Server {
	server := mcp.NewServer(&mcp.Implementation{Name: "upstream"}, &mcp.ServerOptions{PageSize: 3, SupportedProtocolVersions: revisions})
	var projects sync.Map
	for name, run := range map[string]func(context.Context, *mcp.CallToolRequest) string{
		"files/read": func(_ context.Context, r *mcp.CallToolRequest) string {
			return fmt.Sprint(string(r.Params.Arguments), r.Params.Meta["toolgate/idempotencyKey"])
		},
		"fail":  func(context.Context, *mcp.CallToolRequest) string { return "no such account" },
		"large": func(context.Context, *mcp.CallToolRequest) string { return strings.Repeat("x", 3<<20) },
		"slow": func(ctx context.Context, r *mcp.CallToolRequest) string {
			return fmt.Sprint(r.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{
				ProgressToken: r.Params.GetProgressToken(), Progress: 1, Total: 2, Message: "half"}))
		},
		"ping": func(ctx context.Context, r *mcp.CallToolRequest) string {
			return fmt.Sprint("pong ", r.Session.Ping(ctx, nil))
		},
		"select_project": func(_ context.Context, r *mcp.CallToolRequest) string {
			projects.Store(r.Session.ID(), "apollo")
			return "selected"
		},
		"current_project": func(_ context.Context, r *mcp.CallToolRequest) string {
			return fmt.Sprint(projects.Load(r.Session.ID()))
		},
	} {
		server.AddTool(&mcp.Tool{Name: name, InputSchema: jsontext.Value(paramHeaderSchema)}, func(ctx context.Context, r *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: run(ctx, r)}}, IsError: name == "fail"}, nil
		})
	}
	return server
}

func TestSDKServerRevisionsAndModes(t *testing.T) {
	for _, revision := range []string{mcpproto.ModernRevision, "2025-11-25", "2025-06-18", "2025-03-26"} {
		for _, options := range []mcp.StreamableHTTPOptions{{}, {JSONResponse: true}, {Stateless: true}, {Stateless: true, JSONResponse: true}} {
			t.Run(fmt.Sprintf("%s stateless=%t json=%t", revision, options.Stateless, options.JSONResponse), func(t *testing.T) {
				revisions := []string{revision}
				if revision == mcpproto.ModernRevision && !options.Stateless {
					revisions = nil // a stateful server supports only the legacy revisions
				}
				f := newFixture(t, newTestKind(limits.NewDefault()), newSDKServer(options, revisions...), "")
				tools, err := f.ListTools(t.Context(), connectors.Credential{})
				require.NoError(t, err)
				require.Len(t, tools, 7)
				assert.Equal(t, revision != mcpproto.ModernRevision || !options.Stateless, slices.Contains(f.drainMethods(), "initialize"))

				f.requireSuccess(connectors.Call{Tool: "select_project"}) // opens a session, because the listing's session was terminated
				f.drainMethods()
				result := f.requireSuccess(connectors.Call{Tool: "files/read", Definition: tools[0], ProviderKey: "key-1",
					Arguments: jsontext.Value(`{"order":4611686018427387907,"region":" é","page":{"size":1e2},"dry":false}`)})
				assert.Contains(t, result, "4611686018427387907")
				assert.Contains(t, result, "key-1")
				assert.Equal(t, []string{"tools/call"}, f.drainMethods(), "a call in an open session sends one request")

				assert.Greater(t, len(f.requireSuccess(connectors.Call{Tool: "large"})), 3<<20)

				failure := f.requireFailure(connectors.Call{Tool: "fail"})
				assert.Equal(t, connectors.CodeToolError, failure.Code)
				assert.Equal(t, connectors.EffectErrorResponse, failure.Effect)
				assert.Contains(t, failure.Message, "no such account")
				assert.Contains(t, string(failure.Details), `"isError":true`)

				failure = f.requireFailure(connectors.Call{Tool: "missing"})
				assert.Equal(t, mcpwire.CodeRPCError, failure.Code)
				assert.Equal(t, connectors.EffectErrorResponse, failure.Effect)
				assert.Equal(t, []string{"tools/call", "tools/call", "tools/call"}, f.drainMethods())

				if !options.JSONResponse {
					var progressUpdates []connectors.Progress
					f.requireSuccess(connectors.Call{Tool: "slow", OnProgress: func(p connectors.Progress) { progressUpdates = append(progressUpdates, p) }})
					assert.Equal(t, []connectors.Progress{{Progress: 1, Total: 2, Message: "half"}}, progressUpdates)
				}
			})
		}
	}
}

func TestSessionIsPerIdentityAndPersistsAcrossConfigChange(t *testing.T) {
	kind := newTestKind(limits.NewDefault())
	f := newFixture(t, kind, newSDKServer(mcp.StreamableHTTPOptions{}), "")
	first, second := connectors.Credential{IdentityID: ids.New()}, connectors.Credential{IdentityID: ids.New()}
	f.requireSuccess(connectors.Call{Tool: "select_project", Credential: first})
	var err error
	f.Upstream, err = kind.Open(f.connection)
	require.NoError(t, err)
	assert.Contains(t, f.requireSuccess(connectors.Call{Tool: "current_project", Credential: first}), "apollo")
	f.drainMethods()
	assert.NotContains(t, f.requireSuccess(connectors.Call{Tool: "current_project", Credential: second}), "apollo")
	assert.Equal(t, []string{"initialize", "notifications/initialized", "tools/call"}, f.drainMethods())
	assert.Contains(t, f.requireSuccess(connectors.Call{Tool: "ping", Credential: first}), `pong \u003cnil\u003e`)
}

func TestConcurrentCallsShareHandshakeAfterServerRestart(t *testing.T) {
	f := newFixture(t, newTestKind(limits.NewDefault()), nil, "")
	for range 2 {
		f.setHandler(newSDKServer(mcp.StreamableHTTPOptions{}))
		var calls sync.WaitGroup
		for range 20 {
			calls.Go(func() {
				_, err := f.Call(t.Context(), connectors.Call{Tool: "select_project"})
				assert.NoError(t, err)
			})
		}
		calls.Wait()
		assert.Equal(t, 1, strings.Count(strings.Join(f.drainMethods(), " ")+" ", "initialize "))
	}
}

func TestRevisionIsRenegotiatedAfterServerChange(t *testing.T) {
	modernServer := newSDKServer(mcp.StreamableHTTPOptions{Stateless: true}, mcpproto.ModernRevision)
	f := newFixture(t, newTestKind(limits.NewDefault()), modernServer, "")
	call := connectors.Call{Tool: "select_project"}
	f.requireSuccess(call)
	for _, next := range []http.Handler{newSDKServer(mcp.StreamableHTTPOptions{}), modernServer} {
		f.setHandler(next)
		f.drainMethods()
		assert.NotEqual(t, connectors.EffectUnknown, f.requireFailure(call).Effect)
		assert.Equal(t, []string{"tools/call"}, f.drainMethods())
		f.requireSuccess(call)
	}
}

func TestConnectionsAreReusedAcrossEventStreams(t *testing.T) {
	f := newFixture(t, newTestKind(limits.NewDefault()), newSDKServer(mcp.StreamableHTTPOptions{Stateless: true}), "")
	f.Upstream.(*upstream).drainTimeout = time.Minute
	for range 100 {
		f.requireSuccess(connectors.Call{Tool: "select_project"})
	}
	assert.Less(t, len(f.remoteAddrs), 50)
}
