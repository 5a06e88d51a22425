package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAppAccessDeniesUnselectedGateway(t *testing.T) {
	app := newExampleApp(t)
	selectedGateway, unselectedGateway := app.createGateway(app.profileID, ""), app.createGateway(app.profileID, "")
	accessPath := "/apps/" + app.connectionID + "/access"
	require.Contains(t, unselectedGateway.listToolNames(), "notes__whoami")

	app.openAccessForm().setField("_who", "some").submit(app.id).requireSubmitted()
	selectedGateway.callTool("notes__whoami", `{}`).requireRPCError("deny_default")
	assert.Contains(t, app.admin.get(accessPath).requireOK().String(), `name="access.gatewayIds:list" value="`+selectedGateway.id)

	app.openAccessForm().setField("access.gatewayIds:list", selectedGateway.id).submit(app.id).requireSubmitted()
	app.requireNoChanges(func() { app.openAccessForm().submit(app.id).requireSubmitted() })
	selectedGateway.callTool("notes__whoami", `{}`).requireNoField("error")
	unselectedGateway.callTool("notes__whoami", `{}`).requireRPCError("deny_default")
	assert.Contains(t, app.admin.get("/gateways/"+unselectedGateway.id).requireOK().String(), accessPath)
	assert.NotContains(t, app.admin.get("/gateways/"+selectedGateway.id).requireOK().String(), accessPath)
	app.postManifest("plan", app.exportManifest(), "").requireOK().requireField("changes.#", "0")

	app.openAccessForm().setField("access.gatewayIds:list").submit(app.id).requireSubmitted()
	assert.Empty(t, selectedGateway.listToolNames())
	app.postFinish(`{"access": {"agentIds": [], "gatewayIds": [%q]}}`, selectedGateway.id).requireOK()
	assert.Contains(t, selectedGateway.listToolNames(), "notes__whoami")
	assert.Empty(t, unselectedGateway.listToolNames())
}

func TestAccessFormPreservesHiddenProfileEntries(t *testing.T) {
	app := newExampleApp(t)
	otherID := app.connectApp(`{"galleryKey": "mcp", "link": %q, "name": "other"}`, newFakeMCPServer(t, "list_notes").URL).requireString("connectionId")
	profilePath := "/api/tool-profiles/" + app.profileID
	app.admin.createResource(profilePath+"/entries", `{"selectorType": "connection", "connectionId": %q}`, otherID)
	app.admin.createResource(profilePath+"/entries",
		`{"selectorType": "tool_name", "toolName": "notes.get_note", "conditions": {"arguments": {"fieldEquals": {"id": 7}}}}`)

	app.openAccessForm().setField("_tools", "each").setField(app.getToolControl("whoami"), "off").submit(app.id).requireSubmitted()
	app.agent.invoke("notes.get_note", `{"id": 1}`).requireAccepted("allow")
	app.admin.get(profilePath).requireOK().requireField(`entries.#(selectorType=="connection").connectionId`, otherID)
}

func TestCLIConnectPreservesAccessOfFinishedDraft(t *testing.T) {
	c, mcpServer := newCompany(t), newFakeMCPServer(t, "list_notes")
	app := c.connectFinishedApp(mcpServer.URL)
	otherAgent := c.createAgent()
	app.postFinish(`{"access": {"agentIds": [%q]}, "askFirstCatalogEntryIds": [%q]}`, app.agent.id,
		app.getCatalogEntry(app.connectionPath, "list_notes").requireString("id")).requireOK()
	connectDraft := func(flags ...string) {
		app.admin.patch(app.connectionPath, `{"status": "draft"}`).requireOK()
		c.newCLI().run(0, append([]string{"connect", mcpServer.URL, "--name", "notes"}, flags...)...).requireOutput("connected already")
	}

	connectDraft()
	app.requireReasonCode("list_notes", "requires_approval_policy")
	otherAgent.invoke("notes.list_notes", `{}`).requireAccepted("deny")

	connectDraft("--gateway-only")
	app.requireReasonCode("list_notes", "deny_default")
	c.newCLI().run(5, "policy", "test", "notes.list_notes", "--gateway", "toolgate")
}
