package e2e

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	collect "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	otlp "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
)

// getSpanAttributes returns the kind and the string attributes of the first span with this name.
func (c *traceCollector) getSpanAttributes(t *testing.T, name string) map[string]string {
	t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	index := slices.IndexFunc(c.spans, func(s *otlp.Span) bool { return s.Name == name })
	require.GreaterOrEqual(t, index, 0, "no span is named %q", name)
	attributes := map[string]string{"kind": c.spans[index].Kind.String()}
	for _, attribute := range c.spans[index].Attributes {
		attributes[attribute.Key] = attribute.Value.GetStringValue()
	}
	return attributes
}

// echoRequestScript is a stdio server whose tool returns the request's params.
const echoRequestScript = `require("readline").createInterface({input: process.stdin}).on("line", line => {
	const {id, params} = JSON.parse(line);
	const result = {protocolVersion: "2025-06-18", tools: [{name: "get_params"}], content: [], structuredContent: params};
	if (id !== undefined) console.log(JSON.stringify({jsonrpc: "2.0", id, result}));
})`

func TestMCPTracesAreExportedOverHTTPWithOTELVariables(t *testing.T) {
	t.Parallel()
	traces := &traceCollector{}
	var isAccepting atomic.Bool
	endpoint := newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var request collect.ExportTraceServiceRequest
		if !isAccepting.Load() || r.URL.Path != "/v1/traces" || proto.Unmarshal(body, &request) != nil {
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		_, _ = traces.Export(r.Context(), &request)
	})
	s := newServer(t.TempDir())
	s.Env = []string{
		"OTEL_EXPORTER_OTLP_ENDPOINT=" + endpoint.URL, "OTEL_TRACES_EXPORTER=otlp", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf", "OTEL_BSP_SCHEDULE_DELAY=100",
	}
	s.start(t)
	c := s.createCompany(t)
	waitUntil(t, "a failed export was logged as a warning", func() bool { return strings.Contains(s.getWarningLogs(), "traces not exported") })
	isAccepting.Store(true)

	remote, _ := newMCPUpstream(t, "get_note", "delete_note")
	c.connectMCP("remote", remote)
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "local", "name": "Local", "command": "node", "args": ["-e", %q]}`, echoRequestScript)
	c.createConnection("local", `"transport": "local_stdio", "config": {"templateId": "local"}`)
	c.createPolicy("block", `"selectors": {"toolName": "remote.delete_note"}`)
	g := c.createGateway(c.allowAllTools(), "")
	const traceID = "4bf92f3577b34da6a3ce929d0e0e4736"
	callTool := func(tool, traceparent string) apiResponse {
		return g.sendRPC("tools/call", fmt.Sprintf(`"name": %q, "arguments": {"text": "canary"}, "_meta": {"traceparent": %s, "baggage": "k=canary"}`, tool, traceparent)).requireOK()
	}
	const parent = `"00-` + traceID + `-00f067aa0ba902b7-01"`
	callTool("remote__get_note", parent).requireNoField("error")
	callTool("remote__get_note", "7").requireNoField("error")
	stdioParent := callTool("local__get_params", parent).requireNoField("result.structuredContent._meta.baggage").
		requireString("result.structuredContent._meta.traceparent")
	callTool("remote__delete_note", parent).requireRPCError("deny_policy_block")
	callTool("canary", parent).requireRPCError("tool_not_found")
	require.NoError(t, s.Stop()) // shutdown flushes the remaining spans

	getParent := func(index int) string {
		return gjson.Get(remote.listToolCalls()[index].Body, "params._meta.traceparent").String()
	}
	require.Contains(t, getParent(0), traceID)
	require.Contains(t, stdioParent, traceID)
	assert.Equal(t, []string{"tools/call get_note", "Decide", "tools/call remote__get_note"}, traces.listSpanAncestors(getParent(0)))
	assert.Len(t, traces.listSpanAncestors(getParent(1)), 4, "an invalid traceparent leaves the HTTP span as the parent")
	assert.Contains(t, traces.listSpanAncestors(stdioParent), "tools/call local__get_params")
	assert.Equal(t, map[string]string{
		"kind": "SPAN_KIND_CLIENT", "mcp.method.name": "tools/call", "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "get_params", "network.transport": "pipe",
	}, traces.getSpanAttributes(t, "tools/call get_params"))
	assert.Subset(t, traces.getSpanAttributes(t, "tools/call remote__delete_note"), map[string]string{"kind": "SPAN_KIND_SERVER", "error.type": "deny_policy_block"})
	assert.Equal(t, "tool_not_found", traces.getSpanAttributes(t, "tools/call")["error.type"])
	assert.NotContains(t, traces.exportedText.String(), "canary")
	assert.NotContains(t, traces.exportedText.String(), "io.temporal")
}
