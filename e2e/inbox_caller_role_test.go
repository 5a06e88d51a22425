package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestInboxShowsCallerRoleOnlyOwnAndAssignedRequests(t *testing.T) {
	c := newCompany(t)
	agent, g := c.setUpNotes()
	email := newEmail()
	c.postManifest("apply", "members: [{email: "+email+", membershipRole: caller}]", "").requireOK()
	assert.Equal(t, "caller", c.getMemberField(email, "membershipRole"))
	assert.Contains(t, c.exportManifest(), "membershipRole: caller")
	requester, approver, outsider := c.createUser("caller"), c.createUser("caller"), c.createUser("caller")
	c.setPermissions(outsider.memberID, `{"permissionKey": "tools:view_audit"}`)
	c.patchGateway(g, `"authConfig": {"bearer": {"personalTokens": true}, "signIn": {"allowedUserIds": [%q]}}`, requester.id).requireOK()
	c.createPolicy("require_approval", `"selectors": {"toolName": "list_notes"}, "config": {"approverGroupIds": [%q]}`, c.createGroup("Reviewers", approver))
	_, own := requester.createPersonalToken(g).callTool("notes__create_note", `{"title": "Marker own"}`).requirePendingResult()
	_, assigned := agent.invoke("notes.list_notes", `{"title": "Marker assigned"}`).requirePendingApproval()
	_, other := agent.invoke("notes.delete_note", `{"title": "Marker other"}`).requirePendingApproval()
	requestsPath := c.toolsPath + "/action-requests"

	for _, testCase := range []struct {
		reader                    user
		expectedIDs               []string
		expectedTools, bulkResult string
	}{
		{outsider, nil, `[]`, `[]`},
		{requester, []string{own}, `["notes.create_note"]`, `[]`},
		{approver, []string{assigned}, `["notes.list_notes"]`, `["approved"]`},
	} {
		reader := testCase.reader
		for _, query := range []string{"", "?search=marker", "?search=notes"} {
			assert.Equal(t, testCase.expectedIDs, reader.get(requestsPath+query).requireOK().getStrings("actionRequests.#.request.id"), query)
			reader.get(requestsPath+"/groups"+query).requireField("groups.#.tool", testCase.expectedTools)
		}
		for _, path := range []string{"/", "/approvals?view=table", "/approvals?view=similar", "/approvals?search=marker", "/news?queue=1&shown=" + other, "/my-calls"} {
			page := reader.get(path).requireOK().String()
			for _, hidden := range []string{"Marker other", "delete_note", "Connect an app"} {
				assert.NotContains(t, page, hidden, path)
			}
		}
		for _, path := range []string{"/audit/calls", "/audit/calls.csv", c.path + "/audit/calls", c.path + "/audit/calls.csv", c.toolsPath + "/configuration"} {
			assert.Equal(t, http.StatusForbidden, reader.get(path).Status, path)
		}
		decided := reader.post(requestsPath+"/decisions", `{"decision": "approve", "requests": [%s, %s, %s]}`, c.formatBulkItem(own), c.formatBulkItem(assigned), c.formatBulkItem(other))
		decided.requireOK().requireField("results.#.status", testCase.bulkResult).requireField("results.#.scope", testCase.expectedTools)
		reader.post(requestsPath+"/decisions", `{"decision": "decline", "requests": [%s]}`, c.formatBulkItem(other)).requireField("failedCount", "1")
	}
	assert.NotContains(t, outsider.get("/approvals?view=decided").requireOK().String(), assigned)
	c.newCLI().withEnv("TOOLGATE_KEY="+requester.Key).run(0, "approvals", "list").requireOutput("notes.create_note").requireNoOutput("delete_note")
}
