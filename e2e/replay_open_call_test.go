package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRetryOfOpenCallAddsNoticeToDeliveryAndTask(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, profileID := c.connectFlagServer()
	agent := c.createAgent()
	id, requestID := agent.invoke("flags.send_flag", flagOn).requirePendingApproval()
	agent.invoke("flags.send_flag", flagOn).requireField("invocation_id", id).requireNoField("replay")
	c.approveAndWaitForSuccess(requestID)
	assert.Regexp(t, ranAtPattern, agent.waitForSingleResult(id).requireField("status", "succeeded").requireString("replay.notice"))

	g := c.createGateway(profileID, "").withStatelessRevision(tasksCapabilities)
	created := g.callTool("flags__send_flag", flagOn)
	taskID := created.requireString("result.taskId")
	g.callTool("flags__send_flag", flagOn).requireField("result.taskId", taskID)
	c.approveAndWaitForSuccess(created.requireString("result._meta.toolgate/pending.actionRequestId"))
	completed := g.sendRPC("tasks/get", fmt.Sprintf(`"taskId": %q`, taskID)).requireField("result.result.content.0.text", flagOn)
	assert.Regexp(t, ranAtPattern, completed.requireString("result.result.content.1.text"))
	assert.Len(t, mcpServer.listCalls(), 2)
}
