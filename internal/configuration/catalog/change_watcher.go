package catalog

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/retry"
)

const (
	// maxListeners bounds the listeners of one process. The scheduled refresh still covers any other connection.
	maxListeners = 1000
	// maxListenDuration is the interval at which a listener reloads its connection and credential.
	maxListenDuration = 15 * time.Minute
	minListenBackoff  = time.Second

	// A connection's notifications cause refreshBurst refreshes immediately, and then one in each refreshInterval.
	refreshBurst    = 5
	refreshInterval = 30 * time.Second
	// refreshDelay merges the notifications that a server sends for one change.
	refreshDelay           = 200 * time.Millisecond
	maxConcurrentRefreshes = 16
)

// ChangeWatcher refreshes a connection's catalog when its upstream notifies a list change. It is a connectors.ListChangeObserver.
// A process has at most one listener for each connection, which uses the account that a background refresh uses.
type ChangeWatcher struct {
	syncer       *Syncer
	idleTimeout  time.Duration // a listener stops after this time without a handshake or a new catalog
	log          *slog.Logger
	refreshSlots chan struct{}

	ctx        context.Context
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	mu        sync.Mutex
	listeners map[ConnectionRef]*listener
	refreshes map[ConnectionRef]chan struct{} // each channel has a capacity of 1
}

type listener struct {
	stop      context.CancelFunc
	idleTimer *time.Timer
	target    string // see getListenTarget; empty until the connection is loaded; guarded by the watcher's lock
}

// NewChangeWatcher returns a watcher that observes every kind of services. The caller must close it.
func NewChangeWatcher(services Services, log *slog.Logger) *ChangeWatcher {
	w := &ChangeWatcher{
		syncer: services.Syncer, idleTimeout: services.Config.Limits.UpstreamSessionIdle, log: log, refreshSlots: make(chan struct{}, maxConcurrentRefreshes),
		listeners: map[ConnectionRef]*listener{}, refreshes: map[ConnectionRef]chan struct{}{},
	}
	w.ctx, w.cancel = context.WithCancel(context.Background())
	for _, kind := range services.Config.Kinds {
		if kind.SetListChangeObserver != nil {
			kind.SetListChangeObserver(w)
		}
	}
	return w
}

// Close stops all listeners and refreshes, and waits for them.
func (w *ChangeWatcher) Close() {
	w.mu.Lock()
	w.cancel()
	w.mu.Unlock()
	w.goroutines.Wait()
}

// SyncListeners starts, restarts and stops the listeners of a company to match its newly compiled catalog.
func (w *ChangeWatcher) SyncListeners(companyID ids.UUID, catalog *Catalog) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for ref, l := range w.listeners {
		if ref.CompanyID == companyID && l.target != "" && l.target != getListenTarget(catalog.FindConnection(ref.ConnectionID)) {
			l.stop()
			delete(w.listeners, ref)
		}
	}
	for _, connection := range catalog.connections {
		if getListenTarget(connection) != "" {
			w.startListenerLocked(ConnectionRef{companyID, connection.ID})
		}
	}
}

// getListenTarget identifies the destination and account of a connection's listener. It returns "" if c, which may be nil, needs none.
func getListenTarget(c *CompiledConnection) string {
	if c == nil || c.Disabled || c.defaultAccount == nil || c.defaultAccount.unusableErr != nil {
		return ""
	}
	if source, ok := c.Upstream.(connectors.ListChangeSource); !ok || !source.DeclaresListChanged() {
		return ""
	}
	return c.Upstream.GetDestination() + " " + c.defaultAccount.Fingerprint
}

// StartListener implements connectors.ListChangeObserver.
func (w *ChangeWatcher) StartListener(companyID, connectionID ids.UUID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.startListenerLocked(ConnectionRef{companyID, connectionID})
}

func (w *ChangeWatcher) startListenerLocked(ref ConnectionRef) {
	if l := w.listeners[ref]; l != nil {
		l.idleTimer.Reset(w.idleTimeout)
		return
	}
	if w.ctx.Err() != nil || len(w.listeners) >= maxListeners {
		return
	}
	ctx, stop := context.WithCancel(w.ctx)
	l := &listener{stop: stop, idleTimer: time.AfterFunc(w.idleTimeout, stop)}
	w.listeners[ref] = l
	w.goroutines.Go(func() {
		defer stop()
		w.runListener(ctx, ref, l)
		w.mu.Lock()
		defer w.mu.Unlock()
		if l.idleTimer.Stop(); w.listeners[ref] == l {
			delete(w.listeners, ref)
		}
	})
}

// runListener listens until ctx is done or the connection needs no listener. It reconnects with an exponential back-off.
func (w *ChangeWatcher) runListener(ctx context.Context, ref ConnectionRef, l *listener) {
	for backoff := minListenBackoff; ; backoff = min(2*backoff, maxListenDuration) {
		p, err := w.syncer.beginProbe(ctx, ref.CompanyID, ref.ConnectionID)
		target := getListenTarget(p.compiled)
		if apierror.From(err) != nil || err == nil && target == "" {
			return
		}
		startedAt := time.Now()
		if err == nil {
			w.mu.Lock()
			l.target = target
			w.mu.Unlock()
			err = w.listenOnce(ctx, ref, p.compiled)
		}
		if err == nil { // the upstream has no stream for notifications
			backoff = maxListenDuration
		} else if time.Since(startedAt) > refreshInterval {
			backoff = minListenBackoff
		}
		if !retry.Sleep(ctx, backoff) {
			return
		}
	}
}

func (w *ChangeWatcher) listenOnce(ctx context.Context, ref ConnectionRef, c *CompiledConnection) error {
	ctx, cancel := context.WithTimeout(ctx, maxListenDuration)
	defer cancel()
	credential, err := w.syncer.credentials.UnsealCredential(ctx, c.defaultAccount)
	if err != nil {
		return err
	}
	return c.Upstream.(connectors.ListChangeSource).ListenForChanges(ctx, credential, func() { w.RequestRefresh(ref.CompanyID, ref.ConnectionID) })
}

// RequestRefresh implements connectors.ListChangeObserver. A request during a refresh causes one more.
func (w *ChangeWatcher) RequestRefresh(companyID, connectionID ids.UUID) {
	ref := ConnectionRef{companyID, connectionID}
	w.mu.Lock()
	defer w.mu.Unlock()
	requests := w.refreshes[ref]
	if requests == nil && w.ctx.Err() == nil {
		requests = make(chan struct{}, 1)
		w.refreshes[ref] = requests
		w.goroutines.Go(func() { w.runRefreshes(ref, requests) })
	}
	select {
	case requests <- struct{}{}:
	default:
	}
}

// runRefreshes serves the refresh requests of one connection, until none has arrived for the time in which its rate limit resets.
func (w *ChangeWatcher) runRefreshes(ref ConnectionRef, requests chan struct{}) {
	limiter := rate.NewLimiter(rate.Every(refreshInterval), refreshBurst)
	for {
		select {
		case <-w.ctx.Done():
			return
		case <-time.After(refreshBurst * refreshInterval):
			if w.removeIfIdle(ref) {
				return
			}
		case <-requests:
			if !retry.Sleep(w.ctx, max(limiter.Reserve().Delay(), refreshDelay)) {
				return
			}
			w.refreshConnection(ref, requests)
		}
	}
}

func (w *ChangeWatcher) refreshConnection(ref ConnectionRef, requests chan struct{}) {
	w.refreshSlots <- struct{}{}
	defer func() { <-w.refreshSlots }()
	if len(requests) > 0 { // this refresh also serves a request that arrived during the delay
		<-requests
	}
	if err := w.syncer.RefreshInBackground(w.ctx, ref); err != nil && w.ctx.Err() == nil {
		w.log.Warn("failed to refresh the catalog", "connection", ref.ConnectionID, "error", err)
	}
}

func (w *ChangeWatcher) removeIfIdle(ref ConnectionRef) (isRemoved bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if isRemoved = len(w.refreshes[ref]) == 0; isRemoved {
		delete(w.refreshes, ref)
	}
	return isRemoved
}
