package e2e

import (
	"crypto/rand"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// requireURLKey makes the fixture's MCP server respond with 403 and no OAuth challenge, unless the query parameter "key" equals key.
func (f *oauthFixture) requireURLKey(key string) {
	protectedURL, err := url.Parse(f.ProtectedURL)
	require.NoError(f.company.t, err)
	f.override.Store(new(func(w http.ResponseWriter, r *http.Request) bool {
		isRejected := r.URL.Path == protectedURL.Path && r.URL.Query().Get("key") != key
		if isRejected {
			w.WriteHeader(http.StatusForbidden)
		}
		return isRejected
	}))
}

func TestOAuthConnectionWorksAfterURLCredentialMigration(t *testing.T) {
	t.Parallel()
	c, key := startServer(t).createCompany(t), "canary"+rand.Text()[:8]
	oauthServer, caller, member := c.newOAuthFixture(), c.createAgent(), c.createUser("operator")
	id := oauthServer.createConnection("per_user_with_fallback", "")
	c.admin.get(c.admin.grantConsent(c.admin.startOAuth(id, `{"asCurrentUser": false}`).requireOK().requireString("authorizationUrl"), "team@example.com")).
		requireOK()
	c.allowAllTools()
	c.server.execSQL(t, `UPDATE connections SET config = json_build_object('url', $2::text) WHERE id = $1`, id, oauthServer.ProtectedURL+"?key="+key)
	oauthServer.requireURLKey(key)
	require.NoError(t, c.server.Stop())
	c.server.start(t)

	assert.Equal(t, "team@example.com", caller.callWhoami(), "the stored tokens are still valid")

	requestCount := len(oauthServer.listRequests())
	startResponse := member.startOAuth(id, `{}`).requireOK()
	assert.Contains(t, oauthServer.listRequests()[requestCount].Target, "?key="+key, "discovery sends the key")
	member.get(member.grantConsent(startResponse.requireString("authorizationUrl"), "member@example.com")).requireOK()
	assert.Equal(t, "member@example.com", c.startRun(caller, member.id).callWhoami())

	views := c.readConnectionViews(id)
	views["the authorization URL"] = startResponse.String()
	assertNoLeak(t, key, views)
}

func TestIdentityFormOmitsURLCredential(t *testing.T) {
	c := newCompany(t)
	mcpServer := newFakeMCPServer(t, "get_note")
	id := c.admin.createResource(c.toolsPath+"/connections", `{"name": "notes", "transport": "remote_http", "status": "active", "enabled": true,
		"authKind": "api_key", "credentialPolicy": "per_user_with_fallback", "config": {"url": "%s/mcp?key=url-key"},
		"credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`, mcpServer.URL, c.createSecret("shared-token"))

	identitiesPage := c.createUser("operator").get("/apps/" + id + "/identities").requireOK().String()
	assert.Contains(t, identitiesPage, `name="_secret/credentials.authorization"`)
	assert.NotContains(t, identitiesPage, `name="_secret/query.key"`)

	settingsPage := c.admin.get("/apps/" + id + "/settings").requireOK().String()
	assert.Contains(t, settingsPage, "credentialValues[credentials.authorization]")
	assert.Contains(t, settingsPage, "credentialValues[query.key]")
}
