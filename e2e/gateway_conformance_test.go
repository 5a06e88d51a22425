package e2e

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/e2e/instance"
)

const conformanceSuitePath = "node_modules/@modelcontextprotocol/conformance/dist/index.js"

func TestConformanceOfGateway(t *testing.T) {
	c := newCompany(t)
	c.createPolicy("require_approval", `"selectors": {"toolNames": ["slow_compute", "failing_job", "protocol_error_job", "confirm_delete", "multi_input"]}`)
	gatewayURL := startBearerProxy(t, c.createGateway(c.connectConformanceUpstreams(), `, "toolNaming": "upstream"`))
	knownFailures := readExpectedFailures(t, "Against a gateway")

	// With an empty revision, the suite runs each scenario at its latest revision, and also runs the extension scenarios.
	for _, revision := range []string{"2025-03-26", "2025-06-18", "2025-11-25", ""} {
		dir := t.TempDir()
		args := []string{"server", "--url", gatewayURL, "--suite", "all", "--output-dir", dir, "--timeout", "120000"}
		if revision != "" {
			args = append(args, "--spec-version", revision)
		}
		suite := newNodeCommand(t, conformanceSuitePath, args...)
		require.NoError(t, suite.Start())
		exitErr := make(chan error, 1)
		go func() { exitErr <- suite.Wait() }() // the exit code is also nonzero for expected failures
		for len(exitErr) == 0 {
			c.approveShortJobs()
			time.Sleep(100 * time.Millisecond)
		}
		knownFailures.checkResults(t, cmp.Or(revision, "newest"), dir, "server-")
	}
	// The suite made the upstream add a tool and a prompt. The docs attribute their absence from the caller's lists to the review.
	waitUntil(t, "the upstream's new entries were pending review", func() bool {
		suiteID := c.admin.get(c.toolsPath + "/connections").requireString(`connections.#(name=="suite").id`)
		timestamps := c.admin.get("/api/tool-connections/" + suiteID + "/catalog").getStrings(`catalog.#(name%"*__transient_*")#.heldSince`)
		return len(timestamps) == 2 && !slices.Contains(timestamps, "")
	})
	for pattern, isMatched := range knownFailures {
		assert.True(t, isMatched, "docs/conformance.md lists %s as an expected failure, but it passes", pattern)
	}
}

func TestConformanceOfUpstreamClient(t *testing.T) {
	t.Parallel()
	driverPath := getConformanceProgram(t, "client")
	for revision, scenarios := range map[string][]string{
		"2025-06-18": {"initialize", "tools_call"},
		"2025-11-25": {"initialize", "tools_call", "sse-retry", "json-schema-2020-12-preservation", "elicitation-sep1034-client-defaults"},
		statelessRevision: {
			"tools_call", "request-metadata", "http-standard-headers", "http-custom-headers", "http-invalid-tool-headers",
			"json-schema-ref-no-deref", "json-schema-2020-12-preservation", "sep-2322-client-request-state",
		},
	} {
		dir := t.TempDir()
		for _, scenario := range scenarios {
			_ = newNodeCommand(t, conformanceSuitePath, "client", "--command", driverPath, "--scenario", scenario, "--spec-version", revision,
				"--output-dir", dir, "--timeout", "120000").Run() // checkResults reads the results, so the exit code is ignored
		}
		assert.Len(t, readExpectedFailures(t, "Against the upstream client").checkResults(t, revision, dir, ""), len(scenarios))
	}
}

// connectConformanceUpstreams connects the fixtures of the server scenarios, and returns a profile that has each of them once.
func (c *company) connectConformanceUpstreams() (profileID string) {
	var entries []string
	for name, u := range map[string]*fakeUpstream{"suite": newEverythingServer(c.t), "jobs": newTaskFixtures(c.t), "tasks": newEscalatingUpstream(c.t)} {
		entries = append(entries, fmt.Sprintf(`{"selectorType": "connection", "connectionId": %q}`, c.connectMCP(name, u)))
	}
	// These tools send elicitation/create, which requires a session. The others return input_required, which requires 2026-07-28.
	c.connectMCP("sessions", newEverythingServer(c.t, "-stateless=false"))
	for _, tool := range []string{"test_elicitation", "test_elicitation_sep1034_defaults", "test_elicitation_sep1330_enums"} {
		entries = append(entries, fmt.Sprintf(`{"selectorType": "tool_name", "toolName": "sessions.%[1]s"}, {"selectorType": "tool_name", "toolName": "suite.%[1]s", "effect": "exclude"}`, tool))
	}
	return c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "suite", "name": "Suite", "entries": [%s]}`, strings.Join(entries, ","))
}

// approveShortJobs approves the calls of the task scenarios. Jobs of 30 s or more remain pending, because the suite cancels them.
func (c *company) approveShortJobs() {
	c.t.Helper()
	for _, actionRequest := range c.admin.get(c.toolsPath + "/action-requests").requireOK().getField("actionRequests").Array() {
		if gjson.Get(actionRequest.Get("request.canonicalArgumentsSummary.summary").String(), "seconds").Int() < 30 {
			c.postDecision(c.admin, "approve", actionRequest.Get("request.id").String())
		}
	}
}

// expectedFailures maps each pattern of inapplicable scenarios and checks to whether it has matched a failure.
type expectedFailures map[string]bool

// readExpectedFailures parses the first column of the table under heading in docs/conformance.md, so that the tests verify that page.
func readExpectedFailures(t *testing.T, heading string) expectedFailures {
	patterns := expectedFailures{}
	for _, cells := range readDocsTable(t, "conformance.md", heading, "Does not apply") {
		for _, pattern := range listCodeSpans(cells[0]) {
			patterns[pattern] = false
		}
	}
	return patterns
}

func (e expectedFailures) markMatches(names ...string) (isMatched bool) {
	for pattern := range e {
		if slices.ContainsFunc(names, func(name string) bool { matches, _ := path.Match(pattern, name); return matches }) {
			e[pattern], isMatched = true, true
		}
	}
	return isMatched
}

// checkResults reads the suite's results in dir, fails the test for each unexpected failure, and returns the scenarios that ran.
func (e expectedFailures) checkResults(t *testing.T, revision, dir, prefix string) (scenarios []string) {
	t.Helper()
	files, _ := filepath.Glob(filepath.Join(dir, "*", "checks.json"))
	require.NotEmpty(t, files, "the suite wrote no results")
	for _, file := range files {
		checks, err := os.ReadFile(file)
		require.NoError(t, err)
		scenario := regexp.MustCompile(`^`+prefix+`|-\d{4}-\d\d-\d\dT.*`).ReplaceAllString(filepath.Base(filepath.Dir(file)), "")
		var passedCount, inapplicableCount int
		for _, check := range gjson.ParseBytes(checks).Array() {
			switch status := check.Get("status").String(); {
			case status == "SUCCESS":
				passedCount++
			case status != "FAILURE" && status != "WARNING":
			case e.markMatches(scenario, check.Get("id").String()):
				inapplicableCount++
			default:
				t.Errorf("%s, %s: %s: %s %s", revision, scenario, check.Get("id"), status, check.Get("errorMessage"))
			}
		}
		t.Logf("%-10s  %-50s %2d passed, %d do not apply", revision, scenario, passedCount, inapplicableCount)
		scenarios = append(scenarios, scenario)
	}
	return scenarios
}

// newNodeCommand returns a command that runs script with the Node.js and the packages that scripts/node.sh installs.
func newNodeCommand(t *testing.T, script string, args ...string) *exec.Cmd {
	t.Helper()
	node := filepath.Join("..", ".cache", "node", "bin", "node")
	_, err := os.Stat(node)
	require.NoError(t, err, "run scripts/node.sh first")
	compileCache := "NODE_COMPILE_CACHE=" + filepath.Join(suiteTempDir, "node-cache") // shortens each start of the suite
	return instance.NewCommand(t.Context(), node, []string{compileCache}, append([]string{script}, args...)...)
}

// startBearerProxy returns the URL of a proxy that adds g's token, which the suite cannot send. It preserves Host and Origin.
func startBearerProxy(t *testing.T, g mcpClient) string {
	target, err := url.Parse(g.URL)
	require.NoError(t, err)
	proxy := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(target)
		r.Out.Host = r.In.Host
		r.Out.Header.Set("Authorization", "Bearer "+g.Key)
	}})
	t.Cleanup(proxy.Close)
	return proxy.URL + g.path
}

// buildConformancePrograms builds the client under test and the Go SDK's conformance server once, into suiteTempDir.
var buildConformancePrograms = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("go", "build", "-ldflags=-s -w", "-o", suiteTempDir,
		"./conformance/client", "github.com/modelcontextprotocol/go-sdk/conformance/everything-server").CombinedOutput()
})

// getConformanceProgram returns the path of the program name, which is "client" or "everything-server".
func getConformanceProgram(t *testing.T, name string) string {
	t.Helper()
	output, err := buildConformancePrograms()
	require.NoError(t, err, "%s", output)
	return filepath.Join(suiteTempDir, name)
}

// newEverythingServer runs the Go SDK's conformance server, which implements the tools that the suite calls by name.
func newEverythingServer(t *testing.T, flags ...string) *fakeUpstream {
	port, err := instance.FindFreePort()
	require.NoError(t, err)
	externalServer := &httptest.Server{URL: "http://127.0.0.1:" + port}
	program := exec.CommandContext(t.Context(), getConformanceProgram(t, "everything-server"),
		append(flags, "-http", "127.0.0.1:"+port)...)
	require.NoError(t, program.Start())
	t.Cleanup(func() { _ = program.Wait() })
	waitUntil(t, "the SDK's server listens", func() bool {
		response, err := http.Get(externalServer.URL)
		return err == nil && response.Body.Close() == nil
	})
	return &fakeUpstream{Server: externalServer}
}

// newTaskFixtures serves the tools that the suite's task scenarios call. They are synchronous: Toolgate creates a task because a policy requires approval.
func newTaskFixtures(t *testing.T) *fakeUpstream {
	// The header scenario calls the first listed tool with no arguments.
	u, server := newMCPUpstream(t, "any_tool", "slow_compute")
	for tool, requests := range map[string]mcp.InputRequestMap{
		"confirm_delete": {"confirm": newNameRequest("Delete?")},
		"multi_input":    {"first": newNameRequest("First?"), "second": newNameRequest("Second?")},
	} {
		addTool(server, tool, "Requests input", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			if len(call.Params.InputResponses) < len(requests) {
				return &mcp.CallToolResult{InputRequests: requests}, nil
			}
			return newTextResult("Confirmed"), nil
		})
	}
	addTool(server, "greet", "Greets", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return newTextResult("Hello, " + gjson.GetBytes(call.Params.Arguments, "name").String() + "!"), nil
	})
	addTool(server, "failing_job", "Fails", func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return &mcp.CallToolResult{Content: newTextResult("The job failed").Content, IsError: true}, nil
	})
	addTool(server, "protocol_error_job", "Breaks", func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return nil, &jsonrpc.Error{Code: jsonrpc.CodeInternalError, Message: "The job broke"}
	})
	return u
}

// newEscalatingUpstream serves test_tool_with_task, which requests a name and then continues as a task. The Go SDK cannot return a task.
func newEscalatingUpstream(t *testing.T) *fakeUpstream {
	const taskFields = `"createdAt": "2026-07-28T00:00:00Z", "lastUpdatedAt": "2026-07-28T00:00:00Z", "ttlMs": null, "pollIntervalMs": 1000`
	return newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		request, result := gjson.ParseBytes(body), `{}`
		switch method, name := request.Get("method").Str, request.Get("params.inputResponses.user_name.content.name"); {
		case method == "server/discover":
			result = `{"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}}`
		case method == "tools/list":
			result = `{"tools": [{"name": "test_tool_with_task", "description": "Greets in a task", "inputSchema": {"type": "object"}}]}`
		case method == "tools/call" && !name.Exists():
			result = `{"resultType": "input_required", "inputRequests": {"user_name": {"method": "elicitation/create",
				"params": {"message": "Name?", "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}}}}}}`
		case method == "tools/call": // the task's ID stores the name
			result = fmt.Sprintf(`{"resultType": "task", "taskId": %s, "status": "working", %s}`, name.Raw, taskFields)
		case method == "tasks/get":
			result = fmt.Sprintf(`{"taskId": %[1]s, "status": "completed", %s, "result": {"content": [{"type": "text", "text": %[1]s}]}}`, request.Get("params.taskId").Raw, taskFields)
		}
		respondWithJSON(http.StatusOK, fmt.Sprintf(`{"jsonrpc": "2.0", "id": %s, "result": %s}`, request.Get("id").Raw, result))(w, r)
	})
}
