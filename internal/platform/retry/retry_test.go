package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"testing"
	"testing/synctest"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/retry"
	"toolgate/internal/platform/vault"
)

func TestRunClassifiesErrors(t *testing.T) {
	newPgError := func(severity, code string) error { return &pgconn.PgError{SeverityUnlocalized: severity, Code: code} }
	errExpected := errors.New("expected")
	for name, tc := range map[string]struct {
		err          error
		attemptCount int
		permanent    bool
	}{
		"success":              {nil, 1, false},
		"expected error":       {errExpected, 1, false},
		"shutdown":             {newPgError("FATAL", "57P01"), 1, false},
		"disk full":            {newPgError("ERROR", "53100"), 1, false},
		"read-only database":   {newPgError("ERROR", "25006"), 1, false},
		"deadlock":             {newPgError("ERROR", "40P01"), 1, false},
		"statement timeout":    {newPgError("ERROR", "57014"), 1, false},
		"connection reset":     {&net.OpError{Op: "read", Err: errors.New("reset")}, 1, false},
		"connection closed":    {fmt.Errorf("receive: %w", io.ErrUnexpectedEOF), 1, false},
		"deadline":             {context.DeadlineExceeded, 1, false},
		"corrupt value":        {fmt.Errorf("unseal: %w", vault.ErrUnreadable), 1, true},
		"constraint violation": {newPgError("ERROR", "23514"), 5, true},
		"corrupt page":         {newPgError("ERROR", "XX001"), 5, true},
		"unclassified error":   {errors.New("defect"), 5, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			attemptCount := 0
			isExpected := func(err error) bool { return errors.Is(err, errExpected) }
			err := retry.Run(t.Context(), slog.New(slog.DiscardHandler), "invocation", isExpected, func() error {
				attemptCount++
				return tc.err
			})
			assert.ErrorIs(t, err, tc.err, name)
			assert.Equal(t, tc.permanent, retry.IsPermanent(err), name)
			assert.Equal(t, tc.attemptCount, attemptCount, name)
		})
	}
}
