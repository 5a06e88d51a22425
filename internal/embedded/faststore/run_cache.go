package faststore

import (
	"sync"

	enumsspb "go.temporal.io/server/api/enums/v1"
	persistencespb "go.temporal.io/server/api/persistence/v1"
	"go.temporal.io/server/common/persistence"
	"go.temporal.io/server/service/history/tasks"
	"google.golang.org/protobuf/proto"
)

const maxCachedRuns = 4096

// newRunCache caches the runs that have been created and not modified since. Temporal does not cache a run that it
// starts, and would reload it with nine queries. The cache is valid because only this process writes to the database.
type newRunCache struct {
	mu   sync.Mutex
	runs map[string]*cachedRun
}

type cachedRun struct {
	namespaceID, workflowID string
	state                   persistence.InternalWorkflowMutableState
	taskTimeouts            []taskTimeout
	committed               bool
}

// taskTimeout is the timer task that times out the workflow task of scheduledEventID.
type taskTimeout struct {
	tasks.Key
	scheduledEventID int64
}

// add caches a run before its commit, so that any later write evicts it. getState ignores the run until markCommitted is called.
func (c *newRunCache) add(w *persistence.InternalWorkflowSnapshot) (markCommitted func()) {
	run := &cachedRun{namespaceID: w.NamespaceID, workflowID: w.WorkflowID, state: persistence.InternalWorkflowMutableState{
		ExecutionInfo: w.ExecutionInfoBlob, ExecutionState: w.ExecutionStateBlob, NextEventID: w.NextEventID, DBRecordVersion: w.DBRecordVersion,
	}}
	for _, task := range w.Tasks[tasks.CategoryTimer] {
		var timer persistencespb.TimerTaskInfo
		if proto.Unmarshal(task.Blob.Data, &timer) == nil && timer.TaskType == enumsspb.TASK_TYPE_WORKFLOW_TASK_TIMEOUT {
			run.taskTimeouts = append(run.taskTimeouts, taskTimeout{task.Key, timer.EventId})
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.runs == nil || len(c.runs) >= maxCachedRuns {
		c.runs = map[string]*cachedRun{}
	}
	c.runs[w.RunID] = run
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		run.committed = true
	}
}

func (c *newRunCache) getState(r *persistence.GetWorkflowExecutionRequest) *persistence.InternalWorkflowMutableState {
	c.mu.Lock()
	defer c.mu.Unlock()
	run := c.runs[r.RunID]
	if run == nil || !run.committed || run.namespaceID != r.NamespaceID || run.workflowID != r.WorkflowID {
		return nil
	}
	return new(run.state)
}

// evict must precede any write to a run. It returns the run, or nil if it was not cached.
func (c *newRunCache) evict(runID string) *cachedRun {
	c.mu.Lock()
	defer c.mu.Unlock()
	run := c.runs[runID]
	delete(c.runs, runID)
	return run
}

// buildTimeoutDeletions returns the rows that delete the first workflow task's timers, if w completes that task.
// Otherwise Temporal would load the whole workflow when such a timer fires, only to discard it.
func (r *cachedRun) buildTimeoutDeletions(shardID int32, w *persistence.InternalWorkflowMutation) (rows []row) {
	for _, timeout := range r.taskTimeouts {
		if timeout.scheduledEventID != w.ExecutionInfo.WorkflowTaskScheduledEventId {
			rows = append(rows, row{deleteTimerTask, []any{shardID, timeout.FireTime.UTC(), timeout.TaskID}})
		}
	}
	return rows
}
