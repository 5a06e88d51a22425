package pubsub

import (
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

// End-to-end tests cannot detect a lost notification, because watchers poll at FallbackPollInterval. These tests do not poll.

func TestMain(m *testing.M) { testdb.RunTests(m) }

func receiveValue(t *testing.T, w *Watcher) any {
	t.Helper()
	select {
	case value := <-w.C:
		return value
	case <-time.After(time.Minute):
		require.FailNow(t, "no notification was received", w.key)
		return nil
	}
}

func TestSlowWatcherRetainsLatestValuesWithoutBlockingPublisher(t *testing.T) {
	hub := NewHub()
	singleValue, buffered, closed := hub.Watch("call"), hub.WatchBuffered(2, "call"), hub.Watch("call")
	closed.Close()
	for value := range 5 {
		hub.Publish("call", value)
	}
	assert.Equal(t, []any{4, 3, 4}, []any{receiveValue(t, singleValue), receiveValue(t, buffered), receiveValue(t, buffered)})
	assert.Empty(t, closed.C)
	singleValue.Close()
	buffered.Close()
	assert.Empty(t, hub.watchers)
}

func TestBridgeForwardsNotificationsAndReconnects(t *testing.T) {
	pool := testdb.NewPool(t)
	publisher, subscriber := NewHub(), NewHub()
	var bridges sync.WaitGroup
	t.Cleanup(bridges.Wait)
	listening := subscriber.Watch("listening")
	bridges.Go(func() { subscriber.RunBridge(t.Context(), pool, slog.New(slog.DiscardHandler)) })
	receiveValue(t, listening)

	// These keys are queued before the bridge starts, and exceed one NOTIFY payload.
	watchers := make([]*Watcher, 1000)
	for i := range watchers {
		watchers[i] = subscriber.Watch("approvals/" + string(ids.New()))
		publisher.Publish(watchers[i].key, "for this process only")
	}
	const textCount = 64
	longText, textWatcher := strings.Repeat("x", 400), subscriber.WatchBuffered(textCount, "texts")
	for range textCount {
		publisher.PublishRemote(textWatcher.key, longText)
	}
	bridges.Go(func() { publisher.RunBridge(t.Context(), pool, slog.New(slog.DiscardHandler)) })
	for range textCount {
		assert.Equal(t, longText, receiveValue(t, textWatcher))
	}
	for _, w := range watchers {
		assert.Nil(t, receiveValue(t, w))
	}

	require.Empty(t, listening.C)
	_, err := pool.Exec(t.Context(), `
		SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND starts_with(query, 'LISTEN')`)
	require.NoError(t, err)
	receiveValue(t, listening) // reconnecting notifies every watcher
	publisher.Publish(listening.key, nil)
	receiveValue(t, listening)
}
