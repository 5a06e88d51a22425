package e2e

import (
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"toolgate/internal/embedded/postgres"
)

// externalDatabase is a PostgreSQL server that Toolgate does not manage. Toolgate connects as a role that is not a superuser.
type externalDatabase struct {
	t       *testing.T
	dataDir string
	server  *postgres.Server
}

const externalDatabaseName = "ledger"

func newExternalDatabase(t *testing.T) *externalDatabase {
	d := &externalDatabase{t: t, dataDir: createDatabaseDir(t)}
	d.start()
	t.Cleanup(d.stop)
	require.NoError(t, d.server.EnsureDatabase(t.Context(), externalDatabaseName))
	d.execSQL(`CREATE ROLE app LOGIN PASSWORD 'app-password'; ALTER DATABASE ledger OWNER TO app`)
	return d
}

func (d *externalDatabase) start() {
	var err error
	d.server, err = postgres.Start(d.t.Context(), d.dataDir, slog.New(slog.DiscardHandler))
	require.NoError(d.t, err)
}

func (d *externalDatabase) stop() {
	if d.server != nil {
		require.NoError(d.t, d.server.Stop())
		d.server = nil
	}
}

// attachTo returns a cluster that uses this database and the Temporal server of temporal.
func (d *externalDatabase) attachTo(temporal *cluster) *cluster {
	address, err := url.Parse(d.server.GetURL(externalDatabaseName))
	require.NoError(d.t, err)
	parameters := address.Query()
	parameters.Set("user", "app")
	parameters.Set("password", "app-password")
	address.RawQuery = strings.ReplaceAll(parameters.Encode(), "+", "%20")
	return &cluster{services: temporal.services, env: slices.Concat(temporal.env, []string{"TOOLGATE_DATABASE_URL=" + address.String()})}
}

// execSQL runs statements as the superuser, and returns the first value of the last result, if there is one.
func (d *externalDatabase) execSQL(sql string) string {
	d.t.Helper()
	conn, err := pgx.Connect(d.t.Context(), d.server.GetURL(externalDatabaseName))
	require.NoError(d.t, err)
	defer func() { _ = conn.Close(d.t.Context()) }()
	results, err := conn.PgConn().Exec(d.t.Context(), sql).ReadAll()
	require.NoError(d.t, err)
	if rows := results[len(results)-1].Rows; len(rows) > 0 {
		return string(rows[0][0])
	}
	return ""
}

func (d *externalDatabase) getPath(name string) string {
	return filepath.Join(d.dataDir, "postgres", name)
}

func (d *externalDatabase) takeBaseBackup() {
	installation, err := postgres.FindInstallation(d.t.Context(), 0)
	require.NoError(d.t, err)
	runProgram(d.t, installation.GetProgramPath("pg_basebackup"), "--dbname", d.server.GetURL("postgres"), "--pgdata", d.getPath("backup"), "--checkpoint=fast",
		"--no-sync")
}

// replaceWithBaseBackup stops the server, moves its data directory to "lost", and replaces it with the base backup.
func (d *externalDatabase) replaceWithBaseBackup() {
	d.stop()
	require.NoError(d.t, os.Rename(d.getPath("data"), d.getPath("lost")))
	require.NoError(d.t, os.Rename(d.getPath("backup"), d.getPath("data")))
}

// startRecovery starts the stopped server with a signal file, recovery.signal or standby.signal, and with settings.
func (d *externalDatabase) startRecovery(signalFile, settings string) {
	require.NoError(d.t, os.WriteFile(d.getPath("data/"+signalFile), nil, 0o600))
	require.NoError(d.t, os.WriteFile(d.getPath("data/postgresql.auto.conf"), []byte(settings), 0o600))
	info, err := os.Stat(d.getPath("."))
	require.NoError(d.t, err)
	runProgram(d.t, "chown", "-R", strconv.Itoa(int(info.Sys().(*syscall.Stat_t).Uid)), d.getPath("data")) // under root, PostgreSQL runs as another user
	d.start()
}

func runProgram(t *testing.T, program string, args ...string) {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// newInstallationWithoutFsync returns a directory for TOOLGATE_POSTGRES_BIN, whose server runs with fsync=off.
func newInstallationWithoutFsync(t *testing.T) string {
	installation, err := postgres.FindInstallation(t.Context(), 0)
	require.NoError(t, err)
	dir, err := os.MkdirTemp("", "toolgate-e2e-bin-") // the PostgreSQL user cannot access the parent of t.TempDir
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	require.NoError(t, os.Chmod(dir, 0o755))
	script := fmt.Sprintf("#!/bin/sh\n[ \"$1\" = -D ] && set -- \"$@\" -c fsync=off\nexec '%s' \"$@\"\n", installation.GetProgramPath("postgres"))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "postgres"), []byte(script), 0o755))
	require.NoError(t, os.Symlink(installation.GetProgramPath("initdb"), filepath.Join(dir, "initdb")))
	return dir
}

// copyIntoNewDatabase drops the database, and loads a logical dump of it into a new one of the same name.
func (d *externalDatabase) copyIntoNewDatabase() {
	installation, err := postgres.FindInstallation(d.t.Context(), 0)
	require.NoError(d.t, err)
	dump := filepath.Join(d.t.TempDir(), "dump")
	runProgram(d.t, installation.GetProgramPath("pg_dump"), "--format=custom", "--file", dump, d.server.GetURL(externalDatabaseName))
	runProgram(d.t, installation.GetProgramPath("pg_restore"), "--clean", "--create", "--dbname", d.server.GetURL("postgres"), dump)
}
