package invocation

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
)

const (
	// RevocationsKey is published by the SQL trigger notify_revocation when any caller loses access, and by the reconciler.
	RevocationsKey = "revocations"
	// CallerRevokedSQL tests whether the caller of the invocation with the alias i has lost access permanently.
	CallerRevokedSQL = `is_caller_revoked(i.company_id, i.token_id, i.root_id, i.agent_id, i.user_id, i.gateway_id)`

	callerRevokedMessage  = "The caller's access has been revoked."
	revocationConcurrency = 8
)

// WatchRevocations runs CancelRevokedCalls whenever RevocationsKey is published, until ctx is done.
func (a *Approvals) WatchRevocations(ctx context.Context) {
	revocations := a.hub.Watch(RevocationsKey)
	defer revocations.Close()
	var signalSenders sync.WaitGroup
	defer signalSenders.Wait()
	for {
		select {
		case <-ctx.Done():
			return
		case <-revocations.C:
		}
		cancelled, err := a.CancelRevokedCalls(ctx)
		if err != nil && ctx.Err() == nil {
			a.log.Warn("calls of revoked callers not cancelled", "error", err)
		}
		// Signals are much slower than commits, and must not delay the next revocation.
		signalSenders.Go(func() {
			for i := 0; i < len(cancelled) && ctx.Err() == nil; i++ {
				a.signalWorkflow(ctx, cancelled[i], SignalCancel)
			}
		})
	}
}

// CancelRevokedCalls cancels every call that awaits approval and whose caller is revoked, and returns those that it cancelled.
// It does not signal their workflows. An open call in any other state is denied by its next step.
func (a *Approvals) CancelRevokedCalls(ctx context.Context) (cancelled []Ref, err error) {
	// The condition is evaluated once for each caller. The random order reduces conflicts between processes.
	revoked, err := db.QueryValues[string](ctx, a.pool, `
		WITH callers AS MATERIALIZED (
			SELECT company_id, token_id, root_id, agent_id, user_id, gateway_id, array_agg(id) AS ids
			FROM invocations WHERE ended_at IS NULL AND status = 'awaiting_approval' GROUP BY 1, 2, 3, 4, 5, 6
		) SELECT id FROM callers i, unnest(ids) id WHERE `+CallerRevokedSQL+` ORDER BY random()`)
	if err != nil {
		return nil, err
	}
	var cancelledMutex sync.Mutex
	var workers errgroup.Group
	workers.SetLimit(revocationConcurrency)
	for _, id := range revoked {
		workers.Go(func() error {
			_, err := a.store.runTransition(ctx, id, false, func(c *call) error {
				if !c.isRevokedWhileWaiting() {
					return nil
				}
				err := a.cancelRevokedCall(ctx, c)
				if err == nil {
					cancelledMutex.Lock()
					defer cancelledMutex.Unlock()
					cancelled = append(cancelled, c.getRef())
				}
				return err
			})
			return err
		})
	}
	err = workers.Wait()
	return cancelled, err
}

func (c *call) isRevokedWhileWaiting() bool { return c.Status == AwaitingApproval && c.callerRevoked }

func (a *Approvals) cancelRevokedCall(ctx context.Context, c *call) error {
	return a.store.completeCall(ctx, c, newRevokedResult(c))
}

func newRevokedResult(c *call) terminalResult {
	return terminalResult{status: Cancelled, actor: new(access.NewSystemActor(c.CompanyID)), failure: &Error{Code: CodeCallerRevoked, Message: callerRevokedMessage}}
}
