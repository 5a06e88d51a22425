package identity_test

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"path"
	"sync"
	"sync/atomic"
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

// countConcurrentSuccesses calls attempt from attemptCount goroutines, and returns how many calls returned true.
func countConcurrentSuccesses(attemptCount int, attempt func(i int) bool) int {
	var successCount atomic.Int64
	var attempts sync.WaitGroup
	for i := range attemptCount {
		attempts.Go(func() {
			if attempt(i) {
				successCount.Add(1)
			}
		})
	}
	attempts.Wait()
	return int(successCount.Load())
}

func TestBootstrapCreatesOneAdminWithStoredKey(t *testing.T) {
	pool := testdb.NewPool(t)
	companies := &identity.Companies{Pool: pool, SeedCompany: func(context.Context, pgx.Tx, ids.UUID) error { return nil }}
	_, err := companies.Bootstrap(t.Context(), func(string) error { return errors.New("the disk is full") })
	require.Error(t, err)

	keys := make(chan string, 8)
	assert.Equal(t, 1, countConcurrentSuccesses(cap(keys), func(int) bool {
		link, err := companies.Bootstrap(t.Context(), func(key string) error { keys <- key; return nil })
		return assert.NoError(t, err) && link != ""
	}))
	require.Len(t, keys, 1)
	admin, err := (&identity.Authenticator{Pool: pool}).Authenticate(t.Context(), <-keys, access.BoardKey)
	require.NoError(t, err)
	assert.True(t, admin.InstanceAdmin)
}

func TestSignInLinkIsSingleUseAndExpires(t *testing.T) {
	pool := testdb.NewPool(t)
	owner := testdb.CreateCompany(t, pool)
	newLink := func() string {
		link, err := (&identity.Authenticator{Pool: pool}).CreateSignInLink(t.Context(), owner, jsonapi.None{})
		require.NoError(t, err)
		return path.Base(link.URL)
	}
	contendedToken, expiredToken := newLink(), newLink()
	assert.Equal(t, 1, countConcurrentSuccesses(8, func(int) bool {
		_, err := (&identity.Authenticator{Pool: pool}).RedeemSignInLink(t.Context(), contendedToken)
		return err == nil
	}))

	_, err := pool.Exec(t.Context(), `UPDATE tokens SET expires_at = now() WHERE kind = 'link'`)
	require.NoError(t, err)
	_, err = (&identity.Authenticator{Pool: pool}).RedeemSignInLink(t.Context(), expiredToken)
	assert.ErrorContains(t, err, "has expired")
}

func setRole(t *testing.T, pool db.Store, actor, member access.Actor, role access.Role) error {
	id, err := db.QueryValue[ids.UUID](t.Context(), pool, `SELECT id FROM memberships WHERE principal_id = $1`, member.UserID)
	if err == nil {
		_, err = (&identity.Members{Pool: pool}).UpdateMember(t.Context(), actor, jsonapi.Patch[identity.MemberFields]{
			ByID: jsonapi.ByID{ID: id}, Fields: map[string]jsontext.Value{"membershipRole": jsonapi.MustMarshal(role)},
		})
	}
	return err
}

func TestConcurrentDemotionsLeaveOneAdmin(t *testing.T) {
	pool := testdb.NewPool(t)
	admins := []access.Actor{testdb.CreateCompany(t, pool)}
	for range 7 {
		admins = append(admins, testdb.CreateMember(t, pool, admins[0].CompanyID, access.AdminRole))
	}
	for _, admin := range admins {
		_, err := (&identity.Authenticator{Pool: pool}).CreateBoardKey(t.Context(), admin, identity.NewBoardKey{Name: "test"})
		require.NoError(t, err)
	}
	assert.Equal(t, 7, countConcurrentSuccesses(len(admins), func(i int) bool { return setRole(t, pool, admins[i], admins[i], access.Viewer) == nil }))
}

func TestAssigningOrChangingAdminRoleRequiresAdmin(t *testing.T) {
	pool := testdb.NewPool(t)
	owner := testdb.CreateCompany(t, pool)
	admin, viewer := testdb.CreateMember(t, pool, owner.CompanyID, access.AdminRole), testdb.CreateMember(t, pool, owner.CompanyID, access.Viewer)
	subject := testdb.CreateMember(t, pool, owner.CompanyID, access.Operator)
	subject.Permissions = []access.Permission{access.ToolsAdmin}

	const expectedMessage = "Only an admin"
	assert.ErrorContains(t, setRole(t, pool, subject, subject, access.Owner), expectedMessage)
	assert.ErrorContains(t, setRole(t, pool, subject, admin, access.Viewer), expectedMessage)
	_, err := (&identity.Members{Pool: pool}).AddMember(t.Context(), subject, identity.NewMember{Name: "Second account", Email: "second@example.com", MembershipRole: access.AdminRole})
	assert.ErrorContains(t, err, expectedMessage)

	assert.NoError(t, setRole(t, pool, subject, viewer, access.Operator))
	assert.NoError(t, setRole(t, pool, admin, subject, access.AdminRole))
}
