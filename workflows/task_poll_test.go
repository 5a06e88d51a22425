package workflows

import (
	"testing"
	"time"

	"toolgate/internal/execution/invocation"
)

func TestTaskIsPolledAfterEachTimerOrSignal(t *testing.T) {
	const workerQueue = "toolgate-worker-1"
	polling := invocation.ActivityResult{Status: invocation.Executing, PollIn: time.Minute, WorkerQueue: workerQueue}
	runInvocation(t, newEnvironment(), map[time.Duration][]invocation.Signal{70 * time.Second: {invocation.SignalCancel}},
		activityRun{name: "Decide", result: polling},
		activityRun{name: "Dispatch", offset: time.Minute, result: polling, queue: workerQueue},
		activityRun{name: "Dispatch", offset: 70 * time.Second, result: invocation.ActivityResult{Status: invocation.Cancelled}, queue: workerQueue},
	)
}
