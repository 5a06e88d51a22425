package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

// approveCreateNote sends count calls, approves each with extraFields, and returns the action request IDs.
func (a finishedApp) approveCreateNote(count int, extraFields string) (requestIDs []string) {
	a.t.Helper()
	for range count {
		_, requestID := a.callCreateNote().requirePendingApproval()
		requestIDs = append(requestIDs, requestID)
	}
	for _, requestID := range requestIDs {
		a.approveWithFields(requestID, extraFields).requireOK()
	}
	return requestIDs
}

func (a finishedApp) approveWithFields(requestID, extraFields string) apiResponse {
	a.t.Helper()
	return a.retryWhileExecuting(func() apiResponse {
		return a.admin.post("/api/tool-gateway/action-requests/"+requestID+"/approve", `{"companyId": %q %s}`, a.id, extraFields)
	})
}

func (a finishedApp) promoteRequest(requestID, body string) apiResponse {
	a.t.Helper()
	return a.admin.post(a.toolsPath+"/action-requests/"+requestID+"/trust-rule", body)
}

func TestOneTrustRulePerCallerToolAndArguments(t *testing.T) {
	app := newExampleApp(t)
	requestIDs := app.approveCreateNote(2, `, "rememberAction": true`)
	for _, requestID := range requestIDs {
		app.admin.submitForm("/approvals/"+requestID+"/trust", "argumentMode", "action").requireOK()
	}
	ruleID := app.admin.get(app.toolsPath+"/trust-rules").requireField("trustRules.#", "1").requireString("trustRules.0.id")

	// Earlier releases stored duplicates.
	app.server.execSQL(t, `INSERT INTO policies (id, company_id, name, policy_type, priority, enabled, selectors, config)
		SELECT gen_random_uuid(), company_id, name, policy_type, priority, enabled, selectors, config FROM policies WHERE id = $1`, ruleID)
	app.admin.post(app.toolsPath+"/trust-rules/"+ruleID+"/revoke", `{}`).requireOK()
	app.callCreateNote().requirePendingApproval()

	app.promoteRequest(requestIDs[0], `{"argumentMode": "action"}`).requireStatus(http.StatusCreated)
	app.admin.post(app.toolsPath+"/trust-rules/"+ruleID+"/revoke", `{}`).requireOK()
	app.callCreateNote().requireAccepted("allow")
	app.promoteRequest(requestIDs[0], `{"approvalThreshold": 1}`).requireStatus(http.StatusCreated)
	assert.Contains(t, app.getPage("/trust"), "will still allow some of its calls")
}

func TestTrustRuleAppliesOrReportsOverridingPolicy(t *testing.T) {
	app := newExampleApp(t)
	largeTitleID := app.createPolicy("require_approval", `"priority": 0, "conditions": {"arguments": {"fieldEquals": {"title": "Large"}}}`)
	writesID := app.admin.createResource(app.toolsPath+"/policies",
		`{"name": "Writes ask", "policyType": "require_approval", "priority": 0, "conditions": {"risk": {"isWrite": true}}}`)
	app.createPolicy("require_approval", `"priority": 20, "selectors": {"toolName": "create_note"}`)
	requestID := app.approveCreateNote(2, "")[0]
	rejection := app.promoteRequest(requestID, `{"argumentMode": "action", "priority": 40}`).requireStatus(http.StatusUnprocessableEntity)
	assert.Contains(t, rejection.requireString("error"), `"Writes ask"`)

	assert.Contains(t, app.admin.submitForm("/approvals/"+requestID+"/trust", "argumentMode", "action").requireOK().String(), "trust rule now allows")
	for range 2 { // before and after a reorder, which renumbers every priority
		app.callCreateNote().requireAccepted("allow")
		app.agent.invoke("notes.create_note", `{"title": "Large"}`).requirePendingApproval()
		app.movePolicyUp(largeTitleID)
	}

	app.admin.patch(app.toolsPath+"/policies/"+writesID, `{"config": {"requiredApprovals": 2}}`).requireOK()
	assert.Contains(t, app.getPage("/trust"), "<bdi>Writes ask</bdi>” decides")
	assert.NotContains(t, app.admin.get("/approvals/"+requestID).requireOK().String(), "trust rule now allows")
	assert.Contains(t, app.promoteRequest(requestID, `{"argumentMode": "action"}`).requireStatus(http.StatusUnprocessableEntity).requireString("error"),
		`"Writes ask"`)
}

func TestRememberActionReplacesExpiredTrustRule(t *testing.T) {
	app := newExampleApp(t)
	requestID := app.approveCreateNote(1, "")[0]
	ruleID := app.promoteRequest(requestID, `{"argumentMode": "action", "approvalThreshold": 1, "expiresAt": "2099-01-01T00:00:00Z"}`).
		requireStatus(http.StatusCreated).requireString("id")
	app.server.execSQL(t, `UPDATE policies SET config = replace(config::text, '2099-01-01', '2020-01-01')::json WHERE id = $1`, ruleID)
	assert.Equal(t, []string{"false"}, app.admin.get(app.toolsPath+"/trust-rules").getStrings("trustRules.#.enabled"))
	assert.Empty(t, app.admin.get(app.toolsPath+"/configuration").getStrings("warnings.#.message"))

	app.approveWithFields(requestID, `, "rememberAction": true`).requireOK()
	app.callCreateNote().requireAccepted("allow")
}

func TestTrustRuleRequiresReviewedTool(t *testing.T) {
	c, mcpServer := newCompany(t), newFakeMCPServer(t, "create_note")
	app := c.connectFinishedApp(mcpServer.URL)
	mcpServer.setEchoTool("create_note", "Version 2")
	versionHash := app.refreshCatalog(app.connectionPath).requireString("catalog.0.versionHash")
	requestID := app.approveCreateNote(2, "")[0]
	assert.Contains(t, app.promoteRequest(requestID, `{"argumentMode": "action"}`).requireStatus(http.StatusUnprocessableEntity).requireString("error"),
		"awaits review")

	_, requestID = app.callCreateNote().requirePendingApproval()
	app.approveWithFields(requestID, `, "rememberAction": true, "acceptVersionHash": "`+versionHash+`"`).requireOK()
	app.callCreateNote().requireAccepted("allow")
}
