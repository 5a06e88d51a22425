package workflows

import (
	"errors"
	"time"

	"go.temporal.io/sdk/workflow"

	"toolgate/activities"
)

// ReconcileWorkflows signals or restarts the workflow of every overdue invocation, delivery and notification channel.
func ReconcileWorkflows(ctx workflow.Context) (counts activities.ReconcileCounts, err error) {
	ctx = workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{StartToCloseTimeout: time.Minute, RetryPolicy: noRetry})
	err = workflow.ExecuteLocalActivity(ctx, activities.ReconcileWorkflowsName).Get(ctx, &counts)
	return counts, err
}

// RefreshConnections refreshes all due connections concurrently, so that a slow upstream does not delay the others.
func RefreshConnections(ctx workflow.Context) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{ScheduleToCloseTimeout: 3 * time.Minute, RetryPolicy: noRetry})
	var due []activities.ConnectionRef
	if err := workflow.ExecuteActivity(ctx, activities.ListDueConnectionsName).Get(ctx, &due); err != nil {
		return err
	}
	futures := make([]workflow.Future, len(due))
	for i, connection := range due {
		futures[i] = workflow.ExecuteActivity(ctx, activities.RefreshConnectionName, connection)
	}
	var failures error
	for _, future := range futures {
		failures = errors.Join(failures, future.Get(ctx, nil))
	}
	return failures
}

// AggregateCallStats adds the calls that completed since its last run to call_stats.
func AggregateCallStats(ctx workflow.Context) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{ScheduleToCloseTimeout: 5 * time.Minute, RetryPolicy: noRetry})
	return workflow.ExecuteActivity(ctx, activities.AggregateCallStatsName).Get(ctx, nil)
}

// SealAudit appends unsealed audit events to their companies' hash chains.
func SealAudit(ctx workflow.Context) (sealedCount int, err error) {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{ScheduleToCloseTimeout: 2 * time.Minute, RetryPolicy: noRetry})
	err = workflow.ExecuteActivity(ctx, activities.SealAuditName).Get(ctx, &sealedCount)
	return sealedCount, err
}

// EnforceRetention deletes the rows whose retention period has passed.
func EnforceRetention(ctx workflow.Context) (deletedCounts activities.DeletedCounts, err error) {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{ScheduleToCloseTimeout: activities.RetentionTimeLimit + time.Minute, RetryPolicy: noRetry})
	err = workflow.ExecuteActivity(ctx, activities.DeleteExpiredRowsName).Get(ctx, &deletedCounts)
	return deletedCounts, err
}

// SendAlerts enqueues a notification for each new alert.
func SendAlerts(ctx workflow.Context) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{ScheduleToCloseTimeout: 3 * time.Minute, RetryPolicy: noRetry})
	return workflow.ExecuteActivity(ctx, activities.EnqueueAlertNotificationsName).Get(ctx, nil)
}
