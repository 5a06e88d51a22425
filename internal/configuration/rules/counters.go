package rules

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// Both statements return the count before this call, and the seconds remaining in the window. Windows are aligned to the Unix epoch. A
// call that waits for the row lock past the end of its window is counted in the newer window.
const (
	incrementCounterSQL = `
		INSERT INTO rate_counters AS c (policy_id, bucket, window_seconds, window_end, used)
		VALUES ($1, $2, $3::integer, (floor(extract(epoch FROM clock_timestamp()) / $3::integer) + 1) * $3::integer, 1)
		ON CONFLICT (policy_id, bucket) DO UPDATE SET
			used = CASE WHEN c.window_seconds = $3 AND c.window_end >= excluded.window_end THEN c.used + 1 ELSE 1 END,
			window_end = CASE WHEN c.window_seconds = $3 THEN greatest(c.window_end, excluded.window_end) ELSE excluded.window_end END,
			window_seconds = $3
		RETURNING used - 1 AS used, (window_end - extract(epoch FROM clock_timestamp()))::float8`
	readCounterSQL = `
		SELECT coalesce(max(used), 0), coalesce(max(window_end) - extract(epoch FROM clock_timestamp()), 0)::float8
		FROM rate_counters
		WHERE policy_id = $1 AND bucket = $2 AND window_seconds = $3 AND window_end > extract(epoch FROM clock_timestamp())`
)

// ConsumeRateLimits increments the counter of every limit. If it returns a state, that limit is exhausted and the caller must roll back
// tx. The counters stay locked until tx ends, which makes the count exact across processes.
func ConsumeRateLimits(ctx context.Context, tx pgx.Tx, limits []policy.Limit) (*policy.RateLimitState, error) {
	return findExhaustedLimit(ctx, tx, incrementCounterSQL, limits)
}

// QueueConsumeRateLimits is ConsumeRateLimits without a round trip while the locks are held. If a limit is exhausted, the
// batch fails with a compare-and-set conflict, and PeekRateLimits identifies the limit.
func QueueConsumeRateLimits(batch *pgx.Batch, limits []policy.Limit) {
	for _, limit := range limits {
		batch.Queue(`WITH counter AS (`+incrementCounterSQL+`) SELECT assert_rows_affected(used < $4) FROM counter`, limit.PolicyID, limit.Bucket, limit.WindowSeconds, limit.Limit)
	}
}

// PeekRateLimits returns what ConsumeRateLimits would, without incrementing the counters.
func PeekRateLimits(ctx context.Context, q db.Querier, limits []policy.Limit) (*policy.RateLimitState, error) {
	return findExhaustedLimit(ctx, q, readCounterSQL, limits)
}

// findExhaustedLimit runs sql for each limit, and returns the exhausted one with the greatest RetryAfter, since an earlier retry would fail.
func findExhaustedLimit(ctx context.Context, q db.Querier, sql string, limits []policy.Limit) (*policy.RateLimitState, error) {
	if len(limits) == 0 {
		return nil, nil
	}
	var exhausted *policy.RateLimitState
	batch := &pgx.Batch{}
	for _, limit := range limits {
		batch.Queue(sql, limit.PolicyID, limit.Bucket, limit.WindowSeconds).QueryRow(func(row pgx.Row) error {
			var usedCount int
			var remainingSeconds float64
			err := row.Scan(&usedCount, &remainingSeconds)
			retryAfter := max(time.Duration(remainingSeconds*float64(time.Second)), time.Millisecond)
			if usedCount >= limit.Limit && (exhausted == nil || retryAfter > exhausted.RetryAfter) {
				exhausted = &policy.RateLimitState{
					Limited: true, Count: usedCount, Limit: limit.Limit, WindowSeconds: limit.WindowSeconds,
					BucketKey: limit.Bucket, PolicyID: limit.PolicyID, RetryAfter: retryAfter,
				}
			}
			return err
		})
	}
	err := db.SendBatch(ctx, q, batch)
	return exhausted, err
}

// QueueTrustHit increments the hit count of the trust rule policyID.
func QueueTrustHit(batch *pgx.Batch, companyID, policyID ids.UUID) {
	batch.Queue(`UPDATE policies SET hit_count = hit_count + 1, last_hit_at = now() WHERE company_id = $1 AND id = $2`, companyID, policyID)
}
