package e2e

import (
	"net/http"
	"slices"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
)

// runTeamPageSteps opens the pages for groups, clients, labels, budgets, the inbox, calls and a Slack app as each role, at two widths.
func runTeamPageSteps(b *browser, c *company) {
	office := setUpOffice(b.t, c)
	caller, member := c.createAgent(), c.createUser("caller")
	groupID := c.createGroup("Engineering", member)
	budgetID := c.createPolicy("budget", `"selectors": {"toolName": "get_issue"}, "config": {"amount": "1", "limit": 5, "windowSeconds": 86400}`)
	caller.readFileAndIssue()
	caller.invoke("mail.send_email", outsiderMail).requirePendingApproval()
	g := c.createGateway(office.profileID, `, "authConfig": {"signIn": {"allowedUserIds": [%q]}}`, member.id)
	editor := g.registerOAuthClient("Editor", editorRedirectURI)
	editor.withTokens(editor.signIn(member)).callTool("files__read_file", `{}`)
	channelID := c.admin.createResource(c.path+"/notification-channels",
		`{"name": "Approvers", "kind": "slack_app", "enabled": false, "slackChannel": "C1", "botToken": %q, "appToken": %q}`, slackBotToken, slackAppToken)

	callerPaths := []string{"/approvals?view=table", "/approvals?view=similar", "/clients", "/my-calls"}
	memberPaths := slices.Concat(callerPaths, []string{"/groups", "/groups/" + groupID, "/policies/" + budgetID})
	adminPaths := slices.Concat(memberPaths, []string{"/data-flow", "/audit/calls", "/notifications/" + channelID})
	for role, paths := range map[string][]string{"admin": adminPaths, "operator": memberPaths, "viewer": memberPaths, "caller": callerPaths} {
		b.runStep("the team's pages are accessible to the role "+role, func(t *testing.T, b *browser) {
			reader := member
			if role != "caller" {
				reader = c.createUser(role)
			}
			b.navigate("about:blank") // stops the previous user's poll, which could reload the page during the sign-in
			b.navigate(reader.post("/api/sign-in-links", "").requireString("url"))
			b.waitForText("h1", "You are signed in")
			for _, path := range adminPaths {
				status := reader.get(path).Status
				if !slices.Contains(paths, path) {
					assert.Equal(t, http.StatusForbidden, status, path)
				} else if assert.Equal(t, http.StatusOK, status, path) {
					b.navigate(path)
					for _, width := range []int64{1280, 390} {
						b.runActions(chromedp.EmulateViewport(width, 800))
						b.requireAccessible()
					}
				}
			}
		})
	}
}
