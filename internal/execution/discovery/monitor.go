package discovery

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
	"toolgate/internal/platform/retry"
)

const (
	// ConfigChangesKey is published by the SQL trigger notify_config_change when any company's config version changes.
	ConfigChangesKey = "config-changes"
	// minCheckInterval coalesces a burst of changes into one query.
	minCheckInterval = 200 * time.Millisecond
)

// ErrShutdown is the cause with which a subscription ends when the process shuts down.
var ErrShutdown = apierror.New(apierror.KindUnavailable, "service_unavailable", "The server is shutting down").WithRetryAfter(time.Second)

// Monitor reports configuration changes and revocations to the subscribers in this process, with one query for all of them.
type Monitor struct {
	authenticator *identity.Authenticator
	hub           *pubsub.Hub
	log           *slog.Logger

	runningCtx context.Context // canceled at shutdown
	stop       context.CancelFunc

	mu            sync.Mutex
	subscriptions map[*Subscription]struct{}
}

// Subscription follows the configuration of one caller's company, while the caller's token is valid.
type Subscription struct {
	// Versions receives the company's config version after it has changed. An unread version is replaced by a newer one.
	Versions chan int64

	tokenID ids.UUID
	version int64 // the last value sent to Versions; used only by Monitor.Run
	cancel  context.CancelCauseFunc
}

// NewMonitor returns a Monitor with no subscriptions.
func NewMonitor(authenticator *identity.Authenticator, hub *pubsub.Hub, log *slog.Logger) *Monitor {
	m := &Monitor{authenticator: authenticator, hub: hub, log: log, subscriptions: map[*Subscription]struct{}{}}
	m.runningCtx, m.stop = context.WithCancel(context.Background())
	return m
}

// Subscribe returns a subscription for actor that lasts until ctx is done. The returned context is also canceled
// when actor's token is no longer valid, with the authentication error as its cause, and at shutdown, with ErrShutdown.
func (m *Monitor) Subscribe(ctx context.Context, actor access.Actor) (context.Context, *Subscription) {
	ctx, cancel := context.WithCancelCause(ctx)
	s := &Subscription{Versions: make(chan int64, 1), tokenID: actor.TokenID, version: actor.ConfigVersion, cancel: cancel}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.subscriptions[s] = struct{}{}
	unregister := context.AfterFunc(m.runningCtx, func() { cancel(ErrShutdown) })
	context.AfterFunc(ctx, func() {
		unregister()
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.subscriptions, s)
	})
	return ctx, s
}

// CountSubscriptions returns the number of open subscriptions.
func (m *Monitor) CountSubscriptions() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.subscriptions)
}

// Run updates the subscriptions after each notification from the database, until ctx is done.
// Its periodic check detects expired tokens and lost notifications.
func (m *Monitor) Run(ctx context.Context) {
	go func() {
		defer m.stop()
		select {
		case <-m.hub.Done():
		case <-ctx.Done():
		}
	}()
	changes, revocations := m.hub.Watch(ConfigChangesKey), m.hub.Watch(invocation.RevocationsKey)
	defer changes.Close()
	defer revocations.Close()
	for retry.Sleep(ctx, minCheckInterval) {
		select {
		case <-ctx.Done():
			return
		case <-changes.C:
		case <-revocations.C:
		case <-time.After(pubsub.FallbackPollInterval):
		}
		if err := m.updateSubscriptions(ctx); err != nil && ctx.Err() == nil {
			m.log.Debug("tokens of MCP streams not checked", "error", err)
		}
	}
}

func (m *Monitor) updateSubscriptions(ctx context.Context) error {
	byToken := m.groupByToken()
	if len(byToken) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, pubsub.FallbackPollInterval)
	defer cancel()
	states, err := m.authenticator.CheckTokens(ctx, access.GatewayToken, slices.Collect(maps.Keys(byToken)))
	for _, state := range states {
		for _, s := range byToken[state.TokenID] {
			s.applyState(state)
		}
	}
	return err
}

func (m *Monitor) groupByToken() map[ids.UUID][]*Subscription {
	m.mu.Lock()
	defer m.mu.Unlock()
	byToken := map[ids.UUID][]*Subscription{}
	for s := range m.subscriptions {
		byToken[s.tokenID] = append(byToken[s.tokenID], s)
	}
	return byToken
}

func (s *Subscription) applyState(state identity.TokenState) {
	if state.Err != nil {
		s.cancel(state.Err)
	} else if state.ConfigVersion > s.version {
		s.version = state.ConfigVersion
		select {
		case <-s.Versions:
		default:
		}
		s.Versions <- s.version
	}
}
