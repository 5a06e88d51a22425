// Package instance runs the toolgate binary for the end-to-end tests, the chaos test and the benchmark.
package instance

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const startTimeout = 3 * time.Minute

// readyPattern matches the output of a started process: its listen address, or the last variable that `services` prints.
var readyPattern = regexp.MustCompile(`is listening on (\S+)\n|TOOLGATE_TEMPORAL_ADDRESS=`)

// FindOrBuildBinary returns TOOLGATE_BIN, or builds the binary into dir.
func FindOrBuildBinary(dir string) (string, error) {
	if path := os.Getenv("TOOLGATE_BIN"); path != "" {
		return filepath.Abs(path)
	}
	path := filepath.Join(dir, "toolgate")
	if output, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "toolgate/cmd/toolgate").CombinedOutput(); err != nil {
		return "", fmt.Errorf("build toolgate: %w\n%s", err, output)
	}
	return path, nil
}

// Process is one toolgate command, which can be stopped and started again.
type Process struct {
	Binary  string
	Args    []string
	Env     []string // added to the environment by BuildEnv
	LogPath string   // receives the output of every start
	DataDir string   // the value of --data in Args

	URL string // set by Start

	cmd    *exec.Cmd
	exited chan error
}

// BuildEnv returns this process's environment without the TOOLGATE_* variables other than TOOLGATE_POSTGRES_BIN, followed by extraVariables.
func BuildEnv(extraVariables []string) []string {
	return append(slices.DeleteFunc(os.Environ(), func(v string) bool {
		return strings.HasPrefix(v, "TOOLGATE_") && !strings.HasPrefix(v, "TOOLGATE_POSTGRES_BIN=")
	}), extraVariables...)
}

// NewServer returns a `toolgate serve` process with args, whose data directory and log are in parentDir.
// Its listen address does not change when it is restarted.
func NewServer(binary, parentDir string, args ...string) *Process {
	port, _ := FindFreePort() // with an empty port, the system assigns one
	dataDir := filepath.Join(parentDir, "data")
	return &Process{
		Binary: binary, DataDir: dataDir, LogPath: filepath.Join(parentDir, "log"),
		Args: append([]string{"serve", "--data", dataDir, "--listen", "127.0.0.1:" + port}, args...),
	}
}

// NewCommand returns a command that runs binary with args, in the environment BuildEnv(env).
func NewCommand(ctx context.Context, binary string, env []string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Env = BuildEnv(env)
	return cmd
}

// Start runs the command, and returns once it is ready.
func (p *Process) Start() error {
	log, err := os.OpenFile(p.LogPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	logOffset := len(p.ReadLog())
	p.cmd = NewCommand(context.Background(), p.Binary, p.Env, p.Args...)
	p.cmd.Stdout, p.cmd.Stderr = log, log
	if err := p.cmd.Start(); err != nil {
		return err
	}
	cmd, exited := p.cmd, make(chan error, 1)
	p.exited = exited
	go func() { exited <- cmd.Wait(); close(exited) }()

	for deadline := time.After(startTimeout); ; {
		if match := readyPattern.FindStringSubmatch(p.ReadLog()[logOffset:]); match != nil {
			p.URL = match[1]
			return nil
		}
		select {
		case err := <-exited:
			return errors.Join(err, fmt.Errorf("toolgate exited: %s", p.ReadLog()[logOffset:]))
		case <-deadline:
			p.Kill()
			return fmt.Errorf("toolgate did not start: %s", p.ReadLog()[logOffset:])
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// GetPID returns the running process's ID.
func (p *Process) GetPID() int { return p.cmd.Process.Pid }

// Signal sends signal to the process.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Pause returns once every thread of the process has stopped. SIGCONT resumes it.
func (p *Process) Pause() {
	p.Signal(syscall.SIGSTOP)
	_, _ = syscall.Wait4(p.GetPID(), nil, syscall.WUNTRACED, nil)
}

// Kill sends SIGKILL and waits for the process to exit.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	_ = p.Wait()
}

// Stop sends SIGTERM, and returns the process's exit error. It returns nil if the process is not running.
func (p *Process) Stop() error {
	if p.exited == nil {
		return nil
	}
	p.Signal(syscall.SIGTERM)
	select {
	case err := <-p.exited:
		return err
	case <-time.After(time.Minute):
		p.Kill()
		return errors.New("toolgate did not stop within a minute")
	}
}

// ReadLog returns the output of every start of the process.
func (p *Process) ReadLog() string {
	text, _ := os.ReadFile(p.LogPath) // empty before the first start
	return string(text)
}

// ReadDataFile returns the text of the file name in DataDir, without surrounding whitespace.
func (p *Process) ReadDataFile(name string) (string, error) {
	text, err := os.ReadFile(filepath.Join(p.DataDir, name))
	return strings.TrimSpace(string(text)), err
}

// ReadPostmasterPID returns the process ID of the embedded PostgreSQL server.
func (p *Process) ReadPostmasterPID() (int, error) {
	text, err := p.ReadDataFile("postgres/data/postmaster.pid")
	if err != nil {
		return 0, err
	}
	pid, _, _ := strings.Cut(text, "\n")
	return strconv.Atoi(pid)
}

// Wait waits for the process to exit, and returns its exit error.
func (p *Process) Wait() error { return <-p.exited }
