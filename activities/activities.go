// Package activities implements the Temporal activities. They receive IDs, and read all state, including approvals, from PostgreSQL.
package activities

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/temporal"
	"golang.org/x/sync/semaphore"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/delivery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/management/alerts"
	"toolgate/internal/operations/retention"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/retry"
)

// Activities holds the dependencies of the activities, which are its methods. names.go lists them.
type Activities struct {
	Pool        *pgxpool.Pool
	Hub         *pubsub.Hub
	Log         *slog.Logger
	Workflows   invocation.WorkflowClient
	Invocations *invocation.Store
	Executor    *invocation.Executor
	Deliveries  *delivery.Service
	Notifier    *notify.Service
	Alerts      *alerts.Service
	Retention   *retention.Job
	Disk        *diskspace.Monitor
	Catalog     catalog.Services
	Runtimes    *runtimes.Service
}

// DecideInvocation authorizes a pending call, and sends it if it is allowed.
func (a *Activities) DecideInvocation(ctx context.Context, id string) (invocation.ActivityResult, error) {
	return a.runStep(ctx, id, a.Executor.Decide)
}

// ProcessApproval sends an approved call, or performs a due expiry, reminder or escalation.
func (a *Activities) ProcessApproval(ctx context.Context, id string) (invocation.ActivityResult, error) {
	return a.runStep(ctx, id, a.Executor.ProcessApproval)
}

// DispatchInvocation sends a deferred or pinned call, or completes one whose send was interrupted.
func (a *Activities) DispatchInvocation(ctx context.Context, id string) (invocation.ActivityResult, error) {
	defer startHeartbeats(ctx)()
	return a.runStep(ctx, id, a.Executor.Dispatch)
}

// startHeartbeats records activity heartbeats until stop is called.
func startHeartbeats(ctx context.Context) (stop func()) {
	heartbeatCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		for retry.Sleep(heartbeatCtx, HeartbeatTimeout/4) {
			activity.RecordHeartbeat(ctx)
		}
	}()
	return stop
}

func (a *Activities) runStep(ctx context.Context, id string, step func(context.Context, string) (invocation.ActivityResult, error)) (invocation.ActivityResult, error) {
	result, err := a.Executor.RunStep(ctx, id, step)
	return result, toTemporalError(err)
}

// SendWebhook makes one attempt to push a delivery. If a retry is due, it returns an error with that NextRetryDelay.
func (a *Activities) SendWebhook(ctx context.Context, id string) error {
	retryIn, err := a.Deliveries.Push(ctx, id)
	if err != nil || retryIn == 0 {
		return toTemporalError(err)
	}
	return temporal.NewApplicationErrorWithOptions("the webhook did not accept the delivery", "NotDelivered",
		temporal.ApplicationErrorOptions{NextRetryDelay: retryIn, Category: temporal.ApplicationErrorCategoryBenign})
}

// inlineWebhookPermits bounds the number of CallQueue slots that slow webhooks can occupy.
var inlineWebhookPermits = semaphore.NewWeighted(200)

// TrySendWebhookInline makes the first push attempt from the invocation's workflow. done is false if another attempt is needed.
func (a *Activities) TrySendWebhookInline(ctx context.Context, id string) (done bool, _ error) {
	if !inlineWebhookPermits.TryAcquire(1) {
		return false, nil
	}
	defer inlineWebhookPermits.Release(1)
	retryIn, err := a.Deliveries.Push(ctx, id)
	return err == nil && retryIn == 0, nil
}

// ExecuteRuntimeCommand runs the runtime_commands row id on this worker.
func (a *Activities) ExecuteRuntimeCommand(ctx context.Context, id ids.UUID) error {
	defer startHeartbeats(ctx)()
	return a.Runtimes.RunCommand(ctx, id)
}

// SendNotifications sends a channel's due notifications, oldest first. It starts no further send after 5 s.
func (a *Activities) SendNotifications(ctx context.Context, channelID ids.UUID) (notify.Backlog, error) {
	for startTime := time.Now(); ; {
		backlog, err := a.Notifier.SendOrAbandonNext(ctx, channelID)
		if err != nil || backlog != (notify.Backlog{}) || time.Since(startTime) > 5*time.Second {
			return backlog, toTemporalError(err)
		}
	}
}

// toTemporalError makes a permanent error non-retryable. It omits the error's text, which is logged, from the workflow history.
func toTemporalError(err error) error {
	switch {
	case !retry.IsPermanent(err):
		return err
	case apierror.IsNotFound(err):
		return temporal.NewNonRetryableApplicationError("the invocation does not exist", "NotFound", nil)
	}
	return temporal.NewNonRetryableApplicationError("the activity failed with a permanent error; see Toolgate's log", "Permanent", nil)
}
