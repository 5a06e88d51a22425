// Package worker registers Toolgate's workflows and activities with Temporal, maintains its schedules, and starts workflows.
package worker

import (
	"context"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"

	"toolgate/activities"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/temporalconn"
	"toolgate/workflows"
)

const (
	// reservedSlots remain free when CallsPerProcess calls are in flight, so that approvals are still processed.
	reservedSlots = 500
	// deadlockTimeout is long because, under CPU load, a correct workflow can exceed the SDK's default of 1 s.
	deadlockTimeout = 20 * time.Second
)

// The workflows of each task queue, by type name.
var (
	callWorkflows = map[string]any{
		workflows.InvocationName: workflows.RunInvocation,
		workflows.ReconcileName:  workflows.ReconcileWorkflows,
	}
	backgroundWorkflows = map[string]any{
		workflows.DeliveryName:           workflows.PushDelivery,
		workflows.NotificationsName:      workflows.SendChannelNotifications,
		workflows.RuntimeCommandName:     workflows.ExecuteRuntimeCommand,
		workflows.AlertsName:             workflows.SendAlerts,
		workflows.SealAuditName:          workflows.SealAudit,
		workflows.RetentionName:          workflows.EnforceRetention,
		workflows.RefreshConnectionsName: workflows.RefreshConnections,
		workflows.CallStatsName:          workflows.AggregateCallStats,
	}
)

// SetWorkflowCacheSize sizes the sticky cache to the number of workflows that can run concurrently, because evicting a running workflow
// causes a replay. The cache is global to the process, so call this before the embedded server starts its own workers.
func SetWorkflowCacheSize(processLimits limits.Limits) {
	worker.SetStickyWorkflowCacheSize(processLimits.CallsPerProcess + reservedSlots)
}

// Start polls the task queues. The returned stop waits up to drainTimeout for running activities.
func (s *Supervisor) Start(temporal client.Client, activitySet *activities.Activities, processLimits limits.Limits, drainTimeout time.Duration) (stop func(), err error) {
	slots := processLimits.CallsPerProcess + reservedSlots
	tuner, err := worker.NewFixedSizeTuner(worker.FixedSizeTunerOptions{NumWorkflowSlots: slots, NumLocalActivitySlots: slots, NumActivitySlots: slots})
	if err != nil {
		return nil, err
	}
	configs := []workerConfig{
		{workflows.CallQueue, callWorkflows, worker.Options{
			Tuner:                            stackGrowingTuner{tuner},
			MaxConcurrentWorkflowTaskPollers: 4,
			DeadlockDetectionTimeout:         deadlockTimeout,
			WorkerStopTimeout:                drainTimeout,
		}},
		{workflows.BackgroundQueue, backgroundWorkflows, worker.Options{DeadlockDetectionTimeout: deadlockTimeout}},
	}
	for _, queue := range activitySet.Runtimes.ListTaskQueues() {
		configs = append(configs, workerConfig{queue, nil, worker.Options{
			DisableWorkflowWorker: true, MaxConcurrentActivityExecutionSize: slots, WorkerStopTimeout: drainTimeout,
		}})
	}

	ctx, cancel := context.WithCancel(context.Background())
	stop = func() { cancel(); s.goroutines.Wait() }
	for _, config := range configs {
		if err := s.superviseWorker(ctx, config.taskQueue, config.newFactory(temporal, activitySet)); err != nil {
			stop()
			return nil, err
		}
	}
	return stop, nil
}

type workerConfig struct {
	taskQueue string
	workflows map[string]any
	options   worker.Options
}

func (c workerConfig) newFactory(temporal client.Client, activitySet *activities.Activities) workerFactory {
	return func(onFatalError func(error)) worker.Worker {
		c.options.OnFatalError = onFatalError
		// By default Temporal retries a panicking workflow task indefinitely. The reconciler restarts a failed workflow from its row.
		c.options.WorkflowPanicPolicy = worker.FailWorkflow
		c.options.DisableRegistrationAliasing = true // no type name may be resolved through a Go function name
		newWorker := worker.New(temporal, c.taskQueue, c.options)
		for name, function := range c.workflows {
			newWorker.RegisterWorkflowWithOptions(function, workflow.RegisterOptions{Name: name})
		}
		for name, function := range activitySet.GetFunctions() {
			newWorker.RegisterActivityWithOptions(function, activity.RegisterOptions{Name: name})
		}
		return newWorker
	}
}

// stackGrowingTuner grows the stack of a workflow task's goroutine in MarkSlotUsed, which is the first call that the goroutine makes.
type stackGrowingTuner struct{ worker.WorkerTuner }

func (t stackGrowingTuner) GetWorkflowTaskSlotSupplier() worker.SlotSupplier {
	return stackGrowingSlotSupplier{t.WorkerTuner.GetWorkflowTaskSlotSupplier()}
}

type stackGrowingSlotSupplier struct{ worker.SlotSupplier }

func (s stackGrowingSlotSupplier) MarkSlotUsed(info worker.SlotMarkUsedInfo) {
	temporalconn.GrowStack()
	s.SlotSupplier.MarkSlotUsed(info)
}
