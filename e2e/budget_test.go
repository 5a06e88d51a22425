package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

// budgetFixture is an agent whose wiki.write calls count against a budget, whose window does not end during a test.
type budgetFixture struct {
	*company
	agent     agent
	wiki      *fakeUpstream
	policyID  string
	callCount *atomic.Int64
}

func newBudgetFixture(t *testing.T, handler http.HandlerFunc, limit, onExceeded string) budgetFixture {
	t.Helper()
	f := budgetFixture{company: newCompany(t), callCount: new(atomic.Int64)}
	f.agent, f.wiki = f.setUpWiki(handler)
	f.policyID = f.admin.createResource(f.toolsPath+"/policies",
		`{"name": "Refunds", "policyType": "budget", "selectors": {"toolName": "wiki.write"}, "config": %s}`, formatBudgetConfig(limit, onExceeded))
	return f
}

func formatBudgetConfig(limit, onExceeded string) string {
	return fmt.Sprintf(`{"amount": "args.body.amount", "limit": %s, "windowSeconds": 2000000000, "keyBy": ["agent"], "onExceeded": %q}`, limit, onExceeded)
}

// formatRefund returns unique arguments, so that no call is deduplicated.
func (f budgetFixture) formatRefund(amount string) string {
	return f.wiki.formatWrite(fmt.Sprintf(`{"amount": %s, "order": %d}`, amount, f.callCount.Add(1)))
}

func (f budgetFixture) invokeRefund(amount string) apiResponse {
	f.t.Helper()
	return f.agent.invoke("wiki.write", f.formatRefund(amount))
}

// completeRefund returns the result of a call that does not require approval.
func (f budgetFixture) completeRefund(amount string) apiResponse {
	f.t.Helper()
	return f.agent.waitForResult(f.invokeRefund(amount).requireString("invocation_id"))
}

// assertUsed checks the nonzero totals of the first budget, in descending order.
func (f budgetFixture) assertUsed(expected ...string) {
	f.t.Helper()
	assert.Equal(f.t, expected, f.admin.get(f.toolsPath+"/budgets").requireOK().getStrings("budgets.0.buckets.#.used"))
}

func TestBudgetIsExactUnderConcurrency(t *testing.T) {
	f := newBudgetFixture(t, nil, "1", "deny")
	for _, amount := range []string{`-5`, `"0.1"`, `null`, `[1]`, `1e18`, `1e300`, `0.1, "Amount": 900`} {
		assert.Equal(t, "deny_budget_amount", f.completeRefund(amount).getField("error.code").String(), amount)
	}
	f.agent.waitForResult(f.agent.invoke("wiki.write", f.wiki.formatWrite(`{}`)).requireString("invocation_id")).requireField("error.code", "deny_budget_amount")
	f.assertUsed()

	countsByCode := map[string]int{}
	for _, result := range runConcurrently(16, func(int) apiResponse { return f.completeRefund("0.1") }) {
		countsByCode[result.getField("error.code").String()]++
	}
	assert.Equal(t, map[string]int{"": 10, "deny_budget_exceeded": 6}, countsByCode)
	assert.Len(t, f.wiki.listRequests(), 10)
	denial := f.completeRefund("1e-30").requireField("error.details.exceededBudgets.0.[used,limit]", `["1","1"]`)
	assert.Contains(t, denial.requireString("error.message"), `The amount 0.000000000000000001 exceeds the budget "Refunds": 1 of 1 is used, and 0 remains until 2033-`)
	f.completeRefund("0").requireField("status", "succeeded")

	otherAgent := f
	otherAgent.agent = f.createAgent()
	otherAgent.completeRefund("0.25").requireField("status", "succeeded")
	f.admin.patch(f.toolsPath+"/policies/"+f.policyID, `{"config": %s}`, formatBudgetConfig("1.5", "deny")).requireOK()
	f.assertUsed("1", "0.25")

	assert.Contains(t, f.dryRun(f.agent, "wiki.write", f.formatRefund("0.5"), "").requireField("decision.decision", "allow").requireString("trace.0.reason"), "1 of 1.5 is used")
	f.dryRun(f.agent, "wiki.write", f.formatRefund("0.51"), "").requireField("decision.reasonCode", "deny_budget_exceeded").
		requireField("trace.0.decided", "true").requireField("budgets.0.used", "1")
	f.createUser("operator").get(f.toolsPath+"/budgets").requireOK().requireField("budgets.0.buckets.0.[label,used,remaining]", `["Test agent","1","0.5"]`)
	f.newCLI().run(0, "policy", "budgets").requireOutput("Refunds", "Test agent", "1.25")
	assert.Contains(t, f.getPage("/policies"), "1 of 1.5 used")
	assert.Contains(t, f.getPage("/policies/"+f.policyID), "0.25 of 1.5")
}

func TestBudgetReservationFollowsApproval(t *testing.T) {
	f := newBudgetFixture(t, nil, "500", "require_approval")
	f.completeRefund("400").requireField("status", "succeeded")

	_, requestID := f.invokeRefund("200").requirePendingApproval()
	f.assertUsed("600")
	f.getActionRequest(f.admin, requestID).requireField("request.reasonCode", "requires_approval_budget").
		requireField("request.exceededBudgets.0.[amount,used,limit]", `["200","400","500"]`)
	f.requireExcludedFromBulkApproval(requestID, "budget exceeded")
	assert.Contains(t, f.getPage("/approvals/"+requestID), "400 of 500 was already used")
	f.postDecisionWithFields(f.admin, "approve", requestID, `"rememberForSeconds": 60`).requireStatus(http.StatusUnprocessableEntity)
	runConcurrently(3, func(int) apiResponse { return f.postDecision(f.admin, "decline", requestID).requireOK() })
	f.assertUsed("400")

	id, _ := f.invokeRefund("200").requirePendingApproval()
	f.agent.post("/hooks/v1/tools/invocations/"+id+"/cancel", "").requireOK()
	id, requestID = f.invokeRefund("200").requirePendingApproval()
	f.server.execSQL(t, `UPDATE invocations SET due_at = now() WHERE id = $1`, id)
	f.postDecision(f.admin, "approve", requestID).requireStatus(http.StatusConflict)
	f.assertUsed("400")

	_, requestID = f.invokeRefund("900").requirePendingApproval()
	f.approveWithEdit(f.admin, requestID, f.formatRefund("-1")).requireStatus(http.StatusUnprocessableEntity)
	f.approveWithEdit(f.admin, requestID, f.formatRefund("50")).requireOK().requireField("status", "executed")
	f.assertUsed("450")

	_, requestID = f.invokeRefund("100").requirePendingApproval()
	f.postDecisionWithFields(f.admin, "approve", requestID, `"rememberAction": true`).requireOK().requireField("status", "executed")
	f.assertUsed("550")
	_, requestID = f.invokeRefund("1").requirePendingApproval() // the trust rule does not skip the budget
	assert.Len(t, f.wiki.listRequests(), 3)

	f.server.execSQL(t, `UPDATE action_requests SET possibly_run = true WHERE id = $1`, requestID) // as a restore does
	f.postDecision(f.admin, "decline", requestID).requireOK()
	f.assertUsed("551")
}

func TestApprovedCallCountsInWindowOfItsClaim(t *testing.T) {
	f := newBudgetFixture(t, nil, "500", "deny")
	f.createApprovalPolicy("wiki.write")
	_, firstRequestID := f.invokeRefund("100").requirePendingApproval()
	_, secondRequestID := f.invokeRefund("300").requirePendingApproval()
	f.completeRefund("101").requireField("error.code", "deny_budget_exceeded")
	f.approveWithEdit(f.admin, firstRequestID, f.formatRefund("201")).requireStatus(http.StatusUnprocessableEntity).requireField("reasonCode", "deny_budget_exceeded")
	f.assertUsed("400")

	for _, table := range []string{"budget_counters", "budget_reservations"} { // simulates the end of the window
		f.server.execSQL(t, `UPDATE `+table+` SET window_end = 0 WHERE policy_id = $1`, f.policyID)
	}
	f.invokeRefund("250").requirePendingApproval()
	f.approveAndWait(f.admin, firstRequestID).requireOK().requireField("status", "executed")
	assert.Contains(t, f.approveAndWait(f.admin, secondRequestID).requireOK().requireString("error"), "350 of 500 is used")
	f.assertUsed("350")
	assert.Len(t, f.wiki.listRequests(), 1)
}

func TestBudgetIsReleasedOnlyWithoutEffect(t *testing.T) {
	f := newBudgetFixture(t, sequenceHandlers(dropConnection, dropConnection, respondWithJSON(http.StatusBadRequest, `{}`)), "500", "require_approval")
	resolveOutcome := func(unknown apiResponse, outcome string) apiResponse {
		return f.admin.post("/api/tool-gateway/invocations/"+unknown.requireString("invocation_id")+"/resolve", `{"companyId": %q, "outcome": %q}`, f.id, outcome)
	}
	happened := f.completeRefund("1").requireField("error.code", "outcome_unknown")
	didNotHappen := f.completeRefund("10").requireField("error.code", "outcome_unknown")
	f.completeRefund("100")
	f.assertUsed("111")
	resolveOutcome(happened, "happened").requireOK()
	resolveOutcome(didNotHappen, "did_not_happen").requireOK()
	resolveOutcome(didNotHappen, "did_not_happen").requireStatus(http.StatusConflict)
	f.assertUsed("101")

	// The TLS handshake with a plain HTTP server fails, so a call to this connection is provably unsent.
	broken := newFakeUpstream(t, nil)
	broken.URL = strings.Replace(broken.URL, "http:", "https:", 1)
	f.connectHTTP("broken", broken, "")
	f.createApprovalPolicy("broken.write")
	f.admin.patch(f.toolsPath+"/policies/"+f.policyID, `{"selectors": {"toolName": "write"}}`).requireOK()
	retryUnsentCall := func(expectedDecision string) {
		response := f.agent.withIdempotencyKey("k").invoke("broken.write", broken.formatWrite(`{"amount": 300}`))
		id := response.requireAccepted(expectedDecision)
		if expectedDecision == "require_approval" {
			f.approveAndWait(f.admin, response.requireString("action_request_id")).requireOK()
		}
		f.agent.waitForResult(id).requireField("error.code", "upstream_unreachable")
	}
	retryUnsentCall("require_approval")
	retryUnsentCall("allow")
	f.assertUsed("101")
	f.completeRefund("200")
	retryUnsentCall("require_approval") // the first approval did not show the exceeded budget
	retryUnsentCall("allow")
	f.assertUsed("301")
}

func TestShadowBudgetCountsWithoutEnforcing(t *testing.T) {
	f := newBudgetFixture(t, nil, "500", "deny")
	f.admin.patch(f.toolsPath+"/policies/"+f.policyID, `{"shadow": true}`).requireOK()
	for _, amount := range []string{"400", "200", "100", "-1", "1"} {
		f.completeRefund(amount).requireField("status", "succeeded")
	}
	f.getShadowReport(f.policyID).requireShadowOutcomes(`[["allow", "deny", 3], ["allow", "allow", 2]]`)
	f.assertUsed("500")
	trace := f.dryRun(f.agent, "wiki.write", f.formatRefund("1"), "").requireField("decision.decision", "allow").requireField("trace.0.wouldDecide", "deny")
	assert.Contains(t, trace.requireString("trace.0.reason"), "500 of 500 is used")

	f.admin.patch(f.toolsPath+"/policies/"+f.policyID, `{"shadow": false}`).requireOK()
	f.assertUsed()
}

func TestBudgetInConfigurationFile(t *testing.T) {
	c := newCompany(t)
	cli := c.newCLI()
	cli.run(0, "apply", "-f", writeTempFile(t, "toolgate.yaml", `version: 1
policies:
  - name: Refunds
    policyType: budget
    config: {amount: args.amount, limit: 9007199254740993.01, windowSeconds: 86400, keyBy: [agent], onExceeded: require_approval}
`))
	c.admin.get(c.toolsPath+"/budgets").requireOK().requireField("budgets.0.[limit,onExceeded]", `["9007199254740993.01","require_approval"]`)
	cli.run(0, "export").requireOutput("policyType: budget", "9007199254740993.01")
}
