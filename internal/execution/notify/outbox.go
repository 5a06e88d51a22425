package notify

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
)

const signalTimeout = 5 * time.Second

// Event types. The part before the dot is the topic that a channel subscribes to.
const (
	EventRequested = "approval.requested"
	EventReminder  = "approval.reminder"
	EventEscalated = "approval.escalated"
	EventEdited    = "approval.edited"
	EventVoted     = "approval.voted" // only for Slack apps
	EventResolved  = "approval.resolved"
	EventAlert     = "attention.needed"
	EventTest      = "channel.test"
)

// Event is the stored payload of a notification. Every reader of the channel sees all of its fields.
type Event struct {
	Type    string   `json:"type"`
	Path    string   `json:"path"` // of the related console page
	Request *Request `json:"request,omitzero"`
	Alert   *Alert   `json:"concern,omitzero"`
}

// Request is an action request at the time of the event. Call is nil if the call uses a personal identity.
type Request struct {
	ID        ids.UUID  `json:"id"`
	Status    string    `json:"status"` // pending, executed, failed, rejected, expired or cancelled
	ExpiresAt time.Time `json:"expiresAt"`
	Call      *Call     `json:"call,omitzero"`

	// OutcomeUnknown is set with the status failed if the call may have taken effect.
	OutcomeUnknown bool `json:"outcomeUnknown,omitzero"`
}

// Call is the details of a call that are visible to every member.
type Call struct {
	InvocationID      string         `json:"invocationId"`
	Tool              string         `json:"tool"`
	RiskLevel         string         `json:"riskLevel"`
	AgentID           ids.UUID       `json:"agentId"`
	UserID            ids.UUID       `json:"userId"`
	TokenOwnerUserID  ids.UUID       `json:"tokenOwnerUserId,omitzero"` // set for a shared gateway token
	ArgumentsSummary  redact.Summary `json:"argumentsSummary,omitzero"` // only a placeholder, which is set when the message is sent
	Edited            bool           `json:"edited"`
	ApprovalsNeeded   int            `json:"approvalsNeeded"`
	AwaitedUserIDs    []ids.UUID     `json:"awaitedUserIds"` // the named approvers whose vote can still count
	AwaitedGroupIDs   []ids.UUID     `json:"awaitedGroupIds,omitempty"`
	ApprovedByUserIDs []ids.UUID     `json:"approvedByUserIds"`
	DeclinedByUserID  ids.UUID       `json:"declinedByUserId"`
	ErrorCode         string         `json:"errorCode,omitzero"`
}

// Alert is a condition that needs a user's action. For a personal identity or token it contains only a generic message.
type Alert struct {
	Reason       string   `json:"reason"`
	Message      string   `json:"message"`
	ConnectionID ids.UUID `json:"connectionId,omitzero"`
	GatewayID    ids.UUID `json:"gatewayId,omitzero"`
	SubjectIDs   []string `json:"subjectIds,omitempty"` // the subjects not previously sent to the channel
}

// Signaler starts or signals the workflow of a channel.
type Signaler interface {
	// SignalChannel ensures that a workflow is sending the channel's notifications. It is idempotent.
	SignalChannel(ctx context.Context, id ids.UUID) error
}

// QueuedChannels lists the channels that an event was enqueued for. It is populated when the batch is executed.
type QueuedChannels []ids.UUID

// Enqueue appends to batch an insert of e for each enabled channel of the company that subscribes to its topic.
func Enqueue(batch *pgx.Batch, companyID ids.UUID, e Event) *QueuedChannels {
	return enqueueWhere(batch, e, `company_id = $3 AND enabled AND split_part($4, '.', 1) = ANY(topics)`, companyID, e.Type)
}

// EnqueueVote appends to batch an insert of EventVoted for each of the company's Slack apps, which then update their messages.
func EnqueueVote(batch *pgx.Batch, companyID, requestID ids.UUID) *QueuedChannels {
	event := Event{Type: EventVoted, Path: "/approvals/" + string(requestID), Request: &Request{ID: requestID, Status: "pending"}}
	return enqueueWhere(batch, event, `company_id = $3 AND enabled AND kind = 'slack_app' AND 'approval' = ANY(topics)`, companyID)
}

func enqueueWhere(batch *pgx.Batch, e Event, channelPredicate string, args ...any) *QueuedChannels {
	queued := new(QueuedChannels)
	batch.Queue(`
		INSERT INTO notifications (channel_id, id, event) SELECT id, $1, $2 FROM notification_channels WHERE `+channelPredicate+` FOR KEY SHARE
		RETURNING channel_id`, append([]any{ids.New(), e}, args...)...,
	).Query(func(rows pgx.Rows) (err error) {
		*queued, err = pgx.CollectRows(rows, pgx.RowTo[ids.UUID])
		return err
	})
	return queued
}

// Signal signals each channel's workflow asynchronously. If a signal is lost, the reconciler sends another. q may be nil.
func (q *QueuedChannels) Signal(signaler Signaler, log *slog.Logger) {
	if q == nil {
		return
	}
	for _, id := range *q {
		go func() {
			ctx, cancel := context.WithTimeout(context.Background(), signalTimeout)
			defer cancel()
			if err := signaler.SignalChannel(ctx, id); err != nil {
				log.Warn("failed to signal the channel workflow", "channel", id, "error", err)
			}
		}()
	}
}
