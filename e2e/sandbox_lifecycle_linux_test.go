package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHomeDirectoriesOfRemovedCallersAreDeleted(t *testing.T) {
	c := newCompany(t)
	c.approveProbeServer("probe", nil, "").requireField("status", "active")
	c.connectTemplate("probe")
	activeToken := c.createGateway(c.allowAllTools(), "")
	revokedToken, activeAgent, terminatedAgent := c.createGatewayToken(activeToken, ""), c.createAgent(), c.createAgent()
	getTokenHome := func(g mcpClient) string {
		return g.callTool("probe__probe", `{"operation": "expand", "target": "$HOME"}`).requireString("result.content.0.text")
	}
	retainedHomes := []string{getTokenHome(activeToken), activeAgent.runProbe("probe", "expand", "$HOME")}
	removedHomes := []string{getTokenHome(revokedToken), terminatedAgent.runProbe("probe", "expand", "$HOME")}
	require.DirExists(t, removedHomes[0])
	for _, slotID := range c.listCallSlots().getStrings("#.id") {
		c.admin.post(c.toolsPath+"/runtime-slots/"+slotID+"/stop", `{}`)
	}

	c.revokeGatewayToken(revokedToken)
	c.admin.patch("/api/agents/"+terminatedAgent.id, `{"status": "terminated"}`).requireOK()
	for _, home := range removedHomes {
		waitUntil(t, home+" was deleted", func() bool { _, err := os.Stat(home); return os.IsNotExist(err) })
	}
	for _, home := range append(retainedHomes, filepath.Join(filepath.Dir(retainedHomes[0]), "discovery")) {
		assert.DirExists(t, home)
	}
}

func TestCLIConnectReenablesSandboxForChangedCommand(t *testing.T) {
	c := newCompany(t)
	cli, templatesPath, configPath := c.newCLI(), c.toolsPath+"/stdio-templates", filepath.Join(t.TempDir(), "mcp.json")
	writeConfig := func(args string) {
		config := fmt.Sprintf(`{"mcpServers": {"probe": {"command": %q, "args": [%q %s]}}}`, testBinaryPath, probeServerArg, args)
		require.NoError(t, os.WriteFile(configPath, []byte(config), 0o600))
	}
	writeConfig("")
	cli.run(0, "connect", configPath, "--allow-commands", "--no-sandbox")
	cli.run(0, "connect", configPath, "--allow-commands").requireOutput("is connected already")
	c.admin.get(templatesPath).requireField("templates.0.sandbox", "off")

	writeConfig(`, "/missing/data", "--api-key=/Zq8canaryK3v9Xw2Lm5"`)
	cli.run(0, "connect", configPath, "--allow-commands").requireOutput("in: args, sandbox", "Not granted      /missing/data (protected, or missing")
	c.admin.get(templatesPath).requireField("templates.0.sandbox", "{}")
}
