package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGatewayManagement(t *testing.T) {
	c := newCompany(t)
	profileID, gatewaysPath := c.allowAllTools(), c.toolsPath+"/gateways"
	created := c.admin.post(gatewaysPath, `{"name": "My Editor; $(x)", "profileId": %q, "metadataPolicy": {"forwardAgentId": true}}`, profileID).
		requireStatus(http.StatusCreated).requireField("status", "active").requireField("slug", "my-editor-x").requireField("defaultProfileMode", "gateway_only").
		requireField("contextScopeType", "none").requireField("tokens", "[]").
		requireField("authConfig.bearer", `{"enabled":true,"tokenPrefix":"pcgw","defaultTtlSeconds":7776000,"requireFiniteExpiry":true,"longLivedTokenRequiresOverride":true,"personalTokens":false}`).requireField("headerPolicy.callerPassthrough", `{"enabled":false,"allowedHeaders":[]}`).requireField("metadataPolicy.forwardCorrelationId", "true").requireField("onDemandToolsConfig", `{"enabled":false,"searchToolName":"search_tools","runToolName":"run_tool"}`)
	assert.Regexp(t, `^/mcp/gateways/gw_[0-9a-f]{32}$`, created.requireString("endpointPath"))
	assert.Subset(t, created.getStrings("clientSnippets.#.client"), []string{"cursor", "claude_desktop", "vscode", "claude_code", "opencode"})
	for _, text := range created.getStrings("clientSnippets.#.text") {
		assert.Contains(t, text, c.server.URL+created.requireString("endpointPath"))
		assert.NotRegexp(t, `%!|\$\(`, text)
	}
	g := mcpClient{id: created.requireString("id")}

	c.admin.post(gatewaysPath, `{"name": "My Editor; $(x)", "profileId": %q}`, profileID).requireStatus(http.StatusConflict)
	c.admin.post(gatewaysPath, `{"name": "b", "profileId": %q}`, c.server.createCompany(t).allowAllTools()).requireStatus(http.StatusUnprocessableEntity)
	c.createUser("operator").get(gatewaysPath).requireStatus(http.StatusForbidden).requireField("error", "Missing permission: tools:admin")
	c.admin.post(gatewaysPath, `{}`).requireStatus(http.StatusUnprocessableEntity).requireField("error", "Invalid gateway payload").
		requireField("issues.#.path.0", `["name","profileId"]`)
	for _, fields := range []string{
		`"name": ""`, `"slug": ""`, `"displaySlug": ""`, `"defaultProfileMode": "all"`, `"novel": 1`, `"agentId": "x"`, `"authConfig": {"oauth": {"enabled": true}}`,
		`"authConfig": {"bearer": {"tokenPrefix": "a b"}}`, `"onDemandToolsConfig": {"runToolName": "search_tools"}`,
		`"headerPolicy": {"callerPassthrough": {"allowedHeaders": ["Authorization"]}}`,
		`"headerPolicy": {"callerPassthrough": {"allowedHeaders": ["x-paperclip-agent-id"]}}`,
		`"headerPolicy": {"staticHeaders": [{"name": "X-A", "value": "a\r\nX-B: b"}]}`,
		`"headerPolicy": {"staticHeaders": [{"name": "X-API-Key", "value": "in clear"}]}`,
		`"headerPolicy": {"staticHeaders": [{"name": "Host", "value": "a"}]}`, `"headerPolicy": {"staticHeaders": [{"name": "X-A"}]}`,
		`"headerPolicy": {"generatedMetadata": {"allowedHeaders": ["X-Novel"]}}`,
	} {
		c.patchGateway(g, "%s", fields).requireStatus(http.StatusUnprocessableEntity).requireField("error", "Invalid gateway payload").
			requireString("issues.0.message")
	}
	c.admin.patch("/api/tool-gateway/gateways/"+g.id, `{"name": "a"}`).requireStatus(http.StatusBadRequest).requireField("error", "companyId is required")
	c.admin.patch("/api/tool-gateway/gateways/"+g.id, `{"companyId": %q}`, c.id).requireStatus(http.StatusUnprocessableEntity)
	c.server.createCompany(t).patchGateway(g, `"name": "a"`).requireStatus(http.StatusNotFound)
	c.patchGateway(g, `"metadataPolicy": {"forwardRunId": true}`).requireOK().requireField("metadataPolicy.forwardRunId", "true").
		requireField("metadataPolicy.forwardAgentId", "true").requireField("gatewayPublicId", created.requireString("gatewayPublicId"))

	c.admin.send(http.MethodDelete, "/api/tool-profiles/"+profileID, `{"force": true}`).requireStatus(http.StatusConflict)
	c.patchGateway(g, `"status": "archived"`).requireOK().requireString("archivedAt")
	c.admin.get(gatewaysPath).requireOK().requireField("gateways", "[]")
	c.postGatewayToken(g.id, "").requireStatus(http.StatusConflict)
	c.admin.send(http.MethodDelete, "/api/tool-profiles/"+profileID, `{"force": true}`).requireOK()
}

func TestGatewayTokens(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	issued := c.postGatewayToken(g.id, "").requireStatus(http.StatusCreated).requireField("allowedActions", `["tools/list","tools/call"]`).
		requireField("subjectType", "gateway_client")
	assert.Regexp(t, `^pcgw_[0-9a-f-]{36}\.[\w-]{43}$`, issued.requireString("token"))
	assert.Contains(t, issued.requireString("clientSnippets.0.text"), issued.requireString("token"))
	assert.WithinDuration(t, time.Now().AddDate(0, 0, 90), issued.getField("expiresAt").Time(), 2*time.Hour)
	gatewayList := c.admin.get(c.toolsPath+"/gateways").requireField("gateways.0.tokens.1.tokenPrefix", issued.requireString("token")[:13])
	assert.NotContains(t, gatewayList.String()+c.queryAudit(c.admin, "").String(), issued.requireString("token")[42:])

	c.postGatewayToken(g.id, `, "expiresAt": null`).requireStatus(http.StatusUnprocessableEntity).
		requireField("error", "Non-expiring gateway tokens require an override reason")
	c.postGatewayToken(g.id, `, "expiresAt": null, "expiryOverrideReason": "A kiosk"`).requireStatus(http.StatusCreated).requireField("expiresAt", "").
		requireString("expiryOverrideAt")
	c.postGatewayToken(g.id, `, "expiresAt": "2099-01-31"`).requireStatus(http.StatusCreated).requireField("expiresAt", "2099-01-31T00:00:00.000Z")
	for _, subject := range []string{"agent", "heartbeat_run", "member"} {
		c.postGatewayToken(g.id, `, "subjectType": "`+subject+`"`).requireStatus(http.StatusUnprocessableEntity).
			requireField("issues.0.message", `subjectType must be "gateway_client"`)
	}
	for _, fields := range []string{`"allowedActions": []`, `"allowedActions": ["prompts/list"]`, `"expiresAt": "2001-01-01"`, `"expiresAt": 7`} {
		c.postGatewayToken(g.id, ", "+fields).requireStatus(http.StatusUnprocessableEntity).requireString("issues.0.message")
	}

	listOnlyClient, callOnlyClient := c.createGatewayToken(g, `, "allowedActions": ["tools/list"]`), c.createGatewayToken(g, `, "allowedActions": ["tools/call"]`)
	assert.NotEmpty(t, listOnlyClient.listToolNames())
	listOnlyClient.callTool("notes__echo", `{}`).requireRPCError("gateway_token_action_denied")
	callOnlyClient.listTools().requireRPCError("gateway_token_action_denied")
	callOnlyClient.callTool("notes__echo", `{}`).requireToolText(`{}`)

	requireUnauthorized := func(g mcpClient, reasonCode string) {
		t.Helper()
		g.sendRPC("ping", "").requireStatus(http.StatusUnauthorized).requireRPCError(reasonCode).requireField("id", "1")
	}
	otherGateway := c.createGateway(c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "none", "name": "None"}`), "")
	otherGateway.path = g.path
	requireUnauthorized(otherGateway, "gateway_token_invalid")
	requireUnauthorized(mcpClient{client: c.admin, path: g.path}, "gateway_token_invalid")
	c.admin.post("/api/tool-gateway/gateway-tokens/"+callOnlyClient.tokenID+"/revoke", `{"companyId": %q}`, c.id).requireOK().requireString("revokedAt")
	requireUnauthorized(callOnlyClient, "gateway_token_revoked")
	c.patchGateway(g, `"authConfig": {"bearer": {"enabled": false}}`).requireOK()
	requireUnauthorized(g, "gateway_disabled")
	c.queryAudit(c.admin, "outcome=blocked").requireField("events.0.action", "tool_gateway.session_rejected")

	c.patchGateway(g, `"authConfig": {"bearer": {"enabled": true, "tokenPrefix": "team", "defaultTtlSeconds": 1}}`).requireOK()
	shortLivedClient := c.createGatewayToken(g, "")
	assert.True(t, strings.HasPrefix(shortLivedClient.Key, "team_"))
	waitUntil(t, "the token expired", func() bool { return shortLivedClient.sendRPC("ping", "").Status != http.StatusOK })
	requireUnauthorized(shortLivedClient, "gateway_token_expired")
	c.patchGateway(g, `"authConfig": {"bearer": {"requireFiniteExpiry": false}}`).requireOK()
	c.postGatewayToken(g.id, "").requireStatus(http.StatusUnprocessableEntity)
	c.patchGateway(g, `"authConfig": {"bearer": {"longLivedTokenRequiresOverride": false}}`).requireOK()
	c.createGatewayToken(g, "").sendRPC("ping", "").requireOK()
}

func TestGatewayHeaders(t *testing.T) {
	c := newCompany(t)
	u := newRawMCPUpstream(t, `{"name":"echo"}`, func(w http.ResponseWriter, r *http.Request, _ string) string {
		w.Header().Set("Etag", `"v1"`)
		w.Header().Set("Set-Cookie", "a=b")
		return fmt.Sprintf(`{"content":[{"type":"text","text":%q}]}`, "key: "+strings.TrimPrefix(r.Header.Get("X-Tenant-Token"), "Bearer "))
	})
	c.connectMCP("raw", u)
	agent, projectID := c.createAgent(), uuid.New().String()
	g := c.createGateway(c.allowAllTools(), `, "agentId": %q, "contextScopeType": "project", "contextScopeId": %q`, agent.id, projectID).
		withRequestHeader("X-Trace", "mine").withRequestHeader("X-Team", "mine").withRequestHeader("X-Other", "mine").
		withRequestHeader("X-Paperclip-Agent-Id", "mine").withRequestHeader("Mcp-Protocol-Version", "2025-06-18")
	getSentHeaders := func() map[string]string {
		calls, headers := u.listToolCalls(), map[string]string{}
		for name, values := range calls[len(calls)-1].Header {
			if strings.HasPrefix(name, "X-") || name == "Authorization" {
				headers[name] = strings.Join(values, ",")
			}
		}
		return headers
	}

	responseHeaders := g.callTool("raw__echo", `{}`).Header
	id := c.queryAudit(c.admin, "outcome=allowed").requireString("events.0.details.invocationId")
	assert.Equal(t, map[string]string{"X-Paperclip-Correlation-Id": id}, getSentHeaders())
	assert.Equal(t, []string{`"v1"`, "2025-06-18", ""},
		[]string{responseHeaders.Get("Etag"), responseHeaders.Get("Mcp-Protocol-Version"), responseHeaders.Get("Set-Cookie")})

	secretID := c.createSecret("Bearer " + u.key)
	policy := fmt.Sprintf(`"headerPolicy": {
		"callerPassthrough": {"enabled": true, "allowedHeaders": ["x-trace", "x-team"]}, "generatedMetadata": {"enabled": true},
		"staticHeaders": [{"name": "X-Team", "value": "docs"}, {"name": "X-Tenant-Token", "valueRef": %q}],
		"responseHeaders": {"forwardMcpRequiredHeaders": false, "forwardSafeCacheHeaders": false}}`, secretID)
	toolsAdmin := c.createUser("operator")
	c.setPermissions(toolsAdmin.memberID, `{"permissionKey": "tools:admin"}`)
	toolsAdmin.patch("/api/tool-gateway/gateways/"+g.id, `{"companyId": %q, %s}`, c.id, policy).requireStatus(http.StatusForbidden).
		requireField("code", "secret_owner_required")
	c.patchGateway(g, `%s, "metadataPolicy": {
		"forwardCorrelationId": false, "forwardCompanyId": true, "forwardGatewayId": true, "forwardAgentId": true, "forwardProjectId": true, "forwardIssueId": true}`, policy).requireOK()

	echoResponse := g.callTool("raw__echo", `{}`).requireToolText("key: [REDACTED]")
	assert.Empty(t, echoResponse.Header.Get("Etag")+echoResponse.Header.Get("Mcp-Protocol-Version"))
	assert.Equal(t, map[string]string{
		"X-Trace": "mine", "X-Team": "docs", "X-Tenant-Token": "Bearer " + u.key, "X-Paperclip-Company-Id": c.id, "X-Paperclip-Gateway-Id": g.id,
		"X-Paperclip-Agent-Id": agent.id, "X-Paperclip-Project-Id": projectID, "X-Paperclip-Gateway-Session-Id": g.tokenID, "X-Paperclip-Tool-Name": "raw__echo",
	}, getSentHeaders())

	c.createApprovalPolicy("echo")
	c.patchGateway(g, `"approvalWaitSeconds": 0`).requireOK()
	id, requestID := g.callTool("raw__echo", `{}`).requirePendingResult()
	c.admin.post("/api/secrets/"+secretID+"/rotate", `{"value": "rotated while it waited"}`).requireOK()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	g.waitForResult(id).requireToolText("key: [REDACTED]")
	assert.Equal(t, []string{"rotated while it waited", "mine"}, []string{getSentHeaders()["X-Tenant-Token"], getSentHeaders()["X-Trace"]})
	c.admin.delete("/api/secrets/" + secretID).requireStatus(http.StatusConflict)
}

func TestGatewayProfileModes(t *testing.T) {
	c := newCompany(t)
	u, _ := newMCPUpstream(t, "both", "context", "gateway", "neither", "excluded")
	c.connectMCP("t", u)
	formatEntry := func(effect, tool string) string {
		return fmt.Sprintf(`{"selectorType": "tool_name", "effect": %q, "toolName": "t__%s"}`, effect, tool)
	}
	agent := c.createAgent()
	contextProfileID := c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "context", "name": "Context", "entries": [%s, %s, %s]}`,
		formatEntry("include", "both"), formatEntry("include", "context"), formatEntry("include", "excluded"))
	c.admin.post(c.toolsPath+"/profiles/"+contextProfileID+"/bind", `{"targetType": "agent", "targetId": %q}`, agent.id).requireStatus(http.StatusCreated)
	gatewayProfileID := c.admin.createResource(c.toolsPath+"/profiles",
		`{"profileKey": "ceiling", "name": "Ceiling", "defaultAction": "allow", "entries": [%s, %s, %s]}`,
		formatEntry("include", "both"), formatEntry("include", "gateway"), formatEntry("exclude", "excluded"))
	c.createPolicy("allow", `"selectors": {"toolName": "excluded"}`)
	g := c.createGateway(gatewayProfileID, `, "agentId": %q`, agent.id)

	for mode, expected := range map[string][]string{
		"gateway_only":                 {"t__both", "t__context", "t__gateway", "t__neither"},
		"inherit_context_then_gateway": {"t__both", "t__context"},
		"gateway_then_context":         {"t__both", "t__context", "t__gateway"},
	} {
		c.patchGateway(g, `"defaultProfileMode": %q`, mode).requireOK()
		assert.Equal(t, expected, g.listToolNames(), mode)
		var executedTools []string
		for _, tool := range []string{"t__both", "t__context", "t__excluded", "t__gateway", "t__neither"} {
			if g.callTool(tool, `{}`).getField("result").Exists() {
				executedTools = append(executedTools, tool)
			}
		}
		assert.Equal(t, expected, executedTools, mode)
	}
	c.patchGateway(g, `"defaultProfileMode": "gateway_only", "profileId": %q`, contextProfileID).requireOK()
	assert.Equal(t, []string{"t__both", "t__context", "t__excluded"}, g.listToolNames(), "the previous profile must no longer apply")
}

func TestGatewayWithUpstreamNames(t *testing.T) {
	c := newCompany(t)
	first, _ := newMCPUpstream(t, "shared", "alone", "b__shared")
	second, _ := newMCPUpstream(t, "shared")
	c.connectMCP("a", first)
	c.connectMCP("b", second)
	g := c.createGateway(c.allowAllTools(), `, "toolNaming": "upstream"`)
	assert.Equal(t, []string{"alone", "a__b__shared", "a__shared", "b__shared"}, g.listToolNames())
	g.callTool("alone", `{}`).requireToolText(`{}`)
	g.callTool("shared", `{}`).requireRPCError("tool_not_found")

	c.createPolicy("block", `"selectors": {"toolName": "a__shared"}`)
	require.Contains(t, g.listToolNames(), "shared")
	g.callTool("shared", `{}`).requireToolText(`{}`)
	g.callTool("b__shared", `{}`).requireToolText(`{}`)
	assert.Len(t, first.listToolCalls(), 1)
	assert.Len(t, second.listToolCalls(), 2)
}

func TestToolsOnDemand(t *testing.T) {
	c := newCompany(t)
	u, server := newMCPUpstream(t)
	for name, description := range map[string]string{
		"createIssue":       "Opens a new issue in a repository",
		"list_issues":       "Lists the issues of a repository, newest first, with their labels and the people who are assigned",
		"create_branch":     "Creates a branch, perhaps for an issue",
		"list_repositories": "Lists what the user can see",
		"delete_issue":      "Deletes an issue",
		"get_weather":       "Tells the weather",
	} {
		addTool(server, name, description, echoArguments)
	}
	c.connectMCP("forge", u)
	c.createPolicy("block", `"selectors": {"toolName": "delete_issue"}`)
	g := c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 0, "onDemandToolsConfig": {"enabled": true}`)
	assert.Equal(t, []string{"search_tools", "run_tool"}, g.listToolNames())

	searchTools := func(arguments string) []string {
		return g.callTool("search_tools", arguments).requireNoField("error").getStrings("result.structuredContent.tools.#.name")
	}
	assert.Equal(t, []string{"forge__createIssue", "forge__create_branch", "forge__list_issues"}, searchTools(`{"query": "Create issues"}`))
	assert.Equal(t, []string{"forge__list_repositories"}, searchTools(`{"query": "repo", "limit": 1}`))
	assert.Empty(t, searchTools(`{"query": "delete"}`))
	assert.Len(t, searchTools(`{}`), 5)
	g.callTool("search_tools", `{"limit": 51}`).requireRPCError("invalid_parameters")
	c.createGatewayToken(g, `, "allowedActions": ["tools/call"]`).callTool("search_tools", `{}`).requireRPCError("gateway_token_action_denied")

	g.callTool("run_tool", `{"tool": "forge__get_weather", "arguments": {"n":4611686018427387907}}`).requireToolText(`{"n":4611686018427387907}`)
	g.callTool("run_tool", `{"tool": "forge__delete_issue"}`).requireRPCError("deny_policy_block")
	g.callTool("run_tool", `{"tool": "run_tool"}`).requireRPCError("tool_not_found")
	c.createApprovalPolicy("createIssue")
	g.callTool("run_tool", `{"tool": "forge__createIssue"}`).requirePendingResult()
	c.patchGateway(g, `"onDemandToolsConfig": {"searchToolName": "find"}`).requireOK()
	assert.Equal(t, []string{"find", "run_tool", "toolgate_wait"}, g.listToolNames())
	assert.Len(t, u.listToolCalls(), 1)
}
