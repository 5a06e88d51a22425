package telemetry

import (
	"context"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

// ParentHeader propagates a trace between processes. The tracestate and baggage headers can contain arbitrary text, and are not propagated.
const ParentHeader = "traceparent"

// tracer is separate from OpenTelemetry's global tracer, to which any linked library could write spans.
var tracer atomic.Pointer[trace.Tracer]

// EnableTracing makes StartSpan record spans with provider.
func EnableTracing(provider trace.TracerProvider) { tracer.Store(new(provider.Tracer("toolgate"))) }

// IsTracingEnabled reports whether EnableTracing has been called.
func IsTracingEnabled() bool { return tracer.Load() != nil }

// StartSpan starts a span, which is a no-op if tracing is disabled.
func StartSpan(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	if activeTracer := tracer.Load(); activeTracer != nil {
		return (*activeTracer).Start(ctx, name, options...)
	}
	return ctx, noop.Span{}
}

// FormatTraceParent returns the value of ParentHeader for the span in ctx, or "" if there is none.
func FormatTraceParent(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[ParentHeader]
}

// WithTraceParent returns ctx with the remote span in parent, a ParentHeader value. An invalid value is ignored.
func WithTraceParent(ctx context.Context, parent string) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{ParentHeader: parent})
}

// ObserveInboundRequest records a span and metrics around serve, which returns the response status. route is the path template.
func ObserveInboundRequest(req *http.Request, route string, serve func(*http.Request) int) {
	if !metricsEnabled.Load() && !IsTracingEnabled() {
		serve(req)
		return
	}
	startTime, name := time.Now(), req.Method+" "+route
	ctx, span := StartSpan(WithTraceParent(req.Context(), req.Header.Get(ParentHeader)), name, trace.WithSpanKind(trace.SpanKindServer),
		trace.WithAttributes(attribute.String("http.request.method", req.Method), attribute.String("http.route", route)))
	defer span.End()
	status := serve(req.WithContext(ctx))
	span.SetAttributes(attribute.Int("http.response.status_code", status))
	if status >= http.StatusInternalServerError {
		span.SetStatus(codes.Error, "")
	}
	if metricsEnabled.Load() {
		requestSeconds.WithLabelValues(name, strconv.Itoa(status)).Observe(time.Since(startTime).Seconds())
	}
}

// ObserveOutboundRequest records a span and metrics around send, and propagates the trace to the upstream.
func ObserveOutboundRequest(req *http.Request, send func(*http.Request) (*http.Response, error)) (*http.Response, error) {
	startTime := time.Now()
	var span trace.Span = noop.Span{}
	if IsTracingEnabled() && trace.SpanContextFromContext(req.Context()).IsValid() {
		var ctx context.Context
		ctx, span = StartSpan(req.Context(), req.Method, trace.WithSpanKind(trace.SpanKindClient),
			trace.WithAttributes(attribute.String("http.request.method", req.Method), attribute.String("server.address", req.URL.Hostname())))
		defer span.End()
		if req = req.Clone(ctx); req.Header.Get(ParentHeader) == "" {
			req.Header.Set(ParentHeader, FormatTraceParent(ctx))
		}
	}
	resp, err := send(req)
	if span.IsRecording() && err == nil {
		span.SetAttributes(attribute.Int("http.response.status_code", resp.StatusCode))
	}
	if err != nil || resp.StatusCode >= http.StatusBadRequest {
		span.SetStatus(codes.Error, "")
	}
	if metricsEnabled.Load() {
		result := "no_answer"
		if err == nil {
			result = strconv.Itoa(resp.StatusCode/100) + "xx"
		}
		upstreamSeconds.WithLabelValues(result).Observe(time.Since(startTime).Seconds())
	}
	return resp, err
}
