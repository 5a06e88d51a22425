package invocation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/redact"
)

const (
	// maxTaskOutage is how long polls may fail before the call completes as outcome_unknown.
	maxTaskOutage = 15 * time.Minute
	// taskCancelTimeout is how long an upstream has to stop a task before the call completes as outcome_unknown.
	taskCancelTimeout = time.Minute
)

// pollTask polls the task of c once. It then completes c, or schedules the next poll.
// Policies are not evaluated again, because the call has been sent. A poll needs only the account that sent it.
func (e *Executor) pollTask(ctx context.Context, c *call) error {
	if c.unsealErr != nil {
		return c.unsealErr
	}
	actor := c.GetCaller()
	actor.ConfigVersion = c.configVersion
	snap, err := e.authorizer.snapshots.Get(ctx, actor)
	if err != nil {
		return err
	}
	if c.filters, err = c.loadTaskFilters(snap); err != nil {
		return err
	}
	if c.taskCancelReason == "" && time.Since(c.task.StartedAt) > connectors.MaxTaskDuration {
		c.taskCancelReason = connectors.CodeTimeout
	}
	ctx, releaseResponseBytes := e.inFlight.responseBytes.WithMeter(context.WithoutCancel(ctx), e.limits)
	defer releaseResponseBytes()
	outcome, err := e.sendPoll(ctx, c, snap)
	pollFailure, isPollFailure := errors.AsType[*connectors.Failure](err)
	if err != nil && !isPollFailure {
		return err
	}
	if outcome == nil {
		outcome = c.updateTaskTimers(pollFailure)
	}
	if outcome == nil {
		return e.store.commitTask(ctx, c, &pgx.Batch{})
	}
	outcome.latency = time.Since(c.task.StartedAt)
	return e.commitOutcome(ctx, c, c.filters.filterOutcome(*outcome))
}

// sendPoll returns the call's outcome, or nil if its task is still running. A *connectors.Failure means that only this poll failed.
func (e *Executor) sendPoll(ctx context.Context, c *call, snap *snapshot.Snapshot) (*terminalResult, error) {
	if c.InputStatus == InputCancelled && e.IsShuttingDown() { // another round would be cancelled too, and count toward maxInputRounds
		return nil, nil
	}
	connection := snap.Catalog.FindConnection(c.ConnectionID)
	poller, account := e.findTaskTarget(c, connection)
	if poller == nil {
		return new(newUnknownResult(connectors.CodeTaskLost, "Its task can no longer be polled, because its connection or identity was disabled or changed.", nil)), nil
	}
	c.task.Queue = ""
	if runtime, ok := poller.(connectors.Runtime); ok && runtime.GetSchedulingOptions().IsRemote {
		c.queue = runtime.GetSchedulingOptions().TaskQueue
		return nil, &connectors.Failure{Code: connectors.CodeRuntimeUnavailable, Message: "No worker of the task queue " + c.queue + " has polled it"}
	}
	credential, err := e.catalog.Credentials.UnsealCredential(ctx, account)
	if gateway := snap.Gateways[c.GatewayID]; err == nil && gateway != nil {
		err = e.addGatewayHeaders(c, gateway, &credential)
	}
	if err != nil {
		return nil, err
	}
	credential.Caller, credential.ElicitationModes, credential.OmitsApps = c.getUpstreamCaller(), c.ElicitationModes, connection.OmitsApps
	scrubber := redact.NewScrubber(slices.Concat(credential.Secrets, c.task.Secrets, c.listEditorSecrets()))
	pollCtx, elicitor, finish := e.newCallContext(ctx, c, scrubber)
	task := c.task.Upstream
	task.ShouldCancel = c.taskCancelReason != ""
	result, err := poller.PollTask(pollCtx, task, connectors.Call{Credential: credential, Headers: c.headers, Elicitor: elicitor})
	finish()
	if task.IsProcessBound {
		c.task.Queue = e.workerQueue
	}

	switch {
	case task.Status == connectors.TaskNeedsInput && e.IsShuttingDown(): // the next process that polls the task asks the caller again
		return nil, nil
	case task.Status == connectors.TaskNeedsInput:
		c.taskCancelReason = connectors.CodeInputRequired
		return nil, nil
	case err == nil && task.Status == connectors.TaskFinished:
		return &terminalResult{status: Succeeded, result: scrubber.ScrubJSON(result)}, nil
	case err == nil:
		return nil, nil
	}
	failure := e.toScrubbedFailure(ctx, err, account, credential, scrubber)
	switch {
	case task.Status == connectors.TaskRunning:
		return nil, failure
	case task.Status == connectors.TaskCancelled && c.taskCancelReason != "":
		return new(c.newTaskCancelledResult(failure)), nil
	}
	return new(newSendFailureResult(c, failure)), nil
}

// findTaskTarget returns nil unless connection still has the destination and the account that started the task of c.
func (e *Executor) findTaskTarget(c *call, connection *catalog.CompiledConnection) (connectors.TaskPoller, *catalog.ProviderAccount) {
	if connection == nil || connection.Disabled {
		return nil, nil
	}
	poller, isPoller := connection.Upstream.(connectors.TaskPoller)
	account, err := connection.SelectAccount(c.AgentID, c.UserID)
	if !isPoller || err != nil || e.hashTaskTarget(connection, account) != c.task.TargetHash {
		return nil, nil
	}
	return poller, account
}

// updateTaskTimers records a poll that found no outcome, and returns outcome_unknown if a timeout has passed. pollFailure may be nil.
func (c *call) updateTaskTimers(pollFailure *connectors.Failure) *terminalResult {
	task := c.task
	if pollFailure == nil {
		task.FailingSince = time.Time{}
	} else if task.FailingSince.IsZero() {
		task.FailingSince = time.Now()
	}
	if c.taskCancelReason != "" && task.CancellingSince.IsZero() {
		task.CancellingSince = time.Now()
	}
	switch {
	case c.taskCancelReason != "" && time.Since(task.CancellingSince) > taskCancelTimeout:
		return new(newUnknownResult(c.taskCancelReason, c.explainTaskCancellation()+" The upstream did not confirm that the task has stopped.", nil))
	case pollFailure != nil && time.Since(task.FailingSince) > maxTaskOutage:
		explanation := fmt.Sprintf("Its task could not be polled for %d minutes: %s", maxTaskOutage/time.Minute, pollFailure.Message)
		return new(newUnknownResult(connectors.CodeTaskLost, explanation, nil))
	}
	return nil
}

// newTaskCancelledResult returns the result for a task that the upstream stopped after Toolgate cancelled it.
func (c *call) newTaskCancelledResult(confirmation *connectors.Failure) terminalResult {
	terminal := terminalResult{status: Failed, failure: &Error{Code: c.taskCancelReason, Message: c.explainTaskCancellation() + " " + confirmation.Message}}
	if c.taskCancelReason == CodeCancelled {
		terminal.status = Cancelled
	}
	return terminal
}

func (c *call) explainTaskCancellation() string {
	switch c.taskCancelReason {
	case codeTooManyTasks:
		return "The caller has too many running tasks (--max-calls-per-caller), so Toolgate cancelled this one."
	case connectors.CodeTimeout:
		return fmt.Sprintf("The call's task did not finish within %d hours, so Toolgate cancelled it.", connectors.MaxTaskDuration/time.Hour)
	case connectors.CodeInputRequired:
		return c.task.Upstream.InputProblem + ". Toolgate cancelled the call's task."
	default:
		return "The call was cancelled while it was running as a task."
	}
}
