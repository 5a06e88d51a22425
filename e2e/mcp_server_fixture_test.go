package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"
)

// fakeMCPServer is a stateful MCP SDK server whose tools a test can change. Its tools/list page size is 3.
// It records each call, and its default tools return their arguments.
type fakeMCPServer struct {
	*fakeUpstream
	sdk *mcp.Server

	callsMu sync.Mutex
	calls   []string // "tool arguments"
}

// newStaticCapabilities omits listChanged, so that Toolgate opens no listener, and only the test refreshes the catalog.
func newStaticCapabilities() *mcp.ServerCapabilities {
	return &mcp.ServerCapabilities{Tools: &mcp.ToolCapabilities{}}
}

func newFakeMCPServer(t *testing.T, names ...string) *fakeMCPServer {
	mcpServer := &fakeMCPServer{sdk: mcp.NewServer(&mcp.Implementation{Name: "toolbox", Version: "1"}, &mcp.ServerOptions{PageSize: 3, Capabilities: newStaticCapabilities()})}
	mcpServer.fakeUpstream = newFakeUpstream(t, mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return mcpServer.sdk }, nil).ServeHTTP)
	for _, name := range names {
		mcpServer.setEchoTool(name, "Does "+name)
	}
	return mcpServer
}

// setEchoTool adds or replaces a tool that returns its arguments.
func (server *fakeMCPServer) setEchoTool(name, description string) {
	server.setTool(&mcp.Tool{Name: name, Description: description}, func(_ context.Context, arguments string) *mcp.CallToolResult {
		return newTextResult(arguments)
	})
}

func (server *fakeMCPServer) setTool(tool *mcp.Tool, run func(ctx context.Context, arguments string) *mcp.CallToolResult) {
	if tool.InputSchema == nil {
		tool.InputSchema = json.RawMessage(`{"type": "object"}`)
	}
	server.sdk.AddTool(tool, func(ctx context.Context, request *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		server.callsMu.Lock()
		server.calls = append(server.calls, tool.Name+" "+string(request.Params.Arguments))
		server.callsMu.Unlock()
		return run(ctx, string(request.Params.Arguments)), nil
	})
}

func (server *fakeMCPServer) listCalls() []string {
	server.callsMu.Lock()
	defer server.callsMu.Unlock()
	return append([]string{}, server.calls...)
}

// connectFakeMCPServer starts a fakeMCPServer with tools, connects it as name, and returns it with the connection's ID and API path.
func (c *company) connectFakeMCPServer(name string, tools ...string) (mcpServer *fakeMCPServer, id, path string) {
	c.t.Helper()
	mcpServer = newFakeMCPServer(c.t, tools...)
	id = c.createConnection(name, `"transport": "remote_http", "config": {"url": %q}`, mcpServer.URL)
	return mcpServer, id, "/api/tool-connections/" + id
}

// refreshCatalog rediscovers the tools of the connection at path.
func (c *company) refreshCatalog(path string) apiResponse {
	c.t.Helper()
	return c.admin.post(path+"/catalog/refresh", `{}`).requireOK()
}

// getCatalogEntry returns the catalog entry with name of the connection at path.
func (c *company) getCatalogEntry(path, name string) apiResponse {
	c.t.Helper()
	return c.admin.get(path + "/catalog").requireOK().selectField(`catalog.#(name=="` + name + `")`)
}

// selectField returns a response whose body is the value at path, which must exist.
func (r apiResponse) selectField(path string) apiResponse {
	r.t.Helper()
	require.True(r.t, r.getField(path).Exists(), "%s in %.2000s", path, r.Body)
	r.Body = []byte(r.getField(path).Raw)
	return r
}

// agentSession is a client that authenticates only with a session token.
type agentSession struct {
	client
	id, runID string
	runClient client // authenticates with the run token
}

// openSession starts a run with runContext, and opens a session with the run token.
func (c *company) openSession(a agent, runContext string, args ...any) agentSession {
	c.t.Helper()
	run := c.admin.post("/api/agents/"+a.id+"/runs", runContext, args...).requireStatus(http.StatusCreated)
	runClient := c.admin.withKey(run.requireString("token"))
	session := c.newSessionClient(runClient.post("/api/tool-gateway/sessions", `{}`))
	session.runID, session.runClient = run.requireString("id"), runClient
	return session
}

func (c *company) newSessionClient(created apiResponse) agentSession {
	c.t.Helper()
	token := created.requireStatus(http.StatusCreated).requireString("token")
	return agentSession{client: c.admin.withKey("").withHeader("X-Paperclip-Tool-Gateway-Token", token), id: created.requireString("sessionId")}
}

func (s agentSession) listTools() apiResponse {
	s.t.Helper()
	return s.get("/api/tool-gateway/tools")
}

func (s agentSession) listToolNames() []string {
	s.t.Helper()
	return s.listTools().requireOK().getStrings("#.name")
}

// callTool calls tool with parameters. extraFields is a format string for further JSON members, followed by its arguments.
func (s agentSession) callTool(tool, parameters string, extraFields ...any) apiResponse {
	s.t.Helper()
	fields := ""
	if len(extraFields) > 0 {
		fields = ", " + fmt.Sprintf(extraFields[0].(string), extraFields[1:]...)
	}
	return s.post("/api/tool-gateway/tools/call", `{"tool": %q, "parameters": %s%s}`, tool, parameters, fields)
}

// requireError requires status and the reasonCode field.
func (r apiResponse) requireError(status int, reasonCode string) apiResponse {
	r.t.Helper()
	return r.requireStatus(status).requireField("reasonCode", reasonCode)
}

// requireApprovalRequired requires the session error approval_required, and returns the action request ID.
func (r apiResponse) requireApprovalRequired() string {
	r.t.Helper()
	return r.requireError(http.StatusConflict, "approval_required").requireString("actionRequestId")
}

// queryAudit requests the company's audit feed as actor, with the additional parameters in query.
func (c *company) queryAudit(actor client, query string) apiResponse {
	c.t.Helper()
	return actor.get("/api/tool-gateway/audit?companyId=" + c.id + "&" + query)
}

// setPermissions replaces a member's permission grants.
func (c *company) setPermissions(memberID, grants string, args ...any) {
	c.t.Helper()
	c.admin.patch(c.path+"/members/"+memberID+"/permissions", `{"grants": [%s]}`, fmt.Sprintf(grants, args...)).requireOK()
}
