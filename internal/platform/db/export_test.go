package db

import (
	"context"
	"runtime"

	"github.com/jackc/pgx/v5"
)

// DelayBatch makes g collect its next submissions without running them. release waits for batchCount of them, and runs them together.
func DelayBatch(g *GroupCommitter, batchCount int) (release func()) {
	ctx, cancel := context.WithCancel(context.Background())
	batch := &itemBatch[*pgx.Batch]{isOpen: true, cancel: cancel, done: make(chan struct{})}
	g.batcher.last = batch
	return func() {
		for queuedCount := 0; queuedCount < batchCount; runtime.Gosched() {
			g.batcher.mu.Lock()
			queuedCount = len(batch.items)
			g.batcher.mu.Unlock()
		}
		g.batcher.runAfter(ctx, batch, nil)
	}
}
