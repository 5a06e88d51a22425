package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// taskServerArg, followed by a revision, makes the test binary run as a taskServer over stdio.
const taskServerArg = "task-server"

func init() {
	if len(os.Args) != 3 || os.Args[1] != taskServerArg {
		return
	}
	server := &taskServer{isModern: os.Args[2] == statelessRevision}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		if response := server.handleMessage(gjson.Parse(input.Text())); response != "" {
			fmt.Println(response)
		}
	}
	os.Exit(0)
}

// taskServer has the tool run, which requires a task. The task has the status working for two polls, and then the status in its arguments.
type taskServer struct {
	isModern bool

	mu    sync.Mutex
	tasks []*fakeTask // a task's ID is its index
}

type fakeTask struct {
	status, text string
	pollCount    int
}

func (s *taskServer) setStatus(index int, status string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tasks[index].status = status
}

// listTasks returns a copy of each task.
func (s *taskServer) listTasks() (tasks []fakeTask) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, task := range s.tasks {
		tasks = append(tasks, *task)
	}
	return tasks
}

func (s *taskServer) waitForPoll(t *testing.T, index int) {
	t.Helper()
	waitUntil(t, "the task was polled", func() bool { tasks := s.listTasks(); return len(tasks) > index && tasks[index].pollCount > 0 })
}

func (s *taskServer) handleMessage(m gjson.Result) string {
	if !m.Get("id").Exists() {
		return ""
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	member := `"error":{"code":-32602,"message":"invalid request or unknown task"}`
	if result := s.getResult(m.Get("method").Str, m.Get("params")); result != "" {
		member = `"result":{` + result + `}`
	}
	return `{"jsonrpc":"2.0","id":` + m.Get("id").Raw + `,` + member + `}`
}

// getResult returns the members of the result, or "" for an error.
func (s *taskServer) getResult(method string, params gjson.Result) string {
	switch index := int(params.Get("taskId").Int()); {
	case method == "server/discover" && s.isModern:
		return `"supportedVersions":["2026-07-28"],"capabilities":{"tools":{}}`
	case method == "initialize" && !s.isModern:
		return `"protocolVersion":"2025-11-25","capabilities":{"tools":{},"tasks":{"cancel":{},"requests":{"tools":{"call":{}}}}}`
	case method == "tools/list":
		return `"tools":[{"name":"run","inputSchema":{"type":"object"},"execution":{"taskSupport":"required"}}]`
	case s.isModern && !strings.Contains(params.Get("_meta").Raw, `"io.modelcontextprotocol/tasks"`):
	case method == "tools/call" && (s.isModern || params.Get("task").IsObject()):
		s.tasks = append(s.tasks, &fakeTask{status: params.Get("arguments.status").Str, text: params.Get("arguments.text").Str})
		if s.isModern {
			return `"resultType":"task",` + s.formatTask(len(s.tasks)-1, "working")
		}
		return `"task":{` + s.formatTask(len(s.tasks)-1, "working") + `}`
	case strings.HasPrefix(method, "tasks/") && index < len(s.tasks):
		return s.getTaskResult(method, index, params)
	}
	return ""
}

func (s *taskServer) getTaskResult(method string, index int, params gjson.Result) string {
	task := s.tasks[index]
	content := fmt.Sprintf(`"content":[{"type":"text","text":%q}],"isError":%t`, task.text, task.status == "failed")
	switch method {
	case "tasks/result":
		return content + fmt.Sprintf(`,"_meta":{"io.modelcontextprotocol/related-task":{"taskId":"%d"}}`, index)
	case "tasks/update":
		task.status, task.text = "completed", params.Get("inputResponses.name.content.name").Str
		return `"resultType":"complete"`
	case "tasks/cancel":
		if task.status, task.pollCount = "cancelled", 2; s.isModern {
			return `"resultType":"complete"`
		}
	}
	switch task.pollCount++; {
	case task.pollCount <= 2:
		return s.formatTask(index, "working")
	case !s.isModern:
		return s.formatTask(index, task.status)
	}
	return s.formatTask(index, task.status) + map[string]string{
		"completed": `,"result":{` + content + `}`,
		"failed":    fmt.Sprintf(`,"error":{"code":-32603,"message":%q}`, task.text),
		"input_required": `,"inputRequests":{"name":{"method":"elicitation/create",` +
			`"params":{"message":"Name?","requestedSchema":{"type":"object","properties":{"name":{"type":"string"}}}}}}`,
	}[task.status]
}

func (s *taskServer) formatTask(index int, status string) string {
	intervalKey := "pollInterval"
	if s.isModern {
		intervalKey = "pollIntervalMs"
	}
	return fmt.Sprintf(`"taskId":"%d","status":%q,"createdAt":"2027-01-01T00:00:00Z",%q:100`, index, status, intervalKey)
}

// connectTaskServer connects a taskServer over HTTP. It rejects a request that lacks the credential, or the session ID and cookie of its revision.
func (c *company) connectTaskServer(name string, isModern bool) (*taskServer, *fakeUpstream) {
	server := &taskServer{isModern: isModern}
	var u *fakeUpstream
	u = newFakeUpstream(c.t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		m := gjson.ParseBytes(body)
		switch method := m.Get("method").Str; {
		case r.Method != http.MethodPost:
			w.WriteHeader(http.StatusMethodNotAllowed)
			return
		case method == "initialize":
			w.Header().Set("Mcp-Session-Id", "session")
			w.Header().Set("Set-Cookie", "node=1")
		case strings.HasPrefix(method, "tasks/") && isModern:
			assert.Equal(c.t, []string{u.key, method, m.Get("params.taskId").Str}, []string{r.Header.Get("X-Key"), r.Header.Get("Mcp-Method"), r.Header.Get("Mcp-Name")})
		case strings.HasPrefix(method, "tasks/"):
			assert.Equal(c.t, []string{u.key, "session", "node=1"}, []string{r.Header.Get("X-Key"), r.Header.Get("Mcp-Session-Id"), r.Header.Get("Cookie")})
		}
		respondWithJSON(http.StatusOK, strings.ReplaceAll(server.handleMessage(m), "$KEY", u.key))(w, r)
	})
	c.createConnection(name, `"transport": "remote_http", "config": {"url": %q, "idempotencyHeader": "Idempotency-Key"}, "authKind": "api_key",
		"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-Key"}]`, u.URL, c.createSecret(u.key))
	return server, u
}

func (c *company) connectStdioTaskServer(name, revision string) {
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": %q, "name": %q, "command": %q, "args": [%q, %q]}`, name, name, testBinaryPath, taskServerArg, revision)
	c.createConnection(name, `"transport": "local_stdio", "config": {"templateId": %q}`, name)
}

func (a agent) startTask(connection, status string) string {
	a.t.Helper()
	return a.invoke(connection+".run", fmt.Sprintf(`{"status": %q, "text": "report $KEY"}`, status)).requireStatus(http.StatusAccepted).requireString("invocation_id")
}

func (c *company) waitForTaskStart(invocationID string) {
	c.t.Helper()
	waitUntil(c.t, "the task was stored", func() bool { return strings.Contains(fmt.Sprint(c.listAuditActions(invocationID)), "task_started") })
}

func TestUpstreamTaskIsPolledUntilCompletion(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	agent := c.createAgent()
	_, legacyUpstream := c.connectTaskServer("legacy", false)
	_, modernUpstream := c.connectTaskServer("modern", true)
	c.connectStdioTaskServer("legacystdio", "2025-11-25")
	c.connectStdioTaskServer("modernstdio", statelessRevision)

	for _, name := range []string{"legacy", "modern", "legacystdio", "modernstdio"} {
		completedID, failedID, abortedID, runningID := agent.startTask(name, "completed"), agent.startTask(name, "failed"), agent.startTask(name, "cancelled"), agent.startTask(name, "working")
		expectedText, expectedCode := "report [REDACTED]", "tool_error"
		if strings.HasSuffix(name, "stdio") {
			expectedText = "report $KEY"
		}
		if strings.HasPrefix(name, "modern") {
			expectedCode = "remote_mcp_error"
		}
		agent.waitForResult(completedID).requireField("status", "succeeded").requireField("result.content.0.text", expectedText).requireNoField("result._meta")
		assert.Contains(t, agent.waitForResult(failedID).requireField("error.code", expectedCode).requireString("error.message"), expectedText)
		agent.waitForResult(abortedID).requireField("status", "failed").requireField("error.code", "upstream_task_cancelled")

		c.waitForTaskStart(runningID)
		if cancelled := agent.post("/hooks/v1/tools/invocations/"+runningID+"/cancel", ""); cancelled.getField("error.code").Str != "cancellation_pending" {
			cancelled.requireOK()
		}
		agent.waitForSingleResult(runningID).requireField("error.code", "cancelled")
		assert.Subset(t, c.listAuditActions(runningID), []string{"tool_gateway.task_started", "tool_gateway.task_cancel_requested", "tool_gateway.call_cancelled"})
	}
	assert.Len(t, legacyUpstream.listToolCalls(), 4)
	assert.Len(t, modernUpstream.listToolCalls(), 4)
}

func TestUpstreamTaskThroughGateway(t *testing.T) {
	c := newCompany(t)
	server, _ := c.connectTaskServer("jobs", true)
	g := c.createGateway(c.allowAllTools(), "")
	g.callTool("jobs__run", `{"status": "completed", "text": "done"}`).requireToolText("done")

	taskClient := g.withStatelessRevision(tasksCapabilities)
	taskID := taskClient.callTool("jobs__run", `{"status": "working", "text": "first"}`).requireField("result.resultType", "task").requireString("result.taskId")
	taskClient.sendRPC("tasks/cancel", fmt.Sprintf(`"taskId": %q`, taskID)).requireNoField("error")
	waitUntil(t, "the task was cancelled", func() bool { return server.listTasks()[1].status == "cancelled" })

	ctx, disconnect := context.WithCancel(t.Context())
	g.withStatelessRevision(`{}`).withRequestHeader("Mcp-Method", "tools/call").withRequestHeader("Mcp-Name", "jobs__run").postAsync(ctx, g.path,
		`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "jobs__run", "arguments": {"status": "working"},
			"_meta": {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}}}`)
	server.waitForPoll(t, 2)
	disconnect()
	waitUntil(t, "the disconnect cancelled the task", func() bool { return server.listTasks()[2].status == "cancelled" })

	const needsInput = `{"status": "input_required"}`
	inputClient := g.withStatelessRevision(`{"elicitation": {"form": {}}}`)
	state := inputClient.callTool("jobs__run", needsInput).requireField("result.inputRequests.name.params.message", "Name?").requireString("result.requestState")
	inputClient.sendRPC("tools/call", fmt.Sprintf(`"name": "jobs__run", "arguments": %s, "requestState": %q,
		"inputResponses": {"name": {"action": "accept", "content": {"name": "Ada"}}}`, needsInput, state)).requireToolText("Ada")

	assert.Contains(t, g.withStatelessRevision(`{}`).callTool("jobs__run", `{"status": "input_required", "text": "other"}`).requireErrorResult("upstream_input_required"),
		"does not support elicitation")
	tasks := server.listTasks()
	require.Len(t, tasks, 5)
	assert.Equal(t, "cancelled", tasks[4].status)
}

func TestUpstreamTaskResumesAfterRestart(t *testing.T) {
	t.Parallel()
	s := startServerOnDisk(t, "--max-calls-per-caller", "3")
	c := s.createCompany(t)
	c.allowAllTools()
	agent := c.createAgent()
	legacyServer, legacyUpstream := c.connectTaskServer("legacy", false)
	modernServer, modernUpstream := c.connectTaskServer("modern", true)
	c.connectStdioTaskServer("local", "2025-11-25")
	c.newCLI().run(0, "labels", "set", "legacy.run", "untrusted_content", "private_data")
	stdioID := agent.startTask("local", "working")
	c.waitForTaskStart(stdioID)
	legacyID, modernID := agent.startTask("legacy", "working"), agent.startTask("modern", "working")
	legacyServer.waitForPoll(t, 0)
	modernServer.waitForPoll(t, 0)
	agent.waitForResult(agent.invoke("legacy.run", `{"status": "working"}`).requireAccepted("allow")).requireField("error.code", "too_many_tasks")

	s.Kill()
	legacyServer.setStatus(0, "completed")
	modernServer.setStatus(0, "completed")
	require.NoError(t, s.Start())

	for _, id := range []string{legacyID, modernID} {
		agent.waitForSingleResult(id).requireField("status", "succeeded").requireField("result.content.0.text", "report [REDACTED]")
	}
	assert.Len(t, legacyUpstream.listToolCalls(), 2)
	assert.Len(t, modernUpstream.listToolCalls(), 1)
	agent.waitForSingleResult(stdioID).requireField("error.code", "outcome_unknown").requireField("error.details.cause", "upstream_task")
	var storedTaskCount int
	require.NoError(t, s.openLedger(t).QueryRow(t.Context(), `SELECT count(sealed_task) FROM invocations`).Scan(&storedTaskCount))
	assert.Zero(t, storedTaskCount)

	// The agent holds the data-flow labels of the task's result.
	c.newCLI().run(0, "labels", "set", "modern.run", "sends_out")
	agent.invoke("modern.run", `{"status": "completed"}`).requirePendingApproval()
}
