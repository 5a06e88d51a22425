package mcpstdio

import (
	"slices"
	"time"
)

// When all --max-runtimes processes are in use, slots wait in arrival order. A waiting slot's calls are deferred and
// poll, so the queue only reserves capacity for them: it stores no credential and starts no process.

const (
	// minIdleBeforeEviction is how long a process must be idle before it is evicted, so that consecutive calls reach one process.
	minIdleBeforeEviction = time.Second
	// timeSlice is how long a process accepts calls before it can be preempted, and how long a slot waits before it preempts one.
	timeSlice = 5 * time.Second
	// reservationTimeout is how long capacity stays reserved for a waiting slot after its last poll.
	reservationTimeout = 3 * time.Second
	// waiterTimeout is how long a waiting slot retains its queue position after its last poll.
	waiterTimeout = 30 * time.Second
)

// claimCapacity reports whether s may start a process now, and evicts the least recently used process if the pool is full.
// If it returns false, s is in the queue.
func (pool *Pool) claimCapacity(s *slot, now time.Time) (evicted *process, ok bool) {
	freeCount, evictableCount := pool.countFreeCapacity(), 0
	for p := range pool.processes {
		if p.isEvictable(now) {
			if evictableCount++; evicted == nil || p.slot.LastUsedAt.Before(*evicted.slot.LastUsedAt) {
				evicted = p
			}
		}
	}
	if pool.countWaitersBefore(s, now) >= freeCount+evictableCount {
		if s.queuedAt.IsZero() {
			s.queuedAt, pool.waiters = now, append(pool.waiters, s)
		}
		return nil, false
	}
	pool.removeWaiters(func(waiter *slot) bool { return waiter == s })
	if freeCount > 0 {
		return nil, true
	}
	evicted.slot.drain()
	return evicted, true
}

func (pool *Pool) countFreeCapacity() int {
	freeCount := pool.Limits.Runtimes
	for p := range pool.processes {
		if p.ctx.Err() == nil {
			freeCount--
		}
	}
	return freeCount
}

func (p *process) isEvictable(now time.Time) bool {
	s := p.slot
	if s.process != p || !s.isIdle() || p.ctx.Err() != nil {
		return false
	}
	if !s.hasReceivedRequest { // the deferred call that started the process has not polled again yet
		return now.Sub(*s.LastUsedAt) >= timeSlice
	}
	return now.Sub(*s.LastUsedAt) >= minIdleBeforeEviction
}

// hasReservation reports whether a waiting slot is still polling, and could start a process if it had the capacity.
func (s *slot) hasReservation(now time.Time) bool {
	return now.Sub(s.polledAt) < reservationTimeout && s.getStartDelay(now) == nil
}

func (pool *Pool) countWaitersBefore(s *slot, now time.Time) (count int) {
	for _, waiter := range pool.waiters {
		if waiter == s {
			break
		}
		if waiter.hasReservation(now) {
			count++
		}
	}
	return count
}

// isPreempted reports whether the process of s must accept no new call, so that it becomes idle and can be evicted.
// Each timeSlice that a slot has waited preempts one more process, oldest first, because a preempted one may be in a long call.
func (pool *Pool) isPreempted(s *slot, now time.Time) bool {
	if len(pool.waiters) == 0 || !s.isPreemptible(now) || pool.countFreeCapacity() > 0 {
		return false
	}
	preemptionCount := 0
	for _, waiter := range pool.waiters {
		if waiter.hasReservation(now) {
			preemptionCount += int(now.Sub(waiter.queuedAt) / timeSlice)
		}
	}
	for p := range pool.processes {
		if other := p.slot; other.process == p && other.isPreemptible(now) && other.readyAt.Before(s.readyAt) {
			preemptionCount--
		}
	}
	return preemptionCount > 0
}

func (s *slot) isPreemptible(now time.Time) bool {
	return s.hasReceivedRequest && now.Sub(s.readyAt) >= timeSlice
}

// removeWaiters removes the waiting slots for which matches returns true.
func (pool *Pool) removeWaiters(matches func(*slot) bool) {
	pool.waiters = slices.DeleteFunc(pool.waiters, func(waiter *slot) bool {
		if !matches(waiter) {
			return false
		}
		waiter.queuedAt = time.Time{}
		return true
	})
}
