package cli

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/tailscale/hujson"
	"mvdan.cc/sh/v3/shell"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/cli/earlyhook"
)

const hookSetupFix = "configure it as in 'Manual setup' in docs/coding-agents.md, or remove it and use 'toolgate run'"

// hookCommandPattern matches a command that runs `toolgate hook`, and captures its arguments.
var hookCommandPattern = regexp.MustCompile(`\btoolgate[\\"']*\s+hook\b(.*)`)

// hookFormat describes where and how one client stores its hooks.
type hookFormat struct {
	client       string
	dir          string // in the home directory and in the project
	userDir      string // replaces dir in the home directory unless it is empty
	fileNames    []string
	preToolEvent string
	timeoutUnit  time.Duration
}

// hookEntry is a handler, or a group of handlers.
type hookEntry struct {
	Matcher string      `json:"matcher"`
	Command string      `json:"command"`
	Timeout float64     `json:"timeout"`
	Hooks   []hookEntry `json:"hooks"`
}

// checkHooks checks the user's and the working directory's settings files that contain a `toolgate hook` command.
func (d *doctor) checkHooks(ctx context.Context) {
	home, _ := os.UserHomeDir() // an unknown directory yields paths that do not exist
	workingDir, _ := os.Getwd()
	for _, format := range []hookFormat{
		{"claude-code", ".claude", os.Getenv("CLAUDE_CONFIG_DIR"), []string{"settings.json", "settings.local.json"}, "PreToolUse", time.Second},
		{"codex", ".codex", os.Getenv("CODEX_HOME"), []string{"hooks.json"}, "PreToolUse", time.Second},
		{"gemini-cli", ".gemini", "", []string{"settings.json"}, "BeforeTool", time.Millisecond},
		{"cursor", ".cursor", "", []string{"hooks.json"}, "preToolUse", time.Second},
	} {
		for _, dir := range slices.Compact([]string{cmp.Or(format.userDir, filepath.Join(home, format.dir)), filepath.Join(workingDir, format.dir)}) {
			for _, name := range format.fileNames {
				path := filepath.Join(dir, name)
				if text, err := os.ReadFile(path); err == nil && hookCommandPattern.Match(text) {
					status, message, fix := d.checkHookSettings(ctx, format, text)
					d.addResult("hook", status, path+": the hook "+message, fix)
				}
			}
		}
	}
}

// checkHookSettings checks the first `toolgate hook` handler of the pre-tool event in the settings text.
func (d *doctor) checkHookSettings(ctx context.Context, format hookFormat, text []byte) (status checkStatus, message, fix string) {
	var settings struct {
		DisableAllHooks bool `json:"disableAllHooks"`
		HooksConfig     struct {
			Enabled *bool `json:"enabled"`
		} `json:"hooksConfig"`
		Hooks map[string][]hookEntry `json:"hooks"`
	}
	if text, err := hujson.Standardize(text); err != nil || json.Unmarshal(text, &settings) != nil {
		return checkProblem, "is not loaded, because the file is invalid", "correct the file"
	}
	if enabled := settings.HooksConfig.Enabled; settings.DisableAllHooks || enabled != nil && !*enabled {
		return checkProblem, "is turned off", "remove disableAllHooks or hooksConfig.enabled"
	}
	for _, group := range settings.Hooks[format.preToolEvent] {
		for _, handler := range append(group.Hooks, group) {
			if match := hookCommandPattern.FindStringSubmatch(handler.Command); match != nil && slices.Contains([]string{"", "*", ".*"}, group.Matcher) {
				return d.checkHookCommand(ctx, format, match[1], time.Duration(handler.Timeout*float64(format.timeoutUnit)))
			}
		}
	}
	return checkProblem, "is not configured for " + format.preToolEvent + " without a matcher, so tools bypass it", hookSetupFix
}

// checkHookCommand checks the arguments of a hook. clientTimeout is 0 if the settings have none.
func (d *doctor) checkHookCommand(ctx context.Context, format hookFormat, arguments string, clientTimeout time.Duration) (status checkStatus, message, fix string) {
	args, err := shell.Fields(arguments, nil)
	if err != nil {
		return checkWarning, "was not checked, because it is not a simple command", hookSetupFix
	}
	options, err := earlyhook.ParseOptions(args)
	if err != nil {
		return checkProblem, "has invalid arguments, so it denies every call", hookSetupFix
	}
	defaults, _ := earlyhook.ParseOptions([]string{"--client", format.client}) // the default of --timeout is the client's own
	if clientTimeout = cmp.Or(clientTimeout, defaults.Timeout); clientTimeout < options.Timeout {
		return checkProblem, fmt.Sprintf("waits %s for an approver, but the client runs the tool after %s", options.Timeout, clientTimeout), "raise timeout, or lower --timeout"
	}
	if !d.isResponding || !d.isSelectedInstance(options.URL) {
		return checkWarning, "names an instance that is not selected or does not respond, so its key was not checked", "run 'toolgate doctor --url URL' with the hook's URL"
	}
	ctx, cancel := context.WithTimeout(ctx, doctorRequestTimeout)
	defer cancel()
	key, err := earlyhook.LoadKey(options.KeyFile)
	if err == nil {
		_, err = apiclient.Client{URL: formatOrigin(options.URL), Key: key}.Get[jsontext.Value](ctx, "/api/agents/me")
	}
	if err != nil {
		return checkProblem, "has no valid agent key: " + err.Error(), "create a key on the console's Agents page, and store it in the file that --key-file names"
	}
	return checkOK, "runs before every tool, and the instance accepts its key", ""
}
