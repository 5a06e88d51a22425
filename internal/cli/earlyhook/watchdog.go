package earlyhook

import (
	"os"
	"os/signal"
	"syscall"
	"time"
)

// ExitDenied is the only exit code with which every client denies a tool call. After any other failure, they run the tool.
const ExitDenied = 2

// startWatchdog exits with ExitDenied after timeout or on a termination signal, even while the process is blocked in a read.
func startWatchdog(timeout time.Duration) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM)
	go func() {
		reason := "did not finish within --timeout"
		select {
		case <-time.After(timeout):
		case received := <-signals:
			reason = "received the signal " + received.String()
		}
		_, _ = os.Stderr.WriteString("toolgate: the call is denied, because the hook " + reason + "\n")
		os.Exit(ExitDenied)
	}()
}
