package reporting

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// gatewayPrefix is the prefix of every action other than a configuration change.
const gatewayPrefix = "tool_gateway."

// Event is an audit event with the current names of the objects that it references.
type Event struct {
	ID                ids.UUID       `json:"id"`
	CompanyID         ids.UUID       `json:"companyId"`
	Action            string         `json:"action"`
	NormalizedOutcome audit.Outcome  `json:"normalizedOutcome"`
	ReasonCode        *string        `json:"reasonCode"`
	ActorType         string         `json:"actorType"`
	ActorID           ids.UUID       `json:"actorId"`
	EntityType        string         `json:"entityType"`
	EntityID          string         `json:"entityId"`
	AgentID           ids.UUID       `json:"agentId"`
	UserID            ids.UUID       `json:"userId"`
	TokenID           ids.UUID       `json:"tokenId"`
	RunID             ids.UUID       `json:"runId"`
	ApplicationID     ids.UUID       `json:"applicationId"`
	ConnectionID      ids.UUID       `json:"connectionId"`
	ToolName          *string        `json:"toolName"`
	LifecycleType     *string        `json:"lifecycleType"` // the verb of a configuration change
	Details           jsontext.Value `json:"details"`
	CreatedAt         time.Time      `json:"createdAt"`

	ActorDisplayName       *string `json:"actorDisplayName"`
	AgentDisplayName       *string `json:"agentDisplayName"`
	AppDisplayName         *string `json:"appDisplayName"`
	ApplicationDisplayName *string `json:"applicationDisplayName"`
	ConnectionDisplayName  *string `json:"connectionDisplayName"`
	ToolDisplayName        *string `json:"toolDisplayName"`
	// The names of the gateway token that made the request, and of its gateway.
	TokenDisplayName   *string `json:"tokenDisplayName"`
	GatewayDisplayName *string `json:"gatewayDisplayName"`

	Invocation *Invocation `json:"invocation"`

	OwnerID ids.UUID `json:"-"`
}

// buildEventsSQL returns the query for Event rows over source, a subquery of audit_events. Each name is one primary-key lookup.
// Earlier releases recorded a shared gateway token as a system actor, for which it returns the token's owner.
func buildEventsSQL(source string) string {
	return `
		SELECT e.id, e.company_id, e.action, e.outcome AS normalized_outcome, nullif(e.reason_code, '') AS reason_code,
			actor.type AS actor_type, actor.id AS actor_id, e.entity_type, e.entity_id, e.agent_id, e.user_id, e.token_id, e.run_id,
			coalesce(e.application_id, c.application_id) AS application_id, e.connection_id,
			nullif(e.tool_name, '') AS tool_name, e.details, e.created_at, e.owner_id,
			CASE WHEN NOT starts_with(e.action, '` + gatewayPrefix + `') THEN split_part(e.action, '.', 2) END AS lifecycle_type,
			CASE actor.type
				WHEN 'user' THEN (SELECT name FROM users WHERE id = actor.id)
				WHEN 'agent' THEN (SELECT name FROM agents WHERE id = e.actor_id AND company_id = e.company_id)
			END AS actor_display_name,
			(SELECT name FROM agents WHERE id = e.agent_id AND company_id = e.company_id) AS agent_display_name,
			coalesce(c.name, a.name) AS app_display_name, a.name AS application_display_name, c.name AS connection_display_name,
			nullif(substr(e.tool_name, strpos(e.tool_name, '.') + 1), '') AS tool_display_name,
			t.name AS token_display_name, (SELECT name FROM gateways WHERE id = t.gateway_id) AS gateway_display_name
		FROM (` + source + `) e
		LEFT JOIN LATERAL (SELECT id, name, gateway_id, creator_id FROM tokens WHERE id = e.token_id AND kind = 'gateway' LIMIT 1) t ON true
		CROSS JOIN LATERAL (
			SELECT CASE WHEN e.actor_id = t.id AND t.creator_id IS NOT NULL THEN 'user' ELSE e.actor_type END AS type,
				coalesce(CASE WHEN e.actor_id = t.id THEN t.creator_id END, e.actor_id) AS id) actor
		LEFT JOIN connections c ON c.id = e.connection_id AND c.company_id = e.company_id
		LEFT JOIN applications a ON a.id = coalesce(e.application_id, c.application_id) AND a.company_id = e.company_id`
}

// loadEvents returns the events with seqs, newest first, each with its invocation.
func (s *Service) loadEvents(ctx context.Context, actor access.Actor, seqs []int64) ([]Event, error) {
	if len(seqs) == 0 {
		return nil, nil
	}
	events, err := db.QueryAll[Event](ctx, s.Pool, buildEventsSQL(`
		SELECT found.* FROM unnest($2::bigint[]) requested, LATERAL (SELECT * FROM audit_events WHERE company_id = $1 AND seq = requested LIMIT 1) found`,
	)+` ORDER BY e.seq DESC`, actor.CompanyID, seqs)
	if err != nil {
		return nil, err
	}
	var invocationIDs []string
	for _, e := range events {
		if e.EntityType == audit.EntityInvocation {
			invocationIDs = append(invocationIDs, e.EntityID)
		}
	}
	calls, err := s.loadInvocations(ctx, actor, invocationIDs)
	for i := range events {
		e := &events[i]
		e.Invocation = calls[e.EntityID]
		s.prepareEventForActor(actor, e, e.Invocation)
	}
	// An event written before its call's identity was resolved has no owner_id, so the invocation's owner is checked too.
	return slices.DeleteFunc(events, func(e Event) bool { return e.Invocation != nil && !actor.CanSee(e.Invocation.ownerID) }), err
}

func isConfigChange(k eventKind) bool { return !strings.HasPrefix(k.Action, gatewayPrefix) }

// GetDisplayOutcome returns NormalizedOutcome, or the call's manual resolution if its outcome was unknown.
func (e Event) GetDisplayOutcome() string {
	if e.NormalizedOutcome == audit.OutcomeUnknown && e.Invocation != nil {
		return e.Invocation.GetDisplayStatus()
	}
	return string(e.NormalizedOutcome)
}

// GetDisplayAction returns Action, except that the terminal event of a call with an unknown
// outcome is named outcome_unknown instead of call_failed.
func (e Event) GetDisplayAction() string {
	if e.NormalizedOutcome == audit.OutcomeUnknown {
		return gatewayPrefix + string(audit.OutcomeUnknown)
	}
	return e.Action
}

// GetClientName returns the names of the gateway token and its gateway, or "" if the event has no gateway token.
func (e Event) GetClientName() string {
	if e.TokenDisplayName == nil || e.GatewayDisplayName == nil {
		return ""
	}
	return *e.TokenDisplayName + " on " + *e.GatewayDisplayName
}

// GetSubjectName returns the name of the object that the event changed, or else of its app, or else "".
func (e Event) GetSubjectName() string {
	var change struct {
		Before, After struct{ Name string }
	}
	_ = json.Unmarshal(e.Details, &change, json.MatchCaseInsensitiveNames(true)) // the name stays empty for other details
	return cmp.Or(change.After.Name, change.Before.Name, *cmp.Or(e.AppDisplayName, new("")))
}
