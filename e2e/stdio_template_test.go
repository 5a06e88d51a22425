package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/configuration/catalog"
)

func TestSandboxOffIsRestrictedAuditedAndShown(t *testing.T) {
	c := newCompany(t)
	templatesPath := c.toolsPath + "/stdio-templates"
	c.createUser("owner").post(templatesPath, `{"templateId": "open", "name": "Open", "command": "cat", "sandbox": "off"}`).requireStatus(http.StatusForbidden)
	c.approveProbeServer("open", nil, `, "sandbox": "off"`).requireStatus(http.StatusCreated).requireField("sandbox", "off").requireField("grants", "")
	c.approveProbeServer("confined", nil, "").requireStatus(http.StatusCreated)
	c.queryAudit(c.admin, "search=sandbox_disabled").requireField("events.#", "1").requireField("events.0.details.templateId", "open")
	unsandboxedID, sandboxedID := c.connectTemplate("open"), c.connectTemplate("confined")
	c.allowAllTools()
	assert.Equal(t, "1 bytes", c.createAgent().runProbe("open", "read", writeTempFile(t, "file", "x")))

	viewer := c.createUser("viewer")
	viewer.get("/api/tool-connections/"+unsandboxedID).requireField("sandbox", "off")
	viewer.get("/api/tool-connections/"+sandboxedID).requireField("sandbox", "on")
	for _, page := range []string{"/apps", "/apps/" + unsandboxedID, "/runtimes"} {
		assert.Contains(t, c.getPage(page), "Sandbox off", page)
	}
	assert.NotContains(t, c.admin.get("/apps/"+sandboxedID).requireOK().String(), "Sandbox off")
	c.newCLI().run(0, "status").requireOutput("local_stdio (sandbox off)")
	c.admin.delete(templatesPath+"/open").requireError(http.StatusConflict, "stdio_template_in_use")
}

func TestMemoryServerStoresGraphInWritableGrant(t *testing.T) {
	c := newCompany(t)
	dir := createResolvedTempDir(t)
	graphPath := filepath.Join(dir, "graph.jsonl")
	config := writeTempFile(t, "mcp.json", fmt.Sprintf(`{"mcpServers": {"memory": {"command": "node", "args": [%q], "env": {"MEMORY_FILE_PATH": %q}}}}`,
		getNpmServerScript(t, "memory"), graphPath))
	c.newCLI().run(0, "connect", config, "--allow-commands", "--writable", dir, "--no-network").requireOutput("Read and write   "+dir, "Network          off")
	invokeResponse := c.createAgent().invoke("memory.create_entities", `{"entities": [{"name": "stored-entity", "entityType": "test", "observations": []}]}`)
	_, requestID := invokeResponse.requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	waitUntil(t, "the graph was written", func() bool { graph, _ := os.ReadFile(graphPath); return len(graph) > 0 })
}

func TestCLIConnectResolvesRelativePathsAndUpdatesCommand(t *testing.T) {
	c := newCompany(t)
	projectDir, cli, templatesPath := createResolvedTempDir(t), c.newCLI(), c.toolsPath+"/stdio-templates"
	for _, name := range []string{".cursor", "all", "public"} {
		require.NoError(t, errors.Join(os.Mkdir(filepath.Join(projectDir, name), 0o700), os.WriteFile(filepath.Join(projectDir, name, "note"), []byte(name), 0o600)))
	}
	require.NoError(t, os.Symlink(getNpmServerScript(t, "filesystem"), filepath.Join(projectDir, "server.js")))
	configPath := filepath.Join(projectDir, ".cursor/mcp.json")
	writeConfig := func(entry string) {
		require.NoError(t, os.WriteFile(configPath, []byte(`{"mcpServers": {"files": {`+entry+`}}}`), 0o600))
	}
	readNote := func(exitCode int, dir string) *cliProcess {
		return cli.run(exitCode, "call", "files.read_text_file", "path="+filepath.Join(projectDir, dir, "note"))
	}

	writeConfig(`"command": "nodde", "args": ["server.js", "./all"]`)
	cli.run(1, "connect", configPath, "--allow-commands").requireOutput("executable file not found")
	c.admin.get(templatesPath).requireField("templates.#", "0")

	writeConfig(fmt.Sprintf(`"command": "sh", "args": ["-c", "cat %s"]`, configPath))
	cli.run(1, "connect", configPath, "--allow-commands").requireOutput("may need a sandbox grant")

	writeConfig(`"command": "node", "args": ["server.js", "./all"]`)
	cli.run(0, "connect", configPath, "--allow-commands").requireOutput(filepath.Join(projectDir, "all"))
	c.admin.get(templatesPath).requireField("templates.0.cwd", projectDir)
	readNote(0, "all")
	cli.run(0, "connect", configPath).requireOutput("is connected already")

	writeConfig(`"command": "node", "args": ["${workspaceFolder}/server.js", "."], "cwd": "public"`)
	cli.run(1, "connect", configPath).requireOutput("differs from the approved template in: args, cwd", "--allow-commands")
	cli.run(0, "connect", configPath, "--allow-commands").requireOutput("Updated the command of files")
	readNote(0, "public")
	readNote(6, "all")

	writeConfig(`"command": "node", "args": ["server.js"], "cwd": "missing"`)
	cli.run(1, "connect", configPath, "--allow-commands").requireOutput("is not a directory")
	c.admin.get(templatesPath).requireField("templates.0.cwd", filepath.Join(projectDir, "public"))
	readNote(0, "public")

	c.createConnection("other", `"transport": "local_stdio", "config": {"templateId": "files"}`)
	cli.run(1, "connect", configPath, "--allow-commands").requireOutput("the connection other uses it")
}

func TestConsoleRestartReportsFailedStart(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s").connect("", "")
	c.allowAllTools()
	c.createAgent().invokeForText("s.get_pid")
	restartPath := "/runtimes/slots/" + s.getSlot().requireString("id") + "/restart"
	s.setFlag("fail_start")
	assert.Contains(t, c.admin.submitForm(restartPath).requireStatus(http.StatusBadGateway).String(), "cannot open the database")
	s.clearFlag("fail_start")
	c.admin.submitForm(restartPath).requireSubmitted()
}

func TestCatalogRefreshWaitsForSlowFirstStart(t *testing.T) {
	c := newCompany(t)
	s := c.approveFaultyStdioServer("s", "delay_start")
	timer := time.AfterFunc(catalog.ProbeTimeout+2*time.Second, func() { _ = os.Remove(filepath.Join(s.dir, "delay_start")) })
	defer timer.Stop()
	c.connectApp(`{"galleryKey": "stdio", "configValues": {"templateId": "s"}}`).requireStatus(http.StatusCreated)
	assert.Equal(t, 1, s.countEvents("start"))
}
