package db

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// newBlockedBatcher returns a batcher with one run in flight. Each run blocks until unblock is closed or its context is canceled.
func newBlockedBatcher(t *testing.T) (batcher *Batcher[int], runs <-chan []int, unblock chan<- struct{}) {
	started, released := make(chan []int, 10), make(chan struct{})
	batcher = &Batcher[int]{Run: func(ctx context.Context, items []int) error {
		started <- items
		select {
		case <-released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}}
	go batcher.Submit(t.Context(), 0) //nolint:errcheck // the call only occupies the batcher
	assert.Equal(t, []int{0}, <-started)
	return batcher, started, released
}

func TestItemsSubmittedDuringRunShareNextBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		batcher, runs, unblock := newBlockedBatcher(t)
		startTime := time.Now()
		var callers sync.WaitGroup
		for item := range 3 {
			callers.Go(func() {
				shared, err := batcher.Submit(t.Context(), item+1)
				assert.NoError(t, err)
				assert.True(t, shared)
			})
		}
		synctest.Wait()
		close(unblock)
		callers.Wait()
		assert.ElementsMatch(t, []int{1, 2, 3}, <-runs)
		assert.Zero(t, time.Since(startTime))
	})
}

func TestBlockedRunDelaysNextBatchOnlyUntilTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		batcher, runs, unblock := newBlockedBatcher(t)
		defer close(unblock)
		startTime := time.Now()
		go batcher.Submit(t.Context(), 1) //nolint:errcheck // the test asserts only when the item runs
		assert.Equal(t, []int{1}, <-runs)
		assert.Equal(t, previousBatchTimeout, time.Since(startTime))
	})
}

func TestCancelingOneCallerDoesNotCancelSharedRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		batcher, runs, unblock := newBlockedBatcher(t)
		cancelableCtx, cancel := context.WithCancel(t.Context())
		results := make(chan error)
		for _, ctx := range []context.Context{cancelableCtx, t.Context()} {
			go func() {
				_, err := batcher.Submit(ctx, 1)
				results <- err
			}()
			synctest.Wait()
		}
		assert.Len(t, <-runs, 2)
		cancel()
		assert.ErrorIs(t, <-results, context.Canceled)
		synctest.Wait()
		close(unblock)
		assert.NoError(t, <-results)
	})
}
