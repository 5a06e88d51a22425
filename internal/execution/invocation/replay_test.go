package invocation

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
	"toolgate/internal/testdb"
)

func reportDelivered() bool { return true }

func TestOnlyLaterWriteOfSameCallerSupersedesDuplicate(t *testing.T) {
	f := newFixture(t)
	f.createConnection("other")
	for name, tc := range map[string]struct {
		modify     func(*Request)
		superseded bool
	}{
		"unkeyed write":       {func(*Request) {}, true},
		"keyed write":         {func(r *Request) { r.IdempotencyKey = "key" }, true},
		"another entry point": {func(r *Request) { r.EntryPoint, r.Caller = EntryPointMCP, f.createToken(r.Caller) }, true},
		"read":                {func(r *Request) { *r = f.newRequest("flags.get_flag", "") }, false},
		"another connection":  {func(r *Request) { *r = f.newRequest("other.update_flag", "off") }, false},
		"another agent":       {func(r *Request) { r.Caller = testdb.CreateAgent(t, f.Pool, f.owner.CompanyID) }, false},
		"another user":        {func(r *Request) { r.Caller.UserID = f.owner.UserID }, false},
		"write with no effect": {func(*Request) {
			f.upstream.onCall = func() error {
				return &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeUnreachable}
			}
		}, false},
	} {
		first, later := f.submitWrite(name), f.newWrite("after "+name)
		require.Nil(t, first.GetReplay())
		tc.modify(&later)
		f.submitRequest(later)
		f.upstream.onCall = nil

		duplicate := f.submitWrite(name)
		require.Equal(t, first.ID, duplicate.ID, name)
		assert.Equal(t, tc.superseded, duplicate.GetReplay().Superseded, name)
		assert.Contains(t, duplicate.GetReplay().Notice, "ran at "+first.EndedAt.UTC().Format(time.RFC3339)+" and succeeded", name)
	}
}

func TestSupersededDuplicateReleasesKeyOnlyWhenDelivered(t *testing.T) {
	f := newFixture(t)
	for _, deliveryID := range []string{"", "dlv_1"} {
		on, off := f.newWrite("on"+deliveryID), f.newWrite("off"+deliveryID)
		on.InReplyTo, off.InReplyTo = deliveryID, deliveryID
		firstID := f.submitRequest(on).ID
		f.submitRequest(off)
		for _, delivered := range []bool{false, true} {
			duplicate := f.submitRequest(on)
			require.Equal(t, CodeSuperseded, duplicate.GetError().Code)
			duplicate.WriteResult(t.Context(), func() bool { return delivered })
		}
		isNewCall := f.submitRequest(on).ID != firstID
		assert.Equal(t, deliveryID == "", isNewCall, "only a key that derives from a delivery is retained")
	}

	keyed := f.newWrite("keyed")
	keyed.IdempotencyKey = "key"
	f.submitRequest(keyed)
	f.submitWrite("later")
	duplicate := f.submitRequest(keyed)
	assert.True(t, duplicate.Replayed)
	assert.Nil(t, duplicate.GetReplay())
	keyed.Arguments = f.newWrite("different").Arguments
	_, err := f.Submitter.Submit(t.Context(), keyed)
	assert.ErrorIs(t, err, errKeyReused)
}

// An MCP batch relies on this when it withholds a response.
func TestOpenHandleReturnsUnreturnedResultAfterLaterWrite(t *testing.T) {
	f := newFixture(t)
	withheld := f.submitWrite("on")
	f.submitWrite("off").WriteResult(t.Context(), reportDelivered)
	require.True(t, f.submitWrite("on").Superseded)

	handle, err := f.Submitter.OpenHandle(t.Context(), f.agent, withheld.ID)
	require.NoError(t, err)
	defer handle.Close()
	assert.Nil(t, handle.GetError())
	assert.JSONEq(t, `{"value":"on"}`, string(handle.Result))
	assert.Len(t, f.upstream.getCalls(), 2)
}

func TestDuplicateOfOpenCallIsSupersededOnlyIfSent(t *testing.T) {
	f := newFixture(t)
	f.claimWrite("running")
	f.createPolicy("require_approval", `{}`)
	f.submitWrite("awaiting")
	f.submitWrite("later")
	assert.True(t, f.submitWrite("running").Superseded)
	assert.False(t, f.submitWrite("awaiting").Superseded)
}

func TestDisconnectDuringDeliveryRecordLeavesOutcomeUndelivered(t *testing.T) {
	f := newFixture(t)
	handle := f.submitWrite("on")
	tx, err := f.Pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = tx.Rollback(context.Background()) }()
	_, err = tx.Exec(t.Context(), `SELECT FROM invocations FOR UPDATE`)
	require.NoError(t, err)

	requestCtx, disconnect := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() { defer close(done); handle.WriteResult(requestCtx, reportDelivered) }()
	f.waitUntilSQL(`SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`)
	disconnect()
	require.NoError(t, tx.Rollback(t.Context()))
	<-done
	assert.Equal(t, handle.ID, f.submitWrite("on").ID)
}

func TestCancelledRequestLeavesOutcomeUndelivered(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	for name, tc := range map[string]struct {
		events    []string
		delivered bool
	}{
		"cancel before the response":              {[]string{"receive", "cancel", "respond"}, false},
		"cancel during the response":              {[]string{"receive", "respond and cancel"}, false},
		"cancel sent before the response arrives": {[]string{"receive", "respond", "cancel"}, false},
		"cancel long after":                       {[]string{"receive", "respond", "wait", "cancel"}, true},
		"cancel of an earlier request":            {[]string{"cancel", "wait", "receive", "respond"}, true},
		"response with no cancellation":           {[]string{"receive", "respond"}, true},
	} {
		outcome := Outcome{Invocation: f.submitWrite(name).Invocation, RequestKey: []byte(name)}
		for _, event := range tc.events {
			switch event {
			case "receive":
				outcome.ReceivedAt = time.Now().Add(-10 * time.Second)
			case "cancel":
				require.NoError(t, f.Submitter.CancelRequest(ctx, outcome.RequestKey))
			case "respond":
				f.Submitter.WriteResults(ctx, []Outcome{outcome}, reportDelivered)
			case "respond and cancel":
				cancelled := make(chan error)
				f.Submitter.WriteResults(ctx, []Outcome{outcome}, func() bool {
					go func() { cancelled <- f.Submitter.CancelRequest(ctx, outcome.RequestKey) }()
					return true
				})
				require.NoError(t, <-cancelled)
			case "wait":
				f.execSQL(`UPDATE mcp_request_events SET recorded_at = recorded_at - interval '1 minute'`)
			}
		}
		assert.Equal(t, tc.delivered, f.submitWrite(name).ID != outcome.ID, name)
	}
}

func TestDuplicateOfOpenCallAddsNoticeToPublishedResult(t *testing.T) {
	f := newFixture(t)
	claimed := f.claimWrite("on")
	duplicate := f.submitWrite("on")
	require.Nil(t, duplicate.GetToolResult().Replay)
	require.NoError(t, f.Store.completeCall(t.Context(), claimed, terminalResult{status: Succeeded, result: []byte(`{}`)}))
	duplicate.WaitFor(t.Context(), testTimeout)
	require.NotNil(t, duplicate.GetToolResult().Replay)
	assert.Equal(t, Succeeded, duplicate.GetToolResult().Replay.Status)
}
