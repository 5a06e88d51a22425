package workflows

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/mock"
	"github.com/stretchr/testify/require"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/testsuite"
	"go.temporal.io/sdk/workflow"

	"toolgate/activities"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/platform/ids"
)

const testInvocationID = "inv_test"

// activityRun is one expected execution of an activity: its name, its start on the simulated clock, and what it returns.
type activityRun struct {
	name   string
	offset time.Duration
	result invocation.ActivityResult
	err    error
	queue  string // if set, the task queue that it must run on
}

func newEnvironment() *testsuite.TestWorkflowEnvironment {
	var suite testsuite.WorkflowTestSuite
	suite.SetLogger(log.NewStructuredLogger(slog.New(slog.DiscardHandler)))
	env := suite.NewTestWorkflowEnvironment()
	for name, function := range new(activities.Activities).GetFunctions() {
		env.RegisterActivityWithOptions(function, activity.RegisterOptions{Name: name})
	}
	env.SetTestTimeout(time.Minute)
	env.SetStartWorkflowOptions(client.StartWorkflowOptions{ID: testInvocationID})
	return env
}

// runInvocation executes the workflow with signals at the given offsets, and requires exactly the expected activity runs.
func runInvocation(t *testing.T, env *testsuite.TestWorkflowEnvironment, signals map[time.Duration][]invocation.Signal, expected ...activityRun) {
	t.Helper()
	var mutex sync.Mutex
	runCount, startTime := 0, env.Now()
	for _, name := range []string{"Decide", "Review", "Dispatch"} {
		env.OnActivity(name, mock.Anything, testInvocationID).Return(func(ctx context.Context, _ string) (invocation.ActivityResult, error) {
			mutex.Lock()
			defer mutex.Unlock()
			if runCount++; runCount > len(expected) {
				return invocation.ActivityResult{}, temporal.NewNonRetryableApplicationError("unexpected run of "+name, "Test", nil)
			}
			run := expected[runCount-1]
			assert.Equal(t, run.name, name, "run %d", runCount)
			assert.InDelta(t, run.offset.Seconds(), env.Now().Sub(startTime).Seconds(), 20, "start of run %d", runCount)
			if run.queue != "" {
				assert.Equal(t, run.queue, activity.GetInfo(ctx).TaskQueue)
			}
			return run.result, run.err
		})
	}
	for offset, names := range signals {
		env.RegisterDelayedCallback(func() {
			for _, name := range names[1:] {
				env.SignalWorkflowSkippingWorkflowTask(string(name), nil)
			}
			env.SignalWorkflow(string(names[0]), nil)
		}, offset)
	}
	env.ExecuteWorkflow(RunInvocation)

	require.Equal(t, len(expected), runCount)
	last := expected[len(expected)-1]
	if last.err != nil {
		require.ErrorContains(t, env.GetWorkflowError(), "corrupt")
		return
	}
	var result invocation.ActivityResult
	require.NoError(t, env.GetWorkflowResult(&result))
	assert.Equal(t, last.result, result)
}

func TestInvocationTransitions(t *testing.T) {
	type signalMap = map[time.Duration][]invocation.Signal
	const hour, day = time.Hour, 24 * time.Hour
	newResult := func(status invocation.Status) invocation.ActivityResult {
		return invocation.ActivityResult{Status: status}
	}
	newAwaitingResult := func(dueIn, reminderIn time.Duration) invocation.ActivityResult {
		return invocation.ActivityResult{Status: invocation.AwaitingApproval, DueIn: dueIn, ReminderIn: reminderIn}
	}
	requestApproval := activityRun{name: "Decide", result: newAwaitingResult(day, 0)}
	succeeded := newResult(invocation.Succeeded)
	for name, tc := range map[string]struct {
		signals  signalMap
		expected []activityRun
	}{
		"allowed": {nil, []activityRun{{name: "Decide", result: succeeded}}},
		"denied":  {nil, []activityRun{{name: "Decide", result: newResult(invocation.Denied)}}},
		"approved": {signalMap{hour: {invocation.SignalApprove}}, []activityRun{
			requestApproval, {name: "Review", offset: hour, result: succeeded},
		}},
		"approved while the process is at its call limit": {signalMap{hour: {invocation.SignalApprove}}, []activityRun{
			requestApproval, {name: "Review", offset: hour, result: newResult(invocation.Authorized)}, {name: "Dispatch", offset: hour, result: succeeded},
		}},
		"declined": {signalMap{hour: {invocation.SignalDecline}}, []activityRun{
			requestApproval, {name: "Review", offset: hour, result: newResult(invocation.Denied)},
		}},
		"cancelled": {signalMap{hour: {invocation.SignalCancel}}, []activityRun{
			requestApproval, {name: "Review", offset: hour, result: newResult(invocation.Cancelled)},
		}},
		"expired": {nil, []activityRun{requestApproval, {name: "Review", offset: day, result: newResult(invocation.Expired)}}},
		"reminders, then expiry": {nil, []activityRun{
			{name: "Decide", result: newAwaitingResult(day, 10*hour)},
			{name: "Review", offset: 10 * hour, result: newAwaitingResult(14*hour, 10*hour)},
			{name: "Review", offset: 20 * hour, result: newAwaitingResult(4*hour, 10*hour)},
			{name: "Review", offset: day, result: newResult(invocation.Expired)},
		}},
		"lost signal, recovered by the reconciler": {signalMap{2 * hour: {invocation.SignalReconcile}}, []activityRun{
			requestApproval, {name: "Review", offset: 2 * hour, result: succeeded},
		}},
		"lost signal, recovered by the timer": {nil, []activityRun{requestApproval, {name: "Review", offset: day, result: newResult(invocation.Denied)}}},
		"signals without an approval decision cause one read and approve nothing": {
			signalMap{hour: {invocation.SignalApprove, invocation.SignalApprove, invocation.SignalReconcile, "unknown"}}, []activityRun{
				requestApproval, {name: "Review", offset: hour, result: newAwaitingResult(23*hour, 0)}, {name: "Review", offset: day, result: newResult(invocation.Expired)},
			}},
		"restarted while claimed": {nil, []activityRun{{name: "Decide", result: newResult(invocation.Executing)}, {name: "Dispatch", result: newResult(invocation.Failed)}}},
		"deferred until its deadline": {nil, []activityRun{
			{name: "Decide", result: invocation.ActivityResult{Status: invocation.Deferred, RetryIn: 2 * hour, DueIn: 3 * hour}},
			{name: "Dispatch", offset: 2 * hour, result: invocation.ActivityResult{Status: invocation.Deferred, RetryIn: 2 * hour, DueIn: hour}},
			{name: "Dispatch", offset: 3 * hour, result: newResult(invocation.Failed)},
		}},
		"pinned": {nil, []activityRun{
			{name: "Decide", result: invocation.ActivityResult{Status: invocation.Authorized, Queue: "gpu"}},
			{name: "Dispatch", queue: runtimes.GetPinnedQueue("gpu"), result: succeeded},
		}},
		"transient errors are retried": {nil, []activityRun{
			{name: "Decide", err: errors.New("database down")}, {name: "Decide", result: newResult(invocation.Executing)},
			{name: "Dispatch", err: errors.New("database down")}, {name: "Dispatch", result: succeeded},
		}},
		"a permanent error is not retried": {nil, []activityRun{
			{name: "Decide", err: temporal.NewNonRetryableApplicationError("corrupt", "Permanent", nil)},
		}},
	} {
		t.Run(name, func(t *testing.T) { runInvocation(t, newEnvironment(), tc.signals, tc.expected...) })
	}
}

func TestInvocationStartsDeliveryOnlyIfFirstPushFails(t *testing.T) {
	for _, firstPushDone := range []bool{true, false} {
		env := newEnvironment()
		env.RegisterWorkflowWithOptions(PushDelivery, workflow.RegisterOptions{Name: DeliveryName})
		env.OnActivity(activities.TrySendWebhookInlineName, mock.Anything, "dlv_test").Return(firstPushDone, nil).Once()
		if !firstPushDone {
			env.OnActivity(activities.SendWebhookName, mock.Anything, "dlv_test").Return(nil).Maybe()
		}
		childStarted := false
		env.SetOnChildWorkflowStartedListener(func(info *workflow.Info, _ workflow.Context, _ converter.EncodedValues) {
			childStarted = info.WorkflowExecution.ID == "dlv_test"
		})
		runInvocation(t, env, nil, activityRun{name: "Decide", result: invocation.ActivityResult{Status: invocation.Succeeded, PushID: "dlv_test"}})
		assert.Equal(t, !firstPushDone, childStarted)
	}
}

func TestDeliveryRetriesUntilPermanentError(t *testing.T) {
	env := newEnvironment()
	env.OnActivity(activities.SendWebhookName, mock.Anything, testInvocationID).Return(errors.New("database down")).Times(3)
	env.OnActivity(activities.SendWebhookName, mock.Anything, testInvocationID).Return(temporal.NewNonRetryableApplicationError("corrupt", "Permanent", nil)).Once()
	env.ExecuteWorkflow(PushDelivery)
	require.ErrorContains(t, env.GetWorkflowError(), "corrupt")
	env.AssertExpectations(t)
}

func TestSendChannelNotificationsWaitsForRetryAndReturnsWhenEmpty(t *testing.T) {
	env, channelID := newEnvironment(), ids.New()
	startTime := env.Now()
	for _, backlog := range []notify.Backlog{{}, {DueIn: time.Hour}, {Empty: true}} {
		env.OnActivity(activities.SendNotificationsName, mock.Anything, channelID).Return(backlog, nil).Once()
	}
	env.ExecuteWorkflow(SendChannelNotifications, channelID)
	require.NoError(t, env.GetWorkflowError())
	env.AssertExpectations(t)
	assert.InDelta(t, time.Hour.Seconds(), env.Now().Sub(startTime).Seconds(), 20)
}
