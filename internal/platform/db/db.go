// Package db opens the ledger's connection pool, and reads rows into structs by column name.
package db

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// Querier is a pool or a transaction.
type Querier interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
	SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults
}

// QueryOne returns the query's first row, or a not-found error for resourceName. Each column needs a field in T.
func QueryOne[T any](ctx context.Context, q Querier, resourceName, sql string, args ...any) (T, error) {
	rows, _ := q.Query(ctx, sql, args...) // rows.Err returns the error
	row, err := pgx.CollectOneRow(rows, pgx.RowToStructByNameLax[T])
	if errors.Is(err, pgx.ErrNoRows) {
		return row, apierror.NotFound(resourceName)
	}
	return row, err
}

// QueryAll returns the query's rows. Each column needs a field in T.
func QueryAll[T any](ctx context.Context, q Querier, sql string, args ...any) ([]T, error) {
	rows, _ := q.Query(ctx, sql, args...)
	return pgx.CollectRows(rows, pgx.RowToStructByNameLax[T])
}

// QueryValue returns the single column of the query's first row.
func QueryValue[T any](ctx context.Context, q Querier, sql string, args ...any) (T, error) {
	var value T
	err := q.QueryRow(ctx, sql, args...).Scan(&value)
	return value, err
}

// QueryValues returns the single column of each of the query's rows.
func QueryValues[T any](ctx context.Context, q Querier, sql string, args ...any) ([]T, error) {
	rows, _ := q.Query(ctx, sql, args...)
	return pgx.CollectRows(rows, pgx.RowTo[T])
}

// SendBatch executes batch in one round trip. Outside a transaction, the batch is an implicit transaction.
func SendBatch(ctx context.Context, q Querier, batch *pgx.Batch) error {
	return q.SendBatch(ctx, batch).Close()
}

// IsConstraintViolation reports whether err is a violation of the named constraint or unique index.
func IsConstraintViolation(err error, constraint string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.ConstraintName == constraint
}

// IsCASConflict reports whether the SQL function assert_rows_affected aborted the batch.
func IsCASConflict(err error) bool { return GetSQLState(err) == "TG001" }

// IsUndefinedTable reports whether a query referenced a table that does not exist.
func IsUndefinedTable(err error) bool { return GetSQLState(err) == "42P01" }

// IsInvalidText reports whether PostgreSQL rejected a text value that contains NUL or invalid UTF-8.
func IsInvalidText(err error) bool { return GetSQLState(err) == "22021" || GetSQLState(err) == "22P05" }

// IsUnavailable reports whether err means that the database is down, unreachable or read-only.
func IsUnavailable(err error) bool {
	state := GetSQLState(err)
	_, isConnectError := errors.AsType[*pgconn.ConnectError](err)
	_, isNetworkError := errors.AsType[*net.OpError](err)
	return isConnectError || isNetworkError || errors.Is(err, pgconn.ErrConnClosed) || errors.Is(err, errConnectionSetup) || state == readOnlyState ||
		strings.HasPrefix(state, "57P") || strings.HasPrefix(state, "08") || strings.HasPrefix(state, "53")
}

// IsNotCommitted reports whether a failed statement certainly had no effect.
func IsNotCommitted(err error) bool {
	pgErr, isServerError := errors.AsType[*pgconn.PgError](err)
	_, isConnectError := errors.AsType[*pgconn.ConnectError](err)
	_, isPreprocessingError := errors.AsType[pgx.ErrPreprocessingBatch](err)
	return isConnectError || isPreprocessingError || errors.Is(err, errConnectionSetup) || pgconn.SafeToRetry(err) || isServerError && pgErr.SeverityUnlocalized == "ERROR"
}

// GetSQLState returns the SQLSTATE code of the PostgreSQL error that err wraps, or "" if there is none.
func GetSQLState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// FindUnusedName returns base or, if that is in use, base with separator and the lowest unused number from 2.
// query must select the names in use in the company $1.
func FindUnusedName(ctx context.Context, q Querier, companyID ids.UUID, base, separator, query string) (string, error) {
	usedNames, err := QueryValues[string](ctx, q, `SELECT name FROM (`+query+`) used_names (name) WHERE starts_with(name, $2)`, companyID, base)
	name := base
	for suffix := 2; slices.Contains(usedNames, name); suffix++ {
		name = fmt.Sprintf("%s%s%d", base, separator, suffix)
	}
	return name, err
}
