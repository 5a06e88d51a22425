// Package migrations embeds the ledger's schema as numbered SQL files, and applies them.
package migrations

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"io/fs"
	"math"
	"regexp"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
)

//go:embed *.sql
var migrationFiles embed.FS

// Apply runs all pending migrations under an advisory lock, so that processes can start concurrently.
func Apply(ctx context.Context, pool *pgxpool.Pool) error { return ApplyUpTo(ctx, pool, 0) }

// ApplyUpTo is Apply limited to the migrations up to version, for restoring a backup. Zero means no limit.
func ApplyUpTo(ctx context.Context, pool *pgxpool.Pool, version int64) error {
	conn := stdlib.OpenDBFromPool(pool)
	defer func() { _ = conn.Close() }()
	locker, err := lock.NewPostgresSessionLocker(lock.WithLockTimeout(1, 600))
	if err != nil {
		return err
	}
	provider, err := goose.NewProvider(goose.DialectPostgres, conn, migrationFiles, goose.WithSessionLocker(locker))
	if err != nil {
		return err
	}
	if _, err := provider.UpTo(ctx, cmp.Or(version, math.MaxInt64)); err != nil {
		return fmt.Errorf("migrate the database: %w", err)
	}
	databaseVersion, latestKnownVersion, err := provider.GetVersions(ctx)
	if err == nil && version > latestKnownVersion {
		return fmt.Errorf("the backup has schema version %d, and this release knows only %d: run a newer release", version, latestKnownVersion)
	}
	if err == nil && databaseVersion > latestKnownVersion {
		return fmt.Errorf("the database has schema version %d, and this release knows only %d: run a newer release", databaseVersion, latestKnownVersion)
	}
	return err
}

var relationNamePattern = regexp.MustCompile(`(?m)^(?:CREATE (?:UNLOGGED )?(?:TABLE|SEQUENCE)|ALTER (?:TABLE|SEQUENCE) \w+ RENAME TO) (\w+)`)

// ListRelations returns the names that the migrations up to version have given to tables and standalone sequences.
// A table that a later migration dropped or renamed is still listed under its old name.
func ListRelations(version int64) ([]string, error) {
	fileNames, err := fs.Glob(migrationFiles, "*.sql")
	if err != nil {
		return nil, err
	}
	var names []string
	var latestVersion int64
	for _, fileName := range fileNames {
		if latestVersion, err = goose.NumericComponent(fileName); err != nil {
			return nil, err
		}
		if latestVersion > version {
			break
		}
		sql, err := migrationFiles.ReadFile(fileName)
		if err != nil {
			return nil, err
		}
		for _, match := range relationNamePattern.FindAllSubmatch(sql, -1) {
			names = append(names, string(match[1]))
		}
	}
	if version > latestVersion {
		return nil, fmt.Errorf("the ledger has schema version %d, and this release knows only %d: run a newer release", version, latestVersion)
	}
	return names, nil
}
