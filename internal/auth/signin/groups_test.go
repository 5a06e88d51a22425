package signin

import (
	"context"
	"encoding/json/jsontext"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/testdb"
)

func newGroupsFixture(t *testing.T) *fixture {
	f := newFixture(t)
	f.startProvider()
	f.Provider.GroupsClaim = DefaultGroupsClaim
	f.setGroupsInUse(false)
	return f
}

func (f *fixture) setGroupsInUse(isInUse bool) {
	f.Groups.FindUses = func(_ context.Context, _ db.Querier, _ ids.UUID, groups ...identity.Group) (map[ids.UUID][]identity.GroupUse, error) {
		if !isInUse || len(groups) == 0 {
			return nil, nil
		}
		return map[ids.UUID][]identity.GroupUse{groups[0].ID: {{Kind: "policy"}}}, nil
	}
}

func (f *fixture) createGroup(fields identity.GroupFields) identity.Group {
	group, err := f.Groups.CreateGroup(f.t.Context(), f.owner, fields)
	require.NoError(f.t, err)
	return group
}

// listMemberships returns "group/source" for each group membership of the user with email.
func (f *fixture) listMemberships(email string) []string {
	memberships, err := db.QueryValues[string](f.t.Context(), f.Pool, `
		SELECT g.name || '/' || source FROM group_members JOIN groups g ON g.id = group_id JOIN users u ON u.id = user_id WHERE u.email = $1`, email)
	require.NoError(f.t, err)
	return memberships
}

func (f *fixture) requireSignIn(overrides jsonObject) {
	f.t.Helper()
	_, err := f.signInWithSSO(access.Actor{}, overrides)
	require.NoError(f.t, err)
}

func TestSignInReplacesOnlyClaimMemberships(t *testing.T) {
	f := newGroupsFixture(t)
	f.createGroup(identity.GroupFields{Name: "Admins"})
	engineering := f.createGroup(identity.GroupFields{Name: "Engineering", ClaimValue: new("eng"), MemberUserIDs: []ids.UUID{f.invited.UserID}})
	for _, step := range []struct {
		claim    any
		expected []string
	}{
		{[]string{"eng", "ops", "OPS", "admins", "Admins", " ", "a\x00"}, []string{"Engineering/claim", "ops/claim"}},
		{"ops", []string{"ops/claim"}},
		{nil, nil},
		{[]string{"eng", "eng"}, []string{"Engineering/claim"}},
	} {
		f.requireSignIn(jsonObject{"groups": step.claim})
		assert.ElementsMatch(t, append(step.expected, "Engineering/manual"), f.listMemberships(testEmail), "%q", step.claim)
		version := testdb.RefreshActor(t, f.Pool, f.owner).ConfigVersion
		f.requireSignIn(jsonObject{"groups": step.claim})
		assert.Equal(t, version, testdb.RefreshActor(t, f.Pool, f.owner).ConfigVersion, "%q", step.claim)
	}

	_, err := f.Groups.UpdateGroup(t.Context(), f.owner, jsonapi.Patch[identity.GroupFields]{
		ByID: jsonapi.ByID{ID: engineering.ID}, Fields: map[string]jsontext.Value{"claimValue": jsontext.Value(`"engineering"`)},
	})
	require.NoError(t, err)
	assert.Equal(t, []string{"Engineering/manual"}, f.listMemberships(testEmail))
}

func TestSignInWithUnknownGroupsIsRejectedIfRulesUseThem(t *testing.T) {
	f := newGroupsFixture(t)
	overage := jsonObject{"_claim_names": jsonObject{"groups": "src1"}, "_claim_sources": jsonObject{"src1": jsonObject{"endpoint": f.Provider.Issuer + "/groups"}}}
	for _, claims := range []jsonObject{overage, {"hasgroups": true}, {"groups": []any{"ops", 1}}} {
		f.requireSignIn(jsonObject{"groups": "contractors"})
		f.setGroupsInUse(true)
		_, err := f.signInWithSSO(access.Actor{}, claims)
		assert.ErrorIs(t, err, errGroupsUnknown)
		assert.Equal(t, []string{"contractors/claim"}, f.listMemberships(testEmail))
		f.setGroupsInUse(false)
		f.requireSignIn(claims)
		assert.Empty(t, f.listMemberships(testEmail))
	}
}

func TestAllowedGroupJoinsOnce(t *testing.T) {
	f := newGroupsFixture(t)
	const email = "joiner@example.com"
	claims := jsonObject{"sub": "joiner", "email": email, "groups": []string{"eng"}}
	group := f.createGroup(identity.GroupFields{Name: "Engineering", ClaimValue: new("eng")})
	_, err := f.Pool.Exec(t.Context(), `
		INSERT INTO gateways (id, company_id, public_id, name, slug, display_slug, status, default_profile_mode, context_scope_type, tool_naming,
			approval_wait_seconds, auth_config, header_policy, metadata_policy, on_demand_tools_config, metadata)
		VALUES (gen_random_uuid(), $1, 'g', 'g', 'g', 'g', 'disabled', 'gateway_only', 'none', 'prefixed', 0, $2, '{}', '{}', '{}', '{}')`,
		f.owner.CompanyID, `{"oauth": {"enabled": false}, "signIn": {"enabled": true, "allowedGroupIds": ["`+string(group.ID)+`"]}}`)
	require.NoError(t, err)
	_, err = f.signInWithSSO(access.Actor{}, claims)
	require.ErrorIs(t, err, errNotInvited)
	_, err = f.Pool.Exec(t.Context(), `UPDATE gateways SET status = 'active'`)
	require.NoError(t, err)
	listJoiners := func() []identity.Member {
		list, err := f.members.ListMembers(t.Context(), f.owner, jsonapi.Paging{})
		require.NoError(t, err)
		return slices.DeleteFunc(list.Members, func(m identity.Member) bool { return m.Name != email })
	}

	f.requireSignIn(claims)
	joiners := listJoiners()
	require.Len(t, joiners, 1)
	assert.Equal(t, access.CallerRole, joiners[0].MembershipRole)
	assert.Equal(t, "active", joiners[0].Status)
	assert.Equal(t, []string{"Engineering/claim"}, f.listMemberships(email))

	client, err := identity.MintToken(t.Context(), f.Pool, access.Actor{Kind: access.GatewayToken, CompanyID: f.owner.CompanyID, UserID: joiners[0].UserID}, "Editor", nil)
	require.NoError(t, err)
	removed, err := f.members.RemoveMember(t.Context(), f.owner, jsonapi.ByID{ID: joiners[0].ID})
	require.NoError(t, err)
	assert.Equal(t, &identity.EndedAccess{Clients: []identity.RevokedToken{{ID: client.ID, Kind: access.GatewayToken, Name: "Editor"}}}, removed.Ended)
	f.requireSignIn(claims)
	claims["sub"] = "another subject"
	_, err = f.signInWithSSO(access.Actor{}, claims)
	assert.ErrorIs(t, err, errNotInvited)
	joiners = listJoiners()
	require.Len(t, joiners, 1)
	assert.Equal(t, "archived", joiners[0].Status)
}

func TestGroupsAreReadFromUserInfoOfSameSubject(t *testing.T) {
	s := &Service{Provider: Provider{Issuer: "https://login.example.com", GroupsClaim: DefaultGroupsClaim}}
	var idToken, userInfo issuer.Claims
	idToken.Subject, userInfo.Subject, userInfo.Extra = "1", "1", map[string]jsontext.Value{"groups": jsontext.Value(`["eng"]`)}
	getUserInfo := func() (issuer.Claims, error) { return userInfo, nil }

	assert.Equal(t, []string{"eng"}, s.readGroups(idToken, getUserInfo).values)
	assert.Equal(t, claimedGroups{isUnknown: true}, s.readGroups(idToken, func() (issuer.Claims, error) { return issuer.Claims{}, ErrProvider }))
	userInfo.Subject = "2"
	assert.Equal(t, claimedGroups{isUnknown: true}, s.readGroups(idToken, getUserInfo))
	s.Provider.Issuer = "https://gitlab.com"
	assert.Zero(t, s.readGroups(userInfo, getUserInfo), "a multi-tenant issuer's groups must be ignored")
}
