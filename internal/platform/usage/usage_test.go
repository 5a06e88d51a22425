package usage_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/usage"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// Each ID is the MD5 hash of the object's name.
const insertReleasedRows = `
	CREATE FUNCTION get_id(name text) RETURNS uuid RETURN md5(name)::uuid;
	INSERT INTO companies (id, name, status, approvers) VALUES (get_id('company'), 'company', 'active', 'members');
	INSERT INTO agents (id, company_id, name, role, status) VALUES (get_id('agent'), get_id('company'), 'agent', 'general', 'active');
	INSERT INTO runs (id, company_id, agent_id, status)
	SELECT gen_random_uuid(), get_id('company'), get_id('agent'), status FROM unnest('{running, running, succeeded}'::text[]) status;
	INSERT INTO conversations (id, company_id, kind, agent_id, user_ids) VALUES (gen_random_uuid(), get_id('company'), 'direct', get_id('agent'), ARRAY[get_id('user')]);
	INSERT INTO deliveries (id, company_id, agent_id, user_id, type, sealed_text, acked_at, push_attempts, push_due_at)
	SELECT name, get_id('company'), get_id('agent'), get_id('user'), type, '12345', acked_at, attempts, due_at FROM (VALUES
		('unread', 'message', NULL, 0, NULL), ('read', 'message', now(), 0, NULL),
		('retrying', 'tool.result', NULL, 1, now()), ('first push', 'tool.result', NULL, 0, now())) v (name, type, acked_at, attempts, due_at);
	INSERT INTO invocations (id, company_id, door, token_kind, token_id, agent_id, entry_id, connection_id, application_id, tool_name, scope, upstream_tool_name,
		risk_level, sealed_arguments, arguments_hash, arguments_summary, timeout_ms, repeat_key, keyed, joinable, provider_key, status, due_at, deliver)
	SELECT door, get_id('company'), door, '', get_id('token'), get_id('agent'), get_id(''), get_id(''), get_id(''), '', '', '',
		'write', '123', '', '{}', 0, '', false, false, '', status, now(), false
	FROM (VALUES ('hook', 'awaiting_approval'), ('mcp', 'deferred'), ('session', 'executing')) v (door, status)`

func TestUpgradeCountsExistingRowsAndTriggersReleaseThem(t *testing.T) {
	ctx := t.Context()
	pool := testdb.NewUpgradedPool(t, insertReleasedRows)
	execute := func(sql string) {
		_, err := pool.Exec(ctx, sql)
		require.NoError(t, err)
	}
	listCounters := func() []string {
		counters, err := db.QueryValues[string](ctx, pool, `
			SELECT concat_ws(' ', resource, name, item_count, byte_count)
			FROM usage_counters JOIN unnest('{company, agent, user, token}'::text[]) name ON get_id(name) = caller_id WHERE item_count + byte_count > 0`)
		require.NoError(t, err)
		return counters
	}
	assert.ElementsMatch(t, []string{
		"waiting_calls company 2 6", "waiting_calls agent 1 3", "waiting_calls token 1 3", "open_runs company 2 0", "open_runs agent 2 0",
		"conversations company 1 0", "conversations user 1 0", "messages company 1 5", "messages user 1 5", "webhook_retries company 1 0", "webhook_retries agent 1 0",
	}, listCounters())

	execute(`UPDATE invocations SET sealed_arguments = '1234567' WHERE id = 'hook'`) // as an approver's edit does
	assert.Contains(t, listCounters(), "waiting_calls agent 1 7")
	execute(`
		UPDATE invocations SET status = 'cancelled', ended_at = now(), sealed_arguments = NULL;
		UPDATE runs SET status = 'cancelled';
		UPDATE deliveries SET push_due_at = NULL;
		DELETE FROM deliveries;
		DELETE FROM conversations`)
	assert.Empty(t, listCounters())
}

// Every hook call runs the check, so replanning it would add latency to each.
func TestQueueCheckReusesQueryPlan(t *testing.T) {
	ctx := t.Context()
	conn, err := testdb.NewPool(t).Acquire(ctx)
	require.NoError(t, err)
	defer conn.Release()
	for range 20 {
		batch := &pgx.Batch{}
		usage.NewWebhookRetryLimit(limits.NewDefault()).QueueCheck(batch, usage.Owner{CompanyID: ids.New(), CallerID: ids.New()}, 1)
		require.NoError(t, db.SendBatch(ctx, conn, batch))
	}
	reuseCount, err := db.QueryValue[int](ctx, conn, `SELECT generic_plans FROM pg_prepared_statements WHERE statement LIKE 'SELECT raise_limit_exceeded%'`)
	require.NoError(t, err)
	assert.Greater(t, reuseCount, 10)
}
