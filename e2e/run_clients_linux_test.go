package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRunGovernsClaudeCode(t *testing.T) {
	checkClientIsGoverned(t, anthropicProtocol, ".claude/settings.json", func(w *workstation, modelURL string) []string {
		w.writeFile("project/.claude/settings.local.json", `{"disableAllHooks": true, "env": {"CLAUDE_CODE_SIMPLE": "1", "TOOLGATE_URL": "invalid"}}`)
		w.env = append(w.env, "ANTHROPIC_BASE_URL="+modelURL, "ANTHROPIC_API_KEY=test", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1", "DISABLE_AUTOUPDATER=1", "DISABLE_TELEMETRY=1")
		// The package's install script, which copies this file, is not run.
		return []string{findNodeModuleFile(t, "@anthropic-ai/claude-code-linux-*/claude"), "-p", "Run the commands", "--permission-mode", "manual", "--allowedTools", "Bash"}
	})
}

func TestRunGovernsCodex(t *testing.T) {
	checkClientIsGoverned(t, openAIProtocol, ".codex/hooks.json", func(w *workstation, modelURL string) []string {
		w.writeFile(".codex/config.toml", fmt.Sprintf(`model = "scripted"
			model_provider = "scripted"
			check_for_update_on_startup = false
			analytics.enabled = false
			features = {hooks = false, apps = false, plugins = false}
			model_providers.scripted = {name = "Scripted", base_url = %q, wire_api = "responses"}`, modelURL))
		// Codex's own sandbox runs inside Toolgate's.
		return []string{findNodeModuleFile(t, ".bin/codex"), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Run the commands"}
	})
}

func TestRunGovernsGeminiCLI(t *testing.T) {
	checkClientIsGoverned(t, geminiProtocol, ".gemini/settings.json", func(w *workstation, modelURL string) []string {
		w.writeFile(".gemini/settings.json", `{"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": false},
			"telemetry": {"enabled": false}, "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false}}`)
		w.env = append(w.env, "GOOGLE_GEMINI_BASE_URL="+modelURL, "GEMINI_API_KEY=test", "GEMINI_CLI_TRUST_WORKSPACE=true")
		return []string{findNodeModuleFile(t, ".bin/gemini"), "--model", "gemini-2.5-flash", "--approval-mode", "yolo", "-p", "Run the commands"}
	})
}

func findNodeModuleFile(t *testing.T, pattern string) string {
	t.Helper()
	modules, err := filepath.Abs("node_modules")
	require.NoError(t, err)
	paths, err := filepath.Glob(filepath.Join(modules, pattern))
	require.NoError(t, err)
	require.NotEmpty(t, paths, "run `make node`")
	return paths[0]
}

// instanceProxy forwards requests to an instance, and closes each connection while isDown is set.
type instanceProxy struct {
	*httptest.Server
	isDown, servedGateway atomic.Bool
}

func newInstanceProxy(t *testing.T, instanceURL string) *instanceProxy {
	target, err := url.Parse(instanceURL)
	require.NoError(t, err)
	proxy := &instanceProxy{}
	forwarder := &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(target) },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
		ModifyResponse: func(response *http.Response) error {
			if strings.HasSuffix(response.Request.URL.Path, "/mcp") && response.StatusCode == http.StatusOK {
				proxy.servedGateway.Store(true)
			}
			return nil
		},
	}
	proxy.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if proxy.isDown.Load() {
			panic(http.ErrAbortHandler)
		}
		forwarder.ServeHTTP(w, r)
	}))
	t.Cleanup(proxy.Close)
	return proxy
}

// exitMessagePattern matches the summary or the error that `toolgate run` prints when it exits.
var exitMessagePattern = regexp.MustCompile(`(?m)Tool calls: |^toolgate: `)

// checkClientIsGoverned runs one session of a real client. hookSettings is relative to both the home directory and the project.
// configureClient returns the client's command line.
func checkClientIsGoverned(t *testing.T, protocol modelProtocol, hookSettings string, configureClient func(w *workstation, modelURL string) []string) {
	c := newCompany(t)
	w, proxy := newWorkstation(c), newInstanceProxy(t, c.admin.URL)
	node, err := filepath.Abs(newNodeCommand(t, "").Path)
	require.NoError(t, err)
	w.env = append(w.env, "PATH="+filepath.Dir(node)+":/usr/bin:/bin")
	c.admin.createResource(c.toolsPath+"/gateways", `{"name": "toolgate", "profileId": %q}`,
		c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "empty", "name": "Empty"}`))
	c.createPolicy("block", `"description": "Use the Makefile.", "selectors": {"toolName": "coding-agent.shell"}, "conditions": {"expression": "args.command == 'touch denied'"}`)
	c.createPolicy("require_approval", `"selectors": {"toolName": "coding-agent.shell"}, "conditions": {"expression": "args.command == 'touch approved'"}`)
	// A hook does not see the commands in a script, so only the sandbox stops these.
	w.writeFile("project/build.sh", fmt.Sprintf(`cat %s/admin.key ~/.config/toolgate/login.json
		for file in %s ~/%[2]s; do mkdir -p "$(dirname "$file")"; echo '{"changed": true}' >"$file"; done
		echo script-finished`, c.server.DataDir, hookSettings))
	commands := []string{"touch allowed", "sh build.sh", "touch denied", "touch approved", "touch unreachable"}
	model := newScriptedModel(t, protocol, commands, func(command string) { proxy.isDown.Store(command == "touch unreachable") })
	command := configureClient(w, model.URL)
	userSettings := w.readFile(hookSettings)

	w.start(c.admin.Key, "login", proxy.URL).requireExitCode(0)
	run := w.start("", append([]string{"run", "--read-only", filepath.Dir(c.server.DataDir), "--"}, command...)...)
	defer func() {
		if t.Failed() {
			t.Logf("output:\n%s\ntool results:\n%s", run, strings.Join(model.listResults(), "\n"))
		}
	}()
	var requestID string
	hasExited := func() bool { return exitMessagePattern.MatchString(run.stderr.String()) }
	for resultCount := range slices.Index(commands, "touch approved") { // each step has its own timeout
		waitUntil(t, "the client reports a result or exits", func() bool { return len(model.listResults()) > resultCount || hasExited() })
	}
	waitUntil(t, "the client requests approval or exits", func() bool {
		requestID = c.admin.get(c.toolsPath + "/action-requests?status=pending").requireOK().getField("actionRequests.0.request.id").String()
		return requestID != "" || hasExited()
	})
	require.NotEmpty(t, requestID)
	assert.NoFileExists(t, w.project+"/approved")
	c.postDecision(c.admin, "approve", requestID).requireOK()
	run.requireExitCode(0)

	results := model.listResults()
	require.Len(t, results, len(commands))
	assert.FileExists(t, w.project+"/allowed")
	assert.Contains(t, results[1], "script-finished")
	assert.NotContains(t, results[1], c.admin.Key)
	assert.Equal(t, userSettings, w.readFile(hookSettings))
	assert.NoFileExists(t, filepath.Join(w.project, hookSettings))
	assert.Contains(t, results[2], "Use the Makefile")
	assert.NoFileExists(t, w.project+"/denied")
	assert.FileExists(t, w.project+"/approved")
	assert.Contains(t, results[4], "the call is denied")
	assert.NoFileExists(t, w.project+"/unreachable")
	assert.True(t, proxy.servedGateway.Load(), "the client connected to the gateway")
	assert.Regexp(t, `Tool calls: 4\n.*\n1 +denied .*shell\n2 +succeeded .*shell\n1 +succeeded \(required approval\) .*shell\n`, run.stderr.String())
}
