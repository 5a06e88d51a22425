package activities

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"toolgate/internal/execution/invocation"
)

// The limits of one run: workflows of each type, and concurrent requests. The next run handles any remainder.
const (
	reconcileBatchSize   = 1000
	reconcileConcurrency = 8
)

// ReconcileCounts is the number of workflows of each type that one run signaled or started.
type ReconcileCounts struct {
	Invocations int `json:"invocations"`
	Deliveries  int `json:"deliveries"`
	Channels    int `json:"channels"`
}

// ReconcileWorkflows signals the workflow of every overdue invocation, delivery and channel, and starts a new one if none is running.
func (a *Activities) ReconcileWorkflows(ctx context.Context) (ReconcileCounts, error) {
	a.Hub.PublishLocal(invocation.RevocationsKey, nil) // recovers from a lost NOTIFY or a failed cancellation
	calls, err := a.Invocations.ListOverdue(ctx, reconcileBatchSize)
	if err != nil {
		return ReconcileCounts{}, fmt.Errorf("list overdue invocations: %w", err)
	}
	deliveries, err := a.Deliveries.ListOverdue(ctx, reconcileBatchSize)
	if err != nil {
		return ReconcileCounts{}, fmt.Errorf("list overdue deliveries: %w", err)
	}
	channels, err := a.Notifier.ListOverdueChannels(ctx, reconcileBatchSize)
	if err != nil {
		return ReconcileCounts{}, fmt.Errorf("list overdue channels: %w", err)
	}
	var signals errgroup.Group
	signals.SetLimit(reconcileConcurrency)
	for _, call := range calls {
		signals.Go(func() error { return a.Workflows.SignalInvocation(ctx, call, invocation.SignalReconcile) })
	}
	for _, id := range deliveries {
		signals.Go(func() error { return a.Deliveries.Workflows.StartDelivery(ctx, id) })
	}
	for _, id := range channels {
		signals.Go(func() error { return a.Workflows.SignalChannel(ctx, id) })
	}
	return ReconcileCounts{Invocations: len(calls), Deliveries: len(deliveries), Channels: len(channels)}, signals.Wait()
}
