package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
)

// setUpNotes connects the MCP server "notes", whose create_note and delete_note require approval, and returns an agent and a gateway client.
func (c *company) setUpNotes() (agent, mcpClient) {
	c.t.Helper()
	c.connectFakeMCPServer("notes", "list_notes", "create_note", "delete_note")
	c.createApprovalPolicy("create_note")
	c.createApprovalPolicy("delete_note")
	return c.createAgent(), c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 0`)
}

func (c *company) formatBulkItem(requestID string) string {
	c.t.Helper()
	return fmt.Sprintf(`{"id": %q, "argumentsHash": %q}`, requestID, c.getActionRequest(c.admin, requestID).requireString("request.canonicalArgumentsHash"))
}

func (c *company) requireExcludedFromBulkApproval(requestID, warning string) {
	c.t.Helper()
	response := c.admin.post(c.toolsPath+"/action-requests/decisions", `{"decision": "approve", "requests": [%s]}`, c.formatBulkItem(requestID))
	assert.Contains(c.t, response.requireField("results.0.code", "needs_review").requireString("results.0.error"), warning)
}

func TestInboxFiltersGroupsAndDecidesInBulk(t *testing.T) {
	c := newCompany(t)
	caller, g := c.setUpNotes()
	operator, viewer := c.createUser("operator"), c.createUser("viewer")
	firstCallID, first := caller.invoke("notes.create_note", `{"title": "Caf\u00e9 \"menu\""}`).requirePendingApproval()
	_, second := caller.invoke("notes.create_note", `{"title": "Minutes"}`).requirePendingApproval()
	_, masked := caller.invoke("notes.create_note", `{"title": "Login", "password": "hunter2hunter2"}`).requirePendingApproval()
	_, long := caller.invoke("notes.create_note", fmt.Sprintf(`{"title": %q}`, strings.Repeat("word ", 4000))).requirePendingApproval()
	_, deletion := g.callTool("notes__delete_note", `{"title": "Minutes"}`).requirePendingResult()
	deletionItem := c.getActionRequest(c.admin, deletion)
	requestsPath := c.toolsPath + "/action-requests"
	listIDs := func(reader client, query string) []string {
		return reader.get(requestsPath + "?" + query).requireOK().getStrings("actionRequests.#.request.id")
	}

	for query, expected := range map[string][]string{
		"agentId=" + caller.id: {first, second, masked, long}, "tool=delete_note": {deletion}, "tool=notes.delete_note&risk=write": {deletion},
		"risk=destructive": {deletion}, "risk=read": nil, "connectionId=" + caller.id: nil,
		"userId=" + deletionItem.requireString("tokenOwnerUserId"):                                         {deletion},
		"client=" + strings.ReplaceAll(strings.ToUpper(deletionItem.requireString("tokenName")), " ", "+"): {deletion},
		"search=MINUTES": {second, deletion}, "search=minutes&agentId=" + caller.id: {second}, "search=caf%C3%A9+%22menu": {first},
		"search=test+agent&limit=2": {first, second}, "search=" + first: {first}, "search=word+word": {long}, "search=hunter2": nil, "search=%25": nil,
	} {
		assert.Equal(t, expected, listIDs(operator.client, query), query)
	}
	assert.Empty(t, listIDs(viewer.client, "search=minutes"), "a viewer may not read the arguments")
	c.admin.get(requestsPath + "?risk=some").requireStatus(http.StatusBadRequest)
	c.admin.get(requestsPath+"/groups").requireOK().requireField("requestCount", "5").requireField("groups.#.requestCount", "[4,1]").
		requireField("groups.0.agentId", caller.id).requireField("groups.1.tool", "notes.delete_note")
	c.admin.get(requestsPath+"/groups?groupBy=tool&search=minutes").requireOK().requireField("groups.#.agentId", "[null,null]")

	decide := func(approver client, decision string, items ...string) apiResponse {
		return approver.post(requestsPath+"/decisions", `{"decision": %q, "requests": [%s]}`, decision, strings.Join(items, ","))
	}
	withWrongHash := strings.Replace(c.formatBulkItem(first), first, second, 1)
	unknown := strings.Replace(c.formatBulkItem(first), first, caller.id, 1)
	decide(viewer.client, "approve", c.formatBulkItem(first)).requireStatus(http.StatusForbidden)
	decide(operator.client, "approve", fmt.Sprintf(`{"id": %q}`, first)).requireStatus(http.StatusBadRequest)
	decide(operator.client, "approve").requireStatus(http.StatusBadRequest)
	for range 2 { // a repeated decision has the same results
		decide(operator.client, "approve", c.formatBulkItem(first), withWrongHash, c.formatBulkItem(masked), c.formatBulkItem(long), unknown).requireOK().
			requireField("succeededCount", "1").requireField("failedCount", "4").requireField("results.0.status", "approved").
			requireField("results.1.code", "arguments_changed").requireField("results.2.code", "needs_review").requireField("results.3.code", "needs_review")
	}
	caller.waitForResult(firstCallID).requireField("status", "succeeded")
	assert.Equal(t, []string{second, masked, long, deletion}, listIDs(c.admin, ""))
	decide(operator.client, "decline", c.formatBulkItem(first), c.formatBulkItem(long)).requireOK().
		requireField("results.0.code", "action_not_pending").requireField("results.1.status", "rejected")

	cli := c.newCLI()
	cli.run(0, "approvals", "groups").requireOutput("notes.create_note", "notes.delete_note")
	cli.run(0, "approvals", "list", "--risk", "destructive").requireOutput("notes.delete_note").requireNoOutput("notes.create_note")
	cli.run(2, "approvals", "approve", "--all").requireOutput("--yes")
	cli.run(1, "approvals", "approve", "--all", "--yes", "--tool", "create_note").requireOutput("masked arguments", "1 decision recorded, 1 not applied")
	assert.Equal(t, []string{masked, deletion}, listIDs(c.admin, ""))
	cli.run(0, "approvals", "decline", "--all", "--yes", "--reason", "Not now").requireOutput("2 decisions recorded")

	for _, title := range []string{"Third", "Fourth"} {
		callID, requestID := caller.invoke("notes.create_note", fmt.Sprintf(`{"title": %q}`, title)).requirePendingApproval()
		c.postDecision(operator.client, "approve", requestID).requireOK()
		caller.waitForResult(callID)
	}
	assert.Contains(t, operator.get("/approvals?view=decided&search=fourth").requireOK().String(), "Only an admin can always allow it")
	assert.Contains(t, c.admin.get("/approvals?view=decided&company="+c.id).requireOK().String(), "Always allow any arguments")
}

// runInboxSteps requires that b is signed in as an approver of c, and that caller's notes.create_note requires approval.
func runInboxSteps(b *browser, c *company, caller agent) {
	requestApproval := func(arguments string) string {
		_, requestID := caller.invoke("notes.create_note", arguments).requirePendingApproval()
		return requestID
	}
	b.runStep("no card moves when a request arrives or another approver decides", func(t *testing.T, b *browser) {
		olderID, newerID := requestApproval(`{"title": "Batch 1"}`), requestApproval(`{"title": "Batch 2"}`)
		b.navigate("/?search=batch")
		getTop := func() string { return b.waitForValue(`document.getElementById(%q).offsetTop`, olderID) }
		expectedTop := getTop()
		c.postDecision(c.admin, "decline", newerID).requireOK()
		requestApproval(`{"title": "Batch 3", "password": "hunter2hunter2"}`)
		b.waitForText(".outcome", "Declined")
		b.waitForText("#new-requests", "1 new")
		assert.Equal(t, expectedTop, getTop())
	})

	b.runStep("a group is approved at once in a narrow viewport, except for a request with a warning", func(t *testing.T, b *browser) {
		b.runActions(chromedp.EmulateViewport(390, 800))
		b.clickElement(".segments a", "Similar")
		b.clickButton("Review 2")
		b.waitForText(".request-rows .callout", "masked arguments")
		b.clickElement("#select-all", "")
		b.waitForText("#bulk-bar", "2 selected")
		b.requireAccessible()
		b.clickButton("Approve selected")
		b.waitForText("#bulk-dialog", "Not included: 1 with warnings")
		b.clickButton("Approve 1 call")
		b.waitForText(".bulk-result", "1 decision recorded, 1 not applied")
		b.clickButton("Done")
		b.waitForValue(`document.querySelectorAll(".bulk-item").length === 1 || null`)
		b.clickElement(".bulk-item", "")
		b.clickButton("Decline selected")
		b.fillField("Reason for all", "Not now")
		b.clickButton("Decline 1 call")
		assert.Contains(t, b.waitForText(".bulk-result", "1 decision recorded"), "Rejected")
		b.runActions(chromedp.EmulateViewport(1280, 900))
	})
}
