package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestApprovalForLimitedTime(t *testing.T) {
	f := newBudgetFixture(t, nil, "1000", "require_approval")
	f.createApprovalPolicy("wiki.write")
	f.createPolicy("require_approval", `"conditions": {"arguments": {"fieldEquals": {"body.amount": 70}}}`)
	f.createPolicy("require_approval", `"conditions": {"arguments": {"fieldEquals": {"body.amount": 80}}}, "config": {"excludeRequester": true}`)
	operator, otherOperator := f.createUser("operator"), f.createUser("operator")
	approveFor := func(approver client, requestID string, seconds int) apiResponse {
		return f.postDecisionWithFields(approver, "approve", requestID, `"rememberForSeconds": %d`, seconds)
	}

	_, requestID := f.invokeRefund("1").requirePendingApproval()
	card := operator.get("/approvals/" + requestID + "?company=" + f.id).requireOK().String()
	assert.Contains(t, card, "This tool for 1 hour")
	assert.NotContains(t, card, "This tool for 8 hours")
	approveFor(operator.client, requestID, 3601).requireStatus(http.StatusForbidden)
	approveFor(f.admin, requestID, 8*24*3600).requireStatus(http.StatusBadRequest)
	assert.Empty(t, f.wiki.listRequests(), "a rejected duration must not approve the call")

	approved := approveFor(operator.client, requestID, 3600).requireOK().requireField("status", "executed")
	assert.WithinDuration(t, approved.getField("decidedAt").Time().Add(time.Hour), approved.getField("rememberedUntil").Time(), time.Second)
	approveFor(operator.client, requestID, 3600).requireOK()
	approveFor(otherOperator.client, requestID, 3600).requireStatus(http.StatusConflict)
	ruleID := operator.get(f.toolsPath+"/trust-rules").requireField("trustRules.#", "1").requireString("trustRules.0.id")
	f.completeRefund("2").requireField("status", "succeeded")

	for amount, reasonCode := range map[string]string{"70": "requires_approval_policy", "80": "requires_approval_policy", "999": "requires_approval_budget"} {
		f.dryRun(f.agent, "wiki.write", f.formatRefund(amount), "").requireField("decision.reasonCode", reasonCode)
	}
	f.dryRun(f.createAgent(), "wiki.write", f.formatRefund("2"), "").requireField("decision.decision", "require_approval")
	_, quorumRequestID := f.invokeRefund("80").requirePendingApproval()
	approveFor(operator.client, quorumRequestID, 60).requireStatus(http.StatusUnprocessableEntity)

	revokePath := f.toolsPath + "/trust-rules/" + ruleID + "/revoke"
	assert.Contains(t, operator.get("/trust?company="+f.id).requireOK().String(), ruleID+"/revoke")
	assert.NotContains(t, otherOperator.get("/trust?company="+f.id).requireOK().String(), ruleID+"/revoke")
	otherOperator.post(revokePath, `{}`).requireStatus(http.StatusForbidden)
	operator.post(revokePath, `{}`).requireOK()
	approveFor(operator.client, requestID, 3600).requireStatus(http.StatusUnprocessableEntity)

	cli := f.newCLI()
	_, requestID = f.invokeRefund("3").requirePendingApproval()
	cli.run(0, "approvals", "approve", requestID, "--for", "8h").requireOutput("without that approval until")
	f.completeRefund("4").requireField("status", "succeeded")
	cli.run(0, "policy", "trust", "list").requireOutput("Trust write temporarily", "Test agent")
	cli.run(0, "policy", "trust", "revoke", cli.run(0, "policy", "trust", "list", "--json").parseJSON().requireString("0.id"))

	_, requestID = f.invokeRefund("5").requirePendingApproval()
	operator.submitForm("/approvals/"+requestID+"/approve?company="+f.id, "rememberForSeconds:json", "900").requireOK()
	f.completeRefund("6").requireField("status", "succeeded")
}
