package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (c *company) openPolicyForm(policyID string) renderedForm {
	c.t.Helper()
	return c.admin.openForm("/policies/"+policyID+"?company="+c.id, "/policies/"+policyID)
}

func (c *company) openNewPolicyForm(name, policyType, toolName string) renderedForm {
	c.t.Helper()
	return c.admin.openForm("/policies/new?company="+c.id, "/policies").setField("name", name).setField("policyType", policyType).
		setField("selectors.toolNames:lines", toolName)
}

func (c *company) movePolicyUp(policyID string) {
	c.t.Helper()
	c.admin.submitForm("/policies/" + policyID + "/move?to=up&company=" + c.id).requireSubmitted()
}

func (c *company) getPolicy(policyID string) apiResponse {
	c.t.Helper()
	return c.admin.get(c.toolsPath + "/policies").requireOK().selectField(`policies.#(id=="` + policyID + `")`)
}

func TestPolicyWarnsOfUnknownToolOrArgument(t *testing.T) {
	app := newExampleApp(t)
	createBlock := func(name, fields string) apiResponse {
		return app.admin.post(app.toolsPath+"/policies", `{"name": %q, "policyType": "block", %s}`, name, fields).requireStatus(http.StatusCreated)
	}
	unknownTool := createBlock("a", `"selectors": {"toolName": "notes.get_notes"}`).requireField("warnings.#.code", `["unknown_tool"]`)
	createBlock("b", `"selectors": {"toolName": "notes.get_note"}, "conditions": {"arguments": {"fieldEquals": {"idd": 1}}}`).
		requireField("warnings.#.code", `["unknown_argument"]`)
	createBlock("c", `"selectors": {"toolName": "list_notes"}, "conditions": {"arguments": {"fieldIn": {"query": ["a", 1]}}}`).
		requireField("warnings.#.code", `["argument_type_mismatch"]`)
	createBlock("d", `"selectors": {"toolNames": ["notes__get_note", "connection_token.mint"]}, "conditions": {"arguments": {"fieldLessThan": {"id": 0}}}`).
		requireField("warnings.#", "0")
	profile := app.admin.post(app.toolsPath+"/profiles",
		`{"profileKey": "p", "name": "p", "entries": [{"selectorType": "tool_name", "toolName": "notes.whoam", "effect": "exclude"}]}`).
		requireField("warnings.#.code", `["unknown_tool"]`)

	list := app.getPage("/policies")
	assert.Contains(t, list, "&#34;notes.get_notes&#34;, which no connection offers")
	assert.Contains(t, list, "&#34;idd&#34;, which none of its tools declares")
	for _, path := range []string{"/policies/" + unknownTool.requireString("id"), "/profiles/" + profile.requireString("id")} {
		assert.Contains(t, app.getPage(path), "which no connection offers")
	}
	app.postManifest("plan", app.exportManifest(), "").requireOK().requireField("changes.#", "0").requireField("warnings.#", "4")
}

func TestPolicyFormValueTakesSchemaType(t *testing.T) {
	app := newExampleApp(t)
	app.openNewPolicyForm("string", "block", "notes.list_notes").setField("_field", "query").setField("_operator", "fieldEquals").setField("_value", "12345").
		submit(app.id).requireSubmitted()
	app.agent.invoke("notes.list_notes", `{"query": "hello"}`).requireAccepted("allow")
	app.agent.invoke("notes.list_notes", `{"query": "12345"}`).requireAccepted("deny")
	app.openNewPolicyForm("number", "block", "notes.get_note").setField("_field", "id").setField("_operator", "fieldIn").setField("_value", "7, 8").submit(app.id).
		requireSubmitted()
	app.admin.get(app.toolsPath+"/policies").requireField("policies.2.conditions.arguments.fieldIn.id", "[7,8]")
}

func TestStaleRuleFormIsRejected(t *testing.T) {
	app := newExampleApp(t)
	allowID := app.createPolicy("allow", `"selectors": {"toolName": "notes.get_note"}`)
	blockID := app.createPolicy("block", `"selectors": {"toolName": "notes.get_note"}`)
	policyForm, profileForm := app.openPolicyForm(allowID), app.admin.openForm("/profiles/"+app.profileID, "/profiles/"+app.profileID)
	app.movePolicyUp(blockID)
	app.admin.patch("/api/tool-profiles/"+app.profileID, `{"status": "disabled"}`).requireOK()

	for _, form := range []renderedForm{policyForm, profileForm} {
		form.submit(app.id).requireStatus(http.StatusConflict).requireField("code", "stale_version")
	}
	app.requireReasonCode("get_note", "deny_policy_block")
	app.requireReasonCode("whoami", "deny_default")
}

func TestNewPolicyIsEvaluatedLast(t *testing.T) {
	app := newExampleApp(t)
	app.movePolicyUp(app.createPolicy("block", `"selectors": {"toolName": "notes.whoami"}`))
	app.openNewPolicyForm("from the console", "allow", "notes.create_note").submit(app.id).requireSubmitted()
	lastID := app.createPolicy("allow", `"selectors": {"toolName": "notes.update_note"}`)
	app.admin.get(app.toolsPath+"/policies").requireField("policies.2.name", "from the console").requireField("policies.3.id", lastID)
	app.callCreateNote().requirePendingApproval()

	// A manifest must produce the same decisions on every instance, so its default priority remains 100.
	app.postManifest("apply", "version: 1\npolicies: [{name: from a file, policyType: block, selectors: {toolName: get_note}}]", "").requireOK()
	app.admin.get(app.toolsPath+"/policies").requireField(`policies.#(name=="from a file").priority`, "100")
}

func TestRateLimitFormPreservesCounter(t *testing.T) {
	app := newExampleApp(t)
	// The window is the maximum, so that the counter is not reset during the test.
	policyID := app.createPolicy("rate_limit", `"config": {"limit": 1, "windowSeconds": 2147483647, "keyBy": ["tool", "agent"]}`)
	app.agent.invoke("notes.whoami", `{}`).requireAccepted("allow")
	app.openPolicyForm(policyID).submit(app.id).requireSubmitted()
	app.requireReasonCode("whoami", "rate_limited")

	app.openPolicyForm(policyID).setField("config.limit:json", "2").submit(app.id).requireSubmitted()
	app.agent.invoke("notes.whoami", `{}`).requireAccepted("allow")
	app.requireReasonCode("whoami", "rate_limited")
}

func TestUnchangedBlockPolicyDoesNotDenyPendingRequest(t *testing.T) {
	app := newExampleApp(t)
	app.createPolicy("require_approval", `"priority": 10, "selectors": {"toolName": "notes.create_note"}`)
	blockID := app.createPolicy("block", `"priority": 200, "selectors": {"connectionId": %q}`, app.connectionID)
	_, requestID := app.callCreateNote().requirePendingApproval()
	app.openPolicyForm(blockID).submit(app.id).requireSubmitted()
	app.admin.patch(app.toolsPath+"/policies/"+blockID, `{"enabled": true}`).requireOK()
	app.openPolicyForm(blockID).setField("name", "Renamed").submit(app.id).requireSubmitted()
	app.approveAndWait(app.admin, requestID).requireOK().requireField("status", "executed")
}

func TestUnchangedRuleFormsWriteNothing(t *testing.T) {
	app := newExampleApp(t)
	first, second := app.createUser("admin"), app.createUser("admin")
	policyIDs := []string{
		app.createPolicy("block", `"description": "Line one.\nLine two.\n", "selectors": {"toolName": "notes.get_note", "connectionId": %q}`, app.connectionID),
		app.createPolicy("block", `"selectors": {"toolName": "list_notes", "riskLevels": ["write", "read"]}, "conditions": {"args": {"fieldEquals": {"query": 12345}, "fieldAbsent": ["b", "a"]}}`),
		app.createPolicy("require_approval", `"selectors": {"agentId": %q}, "config": {"approverUserIds": [%q, %q], "excludeRequester": false}`, app.agent.id,
			second.id, first.id),
		app.createPolicy("require_approval", `"enabled": false`),
		app.createPolicy("rate_limit", `"config": {"rateLimit": {"limit": 5, "windowSeconds": 60}}`),
		app.admin.get(app.toolsPath + "/policies").requireString("policies.0.id"),
	}
	app.admin.patch("/api/tool-profiles/"+app.profileID, `{"description": "Line one.\nLine two.\n"}`).requireOK()
	file, before := app.exportManifest(), app.admin.get(app.toolsPath+"/policies").String()
	app.requireNoChanges(func() {
		for _, id := range policyIDs {
			app.openPolicyForm(id).submit(app.id).requireSubmitted()
		}
		app.admin.openForm("/profiles/"+app.profileID, "/profiles/"+app.profileID).submit(app.id).requireSubmitted()
	})
	require.JSONEq(t, before, app.admin.get(app.toolsPath+"/policies").String())
	app.postManifest("plan", file, "").requireOK().requireField("changes.#", "0")

	app.openPolicyForm(policyIDs[0]).setField("priority:json", "7").submit(app.id).requireSubmitted()
	app.getPolicy(policyIDs[0]).requireField("priority", "7").requireField("selectors.toolName", "notes.get_note").
		requireField("description", "Line one.\nLine two.\n")
	app.openPolicyForm(policyIDs[0]).setField("description:nullable", "").setField("selectors.toolNames:lines", "").submit(app.id).requireSubmitted()
	app.getPolicy(policyIDs[0]).requireField("description", "").requireNoField("selectors.toolName")
}

func TestApplyReordersTiesWithoutChangingCreatedAt(t *testing.T) {
	c := newCompany(t)
	firstID, secondID := c.admin.createResource(c.toolsPath+"/policies", `{"name": "A", "policyType": "block"}`),
		c.admin.createResource(c.toolsPath+"/policies", `{"name": "B", "policyType": "allow"}`)
	before := c.getPolicy(firstID).String()
	c.postManifest("apply", "version: 1\npolicies: [{name: B, policyType: allow}, {name: A, policyType: block}]", "").requireOK()
	require.JSONEq(t, before, c.getPolicy(firstID).String())
	c.admin.createResource(c.toolsPath+"/policies", `{"name": "C", "policyType": "block"}`)
	c.admin.get(c.toolsPath+"/policies").requireField("policies.#.name", `["B","A","C"]`)
	c.admin.get(c.toolsPath+"/policies?cursor="+secondID).requireField("policies.#.name", `["A","C"]`)
}
