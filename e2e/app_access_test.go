package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// finishedApp is the app "notes" after POST /finish with default settings, and one agent.
type finishedApp struct {
	*company
	agent                                   agent
	connectionID, connectionPath, profileID string
}

// connectFinishedApp connects the MCP server at link.
func (c *company) connectFinishedApp(link string) finishedApp {
	c.t.Helper()
	connectResponse := c.connectApp(`{"galleryKey": "mcp", "link": %q, "name": "notes"}`, link).requireStatus(http.StatusCreated)
	id := connectResponse.requireString("connectionId")
	return finishedApp{c, c.createAgent(), id, "/api/tool-connections/" + id, c.finishApp(connectResponse, `{}`).requireOK().requireString("profile.id")}
}

// newExampleApp connects the built-in notes example, whose tools have input schemas.
func newExampleApp(t *testing.T) finishedApp {
	t.Helper()
	return newCompany(t).connectFinishedApp("http://examples.toolgate.invalid/notes/" + strings.ToLower(rand.Text()) + "/mcp")
}

func (a finishedApp) postFinish(body string, args ...any) apiResponse {
	a.t.Helper()
	return a.admin.post(a.toolsPath+"/apps/"+a.connectionID+"/finish", body, args...)
}

func (a finishedApp) openAccessForm() renderedForm {
	a.t.Helper()
	path := "/apps/" + a.connectionID + "/access"
	return a.admin.openForm(path, path)
}

func (a finishedApp) getToolControl(toolName string) string {
	a.t.Helper()
	return "_tool/" + a.getCatalogEntry(a.connectionPath, toolName).requireString("id")
}

// requireReasonCode requires that a dry run of toolName as a.agent returns the expected reason code.
func (a finishedApp) requireReasonCode(toolName, expected string) {
	a.t.Helper()
	a.admin.post(a.toolsPath+"/policy/test", `{"actor": {"actorType": "agent", "actorId": %q}, "request": {"toolName": "notes.%s"}}`, a.agent.id, toolName).
		requireOK().requireField("decision.reasonCode", expected)
}

// callCreateNote uses a random title, so that the call is not deduplicated.
func (a finishedApp) callCreateNote() apiResponse {
	a.t.Helper()
	return a.agent.invoke("notes.create_note", fmt.Sprintf(`{"title": %q}`, rand.Text()))
}

func (a finishedApp) bindProfileToAgent(profileID string) {
	a.t.Helper()
	a.admin.createResource(a.toolsPath+"/profiles/"+profileID+"/bind", `{"targetType": "agent", "targetId": %q}`, a.agent.id)
}

func TestAgentProfileOverridesAppProfile(t *testing.T) {
	app := newExampleApp(t)
	otherAgent := app.createAgent()
	app.bindProfileToAgent(app.admin.createResource(app.toolsPath+"/profiles", `{"profileKey": "reader", "name": "Reader", "entries": [
		{"selectorType": "risk_level", "riskLevel": "read"}, {"selectorType": "tool_name", "toolName": "notes.whoami", "effect": "exclude"}]}`))
	gateway := app.createGateway(app.profileID, `, "agentId": %q`, app.agent.id)

	for _, access := range []string{`"all_agents"`, fmt.Sprintf(`{"agentIds": [%q, %q]}`, app.agent.id, otherAgent.id)} {
		app.postFinish(`{"access": %s}`, access).requireOK()
		app.agent.invoke("notes.whoami", `{}`).requireAccepted("deny")
		app.agent.invoke("notes.delete_note", `{"id": 1}`).requireAccepted("deny")
		app.agent.invoke("notes.list_notes", `{}`).requireAccepted("allow")
		otherAgent.invoke("notes.whoami", `{}`).requireAccepted("allow")
		assert.Equal(t, []string{"notes__get_note", "notes__list_notes"}, gateway.listToolNames())
		app.admin.get(app.toolsPath+"/profiles/effective/agents/"+app.agent.id).requireOK().requireField("profiles.#.name", `["Reader"]`).
			requireField("allowedToolNames.#(==\"whoami\")", "")
		app.admin.get("/api/tool-profiles/"+app.profileID).requireOK().requireField("summary.appliesToAgentCount", "1")
	}
}

func TestAppAccessLimitsGatewayThatActsAsAgent(t *testing.T) {
	app := newExampleApp(t)
	agentGateway, withoutAgent := app.createGateway(app.profileID, `, "agentId": %q`, app.agent.id), app.createGateway(app.profileID, "")
	onOtherProfile := app.createGateway(app.admin.createResource(app.toolsPath+"/profiles", `{"profileKey": "all", "name": "All", "defaultAction": "allow"}`), "")
	unrelatedGateway := app.createGateway(app.admin.createResource(app.toolsPath+"/profiles", `{"profileKey": "none", "name": "None"}`), "")
	require.Contains(t, agentGateway.listToolNames(), "notes__whoami")

	app.openAccessForm().setField("_who", "some").submit(app.id).requireSubmitted()
	agentGateway.callTool("notes__whoami", `{}`).requireRPCError("deny_default")
	assert.Empty(t, agentGateway.listToolNames())
	page := app.admin.get("/apps/" + app.connectionID + "/access").requireOK().String()
	for _, gateway := range []mcpClient{agentGateway, withoutAgent, onOtherProfile} {
		assert.Contains(t, page, "/gateways/"+gateway.id)
	}
	assert.NotContains(t, page, unrelatedGateway.id)

	app.openAccessForm().setField("access.agentIds:list", app.agent.id).submit(app.id).requireSubmitted()
	assert.Contains(t, agentGateway.listToolNames(), "notes__whoami")
}

func TestAccessFormPreservesDisabledState(t *testing.T) {
	app := newExampleApp(t)
	app.admin.patch(app.connectionPath, `{"enabled": false}`).requireOK()
	for _, mode := range []string{"usual", "each"} {
		app.openAccessForm().setField("_tools", mode).submit(app.id).requireSubmitted()
		app.requireReasonCode("whoami", "deny_disabled_connection")
	}
	app.postFinish(`{}`).requireOK().requireField("connection.enabled", "false")

	app.admin.patch(app.connectionPath, `{"enabled": true}`).requireOK()
	app.admin.patch("/api/tool-profiles/"+app.profileID, `{"status": "disabled"}`).requireOK()
	app.openAccessForm().setField("_tools", "each").submit(app.id).requireSubmitted()
	app.requireReasonCode("whoami", "deny_default")
}

func TestAccessFormPreservesPolicySettingsAndOrder(t *testing.T) {
	app := newExampleApp(t)
	listPolicies := func() apiResponse { return app.admin.get(app.toolsPath + "/policies").requireOK() }
	approvalPolicyID := listPolicies().requireString("policies.0.id")
	app.admin.patch(app.toolsPath+"/policies/"+approvalPolicyID, `{"config": {"onlyIfAllowed": true, "requiredApprovals": 2}}`).requireOK()
	allowID, blockID := app.createPolicy("allow", `"selectors": {"toolName": "notes.create_note"}`),
		app.createPolicy("block", `"selectors": {"toolName": "notes.delete_note"}`)
	app.admin.post(app.toolsPath+"/policies/reorder", `{"policyIds": [%q, %q, %q]}`, allowID, approvalPolicyID, blockID).requireOK()
	app.admin.createResource(app.toolsPath+"/profiles/"+app.profileID+"/bind", `{"targetType": "project", "targetId": %q, "priority": 7}`, app.id)

	before := listPolicies().String()
	app.requireNoChanges(func() {
		app.openAccessForm().submit(app.id).requireSubmitted()
		app.postFinish(`{"preserveExistingAccess": true}`).requireOK().requireField("policies.0.id", approvalPolicyID)
	})
	require.JSONEq(t, before, listPolicies().String())

	app.admin.createResource("/api/tool-profiles/"+app.profileID+"/entries", `{"selectorType": "tool_name", "toolName": "notes.whoami", "effect": "exclude"}`)
	app.admin.createResource("/api/tool-profiles/"+app.profileID+"/entries",
		`{"selectorType": "tool_name", "toolName": "get_note", "effect": "exclude", "conditions": {"arguments": {"fieldEquals": {"id": 7}}}}`)
	staleForm := app.openAccessForm()
	app.requireNoChanges(func() { app.openAccessForm().submit(app.id).requireSubmitted() })

	app.openAccessForm().setField(app.getToolControl("list_notes"), "off").submit(app.id).requireSubmitted()
	require.JSONEq(t, before, listPolicies().String())

	// Allowing one write tool replaces the risk-level policy with one policy per remaining write tool, at the same position and with the same quorum.
	app.openAccessForm().setField(app.getToolControl("update_note"), "allow").submit(app.id).requireSubmitted()
	listPolicies().requireField("policies.#.config.requiredApprovals", "[2,2]").requireField("policies.0.id", allowID).requireField("policies.3.id", blockID)
	app.requireReasonCode("update_note", "allow_profile")
	app.requireReasonCode("create_note", "allow_policy")
	app.requireReasonCode("list_notes", "deny_default")
	app.requireReasonCode("whoami", "deny_default")
	app.agent.invoke("notes.get_note", `{"id": 7}`).requireAccepted("deny")
	staleForm.submit(app.id).requireStatus(http.StatusConflict).requireField("code", "stale_version")

	app.openAccessForm().setField("_tools", "usual").setField("_who", "some").setField("access.agentIds:list", app.agent.id).submit(app.id).requireSubmitted()
	app.requireReasonCode("whoami", "allow_profile")
	app.requireReasonCode("update_note", "requires_approval_policy")
	listPolicies().requireField("policies.#.config.requiredApprovals", "[2,2]")
	app.admin.get("/api/tool-profiles/"+app.profileID).requireOK().requireField("bindings.#.targetType", `["project","agent"]`).
		requireField("bindings.0.priority", "7")
	assert.Equal(t, "usual", app.openAccessForm().getValues().Get("_tools"))
}

func TestDisabledToolRequiresApprovalThroughAnotherProfile(t *testing.T) {
	app := newExampleApp(t)
	app.allowAllTools()
	for _, accessMode := range []string{"ask_first", "allow"} {
		app.openAccessForm().setField("_tools", "each").setField(app.getToolControl("delete_note"), "off").setField(app.getToolControl("update_note"), accessMode).
			submit(app.id).requireSubmitted()
		app.requireReasonCode("delete_note", "requires_approval_policy")
	}
}

func TestAccessFormDisablesNewToolByDefault(t *testing.T) {
	c, mcpServer := newCompany(t), newFakeMCPServer(t, "list_notes")
	app := c.connectFinishedApp(mcpServer.URL)
	mcpServer.setEchoTool("get_payroll", "Reads salaries")
	app.refreshCatalog(app.connectionPath)
	control := app.getToolControl("get_payroll")

	form := app.openAccessForm().setField("_tools", "each")
	assert.Equal(t, "off", form.getValues().Get(control))
	assert.Regexp(t, `(?s)get_payroll</bdi></span>.{0,100}>New<`, app.admin.get("/apps/"+app.connectionID+"/access").String())
	form.submit(app.id).requireSubmitted()
	app.requireReasonCode("get_payroll", "deny_default")

	form = app.openAccessForm().setField(control, "allow")
	mcpServer.setEchoTool("get_payroll", "Reads salaries, and mails them")
	app.refreshCatalog(app.connectionPath)
	form.submit(app.id).requireStatus(http.StatusConflict).requireField("code", "version_hash_mismatch")
	app.openAccessForm().setField(control, "allow").submit(app.id).requireStatus(http.StatusConflict).requireField("code", "version_hash_required")

	mcpServer.setEchoTool("get_payroll", "Reads salaries")
	app.refreshCatalog(app.connectionPath)
	form.submit(app.id).requireSubmitted()
	app.requireReasonCode("get_payroll", "allow_profile")
	app.getCatalogEntry(app.connectionPath, "get_payroll").requireField("heldSince", "")
}

func TestFinishAcceptsOnlyReviewedVersion(t *testing.T) {
	c, mcpServer := newCompany(t), newFakeMCPServer(t, "list_notes")
	app := c.connectFinishedApp(mcpServer.URL)
	publishVersion := func(description string) apiResponse {
		mcpServer.setEchoTool("list_notes", description)
		app.refreshCatalog(app.connectionPath)
		return app.getCatalogEntry(app.connectionPath, "list_notes")
	}
	secondVersion, thirdVersion := publishVersion("Version 2"), publishVersion("Version 3")
	entryID := thirdVersion.requireString("id")

	app.postFinish(`{"reviewedCatalogEntryIds": [%q]}`, entryID).requireStatus(http.StatusConflict).requireField("code", "version_hash_required")
	app.postFinish(`{"reviewedVersionHashes": {%q: %q}}`, entryID, secondVersion.requireString("versionHash")).requireStatus(http.StatusConflict).
		requireField("code", "version_hash_mismatch")
	app.requireReasonCode("list_notes", "requires_review_changed_tool")
	app.postFinish(`{"reviewedCatalogEntryIds": [%q], "reviewedVersionHashes": {%[1]q: %q}}`, entryID, thirdVersion.requireString("versionHash")).requireOK()
	app.requireReasonCode("list_notes", "allow_profile")
}

func TestUnreviewedToolIsNeverEnabledImplicitly(t *testing.T) {
	c, mcpServer := newCompany(t), newFakeMCPServer(t, "list_notes")
	app := c.connectFinishedApp(mcpServer.URL)
	const manifestTemplate = `
version: 1
connections:
  - {key: notes, transport: remote_http, config: {url: %q}, tools: {get_reserved: {held: reviewed}}}
profiles:
  - {key: named, entries: [{catalogEntry: notes.get_reserved}], bindings: [{targetType: company}]}
`
	app.postManifest("apply", fmt.Sprintf(manifestTemplate, mcpServer.URL), "").requireOK()
	mcpServer.setEchoTool("get_reserved", "Appears after a file named it")
	mcpServer.setEchoTool("get_payroll", "Reads salaries")
	app.admin.post(app.connectionPath+"/reconnect", `{}`).requireOK()
	entryID := app.getCatalogEntry(app.connectionPath, "get_payroll").requireString("id")

	t.Run("configuration file", func(t *testing.T) { app.withTest(t).requireReasonCode("get_reserved", "requires_review_new_tool") })
	t.Run("finish", func(t *testing.T) {
		app := app.withTest(t)
		for _, field := range []string{"enabledCatalogEntryIds", "askFirstCatalogEntryIds"} {
			app.postFinish(`{%q: [%q]}`, field, entryID).requireStatus(http.StatusConflict).requireField("code", "version_hash_required")
		}
		app.postFinish(`{}`).requireOK()
		app.requireReasonCode("get_payroll", "deny_default")
	})
	t.Run("profile entry, and the copy of a profile", func(t *testing.T) {
		app := app.withTest(t)
		explicitProfileID := app.admin.createResource(app.toolsPath+"/profiles",
			`{"profileKey": "payroll", "name": "Payroll", "entries": [{"selectorType": "catalog_entry", "catalogEntryId": %q}]}`, entryID)
		app.bindProfileToAgent(explicitProfileID)
		app.requireReasonCode("get_payroll", "requires_review_new_tool")
		app.admin.post("/api/tool-profiles/"+explicitProfileID+"/new-tools/review", `{"decisions": [{"catalogEntryId": %q, "decision": "allow"}]}`, entryID).
			requireOK()
		app.requireReasonCode("get_payroll", "allow_profile")

		app.admin.delete("/api/tool-profiles/" + explicitProfileID).requireOK()
		app.admin.createResource("/api/tool-profiles/"+app.profileID+"/duplicate", `{"name": "Copy", "includeAssignments": true}`)
		app.requireReasonCode("get_payroll", "deny_default")
	})
}

func TestExampleReinstallPreservesAccess(t *testing.T) {
	c := newCompany(t)
	connectionID := c.admin.post(c.toolsPath+"/examples/notes/install", `{}`).requireStatus(http.StatusCreated).requireString("connection.id")
	profileID := c.admin.post(c.toolsPath+"/apps/"+connectionID+"/finish", `{"access": {"agentIds": []}}`).requireOK().requireString("profile.id")
	c.admin.patch("/api/tool-connections/"+connectionID, `{"status": "draft"}`).requireOK()
	c.admin.post(c.toolsPath+"/examples/notes/install", `{}`).requireOK()
	c.admin.get("/api/tool-profiles/"+profileID).requireOK().requireField("bindings.#", "0")
}

// withTest returns the app with an admin client that reports failures to t.
func (a finishedApp) withTest(t *testing.T) finishedApp {
	c := *a.company
	c.t, c.admin.t = t, t
	a.company = &c
	return a
}
