package invocation

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/retry"
)

// A claim expires leaseDuration after its last renewal. Only then may another run complete the call.
const (
	leaseDuration        = 15 * time.Second
	leaseRenewalInterval = 3 * time.Second
	// leaseGracePeriod lets a running process renew a lease that expired while the database accepted no writes.
	leaseGracePeriod = leaseRenewalInterval + time.Second
)

// leaseSet contains the claims of this process.
type leaseSet struct {
	mu     sync.Mutex
	claims map[ids.UUID]*call // by claim token; each is a copy from the time of the claim
}

func (l *leaseSet) addClaim(c *call) (release func()) {
	token := c.ClaimToken
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.claims == nil {
		l.claims = map[ids.UUID]*call{}
	}
	l.claims[token] = new(*c)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.claims, token)
	}
}

func (l *leaseSet) hasClaim(token ids.UUID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claims[token] != nil
}

// completeExpiredClaim completes a call as outcome_unknown. It first extends the lease once, which proves that the database accepts writes,
// so a running process that has the upstream's response gets leaseGracePeriod to renew the lease or commit that response.
func (e *Executor) completeExpiredClaim(ctx context.Context, c *call) error {
	if c.leaseExtended && !e.leases.hasClaim(c.ClaimToken) {
		return e.store.completeCall(ctx, c, newUnknownResult("claim_lapsed", "Toolgate was interrupted while it was sending the call.", nil).requireOverdue())
	}
	_, err := e.pool.Exec(ctx, `UPDATE invocations SET due_at = greatest(due_at, now() + $4) WHERE `+casPredicate, c.ID, string(Executing), c.ClaimToken, leaseGracePeriod)
	c.leaseExtended, c.dueIn = err == nil, leaseGracePeriod
	return err
}

func (l *leaseSet) listClaims() (tokens []ids.UUID, invocationIDs []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for token, c := range l.claims {
		tokens, invocationIDs = append(tokens, token), append(invocationIDs, c.ID)
	}
	return tokens, invocationIDs
}

func (l *leaseSet) listCalls() []*call {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.claims))
}

// RenewLeases renews all of this process's leases with one statement every leaseRenewalInterval, until ctx is done.
func (e *Executor) RenewLeases(ctx context.Context) {
	for tick := time.Tick(leaseRenewalInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if tokens, invocationIDs := e.leases.listClaims(); len(tokens) > 0 {
			e.renewLeaseBatch(ctx, tokens, invocationIDs)
		}
	}
}

func (e *Executor) renewLeaseBatch(ctx context.Context, tokens []ids.UUID, invocationIDs []string) {
	ctx, cancel := context.WithTimeout(ctx, leaseDuration)
	defer cancel()
	_, err := e.pool.Exec(ctx, `
		UPDATE invocations SET due_at = now() + $3 WHERE id IN (
			SELECT id FROM invocations WHERE id = ANY($2) AND claim_token = ANY($1) AND status = 'executing' FOR UPDATE SKIP LOCKED)`,
		tokens, invocationIDs, leaseDuration)
	if err != nil && !errors.Is(err, context.Canceled) {
		e.log.Warn("leases not renewed", "claims", len(tokens), "error", err)
	}
}

// Drain waits until this process has no claim and its subscription relays have released their leases, or ctx is done.
func (e *Executor) Drain(ctx context.Context) {
	for ctx.Err() == nil && (len(e.leases.listCalls()) > 0 || e.relayCount.Load() > 0) {
		retry.Sleep(ctx, 20*time.Millisecond)
	}
}
