package rules_test

import (
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/policy"
)

func TestBudgetTotalIsExactAcrossReplicas(t *testing.T) {
	f := newFixture(t)
	f.createPolicy(`{"name":"Open","policyType":"allow","priority":0}`)
	for _, limit := range []string{"1000", "2.5"} {
		f.createPolicy(`{"name":%q,"policyType":"budget","config":{"amount":"0.1","limit":%s,"windowSeconds":%d}}`, limit, limit, longWindowSeconds)
	}
	reservation := rules.BudgetReservation{Charges: f.decideCall().Budgets}
	replica, err := db.Open(t.Context(), f.pool.Config().ConnString())
	require.NoError(t, err)
	defer replica.Close()
	committers := []*db.GroupCommitter{db.NewGroupCommitter(f.pool), db.NewGroupCommitter(replica)}
	commitConcurrently := func(queue func(batch *pgx.Batch, invocationID string)) int64 {
		var group errgroup.Group
		var committedCount atomic.Int64
		for index := range 60 {
			group.Go(func() error {
				batch := &pgx.Batch{}
				queue(batch, fmt.Sprint("inv_", index))
				err := committers[index%2].SendBatch(t.Context(), batch)
				if err == nil {
					committedCount.Add(1)
				} else if !rules.IsBudgetConflict(err) {
					return err
				}
				return nil
			})
		}
		require.NoError(t, group.Wait())
		return committedCount.Load()
	}
	assertTotals := func(expected policy.Amount) {
		states, err := rules.ReadBudgets(t.Context(), f.pool, "", reservation.Charges)
		require.NoError(t, err)
		assert.Equal(t, []policy.Amount{expected, expected}, []policy.Amount{states[0].Used, states[1].Used})
	}

	for _, hasPrevious := range []bool{false, true} { // repeating a reservation changes nothing
		assert.EqualValues(t, 25, commitConcurrently(func(batch *pgx.Batch, id string) { reservation.Queue(batch, id, hasPrevious) }))
		assertTotals("2.5")
	}
	for range 2 {
		commitConcurrently(func(batch *pgx.Batch, id string) { rules.QueueBudgetRelease(batch, id) })
		assertTotals("0")
	}
}
