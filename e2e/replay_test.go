package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	flagOn, flagOff  = `{"flag":"on"}`, `{"flag":"off"}`
	ranAtPattern     = `ran at \d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ and succeeded`
	supersededPrefix = "Nothing ran now."
)

// connectFlagServer connects a fakeMCPServer with send_flag, which requires approval, and update_flag, which does not.
func (c *company) connectFlagServer() (mcpServer *fakeMCPServer, connectionPath, profileID string) {
	mcpServer, _, connectionPath = c.connectFakeMCPServer("flags", "send_flag", "update_flag")
	c.createApprovalPolicy("send_flag")
	return mcpServer, connectionPath, c.allowAllTools()
}

// approveAndWaitForSuccess approves requestID and polls the audit until the call succeeds. The result is not returned to the caller.
func (c *company) approveAndWaitForSuccess(requestID string) {
	c.t.Helper()
	id := c.postDecision(c.admin, "approve", requestID).requireOK().requireString("invocationId")
	waitUntil(c.t, id+" succeeded", func() bool { return slices.Contains(c.listAuditActions(id), "tool_gateway.call_completed") })
}

func requireSupersededNotice(t *testing.T, text string) {
	t.Helper()
	require.Contains(t, text, supersededPrefix)
	require.Regexp(t, ranAtPattern, text)
}

func TestMCPRetryAfterAnotherWriteReturnsNotice(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, profileID := c.connectFlagServer()
	gateway := c.createGateway(profileID, `, "approvalWaitSeconds": 0`)
	for name, callTool := range map[string]func(g mcpClient, tool, arguments string) apiResponse{
		"2025-03-26": mcpClient.callTool,
		"2025-06-18": func(g mcpClient, tool, arguments string) apiResponse {
			return g.withRequestHeader("Mcp-Protocol-Version", "2025-06-18").callTool(tool, arguments)
		},
		"2025-11-25": func(g mcpClient, tool, arguments string) apiResponse {
			return g.withRequestHeader("Mcp-Protocol-Version", "2025-11-25").callTool(tool, arguments)
		},
		"2026-07-28": func(g mcpClient, tool, arguments string) apiResponse {
			return g.withStatelessRevision("{}").callTool(tool, arguments)
		},
		"tasks": func(g mcpClient, tool, arguments string) apiResponse {
			return g.withStatelessRevision(tasksCapabilities).callTool(tool, arguments)
		},
		"batch": func(g mcpClient, tool, arguments string) apiResponse {
			return g.post(g.path, `[%s, {"jsonrpc": "2.0", "id": 2, "method": "ping"}]`, formatToolCall(1, tool, arguments)).requireOK().selectField("0")
		},
	} {
		g, runCount := c.createGatewayToken(gateway, ""), len(mcpServer.listCalls())
		requestApproval := func() string {
			return callTool(g, "flags__send_flag", flagOn).requireString("result._meta.toolgate/pending.actionRequestId")
		}
		c.approveAndWaitForSuccess(requestApproval())
		callTool(g.withRequestHeader("Idempotency-Key", "off"), "flags__update_flag", flagOff).requireToolText(flagOff)
		requireSupersededNotice(t, callTool(g, "flags__send_flag", flagOn).requireField("result.isError", "true").requireString("result.content.0.text"))
		require.Len(t, mcpServer.listCalls(), runCount+2, name)

		c.approveAndWaitForSuccess(requestApproval())
		callTool(gateway, "flags__update_flag", flagOff).requireToolText(flagOff) // another caller's write
		replayed := callTool(g, "flags__send_flag", flagOn).requireToolText(flagOn).requireField("result._meta.toolgate/replay.superseded", "false")
		assert.Regexp(t, ranAtPattern, replayed.requireString("result.content.1.text"), name)
		assert.Len(t, mcpServer.listCalls(), runCount+4, name)
	}
}

func TestHookAndSessionRetriesAfterAnotherWriteReturnNotice(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, _ := c.connectFlagServer()
	agent := c.createAgent()
	session := c.openSession(agent, `{}`)

	_, requestID := agent.invoke("flags.send_flag", flagOn).requirePendingApproval()
	c.approveAndWaitForSuccess(requestID)
	session.callTool("flags.update_flag", flagOff).requireOK()
	requireSupersededNotice(t, agent.invoke("flags.send_flag", flagOn).requireStatus(http.StatusConflict).requireField("error.code", "repeat_superseded").requireString("error.message"))
	id, requestID := agent.invoke("flags.send_flag", flagOn).requirePendingApproval()
	c.approveAndWaitForSuccess(requestID)
	assert.Regexp(t, ranAtPattern, agent.invoke("flags.send_flag", flagOn).requireField("invocation_id", id).requireString("replay.notice"))
	assert.Regexp(t, ranAtPattern, agent.waitForSingleResult(id).requireField("status", "succeeded").requireString("replay.notice"))

	c.approveAndWaitForSuccess(session.callTool("flags.send_flag", flagOn).requireApprovalRequired())
	agent.waitForResult(agent.withIdempotencyKey("off").invoke("flags.update_flag", flagOff).requireAccepted("allow"))
	requireSupersededNotice(t, session.callTool("flags.send_flag", flagOn).requireError(http.StatusConflict, "repeat_superseded").requireString("error"))
	c.approveAndWaitForSuccess(session.callTool("flags.send_flag", flagOn).requireApprovalRequired())
	assert.Regexp(t, ranAtPattern, session.callTool("flags.send_flag", flagOn).requireOK().requireField("status", "replayed").requireString("result.content"))
	require.Len(t, mcpServer.listCalls(), 6)

	messageID := c.sendMessage("direct", agent, c.createUser("operator"))
	agent.waitForResult(agent.invokeInReply(messageID, "flags.update_flag", flagOn).requireAccepted("allow"))
	agent.waitForResult(agent.invokeInReply(messageID, "flags.update_flag", flagOff).requireAccepted("allow"))
	for range 2 { // simulates an agent that crashes and processes the message again
		rejection := agent.invokeInReply(messageID, "flags.update_flag", flagOn).requireStatus(http.StatusConflict).requireField("error.code", "repeat_superseded")
		assert.Contains(t, rejection.requireString("error.message"), "with an idempotency key")
	}
	agent.waitForResult(agent.withIdempotencyKey("again").invokeInReply(messageID, "flags.update_flag", flagOn).requireAccepted("allow"))
	assert.Equal(t, []string{"update_flag " + flagOn, "update_flag " + flagOff, "update_flag " + flagOn}, mcpServer.listCalls()[6:])
}

func TestTestCallRetryAfterAnotherWriteReturnsNotice(t *testing.T) {
	c := newCompany(t)
	mcpServer, connectionPath, _ := c.connectFlagServer()
	agent := c.createAgent()
	callTool := func(tool, arguments string) apiResponse {
		return c.admin.post(connectionPath+"/test-calls", `{"agentId": %q, "toolName": %q, "parameters": %s}`, agent.id, tool, arguments).requireOK()
	}
	c.approveAndWaitForSuccess(callTool("send_flag", flagOn).requireString("actionRequestId"))
	callTool("update_flag", flagOff)
	requireSupersededNotice(t, callTool("send_flag", flagOn).requireNoField("result").requireField("error.reasonCode", "repeat_superseded").requireString("error.message"))
	c.approveAndWaitForSuccess(callTool("send_flag", flagOn).requireString("actionRequestId"))
	assert.Regexp(t, ranAtPattern, callTool("send_flag", flagOn).requireString("result.content"))

	runCLI := func(exitCode int, tool, flag string) *cliProcess {
		return c.newCLI().run(exitCode, "call", tool, "flag="+flag, "--agent", agent.id, "--wait", "0")
	}
	runCLI(5, "flags.send_flag", "on")
	c.approveAndWaitForSuccess(c.waitForActionRequest())
	runCLI(0, "flags.update_flag", "off")
	runCLI(6, "flags.send_flag", "on").requireOutput(supersededPrefix)
	assert.Len(t, mcpServer.listCalls(), 5)
}

func formatToolCall(requestID int, tool, arguments string) string {
	return fmt.Sprintf(`{"jsonrpc": "2.0", "id": %d, "method": "tools/call", "params": {"name": %q, "arguments": %s}}`, requestID, tool, arguments)
}

// addBlockingWriteTool adds the tool update_slowly. Each call waits for one value on the returned channel.
func (server *fakeMCPServer) addBlockingWriteTool() (release chan struct{}) {
	release = make(chan struct{}, 1)
	server.setTool(&mcp.Tool{Name: "update_slowly"}, func(ctx context.Context, arguments string) *mcp.CallToolResult {
		select {
		case <-release:
		case <-ctx.Done():
		}
		return newTextResult(arguments)
	})
	return release
}

func TestRetryAfterCancelledRequestGetsStoredResultOnAnyReplica(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	c := cluster.startNode(t, "serve").createCompany(t)
	otherReplica := cluster.startNode(t, "serve")
	mcpServer := newFakeMCPServer(t)
	release := mcpServer.addBlockingWriteTool()
	c.connectMCP("slow", mcpServer.fakeUpstream)
	gateway := c.createGateway(c.allowAllTools(), "")
	for index, revision := range []string{"2025-03-26", "2025-06-18", "2025-11-25"} {
		g := gateway.withRequestHeader("Mcp-Protocol-Version", revision).withRequestHeader("Mcp-Session-Id", revision)
		cancellingClient, arguments := g, fmt.Sprintf(`{"n":%d}`, index)
		cancellingClient.URL = otherReplica.URL
		cancelledResponse := g.postAsync(t.Context(), g.path, formatToolCall(7, "slow__update_slowly", arguments))
		waitUntil(t, "the write started", func() bool { return len(mcpServer.listCalls()) == 2*index+1 })
		cancellingClient.post(g.path, `{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}`).requireStatus(http.StatusAccepted)
		release <- struct{}{}
		<-cancelledResponse

		release <- struct{}{} // releases the next request that executes the write
		g.post(g.path, formatToolCall(8, "slow__update_slowly", arguments)).requireOK().requireToolText(arguments)
		require.Len(t, mcpServer.listCalls(), 2*index+1, revision)
		g.post(g.path, formatToolCall(7, "slow__update_slowly", arguments)).requireOK().requireToolText(arguments)
		require.Len(t, mcpServer.listCalls(), 2*index+2, "an identical request after the returned result must be a new call")
	}
}

// The test locks the invocation row, so that the client disconnects after the call completes and before the response is written.
func TestRetryAfterDisconnectGetsStoredResult(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, profileID := c.connectFlagServer()
	g, ledger := c.createGateway(profileID, `, "approvalWaitSeconds": 0`), c.server.openLedger(t)
	id, requestID := g.callTool("flags__send_flag", flagOn).requirePendingResult()
	c.approveAndWaitForSuccess(requestID)
	tx, err := ledger.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(context.Background()) }()
	_, err = tx.Exec(t.Context(), `SELECT FROM invocations WHERE id = $1 FOR SHARE`, id)
	require.NoError(t, err)

	connection := g.startRequest(g.path, formatToolCall(1, "flags__send_flag", flagOn), 0)
	waitUntil(t, "the update of result_returned_at was blocked", func() (isBlocked bool) {
		require.NoError(t, ledger.QueryRow(t.Context(),
			`SELECT EXISTS (SELECT FROM pg_stat_activity WHERE $1 = ANY(pg_blocking_pids(pid)))`, tx.Conn().PgConn().PID()).Scan(&isBlocked))
		return isBlocked
	})
	require.NoError(t, connection.CloseWrite()) // a half-close: the server detects a disconnect, and the test can still read EOF when the handler returns
	c.admin.get(c.toolsPath + "/action-requests").requireOK()
	require.NoError(t, tx.Rollback(t.Context()))
	_, _ = io.Copy(io.Discard, connection)

	g.callTool("flags__send_flag", flagOn).requireToolText(flagOn)
	assert.Len(t, mcpServer.listCalls(), 1)
}

func TestBatchWithIdempotencyKeyHeaderIsRejected(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, profileID := c.connectFlagServer()
	g := c.createGateway(profileID, "").withRequestHeader("Idempotency-Key", "one")
	g.post(g.path, `[%s, %s]`, formatToolCall(1, "flags__update_flag", flagOn), formatToolCall(2, "flags__update_flag", flagOff)).
		requireStatus(http.StatusBadRequest).requireRPCError("invalid_idempotency_key")
	assert.Empty(t, mcpServer.listCalls())
}
