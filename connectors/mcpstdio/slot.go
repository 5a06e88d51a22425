package mcpstdio

import (
	"crypto/sha256"
	"time"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/mcpproto"
)

const (
	minBackoff, maxBackoff = time.Second, time.Minute
	// minStableUptime is the uptime after which a process's exit resets the count of consecutive failures.
	minStableUptime = time.Minute
	// slotRetention is how long a slot without a process remains listed.
	slotRetention = time.Hour
	// maxListedSlots is the slot count above which the retention is reduced to maxBackoff.
	maxListedSlots = 1000
	// discoveryIdleTimeout is how long a discovery process waits for a retry after the listing that started it timed out.
	discoveryIdleTimeout = 30 * time.Second
)

// slot is guarded by the pool's lock.
type slot struct {
	connectors.Slot
	server             *serverState
	digest             [sha256.Size]byte
	process            *process  // receives new calls; nil once it has exited or is draining
	readyAt            time.Time // when the latest process finished its handshake
	hasReceivedRequest bool      // the latest process has received a request
	exitMessage        string    // the exit cause of the last failed process, without its output

	elicitationModes mcpproto.ElicitationModes // declared to the latest process

	queuedAt time.Time // zero unless the slot is in Pool.waiters
	polledAt time.Time // the last attempt to start a process
}

func (s *slot) markStarting(p *process) {
	s.process, s.hasReceivedRequest = p, false
	s.Status, s.Starts, s.StartedAt, s.StoppedAt, s.RetryAt, s.ProcessID = connectors.SlotStarting, s.Starts+1, new(time.Now()), nil, nil, nil
}

func (s *slot) markStarted(pid int) {
	s.Status, s.HealthStatus, s.ProcessID = connectors.SlotIdle, "ok", &pid
	s.readyAt, s.LastUsedAt = time.Now(), new(time.Now())
	s.server.recordStart()
}

// markStopped also resets the failure count, so that the next call starts the server without a back-off.
func (s *slot) markStopped() {
	s.process, s.Status, s.StoppedAt, s.ProcessID, s.Failures, s.RetryAt = nil, connectors.SlotStopped, new(time.Now()), nil, 0, nil
	s.HealthStatus = "unchecked"
}

func (s *slot) markFailed(exitMessage, lastError string) {
	if s.exitMessage = exitMessage; !s.hasReceivedRequest {
		s.server.recordStartFailure(s)
	}
	if s.Status != connectors.SlotStarting && time.Since(*s.StartedAt) > minStableUptime {
		s.Failures = 0
	}
	s.process, s.Status, s.StoppedAt, s.ProcessID = nil, connectors.SlotFailed, new(time.Now()), nil
	s.HealthStatus, s.LastError, s.Failures = "error", &lastError, s.Failures+1
	s.RetryAt = new(s.StoppedAt.Add(computeBackoff(s.Failures)))
}

func computeBackoff(failureCount int) time.Duration {
	return min(minBackoff<<min(failureCount-1, 16), maxBackoff)
}

// isIdle reports whether the slot has a ready process without references.
func (s *slot) isIdle() bool { return s.Status == connectors.SlotIdle && s.process.refCount == 0 }

// getIdleTimeout returns how long the slot's process may stay idle, given --runtime-idle.
func (s *slot) getIdleTimeout(runtimeIdle time.Duration) time.Duration {
	if s.IsDiscovery() {
		return min(runtimeIdle, discoveryIdleTimeout)
	}
	return runtimeIdle
}

// buildView returns a copy of the Slot with the derived fields, Status and IdleDeadlineAt, computed.
func (s *slot) buildView(runtimeIdle time.Duration) connectors.Slot {
	view := s.Slot
	if s.isIdle() {
		view.IdleDeadlineAt = new(s.LastUsedAt.Add(s.getIdleTimeout(runtimeIdle)))
	} else if s.Status == connectors.SlotIdle {
		view.Status = connectors.SlotRunning
	}
	return view
}

const (
	// maxConcurrentStarts bounds the processes of one server that are in their handshake at once.
	maxConcurrentStarts = 16
	// startPollInterval is the retry delay of a call after maxConcurrentStarts is reached.
	startPollInterval = 500 * time.Millisecond
	// minRefreshInterval rate-limits the catalog refreshes that callers' processes trigger, because each starts a discovery process.
	minRefreshInterval = time.Minute
)

type serverKey struct{ connectionID, grantID ids.UUID }

// serverState is the state that all callers' slots of one connection and identity share. The pool's lock guards it.
// The shared back-off limits a server that cannot start to one restart loop, regardless of the number of callers.
type serverState struct {
	slots         map[connectors.Caller]*slot
	startingCount int

	failureCount int       // consecutive failures before a first call
	failedAt     time.Time // the time of the last counted failure
	failedSlot   *slot     // the slot of that failure; nil after a successful start

	listedAt, refreshedAt time.Time // when tools were last listed, and when StopIdleProcesses last requested a refresh
}

// getStartDelay returns the reason that s may not start a process now, or nil.
func (s *slot) getStartDelay(now time.Time) *connectors.Delay {
	if s.RetryAt != nil && now.Before(*s.RetryAt) {
		return &connectors.Delay{Code: codeBackoff, Message: s.exitMessage, RetryAfter: s.RetryAt.Sub(now)}
	}
	server, startLimit := s.server, maxConcurrentStarts
	if server.failedSlot != nil {
		if retryIn := server.failedAt.Add(computeBackoff(server.failureCount)).Sub(now); retryIn > 0 {
			return &connectors.Delay{Code: codeBackoff, Message: server.failedSlot.exitMessage, RetryAfter: retryIn}
		}
		startLimit = 1
	}
	if server.startingCount >= startLimit {
		return &connectors.Delay{Code: codeStarting, Message: "Other processes of the stdio server are still starting", RetryAfter: startPollInterval}
	}
	return nil
}

// recordStartFailure extends the shared back-off after the process of s exited before its first call.
// Failures of concurrent starts count once, as do repeated failures of one slot, which that caller's files may cause.
func (server *serverState) recordStartFailure(s *slot) {
	if server.failedSlot != s && s.StartedAt.After(server.failedAt) {
		server.failureCount, server.failedAt, server.failedSlot = server.failureCount+1, time.Now(), s
	}
}

// recordStart clears the shared back-off, and the errors of slots whose process failed before its first call.
func (server *serverState) recordStart() {
	server.failedSlot = nil
	for _, s := range server.slots {
		if s.Status == connectors.SlotFailed && !s.hasReceivedRequest {
			s.Status, s.HealthStatus = connectors.SlotStopped, "unchecked"
		}
	}
}

func (server *serverState) resetBackoff() { server.failureCount, server.failedSlot = 0, nil }
