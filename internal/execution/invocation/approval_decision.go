package invocation

import (
	"context"
	"encoding/json/jsontext"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
)

// Approvals performs the transitions into and out of AwaitingApproval: requests, votes, edits, reminders, expiry and revocation.
// Approve, Decline, Handle.Cancel and expiry race on the invocation's row. Each does nothing if another has committed first,
// so the caller must read the outcome afterwards. The caller must also check that the actor may decide the request.
type Approvals struct {
	*resources
	store      *Store
	authorizer *Authorizer
}

// TxHook makes a change atomically with a vote. It must call vote in the transaction that makes the change.
type TxHook func(vote func(pgx.Tx) error) error

// Approve records the actor's vote for the arguments whose hash is argumentsHash. If edited is not nil, it replaces
// the arguments first. txHook may be nil.
func (a *Approvals) Approve(ctx context.Context, actor access.Actor, id, argumentsHash string, edited jsontext.Value, txHook TxHook) error {
	key := a.keys.HashStrings("edit", string(actor.UserID), argumentsHash, string(edited))
	return a.applyAndSignal(ctx, actor, id, SignalApprove, edited != nil, func(c *call) (err error) {
		switch {
		case key == c.approvalState.EditKey:
			return nil
		case !c.matchesCurrentHash(argumentsHash):
			return ErrArgumentsChanged
		case c.Status != AwaitingApproval && edited != nil:
			return apierror.Conflict("action_not_pending", "The request was decided before the edit arrived, so the edit was not made")
		case c.Status != AwaitingApproval:
			return nil
		case edited != nil && c.unsealErr != nil:
			return errArgumentsUnreadable
		}
		var edit *validatedEdit
		if edited != nil {
			edit, err = a.validateEdit(ctx, c, actor, edited, key)
		}
		switch {
		case err != nil:
			return err
		case edit != nil || !c.approvalState.HasVoted(actor.UserID):
			c.txHook = txHook
			return a.recordVote(ctx, c, actor, edit)
		case txHook != nil:
			return txHook(func(pgx.Tx) error { return nil }) // the vote is already recorded
		}
		return nil
	})
}

// Decline completes a call that awaits approval as Denied, regardless of its votes. The agent receives reason.
func (a *Approvals) Decline(ctx context.Context, actor access.Actor, id, argumentsHash, reason string) error {
	message := "An approver declined this call."
	if reason != "" {
		message = "An approver declined this call: " + reason
	}
	return a.applyAndSignal(ctx, actor, id, SignalDecline, false, func(c *call) error {
		if c.Status != AwaitingApproval {
			return nil
		}
		if !c.matchesCurrentHash(argumentsHash) {
			return ErrArgumentsChanged
		}
		return a.store.completeCall(ctx, c, terminalResult{status: Denied, actor: &actor, origin: access.GetOrigin(ctx), expectOverdue: new(false), failure: &Error{Code: CodeDeclined, Message: message}})
	})
}

// applyAndSignal runs apply, unless the request has expired or its caller is revoked, and then signals the workflow if the call changed.
// If the signal is lost, the reconciler sends another.
func (a *Approvals) applyAndSignal(ctx context.Context, actor access.Actor, id string, signal Signal, withArguments bool, apply func(*call) error) error {
	var changed bool
	var ref Ref
	_, err := a.store.runTransition(ctx, id, withArguments, func(c *call) (err error) {
		if c.CompanyID != actor.CompanyID {
			return apierror.NotFound("Invocation")
		}
		previousStatus, previousHash := c.Status, c.EditedHash
		switch {
		case c.Status == AwaitingApproval && c.dueIn <= 0:
			err = a.expireCall(ctx, c)
		case c.isRevokedWhileWaiting():
			err = a.cancelRevokedCall(ctx, c)
		default:
			err = apply(c)
		}
		changed, ref = c.Status != previousStatus || c.EditedHash != previousHash, c.getRef() // an edit can add a policy with its own timers
		return err
	})
	if err == nil && changed {
		a.signalWorkflow(ctx, ref, signal)
	}
	return err
}

func (a *Approvals) signalWorkflow(ctx context.Context, ref Ref, signal Signal) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachedWriteTimeout)
	defer cancel()
	if err := a.workflows.SignalInvocation(ctx, ref, signal); err != nil {
		a.log.Warn("workflow not signalled", "invocation", ref.ID, "signal", signal, "error", err)
	}
}

func (a *Approvals) expireCall(ctx context.Context, c *call) error {
	return a.store.completeCall(ctx, c, terminalResult{
		status: Expired, actor: new(access.NewSystemActor(c.CompanyID)),
		failure: &Error{Code: CodeExpired, Message: "The approval request expired without a decision."},
	}.requireOverdue())
}
