package invocation

import (
	"context"
	"fmt"
	"time"

	"toolgate/connectors"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// A call on a runtime is claimed only after its process is ready, so waiting cannot cause an unknown outcome.
// While a call is Deferred, due_at is its deadline.

const (
	// runtimeReserveTimeout is how long a step waits for a process to start. It is short, because the step's authorization can become outdated.
	runtimeReserveTimeout = 2 * time.Second
	// The bounds on the retry delay of a deferred call. The maximum limits the delay after a runtime restarts.
	minDeferredRetryDelay, maxDeferredRetryDelay = 50 * time.Millisecond, 5 * time.Second
	// ScheduleToStartTimeout is how long an activity waits on a pinned task queue before the workflow runs it on any worker.
	ScheduleToStartTimeout = 10 * time.Second
)

// getSchedulingOptions returns the zero value for a tool that needs no runtime.
func getSchedulingOptions(auth authorizationResult) connectors.SchedulingOptions {
	if runtime, ok := auth.tool.Connection.Upstream.(connectors.Runtime); ok {
		return runtime.GetSchedulingOptions()
	}
	return connectors.SchedulingOptions{}
}

// reserveUpstream returns the upstream to call. For a runtime, it reserves a process until release is called, or returns a Delay.
func reserveUpstream(ctx context.Context, auth authorizationResult, credential connectors.Credential) (_ connectors.Upstream, release func(), _ *connectors.Delay) {
	runtime, ok := auth.tool.Connection.Upstream.(connectors.Runtime)
	if !ok {
		return auth.tool.Connection.Upstream, func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeReserveTimeout)
	defer cancel()
	return runtime.Reserve(ctx, credential)
}

// routeToPinnedQueue sets c.queue, so that the workflow dispatches an allowed call on the task queue that its connection is pinned to.
func (e *Executor) routeToPinnedQueue(ctx context.Context, c *call, auth authorizationResult) error {
	queue := getSchedulingOptions(auth).TaskQueue
	hasWorker, err := runtimes.HasWorker(ctx, e.pool, queue)
	switch {
	case err != nil:
		return err
	case !hasWorker, c.Status == Deferred, c.Status == Authorized && c.dueIn < -ScheduleToStartTimeout:
		return e.deferCall(ctx, c, auth, runtimes.NewNoWorkerDelay(queue))
	case c.Status == Pending:
		err = e.store.commitUnclaimed(ctx, c, auth, Authorized, 0)
	}
	c.queue = queue
	return err
}

// deferCall moves a call whose runtime is not ready to Deferred, or completes it as failed if its deadline has passed.
func (e *Executor) deferCall(ctx context.Context, c *call, auth authorizationResult, delay *connectors.Delay) error {
	scheduling := getSchedulingOptions(auth)
	c.queue, c.retryIn = scheduling.TaskQueue, min(max(delay.RetryAfter, minDeferredRetryDelay), maxDeferredRetryDelay)
	switch {
	case c.Status != Deferred:
		auth.Effect, auth.Allowed, auth.ReasonCode, auth.Explanation = policy.DeferRuntime, false, delay.Code, delay.Message
		return e.store.commitUnclaimed(ctx, c, auth, Deferred, scheduling.WaitTimeout)
	case c.dueIn > 0:
		return nil
	case delay.Code == connectors.CodeRuntimeStarting && c.dueIn+scheduling.StartTimeout > 0:
		c.dueIn += scheduling.StartTimeout
		return nil
	}
	return e.store.completeCall(ctx, c, newDefiniteFailureResult(&connectors.Failure{
		Effect: connectors.EffectNone, Code: connectors.CodeRuntimeUnavailable, Retryable: true,
		Message: fmt.Sprintf("The call was not sent, since its runtime was not ready within %s (runtimeWaitSeconds). %s", scheduling.WaitTimeout, delay.Message),
		Details: jsonapi.MustMarshal(UnknownOutcomeDetails{Cause: delay.Code}),
	}))
}
