package mcpstdio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"sync"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
)

// Values of connectors.Delay.Code.
const (
	codeStarting = connectors.CodeRuntimeStarting
	codeBackoff  = "runtime_restart_backoff"
	codeCapacity = "runtime_capacity_unavailable"
)

// Pool manages one worker's stdio processes. Its lock is never held during I/O.
type Pool struct {
	Limits     limits.Limits
	TaskQueues []string // the task queues whose pinned connections run on this worker
	Sandbox    Sandbox
	Log        *slog.Logger
	// RecordLease audits that a process is about to receive the secrets in secretKeys. If it fails, the process is not started.
	RecordLease func(ctx context.Context, slot connectors.Slot, secretKeys []string) error
	// OnChange is called when a process has started or exited. It must not block.
	OnChange func()

	tasks mcpwire.TaskRefs[*process]

	mu        sync.Mutex
	servers   map[serverKey]*serverState
	waiters   []*slot               // waiting for capacity, in arrival order
	processes map[*process]struct{} // all processes that have not exited
	closed    bool
}

// acquire returns the process for credential once it is ready. The caller must release it.
func (pool *Pool) acquire(ctx context.Context, u *upstream, credential connectors.Credential) (*process, *connectors.Delay) {
	for {
		p, delay := pool.getOrStartProcess(ctx, u, credential)
		if delay != nil {
			return nil, delay
		}
		select {
		case <-p.ready:
		case <-p.ctx.Done():
		case <-ctx.Done():
		}
		if isClosed(p.ready) && p.ctx.Err() == nil {
			return p, nil
		}
		pool.release(p)
		select {
		case <-p.exited: // the next iteration reads the slot's updated state
		case <-ctx.Done():
			return nil, newStartingDelay()
		}
	}
}

func newStartingDelay() *connectors.Delay {
	return &connectors.Delay{Code: codeStarting, Message: "The stdio server is still starting"}
}

func (pool *Pool) getOrStartProcess(ctx context.Context, u *upstream, credential connectors.Credential) (*process, *connectors.Delay) {
	spec := u.newLaunchSpec(credential)
	digest := spec.computeDigest()
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if ctx.Err() != nil { // do not start a process for a cancelled request
		return nil, newStartingDelay()
	}
	s, now := pool.getOrCreateSlot(u, credential), time.Now()
	if s.digest != digest || s.SessionScope != u.GetScope() {
		if s.Starts > 0 {
			s.server.resetBackoff()
		}
		s.drain()
		s.digest, s.TemplateID, s.SessionScope = digest, u.TemplateID, u.GetScope()
	}
	if s.process != nil && !s.elicitationModes.Contains(spec.elicitationModes) {
		spec.elicitationModes |= s.elicitationModes // so that a caller's clients do not restart the process in turn
		s.drain()
	}
	if s.process == nil {
		if delay := pool.startProcess(s, spec, now); delay != nil {
			return nil, delay
		}
		s.elicitationModes = spec.elicitationModes
	} else if pool.isPreempted(s, now) {
		return nil, pool.newCapacityDelay()
	}
	s.process.refCount++
	return s.process, nil
}

func (pool *Pool) getOrCreateSlot(u *upstream, credential connectors.Credential) *slot {
	if pool.servers == nil {
		pool.servers, pool.processes = map[serverKey]*serverState{}, map[*process]struct{}{}
	}
	key, owner := serverKey{u.connectionID, credential.IdentityID}, u.GetSessionOwner(credential)
	if pool.servers[key] == nil {
		pool.servers[key] = &serverState{slots: map[connectors.Caller]*slot{}}
	}
	server := pool.servers[key]
	if server.slots[owner] == nil {
		s := &slot{server: server, Slot: connectors.Slot{ID: ids.New(), CompanyID: u.companyID, ConnectionID: u.connectionID, GrantID: key.grantID}}
		if owner != (connectors.Caller{}) {
			s.Caller = new(owner)
		}
		server.slots[owner] = s
	}
	return server.slots[owner]
}

// iterateSlots iterates over the slots of every server. The pool's lock must be held.
func (pool *Pool) iterateSlots() iter.Seq[*slot] {
	return func(yield func(*slot) bool) {
		for _, server := range pool.servers {
			for _, s := range server.slots {
				if !yield(s) {
					return
				}
			}
		}
	}
}

func (pool *Pool) release(p *process) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if p.refCount--; p.refCount == 0 && p.slot.process != p {
		p.cancel(errStopped)
	}
}

// beginCall counts a call as in flight until done is called. Only calls reset the idle timeout.
func (pool *Pool) beginCall(p *process) (done func()) {
	addInFlight := func(delta int) {
		pool.mu.Lock()
		defer pool.mu.Unlock()
		p.hasReceivedCall, p.slot.InFlight, p.slot.LastUsedAt = true, p.slot.InFlight+delta, new(time.Now())
		if p.slot.process == p {
			p.slot.hasReceivedRequest = true
			if delta < 0 && p.ctx.Err() == nil {
				p.slot.server.failureCount = 0
			}
		}
	}
	addInFlight(1)
	return func() { addInFlight(-1) }
}

// finishListing releases a process after it listed its tools. A discovery process then stops, and its slot is removed.
func (pool *Pool) finishListing(p *process) {
	pool.release(p)
	pool.mu.Lock()
	defer pool.mu.Unlock()
	s := p.slot
	if s.process != p || p.ctx.Err() != nil {
		return
	}
	s.hasReceivedRequest, s.server.listedAt = true, time.Now()
	if s.IsDiscovery() && p.refCount == 0 {
		s.drain()
		delete(s.server.slots, s.GetOwner())
	}
}

// drain detaches the process from s, so that it receives no new calls. The process stops when its calls in flight complete.
func (s *slot) drain() {
	if s.process != nil && s.process.refCount == 0 {
		s.process.cancel(errStopped)
	}
	s.markStopped()
}

func (pool *Pool) startProcess(s *slot, spec launchSpec, now time.Time) *connectors.Delay {
	if pool.closed {
		return &connectors.Delay{Code: codeStarting, Message: "The worker is shutting down", RetryAfter: time.Second}
	}
	s.polledAt = now
	if delay := s.getStartDelay(now); delay != nil {
		return delay
	}
	evicted, ok := pool.claimCapacity(s, now)
	if !ok {
		return pool.newCapacityDelay()
	}
	// A server may hold a lock or a port, so the slot's previous process and a discovery process exit first.
	var exitingProcesses []*process
	for other := range pool.processes {
		precedes := other == evicted || other.slot == s || other.slot.server == s.server && other.slot.Caller == nil
		if precedes && other.ctx.Err() != nil {
			exitingProcesses = append(exitingProcesses, other)
		}
	}
	p := newProcess(s, newOutputLog(pool.Log.With("slot", s.ID, "connection", s.ConnectionID), spec.secrets))
	if s.Caller != nil && now.Sub(s.server.listedAt) < minRefreshInterval {
		p.toolsChanged.Store(false)
	}
	s.markStarting(p)
	s.server.startingCount++
	pool.processes[p] = struct{}{}
	pool.OnChange()
	go func(view connectors.Slot) { pool.recordExit(p, pool.runProcess(p, view, spec, exitingProcesses)) }(s.Slot)
	return nil
}

func (pool *Pool) newCapacityDelay() *connectors.Delay {
	return &connectors.Delay{Code: codeCapacity, RetryAfter: time.Second,
		Message: fmt.Sprintf("All %d stdio processes of this worker are busy (--max-runtimes)", pool.Limits.Runtimes)}
}

func (pool *Pool) runProcess(p *process, view connectors.Slot, spec launchSpec, exitingProcesses []*process) error {
	for _, other := range exitingProcesses {
		<-other.exited
	}
	if err := pool.RecordLease(p.ctx, view, spec.secretKeys); p.ctx.Err() != nil {
		return errStopped
	} else if err != nil {
		p.output.log.Warn("failed to record an environment lease", "error", err)
		return errors.New("was not started, because its start could not be audited")
	}
	return p.run(spec, pool.Sandbox, pool.Limits.ResultBytes, func(pid int) {
		pool.mu.Lock()
		defer pool.mu.Unlock()
		if s := p.slot; s.process == p {
			s.markStarted(pid)
		}
		p.slot.server.startingCount--
		close(p.ready)
		pool.OnChange()
	})
}

func (pool *Pool) recordExit(p *process, cause error) {
	p.cancel(cause)
	p.exitMessage = "The stdio server " + p.output.scrubText(cause.Error())
	lastError := p.exitMessage + p.output.formatStartupLines()
	p.output.log.Info("stdio server exited", "how", p.exitMessage)
	p.output.clearSecrets()

	pool.mu.Lock()
	defer pool.mu.Unlock()
	if p.slot.process == p { // the exit was not requested
		p.slot.markFailed(p.exitMessage, lastError)
	}
	if !isClosed(p.ready) {
		p.slot.server.startingCount--
	}
	delete(pool.processes, p)
	close(p.exited)
	pool.OnChange()
}

// describeFailure returns the error that caused a back-off, including the server's output, or fallback if that error was cleared.
func (pool *Pool) describeFailure(u *upstream, credential connectors.Credential, fallback string) string {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if server := pool.servers[serverKey{u.connectionID, credential.IdentityID}]; server != nil {
		if s := cmp.Or(server.failedSlot, server.slots[u.GetSessionOwner(credential)]); s != nil && s.LastError != nil {
			return *s.LastError
		}
	}
	return fallback
}
