package notify

import (
	"context"
	"encoding/json/v2"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

// receiverHost is served in process, so these tests open no network connection to it.
const receiverHost = "receiver.invalid"

// fixture is a Service on its own database, with one webhook channel. It also implements that webhook's receiver.
type fixture struct {
	*Service
	Pool    *pgxpool.Pool
	t       *testing.T
	owner   access.Actor
	channel Channel

	responseStatus int
	lastHeader     http.Header
	bodies         [][]byte
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	pool := testdb.NewPool(t)
	f := &fixture{t: t, Pool: pool, owner: testdb.CreateCompany(t, pool), responseStatus: http.StatusOK}
	f.Service = &Service{
		Pool: pool, Keys: testdb.OpenKeys(t, pool), Egress: egress.NewClient(egress.Rules{}), Signaler: f,
		PublicURL: "https://toolgate.example/", Log: slog.New(slog.DiscardHandler),
	}
	f.Egress.RegisterInProcessHandler(receiverHost, f)
	f.channel = f.createChannel(f.owner, "approval", "attention")
	return f
}

func (*fixture) SignalChannel(context.Context, ids.UUID) error { return nil }

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	f.lastHeader, f.bodies = r.Header, append(f.bodies, body)
	w.WriteHeader(f.responseStatus)
	_, _ = io.WriteString(w, r.URL.Path)
}

func (f *fixture) createChannel(owner access.Actor, topics ...string) Channel {
	channel, err := f.CreateChannel(f.t.Context(), owner, NewChannel{
		ChannelFields: ChannelFields{Name: string(ids.New()), Topics: topics, Enabled: true}, Kind: "webhook", URL: "http://" + receiverHost + "/secret-path",
	})
	require.NoError(f.t, err)
	return channel
}

func (f *fixture) enqueueEvent(e Event) QueuedChannels {
	batch := &pgx.Batch{}
	queued := Enqueue(batch, f.owner.CompanyID, e)
	require.NoError(f.t, db.SendBatch(f.t.Context(), f.Pool, batch))
	return *queued
}

func (f *fixture) sendOrAbandonNext() Backlog {
	backlog, err := f.SendOrAbandonNext(f.t.Context(), f.channel.ID)
	require.NoError(f.t, err)
	return backlog
}

// queryStrings returns a query's single text column.
func (f *fixture) queryStrings(sql string, args ...any) []string {
	values, err := db.QueryValues[string](f.t.Context(), f.Pool, sql, args...)
	require.NoError(f.t, err)
	return values
}

func (f *fixture) listStatuses() []string {
	return f.queryStrings(`SELECT status FROM notifications WHERE channel_id = $1 ORDER BY id`, f.channel.ID)
}

func (f *fixture) execSQL(sql string, args ...any) {
	_, err := f.Pool.Exec(f.t.Context(), sql, args...)
	require.NoError(f.t, err)
}

func newApprovalEvent(path string) Event { return Event{Type: EventRequested, Path: path} }

func TestEnqueueSelectsEnabledSubscribedChannelsOfTheCompany(t *testing.T) {
	f := newFixture(t)
	f.createChannel(f.owner, "attention")
	f.createChannel(testdb.CreateCompany(t, f.Pool), "approval")
	f.execSQL(`UPDATE notification_channels SET enabled = false WHERE id = $1`, f.createChannel(f.owner, "approval").ID)
	assert.Equal(t, QueuedChannels{f.channel.ID}, f.enqueueEvent(newApprovalEvent("/")))
}

func TestSendNextSignsMessageAndOmitsArguments(t *testing.T) {
	f := newFixture(t)
	event := newApprovalEvent("/approvals/1")
	event.Request = &Request{ID: ids.New(), Status: "pending", Call: &Call{UserID: f.owner.UserID, ArgumentsSummary: redact.Summary{Summary: "private-argument"}}}
	f.enqueueEvent(event)
	assert.Zero(t, f.sendOrAbandonNext())
	assert.True(t, f.sendOrAbandonNext().Empty)
	require.Len(t, f.bodies, 1)

	verifier, err := standardwebhooks.NewWebhook(f.channel.Secret)
	require.NoError(t, err)
	require.NoError(t, verifier.Verify(f.bodies[0], f.lastHeader))
	var message Message
	require.NoError(t, json.Unmarshal(f.bodies[0], &message))
	assert.Equal(t, "https://toolgate.example/approvals/1", message.URL)
	assert.Contains(t, message.Names, f.owner.UserID)
	assert.NotContains(t, string(f.bodies[0]), "private-argument")
}

func TestSendNextRetriesOldestNotificationBeforeLaterOnes(t *testing.T) {
	f := newFixture(t)
	f.enqueueEvent(newApprovalEvent("/first"))
	f.enqueueEvent(newApprovalEvent("/second"))
	f.responseStatus = http.StatusServiceUnavailable
	assert.InEpsilon(t, time.Second, f.sendOrAbandonNext().DueIn, 0.2)
	f.execSQL(`UPDATE notifications SET due_at = now() + interval '1 hour' WHERE attempts > 0`)
	assert.Positive(t, f.sendOrAbandonNext().DueIn)
	require.Len(t, f.bodies, 1, "neither notification may be sent before the retry is due")

	f.responseStatus = http.StatusOK
	f.execSQL(`UPDATE notifications SET due_at = now()`)
	f.sendOrAbandonNext()
	assert.Equal(t, f.bodies[0], f.bodies[1], "a retry must have the same ID and body")
	assert.Equal(t, []string{"sent", "pending"}, f.listStatuses())
}

func TestSendNextFailsNotificationOnPermanentRejection(t *testing.T) {
	f := newFixture(t)
	for range 3 {
		f.enqueueEvent(newApprovalEvent("/"))
	}
	f.responseStatus = http.StatusBadRequest
	f.sendOrAbandonNext()
	assert.Equal(t, []string{"failed", "pending", "pending"}, f.listStatuses())
	channels, err := f.ListChannels(t.Context(), f.owner, jsonapi.None{})
	require.NoError(t, err)
	assert.Contains(t, channels[0].LastError, "400")
	assert.NotContains(t, string(jsonapi.MustMarshal(channels)), "secret-path", "the response body echoes the URL's path")

	f.responseStatus = http.StatusGone
	f.sendOrAbandonNext()
	f.sendOrAbandonNext()
	assert.Equal(t, []string{"failed", "failed", "failed"}, f.listStatuses())
	assert.Len(t, f.bodies, 2, "HTTP 410 must disable the channel")
	_, err = f.RetryChannel(t.Context(), f.owner, jsonapi.ByID{ID: f.channel.ID})
	assert.Equal(t, "channel_disabled", apierror.From(err).Code)
}

func TestRetryChannelSkipsObsoleteNotifications(t *testing.T) {
	f := newFixture(t)
	cleared, active := ActiveAlert{Alert: Alert{Reason: "health", SubjectIDs: []string{"a"}}}, ActiveAlert{Alert: Alert{Reason: "health", SubjectIDs: []string{"b"}}}
	require.NoError(t, f.EnqueueNewAlerts(t.Context(), f.channel.ID, []ActiveAlert{cleared}))
	require.NoError(t, f.EnqueueNewAlerts(t.Context(), f.channel.ID, []ActiveAlert{active}))
	f.enqueueEvent(Event{Type: EventRequested, Request: &Request{ID: ids.New(), Status: "pending"}})
	f.execSQL(`UPDATE notifications SET status = 'failed'`)

	_, err := f.RetryChannel(t.Context(), testdb.CreateCompany(t, f.Pool), jsonapi.ByID{ID: f.channel.ID})
	require.True(t, apierror.IsNotFound(err), "another company must not find the channel")
	_, err = f.RetryChannel(t.Context(), f.owner, jsonapi.ByID{ID: f.channel.ID})
	require.NoError(t, err)
	assert.Equal(t, []string{"skipped", "pending", "skipped"}, f.listStatuses())
}

func TestEnqueueNewAlertsSendsEachSubjectOncePerOccurrence(t *testing.T) {
	f := newFixture(t)
	for _, subjectIDs := range [][]string{{"a"}, {"a"}, {"a", "b"}, {"b"}, {"a", "b"}} {
		require.NoError(t, f.EnqueueNewAlerts(t.Context(), f.channel.ID, []ActiveAlert{{Alert: Alert{Reason: "health", SubjectIDs: subjectIDs}}}))
	}
	assert.Equal(t, []string{`["a"]`, `["b"]`, `["a"]`}, f.queryStrings(`SELECT event #>> '{concern,subjectIds}' FROM notifications ORDER BY id`))
}

func TestNewPlainTextEscapesMarkupAndTruncatesAtRuneBoundary(t *testing.T) {
	assert.Equal(t, "&lt;!channel&gt; &amp;", newPlainText("<!channel> &", maxHeaderText).Text)
	truncated := newPlainText(strings.Repeat("漢<", 100), maxHeaderText).Text
	assert.LessOrEqual(t, len(truncated), maxHeaderText)
	assert.True(t, utf8.ValidString(truncated))
	assert.Regexp(t, `(漢|&lt;)…$`, truncated)
}
