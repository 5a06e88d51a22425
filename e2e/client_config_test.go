package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/management/mcpconfig"
)

func TestEveryClientSnippetCanBeImported(t *testing.T) {
	c := newCompany(t)
	g := c.createGateway(c.allowAllTools(), "")
	token := c.postGatewayToken(g.id, "").requireStatus(http.StatusCreated)
	snippets := token.getField("clientSnippets").Array()
	require.Len(t, snippets, len(gateway.ListSnippetClients()))
	for _, snippet := range snippets {
		for _, text := range []string{snippet.Get("text").String(), snippet.Get("config").Raw} {
			c.admin.post(c.toolsPath+"/mcp/import-json", `{"mcpJson": %q}`, text).requireField("drafts.#.config.url", `["`+g.URL+g.path+`"]`).
				requireField("drafts.0.warnings", "[]")
			servers, err := mcpconfig.Parse([]byte(text), nil)
			require.NoError(t, err)
			assert.Equal(t, []mcpconfig.Credential{{Key: mcpconfig.BearerKey, Value: token.requireString("token")}}, servers[0].Credentials, text)
		}
	}
}

func TestClientConfigIsConnectedWithVariablesAndToolFilter(t *testing.T) {
	c := newCompany(t)
	mcpServer := newFakeMCPServer(t, "get_order", "get_payroll", "get_stock")
	const token = "shop-token-4712"
	u := newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodGet: // a status page, which resembles an HTTP API
			respondWithJSON(http.StatusOK, `{"status":"ok"}`)(w, r)
		case r.Header.Get("Authorization") != "Bearer "+token:
			w.WriteHeader(http.StatusUnauthorized)
		default:
			mcpServer.Config.Handler.ServeHTTP(w, r)
		}
	})
	cli, url := c.newCLI().withEnv("SHOP_TOKEN="+token), u.URL+"/rpc"
	const codexFile = "[mcp_servers.%s]\nurl = %q\nbearer_token_env_var = \"SHOP_TOKEN\"\ndisabled_tools = [%s]\n[mcp_servers.off]\ncommand = \"x\"\nenabled = false\n"
	connectFile := func(name, format string, args ...any) apiResponse {
		return cli.run(0, "connect", writeTempFile(t, name, fmt.Sprintf(format, args...)), "--json").parseJSON().requireField("connections.#.transport", `["remote_http"]`)
	}

	connectFile("config.toml", codexFile, "codex", url, `"get_payroll"`).requireField("connections.0.tools.#.name", `["get_order","get_stock"]`)
	connectFile("config.toml", codexFile, "codex", url, `"get_payroll", "get_stock"`).requireField("connections.0.tools.#.name", `["get_order"]`)
	connectFile("config.toml", codexFile, "codex", url, `"get_stock"`).requireField("connections.0.tools.#.name", `["get_order"]`) // restores no tool
	geminiID := connectFile("settings.json", `{"mcpServers": {"gemini": {"url": %q, "headers": {"Authorization": "Bearer $SHOP_TOKEN"}}}}`, url).requireString("connections.0.id")
	connectFile("opencode.json", `{"mcp": {"open": {"type": "remote", "url": %q, "headers": {"Authorization": "Bearer {file:%s}"}}}, "tools": {"open*": false, "open_get_stock": true}}`,
		url, writeTempFile(t, "token", token+"\n")).requireField("connections.0.tools.#.name", `["get_stock"]`)

	file := fmt.Sprintf(codexFile, "pasted", url, `"get_order"`)
	c.admin.post(c.toolsPath+"/mcp/import-json", `{"mcpJson": %q}`, file).requireField("drafts.1.config.excludeTools", `["get_order"]`)
	assert.Contains(t, c.admin.submitForm("/apps/import?company="+c.id, "mcpJson", file).requireOK().String(), `name="_pasted/SHOP_TOKEN"`)
	c.admin.submitForm("/apps/import?company="+c.id, "mcpJson", file, "_server", "pasted", "_pasted/SHOP_TOKEN", token).requireOK()
	pastedID := c.admin.get(c.toolsPath + "/connections").requireString(`connections.#(name=="pasted").id`)
	assert.ElementsMatch(t, []string{"get_payroll", "get_stock"}, c.admin.get("/api/tool-connections/"+pastedID+"/catalog").getStrings(`catalog.#(entryKind=="tool")#.name`))

	c.admin.patch("/api/tool-connections/"+geminiID, `{"config": {"url": %q, "includeTools": ["*_order"]}}`, url).requireOK()
	g := c.createGateway(c.allowAllTools(), "")
	assert.Equal(t, []string{"codex__get_order", "gemini__get_order", "open__get_stock"}, g.listToolNames())
	assert.True(t, g.callTool("gemini__get_payroll", `{}`).getField("error").Exists())
	g.callTool("codex__get_order", `{}`).requireToolText(`{}`)
	assert.Equal(t, []string{"get_order {}"}, mcpServer.listCalls())

	sseServer := newFakeUpstream(t, mcp.NewSSEHandler(func(*http.Request) *mcp.Server { return mcpServer.sdk }, nil).ServeHTTP)
	connectFile(".mcp.json", `{"mcpServers": {"old": {"type": "sse", "url": "%s/events"}}}`, sseServer.URL).requireField("connections.0.tools.#", "3")
}
