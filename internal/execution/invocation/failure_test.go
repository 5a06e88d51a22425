package invocation

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/retry"
)

func (f *fixture) corruptColumn(id, column string) {
	f.execSQL(fmt.Sprintf(`UPDATE invocations SET %[1]s = set_bit(%[1]s, 240, 1 - get_bit(%[1]s, 240)) WHERE id = $1`, column), id)
}

// failSuccessCommits makes PostgreSQL reject every transition to succeeded with sqlState. The sequence counts the rejections.
func (f *fixture) failSuccessCommits(sqlState string) {
	f.execSQL(`
		CREATE SEQUENCE rejections;
		CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS $$
			BEGIN PERFORM nextval('rejections'); RAISE 'injected' USING ERRCODE = '` + sqlState + `'; END $$;
		CREATE TRIGGER reject BEFORE UPDATE ON invocations FOR EACH ROW WHEN (NEW.status = 'succeeded') EXECUTE FUNCTION reject()`)
}

func TestCorruptArgumentsFailCallWithNoEffect(t *testing.T) {
	f := newFixture(t)
	pendingID := f.admitWrite("pending")
	f.createPolicy("require_approval", `{}`)
	approvedID, declinedID := f.submitWrite("approved").ID, f.submitWrite("declined").ID
	for _, id := range []string{pendingID, approvedID, declinedID} {
		f.corruptColumn(id, "sealed_arguments")
	}
	f.runStep(pendingID, f.Executor.Decide)
	assert.NotNil(t, f.requireState(pendingID, Failed, CodeInternalError, "call_failed").Decision)
	f.approveCall(f.owner, approvedID)
	f.runStep(approvedID, f.Executor.ProcessApproval)
	assert.True(t, f.requireState(approvedID, Failed, CodeInternalError, "approval_requested", "approval_granted", "call_failed").NoEffect)
	require.ErrorIs(t, f.Approvals.Approve(t.Context(), f.owner, declinedID, "", []byte(`{}`), nil), errArgumentsUnreadable)
	require.NoError(t, f.Approvals.Decline(t.Context(), f.owner, declinedID, "", ""))
	f.requireState(declinedID, Denied, CodeDeclined, "approval_requested", "approval_declined")
	assert.Empty(t, f.upstream.getCalls())
}

func TestUndecodableRowFailsCall(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	id := f.submitWrite("on").ID
	f.execSQL(`UPDATE invocations SET decision = '[]'; UPDATE action_requests SET approval_state = '[]'`)
	f.runStep(id, f.Executor.ProcessApproval)
	f.requireState(id, Failed, CodeInternalError, "approval_requested", "call_failed")
}

func TestCorruptResultIsReportedAsError(t *testing.T) {
	f := newFixture(t)
	corruptID, intactID := f.submitWrite("corrupt").ID, f.submitWrite("intact").ID
	f.corruptColumn(corruptID, "sealed_outcome")
	found, err := f.Store.FindAll(t.Context(), f.owner.CompanyID, []string{corruptID, intactID})
	require.NoError(t, err)
	assert.Equal(t, CodeResultUnreadable, found[corruptID].GetToolResult().Error.Code)
	assert.Contains(t, found[corruptID].Error.Message, "succeeded")
	assert.JSONEq(t, `{"value":"intact"}`, string(found[intactID].Result))
}

func TestRunStepFailsCallOnlyOnPermanentError(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	id := f.submitWrite("on").ID
	_, err := f.Executor.RunStep(t.Context(), id, func(context.Context, string) (ActivityResult, error) {
		return ActivityResult{}, &pgconn.PgError{SeverityUnlocalized: "FATAL", Code: "57P01"}
	})
	require.Error(t, err)
	assert.False(t, retry.IsPermanent(err))
	f.requireState(id, AwaitingApproval, "", "approval_requested")

	f.runStep(id, func(context.Context, string) (ActivityResult, error) { panic("injected panic") })
	f.requireState(id, Failed, CodeInternalError, "approval_requested", "call_failed")
	assert.Equal(t, "cancelled", f.getActionRequestStatus(id))

	_, err = f.Executor.RunStep(t.Context(), "inv_missing", f.Executor.Decide)
	assert.True(t, retry.IsPermanent(err))
}

func TestPermanentErrorDoesNotCompleteActiveClaim(t *testing.T) {
	f := newFixture(t)
	id := f.claimWrite("on").ID
	f.corruptColumn(id, "sealed_arguments")
	authorizeStep := func(ctx context.Context, id string) (ActivityResult, error) {
		return ActivityResult{}, f.Executor.advanceCall(ctx, f.mustLoadCall(id))
	}
	_, err := f.Executor.RunStep(t.Context(), id, authorizeStep)
	require.ErrorIs(t, err, errClaimActive)
	assert.False(t, retry.IsPermanent(err))
	f.advanceClock(id, time.Hour)
	f.runStep(id, f.Executor.Dispatch)
	f.requireState(id, Failed, CodeOutcomeUnknown, "call_allowed", "call_failed")
}

func TestResultCommitIsRetriedWhileDiskIsFull(t *testing.T) {
	f := newFixture(t)
	f.failSuccessCommits("53100")
	id := f.admitWrite("on")
	done := make(chan error, 2)
	runInBackground := func(step func(context.Context, string) (ActivityResult, error)) {
		go func() {
			_, err := f.Executor.RunStep(t.Context(), id, step)
			done <- err
		}()
	}
	runInBackground(f.Executor.Decide)
	f.waitUntilSQL(`SELECT last_value >= 2 FROM rejections`)

	// The lease expires twice, and a concurrent Dispatch observes each expiry.
	runInBackground(f.Executor.Dispatch)
	for range 2 {
		f.advanceClock(id, time.Hour)
		f.Hub.PublishLocal(id, nil)
		f.waitUntilSQL(`SELECT due_at > now() - interval '1 minute' FROM invocations WHERE id = $1`, id)
	}
	f.execSQL(`DROP TRIGGER reject ON invocations`)
	require.NoError(t, <-done)
	require.NoError(t, <-done)
	f.requireState(id, Succeeded, "", "call_allowed", "call_completed")
}

func TestUnstorableResultCompletesAsUnknown(t *testing.T) {
	f := newFixture(t)
	f.failSuccessCommits("22000")
	id := f.admitWrite("on")
	f.runStep(id, f.Executor.Decide)
	f.requireState(id, Failed, CodeOutcomeUnknown, "call_allowed", "call_failed")
	assert.Len(t, f.upstream.getCalls(), 1)
}
