package workflows

import (
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/workflow"

	"toolgate/activities"
	"toolgate/internal/platform/ids"
)

// webhookTimeout bounds one attempt to push a delivery.
const webhookTimeout = 30 * time.Second

// PushDelivery pushes the delivery whose ID is the workflow ID. It retries until delivery.Service.Push schedules no further attempt.
func PushDelivery(ctx workflow.Context) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{StartToCloseTimeout: webhookTimeout, RetryPolicy: retryForever})
	return workflow.ExecuteActivity(ctx, activities.SendWebhookName, workflow.GetInfo(ctx).WorkflowExecution.ID).Get(ctx, nil)
}

// startDelivery makes the first push attempt in a local activity. If a retry is needed, it starts PushDelivery as an abandoned child workflow.
func startDelivery(ctx workflow.Context, id string) error {
	localCtx := workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{StartToCloseTimeout: webhookTimeout, RetryPolicy: noRetry})
	var done bool
	if workflow.ExecuteLocalActivity(localCtx, activities.TrySendWebhookInlineName, id).Get(ctx, &done) == nil && done {
		return nil
	}
	ctx = workflow.WithChildOptions(ctx, workflow.ChildWorkflowOptions{
		WorkflowID: id, TaskQueue: BackgroundQueue, ParentClosePolicy: enums.PARENT_CLOSE_POLICY_ABANDON,
	})
	err := workflow.ExecuteChildWorkflow(ctx, DeliveryName).GetChildWorkflowExecution().Get(ctx, nil)
	if temporal.IsWorkflowExecutionAlreadyStartedError(err) {
		return nil
	}
	return err
}

// SendChannelNotifications sends the pending notifications of the channel id sequentially, oldest first, until there are none.
func SendChannelNotifications(ctx workflow.Context, id ids.UUID) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{StartToCloseTimeout: 30 * time.Second, RetryPolicy: retryForever})
	for {
		drainSignals(ctx)
		if workflow.GetInfo(ctx).GetContinueAsNewSuggested() {
			return workflow.NewContinueAsNewError(ctx, NotificationsName, id)
		}
		var backlog activities.Backlog
		if err := workflow.ExecuteActivity(ctx, activities.SendNotificationsName, id).Get(ctx, &backlog); err != nil {
			return err
		}
		switch {
		case backlog.DueIn > 0:
			waitForSignal(ctx, backlog.DueIn)
		case backlog.Empty && len(workflow.GetUnhandledSignalNames(ctx)) == 0:
			return nil
		}
	}
}
