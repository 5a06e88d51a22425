package limits

import (
	"context"
	"io"
	"sync"
)

// ResponseByteLimiter bounds the bytes of upstream responses in memory. A response cannot be rejected, because its call has run,
// so reading it blocks instead. One response at a time may exceed the limit; otherwise partially read responses could deadlock.
type ResponseByteLimiter struct {
	mu             sync.Mutex
	bufferedBytes  int64
	overLimitMeter *responseMeter
	released       chan struct{} // closed when a call releases its bytes
}

// responseMeter counts the response bytes of one call.
type responseMeter struct {
	limiter                  *ResponseByteLimiter
	limits                   Limits
	readBytes, bufferedBytes int64
	isReleased               bool
}

type meterKey struct{}

// WithMeter returns a context under which ThrottleBody and ReserveResponseBytes count against the limiter, until release is called.
func (limiter *ResponseByteLimiter) WithMeter(ctx context.Context, limits Limits) (_ context.Context, release func()) {
	m := &responseMeter{limiter: limiter, limits: limits}
	return context.WithValue(ctx, meterKey{}, m), m.release
}

// ThrottleBody wraps a response body so that Read blocks while the limit is reached. Without a meter in ctx, it returns body.
func ThrottleBody(ctx context.Context, body io.ReadCloser) io.ReadCloser {
	if m, metered := ctx.Value(meterKey{}).(*responseMeter); metered {
		return &throttledBody{ReadCloser: body, ctx: ctx, meter: m}
	}
	return body
}

type throttledBody struct {
	io.ReadCloser
	ctx   context.Context
	meter *responseMeter
}

func (b *throttledBody) Read(p []byte) (int, error) {
	byteCount, err := b.ReadCloser.Read(p)
	if err == nil { // the final read does not block
		err = b.meter.reserve(b.ctx, int64(byteCount))
	}
	return byteCount, err
}

// ReserveResponseBytes blocks until a fully read response of size bytes fits the limit, and counts it. Without a meter in ctx, it does nothing.
func ReserveResponseBytes(ctx context.Context, size int) error {
	if m, metered := ctx.Value(meterKey{}).(*responseMeter); metered {
		return m.reserve(ctx, int64(size))
	}
	return nil
}

func (m *responseMeter) reserve(ctx context.Context, byteCount int64) error {
	for released := m.tryReserve(byteCount); released != nil; released = m.tryReserve(byteCount) {
		select {
		case <-released:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// tryReserve counts byteCount more bytes and returns nil. If the limit is reached, it returns a channel to wait on before a retry.
func (m *responseMeter) tryReserve(byteCount int64) (released <-chan struct{}) {
	limiter := m.limiter
	limiter.mu.Lock()
	defer limiter.mu.Unlock()
	// Bytes beyond ResultBytes are not counted, because a long event stream buffers only one event at a time.
	if m.isReleased || m.readBytes+byteCount <= SmallPayloadBytes || m.readBytes > m.limits.ResultBytes {
		m.readBytes += byteCount
		return nil
	}
	if limiter.bufferedBytes >= m.limits.BufferedBytes && limiter.overLimitMeter != m {
		if limiter.overLimitMeter != nil {
			if limiter.released == nil {
				limiter.released = make(chan struct{})
			}
			return limiter.released
		}
		limiter.overLimitMeter = m
	}
	m.readBytes, m.bufferedBytes, limiter.bufferedBytes = m.readBytes+byteCount, m.bufferedBytes+byteCount, limiter.bufferedBytes+byteCount
	return nil
}

func (m *responseMeter) release() {
	limiter := m.limiter
	limiter.mu.Lock()
	defer limiter.mu.Unlock()
	m.isReleased, limiter.bufferedBytes = true, limiter.bufferedBytes-m.bufferedBytes
	if limiter.overLimitMeter == m {
		limiter.overLimitMeter = nil
	}
	if m.bufferedBytes > 0 && limiter.released != nil {
		close(limiter.released)
		limiter.released = nil
	}
}
