package retention

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/audit/chain"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/limits"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestPeriodParsesAndFormats(t *testing.T) {
	var p Period
	for text, expected := range map[string]string{"30d": "30d", "48h": "2d", "1h": "1h0m0s", "36500d": "36500d"} {
		require.NoError(t, p.Set(text))
		assert.Equal(t, expected, p.String())
	}
	for _, text := range []string{"", "0", "0d", "-1d", "30", "30m", "1y", "1.5d", "36501d", "213504d"} {
		assert.Error(t, p.Set(text), text)
	}
}

func TestSaveLeavesUnsetPeriodsUnchanged(t *testing.T) {
	pool := testdb.NewPool(t)
	for _, step := range [][2]Policy{
		{{}, {Period(30 * day), Period(365 * day)}},
		{{Results: Period(90 * day)}, {Period(90 * day), Period(365 * day)}},
		{{}, {Period(90 * day), Period(365 * day)}},
	} {
		effective, err := step[0].Save(t.Context(), pool)
		require.NoError(t, err)
		assert.Equal(t, step[1], effective)
	}
}

func TestDeleteExpiredRowsProcessesAllBatches(t *testing.T) {
	pool := testdb.NewPool(t)
	testdb.CreateCompany(t, pool)
	_, err := pool.Exec(t.Context(), `
		INSERT INTO smoke_runs (id, company_id, trigger, status, summary, updated_at)
		SELECT gen_random_uuid(), id, 'manual', 'running', '{}', now() - age FROM companies, unnest('{29 days, 31 days}'::interval[]) age;
		INSERT INTO tokens (id, kind, hash, name, expires_at)
		SELECT gen_random_uuid(), kind, (kind || n)::bytea, '', now() - CASE WHEN n = 0 THEN interval '29 days' ELSE '31 days' END
		FROM generate_series(0, 1200) n, unnest(ARRAY['session', 'gateway']) kind;
		INSERT INTO shadow_counts VALUES (gen_random_uuid(), now(), 'allow', 'deny', 1, 1, '{}');
		WITH renamed AS (
			INSERT INTO policies (id, company_id, name, policy_type, priority, enabled, shadow, selectors, rule_updated_at)
			SELECT gen_random_uuid(), id, 'Its counts are retained', 'block', 0, true, true, '{}', now() - interval '1 hour' FROM companies RETURNING id, rule_updated_at
		) INSERT INTO shadow_counts SELECT id, rule_updated_at, 'allow', 'deny', 1, 1, '{}' FROM renamed;
		INSERT INTO rate_counters SELECT gen_random_uuid(), '', 60, extract(epoch FROM now()) + ends_in, 1 FROM unnest(ARRAY[-600, 600]) ends_in`)
	require.NoError(t, err)
	deleted, err := (&Job{Pool: pool, Agents: &identity.Agents{Pool: pool, Limits: limits.NewDefault()}, Chain: &chain.Service{Pool: pool}}).DeleteExpiredRows(t.Context(), time.Hour)
	require.NoError(t, err)
	maps.DeleteFunc(deleted, func(_ string, count int) bool { return count == 0 })
	assert.Equal(t, DeletedCounts{"tokens": 1200, "rateCounters": 1, "shadowCounts": 1, "smokeRuns": 1}, deleted)
}

// A new foreign key to one of these tables would make DeleteExpiredRows fail, and the disk would fill.
func TestNoForeignKeyBlocksDeletion(t *testing.T) {
	blocking, err := db.QueryValues[string](t.Context(), testdb.NewPool(t), `
		SELECT conname::text FROM pg_constraint WHERE contype = 'f' AND confdeltype NOT IN ('c', 'n')
			AND confrelid = ANY('{invocations, action_requests, deliveries, tokens, runs, conversations, smoke_runs, rate_counters, audit_events}'::regclass[])`)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"action_requests_invocation_id_fkey", "tokens_run_id_fkey"}, blocking, "deleteStatements deletes the referencing rows of these two")
}

func TestEveryTableHasRetentionRule(t *testing.T) {
	const (
		deletedByCascade = `signed_in_clients waiting_mcp_requests smoke_run_steps sent_alerts slack_messages`
		deletedByOwner   = `audit_events audit_links call_stats oauth_states runtime_commands runtime_slots runtime_workers sign_in_attempts slack_listeners`
		neverDeleted     = `agent_webhooks agents applications audit_chains call_stats_cursors catalog_entries companies connection_grants database_identity
			connection_installs connections gateway_tokens gateways goose_db_version grant_delegations group_members groups instance_settings
			memberships notification_channels passwords policies profile_bindings profile_entries profiles retention secret_versions secrets
			smoke_fixtures sso_accounts stdio_templates users vault_keys wallet_entries wallets`
	)
	tables, err := db.QueryValues[string](t.Context(), testdb.NewPool(t), `SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()`)
	require.NoError(t, err)
	listed := strings.Fields(deletedByCascade + " " + deletedByOwner + " " + neverDeleted)
	for _, table := range tables {
		isDeleted := slices.ContainsFunc(deleteStatements, func(s struct{ name, sql string }) bool { return strings.Contains(s.sql, "DELETE FROM "+table+" ") })
		assert.True(t, isDeleted || slices.Contains(listed, table), "nothing deletes old rows from %s: add it to deleteStatements, or list it here", table)
	}
}
