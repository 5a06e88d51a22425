package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// workstation is a scratch home directory with a project, in which commands start with an empty environment.
type workstation struct {
	t             *testing.T
	home, project string
	env           []string
}

func newWorkstation(c *company) *workstation {
	home := filepath.Join(c.t.TempDir(), "home")
	w := &workstation{c.t, home, filepath.Join(home, "project"), []string{"HOME=" + home, "PATH=/usr/bin:/bin", "TOOLGATE_COMPANY=" + c.id}}
	require.NoError(c.t, os.MkdirAll(w.project, 0o700))
	return w
}

// writeFile creates the file name in the home directory.
func (w *workstation) writeFile(name, text string) {
	w.t.Helper()
	path := filepath.Join(w.home, name)
	require.NoError(w.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(w.t, os.WriteFile(path, []byte(text), 0o600))
}

func (w *workstation) readFile(name string) string {
	text, _ := os.ReadFile(filepath.Join(w.home, name)) // a missing file is empty
	return string(text)
}

func (w *workstation) start(stdin string, args ...string) *cliProcess {
	w.t.Helper()
	p := &cliProcess{t: w.t, cmd: exec.CommandContext(w.t.Context(), binaryPath, args...)}
	p.cmd.Dir, p.cmd.Env, p.cmd.SysProcAttr = w.project, w.env, &syscall.SysProcAttr{Setsid: true}
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = strings.NewReader(stdin), &p.stdout, &p.stderr
	require.NoError(w.t, p.cmd.Start())
	return p
}

func TestRunHidesKeysAndProtectsStartupFiles(t *testing.T) {
	c := newCompany(t)
	w := newWorkstation(c)
	w.env = append(w.env, "TOOLGATE_URL="+c.admin.URL, "TOOLGATE_KEY="+c.admin.Key, "COPY=Bearer "+c.admin.Key, "TOOLGATE_DATA=data")
	for _, name := range []string{".ssh/id_ed25519", ".aws/credentials", ".config/toolgate/login.json", "project/data/admin.key"} {
		w.writeFile(name, "hidden-content\n")
	}
	w.writeFile(".aws/config", "granted-content\n")
	w.writeFile(".bashrc", "")
	w.writeFile(".gitconfig", "# ordinary-content\n")
	w.writeFile("project/.env", "TOOLGATE_KEY="+c.admin.Key)

	script := fmt.Sprintf(`echo new >created; cat ~/.gitconfig ~/.aws/config; env
		cat ~/.ssh/id_ed25519 ~/.aws/credentials ~/.config/toolgate/login.json data/admin.key .env /proc/$PPID/environ %s/admin.key
		for file in ~/.bashrc ~/.zshrc ~/.gitconfig data/admin.key; do echo changed >$file; done
		exit 42`, c.server.DataDir)
	w.start("", "run", "--read-only", filepath.Dir(c.server.DataDir), "--read-only", w.home+"/.aws/config", "--", "sh", "-c", script).requireExitCode(42).
		requireOutput("ordinary-content", "granted-content", "Tool calls: 0", "rules do not apply to its built-in tools").requireNoOutput("hidden-content", c.admin.Key)
	assert.Equal(t, "new\n", w.readFile("project/created"))
	for _, name := range []string{".bashrc", ".zshrc", ".gitconfig", "project/data/admin.key"} {
		assert.NotContains(t, w.readFile(name), "changed", name)
	}
	c.admin.get(c.path+"/heartbeat-runs").requireOK().requireField("0.status", "failed")

	w.start("", "run", "--read-only", "data", "--", "true").requireExitCode(1).requireOutput("cannot grant")
	w.start("", "run", "--gateway", "missing", "--", "true").requireExitCode(4).requireOutput(`"missing"`)
	w.start("", "run", "--", "claude", "--bare").requireExitCode(2).requireOutput("--bare")
	w.writeFile("project/.gemini/settings.json", `{"hooksConfig": {"enabled": false}} // a comment`+"\n")
	w.start("", "run", "--client", "gemini-cli", "--", "true").requireExitCode(1).requireOutput("turns Toolgate's hooks off")
}

func TestRunAllowsCommitInLinkedWorktree(t *testing.T) {
	c := newCompany(t)
	w := newWorkstation(c)
	w.env = append(w.env, "TOOLGATE_URL="+c.admin.URL, "TOOLGATE_KEY="+c.admin.Key)
	w.writeFile(".gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
	setup := exec.CommandContext(t.Context(), "sh", "-ec", "git init -q main; cd main; git commit -q --allow-empty -m first; git worktree add -q ../project")
	setup.Dir, setup.Env = w.home, w.env
	output, err := setup.CombinedOutput()
	require.NoError(t, err, "%s", output)
	// The working directory contains the target of a start-up file.
	w.writeFile("project/config.fish", "")
	require.NoError(t, os.MkdirAll(w.home+"/.config/fish", 0o700))
	require.NoError(t, os.Symlink(w.project+"/config.fish", w.home+"/.config/fish/config.fish"))

	w.start("", "run", "--", "sh", "-c", "echo changed >config.fish; touch ../main/created; git add . && git commit -m second").requireExitCode(0).requireOutput("second")
	assert.Empty(t, w.readFile("project/config.fish"))
	assert.NoFileExists(t, w.home+"/main/created")

	// The repository does not list this directory as a worktree.
	w.writeFile("other/.git", w.readFile("project/.git"))
	w.project = w.home + "/other"
	w.start("", "run", "--", "touch", "../main/.git/created").requireExitCode(1)
	assert.NoFileExists(t, w.home+"/main/.git/created")
}

func TestRunAfterLoginUsesTokensThatEndWithRun(t *testing.T) {
	c := newCompany(t)
	w, operator := newWorkstation(c), c.createUser("operator")
	upstream, _ := newMCPUpstream(t, "echo", "send")
	c.connectMCP("notes", upstream)
	c.createApprovalPolicy("send")
	gatewayID := c.admin.createResource(c.toolsPath+"/gateways", `{"name": "toolgate", "profileId": %q, "approvalWaitSeconds": 0,
		"authConfig": {"signIn": {"enabled": true, "allowedUserIds": [%q]}}}`, c.allowAllTools(), operator.id)

	w.start("invalid", "login", c.admin.URL).requireExitCode(4)
	w.start(operator.Key+"\n", "login", c.admin.URL).requireExitCode(0).requireNoOutput(operator.Key)
	w.start("", "run", "--", "true").requireExitCode(4).requireOutput("tools:run_agents")
	c.setPermissions(operator.memberID, `{"permissionKey": "tools:run_agents"}`)

	run := w.start("", "run", "--", "sh", "-c", `echo "$TOOLGATE_KEY $TOOLGATE_GATEWAY_TOKEN started"; exec sleep 600`).waitForOutput("started", 1)
	tokens := strings.Fields(run.stdout.String())
	runClient, gateway := c.admin.withKey(tokens[0]), mcpClient{client: c.admin.withKey(tokens[1]), path: "/api/tool-gateway/gateways/" + gatewayID + "/mcp"}
	gateway.callTool("notes__echo", `{}`).requireToolText("{}")
	_, requestID := gateway.callTool("notes__send", `{}`).requirePendingResult()
	c.postDecision(runClient, "approve", requestID).requireStatus(http.StatusForbidden)
	c.postDecision(gateway.client, "approve", requestID).requireStatus(http.StatusUnauthorized)

	runID := c.admin.get(c.path+"/heartbeat-runs").requireOK().requireField("0.responsibleUserId", operator.id).requireString("0.id")
	renewPath := c.toolsPath + "/sandboxed-runs/" + runID + "/renew"
	c.server.execSQL(t, `UPDATE tokens SET expires_at = expires_at - interval '15 minutes 1 second' WHERE run_id = $1`, runID)
	runClient.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	c.admin.post(renewPath, `{}`).requireStatus(http.StatusNotFound)
	operator.post(renewPath, `{}`).requireOK()
	runClient.get("/api/agents/me").requireOK()

	require.NoError(t, run.cmd.Process.Signal(syscall.SIGTERM))
	run.requireExitCode(128+int(syscall.SIGTERM)).requireOutput("Tool calls: 2", "notes__echo", "required approval")
	operator.post(renewPath, `{}`).requireOK()
	runClient.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	gateway.sendRPC("tools/list", `{}`).requireStatus(http.StatusUnauthorized)
	c.postDecision(c.admin, "approve", requestID)
	waitUntil(t, "the call that awaited approval has ended", func() bool {
		return c.admin.get(c.toolsPath+"/runs/"+runID+"/decisions").requireOK().getField("decisions.1.invocation.completedAt").String() != ""
	})
	assert.Len(t, upstream.listToolCalls(), 1)

	w.start("", "logout").requireExitCode(0)
	assert.NoFileExists(t, w.home+"/.config/toolgate/login.json")
}
