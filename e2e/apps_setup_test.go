package e2e

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConnectReturnsStartURLForOAuthServer(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()

	c.connectApp(`{"link": %q, "returnTo": "https://other.example.com/"}`, oauthServer.ProtectedURL).requireStatus(http.StatusBadRequest)
	c.requireNoApps()

	connectResponse := c.connectApp(`{"link": %q, "name": "notes"}`, oauthServer.ProtectedURL).requireStatus(http.StatusCreated).
		requireField("auth.kind", "oauth").requireField("catalog.#", "0")
	c.finishApp(connectResponse, `{}`).requireOK()
	assert.Len(t, c.admin.get(c.toolsPath+"/apps/attention").requireOK().getStrings("apps.0.reasons"), 1)

	consent := httptest.NewRecorder()
	oauthServer.ServeHTTP(consent, httptest.NewRequest(http.MethodPost, connectResponse.requireString("auth.startUrl")+"&decision=allow", nil))
	callbackURL, err := url.Parse(consent.Header().Get("Location"))
	require.NoError(t, err)
	c.admin.get(callbackURL.RequestURI()).requireOK()

	caller := c.createAgent()
	caller.waitForResult(caller.invoke("notes.whoami", `{}`).requireAccepted("allow")).requireField("result.structuredContent.account", "tester@example.com")
	caller.invoke("notes.create_note", `{"title": "A note"}`).requirePendingApproval()
	c.admin.get(c.toolsPath+"/apps/attention").requireOK().requireField("apps.0.reasons", `["pending_action_requests"]`)

	c.server.execSQL(t, `UPDATE connection_grants SET status = 'needs_reauthorization' WHERE connection_id = $1`, connectResponse.requireString("connectionId"))
	assert.Contains(t, c.admin.get(c.toolsPath+"/apps/attention").requireOK().getStrings("apps.0.reasons"), "needs_reauthorization")
}

func TestConnectReportsFailingRuntime(t *testing.T) {
	c := newCompany(t)
	const templateBody = `{"templateId": %q, "name": "Quits", "command": "false", "envKeys": ["API_KEY"], "tools": [%s]}`
	c.admin.post(c.toolsPath+"/stdio-templates", templateBody, "silent", "").requireStatus(http.StatusCreated)
	c.admin.post(c.toolsPath+"/stdio-templates", templateBody, "declared", `{"name": "list_things"}`).requireStatus(http.StatusCreated)
	const connectBody = `{"galleryKey": "stdio", "name": "things", "configValues": {"templateId": %q}, "credentialValues": {"env.API_KEY": "hunter2"}}`

	c.connectApp(connectBody, "unknown").requireStatus(http.StatusUnprocessableEntity)
	c.connectApp(connectBody, "silent").requireStatus(http.StatusBadGateway)
	c.requireNoApps()

	connectResponse := c.connectApp(connectBody, "declared").requireStatus(http.StatusCreated).requireField("catalog.0.name", "list_things")
	c.finishApp(connectResponse, `{}`).requireOK()
	c.admin.post("/api/tool-connections/"+connectResponse.requireString("connectionId")+"/health-check", `{}`).requireStatus(http.StatusBadGateway)
	waitUntil(t, "a runtime_failing alert was raised", func() bool {
		return strings.Contains(c.admin.get(c.toolsPath+"/apps/attention").requireOK().requireString("apps.0.reasons"), "runtime_failing")
	})
}

func TestExamplesRunOnPublicInstanceAndAfterRestart(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--public-url", "https://toolgate.example.com")
	c := s.createCompany(t)
	exampleIDs := c.admin.get(c.toolsPath+"/examples").requireOK().requireField("examples.#.installed", "[false,false]").getStrings("examples.#.id")
	runSmokeTest := func(id string) apiResponse { return c.admin.post(c.toolsPath+"/examples/"+id+"/smoke", `{}`) }
	for _, id := range exampleIDs {
		runSmokeTest(id).requireStatus(http.StatusConflict)
		c.admin.post(c.toolsPath+"/examples/"+id+"/install", `{}`).requireStatus(http.StatusCreated)
		c.admin.post(c.toolsPath+"/examples/"+id+"/install", `{}`).requireOK().requireField("example.installed", "true")
		runSmokeTest(id).requireOK().requireField("ok", "true")
	}
	c.admin.post(c.toolsPath+"/examples/other/install", `{}`).requireStatus(http.StatusNotFound)

	require.NoError(t, s.Stop())
	require.NoError(t, s.Start())
	for _, id := range exampleIDs {
		runSmokeTest(id).requireOK().requireField("ok", "true")
	}
	c.createPolicy("block", `"priority": 1`)
	runSmokeTest("notes").requireOK().requireField("checks.#.ok", "[false,false,true,false]")

	connectionID := c.admin.get(c.toolsPath + "/examples").requireOK().requireString("examples.0.connectionId")
	c.admin.patch("/api/instance/settings/experimental", `{"enableApps": false}`).requireOK()
	for _, response := range []apiResponse{
		c.admin.get(c.toolsPath + "/gallery"), c.admin.get(c.toolsPath + "/apps/mcp/preflight"), c.admin.get(c.toolsPath + "/apps/attention"),
		c.connectApp(`{"galleryKey": "http"}`), c.admin.post(c.toolsPath+"/apps/"+connectionID+"/finish", `{}`),
		c.admin.post(c.toolsPath+"/mcp/import-json", `{"mcpJson": "{}"}`), c.admin.get(c.toolsPath + "/examples"), runSmokeTest("notes"),
	} {
		response.requireStatus(http.StatusNotFound).requireField("error", "Apps are disabled")
	}
}
