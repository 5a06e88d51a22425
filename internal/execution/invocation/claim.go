package invocation

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// claimCall commits the exclusive right to send c. It can replace a claim whose lease has expired.
func (s *Store) claimCall(ctx context.Context, c *call, auth authorizationResult) error {
	next := c.withAllowDecision(auth)
	next.Status, next.ClaimToken, next.SendCount = Executing, ids.New(), c.SendCount+1
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET status = 'executing', claim_token = $4, due_at = clock_timestamp() + $5, send_count = send_count + 1,
				sent_hash = coalesce(nullif(edited_hash, ''), arguments_hash), started_at = coalesce(started_at, now()), decision = $6, decided_at = coalesce(decided_at, now()),
				target_fingerprint = $7, identity_owner_id = $8, action_request_id = $9, approval_requested_at = $10, expires_at = $11
			WHERE `+casPredicate+` AND (status <> 'executing' OR due_at <= clock_timestamp()) RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`,
		c.ID, string(c.Status), c.ClaimToken, next.ClaimToken, c.getLeaseDuration(), next.Decision,
		next.TargetFingerprint, next.IdentityOwnerID, next.ActionRequestID, next.ApprovalRequestedAt, next.ExpiresAt)
	s.queueClaimLabels(batch, next, auth.tool)
	queueAuthorizationUse(batch, c, auth)
	audit.QueueEvent(batch, c.GetCaller(), next.newAuditEvent("call_allowed", audit.Allowed, auth.ReasonCode, s.buildDecisionDetails(c, auth.Decision)))
	auth.account.QueueLastUsedUpdate(batch)
	if err := ctx.Err(); err != nil {
		return err
	}

	// A committed claim that is never sent completes as outcome_unknown. So the commit is not cancellable,
	// and confirmClaim resolves an ambiguous commit.
	ctx = context.WithoutCancel(ctx)
	err := s.commitTransition(ctx, c, next, auth.Limits, batch)
	if _, limited := errors.AsType[*rateLimitError](err); err != nil && !limited && !db.IsNotCommitted(err) && s.confirmClaim(ctx, next) {
		s.publishTransition(c, next)
		return nil
	}
	return err
}

// confirmClaim reports whether an ambiguous claim was committed and is still current. If so, it renews the lease.
func (s *Store) confirmClaim(ctx context.Context, claimed *Invocation) bool {
	ctx, cancel := context.WithTimeout(ctx, leaseDuration)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
		if isHeld, err := s.setLease(ctx, claimed, claimed.getLeaseDuration()); err == nil {
			return isHeld
		}
	}
	return false
}

func (s *Store) setLease(ctx context.Context, claimed *Invocation, remaining time.Duration) (isHeld bool, err error) {
	tag, err := s.pool.Exec(ctx, `UPDATE invocations SET due_at = now() + $4 WHERE `+casPredicate, claimed.ID, string(Executing), claimed.ClaimToken, remaining)
	return tag.RowsAffected() == 1, err
}

// abandonClaim shortens this process's lease to 1 s, so that the next step can resend to a provider that deduplicates.
func (s *Store) abandonClaim(ctx context.Context, c *call) error {
	c.dueIn = time.Second
	_, err := s.setLease(ctx, &c.Invocation, c.dueIn)
	return err
}
