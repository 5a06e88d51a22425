package invocation

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/policy"
)

// Executor implements the steps of an invocation's workflow: Decide, ProcessApproval and Dispatch.
// A step can run again at any time, even concurrently with its first run. It acts on the state that it reads,
// and reads the state again if another transition commits first.
type Executor struct {
	*resources
	store       *Store
	authorizer  *Authorizer
	approvals   *Approvals
	catalog     catalog.Services
	inFlight    *inFlightTracker
	leases      leaseSet
	relayCount  atomic.Int64 // subscriptionRelays that are starting, or have not released their lease yet
	workerQueue string
}

// ActivityResult is the state of a call that a step returns to the workflow. The history stores it, so it has no arguments or results.
type ActivityResult struct {
	Status     Status        `json:"status"`
	Tool       string        `json:"tool"`
	ReasonCode string        `json:"reasonCode,omitempty"`
	DueIn      time.Duration `json:"dueIn,omitempty"`   // until the approval expires, or a deferred call times out
	RetryIn    time.Duration `json:"retryIn,omitempty"` // until the next attempt of a deferred call
	ReminderIn time.Duration `json:"nudgeIn,omitempty"` // until the next reminder or escalation
	Queue      string        `json:"queue,omitempty"`   // the task queue that its connection is pinned to
	PushID     string        `json:"pushId,omitempty"`  // the ID of a delivery to push to the agent's webhook

	PollIn      time.Duration `json:"pollIn,omitempty"`      // until the next poll of the upstream's task, or the deadline of a client's report
	WorkerQueue string        `json:"workerQueue,omitempty"` // the task queue of the worker that has that task's process or stream
}

func (c *call) getActivityResult() ActivityResult {
	result := ActivityResult{Status: c.Status, Tool: c.Scope, ReasonCode: c.ErrorCode, PushID: c.pushID}
	if result.ReasonCode == "" && c.Decision != nil {
		result.ReasonCode = c.Decision.ReasonCode
	}
	if !c.Status.IsTerminal() {
		result.DueIn, result.RetryIn, result.Queue = c.dueIn, c.retryIn, c.queue
	}
	if c.isPollingTask() && c.task != nil {
		result.PollIn, result.WorkerQueue = max(c.dueIn, time.Millisecond), c.task.Queue
	}
	if c.isAwaitingReport() {
		result.PollIn = max(c.dueIn, time.Millisecond)
	}
	if reminderDelay, hasReminder := c.getReminderDelay(); hasReminder {
		result.ReminderIn = max(reminderDelay, time.Millisecond)
	}
	return result
}

// Decide authorizes a pending call. An allowed call is claimed in the same commit, and sent immediately.
func (e *Executor) Decide(ctx context.Context, id string) (ActivityResult, error) {
	return e.advanceIfStatus(ctx, id, Pending)
}

// ProcessApproval sends a call that has been approved. If the call still awaits approval, it performs any due expiry, revocation or reminder.
func (e *Executor) ProcessApproval(ctx context.Context, id string) (ActivityResult, error) {
	result, err := e.store.runTransition(ctx, id, false, func(c *call) error {
		if c.Status == AwaitingApproval && c.dueIn <= 0 {
			return e.approvals.expireCall(ctx, c)
		}
		if c.isRevokedWhileWaiting() {
			return e.approvals.cancelRevokedCall(ctx, c)
		}
		if reminderDelay, hasReminder := c.getReminderDelay(); hasReminder && reminderDelay <= 0 {
			return e.approvals.sendReminder(ctx, c)
		}
		return nil
	})
	// A send from this local activity occupies a workflow task slot. At CallsPerProcess, Dispatch sends instead, so the reserved slots remain free.
	if err != nil || result.Status != Authorized || e.inFlight.countCalls() >= e.limits.CallsPerProcess {
		return result, err
	}
	return e.advanceIfStatus(ctx, id, Authorized)
}

func (e *Executor) advanceIfStatus(ctx context.Context, id string, status Status) (ActivityResult, error) {
	return e.store.runTransition(ctx, id, true, func(c *call) error {
		if c.Status != status {
			return nil
		}
		return e.advanceCall(ctx, c)
	})
}

// Dispatch sends a call that is Authorized or Deferred, or polls its task.
// If the call is claimed and has no task, Dispatch waits until it completes or its lease expires.
func (e *Executor) Dispatch(ctx context.Context, id string) (ActivityResult, error) {
	changes := e.hub.Watch(id)
	defer changes.Close()
	for leaseExtended := false; ; {
		result, err := e.store.runTransition(ctx, id, true, func(c *call) (err error) {
			if c.isPollingTask() {
				return e.pollTask(ctx, c)
			}
			if c.Status == Authorized || c.Status == Deferred || c.Status == Executing && c.dueIn <= 0 {
				c.leaseExtended = leaseExtended
				err = e.advanceCall(ctx, c)
				leaseExtended = c.leaseExtended
			}
			return err
		})
		if err != nil || result.Status != Executing || result.PollIn > 0 {
			return result, err
		}
		select {
		case <-ctx.Done():
			return result, ctx.Err()
		case <-changes.C:
		case <-time.After(result.DueIn):
		}
	}
}

// advanceCall authorizes c against the current configuration, and performs the resulting transition.
func (e *Executor) advanceCall(ctx context.Context, c *call) error {
	defer e.inFlight.trackCall(c)()
	auth, err := e.authorizer.authorizeCall(ctx, c)
	if err == nil {
		auth, err = e.store.applyBudgets(ctx, c, auth)
	}
	c.authorizedVersion = auth.configVersion
	if auth.tool != nil && c.IdentityOwnerID == "" && c.Decision == nil { // an account may have been connected since admission
		c.IdentityOwnerID = auth.tool.Connection.GetAccountOwner(c.AgentID, c.UserID)
	}
	switch {
	case err != nil:
		return err
	case c.isRestored():
		return e.store.completeCall(ctx, c, newRestoredResult())
	case c.isAwaitingReport():
		return e.store.completeCall(ctx, c, newUnreportedResult().requireOverdue())
	case c.Status == Executing && (auth.Effect != policy.Allow || !canResend(c, auth.tool)):
		return e.completeExpiredClaim(ctx, c)
	case auth.Effect == policy.Allow && getSchedulingOptions(auth).IsRemote:
		err = e.routeToPinnedQueue(ctx, c, auth)
	case auth.Effect == policy.Allow:
		err = e.sendCall(ctx, c, auth)
	case auth.Effect == policy.RequireApproval:
		err = e.approvals.requestApproval(ctx, c, auth)
	default:
		err = e.store.completeCall(ctx, c, newDeniedResult(auth.Decision))
	}
	e.store.recordBudgetConflict(c, err)
	if limitErr, ok := errors.AsType[*rateLimitError](err); ok {
		return e.store.completeCall(ctx, c, newDeniedResult(auth.ApplyRateLimit(limitErr.state)))
	}
	return e.store.completeIfOverWaitingLimit(ctx, c, auth, err)
}
