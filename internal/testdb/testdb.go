// Package testdb gives each test its own database on a temporary PostgreSQL cluster, and inserts common fixtures.
// The package's TestMain must call RunTests.
package testdb

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"toolgate/internal/embedded/postgres"
	"toolgate/internal/platform/db"
	"toolgate/migrations"
)

const (
	migratedTemplate = "migrated_template"
	// releasedSchemaVersion is the last migration of stored-format version 1.
	releasedSchemaVersion = 13
)

var (
	isMainRunning bool
	dataDir       string
	server        *postgres.Server
	databaseCount atomic.Int64
)

var startCluster = sync.OnceValue(func() (err error) {
	if dataDir, err = os.MkdirTemp("", "testdb"); err != nil {
		return err
	}
	server, err = postgres.Start(context.Background(), dataDir, slog.Default())
	return err
})

// createTemplate applies the migrations once per test binary, because copying a database is faster than migrating one.
var createTemplate = sync.OnceValue(func() error {
	ctx := context.Background()
	if err := server.EnsureDatabase(ctx, migratedTemplate); err != nil {
		return err
	}
	pool, err := db.Open(ctx, server.GetURL(migratedTemplate))
	if err != nil {
		return err
	}
	defer pool.Close()
	return migrations.Apply(ctx, pool)
})

// RunTests is the body of TestMain: it runs the tests, removes the cluster if one was started, and exits.
func RunTests(m *testing.M) {
	isMainRunning = true
	code := m.Run()
	var err error
	if server != nil {
		err = server.Stop()
	}
	if err = errors.Join(err, os.RemoveAll(dataDir)); err != nil {
		fmt.Fprintln(os.Stderr, "testdb:", err)
		code = 1
	}
	os.Exit(code)
}

// CreateDatabase returns the URL of a new, empty database, which is dropped when the test ends.
func CreateDatabase(t testing.TB) string {
	t.Helper()
	return copyTemplate(t, "template1")
}

// NewPool returns a pool on a new database with the current schema.
func NewPool(t testing.TB) *pgxpool.Pool {
	t.Helper()
	return openPool(t, copyTemplate(t, migratedTemplate))
}

// NewUpgradedPool creates a database with the first release's schema, executes fixtureSQL, and applies the remaining migrations.
func NewUpgradedPool(t testing.TB, fixtureSQL string) *pgxpool.Pool {
	t.Helper()
	pool := openPool(t, CreateDatabase(t))
	require.NoError(t, migrations.ApplyUpTo(t.Context(), pool, releasedSchemaVersion))
	mustExec(t, pool, fixtureSQL)
	require.NoError(t, migrations.Apply(t.Context(), pool))
	return pool
}

func openPool(t testing.TB, url string) *pgxpool.Pool {
	t.Helper()
	pool, err := db.Open(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func copyTemplate(t testing.TB, template string) (url string) {
	t.Helper()
	require.True(t, isMainRunning, "the package needs: func TestMain(m *testing.M) { testdb.RunTests(m) }")
	require.NoError(t, startCluster())
	if template == migratedTemplate {
		require.NoError(t, createTemplate())
	}
	name := fmt.Sprintf("test_%d", databaseCount.Add(1))
	require.NoError(t, server.Exec(t.Context(), "postgres", "CREATE DATABASE "+name+" TEMPLATE "+template))
	t.Cleanup(func() { // t.Context is canceled before cleanup
		require.NoError(t, server.Exec(context.Background(), "postgres", "DROP DATABASE "+name+" WITH (FORCE)"))
	})
	return server.GetURL(name)
}
