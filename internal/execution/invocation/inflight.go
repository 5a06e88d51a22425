package invocation

import (
	"cmp"
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
)

const (
	// The last tenth of CallsPerProcess is reserved for callers with fewer than lowUsageCallCount calls, so that other callers cannot starve them.
	reservedCapacityDivisor = 10
	lowUsageCallCount       = 8

	// maxAdmissionsPerCaller bounds one caller's concurrent admissions. Further calls wait on that caller's semaphore,
	// before any write, for at most admissionTimeout. They do not delay other callers.
	maxAdmissionsPerCaller = 32
	admissionTimeout       = 15 * time.Second
)

var errAdmissionTimeout = apierror.New(apierror.KindRateLimited, "too_many_calls",
	"This caller's calls arrive faster than they can be started").WithRetryAfter(time.Second)

// inFlightTracker counts the calls that this process is admitting or sending. A call that awaits approval is not counted.
type inFlightTracker struct {
	mu            sync.Mutex
	calls         map[string]*inFlightEntry
	callers       map[ids.UUID]*callerUsage
	argumentBytes limits.Quota
	responseBytes limits.ResponseByteLimiter
}

type inFlightEntry struct {
	refCount int // admission and sending overlap, and each holds a reference
	release  func()
}

type callerUsage struct {
	callCount        int
	admissionPermits *semaphore.Weighted
}

// getCallerID returns the ID that per-caller limits apply to: the token for an MCP or test call, and otherwise the agent.
func getCallerID(inv *Invocation) ids.UUID {
	if inv.EntryPoint == EntryPointMCP || inv.EntryPoint == EntryPointTest {
		return inv.TokenID
	}
	return cmp.Or(inv.AgentID, inv.TokenID)
}

// acquireAdmission counts a new call and waits for an admission permit. It returns an error if a limit is reached.
func (f *inFlightTracker) acquireAdmission(ctx context.Context, c *call, processLimits limits.Limits) (release func(), err error) {
	permits, untrack, err := f.trackWithinLimits(c, processLimits)
	if err != nil {
		return nil, err
	}
	waitCtx, cancel := context.WithTimeout(ctx, admissionTimeout)
	defer cancel()
	if permits.Acquire(waitCtx, 1) != nil {
		untrack()
		return nil, cmp.Or[error](ctx.Err(), errAdmissionTimeout)
	}
	return func() { permits.Release(1); untrack() }, nil
}

func (f *inFlightTracker) trackWithinLimits(c *call, processLimits limits.Limits) (permits *semaphore.Weighted, release func(), err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	callerID, callerCount, capacity := getCallerID(&c.Invocation), 0, processLimits.CallsPerProcess
	if usage := f.callers[callerID]; usage != nil {
		callerCount = usage.callCount
	}
	if callerCount >= processLimits.CallsPerCaller {
		return nil, nil, apierror.New(apierror.KindRateLimited, "too_many_calls",
			"This caller has %d calls in flight (--max-calls-per-caller)", callerCount).WithRetryAfter(time.Second)
	}
	if callerCount >= lowUsageCallCount {
		capacity -= capacity / reservedCapacityDivisor
	}
	if len(f.calls) >= capacity {
		return nil, nil, apierror.New(apierror.KindUnavailable, "overloaded",
			"This server has %d calls in flight (--max-calls)", len(f.calls)).WithRetryAfter(time.Second)
	}
	if len(c.arguments) > limits.SmallPayloadBytes {
		// Acquiring 0 bytes only checks the limit. trackLocked adds the bytes before f.mu is unlocked.
		releaseBytes, err := f.argumentBytes.Acquire(callerID, 0, processLimits.GetByteBound("arguments in flight"))
		if err != nil {
			return nil, nil, err
		}
		releaseBytes()
	}
	release = f.trackLocked(c)
	return f.callers[callerID].admissionPermits, release, nil
}

func (f *inFlightTracker) countCalls() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.calls)
}

// trackCall counts a call that is already admitted, without checking limits.
func (f *inFlightTracker) trackCall(c *call) (release func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.trackLocked(c)
}

func (f *inFlightTracker) trackLocked(c *call) (release func()) {
	entry := f.calls[c.ID]
	if entry == nil {
		entry = &inFlightEntry{release: f.addUsage(c.ID, getCallerID(&c.Invocation), len(c.arguments))}
		f.calls[c.ID] = entry
	}
	entry.refCount++
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if entry.refCount--; entry.refCount == 0 {
			entry.release()
		}
	}
}

func (f *inFlightTracker) addUsage(id string, callerID ids.UUID, argumentBytes int) (release func()) {
	if f.callers[callerID] == nil {
		f.callers[callerID] = &callerUsage{admissionPermits: semaphore.NewWeighted(maxAdmissionsPerCaller)}
	}
	f.callers[callerID].callCount++
	releaseBytes := func() {}
	if argumentBytes > limits.SmallPayloadBytes {
		releaseBytes = f.argumentBytes.ForceAcquire(callerID, int64(argumentBytes))
	}
	return func() {
		releaseBytes()
		delete(f.calls, id)
		if f.callers[callerID].callCount--; f.callers[callerID].callCount == 0 {
			delete(f.callers, callerID)
		}
	}
}
