package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestManifestManagesCompanyAndAgentPermissions(t *testing.T) {
	c := newCompany(t)
	const file = `company: {name: Renamed, description: Support tools}
agents:
  - {name: support, grants: [{permissionKey: "tools:use", scope: {toolName: get_note}}]}
  - name: plain
`
	c.requireValidManifest(file)
	assert.ElementsMatch(t, []string{"create agent support", "create agent plain", "update company Test company"}, listChanges(c.postManifest("apply", file, "")))
	c.admin.get(c.path).requireField("name", "Renamed").requireField("description", "Support tools").requireField("approvers", "members")
	const grantsPath = `members.#(name=="support").grants.#.scope.toolName`
	c.admin.get(c.path+"/members").requireField(grantsPath, `["get_note"]`)

	exported := c.exportManifest()
	assert.NotContains(t, exported, "Renamed")
	c.requireNoChanges(func() {
		for _, variant := range []string{file, exported, "agents: [{name: support}]", "company: {}"} {
			assert.Empty(t, listChanges(c.postManifest("apply", variant, "")), variant)
		}
		for _, invalid := range []string{"company: Renamed", "company: {title: Renamed}", `company: {name: ""}`, "agents: [{name: plain, grants: [{permissionKey: all}]}]"} {
			assert.Equal(t, http.StatusUnprocessableEntity, c.postManifest("apply", invalid, "").Status, invalid)
		}
	})
	target := c.server.createCompany(t)
	target.postManifest("apply", exported, "").requireOK()
	target.admin.get(target.path+"/members").requireField(grantsPath, `["get_note"]`)

	assert.Equal(t, []string{"update agent support"}, listChanges(c.postManifest("apply", "agents: [{name: support, grants: []}]", "")))
	c.admin.get(c.path+"/members").requireField(grantsPath, `[]`)
}

func TestManifestManagesNotificationChannels(t *testing.T) {
	c := newCompany(t)
	receiver, channelsPath := newFakeUpstream(t, nil), c.path+"/notification-channels"
	secretPath := "/api/secrets/" + c.admin.createResource(c.path+"/secrets", `{"name": "pager-url", "value": "%s/private-first"}`, receiver.URL)
	c.admin.createResource(c.path+"/secrets", `{"name": "token", "value": "private-token"}`)
	c.admin.createResource(channelsPath, `{"name": "typed", "kind": "slack", "url": "%s/private-typed", "topics": ["approval"]}`, receiver.URL)
	const file = "notificationChannels:\n  - {name: pager, kind: webhook, urlSecret: pager-url, topics: [approval]}\n"
	c.requireValidManifest(file)
	applied := c.postManifest("apply", file, `, "prune": true`)
	assert.Contains(t, listChanges(applied), "create notification channel pager")
	assert.Contains(t, applied.String(), "rotate-secret")
	assert.NotContains(t, applied.String(), "whsec_")
	channelPath := "/api/notification-channels/" + c.admin.get(channelsPath).requireField("#.name", `["pager","typed"]`).requireString("0.id")

	exported := c.newCLI().run(0, "export").requireOutput("urlSecret: pager-url", `omits the notification channel "typed"`).requireNoOutput("private-").stdout.String()
	c.requireNoChanges(func() {
		for _, variant := range []string{exported, "version: 1", file + "  - {name: typed, kind: slack, topics: [approval]}"} {
			assert.Empty(t, listChanges(c.postManifest("apply", variant, `, "prune": true`)), variant)
		}
		for _, replacement := range [][2]string{{"pager-url", "token"}, {"webhook", "slack"}, {"urlSecret: pager-url, ", ""}} {
			rejected := c.postManifest("apply", strings.Replace(file, replacement[0], replacement[1], 1), "").requireStatus(http.StatusUnprocessableEntity)
			assert.NotContains(t, rejected.String(), "private-")
		}
	})
	c.admin.delete(secretPath).requireStatus(http.StatusConflict)

	sendTestMessage := func(expectedPath string) {
		c.admin.post(channelPath+"/test", "").requireField("sent", "true")
		requests := receiver.listRequests()
		require.NotEmpty(t, requests)
		assert.Contains(t, fmt.Sprint(requests[len(requests)-1]), expectedPath)
	}
	sendTestMessage("/private-first")
	c.admin.post(secretPath+"/rotate", `{"value": "private-token"}`).requireOK()
	c.admin.post(channelPath+"/test", "").requireField("problem", "The channel's secret contains no valid URL")
	c.admin.post(secretPath+"/rotate", `{"value": "%s/private-second"}`, receiver.URL).requireOK()
	sendTestMessage("/private-second")
	c.admin.patch(channelPath, `{"url": "%s/private-third"}`, receiver.URL).requireOK().requireNoField("urlSecretId")
	sendTestMessage("/private-third")
	assert.Equal(t, []string{"update notification channel pager"}, listChanges(c.postManifest("apply", file, "")))
	sendTestMessage("/private-second")
	assert.Equal(t, []string{"delete notification channel pager"}, listChanges(c.postManifest("apply", "notificationChannels: []", `, "prune": true`)))
}
