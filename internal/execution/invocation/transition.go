package invocation

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// casPredicate is the compare-and-set condition on the state that a step read. Each transition is one batch, and so one commit and
// one round trip. If its UPDATE matches no row, assert_rows_affected aborts the whole batch, including the audit event (db.IsCASConflict).
const casPredicate = `id = $1 AND status = $2 AND claim_token IS NOT DISTINCT FROM $3`

const (
	// configVersionConstraint is named by the error of assert_authorization_current for an outdated decision.
	configVersionConstraint = "config_version_current"
	// After this many decisions of one step became outdated, configuration changes are delayed so that the step can commit.
	maxOutdatedDecisions = 2
	configLockTimeout    = 2 * time.Second
	configLockDuration   = 100 * time.Millisecond
)

// withAllowDecision is withDecision for an allowed call.
func (c *call) withAllowDecision(auth authorizationResult) *Invocation {
	next := c.withDecision(auth)
	if !auth.approved {
		next.ActionRequestID, next.ApprovalRequestedAt, next.ExpiresAt = "", nil, nil // discard an inherited approval that does not apply
	}
	return next
}

// queueAuthorizationUse records the use of the inherited approval or the trust rule that allows a call.
func queueAuthorizationUse(batch *pgx.Batch, c *call, auth authorizationResult) {
	if auth.approved && c.Status == Pending {
		batch.Queue(`UPDATE action_requests SET invocation_id = $2, updated_at = now() WHERE id = $1`, c.ActionRequestID, c.ID)
	}
	if auth.TrustRuleID != "" {
		rules.QueueTrustHit(batch, c.CompanyID, auth.TrustRuleID)
	}
}

// withDecision returns a copy of the invocation with auth applied. It never replaces the first Decision, which Submit has returned.
func (c *call) withDecision(auth authorizationResult) *Invocation {
	next := new(c.Invocation)
	next.TargetFingerprint, next.IdentityOwnerID = auth.targetFingerprint, auth.account.OwnerID
	if next.Decision == nil {
		next.Decision = &auth.Decision
	}
	return next
}

// commitTransition adds the limit and authorization checks to batch, commits it, and publishes next. It consumes one unit of each of limits.
func (s *Store) commitTransition(ctx context.Context, c *call, next *Invocation, limits []policy.Limit, batch *pgx.Batch) (err error) {
	// Checking first prevents a caller that is over its limit from aborting the group commit.
	if err := toRateLimitError(rules.PeekRateLimits(ctx, s.pool, limits)); err != nil {
		return err
	}
	if err := s.limitWaitingCalls(ctx, c, next.Status, batch); err != nil {
		return err
	}
	c.queueShadows(batch, next)
	rules.QueueConsumeRateLimits(batch, limits)
	c.queueBudgetReservation(batch)
	c.queueAuthorizationCheck(batch)
	if c.txHook != nil {
		err = c.txHook(func(tx pgx.Tx) error { return db.SendBatch(ctx, tx, batch) })
	} else {
		err = s.commits.SendBatch(ctx, batch)
	}
	if err == nil {
		s.publishTransition(c, next)
	}
	return err
}

func (s *Store) publishTransition(c *call, next *Invocation) {
	c.Invocation = *next
	s.hub.Publish(c.ID, next)
	c.queuedNotifications.Signal(s.workflows, s.log)
	c.queuedNotifications = nil
	if c.ActionRequestID != "" {
		s.hub.Publish(GetApprovalsKey(c.CompanyID), nil)
	}
}

// GetApprovalsKey returns the pubsub key that is published at each transition of a company's call that has an action request.
func GetApprovalsKey(companyID ids.UUID) string { return "approvals/" + string(companyID) }

// rateLimitError reports that a transition was not committed because a rate limit is exhausted.
type rateLimitError struct{ state *policy.RateLimitState }

func (*rateLimitError) Error() string { return "rate limit reached" }

func toRateLimitError(state *policy.RateLimitState, err error) error {
	if err == nil && state != nil {
		return &rateLimitError{state}
	}
	return err
}

// queueShadows counts the call for the policies in shadow mode, if this is the transition that first decides it.
func (c *call) queueShadows(batch *pgx.Batch, next *Invocation) {
	if c.Status == Pending && next.Decision != nil {
		rules.QueueShadowCounts(batch, c.ID, next.Decision.Shadows)
	}
}

// listDifferingShadows returns the results of the shadow-mode policies that would have changed the decision.
func listDifferingShadows(d policy.Decision) []policy.ShadowResult {
	return slices.DeleteFunc(slices.Clone(d.Shadows), func(s policy.ShadowResult) bool { return !s.ChangesDecision() })
}

func (s *Store) runTransition(ctx context.Context, id string, withArguments bool, transition func(*call) error) (ActivityResult, error) {
	for outdatedCount := 0; ; {
		c, err := s.takeOrLoadCall(ctx, id, withArguments)
		if err == nil {
			err = transition(c)
		}
		if err == nil {
			return c.getActivityResult(), nil
		} else if !db.IsCASConflict(err) {
			return ActivityResult{}, err
		}
		if db.IsConstraintViolation(err, configVersionConstraint) {
			if outdatedCount++; outdatedCount >= maxOutdatedDecisions {
				s.delayConfigChanges(c.CompanyID)
			}
		}
	}
}

// cacheAdmitted passes c from Submit to its first step, which nearly always runs in this process. That saves one read.
// The cached call authorizes nothing: the step's compare-and-set still requires the row to be pending.
func (s *Store) cacheAdmitted(c *call) (evict func()) {
	s.admitted.Store(c.ID, c)
	return func() { s.admitted.Delete(c.ID) }
}

func (s *Store) takeOrLoadCall(ctx context.Context, id string, withArguments bool) (*call, error) {
	if cached, ok := s.admitted.LoadAndDelete(id); ok {
		return cached.(*call), nil
	}
	return s.loadCall(ctx, id, withArguments)
}

// commitUnclaimed commits the decision on an allowed call that cannot be claimed yet.
func (s *Store) commitUnclaimed(ctx context.Context, c *call, auth authorizationResult, status Status, dueIn time.Duration) error {
	next := c.withAllowDecision(auth)
	next.Status = status
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET status = $4, due_at = clock_timestamp() + $5, decision = $6, decided_at = coalesce(decided_at, now()),
				target_fingerprint = $7, identity_owner_id = $8, action_request_id = $9, approval_requested_at = $10, expires_at = $11
			WHERE `+casPredicate+` RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`,
		c.ID, string(c.Status), c.ClaimToken, string(status), dueIn, next.Decision,
		next.TargetFingerprint, next.IdentityOwnerID, next.ActionRequestID, next.ApprovalRequestedAt, next.ExpiresAt)
	queueAuthorizationUse(batch, c, auth)
	if status == Deferred {
		audit.QueueEvent(batch, c.GetCaller(), next.newAuditEvent("call_deferred", audit.Waiting, auth.ReasonCode, s.buildDecisionDetails(c, auth.Decision)))
	}
	c.dueIn = dueIn
	return s.commitTransition(ctx, c, next, auth.Limits, batch)
}

// queueAuthorizationCheck aborts the batch with a CAS conflict if the call's token has been revoked, or the configuration has changed
// since authorizeCall. It must come last: it takes a lock that a configuration change requests while it holds row locks.
func (c *call) queueAuthorizationCheck(batch *pgx.Batch) {
	if c.authorizedVersion != 0 {
		batch.Queue(`SELECT assert_authorization_current($1, $2, $3, $4, $5)`, c.CompanyID, c.authorizedVersion, c.TokenID, c.RootID, c.EntryPoint != EntryPointTest)
	}
}

// delayConfigChanges blocks the company's configuration changes until the current snapshot is loaded, and for configLockDuration after that.
// Without it, changes that arrive faster than a snapshot loads would prevent every claim. After an error the step still tries again.
func (s *Store) delayConfigChanges(companyID ids.UUID) {
	_, err, _ := s.configLocks.Do(string(companyID), func() (any, error) {
		ctx, cancel := context.WithTimeout(context.Background(), configLockTimeout)
		defer cancel()
		tx, err := s.pool.Begin(ctx)
		if err != nil {
			return nil, err
		}
		actor := access.NewSystemActor(companyID)
		if actor.ConfigVersion, err = db.QueryValue[int64](ctx, tx, `SELECT config_version FROM companies WHERE id = $1 FOR SHARE`, companyID); err == nil {
			_, err = s.snapshots.Get(ctx, actor)
		}
		time.AfterFunc(configLockDuration, func() { _ = tx.Rollback(context.Background()) })
		return nil, err
	})
	if err != nil {
		s.log.Warn("configuration changes not delayed", "company", companyID, "error", err)
	}
}
