package rules

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
	"toolgate/internal/policy"
)

// MaxShadowExamples is the number of recent calls retained per row of shadow_counts, and shown in a report.
const MaxShadowExamples = 10

// Shadow counts are sharded by pg_backend_pid(). A backend runs one transaction at a time, so calls never wait for a row lock, and a report sums a
// few rows regardless of the call count. Shadow rate counters are sharded in the same way, so they omit concurrent uncommitted calls.
const (
	shadowExhaustedSQL = `
		SELECT $4::integer > 0 AND coalesce(sum(used), 0) >= $4 FROM rate_counters
		WHERE policy_id = $1 AND bucket > $2::text AND bucket < $2::text || '~'
			AND window_seconds = $3 AND window_end > extract(epoch FROM clock_timestamp())`
	// incrementShadowCountFormat takes the SQL expression of the shadow decision.
	incrementShadowCountFormat = `
		INSERT INTO shadow_counts AS c (policy_id, policy_updated_at, actual_decision, shadow_decision, backend_pid, call_count, latest_invocation_ids)
		VALUES ($1, $5, $6, %s, pg_backend_pid(), 1, ARRAY[$8::text])
		ON CONFLICT (policy_id, policy_updated_at, actual_decision, shadow_decision, backend_pid) DO UPDATE SET call_count = c.call_count + 1, latest_invocation_ids = (excluded.latest_invocation_ids || c.latest_invocation_ids)[:$9]`
)

var incrementShadowCountSQL = fmt.Sprintf(incrementShadowCountFormat, `CASE WHEN (`+shadowExhaustedSQL+`) THEN 'rate_limited' ELSE $7 END`)

var incrementShadowCounterSQL = strings.Replace(incrementCounterSQL, "$2", "$2::text || pg_backend_pid()", 1)

// getShadowBucket returns a key distinct from limit.Bucket, so that the real counter starts at zero when the policy is enforced.
func getShadowBucket(limit policy.Limit) string { return "shadow|" + limit.Bucket + "|" }

// QueueShadowCounts counts a call for each matching shadow policy, in the batch that commits the call's decision.
func QueueShadowCounts(batch *pgx.Batch, invocationID string, shadows []policy.ShadowResult) {
	for _, shadow := range shadows {
		if shadow.Budget != nil {
			queueShadowBudget(batch, invocationID, shadow)
			continue
		}
		var limit policy.Limit
		if shadow.Limit != nil {
			limit = *shadow.Limit
		}
		batch.Queue(incrementShadowCountSQL, shadow.GetRuleID(), getShadowBucket(limit), limit.WindowSeconds, limit.Limit,
			shadow.SavedAt, shadow.ActualEffect.String(), shadow.ShadowEffect.String(), invocationID, MaxShadowExamples)
		if shadow.Limit != nil {
			batch.Queue(incrementShadowCounterSQL, shadow.PolicyID, getShadowBucket(limit), limit.WindowSeconds)
		}
	}
}

// PeekShadowRateLimit reports whether a rate limit in shadow mode is exhausted, without incrementing its counter.
func PeekShadowRateLimit(ctx context.Context, q db.Querier, limit policy.Limit) (bool, error) {
	return db.QueryValue[bool](ctx, q, shadowExhaustedSQL, limit.PolicyID, getShadowBucket(limit), limit.WindowSeconds, limit.Limit)
}
