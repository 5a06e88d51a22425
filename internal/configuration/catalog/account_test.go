package catalog

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

// resolveAPIKey returns the X-Api-Key that a call would send, or formatOutcome of the selection error.
func (f *fixture) resolveAPIKey(c Connection, agentID, userID ids.UUID) string {
	account, err := f.loadCatalog().FindConnection(c.ID).SelectAccount(agentID, userID)
	if err != nil {
		return formatOutcome(account, err)
	}
	return must(f.Credentials.UnsealCredential(f.t.Context(), account)).Headers.Get("X-Api-Key")
}

func (f *fixture) addPersonalGrant(actor access.Actor, c Connection, value string) GrantRef {
	g := must(f.addGrant(actor, c, `{"kind":"user","credentialSecretRefs":[{"secretId":%q,"configPath":"credentials.key"}]}`, f.createSecret(actor, value)))
	return GrantRef{c.ID, g.ID}
}

func TestSelectAccountFollowsCredentialPolicyAndDelegations(t *testing.T) {
	const authorizationRequired = "conflict user_authorization_required"
	f := newFixture(t)
	agent := testdb.CreateAgent(t, f.Config.Pool, f.admin.CompanyID).AgentID
	c := must(f.createConnection(f.admin, wikiFields+`,"credentialPolicy":"per_user",`+formatKeyRef(f.createSecret(f.admin, "shared"))))
	memberGrant := f.addPersonalGrant(f.member, c, "member's")
	resolveAllKeys := func() []string {
		return []string{f.resolveAPIKey(c, agent, f.member.UserID), f.resolveAPIKey(c, agent, f.otherMember.UserID), f.resolveAPIKey(c, agent, "")}
	}
	assert.Equal(t, []string{"member's", authorizationRequired, authorizationRequired}, resolveAllKeys())
	assert.Equal(t, f.member.UserID, must(f.loadCatalog().FindConnection(c.ID).SelectAccount(agent, f.member.UserID)).OwnerID)

	assert.Equal(t, "forbidden forbidden", formatOutcome(f.Grants.CreateDelegation(t.Context(), f.admin, NewDelegation{memberGrant, agent})))
	delegated := must(f.Grants.CreateDelegation(t.Context(), f.member, NewDelegation{memberGrant, agent}))
	assert.Equal(t, []string{"member's", authorizationRequired, "member's"}, resolveAllKeys(), "a delegated grant must not be used for another user's calls")
	assert.Equal(t, authorizationRequired, f.resolveAPIKey(c, ids.New(), ""))

	otherGrant := f.addPersonalGrant(f.otherMember, c, "other's")
	must(f.Grants.CreateDelegation(t.Context(), f.otherMember, NewDelegation{otherGrant, agent}))
	assert.Equal(t, []string{"member's", "other's", "conflict ambiguous_personal_grant"}, resolveAllKeys())
	assert.Equal(t, "forbidden forbidden", formatOutcome(f.Grants.DeleteDelegation(t.Context(), f.otherMember, DelegationRef{memberGrant, delegated.ID})))
	assert.Equal(t, "forbidden forbidden", formatOutcome(f.Grants.Revoke(t.Context(), f.otherMember, memberGrant)))
	must(f.Grants.DeleteDelegation(t.Context(), f.member, DelegationRef{memberGrant, delegated.ID}))
	must(f.Grants.Revoke(t.Context(), f.otherMember, otherGrant))

	must(f.patchConnection(f.admin, c, `{"credentialPolicy":"per_user_with_fallback"}`))
	assert.Equal(t, []string{"member's", "shared", "shared"}, resolveAllKeys())
	f.execSQL(`UPDATE connection_grants SET status = 'needs_reauthorization' WHERE id = $1`, memberGrant.GrantID)
	assert.Equal(t, authorizationRequired, resolveAllKeys()[0], "an account that needs reauthorization must not fall back to the shared one")
	f.addPersonalGrant(f.member, c, "renewed")
	assert.Equal(t, "renewed", resolveAllKeys()[0])
	f.execSQL(`UPDATE memberships SET status = 'suspended' WHERE principal_id = $1`, f.member.UserID)
	assert.Equal(t, "forbidden grant_owner_membership_inactive", resolveAllKeys()[0])

	must(f.patchConnection(f.admin, c, `{"credentialPolicy":"shared"}`))
	assert.Equal(t, []string{"shared", "shared", "shared"}, resolveAllKeys())
}

func TestGrantAudienceAndVisibility(t *testing.T) {
	const denied = "forbidden grant_audience_denied"
	f := newFixture(t)
	c := must(f.createConnection(f.admin, wikiFields+`,"credentialPolicy":"per_user_with_fallback",`+formatKeyRef(f.createSecret(f.admin, "shared"))))
	defaultAccount := GrantRef{c.ID, f.loadCatalog().FindConnection(c.ID).defaultAccount.ID}
	assert.Equal(t, "forbidden forbidden", formatOutcome(f.Grants.SetAudience(t.Context(), f.member, NewAudience{defaultAccount, nil})))
	assert.Equal(t, "unprocessable unprocessable", formatOutcome(f.Grants.SetAudience(t.Context(), f.admin, NewAudience{defaultAccount, []ids.UUID{ids.New()}})))
	assert.Equal(t, f.member.UserID, must(f.Grants.SetAudience(t.Context(), f.admin, NewAudience{defaultAccount, []ids.UUID{f.member.UserID}})).Members[0].UserID)
	assert.Equal(t, []string{"shared", denied, denied}, []string{f.resolveAPIKey(c, "", f.member.UserID), f.resolveAPIKey(c, "", f.otherMember.UserID), f.resolveAPIKey(c, "", "")})

	second := must(f.addGrant(f.admin, c, `{"providerTenant":{"name":"EU"},"credentialSecretRefs":[{"secretId":%q,"configPath":"key"}]}`, f.createSecret(f.admin, "second")))
	assert.Equal(t, denied, f.resolveAPIKey(c, "", f.otherMember.UserID))
	must(f.Grants.SetAudience(t.Context(), f.admin, NewAudience{GrantRef{c.ID, second.ID}, []ids.UUID{f.otherMember.UserID}}))
	assert.Equal(t, "second", f.resolveAPIKey(c, "", f.otherMember.UserID))

	f.addPersonalGrant(f.member, c, "member's")
	countVisible := func(actor access.Actor) [2]int {
		list := must(f.Grants.List(t.Context(), actor, ConnectionPageRequest{ByID: newByID(c.ID)}))
		return [2]int{len(list.Grants), len(list.Members)}
	}
	assert.Equal(t, [][2]int{{3, 3}, {3, 0}, {2, 0}}, [][2]int{countVisible(f.admin), countVisible(f.member), countVisible(f.otherMember)})

	must(f.Grants.Revoke(t.Context(), f.admin, defaultAccount))
	assert.Equal(t, "conflict organization_authorization_required", f.resolveAPIKey(c, "", ""))
	must(callWithJSON(f, f.Syncer.Reconnect, f.admin, ReconnectRequest{ByID: newByID(c.ID)}, `{"credentialValues":{"credentials.key":"restored"}}`))
	assert.Equal(t, "restored", f.resolveAPIKey(c, "", ""))
}

func TestMissingOrInvalidSecretRejectsCall(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.admin, wikiFields+`,"authKind":"api_key"`))
	assert.Equal(t, "conflict organization_authorization_required", f.resolveAPIKey(c, "", ""))

	id := f.createSecret(f.admin, "one")
	must(f.patchConnection(f.admin, c, `{"credentialPolicy":"per_user_with_fallback",%s}`, formatKeyRef(id)))
	assert.Equal(t, "invalid validation_error", formatOutcome(f.addGrant(f.member, c, `{"kind":"user"}`)))
	f.addPersonalGrant(f.member, c, "member's")
	must(f.patchConnection(f.admin, c, `{"credentialRefs":[{"name":"key","secretId":%q,"placement":"header","key":"X-Api-Key"},
		{"name":"tenant","secretId":%[1]q,"placement":"url","key":"tenant","prefix":"t-"}]}`, id))
	assert.Equal(t, "conflict user_authorization_required", f.resolveAPIKey(c, "", f.member.UserID), "a personal grant must not inherit the organization's secret")
	assert.Equal(t, "tenant=t-one", must(f.Credentials.UnsealCredential(t.Context(), f.loadCatalog().FindConnection(c.ID).defaultAccount)).Query.Encode())

	getFailure := func() connectors.Failure {
		_, err := f.Credentials.UnsealCredential(t.Context(), f.loadCatalog().FindConnection(c.ID).defaultAccount)
		failure, ok := errors.AsType[*connectors.Failure](err)
		require.True(t, ok)
		assert.NotContains(t, failure.Message, "canary")
		return connectors.Failure{Effect: failure.Effect, Code: failure.Code}
	}
	must(callWithJSON(f, f.secrets.Rotate, f.admin, secrets.Rotation{ByID: newByID(id)}, `{"value":"canary\r\nX-Other: 1"}`))
	assert.Equal(t, connectors.Failure{Effect: connectors.EffectNone, Code: CodeInvalidSecret}, getFailure())
	f.execSQL(`DELETE FROM secrets WHERE id = $1`, id)
	assert.Equal(t, connectors.Failure{Effect: connectors.EffectNone, Code: CodeMissingSecret}, getFailure())
}

func TestFingerprintIgnoresRotationButNotRebinding(t *testing.T) {
	f := newFixture(t)
	id := f.createSecret(f.admin, "one")
	c := must(f.createConnection(f.admin, wikiFields+`,`+formatKeyRef(id)))
	getFingerprint := func() string { return f.loadCatalog().FindConnection(c.ID).defaultAccount.Fingerprint }
	first := getFingerprint()
	must(callWithJSON(f, f.secrets.Rotate, f.admin, secrets.Rotation{ByID: newByID(id)}, `{"value":"two"}`))
	must(f.patchConnection(f.admin, c, `{"name":"Renamed"}`))
	assert.Equal(t, []string{first, "two"}, []string{getFingerprint(), f.resolveAPIKey(c, "", "")})

	must(f.patchConnection(f.admin, c, `{"credentialRefs":[{"name":"key","secretId":%q,"placement":"header","key":"X-Api-Key","prefix":"v ","version":1}]}`, id))
	assert.Equal(t, "v one", f.resolveAPIKey(c, "", ""))
	assert.NotEqual(t, first, getFingerprint())
	must(f.patchConnection(f.admin, c, `{%s}`, formatKeyRef(f.createSecret(f.admin, "two"))))
	assert.NotEqual(t, first, getFingerprint())
}

func TestSecretInUseCannotBeDeleted(t *testing.T) {
	f := newFixture(t)
	first, second := f.createSecret(f.admin, "line one\nline two\n"), f.createSecret(f.admin, "two")
	c := must(f.createConnection(f.admin, `"name":"Files","transport":"local_stdio","credentialSecretRefs":[{"secretId":%q,"configPath":"env.PEM"}]`, first))
	assert.Equal(t, map[string]string{"PEM": "line one\nline two\n"}, must(f.Credentials.UnsealCredential(t.Context(), f.loadCatalog().FindConnection(c.ID).defaultAccount)).Env)
	must(f.addGrant(f.admin, c, `{"isDefault":true,"credentialSecretRefs":[{"secretId":%q,"configPath":"env.PEM"}]}`, second))
	third := f.createSecret(f.admin, "three")
	api := must(f.createConnection(f.admin, wikiFields+`,`+formatKeyRef(third)))

	deleteAll := func(expected string) {
		for _, id := range []ids.UUID{first, second, third} {
			assert.Equal(t, expected, formatOutcome(f.secrets.Delete(t.Context(), f.admin, newByID(id))))
		}
	}
	deleteAll("conflict secret_in_use")
	must(f.Connections.Archive(t.Context(), f.admin, newByID(c.ID)))
	must(f.Connections.Archive(t.Context(), f.admin, newByID(api.ID)))
	deleteAll("ok")
	assert.Len(t, f.loadCatalog().Tools, 2)
}
