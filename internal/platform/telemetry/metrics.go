// Package telemetry provides metrics and traces, both disabled by default. Labels and attributes contain only IDs, names and states:
// never an argument, a credential, an error message, or any part of a URL except its host.
package telemetry

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

var (
	metricsEnabled atomic.Bool

	requestSeconds  = newHistogram("toolgate_http_request_seconds", "Duration of HTTP requests, by route.", "route", "status")
	callSeconds     = newHistogram("toolgate_call_seconds", "Duration of completed calls from admission, including any wait for approval.", "door", "status")
	upstreamSeconds = newHistogram("toolgate_upstream_request_seconds", "Duration of outbound requests, until the response headers.", "result")
)

func newHistogram(name, help string, labels ...string) *prometheus.HistogramVec {
	buckets := []float64{.0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 15, 60, 600}
	return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
}

// EnableMetrics starts recording metrics, and returns the handler that Prometheus scrapes.
func EnableMetrics(extraCollectors ...prometheus.Collector) http.Handler {
	metricsEnabled.Store(true)
	registry := prometheus.NewRegistry()
	registry.MustRegister(requestSeconds, callSeconds, upstreamSeconds,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	registry.MustRegister(permanentErrors, UncommittedResults)
	registry.MustRegister(extraCollectors...)
	// ContinueOnError serves the process's own metrics while a collector fails during a database outage.
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: 4})
}

// RecordCallCompletion records the duration of a call that this process completed.
func RecordCallCompletion(entryPoint, status string, admittedAt time.Time) {
	if metricsEnabled.Load() {
		callSeconds.WithLabelValues(entryPoint, status).Observe(time.Since(admittedAt).Seconds())
	}
}

var (
	permanentErrors = newPermanentErrorCounter()

	// UncommittedResults counts the upstream responses that this process keeps in memory because their commit failed.
	UncommittedResults = prometheus.NewGauge(prometheus.GaugeOpts{
		Name: "toolgate_results_uncommitted", Help: "Upstream responses that this process has not been able to store.",
	})
)

// newPermanentErrorCounter starts each series at zero, so that increase() sees the first error.
func newPermanentErrorCounter() *prometheus.CounterVec {
	counter := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "toolgate_permanent_errors_total", Help: "Errors that no retry can fix. The log has each cause.",
	}, []string{"operation"})
	for _, operation := range []string{"invocation", "result", "delivery", "notification", "schedule"} {
		counter.WithLabelValues(operation)
	}
	return counter
}

// CountPermanentError counts an error that made operation fail permanently.
func CountPermanentError(operation string) { permanentErrors.WithLabelValues(operation).Inc() }
