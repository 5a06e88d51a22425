package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/cli/apiclient"
)

// setUpNotesGateway creates a gateway on which echo is allowed, send_note requires approval, and delete_note is blocked.
func (c *company) setUpNotesGateway(approvalWaitSeconds int) (mcpClient, *fakeUpstream) {
	c.t.Helper()
	u, server := newMCPUpstream(c.t, "echo", "delete_note")
	server.AddTool(&mcp.Tool{
		Name: "send_note", InputSchema: json.RawMessage(`{"type": "object"}`), OutputSchema: json.RawMessage(`{"type": "object", "required": ["text"]}`),
	}, func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return &mcp.CallToolResult{Content: newTextResult(string(call.Params.Arguments)).Content, StructuredContent: call.Params.Arguments}, nil
	})
	c.connectMCP("notes", u)
	c.createApprovalPolicy("send_note")
	c.createPolicy("block", `"selectors": {"toolName": "delete_note"}`)
	return c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": %d`, approvalWaitSeconds), u
}

type bearerTransport string

func (token bearerTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(token))
	return http.DefaultTransport.RoundTrip(r)
}

// connectSDKClient connects the official Go SDK client with the protocol version revision.
func (g mcpClient) connectSDKClient(revision string, options *mcp.ClientOptions) *mcp.ClientSession {
	g.t.Helper()
	transport := &mcp.StreamableClientTransport{Endpoint: g.URL + g.path, HTTPClient: &http.Client{Transport: bearerTransport(g.Key)}}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, options).
		Connect(g.t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: revision})
	require.NoError(g.t, err)
	g.t.Cleanup(func() { _ = session.Close() })
	require.Equal(g.t, revision, session.InitializeResult().ProtocolVersion)
	return session
}

var mcpRevisions = []string{"2025-03-26", "2025-06-18", "2025-11-25", statelessRevision}

func TestGoClientReceivesResultAfterLateApproval(t *testing.T) {
	t.Parallel()
	for _, revision := range mcpRevisions {
		t.Run(revision, func(t *testing.T) {
			c := newCompany(t)
			g, u := c.setUpNotesGateway(1)
			session := g.connectSDKClient(revision, nil)
			toolList, err := session.ListTools(t.Context(), nil)
			require.NoError(t, err)
			require.Len(t, toolList.Tools, 3)

			denial, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "notes__delete_note"})
			if revision == "2025-03-26" {
				var rpcErr *jsonrpc.Error
				require.ErrorAs(t, err, &rpcErr)
				assert.Equal(t, "deny_policy_block", gjson.GetBytes(rpcErr.Data, "reasonCode").String())
			} else {
				require.NoError(t, err)
				assert.True(t, denial.IsError)
				assert.Subset(t, denial.Meta["toolgate/error"], map[string]any{"reasonCode": "deny_policy_block"})
			}

			sendNote := func() *mcp.CallToolResult {
				result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "notes__send_note", Arguments: json.RawMessage(`{"text":"late"}`)})
				require.NoError(t, err)
				return result
			}
			result := sendNote()
			require.True(t, result.IsError)
			require.Empty(t, u.listToolCalls())
			c.postDecision(c.admin, "approve", result.Meta["toolgate/pending"].(map[string]any)["actionRequestId"].(string)).requireOK()
			waitUntil(t, "a retry returned the result", func() bool { result = sendNote(); return !result.IsError })
			assert.Equal(t, map[string]any{"text": "late"}, result.StructuredContent)
			assert.Len(t, u.listToolCalls(), 1)
		})
	}
}

func TestTypeScriptClientReceivesResultAfterLateApproval(t *testing.T) {
	t.Parallel()
	for _, sdkVersion := range []string{"v1", "v2"} {
		t.Run(sdkVersion, func(t *testing.T) {
			c := newCompany(t)
			g, u := c.setUpNotesGateway(1)
			script := newNodeCommand(t, "typescript_client.js", sdkVersion, g.URL+g.path)
			var stderr strings.Builder
			script.Env, script.Stderr = append(script.Env, "GATEWAY_TOKEN="+g.Key), &stderr
			output, err := script.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, script.Start())
			lines := bufio.NewScanner(output)
			readStep := func() apiResponse {
				if !lines.Scan() {
					t.Fatal(script.Wait(), stderr.String())
				}
				return apiResponse{apiclient.Response{Body: []byte(`{"result":` + lines.Text() + `}`)}, t}
			}

			assert.Equal(t, []string{"notes__echo", "notes__send_note", "toolgate_wait"}, readStep().getStrings("result.tools.#.name"))
			readStep().requireToolText(`{"text":"hello"}`)
			readStep().requireErrorResult("deny_policy_block")
			_, declinedRequestID := readStep().requirePendingResult()
			c.postDecision(c.admin, "decline", declinedRequestID).requireOK()
			readStep().requireErrorResult("action_declined")
			_, requestID := readStep().requirePendingResult()
			require.Len(t, u.listToolCalls(), 1)
			c.postDecision(c.admin, "approve", requestID).requireOK()
			readStep().requireToolText(`{"text":"late"}`)
			require.NoError(t, script.Wait(), stderr.String())
			assert.Len(t, u.listToolCalls(), 2)
		})
	}
}

func TestProgressIsForwardedWithProgressToken(t *testing.T) {
	c := newCompany(t)
	u, server := newMCPUpstream(t)
	notifications := make(chan *mcp.ProgressNotificationParams, 10)
	release := make(chan struct{}, 1)
	addTool(server, "build", "", func(ctx context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		err := call.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: call.Params.GetProgressToken(), Progress: 1, Total: 2, Message: "half"})
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return newTextResult("built"), err
	})
	c.connectMCP("ci", u)
	g := c.createGateway(c.allowAllTools(), "")

	for _, revision := range mcpRevisions {
		session := g.connectSDKClient(revision, &mcp.ClientOptions{ProgressNotificationHandler: func(_ context.Context, notification *mcp.ProgressNotificationClientRequest) {
			notifications <- notification.Params
			release <- struct{}{} // the call completes only if the notification arrives while it runs
		}})
		call := &mcp.CallToolParams{Name: "ci__build"}
		call.SetProgressToken("mine")
		_, err := session.CallTool(t.Context(), call)
		require.NoError(t, err)
		assert.Equal(t, &mcp.ProgressNotificationParams{ProgressToken: "mine", Progress: 1, Total: 2, Message: "half"}, <-notifications)
	}

	release <- struct{}{}
	g.withRequestHeader("Accept", "application/json, text/event-stream").callTool("ci__build", `{}`).requireToolText("built") // the response is plain JSON, because the request has no progress token
}
