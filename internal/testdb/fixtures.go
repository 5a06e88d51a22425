package testdb

import (
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

// OpenKeys returns the database's working keys.
func OpenKeys(t testing.TB, pool *pgxpool.Pool) *vault.Keys {
	t.Helper()
	keys, err := vault.Open(t.Context(), pool, vault.MasterKey{1})
	require.NoError(t, err)
	return keys
}

// CreateCompany inserts a company, and returns its owner.
func CreateCompany(t testing.TB, pool db.Store) access.Actor {
	t.Helper()
	id := ids.New()
	mustExec(t, pool, `INSERT INTO companies (id, name, status, approvers) VALUES ($1, 'Test company', 'active', 'members')`, id)
	return CreateMember(t, pool, id, access.Owner)
}

// CreateMember inserts a user who has role in the company.
func CreateMember(t testing.TB, pool db.Store, companyID ids.UUID, role access.Role) access.Actor {
	t.Helper()
	user := access.Actor{Kind: access.BoardKey, TokenID: ids.New(), CompanyID: companyID, UserID: ids.New(), Role: role}
	mustExec(t, pool, `INSERT INTO users (id, name) VALUES ($1, $2)`, user.UserID, "Test "+string(role))
	insertMembership(t, pool, companyID, "user", user.UserID, role)
	return RefreshActor(t, pool, user)
}

// CreateAgent inserts an active agent into the company.
func CreateAgent(t testing.TB, pool db.Store, companyID ids.UUID) access.Actor {
	t.Helper()
	agent := access.Actor{Kind: access.AgentKey, TokenID: ids.New(), CompanyID: companyID, AgentID: ids.New()}
	mustExec(t, pool, `INSERT INTO agents (id, company_id, name, role, status) VALUES ($1, $2, 'Test agent', 'general', 'active')`, agent.AgentID, companyID)
	insertMembership(t, pool, companyID, "agent", agent.AgentID, access.Operator)
	return RefreshActor(t, pool, agent)
}

// RefreshActor returns the actor with the company's current config version, as authenticating a new request would.
func RefreshActor(t testing.TB, pool db.Store, a access.Actor) access.Actor {
	t.Helper()
	require.NoError(t, pool.QueryRow(t.Context(), `SELECT config_version FROM companies WHERE id = $1`, a.CompanyID).Scan(&a.ConfigVersion))
	return a
}

func insertMembership(t testing.TB, pool db.Store, companyID ids.UUID, principalType string, principalID ids.UUID, role access.Role) {
	t.Helper()
	mustExec(t, pool, `INSERT INTO memberships (id, company_id, principal_type, principal_id, membership_role, status) VALUES ($1, $2, $3, $4, $5, 'active')`,
		ids.New(), companyID, principalType, principalID, role)
}

func mustExec(t testing.TB, pool db.Store, sql string, args ...any) {
	t.Helper()
	_, err := pool.Exec(t.Context(), sql, args...)
	require.NoError(t, err)
}
