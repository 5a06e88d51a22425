package e2e

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
)

// notesApp is an MCP server that requires its key as a bearer token.
type notesApp struct {
	*fakeUpstream
	server *mcp.Server
}

func newNotesApp(t *testing.T) *notesApp {
	app := &notesApp{server: mcp.NewServer(&mcp.Implementation{Name: "notes", Version: "1"}, &mcp.ServerOptions{Capabilities: newStaticCapabilities()})}
	app.setTool("list_notes", "Lists notes.")
	app.setTool("send_note", "Sends a note.")
	app.setTool("delete_note", "Deletes a note.")
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return app.server }, &mcp.StreamableHTTPOptions{Stateless: true})
	app.fakeUpstream = newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+app.key {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		handler.ServeHTTP(w, r)
	})
	return app
}

func (a *notesApp) setTool(name, description string) {
	a.setToolWithSchema(name, description, map[string]any{"type": "object"})
}

func (a *notesApp) setToolWithSchema(name, description string, schema map[string]any) {
	a.server.AddTool(&mcp.Tool{Name: name, Description: description, InputSchema: schema}, func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return newTextResult(name + " ran"), nil
	})
}

func (c *company) connectApp(body string, args ...any) apiResponse {
	c.t.Helper()
	return c.admin.post(c.toolsPath+"/apps/connect", body, args...)
}

func (c *company) connectNotesApp(app *notesApp) apiResponse {
	c.t.Helper()
	return c.connectApp(`{"link": %q, "name": "Notes", "credentialValues": {"credentials.authorization": %q}}`, app.URL, app.key).requireStatus(http.StatusCreated)
}

func (c *company) finishApp(connectResponse apiResponse, body string, args ...any) apiResponse {
	c.t.Helper()
	return c.admin.post(c.toolsPath+"/apps/"+connectResponse.requireString("connectionId")+"/finish", body, args...)
}

func (r apiResponse) getCatalogEntryID(name string) string {
	return r.requireString(`catalog.#(name=="` + name + `").id`)
}

// requireNoApps requires that the company has only the built-in Treasury application, and no secrets.
func (c *company) requireNoApps() {
	c.t.Helper()
	c.admin.get(c.toolsPath+"/applications").requireOK().requireField("applications.#.name", `["Treasury"]`)
	c.admin.get(c.toolsPath+"/connections").requireOK().requireField("connections.#", "1")
	c.admin.get(c.path+"/secrets").requireOK().requireField("#", "0")
}

func TestAppDefaultsAllowReadsAndRequireApprovalForWrites(t *testing.T) {
	c := newCompany(t)
	app, caller := newNotesApp(t), c.createAgent()
	connectResponse := c.connectNotesApp(app).requireField("connection.transport", "remote_http").requireField("connection.healthStatus", "ok").
		requireField("actions.readOnly.#.toolName", `["list_notes"]`).requireField("actions.canMakeChanges.#", "2")
	assert.NotContains(t, connectResponse.String(), app.key)
	caller.invoke("notes.list_notes", `{}`).requireAccepted("deny")

	c.finishApp(connectResponse, `{}`).requireOK().requireField("connection.status", "active").requireField("profileBindings.0.targetType", "company").
		requireField("policies.#", "1").requireField("policies.0.config.onlyIfAllowed", "true")
	caller.waitForResult(caller.invoke("notes.list_notes", `{}`).requireAccepted("allow")).requireField("result.content.0.text", "list_notes ran")
	caller.invoke("notes.delete_note", `{}`).requirePendingApproval()
	invocationID, requestID := caller.invoke("notes.send_note", `{}`).requirePendingApproval()
	c.approveAndWait(c.admin, requestID).requireOK()
	caller.waitForResult(invocationID).requireField("result.content.0.text", "send_note ran")
}

func TestSecondFinishReplacesAppAccess(t *testing.T) {
	c := newCompany(t)
	connectResponse, selectedAgent, otherAgent := c.connectNotesApp(newNotesApp(t)), c.createAgent(), c.createAgent()
	c.finishApp(connectResponse, `{"access": "all_agents"}`).requireOK()

	c.finishApp(connectResponse, `{"access": {"agentIds": [%q]}, "enabledCatalogEntryIds": [%q], "askFirstCatalogEntryIds": [%q]}`,
		selectedAgent.id, connectResponse.getCatalogEntryID("send_note"), connectResponse.getCatalogEntryID("list_notes")).requireOK().
		requireField("profileEntries.#", "2").requireField("profileBindings.#", "1")
	c.admin.get(c.toolsPath+"/policies").requireOK().requireField("policies.#.name", `["Ask first: notes.list_notes"]`)
	selectedAgent.invoke("notes.send_note", `{}`).requireAccepted("allow")
	selectedAgent.invoke("notes.list_notes", `{}`).requirePendingApproval()
	selectedAgent.invoke("notes.delete_note", `{}`).requireAccepted("deny")
	otherAgent.invoke("notes.list_notes", `{}`).requireAccepted("deny")

	c.finishApp(connectResponse, `{"access": {"agentIds": [%q]}, "preserveExistingAccess": true}`, otherAgent.id).requireOK().requireField("profileBindings.#", "2")
	c.finishApp(connectResponse, `{"enabledCatalogEntryIds": [%q]}`, selectedAgent.id).requireStatus(http.StatusUnprocessableEntity)
	c.finishApp(connectResponse, `{"access": "everyone"}`).requireStatus(http.StatusBadRequest)
	c.createUser("operator").post(c.toolsPath+"/apps/"+connectResponse.requireString("connectionId")+"/finish", `{}`).requireStatus(http.StatusForbidden)
}

func TestConnectProbesHTTPAPIWithoutPostOrCredential(t *testing.T) {
	c := newCompany(t)
	u, caller := newFakeUpstream(t, nil), c.createAgent()
	connectResponse := c.connectApp(`{"link": %q, "name": "wiki"}`, u.URL+"/api?api_key=hunter2hunter2").requireStatus(http.StatusCreated).
		requireField("connection.transport", "rest_api").requireField("connection.config.allow.0", u.URL+"/api")
	assert.NotContains(t, connectResponse.String(), "hunter2")
	c.finishApp(connectResponse, `{}`).requireOK()

	caller.waitForResult(caller.invoke("wiki.read", u.formatRead()).requireAccepted("allow")).requireField("result.status", "200")
	caller.invoke("wiki.write", u.formatWrite(`{}`)).requirePendingApproval()
	var requestLines []string
	for _, r := range u.listRequests() {
		requestLines = append(requestLines, r.Method+" "+r.Target)
	}
	assert.Equal(t, []string{"GET /api", "GET /api/page/42?api_key=hunter2hunter2"}, requestLines)
}

func TestFailedConnectCreatesNoObjects(t *testing.T) {
	c := newCompany(t)
	app, failingUpstream := newNotesApp(t), newFakeUpstream(t, respondWithJSON(http.StatusInternalServerError, `{}`))
	c.connectApp(`{"link": %q}`, app.URL).requireStatus(http.StatusUnprocessableEntity).requireField("code", "credential_required")
	c.connectApp(`{"link": %q, "credentialValues": {"credentials.authorization": "wrong"}}`, app.URL).requireStatus(http.StatusUnprocessableEntity).
		requireField("code", "credential_rejected")
	c.connectApp(`{"link": %q, "credentialValues": {"headers.X-Key": "any"}}`, failingUpstream.URL).requireStatus(http.StatusBadGateway)
	c.connectApp(`{"link": %q, "credentialValues": {"token": "any"}}`, app.URL).requireStatus(http.StatusBadRequest)
	c.connectApp(`{"link": %q, "name": "Treasury", "credentialValues": {"credentials.authorization": %q}}`, app.URL, app.key).requireStatus(http.StatusConflict)
	c.connectApp(`{"galleryKey": "mcp"}`).requireStatus(http.StatusBadRequest)
	c.connectApp(`{"galleryKey": "nothing"}`).requireStatus(http.StatusNotFound)
	c.connectApp(`{}`).requireStatus(http.StatusBadRequest)
	c.requireNoApps()
}

func TestAppGalleryAndPreflight(t *testing.T) {
	c := newCompany(t)
	for _, key := range c.admin.get(c.toolsPath + "/gallery").requireOK().getStrings("apps.#.key") {
		c.admin.get(c.toolsPath+"/apps/"+key+"/preflight").requireOK().requireField("app.key", key)
	}
	c.admin.get(c.toolsPath+"/apps/github/preflight").requireOK().requireField("app.config.timeoutMs", "60000")
	c.admin.get(c.toolsPath+"/apps/mcp/preflight?methodKey=bearer").requireOK().requireField("method.credentialFields.0.key", "credentials.authorization")
	c.admin.get(c.toolsPath + "/apps/mcp/preflight?methodKey=other").requireStatus(http.StatusBadRequest)

	u := newFakeUpstream(t, nil)
	for _, name := range []string{"HTTP API", "HTTP API 2"} {
		c.connectApp(`{"galleryKey": "http", "configValues": {"allow": [%q]}}`, u.URL).requireStatus(http.StatusCreated).requireField("application.name", name).
			requireField("catalog.#", "2")
	}
}

func TestAppAlertsReflectUpstreamState(t *testing.T) {
	c := newCompany(t)
	app := newNotesApp(t)
	connectResponse := c.connectNotesApp(app)
	connectionPath := "/api/tool-connections/" + connectResponse.requireString("connectionId")
	c.finishApp(connectResponse, `{}`).requireOK()
	getAlerts := func() apiResponse { return c.admin.get(c.toolsPath + "/apps/attention").requireOK() }
	getAlerts().requireField("apps.#", "0")

	app.setTool("list_notes", "Lists notes, differently.")
	app.setToolWithSchema("find_note", "Finds one.", map[string]any{"type": "object", "propertyNames": map[string]any{"pattern": "(?=a)"}})
	refreshResponse := c.admin.post(connectionPath+"/catalog/refresh", `{}`).requireOK()
	c.createAgent().invoke("notes.send_note", `{}`).requirePendingApproval()
	getAlerts().requireField("apps.0.reasons", `["invalid_schemas","pending_action_requests","profile_new_tools","quarantined_catalog_entries"]`).
		requireField("apps.0.newToolsPendingProfiles.0.pendingCount", "1").requireField("totals.quarantinedCatalogEntryCount", "1").
		requireField(`apps.0.concerns.#(reason=="profile_new_tools").subjectIds.0`, refreshResponse.getCatalogEntryID("find_note"))

	c.finishApp(connectResponse, `{"reviewedVersionHashes": {%q: %q, %q: %q}}`,
		refreshResponse.getCatalogEntryID("find_note"), refreshResponse.requireString(`catalog.#(name=="find_note").versionHash`),
		refreshResponse.getCatalogEntryID("list_notes"), refreshResponse.requireString(`catalog.#(name=="list_notes").versionHash`)).requireOK()
	c.admin.post("/api/secrets/"+connectResponse.requireString("connection.credentialRefs.0.secretId")+"/rotate", `{"value": "expired"}`).requireOK()
	c.admin.post(connectionPath+"/health-check", `{}`).requireStatus(http.StatusBadGateway)
	getAlerts().requireField("apps.0.reasons", `["health","invalid_schemas","pending_action_requests"]`).requireField("apps.0.healthNeedsAttention", "true")

	c.admin.delete(connectionPath + "/grants/" + c.admin.get(connectionPath+"/grants").requireOK().requireString("grants.0.id")).requireOK()
	assert.Contains(t, getAlerts().getStrings("apps.0.reasons"), "missing_credential")
}

func TestAppAlertsHidePersonalCalls(t *testing.T) {
	c := newCompany(t)
	u, owner, otherUser, caller := newFakeUpstream(t, dropConnection), c.createUser("operator"), c.createUser("operator"), c.createAgent()
	id := c.admin.createResource(c.toolsPath+"/connections", `{"name": "wiki", "transport": "rest_api", "status": "active", "enabled": true,
		"credentialPolicy": "per_user", "config": {"allow": [%q]}}`, u.URL)
	getAlerts := func(actor client) apiResponse { return actor.get(c.toolsPath + "/apps/attention").requireOK() }
	getAlerts(otherUser.client).requireField("apps.0.reasons", `["missing_credential"]`)

	secretID := owner.createResource(c.path+"/secrets", `{"name": "mine", "value": %q}`, u.key)
	owner.createResource("/api/tool-connections/"+id+"/grants/installations",
		`{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`, secretID)
	c.allowAllTools()
	invocationID := caller.invokeInReply(c.sendMessage("direct", caller, owner), "wiki.write", u.formatWrite(`{}`)).requireAccepted("allow")
	caller.waitForResult(invocationID).requireField("error.code", "outcome_unknown")

	getAlerts(owner.client).requireField("apps.0.concerns.0.subjectIds.0", invocationID).requireField("apps.0.concerns.0.ownerUserId", owner.id)
	getAlerts(c.admin).requireField("totals.unknownOutcomeCount", "1")
	getAlerts(otherUser.client).requireField("apps.#", "0").requireField("totals.unknownOutcomeCount", "0")
	c.admin.post("/api/tool-gateway/invocations/"+invocationID+"/resolve", `{"outcome": "happened", "note": "Checked."}`).requireOK()
	getAlerts(c.admin).requireField("apps.#", "0")
}

func TestImportPreviewOmitsSecretsAndCreatesNoObjects(t *testing.T) {
	c := newCompany(t)
	file := "\uFEFF" + `{
		// the team's servers
		"mcpServers": {
			"docs": {"url": "https://docs.example.com/mcp?key=hunter2", "headers": {"Authorization": "Bearer hunter2", "X-Path": "${PATH}"}},
			"db": {"command": "npx", "args": ["-y", "db-server", "--password", "hunter2"], "env": {"TOKEN": "hunter2"},},
		},
	}`
	preview := c.admin.post(c.toolsPath+"/mcp/import-json", `{"mcpJson": %q}`, file).requireOK().requireField("drafts.#.transport", `["local_stdio","remote_http"]`).
		requireField("drafts.1.config.url", "https://docs.example.com/mcp").requireField("drafts.1.warnings.0", "It needs a value for ${PATH}.").
		requireField("drafts.1.credentialFields.#.key", `["query.key","credentials.authorization","headers.X-Path"]`)
	assert.NotContains(t, preview.String(), "hunter2")
	c.admin.post(c.toolsPath+"/mcp/import-json", `{"mcpJson": {"servers": {"a": {"url": "https://a.example.com/mcp"}}}}`).requireOK().
		requireField("drafts.0.name", "a")

	rejection := c.admin.post(c.toolsPath+"/mcp/import-json", `{"mcpJson": %q}`, strings.Replace(file, `"TOKEN": "hunter2"`, `"TOKEN": hunter2`, 1)).
		requireStatus(http.StatusBadRequest)
	assert.Contains(t, rejection.requireString("error"), "line 5")
	assert.NotContains(t, rejection.String(), "hunter2")
	c.requireNoApps()
}

func TestConnectNormalizesBearerToken(t *testing.T) {
	c := newCompany(t)
	u := newFakeUpstream(t, respondWithJSON(http.StatusUnauthorized, `{}`))
	for _, tokenInput := range []string{"hunter2", "Bearer hunter2", "bearer  hunter2\n", " BEARER\u00a0hunter2"} {
		c.connectApp(`{"link": %q, "credentialValues": {"credentials.authorization": %q}}`, u.URL, tokenInput).
			requireError(http.StatusUnprocessableEntity, "credential_rejected")
		assert.Equal(t, "Bearer hunter2", u.getLastRequest().Header.Get("Authorization"))
	}
}
