package e2e

import (
	"crypto/rand"
	"net/http"
	"slices"
	"strings"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"go.temporal.io/api/enums/v1"
)

// createChannel creates a notification channel with the topic "approval", and returns its API path and the response.
func (c *company) createChannel(kind, url string) (path string, created apiResponse) {
	c.t.Helper()
	created = c.admin.post(c.path+"/notification-channels", `{"name": %q, "kind": %q, "url": %q, "topics": ["approval"]}`, rand.Text(), kind, url).
		requireStatus(http.StatusCreated)
	return "/api/notification-channels/" + created.requireString("id"), created
}

func listNotificationTypes(receiver *fakeUpstream) (types []string) {
	for _, request := range receiver.listRequests() {
		types = append(types, gjson.Get(request.Body, "type").Str)
	}
	return types
}

func TestWebhookChannelReceivesApprovalEventsInOrder(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createQuorumPolicy(`"requiredApprovals": 2`)
	receiver := newFakeUpstream(t, sequenceHandlers(respondWithJSON(500, `{}`), dropConnection, respondWithJSON(204, ``)))
	channelPath, created := c.createChannel("webhook", receiver.URL+"/hook/url-secret")
	verifier, err := standardwebhooks.NewWebhook(created.requireString("secret"))
	require.NoError(t, err)

	allowedHistory := waitForCompletedHistory(t, c.server.dialTemporal(t), caller.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))
	assert.Empty(t, filterEvents(allowedHistory, enums.EVENT_TYPE_TIMER_STARTED))
	c.admin.get(channelPath+"/notifications").requireField("notifications", "[]")
	_, request := caller.invoke("wiki.write", wiki.formatWrite(`{"password": "hunter2hunter2"}`)).requirePendingApproval()
	receiver.waitForRequests(t, 1)
	_ = c.server.dialTemporal(t).TerminateWorkflow(t.Context(), "channel-"+created.requireString("id"), "", "test") // on a slow machine, the workflow may already have completed
	hash := c.approveWithEdit(c.admin, request, wiki.formatWrite(`{"password": "[REDACTED]", "page": 2}`)).requireOK().requireString("canonicalArgumentsHash")
	c.postDecisionWithFields(c.createUser("operator").client, "approve", request, `"argumentsHash": %q`, hash).requireOK()
	waitUntil(t, "all notifications were sent", func() bool {
		return c.admin.get(channelPath+"/notifications?status=sent").requireOK().getField("notifications.#").Int() == 3
	})

	assert.Equal(t, []string{"approval.requested", "approval.edited", "approval.resolved"}, slices.Compact(listNotificationTypes(receiver)))
	requests := receiver.listRequests()
	for _, notification := range requests {
		require.NoError(t, verifier.Verify([]byte(notification.Body), notification.Header))
		assert.Equal(t, c.server.URL+"/approvals/"+request, gjson.Get(notification.Body, "url").Str)
		assert.NotContains(t, notification.Body, "hunter2")
	}
	assert.Equal(t, requests[0].Header.Get("webhook-id"), requests[2].Header.Get("webhook-id"))
	assert.Equal(t, `["executed",true,2]`, gjson.Get(requests[len(requests)-1].Body, "[request.status,request.call.edited,request.call.approvedByUserIds.#]").Raw)
	for _, response := range []apiResponse{c.admin.get(c.path + "/notification-channels").requireOK(), c.queryAudit(c.admin, "").requireOK()} {
		assert.NotContains(t, response.String(), "url-secret")
		assert.NotContains(t, response.String(), created.requireString("secret"))
	}
}

func TestSlackMessagesEscapeAgentText(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.admin.patch("/api/agents/"+caller.id, `{"name": "agents-own <!channel> @here <@U123> <https://example.com|click> *bold* <😀&"}`).requireOK()
	c.createApprovalPolicy("wiki.write")
	slack := newFakeSlack(t, sequenceHandlers(respondAsSlack(http.StatusTooManyRequests, "rate_limited"), respondAsSlack(http.StatusOK, "ok")))
	channelPath, created := c.createChannel("slack", slack.URL)
	created.requireNoField("secret")

	text := `"agents-own <!channel> @here <@U123> <https://example.com|click> *bold* \u202e ` + strings.Repeat("<😀&", 150) + `"`
	_, request := caller.invoke("wiki.write", wiki.formatWrite("["+strings.Repeat(text+",", 20)+"1]")).requirePendingApproval()
	c.postDecision(c.admin, "decline", request).requireOK()
	waitUntil(t, "both notifications were attempted", func() bool {
		return c.admin.get(channelPath+"/notifications?status=pending").getField("notifications.#").Int() == 0
	})
	c.admin.get(channelPath+"/notifications").requireField("notifications.#.status", `["sent","sent"]`).requireField("notifications.#.attempts", "[1,2]")

	for _, notification := range slack.listRequests() {
		mrkdwnText, controls := parseSlackMessage(notification.Body)
		assert.Contains(t, notification.Body, "agents-own &lt;!channel&gt;")
		assert.NotContains(t, notification.Body, "\u202e")
		assert.NotContains(t, mrkdwnText, "agents-own")
		assert.Equal(t, []string{"<" + c.server.URL + "/approvals/" + request + "|Open in Toolgate>"},
			slices.DeleteFunc(controls, func(control string) bool { return strings.HasPrefix(control, "<!date^") }))
	}
}

func TestChannelFailuresAreReportedAndRetryable(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	archivedReceiver, activeReceiver := newFakeSlack(t, respondAsSlack(http.StatusGone, "channel_is_archived")), newFakeSlack(t, respondAsSlack(http.StatusOK, "ok"))
	created := c.newCLI().withStdin(archivedReceiver.URL).run(0, "notifications", "add", "team", "--slack", "--topics", "approval", "--json").parseJSON()
	c.newCLI().run(1, "notifications", "test", "team").requireOutput("channel_is_archived")

	caller.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	listChannels := func() apiResponse { return c.admin.get(c.path + "/notification-channels").requireOK() }
	waitUntil(t, "the notification failed", func() bool { return listChannels().getField("0.failedCount").Int() == 1 })
	listChannels().requireField("0.enabled", "false").requireField("0.problem", "Slack returned HTTP 410 channel_is_archived")
	for _, command := range [][]string{{"notifications", "list"}, {"notifications", "log", "team"}, {"status"}} {
		c.newCLI().run(0, command...).requireOutput("channel_is_archived")
	}
	c.admin.post("/api/notification-channels/"+created.requireString("id")+"/retry", "").requireStatus(http.StatusConflict)

	c.newCLI().withStdin(activeReceiver.URL).run(0, "notifications", "set", "team", "--enabled", "--url-file", "-")
	c.newCLI().run(0, "notifications", "retry", "team")
	activeReceiver.waitForRequests(t, 1)
	assert.Contains(t, activeReceiver.listRequests()[0].Body, "wiki.write")
	c.newCLI().run(0, "notifications", "remove", "team")
	listChannels().requireField("#", "0")
}

func TestAlertsAreSentOnceWithoutPersonalData(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(dropConnection)
	receiver := newFakeUpstream(t, nil)
	channelPath, _ := c.createChannel("webhook", receiver.URL)
	c.admin.patch(channelPath, `{"topics": ["approval", "attention"]}`).requireOK()
	waitForAlert := func(count int) gjson.Result {
		t.Helper()
		triggerSchedule(t, c.server, "attention")
		receiver.waitForRequests(t, count)
		return gjson.Parse(receiver.listRequests()[count-1].Body)
	}

	for count := 1; count <= 2; count++ {
		id := caller.invoke("wiki.write", wiki.formatWrite(strings.Repeat("1", count))).requireAccepted("allow")
		caller.waitForResult(id)
		assert.Equal(t, `["outcome_unknown",["`+id+`"]]`, waitForAlert(count).Get("[concern.reason,concern.subjectIds]").Raw)
	}
	g := c.createGateway(c.admin.get(c.toolsPath+"/profiles").requireString("profiles.0.id"), "")
	c.server.execSQL(t, `UPDATE tokens SET created_at = now() - interval '80 days', expires_at = now() + interval '3 days' WHERE id = $1`, g.tokenID)
	assert.Equal(t, `["token_expiring",["`+g.tokenID+`"]]`, waitForAlert(3).Get("[concern.reason,concern.subjectIds]").Raw)
	c.admin.get(c.toolsPath+"/apps/attention").requireField("expiringTokens.0.id", g.tokenID)

	owner := c.createUser("operator")
	mailConnectionID := c.admin.createResource(c.toolsPath+"/connections", `{"name": "mail", "transport": "rest_api", "status": "active", "enabled": true,
		"credentialPolicy": "per_user", "config": {"allow": [%q]}}`, wiki.URL)
	assert.Equal(t, "missing_credential", waitForAlert(4).Get("concern.reason").Str)
	owner.createResource("/api/tool-connections/"+mailConnectionID+"/grants/installations",
		`{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`,
		owner.createResource(c.path+"/secrets", `{"name": "mine", "value": "my-own-key"}`))
	c.createApprovalPolicy("mail.write")
	id, request := caller.invokeInReply(c.sendMessage("direct", caller, owner), "mail.write", wiki.formatWrite(`"dear diary"`)).requirePendingApproval()
	c.postDecision(owner.client, "approve", request).requireOK()
	caller.waitForResult(id)
	waitForAlert(7)
	assert.Equal(t, []string{"approval.requested", "approval.resolved", "attention.needed"}, listNotificationTypes(receiver)[4:])
	for _, notification := range receiver.listRequests()[4:] {
		assert.NotRegexp(t, strings.Join([]string{"diary", "mail", mailConnectionID, id, owner.id, caller.id}, "|"), notification.Body)
	}
}

func TestCLIEditsAndApprovesQuorumRequest(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createQuorumPolicy(`"requiredApprovals": 2`)
	secondApproverCLI := c.newCLI().withEnv("TOOLGATE_URL="+c.server.URL, "TOOLGATE_KEY="+c.createUser("operator").Key)
	id, request := caller.invoke("wiki.write", wiki.formatWrite(`{"amount": 900, "password": "hunter2hunter2"}`)).requirePendingApproval()

	c.newCLI().run(0, "approvals", "edit", request, `body:={"amount": 90, "password": "[REDACTED]"}`).requireOutput("1 more approval")
	secondApproverCLI.start("approvals", "approve", request).waitForOutput("edited since", 1)
	hash := c.getActionRequest(c.admin, request).requireString("request.canonicalArgumentsHash")
	secondApproverCLI.run(0, "approvals", "show", request).requireOutput("body.amount: 900 → 90", hash)
	secondApproverCLI.run(0, "approvals", "approve", request, "--hash", hash).requireOutput("it ran")
	caller.waitForResult(id).requireField("edited.arguments.body.amount", "90")
	assert.JSONEq(t, `{"amount": 90, "password": "hunter2hunter2"}`, wiki.listRequests()[0].Body)
}
