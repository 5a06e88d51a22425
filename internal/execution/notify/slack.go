package notify

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/slack"
)

// Slack's length limits, in characters. They are applied to bytes, which is conservative for any way of counting characters.
const (
	maxHeaderText  = 150
	maxSectionText = 3000
	maxFieldText   = 2000
)

const ellipsis = "…"

var slackEscapes = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;")

// newPlainText escapes text onto one line, and truncates it at a rune boundary to at most limit bytes.
func newPlainText(text string, limit int) slack.Text {
	var output strings.Builder
	for _, r := range redact.EscapeInvisible(text, "") {
		escaped := slackEscapes.Replace(string(r))
		if output.Len()+len(escaped) > limit-len(ellipsis) {
			output.WriteString(ellipsis)
			break
		}
		output.WriteString(escaped)
	}
	return slack.Text{Type: "plain_text", Text: output.String(), Emoji: new(false)}
}

func newSectionBlock(text string) slack.Block {
	return slack.Block{Type: "section", Text: newPlainText(text, maxSectionText)}
}

// toSlackMessage uses mrkdwn only for the console link, and plain_text for all text from users, agents and upstreams.
func (m Message) toSlackMessage() slack.Message {
	blocks := []slack.Block{{Type: "header", Text: newPlainText(m.Title, maxHeaderText)}}
	link := fmt.Sprintf("<%s|Open in Toolgate>", slackEscapes.Replace(m.URL))
	switch {
	case m.Alert != nil && m.Alert.ConnectionID != "":
		blocks = append(blocks, newSectionBlock(m.Names[m.Alert.ConnectionID]+": "+m.Alert.Message))
	case m.Alert != nil:
		blocks = append(blocks, newSectionBlock(m.Alert.Message))
	case m.Request != nil && m.Request.Call == nil:
		blocks = append(blocks, newSectionBlock("The call uses a personal identity, so only that user and admins can see it."))
	case m.Request != nil:
		blocks = append(blocks, m.buildCallSection(m.Request.Call))
	}
	if r := m.Request; r != nil && r.Status == "pending" {
		link += fmt.Sprintf(" · expires <!date^%d^{date_short_pretty} at {time}|%s>", r.ExpiresAt.Unix(), r.ExpiresAt.UTC().Format("2 Jan 15:04 UTC"))
	}
	return slack.Message{Text: m.Title, Blocks: append(blocks, slack.Block{Type: "section", Text: slack.Text{Type: "mrkdwn", Text: link, Verbatim: true}})}
}

func (m Message) buildCallSection(call *Call) slack.Block {
	section := slack.Block{Type: "section"}
	addField := func(label, value string) {
		if value != "" {
			section.Fields = append(section.Fields, newPlainText(label+": "+value, maxFieldText))
		}
	}
	addField("Tool", fmt.Sprintf("%s (%s)", call.Tool, call.RiskLevel))
	addField("Requested by", cmp.Or(m.Names[call.AgentID], "a client"))
	addField("For", m.Names[cmp.Or(call.UserID, call.TokenOwnerUserID)])
	if call.ApprovalsNeeded > 1 {
		addField("Approvals needed", fmt.Sprint(call.ApprovalsNeeded))
	}
	addField("Waiting for", m.joinNames(slices.Concat(call.AwaitedUserIDs, call.AwaitedGroupIDs)))
	addField("Approved by", m.joinNames(call.ApprovedByUserIDs))
	addField("Declined by", m.Names[call.DeclinedByUserID])
	if call.Edited {
		addField("Arguments", "edited by an approver")
	}
	if m.Request.Status == "failed" {
		addField("Error", call.ErrorCode)
	}
	return section
}

func (m Message) joinNames(userIDs []ids.UUID) string {
	names := make([]string, len(userIDs))
	for i, id := range userIDs {
		names[i] = m.Names[id]
	}
	return strings.Join(names, ", ")
}
