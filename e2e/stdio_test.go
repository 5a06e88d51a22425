package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
)

func TestReferenceStdioServersThroughGateway(t *testing.T) {
	c := newCompany(t)
	node, err := exec.LookPath("node")
	require.NoError(t, err)
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	for name, argument := range map[string]string{"filesystem": dir, "everything": "stdio"} {
		script := getNpmServerScript(t, name)
		c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": %q, "name": %[1]q, "command": %q, "args": [%q, %q]}`, name, node, script, argument)
		c.createConnection(name, `"transport": "local_stdio", "config": {"templateId": %q}`, name)
	}
	c.createApprovalPolicy("filesystem.write_file")
	profileID := c.allowAllTools()
	noWaitGateway, g := c.createGateway(profileID, `, "approvalWaitSeconds": 0`), c.createGateway(profileID, "")
	assert.Subset(t, g.listToolNames(), []string{"filesystem__read_text_file", "filesystem__write_file", "everything__echo"})

	g.callTool("everything__echo", `{"message": "héllo\nworld"}`).requireToolText("Echo: héllo\nworld")
	g.callTool("everything__get-tiny-image", `{}`).requireField("result.content.1.type", "image")
	g.callTool("everything__get-structured-content", `{"location": "Chicago"}`).requireString("result.structuredContent.temperature")
	progress := g.withHeader("Accept", "application/json, text/event-stream").post(g.path, `{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {
		"name": "everything__trigger-long-running-operation", "arguments": {"duration": 0.2, "steps": 2}, "_meta": {"progressToken": "p"}}}`)
	assert.Regexp(t, `(?s)notifications/progress.*"total":2.*operation completed`, progress.requireOK().String())

	notePath := filepath.Join(dir, "note.txt")
	_, requestID := noWaitGateway.callTool("filesystem__write_file", fmt.Sprintf(`{"path": %q, "content": "approved"}`, notePath)).requirePendingResult()
	require.NoFileExists(t, notePath)
	c.postDecision(c.admin, "approve", requestID).requireOK()
	waitUntil(t, "the file was written", func() bool { text, _ := os.ReadFile(notePath); return string(text) == "approved" })
	g.callTool("filesystem__read_text_file", fmt.Sprintf(`{"path": %q}`, notePath)).requireToolText("approved")
	g.callTool("filesystem__read_text_file", fmt.Sprintf(`{"path": %q}`, notePath+".missing")).requireField("result.isError", "true")
	assert.Equal(t, []string{"1", "1", "1"}, c.listCallSlots().getStrings("#.starts"))
}

func TestOnlyApprovedCommandsRun(t *testing.T) {
	c := newCompany(t)
	templatesPath, owner, operator := c.toolsPath+"/stdio-templates", c.createUser("owner"), c.createUser("operator")
	const templateBody = `{"templateId": "notes", "name": "Notes", "command": "no-such-program", "envKeys": ["REGION"],
		"tools": [{"name": "get_note", "inputSchema": {"type": "object", "maxProperties": 9007199254740993}}]}`
	owner.post(templatesPath, templateBody).requireStatus(http.StatusForbidden)
	for _, invalidFields := range []string{`"command": "npx -y server"`, `"command": "./server"`, `"command": "x", "envKeys": ["A=B"]`, `"command": "x", "args": ["\u0000"]`} {
		c.admin.post(templatesPath, `{"templateId": "bad", "name": "Bad", %s}`, invalidFields).requireStatus(http.StatusBadRequest)
	}
	c.admin.post(templatesPath, templateBody).requireStatus(http.StatusCreated).requireField("args", "[]")
	c.admin.post(templatesPath, templateBody).requireStatus(http.StatusConflict)
	operator.get(templatesPath).requireStatus(http.StatusForbidden)
	owner.get(templatesPath).requireOK().requireField("templates.#", "1")

	createConnection := func(target *company, config string) apiResponse {
		return target.admin.post(target.toolsPath+"/connections", `{"name": "x", "transport": "local_stdio", "config": %s}`, config)
	}
	createConnection(c.server.createCompany(t), `{"templateId": "notes"}`).requireError(http.StatusUnprocessableEntity, "local_stdio_template_missing")
	for _, invalidFields := range []string{`"command": "sh"`, `"args": ["-c"]`, `"env": {"NODE_OPTIONS": "x"}`, `"taskQueue": "a b"`, `"runtimeWaitSeconds": 0`} {
		createConnection(c, `{"templateId": "notes", `+invalidFields+`}`).requireStatus(http.StatusBadRequest)
	}

	// The tools that a template declares become the catalog, and a command that cannot start is reported.
	path := "/api/tool-connections/" + c.createConnection("notes", `"transport": "local_stdio", "config": {"templateId": "notes", "runtimeWaitSeconds": 1}`)
	assert.Contains(t, c.admin.get(path+"/catalog").String(), "9007199254740993")
	c.admin.get(c.toolsPath+"/runtime-slots").requireField("runtimeSlots", "[]")
	assert.Contains(t, c.admin.post(path+"/health-check", `{}`).requireStatus(http.StatusBadGateway).requireString("error"),
		`"no-such-program": executable file not found`)
	c.allowAllTools()
	agent := c.createAgent()
	agent.invokeAndWait("notes.get_note", `{}`).requireField("error.code", "runtime_unavailable")

	owner.post(templatesPath+"/notes/disable", `{"reason": "unused"}`).requireOK().requireField("status", "disabled").requireField("disabledReason", "unused")
	owner.post(templatesPath+"/other/disable", `{}`).requireStatus(http.StatusNotFound)
	agent.invoke("notes.get_note", `{}`).requireField("reason_code", "deny_disabled_connection")
	createConnection(c, `{"templateId": "notes"}`).requireError(http.StatusUnprocessableEntity, "local_stdio_template_invalid")
	c.admin.post(templatesPath, templateBody).requireStatus(http.StatusCreated).requireField("status", "active")
}

func TestStdioProcessIsReusedAcrossCalls(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect("", "")
	c.approveFaultyStdioServer("stateless", "stateless").connect("", "")
	c.allowAllTools()
	agent := c.createAgent()
	agent.invokeForText("stateless.get_pid")
	pid := agent.invokeForText("s.get_pid")
	s.waitForSlotStatus("idle").requireField("processId", pid).requireString("idleDeadlineAt")
	c.admin.post(s.getConnectionPath()+"/health-check", `{}`).requireOK().requireField("runtimeSlot.processId", pid).requireField("connection.healthStatus", "ok")
	assert.Contains(t, c.server.ReadLog(), "booting v2")

	id := agent.invoke("s.echo", "{\n\"order\": 4611686018427387907\n}").requireAccepted("allow")
	assert.Contains(t, agent.waitForResult(id).String(), `{"order":4611686018427387907}`)
	assert.Len(t, filterEvents(waitForCompletedHistory(t, c.server.dialTemporal(t), id), enums.EVENT_TYPE_WORKFLOW_TASK_COMPLETED), 1)
	assert.Equal(t, []string{"tool_gateway.call_allowed", "tool_gateway.call_completed"}, c.listAuditActions(id))

	for i, result := range runConcurrently(10, func(i int) apiResponse {
		return agent.invokeAndWait("s.barrier", fmt.Sprintf(`{"n": 10, "value": %d}`, i))
	}) {
		result.requireField("result.content.0.text", strconv.Itoa(i))
	}

	assert.Len(t, agent.invokeAndWait("s.get_big", `{"bytes": 3145728}`).requireString("result.content.0.text"), 3<<20)
	tooLarge := agent.invokeAndWait("s.get_big", `{"bytes": 33554432}`).requireField("error.code", "result_too_large")
	assert.Contains(t, tooLarge.requireString("error.message"), "--max-result-bytes")
	agent.invokeAndWait("s.get_malformed", `{}`).requireField("error.code", "outcome_unknown").requireField("error.details.cause", "mcp_remote_invalid_json")
	c.openSession(agent, `{}`).callTool("s.hang", `{}`, `"timeoutMs": 2000`).requireStatus(http.StatusGatewayTimeout)
	waitUntil(t, "the server received notifications/cancelled", func() bool { return s.countEvents("cancelled") == 1 })

	s.setFlag("extra_tool")
	agent.invokeForText("s.add_tool")
	waitUntil(t, "the new tool was discovered", func() bool {
		return c.admin.get(s.getConnectionPath() + "/catalog").getField(`catalog.#(name=="new_tool")`).Exists()
	})
	agent.invoke("s.new_tool", `{}`).requireAccepted("deny")
	assert.Equal(t, pid, agent.invokeForText("s.get_pid"))
	s.getSlot().requireField("starts", "1")
}

func TestStdioWriteIsNotResentAfterProcessExit(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect("", "")
	c.allowAllTools()
	agent := c.createAgent()
	childPID := agent.invokeForText("s.spawn") // the child inherits the server's stdout
	crashResult := agent.withIdempotencyKey("k").invokeAndWait("s.write_and_exit", `{}`).requireField("error.code", "outcome_unknown").
		requireField("error.details.cause", "local_stdio_process_exited")
	assert.Contains(t, crashResult.requireString("error.message"), "exit status 7")
	waitForProcessExit(t, childPID)
	s.getSlot().requireField("status", "failed").requireField("failures", "1")
	c.admin.get(c.toolsPath+"/runtime-health").requireOK().requireField("status", "degraded").requireField("failingSlots.0.connectionId", s.connectionID)

	agent.invokeForText("s.get_pid")
	agent.withIdempotencyKey("k").invokeAndWait("s.write_and_exit", `{}`).requireField("invocation_id", crashResult.requireString("invocation_id"))
	assert.Equal(t, 1, s.countEvents("write_and_exit"))
	c.admin.get(c.toolsPath+"/runtime-health").requireField("status", "ok")
}

func TestStdioServerWithBlockedStdinIsRestarted(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect("", "")
	c.allowAllTools()
	agent := c.createAgent()
	agent.invokeForText("s.block_stdin")
	c.openSession(agent, `{}`).callTool("s.echo", fmt.Sprintf(`{"text": %q}`, strings.Repeat("x", 2<<20)), `"timeoutMs": 3000`).
		requireError(http.StatusServiceUnavailable, "runtime_unavailable")
	agent.invokeForText("s.get_pid")
	assert.Contains(t, s.getSlot().requireString("lastError"), "stopped reading its input")
	assert.Zero(t, s.countEvents("echo"))
}

func TestStdioProcessGroupIsTerminated(t *testing.T) {
	t.Parallel()
	for name, terminate := range map[string]func(*company, *stdioFixture){
		"stopped":            func(_ *company, s *stdioFixture) { s.controlSlot("stop").requireField("status", "stopped") },
		"connection removed": func(c *company, s *stdioFixture) { c.admin.delete(s.getConnectionPath()).requireOK() },
		"template disabled": func(c *company, _ *stdioFixture) {
			c.admin.post(c.toolsPath+"/stdio-templates/s/disable", `{}`).requireOK()
		},
		"identity revoked": func(c *company, s *stdioFixture) {
			c.admin.delete(s.getConnectionPath() + "/grants/" + s.getSlot().requireString("grantId")).requireOK()
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCompany(t)
			s := c.approveFaultyStdioServer("s", "ignore_eof").connect("", "")
			c.allowAllTools()
			agent := c.createAgent()
			serverPID, childPID := agent.invokeForText("s.get_pid"), agent.invokeForText("s.spawn")
			leaderPID := getProcessField("pgid", childPID)
			terminate(c, s)
			waitForProcessExit(t, childPID)
			waitUntil(t, "Toolgate reaped its children", func() bool { return getProcessField("stat", serverPID)+getProcessField("stat", leaderPID) == "" })
			s.getSlot().requireField("status", "stopped")
		})
	}
}

func TestStdioCredentialDoesNotLeak(t *testing.T) {
	c := newCompany(t)
	tokenLines := []string{"canary" + rand.Text(), "canary" + rand.Text()}
	token := strings.Join(tokenLines, "\n")
	secretID := c.createSecret(token)
	s := c.approveFaultyStdioServer("s").connect(`, "env": {"REGION": "north"}, "runtimeWaitSeconds": 1`,
		`, "credentialSecretRefs": [{"secretId": %q, "configPath": "env.TOKEN"}]`, secretID)
	c.allowAllTools()
	agent := c.createAgent()
	envResult := agent.invokeAndWait("s.get_env", `{}`)
	assert.Regexp(t, `^HOME=[^;]+;TMPDIR=[^;]+;PATH=[^;]+;TOKEN=\[REDACTED\];REGION=north$`, envResult.requireString("result.content.0.text"))
	c.queryAudit(c.admin, "search=env_leased").requireOK().requireField("events.#", "2").requireField("events.0.details.caller.agentId", agent.id).
		requireField("events.0.details.envKeys", `["TOKEN"]`).requireField("events.0.connectionId", s.connectionID)

	s.setFlag("fail_start")
	s.controlSlot("restart")
	rejection := c.admin.post(s.getConnectionPath()+"/health-check", `{}`).requireStatus(http.StatusBadGateway)
	assert.Contains(t, rejection.requireString("error"), "cannot open the database")
	assert.Contains(t, s.getSlot().requireString("lastError"), "using [REDACTED]")
	failed := agent.invokeAndWait("s.get_pid", `{}`).requireField("error.code", "runtime_unavailable")
	assert.NotContains(t, failed.String(), "cannot open", "a server's stderr must not be returned to an agent")

	sources := map[string]string{
		"a response": fmt.Sprint(envResult, rejection, failed, s.getSlot(), c.admin.get(s.getConnectionPath()), c.queryAudit(c.admin, ""),
			c.admin.get(c.toolsPath+"/runtime-health")),
		"a log": c.server.readAllLogs(t), "the database": c.server.dumpLedger(t),
		"a history": fmt.Sprint(waitForCompletedHistory(t, c.server.dialTemporal(t), failed.requireString("invocation_id"))),
	}
	require.Contains(t, sources["a log"], "using [REDACTED]")
	for _, canary := range append(tokenLines, token) {
		assertNoLeak(t, canary, sources)
	}
}

func TestStdioProcessesAreIsolatedPerIdentity(t *testing.T) {
	c := newCompany(t)
	secretID := c.createSecret("shared-" + rand.Text())
	s := c.approveFaultyStdioServer("s").connect("",
		`, "credentialPolicy": "per_user_with_fallback", "credentialSecretRefs": [{"secretId": %q, "configPath": "env.TOKEN"}]`, secretID)
	c.allowAllTools()
	agent, member := c.createAgent(), c.createUser("operator")
	memberSecretID := member.createResource(c.path+"/secrets", `{"name": "own", "value": %q}`, rand.Text())
	member.createResource(s.getConnectionPath()+"/grants/installations",
		`{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "env.TOKEN"}]}`, memberSecretID)
	memberRunAgent := agent
	memberRunAgent.client = c.openSession(agent, `{"responsibleUserId": %q}`, member.id).runClient

	sharedPID, personalPID := agent.invokeForText("s.get_pid"), memberRunAgent.invokeForText("s.get_pid")
	assert.NotEqual(t, sharedPID, personalPID)
	assert.Equal(t, []string{"", member.id}, c.listCallSlots().getStrings("#.ownerUserId"))

	// A rotated secret applies from the next call, and an in-flight call remains on the old process.
	inFlightID := agent.invoke("s.hang", `{}`).requireAccepted("allow")
	waitUntil(t, "the server received the call", func() bool { return s.countEvents("hang") == 1 })
	c.admin.post("/api/secrets/"+secretID+"/rotate", `{"value": %q}`, rand.Text()).requireOK()
	assert.NotEqual(t, sharedPID, agent.invokeForText("s.get_pid"))
	assert.Equal(t, personalPID, memberRunAgent.invokeForText("s.get_pid"))
	agent.get("/hooks/v1/tools/invocations/"+inFlightID).requireField("status", "running")
	s.controlSlot("stop")
	agent.waitForResult(inFlightID).requireField("error.code", "outcome_unknown")
	waitForProcessExit(t, sharedPID)
}

func TestStdioCallIsDeniedIfSecretCannotBeInjected(t *testing.T) {
	c := newCompany(t)
	const notAllowed, refs = "local_stdio_env_key_not_allowed", `"credentialSecretRefs": [{"secretId": %q, "configPath": "env.%s"}]`
	s, secretID, member := c.approveFaultyStdioServer("s"), c.createSecret("shared-"+rand.Text()), c.createUser("operator")
	memberSecretID := member.createResource(c.path+"/secrets", `{"name": "own", "value": "south"}`)
	c.connectApp(`{"galleryKey": "stdio", "configValues": {"templateId": "s"}, "credentialValues": {"env.TOKN": "mistyped"}}`).
		requireError(http.StatusUnprocessableEntity, notAllowed)
	connectResponse := c.connectApp(`{"galleryKey": "stdio", "name": "s", "configValues": {"templateId": "s", "env": {"REGION": "north"}},
		"credentialValues": {"env.TOKEN": "valid-token"}}`).requireStatus(http.StatusCreated)
	c.finishApp(connectResponse, `{}`).requireOK()
	s.connectionID = connectResponse.requireString("connectionId")
	c.admin.patch(s.getConnectionPath(), `{"credentialPolicy": "per_user_with_fallback", "credentialRefs": [], `+refs+`}`, secretID, "TOKEN").requireOK()
	for _, key := range []string{"OTHER", "REGION"} {
		c.admin.patch(s.getConnectionPath(), `{`+refs+`}`, secretID, key).requireError(http.StatusUnprocessableEntity, notAllowed)
		member.post(s.getConnectionPath()+"/grants/installations", `{"kind": "user", `+refs+`}`, memberSecretID, key).
			requireError(http.StatusUnprocessableEntity, notAllowed)
	}
	agent := c.createAgent()
	assert.Contains(t, agent.invokeForText("s.get_env"), ";TOKEN=[REDACTED];REGION=north")

	c.admin.post(c.toolsPath+"/stdio-templates/s/disable", `{}`).requireOK()
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "s", "name": "Fewer keys", "command": "false", "envKeys": ["REGION"]}`)
	agent.invoke("s.get_env", `{}`).requireField("decision", "deny").requireField("reason_code", notAllowed)
	assert.Contains(t, c.admin.get(c.toolsPath+"/apps/attention").requireOK().requireString("apps.0.reasons"), "missing_credential")
}
