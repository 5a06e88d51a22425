package e2e

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

const statelessRevision = "2026-07-28"

// mcpClient sends raw JSON-RPC requests to a gateway with one of its tokens.
type mcpClient struct {
	client
	id, tokenID, path string
	capabilities      string // client capabilities as JSON; if set, requests use statelessRevision
}

// createGateway creates a gateway for profileID, and returns a client with a new token. extraFields is empty or starts with a comma.
func (c *company) createGateway(profileID, extraFields string, args ...any) mcpClient {
	c.t.Helper()
	created := c.admin.post(c.toolsPath+"/gateways", `{"name": %q, "profileId": %q %s}`, rand.Text(), profileID, fmt.Sprintf(extraFields, args...)).
		requireStatus(http.StatusCreated)
	return c.createGatewayToken(mcpClient{id: created.requireString("id"), path: created.requireString("endpointPath")}, "")
}

// createGatewayToken returns a client of g's gateway with a new token.
func (c *company) createGatewayToken(g mcpClient, extraFields string) mcpClient {
	c.t.Helper()
	issued := c.postGatewayToken(g.id, extraFields).requireStatus(http.StatusCreated)
	g.client, g.tokenID = c.admin.withKey(issued.requireString("token")), issued.requireString("id")
	return g
}

func (c *company) postGatewayToken(gatewayID, extraFields string) apiResponse {
	c.t.Helper()
	return c.admin.post("/api/tool-gateway/gateways/"+gatewayID+"/tokens",
		`{"companyId": %q, "name": "test", "clientLabel": "test", "ownerNote": "test" %s}`, c.id, extraFields)
}

func (c *company) patchGateway(g mcpClient, fields string, args ...any) apiResponse {
	c.t.Helper()
	return c.admin.patch("/api/tool-gateway/gateways/"+g.id, `{"companyId": %q, %s}`, c.id, fmt.Sprintf(fields, args...))
}

// withStatelessRevision returns a client that uses statelessRevision and declares capabilities.
func (g mcpClient) withStatelessRevision(capabilities string) mcpClient {
	g.capabilities = capabilities
	return g.withRequestHeader("Mcp-Protocol-Version", statelessRevision)
}

func (g mcpClient) withRequestHeader(name, value string) mcpClient {
	g.client = g.withHeader(name, value)
	return g
}

// sendRPC sends a JSON-RPC request. params holds the members of the params object, without braces.
func (g mcpClient) sendRPC(method, params string) apiResponse {
	g.t.Helper()
	if g.capabilities != "" {
		g = g.withRequestHeader("Mcp-Method", method)
		if name := gjson.Get("{"+params+"}", "[name,taskId,uri].0"); name.Exists() {
			g = g.withRequestHeader("Mcp-Name", name.String())
		}
		if params != "" {
			params += ","
		}
		params += fmt.Sprintf(`"_meta": {"io.modelcontextprotocol/protocolVersion": %q, "io.modelcontextprotocol/clientCapabilities": %s}`, statelessRevision,
			g.capabilities)
	}
	return g.post(g.path, `{"jsonrpc": "2.0", "id": 1, "method": %q, "params": {%s}}`, method, params)
}

func (g mcpClient) listTools() apiResponse {
	g.t.Helper()
	return g.sendRPC("tools/list", "").requireOK()
}

func (g mcpClient) listToolNames() []string {
	g.t.Helper()
	return g.listTools().requireNoField("error").getStrings("result.tools.#.name")
}

func (g mcpClient) callTool(tool, arguments string) apiResponse {
	g.t.Helper()
	return g.sendRPC("tools/call", fmt.Sprintf(`"name": %q, "arguments": %s`, tool, arguments)).requireOK()
}

// requireToolText requires a successful tool result whose first content block is text.
func (r apiResponse) requireToolText(text string) apiResponse {
	r.t.Helper()
	require.False(r.t, r.getField("result.isError").Bool(), "%.2000s", r.Body)
	return r.requireField("result.content.0.text", text)
}

// requireRPCError requires a JSON-RPC error with reasonCode.
func (r apiResponse) requireRPCError(reasonCode string) apiResponse {
	r.t.Helper()
	return r.requireNoField("result").requireField("error.data.reasonCode", reasonCode)
}

// requireErrorResult requires an isError result that Toolgate generated for reasonCode, and returns its last text block.
func (r apiResponse) requireErrorResult(reasonCode string) string {
	r.t.Helper()
	r.requireField("result.isError", "true").requireField("result._meta.toolgate/error.reasonCode", reasonCode)
	return r.requireString("result.content.@reverse.0.text")
}

// requirePendingResult requires the tool result of a pending call, and returns the invocation ID and the action request ID.
func (r apiResponse) requirePendingResult() (invocationID, requestID string) {
	r.t.Helper()
	r.requireField("result.isError", "true")
	return r.requireString("result._meta.toolgate/pending.invocationId"), r.requireString("result._meta.toolgate/pending.actionRequestId")
}

// newMCPUpstream starts a stateless MCP SDK server whose tools return their arguments as text. The caller can add tools to the returned server.
func newMCPUpstream(t *testing.T, toolNames ...string) (*fakeUpstream, *mcp.Server) {
	server := mcp.NewServer(&mcp.Implementation{Name: "upstream", Version: "1"}, &mcp.ServerOptions{Capabilities: newStaticCapabilities()})
	for _, name := range toolNames {
		addTool(server, name, "Repeats its arguments", echoArguments)
	}
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true})
	return newFakeUpstream(t, handler.ServeHTTP), server
}

func addTool(server *mcp.Server, name, description string, handler mcp.ToolHandler) {
	server.AddTool(&mcp.Tool{Name: name, Description: description, InputSchema: json.RawMessage(`{"type":"object"}`)}, handler)
}

func echoArguments(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
	return newTextResult(string(call.Params.Arguments)), nil
}

func newTextResult(text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}

// connectMCP connects an MCP upstream that requires no credential. Its tools are named name__tool.
func (c *company) connectMCP(name string, u *fakeUpstream) string {
	c.t.Helper()
	return c.createConnection(name, `"transport": "remote_http", "config": {"url": %q}`, u.URL)
}

// listToolCalls returns the tools/call requests that the upstream received.
func (u *fakeUpstream) listToolCalls() (calls []recordedRequest) {
	for _, request := range u.listRequests() {
		if gjson.Get(request.Body, "method").String() == "tools/call" {
			calls = append(calls, request)
		}
	}
	return calls
}
