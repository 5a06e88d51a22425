// Package retry separates the errors that Temporal should retry without limit from those that no retry will fix.
package retry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/telemetry"
	"toolgate/internal/platform/vault"
)

// An error that is neither transient nor known to be permanent gets maxAttempts attempts, with a delay that doubles from initialDelay.
const (
	maxAttempts  = 5
	initialDelay = 200 * time.Millisecond
)

// transientStates are the SQLSTATE prefixes, beyond those of db.IsUnavailable, that describe the database and not the statement:
// a read-only or timed-out transaction, a deadlock, a lock timeout, a canceled query, an I/O error.
var transientStates = []string{"25006", "25P03", "25P04", "40", "55P03", "57", "58"}

// PermanentError wraps an error that a retry would repeat.
type PermanentError struct{ Cause error }

func (e *PermanentError) Error() string { return e.Cause.Error() }
func (e *PermanentError) Unwrap() error { return e.Cause }

// IsPermanent reports whether err wraps a *PermanentError.
func IsPermanent(err error) bool {
	_, permanent := errors.AsType[*PermanentError](err)
	return permanent
}

// IsTransient reports whether err is caused by an outage, contention or a timeout.
func IsTransient(err error) bool {
	_, isConnectError := errors.AsType[*pgconn.ConnectError](err)
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok && !isConnectError {
		return db.IsUnavailable(err) || pgErr.SeverityUnlocalized != "ERROR" ||
			slices.ContainsFunc(transientStates, func(prefix string) bool { return strings.HasPrefix(pgErr.Code, prefix) })
	}
	return db.IsUnavailable(err) || pgconn.Timeout(err) || slices.ContainsFunc(
		[]error{context.Canceled, context.DeadlineExceeded, io.EOF, io.ErrUnexpectedEOF, limits.ErrCircuitOpen},
		func(target error) bool { return errors.Is(err, target) })
}

// Classify wraps err in a *PermanentError, unless it is nil or transient or ctx is done.
func Classify(ctx context.Context, err error) error {
	if err == nil || ctx.Err() != nil || IsTransient(err) {
		return err
	}
	return &PermanentError{err}
}

// Run calls attempt until it succeeds, fails with a transient error, or has failed permanently. A panic counts as an error.
// It logs the error that it returns. A permanent one is a *PermanentError, and is counted in a metric under operation.
// An error that isExpected accepts is returned unchanged and not logged. isExpected may be nil.
func Run(ctx context.Context, log *slog.Logger, operation string, isExpected func(error) bool, attempt func() error) error {
	for attemptCount := 1; ; attemptCount++ {
		err := callWithRecover(attempt)
		if err == nil || isExpected != nil && isExpected(err) {
			return err
		}
		if err = Classify(ctx, err); !IsPermanent(err) {
			if ctx.Err() == nil {
				log.Warn("transient error", "operation", operation, "error", err)
			}
			return err
		}
		if attemptCount == maxAttempts || errors.Is(err, vault.ErrUnreadable) {
			log.Error("permanent error", "operation", operation, "error", err)
			telemetry.CountPermanentError(operation)
			return err
		}
		if !Sleep(ctx, initialDelay<<(attemptCount-1)) {
			return ctx.Err()
		}
	}
}

// Sleep returns true after duration, or false as soon as ctx is canceled.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}

func callWithRecover(attempt func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return attempt()
}
