package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (c *company) createPayer(coins int) user {
	payer := c.createUser("operator")
	c.admin.post(c.path+"/treasury/credits", `{"userId": %q, "amount": %d}`, payer.id, coins).requireStatus(http.StatusCreated)
	return payer
}

func (c *company) getBalance(ownerID string) int64 {
	return c.admin.get(c.path + "/treasury/wallets").requireOK().getField(`wallets.#(ownerId=="` + ownerID + `").balance`).Int()
}

func TestOnlyPayerCanApproveCharge(t *testing.T) {
	c := newCompany(t)
	c.createPolicy("allow", `"selectors": {"toolName": "treasury.charge"}`) // a charge requires approval despite this policy
	agent, payer := c.createAgent(), c.createPayer(100)
	deliveryID := c.sendMessage("direct", agent, payer)

	id, requestID := agent.invokeInReply(deliveryID, "treasury.charge", `{"amount": 30, "reason": "One summary"}`).requirePendingApproval()
	for _, nonPayer := range []client{c.admin, c.createUser("owner").client, agent.client} {
		c.postDecision(nonPayer, "approve", requestID).requireStatus(http.StatusForbidden)
	}
	assert.EqualValues(t, 100, c.getBalance(payer.id))

	c.approveAndWait(payer.client, requestID).requireOK().requireField("status", "executed")
	agent.waitForSingleResult(id).requireField("status", "succeeded").requireField("result.amount", "30")
	assert.Equal(t, id, agent.invokeInReply(deliveryID, "treasury.charge", `{"amount": 30, "reason": "One summary"}`).requireAccepted("require_approval"))
	assert.EqualValues(t, 70, c.getBalance(payer.id))
	assert.EqualValues(t, 30, c.getBalance(agent.id))
	payer.get(c.path+"/treasury/wallets").requireOK().requireField("wallets.#.ownerId", `["`+payer.id+`"]`)
}

func TestChargeRequiresDirectConversationAndIntegerAmount(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	agent, payer := c.createAgent(), c.createPayer(100)
	const charge = `{"amount": 5, "reason": "One summary"}`
	runToken := c.admin.post("/api/agents/"+agent.id+"/runs", `{"responsibleUserId": %q}`, payer.id).requireString("token")
	runAgent := agent
	runAgent.client = agent.withKey(runToken)

	for _, rejection := range []apiResponse{
		agent.invokeInReply(c.sendMessage("group", agent, payer, c.createPayer(100)), "treasury.charge", charge),
		agent.invokeInReply(c.sendMessage("group", agent, payer), "treasury.charge", charge),
		agent.invoke("treasury.charge", charge),
		runAgent.invoke("treasury.charge", charge),
	} {
		agent.waitForSingleResult(rejection.requireAccepted("deny")).requireField("status", "denied").requireField("error.code", "deny_direct_conversation_required")
	}

	deliveryID := c.sendMessage("direct", agent, payer)
	for _, arguments := range []string{
		`{"amount": 0, "reason": "r"}`, `{"amount": -5, "reason": "r"}`, `{"amount": 1.5, "reason": "r"}`, `{"amount": "5", "reason": "r"}`,
		`{"amount": 1e30, "reason": "r"}`, `{"amount": 5}`, `{"amount": 5, "reason": " "}`, `{"amount": 5, "reason": "r", "payer": "x"}`,
	} {
		agent.invokeInReply(deliveryID, "treasury.charge", arguments).requireStatus(http.StatusBadRequest).requireField("error.code", "invalid_parameters")
	}
	c.createAgent().invokeInReply(deliveryID, "treasury.charge", charge).requireStatus(http.StatusUnprocessableEntity).requireField("error.code", "unknown_delivery")
	runAgent.invokeInReply(c.sendMessage("direct", agent, c.createPayer(5)), "treasury.charge", charge).requireStatus(http.StatusUnprocessableEntity).
		requireField("error.code", "conflicting_person")
	c.admin.get(c.toolsPath+"/action-requests").requireField("actionRequests", "[]")
}

func TestConcurrentChargesNeverOverdraw(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	agent, payer := c.createAgent(), c.createPayer(100)
	deliveryID := c.sendMessage("direct", agent, payer)

	outcomes := map[string]int{}
	for _, code := range runConcurrently(12, func(i int) string {
		id, requestID := agent.invokeInReply(deliveryID, "treasury.charge", fmt.Sprintf(`{"amount": 30, "reason": "Part %d"}`, i)).requirePendingApproval()
		c.approveAndWait(payer.client, requestID).requireOK()
		return agent.waitForSingleResult(id).getField("error.code").String()
	}) {
		outcomes[code]++
	}
	assert.Equal(t, map[string]int{"": 3, "insufficient_funds": 9}, outcomes)
	assert.EqualValues(t, 10, c.getBalance(payer.id))
	assert.EqualValues(t, 90, c.getBalance(agent.id))

	var entryCount, sum int
	require.NoError(t, c.server.openLedger(t).QueryRow(t.Context(), `SELECT count(*), sum(amount) FROM wallet_entries WHERE company_id = $1`, c.id).Scan(&entryCount, &sum))
	assert.Equal(t, []int{8, 0}, []int{entryCount, sum})
}
