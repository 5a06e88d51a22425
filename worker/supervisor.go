package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.temporal.io/sdk/worker"

	"toolgate/internal/platform/retry"
)

const restartInterval = time.Second

// Supervisor runs one SDK worker for each task queue, and replaces a worker that stops. The SDK stops one permanently
// after two minutes of poll errors that it does not retry, such as NamespaceNotFound.
type Supervisor struct {
	Log *slog.Logger

	stoppedCount atomic.Int32
	goroutines   sync.WaitGroup
}

// workerFactory returns a new, unstarted worker whose OnFatalError option is onFatalError.
type workerFactory func(onFatalError func(error)) worker.Worker

// Check returns an error while any task queue of this process has no running worker.
func (s *Supervisor) Check(context.Context) error {
	if s.stoppedCount.Load() > 0 {
		return errors.New("a Temporal worker stopped after a fatal error, and has not restarted yet")
	}
	return nil
}

// superviseWorker starts a worker for taskQueue, and restarts it after each fatal error until ctx is cancelled.
func (s *Supervisor) superviseWorker(ctx context.Context, taskQueue string, newWorker workerFactory) error {
	current, fatalErrors, err := startWorker(newWorker)
	if err != nil {
		return fmt.Errorf("start the worker for task queue %s: %w", taskQueue, err)
	}
	log := s.Log.With("task_queue", taskQueue)
	s.goroutines.Go(func() {
		for current != nil {
			select {
			case <-ctx.Done():
				current.Stop()
				return
			case err := <-fatalErrors:
				s.stoppedCount.Add(1)
				log.Error("Temporal worker stopped; restarting it", "error", err)
				current.Stop()
				current, fatalErrors = restartWorker(ctx, newWorker, log)
				s.stoppedCount.Add(-1)
			}
		}
	})
	return nil
}

func startWorker(newWorker workerFactory) (worker.Worker, <-chan error, error) {
	fatalErrors := make(chan error, 1) // the SDK reports at most one
	started := newWorker(func(err error) { fatalErrors <- err })
	if err := started.Start(); err != nil {
		started.Stop()
		return nil, nil, err
	}
	return started, fatalErrors, nil
}

// restartWorker retries until a worker starts. It returns nil if ctx is cancelled first.
func restartWorker(ctx context.Context, newWorker workerFactory, log *slog.Logger) (worker.Worker, <-chan error) {
	for delay := restartInterval; retry.Sleep(ctx, delay); delay = min(2*delay, 10*restartInterval) {
		started, fatalErrors, err := startWorker(newWorker)
		if err == nil {
			log.Info("Temporal worker restarted")
			return started, fatalErrors
		}
		log.Warn("Temporal worker not restarted", "error", err)
	}
	return nil, nil
}
