package launch

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

const (
	// serverName is the name of the gateway among the client's MCP servers.
	serverName = "toolgate"
	// hookTimeoutSeconds is how long the client waits for a hook, and therefore for an approver.
	hookTimeoutSeconds = 600
)

// Client describes how to add hooks and an MCP server to one coding agent without editing the user's files.
type Client struct {
	Name    string // of the agent in Toolgate, and for `toolgate hook --client`
	program string
	// conflictingFlags turn the hooks off, or run the tools outside the sandbox.
	conflictingFlags []string

	getUserDir      func(home string) string
	userSettings    []string // the entries of the user's directory that can define or disable hooks
	stateDirs       []string // created in the user's directory beforehand, because the sandbox may deny new entries there
	credentialFiles []string // in the user's directory
	projectDir      string   // the settings directory in a project

	// prepare adds the client's other paths to the session's policy.
	prepare func(*session) error
	// configure runs after the policy is complete, and returns the flags that precede the user's arguments.
	configure func(context.Context, *session) ([]string, error)
}

var clients = []*Client{claudeCode, codex, geminiCLI}

// otherCommand is any command that is not a supported client.
var otherCommand = &Client{Name: "command", configure: func(context.Context, *session) ([]string, error) { return nil, nil }}

// ListClientNames returns the names that SelectClient accepts.
func ListClientNames() (names []string) {
	for _, client := range clients {
		names = append(names, client.Name)
	}
	return names
}

// SelectClient returns the client with name. If name is empty, it detects the client from the program of command.
func SelectClient(name string, command []string) (*Client, error) {
	index := slices.IndexFunc(clients, func(c *Client) bool {
		return slices.Contains([]string{c.Name, c.program}, cmp.Or(name, filepath.Base(command[0])))
	})
	if index < 0 && name == "" {
		return otherCommand, nil
	} else if index < 0 {
		return nil, fmt.Errorf("--client is %q; use one of %s", name, strings.Join(ListClientNames(), ", "))
	}
	client := clients[index]
	for _, arg := range command[client.findArguments(command):] {
		if flag, _, _ := strings.Cut(arg, "="); slices.Contains(client.conflictingFlags, flag) {
			return nil, fmt.Errorf("%s cannot be started with %s, which can bypass Toolgate's hooks or sandbox", client.Name, flag)
		}
	}
	return client, nil
}

// HasHooks reports whether the client's built-in tools are sent to Toolgate.
func (c *Client) HasHooks() bool { return c != otherCommand }

// findArguments returns the index in command of the client's first argument. A launcher such as npx may precede the client's name.
func (c *Client) findArguments(command []string) int {
	if !slices.Contains([]string{"npx", "pnpx", "bunx", "node", "env"}, filepath.Base(command[0])) {
		return 1
	}
	return 1 + max(0, slices.IndexFunc(command, func(arg string) bool { return strings.Contains(filepath.Base(arg), c.program) }))
}

// prepareFiles makes the client's own directory writable, and protects the hook settings of every client in the project.
func (c *Client) prepareFiles(s *session) error {
	for _, other := range clients {
		if path := filepath.Join(s.workingDir, other.projectDir); other != c && fileExists(path) {
			s.protectSettings(path)
		}
	}
	if !c.HasHooks() {
		return nil
	}
	userDir := c.getUserDir(s.home)
	for _, dir := range joinPaths(userDir, c.stateDirs...) {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	s.policy.Writable = append(s.policy.Writable, userDir)
	s.protectSettings(joinPaths(userDir, c.userSettings...)...)
	if path := filepath.Join(s.workingDir, c.projectDir); resolveLinks(path) != resolveLinks(userDir) {
		s.protectSettings(path)
	}
	return c.prepare(s)
}

// protectSettings makes paths read-only for the command.
func (s *session) protectSettings(paths ...string) {
	for _, path := range paths {
		s.placeholders.acquire(path)
		s.policy.ProgramPaths = append(s.policy.ProgramPaths, path)
	}
}

// getDirectoryVariable returns the absolute path in the environment variable name, or defaultPath if it is not set.
func getDirectoryVariable(name, defaultPath string) string {
	path, _ := filepath.Abs(cmp.Or(os.Getenv(name), defaultPath)) // createDirectories has read the working directory
	return path
}

// hookHandler is one command in a client's hook settings.
type hookHandler struct {
	Type      string `json:"type"`
	Name      string `json:"name,omitzero"`
	Command   string `json:"command"`
	Timeout   int    `json:"timeout"`
	OnFailure string `json:"onFailure,omitzero"`
}

// hookGroup is a list of handlers without a matcher, which applies to every tool.
type hookGroup struct {
	Hooks []hookHandler `json:"hooks"`
}

// mcpServer is a streamable HTTP server in the settings of Claude Code or Gemini CLI.
type mcpServer struct {
	Type    string            `json:"type"`
	URL     string            `json:"url"`
	Headers map[string]string `json:"headers"`
}

// listMCPServers returns the gateway by its name, or nothing if the run has no gateway.
func (s *session) listMCPServers() map[string]mcpServer {
	if s.GatewayURL == "" {
		return nil
	}
	return map[string]mcpServer{serverName: {"http", s.GatewayURL, map[string]string{"Authorization": "Bearer " + s.GatewayToken}}}
}

// buildHookCommand returns the shell command of every hook. It has only flags, because a project's settings can change the hook's environment.
func (s *session) buildHookCommand() (string, error) {
	keyFile := filepath.Join(s.configDir, "run.key")
	words := []string{s.executable, "hook", "--client", s.Client.Name, "--url", s.URL, "--key-file", keyFile, "--project", s.workingDir, "--timeout", strconv.Itoa(hookTimeoutSeconds)}
	if s.GatewayURL != "" {
		words = append(words, "--gateway", serverName)
	}
	for index, word := range words {
		quoted, err := syntax.Quote(word, syntax.LangPOSIX)
		if err != nil {
			return "", fmt.Errorf("quote %q: %w", word, err)
		}
		words[index] = quoted
	}
	return strings.Join(words, " "), os.WriteFile(keyFile, []byte(s.Token), 0o600)
}

// writeJSON writes value to a new file at path, and creates its directory.
func writeJSON(path string, value any) error {
	text, err := json.Marshal(value, json.Deterministic(true))
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return os.WriteFile(path, text, 0o600)
}
