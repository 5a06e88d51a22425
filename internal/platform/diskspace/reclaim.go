package diskspace

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/db"
)

// reclaimedTables are the large tables from which retention deletes rows.
var reclaimedTables = []string{"invocations", "deliveries", "action_requests", "audit_events", "audit_links"}

// selectShouldRewrite is true if rewriting table $1 would halve it, and the copy with its write-ahead log fits into $2 bytes.
// The copy's size is estimated from statistics: the rows, as much again for their indexes, and 2 KB for each TOAST chunk.
// A rewrite locks the table, which would block a running call's lease renewal, so it waits until no call is running.
const selectShouldRewrite = `
	SELECT copy_bytes * 2 < pg_total_relation_size(heap.oid) AND copy_bytes * 3 < $2::bigint AND pg_total_relation_size(heap.oid) > 1e6
		AND NOT EXISTS (SELECT FROM invocations WHERE ended_at IS NULL AND status <> 'awaiting_approval')
	FROM pg_class heap LEFT JOIN pg_class toast ON toast.oid = heap.reltoastrelid,
		LATERAL (SELECT coalesce(sum(avg_width), 0) + 32 AS row_bytes FROM pg_stats
			WHERE schemaname = current_schema() AND tablename = heap.relname) width,
		LATERAL (SELECT 2 * heap.reltuples * row_bytes + 2048 * greatest(toast.reltuples, 0) AS copy_bytes) estimate
	WHERE heap.oid = $1::text::regclass`

// Reclaim returns the space of deleted rows to the file system, if the level is Full. PostgreSQL would
// otherwise keep that space for new rows, which are not admitted, so retention could never end the outage.
func (m *Monitor) Reclaim(ctx context.Context, pool *pgxpool.Pool) error {
	if m.GetLevel() != Full {
		return nil
	}
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return err
	}
	conn := pooled.Hijack() // so that its settings do not reach other users of the pool
	defer func() { _ = conn.Close(ctx) }()
	// An unthrottled VACUUM writes page images to the write-ahead log faster than checkpoints recycle it.
	if _, err := conn.Exec(ctx, `SET lock_timeout = '1s'; SET vacuum_cost_delay = '2ms'`); err != nil {
		return err
	}
	var errs []error
	for _, table := range reclaimedTables {
		if err := m.reclaimTable(ctx, conn, table); err != nil {
			errs = append(errs, fmt.Errorf("reclaim the space of table %s: %w", table, err))
		}
	}
	return errors.Join(errs...)
}

func (m *Monitor) reclaimTable(ctx context.Context, conn *pgx.Conn, table string) error {
	if _, err := conn.Exec(ctx, `VACUUM (ANALYZE) `+table); err != nil { // which truncates trailing empty pages
		return err
	}
	shouldRewrite, err := db.QueryValue[bool](ctx, conn, selectShouldRewrite, table, m.lastSample.Load().freeBytes)
	if err != nil || !shouldRewrite {
		return err
	}
	m.log.Info("rewriting a table to free disk space", "table", table)
	_, err = conn.Exec(ctx, `VACUUM (FULL) `+table)
	return err
}
