package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
)

// connectAuthenticatedMCPServer connects an MCP server that returns 401 unless the bearer token equals validToken.
func (c *company) connectAuthenticatedMCPServer(validToken *atomic.Value) (path, secretID string) {
	mcpServer := newFakeMCPServer(c.t, "get_note")
	authenticatingProxy := newFakeUpstream(c.t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != fmt.Sprint("Bearer ", validToken.Load()) {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		mcpServer.Config.Handler.ServeHTTP(w, r)
	})
	secretID = c.createSecret(validToken.Load().(string))
	return "/api/tool-connections/" + c.createConnection("notes", `"transport": "remote_http", "config": {"url": %q}, "credentialRefs":
		[{"name": "token", "secretId": %q, "placement": "header", "key": "Authorization", "prefix": "Bearer "}]`, authenticatingProxy.URL, secretID), secretID
}

func TestFailedReconnectRetainsValidCredential(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	var validToken atomic.Value
	validToken.Store("first-token")
	caller := c.createAgent()
	path, _ := c.connectAuthenticatedMCPServer(&validToken)

	c.requireNoChanges(func() {
		c.admin.post(path+"/reconnect", `{"credentialValues": {"token": "wrong-token"}}`).requireStatus(http.StatusBadGateway)
	})
	c.admin.get(path).requireField("healthStatus", "ok")
	c.admin.get(c.path+"/secrets").requireField("0.latestVersion", "1")
	caller.waitForResult(caller.invoke("notes.get_note", `{}`).requireAccepted("allow")).requireField("status", "succeeded")
}

func TestBearerPrefixIsNormalizedOnReconnectAndRotation(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	var validToken atomic.Value
	validToken.Store("first-token")
	caller := c.createAgent()
	path, secretID := c.connectAuthenticatedMCPServer(&validToken)

	validToken.Store("second-token")
	c.admin.post(path+"/reconnect", `{"credentialValues": {"token": "Bearer second-token"}}`).requireOK()
	validToken.Store("third-token")
	c.admin.post("/api/secrets/"+secretID+"/rotate", `{"value": "bearer  third-token\n"}`).requireOK()
	result := caller.waitForResult(caller.invoke("notes.get_note", `{"echo": "third-token"}`).requireAccepted("allow")).requireField("status", "succeeded")
	assert.NotContains(t, result.String(), "third-token")
}

const authenticatedStdioServerArg = "as-keyed-stdio-server"

// The authenticated stdio server exits unless TOKEN starts with "get". Its tool get_info returns its environment variables.
func init() {
	if len(os.Args) != 2 || os.Args[1] != authenticatedStdioServerArg {
		return
	}
	if !strings.HasPrefix(os.Getenv("TOKEN"), "get") {
		os.Exit(1)
	}
	serveAuthenticatedStdio()
	os.Exit(0)
}

func serveAuthenticatedStdio() {
	server := mcp.NewServer(&mcp.Implementation{Name: "keyed", Version: "1"}, nil)
	server.AddTool(&mcp.Tool{Name: "get_info", InputSchema: json.RawMessage(`{"type": "object"}`)},
		func(_ context.Context, request *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			if strings.Contains(string(request.Params.Arguments), "crash") {
				fmt.Fprintln(os.Stderr, "cannot handle", string(request.Params.Arguments))
				os.Exit(1)
			}
			text := os.ExpandEnv("information <$LOG_LEVEL> <$VERBOSITY> <$TOKEN> <$DB_PW>")
			return newTextResult(text), nil
		})
	_ = server.Run(context.Background(), &mcp.StdioTransport{}) // returns when Toolgate closes stdin
}

func (c *company) approveAuthenticatedStdioServer() {
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "keyed", "name": "Keyed", "command": %q, "args": [%q],
		"envKeys": ["LOG_LEVEL", "VERBOSITY", "TOKEN", "DB_PW"]}`, testBinaryPath, authenticatedStdioServerArg)
}

func TestNonSecretSettingsAreNotRedactedFromResults(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	caller := c.createAgent()
	c.approveAuthenticatedStdioServer()
	assert.Contains(t, c.getPage("/runtimes"), `name="configValues.env[VERBOSITY]"`)
	c.admin.submitForm("/apps/connect?company="+c.id, "galleryKey", "stdio", "name", "keyed", "configValues[templateId]", "keyed",
		"credentialValues[env.LOG_LEVEL]:secret", "info", "configValues.env[LOG_LEVEL]", "", "configValues.env[VERBOSITY]", "loud",
		"credentialValues[env.TOKEN]:secret", "get", "credentialValues[env.DB_PW]:secret", "debug").requireSubmitted()
	connection := c.admin.get(c.toolsPath+"/connections").selectField(`connections.#(name=="keyed")`).requireField("config.env", `{"VERBOSITY":"loud"}`)
	path := "/api/tool-connections/" + connection.requireString("id")
	c.admin.patch(path, `{"status": "active", "enabled": true}`).requireOK()
	c.admin.get(path+"/catalog").requireField("catalog.#.name", `["get_info"]`)

	const expected = "information <info> <loud> <[REDACTED]> <[REDACTED]>"
	assert.Equal(t, expected, caller.invokeForText("keyed.get_info"))
	c.admin.post("/api/secrets/"+connection.requireString(`credentialRefs.#(key=="TOKEN").secretId`)+"/rotate", `{"value": "get-second-token\n"}`).requireOK()
	assert.Equal(t, expected, caller.invokeForText("keyed.get_info"), "the process must not get the newline")
	c.admin.post(path+"/reconnect", `{"credentialValues": {"env.TOKEN": "wrong-token"}}`).requireStatus(http.StatusBadGateway)
	assert.Equal(t, expected, caller.invokeForText("keyed.get_info"), "a failed reconnect must retain the valid value")
}

func TestStdioCrashOutputOmitsArguments(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	c.approveAuthenticatedStdioServer()
	c.createConnection("keyed", `"transport": "local_stdio", "config": {"templateId": "keyed"},
		"credentialSecretRefs": [{"secretId": %q, "configPath": "env.TOKEN"}]`, c.createSecret("get-first-token"))
	c.createAgent().invokeAndWait("keyed.get_info", `{"crash": "zebrafish"}`).requireField("status", "failed")
	var slots string
	waitUntil(t, "the slot reported the exit", func() bool {
		slots = c.admin.get(c.toolsPath + "/runtime-slots").requireOK().String()
		return strings.Contains(slots, "exit status 1")
	})
	assert.NotContains(t, slots, canaryPrefix)
}

func TestReconnectValidatesCredentialsOnPinnedWorker(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	c := cluster.startNode(t, "serve").createCompany(t)
	cluster.startNode(t, "worker", "--task-queue", "files")
	c.allowAllTools()
	c.approveAuthenticatedStdioServer()
	path := "/api/tool-connections/" + c.createConnection("keyed", `"transport": "local_stdio", "config": {"templateId": "keyed", "taskQueue": "files"},
		"credentialSecretRefs": [{"secretId": %q, "configPath": "env.TOKEN"}]`, c.createSecret("get-first-token"))

	c.admin.post(path+"/reconnect", `{"credentialValues": {"env.TOKEN": "wrong-token"}}`).requireStatus(http.StatusBadGateway)
	assert.Contains(t, c.createAgent().invokeForText("keyed.get_info"), "<[REDACTED]>")
	c.admin.post(path+"/reconnect", `{"credentialValues": {"env.TOKEN": "get-second-token"}}`).requireOK()
	c.admin.get(c.path+"/secrets").requireField("0.latestVersion", "2")
}
