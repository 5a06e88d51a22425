// Package audit writes audit events in the same transaction as the change that they record.
package audit

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Outcome is the category of an event's result.
type Outcome string

// The outcomes, by which the audit feed can be filtered.
const (
	Allowed           Outcome = "allowed"
	ApprovalRequested Outcome = "asked_first"
	Waiting           Outcome = "waiting"
	Blocked           Outcome = "blocked"
	Failed            Outcome = "failed"
	Unknown           Outcome = "unknown" // neither a decision nor a result, such as a configuration change

	// OutcomeUnknown marks a call that may have taken effect. It is stored as Failed, with this value as its reason code.
	OutcomeUnknown Outcome = "outcome_unknown"
)

// NormalizeOutcome returns the outcome that is shown for an event with the stored outcome and reason code.
func NormalizeOutcome(stored Outcome, reasonCode string) Outcome {
	if stored == Failed && reasonCode == string(OutcomeUnknown) {
		return OutcomeUnknown
	}
	return stored
}

// Event is an audit event to be written. Details is stored verbatim, so the caller must redact it.
type Event struct {
	Action     string // such as tool_gateway.call_completed or tool_policy.updated
	Outcome    Outcome
	ReasonCode string
	EntityType string // the type of the affected object; EntityInvocation for a call
	EntityID   string

	// These default to the actor's IDs.
	AgentID ids.UUID
	UserID  ids.UUID
	TokenID ids.UUID
	RunID   ids.UUID

	ApplicationID ids.UUID
	ConnectionID  ids.UUID
	ToolName      string
	Details       any // a struct, stored as JSON

	// OwnerID restricts the event to this user and admins. It is the owner of the personal identity that the event concerns.
	OwnerID ids.UUID
}

// EntityInvocation is the entity type of every event about a call.
const EntityInvocation = "tool_invocation"

// TokenIssued is the action of an agent's request for a connection token. Usage reports count these events by reason code and by details.path.
const TokenIssued = "tool_gateway.token_issued"

// PolicyTested is the action of a dry run. Its details contain sealed arguments, like those of a call.
const PolicyTested = "tool_policy.tested"

// Columns lists the columns of audit_events in the order of BuildRow's values.
const Columns = `id, company_id, action, outcome, reason_code, actor_type, actor_id, entity_type, entity_id,
	agent_id, user_id, token_id, run_id, application_id, connection_id, tool_name, details,
	kind_key, agent_key, app_key, tool_key, token_key, user_key, owner_id`

// BuildRow returns the event's values for Columns.
func (e Event) BuildRow(id ids.UUID, actor access.Actor) []any {
	e.Outcome = cmp.Or(e.Outcome, Unknown)
	e.AgentID, e.UserID = cmp.Or(e.AgentID, actor.AgentID), cmp.Or(e.UserID, actor.UserID)
	e.TokenID, e.RunID = cmp.Or(e.TokenID, actor.TokenID), cmp.Or(e.RunID, actor.RunID)
	actorType, actorID := actor.GetPrincipal()
	tokenOwnerID := actor.GetSharedTokenOwnerID()
	if tokenOwnerID != "" {
		actorType, actorID = "user", tokenOwnerID
	}
	return []any{
		id, actor.CompanyID, e.Action, string(e.Outcome), e.ReasonCode, actorType, actorID, e.EntityType, e.EntityID,
		e.AgentID, e.UserID, e.TokenID, e.RunID, e.ApplicationID, e.ConnectionID, e.ToolName,
		[]byte(jsonapi.CoalesceObject(jsonapi.MustMarshal(e.Details))),
		HashKindKey(actor.CompanyID, e.Action, e.Outcome, e.ReasonCode),
		hashNullableKey(actor.CompanyID, e.AgentID), hashNullableKey(actor.CompanyID, cmp.Or(e.ConnectionID, e.ApplicationID)),
		hashNullableKey(actor.CompanyID, e.ToolName), hashNullableKey(actor.CompanyID, e.TokenID), hashNullableKey(actor.CompanyID, cmp.Or(e.UserID, tokenOwnerID)), e.OwnerID,
	}
}

// QueueEvent adds the insertion of e to batch, so that both commit atomically. It returns the event's ID.
func QueueEvent(batch *pgx.Batch, actor access.Actor, e Event) ids.UUID {
	id := ids.New()
	batch.Queue(`
		INSERT INTO audit_events (`+Columns+`)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24)`, e.BuildRow(id, actor)...)
	return id
}

// RecordEvent inserts e, and returns the event's ID.
func RecordEvent(ctx context.Context, q db.Querier, actor access.Actor, e Event) (ids.UUID, error) {
	batch := &pgx.Batch{}
	id := QueueEvent(batch, actor, e)
	return id, db.SendBatch(ctx, q, batch)
}
