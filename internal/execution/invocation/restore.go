package invocation

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/platform/db"
	"toolgate/internal/policy"
)

const (
	causeRestored = "restored_from_backup"
	// setRestoredState makes a call Executing with no claim token and an expired lease.
	setRestoredState = `status = 'executing', claim_token = NULL, due_at = now() - interval '10 seconds'`
)

// MarkRestored prevents repeated effects after a restore: any call that was open in the backup may have run since.
//
// A call that awaits approval continues to wait, with possibly_run set. Every other open call gets setRestoredState,
// and its next step completes it as outcome_unknown. No retry can inherit an existing approval.
//
// A restore calls MarkRestored before it migrates, so the SQL may use only columns that every released schema has under the same name.
func MarkRestored(ctx context.Context, tx pgx.Tx) (unknownCount, awaitingCount int, err error) {
	decision := policy.Decision{Effect: policy.Allow, Allowed: true, ReasonCode: causeRestored,
		Explanation: "The call was admitted before the backup was taken, and may have been allowed afterwards."}
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET `+setRestoredState+`, decision = coalesce(decision, $1)
			WHERE ended_at IS NULL AND status <> 'awaiting_approval' RETURNING 1
		) SELECT count(*) FROM updated`, &decision).QueryRow(func(row pgx.Row) error { return row.Scan(&unknownCount) })
	batch.Queue(`
		WITH updated AS (
			UPDATE action_requests SET possibly_run = true
			WHERE id IN (SELECT action_request_id FROM invocations WHERE ended_at IS NULL AND status = 'awaiting_approval') RETURNING 1
		) SELECT count(*) FROM updated`).QueryRow(func(row pgx.Row) error { return row.Scan(&awaitingCount) })
	batch.Queue(`UPDATE invocations SET expires_at = ended_at WHERE no_effect AND expires_at > now()`)
	err = db.SendBatch(ctx, tx, batch)
	return unknownCount, awaitingCount, err
}

// ReinsertClaimedCalls runs after a database rollback. It inserts each call that this process is sending and whose row was lost,
// in the state that MarkRestored sets. The call then completes, and a duplicate with its key is not sent.
func (e *Executor) ReinsertClaimedCalls(ctx context.Context, q db.Querier) error {
	for _, claimed := range e.leases.listCalls() {
		isLost, err := db.QueryValue[bool](ctx, q, `SELECT NOT EXISTS (SELECT FROM invocations WHERE id = $1) AND EXISTS (SELECT FROM companies WHERE id = $2)`,
			claimed.ID, claimed.CompanyID)
		if err != nil {
			return err
		}
		if !isLost {
			continue
		}
		c := *claimed
		c.headers = nil                                                      // addGatewayHeaders may have added secrets
		c.ActionRequestID, c.ApprovalRequestedAt, c.ExpiresAt = "", nil, nil // the action request was lost too
		batch := &pgx.Batch{}
		batch.Queue(`UPDATE invocations SET dedup_active = false WHERE id = $1 AND dedup_active`, c.RetryOf)
		e.store.queueInsert(batch, &c)
		batch.Queue(`UPDATE invocations SET `+setRestoredState+`, decision = $2, send_count = $3 WHERE id = $1 AND status = 'pending'`, c.ID, c.Decision, c.SendCount)
		if err := db.SendBatch(ctx, q, batch); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) isRestored() bool { return c.Status == Executing && c.ClaimToken == "" }

func newRestoredResult() terminalResult {
	return newUnknownResult(causeRestored, "The database was restored from a backup, or lost commits in a failover, while the call was open.", nil)
}
