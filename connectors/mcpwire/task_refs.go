package mcpwire

import (
	"sync"
	"time"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
)

// TaskRefs retains the session or process of each running task, so that it is not closed as idle between polls.
// A reference expires unless it is renewed, because another Toolgate process may complete the task. The zero value is ready for use.
type TaskRefs[T any] struct {
	refs sync.Map // connectors.Task.Key to *taskRef[T]
}

type taskRef[T any] struct {
	value   T
	timeout time.Duration
	timer   *time.Timer
	release func()
}

// Add stores value for task, which must have none. It calls release once the reference is removed or has expired.
func (r *TaskRefs[T]) Add(task *connectors.Task, value T, release func()) {
	key, timeout := task.Key, connectors.MaxTaskDuration
	if task.IsProcessBound { // every poll runs in this process, and renews the reference
		timeout = 30 * connectors.MaxTaskPollInterval
	}
	ref := &taskRef[T]{value: value, timeout: timeout, release: release, timer: time.AfterFunc(timeout, func() { r.Remove(key) })}
	if _, isDuplicate := r.refs.LoadOrStore(key, ref); isDuplicate { // a concurrent poll has stored its own
		ref.timer.Stop()
		release()
	}
}

// Renew returns the value for key, and restarts its timeout.
func (r *TaskRefs[T]) Renew(key ids.UUID) (value T, isFound bool) {
	stored, isFound := r.refs.Load(key)
	if !isFound {
		return value, false
	}
	ref := stored.(*taskRef[T])
	ref.timer.Reset(ref.timeout)
	return ref.value, true
}

// Remove releases the reference for key, if there is one.
func (r *TaskRefs[T]) Remove(key ids.UUID) {
	if stored, isFound := r.refs.LoadAndDelete(key); isFound {
		ref := stored.(*taskRef[T])
		ref.timer.Stop()
		ref.release()
	}
}
