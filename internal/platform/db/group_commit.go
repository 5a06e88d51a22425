package db

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/limits"
)

// setLockTimeoutSQL aborts a group that waits for a lock, which would block all its batches and could deadlock with another process's group.
const setLockTimeoutSQL = `SELECT set_config('lock_timeout', '50ms', true)`

// GroupCommitter commits concurrent batches in one transaction, which under load is much cheaper than a transaction per batch.
type GroupCommitter struct {
	pool    Querier
	batcher Batcher[*pgx.Batch]
}

// NewGroupCommitter returns a committer that writes to pool.
func NewGroupCommitter(pool Querier) *GroupCommitter {
	g := &GroupCommitter{pool: pool}
	g.batcher.Run = g.sendMerged
	return g
}

// SendBatch returns once batch is durable, like the SendBatch function. If a group fails, each of its batches is retried separately.
// A batch's callbacks may therefore run twice, or after SendBatch has returned an error.
func (g *GroupCommitter) SendBatch(ctx context.Context, batch *pgx.Batch) error {
	if countArgumentBytes(batch) <= limits.SmallPayloadBytes { // a large payload would delay the other batches in its group
		if shared, err := g.batcher.Submit(ctx, batch); err == nil || !shared || !IsNotCommitted(err) {
			return err
		}
	}
	return SendBatch(ctx, g.pool, batch)
}

func (g *GroupCommitter) sendMerged(ctx context.Context, batches []*pgx.Batch) error {
	if len(batches) == 1 {
		return SendBatch(ctx, g.pool, batches[0])
	}
	merged := &pgx.Batch{}
	merged.Queue(setLockTimeoutSQL)
	for _, batch := range batches {
		for _, query := range batch.QueuedQueries {
			merged.Queue(query.SQL, query.Arguments...).Fn = query.Fn // copied, because pgx binds a queued query to its connection
		}
	}
	return SendBatch(ctx, g.pool, merged)
}

func countArgumentBytes(batch *pgx.Batch) (total int) {
	for _, query := range batch.QueuedQueries {
		for _, argument := range query.Arguments {
			bytes, _ := argument.([]byte)
			total += len(bytes)
		}
	}
	return total
}
