package workflows

import (
	"go.temporal.io/sdk/workflow"

	"toolgate/activities"
	"toolgate/internal/platform/ids"
)

// ExecuteRuntimeCommand runs the runtime_commands row id (list tools, stop or restart) on one worker of taskQueue.
func ExecuteRuntimeCommand(ctx workflow.Context, id ids.UUID, taskQueue string) error {
	ctx = workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
		TaskQueue: taskQueue, ScheduleToStartTimeout: activities.ScheduleToStartTimeout, RetryPolicy: noRetry,
		StartToCloseTimeout: activities.RuntimeCommandTimeout, HeartbeatTimeout: activities.HeartbeatTimeout,
	})
	return workflow.ExecuteActivity(ctx, activities.ExecuteRuntimeCommandName, id).Get(ctx, nil)
}
