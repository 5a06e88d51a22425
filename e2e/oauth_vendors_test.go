package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/tidwall/gjson"
)

// listAlertMessages returns the messages of the company's alerts with the given reason, concatenated.
func (c *company) listAlertMessages(reason string) string {
	c.t.Helper()
	return strings.Join(c.admin.get(c.toolsPath+"/apps/attention").requireOK().getStrings(`apps.#.concerns|@flatten|#(reason=="`+reason+`")#.message`), "\n")
}

// Google's servers list their tools without a token, and return 401 only for a call.
func TestOAuthServerThatListsToolsAnonymously(t *testing.T) {
	c := newCompany(t)
	oauthServer, agent := c.newOAuthFixture(), c.createAgent()
	oauthServer.override.Store(new(func(w http.ResponseWriter, r *http.Request) bool {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(strings.NewReader(string(body)))
		if r.URL.Path == "/.well-known/oauth-protected-resource/protected/mcp" {
			respondWithJSON(http.StatusOK, fmt.Sprintf(`{"resource": %q, "authorization_servers": [%q]}`, oauthServer.ProtectedURL, oauthServer.Provider.Issuer))(w, r)
			return true
		}
		if r.URL.Path == "/protected/mcp" && gjson.GetBytes(body, "method").Str != "tools/call" {
			r.URL.Path = strings.TrimPrefix(oauthServer.OpenURL, oauthServer.URL)
		}
		return false
	}))
	c.connectApp(`{"link": %q, "name": "detected"}`, oauthServer.ProtectedURL).requireStatus(http.StatusCreated).requireField("auth.kind", "oauth")
	c.connectApp(`{"galleryKey": "mcp", "configValues": {"url": %q}}`, oauthServer.ProtectedURL).requireStatus(http.StatusCreated).requireField("auth.kind", "oauth")

	id := c.newCLI().run(0, "connect", oauthServer.ProtectedURL, "--name", "notes", "--auth", "none", "--json").parseJSON().requireString("connections.0.id")
	assert.Contains(t, agent.invokeAndWait("notes.whoami", `{}`).requireString("error.message"), "authKind to oauth")
	c.admin.post("/api/tool-connections/"+id+"/health-check", `{}`).requireOK()
	assert.Contains(t, c.listAlertMessages("calls_unauthorized"), "authKind to oauth")

	settingsPath := "/apps/" + id + "/settings"
	c.admin.openForm(settingsPath+"?company="+c.id, settingsPath).setField("authKind", "oauth").submit(c.id).requireSubmitted()
	c.admin.authorizeConnection(id, "team@example.com")
	assert.Equal(t, "team@example.com", agent.callWhoami())
	assert.Empty(t, c.listAlertMessages("calls_unauthorized"))
}

func TestOAuthProviderWithNonstandardMetadataAndErrors(t *testing.T) {
	c := newCompany(t)
	oauthServer, agent := c.newOAuthFixture(), c.createAgent()
	issuer := oauthServer.Provider.Issuer
	serveMetadata := func(reportedIssuer string) {
		oauthServer.intercept("/oauth/.well-known/openid-configuration", respondWithJSON(http.StatusOK,
			fmt.Sprintf(`{"issuer": %q, "authorization_endpoint": "%s/authorize", "token_endpoint": "%[2]s/token"}`, reportedIssuer, issuer)))
	}
	for reportedIssuer, expected := range map[string]string{issuer: "PKCE", issuer + "/reported": "config.oauth.reportedIssuer"} {
		serveMetadata(reportedIssuer)
		assert.Contains(t, c.connectApp(`{"link": %q}`, oauthServer.ProtectedURL).requireError(http.StatusBadGateway, "oauth_discovery_failed").requireString("error"), expected)
	}
	c.requireNoApps()

	serveMetadata(issuer + "/reported")
	clientID, secret := oauthServer.Provider.AddClient(c.server.URL + "/api/tools/oauth/callback")
	cli := c.newCLI().withEnv("CLIENT_SECRET="+secret).start("connect", oauthServer.ProtectedURL, "--name", "notes", "--oauth-client-id", clientID, "--oauth-secret-env", "CLIENT_SECRET",
		"--set", fmt.Sprintf(`oauth:={"issuer": %q, "reportedIssuer": "%[1]s/reported", "resource": ""}`, issuer))
	var id string
	waitUntil(t, "the connection was created", func() bool {
		id = c.admin.get(c.toolsPath + "/connections").getField(`connections.#(name=="notes").id`).Str
		return id != ""
	})
	authorizeConnection := func() apiResponse {
		startResponse := c.admin.startOAuth(id, `{}`).requireOK()
		assert.NotContains(t, parseURLQuery(startResponse, "authorizationUrl"), "resource")
		return c.admin.get(strings.Replace(c.admin.grantConsent(startResponse.requireString("authorizationUrl"), "team@example.com"), "%2Foauth&", "%2Foauth%2Freported&", 1)).requireOK()
	}
	authorizeConnection().requireField("grant.accessExpiresAt", "")
	cli.requireExitCode(0)
	assert.Equal(t, "team@example.com", agent.callWhoami())
	assert.Contains(t, c.newCLI().run(0, "export").String(), "reportedIssuer: "+issuer+"/reported")

	// An unrecognized rejection retains the grant, and raises an alert when it repeats.
	oauthServer.Provider.ExpireAccessTokens()
	oauthServer.intercept("/oauth/token", respondWithJSON(http.StatusForbidden, `{"message": "The workspace is suspended"}`))
	assert.Equal(t, "oauth_provider_refused", agent.callWhoami())
	assert.Empty(t, c.listAlertMessages("oauth_refresh_rejected"))
	assert.Equal(t, "oauth_provider_refused", agent.callWhoami())
	assert.Contains(t, c.listAlertMessages("oauth_refresh_rejected"), "The workspace is suspended")
	oauthServer.stopIntercepting()
	assert.Equal(t, []string{oauthRetryRequired, "team@example.com"}, []string{agent.callWhoami(), agent.callWhoami()})
	assert.Empty(t, c.listAlertMessages("oauth_refresh_rejected"))

	oauthServer.Provider.ExpireAccessTokens()
	oauthServer.intercept("/oauth/token", respondWithJSON(http.StatusBadRequest, `{"code": 400, "error_code": "refresh_token_not_found"}`))
	assert.Equal(t, "organization_authorization_required", agent.callWhoami())
}

func TestConsoleSetsOAuthOptionsOnConnect(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	location := c.admin.openForm("/apps/new/mcp?company="+c.id, "/apps/connect").setField("configValues[url]", oauthServer.ProtectedURL).
		setField("connectionMethodKey", "oauth").setField("configValues.oauth.scopes:lines", "notes:read").
		setField("configValues.oauth.resource:json", `""`).setField("configValues.oauth.offlineAccess:json", "true").
		setField("configValues.oauth.registration", "dynamic").submit(c.id).requireSubmitted().Header.Get("Location")
	assert.Contains(t, location, "&scope=notes%3Aread+offline_access&")
	assert.Contains(t, location, "&prompt=consent&")
	assert.NotContains(t, location, "resource=")
}

func TestOAuthNestedTokenWithoutRefreshTokenRaisesAlert(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, id := c.setUpSharedNotes()
	oauthServer.intercept("/oauth/token", func(w http.ResponseWriter, r *http.Request) {
		recorder := httptest.NewRecorder()
		oauthServer.ServeHTTP(recorder, r)
		respondWithJSON(recorder.Code, gjson.Get(recorder.Body.String(), `{"ok":!true,"authed_user":{access_token,expires_in}}`).Raw)(w, r)
	})
	assert.NotEmpty(t, c.admin.authorizeConnection(id, "user@example.com").requireString("grant.accessExpiresAt"))
	assert.Equal(t, "user@example.com", agent.callWhoami())
	assert.Contains(t, c.listAlertMessages("oauth_no_refresh_token"), "no refresh token")
	assert.Contains(t, c.getPage("/apps/"+id+"/identities"), "no refresh token")

	oauthServer.stopIntercepting()
	c.admin.authorizeConnection(id, "user@example.com")
	assert.Empty(t, c.listAlertMessages("oauth_no_refresh_token"))
}

func TestChannelSecretRotationSignsWithBothSecrets(t *testing.T) {
	c := newCompany(t)
	receiver := newFakeUpstream(t, nil)
	channelPath, created := c.createChannel("webhook", receiver.URL)
	c.newCLI().run(0, "notifications", "rotate-secret", created.requireString("name")).requireOutput("whsec_")
	c.admin.post(channelPath+"/test", "").requireOK().requireField("sent", "true")
	assert.Len(t, strings.Fields(receiver.listRequests()[0].Header.Get("webhook-signature")), 2)
	assert.Contains(t, c.getPage("/notifications/"+created.requireString("id")), "Rotate secret")
	assert.Contains(t, c.admin.submitForm("/notifications/"+created.requireString("id")+"/rotate-secret?company="+c.id).requireOK().String(), "whsec_")
}
