package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// slackScenario is a company with a Slack app, on two replicas.
type slackScenario struct {
	*company
	services    *server
	slack       *slackWorkspace
	caller      agent
	wiki        *fakeUpstream
	channelPath string
}

func TestSlackAppDecidesRequests(t *testing.T) {
	t.Parallel()
	slack, cluster := newSlackWorkspace(t), newCluster(t)
	first := cluster.startNode(t, "serve", "--slack-api-url", slack.URL+"/api")
	second := cluster.startNode(t, "serve", "--slack-api-url", slack.URL+"/api")
	s := &slackScenario{company: first.createCompany(t), services: cluster.services, slack: slack}
	setUpOffice(t, s.company)
	s.caller, s.wiki = s.createAgent(), newFakeUpstream(t, nil)
	s.connectHTTP("wiki", s.wiki, "")

	s.checkConfiguration()
	slack.waitUntilLocked("both replicas are connected", func() bool { return len(slack.sockets) == 2 })
	s.checkQuorum()
	s.checkReconnection()
	s.checkLinkOnlyRequests()
	s.checkWarnings()
	s.checkPersonalCall()
	s.checkBrokenTokens()

	for _, text := range []string{
		s.admin.get(s.path + "/notification-channels").String(), s.queryAudit(s.admin, "limit=100").requireOK().String(), s.exportManifest(), first.getWarningLogs(), second.getWarningLogs(),
	} {
		assert.NotContains(t, text, "token-value")
	}
	s.admin.delete(s.channelPath).requireOK()
	slack.waitUntilLocked("the sockets are closed", func() bool { return len(slack.sockets) == 0 })
}

func (s *slackScenario) getEmail(member user) string {
	return s.admin.get(s.path + "/members").requireOK().requireString(`members.#(userId=="` + member.id + `").email`)
}

func (s *slackScenario) requestApproval(body string) (invocationID, requestID string, message slackPost) {
	invocationID, requestID = s.caller.invoke("wiki.write", s.wiki.formatWrite(body)).requirePendingApproval()
	return invocationID, requestID, s.waitForStoredMessage(slackChannelID, requestID)
}

// waitForStoredMessage returns a request's message once Toolgate has stored its timestamp, and so accepts a click on it.
func (s *slackScenario) waitForStoredMessage(conversationID, requestID string) slackPost {
	message := s.slack.waitForMessage(conversationID, requestID)
	waitUntil(s.t, "no notification is pending", func() bool {
		return s.admin.get(s.channelPath+"/notifications?status=pending").requireOK().getField("notifications.#").Int() == 0
	})
	return message
}

func (s *slackScenario) checkConfiguration() {
	t, cli := s.t, s.newCLI().withEnv("BOT="+slackBotToken, "APP="+slackAppToken)
	cli.run(0, "notifications", "slack-manifest").requireOutput(`"socket_mode_enabled": true`, "users:read.email")
	assert.Contains(t, s.getPage("/notifications"), "socket_mode_enabled")
	const body = `{"name": "invalid", "kind": "slack_app", "slackChannel": "C1", "botToken": %q, "appToken": %q}`
	s.admin.post(s.path+"/notification-channels", body, slackAppToken, slackBotToken).requireStatus(http.StatusBadRequest)
	toolsAdmin := s.createUser("operator")
	s.setPermissions(toolsAdmin.memberID, `{"permissionKey": "tools:admin"}`)
	toolsAdmin.post(s.path+"/notification-channels", body, slackBotToken, slackAppToken).requireStatus(http.StatusForbidden)

	cli.run(0, "notifications", "add-slack-app", "approvers", "--slack-channel", "C0MISSING", "--topics", "approval", "--bot-token-env", "BOT", "--app-token-env", "APP")
	cli.run(1, "notifications", "test", "approvers").requireOutput("channel_not_found")
	channels := s.admin.get(s.path + "/notification-channels")
	s.admin.delete("/api/secrets/" + channels.requireString("0.botTokenSecretId")).requireStatus(http.StatusConflict)
	s.channelPath = "/api/notification-channels/" + channels.requireString("0.id")

	file := s.exportManifest()
	assert.Contains(t, file, "botTokenSecret: ")
	file = strings.Replace(file, "C0MISSING", slackChannelID, 1)

	s.admin.submitForm("/notifications?company="+s.id, "kind", "slack_app", "name", "console", "slackChannel", slackChannelID,
		"botToken", slackBotToken, "appToken", slackAppToken, "topics:list", "approval").requireSubmitted()
	s.admin.get(s.path+"/notification-channels").requireField("#.name", `["approvers","console"]`)
	s.postManifest("apply", file, `, "prune": true`).requireOK()
	s.admin.get(s.path+"/notification-channels").requireField("#.name", `["approvers"]`)
	s.admin.post(s.channelPath+"/test", "").requireField("sent", "true")
	s.postManifest("plan", strings.Replace(file, "name: approvers", "name: copy", 1), "").requireOK().requireField("changes.#", "1")
}

func (s *slackScenario) checkQuorum() {
	t, slack := s.t, s.slack
	named, grouped, outsider, viewer := s.createUser("operator"), s.createUser("caller"), s.createUser("operator"), s.createUser("viewer")
	policyID := s.createQuorumPolicy(`"requiredApprovals": 2, "approverUserIds": [%q], "approverGroupIds": [%q]`, named.id, s.createGroup("Approvers", grouped, viewer, s.createUser("operator")))
	addUser := func(member user) string {
		return slack.addUser(strings.ToLower(s.getEmail(member)), `"is_email_confirmed": true`)
	}
	namedID, groupedID, outsiderID, viewerID := addUser(named), addUser(grouped), addUser(outsider), addUser(viewer)
	slack.runLocked(func() { slack.rateLimitedCount = 1 })
	invocationID, requestID, message := s.requestApproval(`{"text": "<!channel> <https://example.com|link> *bold*", "count": 12345678901234567890}`)
	directMessage := slack.waitForMessage("D"+groupedID, requestID)
	require.True(t, message.hasButtons(), message.blocks)
	assert.Contains(t, gjson.Get(message.blocks, `#(text.type=="plain_text")#.text.text`).Raw, "&lt;!channel&gt; &lt;https://example.com|link&gt; *bold*")
	assert.Contains(t, message.blocks, "12345678901234567890")
	assert.NotContains(t, message.text+gjson.Get(message.blocks, `#(text.type=="mrkdwn")#`).Raw, "bold")

	email := s.getEmail(named)
	for fields, expected := range map[string]string{
		`"is_restricted": true`: "full member", `"is_ultra_restricted": true`: "full member", `"is_bot": true`: "full member", `"deleted": true`: "full member",
		`"is_stranger": true`: "full member", `"team_id": "T0OTHER"`: "full member", `"is_email_confirmed": false`: "No active Toolgate member",
	} {
		assert.Contains(t, slack.clickButton(slack.addUser(email, fields), message, "Approve"), expected, fields)
	}
	assert.Contains(t, slack.clickButton(slack.addUser("unknown@example.com", `"deleted": false`), message, "Decline"), "No active Toolgate member")
	assert.Contains(t, slack.clickButton(outsiderID, message, "Decline"), "you are not one of them")
	assert.Contains(t, slack.clickButton(addUser(s.createUser("caller")), message, "Approve"), "Nothing was changed")
	assert.Contains(t, slack.clickButton(viewerID, message, "Approve"), "read-only")
	invitee := s.createUser("operator")
	s.services.execSQL(t, `UPDATE users SET invited_until = now() - interval '1 day' WHERE id = $1`, invitee.id)
	assert.Contains(t, slack.clickButton(addUser(invitee), message, "Approve"), "invitation expired")
	copied := message
	copied.timestamp = "1600000000.000001"
	assert.Contains(t, slack.clickButton(namedID, copied, "Approve"), "no longer linked")

	assert.Contains(t, slack.clickButton(namedID, message, "Approve"), "was recorded")
	assert.Contains(t, slack.clickButton(namedID, message, "Approve"), "already approved")
	assert.True(t, slack.waitForMessage(slackChannelID, requestID, "Approved by").hasButtons())
	assert.Empty(t, s.wiki.listRequests())
	runConcurrently(4, func(int) string { return slack.clickButton(groupedID, directMessage, "Approve") })
	s.caller.waitForSingleResult(invocationID)
	for _, conversationID := range []string{slackChannelID, "D" + namedID, "D" + groupedID} {
		updated := slack.waitForMessage(conversationID, requestID, "approved, and ran")
		assert.False(t, updated.hasButtons())
		assert.NotContains(t, updated.blocks, "bold")
	}
	assert.Contains(t, slack.clickButton(groupedID, message, "Decline"), "already approved")
	assert.Len(t, s.wiki.listRequests(), 1)
	slack.runLocked(func() {
		assert.False(t, slices.ContainsFunc(slack.messages, func(p slackPost) bool { return p.conversationID == "D"+outsiderID || p.conversationID == "D"+viewerID }))
	})
	events := s.queryAudit(s.admin, "limit=100").requireOK().getField(`events.#(action=="tool_gateway.approval_granted")#`)
	assert.Equal(t, fmt.Sprintf(`[[%q,"slack",%q,%q]]`, grouped.id, groupedID, gjson.Get(message.blocks, `#(type=="actions").elements.0.value`).Str),
		events.Get("#.[actorId,details.origin.type,details.origin.slackUserId,details.argumentsHash]").Raw)

	s.admin.patch(s.toolsPath+"/policies/"+policyID, `{"config": {"approverUserIds": [%q], "escalateAfterSeconds": 1, "escalationUserIds": [%q]}}`, named.id, outsider.id).requireOK()
	_, requestID, _ = s.requestApproval(`"escalated"`)
	assert.Contains(t, slack.clickButton(outsiderID, s.waitForStoredMessage("D"+outsiderID, requestID), "Decline"), "You declined")

	s.admin.patch(s.toolsPath+"/policies/"+policyID, `{"config": {"requiredApprovals": 2, "approverUserIds": [%q, %q]}}`, named.id, grouped.id).requireOK()
	_, requestID, message = s.requestApproval(`"before the edit"`)
	s.approveWithEdit(named.client, requestID, s.wiki.formatWrite(`"after the edit"`)).requireOK()
	assert.Contains(t, slack.clickButton(groupedID, message, "Approve"), "have been edited")
	assert.False(t, slack.waitForMessage(slackChannelID, requestID, "edited the arguments").hasButtons())
	s.admin.delete(s.toolsPath + "/policies/" + policyID).requireOK()
}

func (s *slackScenario) checkReconnection() {
	t, slack := s.t, s.slack
	policyID := s.createApprovalPolicy("wiki.write")
	userID := slack.addUser(s.getEmail(s.createUser("operator")), `"deleted": false`)
	var expectedCount int
	slack.runLocked(func() {
		expectedCount = slack.openedCount + 2
		assert.NoError(t, slack.sockets[0].Write(t.Context(), websocket.MessageText, []byte(`{"type": "disconnect", "reason": "refresh_requested"}`)))
		_ = slack.sockets[1].CloseNow()
	})
	slack.waitUntilLocked("both sockets were replaced", func() bool { return slack.openedCount >= expectedCount && len(slack.sockets) == 2 })

	invocationID, requestID, message := s.requestApproval(`"declined"`)
	assert.Contains(t, slack.clickButton(userID, message, "Decline"), "You declined")
	assert.Contains(t, slack.clickButton(userID, message, "Approve"), "already declined")
	s.caller.waitForSingleResult(invocationID)
	assert.False(t, slack.waitForMessage(slackChannelID, requestID, "Declined by").hasButtons())
	assert.Equal(t, "slack", s.queryAudit(s.admin, "limit=100").getField(`events.#(action=="tool_gateway.approval_declined").details.origin.type`).Str)

	s.admin.patch(s.toolsPath+"/policies/"+policyID, `{"config": {"expiresInSeconds": 1}}`).requireOK()
	_, requestID, _ = s.requestApproval(`"expired"`)
	assert.False(t, slack.waitForMessage(slackChannelID, requestID, "expired without a decision").hasButtons())
	s.admin.patch(s.toolsPath+"/policies/"+policyID, `{"config": {"expiresInSeconds": 3600}}`).requireOK()
}

func (s *slackScenario) checkLinkOnlyRequests() {
	for body, reason := range map[string]string{
		`{"text": "marker ` + strings.Repeat("< ", 700) + `"}`: "too long",
		`{"text": "marker", "password": "hunter2hunter2"}`:     "possible secret",
		`{"text": "marker \u202e"}`:                            "invisible characters",
	} {
		_, _, message := s.requestApproval(body)
		assert.Contains(s.t, message.blocks, reason)
		assert.NotContains(s.t, message.blocks, "marker")
		assert.False(s.t, message.hasButtons())
	}
}

func (s *slackScenario) checkWarnings() {
	s.createPolicy("budget", `"selectors": {"toolName": "wiki.write"}, "config": {"amount": "args.body.amount", "limit": 5, "windowSeconds": 86400, "onExceeded": "require_approval"}`)
	_, _, message := s.requestApproval(`{"amount": 9}`)
	assert.Contains(s.t, message.blocks, "The amount 9 exceeds the budget")

	caller := s.createAgent()
	caller.readFileAndIssue()
	_, requestID := caller.invoke("mail.send_email", outsiderMail).requirePendingApproval()
	message = s.slack.waitForMessage(slackChannelID, requestID)
	assert.Contains(s.t, message.blocks, "outsider@evil.example first appeared in untrusted content, from tracker.get_issue")
	assert.True(s.t, message.hasButtons())
}

func (s *slackScenario) checkPersonalCall() {
	owner := s.createUser("operator")
	ownerID := s.slack.addUser(s.getEmail(owner), `"deleted": false`)
	connectionID := s.admin.createResource(s.toolsPath+"/connections", `{"name": "diary", "status": "active", "enabled": true,
		"transport": "rest_api", "credentialPolicy": "per_user", "config": {"allow": [%q]}}`, s.wiki.URL)
	owner.createResource("/api/tool-connections/"+connectionID+"/grants/installations",
		`{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`,
		owner.createResource(s.path+"/secrets", `{"name": "personal", "value": "personal-key"}`))
	s.createApprovalPolicy("diary.write")
	_, requestID := s.startRun(s.caller, owner.id).invoke("diary.write", s.wiki.formatWrite(`"diary entry"`)).requirePendingApproval()
	for _, conversationID := range []string{slackChannelID, "D" + ownerID} {
		message := s.slack.waitForMessage(conversationID, requestID, "personal identity")
		assert.NotContains(s.t, message.blocks, "diary")
		assert.False(s.t, message.hasButtons())
	}
}

func (s *slackScenario) checkBrokenTokens() {
	waitForProblem := func(expected string) {
		waitUntil(s.t, "appProblem is "+expected, func() bool {
			return s.admin.get(s.path+"/notification-channels").getField("0.appProblem").Str == expected
		})
	}
	s.admin.patch(s.channelPath, `{"appToken": "xapp-revoked-token-value"}`).requireOK()
	waitForProblem("Slack returned invalid_auth for apps.connections.open")
	assert.Contains(s.t, s.getPage("/overview"), "The Slack app does not work")
	s.admin.patch(s.channelPath, `{"botToken": "xoxb-revoked-token-value"}`).requireOK()
	s.admin.post(s.channelPath+"/test", "").requireField("sent", "false")
	waitForProblem("Slack returned invalid_auth for auth.test")
	s.newCLI().withEnv("BOT="+slackBotToken, "APP="+slackAppToken).run(0, "notifications", "set", "approvers", "--bot-token-env", "BOT", "--app-token-env", "APP")
	waitForProblem("")
}
