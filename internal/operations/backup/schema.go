package backup

import (
	"context"
	"fmt"
	"regexp"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/operations/rollback"
	"toolgate/internal/platform/db"
	"toolgate/migrations"
)

// table describes one table of a backup. Name and Columns are quoted SQL identifiers.
type table struct {
	Name    string `json:"name"`
	Columns string `json:"columns"`
}

type sequence struct {
	Name  string `json:"name"`
	Value *int64 `json:"value"`
}

var quotedIdentifier = regexp.MustCompile(`(?:"[^"]*")+|[^", ]+`)

func (t table) listColumns() []string { return quotedIdentifier.FindAllString(t.Columns, -1) }

// subtractColumns returns the columns of t that other lacks.
func subtractColumns(t, other table) []string {
	otherColumns := other.listColumns()
	return slices.DeleteFunc(t.listColumns(), func(column string) bool { return slices.Contains(otherColumns, column) })
}

func findTable(tables []table, name string) (table, bool) {
	if i := slices.IndexFunc(tables, func(t table) bool { return t.Name == name }); i >= 0 {
		return tables[i], true
	}
	return table{}, false
}

func listTableNames(tables []table) []string {
	names := make([]string, len(tables))
	for i, t := range tables {
		names[i] = t.Name
	}
	return names
}

func readSchemaVersion(ctx context.Context, q db.Querier) (int64, error) {
	return db.QueryValue[int64](ctx, q, `SELECT coalesce(max(version_id), 0) FROM goose_db_version`)
}

// listTables divides the current schema's tables into those that the migrations up to version created, and all others.
// It omits the two tables that describe the database itself.
func listTables(ctx context.Context, q db.Querier, version int64) (ledgerTables, otherTables []table, err error) {
	ledgerNames, err := migrations.ListRelations(version)
	if err != nil {
		return nil, nil, err
	}
	tables, err := db.QueryAll[table](ctx, q, `
		SELECT quote_ident(relname) AS name, string_agg(quote_ident(attname), ', ' ORDER BY attname) AS columns
		FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
		WHERE relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema()) AND relkind = 'r' AND relname NOT IN ('goose_db_version', $1)
			AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND classid = 'pg_class'::regclass AND deptype = 'e') -- an extension's
		GROUP BY relname ORDER BY relname`, rollback.IdentityTable)
	for _, t := range tables {
		if slices.Contains(ledgerNames, t.Name) {
			ledgerTables = append(ledgerTables, t)
		} else {
			otherTables = append(otherTables, t)
		}
	}
	return ledgerTables, otherTables, err
}

// listSequences returns the sequences that the migrations up to version created, directly or for a column. An unused one has no value.
func listSequences(ctx context.Context, q db.Querier, version int64) ([]sequence, error) {
	ledgerNames, err := migrations.ListRelations(version)
	if err != nil {
		return nil, err
	}
	return db.QueryAll[sequence](ctx, q, `
		SELECT quote_ident(s.relname) AS name, last_value AS value
		FROM pg_class s JOIN pg_sequences ON schemaname = current_schema() AND sequencename = s.relname
		LEFT JOIN pg_depend ON objid = s.oid AND classid = 'pg_class'::regclass AND refclassid = classid AND deptype IN ('a', 'i')
		LEFT JOIN pg_class owner ON owner.oid = refobjid
		WHERE s.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema()) AND coalesce(owner.relname, s.relname) = ANY ($1)`, ledgerNames)
}

// prepareSession clears the timeouts that a database sets for calls, and fixes the text format of dates and floats.
// It takes no snapshot.
func prepareSession(ctx context.Context, tx pgx.Tx) error {
	sql := `SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL row_security = off;
		SET LOCAL datestyle = ISO; SET LOCAL intervalstyle = postgres; SET LOCAL extra_float_digits = 3`
	var serverMajor int
	if _, err := fmt.Sscanf(tx.Conn().PgConn().ParameterStatus("server_version"), "%d", &serverMajor); err == nil && serverMajor >= 17 {
		sql += `; SET LOCAL transaction_timeout = 0`
	}
	_, err := tx.Exec(ctx, sql)
	return err
}
