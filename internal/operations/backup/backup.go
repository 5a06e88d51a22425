// Package backup writes the ledger to an encrypted file, and restores that file into an empty database.
// A backup omits Temporal's state, because every workflow can be restarted from the ledger.
package backup

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/vault"
)

// manifest is a backup's first section. Each table follows in a section of its own, in COPY's text format.
type manifest struct {
	TakenAt       time.Time  `json:"takenAt"`
	SchemaVersion int64      `json:"schemaVersion"`
	Tables        []table    `json:"tables"`
	Sequences     []sequence `json:"sequences"`
}

// Summary describes the content of a backup.
type Summary struct {
	TakenAt    time.Time
	TableCount int
	RowCount   int64
	// Skipped lists the tables and columns that were omitted because no migration creates them.
	Skipped []string
}

var errSchemaChanged = errors.New("the schema changed while the backup was starting: run it again")

// Write writes a consistent snapshot of the ledger to out. It blocks schema changes, but no calls.
func Write(ctx context.Context, pool *pgxpool.Pool, master vault.MasterKey, out io.Writer) (summary Summary, err error) {
	if err := vault.VerifyMasterKey(ctx, pool, master); err != nil {
		return summary, err
	}
	initialManifest, _, err := readManifest(ctx, pool)
	if err != nil {
		return summary, err
	}
	lockedNames := listTableNames(initialManifest.Tables)
	err = db.RunInReadTx(ctx, pool, func(tx pgx.Tx) error {
		if err := prepareSession(ctx, tx); err != nil {
			return err
		}
		// A table that is rewritten after the snapshot appears empty in it. The first SELECT takes the snapshot, so the locks precede it.
		if _, err := tx.Exec(ctx, `LOCK TABLE `+strings.Join(lockedNames, ", ")+` IN ACCESS SHARE MODE`); err != nil {
			return err
		}
		if err := vault.VerifyMasterKey(ctx, tx, master); err != nil { // the key may have been retired meanwhile
			return err
		}
		contents, otherTables, err := readManifest(ctx, tx)
		if err != nil {
			return err
		}
		if !slices.Equal(listTableNames(contents.Tables), lockedNames) {
			return errSchemaChanged
		}
		summary = Summary{TakenAt: contents.TakenAt, TableCount: len(contents.Tables), Skipped: listTableNames(otherTables)}
		summary.RowCount, err = writeArchive(ctx, tx, contents, master, out)
		return err
	})
	return summary, err
}

func writeArchive(ctx context.Context, tx pgx.Tx, contents manifest, master vault.MasterKey, out io.Writer) (rowCount int64, err error) {
	writer, err := newWriter(out, master)
	if err != nil {
		return 0, err
	}
	if err := writer.writeSection(func(w io.Writer) error { return json.MarshalWrite(w, contents) }); err != nil {
		return 0, err
	}
	for _, t := range contents.Tables {
		if err := writer.writeSection(func(w io.Writer) error {
			tag, err := tx.Conn().PgConn().CopyTo(ctx, w, `COPY `+t.Name+` (`+t.Columns+`) TO STDOUT`)
			rowCount += tag.RowsAffected()
			return err
		}); err != nil {
			return 0, fmt.Errorf("back up %s: %w", t.Name, err)
		}
	}
	return rowCount, nil
}

// readManifest returns the ledger's manifest, and the tables in its schema that are not part of it.
func readManifest(ctx context.Context, q db.Querier) (m manifest, otherTables []table, err error) {
	if err = q.QueryRow(ctx, `SELECT now(), max(version_id) FROM goose_db_version`).Scan(&m.TakenAt, &m.SchemaVersion); err != nil {
		return m, nil, err
	}
	if m.Tables, otherTables, err = listTables(ctx, q, m.SchemaVersion); err != nil {
		return m, nil, err
	}
	m.Sequences, err = listSequences(ctx, q, m.SchemaVersion)
	m.Sequences = slices.DeleteFunc(m.Sequences, func(s sequence) bool { return s.Value == nil })
	return m, otherTables, err
}
