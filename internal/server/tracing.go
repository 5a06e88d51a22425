package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"toolgate/internal/platform/telemetry"
)

const (
	otlpGRPC = "grpc"
	otlpHTTP = "http/protobuf"
)

// tracingFlags take precedence over the OTEL_* environment variables.
type tracingFlags struct{ endpoint, protocol string }

func (f *tracingFlags) registerFlags(flags *pflag.FlagSet) {
	flags.StringVar(&f.endpoint, "otlp-endpoint", "", "`URL` of an OTLP collector to send traces to, such as http://127.0.0.1:4317; by default OTEL_EXPORTER_OTLP_ENDPOINT, or off")
	flags.StringVar(&f.protocol, "otlp-protocol", "", "`protocol` of that collector, grpc or http/protobuf; by default chosen by its port, or by OTEL_EXPORTER_OTLP_PROTOCOL for an endpoint from the environment")
}

// getOTLPVariable returns an exporter setting, whose variable for traces overrides the general one.
func getOTLPVariable(setting string) string {
	return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+setting), os.Getenv("OTEL_EXPORTER_OTLP_"+setting))
}

func (f *tracingFlags) isEnabled(log *slog.Logger) bool {
	switch exporters := os.Getenv("OTEL_TRACES_EXPORTER"); {
	case f.endpoint != "":
		return true
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true"), exporters == "none":
		return false
	case exporters == "":
		return getOTLPVariable("ENDPOINT") != ""
	case !slices.Contains(strings.Split(exporters, ","), "otlp"):
		log.Warn("tracing is disabled: OTEL_TRACES_EXPORTER must include otlp", "value", exporters)
		return false
	default:
		return true
	}
}

// selectProtocol returns the configured protocol, or else the one that is registered for port.
// For another port, --otlp-endpoint means gRPC, and the environment means OpenTelemetry's default.
func (f *tracingFlags) selectProtocol(port string) (string, error) {
	protocol := f.protocol
	if f.endpoint == "" { // the variable applies only to an endpoint from the environment
		protocol = cmp.Or(protocol, getOTLPVariable("PROTOCOL"))
	}
	switch {
	case protocol == otlpGRPC, protocol == otlpHTTP:
		return protocol, nil
	case protocol == "http/json": // a collector serves both encodings at one URL
		return otlpHTTP, nil
	case protocol != "":
		return "", fmt.Errorf("--otlp-protocol or OTEL_EXPORTER_OTLP_PROTOCOL is %q; it must be %s or %s", protocol, otlpGRPC, otlpHTTP)
	case port == "4317", port != "4318" && f.endpoint != "":
		return otlpGRPC, nil
	default:
		return otlpHTTP, nil
	}
}

// newExporter returns an OTLP exporter, which reads settings without a flag, such as headers and certificates, from the environment.
func (f *tracingFlags) newExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	endpoint, err := url.Parse(cmp.Or(f.endpoint, getOTLPVariable("ENDPOINT"), "http://localhost:4318"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Host == "" {
		return nil, errors.New("--otlp-endpoint or OTEL_EXPORTER_OTLP_ENDPOINT must be an http or https URL, such as http://127.0.0.1:4317")
	}
	protocol, err := f.selectProtocol(endpoint.Port())
	switch {
	case err != nil:
		return nil, err
	case f.endpoint == "" && protocol == otlpGRPC:
		return otlptracegrpc.New(ctx)
	case f.endpoint == "":
		return otlptracehttp.New(ctx)
	case protocol == otlpHTTP:
		endpoint.Path = cmp.Or(strings.TrimSuffix(endpoint.Path, "/"), "/v1/traces")
		return otlptracehttp.New(ctx, otlptracehttp.WithEndpointURL(endpoint.String()))
	case endpoint.Port() == "":
		return nil, errors.New("--otlp-endpoint must be an http or https URL with a port for gRPC, such as http://127.0.0.1:4317")
	default:
		return otlptracegrpc.New(ctx, otlptracegrpc.WithEndpointURL(f.endpoint))
	}
}

// startTracing must run before the Temporal client is created, which checks whether tracing is enabled.
func (p *Process) startTracing(ctx context.Context, log *slog.Logger) error {
	flags := &p.cfg.operations.tracing
	if !flags.isEnabled(log) {
		return nil
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { log.Warn("traces not exported", "error", err) }))
	exporter, err := flags.newExporter(ctx)
	if err != nil {
		return err
	}
	service, err := resource.New(ctx, resource.WithHost(),
		resource.WithAttributes(attribute.String("service.name", "toolgate"), attribute.String("service.version", p.cfg.Version)), resource.WithFromEnv())
	if err != nil {
		return err
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter), sdktrace.WithResource(service))
	telemetry.EnableTracing(provider)
	p.addCloser(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil { // the timeout prevents an unreachable collector from blocking the exit
			log.Warn("traces not exported", "error", err)
		}
	})
	return nil
}
