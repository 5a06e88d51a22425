package rules_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// longWindowSeconds is a window that does not end during a test.
const longWindowSeconds = 2_000_000_000

func consumeAndCommit(t *testing.T, pool *pgxpool.Pool, limits []policy.Limit) (*policy.RateLimitState, error) {
	tx, err := pool.Begin(t.Context())
	if err != nil {
		return nil, err
	}
	defer func() { _ = tx.Rollback(t.Context()) }()
	exhausted, err := rules.ConsumeRateLimits(t.Context(), tx, limits)
	if exhausted != nil || err != nil {
		return exhausted, err
	}
	return nil, tx.Commit(t.Context())
}

func (f *fixture) listCounterValues() []int {
	usedCounts, err := db.QueryValues[int](f.t.Context(), f.pool, `SELECT used FROM rate_counters ORDER BY policy_id`)
	require.NoError(f.t, err)
	return usedCounts
}

func TestRateLimitCountIsExactAcrossReplicas(t *testing.T) {
	f := newFixture(t)
	f.createPolicy(`{"name":"Open","policyType":"allow","priority":0}`)
	f.createPolicy(`{"name":"Wide","policyType":"rate_limit","config":{"limit":1000,"windowSeconds":%d,"keyBy":["company"]}}`, longWindowSeconds)
	lowLimit := f.createPolicy(`{"name":"Narrow","policyType":"rate_limit","config":{"limit":25,"windowSeconds":%d}}`, longWindowSeconds)
	limits := f.decideCall().Limits
	replica, err := db.Open(t.Context(), f.pool.Config().ConnString())
	require.NoError(t, err)
	defer replica.Close()

	var allowedCount atomic.Int32
	var calls errgroup.Group
	for _, pool := range []*pgxpool.Pool{f.pool, replica} {
		group := db.NewGroupCommitter(pool)
		for range 50 {
			calls.Go(func() error {
				exhausted, err := consumeAndCommit(t, pool, limits)
				if exhausted == nil {
					allowedCount.Add(1)
				}
				return err
			})
			calls.Go(func() error {
				batch := &pgx.Batch{}
				rules.QueueConsumeRateLimits(batch, limits)
				err := group.SendBatch(t.Context(), batch)
				if db.IsCASConflict(err) {
					return nil
				}
				allowedCount.Add(1)
				return err
			})
		}
	}
	require.NoError(t, calls.Wait())
	assert.EqualValues(t, 25, allowedCount.Load())
	assert.Equal(t, []int{25, 25}, f.listCounterValues(), "a rate-limited call increments no counter")

	for _, check := range []func() (*policy.RateLimitState, error){
		func() (*policy.RateLimitState, error) { return consumeAndCommit(t, f.pool, limits) },
		func() (*policy.RateLimitState, error) { return rules.PeekRateLimits(t.Context(), f.pool, limits) },
	} {
		exhausted, err := check()
		require.NoError(t, err)
		assert.Equal(t, lowLimit.ID, exhausted.PolicyID)
		assert.Equal(t, 25, exhausted.Count)
		assert.Zero(t, time.Now().Add(exhausted.RetryAfter).Round(100*time.Second).Unix()%longWindowSeconds, "windows are aligned to the epoch")
	}
}

func TestRateCounterResetsInNextWindow(t *testing.T) {
	f := newFixture(t)
	f.createPolicy(`{"name":"Open","policyType":"allow"}`)
	limit := f.createPolicy(`{"name":"Once","policyType":"rate_limit","config":{"limit":1,"windowSeconds":%d}}`, longWindowSeconds)
	isAllowed := func() bool {
		limits := f.decideCall().Limits
		peeked, err := rules.PeekRateLimits(t.Context(), f.pool, limits)
		require.NoError(t, err)
		exhausted, err := consumeAndCommit(t, f.pool, limits)
		require.NoError(t, err)
		require.Equal(t, exhausted == nil, peeked == nil)
		return exhausted == nil
	}
	assert.Equal(t, []bool{true, false}, []bool{isAllowed(), isAllowed()})

	f.execSQL(`UPDATE rate_counters SET window_end = window_end - window_seconds`)
	assert.Equal(t, []bool{true, false}, []bool{isAllowed(), isAllowed()}, "in the next window")

	_, err := f.patchPolicy(limit.ID, `{"config":{"limit":2,"windowSeconds":%d}}`, longWindowSeconds)
	require.NoError(t, err)
	assert.Equal(t, []bool{true, false}, []bool{isAllowed(), isAllowed()}, "changing limit preserves the count")

	_, err = f.patchPolicy(limit.ID, `{"config":{"limit":1,"windowSeconds":%d}}`, longWindowSeconds-1)
	require.NoError(t, err)
	assert.Equal(t, []bool{true, false}, []bool{isAllowed(), isAllowed()}, "changing windowSeconds resets the count")
	assert.Equal(t, []int{1}, f.listCounterValues())

	_, err = f.DeletePolicy(t.Context(), f.owner, jsonapi.ByID{ID: limit.ID})
	require.NoError(t, err)
	assert.Empty(t, f.listCounterValues())
}
