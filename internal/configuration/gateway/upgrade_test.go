package gateway

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

func TestUpgradeLetsNoMoreUsersSignIn(t *testing.T) {
	pool := testdb.NewUpgradedPool(t, `
		INSERT INTO companies (id, name, status, approvers) VALUES (gen_random_uuid(), 'company', 'active', 'members');
		INSERT INTO gateways (id, company_id, public_id, name, slug, display_slug, status, default_profile_mode, context_scope_type, tool_naming,
			approval_wait_seconds, auth_config, header_policy, metadata_policy, on_demand_tools_config, metadata)
		SELECT gen_random_uuid(), c.id, v.name, v.name, v.name, v.name, 'active', 'gateway_only', 'none', 'prefixed', 0, auth_config::json, '{}', '{}', '{}', '{}'
		FROM companies c, (VALUES ('issuer', '{"oauth": {"enabled": true}}'), ('bearer', '{"oauth": {"enabled": false}}')) v (name, auth_config)`)
	companyID, err := db.QueryValue[ids.UUID](t.Context(), pool, `SELECT id FROM companies`)
	require.NoError(t, err)

	gateways, err := Load(t.Context(), pool, companyID)
	require.NoError(t, err)
	assert.Len(t, gateways, 2)
	for _, g := range gateways {
		assert.False(t, g.AuthConfig.SignIn.Enabled, g.Name)
	}
	restrictedNames, err := db.QueryValues[string](t.Context(), pool, `SELECT name FROM gateways WHERE requires_email_verified`)
	require.NoError(t, err)
	assert.Equal(t, []string{"issuer"}, restrictedNames)
}
