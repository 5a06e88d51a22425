package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

const tasksCapabilities = `{"extensions": {"io.modelcontextprotocol/tasks": {}}}`

// waitForActionRequest waits for a pending action request, and returns its ID.
func (c *company) waitForActionRequest() (id string) {
	c.t.Helper()
	waitUntil(c.t, "an action request was created", func() bool {
		id = c.admin.get(c.toolsPath + "/action-requests").requireOK().getField("actionRequests.0.request.id").String()
		return id != ""
	})
	return id
}

// waitForResult calls toolgate_wait until invocationID is no longer pending.
func (g mcpClient) waitForResult(invocationID string) (response apiResponse) {
	g.t.Helper()
	waitUntil(g.t, invocationID+" completed", func() bool {
		response = g.callTool("toolgate_wait", fmt.Sprintf(`{"invocationId": %q}`, invocationID))
		return !response.getField("result._meta.toolgate/pending").Exists()
	})
	return response
}

const sendNoteRequest = `{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "notes__send_note", "arguments": {"text":"hi"}}}`

func TestApprovalWithinWaitTimeoutReturnsResultInline(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(600)
	c.createApprovalPolicy("echo")
	for i, body := range []string{sendNoteRequest, sendNoteRequest, `{"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "notes__echo", "arguments": {"text":"hi"}}}`} {
		pendingResponse := g.postAsync(t.Context(), g.path, body)
		c.postDecision(c.admin, "approve", c.waitForActionRequest()).requireOK()
		(<-pendingResponse).requireOK().requireToolText(`{"text":"hi"}`)
		assert.Len(t, u.listToolCalls(), i+1, "after a result is returned, an identical request must require a new approval")
	}

	pendingResponse := g.postAsync(t.Context(), g.path, sendNoteRequest)
	c.postDecision(c.admin, "decline", c.waitForActionRequest()).requireOK()
	(<-pendingResponse).requireOK().requireRPCError("action_declined")
	assert.Len(t, u.listToolCalls(), 3)
}

func TestLongApprovalWaitSwitchesToEventStream(t *testing.T) {
	c := newCompany(t)
	u := newFixedResultUpstream(t, map[string]string{"send_note": "{\r\n\"content\": [{\"type\": \"text\",\n\"text\": \"two\\nlines\"}]\n}"})
	c.connectMCP("notes", u)
	c.createApprovalPolicy("send_note")
	g := c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 600`)
	request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, g.URL+g.path, strings.NewReader(sendNoteRequest))
	require.NoError(t, err)
	request.Header.Set("Accept", "application/json, text/event-stream")
	response, err := bearerTransport(g.Key).RoundTrip(request) // returns at the first keep-alive comment
	require.NoError(t, err)
	defer func() { _ = response.Body.Close() }()
	assert.Equal(t, "text/event-stream", response.Header.Get("Content-Type"))

	c.postDecision(c.admin, "approve", c.waitForActionRequest()).requireOK()
	events, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	data := regexp.MustCompile(`^(?:: waiting\n\n)+event: message\ndata: ([^\r\n]*)\n\n$`).FindSubmatch(events)
	require.NotNil(t, data, "%q", events)
	assert.Equal(t, "two\nlines", gjson.GetBytes(data[1], "result.content.0.text").String())
}

func TestPendingDeclinedAndExpiredResponsesAreDistinct(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)
	const issueID = "0190aaaa-0000-7000-8000-000000000001"
	c.patchGateway(g, `"approvalIssueId": %q`, issueID).requireOK()

	firstResponse := g.callTool("notes__send_note", `{"n":1}`)
	id, request := firstResponse.requirePendingResult()
	assert.Contains(t, firstResponse.requireString("result.content.0.text"), `toolgate_wait with {"invocationId": "`+id)
	assert.Equal(t, []string{"tool_gateway.approval_requested"}, c.listAuditActions(id), "a wait timeout must not be audited as a denial")
	c.admin.get(c.toolsPath+"/action-requests").requireField("actionRequests.0.request.issueId", issueID)
	duplicateID, _ := g.callTool("notes__send_note", `{ "n": 1 }`).requirePendingResult()
	otherID, otherRequestID := g.callTool("notes__send_note", `{"n":2}`).requirePendingResult()
	assert.Equal(t, id, duplicateID)
	assert.NotEqual(t, request, otherRequestID)
	c.createGatewayToken(g, "").callTool("toolgate_wait", fmt.Sprintf(`{"invocationId": %q}`, id)).requireRPCError("invocation_not_found")
	g.callTool("toolgate_wait", `{}`).requireRPCError("invalid_parameters")

	c.postDecision(c.admin, "approve", request).requireOK()
	c.postDecision(c.admin, "decline", otherRequestID).requireOK()
	g.waitForResult(id).requireToolText(`{"n":1}`)
	g.waitForResult(id).requireToolText(`{"n":1}`)
	g.waitForResult(otherID).requireRPCError("action_declined")

	c.createPolicy("require_approval", `"selectors": {"toolName": "echo"}, "config": {"expiresInSeconds": 1}`)
	expiringID := g.callTool("notes__echo", `{}`).getField("[result._meta.toolgate/pending.invocationId,error.data.invocationId].0").String()
	g.waitForResult(expiringID).requireRPCError("action_expired")
	assert.Len(t, u.listToolCalls(), 1)
}

func TestApprovedReadResultIsReturnedOnce(t *testing.T) {
	c := newCompany(t)
	u, _ := newMCPUpstream(t, "get_page")
	c.connectMCP("wiki", u)
	c.createApprovalPolicy("get_page")
	g := c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 0`)
	id, request := g.callTool("wiki__get_page", `{}`).requirePendingResult()
	c.postDecision(c.admin, "approve", request).requireOK()
	waitUntil(t, "a retry returned the result", func() bool { return !g.callTool("wiki__get_page", `{}`).getField("result.isError").Bool() })
	nextID, _ := g.callTool("wiki__get_page", `{}`).requirePendingResult()
	assert.NotEqual(t, id, nextID)
	assert.Len(t, u.listToolCalls(), 1)
}

func TestDisconnectPreservesCallAndCancellationTerminatesIt(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(600)
	ledger := c.server.openLedger(t)
	waitForRegistration := func() {
		waitUntil(t, "the waiting MCP request was registered", func() (isRegistered bool) {
			require.NoError(t, ledger.QueryRow(t.Context(), `
				SELECT EXISTS (SELECT FROM waiting_mcp_requests JOIN invocations i ON i.id = invocation_id WHERE company_id = $1 AND ended_at IS NULL)`, c.id).Scan(&isRegistered))
			return isRegistered
		})
	}
	const cancellation = `{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}`
	callerSession, otherSession := g.withRequestHeader("Mcp-Session-Id", "mine"), g.withRequestHeader("Mcp-Session-Id", "another")

	ctx, disconnect := context.WithCancel(t.Context())
	pendingResponse := callerSession.postAsync(ctx, callerSession.path, sendNoteRequest)
	waitForRegistration()
	disconnect()
	<-pendingResponse
	otherSession.post(g.path, cancellation).requireStatus(http.StatusAccepted)
	c.postDecision(c.admin, "approve", c.waitForActionRequest()).requireOK()
	callerSession.post(g.path, sendNoteRequest).requireOK().requireToolText(`{"text":"hi"}`)

	pendingResponse = callerSession.postAsync(t.Context(), callerSession.path, sendNoteRequest)
	request := c.waitForActionRequest()
	waitForRegistration()
	callerSession.post(g.path, cancellation).requireStatus(http.StatusAccepted)
	(<-pendingResponse).requireOK().requireRPCError("cancelled")
	c.postDecision(c.admin, "approve", request).requireStatus(http.StatusConflict)
	assert.Len(t, u.listToolCalls(), 1)
}

func TestMCPTaskWaitsForApproval(t *testing.T) {
	c := newCompany(t)
	legacyClient, u := c.setUpNotesGateway(600)
	g := legacyClient.withStatelessRevision(tasksCapabilities)
	g.callTool("notes__echo", `{}`).requireField("result.resultType", "complete").requireToolText(`{}`)
	startTask := func(arguments string) (taskID, requestID string) {
		created := g.callTool("notes__send_note", arguments).requireField("result.resultType", "task").requireField("result.status", "working")
		return fmt.Sprintf(`"taskId": %q`, created.requireString("result.taskId")), created.requireString("result._meta.toolgate/pending.actionRequestId")
	}

	taskParams, request := startTask(`{"n":4611686018427387907}`)
	g.sendRPC("tasks/get", taskParams).requireOK().requireField("result.status", "working").requireNoField("result.result")
	c.createGatewayToken(g, "").withStatelessRevision(tasksCapabilities).sendRPC("tasks/cancel", taskParams).requireRPCError("task_not_found").
		requireField("error.code", "-32602")
	legacyClient.withStatelessRevision("{}").sendRPC("tasks/get", taskParams).requireStatus(http.StatusBadRequest).requireField("error.code", "-32021")
	legacyClient.sendRPC("tasks/get", taskParams).requireStatus(http.StatusNotFound)
	c.postDecision(c.admin, "approve", request).requireOK()
	waitUntil(t, "the task completed", func() bool {
		return g.sendRPC("tasks/get", taskParams).getField("result.status").String() == "completed"
	})
	g.sendRPC("tasks/cancel", taskParams).requireOK().requireField("result", `{"resultType":"complete"}`)
	g.sendRPC("tasks/get", taskParams).requireField("result.result.content.0.text", `{"n":4611686018427387907}`)

	taskParams, request = startTask(`{"n":2}`)
	g.sendRPC("tasks/cancel", taskParams).requireOK()
	g.sendRPC("tasks/get", taskParams).requireField("result.status", "cancelled")
	c.postDecision(c.admin, "approve", request).requireStatus(http.StatusConflict)

	taskParams, request = startTask(`{"n":3}`)
	c.postDecision(c.admin, "decline", request).requireOK()
	g.sendRPC("tasks/get", taskParams).requireField("result.status", "completed").selectField("result").requireErrorResult("action_declined")
	assert.Len(t, u.listToolCalls(), 2)
}

func TestApprovedCallRequiresValidTokenAndActiveGateway(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)
	revokedClient := c.createGatewayToken(g, "")
	_, request := revokedClient.callTool("notes__send_note", `{}`).requirePendingResult()
	c.revokeGatewayToken(revokedClient)
	c.postDecision(c.admin, "approve", request).requireStatus(http.StatusConflict)

	id, request := g.callTool("notes__send_note", `{}`).requirePendingResult()
	c.patchGateway(g, `"status": "disabled"`).requireOK()
	c.postDecision(c.admin, "approve", request).requireOK()
	waitUntil(t, "both calls were denied", func() bool { return c.queryAudit(c.admin, "outcome=blocked").getField("events.#").Int() == 2 })
	c.patchGateway(g, `"status": "active"`).requireOK()
	g.waitForResult(id).requireRPCError("deny_gateway_disabled")
	assert.Empty(t, u.listToolCalls())
}
