package cli

import (
	"context"
	"maps"
	"time"

	"toolgate/internal/platform/retry"
)

const (
	pollInterval = 500 * time.Millisecond
	// maxCommitLag is the longest expected delay between the commit of a row and the commit of a row that sorts before it.
	maxCommitLag = 10 * time.Second
)

// pollUntil calls check every pollInterval until it reports done, it fails or ctx is done.
// It retries while the server is unavailable, so that a command survives a server restart.
func pollUntil(ctx context.Context, env *Env, check func() (done bool, err error)) error {
	for wasUnavailable := false; ; {
		done, err := check()
		isUnavailable := getExitCode(err) == exitUnavailable
		switch {
		case isUnavailable && !wasUnavailable:
			env.Term.Err.Printf("The server is unavailable; retrying: %v\n", err)
		case !isUnavailable && (done || err != nil):
			return err
		case !isUnavailable && wasUnavailable:
			env.Term.Err.Printf("Reconnected to the server.\n")
		}
		wasUnavailable = isUnavailable
		if !retry.Sleep(ctx, pollInterval) {
			return ctx.Err()
		}
	}
}

// rowTracker deduplicates the rows of an append-only list across polls. Rows can commit out of order,
// so each poll rereads the rows after a watermark that lags the newest row by maxCommitLag.
type rowTracker struct {
	watermark string // rows with a sort key up to this one are ignored
	seen      map[string]seenRow
}

type seenRow struct {
	sortKey string
	seenAt  time.Time
}

// addRow records a row, and reports whether it is new. sortKey must sort in the order of the list.
func (t *rowTracker) addRow(id, sortKey string, now time.Time) bool {
	if _, seen := t.seen[id]; seen || sortKey <= t.watermark {
		return false
	}
	if t.seen == nil {
		t.seen = map[string]seenRow{}
	}
	t.seen[id] = seenRow{sortKey, now}
	return true
}

// advanceWatermark must be called only after a successful poll, with the time at which that poll started.
func (t *rowTracker) advanceWatermark(startedAt time.Time) {
	for _, row := range t.seen {
		if startedAt.Sub(row.seenAt) > maxCommitLag {
			t.watermark = max(t.watermark, row.sortKey)
		}
	}
	maps.DeleteFunc(t.seen, func(_ string, row seenRow) bool { return row.sortKey <= t.watermark })
}
