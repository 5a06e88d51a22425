package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

// newRawMCPUpstream starts an MCP 2025-11-25 server that lists tools. It responds to tools/call with the exact bytes that result returns.
func newRawMCPUpstream(t *testing.T, tools string, result func(w http.ResponseWriter, r *http.Request, tool string) string) *fakeUpstream {
	return newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		request := gjson.ParseBytes(body)
		var value string
		switch request.Get("method").String() {
		case "initialize":
			value = `{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"raw","version":"1"}}`
		case "tools/list":
			value = `{"tools":[` + tools + `]}`
		case "tools/call":
			value = result(w, r, request.Get("params.name").String())
		case "notifications/initialized":
			w.WriteHeader(http.StatusAccepted)
			return
		default:
			w.WriteHeader(http.StatusBadRequest)
			return
		}
		respondWithJSON(http.StatusOK, `{"jsonrpc":"2.0","id":`+request.Get("id").Raw+`,"result":`+value+`}`)(w, r)
	})
}

// newFixedResultUpstream serves one tool per entry of results, which maps tool names to raw results.
func newFixedResultUpstream(t *testing.T, results map[string]string) *fakeUpstream {
	var tools []string
	for name := range results {
		tools = append(tools, fmt.Sprintf(`{"name":%q,"inputSchema":{"type":"object"}}`, name))
	}
	return newRawMCPUpstream(t, strings.Join(tools, ","), func(_ http.ResponseWriter, _ *http.Request, tool string) string { return results[tool] })
}

func TestResultsAreForwardedUnmodified(t *testing.T) {
	c := newCompany(t)
	results := map[string]string{
		"rich": `{"content":[{"type":"text","text":"<a> & \u00e9"},{"type":"image","mimeType":"image/png","data":"iVBORw0KGgo="},{"type":"hologram","depth":1.50}],` +
			`"structuredContent":{"order":4611686018427387907,"z":1,"a":1e400},"_meta":{"trace":18446744073709551615},"novel":[null]}`,
		"failing": `{"isError":true,"content":[{"type":"text","text":"no such account"}],"novel":9007199254740993}`,
		"large":   `{"content":[{"type":"text","text":"` + strings.Repeat("0123456789abcdef", 10<<16) + `"}]}`,
	}
	u := newFixedResultUpstream(t, results)
	c.connectMCP("raw", u)
	g := c.createGateway(c.allowAllTools(), "")

	for tool, expected := range results {
		request := fmt.Sprintf(`{"jsonrpc":"2.0","id":9007199254740993,"method":"tools/call",
			"params":{"name":"raw__%s","arguments":{"order":4611686018427387907},"_meta":{"toolgate/idempotencyKey":%[1]q}}}`, tool)
		for range 2 { // the second request replays the stored result
			actual := g.post(g.path, request).requireOK().String()
			require.True(t, actual == `{"jsonrpc":"2.0","id":9007199254740993,"result":`+expected+`}`, "%s: %.500s", tool, actual)
		}
	}
	require.Len(t, u.listToolCalls(), len(results))
	assert.Contains(t, u.listToolCalls()[0].Body, `"arguments":{"order":4611686018427387907}`)
	c.queryAudit(c.admin, "outcome=failed").requireField("events.#", "1")
	g.withRequestHeader("Idempotency-Key", "rich").callTool("raw__rich", `{"order":4611686018427387908}`).requireRPCError("idempotency_key_reused")
	g.withStatelessRevision("{}").callTool("raw__rich", `{}`).requireField("result", `{"resultType":"complete",`+results["rich"][1:])
}

func TestToolDefinitionsAreForwardedUnmodified(t *testing.T) {
	c := newCompany(t)
	const schema = `{"type":"object","$defs":{"Money":{"type":"integer","maximum":4611686018427387907}},` +
		`"properties":{"amount":{"$ref":"#/$defs/Money"}},"additionalProperties":false}`
	const definitionFields = `"description":"a | b; ` + "`c`" + ` <id>","inputSchema":` + schema + `,"outputSchema":{"type":"object"},"annotations":{"novelHint":1},"novel":9007199254740993}`
	u := newRawMCPUpstream(t, `{"name":"pay",`+definitionFields+`,
		{"name":"sloppy","title":7,"inputSchema":{},"outputSchema":{"type":"array"},"execution":{"taskSupport":"required"}},
		{"name":"files.read"},{"name":"files/read"},{"name":"files_read"}`,
		func(_ http.ResponseWriter, _ *http.Request, tool string) string {
			return fmt.Sprintf(`{"content":[{"type":"text","text":%q}],"structuredContent":[1]}`, tool)
		})
	c.connectMCP("bank", u)
	g := c.createGateway(c.allowAllTools(), "")

	g.listTools().requireField(`result.tools.#(name=="bank__pay")`, `{"name":"bank__pay","title":"pay",`+definitionFields).
		requireField(`result.tools.#(name=="bank__sloppy")`, `{"name":"bank__sloppy","title":"sloppy","description":"","inputSchema":{"type":"object"}}`)
	g.withStatelessRevision("{}").listTools().requireField(`result.tools.#(name=="bank__sloppy").outputSchema.type`, "array").
		requireField("result.cacheScope", "private")
	g.callTool("bank__sloppy", `{}`).requireField("result.structuredContent", `{"result":[1]}`)
	g.withStatelessRevision("{}").callTool("bank__sloppy", `{}`).requireField("result.structuredContent", `[1]`)
	g.callTool("bank__pay", `{"amount":4611686018427387907}`).requireToolText("pay")
	g.callTool("bank__pay", `{"amount":4611686018427387908}`).requireRPCError("invalid_parameters")
	g.callTool("bank__pay", `{"other":1}`).requireRPCError("invalid_parameters")

	var upstreamNames []string
	for _, name := range g.listToolNames() {
		assert.Regexp(t, `^[A-Za-z0-9_-]{1,64}$`, name)
		upstreamNames = append(upstreamNames, g.callTool(name, `{}`).requireString("result.content.0.text"))
	}
	assert.ElementsMatch(t, []string{"pay", "sloppy", "files.read", "files/read", "files_read"}, upstreamNames)

	c.createPolicy("block", `"selectors": {"toolName": "pay"}`)
	g.callTool("bank__pay", `{"other":1}`).requireRPCError("tool_not_found").requireNoField("error.data.issues")
}

func TestInvalidInputRequestOrLostTaskReturnsError(t *testing.T) {
	c := newCompany(t)
	u := newFixedResultUpstream(t, map[string]string{
		"asks":     `{"resultType":"input_required","requestState":"s"}`,
		"task":     `{"resultType":"task","taskId":"t","status":"working"}`,
		"old_task": `{"task":{"taskId":"t","status":"working"}}`,
	})
	c.connectMCP("raw", u)
	g := c.createGateway(c.allowAllTools(), "")
	g.callTool("raw__asks", `{}`).requireRPCError("upstream_input_required")
	g.withStatelessRevision(`{}`).callTool("raw__task", `{}`).requireField("result._meta.toolgate/error.details.cause", "upstream_task").
		requireErrorResult("outcome_unknown")
	g.callTool("raw__old_task", `{}`).requireRPCError("outcome_unknown").requireField("error.data.details.cause", "upstream_task")
	assert.Len(t, u.listToolCalls(), 3)

	u.Close()
	g.callTool("raw__asks", `{}`).requireField("error.code", "-32603").requireString("error.data.invocationId")
	assert.Len(t, g.listToolNames(), 3, "a failed call must not remove a tool from the list")
}

func TestHTTPResponseIsConvertedToToolResult(t *testing.T) {
	c := newCompany(t)
	wiki := newFakeUpstream(t, sequenceHandlers(respondWithJSON(http.StatusOK, `{"id":4611686018427387907}`), respondWithJSON(http.StatusNotFound, `{"error":"gone"}`)))
	c.connectHTTP("wiki", wiki, "")
	g := c.createGateway(c.allowAllTools(), "")
	response := g.callTool("wiki__read", wiki.formatRead()).requireField("result.structuredContent.body", `{"id":4611686018427387907}`)
	response.requireToolText(response.getField("result.structuredContent").Raw)
	g.callTool("wiki__read", wiki.formatRead()).requireField("result.isError", "true").requireField("result.structuredContent.status", "404")
}
