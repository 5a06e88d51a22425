package invocation

import (
	"context"
	"sync"
	"time"
)

// suspendableTimeout is a context whose timeout excludes the time between suspend and resume.
// It has its own Done channel, so that derived contexts report DeadlineExceeded. The parent must not be cancellable.
type suspendableTimeout struct {
	context.Context
	done chan struct{}

	mu       sync.Mutex
	timer    *time.Timer
	deadline time.Time
	err      error
}

func newSuspendableTimeout(parent context.Context, timeout time.Duration) *suspendableTimeout {
	t := &suspendableTimeout{Context: parent, done: make(chan struct{}), deadline: time.Now().Add(timeout)}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = time.AfterFunc(timeout, func() { t.cancel(context.DeadlineExceeded) })
	return t
}

func (t *suspendableTimeout) Done() <-chan struct{} { return t.done }

func (t *suspendableTimeout) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.err
}

func (t *suspendableTimeout) Deadline() (time.Time, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.deadline, true
}

func (t *suspendableTimeout) cancel(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err == nil {
		t.err = err
		t.timer.Stop()
		close(t.done)
	}
}

// suspend stops the timeout until resume is called, for at most maxDuration. Suspensions must not overlap.
func (t *suspendableTimeout) suspend(maxDuration time.Duration) (resume func()) {
	deadline, _ := t.Deadline()
	remaining := time.Until(deadline)
	t.reset(remaining + maxDuration)
	return func() { t.reset(remaining) }
}

func (t *suspendableTimeout) reset(timeout time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.err == nil {
		t.deadline = time.Now().Add(timeout)
		t.timer.Reset(timeout)
	}
}
