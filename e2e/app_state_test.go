package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// getPage returns the HTML of a console page, requested as the instance admin.
func (c *company) getPage(path string) string {
	c.t.Helper()
	return c.admin.get(path + "?company=" + c.id).requireOK().String()
}

func TestAppStatusReportsFailureReason(t *testing.T) {
	c := newCompany(t)
	stdioServer := c.approveFaultyStdioServer("local").connect("", "")
	authenticatedApp := newNotesApp(t)
	connectResponse := c.connectNotesApp(authenticatedApp)
	c.finishApp(connectResponse, `{}`).requireOK()
	authenticatedAppID := connectResponse.requireString("connectionId")
	grantsPath := "/api/tool-connections/" + authenticatedAppID + "/grants"
	assert.Equal(t, 3, strings.Count(c.getPage("/apps"), ">Active<"))

	c.admin.post(c.toolsPath+"/stdio-templates/local/disable", `{}`).requireOK()
	c.admin.delete(grantsPath + "/" + c.admin.get(grantsPath).requireString("grants.0.id")).requireOK()

	assert.Regexp(t, `(?s)>Command withdrawn<.*is disabled.*>No identity<`, c.getPage("/apps"))
	assert.Contains(t, c.getPage("/apps/"+stdioServer.connectionID), "approve it again under Runtimes")
	assert.Contains(t, c.getPage("/apps/"+authenticatedAppID), "no usable identity")
	c.admin.get(c.toolsPath+"/apps/attention").requireOK().requireField("apps.#.reasons", `[["invalid_config"],["missing_credential"]]`)
	assert.Contains(t, c.getPage("/overview"), "is disabled")
	c.newCLI().run(0, "status").requireOutput("is disabled")
	c.newCLI().run(1, "connect", authenticatedApp.URL).requireOutput("Notes exists, but its calls are denied")

	c.admin.post("/api/tool-connections/"+authenticatedAppID+"/reconnect", `{}`).requireOK()
	assert.NotContains(t, c.getPage("/apps"), "No identity")
	c.newCLI().run(0, "connect", authenticatedApp.URL)
}

func TestConnectRejectsURLWithErrorStatus(t *testing.T) {
	c := newCompany(t)
	for _, status := range []int{http.StatusForbidden, http.StatusNotFound} {
		upstreamURL := newFakeUpstream(t, respondWithJSON(status, `{}`)).URL + "/v1"
		rejection := c.connectApp(`{"link": %q}`, upstreamURL).requireStatus(http.StatusBadGateway).requireField("code", "link_not_recognized")
		assert.Contains(t, rejection.requireString("error"), fmt.Sprint("HTTP ", status))
	}
	c.requireNoApps()
	apiURL := newFakeUpstream(t, respondWithJSON(http.StatusNotFound, `{}`)).URL
	c.connectApp(`{"galleryKey": "http", "link": %q}`, apiURL).requireStatus(http.StatusCreated)
	c.newCLI().run(0, "connect", "http", "--name", "second", "--set", "allow="+apiURL)
}

func TestImportRejectsDuplicateServerName(t *testing.T) {
	c := newCompany(t)
	first, second := newFakeMCPServer(t, "list_notes"), newFakeMCPServer(t, "list_pages")
	importServer := func(mcpServer *fakeMCPServer, fields ...string) apiResponse {
		file := fmt.Sprintf(`{"mcpServers": {"notes": {"url": "%s/mcp"}}}`, mcpServer.URL)
		return c.admin.submitForm("/apps/import?company="+c.id, append(fields, "mcpJson", file)...)
	}
	importServer(first, "_server", "notes").requireSubmitted()
	assert.Contains(t, importServer(first).requireOK().String(), "Connected. Choose access")

	preview := importServer(second).requireOK().String()
	assert.NotContains(t, preview, "Connected. Choose access")
	assert.Contains(t, preview, "already exists")
	importServer(second, "_server", "notes").requireStatus(http.StatusConflict)
	importServer(second, "_server", "notes", "_appName:notes", "pages").requireSubmitted()
	c.admin.get(c.toolsPath+"/connections").requireField("connections.#.name", `["Treasury","notes","pages"]`)
}

func TestLabelsReflectAppRenameAndArchive(t *testing.T) {
	c := newCompany(t)
	connectResponse := c.connectNotesApp(newNotesApp(t))
	profileID := c.finishApp(connectResponse, `{}`).requireOK().requireString("profile.id")
	g, path := c.createGateway(profileID, ""), "/api/tool-connections/"+connectResponse.requireString("connectionId")
	fileBeforeRename := c.exportManifest()

	c.admin.patch(path, `{"name": "Journal"}`).requireOK()
	c.admin.get(c.toolsPath+"/profiles").requireField("profiles.0.name", "Journal")
	c.admin.get(c.toolsPath+"/applications").requireField("applications.1.name", "Journal")
	assert.Regexp(t, `^Journal Authorization \w{6}$`, c.admin.get(c.path+"/secrets").requireString("0.name"))
	assert.Contains(t, c.getPage("/policies"), "Journal")
	c.postManifest("plan", fileBeforeRename, "").requireOK() // the manifest references the secret by its previous name

	c.admin.patch("/api/tool-profiles/"+profileID, `{"name": "Chosen name"}`).requireOK()
	c.admin.patch(path, `{"name": "Diary"}`).requireOK()
	c.admin.get(c.toolsPath+"/profiles").requireField("profiles.0.name", "Chosen name")

	assert.NotContains(t, c.getPage("/gateways"), "No tools")
	assert.Regexp(t, `(?s)<span>gateway</span>.*<span>policy</span>.*Chosen name.*Diary Authorization`,
		c.getPage("/apps/"+connectResponse.requireString("connectionId")+"/settings"))
	c.createUser("operator").get(path+"/dependents").requireOK().requireField("dependents.#.kind", `["policy","profile","secret"]`)
	c.admin.delete(path).requireOK().requireField("removal.dependents.#.kind", `["gateway","policy","profile","secret"]`)
	assert.Regexp(t, `(?s)App archived.*0 of 1 tool`, c.getPage("/profiles"))
	for page, expected := range map[string]string{"/gateways": "No tools", "/gateways/" + g.id: "No tools", "/policies": "Diary (archived)", "/secrets": "Diary (archived)"} {
		assert.Contains(t, c.getPage(page), expected, page)
	}
}

func TestConsentRedirectsToAuthorizedApp(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	startConnect := func(name string) (authorizationURL string) {
		return c.admin.submitForm("/apps/connect?company="+c.id, "link", oauthServer.ProtectedURL, "name", name).requireSubmitted().Header.Get("Location")
	}
	firstURL := startConnect("first")
	startConnect("second")

	returnTo := c.admin.withHeader("Accept", "text/html").get(c.admin.grantConsent(firstURL, "team@example.com")).requireStatus(http.StatusSeeOther).
		Header.Get("Location")
	redirect := c.admin.withHeader("Toolgate-Script", "1").withoutBaseURL().get(returnTo + "?company=" + c.id)
	assert.Equal(t, "Signed in to first", redirect.getNotice())
	assert.Equal(t, "/apps/"+c.admin.get(c.toolsPath+"/connections").requireString(`connections.#(name=="first").id`)+"/access", redirect.Header.Get("Location"))
}
