// Package osservice installs `toolgate serve` as a systemd unit or a launchd job.
package osservice

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"text/template"
	"unicode"

	"toolgate/internal/platform/hostconfig"
)

// marker is in every definition that Install writes. A file without it is never changed.
const marker = "Written by 'toolgate service install', which replaces this file."

// Service describes the service of one user, or of the whole system.
type Service struct {
	OS string // runtime.GOOS
	// UID is the caller's user ID. With 0, the service is system-wide, and runs as a dedicated OS user.
	UID                int
	HomeDir, ConfigDir string // the caller's; unused by a system-wide service
	Executable         string
	DataDir            string
	Environment        map[string]string
	// RootDir is prepended to the path of each file that is written. It is empty except in tests.
	RootDir string
	// RunCommand runs a program such as systemctl, and returns its output.
	RunCommand func(ctx context.Context, argv ...string) (string, error)
}

// manager is systemd or launchd.
type manager interface {
	getDefinitionPath() string
	getTemplate() *template.Template
	// checkAvailable returns an error if the manager is not running.
	checkAvailable(context.Context) error
	// createUser creates the dedicated OS user unless it exists.
	createUser(context.Context) error
	// start enables the service, and starts or restarts it with the current definition.
	start(context.Context) error
	// stop stops and disables the service.
	stop(context.Context) error
	isRunning(context.Context) bool
	getLogCommand() string
}

func (s *Service) getManager() manager {
	if s.OS == "darwin" {
		return launchd{s}
	}
	return systemd{s}
}

// IsSystemWide reports whether the service starts at boot, as a dedicated OS user.
func (s *Service) IsSystemWide() bool { return s.UID == 0 }

// GetSettingsPath returns the optional file with the service's TOOLGATE_* variables.
func (s *Service) GetSettingsPath() string {
	if s.IsSystemWide() {
		return "/etc/toolgate/serve.env"
	}
	return filepath.Join(s.ConfigDir, "toolgate", "serve.env")
}

// Status is the state of a Service.
type Status struct {
	IsInstalled    bool   `json:"installed"`
	IsRunning      bool   `json:"running"`
	IsSystemWide   bool   `json:"systemWide"`
	DefinitionPath string `json:"definition"`
	SettingsPath   string `json:"settings"`
	LogCommand     string `json:"logCommand"`
}

// GetStatus returns the service's state. It needs no privileges.
func (s *Service) GetStatus(ctx context.Context) Status {
	m := s.getManager()
	_, err := os.Lstat(s.RootDir + m.getDefinitionPath())
	return Status{
		IsInstalled: err == nil, IsRunning: err == nil && m.isRunning(ctx), IsSystemWide: s.IsSystemWide(),
		DefinitionPath: m.getDefinitionPath(), SettingsPath: s.GetSettingsPath(), LogCommand: m.getLogCommand(),
	}
}

// Install writes the service's definition, and starts or restarts the service.
func (s *Service) Install(ctx context.Context) error {
	m := s.getManager()
	path := s.RootDir + m.getDefinitionPath()
	if _, err := checkDefinition(path); err != nil {
		return err
	}
	var definition strings.Builder
	if err := m.getTemplate().Execute(&definition, s); err != nil {
		return err
	}
	if err := m.checkAvailable(ctx); err != nil {
		return err
	}
	if s.IsSystemWide() {
		if err := m.createUser(ctx); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := hostconfig.WritePrivateFile(path, definition.String()); err != nil {
		return err
	}
	if err := os.Chmod(path, 0o644); err != nil {
		return err
	}
	return m.start(ctx)
}

// Uninstall stops the service, and deletes its definition. It retains the data directory, the settings and the OS user.
func (s *Service) Uninstall(ctx context.Context) (wasInstalled bool, err error) {
	m := s.getManager()
	path := s.RootDir + m.getDefinitionPath()
	if exists, err := checkDefinition(path); err != nil || !exists {
		return false, err
	}
	if m.checkAvailable(ctx) == nil || !s.IsSystemWide() { // in a container or a chroot, no system-wide service is running
		if err := m.stop(ctx); err != nil {
			return true, err
		}
	}
	return true, os.Remove(path)
}

// checkDefinition reports whether path exists, and returns an error if Install did not write it.
func checkDefinition(path string) (exists bool, err error) {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	if info.Mode().IsRegular() { // a masked unit is a symbolic link
		if text, err := os.ReadFile(path); err != nil || bytes.Contains(text, []byte(marker)) {
			return true, err
		}
	}
	return true, newForeignDefinitionError(path)
}

func newForeignDefinitionError(path string) error {
	return fmt.Errorf("%s was not written by 'toolgate service install', so it is left unchanged; move it away first", path)
}

// runCommands runs each argv in order, and stops at the first failure.
func (s *Service) runCommands(ctx context.Context, commands ...[]string) error {
	for _, argv := range commands {
		if _, err := s.RunCommand(ctx, argv...); err != nil {
			return err
		}
	}
	return nil
}

// RunCommand runs argv, and returns its standard output. An error includes the standard error.
func RunCommand(ctx context.Context, argv ...string) (string, error) {
	output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).Output()
	if exitErr, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, bytes.TrimSpace(exitErr.Stderr))
	}
	return strings.TrimSpace(string(output)), err
}

// parseTemplate returns a definition's template, in which the function quote escapes a value and rejects control characters.
func parseTemplate(text string, escape func(string) string) *template.Template {
	quote := func(parts ...string) (string, error) {
		value := strings.Join(parts, "")
		if strings.ContainsFunc(value, unicode.IsControl) {
			return "", fmt.Errorf("%q contains a control character", value)
		}
		return escape(value), nil
	}
	return template.Must(template.New("definition").Funcs(template.FuncMap{"quote": quote}).Parse(text))
}
