package delivery

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// fixture is a Service on its own database, with a direct conversation between owner and agent.
// It is also the Service's WorkflowClient and, in process, the agent's webhook receiver.
type fixture struct {
	*Service
	t              *testing.T
	owner, agent   access.Actor
	conversationID ids.UUID

	startedIDs     []string
	verifier       *standardwebhooks.Webhook
	responseStatus int
	requestCount   int
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	pool, log := testdb.NewPool(t), slog.New(slog.DiscardHandler)
	keys := testdb.OpenKeys(t, pool)
	f := &fixture{t: t, owner: testdb.CreateCompany(t, pool)}
	f.Service = &Service{
		Pool: pool, Keys: keys, Invocations: invocation.New(invocation.Config{Pool: pool, Keys: keys, Log: log}).Store,
		Egress: egress.NewClient(egress.Rules{}), Workflows: f, Hub: pubsub.NewHub(), Limits: limits.NewDefault(), Log: log,
	}
	f.Egress.RegisterInProcessHandler("receiver.invalid", f)
	f.agent = testdb.CreateAgent(t, pool, f.owner.CompanyID)
	conversation, err := f.CreateConversation(t.Context(), f.owner, NewConversation{Kind: "direct", AgentID: f.agent.AgentID, UserIDs: []ids.UUID{f.owner.UserID}})
	require.NoError(t, err)
	f.conversationID = conversation.ID
	return f
}

func (f *fixture) StartDelivery(_ context.Context, id string) error {
	f.startedIDs = append(f.startedIDs, id)
	return nil
}

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	assert.NoError(f.t, f.verifier.Verify(body, r.Header))
	f.requestCount++
	w.WriteHeader(f.responseStatus)
}

func (f *fixture) setWebhook() {
	created, err := f.SetWebhook(f.t.Context(), f.owner, NewWebhook{jsonapi.ByID{ID: f.agent.AgentID}, "https://receiver.invalid/secret-path"})
	require.NoError(f.t, err)
	f.verifier, err = standardwebhooks.NewWebhook(created.Secret)
	require.NoError(f.t, err)
}

func (f *fixture) postMessage(text string) (deliveryID string) {
	posted, err := f.PostMessage(f.t.Context(), f.owner, NewMessage{jsonapi.ByID{ID: f.conversationID}, text})
	require.NoError(f.t, err)
	return posted.DeliveryID
}

func (f *fixture) pollInbox(actor access.Actor) []Envelope {
	inbox, err := f.Poll(f.t.Context(), actor, 0)
	require.NoError(f.t, err)
	return inbox.Deliveries
}

func (f *fixture) pushDelivery(id string, responseStatus int) (retryIn time.Duration) {
	f.responseStatus = responseStatus
	retryIn, err := f.Push(f.t.Context(), id)
	require.NoError(f.t, err)
	return retryIn
}

func (f *fixture) execSQL(sql string, args ...any) {
	_, err := f.Pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

func (f *fixture) listAuditActions(deliveryID string) []string {
	actions, err := db.QueryValues[string](f.t.Context(), f.Pool, `SELECT action FROM audit_events WHERE entity_id = $1 ORDER BY seq`, deliveryID)
	require.NoError(f.t, err)
	return actions
}

func TestInboxIsIsolatedAndAckIsIdempotent(t *testing.T) {
	f, ctx := newFixture(t), t.Context()
	id := f.postMessage("hello")
	assert.Empty(t, f.startedIDs, "the agent has no webhook")
	operator := testdb.CreateMember(t, f.Pool, f.owner.CompanyID, access.Operator)
	_, err := f.PostMessage(ctx, operator, NewMessage{jsonapi.ByID{ID: f.conversationID}, "hello"})
	require.ErrorContains(t, err, "Only the users in a conversation")

	otherUserRun := f.agent
	otherUserRun.UserID = operator.UserID
	for _, other := range []access.Actor{testdb.CreateAgent(t, f.Pool, f.owner.CompanyID), otherUserRun} {
		assert.Empty(t, f.pollInbox(other))
		_, err := f.Ack(ctx, other, Ref{id})
		assert.True(t, apierror.IsNotFound(err))
		assert.Error(t, f.ApplyReplyContext(ctx, &invocation.Request{Caller: other}, id))
	}
	reply := invocation.Request{Caller: f.agent}
	require.NoError(t, f.ApplyReplyContext(ctx, &reply, id))
	assert.Equal(t, f.owner.UserID, reply.Caller.UserID)

	require.Len(t, f.pollInbox(f.agent), 1)
	assert.Contains(t, string(f.pollInbox(f.agent)[0].Data), `"text":"hello"`)
	first, err := f.Ack(ctx, f.agent, Ref{id})
	require.NoError(t, err)
	second, err := f.Ack(ctx, f.agent, Ref{id})
	require.NoError(t, err)
	assert.Equal(t, first, second)
	assert.Empty(t, f.pollInbox(f.agent))
}

func TestCorruptMessageDoesNotFailPoll(t *testing.T) {
	f := newFixture(t)
	f.execSQL(`UPDATE deliveries SET sealed_text = set_bit(sealed_text, 240, 1 - get_bit(sealed_text, 240)) WHERE id = $1`, f.postMessage("corrupt"))
	f.postMessage("intact")
	deliveries := f.pollInbox(f.agent)
	require.Len(t, deliveries, 2)
	assert.Contains(t, string(deliveries[0].Data), "message_unreadable")
	assert.Contains(t, string(deliveries[1].Data), "intact")
}

func TestPushRetriesWhenDueUntilAccepted(t *testing.T) {
	f := newFixture(t)
	f.setWebhook()
	id := f.postMessage("hello")
	assert.Equal(t, []string{id}, f.startedIDs)
	assert.InEpsilon(t, time.Second, f.pushDelivery(id, http.StatusInternalServerError), 0.2)

	f.execSQL(`UPDATE deliveries SET push_due_at = now() + interval '1 hour'`)
	assert.Greater(t, f.pushDelivery(id, http.StatusOK), time.Minute)
	assert.Equal(t, 1, f.requestCount, "no request before push_due_at")

	f.execSQL(`UPDATE deliveries SET push_due_at = now() - interval '1 minute'`)
	overdueIDs, err := f.ListOverdue(t.Context(), 10)
	require.NoError(t, err)
	assert.Equal(t, []string{id}, overdueIDs)
	assert.InEpsilon(t, 2*time.Second, f.pushDelivery(id, http.StatusInternalServerError), 0.2)

	f.execSQL(`UPDATE deliveries SET push_due_at = now()`)
	assert.Zero(t, f.pushDelivery(id, http.StatusNoContent))
	assert.Zero(t, f.pushDelivery(id, http.StatusNoContent))
	assert.Equal(t, 3, f.requestCount, "no request after a 2xx response")
	assert.Empty(t, f.pollInbox(f.agent))
	assert.Equal(t, []string{"delivery.push_failed"}, f.listAuditActions(id))
}

func TestPushIsSignedWithBothSecretsAfterRotation(t *testing.T) {
	f := newFixture(t)
	f.setWebhook()
	previousVerifier := f.verifier
	f.setWebhook()
	f.pushDelivery(f.postMessage("verified with the new secret"), http.StatusOK)
	f.verifier = previousVerifier
	f.pushDelivery(f.postMessage("verified with the previous secret"), http.StatusOK)
	assert.Equal(t, 2, f.requestCount)
}

func TestAbandonedPushLeavesDeliveryInInbox(t *testing.T) {
	f := newFixture(t)
	for index, tc := range []struct {
		setupSQL             string
		responseStatus       int
		expectedAction       string
		expectedRequestCount int
	}{
		{`UPDATE deliveries SET created_at = now() - interval '4 days'`, http.StatusInternalServerError, "delivery.push_abandoned", 1},
		{`UPDATE agent_webhooks SET sealed_url = sealed_secret`, http.StatusOK, "delivery.push_abandoned", 0},
		{`SELECT`, http.StatusGone, "agent_webhook.gone", 1},
	} {
		f.setWebhook()
		id := f.postMessage("hello")
		f.execSQL(tc.setupSQL)
		f.requestCount = 0
		assert.Zero(t, f.pushDelivery(id, tc.responseStatus), "case %d", index)
		assert.Zero(t, f.pushDelivery(id, http.StatusOK), "case %d", index)
		assert.Equal(t, tc.expectedRequestCount, f.requestCount, "case %d", index)
		assert.Equal(t, []string{tc.expectedAction}, f.listAuditActions(id), "case %d", index)
		assert.Len(t, f.pollInbox(f.agent), index+1)
	}
	_, err := f.RemoveWebhook(t.Context(), f.owner, jsonapi.ByID{ID: f.agent.AgentID})
	assert.True(t, apierror.IsNotFound(err), "status 410 deletes the webhook")
}
