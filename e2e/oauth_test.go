package e2e

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const oauthRetryRequired = "oauth_refreshed_retry_required"

func TestOAuthRejectedTokenIsRefreshedWithoutResend(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	id, profileID, agent := oauthServer.createConnection("shared", ""), c.allowAllTools(), c.createAgent()
	c.admin.post("/api/tool-connections/"+id+"/catalog/refresh", `{}`).requireError(http.StatusConflict, "organization_authorization_required")

	startResponse := c.admin.startOAuth(id, `{}`).requireOK().requireField("connectionId", id)
	authorizationQuery := parseURLQuery(startResponse, "authorizationUrl")
	assert.Equal(t, []string{"S256", oauthServer.ProtectedURL, "notes:read notes:write"},
		[]string{authorizationQuery.Get("code_challenge_method"), authorizationQuery.Get("resource"), authorizationQuery.Get("scope")})
	c.admin.get(c.admin.grantConsent(startResponse.requireString("authorizationUrl"), "team@example.com")).requireOK().
		requireField("grant.kind", "organization").requireField("grant.status", "active").requireField("connection.healthStatus", "ok").requireField("catalog.#", "6")
	require.Equal(t, "team@example.com", agent.callWhoami())

	session, gateway := c.openSession(agent, `{}`), c.createGateway(profileID, "")
	const message = "The provider rejected the saved OAuth token, which has now been refreshed. Retry the action explicitly; the original call was not replayed."
	for i, entryPoint := range []struct {
		call                              func() apiResponse
		requireRejected, requireSucceeded func(apiResponse)
	}{
		{
			func() apiResponse {
				return agent.withIdempotencyKey("k").invokeAndWait("notes.create_note", `{"title": "hook"}`)
			},
			func(r apiResponse) {
				r.requireField("error.code", oauthRetryRequired).requireField("error.retryable", "true").requireField("error.message", message)
			},
			func(r apiResponse) { r.requireField("status", "succeeded") },
		}, {
			func() apiResponse { return session.callTool("notes__create_note", `{"title": "session"}`) },
			func(r apiResponse) {
				r.requireStatus(http.StatusConflict).requireField("code", oauthRetryRequired).requireField("error", message)
			},
			func(r apiResponse) { r.requireOK().requireField("status", "completed") },
		}, {
			func() apiResponse { return gateway.callTool("notes__create_note", `{"title": "mcp"}`) },
			func(r apiResponse) { r.requireRPCError(oauthRetryRequired) },
			func(r apiResponse) { r.requireField("result.structuredContent.title", "mcp") },
		},
	} {
		oauthServer.Provider.ExpireAccessTokens()
		sentCount := len(oauthServer.listToolCalls())
		entryPoint.requireRejected(entryPoint.call())
		require.Len(t, oauthServer.Notes.ListNotes(), 2+i)
		require.Len(t, oauthServer.listToolCalls(), sentCount+1)
		entryPoint.requireSucceeded(entryPoint.call())
		require.Len(t, oauthServer.Notes.ListNotes(), 3+i)
		counts := oauthServer.Provider.GetCounts()
		require.Equal(t, []int{i + 1, i + 1}, []int{counts.Rejected, counts.Refreshes})
	}
}

func TestOAuthRetryInheritsApproval(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, _ := c.setUpSharedNotes()
	c.createApprovalPolicy("notes.delete_note")
	for i, caller := range []client{agent.client, agent.withIdempotencyKey("k").client} {
		agent.client = caller
		arguments := fmt.Sprintf(`{"id": %d}`, i+1)
		id, requestID := agent.invoke("notes.delete_note", arguments).requirePendingApproval()
		oauthServer.Provider.ExpireAccessTokens()
		c.postDecision(c.admin, "approve", requestID).requireOK()
		agent.waitForResult(id).requireField("error.code", oauthRetryRequired)
		agent.waitForResult(agent.invoke("notes.delete_note", arguments).requireAccepted("allow")).requireField("status", "succeeded")
	}
	assert.Empty(t, oauthServer.Notes.ListNotes())
}

func TestOAuthStateIsSingleUseAndBoundToUser(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	id, initiator, otherUser := oauthServer.createConnection("per_user", ""), c.createUser("operator"), c.createUser("admin")
	startAuthorization := func() string {
		return initiator.grantConsent(initiator.startOAuth(id, `{"returnTo": "/connections?tab=1"}`).requireOK().requireString("authorizationUrl"),
			"starter@example.com")
	}

	callbackPath := startAuthorization()
	initiator.withKey("").get(callbackPath).requireStatus(http.StatusUnauthorized)
	c.createAgent().get(callbackPath).requireStatus(http.StatusForbidden)
	otherUser.get(callbackPath).requireError(http.StatusForbidden, "oauth_state_user_mismatch")
	statuses := runConcurrently(4, func(int) int { return initiator.get(callbackPath).Status })
	assert.ElementsMatch(t, []int{200, 400, 400, 400}, statuses)
	assert.Len(t, oauthServer.listPostedForms("/oauth/token"), 1)

	browserResponse := initiator.withHeader("Accept", "text/html").get(startAuthorization()).requireStatus(http.StatusSeeOther)
	assert.Equal(t, c.server.URL+"/connections?tab=1", browserResponse.Header.Get("Location"))
	for _, externalURL := range []string{"https://example.com/", c.server.URL + "@example.com/", "javascript:void(0)"} {
		initiator.startOAuth(id, `{"returnTo": %q}`, externalURL).requireStatus(http.StatusBadRequest)
	}

	initiator.get(strings.Replace(startAuthorization(), "iss=", "iss=other-", 1)).requireError(http.StatusBadRequest, "oauth_issuer_mismatch")
	deniedLocation := initiator.postForm(initiator.startOAuth(id, `{}`).requireString("authorizationUrl"), "decision=deny").Header.Get("Location")
	initiator.get(strings.TrimPrefix(deniedLocation, c.server.URL)).requireError(http.StatusBadRequest, "oauth_denied")

	callbackPath = startAuthorization()
	c.server.execSQL(t, `UPDATE oauth_states SET expires_at = now() WHERE company_id = $1`, c.id)
	initiator.get(callbackPath).requireError(http.StatusBadRequest, "oauth_state_invalid")

	callbackPath = startAuthorization()
	c.admin.patch("/api/tool-connections/"+id, `{"config": {"url": %q}}`, oauthServer.OpenURL).requireOK()
	initiator.get(callbackPath).requireError(http.StatusConflict, "connection_changed")
	assert.Len(t, oauthServer.listPostedForms("/oauth/token"), 2, "a rejected callback must not redeem its code")
}

func TestOAuthTokensAreBoundToServerURL(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, id := c.setUpSharedNotes()
	path := "/api/tool-connections/" + id
	c.admin.patch(path, `{"name": "Renamed", "config": {"url": %q, "timeoutMs": 30000}}`, oauthServer.ProtectedURL).requireOK()
	assert.Equal(t, "team@example.com", agent.callWhoami())

	otherUpstream := newFakeUpstream(t, nil)
	c.admin.patch(path, `{"config": {"url": %q}}`, otherUpstream.URL).requireOK()
	assert.Equal(t, "organization_authorization_required", agent.callWhoami())
	c.admin.get(path+"/grants").requireField("grants.0.status", "needs_reauthorization")
	assert.Empty(t, otherUpstream.listRequests())
}

func TestOAuthConfiguredClientOnHTTPConnector(t *testing.T) {
	c := newCompany(t)
	oauthServer, agent := c.newOAuthFixture(), c.createAgent()
	c.allowAllTools()
	clientID, secret := oauthServer.Provider.AddClient(c.server.URL + "/api/tools/oauth/callback")
	secretID := c.createSecret(secret + "\n")
	body := fmt.Sprintf(`{"name": "wiki", "transport": "rest_api", "status": "active", "enabled": true, "authKind": "oauth", "credentialPolicy": "shared",
		"config": {"allow": ["%s/api/"], "oauth": {"clientId": %q, "clientSecretId": %q, "scopes": ["notes:read"],
			"authorizationUrl": "%[1]s/oauth/authorize", "tokenUrl": "%[1]s/oauth/token", "authorizeParameters": {"access_type": "offline"}}}}`, oauthServer.URL, clientID, secretID)
	c.createUser("operator").post(c.toolsPath+"/connections", body).requireError(http.StatusForbidden, "secret_owner_required")
	id := c.admin.createResource(c.toolsPath+"/connections", body)
	c.admin.delete("/api/secrets/"+secretID).requireError(http.StatusConflict, "secret_in_use")

	agent.invokeAndWait("wiki.read", oauthServer.formatRead()).requireField("error.code", "organization_authorization_required")
	require.Empty(t, oauthServer.listRequests(), "no request may be sent without the credential")
	c.createUser("operator").startOAuth(id, `{}`).requireStatus(http.StatusForbidden)
	c.admin.startOAuth(id, `{"scopes": ["notes:write"]}`).requireStatus(http.StatusForbidden)
	assert.Equal(t, "offline", parseURLQuery(c.admin.startOAuth(id, `{}`), "authorizationUrl").Get("access_type"))
	c.admin.authorizeConnection(id, "team@example.com")
	agent.invokeAndWait("wiki.read", oauthServer.formatRead()).requireField("status", "succeeded")

	// An invalid client secret is a configuration error, and must not invalidate the stored grants.
	c.admin.post("/api/secrets/"+secretID+"/rotate", `{"value": "mistyped"}`).requireOK()
	oauthServer.Provider.ExpireAccessTokens()
	agent.invokeAndWait("wiki.read", oauthServer.formatRead()).requireField("error.code", "oauth_provider_refused")
	c.admin.post("/api/secrets/"+secretID+"/rotate", `{"value": %q}`, secret).requireOK()
	agent.invokeAndWait("wiki.read", oauthServer.formatRead()).requireField("error.code", oauthRetryRequired)
	agent.invokeAndWait("wiki.read", oauthServer.formatRead()).requireField("status", "succeeded")

	oauthServer.intercept("/api/page/42", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("WWW-Authenticate", `Bearer error="insufficient_scope", scope="notes:write"`)
		w.WriteHeader(http.StatusForbidden)
	})
	agent.invokeAndWait("wiki.write", oauthServer.formatWrite(`{}`)).requireField("error.code", "oauth_insufficient_scope").
		requireField("error.details.scopes", `["notes:write"]`)
}

func TestOAuthClientCredentials(t *testing.T) {
	c := newCompany(t)
	oauthServer, agent := c.newOAuthFixture(), c.createAgent()
	c.allowAllTools()
	clientID, secret := oauthServer.Provider.AddClient()
	id := oauthServer.createConnection("", `, "oauth": {"grantType": "client_credentials", "clientId": %q, "clientSecretId": %q}`, clientID, c.createSecret(secret))
	c.admin.startOAuth(id, `{}`).requireStatus(http.StatusUnprocessableEntity)
	c.admin.post("/api/tool-connections/"+id+"/catalog/refresh", `{}`).requireOK().requireField("connection.credentialPolicy", "shared")
	assert.Equal(t, []string{clientID, clientID}, []string{agent.callWhoami(), agent.callWhoami()})
	assert.Len(t, oauthServer.listPostedForms("/oauth/token"), 1)

	oauthServer.Provider.RevokeAllGrants()
	assert.Equal(t, []string{oauthRetryRequired, clientID}, []string{agent.callWhoami(), agent.callWhoami()})
	oauthServer.Provider.RevokeAllGrants()
	c.admin.post("/api/tool-connections/"+id+"/health-check", `{}`).requireOK().requireField("connection.healthStatus", "ok")
}

func TestOAuthSettingsAreValidatedOnSave(t *testing.T) {
	c := newCompany(t)
	for field, settings := range map[string]string{
		"clientSecret":              `"clientId": "c", "clientSecret": "in the open"`,
		"scope":                     `"scope": "a"`,
		"scopes":                    `"issuer": "https://id.example.com", "scopes": ["a b"]`,
		"grantType":                 `"grantType": "password"`,
		"tokenUrl":                  `"clientId": "c"`,
		"authorizationUrl":          `"clientId": "c", "tokenUrl": "https://id.example.com/token", "authorizationUrl": "javascript:void(0)"`,
		"clientId":                  `"tokenUrl": "https://id.example.com/token", "authorizationUrl": "https://id.example.com/authorize"`,
		"clientSecretId":            `"issuer": "https://id.example.com", "grantType": "client_credentials", "clientId": "c"`,
		"keySecretId":               `"tokenUrl": "https://id.example.com/token", "grantType": "jwt_bearer"`,
		"authorizeParameters.state": `"issuer": "https://id.example.com", "authorizeParameters": {"state": "fixed"}`,
		"exchange.scopes":           `"issuer": "https://id.example.com", "exchange": {}`,
	} {
		rejection := c.admin.post(c.toolsPath+"/connections", `{"name": "api", "transport": "rest_api", "authKind": "oauth",
			"config": {"allow": ["https://api.example.com/"], "oauth": {%s}}}`, settings).requireStatus(http.StatusBadRequest)
		assert.Equal(t, "config.oauth."+field, strings.Join(rejection.getStrings("details.0.path"), "."))
	}
	c.admin.post(c.toolsPath+"/connections", `{"name": "api", "transport": "remote_http", "config": {"url": "https://api.example.com/", "oauth": {}}}`).
		requireStatus(http.StatusBadRequest).requireField("details.0.path.0", "authKind")
}

func TestOAuthTokensDoNotLeak(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, id := c.setUpSharedNotes()
	var agentResponses, histories string
	invokeAndRecord := func(code string) {
		result := agent.invokeAndWait("notes.whoami", `{}`).requireField("error.code", code)
		agentResponses += result.String()
		histories += fmt.Sprint(waitForCompletedHistory(t, c.server.dialTemporal(t), result.requireString("invocation_id")))
	}
	oauthServer.Provider.ExpireAccessTokens()
	invokeAndRecord(oauthRetryRequired)
	oauthServer.intercept("/protected/mcp", func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, "you sent "+r.Header.Get("Authorization"), http.StatusTeapot)
	})
	invokeAndRecord("mcp_remote_status")
	oauthServer.Provider.ExpireAccessTokens()
	oauthServer.intercept("/oauth/token", func(w http.ResponseWriter, r *http.Request) {
		respondWithJSON(http.StatusBadRequest, fmt.Sprintf(`{"error": "invalid_grant", "error_description": "you sent %s"}`, url.QueryEscape(r.FormValue("refresh_token"))))(w, r)
	})
	invokeAndRecord("organization_authorization_required")

	operatorResponses := c.queryAudit(c.admin, "").requireOK().String() + c.admin.get("/api/tool-connections/"+id+"/grants").String()
	require.Contains(t, agentResponses, "you sent")
	require.Contains(t, operatorResponses, "you sent")
	sources := map[string]string{"a log": c.server.readAllLogs(t), "the database": c.server.dumpLedger(t), "a history": histories, "a response to an operator": operatorResponses, "a response to the agent": agentResponses}
	tokenRequest := oauthServer.listPostedForms("/oauth/token")[0]
	for _, canary := range append(oauthServer.Provider.ListIssuedTokens(), tokenRequest.Get("code"), tokenRequest.Get("code_verifier")) {
		assertNoLeak(t, canary, sources)
	}
}

func TestOAuthClientsAreBoundToIssuer(t *testing.T) {
	c := newCompany(t)
	oauthServer, newIssuerFixture := c.newOAuthFixture(), c.newOAuthFixture()
	clientID, secret := oauthServer.Provider.AddClient(c.server.URL + "/api/tools/oauth/callback")
	id := oauthServer.createConnection("per_user", `, "oauth": {"clientId": %q, "clientSecretId": %q}`, clientID, c.createSecret(secret))
	changeIssuer := func() {
		oauthServer.intercept("/oauth/resource", respondWithJSON(http.StatusOK, fmt.Sprintf(`{"resource": %q, "authorization_servers": [%q]}`, oauthServer.ProtectedURL, newIssuerFixture.Provider.Issuer)))
	}
	c.admin.authorizeConnection(id, "first@example.com")
	changeIssuer()
	c.createUser("operator").startOAuth(id, `{}`).requireError(http.StatusConflict, "oauth_issuer_changed")

	// A dynamically registered client is registered again at the new issuer.
	oauthServer.stopIntercepting()
	c.admin.patch("/api/tool-connections/"+id, `{"config": {"url": %q}}`, oauthServer.ProtectedURL).requireOK()
	c.admin.authorizeConnection(id, "first@example.com")
	changeIssuer()
	c.createUser("operator").authorizeConnection(id, "second@example.com")
	assert.Len(t, newIssuerFixture.listPostedForms("/oauth/register"), 1)
	assert.NotContains(t, fmt.Sprint(newIssuerFixture.listRequests()), clientID)
}
