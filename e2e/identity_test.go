package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const userAuthorizationRequired = "user_authorization_required"

func TestEachCallerResolvesToItsOwnIdentity(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	id := oauthServer.createConnection("per_user", "")
	c.allowAllTools()
	writer, editor, unauthorizedUser, baseAgent := c.createUser("operator"), c.createUser("operator"), c.createUser("operator"), c.createAgent()
	grantsPath := "/api/tool-connections/" + id + "/grants"
	writerGrantPath := grantsPath + "/" + writer.authorizeConnection(id, "writer@example.com").requireField("grant.subjectUserId", writer.id).
		requireString("grant.id")
	editorGrantPath := grantsPath + "/" + editor.authorizeConnection(id, "editor@example.com").requireString("grant.id")
	assert.Len(t, oauthServer.listPostedForms("/oauth/register"), 1, "all users must share one registered OAuth client")
	agents := []agent{c.startRun(baseAgent, writer.id), c.startRun(baseAgent, editor.id), c.startRun(baseAgent, unauthorizedUser.id), baseAgent}
	listAccounts := func() []string {
		return runConcurrently(len(agents), func(i int) string { return agents[i].callWhoami() })
	}
	assert.Equal(t, []string{"writer@example.com", "editor@example.com", userAuthorizationRequired, userAuthorizationRequired}, listAccounts())

	c.admin.post(writerGrantPath+"/delegations", `{"agentId": %q}`, baseAgent.id).requireStatus(http.StatusForbidden)
	delegationID := writer.createResource(writerGrantPath+"/delegations", `{"agentId": %q}`, baseAgent.id)
	assert.Equal(t, []string{"writer@example.com", "editor@example.com", userAuthorizationRequired, "writer@example.com"}, listAccounts())
	assert.Equal(t, userAuthorizationRequired, c.createAgent().callWhoami())
	editor.createResource(editorGrantPath+"/delegations", `{"agentId": %q}`, baseAgent.id)
	assert.Equal(t, "ambiguous_personal_grant", baseAgent.callWhoami())
	editor.delete(writerGrantPath + "/delegations/" + delegationID).requireStatus(http.StatusForbidden)
	writer.delete(writerGrantPath + "/delegations/" + delegationID).requireOK()
	assert.Equal(t, "editor@example.com", baseAgent.callWhoami())

	editor.get(grantsPath).requireOK().requireField("currentUserId", editor.id).requireField("grants.#.kind", `["organization","user"]`).requireField("members", "[]")
	c.admin.get(grantsPath).requireField("grants.#", "3").requireField("members.#", "4")
	c.createUser("viewer").get(grantsPath).requireStatus(http.StatusForbidden)
	c.createUser("viewer").startOAuth(id, `{}`).requireStatus(http.StatusForbidden)
	c.admin.startOAuth(id, `{"grantId": %q}`, strings.TrimPrefix(writerGrantPath, grantsPath+"/")).requireStatus(http.StatusForbidden)

	// An expired personal identity is denied, and does not fall back to the shared identity.
	c.admin.patch("/api/tool-connections/"+id, `{"credentialPolicy": "per_user_with_fallback"}`).requireOK()
	oauthServer.Provider.RevokeAllGrants()
	c.admin.get(c.admin.grantConsent(c.admin.startOAuth(id, `{"asCurrentUser": false}`).requireString("authorizationUrl"), "team@example.com")).requireOK()
	assert.Equal(t, []string{userAuthorizationRequired, userAuthorizationRequired, "team@example.com", userAuthorizationRequired}, listAccounts())
	editor.authorizeConnection(id, "editor@example.com").requireField("grant.delegations.#", "1")
	assert.Equal(t, []string{userAuthorizationRequired, "editor@example.com", "team@example.com", "editor@example.com"}, listAccounts())

	// The denial has the same audit visibility as a call under the personal identity.
	auditor := c.createUser("operator")
	c.setPermissions(auditor.memberID, `{"permissionKey": "tools:view_audit"}`)
	deniedID := agents[0].invoke("notes.whoami", `{}`).requireAccepted("deny")
	assert.Contains(t, c.listAuditActions(deniedID), "tool_gateway.call_denied")
	assert.NotContains(t, c.queryAudit(auditor.client, "").requireOK().String(), deniedID)

	writer.delete(editorGrantPath).requireStatus(http.StatusForbidden)
	editor.delete(editorGrantPath).requireOK().requireField("status", "revoked")
	require.Len(t, oauthServer.listPostedForms("/oauth/revoke"), 1)
	assert.Contains(t, oauthServer.Provider.ListIssuedTokens(), oauthServer.listPostedForms("/oauth/revoke")[0].Get("token"))
	assert.Equal(t, []string{userAuthorizationRequired, "team@example.com", "team@example.com", "team@example.com"}, listAccounts())
}

func TestIdentityAudiences(t *testing.T) {
	const audienceDenied = "grant_audience_denied"
	c := newCompany(t)
	baseAgent, _, id := c.setUpSharedNotes()
	audienceMember, nonMember := c.createUser("operator"), c.createUser("operator")
	agents := []agent{c.startRun(baseAgent, audienceMember.id), c.startRun(baseAgent, nonMember.id), baseAgent}
	listAccounts := func() []string {
		return runConcurrently(len(agents), func(i int) string { return agents[i].callWhoami() })
	}
	grantsPath := "/api/tool-connections/" + id + "/grants"
	audiencePath := grantsPath + "/" + c.admin.get(grantsPath).requireString("grants.0.id") + "/members"
	nonMember.put(audiencePath, `{"memberUserIds": [%q]}`, nonMember.id).requireStatus(http.StatusForbidden)
	c.admin.put(audiencePath, `{"memberUserIds": [%q]}`, audienceMember.id).requireOK().requireField("members.0.userId", audienceMember.id)
	assert.Equal(t, []string{"team@example.com", audienceDenied, audienceDenied}, listAccounts())

	nonMember.post(grantsPath+"/installations", `{}`).requireStatus(http.StatusForbidden)
	secondGrantID := c.admin.createResource(grantsPath+"/installations", `{"providerTenant": {"name": "Support"}}`)
	c.admin.put(grantsPath+"/"+secondGrantID+"/members", `{"memberUserIds": [%q]}`, nonMember.id).requireOK()
	assert.Equal(t, "organization_authorization_required", agents[1].callWhoami(), "a second identity must not use the first identity's token")
	c.admin.get(c.admin.grantConsent(c.admin.startOAuth(id, `{"grantId": %q}`, secondGrantID).requireString("authorizationUrl"), "support@example.com")).requireOK()
	assert.Equal(t, []string{"team@example.com", "support@example.com", audienceDenied}, listAccounts())
}

func TestIdentityChangeDeniesApprovedCall(t *testing.T) {
	c := newCompany(t)
	agent, oauthServer, id := c.setUpSharedNotes()
	c.createApprovalPolicy("notes.create_note")
	refreshedID, firstRequestID := agent.invoke("notes.create_note", `{"title": "first"}`).requirePendingApproval()
	replacedID, secondRequestID := agent.invoke("notes.create_note", `{"title": "second"}`).requirePendingApproval()

	oauthServer.Provider.ExpireAccessTokens()
	require.Equal(t, oauthRetryRequired, agent.callWhoami())
	c.postDecision(c.admin, "approve", firstRequestID).requireOK()
	agent.waitForResult(refreshedID).requireField("result.structuredContent.author", "team@example.com")

	c.admin.authorizeConnection(id, "other@example.com")
	c.postDecision(c.admin, "approve", secondRequestID)
	agent.waitForResult(replacedID).requireField("error.code", "approved_tool_target_changed")
	assert.Len(t, oauthServer.Notes.ListNotes(), 3)
}

func TestAgentInitiatesIdentityAuthorization(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	id := oauthServer.createConnection("per_user", "")
	c.allowAllTools()
	subjectUser, otherUser, baseAgent := c.createUser("operator"), c.createUser("operator"), c.createAgent()
	agent, startPath := c.startRun(baseAgent, subjectUser.id), "/api/agents/me/connections/"+id+"/start-authorization"

	subjectUser.post(startPath, `{}`).requireStatus(http.StatusForbidden)
	baseAgent.post(startPath, `{}`).requireError(http.StatusUnauthorized, "run_id_required")
	agent.post(startPath, `{"subjectUserId": %q}`, otherUser.id).requireError(http.StatusForbidden, "subject_not_permitted")
	c.startRun(baseAgent, "").post(startPath, `{}`).requireStatus(http.StatusBadRequest)
	c.startRun(baseAgent, "").post(startPath, `{"subjectUserId": %q}`, c.createUser("viewer").id).requireStatus(http.StatusForbidden)
	otherCompany := c.server.createCompany(t)
	otherCompany.startRun(otherCompany.createAgent(), "").post(startPath, `{"subjectUserId": %q}`, subjectUser.id).requireStatus(http.StatusNotFound)

	startResponse := agent.post(startPath, `{"scopes": ["smoke:email"], "returnTo": "/"}`).requireOK().requireField("handoff.userId", subjectUser.id)
	assert.Equal(t, "notes:read notes:write smoke:email", parseURLQuery(startResponse, "url").Get("scope"))
	callbackPath := subjectUser.grantConsent(startResponse.requireString("url"), "asked@example.com")
	agent.get(callbackPath).requireStatus(http.StatusForbidden)
	otherUser.get(callbackPath).requireStatus(http.StatusForbidden)
	subjectUser.get(callbackPath).requireOK()
	assert.Equal(t, "asked@example.com", agent.callWhoami())

	c.admin.put("/api/tool-connections/"+id+"/installs", `{"installs": []}`).requireOK()
	agent.post(startPath, `{}`).requireStatus(http.StatusNotFound)
}

func TestTokenExchangeIssuesAgentToken(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	id := oauthServer.createConnection("per_user", "")
	owner, baseAgent := c.createUser("operator"), c.createAgent()
	grantID := owner.authorizeConnection(id, "owner@example.com").requireString("grant.id")
	storedTokens := oauthServer.Provider.ListIssuedTokens()
	agent, tokenPath := c.startRun(baseAgent, owner.id), "/api/agents/me/connections/"+id+"/token"

	baseAgent.post(tokenPath, `{}`).requireStatus(http.StatusUnauthorized).requireField("error", "Agent run id required").requireField("code", "run_id_required")
	agent.withHeader("X-Paperclip-Run-Id", c.id).post(tokenPath, `{}`).requireError(http.StatusForbidden, "run_id_mismatch")
	agent.post(tokenPath, `{}`).requireStatus(http.StatusConflict).requireField("status", "use_env_lease")
	staticConnectionID := c.connectHTTP("wiki", newFakeUpstream(t, nil), "")
	agent.post("/api/agents/me/connections/"+staticConnectionID+"/token", `{}`).requireStatus(http.StatusConflict).requireField("status", "use_env_lease").
		requireNoField("token")

	c.admin.patch("/api/tool-connections/"+id, `{"config": {"url": %q, "oauth": {"exchange": {"scopes": ["notes:read"]}}}}`, oauthServer.ProtectedURL).requireOK()
	agent.post(tokenPath, `{}`).requireError(http.StatusForbidden, "deny_default")
	c.allowAllTools()
	exchanged := agent.post(tokenPath, `{"scope": "notes:read", "subject": {"type": "user", "userId": %q}}`, owner.id).requireOK().
		requireField("status", "minted").requireField("tokenType", "Bearer").requireField("scope", `["notes:read"]`).requireField("grantId", grantID)
	assert.InDelta(t, 200, exchanged.getField("ttlSeconds").Int(), 100)
	assert.NotContains(t, storedTokens, exchanged.requireString("token"))
	providerClient := agent.withKey(exchanged.requireString("token"))
	providerClient.URL = oauthServer.URL
	providerClient.get("/oauth/userinfo").requireOK().requireField("email", "owner@example.com").requireField("scope", "notes:read")

	agent.post(tokenPath, `{"scope": ["notes:write"]}`).requireStatus(http.StatusForbidden)
	agent.post(tokenPath, `{"subject": {"type": "app"}}`).requireError(http.StatusForbidden, "subject_not_permitted")
	c.startRun(baseAgent, c.createUser("operator").id).post(tokenPath, `{"grantId": %q}`, grantID).requireError(http.StatusConflict, userAuthorizationRequired)
	for _, invalidTokenFields := range []string{
		`"access_token": "` + storedTokens[0] + `", "expires_in": 60`, `"access_token": "` + storedTokens[1] + `", "expires_in": 60`,
		`"access_token": "new"`, `"access_token": "new", "expires_in": 86400`, `"access_token": "new", "expires_in": 60, "scope": "notes:write"`,
	} {
		oauthServer.intercept("/oauth/token", respondWithJSON(http.StatusOK, "{"+invalidTokenFields+"}"))
		agent.post(tokenPath, `{}`).requireError(http.StatusBadGateway, "oauth_exchange_unfit")
	}
	oauthServer.stopIntercepting()

	assert.Contains(t, agent.post(tokenPath, `{"requestedTtlSeconds": 299}`).requireError(http.StatusBadGateway, "oauth_exchange_unfit").requireString("error"),
		"requestedTtlSeconds")

	// A blocked scope cannot be obtained by duplicating it in the request, or because the provider returns extra scopes.
	c.admin.patch("/api/tool-connections/"+id, `{"config": {"url": %q, "oauth": {"exchange": {"scopes": ["notes:read", "notes:write"]}}}}`,
		oauthServer.ProtectedURL).requireOK()
	c.createPolicy("block", `"selectors": {"toolName": "connection_token.mint"}, "conditions": {"arguments": {"fieldEquals": {"scope": "notes:write"}}}`)
	agent.post(tokenPath, `{"scope": "notes:write notes:write"}`).requireError(http.StatusForbidden, "deny_policy_block")
	oauthServer.intercept("/oauth/token", respondWithJSON(http.StatusOK, `{"access_token": "new", "expires_in": 60, "scope": "notes:read notes:write"}`))
	agent.post(tokenPath, `{"scope": "notes:read"}`).requireError(http.StatusBadGateway, "oauth_exchange_unfit")
	oauthServer.stopIntercepting()

	c.createPolicy("rate_limit", `"selectors": {"toolName": "connection_token.mint"}, `+yearlyLimitFormat, 1)
	agent.post(tokenPath, `{"requestedTtlSeconds": 300}`).requireOK()
	agent.post(tokenPath, `{}`).requireError(http.StatusTooManyRequests, "rate_limited")
	c.createApprovalPolicy("notes.connection_token.mint")
	agent.post(tokenPath, `{}`).requireError(http.StatusForbidden, "requires_approval_policy")

	var issuedCount int64
	for _, day := range c.admin.get("/api/tool-connections/" + id + "/usage").requireOK().getField("buckets.#.issuances.byOutcome.minted").Array() {
		issuedCount += day.Int()
	}
	assert.EqualValues(t, 2, issuedCount)
	assertNoLeak(t, exchanged.requireString("token"),
		map[string]string{"the audit feed": c.queryAudit(c.admin, "").requireOK().String(), "a log": c.server.ReadLog()})
}

func TestIdentityReportsLastUsedAt(t *testing.T) {
	c := newCompany(t)
	_, _, path := c.connectFakeMCPServer("box", "get_note")
	c.admin.createResource(path+"/grants/installations", `{}`)
	session := c.openSession(c.createAgent(), `{}`)
	session.callTool("box__get_note", `{}`).requireStatus(http.StatusForbidden)
	c.admin.get(path+"/grants").requireOK().requireField("grants.#.lastUsedAt", "[null,null]")

	c.allowAllTools()
	session.callTool("box__get_note", `{}`).requireOK()
	c.admin.get(path+"/grants").requireOK().requireField("grants.1.lastUsedAt", "").requireString("grants.0.lastUsedAt")
}
