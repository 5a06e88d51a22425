package invocation

import (
	"encoding/json/jsontext"
	"io"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
)

func TestAmbiguousClaimSucceedsOnlyIfCommitted(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	committed, auth := f.loadAndAuthorize(f.admitWrite("committed"))
	committed.txHook = func(claim func(pgx.Tx) error) error {
		require.NoError(t, pgx.BeginFunc(ctx, f.Pool, claim))
		return io.ErrUnexpectedEOF
	}
	require.NoError(t, f.Store.claimCall(ctx, committed, auth))
	assert.Equal(t, committed.ClaimToken, f.requireState(committed.ID, Executing, "", "call_allowed").ClaimToken)

	uncommitted, auth := f.loadAndAuthorize(f.admitWrite("uncommitted"))
	uncommitted.txHook = func(func(pgx.Tx) error) error { return io.ErrUnexpectedEOF }
	require.ErrorIs(t, f.Store.claimCall(ctx, uncommitted, auth), io.ErrUnexpectedEOF)
	f.requireState(uncommitted.ID, Pending, "")
}

func TestCompleteCallInTxRollsBackEffectOnConflict(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.execSQL(`CREATE TABLE effects ()`)
	effect := func(tx pgx.Tx) (terminalResult, error) {
		_, err := tx.Exec(ctx, `INSERT INTO effects DEFAULT VALUES`)
		return terminalResult{status: Succeeded, result: jsontext.Value(`{}`)}, err
	}
	c, _ := f.loadAndAuthorize(f.admitWrite("on"))
	require.NoError(t, f.Store.completeCallInTx(ctx, new(*c), nil, effect))
	assert.True(t, db.IsCASConflict(f.Store.completeCallInTx(ctx, new(*c), nil, effect)))
	f.requireState(c.ID, Succeeded, "", "call_completed")

	revoked, _ := f.loadAndAuthorize(f.admitWrite("revoked"))
	f.revokeToken()
	assert.True(t, db.IsCASConflict(f.Store.completeCallInTx(ctx, revoked, nil, effect)))
	effectCount, err := db.QueryValue[int](ctx, f.Pool, `SELECT count(*) FROM effects`)
	require.NoError(t, err)
	assert.Equal(t, 1, effectCount)
}

func TestRestoredCallsAreNotSent(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	pendingID, lost := f.admitWrite("pending"), f.claimWrite("lost")
	f.createPolicy("require_approval", `{}`)
	approvedID, awaitingID := f.submitWrite("approved").ID, f.submitWrite("awaiting").ID
	f.approveCall(f.owner, approvedID)
	release := f.Executor.leases.addClaim(lost)
	f.execSQL(`DELETE FROM invocations WHERE id = $1`, lost.ID)

	require.NoError(t, pgx.BeginFunc(ctx, f.Pool, func(tx pgx.Tx) error {
		unknownCount, awaitingCount, err := MarkRestored(ctx, tx)
		assert.Equal(t, []int{2, 1}, []int{unknownCount, awaitingCount})
		return err
	}))
	require.NoError(t, f.Executor.ReinsertClaimedCalls(ctx, f.Pool))
	release()
	for _, id := range []string{pendingID, approvedID, lost.ID} {
		assert.Equal(t, CodeOutcomeUnknown, f.runStep(id, f.Executor.Dispatch).ReasonCode)
	}
	assert.Equal(t, lost.ID, f.submitWrite("lost").ID, "a duplicate joins the reinserted call")
	f.requireState(awaitingID, AwaitingApproval, "", "approval_requested")
	assert.Empty(t, f.upstream.getCalls())
}

func TestUnknownOutcomeIsResolvedOnce(t *testing.T) {
	f := newFixture(t)
	succeededID := f.submitWrite("succeeded").ID
	f.upstream.onCall = func() error { return io.ErrUnexpectedEOF }
	unknownID := f.submitWrite("unknown").ID
	resolveOutcome := func(id string) error {
		_, err := f.Store.ResolveOutcome(t.Context(), f.owner, ManualResolution{InvocationID: id, Outcome: "happened"})
		return err
	}
	f.waitUntilSQL(`SELECT count(*) = 1 FROM invocations WHERE ` + UnresolvedOutcomeSQL)
	require.NoError(t, resolveOutcome(unknownID))
	assert.Equal(t, "already_resolved", apierror.From(resolveOutcome(unknownID)).Code)
	assert.Equal(t, "outcome_known", apierror.From(resolveOutcome(succeededID)).Code)
	f.requireState(unknownID, Failed, CodeOutcomeUnknown, "call_allowed", "call_failed", "outcome_resolved")
	f.waitUntilSQL(`SELECT count(*) = 0 FROM invocations WHERE ` + UnresolvedOutcomeSQL)
}
