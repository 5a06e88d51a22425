package worker

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/client"
	"golang.org/x/sync/semaphore"

	"toolgate/activities"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/workflows"
)

const (
	// workflowTaskTimeout is long enough that the workflow tasks of many concurrent slow calls do not time out and rerun.
	// It is also the delay before a call resumes after a crash.
	workflowTaskTimeout = 30 * time.Second
	// maxConcurrentStarts prevents a burst of starts from timing out in the Temporal server.
	maxConcurrentStarts           = 128
	runtimeCommandWorkflowTimeout = activities.RuntimeCommandTimeout + 30*time.Second
)

// WorkflowClient starts and signals workflows for the domain packages, which do not import the Temporal SDK.
type WorkflowClient struct {
	temporal     client.Client
	breaker      *limits.CircuitBreaker
	startPermits *semaphore.Weighted

	lastStartFailed      atomic.Bool
	attributesRejectedAt atomic.Int64 // in Unix nanoseconds; see startWithSearchAttributes
}

// NewWorkflowClient returns a WorkflowClient. For eager starts, the process's worker must use the same Temporal client.
func NewWorkflowClient(temporal client.Client, breaker *limits.CircuitBreaker) *WorkflowClient {
	return &WorkflowClient{temporal: temporal, breaker: breaker, startPermits: semaphore.NewWeighted(maxConcurrentStarts)}
}

// StartInvocation implements invocation.WorkflowClient. The start is eager: its response contains the first workflow task, which runs in this process.
func (c *WorkflowClient) StartInvocation(ctx context.Context, call invocation.Ref) error {
	err := c.breaker.Execute(ctx, func(ctx context.Context) error { return c.startInvocationWorkflow(ctx, call) })
	c.lastStartFailed.Store(err != nil)
	return err
}

// CheckWritable detects a Temporal server that serves reads but cannot start workflows, for example because its disk is full.
// It sends a request only after a call's start has failed. It starts the reconciler, which is safe to run at any time.
func (c *WorkflowClient) CheckWritable(ctx context.Context) error {
	if !c.lastStartFailed.Load() {
		return nil
	}
	_, err := c.temporal.ExecuteWorkflow(ctx, client.StartWorkflowOptions{
		ID: "health-probe", TaskQueue: workflows.CallQueue, WorkflowExecutionTimeout: workflowTaskTimeout,
	}, workflows.ReconcileName)
	if err != nil {
		return errors.New("the Temporal server cannot start workflows")
	}
	c.lastStartFailed.Store(false)
	return nil
}

func (c *WorkflowClient) startInvocationWorkflow(ctx context.Context, call invocation.Ref) error {
	if err := c.startPermits.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.startPermits.Release(1)
	return c.startWithSearchAttributes(call, client.StartWorkflowOptions{
		ID: call.ID, TaskQueue: workflows.CallQueue, WorkflowTaskTimeout: workflowTaskTimeout, EnableEagerStart: true,
		WorkflowIDReusePolicy: enums.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE, // the SDK reports a rejected duplicate as success
	}, func(options client.StartWorkflowOptions) error {
		_, err := c.temporal.ExecuteWorkflow(ctx, options, workflows.InvocationName)
		return err
	})
}

// SignalInvocation implements invocation.WorkflowClient.
func (c *WorkflowClient) SignalInvocation(ctx context.Context, call invocation.Ref, signal invocation.Signal) error {
	startOptions := client.StartWorkflowOptions{TaskQueue: workflows.CallQueue, WorkflowTaskTimeout: workflowTaskTimeout}
	return c.startWithSearchAttributes(call, startOptions, func(options client.StartWorkflowOptions) error {
		return c.breaker.Execute(ctx, func(ctx context.Context) error {
			_, err := c.temporal.SignalWithStartWorkflow(ctx, call.ID, string(signal), nil, options, workflows.InvocationName)
			return err
		})
	})
}

// ExecuteRuntimeCommand runs the workflow for the runtime_commands row id, and waits for it to complete.
func (c *WorkflowClient) ExecuteRuntimeCommand(ctx context.Context, id ids.UUID, taskQueue string) error {
	run, err := c.temporal.ExecuteWorkflow(ctx, client.StartWorkflowOptions{
		ID: workflows.RuntimeCommandIDPrefix + string(id), TaskQueue: workflows.BackgroundQueue, WorkflowExecutionTimeout: runtimeCommandWorkflowTimeout,
	}, workflows.RuntimeCommandName, id, taskQueue)
	if err != nil {
		return err
	}
	return run.Get(ctx, nil)
}

// SignalChannel signals the workflow that sends a channel's notifications, and starts one if none is running.
func (c *WorkflowClient) SignalChannel(ctx context.Context, id ids.UUID) error {
	return c.breaker.Execute(ctx, func(ctx context.Context) error {
		_, err := c.temporal.SignalWithStartWorkflow(ctx, workflows.NotificationsIDPrefix+string(id), string(invocation.SignalReconcile), nil,
			client.StartWorkflowOptions{TaskQueue: workflows.BackgroundQueue}, workflows.NotificationsName, id)
		return err
	})
}

// StartDelivery implements delivery.WorkflowClient.
func (c *WorkflowClient) StartDelivery(ctx context.Context, id string) error {
	return c.breaker.Execute(ctx, func(ctx context.Context) error {
		_, err := c.temporal.ExecuteWorkflow(ctx, client.StartWorkflowOptions{
			ID: id, TaskQueue: workflows.BackgroundQueue, WorkflowIDConflictPolicy: enums.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING,
		}, workflows.DeliveryName)
		return err
	})
}
