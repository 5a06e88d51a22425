package reporting

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"

	"toolgate/internal/execution/invocation"
)

const scrapeTimeout = 3 * time.Second

// ledgerGauges are read at each scrape, from partial indexes and small tables, and are the same on every process.
var ledgerGauges = []struct {
	desc *prometheus.Desc
	sql  string
}{
	{newDesc("toolgate_calls_awaiting_approval", "Calls that await approval."),
		`SELECT count(*) FROM invocations WHERE ended_at IS NULL AND status = 'awaiting_approval'`},
	{newDesc("toolgate_calls_running", "Open calls that do not await approval."),
		`SELECT count(*) FROM invocations WHERE ended_at IS NULL AND status <> 'awaiting_approval'`},
	{newDesc("toolgate_calls_overdue", "Open calls whose next transition is over a minute overdue."),
		`SELECT count(*) FROM invocations WHERE ended_at IS NULL AND due_at < now() - interval '1 minute'`},
	{newDesc("toolgate_calls_unresolved", "Calls that ended as outcome_unknown and have no manual resolution."),
		`SELECT count(*) FROM invocations WHERE ` + invocation.UnresolvedOutcomeSQL},
	{newDesc("toolgate_webhooks_pending", "Deliveries that no webhook has acknowledged yet."),
		`SELECT count(*) FROM deliveries WHERE push_due_at IS NOT NULL`},
	{newDesc("toolgate_audit_seal_age_seconds", "Time since the least recently sealed audit chain was sealed."),
		`SELECT coalesce(extract(epoch FROM now() - min(coalesce(sealed_at, c.created_at))), 0)::float8
		FROM companies c LEFT JOIN audit_chains ON company_id = c.id`},
	{newDesc("toolgate_ledger_bytes", "Size of the ledger's database."), `SELECT pg_database_size(current_database())`},
}

// storageGauges measure the other data on the database's disk. Each is omitted if the role lacks the privilege, or if Temporal is on another server.
var storageGauges = map[*prometheus.Desc]string{
	newDesc("toolgate_temporal_bytes", "Size of Temporal's databases on the ledger's server."): `
		SELECT sum(pg_database_size(oid)) FROM pg_database WHERE datname IN ('temporal', 'temporal_visibility')
			AND (has_database_privilege(oid, 'CONNECT') OR pg_has_role('pg_read_all_stats', 'USAGE'))`,
	newDesc("toolgate_wal_bytes", "Size of the write-ahead log on the ledger's server."): `SELECT sum(size) FROM pg_ls_waldir()`,
}

var (
	ledgerUpDesc        = newDesc("toolgate_ledger_up", "Whether the ledger's queries succeeded in this scrape.")
	connectionsBusyDesc = newDesc("toolgate_db_connections_busy", "This process's database connections that are in use.")
	connectionsMaxDesc  = newDesc("toolgate_db_connections_max", "The size of this process's database pool.")
	connectionWaitDesc  = newDesc("toolgate_db_wait_seconds_total", "Time spent waiting for a database connection.")
)

func newDesc(name, help string) *prometheus.Desc { return prometheus.NewDesc(name, help, nil, nil) }

// LedgerCollector is a prometheus.Collector of the ledger's backlog, and of this process's pool.
type LedgerCollector struct{ Pool *pgxpool.Pool }

// Describe implements prometheus.Collector. The collector is unchecked, since its metrics depend on whether the database is available.
func (LedgerCollector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (l LedgerCollector) Collect(metrics chan<- prometheus.Metric) {
	sendGauge := func(desc *prometheus.Desc, value float64) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
	pool := l.Pool.Stat()
	sendGauge(connectionsBusyDesc, float64(pool.AcquiredConns()))
	sendGauge(connectionsMaxDesc, float64(pool.MaxConns()))
	metrics <- prometheus.MustNewConstMetric(connectionWaitDesc, prometheus.CounterValue, pool.EmptyAcquireWaitTime().Seconds())

	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	for _, g := range ledgerGauges {
		var value float64
		if l.Pool.QueryRow(ctx, g.sql).Scan(&value) != nil {
			sendGauge(ledgerUpDesc, 0)
			return
		}
		sendGauge(g.desc, value)
	}
	sendGauge(ledgerUpDesc, 1)
	for desc, sql := range storageGauges {
		var value float64
		if l.Pool.QueryRow(ctx, sql).Scan(&value) == nil {
			sendGauge(desc, value)
		}
	}
}
