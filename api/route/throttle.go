package route

import (
	"context"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/sync/semaphore"

	"toolgate/internal/platform/apierror"
)

const (
	failureWindow       = time.Minute
	maxTrackedAddresses = 10_000
)

var errThrottled = apierror.New(apierror.KindRateLimited, "gateway_auth_throttled",
	"Too many failed attempts to authenticate (--max-auth-failures)").WithRetryAfter(failureWindow)

// failureThrottle counts failed authentications by remote address, in a fixed window that starts at the address's first failure.
type failureThrottle struct {
	mu       sync.Mutex
	counters *simplelru.LRU[string, failureCounter]
}

type failureCounter struct {
	windowStart time.Time
	count       int
}

func newFailureThrottle() *failureThrottle {
	counters, _ := simplelru.NewLRU[string, failureCounter](maxTrackedAddresses, nil) // fails only for a size below 1
	return &failureThrottle{counters: counters}
}

// recordFailure counts one failure for address, and returns the count in its current window.
func (t *failureThrottle) recordFailure(address string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	counter, _ := t.counters.Get(address)
	if time.Since(counter.windowStart) > failureWindow {
		counter = failureCounter{windowStart: time.Now()}
	}
	counter.count++
	t.counters.Add(address, counter)
	return counter.count
}

const (
	// permitsPerShard is much smaller than the database pool.
	permitsPerShard = 4
	// minShardQueueLength prevents a low --max-calls-per-caller from rejecting a burst of management requests.
	minShardQueueLength = 512
)

var errShardQueueFull = apierror.New(apierror.KindRateLimited, "too_many_requests",
	"This token's requests arrive faster than they can be checked (--max-calls-per-caller)").WithRetryAfter(time.Second)

// shardedLimiter bounds concurrent authentication queries, sharded by token hash. Excess requests queue in their token's shard
// and not on the database pool, where they would delay other callers and the commits of accepted calls.
type shardedLimiter struct {
	seed           maphash.Seed
	maxQueueLength int64
	shards         [256]limiterShard
}

type limiterShard struct {
	permits     *semaphore.Weighted
	queueLength atomic.Int64
}

func newShardedLimiter(callsPerCaller int) *shardedLimiter {
	l := &shardedLimiter{seed: maphash.MakeSeed(), maxQueueLength: int64(max(callsPerCaller, minShardQueueLength))}
	for i := range l.shards {
		l.shards[i].permits = semaphore.NewWeighted(permitsPerShard)
	}
	return l
}

func (l *shardedLimiter) getShard(token string) *limiterShard {
	return &l.shards[maphash.String(l.seed, token)%uint64(len(l.shards))]
}

// withPermit runs check with a permit of token's shard. If none is free, it calls beforeWait and then queues until ctx is done.
func (l *shardedLimiter) withPermit(ctx context.Context, token string, beforeWait, check func() error) error {
	shard := l.getShard(token)
	if shard.queueLength.Load() >= permitsPerShard {
		if err := beforeWait(); err != nil {
			return err
		}
	}
	defer shard.queueLength.Add(-1)
	if shard.queueLength.Add(1) > l.maxQueueLength {
		return errShardQueueFull
	}
	if err := shard.permits.Acquire(ctx, 1); err != nil {
		return err
	}
	defer shard.permits.Release(1)
	return check()
}
