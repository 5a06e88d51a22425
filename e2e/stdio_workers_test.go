package e2e

import (
	"net/http"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestStdioAcrossWorkers(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	gateway := cluster.startNode(t, "serve", "--max-runtimes", "1")
	c := gateway.createCompany(t)
	c.allowAllTools()
	agent := c.createAgent()

	// A pinned connection requires a worker on its task queue, even for discovery.
	s := c.approveFaultyStdioServer("s", "ignore_eof")
	s.connectionID = c.admin.createResource(c.toolsPath+"/connections",
		`{"name": "s", "status": "active", "enabled": true, "transport": "local_stdio", "config": {"templateId": "s", "taskQueue": "files", "sessionScope": "shared"}}`)
	assert.Contains(t, c.admin.post(s.getConnectionPath()+"/catalog/refresh", `{}`).requireStatus(http.StatusBadGateway).requireString("error"), "--task-queue")
	c.admin.get(c.toolsPath+"/runtime-health").requireField("status", "degraded").requireField("taskQueues.0.workers", "0")
	worker := cluster.startNode(t, "worker", "--task-queue", "files")
	c.admin.get(c.toolsPath+"/runtime-health").requireField("status", "ok")
	c.refreshCatalog(s.getConnectionPath())
	pid := c.admin.post(s.getConnectionPath()+"/health-check", `{}`).requireOK().requireString("runtimeSlot.processId")
	assert.Equal(t, strconv.Itoa(worker.GetPID()), getProcessField("ppid", pid))
	agent.waitForSingleResult(agent.invoke("s.get_pid", `{}`).requireAccepted("allow")).requireField("result.content.0.text", pid)
	assert.Regexp(t, `^HOME=[^;]+;TMPDIR=[^;]+;PATH=[^;]+$`, agent.invokeForText("s.get_env"), "the process must not inherit the worker's master key or database URL")
	c.createApprovalPolicy("s.echo")
	approvedID, requestID := agent.invoke("s.echo", `{}`).requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	agent.waitForResult(approvedID).requireField("status", "succeeded")
	assert.Equal(t, 1, s.countEvents("start"))

	// Another process controls the slot, through both runtime-slots route prefixes.
	slotsPath := "/api/tool-gateway/runtime-slots"
	slotPath := slotsPath + "/" + c.admin.get(slotsPath+"?companyId="+c.id).requireOK().requireField("#", "1").requireString("0.id")
	operator := c.createUser("operator")
	operator.post(slotPath+"/stop", `{}`).requireStatus(http.StatusForbidden)
	gateway.createCompany(t).createUser("owner").post(slotPath+"/stop", `{}`).requireError(http.StatusNotFound, "runtime_slot_not_found")
	c.setPermissions(operator.memberID, `{"permissionKey": "tools:manage_runtime"}`)
	operator.post(slotPath+"/stop", `{"companyId": %q}`, c.id).requireOK().requireField("status", "stopped")
	assert.Empty(t, getProcessField("stat", pid))
	operator.post(slotPath+"/restart", `{}`).requireOK().requireField("starts", "2")
	s.controlSlot("restart").requireField("starts", "3")
	c.queryAudit(c.admin, "search=stop_requested").requireField("events.0.actorId", operator.id)

	// Killing a worker terminates its stdio processes. Its in-flight call is not resent, and the next call waits for a new worker.
	pid, childPID := agent.invokeForText("s.get_pid"), agent.invokeForText("s.spawn")
	assert.Equal(t, strconv.Itoa(worker.GetPID()), getProcessField("ppid", pid))
	inFlightID := agent.invoke("s.hang", `{}`).requireAccepted("allow")
	waitUntil(t, "the server received the call", func() bool { return s.countEvents("hang") == 1 })
	worker.Kill()
	waitForProcessExit(t, pid, childPID)
	deferredID := agent.invoke("s.add_tool", `{}`).requireStatus(http.StatusAccepted).requireString("invocation_id")

	// Meanwhile, a process at --max-runtimes defers a call until it can stop an idle runtime.
	busyServer, otherServer := c.approveFaultyStdioServer("busy").connect("", ""), c.approveFaultyStdioServer("other").connect("", "")
	barrierCallID := agent.invoke("busy.barrier", `{"n": 2, "value": 1}`).requireStatus(http.StatusAccepted).requireString("invocation_id")
	waitUntil(t, "the server received the call", func() bool { return busyServer.countEvents("barrier") == 1 })
	overCapacityID := agent.invoke("other.get_pid", `{}`).requireField("reason_code", "runtime_capacity_unavailable").requireAccepted("defer_runtime")
	agent.invokeAndWait("busy.barrier", `{"n": 2, "value": 2}`)
	agent.waitForResult(barrierCallID).requireField("status", "succeeded")
	agent.waitForResult(overCapacityID).requireField("status", "succeeded")
	otherServer.waitForSlotStatus("idle")

	agent.waitForSingleResult(inFlightID).requireField("error.code", "outcome_unknown")
	c.waitForDeferredCalls(1)
	waitUntil(t, "the killed worker's slot was deleted", func() bool { return c.admin.get(slotsPath+"?companyId="+c.id).getField("#").Int() == 2 })
	cluster.startNode(t, "worker", "--task-queue", "files", "--runtime-idle", "1s")
	agent.waitForSingleResult(deferredID).requireField("status", "succeeded")
	assert.Equal(t, []int{1, 1}, []int{s.countEvents("hang"), s.countEvents("add_tool")})

	pid = agent.invokeForText("s.get_pid")
	s.waitForSlotStatus("stopped")
	waitForProcessExit(t, pid)
}
