package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/management/fixture"
	"toolgate/internal/platform/hostconfig"
	"toolgate/internal/platform/jsonapi"
)

// newNotesUpstream serves fixture.Notes, and requires the upstream's key as the bearer token.
func newNotesUpstream(t *testing.T) (*fakeUpstream, *fixture.Notes) {
	notes := fixture.NewNotes()
	var u *fakeUpstream
	u = newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+u.key {
			http.Error(w, "no", http.StatusUnauthorized)
			return
		}
		notes.ServeHTTP(w, r)
	})
	return u, notes
}

func (c *company) connectNotesWithCLI() *fixture.Notes {
	c.t.Helper()
	u, notes := newNotesUpstream(c.t)
	c.newCLI().withEnv("NOTES="+u.key).run(0, "connect", u.URL+"/mcp", "--name", "notes", "--token-env", "NOTES")
	return notes
}

func TestCLIConnectAndApproveMCPClientCall(t *testing.T) {
	c := newCompany(t)
	u, notes := newNotesUpstream(t)
	cli := c.newCLI()
	cli.run(1, "connect", u.URL+"/mcp").requireOutput("--token-env")
	connectArgs := []string{"connect", u.URL + "/mcp", "--name", "notes", "--token-file", "-", "--client", "cursor"}
	snippet := cli.withStdin(u.key+"\n").run(0, connectArgs...).requireOutput("Connected notes, with 6 tools", "create_note, delete_note, update_note").
		requireNoOutput(u.key).parseJSON()

	session, err := mcp.NewClient(&mcp.Implementation{Name: "editor", Version: "1"}, nil).Connect(t.Context(), &mcp.StreamableClientTransport{
		Endpoint:   snippet.requireString("mcpServers.toolgate.url"),
		HTTPClient: &http.Client{Transport: bearerTransport(strings.TrimPrefix(snippet.requireString("mcpServers.toolgate.headers.Authorization"), "Bearer "))},
	}, nil)
	require.NoError(t, err)
	defer func() { _ = session.Close() }()
	readResult, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "notes__get_note", Arguments: map[string]int{"id": 1}})
	require.NoError(t, err)
	require.False(t, readResult.IsError)

	watchCommand := cli.start("approvals", "watch", "--json")
	writeErr := make(chan error, 1)
	go func() {
		_, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "notes__create_note", Arguments: map[string]string{"title": "Approved"}})
		writeErr <- err
	}()
	id := watchCommand.waitForOutput("}\n", 1).parseJSON().requireField("request.arguments.title", "Approved").requireString("request.id")
	require.Len(t, notes.ListNotes(), 2)
	require.Regexp(t, `Requested by +cursor`, cli.run(0, "approvals", "show", id).String())
	cli.run(0, "approvals", "approve", id[len(id)-8:]).requireOutput("Approved")
	require.NoError(t, <-writeErr)
	waitUntil(t, "the note was written", func() bool { return len(notes.ListNotes()) == 3 })
	require.Equal(t, 1, strings.Count(watchCommand.interrupt().stdout.String(), "\n"))

	cli.withStdin(u.key).run(0, connectArgs...).requireOutput("connected already")
	cli.run(0, "status", "--json").parseJSON().requireField("status", "ok").requireField("connections.#.key", `["treasury","notes"]`)
	cli.run(0, "gateways", "list", "--json").parseJSON().requireField("#", "1").requireField("0.tokens.#", "2")
	cli.run(0, "gateways", "token", "toolgate").requireOutput("claude mcp add --transport http toolgate")
}

func TestCLIConnectImportsConfigFile(t *testing.T) {
	c := newCompany(t)
	u, _ := newNotesUpstream(t)
	file := writeTempFile(t, "mcp.json", fmt.Sprintf("\ufeff"+`{"mcpServers": { // as an editor saves it
		"notes": {"url": %q, "headers": {"Authorization": "Bearer ${NOTES}"}},
		"local": {"command": %q, "args": [%q, %q], "env": {"TOKEN": "local-canary"}},
		"off": {"url": %[1]q, "disabled": true},
	}}`, u.URL+"/mcp", testBinaryPath, stdioServerArg, t.TempDir()))

	c.newCLI().run(1, "connect", strings.TrimPrefix(u.URL, "http://")+"/mcp?key=canary").requireOutput("a URL starts with").requireNoOutput("canary")
	c.newCLI().run(1, "connect", file).requireOutput("${NOTES} has no value", "--allow-commands", "nothing was connected")
	c.admin.get(c.toolsPath+"/stdio-templates").requireOK().requireField("templates.#", "0")
	cli := c.newCLI().withEnv("NOTES=" + u.key)
	cli.run(1, "connect", file, "--json").parseJSON().requireField("connections.#.key", `["notes"]`).requireField("skipped.#.name", `["local"]`)
	output := cli.run(0, "connect", file, "--json", "--allow-commands", "--gateway-only").requireNoOutput(u.key, "local-canary").parseJSON().
		requireField("connections.#.key", `["local","notes"]`)
	tool := output.requireString(`connections.0.tools.#(isReadOnly==false).scope`)
	cli.run(5, "policy", "test", tool, "--gateway", "toolgate")
	cli.run(3, "policy", "test", tool, "--agent", c.createAgent().id)
}

func TestCLIConnectResumesOAuthAuthorization(t *testing.T) {
	c := newCompany(t)
	oauthServer, cli := c.newOAuthFixture(), c.newCLI()
	cli.start("connect", oauthServer.ProtectedURL, "--name", "notes").waitForOutput("/oauth/authorize", 1).interrupt().requireNoOutput("/sign-in/")
	resumedConnect := cli.start("connect", oauthServer.ProtectedURL, "--name", "notes").waitForOutput("/oauth/authorize", 1)
	c.admin.get(c.admin.grantConsent(regexp.MustCompile(`\S+/oauth/authorize\S+`).FindString(resumedConnect.String()), "team@example.com")).requireOK()
	resumedConnect.requireExitCode(0).requireOutput("Connected notes, with 6 tools")
	cli.run(0, "call", "notes.whoami").parseJSON().requireField("account", "team@example.com")
}

func TestCLICallMapsResultsToExitCodes(t *testing.T) {
	c := newCompany(t)
	notes, cli := c.connectNotesWithCLI(), c.newCLI()
	c.createPolicy("block", `"priority": 1, "selectors": {"toolName": "delete_note"}`)

	cli.run(0, "call", "get_note", "id:=1").parseJSON().requireField("title", "Release checklist")
	cli.run(6, "call", "notes.get_note", "id:=99").requireOutput("tool_error")
	cli.run(3, "call", "notes.delete_note", "id:=1", "--json").parseJSON().requireField("status", "denied").requireField("error.code", "deny_policy_block")
	cli.run(0, "call", "notes.get_note", "id=1").requireOutput("repaired the arguments")
	cli.run(1, "call", "notes.get_note", "id=one").requireOutput("id")
	cli.run(1, "call", "notes.nothing").requireOutput("no tool")
	cli.run(2, "call", "notes.get_note", "id")

	pendingCall := cli.withStdin(`{"title": "Later"}`).run(5, "call", "notes.create_note", "--args", "-", "--wait", "0", "--json").parseJSON().
		requireField("status", "pending_approval")
	waitingCall := cli.start("call", "notes.create_note", "title=Later").waitForOutput("must approve", 1)
	cli.run(0, "approvals", "list").requireOutput("notes.create_note", "command-line", "Later")
	cli.run(0, "approvals", "decline", pendingCall.requireString("action_request_id"), "--reason", "Not today").requireOutput("Declined")
	waitingCall.requireExitCode(3).requireOutput("Not today")
	cli.run(1, "approvals", "approve", pendingCall.requireString("action_request_id")).requireOutput("already rejected")
	cli.run(2, "approvals", "approve")

	agentCLI := cliRunner{t: t, env: []string{"TOOLGATE_URL=" + c.server.URL, "TOOLGATE_KEY=" + c.createAgent().Key}}
	agentCall := agentCLI.start("call", "notes.create_note", "title=Mine", "--json").waitForOutput("must approve", 1)
	id := cli.run(0, "approvals", "list", "--json").parseJSON().requireField("0.agentName", "Test agent").requireString("0.request.id")
	cli.withEnv("TOOLGATE_KEY="+c.createUser("viewer").Key).run(4, "approvals", "approve", id)
	cli.run(0, "approvals", "approve", id, "--json").parseJSON().requireField("0.id", id)
	agentCall.requireExitCode(0).parseJSON().requireField("result.structuredContent.title", "Mine")
	require.Len(t, notes.ListNotes(), 3)
	agentCLI.run(3, "call", "notes.delete_note", "id:=1")

	cli.run(0, "policy", "test", "notes.get_note", "--agent", "command-line").requireOutput("allow")
	cli.run(5, "policy", "test", "notes.update_note", "id:=1", "body=x", "--gateway", "toolgate").requireOutput("Ask first")
	cli.run(3, "policy", "test", "notes.delete_note", "--json").parseJSON().requireField("decision.reasonCode", "deny_policy_block")
	cli.run(1, "policy", "test", "notes.delete_notes")
	cli.run(0, "tools", "--agent", "command-line", "-c", "notes", "--json").parseJSON().
		requireField("#.access", `["ask_first","off","allowed","allowed","ask_first","allowed"]`)
}

func TestCLIApproveWaitsForSlowCallAndReportsFailure(t *testing.T) {
	c := newCompany(t)
	release := make(chan struct{})
	caller, wiki := c.setUpWiki(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-release:
			w.WriteHeader(http.StatusTeapot)
		case <-r.Context().Done():
		}
	})
	c.createApprovalPolicy("write")
	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	approveCommand := c.newCLI().start("approvals", "approve", requestID).waitForOutput("still running", 1)
	close(release)
	approveCommand.requireExitCode(6).requireOutput("but it failed", id)
}

func TestCLIEscapesControlCharacters(t *testing.T) {
	c := newCompany(t)
	const controlText = "\x1b]0;title\x07\x1b[2K\r\u009b31m\u202egnp\u200b\U000e0041\ufe0f\n✓ Approved"
	u, server := newMCPUpstream(t)
	addTool(server, "send", controlText, echoArguments)
	c.connectMCP("mail", u)
	c.allowAllTools()
	c.createApprovalPolicy("send")
	caller, cli := c.createAgent(), c.newCLI()
	c.admin.patch("/api/agents/"+caller.id, `{"name": %s}`, jsonapi.MustMarshal(controlText)).requireOK()
	arguments := string(jsonapi.MustMarshal(map[string]string{controlText: controlText, "password": "canary-password"}))
	_, id := caller.invoke("mail.send", arguments).requirePendingApproval()

	for _, line := range []string{
		"tools", "tools mail.send", "tools --json", "approvals list", "approvals show " + id, "approvals show --json " + id,
		"audit", "audit --json", "export", "__complete approvals show ", "__complete call ", "approvals approve " + id,
	} {
		printed := cli.run(0, strings.Split(line, " ")...).
			requireNoOutput("\x1b", "\x07", "\r", "\u009b", "\u202e", "\u200b", "\U000e0041", "\ufe0f", "\n✓ Approved\n", "canary-password")
		require.Contains(t, strings.ToLower(printed.String()), `\u202e`, line)
		if line == "approvals show --json "+id {
			require.Equal(t, controlText, printed.parseJSON().getField("request.arguments").Map()[controlText].String())
			cli.run(0, "approvals", "show", id, "--reveal").requireOutput("canary-password")
		}
	}
	cli.run(1, "tools", "--agent", "nobody").requireNoOutput("\x1b", "\u202e")
}

func TestCLIAuditFollowHasNoGapsOrDuplicates(t *testing.T) {
	c := newCompany(t)
	for range 3 {
		c.createSecret("before")
	}
	followCommand := c.newCLI().start("audit", "--follow", "--json", "--limit", "1", "--search", "secret.created").waitForOutput("\n", 1)
	const eventCount = 130 // exceeds the page size
	secretIDs := runConcurrently(eventCount, func(int) string { return c.createSecret("after") })
	var printedIDs []string
	for line := range strings.Lines(followCommand.waitForOutput("secret.created", 1+eventCount).interrupt().stdout.String()) {
		printedIDs = append(printedIDs, gjson.Get(line, "entityId").String())
	}
	require.ElementsMatch(t, secretIDs, printedIDs[1:])
	c.newCLI().run(0, "audit", "--json", "--limit", "0", "--search", "secret.created").parseJSON().requireField("#", "133")
}

func TestCLISendsAdminKeyOnlyToDataDirectoryAddress(t *testing.T) {
	c := newCompany(t)
	otherUpstream, cli := newFakeUpstream(t, nil), c.newCLI()
	cli.run(4, "status", "--url", otherUpstream.URL).requireOutput("TOOLGATE_KEY")
	cli.withEnv("TOOLGATE_URL="+otherUpstream.URL).run(4, "status")
	require.Empty(t, otherUpstream.listRequests())
	cli.run(0, "status", "--url", c.server.URL+"/").requireOutput("Test company")
	cli.withEnv("TOOLGATE_KEY=wrong").run(4, "status")
	cli.run(4, "status", "--data", t.TempDir()).requireOutput("toolgate serve")

	failingUpstream := newFakeUpstream(t, dropConnection)
	dir := filepath.Dir(writeTempFile(t, "address", failingUpstream.URL+"\n"))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "admin.key"), []byte("\ufeffits-own\r\n"), 0o600))
	cli.run(7, "status", "--data", dir).requireOutput("is not running")
	require.Empty(t, failingUpstream.listRequests(), "the key must not be sent to another process on a stopped instance's port")
	require.NoError(t, hostconfig.LockFile(t.Context(), filepath.Join(dir, "address")))
	cli.run(7, "status", "--data", dir)
	require.Equal(t, "Bearer its-own", failingUpstream.listRequests()[0].Header.Get("Authorization"))

	truncatingUpstream := newFakeUpstream(t, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Content-Length", "100") })
	cli.withEnv("TOOLGATE_KEY=any").run(7, "status", "--url", truncatingUpstream.URL)

	memberCLI := cliRunner{t: t, env: []string{"TOOLGATE_URL=" + c.server.URL, "TOOLGATE_KEY=" + c.createUser("operator").Key}}
	memberCLI.run(0, "status", "--json").parseJSON().requireField("company.id", c.id)
	memberCLI.run(4, "connect", otherUpstream.URL)
	require.Empty(t, otherUpstream.listRequests())
	cli.withEnv("TOOLGATE_COMPANY=").run(2, "status").requireOutput("--company")
	for _, line := range []string{
		"aprovals", "approvals lst", "tools --nothing", "connect", "connect x --client nothing",
		"audit --since 2h", "audit --outcome denied", "approvals list -s declined", "plan toolgate.yaml", `call get_note {"query":"a=b"}`,
	} {
		cli.run(2, strings.Fields(line)...)
	}
}

func TestCLICompletesNames(t *testing.T) {
	c := newCompany(t)
	c.connectNotesWithCLI()
	c.admin.createResource(c.path+"/agents", `{"name": "$(reboot)"}`)
	c.createAgent()
	cli := c.newCLI()
	cli.run(0, "__complete", "call", "").requireOutput("notes.get_note\tRead one note.")
	cli.run(0, "__complete", "tools", "--agent", "").requireOutput("Test agent").requireNoOutput("reboot")
	cli.run(0, "completion", "zsh").requireOutput("#compdef toolgate")
}
