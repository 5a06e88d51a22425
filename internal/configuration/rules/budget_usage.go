package rules

import (
	"context"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// maxListedBuckets is the number of buckets that a BudgetUsage lists.
const maxListedBuckets = 100

// BudgetUsageList has every enabled budget of a company, in the order of evaluation.
type BudgetUsageList struct {
	Budgets []BudgetUsage `json:"budgets"`
}

// BudgetUsage is the usage of one budget in its current window.
type BudgetUsage struct {
	PolicyID ids.UUID `json:"policyId"`
	Name     string   `json:"name"`
	Shadow   bool     `json:"shadow"`
	policy.BudgetConfig
	ResetsAt time.Time      `json:"resetsAt"`
	Buckets  []BudgetBucket `json:"buckets"` // the 100 with the greatest totals, in descending order
}

// BudgetBucket is the total for one combination of a budget's keyBy values.
type BudgetBucket struct {
	BucketKey string        `json:"bucketKey"`
	Label     string        `json:"label"` // the names of the objects in BucketKey
	Used      policy.Amount `json:"used"`  // includes the calls that await approval
	Remaining policy.Amount `json:"remaining" db:"-"`
}

// selectBucketsSQL takes $1 the policy ID, $2 the window's length, $3 its end, $4 whether the policy is in shadow mode,
// $5 its keyBy values, which exclude the buckets from before an edit of keyBy, and $6 the maximum row count.
const selectBucketsSQL = `
	SELECT bucket AS bucket_key, trim_scale(total)::text AS used, coalesce((
		SELECT string_agg(coalesce(
			(SELECT name FROM agents WHERE id = object_id), (SELECT name FROM users WHERE id = object_id), (SELECT name FROM tokens WHERE id = object_id),
			(SELECT name FROM applications WHERE id = object_id), (SELECT name FROM connections WHERE id = object_id),
			(SELECT name FROM catalog_entries WHERE id = object_id), part), ', ' ORDER BY ordinal)
		FROM string_to_table(bucket, '|') WITH ORDINALITY AS parts (part, ordinal), LATERAL (SELECT substring(part FROM '[0-9a-f-]{36}$')::uuid AS object_id) parsed
		WHERE part <> 'company'), 'All calls') AS label
	FROM (
		SELECT bucket, sum(used) AS total FROM budget_counters
		WHERE policy_id = $1 AND window_seconds = $2 AND window_end = $3 AND (shard <> 0) = $4 AND regexp_replace(bucket, ':[^|]*', '', 'g') = $5
		GROUP BY bucket HAVING sum(used) > 0 ORDER BY total DESC, bucket LIMIT $6
	) totals ORDER BY total DESC, bucket`

// ListBudgetUsage returns the current totals of the company's budgets.
func (s *Service) ListBudgetUsage(ctx context.Context, actor access.Actor, _ jsonapi.None) (list BudgetUsageList, err error) {
	policies, err := db.QueryAll[Policy](ctx, s.Pool, `
		SELECT `+policyColumns+` FROM policies WHERE company_id = $1 AND policy_type = $2 AND enabled ORDER BY `+evaluationOrder, actor.CompanyID, policy.TypeBudget)
	if err != nil {
		return list, err
	}
	list.Budgets = make([]BudgetUsage, len(policies))
	for i, p := range policies {
		if list.Budgets[i], err = readBudgetUsage(ctx, s.Pool, p); err != nil {
			return list, err
		}
	}
	return list, nil
}

func readBudgetUsage(ctx context.Context, q db.Querier, p Policy) (usage BudgetUsage, err error) {
	usage = BudgetUsage{PolicyID: p.ID, Name: p.Name, Shadow: p.Shadow}
	if usage.BudgetConfig, err = policy.ParseBudgetConfig(p.Config); err != nil {
		return usage, err
	}
	windowEnd, err := db.QueryValue[int64](ctx, q, `SELECT get_budget_window_end($1)`, usage.WindowSeconds)
	if err != nil {
		return usage, err
	}
	usage.ResetsAt = time.Unix(windowEnd, 0).UTC()
	usage.Buckets, err = db.QueryAll[BudgetBucket](ctx, q, selectBucketsSQL, p.ID, usage.WindowSeconds, windowEnd, p.Shadow, strings.Join(usage.KeyBy, "|"), maxListedBuckets)
	for i, bucket := range usage.Buckets {
		usage.Buckets[i].Remaining = usage.Limit.GetRemainder(bucket.Used)
	}
	return usage, err
}
