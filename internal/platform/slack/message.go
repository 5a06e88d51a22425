package slack

import (
	"net/url"

	"toolgate/internal/platform/jsonapi"
)

// Message is a Block Kit message. Slack interprets mentions and formatting in Text and in mrkdwn blocks,
// so those must contain only trusted text.
type Message struct {
	Text        string  `json:"text"`
	Blocks      []Block `json:"blocks"`
	UnfurlLinks bool    `json:"unfurl_links"`
	UnfurlMedia bool    `json:"unfurl_media"`
}

// Block is a header, section or actions block.
type Block struct {
	Type     string   `json:"type"`
	Text     Text     `json:"text,omitzero"`
	Fields   []Text   `json:"fields,omitempty"`
	Expand   bool     `json:"expand,omitzero"` // prevents Slack from collapsing a long section
	Elements []Button `json:"elements,omitempty"`
}

// Text is a plain_text or mrkdwn object.
type Text struct {
	Type     string `json:"type"`
	Text     string `json:"text"`
	Emoji    *bool  `json:"emoji,omitzero"`
	Verbatim bool   `json:"verbatim,omitzero"`
}

// Button is an element of an actions block.
type Button struct {
	Type  string `json:"type"`
	Text  Text   `json:"text"`
	Style string `json:"style"`
	Action
}

// Action is the data that a button returns in a Click.
type Action struct {
	ActionID string `json:"action_id"`
	Value    string `json:"value"`
}

func (m Message) toForm(recipient string) url.Values {
	return url.Values{
		"channel": {recipient}, "text": {m.Text}, "blocks": {string(jsonapi.MustMarshal(m.Blocks))},
		"unfurl_links": {"false"}, "unfurl_media": {"false"},
	}
}
