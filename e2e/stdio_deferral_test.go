package e2e

import (
	"net/http"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

func (c *company) waitForDeferredCalls(expectedCount int64) {
	c.t.Helper()
	waitUntil(c.t, "the calls were deferred", func() bool {
		return c.admin.get(c.toolsPath+"/runtime-health").getField("deferredCalls").Int() == expectedCount
	})
}

func TestDeferredCallResumesOnEveryEntryPoint(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect(`, "timeoutMs": 120000, "sessionScope": "shared"`, "")
	profileID := c.allowAllTools()
	agent, g, noWaitGateway := c.createAgent(), c.createGateway(profileID, `, "approvalWaitSeconds": 120`), c.createGateway(profileID, `, "approvalWaitSeconds": 0`)
	session := c.openSession(agent, `{}`)
	c.createPolicy("rate_limit", `"selectors": {"toolName": "s.get_pid"}, `+yearlyLimitFormat, 1)
	c.createApprovalPolicy("s.add_tool")
	s.controlSlot("stop")
	s.setFlag("delay_start")

	var sessionResponse, gatewayResponse, testCallResponse apiResponse
	var calls sync.WaitGroup
	calls.Go(func() { sessionResponse = session.callTool("s.echo", `{"source": "session"}`) })
	calls.Go(func() { gatewayResponse = g.callTool("s__echo", `{"source": "mcp"}`) })
	calls.Go(func() {
		testCallResponse = c.admin.post(s.getConnectionPath()+"/test-calls", `{"agentId": %q, "toolName": "echo", "parameters": {"source": "test"}}`, agent.id)
	})
	approvedID, requestID := agent.invoke("s.add_tool", `{}`).requirePendingApproval()
	calls.Go(func() { c.postDecision(c.admin, "approve", requestID) })
	hookID := agent.invoke("s.get_pid", `{}`).requireField("reason_code", "runtime_starting").requireAccepted("defer_runtime")
	cancelledID, blockedID := agent.invoke("s.write_and_exit", `{}`).requireAccepted("defer_runtime"), agent.invoke("s.spawn", `{}`).requireAccepted("defer_runtime")
	assert.Contains(t, noWaitGateway.callTool("s__get_env", `{}`).requireField("result.isError", "true").requireString("result.content.0.text"),
		"server is not ready")
	c.waitForDeferredCalls(8)
	s.getSlot().requireField("status", "starting")
	agent.get("/hooks/v1/tools/invocations/"+hookID).requireField("status", "running")
	agent.post("/hooks/v1/tools/invocations/"+cancelledID+"/cancel", `{}`).requireOK()
	c.createPolicy("block", `"selectors": {"toolName": "s.spawn"}`)
	agent.waitForSingleResult(blockedID).requireField("error.code", "deny_policy_block")

	s.clearFlag("delay_start")
	calls.Wait()
	sessionResponse.requireOK().requireField("result.data.structuredContent.source", "session").requireField("result.data.transport", "local_stdio")
	gatewayResponse.requireField("result.structuredContent.source", "mcp")
	waitUntil(t, "a retry returned the deferred call's result", func() bool { return !noWaitGateway.callTool("s__get_env", `{}`).getField("result.isError").Bool() })
	testCallResponse.requireOK().requireField("decision", "allowed").requireField("result.data.structuredContent.source", "test")
	agent.waitForSingleResult(approvedID).requireField("status", "succeeded")
	agent.waitForSingleResult(hookID).requireField("status", "succeeded") // the deferred call counted exactly once against the rate limit
	agent.invoke("s.get_pid", `{}`).requireAccepted("rate_limited")
	assert.Equal(t, []string{"tool_gateway.call_deferred", "tool_gateway.call_allowed", "tool_gateway.call_completed"}, c.listAuditActions(hookID))
	c.queryAudit(c.admin, "outcome=waiting").requireField("events.#", "8")
	assert.Equal(t, []int{3, 1, 0, 0}, []int{s.countEvents("echo"), s.countEvents("get_env"), s.countEvents("write_and_exit"), s.countEvents("spawn")})
}

func TestDeferredCallFailsAfterRuntimeWaitTimeout(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect(`, "runtimeWaitSeconds": 2, "sessionScope": "shared"`, "")
	agent, g := c.createAgent(), c.createGateway(c.allowAllTools(), "")
	s.setFlag("fail_start")
	s.controlSlot("restart")
	s.waitForSlotStatus("failed")

	id := agent.withIdempotencyKey("k").invoke("s.add_tool", `{}`).requireAccepted("defer_runtime")
	g.callTool("s__add_tool", `{}`).requireRPCError("runtime_unavailable")
	c.openSession(c.createAgent(), `{}`).callTool("s.add_tool", `{}`).requireError(http.StatusServiceUnavailable, "runtime_unavailable")
	agent.waitForSingleResult(id).requireField("status", "failed").requireField("error.code", "runtime_unavailable").requireField("error.retryable", "true")

	slot := s.waitForSlotStatus("failed")
	assert.Contains(t, slot.requireString("lastError"), "exit status 3")
	failures := slot.getField("failures").Int()
	assert.Greater(t, failures, int64(1))
	assert.InDelta(t, min(1<<(failures-1), 60), slot.getField("retryAt").Time().Sub(slot.getField("stoppedAt").Time()).Seconds(), 0.01)

	// A restart resets the backoff, and the same idempotency key now creates a new call.
	s.clearFlag("fail_start")
	s.controlSlot("restart").requireField("failures", "0")
	s.waitForSlotStatus("idle")
	agent.withIdempotencyKey("k").invokeAndWait("s.add_tool", `{}`).requireField("status", "succeeded")
	assert.Equal(t, 1, s.countEvents("add_tool"))
}
