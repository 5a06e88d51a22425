package e2e

import (
	"net/http"
	"net/url"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// listAllPages follows nextCursor from listPath, and returns the values at path on every page. It requires that every page but the last is full.
func (c client) listAllPages(listPath, path string) (values []string) {
	c.t.Helper()
	listURL, err := url.Parse(listPath)
	require.NoError(c.t, err)
	for cursor := ""; ; {
		page := c.get(listPath + "&cursor=" + url.QueryEscape(cursor)).requireOK()
		values = append(values, page.getStrings(path)...)
		if cursor = page.getField("nextCursor").String(); cursor == "" {
			return values
		}
		page.requireField(path+"|#", listURL.Query().Get("limit"))
	}
}

func TestAuditFeedFiltersAndViews(t *testing.T) {
	c := newCompany(t)
	_, connectionID, path := c.connectFakeMCPServer("Toolbox", "get_note", "send_note", "delete_note")
	agent, wiki := c.setUpWiki(respondWithJSON(http.StatusNotFound, `{}`))
	c.admin.patch("/api/agents/"+agent.id, `{"name": "Scribe"}`).requireOK()
	approvalPolicyID := c.createApprovalPolicy("send_note")
	c.createPolicy("block", `"selectors": {"toolName": "delete_note"}`)
	session := c.openSession(agent, `{}`)
	const secretArguments = `{"accessToken":"canary1","authToken":"canary2","passwd":"canary3","credentials":{"a":"canary4"},"note":"Bearer canary5canary5canary5","version":"1.2.3"}`
	invocationIDs := map[string]string{
		"allowed": session.callTool("toolbox__get_note", secretArguments).requireOK().requireField("result.content", secretArguments).
			requireString("invocationId"),
		"asked_first": session.callTool("toolbox__send_note", secretArguments).requireStatus(http.StatusConflict).requireString("invocationId"),
		"blocked":     session.callTool("toolbox__delete_note", secretArguments).requireStatus(http.StatusForbidden).requireString("invocationId"),
		"failed":      session.callTool("wiki__read", wiki.formatRead()).requireStatus(http.StatusBadGateway).requireString("invocationId"),
	}
	for outcome, id := range invocationIDs {
		c.queryAudit(c.admin, "outcome="+outcome).requireOK().selectField(`events.#(entityId=="`+id+`")`).
			requireField("normalizedOutcome", outcome).requireField("agentDisplayName", "Scribe").requireField("runId", session.runID)
	}
	var hashes []string
	for _, outcome := range []string{"allowed", "asked_first", "blocked"} {
		details := c.queryAudit(c.admin, "invocationId="+invocationIDs[outcome]).requireOK().selectField("events.0.details").
			requireField("connectionId", connectionID).requireField("redactionPlan.redactedFieldCount", "5").requireField("redactionPlan.redactedFields.0", "accessToken")
		details.requireField("toolName", details.requireString("tool"))
		hashes = append(hashes, details.requireString("argumentsSummary.sha256"))
	}
	assert.Len(t, slices.Compact(hashes), 1, "equal arguments must have equal hashes")
	for _, query := range []string{"search=DELETE_note", "search=deny_policy&app=" + connectionID, "search=call_denied&window=1h", "search=scribe&outcome=blocked&agent=" + agent.id} {
		c.queryAudit(c.admin, query).requireOK().requireField("events.#", "1").selectField("events.0").requireField("entityId", invocationIDs["blocked"]).
			requireField("appDisplayName", "Toolbox").requireField("applicationDisplayName", "Toolbox").requireField("connectionDisplayName", "Toolbox").
			requireString("toolDisplayName")
	}
	for query, message := range map[string]string{
		"window=all": "window must be one of 1h, 24h, 7d, 30d",
		"app=wiki":   "app must be an applicationId or connectionId UUID",
		"cursor=x":   "Invalid audit cursor",
	} {
		c.queryAudit(c.admin, query).requireStatus(http.StatusBadRequest).requireField("error", message)
	}
	fullFeed := c.queryAudit(c.admin, "").requireOK()
	assert.Equal(t, "null", fullFeed.getField("nextCursor").Raw)
	assert.Equal(t, fullFeed.getStrings("events.#.id"), c.admin.listAllPages("/api/tool-gateway/audit?companyId="+c.id+"&limit=4", "events.#.id"))
	assert.Contains(t, fullFeed.String(), "1.2.3")

	owner := c.createUser("owner")
	owner.patch(c.toolsPath+"/policies/"+approvalPolicyID, `{"priority": 7}`).requireOK()
	updateEvent := c.queryAudit(owner.client, "limit=1").requireOK().selectField("events.0").requireField("action", "tool_policy.updated").
		requireField("actorId", owner.id).requireField("entityId", approvalPolicyID)
	assert.JSONEq(t, `{"before": {"priority": 100}, "after": {"priority": 7}}`, updateEvent.getField("details").Raw)

	viewer := c.createUser("viewer")
	decisions := viewer.get(c.toolsPath + "/runs/" + session.runID + "/decisions").requireOK()
	assert.Equal(t, []string{"allow", "require_approval", "deny", "allow"}, decisions.getStrings("decisions.#.decision"))
	decisions.requireField("decisions.2.reasonCode", "deny_policy_block").requireString("decisions.1.pendingAction")
	activity := viewer.get(path+"/activity").requireOK().requireField("events.0.entityId", invocationIDs["blocked"])
	for _, response := range []apiResponse{fullFeed, decisions, activity, viewer.get(c.toolsPath + "/action-requests").requireOK()} {
		assert.NotContains(t, response.String(), "canary")
	}

	for query, dayCount := range map[string]string{"": "7", "30d": "30"} {
		usage := viewer.get(path+"/usage?range="+query).requireOK().requireField("buckets.#", dayCount)
		assert.Equal(t, []string{"1"}, usage.getStrings("buckets.#.invocations.byRiskLevel.destructive"))
	}
	viewer.get(path+"/usage?range=1y").requireStatus(http.StatusBadRequest).requireField("error", "Usage range must be 7d or 30d")
}

func TestAuditHidesPersonalIdentityFromOtherUsers(t *testing.T) {
	c := newCompany(t)
	mcpServer := newFakeMCPServer(t, "get_mail")
	connectionID := c.admin.createResource(c.toolsPath+"/connections",
		`{"name": "mail", "status": "active", "enabled": true, "credentialPolicy": "per_user", "transport": "remote_http", "config": {"url": %q}}`, mcpServer.URL)
	path := "/api/tool-connections/" + connectionID
	c.allowAllTools()
	agent, owner, auditor := c.createAgent(), c.createUser("operator"), c.createUser("operator")
	for _, member := range []user{owner, auditor} {
		c.setPermissions(member.memberID, `{"permissionKey": "tools:view_audit"}`)
	}
	secretID := owner.createResource(c.path+"/secrets", `{"name": "mine", "value": %q}`, mcpServer.key)
	grantID := owner.createResource(path+"/grants/installations",
		`{"kind": "user", "providerTenant": {"name": "private@example.com"}, "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`, secretID)
	grantPath := path + "/grants/" + grantID
	owner.post(path+"/catalog/refresh", `{}`).requireOK()
	owner.delete(grantPath + "/delegations/" + owner.createResource(grantPath+"/delegations", `{"agentId": %q}`, agent.id)).requireOK()

	session := c.openSession(agent, `{"responsibleUserId": %q}`, owner.id)
	invocationID := session.callTool("mail__get_mail", `{}`).requireOK().requireString("invocationId")
	unauthorizedSession := c.openSession(agent, `{"responsibleUserId": %q}`, auditor.id)
	assert.Equal(t, []string{"mail__get_mail"}, unauthorizedSession.listToolNames())
	unauthorizedSession.callTool("mail__get_mail", `{}`).requireError(http.StatusConflict, "user_authorization_required")
	c.createPolicy("block", `"selectors": {}`)
	blockedID := session.callTool("mail__get_mail", `{}`).requireStatus(http.StatusForbidden).requireString("invocationId")
	owner.delete(grantPath).requireOK()
	assert.Len(t, mcpServer.listCalls(), 1)

	readAuditViews := func(actor client) string {
		return c.queryAudit(actor, "").requireOK().String() + actor.get(path+"/activity").requireOK().
			String() + actor.get(c.toolsPath+"/runs/"+session.runID+"/decisions").requireOK().String()
	}
	for _, privateValue := range []string{grantID, "private@example.com", invocationID, blockedID, "connection_grant.delegated", "connection_grant.revoked"} {
		assert.Contains(t, readAuditViews(owner.client), privateValue)
		assert.Contains(t, readAuditViews(c.admin), privateValue)
		assert.NotContains(t, readAuditViews(auditor.client), privateValue)
	}
}
