// Package workflows contains Toolgate's deterministic Temporal code. PostgreSQL stores all state, including approvals.
// A workflow has only IDs, waits on timers and signals, and reloads the row in each activity. It can therefore be restarted from its ID.
package workflows

import (
	"cmp"
	"time"

	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"toolgate/activities"
)

// Invocations have their own task queue, so that slow webhooks and connection refreshes cannot delay them.
const (
	CallQueue       = "toolgate"
	BackgroundQueue = "toolgate-background"
)

// activityTimeout exceeds the maximum timeout of a connection plus the time to commit the outcome.
const activityTimeout = 35 * time.Minute

var (
	// retryForever is for idempotent activities, which fail only while the database is unavailable.
	retryForever = &temporal.RetryPolicy{InitialInterval: 200 * time.Millisecond, MaximumInterval: 5 * time.Second}
	// noRetry is for activities that the caller or the next scheduled run repeats.
	noRetry = &temporal.RetryPolicy{MaximumAttempts: 1}
)

// RunInvocation runs the invocation whose ID is the workflow ID. An allowed call completes within the first workflow task.
func RunInvocation(ctx workflow.Context) (activities.InvocationResult, error) {
	state := &invocationState{id: workflow.GetInfo(ctx).WorkflowExecution.ID}
	err := state.executeLocalActivity(ctx, activities.DecideInvocationName)
	for err == nil && !state.Status.IsTerminal() {
		switch state.Status {
		case activities.StatusAwaitingApproval:
			err = state.awaitApproval(ctx)
		case activities.StatusDeferred:
			waitForSignal(ctx, min(state.RetryIn, state.DueIn))
			err = state.dispatchInvocation(ctx)
		default:
			if state.PollIn > 0 { // the upstream runs the call as a task
				waitForSignal(ctx, state.PollIn)
				if workflow.GetInfo(ctx).GetContinueAsNewSuggested() {
					return state.InvocationResult, workflow.NewContinueAsNewError(ctx, InvocationName)
				}
			}
			err = state.dispatchInvocation(ctx)
		}
	}
	if err == nil && state.PushID != "" {
		err = startDelivery(ctx, state.PushID)
	}
	drainSignals(ctx)
	return state.InvocationResult, err
}

type invocationState struct {
	activities.InvocationResult
	id string
}

// executeLocalActivity runs a step without a round trip to the Temporal server, and stores its result in s.
func (s *invocationState) executeLocalActivity(ctx workflow.Context, activityName string) error {
	ctx = workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{ScheduleToCloseTimeout: 365 * 24 * time.Hour, StartToCloseTimeout: activityTimeout, RetryPolicy: retryForever})
	return s.readActivityResult(ctx, workflow.ExecuteLocalActivity(ctx, activityName, s.id))
}

// awaitApproval waits for a signal, the next reminder or the deadline, and then runs ProcessApproval.
func (s *invocationState) awaitApproval(ctx workflow.Context) error {
	waitForSignal(ctx, min(s.DueIn, cmp.Or(s.ReminderIn, s.DueIn)))
	return s.executeLocalActivity(ctx, activities.ProcessApprovalName)
}

// dispatchInvocation runs DispatchInvocation on s.WorkerQueue or on the pinned task queue, if either is set. If that times out, it runs the activity
// on the workflow's own queue, where any worker can defer or complete the call.
func (s *invocationState) dispatchInvocation(ctx workflow.Context) error {
	defaultOptions := workflow.ActivityOptions{StartToCloseTimeout: activityTimeout, HeartbeatTimeout: activities.HeartbeatTimeout, RetryPolicy: retryForever}
	if s.Queue != "" || s.WorkerQueue != "" {
		pinnedOptions := defaultOptions
		pinnedOptions.TaskQueue, pinnedOptions.ScheduleToStartTimeout = cmp.Or(s.WorkerQueue, activities.GetPinnedTaskQueue(s.Queue)), activities.ScheduleToStartTimeout
		if s.Status == activities.StatusDeferred {
			pinnedOptions.ScheduleToStartTimeout = min(activities.ScheduleToStartTimeout, max(s.DueIn, time.Second))
		}
		if err := s.executeDispatchActivity(ctx, pinnedOptions); !temporal.IsTimeoutError(err) {
			return err
		}
	}
	return s.executeDispatchActivity(ctx, defaultOptions)
}

func (s *invocationState) executeDispatchActivity(ctx workflow.Context, options workflow.ActivityOptions) error {
	ctx = workflow.WithActivityOptions(ctx, options)
	return s.readActivityResult(ctx, workflow.ExecuteActivity(ctx, activities.DispatchInvocationName, s.id))
}

func (s *invocationState) readActivityResult(ctx workflow.Context, future workflow.Future) error {
	s.InvocationResult = activities.InvocationResult{}
	return future.Get(ctx, &s.InvocationResult)
}

// waitForSignal returns after timeout, or at the first signal.
func waitForSignal(ctx workflow.Context, timeout time.Duration) {
	timerCtx, cancel := workflow.WithCancel(ctx)
	defer cancel()
	selector := workflow.NewSelector(ctx).AddFuture(workflow.NewTimer(timerCtx, max(timeout, 0)), func(workflow.Future) {})
	for _, signal := range activities.Signals {
		selector.AddReceive(workflow.GetSignalChannel(ctx, string(signal)), func(workflow.ReceiveChannel, bool) {})
	}
	selector.Select(ctx)
	drainSignals(ctx)
}

// drainSignals discards all buffered signals. One reload of the row handles any number of them.
func drainSignals(ctx workflow.Context) {
	for _, name := range workflow.GetUnhandledSignalNames(ctx) {
		for channel := workflow.GetSignalChannel(ctx, name); channel.Len() > 0; {
			channel.ReceiveAsync(nil)
		}
	}
}
