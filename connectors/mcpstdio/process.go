package mcpstdio

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"sync"
	"sync/atomic"
	"time"

	"toolgate/connectors"
	"toolgate/connectors/mcpwire"
)

// drainTimeout bounds the final read, because a process that left the group may still have the pipes open.
const drainTimeout = 2 * time.Second

var permissionErrorPattern = regexp.MustCompile(`(?i)permission denied|operation not permitted|EACCES|EPERM`)

// Causes of a process's exit.
var (
	errStopped        = errors.New("was stopped")
	errExited         = errors.New("exited")
	errStoppedReading = errors.New("stopped reading its input")
)

// process is one execution of a slot's server.
type process struct {
	slot   *slot
	output *outputLog
	ctx    context.Context // cancelled when a stop is requested, or the process begins to exit
	cancel context.CancelCauseFunc

	ready       chan struct{} // closed once session and revision are set
	session     *session
	revision    string
	exited      chan struct{} // closed once the process group has exited and exitMessage is set
	exitMessage string        // describes the cause of the exit

	toolsChanged atomic.Bool

	// Guarded by the pool's lock.
	refCount        int
	hasReceivedCall bool
}

func newProcess(s *slot, output *outputLog) *process {
	p := &process{slot: s, output: output, ready: make(chan struct{}), exited: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	p.toolsChanged.Store(true) // the server may have been upgraded since the previous start
	return p
}

// run starts the server and blocks until it exits. The caller prefixes the error's text with "The stdio server".
func (p *process) run(spec launchSpec, sandbox Sandbox, maxLineBytes int64, onReady func(pid int)) error {
	cmd, dirs, err := sandbox.buildCommand(spec)
	if err != nil {
		return fmt.Errorf("could not be started: %w", err)
	}
	defer func() {
		if err := dirs.close(); err != nil {
			p.output.log.Warn("failed to remove a stdio server's TMPDIR", "error", err)
		}
	}()
	g, err := startProcessGroup(cmd)
	if err != nil {
		return fmt.Errorf("could not be started: %w", err)
	}
	p.session = &session{
		stdin: g.stdin, writeLock: make(chan struct{}, 1), output: p.output, stopping: p.ctx.Done(), exited: p.exited, abort: p.cancel,
		onToolsChanged: func() { p.toolsChanged.Store(true) }, inputs: mcpwire.InputRouter{IsShared: spec.sessionKey == ""},
	}
	var goroutines sync.WaitGroup
	goroutines.Go(func() {
		p.session.readMessages(g.stdout, maxLineBytes)
		p.cancel(errExited)
	})
	goroutines.Go(func() {
		for line, isComplete := range iterateLines(g.stderr, maxOutputLineBytes) {
			p.output.recordLine(slog.LevelDebug, "stderr", line, isComplete)
		}
	})
	goroutines.Go(func() {
		<-g.exited
		p.cancel(errExited)
	})
	if p.runHandshake(spec) {
		dirs.markReady()
		onReady(g.server.Process.Pid)
	}

	<-p.ctx.Done()
	g.terminate()
	drainTimer := time.AfterFunc(drainTimeout, func() { closeFiles(g.stdout, g.stderr) })
	goroutines.Wait()
	drainTimer.Stop()
	closeFiles(g.stdout, g.stderr)
	if err = context.Cause(p.ctx); errors.Is(err, errExited) {
		err = fmt.Errorf("%w (%s)", err, g.server.ProcessState)
		if !spec.template.Sandbox.Off && permissionErrorPattern.MatchString(p.output.formatStartupLines()) {
			err = fmt.Errorf("%w after a permission error, so its template may need a sandbox grant", err)
		}
	}
	return err
}

// runHandshake reports whether the handshake succeeded, and stops the server if it did not.
func (p *process) runHandshake(spec launchSpec) bool {
	ctx, cancel := context.WithTimeout(p.ctx, connectors.StartTimeout)
	defer cancel()
	var err error
	switch p.revision, err = p.session.negotiateRevision(ctx, mcpwire.NewInitializeRequest(spec.elicitationModes, spec.omitsApps)); {
	case err == nil:
		return true
	case errors.Is(err, errNotReading):
		p.cancel(errExited)
	default:
		p.cancel(fmt.Errorf("failed the MCP handshake: %w", err))
	}
	return false
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
