package e2e

import (
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// isTokenValid reports whether the provider accepts the access token.
func (f *oauthFixture) isTokenValid(token string) bool {
	providerClient := f.company.admin.withKey(token)
	providerClient.URL = f.URL
	return providerClient.get("/oauth/userinfo").Status == http.StatusOK
}

// authorizeUser authorizes member's personal identity, and returns the access token that the provider issued.
func (f *oauthFixture) authorizeUser(member user, connectionID string) string {
	f.company.t.Helper()
	previousTokens := f.Provider.ListIssuedTokens()
	member.authorizeConnection(connectionID, member.id+"@example.com")
	for _, token := range f.Provider.ListIssuedTokens() {
		if !slices.Contains(previousTokens, token) && f.isTokenValid(token) {
			return token
		}
	}
	require.FailNow(f.company.t, "no access token was issued")
	return ""
}

func TestOAuthErasedTokensAreRevoked(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct {
		change       func(c *company, oauthServer *oauthFixture, path string, firstUser user)
		isStillValid []bool
	}{
		"archived": {func(c *company, _ *oauthFixture, path string, _ user) { c.admin.delete(path).requireOK() }, []bool{false, false}},
		"moved": {func(c *company, oauthServer *oauthFixture, path string, _ user) {
			c.admin.patch(path, `{"config": {"url": %q}}`, oauthServer.OpenURL).requireOK()
		}, []bool{false, false}},
		"replaced by a secret": {func(c *company, _ *oauthFixture, path string, firstUser user) {
			firstUser.createResource(path+"/grants/installations",
				`{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`,
				firstUser.createResource(c.path+"/secrets", `{"name": "own", "value": "a token of my own"}`))
		}, []bool{false, true}},
		"disabled": {func(c *company, _ *oauthFixture, path string, _ user) {
			c.admin.patch(path, `{"enabled": false}`).requireOK()
		}, []bool{true, true}},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCompany(t)
			oauthServer := c.newOAuthFixture()
			id, firstUser := oauthServer.createConnection("per_user", ""), c.createUser("operator")
			tokens := []string{oauthServer.authorizeUser(firstUser, id), oauthServer.authorizeUser(c.createUser("operator"), id)}
			testCase.change(c, oauthServer, "/api/tool-connections/"+id, firstUser)
			assert.Equal(t, testCase.isStillValid, []bool{oauthServer.isTokenValid(tokens[0]), oauthServer.isTokenValid(tokens[1])})
		})
	}
}

func TestOAuthRevocationUsesCurrentEndpoint(t *testing.T) {
	c := newCompany(t)
	oauthServer, previousEndpoint := c.newOAuthFixture(), newFakeUpstream(t, nil)
	id := oauthServer.createConnection("per_user", `, "oauth": {"revocationUrl": %q}`, previousEndpoint.URL)
	token, path := oauthServer.authorizeUser(c.createUser("operator"), id), "/api/tool-connections/"+id
	c.admin.patch(path, `{"config": {"url": %q}}`, oauthServer.ProtectedURL).requireOK()
	require.True(t, oauthServer.isTokenValid(token))
	c.admin.delete(path).requireOK()
	assert.False(t, oauthServer.isTokenValid(token))
	assert.Empty(t, previousEndpoint.listRequests())
}
