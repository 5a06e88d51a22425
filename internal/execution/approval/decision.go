package approval

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// executionWaitTimeout is how long Approve waits for the call to complete.
const executionWaitTimeout = 10 * time.Second

// checkDecider returns the reason why actor cannot decide the request, or nil.
func (r requestRow) checkDecider(actor access.Actor) error {
	return DeciderCriteria{r.ApprovalState, r.RequestedByUserID, r.PayerUserID, r.IdentityOwnerUserID, r.AdminsOnly}.Check(actor)
}

// DeciderCriteria holds the attributes of an action request that determine who may decide it.
type DeciderCriteria struct {
	StoredApprovalState                                 invocation.ApprovalState
	RequestedByUserID, PayerUserID, IdentityOwnerUserID ids.UUID
	AdminsOnly                                          bool
}

// Check returns the reason why the actor cannot decide the request, or nil.
func (c DeciderCriteria) Check(actor access.Actor) error {
	switch canVote := c.StoredApprovalState.CanVote(actor.UserID, c.RequestedByUserID, actor.GroupIDs...); {
	case !actor.IsUser():
		return access.ErrNotUser
	case actor.IsReadOnly():
		return access.ErrViewerReadOnly
	case c.PayerUserID != "" && !canVote:
		return apierror.New(apierror.KindForbidden, "payer_only", "Only the payer can decide a charge")
	case !canVote && invocation.ApprovalState{Quorums: c.StoredApprovalState.Quorums}.CanVote(actor.UserID, "", actor.GroupIDs...):
		return apierror.New(apierror.KindForbidden, "requester_excluded", "This call was made on your behalf or with a token that you created, so someone else must decide it")
	case !canVote:
		return apierror.New(apierror.KindForbidden, "not_an_approver", "A policy names the approvers of this call, and you are not one of them")
	case actor.HasCallerRole() && !c.StoredApprovalState.NamesApprover(actor.UserID, c.RequestedByUserID, actor.GroupIDs...):
		return apierror.New(apierror.KindForbidden, "not_an_approver", "Your role can decide only the calls for which a policy names you or one of your groups")
	case c.AdminsOnly && !actor.IsAdmin() && c.PayerUserID != actor.UserID && c.IdentityOwnerUserID != actor.UserID:
		return apierror.New(apierror.KindForbidden, "admins_only", "In this company only admins decide action requests")
	default:
		return nil
	}
}

// ArgumentsPrecondition identifies the arguments that an approval decision applies to.
type ArgumentsPrecondition struct {
	// ArgumentsHash is the request's canonicalArgumentsHash. If it is empty, the decision applies to the original arguments.
	ArgumentsHash string `json:"argumentsHash" validate:"max=200"`
}

// ApproveInput is the input of Approve. RememberAction and AcceptVersionHash require an admin.
type ApproveInput struct {
	jsonapi.ByID
	ArgumentsPrecondition
	Arguments         jsontext.Value `json:"arguments,omitzero" validate:"object"` // replaces all of the request's arguments
	RememberAction    bool           `json:"rememberAction"`                       // also creates a trust rule for this caller and tool
	AcceptVersionHash string         `json:"acceptVersionHash"`                    // also accepts the tool's changed version

	// RememberForSeconds also allows this caller's calls of the tool for that time. Item.MaxRememberSeconds is the maximum.
	RememberForSeconds int `json:"rememberForSeconds,omitzero" validate:"min=0"`
}

// validate rejects, before any write, a combination of options that could be applied only partially.
func (in ApproveInput) validate(r requestRow) error {
	switch {
	case in.RememberAction && r.PayerUserID != "":
		return apierror.Unprocessable("A charge always needs its payer's approval, so it cannot be remembered")
	case in.RememberAction && (in.Arguments != nil || r.ApprovalState.LastEdit != nil):
		return errEdited
	case in.RememberAction && r.ApprovalState.RequiresQuorum():
		return errQuorum
	case in.AcceptVersionHash != "" && in.Arguments != nil:
		return apierror.Unprocessable("An edit cannot also accept a change to the tool. Accept that first, or omit acceptVersionHash")
	}
	return nil
}

// Approve records the actor's vote. If no further vote is needed, it waits up to executionWaitTimeout for the call's outcome.
func (s *Service) Approve(ctx context.Context, actor access.Actor, in ApproveInput) (Request, error) {
	if in.RememberAction || in.AcceptVersionHash != "" {
		if err := access.Admin.Check(actor); err != nil {
			return Request{}, err
		}
	}
	if jsonapi.IsNull(in.Arguments) {
		in.Arguments = nil
	}
	decided, err := s.applyDecision(ctx, actor, in.ID, "approved", requestRow.checkDecider, func(r requestRow) error {
		if err := cmp.Or(in.validate(r), in.validateRememberFor(actor, r)); err != nil {
			return err
		}
		var accept invocation.TxHook
		if in.AcceptVersionHash != "" {
			accept = func(vote func(pgx.Tx) error) error {
				return s.Catalog.Entries.AcceptVersion(ctx, actor, r.CatalogEntryID, in.AcceptVersionHash, vote)
			}
		}
		return s.Invocations.Approvals.Approve(ctx, actor, r.InvocationID, in.ArgumentsHash, in.Arguments, accept)
	})
	if err == nil && decided.StoredStatus == "pending" {
		return s.buildItem(actor, decided).Request, nil
	}
	if err == nil && in.RememberAction {
		_, err = s.TrustAnyArguments(ctx, actor, in.ID)
	}
	if err == nil && in.RememberForSeconds > 0 {
		decided.RememberedUntil, err = s.trustForDuration(ctx, actor, decided, time.Duration(in.RememberForSeconds)*time.Second)
	}
	if err != nil {
		return Request{}, err
	}
	return s.awaitOutcome(ctx, actor, decided)
}

func (s *Service) awaitOutcome(ctx context.Context, actor access.Actor, approved requestRow) (Request, error) {
	handle, err := s.Invocations.Submitter.OpenHandle(ctx, actor, approved.InvocationID)
	if err != nil {
		return Request{}, err
	}
	defer handle.Close()
	handle.WatchesInput = true // the approver may be the user whose input the call needs
	handle.WatchesClientClaim = true
	handle.WaitFor(ctx, executionWaitTimeout)
	found, err := s.findRequest(ctx, actor, approved.ID, 0)
	if err != nil {
		return Request{}, err
	}
	item := s.buildItem(actor, found)
	item.RememberedUntil = approved.RememberedUntil
	if item.Status == "approved" {
		item.Status = string(invocation.Executing) // the call needs no further input
	}
	if handle.Error != nil {
		item.Error = new(redact.RedactText(handle.Error.Message))
	}
	return item.Request, nil
}

// DeclineInput is the input of Decline. The agent receives Reason.
type DeclineInput struct {
	jsonapi.ByID
	ArgumentsPrecondition
	Reason string `json:"reason" validate:"max=4000"`
}

// Decline completes the call as denied, without sending it.
func (s *Service) Decline(ctx context.Context, actor access.Actor, in DeclineInput) (Request, error) {
	decided, err := s.applyDecision(ctx, actor, in.ID, "rejected", requestRow.checkDecliner, func(r requestRow) error {
		return s.Invocations.Approvals.Decline(ctx, actor, r.InvocationID, in.ArgumentsHash, in.Reason)
	})
	if err != nil {
		return Request{}, err
	}
	return s.buildItem(actor, decided).Request, nil
}

// applyDecision calls apply for a request that is pending or already has expectedStatus, and returns the updated row.
// The request remains pending if it needs more votes. Any other status is a conflict.
func (s *Service) applyDecision(ctx context.Context, actor access.Actor, id ids.UUID, expectedStatus string, checkActor func(requestRow, access.Actor) error, apply func(requestRow) error) (requestRow, error) {
	found, err := s.findRequest(ctx, actor, id, maxListedArgumentBytes)
	if err == nil {
		err = checkActor(found, actor)
	}
	if err == nil && (found.StoredStatus == "pending" || found.StoredStatus == expectedStatus) {
		if err = apply(found); err == nil {
			found, err = s.findRequest(ctx, actor, id, 0)
		}
	}
	switch {
	case err != nil, found.StoredStatus == expectedStatus, found.StoredStatus == "pending":
		return found, err
	case found.StoredStatus == "expired":
		return found, apierror.Conflict(invocation.CodeExpired, "The request expired before it was decided")
	default:
		return found, apierror.Conflict("action_not_pending", "The request is already %s", found.StoredStatus)
	}
}
