package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
	"uuid"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
)

const sessionsPath = "/api/tool-gateway/sessions"

func TestSessionCreationRequiresMatchingRun(t *testing.T) {
	c := newCompany(t)
	agent, otherAgent, issueID := c.createAgent(), c.createAgent(), uuid.New().String()
	run := c.admin.post("/api/agents/"+agent.id+"/runs", `{"issueId": %q}`, issueID).requireStatus(http.StatusCreated)
	runFields := fmt.Sprintf(`"companyId": %q, "agentId": %q, "runId": %q`, c.id, agent.id, run.requireString("id"))

	const missingFieldsError = "companyId, agentId, and runId are required"
	for _, body := range []string{`{}`, fmt.Sprintf(`{"companyId": %q, "agentId": %q}`, c.id, agent.id)} {
		c.admin.post(sessionsPath, body).requireStatus(http.StatusBadRequest).requireField("error", missingFieldsError)
	}
	agent.post(sessionsPath, `{}`).requireStatus(http.StatusBadRequest).requireField("error", missingFieldsError)
	c.createUser("operator").post(sessionsPath, `{%s}`, runFields).requireStatus(http.StatusForbidden)

	for ttl, expected := range map[string]time.Duration{"null": 15 * time.Minute, "300000": 5 * time.Minute, "9000000000000000000": time.Hour} {
		before := time.Now().Truncate(time.Millisecond)
		created := c.admin.post(sessionsPath, `{%s, "ttlMs": %s}`, runFields, ttl).requireStatus(http.StatusCreated).
			requireField("toolsUrl", "/api/tool-gateway/tools").requireField("callUrl", "/api/tool-gateway/tools/call")
		assert.True(t, strings.HasPrefix(created.requireString("token"), "pcgt_"))
		assert.WithinRange(t, created.getField("expiresAt").Time(), before.Add(expected), time.Now().Add(expected))
	}

	// An agent cannot set its own run context, or use the context of a run without that run's token.
	runClient := agent.withKey(run.requireString("token"))
	runClient.post(sessionsPath, `{"issueId": %q}`, issueID).requireStatus(http.StatusCreated)
	runClient.post(sessionsPath, `{"projectId": %q}`, issueID).requireError(http.StatusForbidden, "run_context_mismatch")
	agent.post(sessionsPath, `{%s}`, runFields).requireError(http.StatusForbidden, "run_context_mismatch")
	otherAgent.post(sessionsPath, `{%s}`, runFields).requireError(http.StatusForbidden, "run_agent_mismatch")
	c.admin.post(sessionsPath, `{%s, "issueId": %q}`, runFields, uuid.New().String()).requireError(http.StatusForbidden, "run_context_mismatch")
	c.admin.post(sessionsPath, `{%s, "projectId": %q}`, runFields, uuid.New().String()).requireStatus(http.StatusCreated)
	agent.post(sessionsPath, `{"runId": %q}`, uuid.New().String()).requireError(http.StatusForbidden, "run_company_mismatch")
	agent.withHeader("X-Paperclip-Run-Id", agent.createResource("/api/agents/"+agent.id+"/runs", `{}`)).post(sessionsPath, `{}`).requireStatus(http.StatusCreated)

	runClient.post("/api/runs/"+run.requireString("id")+"/finish", `{}`).requireOK()
	c.admin.post(sessionsPath, `{%s}`, runFields).requireError(http.StatusForbidden, "run_inactive")
}

func TestSessionTerminationAndListingLimit(t *testing.T) {
	t.Parallel()
	c := startServer(t, "--max-listings", "1").createCompany(t)
	mcpServer, _, _ := c.connectFakeMCPServer("box", "send_note")
	c.allowAllTools()
	c.createApprovalPolicy("send_note")
	agent := c.createAgent()
	revoked, finished := c.openSession(agent, `{}`), c.openSession(agent, `{}`)
	expired := c.newSessionClient(revoked.runClient.post(sessionsPath, `{"ttlMs": 1}`))

	for _, sessionlessClient := range []client{c.admin, c.admin.withKey("")} {
		sessionlessClient.get("/api/tool-gateway/tools").requireStatus(http.StatusUnauthorized).requireField("error", "Tool gateway session token is required")
		sessionlessClient.post("/api/tool-gateway/tools/call", `{}`).requireStatus(http.StatusUnauthorized).requireField("error", "Tool gateway session token is required")
	}
	c.admin.withHeader("X-Paperclip-Tool-Gateway-Token", agent.Key).get("/api/tool-gateway/tools").requireError(http.StatusUnauthorized, "session_invalid")

	revokedRequestID, finishedRunRequestID := revoked.callTool("box__send_note", `{"n":1}`).requireApprovalRequired(),
		finished.callTool("box__send_note", `{"n":2}`).requireApprovalRequired()
	revokePath := sessionsPath + "/" + revoked.id + "/revoke"
	c.createAgent().post(revokePath, `{}`).requireError(http.StatusForbidden, "session_scope_mismatch")
	finished.runClient.post(revokePath, `{}`).requireError(http.StatusForbidden, "session_scope_mismatch")
	c.admin.post(sessionsPath+"/"+agent.keyID+"/revoke", `{}`).requireError(http.StatusNotFound, "session_not_found")
	revokedAt := agent.post(revokePath, `{}`).requireOK().requireField("sessionId", revoked.id).requireString("revokedAt")
	c.admin.post(revokePath, `{"companyId": %q}`, c.id).requireOK().requireField("revokedAt", revokedAt)
	revoked.listTools().requireError(http.StatusUnauthorized, "session_revoked")
	finished.runClient.post("/api/runs/"+finished.runID+"/finish", `{}`).requireOK()
	finished.callTool("box__send_note", `{}`).requireError(http.StatusUnauthorized, "session_run_inactive")
	waitUntil(t, "the session expired", func() bool { return expired.listTools().getField("reasonCode").String() == "session_expired" })

	c.postDecision(c.admin, "approve", revokedRequestID).requireStatus(http.StatusConflict)
	c.postDecision(c.admin, "approve", finishedRunRequestID).requireOK()
	newSession := c.openSession(agent, `{}`)
	newSession.callTool("box__send_note", `{"n":1}`, `"approvedActionRequestId": %q`, revokedRequestID).requireError(http.StatusForbidden, "deny_caller_revoked")
	newSession.callTool("box__send_note", `{"n":2}`, `"approvedActionRequestId": %q`, finishedRunRequestID).requireOK()
	assert.Equal(t, []string{`send_note {"n":2}`}, mcpServer.listCalls())

	events := c.queryAudit(c.admin, "search=tool_gateway.session").requireOK()
	assert.Equal(t, []string{"tool_gateway.session_rejected", "tool_gateway.session_revoked", "tool_gateway.session_created"},
		events.getStrings(`events.#(entityId=="`+revoked.id+`")#.action`))
	assert.Equal(t, []string{"session_expired", "session_run_inactive", "session_revoked"},
		events.getStrings(`events.#(action=="tool_gateway.session_rejected")#.reasonCode`))

	// A listing blocks while audit_events is locked, so one of two concurrent listings exceeds --max-listings 1.
	lock, err := c.server.openLedger(t).Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = lock.Rollback(t.Context()) }()
	_, err = lock.Exec(t.Context(), `LOCK audit_events IN SHARE MODE`)
	require.NoError(t, err)
	listings := make(chan apiResponse)
	for range 2 {
		go func() { listings <- newSession.listTools() }()
	}
	busyResponse := <-listings
	require.NoError(t, lock.Rollback(t.Context()))
	(<-listings).requireOK()
	busyResponse.requireError(http.StatusServiceUnavailable, "tool_discovery_busy").requireField("error", "Tool discovery is busy. Retry shortly.")
	assert.Equal(t, "1", busyResponse.Header.Get("Retry-After"))
}

func TestSessionListsAndCallsTools(t *testing.T) {
	c := newCompany(t)
	mcpServer := newFakeMCPServer(t)
	const schema = `{"type":"object","properties":{"price":{"$ref":"#/$defs/Money"}},"additionalProperties":false,"$defs":{"Money":{"type":"integer"}}}`
	const description = "a | b; `c` <id>"
	mcpServer.setTool(&mcp.Tool{Name: "get_price", Title: "Price", Description: description, InputSchema: json.RawMessage(schema), OutputSchema: json.RawMessage(`{"type":"object"}`)},
		func(_ context.Context, arguments string) *mcp.CallToolResult {
			return &mcp.CallToolResult{Meta: mcp.Meta{"trace": "1.2.3"}, StructuredContent: json.RawMessage(arguments), Content: []mcp.Content{
				&mcp.TextContent{Text: "one"}, &mcp.ImageContent{MIMEType: "image/png", Data: []byte("png")}, &mcp.TextContent{Text: "www.example.com"},
			}}
		})
	mcpServer.setTool(&mcp.Tool{Name: "get_account"}, func(context.Context, string) *mcp.CallToolResult {
		return &mcp.CallToolResult{IsError: true, Content: []mcp.Content{&mcp.TextContent{Text: "no such account"}}}
	})
	mcpServer.setEchoTool("send_note", "Sends a note.")
	mcpServer.setEchoTool("delete_all", "")
	connectionID := c.createConnection("box", `"transport": "remote_http", "config": {"url": %q}`, mcpServer.URL)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("send_note")
	blockPolicyID := c.createPolicy("block", `"description": "Too risky.", "selectors": {"riskLevel": "destructive"}`)
	session := c.openSession(agent, `{}`)

	tools := session.listTools().requireOK()
	assert.Equal(t, []string{"box__get_account", "box__get_price", "box__send_note", "wiki__read", "wiki__write"}, tools.getStrings("#.name"))
	tools.selectField("1").requireField("displayName", "Price").requireField("description", description).requireField("risk", "read").
		requireField("providerType", "mcp_remote_http").requireField("connectionId", connectionID).requireField("upstreamToolName", "get_price").
		requireField("providerMetadata.outputSchema.type", "object").requireField("mayAsk", "false")
	assert.JSONEq(t, schema, tools.getField("1.parametersSchema").Raw)
	assert.Contains(t, tools.requireField("2.mayAsk", "true").requireString("2.description"), "approve")
	c.queryAudit(c.admin, "search=discovery").requireOK().requireField("events.#", "1").requireField("events.0.details.visibleToolCount", "5").
		requireField("events.0.agentId", agent.id)

	const largeIntegerArguments = `{"price":4611686018427387907}`
	for _, status := range []string{"completed", "replayed"} {
		response := session.callTool("box__get_price", largeIntegerArguments, `"idempotencyKey": "k"`).requireOK().requireField("status", status).
			requireField("tool", "box__get_price").requireField("result.content", "one\nwww.example.com").requireNoField("result.error").selectField("result.data").
			requireField("content.1.data", "cG5n").requireField("_meta.trace", "1.2.3").requireField("isError", "false").requireField("transport", "mcp_http")
		assert.Equal(t, largeIntegerArguments, response.getField("structuredContent").Raw)
	}
	session.callTool("box__get_price", `{"price":1}`, `"idempotencyKey": "k"`).requireError(http.StatusUnprocessableEntity, "idempotency_key_reused")
	c.openSession(c.createAgent(), `{}`).callTool("box__get_price", `{"price":2}`, `"idempotencyKey": "k"`).requireOK().requireField("status", "completed")
	session.callTool("wiki.read", wiki.formatRead()).requireOK().requireField("result.data.structuredContent.body.title", "Page 42")

	failed := session.post("/api/tool-gateway/tools/call", `{"tool": "box__get_account"}`).requireOK().requireField("result.data.isError", "true").
		requireField("result.content", "no such account")
	failed.requireString("result.error")
	assert.Equal(t, []string{"tool_gateway.call_allowed", "tool_gateway.call_failed"}, c.listAuditActions(failed.requireString("invocationId")))

	for range 2 { // a retry of a denied call is also denied
		session.callTool("box__delete_all", `{}`, `"idempotencyKey": "d"`).requireError(http.StatusForbidden, "deny_policy_block").
			requireField("error", "Too risky.").requireField("decision", "deny").requireField("matchedPolicyIds.0", blockPolicyID).
			requireField("tool", "box__delete_all").requireString("invocationId")
	}
	for _, body := range []string{`{}`, `{"tool": 7}`, `{"tool": null}`, `{"tool": ""}`} {
		session.post("/api/tool-gateway/tools/call", body).requireStatus(http.StatusBadRequest).requireField("error", `"tool" is required and must be a string`)
	}
	session.callTool("box__nothing", `{}`).requireError(http.StatusNotFound, "tool_not_found").requireField("tool", "box__nothing")
	for _, parameters := range []string{`{"price":"one"}`, `{"extra":1}`, `[]`} {
		session.callTool("box__get_price", parameters).requireError(http.StatusBadRequest, "invalid_parameters")
	}
	assert.Equal(t, []string{"get_price " + largeIntegerArguments, `get_price {"price":2}`, "get_account {}"}, mcpServer.listCalls())

	c.createApprovalPolicy("get_price")
	session.callTool("box__get_price", `{}`).requireError(http.StatusConflict, "approval_required")
	c.admin.get(c.toolsPath+"/action-requests").requireField(`actionRequests.#(toolName=="get_price").toolTitle`, "Price")
}

func TestSessionRetrievesApprovedCallResult(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, _ := c.connectFakeMCPServer("box", "send_note", "get_note")
	profileID := c.allowAllTools()
	c.createPolicy("require_approval", `"selectors": {}`)
	agent := c.createAgent()
	session := c.openSession(agent, `{}`)
	const approvedRequestField = `"approvedActionRequestId": %q`

	pendingResponse := session.callTool("box__send_note", `{"to":"a"}`).requireField("decision", "require_approval").
		requireField("effectiveProfileIds.0", profileID).requireField("explanation", "A policy requires a person's approval.")
	requestID := pendingResponse.requireApprovalRequired()
	pendingResponse.requireString("argumentsHash")
	assert.Equal(t, requestID, session.callTool("box__send_note", `{"to":"a"}`).requireApprovalRequired())
	assert.Equal(t, requestID, session.callTool("box__send_note", `{"to":"a"}`, approvedRequestField, requestID).requireApprovalRequired())
	session.callTool("box__send_note", `{"to":"b"}`, approvedRequestField, requestID).requireError(http.StatusConflict, "signed_arguments_mismatch")
	session.callTool("box__get_note", `{"to":"a"}`, approvedRequestField, requestID).requireError(http.StatusConflict, "action_tool_mismatch")
	session.callTool("box__send_note", `{"to":"a"}`, approvedRequestField, uuid.New().String()).requireError(http.StatusNotFound, "action_request_not_found")
	for _, otherSession := range []agentSession{c.openSession(c.createAgent(), `{}`), c.openSession(agent, `{"responsibleUserId": %q}`, c.createUser("operator").id)} {
		otherSession.callTool("box__send_note", `{"to":"a"}`, approvedRequestField, requestID).requireError(http.StatusForbidden, "action_scope_mismatch")
	}
	assert.Empty(t, mcpServer.listCalls())

	c.postDecision(c.admin, "approve", requestID).requireOK()
	for _, status := range []string{"completed", "replayed"} {
		session.callTool("box__send_note", `{"to":"a"}`, approvedRequestField, requestID).requireOK().requireField("status", status).
			requireField("invocationId", pendingResponse.requireString("invocationId")).requireField("result.content", `{"to":"a"}`)
	}
	agent.waitForSingleResult(pendingResponse.requireString("invocationId")).requireField("status", "succeeded")

	// A retry without approvedActionRequestId also returns the result, even for a read. The next identical request is a new call.
	readRequestID := session.callTool("box__get_note", `{}`).requireApprovalRequired()
	c.postDecision(c.admin, "approve", readRequestID).requireOK()
	assert.Equal(t, "null", session.callTool("box__get_note", `{}`).requireOK().getField("result.data.structuredContent").Raw)
	declinedRequestID := session.callTool("box__get_note", `{}`).requireApprovalRequired()
	assert.NotEqual(t, readRequestID, declinedRequestID)
	c.postDecision(c.admin, "decline", declinedRequestID).requireOK()
	session.callTool("box__get_note", `{}`).requireError(http.StatusConflict, "action_declined").requireField("actionRequestId", declinedRequestID).
		requireString("instructions")

	// approvedActionRequestId does not bypass a block policy that was created after the approval request.
	blockedRequestID := session.callTool("box__send_note", `{"to":"c"}`).requireApprovalRequired()
	c.createPolicy("block", `"selectors": {"toolName": "send_note"}`)
	c.postDecision(c.admin, "approve", blockedRequestID).requireOK()
	session.callTool("box__send_note", `{"to":"c"}`, approvedRequestField, blockedRequestID).requireError(http.StatusForbidden, "deny_policy_block")
	assert.Equal(t, []string{`send_note {"to":"a"}`, "get_note {}"}, mcpServer.listCalls())
}

// Toolgate commits result_returned_at only after it has written the response. The test simulates that commit with an open transaction.
func TestRetryWaitsForResultReturnedCommit(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	session, ledger := c.openSession(agent, `{}`), c.server.openLedger(t)
	pendingResponse := session.callTool("wiki__write", wiki.formatWrite(`{}`))
	c.approveAndWait(c.admin, pendingResponse.requireApprovalRequired()).requireOK()

	tx, err := ledger.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(t.Context()) }()
	_, err = tx.Exec(t.Context(), `UPDATE invocations SET result_returned_at = now() WHERE id = $1`, pendingResponse.requireString("invocationId"))
	require.NoError(t, err)
	retryResponse := session.postAsync(t.Context(), "/api/tool-gateway/tools/call",
		fmt.Sprintf(`{"tool": "wiki__write", "approvedActionRequestId": %q}`, pendingResponse.requireApprovalRequired()))
	waitUntil(t, "the retry was blocked", func() bool {
		isBlocked, err := db.QueryValue[bool](t.Context(), ledger, `SELECT EXISTS (SELECT FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid)))`,
			tx.Conn().PgConn().PID())
		require.NoError(t, err)
		return isBlocked
	})
	require.NoError(t, tx.Commit(t.Context()))
	(<-retryResponse).requireOK().requireField("status", "replayed")
}

func TestSessionRetryInheritsApprovalAfterNoEffectFailure(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(http.StatusUnauthorized, `{}`), respondWithJSON(http.StatusOK, `{}`)))
	c.createApprovalPolicy("wiki.write")
	session := c.openSession(agent, `{}`)
	requestID := session.callTool("wiki__write", wiki.formatWrite(`{}`)).requireApprovalRequired()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	callWithApproval := func() apiResponse {
		return session.callTool("wiki__write", wiki.formatWrite(`{}`), `"approvedActionRequestId": %q`, requestID)
	}

	failedID := callWithApproval().requireError(http.StatusBadGateway, "upstream_status").requireString("invocationId")
	retryID := callWithApproval().requireOK().requireString("invocationId")
	assert.NotEqual(t, failedID, retryID)
	callWithApproval().requireOK().requireField("invocationId", retryID)
	assert.Len(t, wiki.listRequests(), 2)
}

func TestSessionReturnsAndReplaysLargeResult(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, _ := c.connectFakeMCPServer("box", "echo")
	c.allowAllTools()
	session, largeArguments := c.openSession(c.createAgent(), `{}`), `{"text":"`+strings.Repeat("x", 3<<20)+`"}`
	for _, status := range []string{"completed", "replayed"} {
		response := session.callTool("box__echo", largeArguments, `"idempotencyKey": "k"`).requireOK().requireField("status", status)
		assert.True(t, largeArguments == response.requireString("result.content"), "the text differs") // assert.Equal would print 3 MiB
	}
	assert.Len(t, mcpServer.listCalls(), 1)
}

func TestSessionCallTimeouts(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(http.StatusOK, `{}`), respondWithJSON(http.StatusOK, `{}`), respondWithJSON(http.StatusOK, `{}`), respondWithJSON(http.StatusOK, `{}`), blockUntilDisconnect))
	c.connectHTTP("extended", wiki, `, "timeoutMs": 90000`)
	session, ledger := c.openSession(agent, `{}`), c.server.openLedger(t)
	for _, testCase := range []struct {
		tool, requestedTimeout string
		expectedTimeout        int
	}{{"wiki__read", "null", 10_000}, {"wiki__read", "600000", 60_000}, {"extended__read", "null", 90_000}, {"extended__read", "70000", 70_000}} {
		id := session.callTool(testCase.tool, wiki.formatRead(), `"timeoutMs": %s`, testCase.requestedTimeout).requireOK().requireString("invocationId")
		var actual int
		require.NoError(t, ledger.QueryRow(t.Context(), `SELECT timeout_ms FROM invocations WHERE id = $1`, id).Scan(&actual))
		assert.Equal(t, testCase.expectedTimeout, actual, testCase)
	}

	timedOut := session.callTool("wiki__write", wiki.formatWrite(`{}`), `"timeoutMs": 5000`).requireError(http.StatusGatewayTimeout, "outcome_unknown").
		requireField("details.cause", "tool_timeout")
	c.queryAudit(c.admin, "invocationId="+timedOut.requireString("invocationId")).requireOK().requireField("events.0.normalizedOutcome", "outcome_unknown")
	assert.True(t, slices.Contains(session.listToolNames(), "wiki__write"), "a failed call must not remove a tool from the list")
}

func TestSessionAuditsPermittedButUninstalledConnections(t *testing.T) {
	c := newCompany(t)
	_, permittedID, permittedPath := c.connectFakeMCPServer("permitted", "get_note")
	_, blockedID, blockedPath := c.connectFakeMCPServer("blocked", "get_note")
	c.allowAllTools()
	c.createPolicy("block", `"selectors": {"connectionId": %q}`, blockedID)
	installedAgent, uninstalledAgent := c.createAgent(), c.createAgent()
	for _, path := range []string{permittedPath, blockedPath} {
		c.admin.put(path+"/installs", `{"installs": [{"targetType": "agent", "targetId": %q}]}`, installedAgent.id).requireOK()
	}
	c.openSession(installedAgent, `{}`)
	session := c.openSession(uninstalledAgent, `{}`)

	c.queryAudit(c.admin, "search=runtime_mcp_delivery").requireOK().requireField("events.#", "1").selectField("events.0").
		requireField("agentId", uninstalledAgent.id).requireField("runId", session.runID).requireField("reasonCode", "permitted_connections_not_installed").
		requireField("details.permittedNotInstalledConnections", fmt.Sprintf(`[{"id":%q,"name":"permitted"}]`, permittedID))
}
