package faststore

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/server/common/persistence"
)

// A write that times out inside the default store has an unknown outcome, which makes the shard reload. Delegated writes therefore
// wait for a permit here, and one with less than minRemainingTime before its deadline fails with errWriteQueueTimeout, which is unambiguous.
const (
	maxFallbackWriters = 3
	minRemainingTime   = time.Second
)

var errWriteQueueTimeout = serviceerror.NewResourceExhausted(enums.RESOURCE_EXHAUSTED_CAUSE_PERSISTENCE_LIMIT, "too many writes are waiting")

func (e *executionStore) withPermit(ctx context.Context, write func() error) error {
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-minRemainingTime))
		defer cancel()
	}
	if e.fallbackSemaphore.Acquire(ctx, 1) != nil {
		return errWriteQueueTimeout
	}
	defer e.fallbackSemaphore.Release(1)
	return write()
}

func (e *executionStore) delegateCreate(ctx context.Context, r *persistence.InternalCreateWorkflowExecutionRequest) (created *persistence.InternalCreateWorkflowExecutionResponse, err error) {
	err = e.withPermit(ctx, func() (err error) {
		created, err = e.ExecutionStore.CreateWorkflowExecution(ctx, r)
		return err
	})
	return created, err
}

func (e *executionStore) delegateUpdate(ctx context.Context, r *persistence.InternalUpdateWorkflowExecutionRequest) error {
	return e.withPermit(ctx, func() error { return e.ExecutionStore.UpdateWorkflowExecution(ctx, r) })
}

// Fallbacks counts the writes that were delegated to Temporal's default store.
var Fallbacks = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: "toolgate_temporal_fallbacks_total",
	Help: "Writes that the embedded Temporal's fast path delegated to the default store.",
}, []string{"operation", "reason"})

// A write is unsupported if it has a kind of row that this package does not write,
// and rolled back if a condition failed in it or in another write of its batch.
var (
	unsupportedCreates = Fallbacks.WithLabelValues("create", "unsupported")
	rolledBackCreates  = Fallbacks.WithLabelValues("create", "rolled_back")
	unsupportedUpdates = Fallbacks.WithLabelValues("update", "unsupported")
	rolledBackUpdates  = Fallbacks.WithLabelValues("update", "rolled_back")
	rolledBackUpserts  = Fallbacks.WithLabelValues("visibility", "rolled_back")
)
