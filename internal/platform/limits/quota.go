package limits

import (
	"sync"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// SmallPayloadBytes is the largest payload that is not counted against BufferedBytes,
// so that typical calls and approvals succeed while large payloads are being rejected.
const SmallPayloadBytes = 64 << 10

// Bound is the maximum concurrent use of a resource by a process, and by one caller.
type Bound struct {
	Process, Caller   int64
	Description, Flag string // for the error message
}

// GetByteBound returns the bound on the buffered bytes of one kind of payload.
func (l Limits) GetByteBound(payloadKind string) Bound {
	return Bound{Process: l.BufferedBytes, Caller: (l.BufferedBytes + 1) / 2, Description: "bytes of " + payloadKind, Flag: "--max-held-bytes"}
}

// GetRequestBound returns the bound on open requests, including long polls and calls that wait for an approval.
func (l Limits) GetRequestBound() Bound {
	return Bound{Process: l.OpenRequests, Caller: (l.OpenRequests + 3) / 4, Description: "requests open", Flag: "--max-requests"}
}

// GetStreamBound returns the bound on open notification streams.
func (l Limits) GetStreamBound() Bound {
	return Bound{Process: l.OpenStreams, Caller: (l.OpenStreams + 3) / 4, Description: "streams open", Flag: "--max-streams"}
}

// Quota tracks the use of one resource, in total and per caller.
type Quota struct {
	mu       sync.Mutex
	total    int64
	byCaller map[ids.UUID]int64
}

// Acquire adds amount to the caller's use, unless bound has been reached. The first acquisition always succeeds, and at most one exceeds the bound.
func (q *Quota) Acquire(caller ids.UUID, amount int64, bound Bound) (release func(), err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.byCaller[caller] >= bound.Caller:
		return nil, apierror.New(apierror.KindRateLimited, "too_many_requests",
			"This caller has reached its limit of %d %s (%s)", bound.Caller, bound.Description, bound.Flag).WithRetryAfter(time.Second)
	case q.total >= bound.Process:
		return nil, apierror.New(apierror.KindUnavailable, "overloaded",
			"This server has reached its limit of %d %s (%s)", bound.Process, bound.Description, bound.Flag).WithRetryAfter(time.Second)
	}
	return q.addLocked(caller, amount), nil
}

// ForceAcquire adds amount without checking a bound, for work that can no longer be rejected.
func (q *Quota) ForceAcquire(caller ids.UUID, amount int64) (release func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.addLocked(caller, amount)
}

func (q *Quota) addLocked(caller ids.UUID, amount int64) (release func()) {
	if q.byCaller == nil {
		q.byCaller = map[ids.UUID]int64{}
	}
	q.total += amount
	q.byCaller[caller] += amount
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.total -= amount
		if q.byCaller[caller] -= amount; q.byCaller[caller] == 0 {
			delete(q.byCaller, caller)
		}
	}
}
