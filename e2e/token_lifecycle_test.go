package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

// createGatewayToken returns a client of g's gateway with a new shared token, created as creator.
func (creator user) createGatewayToken(c *company, g mcpClient) mcpClient {
	creator.t.Helper()
	userCompany := *c
	userCompany.admin = creator.client
	return userCompany.createGatewayToken(g, "")
}

// createAgentKey returns the agent with a new key, created as creator.
func (creator user) createAgentKey(a agent) agent {
	creator.t.Helper()
	key := creator.post("/api/agents/"+a.id+"/keys", `{}`).requireStatus(http.StatusCreated)
	return agent{creator.withKey(key.requireString("token")), a.id, key.requireString("id")}
}

func TestAgentTerminationRevokesTokens(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	run, session, otherAgent := c.startRun(caller, ""), c.openSession(caller, `{}`), c.createAgent()
	setStatus := func(status string) { c.admin.patch("/api/agents/"+caller.id, `{"status": %q}`, status).requireOK() }

	setStatus("paused")
	setStatus("active")
	caller.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")

	setStatus("terminated")
	caller.invoke("wiki.read", wiki.formatRead()).requireStatus(http.StatusUnauthorized).requireField("error.code", "token_agent_inactive")
	runWhileTerminated := c.startRun(caller, "")
	setStatus("active")
	for _, tokenAgent := range []agent{caller, run, runWhileTerminated} {
		tokenAgent.invoke("wiki.read", wiki.formatRead()).requireStatus(http.StatusUnauthorized).requireField("error.code", "token_revoked")
	}
	session.callTool("wiki__read", wiki.formatRead()).requireStatus(http.StatusUnauthorized)
	c.admin.get("/api/agents/" + caller.id + "/keys").requireString("0.revokedAt")
	c.queryAudit(c.admin, "search=agent_key.revoked").requireField("events.#.reasonCode", `["agent_terminated"]`)
	otherAgent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	user{client: c.admin}.createAgentKey(caller).invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")

	setStatus("terminated")
	c.admin.post("/api/agents/"+caller.id+"/keys", `{}`).requireStatus(http.StatusConflict).requireField("code", "agent_terminated")
}

func TestTokenCreatorIsRequesterWithoutIdentityDelegation(t *testing.T) {
	c := newCompany(t)
	oauthServer := c.newOAuthFixture()
	connectionID := oauthServer.createConnection("per_user", "")
	caller, wiki := c.setUpWiki(nil)
	c.createQuorumPolicy(`"excludeRequester": true`)
	creator := c.createUser("admin")
	creator.authorizeConnection(connectionID, "creator@example.com")
	g := creator.createGatewayToken(c, c.createGateway(c.admin.get(c.toolsPath+"/profiles").requireString("profiles.0.id"), `, "approvalWaitSeconds": 0`))
	key := creator.createAgentKey(caller)
	run := agent{client: key.withKey(key.post("/api/agents/"+caller.id+"/runs", `{}`).requireStatus(http.StatusCreated).requireString("token"))}

	_, gatewayRequestID := g.callTool("wiki__write", wiki.formatWrite(`1`)).requirePendingResult()
	_, keyRequestID := key.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	_, runRequestID := run.invoke("wiki.write", wiki.formatWrite(`3`)).requirePendingApproval()
	for _, requestID := range []string{gatewayRequestID, keyRequestID, runRequestID} {
		c.postDecision(creator.client, "approve", requestID).requireStatus(http.StatusForbidden).requireField("code", "requester_excluded")
		c.postDecision(c.admin, "approve", requestID).requireOK()
	}
	_, adminKeyRequestID := caller.invoke("wiki.write", wiki.formatWrite(`4`)).requirePendingApproval()
	c.postDecision(creator.client, "approve", adminKeyRequestID).requireOK()
	wiki.waitForRequests(t, 4)

	g.callTool("notes__whoami", `{}`).requireRPCError(userAuthorizationRequired)
	assert.Equal(t, userAuthorizationRequired, key.callWhoami())
}

func TestTokensRequireActiveCreator(t *testing.T) {
	c := newCompany(t)
	adminTokenClient, _ := c.setUpNotesGateway(0)
	c.patchGateway(adminTokenClient, personalTokensEnabled).requireOK()
	creator, caller := c.createUser("admin"), c.createAgent()
	shared, personal, key := creator.createGatewayToken(c, adminTokenClient), creator.createPersonalToken(adminTokenClient), creator.createAgentKey(caller)

	c.patchMember(creator, `"status": "suspended"`)
	shared.requireRejected(http.StatusUnauthorized, "gateway_token_creator_inactive")
	key.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	c.patchMember(creator, `"status": "active"`)
	shared.listTools()
	key.get("/api/agents/me").requireOK()
	c.admin.get(c.path+"/members").requireField(fmt.Sprintf(`members.#(id==%q).createdTokenCount`, creator.memberID), "2")
	assert.Contains(t, c.getPage("/members"), "They created 2 tokens")

	for _, status := range []string{"archived", "active"} {
		c.patchMember(creator, fmt.Sprintf(`"status": %q`, status))
		shared.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
		personal.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
		key.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	}

	// Removing an instance admin revokes their tokens too. They retain access without a membership, and can create new tokens.
	adminMemberPath := c.path + "/members/" + c.admin.get(c.path+"/members").requireString("members.0.id")
	assert.Contains(t, c.admin.delete(adminMemberPath).requireOK().getStrings("ended.tokens.#.id"), adminTokenClient.tokenID)
	adminTokenClient.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
	caller.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	laterTokenClient := c.createGatewayToken(adminTokenClient, "")
	laterTokenClient.listTools()
	c.admin.patch(adminMemberPath, `{"status": "active"}`).requireOK()
	laterTokenClient.listTools()
}
