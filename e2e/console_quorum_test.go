package e2e

import (
	"net/http"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConsoleEditsQuorumRequestAndShowsChannelFailure(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	firstApprover, secondApprover := c.createUser("admin"), c.createUser("operator")
	firstApprover.submitForm("/policies", "name", "Two people", "policyType", "require_approval", "config.requiredApprovals:json", "2",
		"config.approverUserIds:list", firstApprover.id, "config.approverUserIds:list", secondApprover.id).requireSubmitted()
	form := firstApprover.get("/policies/" + c.admin.get(c.toolsPath+"/policies").requireString("policies.0.id")).requireOK().String()
	assert.Contains(t, form, `name="config.approverUserIds:list" value="`+secondApprover.id+`" checked`)
	firstApprover.submitForm("/notifications", "name", htmlPayload, "kind", "slack", "url",
		newFakeSlack(t, respondAsSlack(http.StatusNotFound, "no_service")).URL, "topics:list", "approval").requireSubmitted()

	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`{"amount": 900}`)).requirePendingApproval()
	requestPath := "/approvals/" + requestID
	getArgumentsHash := func() string {
		match := regexp.MustCompile(`name="argumentsHash" value="([^"]+)"`).FindStringSubmatch(secondApprover.get(requestPath).requireOK().String())
		require.NotNil(t, match)
		return match[1]
	}
	staleHash := getArgumentsHash()
	editedPage := firstApprover.submitForm(requestPath+"/approve", "argumentsHash", staleHash, "arguments:json",
		wiki.formatWrite(`{"amount": 90, "note": "`+htmlPayload+`"}`)).requireOK().String()
	assert.Regexp(t, `(?s)Edited by.*<del><bdi>900.*<ins><bdi>90.*1 approval.*You have approved`, editedPage)
	assert.NotContains(t, editedPage, "<img src=x")
	secondApprover.submitForm(requestPath+"/approve", "argumentsHash", staleHash).requireStatus(http.StatusConflict)
	secondApprover.submitForm(requestPath+"/approve", "argumentsHash", getArgumentsHash()).requireOK()
	caller.waitForResult(id).requireField("edited.arguments.body.amount", "90")
	assert.Contains(t, secondApprover.get(requestPath).requireOK().String(), "Approved and run")

	listChannels := func() apiResponse { return c.admin.get(c.path + "/notification-channels") }
	waitUntil(t, "all three notifications failed", func() bool { return listChannels().getField("0.failedCount").Int() == 3 })
	pages := crawlPages(firstApprover.client, c.id)
	for _, path := range []string{"/overview", "/notifications", "/notifications/" + listChannels().requireString("0.id")} {
		assert.Contains(t, pages[path], "Slack returned HTTP 404 no_service", path)
		assert.NotContains(t, pages[path], "<img src=x", path)
	}
	assert.Regexp(t, `(?s)Arguments edited.*<ins><bdi>90.*As edited`, pages["/invocations/"+id])
	firstApprover.submitForm("/notifications/"+listChannels().requireString("0.id"), "name", "Team", "url", "", "topics:list", "", "topics:list", "attention",
		"enabled:json", "false").requireSubmitted()
	listChannels().requireField("0.topics", `["attention"]`).requireField("0.enabled", "false")
}
