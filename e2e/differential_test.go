package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

const everythingPrefix = "everything__"

// differentialRun is one session's pass through the scenario.
type differentialRun struct {
	t                     *testing.T
	clientName, transport string
	naming                string           // the gateway's toolNaming; empty for a direct connection
	direct                *differentialRun // the run to compare with; nil for a direct connection
	session               sdkSession
	transcript            map[string]gjson.Result // the outcome of each step, by its name
}

func (r *differentialRun) String() string {
	return fmt.Sprintf("%s/%s/%s", r.clientName, r.transport, cmp.Or(r.naming, "direct"))
}

// TestGatewayDiffersFromDirectConnectionOnlyAsDocumented drives server-everything directly and through gateways, and compares the transcripts.
func TestGatewayDiffersFromDirectConnectionOnlyAsDocumented(t *testing.T) {
	t.Parallel()
	table, runs := readDifferenceTable(t), planDifferentialRuns(t)
	runConcurrently(len(runs), func(i int) bool { runs[i].recordScenario(); return true })

	undocumented, examples := map[string][]*differentialRun{}, map[string]difference{}
	for _, run := range runs {
		run.checkToolCoverage()
		for _, d := range run.compareTranscripts() {
			if key := d.kind + " " + d.path; !table.markMatches(d, run.listConditions()) {
				undocumented[key], examples[key] = append(undocumented[key], run), d
			}
		}
	}
	for _, key := range slices.Sorted(maps.Keys(undocumented)) {
		t.Errorf("docs/gateways.md does not list this difference of %s: %s", undocumented[key], examples[key])
	}
	for _, documented := range table {
		assert.True(t, documented.isMatched, "docs/gateways.md lists %q, which matches no difference", documented.text)
	}
}

// planDifferentialRuns returns a direct run and the gateway runs for each client and transport.
func planDifferentialRuns(t *testing.T) (runs []*differentialRun) {
	driverURL := startTypeScriptDriver(t)
	clients := map[string]func(mcpEndpoint) sdkSession{
		"typescript-v1": func(endpoint mcpEndpoint) sdkSession { return newTypeScriptSession(t, driverURL, "v1", endpoint) },
		"typescript-v2": func(endpoint mcpEndpoint) sdkSession { return newTypeScriptSession(t, driverURL, "v2", endpoint) },
		"go":            func(endpoint mcpEndpoint) sdkSession { return &goSession{t: t, endpoint: endpoint} },
	}
	// Each stdio session is a process, so only HTTP runs with both namings.
	for transport, namings := range map[string][]string{"stdio": {"prefixed"}, "http": {"prefixed", "upstream"}} {
		c := getSharedServer(t).createCompany(t)
		upstream, profileID := c.connectServerEverything(transport), c.allowAllTools()
		for name, newSession := range clients {
			direct := &differentialRun{t: t, clientName: name, transport: transport, session: newSession(upstream)}
			runs = append(runs, direct)
			for _, naming := range namings {
				g := c.createGateway(profileID, `, "toolNaming": %q`, naming)
				session := newSession(mcpEndpoint{URL: g.URL + g.path, Token: g.Key})
				runs = append(runs, &differentialRun{t: t, clientName: name, transport: transport, naming: naming, direct: direct, session: session})
			}
		}
	}
	return runs
}

// connectServerEverything creates the connection "everything" over transport, and returns the endpoint for a direct connection.
// Its data-flow rule is off, because it would require approval for the tools that take a URL.
func (c *company) connectServerEverything(transport string) mcpEndpoint {
	node, err := filepath.Abs(newNodeCommand(c.t, "").Path)
	require.NoError(c.t, err)
	modules, err := filepath.Abs("node_modules")
	require.NoError(c.t, err)
	modules, err = filepath.EvalSymlinks(modules)
	require.NoError(c.t, err)
	script := filepath.Join(modules, "@modelcontextprotocol/server-everything/dist/index.js")
	if transport == "http" {
		url := startServerEverythingOverHTTP(c.t, script)
		c.createConnection("everything", `"transport": "remote_http", "dataFlow": "off", "config": {"url": %q}`, url)
		return mcpEndpoint{URL: url}
	}
	c.admin.createResource(c.toolsPath+"/stdio-templates",
		`{"templateId": "everything", "name": "Everything", "command": %q, "args": [%q, "stdio"], "sandbox": {"readOnly": [%q]}}`, node, script, modules)
	c.createConnection("everything", `"transport": "local_stdio", "dataFlow": "off", "config": {"templateId": "everything"}`)
	return mcpEndpoint{Command: []string{node, script, "stdio"}}
}

// startServerEverythingOverHTTP returns the URL of a loopback proxy to the server's Unix socket. With a port, the server would listen on every interface.
func startServerEverythingOverHTTP(t *testing.T, script string) string {
	socketPath := filepath.Join(suiteTempDir, rand.Text()[:8]+".sock")
	server := newNodeCommand(t, script, "streamableHttp")
	server.Env = append(server.Env, "PORT="+socketPath)
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	dialSocket := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socketPath)
	}
	waitUntil(t, "server-everything listens", func() bool {
		connection, err := dialSocket(t.Context(), "", "")
		return err == nil && connection.Close() == nil
	})
	proxy := httptest.NewServer(&httputil.ReverseProxy{
		Transport:    &http.Transport{DialContext: dialSocket, DisableKeepAlives: true},
		Rewrite:      func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", r.In.Host },
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
		ErrorLog:     slog.NewLogLogger(slog.DiscardHandler, slog.LevelError), // open streams break when the server is stopped
	})
	t.Cleanup(proxy.Close)
	return proxy.URL + "/mcp"
}

func (r *differentialRun) recordScenario() {
	r.transcript = map[string]gjson.Result{}
	handshake := r.recordStep("connect", "connect", `{}`)
	if !assert.True(r.t, handshake.Get("result").Exists(), "%s: %s", r, handshake.Raw) {
		return
	}
	assert.Contains(r.t, handshake.Get("result.instructions").Str, "Everything Server", "%s", r)
	defer r.session.callMethod("close", `{}`)
	r.recordPrompts()
	r.recordResources()
	r.recordTools()
	// The server sends an update every 5 s, so the subscription stays open during the slowest steps.
	subscription := r.transcript["resources/list"].Get("result.resources.0.{uri}").Raw
	r.recordSuccess("subscribe", "resources/subscribe", "%s", subscription)
	r.recordSuccess("call:toggle-subscriber-updates", "tools/call", "%s", r.formatCall("toggle-subscriber-updates", `{}`))
	r.recordInteractiveTools()
	r.recordNotifications()
	r.recordSuccess("call:toggle-subscriber-updates:again", "tools/call", "%s", r.formatCall("toggle-subscriber-updates", `{}`))
	r.recordSuccess("unsubscribe", "resources/unsubscribe", "%s", subscription)
}

// recordNotifications stores the progress of the long-running tool, and the first update of the subscribed resource.
func (r *differentialRun) recordNotifications() {
	var received stepOutcome
	waitUntil(r.t, r.String()+" received an update of its resource", func() bool {
		received = r.session.callMethod("notifications", `{}`)
		return len(received.Updates) > 0
	})
	r.transcript["progress"], r.transcript["update"] = r.encodeJSON(received.Progress), r.encodeJSON(received.Updates[0])
	assert.Equal(r.t, "[1,2,3]", r.transcript["progress"].Get("#.progress").Raw, "%s", r)
}

func (r *differentialRun) recordPrompts() {
	r.recordSuccess("prompts/list", "prompts/list", `{}`)
	for prompt, arguments := range map[string]string{
		"simple-prompt": `{}`, "args-prompt": `{"city": "Zürich", "state": "ZH"}`,
		"completable-prompt": `{"department": "Sales", "name": "Eve"}`, "resource-prompt": `{"resourceType": "Text", "resourceId": "7"}`,
	} {
		result := r.recordSuccess("prompt:"+prompt, "prompts/get", `{"name": %q, "arguments": %s}`, r.qualifyName(prompt), arguments)
		r.followLinks("prompt:"+prompt, result.Get("messages.#.content.resource.uri"))
	}
	r.recordStep("invalid-prompt-arguments", "prompts/get", `{"name": %q}`, r.qualifyName("args-prompt"))
	r.recordStep("upstream-prompt-error", "prompts/get", `{"name": %q, "arguments": {"resourceType": "None", "resourceId": "7"}}`, r.qualifyName("resource-prompt"))
	r.recordStep("unknown-prompt", "prompts/get", `{"name": %q}`, r.qualifyName("unknown"))
	completion := r.recordSuccess("complete:prompt", "completion/complete",
		`{"ref": {"type": "ref/prompt", "name": %q}, "argument": {"name": "name", "value": "E"}, "context": {"arguments": {"department": "Sales"}}}`, r.qualifyName("completable-prompt"))
	assert.Equal(r.t, `["Eve"]`, completion.Get("completion.values").Raw, "%s", r)
}

func (r *differentialRun) recordResources() {
	uris := r.recordSuccess("resources/list", "resources/list", `{}`).Get("resources.#.uri")
	assert.NotEmpty(r.t, uris.Array(), "%s", r)
	r.followLinks("resources/list", uris)
	r.recordStep("unknown-resource", "resources/read", `{"uri": %q}`, uris.Get("0").Str+".unknown")
	for i, template := range r.recordSuccess("resources/templates/list", "resources/templates/list", `{}`).Get("resourceTemplates.#.uriTemplate").Array() {
		r.recordSuccess(fmt.Sprint("read:template:", i), "resources/read", `{"uri": %q}`, strings.Replace(template.Str, "{resourceId}", "3", 1))
		r.recordSuccess(fmt.Sprint("complete:template:", i), "completion/complete",
			`{"ref": {"type": "ref/resource", "uri": %q}, "argument": {"name": "resourceId", "value": "3"}}`, template.Str)
	}
	r.recordSuccess("read:uri-from-text", "resources/read", `{"uri": "demo://resource/dynamic/text/5"}`)
}

func (r *differentialRun) recordTools() {
	r.recordSuccess("tools/list", "tools/list", `{}`)
	for tool, arguments := range map[string]string{
		"echo": `{"message": "Grüße <&> \"😀\"\n"}`, "get-sum": `{"a": 0.1, "b": 1e21}`, "get-tiny-image": `{}`,
		"get-annotated-message": `{"messageType": "error", "includeImage": true}`, "get-structured-content": `{"location": "Chicago"}`,
		"get-resource-links": `{"count": 2}`, "get-resource-reference": `{"resourceType": "Blob", "resourceId": 2}`,
		"gzip-file-as-resource": `{"name": "` + rand.Text() + `.gz", "data": "data:text/plain,hello"}`, // the server's sessions share one namespace
	} {
		content := r.recordSuccess("call:"+tool, "tools/call", "%s", r.formatCall(tool, arguments)).Get("content")
		r.followLinks("call:"+tool, content.Get("[#.uri,#.resource.uri]|@flatten"))
	}
	for _, step := range []string{"call:toggle-simulated-logging", "call:toggle-simulated-logging:again"} { // the second call must reach the same session
		r.recordSuccess(step, "tools/call", "%s", r.formatCall("toggle-simulated-logging", `{}`))
	}
	r.recordSuccess("call:trigger-long-running-operation", "tools/call", `{"name": %q, "arguments": {"duration": 0.1, "steps": 3}, "_meta": {"progressToken": "mine"}}`,
		r.qualifyName("trigger-long-running-operation"))
	r.recordStep("upstream-tool-error", "tools/call", "%s", r.formatCall("get-resource-reference", `{"resourceId": -1}`))
	r.recordStep("invalid-tool-arguments", "tools/call", "%s", r.formatCall("get-sum", `{"a": 1}`))
	r.recordStep("unknown-tool", "tools/call", "%s", r.formatCall("unknown", `{}`))
}

// recordInteractiveTools calls the tools that send a request to the client.
func (r *differentialRun) recordInteractiveTools() {
	form := r.recordSuccess("call:trigger-elicitation-request", "tools/call", "%s", r.formatCall("trigger-elicitation-request", `{}`))
	assert.Contains(r.t, form.Get("content").Raw, "Name: Ada", "%s", r)
	const urlArguments = `{"url": "https://example.com/sign-in", "elicitationId": "sign-in", "errorPath": %t}`
	r.recordSuccess("call:trigger-url-elicitation", "tools/call", "%s", r.formatCall("trigger-url-elicitation", fmt.Sprintf(urlArguments, false)))
	urlError := r.recordStep("url-required-error", "tools/call", "%s", r.formatCall("trigger-url-elicitation", fmt.Sprintf(urlArguments, true)))
	if r.isStateless() { // the client opens the URL of the error, and its retry gets a second request
		assert.Equal(r.t, `[2,"text"]`, urlError.Get("[requests.#,result.content.0.type,result.isError]").Raw, "%s: %s", r, urlError.Raw)
	} else {
		assert.Equal(r.t, "-32042", urlError.Get("error.code").Raw, "%s: %s", r, urlError.Raw)
	}
	r.recordStep("call:trigger-sampling-request", "tools/call", "%s", r.formatCall("trigger-sampling-request", `{"prompt": "Hello"}`))
	r.recordStep("call:get-roots-list", "tools/call", "%s", r.formatCall("get-roots-list", `{}`))
	task := r.recordStep("call:simulate-research-query", "tools/call", "%s", r.formatCall("simulate-research-query", `{"topic": "python", "ambiguous": true}`))
	if r.direct != nil || r.clientName == "typescript-v1" { // only that client can start a task itself
		assert.Contains(r.t, task.Get("result.content.0.text").Str, "Research Report: python (snake)", "%s: %s", r, task.Raw)
	}
}

// followLinks reads each of uris, which the result of step contained.
func (r *differentialRun) followLinks(step string, uris gjson.Result) {
	for i, uri := range uris.Array() {
		r.recordSuccess(fmt.Sprintf("read:%s:%d", step, i), "resources/read", `{"uri": %s}`, uri.Raw)
	}
}

// recordStep calls method, and stores and returns its stepOutcome. params is a fmt format string for JSON.
func (r *differentialRun) recordStep(step, method, params string, args ...any) gjson.Result {
	outcome := r.session.callMethod(method, fmt.Sprintf(params, args...))
	outcome.Progress, outcome.Updates = nil, nil
	r.transcript[step] = r.encodeJSON(outcome)
	return r.transcript[step]
}

// recordSuccess is recordStep for a step that must succeed, so that two equal failures do not pass. It returns the result.
func (r *differentialRun) recordSuccess(step, method, params string, args ...any) gjson.Result {
	outcome := r.recordStep(step, method, params, args...)
	if !outcome.Get("result").Exists() || outcome.Get("result.isError").Bool() {
		r.t.Errorf("%s: the step %s failed: %.500s", r, step, outcome.Raw)
	}
	return outcome.Get("result")
}

func (r *differentialRun) encodeJSON(value any) gjson.Result {
	encoded, err := json.Marshal(value)
	require.NoError(r.t, err)
	return gjson.ParseBytes(encoded)
}

func (r *differentialRun) qualifyName(name string) string {
	if r.naming == "prefixed" {
		return everythingPrefix + name
	}
	return name
}

func (r *differentialRun) formatCall(tool, arguments string) string {
	return fmt.Sprintf(`{"name": %q, "arguments": %s}`, r.qualifyName(tool), arguments)
}

// checkToolCoverage fails if the scenario omits a tool of the server, except for get-env, whose result is the environment of its process.
func (r *differentialRun) checkToolCoverage() {
	for _, tool := range r.transcript["tools/list"].Get("result.tools.#.name").Array() {
		if r.direct == nil && tool.Str != "get-env" && !r.transcript["call:"+tool.Str].Exists() {
			r.t.Errorf("%s: the scenario does not call %s", r, tool.Str)
		}
	}
}

// compareTranscripts returns the differences of a gateway's run from its direct run.
func (r *differentialRun) compareTranscripts() (differences []difference) {
	if r.direct == nil {
		return nil
	}
	steps := maps.Clone(r.transcript)
	maps.Copy(steps, r.direct.transcript)
	for step := range steps {
		differences = append(differences, listDifferences(step, r.direct.transcript[step], r.transcript[step])...)
	}
	return differences
}

// isStateless reports whether r's session uses statelessRevision, which neither server-everything nor version 1 of the TypeScript SDK supports.
func (r *differentialRun) isStateless() bool {
	return r.direct != nil && r.clientName != "typescript-v1"
}

// listConditions returns the values of the table's first column that apply to r.
func (r *differentialRun) listConditions() []string {
	conditions := []string{"Every client", "`" + r.naming + "` naming"}
	if r.isStateless() {
		conditions = append(conditions, statelessRevision+" clients")
	}
	return conditions
}
