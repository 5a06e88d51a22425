package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

const personalTokensEnabled = `"authConfig": {"bearer": {"personalTokens": true}}`

func (member user) postPersonalToken(g mcpClient, body string) apiResponse {
	member.t.Helper()
	return member.post("/api/tool-gateway/gateways/"+g.id+"/my-tokens", "%s", body)
}

// createPersonalToken returns a client of g's gateway with a new personal token of member.
func (member user) createPersonalToken(g mcpClient) mcpClient {
	member.t.Helper()
	issued := member.postPersonalToken(g, `{"name": "Laptop"}`).requireStatus(http.StatusCreated).requireField("userId", member.id)
	g.client, g.tokenID = member.withKey(issued.requireString("token")), issued.requireString("id")
	return g
}

// requireRejected requires that a tools/list request fails with status and reasonCode.
func (g mcpClient) requireRejected(status int, reasonCode string) apiResponse {
	g.t.Helper()
	return g.sendRPC("tools/list", "").requireStatus(status).requireRPCError(reasonCode)
}

func (c *company) patchMember(member user, fields string) {
	c.t.Helper()
	c.admin.patch(c.path+"/members/"+member.memberID, "{%s}", fields).requireOK()
}

func TestPersonalTokenCallsRunAsOwner(t *testing.T) {
	c := newCompany(t)
	notes := c.newOAuthFixture()
	connectionID := notes.createConnection("per_user", "")
	owner, otherUser := c.createUser("operator"), c.createUser("operator")
	owner.authorizeConnection(connectionID, "owner@example.com")
	profileID := c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "all", "name": "Everything", "defaultAction": "allow"}`)
	sharedTokenClient := c.createGateway(profileID, `, "defaultProfileMode": "inherit_context_then_gateway", "agentId": %q, %s`, c.createAgent().id,
		personalTokensEnabled)
	first, second, otherUserClient := owner.createPersonalToken(sharedTokenClient), owner.createPersonalToken(sharedTokenClient),
		otherUser.createPersonalToken(sharedTokenClient)

	first.callTool("notes__whoami", `{}`).requireRPCError("deny_default")
	c.setPermissions(owner.memberID, `{"permissionKey": "tools:use"}`)
	c.createPolicy("rate_limit", `"config": {"limit": 2, "windowSeconds": 2000000000, "keyBy": ["userId"]}`)
	shadowPolicyID := c.createPolicy("block", `"shadow": true, "selectors": {"actorType": "user", "userId": %q}`, owner.id)
	first.callTool("notes__whoami", `{}`).requireField("result.structuredContent.account", "owner@example.com")
	second.callTool("notes__whoami", `{}`).requireNoField("error")
	first.callTool("notes__whoami", `{}`).requireRPCError("rate_limited")
	sharedTokenClient.callTool("notes__whoami", `{}`).requireRPCError("deny_default")
	otherUserClient.callTool("notes__whoami", `{}`).requireRPCError("deny_default")

	c.setPermissions(otherUser.memberID, `{"permissionKey": "tools:use"}, {"permissionKey": "tools:view_audit"}`)
	otherUserClient.callTool("notes__whoami", `{}`).requireRPCError("user_authorization_required")
	otherUser.authorizeConnection(connectionID, "other@example.com")
	otherUserClient.callTool("notes__whoami", `{}`).requireField("result.structuredContent.account", "other@example.com")

	c.queryAudit(c.admin, "tokenId="+second.tokenID).
		requireField("events.0.[action,actorType,actorId,userId]", fmt.Sprintf(`["tool_gateway.call_completed","user",%q,%[1]q]`, owner.id))
	c.getShadowReport(shadowPolicyID).requireField("examples.#", "2")
	otherUser.get(c.toolsPath+"/policies/"+shadowPolicyID+"/shadow").requireOK().requireField("matched", "2").requireField("examples", "[]")
}

func TestPersonalTokenRequiresActiveOwnerAndGateway(t *testing.T) {
	c := newCompany(t)
	sharedTokenClient, u := c.setUpNotesGateway(0)
	newMemberPatch := func(fields string) func(user, mcpClient) {
		return func(member user, _ mcpClient) { c.patchMember(member, fields) }
	}
	for _, testCase := range []struct {
		removeAccess                     func(user, mcpClient)
		status                           int
		requestReason, pendingCallReason string
	}{
		{newMemberPatch(`"status": "archived"`), http.StatusUnauthorized, "gateway_token_revoked", "deny_caller_revoked"},
		{newMemberPatch(`"status": "suspended"`), http.StatusForbidden, "gateway_member_inactive", "deny_caller_revoked"},
		{newMemberPatch(`"membershipRole": "viewer"`), http.StatusForbidden, "gateway_member_inactive", "deny_caller_revoked"},
		{func(member user, g mcpClient) {
			member.post(c.toolsPath+"/my-gateway-tokens/"+g.tokenID+"/revoke", `{}`).requireOK()
		},
			http.StatusUnauthorized, "gateway_token_revoked", "deny_caller_revoked"},
		{func(user, mcpClient) {
			c.patchGateway(sharedTokenClient, `"authConfig": {"bearer": {"personalTokens": false}}`).requireOK()
		},
			http.StatusUnauthorized, "gateway_disabled", "deny_gateway_disabled"},
	} {
		c.patchGateway(sharedTokenClient, personalTokensEnabled).requireOK()
		owner := c.createUser("operator")
		g := owner.createPersonalToken(sharedTokenClient)
		id, requestID := g.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
		testCase.removeAccess(owner, g)
		g.requireRejected(testCase.status, testCase.requestReason)
		c.postDecision(c.admin, "approve", requestID) // returns 409 if the loss of access is permanent, because that cancels the call
		waitUntil(t, "the call was denied", func() bool {
			return c.queryAudit(c.admin, "invocationId="+id).getField("events.0.reasonCode").String() == testCase.pendingCallReason
		})
	}
	assert.Empty(t, u.listToolCalls())
	sharedTokenClient.listTools()
}

func TestPersonalTokenHasNoManagementAccess(t *testing.T) {
	c := newCompany(t)
	sharedTokenClient, _ := c.setUpNotesGateway(0)
	owner, otherUser := c.createUser("owner"), c.createUser("operator")
	owner.postPersonalToken(sharedTokenClient, `{"name": "a"}`).requireStatus(http.StatusConflict).requireField("code", "personal_tokens_disabled")
	otherUser.get(c.toolsPath+"/my-gateways").requireOK().requireField("gateways", "[]")
	c.patchGateway(sharedTokenClient, personalTokensEnabled).requireOK()
	g := owner.createPersonalToken(sharedTokenClient)

	id, requestID := g.callTool("notes__send_note", `{"text":"hi"}`).requirePendingResult()
	for _, response := range []apiResponse{
		c.postDecision(g.client, "approve", requestID), g.get(c.toolsPath + "/my-gateways"), user{client: g.client}.postPersonalToken(sharedTokenClient,
			`{"name": "a"}`),
		g.withKey("").withHeader("Cookie", "toolgate_session="+g.Key).get("/api/me"),
	} {
		response.requireStatus(http.StatusUnauthorized)
	}
	otherUser.createPersonalToken(sharedTokenClient).callTool("toolgate_wait", fmt.Sprintf(`{"invocationId": %q}`, id)).requireNoField("result")
	otherUser.post(c.toolsPath+"/my-gateway-tokens/"+g.tokenID+"/revoke", `{}`).requireStatus(http.StatusNotFound)
	otherUser.post(c.toolsPath+"/my-gateway-tokens/"+sharedTokenClient.tokenID+"/revoke", `{}`).requireStatus(http.StatusNotFound)
	otherUser.get(c.toolsPath+"/my-gateways").requireField("gateways.0.tokens.#.userId", `["`+otherUser.id+`"]`)

	c.createUser("viewer").postPersonalToken(sharedTokenClient, `{"name": "a"}`).requireStatus(http.StatusForbidden)
	c.postGatewayToken(sharedTokenClient.id, `, "subjectType": "member"`).requireStatus(http.StatusUnprocessableEntity)
	for _, body := range []string{`{}`, `{"name": "a", "expiresAt": null}`, `{"name": "a", "expiresAt": "2999-01-01"}`, `{"name": "a", "userId": "` + owner.id + `"}`} {
		otherUser.postPersonalToken(sharedTokenClient, body).requireStatus(http.StatusUnprocessableEntity)
	}
	statuses := map[int]int{}
	for _, response := range runConcurrently(22, func(int) apiResponse { return otherUser.postPersonalToken(sharedTokenClient, `{"name": "a"}`) }) {
		statuses[response.Status]++
	}
	assert.Equal(t, map[int]int{http.StatusCreated: 19, http.StatusConflict: 3}, statuses)
}

func TestPersonalTokensInCLI(t *testing.T) {
	c := newCompany(t)
	c.setUpNotesGateway(0)
	c.newCLI().run(0, "apply", "-f", writeTempFile(t, "toolgate.yaml", `version: 1
gateways:
  - name: Editor
    profile: all
    authConfig:
      bearer: {personalTokens: true}
      oauth: {issuer: "https://issuer.example.com", scopes: [tools]}
`))
	c.newCLI().run(0, "export").requireOutput("personalTokens: true", "issuer: https://issuer.example.com")
	cli := c.newCLI().withEnv("TOOLGATE_URL="+c.server.URL, "TOOLGATE_KEY="+c.createUser("operator").Key)
	cli.run(0, "tokens", "create", "Editor", "--client", "cursor").requireOutput("mcpServers", "Bearer pcgw_")
	issued := cli.run(0, "tokens", "create", "Editor", "--name", "Laptop", "--json").parseJSON()
	g := mcpClient{client: c.admin.withKey(issued.requireString("token")), path: issued.requireString("endpointUrl")[len(c.server.URL):]}
	g.listTools()
	cli.run(0, "tokens", "list").requireOutput("Laptop", "cursor", g.path)
	cli.run(0, "tokens", "revoke", "Laptop")
	cli.run(0, "tokens", "list").requireNoOutput("Laptop")
	g.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
}

func TestPersonalTokensInConsole(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	operator, settingsPath := c.createUser("operator"), "/gateways/"+g.id+"/sign-in"
	formFields := []string{"authConfig.bearer.personalTokens:json", "true", "authConfig.oauth.issuer:nullable"}
	requireOAuthConfig := func(expected string) {
		c.admin.get("/api/tool-gateway/gateways/"+g.id).requireField("authConfig.oauth.[issuer,scopes]", expected)
	}
	assert.Contains(t, operator.get("/my-gateways").requireOK().String(), "No gateway allows member access")
	operator.submitForm(settingsPath, append(formFields, "")...).requireStatus(http.StatusForbidden)
	c.admin.submitForm(settingsPath, append(formFields, "https://issuer.example.com", "_scopes", " a  b")...).requireSubmitted()
	requireOAuthConfig(`["https://issuer.example.com",["a","b"]]`)
	c.admin.submitForm(settingsPath, append(formFields, "", "_scopes", "")...).requireSubmitted()
	requireOAuthConfig(`["",[]]`)

	tokenPage := operator.submitForm("/my-gateways/"+g.id+"/tokens", "name", htmlPayload, "expiresAt", time.Now().AddDate(0, 0, 3).Format(time.DateOnly)).
		requireOK().String()
	g.client = g.withKey(regexp.MustCompile(`pcgw_[\w.-]+`).FindString(tokenPage))
	g.listTools()
	assert.Contains(t, c.admin.get("/gateways/"+g.id).requireOK().String(), "Calls as <bdi>operator")
	page := operator.get("/my-gateways").requireOK().String()
	assert.NotContains(t, page, htmlPayload)
	operator.submitForm(regexp.MustCompile(`/my-gateways/\S+/revoke`).FindString(page)).requireSubmitted()
	g.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
}
