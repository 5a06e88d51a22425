package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/e2e/instance"
	"toolgate/internal/cli/apiclient"
)

func TestGatewayListsAndCallsTools(t *testing.T) {
	c := newCompany(t)
	u, _ := newMCPUpstream(t, "echo", "send_note")
	c.connectMCP("notes", u)
	g := c.createGateway(c.allowAllTools(), "")
	byID := g
	byID.path = "/api/tool-gateway/gateways/" + g.id + "/mcp"

	for _, caller := range []mcpClient{g, byID, g.withStatelessRevision("{}")} {
		require.Equal(t, []string{"notes__echo", "notes__send_note"}, caller.listToolNames())
		caller.callTool("notes__send_note", `{"text":"hello"}`).requireToolText(`{"text":"hello"}`)
	}
	require.Len(t, u.listToolCalls(), 3, "an identical request after the response must be a new call")
}

func TestGatewayProtocol(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)

	for requested, negotiated := range map[string]string{
		"": "2025-03-26", "2024-11-05": "2025-03-26", "2025-03-26": "2025-03-26", "2025-06-18": "2025-06-18", "2025-11-25": "2025-11-25", "2099-01-01": "2025-11-25",
	} {
		g.sendRPC("initialize", fmt.Sprintf(`"protocolVersion": %q`, requested)).requireOK().
			requireField("result.protocolVersion", negotiated).requireField("result.serverInfo.name", "Toolgate").
			requireField("result.capabilities.tools", `{"listChanged":true}`).requireNoField("result.capabilities.extensions")
	}
	g.post(g.path, `{"jsonrpc": "2.0", "id": 1, "method": "initialize"}`).requireOK().requireField("result.protocolVersion", "2025-03-26")
	assert.Empty(t, g.post(g.path, `{"jsonrpc": "2.0", "method": "notifications/initialized"}`).requireStatus(http.StatusAccepted).Body)
	g.sendRPC("ping", "").requireOK().requireField("result", "{}")
	g.post(g.path, `{"jsonrpc": "2.0", "id": "a", "method": "tools/list"}`).requireOK().requireField("id", "a").requireField("result.tools.#", "3")
	g.sendRPC("unknown/method", "").requireStatus(http.StatusNotFound).requireField("error.code", "-32601").requireField("error.message", "Method not found")
	g.sendRPC("tools/call", "").requireStatus(http.StatusBadRequest).requireField("error.code", "-32602").requireField("error.message", "params.name is required")
	g.withRequestHeader("Mcp-Protocol-Version", "2020-01-01").sendRPC("tools/list", "").requireStatus(http.StatusBadRequest)
	for _, path := range []string{g.path, "/api/tool-gateway/gateways/" + g.id + "/mcp"} {
		assert.Equal(t, "POST", g.get(path).requireStatus(http.StatusMethodNotAllowed).Header.Get("Allow"))
		g.withKey("").post(path, `{}`).requireStatus(http.StatusUnauthorized).requireField("error", "Bearer token is required")
	}

	for body, code := range map[string]string{
		`{"jsonrpc": "2.0", "id": 1`: "-32700",
		`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "notes__echo", "arguments": {"a": 1, "a": 2}}}`: "-32700",
		`{"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "notes__echo"}}`:                                         "-32600",
		`{"jsonrpc": "2.0", "id": {}, "method": "ping"}`:                                                                        "-32600",
		`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": 7}}`:                                            "-32602",
		`{"id": 1, "method": "ping"}`: "-32600", `7`: "-32600", `[]`: "-32600", ``: "-32600",
	} {
		g.post(g.path, body).requireStatus(http.StatusBadRequest).requireField("error.code", code)
	}
	g.callTool("notes__echo", `[]`).requireRPCError("invalid_parameters")
	g.callTool("notes__nothing", `{}`).requireRPCError("tool_not_found")
	g.callTool("notes__delete_note", `{}`).requireRPCError("deny_policy_block").requireField("error.code", "-32000").requireField("error.data.decision", "deny").
		requireString("error.data.matchedPolicyIds.0")
	c.createGatewayToken(g, `, "allowedActions": ["tools/call"]`).withStatelessRevision("{}").listTools().requireField("error.code", "-31000")
	assert.Empty(t, u.listToolCalls())

	const batch = `[{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "notes__echo", "arguments": {}}},
		{"jsonrpc": "2.0", "method": "notifications/initialized"}, {"jsonrpc": "2.0", "id": 2, "method": "nothing"}]`
	g.post(g.path, batch).requireOK().requireField("#", "2").requireField("0.result.content.0.text", "{}").requireField("1.error.code", "-32601")
	g.withRequestHeader("Mcp-Protocol-Version", "2025-06-18").post(g.path, batch).requireStatus(http.StatusBadRequest)

	c.createPolicy("rate_limit", `"selectors": {"toolName": "echo"}, "config": {"limit": 1, "windowSeconds": 31536000}`)
	g.callTool("notes__echo", `{}`).requireToolText(`{}`)
	g.callTool("notes__echo", `{}`).requireRPCError("rate_limited").requireField("error.data.rateLimitState.limit", "1")
}

func TestGatewayBehindReverseProxy(t *testing.T) {
	t.Parallel()
	c := startServer(t, "--public-url", "https://tools.example.com", "--max-listings", "1").createCompany(t)
	g := c.createGateway(c.allowAllTools(), "")
	for _, testCase := range []struct {
		host, origin string
		status       int
	}{
		{"tools.example.com", "", http.StatusOK},
		{"tools.example.com:443", "https://tools.example.com", http.StatusOK},
		{"localhost:8787", "https://tools.example.com", http.StatusOK},
		{"tools.example.com", "https://other.example.com", http.StatusForbidden},
		{"tools.example.com", "http://localhost:3000", http.StatusForbidden},
		{"tools.example.com", "null", http.StatusForbidden},
		{"other.example.com", "", http.StatusForbidden},
	} {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, g.URL+g.path, strings.NewReader(`{"jsonrpc": "2.0", "id": 1, "method": "ping"}`))
		require.NoError(t, err)
		request.Host = testCase.host
		request.Header.Set("Origin", testCase.origin)
		response, err := bearerTransport(g.Key).RoundTrip(request)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, testCase.status, response.StatusCode, "%+v", testCase)
	}
	c.admin.get(c.toolsPath+"/gateways").requireField("gateways.0.endpointUrl", "https://tools.example.com"+g.path)

	// A listing holds its permit until its audit event commits, so locking audit_events exhausts --max-listings 1.
	lock, err := c.server.openLedger(t).Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = lock.Rollback(t.Context()) }()
	_, err = lock.Exec(t.Context(), `LOCK TABLE audit_events IN SHARE MODE`)
	require.NoError(t, err)
	const listRequest = `{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}`
	first, second := g.postAsync(t.Context(), g.path, listRequest), g.postAsync(t.Context(), g.path, listRequest)
	var busyResponse apiResponse
	select {
	case busyResponse = <-first:
	case busyResponse = <-second:
		second = first
	}
	busyResponse.requireStatus(http.StatusServiceUnavailable).requireRPCError("tool_discovery_busy").requireField("error.code", "-32603").
		requireField("error.message", "Tool discovery is busy. Retry shortly.")
	require.NoError(t, lock.Rollback(t.Context()))
	(<-second).requireOK()
}

func TestDemoWithKeepFlagServesMCPClient(t *testing.T) {
	t.Parallel()
	demo := &instance.Process{Binary: binaryPath, Args: []string{"demo", "--yes", "--keep"}, LogPath: filepath.Join(t.TempDir(), "log")}
	require.NoError(t, demo.Start())
	t.Cleanup(func() { _ = demo.Stop() })
	output := demo.ReadLog()
	snippet := gjson.Get(output[strings.LastIndex(output, "\n  {\n"):], "mcpServers.toolgate-demo")
	g := mcpClient{client: client{apiclient.Client{URL: snippet.Get("url").String()}, t}}.withRequestHeader("Authorization",
		snippet.Get("headers.Authorization").String())
	pageURL := regexp.MustCompile(`http://\S+/api/page/42`).FindString(output)
	g.callTool("wiki__read", fmt.Sprintf(`{"method": "GET", "url": %q}`, pageURL)).requireField("result.structuredContent.body.edits", "1")
	require.NoError(t, demo.Stop())
	assert.NoDirExists(t, regexp.MustCompile(`\S*toolgate-demo-\d+`).FindString(output))
}
