// Package launch starts a coding agent in the sandbox, with Toolgate's hooks and gateway added to its configuration.
package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"toolgate/internal/platform/sandbox"
)

// Request describes one sandboxed command.
type Request struct {
	Client  *Client
	Command []string
	// Grants and Protection are added to the defaults. Their paths may be relative.
	Grants     sandbox.Grants
	Protection sandbox.Protection
	UserKey    string // hidden from the command

	URL, Token               string // of the instance and the run
	GatewayURL, GatewayToken string // empty if the run has no gateway

	Signals <-chan os.Signal // receives ForwardedSignals
	Warn    func(format string, args ...any)
}

// session is the state of one call to Run.
type session struct {
	Request
	home, workingDir string
	executable       string // Toolgate's, which the hooks run
	configDir        string // generated files, which the command can only read
	tempDir          string
	policy           sandbox.Policy
	env              []string
	placeholders     placeholders
	// requiresRootOwner is set if the client checks that root owns a file. In a user namespace, no file has that owner.
	requiresRootOwner bool
}

// Run runs the command until it exits, and returns its exit code, or 128 plus the number of the signal that ended it.
// It starts nothing unless the sandbox can be enforced. The context bounds only the preparation.
func Run(ctx context.Context, request Request) (exitCode int, err error) {
	s := &session{Request: request}
	if s.Command[0], err = findProgram(s.Command[0]); err != nil {
		return 0, err
	}
	runDir, err := s.createDirectories()
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(runDir) }()
	defer s.placeholders.release()

	s.env = s.buildEnvironment()
	if err := s.Client.prepareFiles(s); err != nil {
		return 0, fmt.Errorf("prepare the configuration of %s: %w", s.Client.Name, err)
	}
	if err := s.completePolicy(); err != nil {
		return 0, err
	}
	flags, err := s.Client.configure(ctx, s)
	if err != nil {
		return 0, fmt.Errorf("configure %s: %w", s.Client.Name, err)
	}
	cmd, err := s.buildCommand(flags, s.Command[s.Client.findArguments(s.Command):])
	if err != nil {
		return 0, err
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	return superviseCommand(cmd, s.Signals)
}

func findProgram(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

// createDirectories sets the session's directories, and returns the parent of those that it creates.
func (s *session) createDirectories() (runDir string, err error) {
	home, homeErr := os.UserHomeDir()
	workingDir, workingDirErr := os.Getwd()
	executable, executableErr := os.Executable()
	cacheDir, cacheDirErr := os.UserCacheDir()
	if err := errors.Join(homeErr, workingDirErr, executableErr, cacheDirErr); err != nil {
		return "", err
	}
	s.home, s.workingDir, s.executable = filepath.Clean(home), resolveLinks(workingDir), executable
	runsDir := filepath.Join(cacheDir, "toolgate", "runs")
	if err := os.MkdirAll(runsDir, 0o700); err != nil {
		return "", err
	}
	if runDir, err = os.MkdirTemp(runsDir, ""); err != nil {
		return "", err
	}
	// The directories of other runs contain their tokens.
	s.policy.SecretPaths = append(s.policy.SecretPaths, runsDir)
	s.configDir, s.tempDir = filepath.Join(runDir, "config"), filepath.Join(runDir, "tmp")
	s.policy.PrivateReadOnlyDirs, s.policy.PrivateDirs = []string{s.configDir}, []string{s.tempDir}
	return runDir, errors.Join(os.Mkdir(s.configDir, 0o700), os.Mkdir(s.tempDir, 0o700))
}

// buildEnvironment returns this process's variables, with the run's credentials instead of the user's.
func (s *session) buildEnvironment() []string {
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool {
		name, value, _ := strings.Cut(variable, "=")
		return strings.HasPrefix(name, "TOOLGATE_") || name == "TMPDIR" || strings.Contains(value, s.UserKey)
	})
	env = append(env, "TMPDIR="+s.tempDir, "TOOLGATE_URL="+s.URL, "TOOLGATE_KEY="+s.Token)
	if s.GatewayURL != "" {
		env = append(env, "TOOLGATE_GATEWAY_URL="+s.GatewayURL, "TOOLGATE_GATEWAY_TOKEN="+s.GatewayToken)
	}
	return env
}

func (s *session) setVariable(name, value string) {
	s.env = append(slices.DeleteFunc(s.env, func(variable string) bool { return strings.HasPrefix(variable, name+"=") }), name+"="+value)
}

// buildCommand returns the sandboxed client, with flags followed by args.
func (s *session) buildCommand(flags, args []string) (*exec.Cmd, error) {
	return sandbox.Command(s.policy, s.Command[0], slices.Concat(s.Command[1:s.Client.findArguments(s.Command)], flags, args), s.env)
}

// resolveLinks returns path with its symbolic links resolved, or path itself if it does not exist.
func resolveLinks(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}

func fileExists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// joinPaths returns each of names joined to dir, except that an absolute name is unchanged.
func joinPaths(dir string, names ...string) (paths []string) {
	for _, name := range names {
		if !filepath.IsAbs(name) {
			name = filepath.Join(dir, name)
		}
		paths = append(paths, filepath.Clean(name))
	}
	return paths
}
