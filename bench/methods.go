package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

const (
	statelessRevision = "2026-07-28"
	listedEntryCount  = 20 // the number of resources, and of prompts
)

// benchmarkMethods compares each MCP method with tools/call. The client and the upstream use statelessRevision.
func benchmarkMethods(b *bench) {
	upstream := httptest.NewServer(http.HandlerFunc(handleMethodsRequest))
	b.addCleanup(upstream.Close)
	s := b.startServer()
	s.createConnection("echo", `"transport": "remote_http", "config": {"url": %q}`, upstream.URL)
	gateway := s.createGateway(s.allowAllTools())
	uriPrefix := strings.TrimSuffix(gateway.sendStateless("resources/list", "", `"cursor": ""`).Get("result.resources.0.uri").String(), "0")
	// newEchoTarget requires that the result has n at resultPath. params is a format string for n.
	newEchoTarget := func(method, name, params, resultPath string) loadTarget {
		return s.newTarget(method, func(n int64) {
			requireField(gateway.sendStateless(method, name, fmt.Sprintf(params, n)), resultPath, fmt.Sprint(n))
		})
	}
	newListTarget := func(kind string) loadTarget {
		return s.newTarget(fmt.Sprintf("%s/list of %d", kind, listedEntryCount), func(int64) {
			requireField(gateway.sendStateless(kind+"/list", "", `"cursor": ""`), "result."+kind+".#", strconv.Itoa(listedEntryCount))
		})
	}
	targets := []loadTarget{
		newEchoTarget("tools/call", "echo__echo", `"name": "echo__echo", "arguments": {"message": "%d"}`, "result.content.0.text"),
		s.newTarget("resources/read", func(n int64) {
			uri := fmt.Sprint(uriPrefix, n)
			requireField(gateway.sendStateless("resources/read", uri, fmt.Sprintf(`"uri": %q`, uri)), "result.contents.0.text", fmt.Sprint("note://", n))
		}),
		newListTarget("resources"),
		newEchoTarget("prompts/get", "echo__prompt_0", `"name": "echo__prompt_0", "arguments": {"message": "%d"}`, "result.messages.0.content.text"),
		newListTarget("prompts"),
		newEchoTarget("completion/complete", "", `"ref": {"type": "ref/prompt", "name": "echo__prompt_0"}, "argument": {"name": "message", "value": "%d"}`, "result.completion.values.0"),
		s.newTarget("tools/call with one elicitation", gateway.callElicitingTool),
	}
	warmUp(targets[0], 32, *warmUpDuration)
	for _, clientCount := range []int{32, 1} {
		b.addComparison("the rate of tools/call", compareTargets(clientCount, targets...))
	}
}

// sendStateless sends a request at statelessRevision. name is its Mcp-Name header or empty, and params holds members without braces.
func (c mcpClient) sendStateless(method, name, params string) gjson.Result {
	request := c.withHeader("Mcp-Protocol-Version", statelessRevision).withHeader("Mcp-Method", method)
	if name != "" {
		request = request.withHeader("Mcp-Name", name)
	}
	return request.post("", `{"jsonrpc": "2.0", "id": %d, "method": %q, "params": {%s, "_meta": {"io.modelcontextprotocol/protocolVersion": %q,
		"io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}}}}}`, sequence.Add(1), method, params, statelessRevision)
}

// callElicitingTool calls the tool elicit, and responds to its form immediately.
func (c mcpClient) callElicitingTool(n int64) {
	call := fmt.Sprintf(`"name": "echo__elicit", "arguments": {"message": "%d"}`, n)
	first := c.sendStateless("tools/call", "echo__elicit", call)
	requireField(first, "result.resultType", "input_required")
	retry := fmt.Sprintf(`%s, "requestState": %s, "inputResponses": {"form": {"action": "accept", "content": {"text": "%d"}}}`, call, first.Get("result.requestState").Raw, n)
	requireField(c.sendStateless("tools/call", "echo__elicit", retry), "result.content.0.text", fmt.Sprint(n))
}

// handleMethodsRequest is an MCP server at statelessRevision whose results repeat a value of the request.
func handleMethodsRequest(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	request := gjson.ParseBytes(body)
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%s,"result":%s}`, request.Get("id").Raw, formatMethodResult(request.Get("method").String(), request.Get("params")))
}

func formatMethodResult(method string, params gjson.Result) string {
	switch method {
	case "server/discover":
		return `{"supportedVersions":["` + statelessRevision + `"],"capabilities":{"tools":{},"resources":{},"prompts":{},"completions":{}}}`
	case "tools/list":
		return `{"tools":[` + formatEchoTools(1) + `,{"name":"elicit","annotations":{"readOnlyHint":true},"inputSchema":{"type":"object"}}]}`
	case "tools/call":
		return formatToolResult(params)
	case "resources/list":
		return `{"resources":[` + formatEntries(`{"uri":"note://%[1]d","name":"Note %[1]d","mimeType":"text/plain"}`) + `]}`
	case "resources/templates/list":
		return `{"resourceTemplates":[]}`
	case "resources/read":
		return fmt.Sprintf(`{"contents":[{"uri":%[1]s,"text":%[1]s}]}`, params.Get("uri").Raw)
	case "prompts/list":
		return `{"prompts":[` + formatEntries(`{"name":"prompt_%d","description":"Repeats its message.","arguments":[{"name":"message"}]}`) + `]}`
	case "prompts/get":
		return `{"messages":[{"role":"user","content":{"type":"text","text":` + params.Get("arguments.message").Raw + `}}]}`
	case "completion/complete":
		return `{"completion":{"values":[` + params.Get("argument.value").Raw + `]}}`
	}
	return `{}`
}

func formatToolResult(params gjson.Result) string {
	text := params.Get("arguments.message")
	if params.Get("name").String() == "elicit" {
		if text = params.Get("inputResponses.form.content.text"); !text.Exists() {
			return `{"resultType":"input_required","inputRequests":{"form":{"method":"elicitation/create",` +
				`"params":{"message":"Enter any text.","requestedSchema":{"type":"object","properties":{"text":{"type":"string"}}}}}}}`
		}
	}
	return `{"content":[{"type":"text","text":` + text.Raw + `}]}`
}

// formatEntries returns listedEntryCount array elements. format is a format string for an element's index.
func formatEntries(format string) string {
	entries := make([]string, listedEntryCount)
	for i := range entries {
		entries[i] = fmt.Sprintf(format, i)
	}
	return strings.Join(entries, ",")
}
