package sqlquery_test

import (
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/policy/sqlquery"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

const writeErrorCode = "25006" // read_only_sql_transaction

// connectToShop returns a connection to a database with the tables of the test statements. Its transactions are READ ONLY.
func connectToShop(t *testing.T) *pgconn.PgConn {
	conn, err := pgx.Connect(t.Context(), testdb.CreateDatabase(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.PgConn().Conn().Close()) })
	_, err = conn.Exec(t.Context(), `
		CREATE TABLE users (id int PRIMARY KEY, name text, email text, country text, tags text[], profile jsonb, manager_id int, created_at timestamptz);
		CREATE TABLE orders (id int PRIMARY KEY, user_id int, status text, total numeric, items jsonb, created_at timestamptz, shipped_at timestamptz);
		CREATE TABLE t AS SELECT 1 AS a;
		CREATE SEQUENCE s;
		CREATE FUNCTION write_row(int) RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING a';
		SET default_transaction_read_only = on`)
	require.NoError(t, err)
	return conn.PgConn()
}

// runStatements returns the number of statements in text that PostgreSQL completed, and the SQLSTATE of the one that failed.
func runStatements(t *testing.T, conn *pgconn.PgConn, text string) (completedCount int, errorCode string) {
	results, err := conn.Exec(t.Context(), text).ReadAll()
	if failure, isServerError := errors.AsType[*pgconn.PgError](err); isServerError {
		errorCode = failure.Code
	} else {
		require.NoError(t, err)
	}
	return len(slices.DeleteFunc(results, func(r *pgconn.Result) bool { return r.Err != nil })), errorCode
}

// generateStatement nests a write between delimiters of strings, names and comments, which may or may not hide it.
func generateStatement(random *rand.Rand) string {
	pick := func(options ...string) string { return options[random.IntN(len(options))] }
	fragment := pick("; DELETE FROM t; ", "; SELECT 2; ", " INTO u ", " FOR UPDATE ", " + nextval('s') ", " + write_row(1) ", ", write_row(1) ", " ")
	for range 1 + random.IntN(3) {
		delimiters := [][2]string{
			{"'", "'"}, {", '", "'"}, {", E'", "'"}, {", U&'", "'"}, {` "`, `"`}, {" `", "`"}, {", $$", "$$"}, {", $a$", "$a$"}, {"/*", "*/"}, {"/*!", "*/"},
			{"-- ", "\n"}, {"--", "\n"}, {"-- ", "\r"}, {"#", "\n"}, {" [", "]"}, {", (SELECT 1", ")"}, {", :a::numeric(1", ")"}, {"", ""},
		}[random.IntN(18)]
		pickNoise := func() string {
			return pick("", "", "", "", "", "", "", "", "", `\`, `\\`, "'", "''", `"`, "\r", "\n", "/*", "*/", "-- ", ")", "]")
		}
		fragment = delimiters[0] + pickNoise() + fragment + pickNoise() + delimiters[1]
	}
	return pick("SELECT 1", "SELECT 'a'", "SELECT a FROM t WHERE a = 1", "WITH w AS (SELECT 1) SELECT 1", "EXPLAIN SELECT 1") + fragment
}

func TestAcceptedStatementsDoNotWriteInPostgreSQL(t *testing.T) {
	conn, random := connectToShop(t), rand.New(rand.NewPCG(1, 2))
	statements := slices.Concat(readOnlyStatements, otherStatements)
	for range 10_000 {
		statements = append(statements, generateStatement(random))
	}
	// Each spelling of a function in FROM, with each name that PostgreSQL can give to its result.
	for _, function := range []string{"abs(1)", "abs(1) f", "abs(1) AS f(a)", "cast(1 AS int)", "cast(abs(1) AS int)", "coalesce(1)", "unnest(ARRAY[1])", "position('a' IN 'a')"} {
		for _, name := range []string{"abs", "f", "int4", "coalesce", "unnest", "position"} {
			statements = append(statements, "SELECT "+name+".write_row FROM "+function)
		}
	}
	accepted := slices.DeleteFunc(statements, func(statement string) bool { return !sqlquery.IsReadOnly(statement) })
	validCount := 0
	for _, mode := range []string{"on", "off"} {
		runStatements(t, conn, "SET standard_conforming_strings = "+mode)
		for _, statement := range accepted {
			completedCount, errorCode := runStatements(t, conn, statement)
			assert.NotEqual(t, writeErrorCode, errorCode, "%q", statement)
			assert.True(t, completedCount == 0 || completedCount == 1 && errorCode == "", "%q has several statements", statement)
			validCount += completedCount
		}
	}
	t.Logf("%d statements were accepted, and %d of their %d runs succeeded", len(accepted), validCount, 2*len(accepted))
	assert.Greater(t, validCount, 1000)

	_, errorCode := runStatements(t, conn, "SELECT int4.write_row FROM cast(1 AS int)")
	assert.Equal(t, writeErrorCode, errorCode, "the test detects a write")
}

func TestAnalyticQueriesAreAccepted(t *testing.T) {
	conn := connectToShop(t)
	queries, err := os.ReadFile("testdata/analytic_queries.sql")
	require.NoError(t, err)
	for query := range strings.Lines(string(queries)) {
		_, errorCode := runStatements(t, conn, query)
		assert.Empty(t, errorCode, query)
		assert.Equal(t, !strings.Contains(query, "-- rejected"), sqlquery.IsReadOnly(query), query)
	}
}
