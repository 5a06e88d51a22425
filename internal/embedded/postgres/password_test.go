package postgres

import (
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// requirePasswordEnforced checks that server accepts only the stored password, and returns that password.
func requirePasswordEnforced(t *testing.T, server *Server) string {
	t.Helper()
	config, err := pgconn.ParseConfig(server.GetURL("postgres"))
	require.NoError(t, err)
	password := config.Password
	require.NotEmpty(t, password)
	assert.Contains(t, mustQuery(t, server.GetURL("postgres"), "SELECT rolpassword FROM pg_authid WHERE rolname = current_user"), "SCRAM-SHA-256$")

	for _, replication := range []string{"false", "true"} {
		for _, config.Password = range []string{"", "incorrect"} {
			config.RuntimeParams["replication"] = replication
			_, err = pgconn.ConnectConfig(t.Context(), config)
			require.ErrorContains(t, err, invalidPasswordState)
		}
	}
	log, err := os.ReadFile(server.cluster.home + ".log")
	require.NoError(t, err)
	assert.NotContains(t, string(log)+server.GetURL("postgres"), password)
	return password
}

func TestPasswordIsRequiredAndRepaired(t *testing.T) {
	t.Parallel()
	dataDir := filepath.Join(t.TempDir(), "a+b & 100% c")
	passwordPath := filepath.Join(dataDir, "postgres.pass")
	withServer := func(fn func(*Server)) (password string) {
		server, err := Start(t.Context(), dataDir, slog.New(slog.DiscardHandler))
		require.NoError(t, err)
		defer func() { require.NoError(t, server.Stop()) }()
		password = requirePasswordEnforced(t, server)
		fn(server)
		return password
	}
	requireRow := func(server *Server) {
		require.Equal(t, "row", mustQuery(t, server.GetURL("postgres"), "SELECT v FROM persisted"))
	}

	initialPassword := withServer(func(server *Server) {
		psql := exec.Command(server.cluster.installation.GetProgramPath("psql"), "--no-password", "--command", "CREATE TABLE persisted AS SELECT 'row' AS v", server.GetURL("postgres"))
		psql.Env = []string{"PGPASSWORD=for-another-server"}
		output, err := psql.CombinedOutput()
		require.NoError(t, err, "%s", output)
	})
	info, err := os.Stat(passwordPath)
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode().Perm())

	assert.Equal(t, initialPassword, withServer(func(server *Server) {
		mustQuery(t, server.GetURL("postgres"), "ALTER ROLE toolgate PASSWORD NULL")
	}), "a restart changed the password")

	// The first release's clusters have trust rules, no role password and no password file.
	require.NoError(t, os.WriteFile(filepath.Join(dataDir, "postgres/data/pg_hba.conf"), []byte("local all all trust\n"), 0o600))
	require.NoError(t, os.Remove(passwordPath))
	withServer(requireRow)

	// A crash between ALTER ROLE and the write of the file leaves an outdated file.
	require.NoError(t, os.WriteFile(passwordPath, []byte("*:*:*:toolgate:"+strings.ToLower(initialPassword)+"\n"), 0o600))
	withServer(requireRow)
}
