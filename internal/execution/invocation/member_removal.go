package invocation

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// maxCallsCancelledInTx bounds the duration of a removal, whose revocations take effect only when it commits.
// No further call of the member can be approved after that commit, and WatchRevocations completes those.
const maxCallsCancelledInTx = 500

// CancelMemberCalls cancels the calls that await approval and whose caller lost access when tx archived the member principalID.
// tx must come from db.RunInTx. A concurrent vote either commits before the rows are locked, or finds its call cancelled.
func (a *Approvals) CancelMemberCalls(ctx context.Context, tx pgx.Tx, actor access.Actor, principalID ids.UUID) ([]identity.CancelledCall, error) {
	cancelled, err := db.QueryAll[identity.CancelledCall](ctx, tx, `
		SELECT id AS invocation_id, action_request_id, scope, identity_owner_id FROM invocations i
		WHERE company_id = $1 AND ended_at IS NULL AND status = 'awaiting_approval'
			AND ($2 IN (user_id, agent_id) OR EXISTS (SELECT FROM tokens WHERE id IN (i.token_id, i.root_id) AND creator_id = $2))
			AND `+CallerRevokedSQL+` ORDER BY id FOR NO KEY UPDATE`, actor.CompanyID, principalID)
	if err != nil {
		return nil, err
	}
	refs := make([]Ref, min(len(cancelled), maxCallsCancelledInTx))
	for i, row := range cancelled[:len(refs)] {
		c, err := a.store.loadCallFrom(ctx, tx, row.InvocationID, false)
		if err != nil {
			return nil, err
		}
		batch, publish := a.store.buildCompletionBatch(c, newRevokedResult(c))
		if err := db.SendBatch(ctx, tx, batch); err != nil {
			return nil, err
		}
		db.AfterCommit(tx, publish)
		refs[i] = c.getRef()
	}
	db.AfterCommit(tx, func() {
		go func() { // signals are much slower than commits, and a workflow that misses one still ends at its timer
			for _, ref := range refs {
				a.signalWorkflow(ctx, ref, SignalCancel)
			}
		}()
	})
	return cancelled, nil
}
