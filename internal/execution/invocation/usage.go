package invocation

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/usage"
	"toolgate/internal/policy"
)

// Whether a call will wait is known only after its decision. So a call over a limit on waiting calls is admitted, and then completes
// as rate_limited. Submit reports that as a 429, and no delivery is created.

func (inv *Invocation) getUsageOwner() usage.Owner {
	return usage.Owner{CompanyID: inv.CompanyID, CallerID: getCallerID(inv)}
}

// limitWaitingCalls makes a transition from Pending to AwaitingApproval or Deferred fail if it would exceed a limit on waiting calls.
// Later transitions are not limited, because Submit has already returned the decision.
func (s *Store) limitWaitingCalls(ctx context.Context, c *call, next Status, batch *pgx.Batch) error {
	if c.Status != Pending || next != AwaitingApproval && next != Deferred {
		return nil
	}
	limit := usage.NewWaitingCallLimit(s.limits)
	limit.QueueCheck(batch, c.getUsageOwner(), 0)
	// Checking first prevents a caller that is over its limit from aborting the group commit.
	return limit.CheckCapacity(ctx, s.pool, c.getUsageOwner(), len(c.arguments))
}

func isWaitingLimit(code string) bool {
	return code == usage.CodeWaitingCalls || code == usage.CodeWaitingBytes
}

// completeIfOverWaitingLimit completes the call as RateLimited if err is from limitWaitingCalls. Otherwise it returns err.
func (s *Store) completeIfOverWaitingLimit(ctx context.Context, c *call, auth authorizationResult, err error) error {
	exceeded := apierror.From(err)
	if exceeded == nil || !isWaitingLimit(exceeded.Code) {
		return err
	}
	auth.Effect, auth.Allowed, auth.ReasonCode, auth.Explanation = policy.RateLimited, false, exceeded.Code, exceeded.Message
	terminal := newDeniedResult(auth.Decision)
	terminal.skipDelivery, c.queuedNotifications = true, nil
	return s.completeCall(ctx, c, terminal)
}

// getWaitingLimitError returns the error for a call that completeIfOverWaitingLimit completed, or nil.
func (inv *Invocation) getWaitingLimitError() error {
	if inv.Status != RateLimited || !isWaitingLimit(inv.ErrorCode) {
		return nil
	}
	return apierror.New(apierror.KindRateLimited, inv.ErrorCode, "%s", inv.Decision.Explanation).WithRetryAfter(usage.RetryAfter)
}

// limitWebhookRetries makes the admission of a hook call fail while too many results await a retry of their webhook push.
func (s *Store) limitWebhookRetries(batch *pgx.Batch, c *call) {
	if c.EntryPoint == EntryPointHook {
		usage.NewWebhookRetryLimit(s.limits).QueueCheck(batch, c.getUsageOwner(), 1)
	}
}
