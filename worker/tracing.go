package worker

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/converter"
	"go.temporal.io/sdk/interceptor"
	"go.temporal.io/sdk/workflow"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/telemetry"
)

// EnableTracing makes a client and its workers propagate a request's trace through its workflow. It does nothing if tracing is disabled.
func EnableTracing(options *client.Options) {
	if telemetry.IsTracingEnabled() {
		options.ContextPropagators = append(options.ContextPropagators, tracePropagator{})
		options.Interceptors = append(options.Interceptors, &tracingInterceptor{})
	}
}

// tracePropagator stores the trace parent in the workflow's header, so that an activity in any process, at any later time, joins the trace.
type tracePropagator struct{}

func (tracePropagator) Inject(ctx context.Context, header workflow.HeaderWriter) error {
	return writeTraceParent(header, telemetry.FormatTraceParent(ctx))
}

func (tracePropagator) Extract(ctx context.Context, header workflow.HeaderReader) (context.Context, error) {
	return telemetry.WithTraceParent(ctx, readTraceParent(header)), nil
}

func (p tracePropagator) InjectFromWorkflow(ctx workflow.Context, header workflow.HeaderWriter) error {
	parent, _ := ctx.Value(p).(string)
	return writeTraceParent(header, parent)
}

func (p tracePropagator) ExtractToWorkflow(ctx workflow.Context, header workflow.HeaderReader) (workflow.Context, error) {
	return workflow.WithValue(ctx, p, readTraceParent(header)), nil
}

func writeTraceParent(header workflow.HeaderWriter, parent string) error {
	if parent == "" {
		return nil
	}
	payload, err := converter.GetDefaultDataConverter().ToPayload(parent)
	if err == nil {
		header.Set(telemetry.ParentHeader, payload)
	}
	return err
}

func readTraceParent(header workflow.HeaderReader) (parent string) {
	if payload, ok := header.Get(telemetry.ParentHeader); ok {
		_ = converter.GetDefaultDataConverter().FromPayload(payload, &parent) // an invalid header must not fail the call
	}
	return parent
}

// tracingInterceptor creates a span for each activity.
type tracingInterceptor struct{ interceptor.InterceptorBase }

func (*tracingInterceptor) InterceptActivity(_ context.Context, next interceptor.ActivityInboundInterceptor) interceptor.ActivityInboundInterceptor {
	return &activityTracingInterceptor{interceptor.ActivityInboundInterceptorBase{Next: next}}
}

type activityTracingInterceptor struct {
	interceptor.ActivityInboundInterceptorBase
}

func (i *activityTracingInterceptor) ExecuteActivity(ctx context.Context, in *interceptor.ExecuteActivityInput) (any, error) {
	info := activity.GetInfo(ctx)
	ctx, span := telemetry.StartSpan(ctx, info.ActivityType.Name, trace.WithAttributes(
		attribute.String("temporal.workflow.id", info.WorkflowExecution.ID), attribute.Int("temporal.attempt", int(info.Attempt))))
	defer span.End()
	result, err := i.Next.ExecuteActivity(ctx, in)
	if err != nil {
		span.SetStatus(codes.Error, "")
	} else if step, ok := result.(invocation.ActivityResult); ok {
		span.SetAttributes(attribute.String("toolgate.tool", step.Tool), attribute.String("toolgate.status", string(step.Status)),
			attribute.String("toolgate.reason_code", step.ReasonCode))
	}
	return result, err
}
