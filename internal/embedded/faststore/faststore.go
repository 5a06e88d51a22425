// Package faststore speeds up the embedded Temporal's most frequent writes, through its persistence extension points.
//
// Temporal's default SQL store needs about thirty round trips and five commits to start and complete a workflow.
// This store writes the same rows in one round trip per request, which concurrent requests share. No write is acknowledged
// before it is committed. A write that is unsupported, or whose condition fails, is delegated to the default store.
package faststore

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/db"
)

const commitTimeout = 10 * time.Second

// errRolledBack means that nothing was written. The write is then delegated to the default store, which returns the specific error, if any.
var errRolledBack = errors.New("the group's transaction was rolled back")

// row is one row for a statement that takes each column as an array.
type row struct {
	statement string
	values    []any
}

// groupCommitter commits concurrent writes in one transaction, with one statement per table.
type groupCommitter struct {
	pool    *pgxpool.Pool
	batcher db.Batcher[[]row]
}

func newGroupCommitter(url string) (*groupCommitter, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, err
	}
	// Every statement looks rows up by primary key. These settings prevent caching a sequential scan that was planned for an empty table.
	maps.Copy(config.ConnConfig.RuntimeParams, map[string]string{
		"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "enable_hashjoin": "off", "enable_mergejoin": "off",
	})
	g := &groupCommitter{}
	g.batcher.Run = g.sendBatch
	g.pool, err = pgxpool.NewWithConfig(context.Background(), config) // connects on first use
	return g, err
}

// commit returns once rows are durable. After an error other than errRolledBack the outcome is unknown,
// which makes Temporal reload its shard, so commit ignores a cancellation of ctx after rows are submitted.
func (g *groupCommitter) commit(ctx context.Context, rows ...row) error {
	if ctx.Err() != nil {
		return errRolledBack
	}
	_, err := g.batcher.Submit(context.WithoutCancel(ctx), rows)
	return err
}

func (g *groupCommitter) sendBatch(ctx context.Context, writes [][]row) error {
	batch := &pgx.Batch{}
	queued := map[string]*pgx.QueuedQuery{}
	for _, rows := range writes {
		for _, r := range rows {
			query := queued[r.statement]
			if query == nil {
				query = batch.Queue(r.statement, make([]any, len(r.values))...)
				queued[r.statement] = query
			}
			for i, value := range r.values {
				column, _ := query.Arguments[i].([]any)
				query.Arguments[i] = append(column, value)
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	err := db.SendBatch(ctx, g.pool, batch)
	if err != nil && db.IsNotCommitted(err) {
		return errRolledBack
	}
	return err
}
