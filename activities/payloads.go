package activities

import (
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/notify"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/operations/retention"
)

// This file declares the domain types and constants that workflows use, so that package workflows imports no domain package.

// Activity arguments and results. Workflow histories store their JSON keys, which must not change.
type (
	// InvocationResult is the result of DecideInvocation, ProcessApproval and DispatchInvocation.
	InvocationResult = invocation.ActivityResult
	// Backlog is the result of SendNotifications.
	Backlog = notify.Backlog
	// DeletedCounts is the result of DeleteExpiredRows.
	DeletedCounts = retention.DeletedCounts
	// ConnectionRef identifies the connection for RefreshConnection.
	ConnectionRef = catalog.ConnectionRef
)

// The values of InvocationResult.Status that a workflow branches on.
const (
	StatusAwaitingApproval = invocation.AwaitingApproval
	StatusDeferred         = invocation.Deferred
)

const (
	// HeartbeatTimeout is the time after which Temporal detects a worker crash during DispatchInvocation or ExecuteRuntimeCommand.
	HeartbeatTimeout = 10 * time.Second
	// ScheduleToStartTimeout applies to an activity on a pinned or per-worker task queue.
	ScheduleToStartTimeout = invocation.ScheduleToStartTimeout
	// RuntimeCommandTimeout bounds ExecuteRuntimeCommand, which can start a stdio server and then list its tools.
	RuntimeCommandTimeout = connectors.StartTimeout + connectors.ListTimeout + 15*time.Second
)

// Signals lists the signals that interrupt a workflow's timer.
var Signals = []invocation.Signal{invocation.SignalApprove, invocation.SignalDecline, invocation.SignalCancel, invocation.SignalReconcile}

// GetPinnedTaskQueue returns the Temporal task queue for InvocationResult.Queue.
func GetPinnedTaskQueue(queue string) string { return runtimes.GetPinnedQueue(queue) }
