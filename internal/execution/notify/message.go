package notify

import (
	"context"
	"slices"
	"strings"
	"time"

	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
)

// Message is a webhook's request body. The Slack message is derived from it, so it exposes no additional data.
type Message struct {
	ID        ids.UUID            `json:"id"`
	Type      string              `json:"type"`
	CreatedAt time.Time           `json:"createdAt"`
	CompanyID ids.UUID            `json:"companyId"`
	Title     string              `json:"title"` // a constant; never contains user input
	URL       string              `json:"url"`   // of the related console page
	Request   *Request            `json:"request,omitzero"`
	Alert     *Alert              `json:"concern,omitzero"`
	Names     map[ids.UUID]string `json:"names"` // by ID, for the users, groups, agent and connection that Request or Alert refers to
}

// titlesByEvent is keyed by event type or, for EventResolved, by the request's status.
var titlesByEvent = map[string]string{
	EventRequested: "A call waits for approval",
	EventReminder:  "A call is still waiting for approval",
	EventEscalated: "A call is still waiting for approval, and was escalated to more approvers",
	EventEdited:    "A call was edited, and waits for approval again",
	EventAlert:     "Something needs attention",
	EventTest:      "This is a test of a Toolgate channel",
	"approved":     "A call was approved",
	"executing":    "A call was approved, and is running",
	"executed":     "A call was approved, and ran",
	"failed":       "A call was approved, but it failed",
	"rejected":     "A call was declined",
	"expired":      "A call expired without a decision",
	"cancelled":    "A call was cancelled",
}

func (s *Service) buildMessage(ctx context.Context, notification queuedNotification) (message Message, err error) {
	event := notification.Event
	message = Message{
		ID: notification.ID, Type: event.Type, CreatedAt: notification.CreatedAt, CompanyID: notification.CompanyID, Title: titlesByEvent[event.Type],
		URL: strings.TrimSuffix(s.PublicURL, "/") + event.Path, Request: event.Request, Alert: event.Alert,
	}
	if event.Type == EventResolved {
		message.Title = titlesByEvent[event.Request.Status]
		if event.Request.OutcomeUnknown {
			message.Title = "A call was approved, and its outcome is unknown"
		}
	}
	var namedIDs []ids.UUID
	if event.Alert != nil {
		namedIDs = []ids.UUID{event.Alert.ConnectionID}
	} else if event.Request != nil && event.Request.Call != nil {
		call := event.Request.Call
		call.ArgumentsSummary = redact.Summary{Summary: callcontent.HiddenText} // a channel's readers are not authenticated
		namedIDs = slices.Concat([]ids.UUID{call.AgentID, call.UserID, call.TokenOwnerUserID, call.DeclinedByUserID}, call.AwaitedUserIDs, call.AwaitedGroupIDs, call.ApprovedByUserIDs)
	}
	message.Names, err = db.QueryValue[map[ids.UUID]string](ctx, s.Pool, `
		SELECT coalesce(json_object_agg(id, name), '{}') FROM (
			SELECT id, name FROM users WHERE id = ANY($1) UNION ALL SELECT id, name FROM agents WHERE id = ANY($1)
			UNION ALL SELECT id, name FROM connections WHERE id = ANY($1) UNION ALL SELECT id, name FROM groups WHERE id = ANY($1)) named`, namedIDs)
	return message, err
}
