package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"toolgate/e2e/instance"
)

const (
	// diskBytes is only a limit: a tmpfs takes memory as it is used.
	diskBytes        = 16 << 30
	diskFullDuration = 4 * time.Second
	// rollbackDuration is how long the database continues to commit after the state that a rollback restores.
	rollbackDuration = 1500 * time.Millisecond
)

var storageFaults = []fault{{name: "fill the disk", apply: fillDisk}, {name: "roll the database back", apply: rollBackDatabase}}

// enterMountNamespace runs this program again where it may mount a tmpfs, and exits with that process's status.
func enterMountNamespace() {
	if instance.IsInMountNamespace() {
		return
	}
	child := instance.NewMountNamespaceCommand(context.Background(), os.Args[1:]...)
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	signal.Notify(make(chan os.Signal, 1), os.Interrupt) // the terminal also sends SIGINT to the child, which cleans up
	if err := child.Run(); child.ProcessState == nil {
		log.Fatalf("create a user and mount namespace: %v", err)
	}
	os.Exit(child.ProcessState.ExitCode())
}

// mountDatabaseDisk mounts a tmpfs on dir for the ledger, so that fillDisk can shrink it.
func mountDatabaseDisk(dir string) (unmount func(), err error) {
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, fmt.Sprint("size=", diskBytes)); err != nil {
		return nil, fmt.Errorf("mount a tmpfs on %s: %w", dir, err)
	}
	return func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }, nil
}

// fillDisk shrinks the ledger's file system to its contents, so that free space drops to zero with no warning.
func fillDisk(ctx context.Context, c *cluster, _ *node) error {
	dir := filepath.Dir(c.database.DataDir)
	resize := func(bytes uint64) error {
		return unix.Mount("tmpfs", dir, "tmpfs", unix.MS_REMOUNT, fmt.Sprint("size=", bytes))
	}
	err := waitUntil(ctx, "the file system has shrunk", func() bool { // a write between the two calls makes the size too small
		var stat unix.Statfs_t
		return unix.Statfs(dir, &stat) == nil && resize((stat.Blocks-stat.Bfree)*uint64(stat.Bsize)) == nil
	})
	time.Sleep(diskFullDuration)
	return errors.Join(err, resize(diskBytes), c.waitUntilHealthy(ctx))
}

// rollBackDatabase recovers PostgreSQL to an earlier point in time, on a new timeline, without running mark-restored.
func rollBackDatabase(ctx context.Context, c *cluster, _ *node) error {
	pid, err := c.database.ReadPostmasterPID()
	if err != nil {
		return err
	}
	dataDir := filepath.Join(c.database.DataDir, "postgres", "data")
	copyDir := dataDir + ".copy"
	rollback := interval{start: time.Now()}
	if err := copyWhileStopped(pid, dataDir, copyDir); err != nil {
		return err
	}
	copiedAt := time.Now()
	time.Sleep(rollbackDuration)
	c.database.Kill()
	_ = syscall.Kill(pid, syscall.SIGQUIT) // it may have exited with its parent
	if err := waitUntil(ctx, "PostgreSQL has exited", func() bool { return syscall.Kill(pid, 0) != nil }); err != nil {
		return err
	}
	rollback.end = time.Now()
	c.rollbacks = append(c.rollbacks, rollback)

	const recoverySettings = "restore_command = 'false'\nhot_standby = off\n"
	err = errors.Join(os.RemoveAll(dataDir), os.Rename(copyDir, dataDir), os.Remove(filepath.Join(dataDir, "postmaster.pid")),
		os.WriteFile(filepath.Join(dataDir, "recovery.signal"), nil, 0o600),
		os.WriteFile(filepath.Join(dataDir, "postgresql.auto.conf"), []byte(recoverySettings), 0o600))
	if err != nil {
		return err
	}
	// A request that is pending again may already have been executed. A second approval would legitimately repeat it, so wait until it expires.
	time.Sleep(time.Until(copiedAt.Add(approvalSeconds * time.Second)))
	if err := c.database.start(); err != nil {
		return err
	}
	return c.waitUntilHealthy(ctx)
}

// copyWhileStopped makes a crash-consistent copy of a running cluster.
func copyWhileStopped(postmasterPID int, source, destination string) error {
	pids := []int{postmasterPID}
	signalAll := func(signal syscall.Signal) {
		for _, pid := range pids {
			_ = syscall.Kill(pid, signal) // a backend may have exited
		}
	}
	signalAll(syscall.SIGSTOP) // first, so that it forks no more backends
	defer signalAll(syscall.SIGCONT)
	time.Sleep(20 * time.Millisecond)
	processes, err := procfs.AllProcs()
	if err != nil {
		return err
	}
	for _, process := range processes {
		if stat, err := process.Stat(); err == nil && stat.PPID == postmasterPID {
			pids = append(pids, process.PID)
		}
	}
	signalAll(syscall.SIGSTOP)
	time.Sleep(50 * time.Millisecond) // for system calls in progress
	if output, err := exec.Command("cp", "-a", source, destination).CombinedOutput(); err != nil {
		return fmt.Errorf("copy %s: %w: %s", source, err, output)
	}
	return nil
}
