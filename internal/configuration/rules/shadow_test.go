package rules_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

func TestShadowCountsDoNotBlockConcurrentTransactions(t *testing.T) {
	f := newFixture(t)
	f.createPolicy(`{"name": "open", "policyType": "allow"}`)
	limit := f.createPolicy(`{"name": "limit", "policyType": "rate_limit", "shadow": true, "config": {"limit": 3, "windowSeconds": 2000000000}}`)
	shadows := f.decideCall().Shadows
	for range 2 {
		var openTxs []pgx.Tx
		for range 3 {
			tx, err := f.pool.Begin(t.Context())
			require.NoError(t, err)
			t.Cleanup(func() { _ = tx.Rollback(t.Context()) })
			batch := &pgx.Batch{}
			batch.Queue(`SET LOCAL lock_timeout = 1`)
			rules.QueueShadowCounts(batch, ids.NewInvocation(), shadows)
			require.NoError(t, db.SendBatch(t.Context(), tx, batch))
			openTxs = append(openTxs, tx)
		}
		for _, tx := range openTxs {
			require.NoError(t, tx.Commit(t.Context()))
		}
	}
	report, err := (&reporting.Service{Pool: f.pool}).GetShadowReport(t.Context(), f.owner, jsonapi.ByID{ID: limit.ID})
	require.NoError(t, err)
	assert.Equal(t, []int64{6, 3}, []int64{report.Matched, report.Changed})
}
