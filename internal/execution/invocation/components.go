package invocation

import (
	"context"
	"log/slog"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/vault"
)

// WorkflowClient starts and signals invocation workflows. Each method is called after a commit, and is idempotent.
type WorkflowClient interface {
	notify.Signaler
	// StartInvocation starts the call's workflow, unless it has been started before.
	StartInvocation(ctx context.Context, call Ref) error
	// SignalInvocation makes the workflow reload the invocation. It starts a new workflow if none is running.
	SignalInvocation(ctx context.Context, call Ref, reason Signal) error
}

// Ref holds an invocation's ID and the values of its workflow's search attributes.
type Ref struct {
	ID      string
	AgentID ids.UUID
	Scope   string
}

func (inv *Invocation) getRef() Ref { return Ref{ID: inv.ID, AgentID: inv.AgentID, Scope: inv.Scope} }

// Signal is the name of a workflow signal. It only documents the cause in the history: every signal makes the workflow reload the row.
type Signal string

// The signals that an invocation's workflow listens for.
const (
	SignalApprove   Signal = "approve"
	SignalDecline   Signal = "decline"
	SignalCancel    Signal = "cancel"
	SignalReconcile Signal = "reconcile"
)

// Config lists the dependencies of New.
type Config struct {
	Pool      *pgxpool.Pool
	Keys      *vault.Keys
	Snapshots *snapshot.Cache
	Catalog   catalog.Services
	Workflows WorkflowClient
	Hub       *pubsub.Hub
	Disk      *diskspace.Monitor
	Limits    limits.Limits
	Log       *slog.Logger
	// WorkerQueue is the Temporal task queue that only this process serves.
	WorkerQueue string
}

// Components holds the five parts of the package. Each uses only the parts before it.
type Components struct {
	Store      *Store
	Authorizer *Authorizer
	Approvals  *Approvals
	Executor   *Executor
	Submitter  *Submitter
}

// resources holds the dependencies that the components share.
type resources struct {
	pool      *pgxpool.Pool
	commits   *db.GroupCommitter // on pool
	keys      *vault.Keys
	hub       *pubsub.Hub
	workflows WorkflowClient
	limits    limits.Limits
	log       *slog.Logger
}

// New returns the components for one process, which share its in-flight limits.
func New(cfg Config) Components {
	shared := &resources{cfg.Pool, db.NewGroupCommitter(cfg.Pool), cfg.Keys, cfg.Hub, cfg.Workflows, cfg.Limits, cfg.Log}
	inFlight := &inFlightTracker{calls: map[string]*inFlightEntry{}, callers: map[ids.UUID]*callerUsage{}}
	c := Components{Store: &Store{resources: shared, snapshots: cfg.Snapshots}, Authorizer: &Authorizer{keys: cfg.Keys, snapshots: cfg.Snapshots}}
	c.Approvals = &Approvals{resources: shared, store: c.Store, authorizer: c.Authorizer}
	c.Executor = &Executor{resources: shared, store: c.Store, authorizer: c.Authorizer, approvals: c.Approvals, catalog: cfg.Catalog, inFlight: inFlight, workerQueue: cfg.WorkerQueue}
	c.Submitter = &Submitter{resources: shared, store: c.Store, approvals: c.Approvals, disk: cfg.Disk, inFlight: inFlight}
	return c
}
