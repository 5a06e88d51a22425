package limits

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fakeService responds immediately, unless isBlocked is set.
type fakeService struct{ isBlocked atomic.Bool }

func (s *fakeService) call(ctx context.Context) error {
	if s.isBlocked.Load() {
		<-ctx.Done()
	}
	return ctx.Err()
}

func newBlockedService() (*fakeService, *CircuitBreaker) {
	s := &fakeService{}
	s.isBlocked.Store(true)
	return s, NewCircuitBreaker("test", s.call, slog.New(slog.DiscardHandler))
}

func TestOpenCircuitFailsFastAndClosesAfterProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, b := newBlockedService()
		for _, expectedDelay := range []time.Duration{5100 * time.Millisecond, 0} {
			startTime := time.Now()
			require.ErrorIs(t, b.Execute(t.Context(), s.call), ErrCircuitOpen)
			assert.Equal(t, expectedDelay, time.Since(startTime))
		}
		s.isBlocked.Store(false)
		time.Sleep(3 * time.Second)
		require.NoError(t, b.Execute(t.Context(), s.call))
	})
}

func TestCircuitStaysClosedWhileSomeCallsSucceed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, b := newBlockedService()
		err := b.Execute(t.Context(), func(ctx context.Context) error {
			for range 20 {
				time.Sleep(time.Second)
				require.NoError(t, b.Execute(t.Context(), func(context.Context) error { return nil }))
			}
			return ctx.Err()
		})
		require.NoError(t, err)
		s.isBlocked.Store(false)
		time.Sleep(3 * time.Second)
	})
}
