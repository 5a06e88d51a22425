package activities

import (
	"context"
	"errors"
	"time"

	"go.temporal.io/sdk/activity"

	"toolgate/internal/management/reporting"
	"toolgate/internal/operations/retention"
	"toolgate/internal/platform/retry"
)

// RetentionTimeLimit is the time after which DeleteExpiredRows starts no further batch. The next run continues.
const RetentionTimeLimit = 3 * time.Minute

// SealAudit appends unsealed audit events to their hash chains, and returns their number.
func (a *Activities) SealAudit(ctx context.Context) (int, error) {
	return runScheduled(ctx, a, a.Retention.Chain.SealAll)
}

// DeleteExpiredRows deletes the rows whose retention period has passed. On a full disk, it then returns the freed space to the file system.
func (a *Activities) DeleteExpiredRows(ctx context.Context) (retention.DeletedCounts, error) {
	return runScheduled(ctx, a, func(ctx context.Context) (retention.DeletedCounts, error) {
		deletedCounts, err := a.Retention.DeleteExpiredRows(ctx, RetentionTimeLimit)
		return deletedCounts, errors.Join(err, a.Disk.Reclaim(ctx, a.Pool))
	})
}

// AggregateCallStats adds the calls that completed since its last run to call_stats.
func (a *Activities) AggregateCallStats(ctx context.Context) error {
	return runScheduledVoid(ctx, a, func(ctx context.Context) error { return reporting.AggregateCallStats(ctx, a.Pool) })
}

// ListDueConnections lists the connections whose health and catalog should be checked.
func (a *Activities) ListDueConnections(ctx context.Context) ([]ConnectionRef, error) {
	return runScheduled(ctx, a, a.Catalog.Syncer.ListDueConnections)
}

// RefreshConnection checks one connection's health, and refreshes its catalog.
func (a *Activities) RefreshConnection(ctx context.Context, ref ConnectionRef) error {
	return a.Catalog.Syncer.RefreshInBackground(ctx, ref)
}

// EnqueueAlertNotifications enqueues a notification for each alert that a channel has not received.
func (a *Activities) EnqueueAlertNotifications(ctx context.Context) error {
	return runScheduledVoid(ctx, a, a.Alerts.EnqueueNotifications)
}

// runScheduled logs and counts a permanent error of an activity that a schedule runs, which would otherwise fail unnoticed at every run.
func runScheduled[T any](ctx context.Context, a *Activities, run func(context.Context) (T, error)) (result T, err error) {
	err = retry.Run(ctx, a.Log.With("activity", activity.GetInfo(ctx).ActivityType.Name), "schedule", nil, func() (err error) {
		result, err = run(ctx)
		return err
	})
	return result, err
}

// runScheduledVoid is runScheduled for an activity with no result.
func runScheduledVoid(ctx context.Context, a *Activities, run func(context.Context) error) error {
	_, err := runScheduled(ctx, a, func(ctx context.Context) (struct{}, error) { return struct{}{}, run(ctx) })
	return err
}
