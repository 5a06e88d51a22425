package launch

import (
	"errors"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// ForwardedSignals are passed to the command.
var ForwardedSignals = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGCONT}

// superviseCommand starts cmd in this process's group, forwards signals to it, and returns its exit code.
func superviseCommand(cmd *exec.Cmd, signals <-chan os.Signal) (exitCode int, err error) {
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	exited := make(chan struct{})
	defer close(exited)
	go func() {
		for {
			select {
			case <-exited:
				return
			case signal := <-signals:
				// The terminal sends these to the whole foreground group, and a client exits if it receives two.
				if signal != unix.SIGINT && signal != unix.SIGQUIT || !isForegroundJob() {
					_ = cmd.Process.Signal(signal) // the command may have exited
				}
			}
		}
	}()
	for {
		var status syscall.WaitStatus
		switch _, err := syscall.Wait4(cmd.Process.Pid, &status, syscall.WUNTRACED, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return 0, err
		case status.Signaled():
			return 128 + int(status.Signal()), nil
		case status.Exited():
			return status.ExitStatus(), nil
		case isForegroundJob():
			// A client suspends itself by signalling its group, but the sandbox blocks that signal for this process, which the shell waits for.
			_ = unix.Kill(os.Getpid(), unix.SIGTSTP)
		}
	}
}

// isForegroundJob reports whether this process is in the foreground process group of its controlling terminal.
func isForegroundJob() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer func() { _ = terminal.Close() }()
	group, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && group == syscall.Getpgrp()
}
