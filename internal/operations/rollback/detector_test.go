package rollback

import (
	"log/slog"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestDetectorHandlesEachRollbackOnce(t *testing.T) {
	pool := testdb.NewPool(t)
	testdb.CreateCompany(t, pool)
	detectors := []*Detector{{Log: slog.New(slog.DiscardHandler)}, {Log: slog.New(slog.DiscardHandler)}}
	checkConcurrently := func() {
		var checks sync.WaitGroup
		for i := range 8 {
			checks.Go(func() {
				assert.NoError(t, pool.AcquireFunc(t.Context(), func(conn *pgxpool.Conn) error {
					return detectors[i%2].CheckConnection(t.Context(), conn.Conn())
				}))
			})
		}
		checks.Wait()
	}
	checkConcurrently()

	var expectedCauses []Cause
	for _, step := range []struct {
		assignments   string
		expectedCause Cause
	}{
		{`timeline_id = timeline_id + 1`, CauseTimelineChanged},
		{`system_identifier = 1`, CauseDatabaseReplaced},
		{`table_oid = 1`, CauseDatabaseReplaced},
		{`recorded_at = recorded_at - interval '1 hour'`, CauseDatabaseReplaced}, // a former primary has the row from before the failover
		{`timeline_id = NULL`, ""},                                               // written with IgnoreTimeline
	} {
		_, err := pool.Exec(t.Context(), `UPDATE database_identity SET `+step.assignments)
		require.NoError(t, err)
		checkConcurrently()
		if step.expectedCause != "" {
			expectedCauses = append(expectedCauses, step.expectedCause)
		}
		causes, err := db.QueryValues[Cause](t.Context(), pool, `SELECT details->>'cause' FROM audit_events WHERE action = 'instance.restored'`)
		require.NoError(t, err)
		require.ElementsMatch(t, expectedCauses, causes, step.assignments)
	}
}

func TestFailedCheckIsRetryable(t *testing.T) {
	pool := testdb.NewPool(t)
	detector := &Detector{Log: slog.New(slog.DiscardHandler)}
	checked, err := db.OpenWithOptions(t.Context(), pool.Config().ConnString(), db.Options{AfterConnect: detector.CheckConnection})
	require.NoError(t, err)
	defer checked.Close()

	_, err = pool.Exec(t.Context(), `DROP TABLE database_identity`)
	require.NoError(t, err)
	checked.Reset()
	_, err = checked.Exec(t.Context(), `SELECT 1`)
	require.ErrorContains(t, err, "rolled back to an older schema")
	assert.True(t, db.IsUnavailable(err))
	assert.True(t, db.IsNotCommitted(err))
	assert.False(t, db.IsUndefinedTable(err))
}
