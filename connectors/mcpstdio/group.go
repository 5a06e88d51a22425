package mcpstdio

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
)

const (
	// watchdogScript is the leader of each process group. Its stdin closes when Toolgate exits, even on SIGKILL, and it then kills the group.
	watchdogScript = `trap '' HUP INT TERM; read -r line; kill -s KILL 0`
	// shutdownTimeout bounds the wait for a server to exit after its stdin closes, and again after SIGTERM.
	shutdownTimeout = time.Second
)

// processGroup is a server process and all of its descendants.
type processGroup struct {
	watchdog, server      *exec.Cmd
	stdin, stdout, stderr *os.File      // the parent's ends of the pipes
	exited                chan struct{} // closed when the server process has exited
}

func startProcessGroup(server *exec.Cmd) (_ *processGroup, err error) {
	g := &processGroup{watchdog: exec.Command("/bin/sh", "-c", watchdogScript), server: server, exited: make(chan struct{})}
	// The pipes are created here, because Cmd.Wait closes the pipes of os/exec even if output is unread.
	var stdin, stdout, stderr *os.File
	var pipeErrs [3]error
	stdin, g.stdin, pipeErrs[0] = os.Pipe()
	g.stdout, stdout, pipeErrs[1] = os.Pipe()
	g.stderr, stderr, pipeErrs[2] = os.Pipe()
	defer func() {
		if closeFiles(stdin, stdout, stderr); err != nil {
			closeFiles(g.stdin, g.stdout, g.stderr)
		}
	}()
	if err := errors.Join(pipeErrs[:]...); err != nil {
		return nil, err
	}

	g.watchdog.Env, g.watchdog.Dir, g.watchdog.SysProcAttr = []string{}, "/", &syscall.SysProcAttr{Setpgid: true}
	if _, err = g.watchdog.StdinPipe(); err == nil { // the Cmd retains the write end until Wait
		err = g.watchdog.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the process group: %w", err)
	}
	g.server.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: g.watchdog.Process.Pid}
	g.server.Stdin, g.server.Stdout, g.server.Stderr = stdin, stdout, stderr
	if err := g.server.Start(); err != nil {
		g.sendSignal(syscall.SIGKILL)
		_ = g.watchdog.Wait()
		return nil, err
	}
	go func() {
		_ = g.server.Wait() // the exit status is read from ProcessState
		close(g.exited)
	}()
	return g, nil
}

// sendSignal signals the group. It is safe until the watchdog is reaped, because the group ID cannot be reused before then.
func (g *processGroup) sendSignal(signal syscall.Signal) {
	_ = syscall.Kill(-g.watchdog.Process.Pid, signal)
}

// terminate performs the MCP shutdown sequence (close stdin, SIGTERM, SIGKILL), and reaps the group's processes.
func (g *processGroup) terminate() {
	_ = g.stdin.Close()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		select {
		case <-g.exited:
		case <-time.After(shutdownTimeout):
		}
		g.sendSignal(signal)
	}
	_ = g.server.Process.Kill() // the server may have moved to another process group
	<-g.exited
	_ = g.watchdog.Wait()
	// Orphans are reparented to Toolgate if it is PID 1, as in a container.
	for err := error(nil); err == nil || errors.Is(err, syscall.EINTR); {
		_, err = syscall.Wait4(-g.watchdog.Process.Pid, nil, 0, nil)
	}
}

func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}
