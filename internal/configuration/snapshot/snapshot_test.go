package snapshot_test

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

const deniedArguments = `{"url":"denied"}`

// fakeUpstream lists one tool, and rejects the destination in deniedArguments.
type fakeUpstream struct {
	connectors.Upstream
	connectors.DestinationValidator
}

func (fakeUpstream) ListTools(context.Context, connectors.Credential) ([]jsontext.Value, error) {
	return []jsontext.Value{jsontext.Value(`{"name":"read"}`)}, nil
}

func (fakeUpstream) CheckDestination(arguments jsontext.Value) error {
	if string(arguments) == deniedArguments {
		return errors.New("the URL is not allowed")
	}
	return nil
}

// newCache returns an empty cache, and the owner of a company that has one tool.
func newCache(t *testing.T) (*snapshot.Cache, access.Actor) {
	pool := testdb.NewPool(t)
	owner := testdb.CreateCompany(t, pool)
	services := catalog.New(catalog.Config{Pool: pool, Limits: limits.NewDefault(), Kinds: connectors.NewRegistry(connectors.Kind{
		Transport: "fake", ApplicationType: "rest_api", HasStaticTools: true,
		Open: func(connectors.Connection) (connectors.Upstream, error) { return fakeUpstream{}, nil },
	})})
	_, err := services.Connections.Create(t.Context(), owner, catalog.NewConnection{
		Transport: "fake", ConnectionFields: catalog.ConnectionFields{Name: "Wiki", Status: "active", Enabled: true, AuthKind: "none"},
	})
	require.NoError(t, err)
	return &snapshot.Cache{Pool: pool, Loader: services.Loader}, testdb.RefreshActor(t, pool, owner)
}

func TestGetReloadsOnlyForNewerConfigVersion(t *testing.T) {
	cache, owner := newCache(t)
	first, err := cache.Get(t.Context(), owner)
	require.NoError(t, err)
	_, err = cache.Pool.Exec(t.Context(), `UPDATE connections SET enabled = false; UPDATE companies SET config_version = config_version + 1`)
	require.NoError(t, err)
	cached, err := cache.Get(t.Context(), owner)
	require.NoError(t, err)
	assert.Same(t, first, cached)

	owner = testdb.RefreshActor(t, cache.Pool, owner)
	var requests sync.WaitGroup
	for range 8 {
		requests.Go(func() {
			if snap, err := cache.Get(t.Context(), owner); assert.NoError(t, err) {
				assert.Equal(t, first.Version+1, snap.Version)
				assert.True(t, snap.Catalog.Tools[0].Disabled)
			}
		})
	}
	requests.Wait()
	assert.False(t, first.Catalog.Tools[0].Disabled, "a reload must not modify an earlier snapshot")

	otherTools, err := cache.LoadTools(t.Context(), testdb.CreateCompany(t, cache.Pool))
	require.NoError(t, err)
	assert.Empty(t, otherTools)
}

func TestGetReturnsLoadErrorInsteadOfStaleSnapshot(t *testing.T) {
	cache, owner := newCache(t)
	_, err := cache.Get(t.Context(), owner)
	require.NoError(t, err)
	_, err = cache.Pool.Exec(t.Context(), `UPDATE companies SET config_version = config_version + 1; ALTER TABLE catalog_entries RENAME TO unavailable`)
	require.NoError(t, err)
	owner.ConfigVersion++
	snap, err := cache.Get(t.Context(), owner)
	require.ErrorContains(t, err, "catalog_entries")
	assert.Nil(t, snap)

	_, err = cache.Pool.Exec(t.Context(), `ALTER TABLE unavailable RENAME TO catalog_entries`)
	require.NoError(t, err)
	_, err = cache.Get(t.Context(), owner)
	assert.NoError(t, err, "a failed load must not be cached")
}

func TestMandatoryChecksOverrideAllowDecision(t *testing.T) {
	cache, owner := newCache(t)
	agent := testdb.CreateAgent(t, cache.Pool, owner.CompanyID)
	agent.UserID = owner.UserID
	allow := policy.Decision{Effect: policy.Allow, ReasonCode: "allow", EffectiveProfileIDs: []ids.UUID{ids.New()}}

	// Each case retains the changes of the previous ones, so the order also verifies the precedence of the checks.
	for _, tc := range []struct {
		sql, arguments, expectedReason string
		useDisabledGateway             bool
	}{
		{expectedReason: "allow"},
		{sql: `UPDATE connection_grants SET status = 'needs_reauthorization'`, expectedReason: "organization_authorization_required"},
		{arguments: deniedArguments, expectedReason: connectors.CodeEgressDenied},
		{useDisabledGateway: true, expectedReason: "deny_gateway_disabled"},
		{sql: `UPDATE agents SET status = 'paused'`, expectedReason: "deny_agent_inactive"},
		{sql: `UPDATE memberships SET status = 'suspended' WHERE principal_type = 'user'`, expectedReason: "deny_caller_revoked"},
		{sql: `UPDATE companies SET status = 'paused'`, expectedReason: "deny_company_paused"},
	} {
		_, err := cache.Pool.Exec(t.Context(), `UPDATE companies SET config_version = config_version + 1;`+tc.sql)
		require.NoError(t, err)
		actor := testdb.RefreshActor(t, cache.Pool, agent)
		snap, err := cache.Get(t.Context(), actor)
		require.NoError(t, err)
		if tc.useDisabledGateway {
			actor.GatewayID = ids.New()
			snap.Gateways = map[ids.UUID]*gateway.Compiled{actor.GatewayID: {PolicyGateway: policy.Gateway{ID: actor.GatewayID}}}
		}
		decision, account := snap.ApplyMandatoryChecks(allow, snap.Catalog.Tools[0], snap.BuildCaller(actor), jsontext.Value(tc.arguments))
		assert.Equal(t, tc.expectedReason, decision.ReasonCode)
		assert.Equal(t, allow.EffectiveProfileIDs, decision.EffectiveProfileIDs)
		isAllowed := tc.expectedReason == "allow"
		assert.Equal(t, isAllowed, decision.Effect == policy.Allow, tc.expectedReason)
		assert.Equal(t, isAllowed, account != nil, tc.expectedReason)
	}
}
