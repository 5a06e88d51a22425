// Package usage enforces the limits on the rows that a caller or a company may have in the database.
//
// Each limit has a counter in usage_counters, which changes in the transaction that adds or releases an item.
// A limit therefore applies across replicas, and a check reads two rows regardless of the backlog.
package usage

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
)

const (
	// RetryAfter is the Retry-After value of every limit error.
	RetryAfter = 30 * time.Second
	// limitExceededState is the SQLSTATE of raise_limit_exceeded.
	limitExceededState = "TG429"
)

// The reason codes of a call that exceeds a limit on waiting calls.
const (
	CodeWaitingCalls = "too_many_waiting_calls"
	CodeWaitingBytes = "too_many_waiting_bytes"
)

// Limit bounds one resource. A bound of zero means unlimited.
type Limit struct {
	resource     string // its name in usage_counters
	description  string // of its items, in the plural
	code, flag   string // of its bound on items
	items, bytes limits.UsageBound
}

// NewWaitingCallLimit limits the calls that await an approval or a runtime.
func NewWaitingCallLimit(l limits.Limits) Limit {
	return Limit{"waiting_calls", "calls that await an approval or a runtime", CodeWaitingCalls, "--max-waiting-calls", l.WaitingCalls, l.WaitingBytes}
}

// NewOpenRunLimit limits the runs that have not finished.
func NewOpenRunLimit(l limits.Limits) Limit {
	return Limit{"open_runs", "open runs", "too_many_open_runs", "--max-open-runs", l.OpenRuns, limits.UsageBound{}}
}

// NewConversationLimit limits the conversations that have not expired.
func NewConversationLimit(l limits.Limits) Limit {
	return Limit{"conversations", "conversations", "too_many_conversations", "--max-conversations", l.Conversations, limits.UsageBound{}}
}

// NewMessageLimit limits the messages that their agent has not acknowledged.
func NewMessageLimit(l limits.Limits) Limit {
	return Limit{"messages", "unacknowledged messages", "too_many_deliveries", "--max-deliveries", l.Deliveries, l.WaitingBytes}
}

// NewWebhookRetryLimit limits the results whose webhook push is being retried.
func NewWebhookRetryLimit(l limits.Limits) Limit {
	return Limit{"webhook_retries", "results that a webhook has failed to accept", "too_many_deliveries", "--max-deliveries", l.Deliveries, limits.UsageBound{}}
}

// Owner identifies the company and the caller whose counters include an item.
type Owner struct{ CompanyID, CallerID ids.UUID }

// selectViolation returns a row such as "caller items" if adding $4 items and $5 bytes would exceed a bound.
// The first item is exempt from the bound on bytes.
const selectViolation = `
	SELECT scope || CASE WHEN item_count + $4 > max_items THEN ' items' ELSE ' bytes' END AS violation
	FROM (VALUES ('caller', $3::uuid, nullif($6::bigint, 0), nullif($7::bigint, 0)),
		('company', $1::uuid, nullif($8::bigint, 0), nullif($9::bigint, 0))) AS bounds (scope, id, max_items, max_bytes)
	JOIN usage_counters ON company_id = $1 AND resource = $2 AND caller_id = id AND caller_id IN ($1, $3)
	WHERE item_count + $4 > max_items OR item_count + $4 > 1 AND byte_count + $5 > max_bytes`

func (l Limit) buildQueryArguments(owner Owner, addedItems, addedBytes int) []any {
	return []any{
		owner.CompanyID, l.resource, owner.CallerID, addedItems, addedBytes,
		l.items.PerCaller, l.bytes.PerCaller, l.items.PerCompany, l.bytes.PerCompany,
	}
}

// CheckCapacity returns a rate-limit error if one more item of byteCount bytes would exceed the limit. It takes no lock, so the result is advisory.
func (l Limit) CheckCapacity(ctx context.Context, q db.Querier, owner Owner, byteCount int) error {
	return l.checkBounds(ctx, q, owner, 1, byteCount)
}

func (l Limit) checkBounds(ctx context.Context, q db.Querier, owner Owner, addedItems, addedBytes int) error {
	violations, err := db.QueryValues[string](ctx, q, selectViolation, l.buildQueryArguments(owner, addedItems, addedBytes)...)
	if err != nil || len(violations) == 0 {
		return err
	}
	return l.newError(violations[0])
}

// QueueCheck makes batch fail with a rate-limit error if, after its earlier statements, addedItems more items would exceed the limit.
func (l Limit) QueueCheck(batch *pgx.Batch, owner Owner, addedItems int) {
	query := batch.Queue(`SELECT raise_limit_exceeded(violation) FROM (`+selectViolation+`) violations`, l.buildQueryArguments(owner, addedItems, 0)...)
	query.Fn = func(results pgx.BatchResults) error {
		_, err := results.Exec()
		if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && pgErr.Code == limitExceededState {
			return fmt.Errorf("%w: %w", l.newError(pgErr.Detail), err) // db.IsNotCommitted needs the PgError
		}
		return err
	}
}

// Add counts an item that tx inserts, or returns a rate-limit error, after which tx must be rolled back. A trigger releases the item.
func (l Limit) Add(ctx context.Context, tx pgx.Tx, owner Owner, byteCount int) error {
	if _, err := tx.Exec(ctx, `SELECT add_usage($1, $2, $3, 1, $4)`, owner.CompanyID, l.resource, owner.CallerID, byteCount); err != nil {
		return err
	}
	return l.checkBounds(ctx, tx, owner, 0, 0)
}

func (l Limit) newError(violation string) *apierror.Error {
	scope, unit, _ := strings.Cut(violation, " ")
	bound, code, flag, description := l.items, l.code, l.flag, l.description
	if unit == "bytes" {
		bound, code, flag, description = l.bytes, CodeWaitingBytes, "--max-waiting-bytes", "bytes in "+description
	}
	maximum := bound.PerCompany
	if scope == "caller" {
		maximum, flag = bound.PerCaller, flag+"-per-caller"
	}
	return apierror.New(apierror.KindRateLimited, code, "This %s has reached its limit of %d %s (%s)", scope, maximum, description, flag).WithRetryAfter(RetryAfter)
}
