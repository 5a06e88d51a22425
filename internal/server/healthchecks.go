package server

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgxpool"
	"go.temporal.io/api/serviceerror"

	"toolgate/api"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/temporalconn"
)

var errDatabaseUnreachable = errors.New("the database is not responding")

// listHealthChecks returns the checks of /api/health in order. The first failure is reported, so a cause precedes its effects.
func (p *Process) listHealthChecks(pool *pgxpool.Pool, b *backend) []api.HealthCheck {
	return []api.HealthCheck{
		{Code: "shutting_down", Run: p.checkNotShuttingDown},
		{Code: "disk_full", Run: b.Disk.CheckNotFull},
		{Code: "database_unavailable", Run: func(ctx context.Context) error { return p.checkDatabase(ctx, pool) }},
		{Code: "temporal_unavailable", Run: b.checkTemporal},
		{Code: "temporal_not_writable", Run: b.Workflows.CheckWritable},
		{Code: "worker_stopped", Run: p.workers.Check},
		{Code: "disk_space_low", Run: b.Disk.CheckNotLow, IsWarning: true},
		{Code: "schedule_not_running", Run: p.schedules.Check, IsWarning: true},
	}
}

func (p *Process) checkNotShuttingDown(context.Context) error {
	select {
	case <-p.hub.Done():
		return errors.New("the process is shutting down")
	default:
		return nil
	}
}

func (p *Process) checkDatabase(ctx context.Context, pool *pgxpool.Pool) error {
	if p.Database.IsOpen() {
		return errDatabaseUnreachable
	}
	err := p.cfg.database.getPoolOptions().CheckWritable(ctx, pool)
	if err == nil {
		return nil
	}
	// err can name hosts and users, and the response is public.
	for _, cause := range []error{db.ErrReadOnly, db.ErrFsyncOff} {
		if errors.Is(err, cause) {
			return cause
		}
	}
	return errDatabaseUnreachable
}

func (b *backend) checkTemporal(ctx context.Context) error {
	err := temporalconn.Probe(ctx, b.Temporal)
	if _, isMissing := errors.AsType[*serviceerror.NamespaceNotFound](err); isMissing {
		return errors.New("the Temporal namespace does not exist")
	}
	if err != nil || b.Breaker.IsOpen() {
		return errors.New("the Temporal server is not responding")
	}
	return nil
}
