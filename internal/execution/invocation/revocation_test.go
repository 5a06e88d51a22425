package invocation

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/testdb"
)

const bumpConfigVersionSQL = `UPDATE companies SET config_version = config_version + 1`

func TestChangeAfterAuthenticationPreventsClaim(t *testing.T) {
	for errorCode, change := range map[string]func(*fixture){
		CodeCallerRevoked:     (*fixture).revokeToken,
		"deny_policy_block":   func(f *fixture) { f.createPolicy("block", `{}`) },
		"deny_agent_inactive": func(f *fixture) { f.execSQL(`UPDATE agents SET status = 'paused';` + bumpConfigVersionSQL) },
	} {
		t.Run(errorCode, func(t *testing.T) {
			f := newFixture(t)
			request := f.newWrite("on")
			change(f)
			f.requireState(f.submitRequest(request).ID, Denied, errorCode, "call_denied")
			assert.Empty(t, f.upstream.getCalls())
		})
	}
}

func TestRevokedCallerCannotRequestApproval(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	request := f.newWrite("on")
	f.revokeToken()
	f.requireState(f.submitRequest(request).ID, Denied, CodeCallerRevoked, "call_denied")
}

// A claim that has passed its check but not yet committed must commit before a concurrent revocation does.
func TestRevocationWaitsForUncommittedClaim(t *testing.T) {
	for name, sql := range map[string]string{"token": `UPDATE tokens SET revoked_at = now()`, "configuration": bumpConfigVersionSQL} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			c, auth := f.loadAndAuthorize(f.admitWrite("on"))
			tx, err := f.Pool.Begin(t.Context())
			require.NoError(t, err)
			defer func() { _ = tx.Rollback(context.Background()) }()
			c.txHook = func(claim func(pgx.Tx) error) error { return claim(tx) }
			require.NoError(t, f.Store.claimCall(t.Context(), c, auth))

			revoked := make(chan error)
			go func() {
				_, err := f.Pool.Exec(t.Context(), sql)
				revoked <- err
			}()
			f.waitUntilSQL(`SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'`)
			require.NoError(t, tx.Commit(t.Context()))
			require.NoError(t, <-revoked)
		})
	}
}

func TestContinuousConfigChangesDoNotStarveClaims(t *testing.T) {
	f := newFixture(t)
	// Each attempt is followed by a change, unless the company's row is locked.
	f.upstream.onReserve = func() *connectors.Delay {
		f.execSQL(bumpConfigVersionSQL + ` WHERE id IN (SELECT id FROM companies FOR NO KEY UPDATE SKIP LOCKED)`)
		return nil
	}
	f.requireState(f.submitWrite("on").ID, Succeeded, "", "call_allowed", "call_completed")
}

func TestRevocationCancelsCallsAwaitingApproval(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	ctx, cancel := context.WithCancel(t.Context())
	var background sync.WaitGroup
	defer background.Wait()
	defer cancel()
	background.Go(func() { f.Approvals.WatchRevocations(ctx) })
	background.Go(func() { f.Hub.RunBridge(ctx, f.Pool, f.Log) })
	f.waitUntilSQL(`SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%' AND state = 'idle'`)

	pausedID := f.submitWrite("paused").ID
	f.execSQL(`UPDATE agents SET status = 'paused' WHERE id = $1`, f.agent.AgentID)
	for _, sql := range []string{
		`UPDATE tokens SET revoked_at = now() WHERE id = (SELECT token_id FROM invocations WHERE id = $1)`,
		`UPDATE tokens SET revoked_at = now() WHERE id = (SELECT root_id FROM invocations WHERE id = $1)`,
		`UPDATE agents SET status = 'terminated' WHERE id = (SELECT agent_id FROM invocations WHERE id = $1)`,
		`UPDATE memberships SET status = 'archived' WHERE principal_id = (SELECT user_id FROM invocations WHERE id = $1)`,
	} {
		root := f.createToken(testdb.CreateAgent(t, f.Pool, f.owner.CompanyID))
		root.RootID, root.UserID = root.TokenID, testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator).UserID
		f.agent = f.createToken(root)
		var id string
		for index := range 20 {
			id = f.submitWrite(fmt.Sprint(index)).ID
		}
		f.execSQL(sql, id)
		f.waitUntilSQL(`SELECT count(*) = 1 FROM invocations WHERE ended_at IS NULL`)
		f.requireState(id, Cancelled, CodeCallerRevoked, "approval_requested", "call_cancelled")
		assert.Equal(t, "cancelled", f.getActionRequestStatus(id), sql)
	}
	f.requireState(pausedID, AwaitingApproval, "", "approval_requested")
	f.execSQL(`UPDATE companies SET status = 'archived'`)
	f.waitUntilSQL(`SELECT count(*) = 0 FROM invocations WHERE ended_at IS NULL`)
}

func TestApprovalAfterRevocationCancelsCall(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	approvedID, reviewedID := f.submitWrite("approved").ID, f.submitWrite("reviewed").ID
	f.revokeToken()
	f.approveCall(f.owner, approvedID)
	f.runStep(reviewedID, f.Executor.ProcessApproval)
	for _, id := range []string{approvedID, reviewedID} {
		f.requireState(id, Cancelled, CodeCallerRevoked, "approval_requested", "call_cancelled")
	}
}
