package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
	"toolgate/internal/cli/apiclient"
)

// cliRunner runs toolgate commands with additional environment variables.
type cliRunner struct {
	t     *testing.T
	env   []string
	stdin string
}

// newCLI returns a runner that reads the admin key from the server's data directory.
func (c *company) newCLI() cliRunner {
	return cliRunner{t: c.t, env: []string{"TOOLGATE_DATA=" + c.server.DataDir, "TOOLGATE_COMPANY=" + c.id}}
}

func (r cliRunner) withEnv(variables ...string) cliRunner {
	r.env = slices.Concat(r.env, variables)
	return r
}

func (r cliRunner) withStdin(stdin string) cliRunner {
	r.stdin = stdin
	return r
}

func (r cliRunner) newCommand(args []string) *exec.Cmd {
	return instance.NewCommand(r.t.Context(), binaryPath, r.env, args...)
}

// syncBuffer is a buffer that supports concurrent reads and writes.
type syncBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

// cliProcess is a started toolgate command.
type cliProcess struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr syncBuffer
}

func (r cliRunner) start(args ...string) *cliProcess {
	r.t.Helper()
	p := &cliProcess{t: r.t, cmd: r.newCommand(args)}
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = strings.NewReader(r.stdin), &p.stdout, &p.stderr
	require.NoError(r.t, p.cmd.Start())
	return p
}

// run runs a command and requires that it exits with exitCode.
func (r cliRunner) run(exitCode int, args ...string) *cliProcess {
	r.t.Helper()
	return r.start(args...).requireExitCode(exitCode)
}

func (p *cliProcess) requireExitCode(exitCode int) *cliProcess {
	p.t.Helper()
	_ = p.cmd.Wait() // the exit code is checked below
	require.Equal(p.t, exitCode, p.cmd.ProcessState.ExitCode(), "%v\n%s", p.cmd.Args[1:], p)
	return p
}

func (p *cliProcess) interrupt() *cliProcess {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(os.Interrupt))
	return p.requireExitCode(130)
}

func (p *cliProcess) String() string { return p.stdout.String() + p.stderr.String() }

// requireOutput requires that stdout or stderr contains each of texts.
func (p *cliProcess) requireOutput(texts ...string) *cliProcess {
	p.t.Helper()
	for _, text := range texts {
		require.Contains(p.t, p.String(), text)
	}
	return p
}

func (p *cliProcess) requireNoOutput(texts ...string) *cliProcess {
	p.t.Helper()
	for _, text := range texts {
		require.NotContains(p.t, p.String(), text)
	}
	return p
}

func (p *cliProcess) waitForOutput(text string, count int) *cliProcess {
	p.t.Helper()
	waitUntil(p.t, "the command printed "+text, func() bool { return strings.Count(p.String(), text) >= count })
	return p
}

// parseJSON returns stdout as a response body, for assertions on its fields.
func (p *cliProcess) parseJSON() apiResponse {
	return apiResponse{apiclient.Response{Body: []byte(p.stdout.String())}, p.t}
}

func writeTempFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}
