package mcpstdio

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
)

// ListSlots implements connectors.ProcessPool.
func (pool *Pool) ListSlots() []connectors.Slot {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	var views []connectors.Slot
	for s := range pool.iterateSlots() {
		views = append(views, s.buildView(pool.Limits.RuntimeIdle))
	}
	return views
}

// StopIdleProcesses implements connectors.ProcessPool. It also deletes slots that have had no process for slotRetention.
// The context passed to onToolsChanged is cancelled when the process stops, so that a refresh cannot restart a stopped process.
func (pool *Pool) StopIdleProcesses(onToolsChanged func(context.Context, connectors.Slot)) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	now, retention := time.Now(), slotRetention
	if len(slices.Collect(pool.iterateSlots())) > maxListedSlots {
		retention = maxBackoff
	}
	pool.removeWaiters(func(waiter *slot) bool { return now.Sub(waiter.polledAt) > waiterTimeout })
	for s := range pool.iterateSlots() {
		switch {
		case s.process == nil:
			if s.InFlight == 0 && now.Sub(*s.StoppedAt) > retention && now.Sub(s.polledAt) > waiterTimeout {
				delete(s.server.slots, s.GetOwner())
			}
		case s.isIdle() && now.Sub(*s.LastUsedAt) > s.getIdleTimeout(pool.Limits.RuntimeIdle) && s.process.session.subscriptions.IsEmpty():
			s.drain()
		case s.Caller != nil && now.Sub(s.server.refreshedAt) < minRefreshInterval:
		case s.process.hasReceivedCall && s.process.toolsChanged.Swap(false):
			s.server.refreshedAt = now
			onToolsChanged(s.process.ctx, s.Slot)
		}
	}
	maps.DeleteFunc(pool.servers, func(_ serverKey, server *serverState) bool {
		return len(server.slots) == 0 && now.Sub(server.listedAt) > minRefreshInterval
	})
}

// DrainIfStale implements connectors.ProcessPool.
func (pool *Pool) DrainIfStale(slot connectors.Slot, runtime connectors.Runtime, credential connectors.Credential) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	server := pool.servers[serverKey{slot.ConnectionID, slot.GrantID}]
	if server == nil {
		return
	}
	s := server.slots[slot.GetOwner()]
	if s == nil || s.ID != slot.ID || s.Starts != slot.Starts || s.Status == connectors.SlotStopped {
		return // a process that started after slot was copied has a newer configuration than runtime
	}
	credential.Caller = slot.GetOwner()
	if u, ok := runtime.(*upstream); !ok || u.GetScope() != s.SessionScope || u.newLaunchSpec(credential).computeDigest() != s.digest {
		s.drain()
		server.resetBackoff()
	}
}

// Stop implements connectors.ProcessPool.
func (pool *Pool) Stop(slotID ids.UUID) {
	pool.stopMatching(func(s *slot) bool { return s.ID == slotID })
}

// Close implements connectors.ProcessPool.
func (pool *Pool) Close() {
	pool.mu.Lock()
	pool.closed = true
	pool.mu.Unlock()
	pool.stopMatching(func(*slot) bool { return true })
}

func (pool *Pool) stopMatching(matches func(*slot) bool) {
	pool.mu.Lock()
	for s := range pool.iterateSlots() {
		if matches(s) {
			s.markStopped()
			s.server.resetBackoff()
		}
	}
	stopping := slices.DeleteFunc(slices.Collect(maps.Keys(pool.processes)), func(p *process) bool { return !matches(p.slot) })
	for _, p := range stopping {
		p.cancel(errStopped)
	}
	pool.mu.Unlock()
	for _, p := range stopping {
		<-p.exited
	}
}

// RemoveUnusedDirs implements connectors.ProcessPool. It skips a home directory that a process still uses,
// and does not call findRemoved if there are no home directories.
func (pool *Pool) RemoveUnusedDirs(findRemoved func(ownerIDs []ids.UUID) ([]ids.UUID, error)) error {
	homes, tempErr := listHomeDirs(pool.Sandbox.Dirs.getHomesDir(), homeLevelCount), pool.Sandbox.Dirs.removeStaleTempDirs()
	if len(homes) == 0 {
		return tempErr
	}
	ownerIDs := make([]ids.UUID, len(homes))
	for index, home := range homes {
		ownerIDs[index] = home.ownerID
	}
	removedIDs, err := findRemoved(ownerIDs)
	slots := pool.ListSlots()
	for _, home := range homes {
		if slices.Contains(removedIDs, home.ownerID) && !slices.ContainsFunc(slots, home.isUsedBy) {
			err = errors.Join(err, removeTree(home.path))
		}
	}
	return errors.Join(err, tempErr)
}
