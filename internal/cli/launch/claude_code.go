package launch

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

var claudeCode = &Client{
	Name: "claude-code", program: "claude",
	conflictingFlags: []string{"--settings", "--bare", "--safe-mode", "--bg", "--background", "--cloud", "--desktop", "--environment"},
	getUserDir: func(home string) string {
		return getDirectoryVariable("CLAUDE_CONFIG_DIR", filepath.Join(home, ".claude"))
	},
	userSettings:    []string{"settings.json", "settings.local.json", "remote-settings.json", "hooks", "agents", "commands", "skills", "plugins"},
	stateDirs:       []string{"projects", "sessions", "session-env", "shell-snapshots"},
	credentialFiles: []string{".credentials.json"},
	projectDir:      ".claude",
	prepare:         prepareClaudeCode,
	configure:       configureClaudeCode,
}

func prepareClaudeCode(s *session) error {
	s.setVariable("CLAUDE_CODE_TMPDIR", s.tempDir)
	if os.Getenv("CLAUDE_CONFIG_DIR") != "" {
		return nil
	}
	stateFile := filepath.Join(s.home, ".claude.json")
	s.policy.Writable = append(s.policy.Writable, stateFile)
	if err := createEmpty(stateFile); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// configureClaudeCode uses --settings, which takes precedence over the user's and the project's settings, and adds to their hooks.
func configureClaudeCode(_ context.Context, s *session) (flags []string, err error) {
	command, err := s.buildHookCommand()
	if err != nil {
		return nil, err
	}
	report := []hookGroup{{[]hookHandler{{Type: "command", Command: command, Timeout: 30}}}}
	settings := struct {
		DisableAllHooks bool                   `json:"disableAllHooks"`
		Env             map[string]string      `json:"env"`
		Hooks           map[string][]hookGroup `json:"hooks"`
	}{
		Env: map[string]string{"CLAUDE_CODE_SIMPLE": "0", "CLAUDE_CODE_SAFE_MODE": "0"}, // either one turns hooks off
		Hooks: map[string][]hookGroup{
			"PreToolUse":  {{[]hookHandler{{Type: "command", Command: command, Timeout: hookTimeoutSeconds, OnFailure: "block"}}}},
			"PostToolUse": report, "PostToolUseFailure": report, "SessionEnd": report,
		},
	}
	for name, value := range settings.Env {
		s.setVariable(name, value)
	}
	settingsPath, serversPath := filepath.Join(s.configDir, "settings.json"), filepath.Join(s.configDir, "mcp.json")
	err = errors.Join(writeJSON(settingsPath, settings), writeJSON(serversPath, map[string]map[string]mcpServer{"mcpServers": s.listMCPServers()}))
	// With "=", --mcp-config does not consume the user's prompt as a second value.
	return []string{"--mcp-config=" + serversPath, "--settings=" + settingsPath}, err
}
