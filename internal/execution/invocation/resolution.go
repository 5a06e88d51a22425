package invocation

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/redact"
)

// ManualResolution is a user's statement of whether a call that completed as outcome_unknown took effect.
type ManualResolution struct {
	InvocationID string `json:"-" path:"invocationId"`
	Outcome      string `json:"outcome" validate:"oneof=happened did_not_happen"`
	Note         string `json:"note" validate:"max=4000"`
}

// ResolutionResponse is the result of ResolveOutcome.
type ResolutionResponse struct {
	InvocationID string `json:"invocationId"`
	Outcome      string `json:"outcome"`
}

// ResolveOutcome records a manual resolution, at most once per call. The call's stored result is unchanged.
func (s *Store) ResolveOutcome(ctx context.Context, actor access.Actor, in ManualResolution) (ResolutionResponse, error) {
	inv, err := s.Find(ctx, actor.CompanyID, in.InvocationID)
	switch {
	case err != nil:
		return ResolutionResponse{}, err
	case !actor.CanSee(inv.IdentityOwnerID):
		return ResolutionResponse{}, apierror.NotFound("Invocation")
	case inv.ErrorCode != CodeOutcomeUnknown:
		return ResolutionResponse{}, apierror.Conflict("outcome_known", "Only a call that ended as outcome_unknown can be resolved")
	}
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (UPDATE invocations SET manual_resolution = $2 WHERE id = $1 AND manual_resolution = '' RETURNING 1)
		SELECT assert_rows_affected(count(*) = 1) FROM updated`, inv.ID, in.Outcome)
	if in.Outcome == "did_not_happen" {
		rules.QueueBudgetRelease(batch, inv.ID)
	}
	note := callcontent.Content{Note: redact.RedactText(in.Note)}.SealForEvent(s.keys, inv.ID)
	audit.QueueEvent(batch, actor, inv.newAuditEvent("outcome_resolved", audit.Unknown, in.Outcome, eventDetails{ManualResolution: in.Outcome, EventFields: note}))
	if err := db.SendBatch(ctx, s.pool, batch); db.IsCASConflict(err) {
		return ResolutionResponse{}, apierror.Conflict("already_resolved", "This call already has a manual resolution")
	} else if err != nil {
		return ResolutionResponse{}, err
	}
	return ResolutionResponse{InvocationID: inv.ID, Outcome: in.Outcome}, nil
}
