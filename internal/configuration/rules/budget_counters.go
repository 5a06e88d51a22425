package rules

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// The SQL functions that these statements call are in migrations/031_budgets.sql.
const (
	// currentBucketSQL selects the rows of the policy $1 and the bucket $2, in the current window of $3 seconds.
	currentBucketSQL = `policy_id = $1 AND bucket = $2 AND window_seconds = $3 AND window_end = get_budget_window_end($3)`
	// readBudgetSQL returns the total without the reservation of the invocation $4, and that reservation. $5 selects the total of shadow mode.
	readBudgetSQL = `
		SELECT trim_scale(total - reserved)::text, trim_scale(reserved)::text, to_timestamp(get_budget_window_end($3))
		FROM (SELECT coalesce(sum(used), 0) AS total FROM budget_counters WHERE ` + currentBucketSQL + ` AND (shard <> 0) = $5) counter,
			(SELECT coalesce(sum(amount), 0) AS reserved FROM budget_reservations WHERE ` + currentBucketSQL + ` AND invocation_id = $4) reservation`
)

// ReadBudgets returns the state of each charge for the call invocationID, which is empty in a dry run.
func ReadBudgets(ctx context.Context, q db.Querier, invocationID string, charges []policy.BudgetCharge) ([]policy.BudgetState, error) {
	return readBudgets(ctx, q, invocationID, charges, false)
}

// ReadShadowBudget is ReadBudgets for one budget in shadow mode.
func ReadShadowBudget(ctx context.Context, q db.Querier, charge policy.BudgetCharge) (policy.BudgetState, error) {
	states, err := readBudgets(ctx, q, "", []policy.BudgetCharge{charge}, true)
	return states[0], err
}

func readBudgets(ctx context.Context, q db.Querier, invocationID string, charges []policy.BudgetCharge, isShadow bool) ([]policy.BudgetState, error) {
	if len(charges) == 0 {
		return nil, nil
	}
	states, batch := make([]policy.BudgetState, len(charges)), &pgx.Batch{}
	for i, charge := range charges {
		state := &states[i]
		state.BudgetCharge = charge
		batch.Queue(readBudgetSQL, charge.PolicyID, charge.BucketKey, charge.WindowSeconds, invocationID, isShadow).QueryRow(func(row pgx.Row) error {
			return row.Scan(&state.Used, &state.Reserved, &state.ResetsAt)
		})
	}
	return states, db.SendBatch(ctx, q, batch)
}

// BudgetReservation is the set of amounts that a call must have reserved after a transition.
type BudgetReservation struct {
	Charges  []policy.BudgetCharge
	Exceeded []policy.BudgetState // the budgets whose limit is not checked, because an approver decides
}

// Queue replaces the reservations of invocationID, after a statement that locks its row. hasPrevious is false in the call's first decision.
// The counters stay locked until the commit, which makes the totals exact across processes. If a limit would be exceeded, the batch
// fails with a compare-and-set conflict for which IsBudgetConflict is true.
func (r BudgetReservation) Queue(batch *pgx.Batch, invocationID string, hasPrevious bool) {
	policyIDs := make([]ids.UUID, len(r.Charges))
	for i, charge := range r.Charges {
		policyIDs[i] = charge.PolicyID
		maxTotal := new(string(charge.Limit))
		if slices.ContainsFunc(r.Exceeded, func(s policy.BudgetState) bool { return s.PolicyID == charge.PolicyID }) {
			maxTotal = nil
		}
		batch.Queue(`SELECT reserve_budget($1, $2, $3, $4, $5::text::numeric, $6::text::numeric, $7)`,
			invocationID, charge.PolicyID, charge.WindowSeconds, charge.BucketKey, string(charge.Amount), maxTotal, hasPrevious)
	}
	if hasPrevious {
		QueueBudgetRelease(batch, invocationID, policyIDs...)
	}
}

// QueueBudgetRelease releases the reservations of invocationID in every budget except retainedPolicyIDs. It is idempotent.
func QueueBudgetRelease(batch *pgx.Batch, invocationID string, retainedPolicyIDs ...ids.UUID) {
	batch.Queue(`
		SELECT release_budget($1, policy_id) FROM budget_reservations
		WHERE invocation_id = $1 AND policy_id <> ALL(coalesce($2::uuid[], '{}')) ORDER BY policy_id`, invocationID, retainedPolicyIDs)
}

// IsBudgetConflict reports whether a BudgetReservation aborted its batch.
func IsBudgetConflict(err error) bool { return db.IsConstraintViolation(err, "budget_within_limit") }

// shadowBudgetFormat is policy.BudgetState.IsExceeded in shadow mode, for the limit $4. It takes the placeholder of the amount.
const shadowBudgetFormat = `
	SELECT %[1]s::text::numeric > 0 AND coalesce(sum(used), 0) + %[1]s::text::numeric > $4::text::numeric
	FROM budget_counters WHERE ` + currentBucketSQL + ` AND shard <> 0`

var (
	incrementShadowBudgetCountSQL = fmt.Sprintf(incrementShadowCountFormat, `CASE WHEN (`+fmt.Sprintf(shadowBudgetFormat, "$10")+`) THEN $11::text ELSE $7::text END`)
	incrementShadowBudgetTotalSQL = `
		INSERT INTO budget_counters AS c (policy_id, bucket, window_seconds, window_end, shard, used)
		SELECT $1::uuid, $2::text, $3::integer, get_budget_window_end($3), pg_backend_pid(), $5::text::numeric
		WHERE $6::boolean OR NOT (` + fmt.Sprintf(shadowBudgetFormat, "$5") + `)
		ON CONFLICT (policy_id, window_seconds, window_end, bucket, shard) DO UPDATE SET used = c.used + excluded.used`
)

// queueShadowBudget counts a call for a budget in shadow mode. The amount is added unless the budget would deny the call, and is never released.
func queueShadowBudget(batch *pgx.Batch, invocationID string, shadow policy.ShadowResult) {
	charge := shadow.Budget
	exceededEffect := policy.GetStricterEffect(shadow.ShadowEffect, charge.OnExceeded)
	batch.Queue(incrementShadowBudgetCountSQL, charge.PolicyID, charge.BucketKey, charge.WindowSeconds, string(charge.Limit), shadow.SavedAt,
		shadow.ActualEffect.String(), shadow.ShadowEffect.String(), invocationID, MaxShadowExamples, string(charge.Amount), exceededEffect.String())
	if shadow.ShadowEffect != policy.Deny {
		batch.Queue(incrementShadowBudgetTotalSQL, charge.PolicyID, charge.BucketKey, charge.WindowSeconds, string(charge.Limit), string(charge.Amount), exceededEffect != policy.Deny)
	}
}
