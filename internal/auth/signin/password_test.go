package signin

import (
	"context"
	"path"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

const (
	testEmail    = "kim@example.com"
	testPassword = "initial password"
	testAddress  = "192.0.2.1"
)

// fixture is a company with an owner, and an invited member who has the address testEmail.
type fixture struct {
	*Service
	t             *testing.T
	authenticator *identity.Authenticator
	members       *identity.Members
	owner         access.Actor
	invited       identity.InvitedMember
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	pool := testdb.NewPool(t)
	f := &fixture{
		Service: &Service{Pool: pool, Keys: testdb.OpenKeys(t, pool)}, t: t,
		authenticator: &identity.Authenticator{Pool: pool}, owner: testdb.CreateCompany(t, pool),
		members: &identity.Members{
			Pool: pool, QueueDeleteCredentials: QueueDeleteCredentials,
			RevokePersonalGrants: func(context.Context, pgx.Tx, access.Actor, ids.UUID) error { return nil },
		},
	}
	f.invited = f.inviteMember(f.owner)
	return f
}

func (f *fixture) inviteMember(admin access.Actor) identity.InvitedMember {
	invited, err := f.members.AddMember(f.t.Context(), admin, identity.NewMember{Name: "Kim", Email: testEmail, MembershipRole: access.Operator})
	require.NoError(f.t, err)
	return invited
}

func (f *fixture) authenticateCookie(cookie identity.MintedKey) (access.Actor, error) {
	return f.authenticator.Authenticate(f.t.Context(), cookie.Token, access.Browser)
}

func (f *fixture) redeemLink(url string) (identity.MintedKey, access.Actor) {
	cookie, err := f.authenticator.RedeemSignInLink(f.t.Context(), path.Base(url))
	require.NoError(f.t, err)
	actor, err := f.authenticateCookie(cookie)
	require.NoError(f.t, err)
	return cookie, actor
}

// setInitialPassword accepts the invitation and sets testPassword.
func (f *fixture) setInitialPassword() (identity.MintedKey, access.Actor) {
	cookie, actor := f.redeemLink(f.invited.InviteURL)
	require.NoError(f.t, f.SetPassword(f.t.Context(), actor, testAddress, NewPassword{Password: testPassword}))
	return cookie, actor
}

func (f *fixture) signIn(address, email, password string) (identity.MintedKey, error) {
	return f.SignInWithPassword(f.t.Context(), address, Login{Email: email, Password: password})
}

func TestPasswordSignInRequiresMatchingEmailAndPassword(t *testing.T) {
	f := newFixture(t)
	f.setInitialPassword()

	_, err := f.signIn(testAddress, testEmail, "incorrect password")
	assert.ErrorIs(t, err, errInvalidCredentials)
	_, err = f.signIn(testAddress, "unknown@example.com", testPassword)
	assert.ErrorIs(t, err, errInvalidCredentials)

	cookie, err := f.signIn(testAddress, strings.ToUpper(testEmail), testPassword)
	require.NoError(t, err)
	actor, err := f.authenticateCookie(cookie)
	require.NoError(t, err)
	assert.Equal(t, f.invited.UserID, actor.UserID)

	require.NoError(t, f.SignOut(t.Context(), actor))
	_, err = f.authenticateCookie(cookie)
	assert.ErrorContains(t, err, "revoked")
}

func TestThrottleCountsOnlyFailuresPerAccountAndAddress(t *testing.T) {
	f := newFixture(t)
	f.setInitialPassword()
	const address = "192.0.2.2"
	for range maxFailuresPerAccountAndAddress - 1 {
		_, err := f.recordAttempt(t.Context(), testEmail, address)
		require.NoError(t, err)
	}
	_, err := f.signIn(address, testEmail, testPassword)
	require.NoError(t, err)
	_, err = f.signIn(address, testEmail, "incorrect password")
	require.ErrorIs(t, err, errInvalidCredentials, "the successful attempt must not count")

	_, err = f.signIn(address, testEmail, testPassword)
	assert.ErrorIs(t, err, errThrottled)
	_, err = f.signIn(testAddress, testEmail, testPassword)
	assert.NoError(t, err, "another address must not be throttled")

	_, err = f.Pool.Exec(t.Context(), `UPDATE sign_in_attempts SET until = now()`)
	require.NoError(t, err)
	_, err = f.signIn(address, testEmail, testPassword)
	assert.NoError(t, err, "the count must expire with its window")
}

func TestPasswordChangeInvalidatesOtherCookiesAndLinks(t *testing.T) {
	f := newFixture(t)
	otherCookie, actor := f.setInitialPassword()
	newLink := func() string {
		link, err := f.authenticator.CreateSignInLink(t.Context(), actor, jsonapi.None{})
		require.NoError(t, err)
		return link.URL
	}
	unusedLink := newLink()
	cookie, actor := f.redeemLink(newLink())

	change := NewPassword{Password: "replacement password"}
	require.ErrorContains(t, f.SetPassword(t.Context(), actor, testAddress, change), "currentPassword", "a self-issued link must not replace the password check")
	change.Current = testPassword
	require.NoError(t, f.SetPassword(t.Context(), actor, testAddress, change))

	_, err := f.authenticateCookie(cookie)
	assert.NoError(t, err)
	_, err = f.authenticateCookie(otherCookie)
	assert.ErrorContains(t, err, "revoked")
	_, err = f.authenticator.RedeemSignInLink(t.Context(), path.Base(unusedLink))
	assert.Error(t, err)
	_, err = f.signIn(testAddress, testEmail, testPassword)
	assert.ErrorIs(t, err, errInvalidCredentials)
}

func TestSignInResetDeletesPasswordAndSSOAccount(t *testing.T) {
	f := newFixture(t)
	cookie, actor := f.setInitialPassword()
	_, err := f.Pool.Exec(t.Context(), `INSERT INTO sso_accounts VALUES ('', 'subject', $1)`, actor.UserID)
	require.NoError(t, err)

	reset, err := f.members.ResetSignIn(t.Context(), f.owner, jsonapi.ByID{ID: f.invited.ID})
	require.NoError(t, err)
	_, err = f.authenticateCookie(cookie)
	assert.ErrorContains(t, err, "revoked")
	_, actor = f.redeemLink(reset.InviteURL)
	account, err := f.GetAccount(t.Context(), actor)
	require.NoError(t, err)
	assert.Equal(t, Account{Email: testEmail}, account)
}

func TestRecoveryLinkRequiresUniqueUserAndIsAudited(t *testing.T) {
	f := newFixture(t)
	f.inviteMember(testdb.CreateCompany(t, f.Pool))
	for user, expected := range map[string]string{"": "no admin", "unknown@example.com": "no user has", testEmail: "several users"} {
		_, err := CreateRecoveryLink(t.Context(), f.authenticator, user)
		assert.ErrorContains(t, err, expected)
	}

	link, err := CreateRecoveryLink(t.Context(), f.authenticator, string(f.invited.UserID))
	require.NoError(t, err)
	_, actor := f.redeemLink(link)
	assert.Equal(t, f.invited.UserID, actor.UserID)
	companyIDs, err := db.QueryValues[ids.UUID](t.Context(), f.Pool, `SELECT company_id FROM audit_events WHERE action = 'user.recovery_link_made'`)
	require.NoError(t, err)
	assert.Equal(t, []ids.UUID{f.owner.CompanyID}, companyIDs)
}
