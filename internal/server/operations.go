package server

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"

	"toolgate/internal/management/reporting"
	"toolgate/internal/operations/retention"
	"toolgate/internal/platform/telemetry"
	"toolgate/worker"
)

// operationsFlags configure metrics, tracing and retention.
type operationsFlags struct {
	metricsListen    string
	tracing          tracingFlags
	retention        retention.Policy
	historyRetention retention.Period
}

func (f *operationsFlags) registerFlags(flags *pflag.FlagSet) {
	flags.StringVar(&f.metricsListen, "metrics-listen", "", "`address` on which to serve /metrics to anyone who can reach it; off by default")
	f.tracing.registerFlags(flags)
	const persistenceNote = "; stored, and applies to every process until it is changed"
	flags.Var(&f.retention.Results, "keep-results", "retention period of completed calls, their idempotency keys and deliveries (initially 30d)"+persistenceNote)
	flags.Var(&f.retention.Audit, "keep-audit", "retention period of audit events (initially 365d)"+persistenceNote)
	flags.Var(&f.historyRetention, "keep-histories", "retention period of a completed workflow's history in Temporal (initially 1d if embedded)"+persistenceNote)
}

// configureNamespace sets the search attributes and the history retention. It logs a warning if Temporal rejects either.
func (p *Process) configureNamespace(ctx context.Context, b *backend, log *slog.Logger) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := worker.RegisterSearchAttributes(ctx, b.Temporal, b.Endpoints.Temporal.Namespace); err != nil {
		log.Warn("Temporal's console filters by agent and tool only if the namespace has the Keyword search attributes ToolgateAgent and ToolgateTool", "error", err)
	}
	if period := p.cfg.operations.historyRetention; period != 0 {
		if err := worker.SetNamespaceRetention(ctx, b.Temporal, b.Endpoints.Temporal.Namespace, time.Duration(period)); err != nil {
			log.Warn("--keep-histories not applied: set the namespace's retention in Temporal", "error", err)
		}
	}
}

// serveMetrics starts the --metrics-listen server. It also serves /api/health over plain HTTP, for probes that cannot verify the gateway's certificate.
func (p *Process) serveMetrics(pool *pgxpool.Pool, b *backend) error {
	if p.cfg.operations.metricsListen == "" {
		return nil
	}
	routes := http.NewServeMux()
	routes.Handle("GET /api/health", p.NewHealthHandler())
	collectors := append([]prometheus.Collector{reporting.LedgerCollector{Pool: pool}, p.schedules, b.Disk}, b.Metrics...)
	stop, err := StartMetricsServer(p.cfg.operations.metricsListen, routes, collectors, p.Log)
	if err != nil {
		return fmt.Errorf("--metrics-listen: %w", err)
	}
	p.addCloser(stop)
	return nil
}

// StartMetricsServer adds /metrics to routes, and serves them on address until stop is called.
func StartMetricsServer(address string, routes *http.ServeMux, collectors []prometheus.Collector, log *slog.Logger) (stop func(), err error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	routes.Handle("GET /metrics", telemetry.EnableMetrics(collectors...))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute}
	go func() { _ = server.Serve(listener) }() // Serve returns when stop closes the server
	log.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	return func() { _ = server.Close() }, nil
}
