package invocation

import (
	"context"
	"encoding/json/jsontext"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/pubsub"
)

func TestTaskPollIntervalIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, c := range []struct {
			requestedMs   float64
			age, expected time.Duration
		}{
			{0, 0, time.Second}, {-5, 0, time.Second}, {1, 0, minTaskPollInterval}, {5000, 0, 5 * time.Second},
			{1e300, 0, time.Minute}, {500, 200 * time.Second, 10 * time.Second}, {500, time.Hour, time.Minute},
		} {
			task := upstreamTask{Upstream: &connectors.Task{PollIntervalMs: c.requestedMs}, StartedAt: time.Now().Add(-c.age)}
			assert.Equal(t, c.expected, task.getPollInterval(), c)
		}
	})
}

func TestUnconfirmedCancellationAndLongOutageAreUnknownOutcomes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pollFailure := &connectors.Failure{Message: "unreachable"}
		failing, recovered := &call{task: &upstreamTask{}}, &call{task: &upstreamTask{}}
		cancelling := &call{task: &upstreamTask{}, taskCancelReason: CodeCancelled}
		assert.Nil(t, failing.updateTaskTimers(pollFailure))
		assert.Nil(t, recovered.updateTaskTimers(pollFailure))
		assert.Nil(t, recovered.updateTaskTimers(nil))
		assert.Nil(t, cancelling.updateTaskTimers(nil))

		time.Sleep(maxTaskOutage + time.Second)
		assert.Nil(t, recovered.updateTaskTimers(pollFailure))
		for _, outcome := range []*terminalResult{failing.updateTaskTimers(pollFailure), cancelling.updateTaskTimers(nil)} {
			require.NotNil(t, outcome)
			assert.Equal(t, CodeOutcomeUnknown, outcome.getErrorCode())
		}
	})
}

// PollTask reports a task that needs the caller's input. It finishes once the caller has responded.
func (*fakeUpstream) PollTask(ctx context.Context, task *connectors.Task, call connectors.Call) (jsontext.Value, error) {
	if _, err := call.Elicitor.Elicit(ctx, formRequests); err != nil {
		task.Status = connectors.TaskNeedsInput
		return nil, nil
	}
	task.Status = connectors.TaskFinished
	return jsontext.Value("{}"), nil
}

func TestShutdownDoesNotCancelTaskThatNeedsInput(t *testing.T) {
	f := newFixture(t)
	f.upstream.onCall = func() error { return &connectors.Task{ID: "task"} }
	request := f.newWrite("on")
	request.ElicitationModes = mcpproto.FormMode
	id := f.submitRequest(request).ID
	f.Hub.Close()
	f.runStep(id, f.Executor.Dispatch)
	f.runStep(id, f.Executor.Dispatch)
	c := f.mustLoadCall(id)
	assert.Empty(t, c.taskCancelReason)
	assert.Equal(t, 1, c.InputRound)

	f.Hub = pubsub.NewHub()
	f.Components = New(f.Config)
	handle, err := f.Submitter.OpenHandle(t.Context(), request.Caller, id)
	require.NoError(t, err)
	defer handle.Close()
	var dispatch sync.WaitGroup
	t.Cleanup(dispatch.Wait)
	dispatch.Go(func() {
		_, err := f.Executor.Dispatch(t.Context(), id)
		assert.NoError(t, err)
	})
	handle.WatchesInput = true
	handle.WaitFor(t.Context(), testTimeout)
	isAccepted, err := handle.SubmitInputResponses(t.Context(), request.Caller, 2, map[string]connectors.InputResponse{"name": {Result: jsontext.Value(`{"action":"decline"}`)}})
	require.NoError(t, err)
	require.True(t, isAccepted)
	handle.WaitFor(t.Context(), testTimeout)
	assert.Equal(t, Succeeded, handle.Status)
	assert.Len(t, f.upstream.getCalls(), 1)
}
