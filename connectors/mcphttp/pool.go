package mcphttp

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

const (
	// maxServers is the size of the caches of protocol revisions and of whether a server issues session IDs.
	maxServers = 20_000
	// maxConcurrentDeletes bounds the DELETE requests in flight.
	maxConcurrentDeletes = 64
	// controlRequestTimeout bounds a DELETE, a ping or a cancellation, and the wait for all DELETE requests at shutdown.
	controlRequestTimeout = 5 * time.Second
)

type identityKey struct {
	serverKey
	identityID ids.UUID
}

type sessionKey struct {
	identityKey
	owner string                    // a caller's session key, a unique value for one listing or listener, or empty for sessionScope shared
	modes mcpproto.ElicitationModes // declared in the handshake
}

// pooledSession is one handshake and its result. session and failure may be read once done is closed.
type pooledSession struct {
	key     sessionKey
	done    chan struct{}
	session session
	failure *connectors.Failure

	needsVerification atomic.Bool // see sessionPossiblyExpired

	// Guarded by the pool's lock.
	refCount  int // requests in flight and running tasks, the handshake included
	removed   bool
	idleTimer *time.Timer
	terminate func(context.Context) // sends DELETE with the latest credential; nil if the server has no session to terminate
}

// sessionPool caches each caller's session, subject to --max-upstream-sessions and --upstream-session-idle.
// Its lock is never held during I/O.
type sessionPool struct {
	idleTimeout time.Duration
	deletes     sync.WaitGroup
	deleteSlots chan struct{}
	tasks       mcpwire.TaskRefs[*pooledSession]

	mu               sync.Mutex
	protocols        *simplelru.LRU[serverKey, serverProtocol]
	listChangedByURL *simplelru.LRU[string, bool]
	// probes has one handshake per identity. If that returned no session ID and no cookie, all callers reuse it instead of performing their own.
	probes   *simplelru.LRU[identityKey, *pooledSession]
	sessions *simplelru.LRU[sessionKey, *pooledSession]
}

func newSessionPool(instanceLimits limits.Limits) *sessionPool {
	pool := &sessionPool{idleTimeout: instanceLimits.UpstreamSessionIdle, deleteSlots: make(chan struct{}, maxConcurrentDeletes)}
	// NewLRU fails only for a size below 1.
	pool.protocols, _ = simplelru.NewLRU[serverKey, serverProtocol](maxServers, nil)
	pool.listChangedByURL, _ = simplelru.NewLRU[string, bool](maxServers, nil)
	pool.probes, _ = simplelru.NewLRU[identityKey, *pooledSession](maxServers, nil)
	pool.sessions, _ = simplelru.NewLRU(max(instanceLimits.UpstreamSessions, 1), func(_ sessionKey, s *pooledSession) {
		s.removed = true
		pool.terminateIfUnused(s)
	})
	return pool
}

// acquire returns the session for key, which the caller must release. If isNew, the caller must also run the handshake.
// The result may be another owner's handshake in progress, which is valid for key only if it is not stateful.
func (pool *sessionPool) acquire(key sessionKey) (s *pooledSession, isNew bool) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	s, found := pool.sessions.Get(key)
	if !found {
		probe, hasProbe := pool.probes.Get(key.identityKey)
		if hasProbe && !probe.isStateful() {
			s = probe
		} else {
			s, isNew = &pooledSession{key: key, done: make(chan struct{}), refCount: 1}, true
			pool.sessions.Add(key, s)
		}
		if !hasProbe {
			pool.probes.Add(key.identityKey, s)
		}
	}
	s.refCount++
	return s, isNew
}

// retain adds a reference to s, for which the caller already has one.
func (pool *sessionPool) retain(s *pooledSession) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	s.refCount++
}

// addSession stores a copy of a shared session that has received a cookie, so that only the owner of key sends that cookie.
func (pool *sessionPool) addSession(key sessionKey, owned session) {
	s := &pooledSession{key: key, done: make(chan struct{}), session: owned, refCount: 1}
	close(s.done)
	defer pool.release(s)
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if s.removed = pool.sessions.Contains(key); !s.removed {
		pool.sessions.Add(key, s)
	}
}

// isStateful reports whether the handshake has completed with a session that only its owner may use.
func (s *pooledSession) isStateful() bool {
	select {
	case <-s.done:
		return s.session.cookies != nil
	default:
		return false
	}
}

// finishHandshake publishes the result in s, and releases the handshake's reference to s.
func (pool *sessionPool) finishHandshake(s *pooledSession, terminate func(context.Context)) {
	defer pool.release(s)
	pool.mu.Lock()
	defer pool.mu.Unlock()
	defer close(s.done)
	if s.session.hasServerState() {
		s.terminate = terminate
	}
	if s.failure != nil {
		pool.invalidateSession(s)
		return
	}
	pool.protocols.Add(s.key.serverKey, serverProtocol{isModern: s.session.isModern(), isSSE: s.session.stream != nil})
	pool.listChangedByURL.Add(s.key.url, s.session.listChanged != mcpproto.ListChangedFilter{})
	if s.session.cookies == nil {
		pool.probes.Add(s.key.identityKey, s)
		pool.removeSession(s)
	}
}

// release drops one reference to s, and starts the idle timer when none remains.
func (pool *sessionPool) release(s *pooledSession) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	switch s.refCount--; {
	case s.removed:
		pool.terminateIfUnused(s)
	case s.refCount > 0:
	case s.idleTimer == nil:
		s.idleTimer = time.AfterFunc(pool.idleTimeout, func() { pool.expireSession(s) })
	default:
		s.idleTimer.Reset(pool.idleTimeout)
	}
}

func (pool *sessionPool) expireSession(s *pooledSession) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if s.refCount == 0 {
		pool.removeSession(s)
	}
}

// recordResponse updates s according to status. terminate replaces the previous function, whose credential may have expired.
func (pool *sessionPool) recordResponse(s *pooledSession, status sessionStatus, terminate func(context.Context)) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if status == sessionUnknown && s.session.stream == nil {
		s.terminate = nil
	} else if s.terminate != nil {
		s.terminate = terminate
	}
	if status == sessionPossiblyExpired {
		s.needsVerification.Store(true)
	} else if status != sessionValid && (!s.removed || !s.session.hasServerState()) {
		pool.invalidateSession(s)
	}
}

// invalidateSession removes s and the cached state of its server, which may have restarted with another revision. The lock must be held.
func (pool *sessionPool) invalidateSession(s *pooledSession) {
	if probe, _ := pool.probes.Peek(s.key.identityKey); probe == s {
		pool.probes.Remove(s.key.identityKey)
	}
	pool.protocols.Remove(s.key.serverKey)
	pool.removeSession(s)
}

// removeSession removes s from the pool, unless another session has replaced it. The lock must be held.
func (pool *sessionPool) removeSession(s *pooledSession) {
	if current, _ := pool.sessions.Peek(s.key); current == s {
		pool.sessions.Remove(s.key)
	}
	s.removed = true
}

// terminateIfUnused asynchronously terminates a removed session that has no references. The lock must be held.
func (pool *sessionPool) terminateIfUnused(s *pooledSession) {
	if s.refCount > 0 {
		return
	}
	if s.idleTimer != nil {
		s.idleTimer.Stop()
	}
	if terminate := s.terminate; terminate != nil {
		s.terminate = nil
		pool.deletes.Go(func() {
			pool.deleteSlots <- struct{}{}
			defer func() { <-pool.deleteSlots }()
			ctx, cancel := context.WithTimeout(context.Background(), controlRequestTimeout)
			defer cancel()
			terminate(ctx)
		})
	}
}

// discardSession terminates the session for key once it has no references.
func (pool *sessionPool) discardSession(key sessionKey) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	pool.sessions.Remove(key)
}

// serverProtocol is the result of a server's latest handshake, with which the next one skips the requests that would fail.
type serverProtocol struct{ isModern, isSSE bool }

func (pool *sessionPool) getProtocol(server serverKey) (_ serverProtocol, isCached bool) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	return pool.protocols.Get(server)
}

// close terminates every idle session, and waits up to controlRequestTimeout for the DELETE requests.
func (pool *sessionPool) close() {
	pool.mu.Lock()
	pool.sessions.Purge()
	pool.mu.Unlock()
	done := make(chan struct{})
	go func() {
		pool.deletes.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(controlRequestTimeout):
	}
}
