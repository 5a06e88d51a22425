package reporting_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"toolgate/internal/audit"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

func (f *fixture) testCallStatsCountEachCallOnce(t *testing.T) {
	ctx, pool := t.Context(), f.pool
	service := &reporting.Service{Pool: pool}
	owner, other := f.admin, testdb.CreateCompany(t, pool)
	stats, err := service.GetCallStats(ctx, owner.CompanyID, "7d")
	require.NoError(t, err)
	assert.True(t, stats.IsLagging, "GetCallStats must not read every unaggregated event")

	var aggregations errgroup.Group
	for range 3 {
		aggregations.Go(func() error { return reporting.AggregateCallStats(ctx, pool) })
	}
	require.NoError(t, aggregations.Wait())
	for ms := 1; ms <= 100; ms++ {
		_, err := audit.RecordEvent(ctx, pool, owner, audit.Event{Action: "tool_gateway.call_completed", Details: map[string]int{"latencyMs": 10 * ms}})
		require.NoError(t, err)
	}

	for _, window := range []string{"24h", "7d", "30d"} {
		stats, err := service.GetCallStats(ctx, owner.CompanyID, window)
		require.NoError(t, err)
		assert.False(t, stats.IsLagging)
		for outcome, action := range map[string]string{"succeeded": "call_completed", "failed": "call_failed", "blocked": "call_denied"} {
			expected, err := db.QueryValue[int](ctx, pool, `SELECT count(*) FROM audit_events WHERE action = $1 AND created_at >= $2`, "tool_gateway."+action, stats.Start)
			require.NoError(t, err)
			assert.Equal(t, expected, stats.OutcomeCounts[outcome], "%s in %s", outcome, window)
		}
		assert.InEpsilon(t, 500*time.Millisecond, stats.Latency.GetQuantile(0.5), 0.1)
		assert.InEpsilon(t, 950*time.Millisecond, stats.Latency.GetQuantile(0.95), 0.1)
	}
	stats, err = service.GetCallStats(ctx, other.CompanyID, "30d")
	require.NoError(t, err)
	assert.Zero(t, stats.Calls)
}
