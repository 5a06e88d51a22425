// Package pubsub notifies waiting requests of committed changes. Delivery is best effort:
// watchers also poll the ledger, so a lost notification only adds latency.
package pubsub

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// FallbackPollInterval is how long a watcher waits for a notification before it rereads the ledger.
const FallbackPollInterval = 5 * time.Second

// Hub delivers published keys to the watchers in this process and, through RunBridge, in other processes.
type Hub struct {
	mu          sync.Mutex
	watchers    map[string][]*Watcher
	outbox      map[string]struct{} // keys not yet sent to other processes
	messages    []string            // the unsent arguments of PublishRemote, in order
	outboxReady chan struct{}
	done        chan struct{}
}

// NewHub returns a hub with no watchers.
func NewHub() *Hub {
	return &Hub{
		watchers: map[string][]*Watcher{}, outbox: map[string]struct{}{},
		outboxReady: make(chan struct{}, 1), done: make(chan struct{}),
	}
}

// Close signals that the process is shutting down, so that long polls respond immediately.
func (h *Hub) Close() { close(h.done) }

// Done returns a channel that Close closes.
func (h *Hub) Done() <-chan struct{} { return h.done }

// Watcher receives the latest values published under one key.
type Watcher struct {
	// C receives the published value, or nil for a notification without one.
	C   chan any
	hub *Hub
	key string
}

// Watch subscribes to key. Call it before reading the ledger, so that no change between the two is missed.
func (h *Hub) Watch(key string) *Watcher { return h.WatchBuffered(1, key) }

// WatchBuffered is Watch with a buffer of up to capacity unread values.
func (h *Hub) WatchBuffered(capacity int, key string) *Watcher {
	w := &Watcher{C: make(chan any, capacity), hub: h, key: key}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.watchers[key] = append(h.watchers[key], w)
	return w
}

// Close unsubscribes the watcher.
func (w *Watcher) Close() {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	others := slices.DeleteFunc(w.hub.watchers[w.key], func(other *Watcher) bool { return other == w })
	if len(others) == 0 {
		delete(w.hub.watchers, w.key)
	} else {
		w.hub.watchers[w.key] = others
	}
}

// Publish notifies the watchers of key of a committed change. Those in this process receive value, and those in other processes nil.
func (h *Hub) Publish(key string, value any) {
	h.mu.Lock()
	h.outbox[key] = struct{}{}
	h.deliver(key, value)
	h.mu.Unlock()
	h.signalOutbox()
}

// PublishRemote delivers text to the watchers of key in other processes. text must be short, and contain no white space.
func (h *Hub) PublishRemote(key, text string) {
	h.mu.Lock()
	h.messages = append(h.messages, key+textSeparator+text)
	h.mu.Unlock()
	h.signalOutbox()
}

// IsWatched reports whether key has a watcher in this process.
func (h *Hub) IsWatched(key string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.watchers[key]) > 0
}

func (h *Hub) signalOutbox() {
	select {
	case h.outboxReady <- struct{}{}:
	default:
	}
}

// PublishLocal is Publish for only the watchers in this process.
func (h *Hub) PublishLocal(key string, value any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.deliver(key, value)
}

func (h *Hub) deliver(key string, value any) {
	for _, w := range h.watchers[key] {
		if len(w.C) == cap(w.C) {
			select {
			case <-w.C: // discard the oldest value
			default:
			}
		}
		w.C <- value
	}
}

func (h *Hub) notifyAllWatchers() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for key := range h.watchers {
		h.deliver(key, nil)
	}
}

func (h *Hub) drainOutbox() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	keys := slices.AppendSeq(h.messages, maps.Keys(h.outbox))
	clear(h.outbox)
	h.messages = nil
	return keys
}
