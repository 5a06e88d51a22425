package e2e

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// approveAndWait approves requestID as actor. If the approval starts the call, the response has its terminal status.
func (c *company) approveAndWait(actor client, requestID string) apiResponse {
	c.t.Helper()
	return c.retryWhileExecuting(func() apiResponse { return c.postDecision(actor, "approve", requestID) })
}

// retryWhileExecuting repeats the idempotent sendDecision each time that the route's 10 s wait for the result times out.
func (c *company) retryWhileExecuting(sendDecision func() apiResponse) (lastResponse apiResponse) {
	c.t.Helper()
	waitUntil(c.t, "the approved call completed", func() bool {
		startedAt := time.Now()
		if lastResponse = sendDecision(); lastResponse.getField("status").String() != "executing" {
			return true
		}
		require.GreaterOrEqual(c.t, time.Since(startedAt), 10*time.Second, "the route did not wait for the call")
		return false
	})
	return lastResponse
}

func TestApprovalExecutesCallOnce(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	approver := c.createUser("operator")

	invokeResponse := agent.invoke("wiki.write", wiki.formatWrite(`{"text": "hello"}`))
	id, requestID := invokeResponse.requirePendingApproval()
	assert.WithinDuration(t, time.Now().Add(24*time.Hour), invokeResponse.getField("expires_at").Time(), time.Hour)
	agent.get("/hooks/v1/tools/invocations/"+id).requireOK().requireField("status", "pending_approval")
	approver.get(c.toolsPath+"/action-requests").requireOK().requireField("actionRequests.#", "1").requireField("actionRequests.0.request.id", requestID).
		requireField("actionRequests.0.requestedByAgentId", agent.id).requireField("actionRequests.0.riskLevel", "write").
		requireField("actionRequests.0.connectionName", "wiki")
	assert.Empty(t, wiki.listRequests())

	for _, response := range runConcurrently(5, func(int) apiResponse { return c.approveAndWait(approver.client, requestID) }) {
		response.requireOK().requireField("status", "executed").requireField("decidedByUserId", approver.id)
	}
	c.postDecision(approver.client, "decline", requestID).requireStatus(http.StatusConflict).requireField("reasonCode", "action_not_pending")
	agent.waitForSingleResult(id).requireField("status", "succeeded")
	assert.Len(t, wiki.listRequests(), 1)
	assert.Equal(t, []string{"tool_gateway.approval_requested", "tool_gateway.approval_granted", "tool_gateway.call_allowed", "tool_gateway.call_completed"},
		c.listAuditActions(id))
}

func TestDeclinedAndCancelledCallsAreNotSent(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")

	declinedID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	c.admin.post("/api/tool-gateway/action-requests/"+requestID+"/decline?companyId="+c.id, `{"reason": "Wrong page."}`).requireOK().requireField("status", "rejected")
	c.postDecision(c.admin, "decline", requestID).requireOK()
	c.postDecision(c.admin, "approve", requestID).requireStatus(http.StatusConflict)
	assert.Contains(t, agent.waitForSingleResult(declinedID).requireField("status", "denied").requireField("error.code", "action_declined").requireString("error.message"), "Wrong page.")

	cancelledID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	for range 2 {
		agent.post("/hooks/v1/tools/invocations/"+cancelledID+"/cancel", "").requireOK().requireField("status", "denied").requireField("error.code", "cancelled")
	}
	c.postDecision(c.admin, "approve", requestID).requireStatus(http.StatusConflict)
	agent.waitForSingleResult(cancelledID)
	c.admin.get(c.toolsPath+"/action-requests?status=cancelled").requireField("actionRequests.#.request.id", `["`+requestID+`"]`)
	assert.Empty(t, wiki.listRequests())

	temporal := c.server.dialTemporal(t)
	waitForCompletedHistory(t, temporal, declinedID)
	waitForCompletedHistory(t, temporal, cancelledID)
}

func TestClaimedCallCannotBeCancelled(t *testing.T) {
	c := newCompany(t)
	blockingHandler, release := blockUntilReleased(respondWithJSON(200, `{}`))
	agent, wiki := c.setUpWiki(blockingHandler)
	id := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	agent.get("/hooks/v1/tools/invocations/"+id).requireField("status", "running")
	agent.post("/hooks/v1/tools/invocations/"+id+"/cancel", "").requireStatus(http.StatusConflict).requireField("error.code", "not_cancellable")
	release()
	agent.waitForSingleResult(id).requireField("status", "succeeded")
}

func TestConcurrentDecisionCancelAndExpiryYieldOneResult(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createPolicy("require_approval", `"selectors": {"toolName": "wiki.write"}, "config": {"expiresInSeconds": 2}`)

	succeededCount := 0
	for _, status := range runConcurrently(12, func(i int) string {
		invokeResponse := agent.invoke("wiki.write", wiki.formatWrite(`"`+strings.Repeat("x", i+1)+`"`))
		id, requestID := invokeResponse.requirePendingApproval()
		if i%2 == 0 {
			time.Sleep(time.Until(invokeResponse.getField("expires_at").Time()) - time.Duration(i)*3*time.Millisecond)
		}
		responses := runConcurrently(3, func(goroutineIndex int) apiResponse {
			if goroutineIndex == 2 {
				return agent.post("/hooks/v1/tools/invocations/"+id+"/cancel", "")
			}
			return c.postDecision(c.admin, []string{"approve", "decline"}[goroutineIndex], requestID)
		})
		result := agent.waitForSingleResult(id)
		approved, declined, cancelled := responses[0].Status == 200, responses[1].Status == 200, responses[2].Status == 200
		expected := "action_expired"
		switch {
		case declined:
			expected = "action_declined"
			assert.False(t, approved || cancelled)
		case cancelled: // an approved call can be cancelled until it is claimed
			expected = "cancelled"
		case approved:
			expected = ""
		}
		assert.Equal(t, expected, result.getField("error.code").String())
		return result.requireString("status")
	}) {
		if status == "succeeded" {
			succeededCount++
		}
	}
	assert.Len(t, wiki.listRequests(), succeededCount)
}

func TestApprovalAfterExpiryIsRejected(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createPolicy("require_approval", `"selectors": {"toolName": "wiki.write"}, "config": {"expiresInSeconds": 1}`)
	invokeResponse := agent.invoke("wiki.write", wiki.formatWrite(`{}`))
	id, requestID := invokeResponse.requirePendingApproval()
	time.Sleep(time.Until(invokeResponse.getField("expires_at").Time()) + time.Millisecond)
	c.postDecision(c.admin, "approve", requestID).requireStatus(http.StatusConflict).requireField("reasonCode", "action_expired")
	agent.waitForSingleResult(id).requireField("status", "expired")
	assert.Empty(t, wiki.listRequests())
}

func TestApprovedCallIsReauthorizedAfterConfigurationChange(t *testing.T) {
	t.Parallel()
	type testFixture struct {
		*company
		agent           agent
		wiki            *fakeUpstream
		connection, run string
	}
	getSecretID := func(s testFixture) string {
		return s.admin.get(s.connection).requireString("credentialRefs.0.secretId")
	}
	for name, change := range map[string]struct {
		apply func(testFixture)
		code  string // the expected error code; empty if the call is still sent
	}{
		"a new block policy with low precedence": {func(s testFixture) {
			s.createPolicy("block", `"priority": 9000, "selectors": {"toolName": "wiki.write"}`)
		}, "deny_policy_block"},
		"a disabled connection": {func(s testFixture) { s.admin.patch(s.connection, `{"enabled": false}`).requireOK() }, "deny_disabled_connection"},
		"a revoked key": {func(s testFixture) {
			s.admin.delete("/api/agents/" + s.agent.id + "/keys/" + s.agent.keyID).requireOK()
		}, "deny_caller_revoked"},
		"a paused agent": {func(s testFixture) { s.admin.patch("/api/agents/"+s.agent.id, `{"status": "paused"}`).requireOK() }, "deny_agent_inactive"},
		"a narrower allowlist": {func(s testFixture) {
			s.admin.patch(s.connection, `{"config": {"allow": [%q]}}`, s.wiki.URL+"/other/").requireOK()
		}, "deny_egress"},
		"another identity": {func(s testFixture) {
			s.admin.patch(s.connection, `{"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-API-Key"}]}`,
				s.createSecret("another account")).requireOK()
		}, "approved_tool_target_changed"},
		"a finished run": {func(s testFixture) { s.admin.post("/api/runs/"+s.run+"/finish", "").requireOK() }, ""},
		"a rotated secret": {func(s testFixture) {
			s.admin.post("/api/secrets/"+getSecretID(s)+"/rotate", `{"value": "rotated-value"}`).requireOK()
		}, ""},
		"an unrelated edit": {func(s testFixture) { s.admin.patch(s.connection, `{"name": "Handbook"}`).requireOK() }, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := testFixture{company: newCompany(t), wiki: newFakeUpstream(t, nil)}
			s.connection, s.agent = "/api/tool-connections/"+s.connectHTTP("wiki", s.wiki, ""), s.createAgent()
			s.allowAllTools()
			s.createApprovalPolicy("wiki.write")
			run := s.agent.post("/api/agents/"+s.agent.id+"/runs", `{}`).requireStatus(http.StatusCreated)
			s.run = run.requireString("id")
			id, requestID := agent{client: s.agent.withKey(run.requireString("token"))}.invoke("wiki.write", s.wiki.formatWrite(`{}`)).requirePendingApproval()

			change.apply(s)
			if change.code != "deny_caller_revoked" { // a revocation cancels the call without an approval decision
				s.postDecision(s.admin, "approve", requestID).requireOK()
			}
			s.agent.client = s.agent.withKey(s.admin.post("/api/agents/"+s.agent.id+"/keys", `{}`).requireString("token"))
			s.agent.waitForSingleResult(id).requireField("error.code", change.code)
			assert.Equal(t, change.code == "", len(s.wiki.listRequests()) == 1)
		})
	}
}

func TestApproverReceivesUntruncatedArguments(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	longText := strings.Repeat("harmless ", 10_000) + "and the last words"
	id, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{"text": "`+longText+`", "password": "hidden words"}`)).requirePendingApproval()
	path, query := "/api/tool-gateway/action-requests/"+requestID, "?companyId="+c.id

	details := c.admin.get(path+query).requireOK().requireField("request.arguments.body.text", longText).requireField("request.maskedFields", `["body.password"]`)
	assert.NotContains(t, details.String(), "hidden words")
	c.admin.post(path+"/reveal"+query, "").requireOK().requireField("arguments.body.password", "hidden words")
	assert.Contains(t, c.listAuditActions(id), "tool_gateway.arguments_revealed")

	viewer := c.createUser("viewer")
	viewer.get(path+query).requireOK().requireNoField("request.arguments").requireField("canDecide", "false")
	viewer.post(path+"/reveal"+query, "").requireStatus(http.StatusForbidden)

	c.approveAndWait(c.admin, requestID).requireOK()
	require.Contains(t, wiki.listRequests()[0].Body, "hidden words")
	c.admin.post(path+"/reveal"+query, "").requireStatus(http.StatusConflict).requireField("code", "arguments_erased")
}

func TestApprovalRequiresPermission(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	_, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	operator, suspendedAdmin, otherCompany := c.createUser("operator"), c.createUser("admin"), c.server.createCompany(t)
	c.admin.patch(c.path+"/members/"+suspendedAdmin.memberID, `{"status": "suspended"}`).requireOK()

	c.postDecision(agent.withKey(""), "approve", requestID).requireStatus(http.StatusUnauthorized)
	c.postDecision(agent.client, "approve", requestID).requireStatus(http.StatusForbidden)
	c.postDecision(c.createUser("viewer").client, "approve", requestID).requireStatus(http.StatusForbidden).requireField("error", "Viewer access is read-only")
	c.postDecision(suspendedAdmin.client, "approve", requestID).requireStatus(http.StatusForbidden).requireField("error", "User does not have active company access")
	c.postDecision(otherCompany.createUser("owner").client, "approve", requestID).requireStatus(http.StatusForbidden)
	otherCompany.postDecision(otherCompany.createUser("owner").client, "approve", requestID).requireStatus(http.StatusNotFound)
	operator.post("/api/tool-gateway/action-requests/"+requestID+"/approve", `{}`).requireStatus(http.StatusBadRequest).requireField("error", "companyId is required")
	c.admin.patch(c.path, `{"approvers": "admins"}`).requireOK()
	c.postDecision(operator.client, "approve", requestID).requireStatus(http.StatusForbidden)
	assert.Empty(t, wiki.listRequests())

	c.approveAndWait(c.createUser("admin").client, requestID).requireOK().requireField("status", "executed")
}
