package backup

import (
	"bytes"
	"compress/gzip"
	"io"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/vault"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

var testMasterKey = vault.MasterKey{1} // the key that testdb.OpenKeys uses

// extraColumns have a quoted name, binary data, a generated value, a sequence and a cyclic foreign key.
const extraColumns = `
	ALTER TABLE companies ADD "order" text, ADD raw bytea, ADD number bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
		ADD next bigint REFERENCES companies (number), ADD doubled bigint GENERATED ALWAYS AS (number * 2) STORED`

func execSQL(t *testing.T, pool *pgxpool.Pool, sql string) {
	_, err := pool.Exec(t.Context(), sql)
	require.NoError(t, err)
}

func queryText(t *testing.T, pool *pgxpool.Pool, sql string) string {
	text, err := db.QueryValue[string](t.Context(), pool, `SELECT coalesce((`+sql+`)::text, '')`)
	require.NoError(t, err)
	return text
}

func restoreFile(t *testing.T, pool *pgxpool.Pool, file []byte) error {
	source, err := Open(bytes.NewReader(file), testMasterKey)
	if err == nil {
		_, err = source.Restore(t.Context(), pool)
	}
	return err
}

func TestRestoreIsCompleteAndAtomic(t *testing.T) {
	source, target := testdb.NewPool(t), testdb.NewPool(t)
	testdb.OpenKeys(t, source)
	for range 3 {
		testdb.CreateCompany(t, source)
	}
	execSQL(t, source, extraColumns+`; UPDATE instance_settings SET enable_apps = false;
		UPDATE companies SET next = number % 3 + 1, "order" = E'é\t\n\\.\n',
			raw = (SELECT string_agg(sha256((number * i)::text::bytea), '') FROM generate_series(1, 9000) i)`)
	var written bytes.Buffer
	_, err := Write(t.Context(), source, testMasterKey, &written)
	require.NoError(t, err)
	file := written.Bytes()
	require.Greater(t, len(file), 3*chunkBytes)

	execSQL(t, target, extraColumns+`; ALTER TABLE users ADD absent_from_backup text`)
	assert.ErrorContains(t, restoreFile(t, target, file), "some of their columns: users")
	execSQL(t, target, `ALTER TABLE users DROP absent_from_backup`)
	flipped := bytes.Clone(file)
	flipped[len(file)/2] ^= 1
	const emptyChunk = 4 + 1 + 24 + 16
	for _, corrupt := range [][]byte{flipped, file[:len(file)/2], file[:len(file)-1], file[:len(file)-emptyChunk], file[:70]} {
		assert.ErrorContains(t, restoreFile(t, target, corrupt), "corrupt")
		assert.Equal(t, "0", queryText(t, target, `SELECT count(*) FROM companies`))
	}
	for _, other := range []string{"", "\n", "PGDMP", string(make([]byte, 10_000))} {
		assert.ErrorContains(t, restoreFile(t, target, []byte(other)), "not a file that")
	}

	require.NoError(t, restoreFile(t, target, file))
	contents, _, err := readManifest(t.Context(), source)
	require.NoError(t, err)
	for _, table := range slices.DeleteFunc(contents.Tables, func(t table) bool { return t.Name == "audit_events" }) {
		rows := `SELECT md5(string_agg(t::text, '' ORDER BY t::text)) FROM ` + table.Name + ` t`
		assert.Equal(t, queryText(t, source, rows), queryText(t, target, rows), table.Name)
	}
	for _, query := range []string{`SELECT array_agg(conname ORDER BY conname) FROM pg_constraint WHERE contype = 'f'`, `SELECT nextval('companies_number_seq')`} {
		assert.Equal(t, queryText(t, source, query), queryText(t, target, query))
	}
	assert.ErrorIs(t, restoreFile(t, target, file), errNotEmpty)

	foreign, err := db.Open(t.Context(), testdb.CreateDatabase(t))
	require.NoError(t, err)
	defer foreign.Close()
	execSQL(t, foreign, `CREATE TABLE users (name text)`)
	assert.ErrorIs(t, restoreFile(t, foreign, file), errNotEmpty)
	_, err = Write(t.Context(), foreign, testMasterKey, io.Discard)
	assert.ErrorContains(t, err, "contains no Toolgate ledger")
}

func TestArchiveContainsNoPlaintext(t *testing.T) {
	var file bytes.Buffer
	w, err := newWriter(&file, testMasterKey)
	require.NoError(t, err)
	require.NoError(t, w.writeSection(func(w io.Writer) error { _, err := io.WriteString(w, "canary"); return err }))
	assert.NotContains(t, file.String(), "canary")
	for i := range file.Len() {
		_, err := gzip.NewReader(bytes.NewReader(file.Bytes()[i:]))
		assert.Error(t, err, "an unencrypted gzip stream starts at %d", i)
	}
}
