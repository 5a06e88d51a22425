package invocation

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// An upstream can respond to a call with a task. The call then remains Executing under its claim token, without a lease:
// any worker may poll the task (task_poll.go), and none sends the call again.

const (
	defaultTaskPollInterval = time.Second
	minTaskPollInterval     = 100 * time.Millisecond
	// taskAgeDivisor makes the poll interval at least this fraction of the task's age.
	taskAgeDivisor = 20
	// taskCancelWaitTimeout is how long Handle.Cancel waits for the upstream to confirm a cancellation.
	taskCancelWaitTimeout = 5 * time.Second

	codeTooManyTasks = "too_many_tasks"
)

func getTaskAAD(id string) string { return id + "/task" }

// upstreamTask is the content of invocations.sealed_task. Its JSON keys must not change.
type upstreamTask struct {
	Upstream   *connectors.Task `json:"upstream"`
	TargetHash string           `json:"targetHash"`           // see hashTaskTarget
	Secrets    []string         `json:"secrets,omitempty"`    // those sent with the call, which its result may echo after they were rotated
	Queue      string           `json:"workerQueue,omitzero"` // of the worker that last polled it, if Upstream.IsProcessBound
	Filters    []taskFilter     `json:"resultFilters,omitempty"`

	StartedAt       time.Time `json:"startedAt"`
	FailingSince    time.Time `json:"failingSince,omitzero"` // the first of consecutive failed polls
	CancellingSince time.Time `json:"cancellingSince,omitzero"`
}

func (e *Executor) newUpstreamTask(task *connectors.Task, auth authorizationResult, credential connectors.Credential) *upstreamTask {
	return &upstreamTask{Upstream: task, TargetHash: e.hashTaskTarget(auth.tool.Connection, auth.account), Secrets: credential.Secrets, Filters: listTaskFilters(auth.ResultFilters), StartedAt: time.Now()}
}

// hashTaskTarget identifies the upstream and the account that have a task. Unlike TargetFingerprint, it is independent of the tool's version.
func (e *Executor) hashTaskTarget(connection *catalog.CompiledConnection, account *catalog.ProviderAccount) string {
	return e.keys.HashStrings("task", connection.Upstream.GetDestination(), account.Fingerprint)
}

func (t *upstreamTask) getPollInterval() time.Duration {
	requestedMs := min(t.Upstream.PollIntervalMs, float64(connectors.MaxTaskPollInterval.Milliseconds()))
	interval := cmp.Or(time.Duration(max(requestedMs, 0))*time.Millisecond, defaultTaskPollInterval)
	if !t.CancellingSince.IsZero() {
		return max(min(interval, defaultTaskPollInterval), minTaskPollInterval)
	}
	return min(max(interval, minTaskPollInterval, time.Since(t.StartedAt)/taskAgeDivisor), connectors.MaxTaskPollInterval)
}

// isPollingTask reports whether the next step of c polls its task.
func (c *call) isPollingTask() bool { return c.Status == Executing && c.HasTask && !c.isRestored() }

// commitNewTask stores the task that the upstream returned for c. Like commitOutcome, it retries a transient error until the process exits.
// A task cannot be rejected, because it is already running, so one that exceeds the caller's limit is cancelled.
func (e *Executor) commitNewTask(ctx context.Context, c *call) error {
	if c.task.Upstream.IsProcessBound {
		c.task.Queue = e.workerQueue
	}
	err := e.retryCommit(ctx, c, func() error {
		batch := &pgx.Batch{}
		batch.Queue(`
			UPDATE invocations SET task_cancel_reason = $2 WHERE id = $1 AND sealed_task IS NULL AND ended_at IS NULL AND $5 <= (
				SELECT count(*) FROM invocations WHERE sealed_task IS NOT NULL AND ended_at IS NULL AND company_id = $3 AND $4 IN (token_id, agent_id))`,
			c.ID, codeTooManyTasks, c.CompanyID, getCallerID(&c.Invocation), e.limits.CallsPerCaller)
		audit.QueueEvent(batch, c.GetCaller(), c.newAuditEvent("task_started", "", "task_started", eventDetails{}))
		return e.store.commitTask(ctx, c, batch)
	})
	if err == nil {
		e.hub.Publish(c.ID, new(c.Invocation))
	}
	return err
}

// commitTask adds the update of c.task to batch, commits it, and schedules the next poll. An earlier cancel reason takes precedence.
func (s *Store) commitTask(ctx context.Context, c *call, batch *pgx.Batch) error {
	c.dueIn = c.task.getPollInterval()
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET sealed_task = $4, due_at = clock_timestamp() + $5, task_cancel_reason = coalesce(nullif(task_cancel_reason, ''), $6)
			WHERE `+casPredicate+` RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`,
		c.ID, string(Executing), c.ClaimToken, s.keys.Seal(getTaskAAD(c.ID), jsonapi.MustMarshal(c.task)), c.dueIn, c.taskCancelReason)
	err := s.commits.SendBatch(ctx, batch)
	c.HasTask = c.HasTask || err == nil
	return err
}

// cancelTask records that actor cancels the call's task, and waits up to taskCancelWaitTimeout for the call to complete.
// It returns an error if the call is still open.
func (h *Handle) cancelTask(ctx context.Context, actor access.Actor) error {
	s := h.submitter
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET task_cancel_reason = $4 WHERE `+casPredicate+` AND task_cancel_reason = '' RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`, h.ID, string(Executing), h.ClaimToken, CodeCancelled)
	audit.QueueEvent(batch, actor, h.newAuditEvent("task_cancel_requested", "", CodeCancelled, eventDetails{}))
	if err := db.SendBatch(ctx, s.pool, batch); err == nil {
		s.approvals.signalWorkflow(ctx, h.getRef(), SignalCancel)
	} else if !db.IsCASConflict(err) {
		return err
	}
	h.CancelInput(ctx, actor)
	ctx, cancel := context.WithTimeout(ctx, taskCancelWaitTimeout)
	defer cancel()
	if h.waitUntil(ctx, func(inv *Invocation) bool { return inv.Status.IsTerminal() }); !h.Status.IsTerminal() {
		return apierror.Conflict("cancellation_pending", "Toolgate is cancelling the call's task, but the upstream has not confirmed that yet. The call's result will report the outcome")
	}
	return nil
}

// CancelFutureTask makes the first poll cancel the task that the upstream may return for a call that is being sent. It has no effect on any other call.
func (h *Handle) CancelFutureTask(ctx context.Context) error {
	if h.Status != Executing || h.HasTask {
		return nil
	}
	_, err := h.submitter.pool.Exec(ctx, `UPDATE invocations SET task_cancel_reason = $2 WHERE id = $1 AND ended_at IS NULL AND task_cancel_reason = ''`, h.ID, CodeCancelled)
	return err
}
