package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (c *company) createQuorumPolicy(config string, args ...any) string {
	c.t.Helper()
	return c.createPolicy("require_approval", `"selectors": {"toolName": "wiki.write"}, "config": {%s}`, fmt.Sprintf(config, args...))
}

func TestQuorumRequiresDistinctListedApprovers(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	first, second, requester := c.createUser("operator"), c.createUser("operator"), c.createUser("owner")
	c.createApprovalPolicy("wiki.write") // matches first, but does not bypass the quorum policy
	c.createQuorumPolicy(`"requiredApprovals": 2, "excludeRequester": true, "approverUserIds": [%q, %q, %q]`, first.id, second.id, requester.id)
	deliveryID := c.sendMessage("direct", caller, requester)

	id, requestID := caller.invokeInReply(deliveryID, "wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	c.postDecision(requester.client, "approve", requestID).requireStatus(http.StatusForbidden).requireField("reasonCode", "requester_excluded")
	c.postDecision(c.admin, "decline", requestID).requireStatus(http.StatusForbidden).requireField("reasonCode", "not_an_approver")
	c.getActionRequest(c.admin, requestID).requireField("canDecide", "false").requireNoField("request.arguments").requireField("request.approvalsNeeded", "2").
		requireField("request.awaitedUserIds.#", "2")
	for _, response := range runConcurrently(4, func(int) apiResponse { return c.postDecision(first.client, "approve", requestID) }) {
		response.requireOK().requireField("status", "pending").requireField("approvalsNeeded", "1").requireField("awaitedUserIds", `["`+second.id+`"]`)
	}
	assert.Empty(t, wiki.listRequests())
	c.approveAndWait(second.client, requestID).requireOK().requireField("status", "executed").
		requireField("approvals.#.userId", fmt.Sprintf(`[%q,%q]`, first.id, second.id))
	assert.Equal(t, []string{"tool_gateway.approval_requested", "tool_gateway.approval_voted", "tool_gateway.approval_granted"}, c.listAuditActions(id)[:3])

	id, requestID = caller.invokeInReply(deliveryID, "wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	c.postDecision(first.client, "approve", requestID).requireOK()
	c.postDecision(second.client, "decline", requestID).requireOK().requireField("status", "rejected")
	caller.waitForSingleResult(id).requireField("error.code", "action_declined")
	assert.Len(t, wiki.listRequests(), 1)
}

func TestEditResetsVotesAndReevaluatesQuorums(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	first, second, financeApprover := c.createUser("operator"), c.createUser("operator"), c.createUser("operator")
	c.createQuorumPolicy(`"requiredApprovals": 2`)
	c.createPolicy("require_approval", `"conditions": {"arguments": {"fieldGreaterThan": {"body.amount": 100}}}, "config": {"approverUserIds": [%q]}`, financeApprover.id)

	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`{"amount": 5}`)).requirePendingApproval()
	staleHash := c.postDecision(first.client, "approve", requestID).requireOK().requireString("canonicalArgumentsHash")
	hash := c.approveWithEdit(second.client, requestID, wiki.formatWrite(`{"amount": 500}`)).requireOK().requireField("status", "pending").
		requireField("edit.userId", second.id).requireField("approvals.#.userId", `["`+second.id+`"]`).requireString("canonicalArgumentsHash")
	for _, decision := range []string{"approve", "decline"} {
		c.postDecision(first.client, decision, requestID).requireStatus(http.StatusConflict).requireField("reasonCode", "arguments_changed")
		c.postDecisionWithFields(first.client, decision, requestID, `"argumentsHash": %q`, staleHash).requireStatus(http.StatusConflict)
	}
	c.getActionRequest(first.client, requestID).requireField("request.arguments.body.amount", "500").requireField("hasApproved", "false")
	c.postDecisionWithFields(first.client, "approve", requestID, `"argumentsHash": %q`, hash).requireOK().requireField("status", "pending").
		requireField("awaitedUserIds.0", financeApprover.id)
	c.postDecisionWithFields(financeApprover.client, "approve", requestID, `"argumentsHash": %q`, hash).requireOK().requireField("status", "executed")
	caller.waitForSingleResult(id).requireField("edited.arguments.body.amount", "500")
	assert.Len(t, wiki.listRequests(), 1)
}

func TestQuorumCannotBeBypassed(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(http.StatusUnauthorized, `{}`), respondWithJSON(http.StatusOK, `{}`)))
	c.createApprovalPolicy("wiki.write")
	failedID, requestID := caller.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`0`)).requirePendingApproval()
	c.postDecisionWithFields(c.admin, "approve", requestID, `"rememberAction": true`).requireOK()
	caller.waitForResult(failedID).requireField("error.code", "upstream_status")
	caller.waitForResult(caller.invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow"))

	c.createQuorumPolicy(`"requiredApprovals": 2`)
	retryID, _ := caller.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`0`)).requirePendingApproval()
	assert.NotEqual(t, failedID, retryID, "a single approval must not be inherited if a newer quorum applies")
	_, requestID = caller.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	c.postDecisionWithFields(c.admin, "approve", requestID, `"rememberAction": true`).requireStatus(http.StatusUnprocessableEntity)
	c.postDecision(c.admin, "approve", requestID).requireOK().requireField("status", "pending")
	c.approveAndWait(c.createUser("operator").client, requestID).requireOK().requireField("status", "executed")
	c.admin.post(c.toolsPath+"/action-requests/"+requestID+"/trust-rule", `{"approvalThreshold": 1}`).requireStatus(http.StatusUnprocessableEntity)

	c.createPolicy("allow", `"priority": 1, "conditions": {"arguments": {"fieldEquals": {"body": 3}}}`)
	caller.invoke("wiki.write", wiki.formatWrite(`3`)).requireAccepted("allow") // an explicit allow policy with higher precedence overrides the quorum
}

func TestRetryRequiresPreviouslyUnmatchedQuorum(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(http.StatusUnauthorized, `{}`), respondWithJSON(http.StatusUnauthorized, `{}`), respondWithJSON(http.StatusOK, `{}`)))
	c.createApprovalPolicy("wiki.write")
	allowPolicyID := c.createPolicy("allow", `"selectors": {"toolName": "wiki.write"}`)
	c.createQuorumPolicy(`"requiredApprovals": 2`)
	invokeWithKey := func() apiResponse { return caller.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`0`)) }
	failedID, requestID := invokeWithKey().requirePendingApproval()
	c.approveAndWait(c.admin, requestID).requireOK().requireField("status", "failed")
	caller.waitForResult(failedID).requireField("error.code", "upstream_status")

	c.admin.patch(c.toolsPath+"/policies/"+allowPolicyID, `{"enabled": false}`).requireOK()
	failedID, requestID = invokeWithKey().requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK().requireField("status", "pending")
	c.approveAndWait(c.createUser("operator").client, requestID).requireOK().requireField("status", "failed")
	caller.waitForResult(failedID).requireField("error.code", "upstream_status")

	caller.waitForResult(invokeWithKey().requireAccepted("allow")).requireNoField("error") // an approval that satisfied the quorum is inherited
	assert.Len(t, wiki.listRequests(), 3)
}

func TestChargeRequiresPayerAndQuorum(t *testing.T) {
	c := newCompany(t)
	caller, payer, financeApprover := c.createAgent(), c.createPayer(100), c.createUser("operator")
	c.createPolicy("require_approval", `"selectors": {"toolName": "treasury.charge"}, "config": {"approverUserIds": [%q]}`, financeApprover.id)
	_, requestID := caller.invokeInReply(c.sendMessage("direct", caller, payer), "treasury.charge", `{"amount": 30, "reason": "One summary"}`).requirePendingApproval()

	c.approveWithEdit(payer.client, requestID, `{"amount": 1, "reason": "One summary"}`).requireField("code", "charge_not_editable")
	c.postDecision(c.admin, "approve", requestID).requireStatus(http.StatusForbidden)
	c.postDecision(financeApprover.client, "approve", requestID).requireOK().requireField("status", "pending").requireField("awaitedUserIds.0", payer.id)
	assert.EqualValues(t, 100, c.getBalance(payer.id))
	c.approveAndWait(payer.client, requestID).requireOK().requireField("status", "executed")
	assert.EqualValues(t, 70, c.getBalance(payer.id))
}

func TestUnsatisfiableQuorumPolicyIsRejected(t *testing.T) {
	c := newCompany(t)
	eligibleID, viewerID, otherCompanyUserID := c.createUser("operator").id, c.createUser("viewer").id, c.server.createCompany(t).createUser("owner").id
	for fields, expectedError := range map[string]string{
		fmt.Sprintf(`"config": {"requiredApprovals": 2, "approverUserIds": [%q, %[1]q]}`, eligibleID):                            "quorum cannot be met",
		fmt.Sprintf(`"config": {"requiredApprovals": 2, "approverUserIds": [%q, %q]}`, eligibleID, viewerID):                     "quorum cannot be met",
		fmt.Sprintf(`"selectors": {"userId": %q}, "config": {"excludeRequester": true, "approverUserIds": [%[1]q]}`, eligibleID): "quorum cannot be met",
		fmt.Sprintf(`"config": {"approverUserIds": [%q]}`, otherCompanyUserID):                                                   "does not belong",
		fmt.Sprintf(`"config": {"approverUserIds": [%q], "escalationUserIds": [%[1]q]}`, eligibleID):                             "given together",
		`"config": {"approverUserIds": []}`:                          "1 to 100",
		`"config": {"requiredApprovals": 0}`:                         "from 1 to 20",
		`"config": {"expiresInSeconds": 9, "remindEverySeconds": 9}`: "less than",
	} {
		rejection := c.admin.post(c.toolsPath+"/policies", `{"name": "p", "policyType": "require_approval", %s}`, fields)
		assert.Contains(t, rejection.String(), expectedError)
		assert.Equal(t, 4, rejection.Status/100, fields)
	}
}

func TestRemindersAndEscalationContinueAfterWorkflowTermination(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	first, escalationApprover := c.createUser("operator"), c.createUser("operator")
	receiver := newFakeUpstream(t, nil)
	c.createChannel("webhook", receiver.URL)
	c.createQuorumPolicy(`"approverUserIds": [%q], "remindEverySeconds": 1, "escalateAfterSeconds": 3, "escalationUserIds": [%q]`, first.id, escalationApprover.id)

	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	beforeEscalation := c.getActionRequest(escalationApprover.client, requestID)
	assert.Equal(t, beforeEscalation.getField("request.quorums.0.escalated").Bool(), beforeEscalation.getField("canDecide").Bool())
	receiver.waitForRequests(t, 2)
	require.NoError(t, c.server.dialTemporal(t).TerminateWorkflow(t.Context(), id, "", "test"))

	waitUntil(t, "an escalation and a reminder were sent", func() bool {
		return slices.Contains(listNotificationTypes(receiver), "approval.escalated") && slices.Contains(listNotificationTypes(receiver), "approval.reminder")
	})
	c.approveAndWait(escalationApprover.client, requestID).requireOK().requireField("status", "executed")
	assert.Len(t, slices.DeleteFunc(c.listAuditActions(id), func(action string) bool { return action != "tool_gateway.approval_escalated" }), 1)
}

func TestConcurrentVotesAndExpiryYieldOneResult(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createQuorumPolicy(`"requiredApprovals": 2`)
	approvers := []user{c.createUser("operator"), c.createUser("operator"), c.createUser("operator")}
	runConcurrently(4, func(i int) apiResponse {
		id, requestID := caller.invoke("wiki.write", wiki.formatWrite(fmt.Sprint(i))).requirePendingApproval()
		runConcurrently(3, func(approverIndex int) apiResponse {
			return c.postDecision(approvers[approverIndex].client, "approve", requestID).requireOK()
		})
		c.getActionRequest(c.admin, requestID).requireField("request.approvals.#", "2")
		return caller.waitForSingleResult(id).requireField("status", "succeeded")
	})
	require.Len(t, wiki.listRequests(), 4)

	c.createPolicy("require_approval", `"priority": 1, "config": {"expiresInSeconds": 2}`)
	executed := slices.DeleteFunc(runConcurrently(10, func(i int) bool {
		invokeResponse := caller.invoke("wiki.write", wiki.formatWrite(fmt.Sprint(10+i)))
		id, requestID := invokeResponse.requirePendingApproval()
		c.postDecision(approvers[0].client, "approve", requestID)
		time.Sleep(time.Until(invokeResponse.getField("expires_at").Time()) - time.Duration(i*i)*time.Millisecond)
		finalVote := c.postDecision(approvers[1].client, "approve", requestID)
		if finalVote.Status != http.StatusOK {
			finalVote.requireField("reasonCode", "action_expired")
			caller.waitForSingleResult(id).requireField("status", "expired")
			return false
		}
		caller.waitForSingleResult(id).requireField("status", "succeeded")
		return true
	}), func(executed bool) bool { return !executed })
	assert.Len(t, wiki.listRequests(), 4+len(executed))
}

func TestManifestReferencesApproversByEmail(t *testing.T) {
	c := newCompany(t)
	const file = `policies:
  - name: Two people
    policyType: require_approval
    config:
      requiredApprovals: 2
      approverUsers: [approver@example.com]
      escalateAfterSeconds: 600
      escalationUsers: [finance@example.com]
`
	assert.Contains(t, c.postManifest("apply", file, "").String(), `there is no user`)
	for _, email := range []string{"approver@example.com", "finance@example.com"} {
		c.admin.createResource(c.path+"/members", `{"name": "Approver", "email": %q, "membershipRole": "operator"}`, email)
	}
	c.postManifest("apply", file, "").requireOK()
	manifest := c.exportManifest()
	assert.Regexp(t, `approverUsers:[\s\[-]+approver@example.com`, manifest)
	assert.Empty(t, listChanges(c.postManifest("plan", manifest, "").requireOK()))
	c.requireValidManifest(manifest)
}
