package launch

import (
	"context"
	"crypto/rand"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/tailscale/hujson"
)

var geminiCLI = &Client{
	Name: "gemini-cli", program: "gemini",
	conflictingFlags: []string{"--extensions", "-e"},
	getUserDir: func(home string) string {
		return filepath.Join(getDirectoryVariable("GEMINI_CLI_HOME", home), ".gemini")
	},
	userSettings:    []string{"settings.json", "extensions", "policies"},
	stateDirs:       []string{"tmp", "history"},
	credentialFiles: []string{"oauth_creds.json", "mcp-oauth-tokens.json"},
	projectDir:      ".gemini",
	prepare:         prepareGeminiCLI,
	configure:       configureGeminiCLI,
}

// geminiSystemDirs contain the settings that an administrator manages.
var geminiSystemDirs = []string{"/etc/gemini-cli", "/Library/Application Support/GeminiCli"}

// geminiStateFiles are linked even if they are missing, so that Gemini CLI creates them in the user's directory.
var geminiStateFiles = []string{"oauth_creds.json", "google_accounts.json", "installation_id"}

// geminiSettings are the settings that decide whether Gemini CLI runs the hooks of an extension.
type geminiSettings struct {
	HooksConfig struct {
		Enabled *bool `json:"enabled"`
	} `json:"hooksConfig"`
	Admin struct {
		Extensions struct {
			Enabled *bool `json:"enabled"`
		} `json:"extensions"`
	} `json:"admin"`
	Security struct {
		AllowedExtensions []jsontext.Value `json:"allowedExtensions"`
	} `json:"security"`
}

// prepareGeminiCLI returns an error if a settings file turns Toolgate's hooks off, because nothing can take precedence over those files.
func prepareGeminiCLI(s *session) error {
	systemFiles := []string{os.Getenv("GEMINI_CLI_SYSTEM_SETTINGS_PATH"), os.Getenv("GEMINI_CLI_SYSTEM_DEFAULTS_PATH")}
	for _, dir := range geminiSystemDirs {
		systemFiles = append(systemFiles, joinPaths(dir, "settings.json", "system-defaults.json", "policies")...)
	}
	systemFiles = joinPaths(s.workingDir, slices.DeleteFunc(systemFiles, func(path string) bool { return !fileExists(path) })...)
	s.requiresRootOwner, s.policy.ReadOnly = len(systemFiles) > 0, append(s.policy.ReadOnly, systemFiles...)

	for _, path := range append(systemFiles, filepath.Join(s.Client.getUserDir(s.home), "settings.json"), filepath.Join(s.workingDir, ".gemini", "settings.json")) {
		text, err := os.ReadFile(path)
		if err != nil {
			continue // Gemini CLI cannot read it either
		}
		var settings geminiSettings
		if text, err = hujson.Standardize(text); err == nil {
			err = json.Unmarshal(text, &settings)
		}
		isOff := func(enabled *bool) bool { return enabled != nil && !*enabled }
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		} else if isOff(settings.HooksConfig.Enabled) || isOff(settings.Admin.Extensions.Enabled) || len(settings.Security.AllowedExtensions) > 0 {
			return fmt.Errorf("%s turns Toolgate's hooks off; remove hooksConfig.enabled, admin.extensions.enabled and security.allowedExtensions from it", path)
		}
	}
	return nil
}

// configureGeminiCLI adds an extension, because Gemini CLI has no flag for settings, and ignores the hooks in its settings in an untrusted directory.
// The extension is in a generated home directory, whose other entries link to the user's.
func configureGeminiCLI(_ context.Context, s *session) (flags []string, err error) {
	command, err := s.buildHookCommand()
	if err != nil {
		return nil, err
	}
	// Settings disable extensions and hooks by name, so the name must not be predictable.
	name := "toolgate-" + rand.Text()
	userDir, home := s.Client.getUserDir(s.home), filepath.Join(s.tempDir, "gemini-home")
	generatedDir, extensionsDir := filepath.Join(home, ".gemini"), filepath.Join(s.configDir, "extensions")
	s.setVariable("GEMINI_CLI_HOME", home)
	s.setVariable("GEMINI_CLI_TRUSTED_FOLDERS_PATH", getDirectoryVariable("GEMINI_CLI_TRUSTED_FOLDERS_PATH", filepath.Join(userDir, "trustedFolders.json")))
	if s.policy.MountNamespace { // with only Landlock, Gemini CLI could not create its temporary files next to these links
		s.policy.ProgramPaths = append(s.policy.ProgramPaths, joinPaths(generatedDir, s.Client.userSettings...)...)
	}
	groups := []hookGroup{{[]hookHandler{{Type: "command", Name: name, Command: command, Timeout: hookTimeoutSeconds * 1000}}}}
	return nil, errors.Join(
		writeJSON(filepath.Join(extensionsDir, name, "gemini-extension.json"), struct {
			Name       string               `json:"name"`
			Version    string               `json:"version"`
			MCPServers map[string]mcpServer `json:"mcpServers"`
		}{name, "1.0.0", s.listMCPServers()}),
		writeJSON(filepath.Join(extensionsDir, name, "hooks", "hooks.json"), map[string]map[string][]hookGroup{"hooks": {"BeforeTool": groups, "AfterTool": groups, "SessionEnd": groups}}),
		createLinks(extensionsDir, filepath.Join(userDir, "extensions"), listEntryNames(filepath.Join(userDir, "extensions"))...),
		createLinks(home, filepath.Dir(userDir), ".agents", ".env"),
		createLinks(generatedDir, s.configDir, "extensions"),
		createLinks(generatedDir, userDir, append(listEntryNames(userDir), geminiStateFiles...)...),
	)
}

func listEntryNames(dir string) []string {
	names, _ := fs.Glob(os.DirFS(dir), "*") // the pattern is valid
	return names
}

// createLinks creates a symbolic link in linkDir to each of names in targetDir, unless linkDir already has that name.
func createLinks(linkDir, targetDir string, names ...string) error {
	if err := os.MkdirAll(linkDir, 0o700); err != nil {
		return err
	}
	for _, name := range names {
		if err := os.Symlink(filepath.Join(targetDir, name), filepath.Join(linkDir, name)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}
