package backup

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/operations/rollback"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/vault"
	"toolgate/migrations"
)

var errNotEmpty = errors.New("the database is not empty, and a restore never overwrites: specify a new --data directory or an empty database")

// Source is a backup whose key and manifest have been checked.
type Source struct {
	archive  *archiveReader
	manifest manifest
}

// Open reads the header and the manifest of a backup.
func Open(in io.Reader, master vault.MasterKey) (*Source, error) {
	reader, err := newReader(in, master)
	if err != nil {
		return nil, err
	}
	s := &Source{archive: reader}
	return s, reader.readSection(func(r io.Reader) error {
		text, err := io.ReadAll(r)
		if err != nil {
			return err
		}
		return json.Unmarshal(text, &s.manifest)
	})
}

// RestoreSummary is the result of Restore.
type RestoreSummary struct {
	Summary
	rollback.Result
}

// Restore loads the backup into an empty database in one transaction, and then migrates it to this release's schema.
func (s *Source) Restore(ctx context.Context, pool *pgxpool.Pool) (restored RestoreSummary, err error) {
	if err := s.requireEmpty(ctx, pool); err != nil {
		return restored, err
	}
	if err := migrations.ApplyUpTo(ctx, pool, s.manifest.SchemaVersion); err != nil {
		return restored, err
	}
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) (err error) {
		if restored.Summary, err = s.loadArchive(ctx, tx); err != nil {
			return err
		}
		restored.UnknownCount, restored.AwaitingCount, err = invocation.MarkRestored(ctx, tx)
		return err
	})
	if err == nil {
		err = migrations.Apply(ctx, pool)
	}
	if err == nil {
		err = rollback.RecordEvent(ctx, pool, rollback.EventDetails{Cause: rollback.CauseBackup, BackupTakenAt: restored.TakenAt})
	}
	return restored, err
}

// requireEmpty accepts a database that has none of the ledger's tables, or only the empty tables that a failed restore leaves.
// It checks vault_keys, which Toolgate writes before any other table.
func (s *Source) requireEmpty(ctx context.Context, q db.Querier) error {
	ledgerTables, _, err := listTables(ctx, q, s.manifest.SchemaVersion)
	if err != nil {
		return err
	}
	isUsed := len(ledgerTables) > 0
	if slices.Contains(listTableNames(ledgerTables), "vault_keys") {
		isUsed, err = db.QueryValue[bool](ctx, q, `SELECT EXISTS (SELECT FROM vault_keys)`)
	} else if version, _ := readSchemaVersion(ctx, q); version > 0 { // another application's migrations; the query fails if there are none
		isUsed = true
	}
	if isUsed {
		return errNotEmpty
	}
	return err
}

func (s *Source) loadArchive(ctx context.Context, tx pgx.Tx) (summary Summary, err error) {
	if err := prepareSession(ctx, tx); err != nil {
		return summary, err
	}
	// The lock blocks a server that starts concurrently until the restore has committed.
	if _, err := tx.Exec(ctx, `LOCK TABLE vault_keys`); err != nil {
		return summary, err
	}
	if err := s.requireEmpty(ctx, tx); err != nil {
		return summary, err
	}
	ledgerTables, _, err := listTables(ctx, tx, s.manifest.SchemaVersion)
	if err != nil {
		return summary, err
	}
	if err := s.requireTables(ledgerTables); err != nil {
		return summary, err
	}
	// Foreign keys are dropped and recreated, because they form cycles and only a superuser can disable their checks.
	var dropKeys, addKeys string
	if err := tx.QueryRow(ctx, `
		SELECT string_agg(format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname), ';'),
			string_agg(format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(oid)), ';')
		FROM pg_constraint WHERE contype = 'f' AND confrelid = ANY ($1::text[]::regclass[])`, listTableNames(ledgerTables),
	).Scan(&dropKeys, &addKeys); err != nil {
		return summary, err
	}
	if _, err := tx.Exec(ctx, dropKeys); err != nil {
		return summary, err
	}
	if summary, err = s.loadTables(ctx, tx, ledgerTables); err != nil {
		return summary, err
	}
	if err := s.loadSequences(ctx, tx); err != nil {
		return summary, err
	}
	_, err = tx.Exec(ctx, addKeys)
	return summary, err
}

// requireTables checks that the backup has every column of ledgerTables.
func (s *Source) requireTables(ledgerTables []table) error {
	var differing []string
	for _, t := range ledgerTables {
		if stored, ok := findTable(s.manifest.Tables, t.Name); !ok || len(subtractColumns(t, stored)) > 0 {
			differing = append(differing, t.Name)
		}
	}
	if len(differing) > 0 {
		return fmt.Errorf("the backup lacks these tables, or some of their columns: %s", strings.Join(differing, ", "))
	}
	return nil
}

// loadTables reads the file's remaining sections, and discards the tables and columns that ledgerTables lack.
func (s *Source) loadTables(ctx context.Context, tx pgx.Tx, ledgerTables []table) (Summary, error) {
	summary := Summary{TakenAt: s.manifest.TakenAt, TableCount: len(ledgerTables)}
	for _, stored := range s.manifest.Tables {
		target, isKnown := findTable(ledgerTables, stored.Name)
		if !isKnown {
			summary.Skipped = append(summary.Skipped, stored.Name)
			if err := s.archive.readSection(func(r io.Reader) error { _, err := io.Copy(io.Discard, r); return err }); err != nil {
				return summary, err
			}
			continue
		}
		unknownColumns := subtractColumns(stored, target)
		for _, column := range unknownColumns {
			summary.Skipped = append(summary.Skipped, stored.Name+"."+column)
		}
		rowCount, err := s.loadTable(ctx, tx, stored, unknownColumns)
		if summary.RowCount += rowCount; err != nil {
			return summary, fmt.Errorf("restore %s: %w", stored.Name, err)
		}
	}
	return summary, nil
}

// loadTable replaces the rows that a migration seeded. Triggers are disabled, since they ran when the rows were first written.
// COPY cannot skip a column, so unknownColumns exist while it runs.
func (s *Source) loadTable(ctx context.Context, tx pgx.Tx, t table, unknownColumns []string) (rowCount int64, err error) {
	alterBefore, alterAfter := `ALTER TABLE `+t.Name+` DISABLE TRIGGER USER`, `ALTER TABLE `+t.Name+` ENABLE TRIGGER USER`
	for _, column := range unknownColumns {
		alterBefore += `, ADD COLUMN ` + column + ` text`
		alterAfter += `, DROP COLUMN ` + column
	}
	if _, err := tx.Exec(ctx, alterBefore+`; TRUNCATE `+t.Name); err != nil {
		return 0, err
	}
	err = s.archive.readSection(func(r io.Reader) error {
		tag, err := tx.Conn().PgConn().CopyFrom(ctx, r, `COPY `+t.Name+` (`+t.Columns+`) FROM STDIN`)
		rowCount = tag.RowsAffected()
		return err
	})
	if err == nil {
		_, err = tx.Exec(ctx, alterAfter+`; ANALYZE `+t.Name)
	}
	return rowCount, err
}

func (s *Source) loadSequences(ctx context.Context, tx pgx.Tx) error {
	ledgerSequences, err := listSequences(ctx, tx, s.manifest.SchemaVersion)
	if err != nil {
		return err
	}
	batch := &pgx.Batch{}
	for _, stored := range s.manifest.Sequences {
		if slices.ContainsFunc(ledgerSequences, func(known sequence) bool { return known.Name == stored.Name }) {
			batch.Queue(`SELECT setval($1::text::regclass, $2)`, stored.Name, stored.Value)
		}
	}
	return db.SendBatch(ctx, tx, batch)
}
