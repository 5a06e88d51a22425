package profiles_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// Each ID is the MD5 hash of the object's name.
const insertReleasedGateways = `
	CREATE FUNCTION pg_temp.id(name text) RETURNS uuid RETURN md5(name)::uuid;
	INSERT INTO companies (id, name, status, approvers) VALUES (pg_temp.id('company'), 'company', 'active', 'members');
	INSERT INTO profiles (id, company_id, profile_key, name, status, default_action, metadata, app_of)
	SELECT pg_temp.id(name), pg_temp.id('company'), name, name, 'active', 'deny', '{}', CASE WHEN name <> 'ordinary' THEN pg_temp.id(name) END
	FROM unnest('{restricted, open, ordinary}'::text[]) name;
	INSERT INTO profile_bindings (id, company_id, profile_id, target_type, target_id, priority, metadata)
	VALUES (pg_temp.id('binding'), pg_temp.id('company'), pg_temp.id('open'), 'company', pg_temp.id('company'), 100, '{}');
	INSERT INTO gateways (id, company_id, public_id, name, slug, display_slug, status, profile_id, default_profile_mode, context_scope_type, context_scope_id, tool_naming,
		approval_wait_seconds, auth_config, header_policy, metadata_policy, on_demand_tools_config, metadata)
	SELECT pg_temp.id(name), pg_temp.id('company'), name, name, name, name, 'active', pg_temp.id(profile), mode, scope, pg_temp.id('agent')::text, '', 0, '{}', '{}', '{}', '{}', '{}'
	FROM (VALUES
		('default mode', 'restricted', 'gateway_only', 'none'),
		('gateway first', 'restricted', 'gateway_then_context', 'none'),
		('denied before', 'restricted', 'inherit_context_then_gateway', 'none'),
		('acts as agent', 'restricted', 'gateway_only', 'agent'),
		('app for all agents', 'open', 'gateway_only', 'none'),
		('not an app', 'ordinary', 'gateway_only', 'none')) fixture (name, profile, mode, scope)`

func TestUpgradeBindsGatewaysThatCouldCallRestrictedApp(t *testing.T) {
	ctx := t.Context()
	pool := testdb.NewUpgradedPool(t, insertReleasedGateways)

	names, err := db.QueryValues[string](ctx, pool, `SELECT g.name FROM gateways g JOIN profile_bindings b ON b.target_id = g.id AND b.profile_id = g.profile_id`)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"default mode", "gateway first"}, names)
}
