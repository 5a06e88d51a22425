package testdb_test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestDatabaseIsEmptyAndDroppedAfterTest(t *testing.T) {
	var url string
	t.Run("use", func(t *testing.T) {
		for range 2 {
			url = testdb.CreateDatabase(t)
			conn, err := pgx.Connect(t.Context(), url) // left open: the drop must not wait for it
			require.NoError(t, err)
			_, err = conn.Exec(t.Context(), "CREATE TABLE test_rows (id int)")
			require.NoError(t, err)
		}
	})
	_, err := pgx.Connect(t.Context(), url)
	require.ErrorContains(t, err, "does not exist")
}
