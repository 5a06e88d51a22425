package e2e

import (
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/tidwall/gjson"
)

func TestNotificationRetrySkipsObsoleteAndDismissedEntries(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	var status atomic.Int32
	receiver := newFakeUpstream(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(int(status.Load())) })
	channelPath, created := c.createChannel("webhook", receiver.URL)
	waitForStatuses := func(expected string) {
		t.Helper()
		waitUntil(t, "no notification is pending", func() bool {
			return c.admin.get(channelPath+"/notifications?status=pending").requireOK().getField("notifications.#").Int() == 0
		})
		c.admin.get(channelPath+"/notifications").requireField("notifications.#.status|@reverse", expected)
	}

	status.Store(http.StatusBadRequest)
	approvedID, approvedRequestID := caller.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	_, pendingRequestID := caller.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	waitForStatuses(`["failed","failed"]`)
	status.Store(http.StatusOK)
	c.postDecision(c.admin, "approve", approvedRequestID).requireOK()
	caller.waitForResult(approvedID)
	waitForStatuses(`["failed","failed","sent"]`)

	c.admin.post(channelPath+"/retry", "").requireOK()
	waitForStatuses(`["skipped","sent","sent"]`)
	assert.Equal(t, pendingRequestID, gjson.Get(receiver.listRequests()[3].Body, "request.id").Str)
	assert.NotContains(t, c.getPage("/overview"), "were not sent")

	status.Store(http.StatusBadRequest)
	caller.invoke("wiki.write", wiki.formatWrite(`3`)).requirePendingApproval()
	waitForStatuses(`["skipped","sent","sent","failed"]`)
	assert.Contains(t, c.getPage("/overview"), "were not sent")
	assert.Contains(t, c.getPage("/notifications/"+created.requireString("id")), "Dismiss failures")
	c.newCLI().run(0, "notifications", "dismiss", created.requireString("name"))
	assert.NotContains(t, c.getPage("/overview"), "were not sent")
	c.admin.post(channelPath+"/retry", "").requireOK()
	waitForStatuses(`["skipped","sent","sent","dismissed"]`)
}

func TestNotificationRetrySkipsClearedAlert(t *testing.T) {
	c := newCompany(t)
	receiver := newFakeUpstream(t, respondWithJSON(http.StatusBadRequest, `{}`))
	channelPath, _ := c.createChannel("webhook", receiver.URL)
	c.admin.patch(channelPath, `{"topics": ["attention"]}`).requireOK()
	const withoutIdentity = `{"name": %q, "transport": "rest_api", "status": "active", "enabled": true, "credentialPolicy": "per_user", "config": {"allow": [%q]}}`
	clearedConnectionID := c.admin.createResource(c.toolsPath+"/connections", withoutIdentity, "cleared", receiver.URL)
	c.admin.createResource(c.toolsPath+"/connections", withoutIdentity, "current", receiver.URL)
	countRows := func(query string) (rowCount int) {
		assert.NoError(t, c.server.openLedger(t).QueryRow(t.Context(), query+` channel_id IN (SELECT id FROM notification_channels WHERE company_id = $1)`, c.id).Scan(&rowCount))
		return rowCount
	}
	triggerSchedule(t, c.server, "attention")
	waitUntil(t, "both alerts failed", func() bool { return countRows(`SELECT count(*) FROM notifications WHERE status = 'failed' AND`) == 2 })
	c.admin.delete("/api/tool-connections/" + clearedConnectionID).requireOK()
	triggerSchedule(t, c.server, "attention")
	waitUntil(t, "one alert cleared", func() bool { return countRows(`SELECT count(*) FROM sent_alerts WHERE`) == 1 })

	c.admin.post(channelPath+"/retry", "").requireOK()
	c.admin.get(channelPath+"/notifications?status=skipped").requireOK().requireField("notifications.#.path", `["/apps/`+clearedConnectionID+`"]`)
	receiver.waitForRequests(t, 3)
}
