package postgres

import (
	"bufio"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	parentDataDirVariable = "POSTGRES_TEST_DATA_DIR"
	testTimeout           = time.Minute
	pollInterval          = 5 * time.Millisecond
)

// With parentDataDirVariable set, the test binary starts a server and sleeps, so that a test can kill PostgreSQL's parent process.
func TestMain(m *testing.M) {
	dir := os.Getenv(parentDataDirVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	server, err := Start(context.Background(), dir, slog.Default())
	if err != nil {
		panic(err)
	}
	fmt.Println(server.GetURL("postgres"))
	time.Sleep(testTimeout)
	runtime.KeepAlive(server)
}

func startParentProcess(t *testing.T, dir string) (kill func(), output *bufio.Scanner) {
	parent := exec.Command(os.Args[0])
	parent.Env = append(os.Environ(), parentDataDirVariable+"="+dir)
	parent.Stderr = os.Stderr
	stdout, err := parent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, parent.Start())
	kill = func() { _, _ = parent.Process.Kill(), parent.Wait() }
	t.Cleanup(kill)
	return kill, bufio.NewScanner(stdout)
}

func startServer(t *testing.T, dir string) *Server {
	server, err := Start(t.Context(), dir, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, server.Stop()) })
	return server
}

// queryValue runs statements, and returns the first value of the last one's result.
func queryValue(ctx context.Context, url, sql string) (string, error) {
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close(ctx) }()
	results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
	if err != nil || len(results[len(results)-1].Rows) == 0 {
		return "", err
	}
	return string(results[len(results)-1].Rows[0][0]), nil
}

func mustQuery(t *testing.T, url, sql string) string {
	value, err := queryValue(t.Context(), url, sql)
	require.NoError(t, err)
	return value
}

func TestRunningServer(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	require.NoError(t, os.Chmod(dir, 0o700))
	server := startServer(t, dir)
	url := server.GetURL("postgres")

	t.Run("is durable and private", func(t *testing.T) {
		for setting, expected := range map[string]string{"fsync": "on", "synchronous_commit": "on", "listen_addresses": ""} {
			assert.Equal(t, expected, mustQuery(t, url, "SHOW "+setting), setting)
		}
		for _, name := range []string{".", "postgres", "postgres/.s.PGSQL.5432", "postgres.log"} {
			info, err := os.Stat(filepath.Join(dir, name))
			require.NoError(t, err)
			assert.Zero(t, info.Mode().Perm()&0o077, name)
		}
	})

	t.Run("folds case beyond ASCII", func(t *testing.T) {
		assert.Equal(t, "ärger", mustQuery(t, url, "SELECT lower('ÄRGER')"))
	})

	t.Run("rejects a second instance", func(t *testing.T) {
		_, err := Start(t.Context(), dir, slog.Default())
		require.ErrorContains(t, err, "another Toolgate is using the data directory "+dir)
		assert.Equal(t, "1", mustQuery(t, url, "SELECT 1"))
	})

	t.Run("logs no values", func(t *testing.T) {
		for _, sql := range []string{
			"SELECT 'canary'::uuid",
			"CREATE TABLE unique_values (v text UNIQUE); INSERT INTO unique_values VALUES ('canary'), ('canary')",
			"SELECT pg_terminate_backend(pg_backend_pid()), 'canary'",
		} {
			_, err := queryValue(t.Context(), url, sql)
			require.Error(t, err)
		}
		log, err := os.ReadFile(filepath.Join(dir, "postgres.log"))
		require.NoError(t, err)
		assert.Contains(t, string(log), "terminating connection")
		assert.NotContains(t, string(log), "canary")
	})

	t.Run("restarts after SIGKILL", func(t *testing.T) {
		mustQuery(t, url, "CREATE TABLE persisted AS SELECT 'row' AS v")
		killedPID, _ := server.cluster.readPostmasterStatus()
		require.NotZero(t, killedPID)
		require.NoError(t, syscall.Kill(killedPID, syscall.SIGKILL))
		require.Eventually(t, func() bool {
			pid, status := server.cluster.readPostmasterStatus()
			return pid != killedPID && status == "ready"
		}, testTimeout, pollInterval)
		assert.Equal(t, "row", mustQuery(t, url, "SELECT v FROM persisted"))
	})
}

func TestRestartAfterParentKillWithLongSpecialCharacterPath(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), strings.Repeat("long ", 40), `it's, "odd" & $long%`)
	kill, output := startParentProcess(t, dir)
	require.True(t, output.Scan())
	originalURL := output.Text()
	mustQuery(t, originalURL, "CREATE TABLE persisted AS SELECT 'row' AS v")

	kill()
	if runtime.GOOS == "linux" {
		require.Eventually(t, func() bool {
			_, err := os.Stat(filepath.Join(dir, "postgres/data/postmaster.pid"))
			return os.IsNotExist(err)
		}, testTimeout, pollInterval, "PostgreSQL is still running after its parent was killed")
	}

	assert.Equal(t, originalURL, startServer(t, dir).GetURL("postgres"))
	assert.Equal(t, "row", mustQuery(t, originalURL, "SELECT v FROM persisted"))
}

func TestShortSocketLinkIsReusedUnlessItsNameIsTaken(t *testing.T) {
	home := filepath.Join(t.TempDir(), "needs escaping")
	first, err := prepareSocketDir(home)
	require.NoError(t, err)
	require.NoError(t, first.remove())
	assert.NoFileExists(t, first.path)
	second, err := prepareSocketDir(home)
	require.NoError(t, err)
	defer func() { assert.NoError(t, second.remove()) }()
	assert.Equal(t, first.path, second.path)

	copiedHome := home + " copy"
	require.NoError(t, os.Symlink(second.path, copiedHome+".link"))
	copied, err := prepareSocketDir(copiedHome)
	require.NoError(t, err)
	require.NoError(t, copied.remove())
	assert.NotEqual(t, second.path, copied.path)
	assert.FileExists(t, second.path)
}

func TestRestartAfterParentKillDuringInitdb(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	kill, _ := startParentProcess(t, dir)
	require.Eventually(t, func() bool {
		_, err := os.Stat(filepath.Join(dir, "postgres/draft/PG_VERSION"))
		return err == nil
	}, testTimeout, pollInterval)
	kill()

	assert.Equal(t, "1", mustQuery(t, startServer(t, dir).GetURL("postgres"), "SELECT 1"))
}

func TestStartStopsOrphanedPostmaster(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	cluster, err := openCluster(t.Context(), dir)
	require.NoError(t, err)
	orphan, err := (&Server{cluster: cluster}).launch(t.Context())
	require.NoError(t, err)

	assert.Equal(t, "1", mustQuery(t, startServer(t, dir).GetURL("postgres"), "SELECT 1"))
	<-orphan.exited
	assert.NoError(t, orphan.err)
}

func TestFailedStartReportsCauseAndReleasesLock(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	server, err := Start(t.Context(), dir, slog.Default())
	require.NoError(t, err)
	require.NoError(t, server.Stop())

	require.NoError(t, os.WriteFile(filepath.Join(dir, "postgres/data/postgresql.auto.conf"), []byte("no_such_setting = 1\n"), 0o600))
	_, err = Start(t.Context(), dir, slog.Default())
	require.ErrorContains(t, err, "no_such_setting")

	require.NoError(t, os.WriteFile(filepath.Join(dir, "postgres/data/PG_VERSION"), []byte("99\n"), 0o600))
	_, err = Start(t.Context(), dir, slog.Default())
	require.ErrorContains(t, err, "made by PostgreSQL 99 and needs that version, but found only")
}

func TestMissingBinariesErrorNamesDirectory(t *testing.T) {
	empty := t.TempDir()
	t.Setenv(binVariable, empty)
	_, err := Start(t.Context(), t.TempDir(), slog.Default())
	require.ErrorContains(t, err, "none was found in "+empty)
}
