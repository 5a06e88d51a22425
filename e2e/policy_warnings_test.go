package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestPolicyWarnings(t *testing.T) {
	c := newCompany(t)
	c.connectOffice()
	caller := c.createAgent()
	createPolicy := func(name, policyType, fields string) apiResponse {
		return c.admin.post(c.toolsPath+"/policies", `{"name": %q, "policyType": %q, %s}`, name, policyType, fields).requireStatus(http.StatusCreated)
	}

	// No profile is bound, so only these policies allow calls.
	for _, form := range []struct{ tool, condition, code, intended, bypass string }{
		{"write_file", `"path": "^/srv/project/"`, "bypassable_path_prefix", `{"path": "/srv/project/a"}`, `{"path": "/srv/project/../../etc/passwd"}`},
		{"query", `"sql": "^SELECT"`, "bypassable_sql_pattern", `{"sql": "SELECT 1"}`, `{"sql": "SELECT 1; DELETE FROM users"}`},
		{"send_email", `"to.0": "@example\\.com$"`, "bypassable_list_index", `{"to": ["a@example.com"]}`, `{"to": ["a@example.com"], "bcc": ["b@example.org"]}`},
	} {
		saved := createPolicy(form.tool, "allow", `"selectors": {"toolName": "`+form.tool+`"}, "conditions": {"arguments": {"fieldMatches": {`+form.condition+`}}}`).
			requireField("warnings.#.code", `["`+form.code+`"]`)
		expression := saved.requireString("warnings.0.expression")
		c.dryRun(caller, form.tool, form.bypass, "").requireField("decision.decision", "allow")
		c.newCLI().run(0, "plan", "-f", writeTempFile(t, "toolgate.yaml", "version: 1\n")).requireOutput(expression)

		c.admin.patch(c.toolsPath+"/policies/"+saved.requireString("id"), `{"conditions": {"expression": %q}}`, expression).requireOK().requireField("warnings.#", "0")
		caller.assertDecision("allow", form.tool, form.intended)
		caller.assertDecision("deny", form.tool, form.bypass)
	}

	for _, expected := range []struct{ policyType, fields, code, nearestName string }{
		{"block", `"selectors": {"toolName": "office.refnud"}`, "unknown_tool", "office.refund"},
		{"block", `"selectors": {"toolName": "payments.refund"}`, "unknown_tool", "office.refund"},
		{"block", `"selectors": {"toolName": "book"}, "conditions": {"arguments": {"fieldExists": ["strat"]}}`, "unknown_argument", "start"},
		{"block", `"selectors": {"toolName": "deploy"}, "conditions": {"expression": "args.verison == '1'"}`, "unknown_argument", "version"},
		{"block", `"selectors": {"toolName": "write_file"}, "conditions": {"expression": "!args.path.startsWith('/srv/')"}`, "bypassable_path_prefix", ""},
		{"block", `"conditions": {"expression": "tool.name in ['book', 'office.deploy']"}`, "unknown_tool", "deploy"},
		{"block", `"selectors": {"toolName": "send_email"}, "conditions": {"expression": "!email.allInDomain(args.to, 'example.com')"}`, "bypassable_recipients", ""},
		{"budget", `"selectors": {"toolName": "refund"}, "config": {"amount": "args.amonut", "limit": 5, "windowSeconds": 60}`, "unknown_argument", "amount"},
		{"result_filter", `"selectors": {"toolName": "get_record"}, "config": {"paths": ["customer.ssn", "customer.snn"]}`, "unknown_result_field", "customer.ssn"},
		{"require_approval", `"selectors": {"toolName": "get_issue"}, "config": {"requiredApprovals": 3}`, "unsatisfiable_quorum", ""},
	} {
		saved := createPolicy(expected.fields, expected.policyType, expected.fields)
		assert.Equal(t, []string{expected.code}, saved.getStrings("warnings.#.code"), saved.String())
		assert.Equal(t, expected.nearestName, saved.getField("warnings.0.nearestName").String(), expected.fields)
	}
	c.admin.get(c.toolsPath+"/policies/warnings").requireField("warnings.#", "10")
	c.admin.post(c.toolsPath+"/profiles", `{"profileKey": "p", "name": "p", "entries": [
		{"selectorType": "tool_name", "toolName": "query", "conditions": {"arguments": {"fieldMatches": {"sql": "^SELECT"}}}}]}`).
		requireField("warnings.#.code", `["bypassable_sql_pattern"]`)
	c.newCLI().run(0, "status").requireOutput("has a quorum that cannot be met", `The nearest name is "office.refund"`)
	c.newCLI().run(1, "policy", "test", "office.refnud").requireOutput(`The nearest name is "office.refund"`)
	c.createUser("admin")
	c.createUser("operator")
	c.createUser("operator")
	assert.NotContains(t, c.admin.get(c.toolsPath+"/policies/warnings").getStrings("warnings.#.code"), "unsatisfiable_quorum")
}

func TestAdminDeclinesRequestWithUnsatisfiableQuorum(t *testing.T) {
	app := newExampleApp(t)
	approver, operator := app.createUser("operator"), app.createUser("operator")
	app.createPolicy("require_approval", `"priority": 1, "selectors": {"toolName": "create_note"}, "config": {"approverUserIds": [%q]}`, approver.id)
	_, requestID := app.callCreateNote().requirePendingApproval()
	app.postDecision(app.admin, "decline", requestID).requireStatus(http.StatusForbidden)
	assert.NotContains(t, app.getPage("/approvals/"+requestID), "cannot be met")

	app.admin.patch(app.path+"/members/"+approver.memberID, `{"status": "suspended"}`).requireOK()
	app.admin.get(app.toolsPath+"/policies/warnings").requireField(`warnings.#(code=="unsatisfiable_quorum")#|#`, "1")
	assert.Contains(t, app.getPage("/approvals/"+requestID), "cannot be met")
	app.postDecision(operator.client, "decline", requestID).requireStatus(http.StatusForbidden)
	app.postDecision(app.admin, "approve", requestID).requireStatus(http.StatusForbidden)
	app.admin.openForm("/approvals/"+requestID, "/approvals/"+requestID+"/decline").submit(app.id).requireOK()
	app.admin.get(app.toolsPath+"/action-requests?status=rejected").requireField("actionRequests.0.request.id", requestID)
}

func TestPolicyPreviewListsSelectedCalls(t *testing.T) {
	app := newExampleApp(t)
	otherAgent := app.createAgent()
	app.agent.waitForResult(app.agent.invoke("notes.list_notes", `{"query": "first"}`).requireAccepted("allow"))
	app.agent.waitForResult(app.agent.invoke("notes.whoami", `{}`).requireAccepted("allow"))
	pendingID, _ := app.callCreateNote().requirePendingApproval()
	otherAgent.waitForResult(otherAgent.invoke("notes.list_notes", `{"query": "second"}`).requireString("invocation_id"))
	preview := func(actor client, fields string, args ...any) apiResponse {
		return actor.post(app.toolsPath+"/policies/preview", "{"+fields+"}", args...)
	}

	app.requireNoChanges(func() {
		preview(app.admin, ``).requireOK().requireField("matchedCallCount", "4").requireField("tools.0", `{"toolName":"notes.list_notes","callCount":2}`)
		preview(app.admin, `"conditions": {"risk": {"isWrite": true}}`).requireField("calls.#.invocationId", `["`+pendingID+`"]`)
		preview(app.admin, `"selectors": {"toolName": "list_note"}`).requireField("matchedCallCount", "0").requireField("warnings.0.nearestName", "list_notes")
		preview(app.admin, `"selectors": {"tool": "x"}`).requireStatus(http.StatusBadRequest)
		assert.Contains(t, preview(app.admin, `"conditions": {"expression": "args."}`).requireOK().requireString("validationError"), "conditions.expression")
	})
	const selectors = `"selectors": {"toolName": "list_notes", "agentId": %q}`
	assert.Contains(t, preview(app.admin, selectors, app.agent.id).requireField("matchedCallCount", "1").String(), "first")
	assert.NotContains(t, preview(app.createUser("operator").client, selectors, app.agent.id).requireField("matchedCallCount", "1").String(), "first")
	otherCompany := app.server.createCompany(t)
	otherCompany.admin.post(otherCompany.toolsPath+"/policies/preview", `{}`).requireField("matchedCallCount", "0")
}
