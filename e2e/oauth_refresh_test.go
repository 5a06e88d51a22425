package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// authorizeWithExpiredToken authorizes connectionID and stores an expired access token. Later tokens are valid for an hour.
// Only the reported expires_in is shortened, so that the provider does not expire a token during the authorization.
func (f *oauthFixture) authorizeWithExpiredToken(actor client, connectionID string) {
	f.filterTokenResponses(`access_token,refresh_token,"expires_in":!0.000001`)
	actor.authorizeConnection(connectionID, "team@example.com")
	f.stopIntercepting()
	f.Provider.ExpireAccessTokens()
}

func TestOAuthRefreshesOnceAcrossProcesses(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	first, second := cluster.startNode(t, "serve"), cluster.startNode(t, "serve")
	c := first.createCompany(t)
	oauthServer := c.newOAuthFixture()
	id := oauthServer.createConnection("per_user", "")
	c.allowAllTools()
	onFirst := c.startRun(c.createAgent(), c.admin.authorizeConnection(id, "team@example.com").requireString("grant.subjectUserId"))
	onSecond := onFirst
	onSecond.URL = second.URL
	oauthServer.authorizeWithExpiredToken(c.admin, id)
	before := oauthServer.Provider.GetCounts()

	// The token endpoint blocks until all 20 calls are admitted, so that both processes read the expired token.
	blockingHandler, release := blockUntilReleased(oauthServer.ServeHTTP)
	oauthServer.intercept("/oauth/token", blockingHandler)
	tokenRequestCount := len(oauthServer.listPostedForms("/oauth/token"))
	statuses := make(chan []string)
	go func() {
		statuses <- runConcurrently(20, func(i int) string {
			return []agent{onFirst, onSecond}[i%2].invokeAndWait("notes.create_note", fmt.Sprintf(`{"title": "%d"}`, i)).requireString("status")
		})
	}()
	ledger := cluster.services.openLedger(t)
	waitUntil(t, "all the calls were admitted", func() bool {
		var admittedCount int
		require.NoError(t, ledger.QueryRow(t.Context(), `SELECT count(*) FROM invocations`).Scan(&admittedCount))
		return admittedCount == 20 && len(oauthServer.listPostedForms("/oauth/token")) > tokenRequestCount
	})
	release()
	assert.Equal(t, []string{"succeeded"}, slices.Compact(<-statuses))
	assert.Len(t, oauthServer.Notes.ListNotes(), 22)
	after := oauthServer.Provider.GetCounts()
	assert.Equal(t, []int{before.Refreshes + 1, before.Rejected}, []int{after.Refreshes, after.Rejected})

	// The new refresh token was stored, and the retry of a rejected call succeeds on either process.
	oauthServer.Provider.ExpireAccessTokens()
	assert.Equal(t, []string{oauthRetryRequired, "team@example.com"}, []string{onFirst.callWhoami(), onSecond.callWhoami()})

	// If a process is killed while it holds the refresh lease, another process can still refresh the grant.
	oauthServer.Provider.ExpireAccessTokens()
	oauthServer.intercept("/oauth/token", blockUntilDisconnect)
	tokenRequestCount = len(oauthServer.listPostedForms("/oauth/token"))
	onFirst.invoke("notes.list_notes", `{}`).requireAccepted("allow")
	waitUntil(t, "the token endpoint received a request", func() bool { return len(oauthServer.listPostedForms("/oauth/token")) > tokenRequestCount })
	first.Kill()
	oauthServer.stopIntercepting()
	_, err := ledger.Exec(t.Context(), `UPDATE connection_grants SET refreshing_until = now() WHERE refreshing_until IS NOT NULL`) // expires the lease immediately
	require.NoError(t, err)
	assert.Equal(t, []string{oauthRetryRequired, "team@example.com"}, []string{onSecond.callWhoami(), onSecond.callWhoami()})
}

// filterTokenResponses reduces the provider's token responses to fields, in gjson multipath syntax.
func (f *oauthFixture) filterTokenResponses(fields string) {
	f.intercept("/oauth/token", func(w http.ResponseWriter, r *http.Request) {
		recorder := httptest.NewRecorder()
		f.ServeHTTP(recorder, r)
		respondWithJSON(recorder.Code, gjson.Get(recorder.Body.String(), "{error,"+fields+"}").Raw)(w, r)
	})
}

func TestOAuthRefreshRetainsOmittedRefreshToken(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, _ := c.setUpSharedNotes()
	oauthServer.intercept("/oauth/token", respondWithJSON(http.StatusOK, `{"access_token": "unknown to the notebook", "expires_in": "3600"}`))
	oauthServer.Provider.ExpireAccessTokens()
	require.Equal(t, oauthRetryRequired, agent.callWhoami())
	oauthServer.stopIntercepting()
	assert.Equal(t, []string{oauthRetryRequired, "team@example.com"}, []string{agent.callWhoami(), agent.callWhoami()})
	tokenRequests := oauthServer.listPostedForms("/oauth/token")
	assert.Equal(t, tokenRequests[1].Get("refresh_token"), tokenRequests[2].Get("refresh_token"))
}

func TestOAuthTokenWithNoLifetimeIsRefreshedWhenRejected(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, id := c.setUpSharedNotes()
	oauthServer.filterTokenResponses("access_token,refresh_token")
	c.admin.authorizeConnection(id, "team@example.com")
	assert.Equal(t, "team@example.com", agent.callWhoami())
	assert.Zero(t, oauthServer.Provider.GetCounts().Refreshes)
	oauthServer.Provider.ExpireAccessTokens()
	assert.Equal(t, []string{oauthRetryRequired, "team@example.com"}, []string{agent.callWhoami(), agent.callWhoami()})

	oauthServer.filterTokenResponses("access_token")
	c.admin.authorizeConnection(id, "team@example.com")
	oauthServer.Provider.ExpireAccessTokens()
	assert.Equal(t, "organization_authorization_required", agent.callWhoami(), "without a refresh token, a user must reauthorize")
}

func TestOAuthInvalidRefreshTokenRequiresReauthorization(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, id := c.setUpSharedNotes()
	grantsPath := "/api/tool-connections/" + id + "/grants"
	grantID := c.admin.get(grantsPath).requireString("grants.0.id")

	// A provider outage must not require reauthorization.
	oauthServer.Provider.ExpireAccessTokens()
	for _, failureHandler := range []http.HandlerFunc{respondWithJSON(http.StatusServiceUnavailable, `{}`), dropConnection} {
		oauthServer.intercept("/oauth/token", failureHandler)
		agent.invokeAndWait("notes.whoami", `{}`).requireField("error.code", "oauth_provider_unavailable").requireField("error.retryable", "true")
	}
	assert.Len(t, oauthServer.listPostedForms("/oauth/token"), 3, "the code and each refresh were sent once")
	c.admin.get(grantsPath).requireField("grants.0.status", "active")
	oauthServer.stopIntercepting()

	oauthServer.Provider.RevokeAllGrants()
	assert.Equal(t, "organization_authorization_required", agent.callWhoami())
	requestCount := len(oauthServer.listRequests())
	agent.invoke("notes.whoami", `{}`).requireField("decision", "deny").requireField("reason_code", "organization_authorization_required")
	assert.Len(t, oauthServer.listRequests(), requestCount)
	assert.Contains(t, c.admin.get(grantsPath).requireField("grants.0.status", "needs_reauthorization").requireString("grants.0.statusReason"), "invalid_grant")
	assert.Contains(t, c.admin.get(c.toolsPath+"/apps/attention").requireOK().requireString(`apps.#(connection.id=="`+id+`").reasons`), "reauthoriz")

	c.admin.authorizeConnection(id, "team@example.com").requireField("grant.id", grantID).requireField("grant.status", "active").
		requireField("grant.statusReason", "")
	assert.Equal(t, "team@example.com", agent.callWhoami())
	c.admin.get(c.toolsPath+"/apps/attention").requireField("apps.#", "0")
}

func TestOAuthCachedTokenSkipsGrantRow(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	id := oauthServer.createConnection("shared", "")
	c.allowAllTools()
	agent := c.createAgent()
	oauthServer.authorizeWithExpiredToken(c.admin, id)
	ledger := c.server.openLedger(t)
	getConfigVersion := func() (version int64) {
		require.NoError(t, ledger.QueryRow(t.Context(), `SELECT config_version FROM companies WHERE id = $1`, c.id).Scan(&version))
		return version
	}
	before := getConfigVersion()
	require.Equal(t, "team@example.com", agent.callWhoami(), "an expired token must be refreshed before the call")
	assert.Equal(t, before, getConfigVersion(), "a token refresh must not change config_version")

	// After sealed_tokens is cleared in SQL, a call that read the column would fail, and a call that wrote it would make it non-empty.
	_, err := ledger.Exec(t.Context(), `UPDATE connection_grants SET sealed_tokens = '' WHERE connection_id = $1`, id)
	require.NoError(t, err)
	assert.Equal(t, "team@example.com", agent.callWhoami())
	var sealedBytes int
	require.NoError(t, ledger.QueryRow(t.Context(), `SELECT length(sealed_tokens) FROM connection_grants WHERE connection_id = $1`, id).Scan(&sealedBytes))
	assert.Zero(t, sealedBytes)
}

func TestOAuthRefreshStopsAfterRepeatedRejections(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, _ := c.setUpSharedNotes()
	oauthServer.intercept("/protected/mcp", respondWithJSON(http.StatusUnauthorized, `{}`))
	require.Equal(t, oauthRetryRequired, agent.callWhoami())
	waitUntil(t, "the 401 was returned without a refresh", func() bool { return agent.callWhoami() == "mcp_remote_status" })
	assert.GreaterOrEqual(t, oauthServer.Provider.GetCounts().Refreshes, 10)
	oauthServer.stopIntercepting()
	assert.Equal(t, "team@example.com", agent.callWhoami())
}
