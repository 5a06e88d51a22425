package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"

	"toolgate/internal/platform/db"
)

func (c *company) getShadowReport(policyID string) apiResponse {
	c.t.Helper()
	return c.admin.get(c.toolsPath + "/policies/" + policyID + "/shadow").requireOK()
}

// requireShadowOutcomes requires a shadow report's rows, each as [decision, wouldDecide, count].
func (r apiResponse) requireShadowOutcomes(expected string) apiResponse {
	r.t.Helper()
	require.JSONEq(r.t, expected, r.getField("outcomes.#.[decision,wouldDecide,count]").Raw)
	return r
}

func TestShadowPolicyRecordsDecisionsWithoutEnforcing(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)
	toolList := g.listTools().String()
	blockPolicyID := c.createPolicy("block", `"shadow": true, "priority": 1`)
	allowPolicyID := c.createPolicy("allow", `"shadow": true, "priority": 1, "selectors": {"toolName": "delete_note"}`)
	assert.Equal(t, toolList, g.listTools().String())

	g.callTool("notes__echo", `{"password":"hunter2"}`).requireToolText(`{"password":"hunter2"}`)
	assert.NotContains(t, g.callTool("notes__delete_note", `{}`).requireRPCError("deny_policy_block").String(), allowPolicyID)
	id, requestID := g.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	c.admin.patch(c.toolsPath+"/policies/"+c.createPolicy("block", `"shadow": true`), `{"priority": 2}`).requireOK()
	c.approveAndWait(c.admin, requestID).requireOK()
	g.waitForResult(id).requireToolText(`{"text":"hi"}`)
	assert.Len(t, u.listToolCalls(), 2)

	report := c.getShadowReport(blockPolicyID).requireField("matched", "3").requireField("changed", "2").
		requireShadowOutcomes(`[["allow", "deny", 1], ["require_approval", "deny", 1], ["deny", "deny", 1]]`).
		requireField("examples.#.toolName", `["notes.send_note","notes.echo","notes.delete_note"]`).
		requireField("examples.1.argumentsSummary.summary", `{"password":"[REDACTED]"}`)
	c.getShadowReport(allowPolicyID).requireShadowOutcomes(`[["deny", "allow", 1]]`)

	allowedID := report.requireString("examples.1.invocationId")
	c.queryAudit(c.admin, "invocationId="+allowedID).
		requireField("events.1.details.shadow", fmt.Sprintf(`[{"policyId":%q,"wouldDecide":"deny"}]`, blockPolicyID))
	isSameTransaction, err := db.QueryValue[bool](t.Context(), c.server.openLedger(t), `
		SELECT c.xmin = e.xmin FROM shadow_counts c, audit_events e
		WHERE c.latest_invocation_ids[1] = $1 AND e.entity_id = $1 AND e.action = 'tool_gateway.call_allowed'`, allowedID)
	require.NoError(t, err)
	assert.True(t, isSameTransaction, "the counter must be updated in the decision's transaction")
	assert.Len(t, filterEvents(waitForCompletedHistory(t, c.server.dialTemporal(t), allowedID), enums.EVENT_TYPE_WORKFLOW_TASK_COMPLETED), 1)

	c.dryRun(c.createAgent(), "notes.echo", `{}`, "").requireField("decision.decision", "allow").
		requireField("trace.0.[id,matched,decided,wouldDecide]", fmt.Sprintf(`[%q,true,false,"deny"]`, blockPolicyID))
	c.getShadowReport(blockPolicyID).requireField("matched", "3")
	c.createUser("operator").get(c.toolsPath + "/policies/" + blockPolicyID + "/shadow").requireStatus(http.StatusForbidden)

	c.admin.patch(c.toolsPath+"/policies/"+blockPolicyID, `{"selectors": {"toolName": "echo"}}`).requireOK().requireField("shadow", "true")
	c.getShadowReport(blockPolicyID).requireField("matched", "0").requireField("examples", "[]")
	c.admin.patch(c.toolsPath+"/policies/"+blockPolicyID, `{"shadow": false}`).requireOK()
	g.callTool("notes__echo", `{}`).requireRPCError("deny_policy_block")
}

func TestShadowRateLimitUsesSeparateCounter(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(0)
	limitPolicyID := c.createPolicy("rate_limit", `"shadow": true, "config": {"limit": 3, "windowSeconds": 2000000000, "keyBy": ["company"]}`)
	callEcho := func(callIndex int) apiResponse { return g.callTool("notes__echo", fmt.Sprintf(`{"n":%d}`, callIndex)) }
	for callIndex := range 3 {
		callEcho(callIndex)
	}
	runConcurrently(20, func(callIndex int) apiResponse { return callEcho(10 + callIndex) })
	assert.Len(t, u.listToolCalls(), 23)
	c.getShadowReport(limitPolicyID).requireShadowOutcomes(`[["allow", "rate_limited", 20], ["allow", "allow", 3]]`).requireField("examples.#", "10").
		requireField("examples.9.wouldDecide", "rate_limited")
	c.dryRun(c.createAgent(), "notes.echo", `{}`, "").requireField("decision.decision", "allow").
		requireField(`trace.#(id=="`+limitPolicyID+`").wouldDecide`, "rate_limited")

	c.admin.patch(c.toolsPath+"/policies/"+limitPolicyID, `{"shadow": false}`).requireOK()
	for callIndex := range 3 {
		callEcho(callIndex).requireNoField("error")
	}
	callEcho(3).requireRPCError("rate_limited")
}

func TestShadowModeInCLI(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	cli := c.newCLI()
	cli.run(0, "apply", "-f", writeTempFile(t, "toolgate.yaml", "version: 1\npolicies:\n  - {name: No echo, policyType: block, shadow: true, selectors: {toolName: echo}}\n"))
	cli.run(0, "export").requireOutput("shadow: true")
	g.callTool("notes__echo", `{"text":"hi"}`).requireNoField("error")
	cli.run(0, "policy", "shadow", "No echo").requireOutput("matched 1 call", "would have changed 1", "notes.echo", `{"text":"hi"}`)
	cli.run(0, "policy", "test", "notes.echo").requireOutput("If it were enforced, the call would be denied")
	cli.run(0, "policy", "shadow", "No echo", "--enforce")
	g.callTool("notes__echo", `{}`).requireRPCError("deny_policy_block")
	cli.run(1, "policy", "shadow", "No echo").requireOutput("--start")
	cli.run(0, "policy", "shadow", "No echo", "--start")
	g.callTool("notes__echo", `{}`).requireNoField("error")
}

func TestShadowModeInConsole(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	admin := c.createUser("admin")
	admin.submitForm("/policies", "name", "Trial", "policyType", "block", "priority:json", "1", "shadow:json", "true").requireSubmitted()
	path := "/policies/" + admin.get(c.toolsPath+"/policies").requireString("policies.0.id")
	g.callTool("notes__echo", fmt.Sprintf(`{"text":%q}`, htmlPayload)).requireNoField("error")
	const summaryHTML = "Would have changed <strong>1</strong> of the 1 call"
	assert.Contains(t, admin.get("/policies").requireOK().String(), summaryHTML)
	page := admin.get(path).requireOK().String()
	assert.Regexp(t, `(?s)`+summaryHTML+`.*href="/invocations/inv_\w+"><bdi>notes.echo.*&lt;img`, page)
	assert.NotContains(t, page, htmlPayload)
	assert.NotContains(t, c.createUser("operator").get(path).requireOK().String(), summaryHTML)
}
