package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/jsonapi"
)

// createGroup creates a group with manual members, and returns its ID.
func (c *company) createGroup(name string, members ...user) string {
	c.t.Helper()
	var userIDs []string
	for _, member := range members {
		userIDs = append(userIDs, member.id)
	}
	return c.admin.createResource(c.path+"/groups", `{"name": %q, "memberUserIds": %s}`, name, jsonapi.MustMarshal(userIDs))
}

// bindToolProfile creates a profile that allows only toolName, binds it to the target, and returns its ID.
func (c *company) bindToolProfile(toolName, targetType, targetID string) string {
	c.t.Helper()
	id := c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": %q, "name": %[1]q, "entries": [{"selectorType": "tool_name", "toolName": %[1]q}]}`, toolName)
	c.admin.post(c.toolsPath+"/profiles/"+id+"/bind", `{"targetType": %q, "targetId": %q}`, targetType, targetID).requireStatus(http.StatusCreated)
	return id
}

// createSharedToken returns a client of g's gateway with a new token named "Laptop", which owner creates.
func (c *company) createSharedToken(owner user, g mcpClient) mcpClient {
	c.t.Helper()
	issued := owner.post("/api/tool-gateway/gateways/"+g.id+"/tokens", `{"companyId": %q, "name": "Laptop", "clientLabel": "a", "ownerNote": "b"}`, c.id).
		requireStatus(http.StatusCreated)
	g.client, g.tokenID = owner.withKey(issued.requireString("token")), issued.requireString("id")
	return g
}

func TestGroupsSelectProfilesAndPolicies(t *testing.T) {
	c := newCompany(t)
	upstream, _ := newMCPUpstream(t, "get_code", "get_leads", "get_news", "get_notes")
	c.connectMCP("box", upstream)
	member, outsider := c.createUser("admin"), c.createUser("operator")
	engineeringID, salesID, contractorsID := c.createGroup("Engineering", member), c.createGroup("Sales"), c.createGroup("Contractors")
	c.bindToolProfile("get_code", "group", engineeringID)
	c.bindToolProfile("get_leads", "group", salesID)
	c.bindToolProfile("get_news", "company", c.id)
	gatewayProfileID := c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "all", "name": "Everything", "defaultAction": "allow"}`)
	g := c.createGateway(gatewayProfileID, `, "defaultProfileMode": "inherit_context_then_gateway", %s`, personalTokensEnabled)
	memberClient, outsiderClient := member.createPersonalToken(g), outsider.createPersonalToken(g)
	groupsPath := c.path + "/groups/"
	addMember := func(groupID string) {
		c.admin.post(groupsPath+groupID+"/members", `{"userIds": [%q]}`, member.id).requireOK().requireField("memberCount", "1")
	}

	assert.Equal(t, []string{"box__get_code"}, memberClient.listToolNames())
	assert.Equal(t, []string{"box__get_news"}, outsiderClient.listToolNames())
	assert.Equal(t, []string{"box__get_news"}, c.createSharedToken(member, g).listToolNames(), "a shared token must not get its owner's groups")
	addMember(salesID)
	assert.Equal(t, []string{"box__get_code", "box__get_leads"}, memberClient.listToolNames())
	c.requireNoChanges(func() { addMember(salesID) })
	c.bindToolProfile("get_notes", "user", outsider.id)
	assert.Equal(t, []string{"box__get_notes"}, outsiderClient.listToolNames())

	selectorPolicyID := c.createPolicy("block", `"selectors": {"groupIds": [%q], "toolName": "get_code"}`, contractorsID)
	expressionPolicyID := c.createPolicy("block", `"selectors": {"toolName": "get_leads"}, "conditions": {"expression": "'Contractors' in caller.groups"}`)
	for _, tool := range []string{"box__get_code", "box__get_leads"} {
		memberClient.callTool(tool, `{}`).requireToolText(`{}`)
	}
	addMember(contractorsID)
	for _, tool := range []string{"box__get_code", "box__get_leads"} {
		assert.Contains(t, memberClient.callTool(tool, `{}`).String(), "deny_policy_block")
	}

	c.admin.delete(groupsPath+salesID).requireStatus(http.StatusConflict).requireField("code", "group_in_use")
	c.admin.patch(groupsPath+contractorsID, `{"name": "External"}`).requireStatus(http.StatusConflict).requireField("code", "group_in_use")
	c.admin.patch(groupsPath+salesID, `{"name": "engineering"}`).requireStatus(http.StatusConflict)
	c.admin.patch(groupsPath+salesID, `{"name": "Revenue"}`).requireOK().requireField("memberUserIds.0", member.id)
	for _, policyID := range []string{selectorPolicyID, expressionPolicyID} {
		assert.Contains(t, c.admin.get(groupsPath+contractorsID).getStrings("usedBy.#.id"), policyID)
		c.admin.delete(groupsPath + contractorsID).requireStatus(http.StatusConflict)
		c.admin.delete(c.toolsPath + "/policies/" + policyID).requireOK()
	}
	c.admin.delete(groupsPath + contractorsID).requireOK()
	c.admin.delete(groupsPath + engineeringID + "/members/" + member.id).requireOK()
	assert.Equal(t, []string{"box__get_leads"}, memberClient.listToolNames())

	otherCompany := getSharedServer(t).createCompany(t)
	otherCompany.admin.post(otherCompany.path+"/groups", `{"name": "Foreign", "memberUserIds": [%q]}`, member.id).requireStatus(http.StatusUnprocessableEntity)
	otherCompany.admin.post(otherCompany.toolsPath+"/policies", `{"name": "Foreign", "policyType": "require_approval", "config": {"approverGroupIds": [%q]}}`, salesID).
		requireStatus(http.StatusUnprocessableEntity)
}

func TestGroupsApproveAndReceiveEscalations(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	first, second, manager := c.createUser("operator"), c.createUser("operator"), c.createUser("operator")
	financeID, managersID := c.createGroup("Finance", first), c.createGroup("Managers", manager)
	policyID := c.createQuorumPolicy(`"requiredApprovals": 2, "approverGroupIds": [%q], "escalationGroupIds": [%q], "escalateAfterSeconds": 3000`, financeID, managersID)
	requireNotApprover := func(actor client, requestID string) {
		c.postDecision(actor, "approve", requestID).requireStatus(http.StatusForbidden).requireField("reasonCode", "not_an_approver")
	}

	_, requestID := caller.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	for _, actor := range []client{second.client, manager.client, c.admin} {
		requireNotApprover(actor, requestID)
	}
	c.postDecision(first.client, "approve", requestID).requireOK().requireField("approvalsNeeded", "1").requireField("awaitedGroupIds", `["`+financeID+`"]`)
	assert.Contains(t, c.getPage("/approvals/"+requestID), "Finance")
	c.admin.patch(c.path+"/groups/"+financeID, `{"memberUserIds": [%q]}`, second.id).requireOK()
	c.approveAndWait(second.client, requestID).requireOK().requireField("status", "executed")

	c.admin.patch(c.toolsPath+"/policies/"+policyID, `{"config": {"approverGroupIds": [%q], "escalationGroupIds": [%q], "escalateAfterSeconds": 1}}`, financeID, managersID).requireOK()
	id, escalatedID := caller.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	waitUntil(t, "the request is escalated", func() bool { return slices.Contains(c.listAuditActions(id), "tool_gateway.approval_escalated") })
	requireNotApprover(first.client, escalatedID)
	c.approveAndWait(manager.client, escalatedID).requireOK().requireField("status", "executed")

	// A pending request retains its quorum, so deleting the policy and then the group must not admit other approvers.
	_, requestID = caller.invoke("wiki.write", wiki.formatWrite(`3`)).requirePendingApproval()
	c.admin.delete(c.path + "/groups/" + financeID).requireStatus(http.StatusConflict)
	c.admin.delete(c.toolsPath + "/policies/" + policyID).requireOK()
	c.admin.delete(c.path + "/groups/" + financeID).requireOK()
	requireNotApprover(second.client, requestID)
	assert.Len(t, wiki.listRequests(), 2)
}

const groupsManifest = `version: 1
groups:
  - {name: Finance, claimValue: finance, memberUsers: [%s]}
profiles:
  - key: finance
    bindings: [{targetType: group, target: Finance}]
policies:
  - name: Finance approves
    policyType: require_approval
    selectors: {groups: [Finance]}
    config: {approverGroups: [Finance]}
`

func TestGroupsInManifestAndCLI(t *testing.T) {
	c := newCompany(t)
	member, cli := c.createUser("operator"), c.newCLI()
	email := member.get("/api/me").requireString("email")
	file := fmt.Sprintf(groupsManifest, email)
	c.requireValidManifest(file)
	assert.Contains(t, listChanges(c.postManifest("apply", file, "")), "create group Finance")
	exported := c.exportManifest()
	assert.Contains(t, exported, email)
	assert.NotContains(t, exported, c.admin.get(c.path+"/groups").requireField("groups.0.memberUserIds.0", member.id).requireString("groups.0.id"))
	assert.Empty(t, listChanges(c.postManifest("plan", exported, `, "prune": true`)))

	cli.run(0, "groups", "create", "Support", email, "--claim-value", "support").requireOutput("1 member")
	cli.run(0, "groups", "remove", "Support", email).requireOutput("0 members")
	cli.run(0, "groups", "add", "Support", email).requireOutput("1 member")
	cli.run(0, "groups", "update", "Support", "--claim-value", "", "--json").parseJSON().requireField("claimValue", "").requireField("memberCount", "1")
	cli.run(0, "groups", "list").requireOutput("Finance", "Support")
	cli.run(0, "groups", "show", "Finance").requireOutput(email, "policy Finance approves")
	cli.run(1, "groups", "delete", "Finance").requireOutput("Finance approves")
	assert.Contains(t, listChanges(c.postManifest("apply", "version: 1\n", `, "prune": true`)), "delete group Finance")
	c.admin.get(c.path+"/groups").requireField("groups.#", "0")
}

func TestSharedTokenIsAttributedToOwnerUntilRemoval(t *testing.T) {
	c := newCompany(t)
	upstream, _ := newMCPUpstream(t, "get_code", "send")
	c.connectMCP("box", upstream)
	owner, cli := c.createUser("admin"), c.newCLI()
	g := c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 0, %s`, personalTokensEnabled)
	c.patchGateway(g, `"name": "Team"`).requireOK()
	sharedClient, personalClient := c.createSharedToken(owner, g), owner.createPersonalToken(g)
	c.createPolicy("require_approval", `"selectors": {"toolName": "send"}, "config": {"excludeRequester": true}`)

	sharedClient.callTool("box__get_code", `{}`).requireToolText(`{}`)
	const attribution = "[actorType,actorId,actorDisplayName,tokenDisplayName,gatewayDisplayName]"
	expected := fmt.Sprintf(`["user",%q,"admin","Laptop","Team"]`, owner.id)
	completedID := c.queryAudit(c.admin, "outcome=allowed&userId="+owner.id).requireField("events.0."+attribution, expected).requireString("events.0.entityId")
	for _, path := range []string{"/audit", "/invocations/" + completedID} {
		assert.Contains(t, c.getPage(path), "Laptop on Team", path)
	}
	assert.Regexp(t, `call_completed,allowed,\w*,user,admin,.*,Laptop,Team\n`, c.getPage("/audit.csv"))
	cli.run(0, "audit", "--invocation", completedID).requireOutput("admin", "Laptop on Team").requireNoOutput("system")

	sharedID, requestID := sharedClient.callTool("box__send", `{}`).requirePendingResult()
	personalID, _ := personalClient.callTool("box__send", `{}`).requirePendingResult()
	_, unrelatedRequestID := g.callTool("box__send", `{}`).requirePendingResult()
	c.getActionRequest(c.admin, requestID).requireField("tokenOwnerUserId", owner.id)
	c.postDecision(owner.client, "approve", requestID).requireStatus(http.StatusForbidden).requireField("reasonCode", "requester_excluded")

	removed := cli.run(0, "members", "remove", owner.id, "--json").parseJSON().requireField("status", "archived")
	assert.ElementsMatch(t, []string{sharedClient.tokenID, personalClient.tokenID}, removed.getStrings("ended.tokens.#.id"))
	assert.ElementsMatch(t, []string{sharedID, personalID}, removed.getStrings("ended.calls.#.invocationId"))
	c.getActionRequest(c.admin, requestID).requireField("request.status", "cancelled")
	c.getActionRequest(c.admin, unrelatedRequestID).requireField("request.status", "pending")
	c.queryAudit(c.admin, "invocationId="+sharedID).requireField("events.#.action", `["tool_gateway.call_cancelled","tool_gateway.approval_requested"]`)
	sharedClient.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
	personalClient.requireRejected(http.StatusUnauthorized, "gateway_token_revoked")
	cli.run(0, "members", "remove", owner.id).requireOutput("0 tokens")
	assert.Len(t, upstream.listToolCalls(), 1)
}

// checkGroupClaims signs users in through signOn, which returns the response to the SSO callback for a set of claims.
func checkGroupClaims(c *company, signOn func(claims string) apiResponse) {
	const claims = `"sub": "joiner", "email": "joiner@example.com", "email_verified": true, "name": "Joiner", "groups": `
	groupID := c.admin.createResource(c.path+"/groups", `{"name": "Engineering", "claimValue": "eng"}`)
	signOn(claims + `["eng"]`).requireStatus(http.StatusForbidden)
	c.createGateway(c.allowAllTools(), `, "authConfig": {"signIn": {"enabled": true, "allowedGroupIds": [%q]}}`, groupID)

	joiner := c.admin.withCookiesFrom(signOn(claims + `["eng", "oncall"]`).requireStatus(http.StatusSeeOther))
	c.admin.get(c.path+"/groups").requireField(`groups.#(name=="oncall").discovered`, "true").requireField("groups.#.memberCount", "[1,1]")
	joiner.get(c.path + "/members").requireStatus(http.StatusForbidden)
	c.admin.get(c.path+"/members").requireField(`members.#(name=="Joiner").membershipRole`, "caller")
	signOn(`"sub": "joiner", "email": "joiner@example.com", "email_verified": true, "hasgroups": true`).requireStatus(http.StatusForbidden)
}
