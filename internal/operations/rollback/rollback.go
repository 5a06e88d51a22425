// Package rollback detects that the database has lost commits, after point-in-time recovery or a failover
// to an asynchronous replica, and handles that like a restore: no call that was open is sent.
package rollback

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// Cause is the evidence of a rollback.
type Cause string

// The values of details.cause in an instance.restored event.
const (
	CauseBackup           Cause = "backup"
	CauseTimelineChanged  Cause = "timeline_changed"
	CauseDatabaseReplaced Cause = "database_replaced"
	CauseOperator         Cause = "operator"
)

// EventDetails are the details of an instance.restored audit event.
type EventDetails struct {
	Cause              Cause     `json:"cause"`
	BackupTakenAt      time.Time `json:"backupTakenAt,omitzero"`
	PreviousTimelineID int64     `json:"previousTimelineId,omitzero"`
	TimelineID         int64     `json:"timelineId,omitzero"`
}

// Result counts the calls that were open.
type Result struct {
	UnknownCount  int // will complete as outcome_unknown
	AwaitingCount int // still await approval, marked as possibly run
}

// Mark handles a rollback that cannot be detected, such as a restored disk snapshot.
func Mark(ctx context.Context, pool *pgxpool.Pool, ignoreTimeline bool) (result Result, err error) {
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		state, err := lockIdentityState(ctx, tx, ignoreTimeline)
		if err != nil {
			return err
		}
		if result, err = markOpenCalls(ctx, tx, state, CauseOperator); err != nil {
			return err
		}
		_, err = storeIdentity(ctx, tx, state.current, time.Time{})
		return err
	})
	return result, err
}

func markOpenCalls(ctx context.Context, tx pgx.Tx, state identityState, cause Cause) (result Result, err error) {
	if err := audit.InvalidateConfigVersions(ctx, tx); err != nil {
		return result, err
	}
	if result.UnknownCount, result.AwaitingCount, err = invocation.MarkRestored(ctx, tx); err != nil {
		return result, err
	}
	return result, RecordEvent(ctx, tx, EventDetails{Cause: cause, PreviousTimelineID: state.stored.TimelineID, TimelineID: state.current.TimelineID})
}

// RecordEvent adds an instance.restored event to each company's audit, to explain the gap before it.
func RecordEvent(ctx context.Context, q db.Querier, details EventDetails) error {
	companyIDs, err := db.QueryValues[ids.UUID](ctx, q, `SELECT id FROM companies`)
	if err != nil {
		return err
	}
	batch := &pgx.Batch{}
	for _, companyID := range companyIDs {
		audit.QueueEvent(batch, access.NewSystemActor(companyID), audit.Event{Action: "instance.restored", EntityType: "instance", Details: details})
	}
	return db.SendBatch(ctx, q, batch)
}
