package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAccessAndPolicyFormsInBrowser(t *testing.T) {
	c, mcpServer := newCompany(t), newFakeMCPServer(t, "list_notes", "create_note")
	app := c.connectFinishedApp(mcpServer.URL)
	mcpServer.setEchoTool("get_payroll", "Reads salaries "+htmlPayload)
	app.refreshCatalog(app.connectionPath)
	app.admin.patch("/api/agents/"+app.agent.id, `{"name": "Worker"}`).requireOK()
	app.patchGateway(app.createGateway(app.profileID, `, "agentId": %q`, app.agent.id), `"name": "Editor"`).requireOK()
	readerProfileID := app.admin.createResource(app.toolsPath+"/profiles",
		`{"profileKey": "reader", "name": "Reader", "entries": [{"selectorType": "risk_level", "riskLevel": "read"}]}`)
	app.admin.createResource(app.toolsPath+"/profiles/"+readerProfileID+"/bind", `{"targetType": "agent", "targetId": %q}`, app.createAgent().id)
	b := newBrowser(t, c.server.URL)
	b.navigate(c.createUser("admin").post("/api/sign-in-links", "").requireString("url"))
	accessPath := "/apps/" + app.connectionID + "/access"

	b.runStep("the Access page marks a new tool, and lists each caller's tools", func(t *testing.T, b *browser) {
		b.navigate(accessPath)
		assert.Contains(t, b.waitForText("#callers li", "Reader"), "1 allowed, 0 may need approval")
		assert.Contains(t, b.waitForText("#callers li", "Editor"), "1 allowed, 1 may need approval")
		b.clickElement("label", "Choose for each")
		assert.Contains(t, b.waitForText("form li", "get_payroll"), "New")
		b.requireAccessible()
		b.clickButton("Save access")
		b.waitForNotice("Access saved")
		app.withTest(t).requireReasonCode("get_payroll", "deny_default")

		b.navigate(accessPath)
		b.fillField("get_payroll", "Allow")
		b.clickButton("Save access")
		b.waitForText("td", "get_payroll")
		app.withTest(t).requireReasonCode("get_payroll", "allow_profile")
	})

	b.runStep("a policy form shows warnings, preserves a multi-line description, and rejects a stale save", func(t *testing.T, b *browser) {
		app := app.withTest(t)
		policyID := app.admin.createResource(app.toolsPath+"/policies",
			`{"name": "Misspelt", "policyType": "block", "description": "Line one.\nLine two.", "selectors": {"toolName": "notes.list_note"}}`)
		b.navigate("/policies/" + policyID)
		b.waitForText(".callout", "which no connection offers")
		app.requireNoChanges(func() {
			b.clickButton("Save policy")
			b.waitForNotice("Policy saved, with 1 warning")
			b.waitForText("main > .callout", "which no connection offers")
		})

		b.navigate("/policies/" + policyID)
		app.admin.patch(app.toolsPath+"/policies/"+policyID, `{"enabled": false}`).requireOK()
		b.fillField("Name", "Edited")
		b.clickButton("Save policy")
		b.waitForText(".error", "nothing was saved")
		b.requireAccessible()
		app.getPolicy(policyID).requireField("name", "Misspelt")
	})
}
