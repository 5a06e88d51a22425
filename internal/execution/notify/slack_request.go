package notify

import (
	"context"
	"encoding/json/jsontext"
	"slices"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/slack"
)

// The action IDs of the buttons. The value of each is the hash of the arguments that the message shows.
const (
	approveActionID = "approve"
	declineActionID = "decline"
)

// maxNotes is the maximum length of RequestView.Notes in a message with buttons.
const maxNotes = 12

// Approvals reads and decides action requests for Slack apps.
type Approvals interface {
	// GetRequestView returns the current state of a request.
	GetRequestView(ctx context.Context, companyID, requestID ids.UUID) (RequestView, error)
	// ListAwaitedDeciders returns up to limit members whose decision a request awaits, named users first.
	ListAwaitedDeciders(ctx context.Context, companyID, requestID ids.UUID, limit int) ([]ids.UUID, error)
	// DecideInSlack approves or declines the arguments with argumentsHash. It returns an *apierror.Error if it records no decision.
	DecideInSlack(ctx context.Context, actor access.Actor, requestID ids.UUID, argumentsHash string, isApproval bool) error
}

// RequestView is the current state of an action request, and the content that an approver must read before deciding it.
type RequestView struct {
	Request                       // Status may also be approved or executing
	Arguments      jsontext.Value // set while the request is pending, unless LinkOnlyReason is set
	ArgumentsHash  string
	Notes          []string // the call's context and warnings
	LinkOnlyReason string   // why the content must not be shown in Slack
}

// FormatArguments returns the arguments as escaped Slack text, or the reason that a message cannot show the whole request.
func (v RequestView) FormatArguments() (text, linkOnlyReason string) {
	if v.LinkOnlyReason != "" {
		return "", v.LinkOnlyReason
	}
	arguments := v.Arguments.Clone()
	if arguments.Format(jsontext.WithIndent("  ")) != nil { // also decodes each unnecessary \u escape
		return "", "The arguments cannot be read."
	}
	isNoteTooLong := func(note string) bool {
		return len(slackEscapes.Replace(redact.EscapeInvisible(note, ""))) > maxSectionText-len(ellipsis)
	}
	switch text = slackEscapes.Replace(string(arguments)); {
	case len(text) > maxSectionText:
		return "", "The arguments are too long for Slack."
	case strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && redact.IsInvisible(r) }):
		return "", "The arguments contain invisible characters."
	case len(v.Notes) > maxNotes || slices.ContainsFunc(v.Notes, isNoteTooLong):
		return "", "The request's warnings are too long for Slack."
	}
	return text, ""
}

// buildDecisionBlocks returns the notes, arguments and buttons of a pending request, or only the reason that it has none.
func (v RequestView) buildDecisionBlocks() (blocks []slack.Block) {
	arguments, linkOnlyReason := v.FormatArguments()
	if linkOnlyReason != "" {
		return []slack.Block{newSectionBlock(linkOnlyReason + " Decide this request in Toolgate.")}
	}
	for _, note := range v.Notes {
		blocks = append(blocks, newSectionBlock(note))
	}
	blocks = append(blocks, slack.Block{Type: "section", Text: slack.Text{Type: "plain_text", Text: arguments, Emoji: new(false)}})
	for i := range blocks {
		blocks[i].Expand = true
	}
	newButton := func(label, style, actionID string) slack.Button {
		return slack.Button{Type: "button", Text: newPlainText(label, maxHeaderText), Style: style, Action: slack.Action{ActionID: actionID, Value: v.ArgumentsHash}}
	}
	return append(blocks, slack.Block{Type: "actions", Elements: []slack.Button{newButton("Approve", "primary", approveActionID), newButton("Decline", "danger", declineActionID)}})
}

// buildRequestMessage renders view instead of notification's event, so that a delayed notification never restores the buttons.
func (s *Service) buildRequestMessage(ctx context.Context, notification queuedNotification, view RequestView) (slack.Message, error) {
	notification.Event.Type, notification.Event.Request = EventResolved, &view.Request
	if view.Status == "pending" {
		notification.Event.Type = EventRequested
	}
	message, err := s.buildMessage(ctx, notification)
	rendered := message.toSlackMessage()
	if view.Status == "pending" && view.Call != nil {
		rendered.Blocks = slices.Insert(rendered.Blocks, len(rendered.Blocks)-1, view.buildDecisionBlocks()...) // the last block is the link
	}
	return rendered, err
}
