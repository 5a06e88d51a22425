package invocation

import (
	"context"
	"errors"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/retry"
	"toolgate/internal/policy"
)

const internalErrorMessage = "Toolgate could not process the call because of an internal error, which its log records."

// RunStep runs Decide, ProcessApproval or Dispatch for a workflow. If step returns a permanent error, RunStep completes the call as failed.
// It returns a *retry.PermanentError only if that fails too, or if the call does not exist. Any other error is transient.
func (e *Executor) RunStep(ctx context.Context, id string, step func(context.Context, string) (ActivityResult, error)) (result ActivityResult, err error) {
	err = retry.Run(ctx, e.log.With("invocation", id), "invocation", isInvocationMissing, func() (err error) {
		result, err = step(ctx, id)
		return err
	})
	if isInvocationMissing(err) {
		return result, &retry.PermanentError{Cause: err}
	} else if !retry.IsPermanent(err) {
		return result, err
	}
	c, err := e.store.loadCall(ctx, id, false)
	if retry.IsPermanent(retry.Classify(ctx, err)) {
		c, err = e.store.loadWithoutJSON(ctx, id)
	}
	if err == nil {
		err = e.completeWithInternalError(ctx, c)
	}
	switch {
	case err == nil:
		return c.getActivityResult(), nil
	case errors.Is(err, errClaimActive), db.IsCASConflict(err): // the next attempt reads the row again
		return ActivityResult{}, err
	}
	return ActivityResult{}, retry.Classify(ctx, err)
}

// isInvocationMissing is true for a workflow whose row does not exist, as after a restore.
func isInvocationMissing(err error) bool {
	return apierror.IsNotFound(err) && apierror.From(err).Code == "invocation_not_found"
}

var errClaimActive = errors.New("the call cannot be completed while another run holds its claim")

func (e *Executor) completeWithInternalError(ctx context.Context, c *call) error {
	terminal := newDefiniteFailureResult(&connectors.Failure{
		Effect: connectors.EffectNone, Code: CodeInternalError, Message: internalErrorMessage + " The call was not sent.", Retryable: true,
	})
	switch {
	case c.Status.IsTerminal():
		return nil
	case c.Status == Executing && c.dueIn > 0:
		return errClaimActive
	case c.Status == Executing:
		terminal = newUnknownResult(CodeInternalError, internalErrorMessage, nil).requireOverdue()
	}
	if c.Decision == nil {
		terminal.decision = &policy.Decision{Effect: policy.Deny, ReasonCode: CodeInternalError, Explanation: internalErrorMessage}
	}
	return e.store.completeCall(ctx, c, terminal)
}

// markResultUnreadable replaces an outcome that cannot be decrypted with an error. The stored row is unchanged.
func (inv *Invocation) markResultUnreadable() {
	inv.Error = &Error{
		Code:    CodeResultUnreadable,
		Message: "The call ended with the status " + string(inv.Status) + ", but its stored result is corrupt and cannot be read. Repeating the call may repeat its effect.",
	}
	inv.Status, inv.ErrorCode, inv.Result, inv.Edit, inv.FilterReport = Failed, CodeResultUnreadable, nil, nil, nil
}
