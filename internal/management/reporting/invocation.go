package reporting

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
)

// Invocation is a call's current state, with redacted summaries of its arguments and result. If ContentHidden is set, the
// actor may not read the content, and the summaries and ErrorMessage are null.
type Invocation struct {
	ID               string          `json:"id"`
	ToolName         string          `json:"toolName"`
	Status           string          `json:"status"`
	PolicyDecision   *string         `json:"policyDecision"`
	ApprovalState    string          `json:"approvalState"`
	IssueID          ids.UUID        `json:"issueId"`
	ArgumentsSummary *redact.Summary `json:"argumentsSummary" db:"-"`
	EditedSummary    *redact.Summary `json:"editedArgumentsSummary,omitzero" db:"-"` // set if an approver edited the arguments
	ResultSummary    *redact.Summary `json:"resultSummary" db:"-"`
	ResultSizeBytes  *int            `json:"resultSizeBytes"`
	ErrorCode        *string         `json:"errorCode"`
	ErrorMessage     *string         `json:"errorMessage"`
	ContentHidden    bool            `json:"contentHidden" db:"-"`
	ManualResolution string          `json:"finding,omitzero"` // happened or did_not_happen, after a user resolved an unknown outcome
	CreatedAt        time.Time       `json:"createdAt"`
	StartedAt        *time.Time      `json:"startedAt"`
	CompletedAt      *time.Time      `json:"completedAt"`

	ownerID   ids.UUID
	summaries callcontent.Summaries
	decision  decisionSummary
	request   *ActionRequest
}

// GetDisplayStatus returns Status, except that a call with an unknown outcome returns outcome_unknown or its manual resolution instead of failed.
func (i *Invocation) GetDisplayStatus() string {
	return invocation.GetDisplayStatus(i.Status, *cmp.Or(i.ErrorCode, new("")), i.ManualResolution)
}

// ActionRequest is a summary of a call's approval request.
type ActionRequest struct {
	ID              ids.UUID   `json:"id"`
	InvocationID    string     `json:"invocationId"`
	Status          string     `json:"status"`
	DecidedByUserID ids.UUID   `json:"decidedByUserId"`
	DecidedAt       *time.Time `json:"decidedAt"`
	ExpiresAt       time.Time  `json:"expiresAt"`
	CreatedAt       time.Time  `json:"createdAt"`
}

// decisionSummary is the subset of a stored decision that reports include.
type decisionSummary struct {
	Decision    *string `json:"decision"`
	ReasonCode  *string `json:"reasonCode"`
	Explanation *string `json:"explanation"`
}

type invocationRow struct {
	Invocation
	callcontent.Row
	approval.DeciderCriteria
	Decision            decisionSummary
	Request             *ActionRequest
	LegacyTerminalEvent callcontent.LegacyTerminalEvent
}

// loadInvocations returns the invocations by ID. It omits those that retention deleted.
func (s *Service) loadInvocations(ctx context.Context, actor access.Actor, invocationIDs []string) (map[string]*Invocation, error) {
	rows, err := db.QueryAll[invocationRow](ctx, s.Pool, `
		SELECT i.id, i.tool_name, i.status, i.issue_id, nullif(i.error_code, '') AS error_code, i.manual_resolution, `+callcontent.Columns+`,
			i.user_id AS requested_by_user_id, i.identity_owner_id AS identity_owner_user_id, r.payer_id AS payer_user_id,
			coalesce(r.approval_state, '{}') AS stored_approval_state, (SELECT approvers = 'admins' FROM companies WHERE id = $1) AS admins_only,
			i.created_at, i.started_at, i.ended_at AS completed_at, coalesce(i.decision, '{}') AS decision,
			coalesce(r.status, 'not_required') AS approval_state,
			CASE WHEN r.id IS NOT NULL THEN json_build_object(
				'id', r.id, 'invocationId', i.id, 'decidedByUserId', r.decided_by_user_id, 'decidedAt', r.decided_at,
				'expiresAt', r.expires_at, 'createdAt', r.created_at, 'status', `+invocation.RequestStatusSQL+`) END AS request,
			`+callcontent.LegacyTerminalEventColumn+`
		FROM unnest($2::text[]) requested,
			LATERAL (SELECT * FROM invocations WHERE id = requested AND company_id = $1 LIMIT 1) i
			LEFT JOIN LATERAL (SELECT * FROM action_requests WHERE id = i.action_request_id LIMIT 1) r ON true`,
		actor.CompanyID, slices.Compact(slices.Sorted(slices.Values(invocationIDs))))
	calls := make(map[string]*Invocation, len(rows))
	for _, row := range rows {
		calls[row.ID] = s.prepareInvocationForActor(actor, row)
	}
	return calls, err
}

func (s *Service) prepareInvocationForActor(actor access.Actor, row invocationRow) *Invocation {
	call := &row.Invocation
	call.ownerID, call.decision, call.request, call.PolicyDecision = row.IdentityOwnerUserID, row.Decision, row.Request, row.Decision.Decision
	call.ContentHidden = !actor.CanReadContent(access.Call{
		UserID: row.RequestedByUserID, IdentityOwnerID: row.IdentityOwnerUserID, ActorMayDecide: row.Request != nil && row.Check(actor) == nil,
	})
	if call.ContentHidden {
		if decision := &call.decision; decision.ReasonCode != nil && decision.Explanation != nil {
			decision.Explanation = new(invocation.GetPublicExplanation(*decision.ReasonCode, *decision.Explanation))
		}
		return call
	}
	call.summaries = row.Open(s.Keys, row.ID)
	call.ArgumentsSummary, call.EditedSummary = call.summaries.Requested.ArgumentsSummary, call.summaries.Edited.ArgumentsSummary
	if call.ResultSummary = call.summaries.Result.ResultSummary; call.ResultSummary != nil {
		call.ResultSizeBytes = &call.ResultSummary.SizeBytes
	}
	if message := cmp.Or(call.summaries.Result.ErrorMessage, row.LegacyTerminalEvent.ErrorMessage); message != "" {
		call.ErrorMessage = &message
	}
	return call
}

// maxTimelineEvents limits a timeline, which grows by one event each time the call's arguments are revealed.
const maxTimelineEvents = 200

// Timeline is a call with its audit events, oldest first.
type Timeline struct {
	*Invocation
	Request *ActionRequest
	Events  []Event
}

// GetTimeline returns the Timeline of invocationID, regardless of its age. For access.CallerRole, it must be a call whose content the user can read.
func (s *Service) GetTimeline(ctx context.Context, actor access.Actor, invocationID string) (Timeline, error) {
	seqs, err := eventQuery{actor: actor, before: math.MaxInt64, invocationID: invocationID}.scanSeqs(ctx, s.Pool, maxTimelineEvents)
	if err != nil {
		return Timeline{}, err
	}
	events, err := s.loadEvents(ctx, actor, seqs)
	if err != nil {
		return Timeline{}, err
	}
	if len(events) == 0 || events[0].Invocation == nil || actor.HasCallerRole() && events[0].Invocation.ContentHidden {
		return Timeline{}, apierror.NotFound("Invocation")
	}
	slices.Reverse(events)
	return Timeline{Invocation: events[0].Invocation, Request: events[0].Invocation.request, Events: events}, nil
}
