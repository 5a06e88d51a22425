package invocation

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/usage"
	"toolgate/internal/testdb"
)

func TestUpstreamResponseDeterminesTerminalState(t *testing.T) {
	f := newFixture(t)
	for name, tc := range map[string]struct {
		err               error
		status            Status
		errorCode, action string
		noEffect          bool
	}{
		"success":         {nil, Succeeded, "", "call_completed", false},
		"error response":  {&connectors.Failure{Effect: connectors.EffectErrorResponse, Code: "upstream_status"}, Failed, "upstream_status", "call_failed", false},
		"never sent":      {&connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeUnreachable}, Failed, connectors.CodeUnreachable, "call_failed", true},
		"egress denied":   {&connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeEgressDenied}, Denied, connectors.CodeEgressDenied, "call_denied", false},
		"connection lost": {errors.New("connection reset"), Failed, CodeOutcomeUnknown, "call_failed", false},
	} {
		f.upstream.onCall = func() error { return tc.err }
		inv := f.requireState(f.submitWrite(name).ID, tc.status, tc.errorCode, "call_allowed", tc.action)
		assert.Equal(t, tc.noEffect, inv.NoEffect, name)
		assert.Nil(t, f.mustLoadCall(inv.ID).arguments, "%s: arguments are erased", name)
	}
	assert.Len(t, f.upstream.getCalls(), 5)
}

func TestPendingCallCompletesWithoutBeingSent(t *testing.T) {
	f := newFixture(t)
	cancelled, err := f.Submitter.OpenHandle(t.Context(), f.agent, f.admitWrite("cancelled"))
	require.NoError(t, err)
	defer cancelled.Close()
	require.NoError(t, cancelled.Cancel(t.Context(), f.agent))
	f.runStep(cancelled.ID, f.Executor.Decide)
	f.requireState(cancelled.ID, Cancelled, CodeCancelled, "call_cancelled")

	f.workflows.startErr = errors.New("Temporal is down")
	_, err = f.Submitter.Submit(t.Context(), f.newWrite("undecided"))
	require.ErrorIs(t, err, errUnavailable)
	undecidedID, err := db.QueryValue[string](t.Context(), f.Pool, `SELECT id FROM invocations WHERE id <> $1`, cancelled.ID)
	require.NoError(t, err)
	f.runStep(undecidedID, f.Executor.Decide)
	f.requireState(undecidedID, Cancelled, CodeUnavailable, "call_cancelled")
	f.workflows.startErr = nil

	f.createPolicy("rate_limit", `{"limit":1,"windowSeconds":31536000}`)
	f.submitWrite("within the limit")
	f.requireState(f.submitWrite("over the limit").ID, RateLimited, "rate_limited", "call_denied")
	f.createPolicy("block", `{}`)
	f.requireState(f.submitWrite("blocked").ID, Denied, "deny_policy_block", "call_denied")
	assert.Len(t, f.upstream.getCalls(), 1)
}

func TestAwaitingApprovalTransitions(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.createPolicy("require_approval", `{"expiresInSeconds":3600}`)

	id := f.submitWrite("approved").ID
	assert.Equal(t, AwaitingApproval, f.runStep(id, f.Executor.ProcessApproval).Status, "a signal without an approval decision changes nothing")
	f.approveCall(f.owner, id)
	f.requireState(id, Authorized, "", "approval_requested", "approval_granted")
	f.runStep(id, f.Executor.ProcessApproval)
	f.runStep(id, f.Executor.ProcessApproval)
	f.requireState(id, Succeeded, "", "approval_requested", "approval_granted", "call_allowed", "call_completed")

	id = f.submitWrite("declined").ID
	require.NoError(t, f.Approvals.Decline(ctx, f.owner, id, "", "wrong flag"))
	f.approveCall(f.owner, id)
	assert.Contains(t, f.requireState(id, Denied, CodeDeclined, "approval_requested", "approval_declined").Error.Message, "wrong flag")
	assert.Equal(t, "rejected", f.getActionRequestStatus(id))

	handle := f.submitWrite("cancelled")
	require.NoError(t, handle.Cancel(ctx, f.agent))
	require.NoError(t, handle.Cancel(ctx, f.agent))
	f.requireState(handle.ID, Cancelled, CodeCancelled, "approval_requested", "call_cancelled")
	assert.Equal(t, []Signal{SignalApprove, SignalDecline, SignalCancel}, f.workflows.signals)

	for _, expire := range []func(id string){func(id string) { f.runStep(id, f.Executor.ProcessApproval) }, func(id string) { f.approveCall(f.owner, id) }} {
		request := f.newWrite("expired")
		request.IdempotencyKey = id
		id = f.submitRequest(request).ID
		f.advanceClock(id, 2*time.Hour)
		expire(id)
		f.requireState(id, Expired, CodeExpired, "approval_requested", "approval_expired")
		assert.Equal(t, "expired", f.getActionRequestStatus(id))
	}

	handle = f.submitWrite("cancelled after approval")
	f.approveCall(f.owner, handle.ID)
	require.NoError(t, handle.Cancel(ctx, f.agent))
	f.requireState(handle.ID, Cancelled, CodeCancelled, "approval_requested", "approval_granted", "call_cancelled")

	id = f.submitWrite("blocked after approval").ID
	f.approveCall(f.owner, id)
	f.createPolicy("block", `{}`)
	f.runStep(id, f.Executor.ProcessApproval)
	f.requireState(id, Denied, "deny_policy_block", "approval_requested", "approval_granted", "call_denied")
	assert.Len(t, f.upstream.getCalls(), 1)
}

func TestVotesEditsAndReminders(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	operator := testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator)
	f.createPolicy("require_approval", `{"requiredApprovals":2,"remindEverySeconds":600}`)
	id := f.submitWrite("original").ID
	f.approveCall(f.owner, id)
	f.approveCall(f.owner, id)
	f.advanceClock(id, 601*time.Second)
	assert.InDelta(t, 599, f.runStep(id, f.Executor.ProcessApproval).ReminderIn.Seconds(), 60)
	f.runStep(id, f.Executor.ProcessApproval)
	f.requireState(id, AwaitingApproval, "", "approval_requested", "approval_voted", "approval_reminded")

	require.NoError(t, f.Approvals.Approve(ctx, operator, id, "", jsontext.Value(`{"value":"edited"}`), nil))
	require.ErrorIs(t, f.Approvals.Approve(ctx, f.owner, id, "", nil, nil), ErrArgumentsChanged)
	edited := f.mustLoadCall(id)
	require.Equal(t, AwaitingApproval, edited.Status, "an edit discards earlier votes")
	require.NoError(t, f.Approvals.Approve(ctx, f.owner, id, edited.EditedHash, nil, nil))
	assert.Equal(t, Succeeded, f.runStep(id, f.Executor.ProcessApproval).Status)
	require.Len(t, f.upstream.getCalls(), 1)
	assert.JSONEq(t, `{"value":"edited"}`, string(f.upstream.getCalls()[0].Arguments))
}

func TestDeferredAndPinnedTransitions(t *testing.T) {
	f := newFixture(t)
	f.upstream.scheduling = connectors.SchedulingOptions{WaitTimeout: time.Hour}
	f.upstream.onReserve = func() *connectors.Delay { return &connectors.Delay{Code: "runtime_starting"} }
	sent, timedOut, cancelled := f.submitWrite("sent"), f.submitWrite("timed out"), f.submitWrite("cancelled")
	assert.Equal(t, Deferred, f.runStep(sent.ID, f.Executor.Dispatch).Status)
	f.advanceClock(timedOut.ID, 2*time.Hour)
	f.runStep(timedOut.ID, f.Executor.Dispatch)
	assert.True(t, f.requireState(timedOut.ID, Failed, connectors.CodeRuntimeUnavailable, "call_deferred", "call_failed").NoEffect)
	require.NoError(t, cancelled.Cancel(t.Context(), f.agent))
	f.requireState(cancelled.ID, Cancelled, CodeCancelled, "call_deferred", "call_cancelled")
	f.upstream.onReserve = nil
	f.runStep(sent.ID, f.Executor.Dispatch)
	f.requireState(sent.ID, Succeeded, "", "call_deferred", "call_allowed", "call_completed")

	f.upstream.scheduling = connectors.SchedulingOptions{TaskQueue: "gpu", IsRemote: true, WaitTimeout: time.Hour}
	f.requireState(f.submitWrite("no worker").ID, Deferred, "", "call_deferred")
	f.execSQL(`INSERT INTO runtime_workers (id, host, queues, lease_expires_at) VALUES (gen_random_uuid(), 'test', '{gpu}', now() + interval '1 hour')`)
	id := f.admitWrite("pinned")
	step := f.runStep(id, f.Executor.Decide)
	assert.Equal(t, Authorized, step.Status)
	assert.Equal(t, "gpu", step.Queue)
	f.upstream.scheduling.IsRemote = false
	f.runStep(id, f.Executor.Dispatch)
	f.requireState(id, Succeeded, "", "call_allowed", "call_completed")
}

func TestExpiredClaimCompletesAsUnknownAfterGracePeriod(t *testing.T) {
	f := newFixture(t)
	crashed, running := f.claimWrite("crashed"), f.claimWrite("running")
	handle, err := f.Submitter.OpenHandle(t.Context(), f.agent, crashed.ID)
	require.NoError(t, err)
	defer handle.Close()
	assert.Equal(t, "not_cancellable", apierror.From(handle.Cancel(t.Context(), f.agent)).Code)

	var dispatches sync.WaitGroup
	for _, id := range []string{crashed.ID, running.ID} {
		f.advanceClock(id, time.Hour)
		dispatches.Go(func() {
			_, err := f.Executor.Dispatch(t.Context(), id)
			assert.NoError(t, err)
		})
	}
	f.waitUntilSQL(`SELECT due_at > now() - interval '1 minute' FROM invocations WHERE id = $1`, running.ID)
	success := terminalResult{status: Succeeded, result: jsontext.Value(`{}`)}
	require.NoError(t, f.Executor.commitOutcome(t.Context(), running, success))
	dispatches.Wait()
	f.requireState(running.ID, Succeeded, "", "call_allowed", "call_completed")

	require.True(t, db.IsCASConflict(f.Executor.commitOutcome(t.Context(), crashed, success)))
	f.requireState(crashed.ID, Failed, CodeOutcomeUnknown, "call_allowed", "call_failed", "late_answer")
	assert.Empty(t, f.upstream.getCalls())
}

func TestDeduplicatingUpstreamGetsAtMostThreeSendsWithOneKey(t *testing.T) {
	f := newFixture(t)
	f.upstream.deduplicates, f.upstream.onCall = true, func() error { return errors.New("connection reset") }
	id := f.submitWrite("on").ID
	f.runStep(id, f.Executor.Dispatch)
	f.requireState(id, Failed, CodeOutcomeUnknown, "call_allowed", "call_allowed", "call_allowed", "call_failed")
	require.Len(t, f.upstream.getCalls(), maxSends)
	for _, sent := range f.upstream.getCalls() {
		assert.Equal(t, id, sent.ProviderKey)
	}
}

// Each transition is given a call that it read before another transition committed.
func TestStaleTransitionsConflictAndWriteNothing(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	requireConflict := func(name string, err error) {
		t.Helper()
		require.True(t, db.IsCASConflict(err), "%s returned %v", name, err)
	}
	cancellation := terminalResult{status: Cancelled, failure: &Error{Code: CodeCancelled}}

	id := f.admitWrite("claimed")
	stale, auth := f.loadAndAuthorize(id)
	claimed := *stale
	require.NoError(t, f.Store.claimCall(ctx, &claimed, auth))
	requireConflict("claim", f.Store.claimCall(ctx, new(*stale), auth))
	requireConflict("commitUnclaimed", f.Store.commitUnclaimed(ctx, new(*stale), auth, Deferred, time.Hour))
	requireConflict("requestApproval", f.Approvals.requestApproval(ctx, new(*stale), auth))
	requireConflict("completeCall", f.Store.completeCall(ctx, new(*stale), cancellation))
	requireConflict("takeover of an active claim", f.Store.claimCall(ctx, new(claimed), auth))
	requireConflict("completion of an active claim", f.Store.completeCall(ctx, new(claimed), newUnknownResult("claim_lapsed", "", nil).requireOverdue()))
	f.requireState(id, Executing, "", "call_allowed")

	f.advanceClock(id, time.Hour)
	require.NoError(t, f.Store.claimCall(ctx, new(claimed), auth))
	requireConflict("completion under the replaced claim token", f.Store.completeCall(ctx, &claimed, terminalResult{status: Succeeded, result: jsontext.Value(`{}`)}))
	f.requireState(id, Executing, "", "call_allowed", "call_allowed")

	operator := testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator)
	f.createPolicy("require_approval", `{"requiredApprovals":2,"remindEverySeconds":600}`)
	id = f.submitWrite("awaiting").ID
	stale = f.mustLoadCall(id)
	requireConflict("expiry before the deadline", f.Approvals.expireCall(ctx, new(*stale)))
	f.approveCall(f.owner, id)
	requireConflict("vote on an outdated approval state", f.Approvals.recordVote(ctx, new(*stale), operator, nil))
	requireConflict("reminder on an outdated approval state", f.Approvals.sendReminder(ctx, new(*stale)))
	requireConflict("completion on an outdated approval state", f.Store.completeCall(ctx, new(*stale), cancellation))
	stale = f.mustLoadCall(id)
	f.advanceClock(id, 365*24*time.Hour)
	requireConflict("vote after the deadline", f.Approvals.recordVote(ctx, new(*stale), operator, nil))
	requireConflict("decline after the deadline", f.Store.completeCall(ctx, new(*stale), terminalResult{status: Denied, expectOverdue: new(false), failure: &Error{Code: CodeDeclined}}))
	require.NoError(t, f.Approvals.expireCall(ctx, new(*stale)))
	requireConflict("second expiry", f.Approvals.expireCall(ctx, new(*stale)))
	f.requireState(id, Expired, CodeExpired, "approval_requested", "approval_voted", "approval_expired")
}

func TestConcurrentStepsAndDecisionsCompleteEachCallOnce(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	runConcurrently := func(actions ...func()) {
		var group sync.WaitGroup
		for _, action := range actions {
			group.Go(action)
		}
		group.Wait()
	}
	newStepAction := func(id string, step func(context.Context, string) (ActivityResult, error)) func() {
		return func() {
			_, err := step(ctx, id)
			assert.NoError(t, err)
		}
	}
	id := f.admitWrite("allowed")
	decide := newStepAction(id, f.Executor.Decide)
	runConcurrently(decide, decide, decide, decide, decide, decide)
	f.requireState(id, Succeeded, "", "call_allowed", "call_completed")

	f.createPolicy("require_approval", `{}`)
	expectedSends := 1
	for range 10 {
		handle := f.submitWrite(id)
		id = handle.ID
		review := newStepAction(id, f.Executor.ProcessApproval)
		runConcurrently(
			func() {
				assert.NoError(t, f.Approvals.Approve(ctx, f.owner, id, "", nil, nil))
				runConcurrently(review, review)
			},
			func() { assert.NoError(t, f.Approvals.Decline(ctx, f.owner, id, "", "")) },
			func() { _ = handle.Cancel(ctx, f.agent) }, // not_cancellable if another transition commits first
		)
		switch c := f.mustLoadCall(id); {
		case c.Status == Succeeded:
			expectedSends++
			f.requireState(id, Succeeded, "", "approval_requested", "approval_granted", "call_allowed", "call_completed")
		case c.Status == Denied:
			f.requireState(id, Denied, CodeDeclined, "approval_requested", "approval_declined")
		case f.getActionRequestStatus(id) == "approved":
			f.requireState(id, Cancelled, CodeCancelled, "approval_requested", "approval_granted", "call_cancelled")
		default:
			f.requireState(id, Cancelled, CodeCancelled, "approval_requested", "call_cancelled")
		}
	}
	assert.Len(t, f.upstream.getCalls(), expectedSends)
}

func TestRetryOfUnsentCallInheritsApprovalAndProviderKey(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	f.upstream.onCall = func() error {
		return &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeUnreachable}
	}
	firstID := f.submitWrite("on").ID
	f.approveCall(f.owner, firstID)
	f.runStep(firstID, f.Executor.ProcessApproval)
	require.NoError(t, f.Store.MarkReturned(t.Context(), firstID))

	f.upstream.onCall = nil
	retried := f.requireState(f.submitWrite("on").ID, Succeeded, "", "call_allowed", "call_completed")
	assert.Equal(t, &firstID, retried.RetryOf)
	assert.Equal(t, firstID, retried.ProviderKey)
	assert.Equal(t, "approved", f.getActionRequestStatus(retried.ID))
}

func TestRequestStatusInGoMatchesSQL(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	f.createPolicy("require_approval", `{"expiresInSeconds":3600}`)
	cancelCall := func(h *Handle) { require.NoError(t, h.Cancel(ctx, f.agent)) }
	processApproval := func(h *Handle) { f.runStep(h.ID, f.Executor.ProcessApproval) }
	for index, tc := range []struct {
		previous   Status
		transition func(*Handle)
		expected   string
	}{
		{AwaitingApproval, processApproval, "pending"},
		{AwaitingApproval, cancelCall, "cancelled"},
		{AwaitingApproval, func(h *Handle) { require.NoError(t, f.Approvals.Decline(ctx, f.owner, h.ID, "", "")) }, "rejected"},
		{AwaitingApproval, func(h *Handle) { f.advanceClock(h.ID, 2*time.Hour); processApproval(h) }, "expired"},
		{Authorized, cancelCall, "cancelled"},
		{Authorized, processApproval, "executed"},
		{Authorized, func(h *Handle) {
			f.execSQL(`UPDATE invocations SET target_fingerprint = 'stale' WHERE id = $1`, h.ID)
			assert.Equal(t, "approved_tool_target_changed", f.runStep(h.ID, f.Executor.ProcessApproval).ReasonCode)
		}, "failed"},
	} {
		handle := f.submitWrite(fmt.Sprint(index))
		if tc.previous == Authorized {
			f.approveCall(f.owner, handle.ID)
		}
		tc.transition(handle)
		actual, err := db.QueryValue[string](ctx, f.Pool, `SELECT `+RequestStatusSQL+` FROM invocations i JOIN action_requests r ON r.invocation_id = i.id WHERE i.id = $1`, handle.ID)
		require.NoError(t, err)
		assert.Equal(t, tc.expected, actual, "case %d", index)
		assert.Equal(t, tc.expected, getRequestStatus(tc.previous, f.mustLoadCall(handle.ID).Status), "case %d", index)
	}
}

func TestCallOverWaitingLimitCompletesAsRateLimited(t *testing.T) {
	f := newFixture(t)
	f.Store.limits.WaitingCalls.PerCaller = 1
	f.createPolicy("require_approval", `{}`)
	f.submitWrite("within the limit")
	_, err := f.Submitter.Submit(t.Context(), f.newWrite("over the limit"))
	require.NotNil(t, apierror.From(err), err)
	assert.Equal(t, usage.CodeWaitingCalls, apierror.From(err).Code)
	f.waitUntilSQL(`SELECT (SELECT count(*) FROM invocations WHERE status = 'rate_limited') = 1 AND (SELECT count(*) FROM action_requests) = 1
		AND NOT EXISTS (SELECT FROM deliveries)`)
}

func TestApprovedCallIsDeferredUntilRuntimeIsReady(t *testing.T) {
	f := newFixture(t)
	f.createPolicy("require_approval", `{}`)
	f.upstream.scheduling = connectors.SchedulingOptions{WaitTimeout: time.Hour}
	f.upstream.onReserve = func() *connectors.Delay { return &connectors.Delay{Code: "runtime_starting"} }
	id := f.submitWrite("on").ID
	f.approveCall(f.owner, id)
	assert.Equal(t, Deferred, f.runStep(id, f.Executor.ProcessApproval).Status)
	f.upstream.onReserve = nil
	f.runStep(id, f.Executor.Dispatch)
	f.requireState(id, Succeeded, "", "approval_requested", "approval_granted", "call_deferred", "call_allowed", "call_completed")
}
