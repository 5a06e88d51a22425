package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// flipBit corrupts an encrypted column in the row whose keyColumn is key.
func (c *company) flipBit(table, column, keyColumn, key string) {
	c.t.Helper()
	tag, err := c.server.openLedger(c.t).Exec(c.t.Context(),
		fmt.Sprintf(`UPDATE %[1]s SET %[2]s = set_bit(%[2]s, 240, 1 - get_bit(%[2]s, 240)) WHERE %[3]s = $1`, table, column, keyColumn), key)
	require.NoError(c.t, err)
	require.EqualValues(c.t, 1, tag.RowsAffected())
}

func TestCorruptArgumentsFailOnlyTheirOwnCall(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, _ := c.connectFlagServer()
	agent := c.createAgent()
	id, requestID := agent.invoke("flags.send_flag", flagOn).requirePendingApproval()
	agent.invoke("flags.send_flag", flagOff).requirePendingApproval()
	c.flipBit("invocations", "sealed_arguments", "id", id)
	c.admin.get(c.toolsPath+"/action-requests").requireOK().
		requireField("actionRequests.0.request.argumentsUnreadable", "true").requireField("actionRequests.1.request.arguments", flagOff)
	assert.Contains(t, c.getPage("/approvals"), "The stored arguments are corrupt")
	c.postDecision(c.admin, "reveal", requestID).requireStatus(http.StatusConflict).requireField("code", "arguments_unreadable")

	c.postDecision(c.admin, "approve", requestID).requireOK()
	assert.Contains(t, agent.waitForSingleResult(id).requireField("status", "failed").requireField("error.code", "internal_error").requireString("error.message"), "not sent")
	assert.Contains(t, c.listAuditActions(id), "tool_gateway.call_failed")
	assert.Regexp(t, `level=ERROR .*invocation=`+id+`.*cannot be decrypted`, c.server.ReadLog())
	assert.Contains(t, c.admin.get(c.toolsPath+"/apps/attention").requireOK().String(), `"internal_error"`)
	assert.Empty(t, mcpServer.listCalls())
}

func TestCorruptDeliveriesDoNotBlockInbox(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	corruptID := agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")).requireString("invocation_id")
	c.flipBit("invocations", "sealed_outcome", "id", corruptID)
	c.flipBit("deliveries", "sealed_text", "id", c.sendMessage("direct", agent, c.createUser("operator")))
	agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))

	inbox := agent.get("/hooks/v1/deliveries").requireOK().requireField("deliveries.0.data.error.code", "result_unreadable").
		requireField("deliveries.1.data.error.code", "message_unreadable").requireField("deliveries.2.data.status", "succeeded")
	agent.post("/hooks/v1/deliveries/"+inbox.requireString("deliveries.0.id")+"/ack", "").requireOK()
	agent.get("/hooks/v1/deliveries").requireOK().requireField("deliveries.#", "2")
}

func TestCorruptWebhookURLFailsPushesAndNotifications(t *testing.T) {
	c := newCompany(t)
	c.connectFlagServer()
	agent, receiver := c.createAgent(), newFakeUpstream(t, nil)
	c.admin.put("/api/agents/"+agent.id+"/webhook", `{"url": %q}`, receiver.URL).requireOK()
	channelPath, channel := c.createChannel("webhook", receiver.URL)
	c.flipBit("agent_webhooks", "sealed_url", "agent_id", agent.id)
	c.flipBit("notification_channels", "sealed_url", "id", channel.requireString("id"))

	id, requestID := agent.invoke("flags.send_flag", flagOn).requirePendingApproval()
	c.approveAndWaitForSuccess(requestID)
	waitUntil(t, "both notifications failed", func() bool {
		return slices.Equal([]string{"failed", "failed"}, c.admin.get(channelPath+"/notifications").requireOK().getStrings("notifications.#.status"))
	})
	ledger := c.server.openLedger(t)
	waitUntil(t, "the push was abandoned", func() (isAbandoned bool) {
		require.NoError(t, ledger.QueryRow(t.Context(), `
			SELECT EXISTS (SELECT FROM audit_events WHERE company_id = $1 AND action = 'delivery.push_abandoned')`, c.id).Scan(&isAbandoned))
		return isAbandoned
	})
	agent.waitForSingleResult(id).requireField("status", "succeeded")
	assert.Empty(t, receiver.listRequests())
}
