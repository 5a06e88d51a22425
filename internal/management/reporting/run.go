package reporting

import (
	"cmp"
	"context"
	"fmt"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// RunQuery is the input of ListRunDecisions. Its ID is the run's.
type RunQuery struct {
	jsonapi.ByID
	Limit  int    `json:"-" query:"limit" validate:"min=1,max=1000"`
	Cursor string `json:"-" query:"cursor" validate:"max=100"`
}

// SetDefaults implements jsonapi.Defaulter.
func (q *RunQuery) SetDefaults() { q.Limit = 1000 }

// RunDecisions is a page of a run's calls, oldest first.
type RunDecisions struct {
	RunID      ids.UUID   `json:"runId"`
	Decisions  []Decision `json:"decisions"`
	NextCursor *string    `json:"nextCursor"`
}

// Decision is one call's policy decision and outcome.
type Decision struct {
	Invocation       *Invocation    `json:"invocation"`
	Decision         *string        `json:"decision"`
	ReasonCode       *string        `json:"reasonCode"`
	Outcome          audit.Outcome  `json:"outcome"`
	DenialReason     *string        `json:"denialReason"`
	ActionRequest    *ActionRequest `json:"actionRequest"`
	PendingAction    *ActionRequest `json:"pendingAction"` // ActionRequest while it is pending
	AuditEvents      []Event        `json:"auditEvents"`   // oldest first
	LatestAuditEvent *Event         `json:"latestAuditEvent"`
}

func (s *Service) ListRunDecisions(ctx context.Context, actor access.Actor, in RunQuery) (RunDecisions, error) {
	page := RunDecisions{RunID: in.ID}
	if _, err := identity.FindRun(ctx, s.Pool, actor.CompanyID, in.ID); err != nil {
		return page, err
	}
	args := queryArgs{in.ID, in.Cursor, in.Limit + 1}
	sql := fmt.Sprintf(`SELECT id FROM invocations WHERE run_id = $1 AND id > $2 AND %s ORDER BY id LIMIT $3`, buildVisibilityCondition(&args, actor, "identity_owner_id"))
	invocationIDs, err := db.QueryValues[string](ctx, s.Pool, sql, args...)
	if err != nil {
		return page, err
	}
	if len(invocationIDs) > in.Limit {
		invocationIDs = invocationIDs[:in.Limit]
		page.NextCursor = &invocationIDs[in.Limit-1]
	}
	calls, err := s.loadInvocations(ctx, actor, invocationIDs)
	if err != nil {
		return page, err
	}
	events, err := db.QueryAll[Event](ctx, s.Pool, buildEventsSQL(`
		SELECT found.* FROM unnest($2::text[]) requested, LATERAL (
			SELECT * FROM audit_events WHERE entity_id = requested AND `+disableIndexScan("company_id = $1")+` OFFSET 0) found`,
	)+` ORDER BY e.seq`, actor.CompanyID, invocationIDs)
	eventsByInvocation := map[string][]Event{}
	for _, event := range events {
		s.prepareEventForActor(actor, &event, calls[event.EntityID])
		eventsByInvocation[event.EntityID] = append(eventsByInvocation[event.EntityID], event)
	}
	for _, id := range invocationIDs {
		if call := calls[id]; call != nil && actor.CanSee(call.ownerID) {
			page.Decisions = append(page.Decisions, buildDecision(call, eventsByInvocation[id]))
		}
	}
	return page, err
}

func buildDecision(call *Invocation, events []Event) Decision {
	decision := Decision{
		Invocation: call, Decision: call.decision.Decision, ReasonCode: call.decision.ReasonCode,
		Outcome: audit.Unknown, ActionRequest: call.request, AuditEvents: events,
	}
	for i, event := range events {
		decision.LatestAuditEvent = &events[i]
		if event.NormalizedOutcome != audit.Unknown {
			decision.Outcome = event.NormalizedOutcome
		}
	}
	if decision.Outcome == audit.Blocked {
		decision.DenialReason = cmp.Or(call.ErrorMessage, call.decision.Explanation)
	}
	if call.ApprovalState == "pending" {
		decision.PendingAction = call.request
	}
	return decision
}
