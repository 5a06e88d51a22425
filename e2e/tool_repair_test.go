package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

func TestInvalidToolDefinitionsDoNotBreakStrictClients(t *testing.T) {
	c := newCompany(t)
	formatOutput := func(property string) string {
		return `"outputSchema":{"type":"object","properties":{"a":` + property + `}}`
	}
	formatNested := func(depth int) string {
		return `"_meta":{"a":` + strings.Repeat("[", depth) + strings.Repeat("]", depth) + `}`
	}
	membersByTool := map[string]string{
		"booleans": `"inputSchema":{"type":"object","properties":{"id":true,"never":false}},` + formatOutput("true"),
		"nulls": `"inputSchema":{"type":"object","properties":null,"required":null},"outputSchema":{"type":"object","properties":null,"required":null},` +
			`"annotations":null,"icons":null,"_meta":null,"title":null,"description":null`,
		"mistyped": `"inputSchema":{"$schema":4,"type":"object","properties":{"id":"integer","b":{"type":"int","required":true}},"required":["id",7]},"outputSchema":[],"_meta":[],` +
			`"annotations":{"title":1,"readOnlyHint":null,"openWorldHint":"yes"},"icons":[null,{},{"src":"https://a.example.com/a.png","sizes":"48x48","theme":"auto","mimeType":0}]`,
		"type_list":   `"inputSchema":{"type":["object","null"]},"outputSchema":{"type":["object","null"]}`,
		"string_root": `"inputSchema":{"type":"string"},"outputSchema":null`,
		"huge_number": `"inputSchema":{"type":"object","properties":{"id":{"maximum":1e400}}}`,
		"header":      `"inputSchema":{"type":"object","properties":{"b":{"type":"object","x-mcp-header":"B"}}}`,
		"union": `"inputSchema":{"type":"object","$defs":{"byId":{"properties":{"id":{"type":"integer"}},"required":["id"]}},` +
			`"anyOf":[{"$ref":"#/$defs/byId"},{"properties":{"name":{"type":"string"},"alias":{"$ref":"#/anyOf/1/properties/name"}},"required":["name"]}]}`,
		"dangling":  formatOutput(`{"$ref":"#/$defs/missing"}`),
		"ref_cycle": formatOutput(`{"$ref":"#/properties/a"}`),
		"pattern":   formatOutput(`{"type":"string","pattern":"(?i)^[\\w-.]\\_"}`),
		"nullable":  formatOutput(`{"nullable":true}`),
		"no_values": formatOutput(`{"enum":[]}`),
		"legacy_id": formatOutput(`{"id":"a"}`),
		"draft4":    `"outputSchema":{"$schema":"http://json-schema.org/draft-04/schema#","$id":"http://json-schema.org/draft-07/schema","type":"object"}`,
		"deep":      formatNested(150),
		"too_deep":  formatNested(250),
	}
	var definitions []string
	for name, members := range membersByTool {
		definitions = append(definitions, fmt.Sprintf(`{"name":%q,%s}`, name, members))
	}
	c.connectMCP("odd", newRawMCPUpstream(t, strings.Join(definitions, ","), func(http.ResponseWriter, *http.Request, string) string {
		return `{"content":[{"type":"text","text":"ok"}],"structuredContent":{}}`
	}))
	g, listedCount := c.createGateway(c.allowAllTools(), ""), len(membersByTool)-2

	for _, revision := range []string{"2025-11-25", statelessRevision} {
		list, err := g.connectSDKClient(revision, nil).ListTools(t.Context(), nil)
		if assert.NoError(t, err) {
			assert.Len(t, list.Tools, listedCount)
		}
	}
	script := newNodeCommand(t, "typescript_list_client.js", g.URL+g.path)
	var stderr strings.Builder
	script.Env, script.Stderr = append(script.Env, "GATEWAY_TOKEN="+g.Key), &stderr
	output, err := script.Output()
	require.NoError(t, err, stderr.String())
	lists := gjson.ParseBytes(output)
	assert.Equal(t, fmt.Sprintf("[%d,%[1]d,%[1]d]", listedCount), lists.Get("#.#").Raw)
	assert.JSONEq(t, `{"id":{},"never":{"not":{}}}`, lists.Get(`0.#(name=="odd__booleans").inputSchema.properties`).Raw)
	assert.True(t, lists.Get(`0.#(name=="odd__booleans").outputSchema`).Exists())
	union := lists.Get(`0.#(name=="odd__union").inputSchema`)
	assert.False(t, union.Get("anyOf").Exists())
	assert.Equal(t, `["id","name","alias"]`, union.Get("properties.@keys").Raw)
	assert.Equal(t, "#/$defs/root_anyOf/anyOf/1/properties/name", union.Get("properties.alias.$ref").String())
	assert.Contains(t, union.Get("description").String(), `["id"] or ["name"]`)
	assert.True(t, lists.Get(`2.#(name=="odd__union").inputSchema.anyOf`).Exists())
	g.callTool("odd__union", `{}`).requireRPCError("invalid_parameters")

	g.callTool("odd__deep", `{}`).requireToolText("ok")
	alert := c.admin.get(c.toolsPath + "/apps/attention").requireOK().getField(`apps.0.concerns.#(reason=="withheld_tools")`)
	assert.Equal(t, int64(2), alert.Get("count").Int())
	assert.Contains(t, alert.Get("message").String(), "deep: Its definition is nested deeper than 100 levels")
	assert.Contains(t, alert.Get("message").String(), "too_deep: Its definition is nested deeper than 200 levels")
}

func (server *fakeMCPServer) setToolWithSchema(name, description, inputSchema string) {
	server.setTool(&mcp.Tool{Name: name, Description: description, InputSchema: json.RawMessage(inputSchema)}, func(_ context.Context, arguments string) *mcp.CallToolResult {
		return newTextResult(arguments)
	})
}

func TestArgumentsAreRepairedBeforePolicy(t *testing.T) {
	c := newCompany(t)
	u := newFakeMCPServer(t)
	u.setToolWithSchema("get_rows", strings.Repeat("Long text. ", 300),
		`{"type":"object","properties":{"limit":{"type":"integer"},"filter":{"type":"object"},"note":{"type":"string"}}}`)
	connectionID := c.connectMCP("db", u.fakeUpstream)
	profileID, caller := c.allowAllTools(), c.createAgent()
	g := c.createGateway(profileID, `, "approvalWaitSeconds": 0`)
	c.createPolicy("block", `"conditions": {"arguments": {"fieldEquals": {"limit": 13}}}`)
	c.createPolicy("require_approval", `"conditions": {"arguments": {"fieldEquals": {"limit": 14}}}`)
	const originalArguments, repairedArguments = `{"limit":"4611686018427387907","filter":"{\"z\":1.50}","note":null}`, `{"limit":4611686018427387907,"filter":{"z":1.50}}`
	const changes = `[{"path":["filter"],"action":"parsed"},{"path":["limit"],"action":"parsed"},{"path":["note"],"action":"omitted"}]`

	result := g.callTool("db__get_rows", originalArguments).requireToolText(repairedArguments).requireField("result._meta.toolgate/repaired.changes", changes)
	assert.Contains(t, result.requireString("result.content.1.text"), `"limit" was a string`)
	g.callTool("db__get_rows", repairedArguments).requireToolText(repairedArguments).requireNoField("result._meta")
	g.callTool("db__get_rows", `{"limit":"13"}`).requireRPCError("deny_policy_block").requireField("error.data.repaired.changes.#", "1")
	g.callTool("db__get_rows", `{"filter":"{\"a\":1,\"a\":2}"}`).requireRPCError("invalid_parameters")

	invocationID, requestID := g.callTool("db__get_rows", `{"limit":"14"}`).requireField("result._meta.toolgate/repaired.changes.#", "1").requirePendingResult()
	duplicateID, _ := g.callTool("db__get_rows", `{"limit":14}`).requirePendingResult()
	assert.Equal(t, invocationID, duplicateID)
	assert.Contains(t, c.admin.get(c.toolsPath+"/action-requests").requireOK().String(), `\"limit\":14`, requestID)
	c.approveAndWaitForSuccess(requestID)
	g.waitForResult(invocationID).requireField("result._meta.toolgate/repaired.changes.#", "1")
	g.withStatelessRevision(tasksCapabilities).sendRPC("tasks/get", fmt.Sprintf(`"taskId": %q`, invocationID)).requireField("result.result._meta.toolgate/repaired.changes.#", "1")
	assert.Contains(t, c.queryAudit(c.admin, "invocationId="+invocationID).String(), `"argumentsRepaired":true`)
	assert.True(t, strings.HasPrefix(g.listTools().requireString("result.tools.0.description"), "A user may have to approve"))

	caller.waitForResult(caller.invoke("db.get_rows", originalArguments).requireField("repaired.changes", changes).requireAccepted("allow")).
		requireField("result.content.0.text", repairedArguments).requireField("repaired.changes", changes)
	c.openSession(caller, `{}`).callTool("db__get_rows", originalArguments).requireOK().requireField("repaired.changes", changes).requireField("result.content", repairedArguments)
	c.admin.post("/api/tool-connections/"+connectionID+"/test-calls", `{"agentId": %q, "toolName": "get_rows", "parameters": %s}`, caller.id, originalArguments).
		requireField("repaired.changes", changes).requireField("result.content", repairedArguments)
	c.admin.post(c.toolsPath+"/policy/test", `{"actor": {"actorType": "agent", "actorId": %q}, "request": {"toolName": "db.get_rows", "arguments": {"limit": "13"}}}`, caller.id).
		requireField("decision.reasonCode", "deny_policy_block").requireField("repaired.changes.#", "1")
	c.newCLI().run(0, "call", "db.get_rows", "limit=5").requireOutput(`"limit": 5`, "repaired the arguments")

	onDemand := c.createGateway(profileID, `, "onDemandToolsConfig": {"enabled": true}`)
	onDemand.callTool("search_tools", `{"limit":"1","query":null}`).requireField("result.structuredContent.total", "1").requireField("result._meta.toolgate/repaired.changes.#", "2")
	onDemand.callTool("run_tool", `{"tool":"db__get_rows","arguments":"{\"limit\":\"5\"}"}`).requireToolText(`{"limit":5}`).
		requireField("result._meta.toolgate/repaired.changes.#.path", `[["arguments"],["limit"]]`)
}

func TestEquivalentSchemaIsNotQuarantined(t *testing.T) {
	c := newCompany(t)
	u := newFakeMCPServer(t)
	const schema = `{"type":"object","required":[%s],"properties":{"a":{"enum":[%[1]s]},"b":{}}}`
	u.setToolWithSchema("get_row", "", fmt.Sprintf(schema, `"a","b"`))
	path := "/api/tool-connections/" + c.connectMCP("db", u.fakeUpstream)
	g, hashes := c.createGateway(c.allowAllTools(), ""), c.refreshCatalog(path).getField("catalog.0.[versionHash,schemaHash]").Raw

	for _, step := range []struct{ names, status string }{{`"b","a"`, "active"}, {`"a"`, "quarantined"}, {`"b","a"`, "active"}} {
		u.setToolWithSchema("get_row", "", fmt.Sprintf(schema, step.names))
		if refreshed := c.refreshCatalog(path).requireField("catalog.0.status", step.status); step.status == "active" {
			refreshed.requireField("catalog.0.[versionHash,schemaHash]", hashes)
			g.callTool("db__get_row", `{"a":"a","b":1}`).requireToolText(`{"a":"a","b":1}`)
		}
	}
}

func TestLongToolNamesAreShortened(t *testing.T) {
	c := newCompany(t)
	prefix := "get_" + strings.Repeat("x", 46)
	u, _, _ := c.connectFakeMCPServer("warehouse", prefix+"_a", prefix+"_b", "get_row")
	g := c.createGateway(c.allowAllTools(), "")
	callListedTools := func(maxLength int) []string {
		names, previousCount := g.listToolNames(), len(u.listCalls())
		for _, name := range names {
			assert.LessOrEqual(t, len(name), maxLength)
			g.callTool(name, `{}`).requireToolText(`{}`)
		}
		assert.ElementsMatch(t, []string{prefix + "_a {}", prefix + "_b {}", "get_row {}"}, u.listCalls()[previousCount:])
		return names
	}

	names := callListedTools(49)
	assert.Equal(t, "warehouse__get_row", names[0])
	assert.Regexp(t, `^warehouse__get_x+_[0-9a-f]{8}$`, names[1])
	g.callTool("warehouse__"+prefix+"_a", `{}`).requireToolText(`{}`)
	detail := c.admin.get("/api/tool-gateway/gateways/"+g.id+"?companyId="+c.id).requireField("maxToolNameLength", "49")
	assert.LessOrEqual(t, len("mcp__"+detail.requireString(`clientSnippets.#(client=="claude_code").config.mcpServers.@keys.0`)+"__"+names[1]), 64)

	c.newCLI().run(0, "gateways", "update", detail.requireString("name"), "--max-tool-name-length", "64").requireOutput("at most 64")
	assert.Contains(t, callListedTools(64), "warehouse__"+prefix+"_a")
	assert.Contains(t, c.exportManifest(), "maxToolNameLength: 64")
	c.patchGateway(g, `"maxToolNameLength": 24, "toolNaming": "upstream"`).requireOK()
	assert.Contains(t, callListedTools(24), "get_row")
	c.patchGateway(g, `"maxToolNameLength": 23`).requireStatus(http.StatusUnprocessableEntity)
}
