package retention

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/audit/chain"
	"toolgate/internal/auth/identity"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// batchSize bounds the rows that one statement deletes, and so the duration of its locks.
const batchSize = 500

// parametersSQL prefixes each of deleteStatements, and declares the types of its parameters:
// $1 the batch size, $2 the cutoff time, and $3 and $4 the lowest invocation ID and delivery ID at the cutoff.
const parametersSQL = `WITH parameters (size, cutoff, invocation, delivery) AS NOT MATERIALIZED (SELECT $1::int, $2::timestamptz, $3::text, $4::text), `

var deleteStatements = []struct{ name, sql string }{
	// An invocation is deleted with its action request and its delivery, so its idempotency key and its result expire together.
	{"calls", `expired AS (
			SELECT id, delivery_id FROM invocations i WHERE id < $3 AND ended_at < $2
				AND NOT ` + invocation.UnresolvedOutcomeSQL + `
				AND NOT (no_effect AND coalesce(expires_at > $2, false)) -- a retry may have inherited its approval
				AND NOT EXISTS (SELECT FROM deliveries WHERE id = i.delivery_id AND push_due_at IS NOT NULL OFFSET 0)
			ORDER BY id LIMIT $1 FOR UPDATE SKIP LOCKED
		), deleted_requests AS (DELETE FROM action_requests WHERE invocation_id = ANY(ARRAY(SELECT id FROM expired))
		), deleted_deliveries AS (DELETE FROM deliveries WHERE id = ANY(ARRAY(SELECT delivery_id FROM expired))
		) DELETE FROM invocations WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"messages", `expired AS (
			SELECT id FROM deliveries WHERE id < $4 AND invocation_id IS NULL AND push_due_at IS NULL ORDER BY id LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM deliveries WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	// The revocation check of an open call needs its token. API keys and gateway tokens are never deleted.
	{"tokens", `expired AS (
			SELECT id FROM tokens WHERE kind IN ('browser', 'link', 'session') AND expires_at < $2
				AND id NOT IN (SELECT token_id FROM invocations WHERE ended_at IS NULL)
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM tokens WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"signedInClients", `expired AS (
			SELECT id FROM signed_in_clients JOIN tokens USING (id) WHERE expires_at < now() - (SELECT audit FROM retention) -- audit events show its name
				AND id NOT IN (SELECT token_id FROM invocations WHERE ended_at IS NULL)
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM tokens WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"authorizationCodes", `expired AS (
			SELECT hash FROM authorization_codes WHERE expires_at < now() LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM authorization_codes WHERE hash = ANY(ARRAY(SELECT hash FROM expired))`},
	{"runs", `expired AS (
			SELECT id FROM runs r WHERE finished_at < $2 AND NOT EXISTS (SELECT FROM invocations WHERE run_id = r.id)
				AND NOT EXISTS (SELECT FROM tokens WHERE run_id = r.id AND kind NOT IN ('run', 'gateway'))
			LIMIT $1 FOR UPDATE SKIP LOCKED
		), deleted_tokens AS (DELETE FROM tokens WHERE run_id = ANY(ARRAY(SELECT id FROM expired))
		) DELETE FROM runs WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	// A reply to a delivery gets its user from the conversation, so a conversation is retained while a delivery or an open call refers to it.
	{"conversations", `expired AS (
			SELECT id FROM conversations c WHERE last_active_at < $2 AND NOT EXISTS (SELECT FROM deliveries WHERE conversation_id = c.id)
				AND id NOT IN (SELECT conversation_id FROM invocations WHERE ended_at IS NULL AND conversation_id IS NOT NULL)
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM conversations WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"usageCounters", `expired AS (
			SELECT ctid FROM usage_counters WHERE item_count = 0 LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM usage_counters WHERE ctid = ANY(ARRAY(SELECT ctid FROM expired))`},
	{"notifications", `expired AS (
			SELECT channel_id, id FROM notifications WHERE queued_at < $2 AND status <> 'pending' LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM notifications n USING expired WHERE n.channel_id = expired.channel_id AND n.id = expired.id`},
	{"smokeRuns", `expired AS (
			SELECT id FROM smoke_runs WHERE updated_at < $2 LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM smoke_runs WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"resourceSubscriptions", `expired AS (
			SELECT id FROM resource_subscriptions WHERE expires_at < now() LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM resource_subscriptions WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"rateCounters", `expired AS (
			SELECT policy_id, bucket FROM rate_counters WHERE window_end < extract(epoch FROM now()) - 60 LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM rate_counters c USING expired WHERE c.policy_id = expired.policy_id AND c.bucket = expired.bucket`},
	{"budgetCounters", `expired AS (
			SELECT ctid FROM budget_counters c WHERE window_end < extract(epoch FROM now()) - 60 OR NOT EXISTS (SELECT FROM policies WHERE id = c.policy_id)
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM budget_counters WHERE ctid = ANY(ARRAY(SELECT ctid FROM expired))`},
	// A reservation that can no longer be released is deleted without changing its counter.
	{"budgetReservations", `expired AS (
			SELECT ctid FROM budget_reservations r
			WHERE NOT EXISTS (SELECT FROM invocations WHERE id = r.invocation_id AND (ended_at IS NULL OR ` + invocation.UnresolvedOutcomeSQL + `) OFFSET 0)
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM budget_reservations WHERE ctid = ANY(ARRAY(SELECT ctid FROM expired))`},
	{"timeLimitedTrustRules", `expired AS (
			SELECT id FROM policies WHERE policy_type = 'trust_rule' AND config #> '{trustRule,waiver}' IS NOT NULL
				AND (config #>> '{trustRule,expiresAt}')::timestamptz < $2
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM policies WHERE id = ANY(ARRAY(SELECT id FROM expired))`},
	{"heldLabels", `expired AS (
			SELECT ctid FROM held_labels WHERE expires_at < now() LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM held_labels WHERE ctid = ANY(ARRAY(SELECT ctid FROM expired))`},
	{"receivedAddresses", `expired AS (
			SELECT ctid FROM received_addresses a
			WHERE NOT EXISTS (SELECT FROM held_labels WHERE company_id = a.company_id AND holder_id = a.holder_id AND expires_at >= now())
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM received_addresses WHERE ctid = ANY(ARRAY(SELECT ctid FROM expired))`},
	// No MCP request is open for as long as two hours.
	{"mcpRequestEvents", `expired AS (
			SELECT request_key FROM mcp_request_events WHERE recorded_at < now() - interval '2 hours' LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM mcp_request_events WHERE request_key = ANY(ARRAY(SELECT request_key FROM expired))`},
	{"shadowCounts", `expired AS (
			SELECT ctid FROM shadow_counts c WHERE NOT EXISTS (SELECT FROM policies WHERE id = c.policy_id AND rule_updated_at = c.policy_updated_at)
				AND NOT EXISTS (SELECT FROM connections WHERE id = c.policy_id AND data_flow = 'shadow')
			LIMIT $1 FOR UPDATE SKIP LOCKED
		) DELETE FROM shadow_counts WHERE ctid = ANY(ARRAY(SELECT ctid FROM expired))`},
}

// Job enforces the stored retention policy.
type Job struct {
	Pool   *pgxpool.Pool
	Chain  *chain.Service
	Agents *identity.Agents
}

// DeletedCounts is the number of deleted rows, by category.
type DeletedCounts map[string]int

// DeleteExpiredRows deletes one batch of each category per iteration, until no expired row remains or timeLimit has elapsed.
func (j *Job) DeleteExpiredRows(ctx context.Context, timeLimit time.Duration) (DeletedCounts, error) {
	var resultsCutoff, auditCutoff time.Time
	if err := j.Pool.QueryRow(ctx, `SELECT now() - results, now() - audit FROM retention`).Scan(&resultsCutoff, &auditCutoff); err != nil {
		return nil, fmt.Errorf("read the retention policy: %w", err)
	}
	remaining := map[string]func() (int, error){"auditEvents": func() (int, error) { return j.Chain.Prune(ctx, auditCutoff, listRetainedInvocations) }}
	remaining["expiredRuns"] = func() (int, error) { return j.Agents.ExpireRuns(ctx, batchSize) }
	for _, statement := range deleteStatements {
		remaining[statement.name] = func() (int, error) { return deleteBatch(ctx, j.Pool, statement.sql, resultsCutoff) }
	}
	deleted := DeletedCounts{}
	var failures error
	for deadline := time.Now().Add(timeLimit); len(remaining) > 0 && time.Now().Before(deadline); {
		for name, deleteNext := range remaining {
			count, err := deleteNext()
			if deleted[name] += count; count > 0 {
				continue
			}
			delete(remaining, name)
			if err != nil {
				failures = errors.Join(failures, fmt.Errorf("delete expired %s: %w", name, err))
			}
		}
	}
	return deleted, failures
}

// listRetainedInvocations returns those of entityIDs that are open or unresolved invocations, whose audit events must not be pruned.
func listRetainedInvocations(ctx context.Context, q db.Querier, entityIDs []string) ([]string, error) {
	return db.QueryValues[string](ctx, q, `SELECT id FROM invocations WHERE id = ANY($1) AND (ended_at IS NULL OR `+invocation.UnresolvedOutcomeSQL+`)`, entityIDs)
}

func deleteBatch(ctx context.Context, q db.Querier, sql string, cutoff time.Time) (int, error) {
	minInvocationID, minDeliveryID := ids.GetLowerBounds(cutoff)
	// The statement is planned at each execution, because a plan that was cached for an empty table is slow for a large one.
	tag, err := q.Exec(ctx, parametersSQL+sql, pgx.QueryExecModeCacheDescribe, batchSize, cutoff, minInvocationID, minDeliveryID)
	return int(tag.RowsAffected()), err
}
