package mcpwire

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const unsubscribeTimeout = 5 * time.Second

// RequestSender sends a request in one session. It must be safe for concurrent use.
type RequestSender func(context.Context, Request) (Message, error)

// SubscriptionSet has the resource subscriptions of one session. The zero value is ready for use.
type SubscriptionSet struct {
	mu          sync.Mutex
	entries     []*subscriptionEntry
	requestLock *semaphore.Weighted // see lockRequests
}

type subscriptionEntry struct {
	*connectors.Subscription
	listenID     int64     // the ID of its subscriptions/listen request; 0 in a legacy revision
	acknowledged chan bool // receives whether the acknowledgment of that request has the URI
}

// Subscribe serves a call that has a Subscription, and returns once the server has accepted it. It uses send until the subscription has ended.
func (s *SubscriptionSet) Subscribe(ctx context.Context, revision string, call connectors.Call, send RequestSender) (jsontext.Value, error) {
	subscribe := s.subscribeLegacy
	if revision == mcpproto.ModernRevision {
		subscribe = s.subscribeModern
	}
	if err := subscribe(ctx, call.Subscription, send); err != nil {
		return nil, err
	}
	return jsontext.Value("{}"), nil
}

func (s *SubscriptionSet) subscribeLegacy(ctx context.Context, subscription *connectors.Subscription, send RequestSender) error {
	unlock, err := s.lockRequests(ctx)
	if err != nil {
		return newSubscribeTimeoutFailure()
	}
	defer unlock()
	entry := &subscriptionEntry{Subscription: subscription}
	s.addEntry(entry)
	if _, err := send(ctx, newRequest(mcpproto.MethodSubscribe, mcpproto.ResourceParams{URI: entry.URI})); err != nil {
		s.removeEntry(entry)
		return err
	}
	context.AfterFunc(entry.Context, func() { s.unsubscribeLegacy(entry, send) })
	return nil
}

// unsubscribeLegacy sends resources/unsubscribe, unless another subscription in the session has the same URI.
func (s *SubscriptionSet) unsubscribeLegacy(entry *subscriptionEntry, send RequestSender) {
	unlock, _ := s.lockRequests(context.Background()) // fails only if its context is done
	defer unlock()
	if isURIInUse := s.removeEntry(entry); !isURIInUse {
		ctx, cancel := context.WithTimeout(context.Background(), unsubscribeTimeout)
		defer cancel()
		_, _ = send(ctx, newRequest(mcpproto.MethodUnsubscribe, mcpproto.ResourceParams{URI: entry.URI})) // further updates match no entry
	}
}

// lockRequests serializes the legacy requests, so that resources/unsubscribe cannot remove a newer subscription to its URI.
func (s *SubscriptionSet) lockRequests(ctx context.Context) (unlock func(), _ error) {
	s.mu.Lock()
	if s.requestLock == nil {
		s.requestLock = semaphore.NewWeighted(1)
	}
	s.mu.Unlock()
	return func() { s.requestLock.Release(1) }, s.requestLock.Acquire(ctx, 1)
}

// subscribeModern sends a subscriptions/listen request that stays open until the subscription ends.
func (s *SubscriptionSet) subscribeModern(ctx context.Context, subscription *connectors.Subscription, send RequestSender) error {
	request := NewListenRequest(mcpproto.NotificationFilter{ResourceURIs: []string{subscription.URI}})
	entry := &subscriptionEntry{Subscription: subscription, listenID: request.ID, acknowledged: make(chan bool, 1)}
	s.addEntry(entry)
	listenErr := make(chan error, 1)
	go func() {
		defer entry.End()
		defer s.removeEntry(entry)
		_, err := send(entry.Context, request)
		listenErr <- err
	}()
	select {
	case isAccepted := <-entry.acknowledged:
		if isAccepted {
			return nil
		}
	case err := <-listenErr:
		if err != nil {
			return err
		}
	case <-ctx.Done():
		return newSubscribeTimeoutFailure()
	}
	return NewSubscriptionUnsupportedFailure("it did not acknowledge the URI")
}

func newSubscribeTimeoutFailure() error {
	return &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeTimeout, Retryable: true, Message: "The upstream did not accept the subscription before the timeout"}
}

// NewSubscriptionUnsupportedFailure returns the failure for an upstream that would send no updates, because of cause.
func NewSubscriptionUnsupportedFailure(cause string) error {
	return newRejectedResponseFailure(connectors.CodeSubscriptionUnsupported, "The upstream does not support a subscription to this resource: %s", cause)
}

func (s *SubscriptionSet) addEntry(entry *subscriptionEntry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.entries = append(s.entries, entry)
}

func (s *SubscriptionSet) removeEntry(entry *subscriptionEntry) (isURIInUse bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.entries = slices.DeleteFunc(s.entries, func(other *subscriptionEntry) bool { return other == entry })
	return slices.ContainsFunc(s.entries, func(other *subscriptionEntry) bool { return other.URI == entry.URI })
}

// IsEmpty reports whether the session has no subscription.
func (s *SubscriptionSet) IsEmpty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.entries) == 0
}

// EndAll ends every subscription, after the stream that carries the updates has ended.
func (s *SubscriptionSet) EndAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, entry := range s.entries {
		entry.End()
	}
}

// HandleNotification passes an update or an acknowledgment to its subscriptions. It ignores any other message.
func (s *SubscriptionSet) HandleNotification(m Message) {
	if m.Method != mcpproto.ResourceUpdatedMethod && m.Method != mcpproto.AcknowledgedMethod {
		return
	}
	var notification mcpproto.SubscriptionMessage
	if json.Unmarshal(m.Params, &notification) != nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, entry := range s.entries {
		switch id := notification.Meta.SubscriptionID; {
		case entry.listenID != 0 && !jsonapi.IsNull(id) && ParseID(id) != entry.listenID:
		case m.Method == mcpproto.AcknowledgedMethod:
			select {
			case entry.acknowledged <- notification.Notifications != nil && slices.Contains(notification.Notifications.ResourceURIs, entry.URI):
			default: // a duplicate, or a legacy subscription
			}
		case notification.URI == entry.URI:
			entry.OnUpdate()
		}
	}
}
