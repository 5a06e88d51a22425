package worker

import (
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/history/v1"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"toolgate/workflows"
)

// loadHistories returns the histories of every release, by path. `make histories` records them.
func loadHistories(t *testing.T) map[string]*history.History {
	paths, err := filepath.Glob("testdata/histories/*/*.json")
	require.NoError(t, err)
	recorded := map[string]*history.History{}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		recorded[path], err = client.HistoryFromJSON(strings.NewReader(string(text)), client.HistoryJSONOptions{})
		require.NoError(t, err, path)
	}
	return recorded
}

func getWorkflowType(recorded *history.History) string {
	return recorded.Events[0].GetWorkflowExecutionStartedEventAttributes().WorkflowType.Name
}

func replayHistory(name string, workflowFunc any, recorded *history.History) error {
	replayer, err := worker.NewWorkflowReplayerWithOptions(worker.WorkflowReplayerOptions{DisableDeadlockDetection: true})
	if err != nil {
		return err
	}
	replayer.RegisterWorkflowWithOptions(workflowFunc, workflow.RegisterOptions{Name: name})
	return replayer.ReplayWorkflowHistory(log.NewStructuredLogger(slog.New(slog.DiscardHandler)), recorded)
}

// If this fails, a workflow that an earlier release started cannot continue. Guard the change with workflow.GetVersion.
func TestWorkflowsReplayEveryRecordedHistory(t *testing.T) {
	registered := maps.Clone(callWorkflows)
	maps.Copy(registered, backgroundWorkflows)
	unrecorded := maps.Clone(registered)
	for path, recorded := range loadHistories(t) {
		name := getWorkflowType(recorded)
		delete(unrecorded, name)
		require.Contains(t, registered, name, path)
		assert.NoError(t, replayHistory(name, registered[name], recorded), path)
	}
	assert.Empty(t, unrecorded, "add these to e2e/histories_test.go, and run make histories")
}

func TestReplayDetectsAddedCommand(t *testing.T) {
	modifiedWorkflow := func(ctx workflow.Context) (any, error) {
		if err := workflow.Sleep(ctx, time.Second); err != nil {
			return nil, err
		}
		return workflows.RunInvocation(ctx)
	}
	var replayCount int
	for path, recorded := range loadHistories(t) {
		if getWorkflowType(recorded) == workflows.InvocationName {
			replayCount++
			assert.ErrorContains(t, replayHistory(workflows.InvocationName, modifiedWorkflow, recorded), "TMPRL1100", path)
		}
	}
	assert.NotZero(t, replayCount)
}
