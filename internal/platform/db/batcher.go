package db

import (
	"context"
	"sync"
	"time"
)

const (
	maxBatchSize = 128
	// previousBatchTimeout limits a batch's wait for the previous one, so that one blocked statement does not block later callers.
	previousBatchTimeout = 100 * time.Millisecond
)

// Batcher combines the items of concurrent callers into one call of Run, so that they share a round trip.
type Batcher[T any] struct {
	Run func(context.Context, []T) error

	mu   sync.Mutex
	last *itemBatch[T]
}

type itemBatch[T any] struct {
	items       []T
	isOpen      bool
	waiterCount int
	cancel      context.CancelFunc
	done        chan struct{}
	size        int // set, with err, before done is closed
	err         error
}

// Submit runs item immediately if no batch is in flight. Otherwise it appends item to the next batch.
// It returns Run's error, and whether the batch had other items. If ctx is canceled first, item may still be run.
func (b *Batcher[T]) Submit(ctx context.Context, item T) (shared bool, err error) {
	batch, runsImmediately := b.enqueue(item)
	if runsImmediately {
		defer close(batch.done)
		return false, b.Run(ctx, []T{item})
	}
	select {
	case <-batch.done:
		return batch.size > 1, batch.err
	case <-ctx.Done():
		b.removeWaiter(batch)
		return false, ctx.Err()
	}
}

func (b *Batcher[T]) enqueue(item T) (_ *itemBatch[T], runsImmediately bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if previous := b.last; previous == nil || !previous.isOpen || len(previous.items) == maxBatchSize {
		b.last = &itemBatch[T]{done: make(chan struct{})}
		if previous == nil || isClosed(previous.done) {
			return b.last, true
		}
		var ctx context.Context
		ctx, b.last.cancel = context.WithCancel(context.Background())
		b.last.isOpen = true
		go b.runAfter(ctx, b.last, previous.done)
	}
	b.last.items = append(b.last.items, item)
	b.last.waiterCount++
	return b.last, false
}

// removeWaiter cancels the batch only when its last waiter is removed, so one caller's cancellation cannot make another's commit ambiguous.
func (b *Batcher[T]) removeWaiter(batch *itemBatch[T]) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if batch.waiterCount--; batch.waiterCount == 0 {
		batch.isOpen = false
		batch.cancel()
	}
}

func (b *Batcher[T]) runAfter(ctx context.Context, batch *itemBatch[T], previous <-chan struct{}) {
	defer batch.cancel()
	defer close(batch.done)
	select {
	case <-previous:
	case <-time.After(previousBatchTimeout):
	}
	b.mu.Lock()
	items := batch.items
	batch.items, batch.isOpen = nil, false
	b.mu.Unlock()
	batch.size, batch.err = len(items), b.Run(ctx, items)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
