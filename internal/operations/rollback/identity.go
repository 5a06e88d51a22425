package rollback

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
)

// IdentityTable describes one physical database, so a backup must omit it.
const IdentityTable = "database_identity"

// identity identifies a physical database and its WAL history. A zero field is unknown.
type identity struct {
	SystemIdentifier, DatabaseOID, TableOID, TimelineID int64
}

// identityState is the stored identity and the current one.
type identityState struct {
	stored, current identity
	recordedAt      time.Time
}

// The timeline is taken from the WAL file name, because pg_control reports the old one until the first checkpoint after a promotion.
const selectTimelineID = `('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint`

func readIdentityState(ctx context.Context, q db.Querier, ignoreTimeline bool) (s identityState, err error) {
	currentTimelineID := selectTimelineID
	if ignoreTimeline {
		currentTimelineID = `coalesce(timeline_id, 0)`
	}
	var recordedAt *time.Time
	err = q.QueryRow(ctx, `
		SELECT coalesce(system_identifier, 0), coalesce(database_oid, 0), coalesce(table_oid, 0), coalesce(timeline_id, 0), recorded_at,
			(SELECT control.system_identifier FROM pg_control_system() control),
			(SELECT oid::bigint FROM pg_database WHERE datname = current_database()), tableoid::bigint, `+currentTimelineID+`
		FROM database_identity`,
	).Scan(&s.stored.SystemIdentifier, &s.stored.DatabaseOID, &s.stored.TableOID, &s.stored.TimelineID, &recordedAt,
		&s.current.SystemIdentifier, &s.current.DatabaseOID, &s.current.TableOID, &s.current.TimelineID)
	if recordedAt != nil {
		s.recordedAt = *recordedAt
	}
	if err != nil {
		return s, fmt.Errorf("read the database's system identifier and timeline: %w", err)
	}
	return s, nil
}

// getCause returns why commits may have been lost, or "" if nothing indicates that.
// lastSeen is the latest recordedAt that this process had read before s.
func (s identityState) getCause(lastSeen time.Time) Cause {
	storedOnCurrentTimeline := s.stored
	storedOnCurrentTimeline.TimelineID = s.current.TimelineID
	switch {
	case s.stored.SystemIdentifier != 0 && storedOnCurrentTimeline != s.current:
		return CauseDatabaseReplaced
	case s.stored.TimelineID != 0 && s.stored.TimelineID != s.current.TimelineID:
		return CauseTimelineChanged
	case s.recordedAt.Before(lastSeen): // for example, a former primary is serving again
		return CauseDatabaseReplaced
	}
	return ""
}

// lockIdentityState is readIdentityState after waiting for any other transaction that is changing the identity.
func lockIdentityState(ctx context.Context, tx pgx.Tx, ignoreTimeline bool) (identityState, error) {
	if _, err := tx.Exec(ctx, `SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; SELECT FROM database_identity FOR UPDATE`); err != nil {
		return identityState{}, err
	}
	return readIdentityState(ctx, tx, ignoreTimeline)
}

// storeIdentity returns the new recorded_at, which is later than the previous one and than lastSeen, regardless of the server's clock.
func storeIdentity(ctx context.Context, tx pgx.Tx, current identity, lastSeen time.Time) (time.Time, error) {
	return db.QueryValue[time.Time](ctx, tx, `
		UPDATE database_identity SET system_identifier = $1, database_oid = $2, table_oid = $3, timeline_id = nullif($4::bigint, 0),
			recorded_at = greatest(clock_timestamp(), recorded_at, $5) + interval '1 microsecond'
		RETURNING recorded_at`, current.SystemIdentifier, current.DatabaseOID, current.TableOID, current.TimelineID, lastSeen)
}

// IsPending reports whether the next Detector would find a rollback. It accepts a schema that has no IdentityTable yet.
func IsPending(ctx context.Context, q db.Querier) (bool, error) {
	state, err := readIdentityState(ctx, q, false)
	if db.IsUndefinedTable(err) {
		return false, nil
	}
	return err == nil && state.getCause(time.Time{}) != "", err
}

// ClearIdentity makes the next Detector accept the database as it is. It is for a copy that is known to have every commit.
func ClearIdentity(ctx context.Context, q db.Querier) error {
	_, err := q.Exec(ctx, `UPDATE database_identity SET system_identifier = NULL, database_oid = NULL, table_oid = NULL, timeline_id = NULL`)
	if db.IsUndefinedTable(err) {
		return nil
	}
	return err
}

var errSchemaRolledBack = errors.New("the database was rolled back to an older schema: run 'toolgate admin mark-restored', and restart this process")
