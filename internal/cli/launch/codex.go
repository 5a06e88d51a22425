package launch

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
)

// codexQueryTimeout bounds the process that lists Codex's hooks.
const codexQueryTimeout = 2 * time.Minute

// codexHookOverride matches a flag that changes Codex's hooks, in arguments that are separated by NUL bytes.
var codexHookOverride = regexp.MustCompile(`\x00(-c|--config|--disable)[\x00=]?\s*(features\.)?(codex_)?hooks\b`)

var codex = &Client{
	Name: "codex", program: "codex",
	conflictingFlags: []string{"--remote", "--cloud"},
	getUserDir:       func(home string) string { return getDirectoryVariable("CODEX_HOME", filepath.Join(home, ".codex")) },
	userSettings:     []string{"config.toml", "hooks.json", "rules", "packages"},
	stateDirs:        []string{"sessions", "log", "tmp"},
	credentialFiles:  []string{"auth.json"},
	projectDir:       ".codex",
	prepare:          prepareCodex,
	configure:        configureCodex,
}

// prepareCodex protects the profiles, which are settings files too.
func prepareCodex(s *session) error {
	profiles, _ := filepath.Glob(filepath.Join(s.Client.getUserDir(s.home), "*.config.toml")) // a directory name that is an invalid pattern matches nothing
	s.protectSettings(profiles...)
	return nil
}

// configureCodex uses -c flags, which take precedence over the settings files. Codex runs a hook only if its hash is trusted,
// so the flags trust the hashes of Toolgate's hooks. The trust of all other hooks is unchanged.
func configureCodex(ctx context.Context, s *session) (flags []string, err error) {
	command, err := s.buildHookCommand()
	if err != nil {
		return nil, err
	}
	if codexHookOverride.MatchString(strings.Join(s.Command, "\x00")) {
		return nil, errors.New("the arguments must not change the settings hooks or features.hooks")
	}
	flags = []string{"--no-daemon", "--enable", "hooks"} // a daemon would run the tools outside the sandbox
	timeouts := map[string]int{"PreToolUse": hookTimeoutSeconds, "PostToolUse": 30, "SessionEnd": 3}
	for event, timeout := range timeouts {
		flags = append(flags, "-c", fmt.Sprintf(`hooks.%s=[{hooks=[{type="command",command=%s,timeout=%d}]}]`, event, quoteTOML(command), timeout))
	}
	hooks, err := listCodexHooks(ctx, s, flags)
	if err != nil {
		return nil, err
	}
	var states []string
	for _, hook := range hooks {
		if hook.Command == command {
			states = append(states, fmt.Sprintf("%s={enabled=true,trusted_hash=%s}", quoteTOML(hook.Key), quoteTOML(hook.CurrentHash)))
		}
	}
	if len(states) != len(timeouts) {
		return nil, fmt.Errorf("it loaded %d of Toolgate's %d hooks; update it, and check that its managed settings allow hooks", len(states), len(timeouts))
	}
	flags = append(flags, "-c", "hooks.state={"+strings.Join(states, ",")+"}")
	if isCodexTrustUndecided(s) {
		// Codex would ask, fail to save the answer, and ask again. With this flag it offers to open the directory as untrusted.
		flags = append(flags, "-c", fmt.Sprintf(`projects={%s={trust_level="untrusted"}}`, quoteTOML(s.workingDir)))
	}
	if s.GatewayURL != "" {
		flags = append(flags, "-c", fmt.Sprintf(`mcp_servers.%s={url=%s,bearer_token_env_var="TOOLGATE_GATEWAY_TOKEN"}`, serverName, quoteTOML(s.GatewayURL)))
	}
	return flags, nil
}

// isCodexTrustUndecided reports whether the command opens the terminal interface in a directory that the user's settings neither trust nor distrust.
func isCodexTrustUndecided(s *session) bool {
	if slices.ContainsFunc(s.Command, func(arg string) bool { return arg == "exec" || arg == "e" || arg == "review" }) {
		return false
	}
	var settings struct{ Projects map[string]struct{} }
	text, _ := os.ReadFile(filepath.Join(s.Client.getUserDir(s.home), "config.toml")) // a missing file has no projects
	_ = toml.Unmarshal(text, &settings)                                               // listCodexHooks has reported an invalid file
	repositoryRoot, _ := s.findRepository()
	for dir := range settings.Projects {
		if dir = resolveLinks(dir); dir == s.workingDir || dir == repositoryRoot {
			return false
		}
	}
	return true
}

// quoteTOML returns a TOML basic string, whose escapes include those of JSON.
func quoteTOML(text string) string {
	quoted, _ := jsontext.AppendQuote(nil, text) // invalid UTF-8 is replaced
	return string(quoted)
}

type codexHook struct {
	Key         string `json:"key"`
	Command     string `json:"command"`
	CurrentHash string `json:"currentHash"`
}

// listCodexHooks returns the hooks that Codex loads with flags. It queries a sandboxed `codex app-server`.
func listCodexHooks(ctx context.Context, s *session, flags []string) ([]codexHook, error) {
	cmd, err := s.buildCommand(flags, []string{"app-server"})
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	stdin, stdinErr := cmd.StdinPipe()
	stdout, stdoutErr := cmd.StdoutPipe()
	if err := errors.Join(stdinErr, stdoutErr); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, codexQueryTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { _, _ = cmd.Process.Kill(), stdout.Close() })
	hooks, err := requestCodexHooks(stdin, stdout)
	_ = stdin.Close() // ends the server
	if _ = cmd.Wait(); err != nil {
		return nil, fmt.Errorf("list its hooks: %w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return hooks, nil
}

func requestCodexHooks(requests io.Writer, responses io.Reader) ([]codexHook, error) {
	if _, err := io.WriteString(requests, `{"id":1,"method":"initialize","params":{"clientInfo":{"name":"toolgate","version":"1"}}}`+"\n"+
		`{"id":2,"method":"hooks/list","params":{}}`+"\n"); err != nil {
		return nil, err
	}
	for decoder := jsontext.NewDecoder(responses); ; {
		var message struct {
			ID     int            `json:"id"`
			Error  jsontext.Value `json:"error"`
			Result struct {
				Data []struct {
					Hooks []codexHook `json:"hooks"`
				} `json:"data"`
			} `json:"result"`
		}
		switch err := json.UnmarshalDecode(decoder, &message); {
		case err != nil:
			return nil, err
		case message.Error != nil:
			return nil, errors.New(message.Error.String())
		case message.ID == 2 && len(message.Result.Data) == 0:
			return nil, nil
		case message.ID == 2:
			return message.Result.Data[0].Hooks, nil
		}
	}
}
