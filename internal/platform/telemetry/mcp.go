package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

const toolCallMethod = "tools/call"

// ToolCallSpan is a tools/call span under OpenTelemetry's conventions for MCP. It holds no arguments, result or error text.
type ToolCallSpan struct{ span trace.Span }

// StartServerToolCall begins the span of a request that a gateway received. If parent, the request's _meta.traceparent,
// is valid, the span continues that trace and links to the HTTP span in ctx.
func StartServerToolCall(ctx context.Context, parent, protocolVersion string) ToolCallSpan {
	if !IsTracingEnabled() {
		return ToolCallSpan{noop.Span{}}
	}
	options := []trace.SpanStartOption{trace.WithSpanKind(trace.SpanKindServer), trace.WithAttributes(attribute.String("mcp.protocol.version", protocolVersion))}
	if remote := WithTraceParent(ctx, parent); !trace.SpanContextFromContext(remote).Equal(trace.SpanContextFromContext(ctx)) {
		ctx, options = remote, append(options, trace.WithLinks(trace.LinkFromContext(ctx)))
	}
	return startToolCall(ctx, "tcp", options...)
}

// StartClientToolCall begins the span of a call to an upstream, over the network.transport tcp or pipe.
func StartClientToolCall(ctx context.Context, transport string) ToolCallSpan {
	if !IsTracingEnabled() {
		return ToolCallSpan{noop.Span{}}
	}
	return startToolCall(ctx, transport, trace.WithSpanKind(trace.SpanKindClient))
}

func startToolCall(ctx context.Context, transport string, options ...trace.SpanStartOption) ToolCallSpan {
	_, span := StartSpan(ctx, toolCallMethod, append(options, trace.WithAttributes(
		attribute.String("mcp.method.name", toolCallMethod),
		attribute.String("gen_ai.operation.name", "execute_tool"),
		attribute.String("network.transport", transport),
	))...)
	return ToolCallSpan{span}
}

// BindTool names the span after a tool of the catalog, and returns ctx with the span as its parent. The zero ToolCallSpan returns ctx.
func (s ToolCallSpan) BindTool(ctx context.Context, name string) context.Context {
	if !IsTracingEnabled() || s.span == nil {
		return ctx
	}
	s.span.SetName(toolCallMethod + " " + name)
	s.span.SetAttributes(attribute.String("gen_ai.tool.name", name))
	return trace.ContextWithSpan(ctx, s.span)
}

// End ends the span. errorType is a reason code such as tool_error, or empty for a success.
func (s ToolCallSpan) End(errorType string) {
	if errorType != "" {
		s.span.SetAttributes(attribute.String("error.type", errorType))
		s.span.SetStatus(codes.Error, "")
	}
	s.span.End()
}
