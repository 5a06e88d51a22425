package e2e

import (
	"encoding/csv"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAuditListsOneRowForEachCallWithItsApprovers(t *testing.T) {
	c := newCompany(t)
	caller, g := c.setUpNotes()
	c.admin.patch("/api/agents/"+caller.id, `{"name": "=Scribe"}`).requireOK()
	operator, secondAdmin := c.createUser("operator"), c.createUser("admin")
	c.admin.createResource(c.toolsPath+"/policies",
		`{"name": "Two \"approvers\"", "policyType": "require_approval", "selectors": {"toolName": "delete_note"}, "config": {"requiredApprovals": 2}}`)

	read := caller.invoke("notes.list_notes", `{}`).requireAccepted("allow")
	caller.waitForResult(read)
	declined, declinedRequestID := g.callTool("notes__create_note", `{"title": "Declined"}`).requirePendingResult()
	c.postDecision(operator.client, "decline", declinedRequestID).requireOK()
	deletion, deletionRequestID := caller.invoke("notes.delete_note", `{"title": "Old"}`).requirePendingApproval()
	c.postDecision(c.admin, "approve", deletionRequestID).requireOK() // the edit discards this vote
	c.approveWithEdit(operator.client, deletionRequestID, `{"title": "Older"}`).requireOK()
	secondAdmin.post(c.toolsPath+"/action-requests/decisions", `{"decision": "decline", "requests": [{"id": %q, "argumentsHash": "stale"}]}`, deletionRequestID).
		requireField("results.0.code", "arguments_changed")
	secondAdmin.post("/api/tool-gateway/action-requests/"+deletionRequestID+"/approve", `{"companyId": %q, "argumentsHash": %q}`,
		c.id, c.getActionRequest(c.admin, deletionRequestID).requireString("request.canonicalArgumentsHash")).requireOK()
	caller.waitForResult(deletion)
	approved, approvedRequestID := caller.invoke("notes.create_note", `{"title": "Approved"}`).requirePendingApproval()
	secondAdmin.post("/api/tool-gateway/action-requests/"+approvedRequestID+"/approve", `{"companyId": %q, "rememberAction": true}`, c.id).requireOK()
	caller.waitForResult(approved)
	trusted := caller.invoke("notes.create_note", `{"title": "Trusted"}`).requireAccepted("allow")
	caller.waitForResult(trusted)
	pending, _ := caller.invoke("notes.delete_note", `{"title": "Pending"}`).requirePendingApproval()

	callsPath := c.path + "/audit/calls"
	all := c.admin.get(callsPath).requireOK()
	assert.Equal(t, []string{"awaiting_approval", "succeeded", "succeeded", "succeeded", "declined", "succeeded"}, all.getStrings("calls.#.status"))
	assert.Equal(t, []string{operator.id, secondAdmin.id}, all.getStrings("calls.3.approvedBy.#.id"))
	all.requireField("calls.3.editedBy.id", operator.id).requireField("calls.3.argumentsSummary", `{"title":"Older"}`).
		requireField("calls.1.trustRuleCreatedBy.id", secondAdmin.id).requireField("calls.4.declinedBy.name", "operator")
	clientName, ownerID := url.QueryEscape(all.requireString("calls.4.client.name")), all.requireString("calls.4.user.id")
	createdAt := url.QueryEscape(all.requireString("calls.0.createdAt"))
	for query, expected := range map[string][]string{
		"risk=write": {pending, trusted, approved, deletion, declined}, "risk=read&limit=1": {read}, "risk=destructive": {pending, deletion},
		"userId=" + ownerID: {declined}, "userId=" + operator.id: nil, "client=" + clientName: {declined}, "client=none": nil,
		"tool=create_note&agentId=" + caller.id: {trusted, approved}, "tool=notes.list_notes": {read},
		"from=0001-01-01&to=9999-12-31&timeZone=Asia/Tokyo&risk=read": {read}, "to=1960-01-01": nil, "from=" + createdAt + "&risk=destructive": {pending},
		"limit=2&cursor=" + c.admin.get(callsPath+"?limit=2").requireString("nextCursor"): {approved, deletion},
	} {
		assert.Equal(t, expected, c.admin.get(callsPath+"?"+query).requireOK().getStrings("calls.#.invocationId"), query)
	}
	for _, query := range []string{"from=March", "from=2026-03-02&to=2026-03-01", "timeZone=Mars", "limit=0"} {
		assert.Equal(t, http.StatusBadRequest, c.admin.get(callsPath+".csv?"+query).Status, query)
	}
	operator.get("/audit/calls").requireStatus(http.StatusForbidden)
	operator.get("/audit/calls.csv").requireStatus(http.StatusForbidden)

	export := c.admin.get(callsPath + ".csv?risk=destructive").requireOK().String()
	rows, err := csv.NewReader(strings.NewReader(strings.TrimPrefix(export, "\ufeff"))).ReadAll()
	require.NoError(t, err)
	require.Len(t, rows, 3)
	assert.Equal(t, []string{"agent", "'=Scribe", "approved_by", "operator, admin"}, []string{rows[0][4], rows[2][4], rows[0][10], rows[2][10]})
	assert.Equal(t, export, c.admin.get("/audit/calls.csv?risk=destructive&company="+c.id).requireOK().String())
	assert.Equal(t, export, c.newCLI().run(0, "audit", "calls", "--risk", "destructive", "--from", "2020-01-01", "--csv").stdout.String())
	c.newCLI().run(0, "audit", "calls", "--tool", "create_note").requireOutput("Trust rule", "declined")

	for search, expectedAction := range map[string]string{
		"Approval granted": "tool_gateway.approval_granted", "OPERATOR": "tool_gateway.approval_voted", `two "approvers`: "tool_policy.created",
		read: "tool_gateway.call_allowed", deletionRequestID: "tool_gateway.arguments_edited",
		all.requireString("calls.4.client.name"): "tool_gateway.approval_declined", all.requireString("calls.4.gatewayName"): "tool_gateway.approval_declined",
	} {
		assert.Contains(t, c.queryAudit(c.admin, "search="+url.QueryEscape(search)).requireOK().getStrings("events.#.action"), expectedAction, search)
	}
	c.queryAudit(c.admin, "to=2020-01-01").requireOK().requireField("events.#", "0")
}
