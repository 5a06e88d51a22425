package secrets_test

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestSecretIsVersionedSealedAndOwnerRestricted(t *testing.T) {
	ctx, pool := t.Context(), testdb.NewPool(t)
	s := &secrets.Service{Pool: pool, Keys: testdb.OpenKeys(t, pool)}
	admin, otherCompanyAdmin := testdb.CreateCompany(t, pool), testdb.CreateCompany(t, pool)
	creator, other := testdb.CreateMember(t, pool, admin.CompanyID, access.Operator), testdb.CreateMember(t, pool, admin.CompanyID, access.Operator)

	in := secrets.NewSecret{Fields: secrets.Fields{Name: "wiki"}, Value: secrets.Value{Value: "canary-1"}}
	created, err := s.Create(ctx, creator, in)
	require.NoError(t, err)
	_, err = s.Create(ctx, other, in)
	assert.Equal(t, "secret_name_conflict", apierror.From(err).Code)

	id := jsonapi.ByID{ID: created.ID}
	rotation, rename := secrets.Rotation{ByID: id, Value: secrets.Value{Value: "canary-2"}}, jsonapi.Patch[secrets.Fields]{ByID: id}
	require.NoError(t, jsonapi.Decode([]byte(`{"name":"docs"}`), &rename))
	_, err = s.Rotate(ctx, other, rotation)
	require.ErrorIs(t, err, secrets.ErrNotOwner)
	_, err = s.Update(ctx, other, rename)
	require.ErrorIs(t, err, secrets.ErrNotOwner)
	_, err = s.Delete(ctx, other, id)
	require.ErrorIs(t, err, secrets.ErrNotOwner)
	_, err = s.Rotate(ctx, otherCompanyAdmin, rotation)
	assert.True(t, apierror.IsNotFound(err))
	_, err = s.Rotate(ctx, admin, rotation)
	require.NoError(t, err)
	_, err = s.Update(ctx, creator, rename)
	require.NoError(t, err)

	refs := []secrets.Ref{{ID: id.ID, Version: 1}, {ID: id.ID, Version: secrets.Latest}, {ID: id.ID, Version: 3}}
	sealed, err := secrets.LoadSealed(ctx, pool, admin.CompanyID, refs)
	require.NoError(t, err)
	assert.Len(t, sealed, 2)
	for i, expected := range []string{"canary-1", "canary-2"} {
		value, err := sealed[refs[i]].Unseal(s.Keys)
		require.NoError(t, err)
		assert.Equal(t, expected, value)
	}
	sealed, err = secrets.LoadSealed(ctx, pool, otherCompanyAdmin.CompanyID, refs)
	require.NoError(t, err)
	assert.Empty(t, sealed)

	list, err := s.List(ctx, other, jsonapi.Paging{})
	require.NoError(t, err)
	assert.Equal(t, []any{"docs", 2}, []any{list[0].Name, list[0].LatestVersion})
	stored, err := db.QueryValue[string](ctx, pool, `
		SELECT concat((SELECT array_agg(t) FROM secrets t), (SELECT array_agg(t) FROM secret_versions t), (SELECT array_agg(t) FROM audit_events t))`)
	require.NoError(t, err)
	assert.Contains(t, stored, "secret.rotated")
	assert.NotRegexp(t, "canary|"+hex.EncodeToString([]byte("canary")), stored+string(jsonapi.MustMarshal(list)))

	_, err = s.Delete(ctx, creator, id)
	require.NoError(t, err)
	versions, err := db.QueryValue[int](ctx, pool, `SELECT count(*) FROM secret_versions`)
	require.NoError(t, err)
	assert.Zero(t, versions)
}
