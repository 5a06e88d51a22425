package e2e

import (
	"encoding/base64"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"
	temporal "go.temporal.io/sdk/client"
	"golang.org/x/sys/unix"

	"toolgate/e2e/instance"
	"toolgate/internal/platform/temporalconn"
)

// server is a toolgate process with methods that fail a test on errors.
type server struct{ *instance.Process }

// newServer returns an unstarted server whose files are in parentDir.
// It disables the throttle on failed authentication, because all tests connect from one address.
func newServer(parentDir string, args ...string) *server {
	defaults := []string{"--log-level", "debug", "--drain", "10s", "--max-auth-failures", "1000000"}
	return &server{instance.NewServer(binaryPath, parentDir, append(defaults, args...)...)}
}

// hasTmpfs reports whether tmpfsDir exists and has space for the databases of all concurrent tests.
var hasTmpfs = sync.OnceValue(func() bool {
	const requiredBytes = 6 << 30
	var stat unix.Statfs_t
	return unix.Statfs(tmpfsDir, &stat) == nil && stat.Bavail*uint64(stat.Bsize) >= requiredBytes
})

const tmpfsDir = "/dev/shm"

// createDatabaseDir returns a temporary directory for a PostgreSQL cluster, on tmpfs if possible.
// On a disk, the fsync calls of initdb and of the schema setup take most of a server's first start.
// The sandbox rejects paths in tmpfsDir, so a server that runs stdio processes must use t.TempDir instead.
func createDatabaseDir(t *testing.T) string {
	t.Helper()
	if !hasTmpfs() {
		return t.TempDir()
	}
	dir, err := os.MkdirTemp(tmpfsDir, "toolgate-e2e-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// startServer starts a dedicated server with args in createDatabaseDir.
func startServer(t *testing.T, args ...string) *server {
	t.Helper()
	return newServer(createDatabaseDir(t), args...).start(t)
}

// startServerOnDisk starts a dedicated server with args in t.TempDir. Unlike that of startServer, it can run stdio processes.
func startServerOnDisk(t *testing.T, args ...string) *server {
	t.Helper()
	return newServer(t.TempDir(), args...).start(t)
}

// startRestoredServer restores backupPath into a new data directory, starts a server on it, and returns the output of the restore.
func startRestoredServer(t *testing.T, backupPath, masterKey string) (s *server, restoreOutput string) {
	t.Helper()
	s = newServer(createDatabaseDir(t))
	s.Env = []string{"TOOLGATE_MASTER_KEY=" + masterKey}
	restoreOutput = requireCommandSuccess(t, s.Env, "restore", "--data", s.DataDir, backupPath)
	return s.start(t), restoreOutput
}

// newServices returns an unstarted `toolgate services` process with args, whose files are in parentDir.
func newServices(parentDir string, args ...string) *server {
	s := newServer(parentDir)
	s.Args = append([]string{"services", "--data", s.DataDir}, args...)
	return s
}

// start starts the server, and stops it when the test ends.
func (s *server) start(t *testing.T) *server {
	t.Helper()
	require.NoError(t, s.Start())
	t.Cleanup(func() {
		require.NoError(t, s.Stop())
		if t.Failed() {
			t.Log(s.getWarningLogs())
		}
	})
	return s
}

// getWarningLogs returns the log lines above level INFO.
func (s *server) getWarningLogs() string {
	var lines strings.Builder
	for line := range strings.Lines(s.ReadLog()) {
		if !strings.Contains(line, "level=INFO") && !strings.Contains(line, "level=DEBUG") {
			lines.WriteString(line)
		}
	}
	return lines.String()
}

func (s *server) readDataFile(t *testing.T, name string) string {
	t.Helper()
	text, err := s.ReadDataFile(name)
	require.NoError(t, err)
	return text
}

func (s *server) readServices(t *testing.T) temporalconn.Endpoints {
	t.Helper()
	services, err := temporalconn.ReadEndpoints(s.DataDir)
	require.NoError(t, err)
	return services
}

// dialTemporal connects to the embedded Temporal server with the credentials in the data directory.
func (s *server) dialTemporal(t *testing.T) temporal.Client {
	t.Helper()
	c, err := s.readServices(t).Temporal.Dial(t.Context(), slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	t.Cleanup(c.Close)
	return c
}

// openLedger connects to the embedded database with the credentials in the data directory.
func (s *server) openLedger(t *testing.T) *pgxpool.Pool {
	t.Helper()
	pool, err := pgxpool.New(t.Context(), s.readServices(t).DatabaseURL)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// execSQL runs sql in the ledger.
func (s *server) execSQL(t *testing.T, sql string, args ...any) {
	t.Helper()
	ledger := s.openLedger(t)
	defer ledger.Close()
	_, err := ledger.Exec(t.Context(), sql, args...)
	require.NoError(t, err)
}

// cluster reproduces the topology of docker-compose.yml: one `toolgate services` process, and separate gateway and worker processes.
type cluster struct {
	services *server
	env      []string
}

// newCluster starts the services of a cluster in createDatabaseDir.
func newCluster(t *testing.T) *cluster {
	t.Helper()
	return startCluster(t, newServices(createDatabaseDir(t)))
}

// startCluster starts services, and returns a cluster that has no gateway or worker yet.
func startCluster(t *testing.T, services *server) *cluster {
	t.Helper()
	masterKey := "TOOLGATE_MASTER_KEY=" + base64.StdEncoding.EncodeToString([]byte(strings.Repeat("k", 32)))
	return &cluster{services: services, env: append(services.start(t).readServices(t).ListVariables(), masterKey)}
}

// startNode starts a process with command "serve" or "worker".
func (c *cluster) startNode(t *testing.T, command string, args ...string) *server {
	t.Helper()
	s := newServer(t.TempDir(), args...)
	s.Args[0], s.Env = command, c.env
	return s.start(t)
}
