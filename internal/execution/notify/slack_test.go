package notify

import (
	"encoding/json/jsontext"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/slack"
)

func TestFormatArgumentsShowsWholeRequestOrNothing(t *testing.T) {
	text, reason := RequestView{Arguments: jsontext.Value(`{"sql":"\u0064rop <a>\n","amount":1.50}`)}.FormatArguments()
	assert.Equal(t, "{\n  \"sql\": \"drop &lt;a&gt;\\n\",\n  \"amount\": 1.50\n}", text)
	assert.Empty(t, reason)

	for name, view := range map[string]RequestView{
		"too long after escaping": {Arguments: jsontext.Value(`"` + strings.Repeat("&", 600) + `"`)},
		"invisible character":     {Arguments: jsontext.Value(`{"a\u200b": 1}`)},
		"long note":               {Arguments: jsontext.Value(`{}`), Notes: []string{strings.Repeat("a", maxSectionText)}},
		"too many notes":          {Arguments: jsontext.Value(`{}`), Notes: slices.Repeat([]string{"a"}, maxNotes+1)},
		"LinkOnlyReason":          {Arguments: jsontext.Value(`{}`), LinkOnlyReason: "personal"},
	} {
		text, reason := view.FormatArguments()
		assert.Empty(t, text, name)
		assert.NotEmpty(t, reason, name)
	}
}

func TestOnlyOldestListenersOpenSockets(t *testing.T) {
	f := newFixture(t)
	f.SlackAPIURL = slack.DefaultAPIURL
	var channel Channel
	for _, name := range []string{"first", "second"} {
		var err error
		channel, err = f.CreateChannel(t.Context(), f.owner, NewChannel{
			ChannelFields: ChannelFields{Name: name, Topics: []string{"approval"}, Enabled: true, SlackSettings: SlackSettings{SlackChannel: "C1"}},
			Kind:          SlackAppKind, SlackTokens: SlackTokens{BotToken: "xoxb-1", AppToken: "xapp-1"},
		})
		require.NoError(t, err)
	}
	countApps := func(l *slackListener) int {
		apps, err := l.loadAssignedApps(t.Context())
		require.NoError(t, err)
		f.execSQL(`UPDATE slack_listeners SET expires_at = now() + interval '1 hour'`)
		return len(apps)
	}
	listeners := make([]*slackListener, maxListeners+1)
	var appCounts []int
	for i := range listeners {
		listeners[i] = &slackListener{Service: f.Service}
		appCounts = append(appCounts, countApps(listeners[i]))
	}
	assert.Equal(t, []int{1, 1, 1, 0}, appCounts, "channels with one token must share a socket")
	f.execSQL(`UPDATE slack_listeners SET expires_at = now() - interval '1 second' WHERE id = $1`, listeners[0].id)
	assert.Equal(t, 1, countApps(listeners[maxListeners]))

	listeners[1].storeSocketStatus(t.Context(), []ids.UUID{channel.ID}, &slack.Error{Message: "invalid_auth"})
	alerts, err := f.ListSlackAppAlerts(t.Context(), f.owner.CompanyID)
	require.NoError(t, err)
	require.Len(t, alerts, 1)
	assert.Contains(t, alerts[0].Message, "invalid_auth")
}
