package rollback

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
)

// checkTimeout bounds one check, including the marking of every open call.
const checkTimeout = 2 * time.Minute

// Detector checks each new connection of a process's pool. Recovery and failover close every
// connection, so no statement reaches a rolled-back database before its open calls are marked.
type Detector struct {
	// IgnoreTimeline declares that a promoted replica has every acknowledged commit.
	IgnoreTimeline bool
	Log            *slog.Logger

	mu            sync.Mutex
	lastSeen      time.Time // the latest database_identity.recorded_at
	afterRollback func(context.Context, db.Querier) error
}

// SetAfterRollback sets a function that runs after a rollback was handled, by this process or another, and before
// this process uses the database again. It may run more than once, concurrently, and must use only the given connection.
func (d *Detector) SetAfterRollback(afterRollback func(context.Context, db.Querier) error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.afterRollback = afterRollback
}

// CheckConnection is the pool's AfterConnect function. It costs one query unless the database's identity has changed.
func (d *Detector) CheckConnection(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	d.mu.Lock()
	lastSeen, afterRollback := d.lastSeen, d.afterRollback
	d.mu.Unlock()

	state, err := readIdentityState(ctx, conn, d.IgnoreTimeline)
	if db.IsUndefinedTable(err) {
		return errSchemaRolledBack
	} else if err != nil {
		return err
	}
	if !state.isCurrent(lastSeen) {
		if state.recordedAt, err = d.updateIdentity(ctx, conn, lastSeen); err != nil {
			return fmt.Errorf("handle a change of the database's identity: %w", err)
		}
	}
	if afterRollback != nil && state.recordedAt.After(lastSeen) {
		if err := afterRollback(ctx, conn); err != nil {
			return err
		}
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if state.recordedAt.After(d.lastSeen) {
		d.lastSeen = state.recordedAt
	}
	return nil
}

func (s identityState) isCurrent(lastSeen time.Time) bool {
	return s.stored == s.current && !s.recordedAt.Before(lastSeen)
}

// updateIdentity stores the current identity, and marks the open calls in the same transaction if it indicates a rollback.
// Of several connections that find the same change, only the first does either.
func (d *Detector) updateIdentity(ctx context.Context, conn *pgx.Conn, lastSeen time.Time) (recordedAt time.Time, err error) {
	var cause Cause
	var result Result
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		state, err := lockIdentityState(ctx, tx, d.IgnoreTimeline)
		if recordedAt = state.recordedAt; err != nil || state.isCurrent(lastSeen) {
			return err
		}
		if cause = state.getCause(lastSeen); cause != "" {
			if result, err = markOpenCalls(ctx, tx, state, cause); err != nil {
				return err
			}
		}
		recordedAt, err = storeIdentity(ctx, tx, state.current, lastSeen)
		return err
	})
	if err == nil && cause != "" {
		d.Log.Warn("the database may have lost commits, so it is treated as restored from a backup",
			"cause", cause, "outcome_unknown", result.UnknownCount, "possibly_run", result.AwaitingCount)
	}
	return recordedAt, err
}
