package invocation

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/diskspace"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
)

func TestDuplicateJoinsCallWhileNewCallsAreRejected(t *testing.T) {
	for errorCode, rejectNewCalls := range map[string]func(*fixture){
		"disk_full": func(f *fixture) {
			monitor, err := diskspace.NewMonitor("", 0, f.Log)
			require.NoError(f.t, err)
			monitor.ObserveError(&pgconn.PgError{Code: "53100"})
			f.Submitter.disk = monitor
		},
		"too_many_deliveries": func(f *fixture) {
			f.execSQL(`SELECT add_usage($1, 'webhook_retries', $2, $3, 0)`, f.agent.CompanyID, f.agent.AgentID, f.Limits.Deliveries.PerCaller)
		},
	} {
		t.Run(errorCode, func(t *testing.T) {
			f := newFixture(t)
			delivered := f.submitWrite("delivered")
			delivered.WriteResult(t.Context(), reportDelivered)
			keyed, reusedKey := f.newWrite("keyed"), f.newWrite("other arguments")
			keyed.IdempotencyKey, reusedKey.IdempotencyKey = "key", "key"
			keyedID, unkeyedID := f.submitRequest(keyed).ID, f.submitWrite("unkeyed").ID

			rejectNewCalls(f)
			assert.Equal(t, keyedID, f.submitRequest(keyed).ID)
			assert.Equal(t, unkeyedID, f.submitWrite("unkeyed").ID)
			for _, request := range []Request{f.newWrite("new"), f.newWrite("delivered"), reusedKey} {
				_, err := f.Submitter.Submit(t.Context(), request)
				require.NotNil(t, apierror.From(err), "%s: %v", request.Arguments, err)
				assert.Equal(t, errorCode, apierror.From(err).Code)
			}
			assert.Len(t, f.upstream.getCalls(), 3)
		})
	}
}

func TestAdmissionPermitsArePerCallerAndReleased(t *testing.T) {
	tracker := New(Config{}).Submitter.inFlight
	acquireAdmission := func(ctx context.Context, agentID ids.UUID) (func(), error) {
		return tracker.acquireAdmission(ctx, &call{Invocation: Invocation{ID: ids.NewInvocation(), AgentID: agentID}}, limits.NewDefault())
	}
	agentID := ids.New()
	var release func()
	var err error
	for range maxAdmissionsPerCaller {
		release, err = acquireAdmission(t.Context(), agentID)
		require.NoError(t, err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err = acquireAdmission(ctx, agentID)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Equal(t, maxAdmissionsPerCaller, tracker.countCalls())

	_, err = acquireAdmission(t.Context(), ids.New())
	require.NoError(t, err)
	release()
	_, err = acquireAdmission(t.Context(), agentID)
	require.NoError(t, err)
}
