// Package delivery is an agent's inbox of messages and tool results, read by long poll or pushed to a webhook.
package delivery

import (
	"context"
	"encoding/json/jsontext"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/vault"
)

// Poll returns at most pageSize deliveries, and adds no further delivery once their payloads total maxPageBytes.
const (
	pageSize     = 100
	maxPageBytes = 8 << 20
)

// WorkflowClient starts delivery workflows.
type WorkflowClient interface {
	// StartDelivery starts the workflow that pushes the delivery, unless it is running.
	StartDelivery(ctx context.Context, id string) error
}

// Service manages inboxes, conversations and agent webhooks.
type Service struct {
	Pool        *pgxpool.Pool
	Keys        *vault.Keys
	Invocations *invocation.Store
	Egress      *egress.Client
	Workflows   WorkflowClient
	Hub         *pubsub.Hub
	Limits      limits.Limits
	Log         *slog.Logger

	pushBytes limits.Quota
}

// Envelope is the JSON representation of a delivery, in a poll response and in a webhook request.
type Envelope struct {
	ID        string         `json:"id"`
	Type      string         `json:"type"`
	CreatedAt time.Time      `json:"created_at"`
	Data      jsontext.Value `json:"data"` // a Message or an invocation.ToolResult
}

// Inbox holds an agent's oldest unacknowledged deliveries.
type Inbox struct {
	Deliveries []Envelope `json:"deliveries"`
	// Outcomes lists the invocations whose results are in Deliveries.
	Outcomes []invocation.Outcome `json:"-"`
}

type deliveryRow struct {
	ID             string
	Type           string
	CreatedAt      time.Time
	InvocationID   *string
	ConversationID ids.UUID
	UserID         ids.UUID
	SealedText     []byte
}

const (
	deliveryColumns = `id, type, created_at, invocation_id, conversation_id, user_id, sealed_text`
	payloadSizeSQL  = `coalesce(octet_length(sealed_text), (SELECT octet_length(sealed_outcome) FROM invocations WHERE id = invocation_id), 0)`
)

// inboxPredicate takes $1 the company ID, $2 the agent ID, and $3 the user ID of the agent's run, or NULL.
// A run for one user gets only the deliveries for that user, for no user, or in a conversation that includes the user.
const inboxPredicate = `company_id = $1 AND agent_id = $2 AND (coalesce(user_id = $3, true)
	OR EXISTS (SELECT FROM conversations c WHERE c.id = conversation_id AND $3 = ANY(c.user_ids)))`

// Poll returns the agent's inbox. If it is empty, Poll waits up to timeout for a delivery.
func (s *Service) Poll(ctx context.Context, actor access.Actor, timeout time.Duration) (Inbox, error) {
	inboxChanges := s.Hub.Watch(invocation.GetInboxKey(actor.AgentID))
	defer inboxChanges.Close()
	for deadline := time.After(timeout); ; {
		rows, err := db.QueryAll[deliveryRow](ctx, s.Pool, `
			SELECT `+deliveryColumns+` FROM (
				SELECT *, sum(size) OVER (ORDER BY created_at, id) - size AS bytes_before FROM (
					SELECT *, `+payloadSizeSQL+` AS size
					FROM deliveries WHERE `+inboxPredicate+` AND acked_at IS NULL ORDER BY created_at LIMIT $4) oldest
			) sized WHERE bytes_before < $5 ORDER BY created_at, id`, actor.CompanyID, actor.AgentID, actor.UserID, pageSize, maxPageBytes)
		if err != nil {
			return Inbox{}, err
		} else if len(rows) > 0 {
			return s.buildLabeledInbox(ctx, actor, rows)
		}
		select {
		case <-inboxChanges.C:
		case <-time.After(pubsub.FallbackPollInterval):
		case <-deadline:
			return Inbox{}, nil
		case <-s.Hub.Done():
			return Inbox{}, nil
		case <-ctx.Done():
			return Inbox{}, ctx.Err()
		}
	}
}

// buildLabeledInbox is buildInbox, and gives reader the data-flow labels of the results, which another run may have requested.
func (s *Service) buildLabeledInbox(ctx context.Context, reader access.Actor, rows []deliveryRow) (Inbox, error) {
	inbox, err := s.buildInbox(ctx, reader.CompanyID, rows)
	if err != nil {
		return inbox, err
	}
	calls := make([]*invocation.Invocation, len(inbox.Outcomes))
	for i, outcome := range inbox.Outcomes {
		calls[i] = outcome.Invocation
	}
	return inbox, s.Invocations.RecordReceipts(ctx, []ids.UUID{dataflow.GetHolderID(reader)}, calls...)
}

func (s *Service) buildInbox(ctx context.Context, companyID ids.UUID, rows []deliveryRow) (inbox Inbox, err error) {
	var invocationIDs []string
	for _, row := range rows {
		if row.InvocationID != nil {
			invocationIDs = append(invocationIDs, *row.InvocationID)
		}
	}
	outcomes, err := s.Invocations.FindAll(ctx, companyID, invocationIDs)
	if err != nil {
		return inbox, err
	}
	for _, row := range rows {
		envelope := Envelope{ID: row.ID, Type: row.Type, CreatedAt: row.CreatedAt}
		if row.InvocationID != nil {
			outcome := outcomes[*row.InvocationID]
			if outcome == nil {
				continue // retention deleted the invocation and this delivery after the query
			}
			inbox.Outcomes = append(inbox.Outcomes, invocation.Outcome{Invocation: outcome})
			envelope.Data = jsonapi.MustMarshal(outcome.GetToolResult())
		} else if envelope.Data, err = s.unsealMessage(row); err != nil {
			return inbox, err
		}
		inbox.Deliveries = append(inbox.Deliveries, envelope)
	}
	return inbox, nil
}

// Ref is the path parameter that identifies a delivery.
type Ref struct {
	ID string `json:"-" path:"deliveryId"`
}

// AckResponse is the result of Ack.
type AckResponse struct {
	ID      string    `json:"id"`
	AckedAt time.Time `json:"acked_at"`
}

// Ack removes a delivery from the agent's inbox, and stops its webhook retries. It is idempotent.
func (s *Service) Ack(ctx context.Context, actor access.Actor, in Ref) (AckResponse, error) {
	acked, err := db.QueryOne[struct {
		AckResponse
		InvocationID *string
	}](ctx, s.Pool, "Delivery", `
		UPDATE deliveries SET acked_at = coalesce(acked_at, now()), push_due_at = NULL
		WHERE `+inboxPredicate+` AND id = $4 RETURNING id, acked_at, invocation_id`, actor.CompanyID, actor.AgentID, actor.UserID, in.ID)
	if err == nil && acked.InvocationID != nil {
		err = s.Invocations.MarkReturned(ctx, *acked.InvocationID)
	}
	return acked.AckResponse, err
}
