package limits

import (
	"bytes"
	"context"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func readThrottled(ctx context.Context, size int) (int64, error) {
	return io.Copy(io.Discard, ThrottleBody(ctx, io.NopCloser(bytes.NewReader(make([]byte, size)))))
}

func TestLargeResponsesAreThrottledAndComplete(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1 << 20
		limits := Limits{BufferedBytes: 2 * size, ResultBytes: size}
		var limiter ResponseByteLimiter
		var bufferedCount atomic.Int64
		var calls sync.WaitGroup
		for range 20 {
			calls.Go(func() {
				ctx, release := limiter.WithMeter(t.Context(), limits)
				defer release()
				byteCount, err := readThrottled(ctx, size)
				assert.NoError(t, err)
				assert.EqualValues(t, size, byteCount)
				assert.LessOrEqual(t, bufferedCount.Add(1), int64(3), "two responses fit the limit, and one may exceed it")
				time.Sleep(time.Second)
				bufferedCount.Add(-1)
			})
		}
		synctest.Wait()

		ctx, release := limiter.WithMeter(t.Context(), limits)
		ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		_, err := readThrottled(ctx, SmallPayloadBytes)
		require.NoError(t, err, "a small response must not block")
		_, err = readThrottled(ctx, size)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		release()

		calls.Wait()
		assert.Zero(t, limiter.bufferedBytes)
	})
}
