package e2e

import (
	"path/filepath"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEmbeddedDatabaseRequiresPassword(t *testing.T) {
	t.Parallel()
	s := getSharedServer(t)
	config, err := pgconn.ParseConfig(s.readServices(t).DatabaseURL)
	require.NoError(t, err)
	password := config.Password
	config.Password = ""
	_, err = pgconn.ConnectConfig(t.Context(), config)
	require.ErrorContains(t, err, "password authentication failed")

	require.NoError(t, s.openLedger(t).Ping(t.Context()))
	assert.NotContains(t, s.ReadLog()+s.readDataFile(t, "postgres.log")+s.readDataFile(t, "services.env")+s.readDataFile(t, "postgres/data/postmaster.opts"),
		password)
}

func TestEmbeddedDatabaseIgnoresClientEnvironment(t *testing.T) {
	t.Parallel()
	s := newServer(createDatabaseDir(t))
	s.Env = []string{"PGSERVICE=work", "PGOPTIONS=-c search_path=app", "PGTARGETSESSIONATTRS=standby", "PGPASSWORD=for-another-server"}
	s.start(t)
	agent, wiki := s.createCompany(t).setUpWiki(nil)
	agent.waitForSingleResult(agent.invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")).requireField("status", "succeeded")
	requireCommandSuccess(t, s.Env, "backup", "--data", s.DataDir, filepath.Join(t.TempDir(), "backup"))
	requireCommandSuccess(t, s.Env, "admin", "login-link", "--data", s.DataDir)
}
