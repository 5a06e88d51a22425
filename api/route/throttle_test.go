package route

import (
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestFailureCountSurvivesOtherAddressesAndResetsAfterWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := newFailureThrottle()
		for round := range 3 {
			assert.Equal(t, round+1, throttle.recordFailure("repeated"))
			for i := range maxTrackedAddresses - 1 {
				throttle.recordFailure(strconv.Itoa(round*maxTrackedAddresses + i))
			}
		}
		assert.Equal(t, maxTrackedAddresses, throttle.counters.Len())
		time.Sleep(failureWindow + time.Second)
		assert.Equal(t, 1, throttle.recordFailure("repeated"))
	})
}

func TestShardedLimiterQueuesThenRejectsExcessRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, started, release := newShardedLimiter(1), make(chan struct{}, minShardQueueLength), make(chan struct{})
		check := func() error { started <- struct{}{}; <-release; return nil }
		doNothing := func() error { return nil }
		var requests sync.WaitGroup
		for range minShardQueueLength {
			requests.Go(func() { assert.NoError(t, limiter.withPermit(t.Context(), "token", doNothing, check)) })
		}
		synctest.Wait()
		assert.Len(t, started, permitsPerShard)
		assert.ErrorIs(t, limiter.withPermit(t.Context(), "token", doNothing, check), errShardQueueFull)
		close(release)
		requests.Wait()
		assert.NoError(t, limiter.withPermit(t.Context(), "token", doNothing, doNothing))
	})
}
