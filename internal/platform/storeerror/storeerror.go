// Package storeerror converts PostgreSQL errors to caller-visible errors, so that the api packages need no database import.
package storeerror

import (
	"context"
	"errors"
	"io"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/limits"
)

// ErrUnavailable is the result of Classify for a database outage or timeout.
var ErrUnavailable = apierror.New(apierror.KindUnavailable, "service_unavailable", "The database is unavailable. Retry shortly.").WithRetryAfter(time.Second)

// Classify returns the caller-visible error for an outage, a full disk, invalid text or a canceled request. It returns nil for any other err.
func Classify(err error) *apierror.Error {
	switch {
	case errors.Is(err, limits.ErrCircuitOpen):
		return ErrUnavailable
	case diskspace.IsFullError(err):
		return diskspace.ErrFull
	case db.IsInvalidText(err):
		return apierror.BadRequest("Text must be UTF-8, without NUL characters")
	case errors.Is(err, context.Canceled):
		return apierror.New(apierror.KindCanceled, "request_cancelled", "The request was cancelled")
	case db.IsUnavailable(err), errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, context.DeadlineExceeded):
		return ErrUnavailable
	default:
		return nil
	}
}
