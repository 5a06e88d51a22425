package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOpenAPIConnectionUsesDocumentOAuthFlow(t *testing.T) {
	c := newCompany(t)
	oauthServer, caller := c.newOAuthFixture(), c.createAgent()
	serveDocument := respondWithJSON(http.StatusOK, `{"openapi": "3.1.0", "servers": [{"url": "/api"}], "security": [{"login": ["notes:read"]}],
		"paths": {"/notes": {"get": {"operationId": "list"}}}, "components": {"securitySchemes": {"login": {"type": "oauth2", "flows": {
			"authorizationCode": {"authorizationUrl": "/oauth/authorize", "tokenUrl": "/oauth/token"}, "clientCredentials": {"tokenUrl": "/oauth/token"}}}}}}`)
	oauthServer.intercept("/spec", serveDocument)
	clientID, secret := oauthServer.Provider.AddClient(c.server.URL + "/api/tools/oauth/callback")

	connected := c.connectApp(`{"link": %q, "name": "user", "oauthClient": {"clientId": %q, "clientSecret": %q}}`, oauthServer.URL+"/spec", clientID, secret).requireStatus(http.StatusCreated)
	assert.Equal(t, "notes:read", parseURLQuery(connected, "auth.startUrl").Get("scope"))
	c.admin.get(c.admin.grantConsent(connected.requireString("auth.startUrl"), "team@example.com")).requireOK()
	c.finishApp(connected, `{}`).requireOK()
	caller.invokeAndWait("user.list", `{}`).requireField("result.status", "200")

	c.newCLI().withEnv("SECRET="+secret).run(0, "connect", oauthServer.URL+"/spec", "--name", "service", "--oauth-client-id", clientID, "--oauth-secret-env", "SECRET",
		"--set", `oauth:={"grantType": "client_credentials"}`)
	caller.invokeAndWait("service.list", `{}`).requireField("result.status", "200")

	documentHost := newFakeUpstream(t, respondWithJSON(http.StatusOK, `{"swagger": "2.0", "paths": {"/notes": {"get": {}}},
		"securityDefinitions": {"login": {"type": "oauth2", "flow": "application", "tokenUrl": "`+newFakeUpstream(t, nil).URL+`"}}}`))
	c.connectApp(`{"link": %q, "configValues": {"baseUrl": %q}, "oauthClient": {"clientId": %q, "clientSecret": %q}}`, documentHost.URL, oauthServer.URL+"/api", clientID, secret).
		requireError(http.StatusUnprocessableEntity, "oauth_server_required")
}
