package postgres

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"toolgate/internal/platform/retry"
)

// lockTimeout gives an instance that was just killed time to exit and release the lock.
const lockTimeout = time.Second

// lockDataDir takes an exclusive lock that prevents a second instance from using dataDir. The kernel releases it when the process exits.
func lockDataDir(ctx context.Context, dataDir string) (*os.File, error) {
	file, err := os.OpenFile(filepath.Join(dataDir, "lock"), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, fmt.Errorf("lock the data directory: %w", err)
	}
	timeoutErr := fmt.Errorf("another Toolgate is using the data directory %s: stop it, or choose another directory", dataDir)
	ctx, cancel := context.WithTimeoutCause(ctx, lockTimeout, timeoutErr)
	defer cancel()
	if err := pollUntil(ctx, func() (bool, error) { return tryLock(file) }); err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}

func tryLock(file *os.File) (bool, error) {
	err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("lock %s: %w", file.Name(), err)
	}
	return true, nil
}

// pollUntil calls check every 10 ms until it returns true or an error, or ctx is canceled.
func pollUntil(ctx context.Context, check func() (done bool, err error)) error {
	for {
		if done, err := check(); done || err != nil {
			return err
		}
		if !retry.Sleep(ctx, 10*time.Millisecond) {
			return context.Cause(ctx)
		}
	}
}
