package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/spf13/pflag"

	"toolgate/internal/embedded/postgres"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/temporalconn"
	"toolgate/internal/platform/vault"
	"toolgate/internal/server"
)

// ledgerFlags locate the database for a command that needs neither Temporal nor a running server.
type ledgerFlags struct {
	dataDir, databaseURL string
	poolOptions          db.Options
}

func (f *ledgerFlags) registerFlags(flags *pflag.FlagSet) {
	server.RegisterDataDir(flags, &f.dataDir)
	flags.StringVar(&f.databaseURL, "database-url", "", "`URL` of your own PostgreSQL database, instead of the embedded one")
}

func (f *ledgerFlags) getKeyPath() string { return filepath.Join(f.dataDir, server.MasterKeyFile) }

// readMasterKey reads the key from the same sources as a server, but never creates one.
func (f *ledgerFlags) readMasterKey() (vault.MasterKey, error) {
	if os.Getenv(server.MasterKeyVariable) != "" {
		return server.ParseKeyVariable(server.MasterKeyVariable)
	}
	key, err := vault.ReadMasterKey(f.getKeyPath())
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("the master key is needed: set %s, or put it in %s", server.MasterKeyVariable, f.getKeyPath())
	}
	return key, err
}

// requireExistingDatabase prevents a command from creating an embedded cluster in a mistyped --data directory.
func (f *ledgerFlags) requireExistingDatabase() error {
	if _, err := os.Stat(filepath.Join(f.dataDir, "postgres")); f.databaseURL == "" && err != nil {
		return fmt.Errorf("found no embedded database; give its --data, or a --database-url: %w", err)
	}
	return nil
}

// withInstance calls fn with a pool on an existing ledger, and with the master key.
func (f *ledgerFlags) withInstance(ctx context.Context, fn func(*pgxpool.Pool, vault.MasterKey) error) error {
	if err := f.requireExistingDatabase(); err != nil {
		return err
	}
	master, err := f.readMasterKey()
	if err != nil {
		return err
	}
	return f.withDatabase(ctx, func(pool *pgxpool.Pool) error { return fn(pool, master) })
}

// withDatabase calls fn with a pool on --database-url, or else on the embedded database, which it starts temporarily if it is not running.
func (f *ledgerFlags) withDatabase(ctx context.Context, fn func(*pgxpool.Pool) error) error {
	url := f.databaseURL
	if url == "" {
		postgres.ClearClientEnvironment()
		url = findRunningLedgerURL(ctx, f.dataDir)
	}
	if url != "" {
		return withPool(ctx, url, f.poolOptions, fn)
	}
	database, err := postgres.Start(ctx, f.dataDir, slog.Default())
	if err != nil {
		return err
	}
	return errors.Join(withEmbeddedLedger(ctx, database, f.poolOptions, fn), database.Stop())
}

// withEmbeddedLedger calls fn with a pool on the ledger in the embedded cluster. It creates that database if it is missing.
func withEmbeddedLedger(ctx context.Context, database *postgres.Server, options db.Options, fn func(*pgxpool.Pool) error) error {
	if err := database.EnsureDatabase(ctx, temporalconn.EmbeddedLedgerName); err != nil {
		return err
	}
	return withPool(ctx, database.GetURL(temporalconn.EmbeddedLedgerName), options, fn)
}

func withPool(ctx context.Context, url string, options db.Options, fn func(*pgxpool.Pool) error) error {
	pool, err := db.OpenWithOptions(ctx, url, options)
	if err != nil {
		return err
	}
	defer pool.Close()
	return fn(pool)
}

// findRunningLedgerURL returns the embedded database's URL, or "" if it is not running.
// It connects to verify the URL, because a crash leaves a stale services file.
func findRunningLedgerURL(ctx context.Context, dataDir string) string {
	endpoints, err := temporalconn.ReadEndpoints(dataDir)
	if err != nil || withPool(ctx, endpoints.DatabaseURL, db.Options{AllowReadOnly: true}, func(*pgxpool.Pool) error { return nil }) != nil {
		return ""
	}
	return endpoints.DatabaseURL
}
