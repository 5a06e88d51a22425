package limits

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// slowCallThreshold is the duration after which a running call triggers a probe.
	slowCallThreshold = time.Second
	probeTimeout      = 2 * time.Second
	probeInterval     = 100 * time.Millisecond
	// A single probe can time out because this process was paused.
	probeFailureThreshold = 2
)

// ErrCircuitOpen is returned for a call that the breaker rejected or canceled.
var ErrCircuitOpen = errors.New("the service is not responding")

// CircuitBreaker makes calls to an unresponsive service fail fast. The circuit opens after probeFailureThreshold failed probes
// with no successful call in between, and closes when a probe succeeds. A service that is only slow never opens it.
type CircuitBreaker struct {
	name  string
	probe func(context.Context) error
	log   *slog.Logger

	probing           sync.Mutex
	probeFailureCount atomic.Int32
	closedState       atomic.Pointer[cancelableContext]
}

// cancelableContext is canceled when the circuit opens, and replaced when it closes.
type cancelableContext struct {
	context.Context
	cancel context.CancelFunc
}

// NewCircuitBreaker returns a closed breaker. name identifies the service in the log.
func NewCircuitBreaker(name string, probe func(context.Context) error, log *slog.Logger) *CircuitBreaker {
	b := &CircuitBreaker{name: name, probe: probe, log: log}
	b.closeCircuit()
	return b
}

func (b *CircuitBreaker) closeCircuit() {
	ctx, cancel := context.WithCancel(context.Background())
	b.closedState.Store(&cancelableContext{ctx, cancel})
}

// IsOpen reports whether calls are being rejected.
func (b *CircuitBreaker) IsOpen() bool { return b.closedState.Load().Err() != nil }

// Execute runs call unless the circuit is open. If the circuit opens while call runs, call's context is canceled.
func (b *CircuitBreaker) Execute(ctx context.Context, call func(context.Context) error) error {
	closedState := b.closedState.Load()
	if closedState.Err() != nil {
		return ErrCircuitOpen
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(closedState.Context, cancel)()
	defer time.AfterFunc(slowCallThreshold, b.probeUntilHealthy).Stop()
	err := call(ctx)
	if err == nil {
		b.probeFailureCount.Store(0)
	} else if closedState.Err() != nil {
		return ErrCircuitOpen
	}
	return err
}

// probeUntilHealthy repeats the probe until it succeeds, and opens and closes the circuit accordingly.
func (b *CircuitBreaker) probeUntilHealthy() {
	if !b.probing.TryLock() {
		return
	}
	defer b.probing.Unlock()
	for err := b.probeOnce(); err != nil; err = b.probeOnce() {
		if b.probeFailureCount.Add(1) >= probeFailureThreshold && !b.IsOpen() {
			b.log.Warn("service is down", "service", b.name, "error", err)
			b.closedState.Load().cancel()
		}
		time.Sleep(probeInterval)
	}
	b.probeFailureCount.Store(0)
	if b.IsOpen() {
		b.log.Info("service has recovered", "service", b.name)
		b.closeCircuit()
	}
}

func (b *CircuitBreaker) probeOnce() error {
	ctx, cancel := context.WithTimeout(context.Background(), probeTimeout)
	defer cancel()
	return b.probe(ctx)
}
