package invocation

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

const (
	// slowWriteThreshold bounds how long writeAndRecord holds a database connection while it writes to a slow client.
	slowWriteThreshold = 250 * time.Millisecond
	// lateCancellationWindow is how long after a response a cancellation is assumed to have been sent before the client received it.
	lateCancellationWindow = 10 * time.Second
)

// markReturnedSQL deactivates the dedup key, unless the call had no effect: then a retry must still find the call by it.
const markReturnedSQL = `UPDATE invocations SET result_returned_at = now(), dedup_active = dedup_active AND no_effect WHERE result_returned_at IS NULL AND `

// Outcome is an invocation whose state is included in a response.
type Outcome struct {
	*Invocation
	// RequestKey identifies a request that its client can cancel (see CancelRequest), and is otherwise nil.
	RequestKey []byte
	ReceivedAt time.Time // when that request arrived; an earlier cancellation was for another request with the same key
}

// needsReturnRecord reports whether returning the call's result changes how a later duplicate is handled.
func (inv *Invocation) needsReturnRecord() bool {
	return inv.Status.IsTerminal() && inv.DedupActive && inv.ResultReturnedAt == nil && (!inv.HasIdempotencyKey || inv.NoEffect)
}

// WriteResults calls write, which sends outcomes to the client, and records whether it succeeded. ctx is the request's context.
//
// The rows are updated before the write and committed after it. A duplicate that is sent immediately after the response therefore
// waits on the row lock, and becomes a new call. After a crash or a failed write the update is rolled back, so a duplicate
// gets the stored result and causes no second effect.
func (s *Submitter) WriteResults(ctx context.Context, outcomes []Outcome, write func() (delivered bool)) {
	outcomes = slices.DeleteFunc(slices.Clone(outcomes), func(o Outcome) bool { return !o.needsReturnRecord() })
	if len(outcomes) == 0 {
		write()
	} else if err := s.writeAndRecord(ctx, outcomes, write); err != nil {
		s.log.Warn("result returned, but result_returned_at not recorded", "invocation", outcomes[0].ID, "outcomes", len(outcomes), "error", err)
	}
}

func (s *Submitter) writeAndRecord(requestCtx context.Context, outcomes []Outcome, write func() (delivered bool)) error {
	ctx := context.WithoutCancel(requestCtx)
	tx, err := s.beginMarkReturned(ctx, outcomes)
	if err != nil {
		write()
		return err
	}
	rollbackTimer := time.AfterFunc(slowWriteThreshold, func() { _ = tx.Rollback(ctx) })
	// Sampled immediately before the write: afterwards, a client that has its response may disconnect too.
	connected := requestCtx.Err() == nil
	delivered := write() && connected
	switch txOpen := rollbackTimer.Stop(); {
	case txOpen && delivered:
		return tx.Commit(ctx)
	case txOpen:
		return tx.Rollback(ctx)
	case delivered:
		return db.SendBatch(ctx, s.pool, newMarkReturnedBatch(outcomes))
	}
	return nil
}

func (s *Submitter) beginMarkReturned(ctx context.Context, outcomes []Outcome) (pgx.Tx, error) {
	ctx, cancel := context.WithTimeout(ctx, detachedWriteTimeout)
	defer cancel()
	tx, err := s.pool.Begin(ctx)
	if err != nil {
		return nil, err
	}
	if err := db.SendBatch(ctx, tx, newMarkReturnedBatch(outcomes)); err != nil {
		_ = tx.Rollback(ctx)
		return nil, err
	}
	return tx, nil
}

// newMarkReturnedBatch marks each outcome as returned, unless its request has been cancelled.
func newMarkReturnedBatch(outcomes []Outcome) *pgx.Batch {
	batch := &pgx.Batch{}
	for _, o := range outcomes {
		if o.RequestKey == nil || o.Status == Cancelled { // a client that cancelled its call already knows the outcome
			batch.Queue(markReturnedSQL+`id = $1`, o.ID)
			continue
		}
		batch.Queue(`
			WITH responded AS (
				INSERT INTO mcp_request_events AS e (request_key, invocation_id) VALUES ($2, $1)
				ON CONFLICT (request_key) DO UPDATE SET invocation_id = $1, recorded_at = clock_timestamp()
				WHERE e.invocation_id IS NOT NULL OR e.recorded_at < statement_timestamp() - $3::interval RETURNING invocation_id
			) `+markReturnedSQL+`id = (SELECT invocation_id FROM responded)`, o.ID, o.RequestKey, time.Since(o.ReceivedAt))
	}
	return batch
}

// CancelRequest records that a client will ignore the response to a request, so the outcome in it counts as not returned.
// The response may be written by any process, later or up to lateCancellationWindow earlier.
func (s *Submitter) CancelRequest(ctx context.Context, requestKey []byte) error {
	batch := &pgx.Batch{}
	// The first statement waits for a concurrent WriteResults, and locks the row.
	batch.Queue(`
		INSERT INTO mcp_request_events AS e (request_key) VALUES ($1)
		ON CONFLICT (request_key) DO UPDATE SET recorded_at = e.recorded_at`, requestKey)
	batch.Queue(`
		UPDATE invocations i SET result_returned_at = NULL, dedup_active = true
		WHERE id = (SELECT invocation_id FROM mcp_request_events WHERE request_key = $1 AND recorded_at > now() - $2::interval)
			AND NOT EXISTS (SELECT FROM invocations WHERE dedup_key = i.dedup_key AND dedup_active AND id <> i.id)
			AND NOT EXISTS (SELECT FROM invocations WHERE retry_of = i.id)`, requestKey, lateCancellationWindow)
	batch.Queue(`UPDATE mcp_request_events SET invocation_id = NULL, recorded_at = clock_timestamp() WHERE request_key = $1`, requestKey)
	if err := db.SendBatch(ctx, s.pool, batch); !db.IsConstraintViolation(err, "invocations_by_dedup_key") { // a duplicate was admitted first
		return err
	}
	return nil
}

// IsRequestCancelled reports whether CancelRequest has been called for a request since it arrived at receivedAt.
func (s *Submitter) IsRequestCancelled(ctx context.Context, requestKey []byte, receivedAt time.Time) (bool, error) {
	return db.QueryValue[bool](ctx, s.pool, `
		SELECT EXISTS (SELECT FROM mcp_request_events WHERE request_key = $1 AND invocation_id IS NULL AND recorded_at >= statement_timestamp() - $2::interval)`,
		requestKey, time.Since(receivedAt))
}

// FindByActionRequest returns the invocation of an action request: the latest one, if a retry inherited the approval.
func (s *Submitter) FindByActionRequest(ctx context.Context, companyID, requestID ids.UUID) (*Invocation, error) {
	const condition = `i.id = (SELECT invocation_id FROM action_requests WHERE id = $2)`
	// FOR SHARE waits for a concurrent WriteResults, which commits only after the client has the result.
	if _, err := s.pool.Exec(ctx, `SELECT FROM invocations i WHERE i.company_id = $1 AND `+condition+` FOR SHARE`, companyID, requestID); err != nil {
		return nil, err
	}
	inv, err := s.store.findWhere(ctx, condition, companyID, requestID)
	if apierror.IsNotFound(err) {
		return nil, apierror.NotFound("Action request")
	}
	return inv, err
}
