package backup

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

// This fails if a migration creates a table or sequence with a statement that migrations.ListRelations does not recognize.
func TestBackupCoversEveryMigratedRelation(t *testing.T) {
	pool := testdb.NewPool(t)
	version, err := readSchemaVersion(t.Context(), pool)
	require.NoError(t, err)
	_, otherTables, err := listTables(t.Context(), pool, version)
	require.NoError(t, err)
	assert.Empty(t, otherTables)
	assert.Equal(t, "0", queryText(t, pool, `SELECT count(*) FROM pg_class WHERE relkind = 'p'`), "a backup omits partitioned tables")

	sequences, err := listSequences(t.Context(), pool, version)
	require.NoError(t, err)
	expectedCount, err := db.QueryValue[int](t.Context(), pool, `SELECT count(*) FROM pg_sequences WHERE sequencename NOT LIKE 'goose%'`)
	require.NoError(t, err)
	assert.Len(t, sequences, expectedCount)
}

func TestBackupRejectsNewerSchema(t *testing.T) {
	pool := testdb.NewPool(t)
	testdb.OpenKeys(t, pool)
	execSQL(t, pool, `INSERT INTO goose_db_version (version_id, is_applied) VALUES (999, true)`)
	_, err := Write(t.Context(), pool, testMasterKey, io.Discard)
	assert.ErrorContains(t, err, "run a newer release")
}

// The first release put every table and sequence of the schema into the file.
func TestRestoreSkipsUnknownTablesOfOlderBackup(t *testing.T) {
	source := testdb.NewPool(t)
	testdb.OpenKeys(t, source)
	testdb.CreateCompany(t, source)
	const createNotes = `CREATE TABLE "A, note" (id serial, body text)`
	execSQL(t, source, createNotes+`; INSERT INTO "A, note" (body) SELECT md5(n::text) FROM generate_series(1, 50000) n`)
	tx, err := source.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(t.Context()) }()
	contents, otherTables, err := readManifest(t.Context(), tx)
	require.NoError(t, err)
	contents.Tables = append(otherTables, contents.Tables...)
	contents.Sequences = append(contents.Sequences, sequence{Name: `"A, note_id_seq"`, Value: new(int64(50000))})
	var file bytes.Buffer
	_, err = writeArchive(t.Context(), tx, contents, testMasterKey, &file)
	require.NoError(t, err)

	target, err := db.Open(t.Context(), testdb.CreateDatabase(t))
	require.NoError(t, err)
	defer target.Close()
	execSQL(t, target, createNotes+`; INSERT INTO "A, note" (body) VALUES ('retained')`)
	opened, err := Open(&file, testMasterKey)
	require.NoError(t, err)
	restored, err := opened.Restore(t.Context(), target)
	require.NoError(t, err)
	assert.Equal(t, []string{`"A, note"`}, restored.Skipped)
	assert.Equal(t, "1", queryText(t, target, `SELECT count(*) FROM companies`))
	assert.Equal(t, "retained 2", queryText(t, target, `SELECT string_agg(body, '') || ' ' || nextval('"A, note_id_seq"') FROM "A, note"`))
}

func TestBackupIgnoresLockTimeout(t *testing.T) {
	pool := testdb.NewPool(t)
	testdb.OpenKeys(t, pool)
	withTimeout, err := db.Open(t.Context(), pool.Config().ConnString()+"&lock_timeout=1")
	require.NoError(t, err)
	defer withTimeout.Close()
	tx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	_, err = tx.Exec(t.Context(), `LOCK TABLE policies`)
	require.NoError(t, err)

	result := make(chan error, 1)
	go func() { _, err := Write(t.Context(), withTimeout, testMasterKey, io.Discard); result <- err }()
	assert.Eventually(t, func() bool {
		return queryText(t, pool, `SELECT count(*) FROM pg_locks WHERE NOT granted AND waitstart < now() - interval '50 ms'`) == "1"
	}, time.Minute, 10*time.Millisecond)
	require.NoError(t, tx.Rollback(t.Context()))
	assert.NoError(t, <-result)
}
