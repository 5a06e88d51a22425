package identity_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

// Each ID is the MD5 hash of the object's name.
const insertReleasedTokens = `
	CREATE FUNCTION pg_temp.id(name text) RETURNS uuid RETURN md5(name)::uuid;
	INSERT INTO companies (id, name, status, approvers) VALUES (pg_temp.id('company'), 'company', 'active', 'members');
	INSERT INTO users (id, name, instance_admin) SELECT pg_temp.id(name), name, name = 'root' FROM unnest('{active, archived, root}'::text[]) name;
	INSERT INTO memberships (id, company_id, principal_type, principal_id, membership_role, status)
	SELECT id, pg_temp.id('company'), 'user', id, 'admin', CASE name WHEN 'active' THEN 'active' ELSE 'archived' END FROM users;
	INSERT INTO agents (id, company_id, name, role, status)
	SELECT pg_temp.id(status), pg_temp.id('company'), status, 'general', status FROM unnest('{paused, terminated}'::text[]) status;
	INSERT INTO gateways (id, company_id, public_id, name, slug, display_slug, status, default_profile_mode, context_scope_type, tool_naming,
		approval_wait_seconds, auth_config, header_policy, metadata_policy, on_demand_tools_config, metadata)
	VALUES (pg_temp.id('gateway'), pg_temp.id('company'), '', '', '', '', 'active', '', '', '', 0, '{}', '{}', '{}', '{}', '{}');

	CREATE TEMPORARY TABLE fixture (name, kind, agent, root, user_name, creator) AS VALUES
		('key', 'agent', 'paused', NULL, NULL, 'active'),
		('key of terminated agent', 'agent', 'terminated', NULL, NULL, 'active'),
		('key by archived member', 'agent', 'paused', NULL, NULL, 'archived'),
		('key without audit event', 'agent', 'paused', NULL, NULL, NULL),
		('run token from key', 'run', 'paused', 'key', NULL, NULL),
		('shared token', 'gateway', NULL, NULL, NULL, 'active'),
		('shared token by archived member', 'gateway', NULL, NULL, NULL, 'archived'),
		('shared token by instance admin', 'gateway', NULL, NULL, NULL, 'root'),
		('personal token of archived member', 'gateway', NULL, NULL, 'archived', 'archived');
	INSERT INTO tokens (id, kind, hash, name, company_id, agent_id, root_id, user_id)
	SELECT pg_temp.id(name), kind, name::bytea, name, pg_temp.id('company'), pg_temp.id(agent), pg_temp.id(root), pg_temp.id(user_name) FROM fixture;
	INSERT INTO gateway_tokens (id, company_id, gateway_id, token_prefix, client_label, owner_note, subject_type, allowed_actions, created_by_user_id)
	SELECT pg_temp.id(name), pg_temp.id('company'), pg_temp.id('gateway'), '', '', '', '', '{}', pg_temp.id(creator) FROM fixture WHERE kind = 'gateway';
	INSERT INTO audit_events (id, company_id, kind_key, action, outcome, reason_code, actor_type, actor_id, entity_type, entity_id, tool_name, details)
	SELECT gen_random_uuid(), pg_temp.id('company'), 0, 'agent_key.created', '', '', 'user', pg_temp.id(creator), 'agent_key', pg_temp.id(name), '', '{}'
	FROM fixture WHERE kind = 'agent' AND creator IS NOT NULL;

	INSERT INTO invocations (id, company_id, door, token_kind, token_id, entry_id, connection_id, application_id, tool_name, scope, upstream_tool_name,
		risk_level, sealed_arguments, arguments_hash, arguments_summary, timeout_ms, repeat_key, keyed, joinable, provider_key, status, due_at, deliver)
	VALUES ('call', pg_temp.id('company'), 'mcp', 'gateway', pg_temp.id('shared token'), gen_random_uuid(), gen_random_uuid(), gen_random_uuid(), '', '', '',
		'write', '', '', '{}', 0, '', false, false, '', 'awaiting_approval', now(), false);
	INSERT INTO action_requests (id, company_id, invocation_id, verdict, version_hash, schema_hash, expires_at, ballot)
	VALUES (gen_random_uuid(), pg_temp.id('company'), 'call', 'pending', '', '', now(), '{"quorums":[{"excludeRequester":true}],"votes":[]}')`

func TestUpgradeRecordsCreatorsAndRevokesTokensOfRemovedPrincipals(t *testing.T) {
	ctx := t.Context()
	pool := testdb.NewUpgradedPool(t, insertReleasedTokens)

	type token struct {
		Name, Creator    string
		HasUser, Revoked bool
	}
	actual, err := db.QueryAll[token](ctx, pool, `
		SELECT t.name, coalesce(u.name, '') AS creator, t.user_id IS NOT NULL AS has_user, t.revoked_at IS NOT NULL AS revoked
		FROM tokens t LEFT JOIN users u ON u.id = t.creator_id`)
	require.NoError(t, err)
	assert.ElementsMatch(t, []token{
		{Name: "key", Creator: "active"},
		{Name: "key of terminated agent", Creator: "active", Revoked: true},
		{Name: "key by archived member", Creator: "archived", Revoked: true},
		{Name: "key without audit event"},
		{Name: "run token from key", Creator: "active"},
		{Name: "shared token", Creator: "active"},
		{Name: "shared token by archived member", Creator: "archived", Revoked: true},
		{Name: "shared token by instance admin", Creator: "root"},
		{Name: "personal token of archived member", HasUser: true, Revoked: true},
	}, actual)

	approvalState, err := db.QueryValue[invocation.ApprovalState](ctx, pool, `SELECT approval_state FROM action_requests`)
	require.NoError(t, err)
	creatorID, err := db.QueryValue[ids.UUID](ctx, pool, `SELECT id FROM users WHERE name = 'active'`)
	require.NoError(t, err)
	assert.False(t, approvalState.CanVote(creatorID, ""), "the token's creator is the requester of a pending request")
	assert.True(t, approvalState.CanVote(ids.New(), ""))
}
