package e2e

import (
	"crypto/rand"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCallerRoleUsesOnlyOwnGatewaysAndCalls(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	requester, approver, operator := c.createUser("caller"), c.createUser("caller"), c.createUser("operator")
	staffID, reviewersID := c.createGroup("Staff", requester), c.createGroup("Reviewers", approver)
	c.patchGateway(g, `"authConfig": {"bearer": {"personalTokens": true}, "signIn": {"allowedGroupIds": [%q]}}`, staffID).requireOK()
	editor, requestsPath := g.registerOAuthClient("Editor", editorRedirectURI), c.toolsPath+"/action-requests"
	signedIn, personal := editor.withTokens(editor.signIn(requester)), requester.createPersonalToken(g)
	approver.post("/api/tool-gateway/gateways/"+g.id+"/my-tokens", `{"name": "Laptop"}`).requireStatus(http.StatusForbidden)
	approver.get(c.toolsPath+"/my-gateways").requireField("gateways", "[]")

	invocationID, requestID := signedIn.callTool("notes__send_note", `{"text":"unnamed"}`).requirePendingResult()
	c.postDecision(requester.client, "approve", requestID).requireStatus(http.StatusForbidden).requireField("reasonCode", "not_an_approver")
	requester.get(requestsPath).requireField("actionRequests.#.canDecide", "[false]")
	requester.get(c.toolsPath+"/my-calls").requireField("calls.#.invocationId", `["`+invocationID+`"]`)
	approver.get(requestsPath).requireField("actionRequests", "[]")
	approver.get(c.toolsPath+"/my-calls?userId="+requester.id).requireField("calls", "[]")
	approver.get("/invocations/" + invocationID).requireStatus(http.StatusNotFound)
	assert.NotContains(t, approver.get("/").requireOK().String(), requestID)
	for _, decision := range []string{"approve", "decline"} {
		c.postDecision(approver.client, decision, requestID).requireStatus(http.StatusNotFound)
	}
	c.postDecision(operator.client, "approve", requestID).requireOK()

	// The vote counts for the policy that names the group, and not for the one that requires any two approvers.
	c.createPolicy("require_approval", `"selectors": {"toolName": "send_note"}, "config": {"approverGroupIds": [%q]}`, reviewersID)
	c.createPolicy("require_approval", `"selectors": {"toolName": "send_note"}, "config": {"requiredApprovals": 2}`)
	_, requestID = signedIn.callTool("notes__send_note", `{"text":"named"}`).requirePendingResult()
	approver.get(requestsPath).requireField("actionRequests.#.canDecide", "[true]")
	assert.Contains(t, approver.get("/").requireOK().String(), "Reviewers")
	c.postDecision(approver.client, "approve", requestID).requireOK().requireField("approvalsNeeded", "2")

	assert.Contains(t, requester.get("/my-calls").requireOK().String(), invocationID)
	assert.Contains(t, requester.get("/invocations/"+invocationID).requireOK().String(), "unnamed")
	allowedPattern := regexp.MustCompile(`^/($|approvals|invocations/|my-|clients|account)`)
	for path := range crawlPages(c.admin, c.id) {
		if allowedPattern.MatchString(path) {
			requester.get(path + "?company=" + c.id).requireOK()
		} else {
			assert.Contains(t, []int{http.StatusForbidden, http.StatusSeeOther}, requester.get(path+"?company="+c.id).Status, path)
		}
	}
	for _, member := range []user{operator, c.createUser("viewer")} {
		for _, path := range []string{"/groups", "/groups/" + staffID, "/clients", "/my-gateways", "/my-calls", "/my-accounts"} {
			assert.NotContains(t, member.get(path).requireOK().String(), "Editor", path)
		}
	}

	personal.listTools()
	c.admin.delete(c.path + "/groups/" + staffID + "/members/" + requester.id).requireOK()
	personal.requireRejected(http.StatusForbidden, "gateway_user_not_allowed")
}

func TestCallerRoleConnectsOwnAccount(t *testing.T) {
	c := newCompany(t)
	upstream, _ := newMCPUpstream(t, "get_mail")
	connectionID := c.createConnection("mail", `"transport": "remote_http", "config": {"url": %q},
		"credentialRefs": [{"name": "credentials.authorization", "secretId": %q, "placement": "header", "key": "Authorization", "prefix": "Bearer "}]`,
		upstream.URL, c.createSecret("shared-key"))
	connectionPath, accountsPath := "/api/tool-connections/"+connectionID, c.toolsPath+"/my-accounts"
	c.admin.patch(connectionPath, `{"credentialPolicy": "per_user_with_fallback"}`).requireOK()
	member, unlisted := c.createUser("caller"), c.createUser("caller")
	g := c.createGateway(c.allowAllTools(), `, "authConfig": {"signIn": {"allowedUserIds": [%q]}}`, member.id)
	unlisted.get(accountsPath).requireField("accounts", "[]")
	member.get(accountsPath).requireField("accounts.#.status", `["not_connected"]`)

	secretField := "_secret/" + member.get(accountsPath).requireString("accounts.0.credentialNames.0")
	member.submitForm("/my-accounts/"+connectionID, "kind", "organization", secretField, "own-key").requireStatus(http.StatusForbidden)
	member.submitForm("/my-accounts/"+connectionID, "kind", "user", secretField, "own-key").requireSubmitted()
	editor := g.registerOAuthClient("Editor", editorRedirectURI)
	editor.withTokens(editor.signIn(member)).callTool("mail__get_mail", `{}`).requireToolText(`{}`)
	assert.Equal(t, "Bearer own-key", upstream.listToolCalls()[0].Header.Get("Authorization"))

	revokePath := "/apps/" + connectionID + "/identities/" + member.get(accountsPath).requireString("accounts.0.grantId") + "/revoke"
	assert.Contains(t, member.get("/my-accounts").requireOK().String(), revokePath)
	unlisted.submitForm(revokePath).requireStatus(http.StatusForbidden)
	member.submitForm(revokePath).requireSubmitted()
}

func TestDefaultGatewayGivesEachGroupItsTools(t *testing.T) {
	c := newCompany(t)
	upstream, _ := newMCPUpstream(t, "get_code", "get_leads")
	c.connectMCP("box", upstream)
	engineer, unassigned := c.createUser("caller"), c.createUser("operator")
	engineeringID := c.createGroup("Engineering", engineer)
	c.bindToolProfile("get_code", "group", engineeringID)
	c.createPolicy("require_approval", `"selectors": {"toolName": "get_leads", "groupId": %q}`, engineeringID) // must not add a tool to the group's profile
	g := c.createGateway(c.allowAllTools(), `, "authConfig": {"bearer": {"personalTokens": true}, "signIn": {"allowedGroupIds": [%q]}}`, engineeringID)
	engineerClient, allTools := engineer.createPersonalToken(g), []string{"box__get_code", "box__get_leads"}
	assert.Equal(t, []string{"box__get_code"}, engineerClient.listToolNames())
	engineerClient.callTool("box__get_leads", `{}`)
	c.admin.get(c.toolsPath+"/action-requests").requireField("actionRequests", "[]")
	assert.Empty(t, upstream.listToolCalls())
	assert.Equal(t, allTools, unassigned.createPersonalToken(g).listToolNames())
	assert.Equal(t, allTools, g.listToolNames())

	c.patchMember(engineer, `"membershipRole": "operator"`)
	c.patchGateway(g, `"authConfig": {"signIn": {"enabled": false}}`).requireOK()
	assert.Subset(t, engineerClient.listToolNames(), allTools, "a gateway without sign-in must ignore bindings")
}

func TestLoopbackSessionCookieCannotChangeDataWithoutKey(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	_, requestID := g.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	editor := g.registerOAuthClient("Editor", "http://127.0.0.1:1/callback")
	anonymous := c.admin.withKey("")
	asBrowser := func(c client) client { return c.withHeader("Sec-Fetch-Dest", "document") }

	redirect := asBrowser(anonymous).post(c.inviteMember(rand.Text()+"@example.com"), "").requireStatus(http.StatusSeeOther)
	_, sessionKey, hasKey := strings.Cut(redirect.Header.Get("Location"), "#session-key=")
	require.True(t, hasKey)
	cookieOnly := anonymous.withCookiesFrom(redirect)
	for _, response := range []apiResponse{
		c.postDecision(cookieOnly, "approve", requestID), cookieOnly.post("/api/board-api-keys", `{}`), cookieOnly.post("/api/sign-in-links", `{}`),
		c.postDecision(cookieOnly.withHeader("Toolgate-Session-Key", rand.Text()), "approve", requestID),
		cookieOnly.submitForm(editor.getRequestPath(), "decision", "allow"), cookieOnly.withHeader("Toolgate-Script", "1").get("/account/sso"),
	} {
		response.requireStatus(http.StatusForbidden).requireField("code", "session_key_required")
	}
	c.postDecision(cookieOnly.withHeader("Toolgate-Session-Key", sessionKey), "approve", requestID).requireOK()
	errorURL := cookieOnly.get(editor.withParameter("response_type", "token").getRequestPath()).requireStatus(http.StatusSeeOther).Header.Get("Location")
	assert.True(t, strings.HasSuffix(errorURL, "#"), "the client must not inherit the fragment of a sign-in: %s", errorURL)

	unbound := anonymous.withCookiesFrom(anonymous.submitForm(c.inviteMember(rand.Text() + "@example.com")).requireSubmitted())
	asBrowser(unbound).get(editor.getRequestPath()).requireStatus(http.StatusUnauthorized)
}

// assertSignInWorksAcrossReplicas alternates the steps of a sign-in, a refresh and a group change between first and second.
func assertSignInWorksAcrossReplicas(t *testing.T, first, second *server) {
	c := first.createCompany(t)
	g, _ := c.setUpNotesGateway(0)
	member := c.createUser("caller")
	groupID := c.createGroup("Engineering", member)
	c.patchGateway(g, `"authConfig": {"signIn": {"allowedGroupIds": [%q]}}`, groupID).requireOK()
	onFirst := g.registerOAuthClient("Editor", editorRedirectURI).withParameter("resource", "")
	onSecond := onFirst
	onSecond.gateway.URL = second.URL
	redirect := member.submitForm(onFirst.getRequestPath(), "decision", "allow").requireSubmitted()
	responseURL, err := url.Parse(redirect.Header.Get("Location"))
	require.NoError(t, err)
	firstTokens := onSecond.redeemCode(responseURL.Query().Get("code")).requireOK()

	refreshed := runConcurrently(4, func(i int) apiResponse { return []oauthClient{onFirst, onSecond}[i%2].refreshTokens(firstTokens) })
	for _, tokens := range refreshed {
		tokens.requireOK().requireField("refresh_token", refreshed[0].requireString("refresh_token"))
	}
	signedIn := onSecond.withTokens(refreshed[0])
	assert.Contains(t, signedIn.listToolNames(), "notes__send_note")
	c.bindToolProfile("echo", "group", groupID)
	assert.Equal(t, []string{"notes__echo"}, signedIn.listToolNames())
	c.admin.delete(c.path + "/groups/" + groupID + "/members/" + member.id).requireOK()
	signedIn.requireRejected(http.StatusForbidden, "gateway_user_not_allowed")
	c.admin.delete(c.path + "/members/" + member.memberID).requireOK()
	signedIn.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
}
