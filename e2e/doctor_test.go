package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/embedded/postgres"
)

func TestVersionCommandMatchesFlag(t *testing.T) {
	t.Parallel()
	cli := cliRunner{t: t}
	assert.Equal(t, cli.run(0, "--version").String(), cli.run(0, "version").requireOutput("toolgate version ").String())
}

func TestDoctorChecksInstanceAndClients(t *testing.T) {
	c := newCompany(t)
	g := c.createGateway(c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "doctor", "name": "Doctor"}`), "")
	var requestCount atomic.Int32
	otherInstance := newFakeUpstream(t, func(http.ResponseWriter, *http.Request) { requestCount.Add(1) })
	home := t.TempDir()
	postgresDir, _, err := postgres.FindPrograms(t.Context(), c.server.DataDir) // it may be in the real HOME
	require.NoError(t, err)
	cli := c.newCLI().withEnv("TOOLGATE_POSTGRES_BIN="+postgresDir, "HOME="+home, "XDG_CONFIG_HOME="+home, "CODEX_HOME="+home, "CLAUDE_CONFIG_DIR="+home, "GATEWAY_TOKEN="+g.Key)
	formatEntry := func(origin, token string) string {
		return fmt.Sprintf(`{"url": %q, "headers": {"Authorization": "Bearer %s"}}`, origin+g.path, token)
	}
	writeFile := func(name, text string) {
		require.NoError(t, os.WriteFile(filepath.Join(home, name), []byte(text), 0o600))
	}

	writeFile("config.toml", "model = \"example\"\n")
	writeFile(".claude.json", fmt.Sprintf(`{"mcpServers": {"valid": %s, "other": %s, "direct": {"command": "notes", "env": {"KEY": "upstream-secret"}}}}`,
		formatEntry(c.admin.URL, "${GATEWAY_TOKEN}"), formatEntry(otherInstance.URL, "${GATEWAY_TOKEN}")))
	var report string
	waitUntil(t, "doctor exits with 0", func() bool { // the instance's health check can time out under load
		output, err := cli.newCommand([]string{"doctor", "--json"}).Output()
		report = string(output)
		return err == nil
	})
	assert.True(t, gjson.Get(report, "ok").Bool())
	for _, check := range []string{"instance", "key", "public-url", "postgresql", "disk", "sandbox", "client"} {
		assert.Contains(t, gjson.Get(report, "checks.#.check").Value(), check)
	}
	for _, message := range []string{"valid reaches its gateway", "other names another instance", "bypass the gateway: direct"} {
		assert.Contains(t, report, message)
	}
	assert.NotContains(t, report, g.Key)
	assert.NotContains(t, report, "upstream-secret")
	assert.Zero(t, requestCount.Load(), "a token is sent only to the selected instance")

	writeFile("config.toml", "[mcp_servers.notes\n")
	writeFile(".claude.json", fmt.Sprintf(`{"mcpServers": {"stale": %s}}`, formatEntry(c.admin.URL, "stale-token")))
	cli.withEnv("TOOLGATE_KEY=wrong-key").run(1, "doctor").requireNoOutput("stale-token", "wrong-key").
		requireOutput("stale has a token that is invalid", "toolgate gateways token", "correct the file", "toolgate login")

	cli.withEnv("TOOLGATE_DATA="+filepath.Join(home, "missing", "data"), "TOOLGATE_POSTGRES_BIN="+home).run(1, "doctor", "--url", otherInstance.URL).
		requireOutput("no instance responds", "toolgate service install", "none was found", "set TOOLGATE_POSTGRES_BIN")
	assert.NoDirExists(t, filepath.Join(home, "missing"))
}

func TestDoctorChecksHookSettings(t *testing.T) {
	c := newCompany(t)
	home, agentKey := t.TempDir(), c.createAgent().Key
	cli := c.newCLI().withEnv("HOME="+home, "CODEX_HOME=", "CLAUDE_CONFIG_DIR=")
	writeFile := func(name, text string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(home, name)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(home, name), []byte(text), 0o600))
	}
	formatHandler := func(client, keyFile string, timeout int) string {
		return fmt.Sprintf(`{"command": "toolgate hook --client %s --url %s --key-file ~/%s --timeout 600", "timeout": %d}`, client, c.admin.URL, keyFile, timeout)
	}
	writeFile("agent.key", agentKey)
	writeFile("stale.key", "stale-key")
	writeFile(".claude/settings.json", `{"hooks": {"PreToolUse": [{"hooks": [`+formatHandler("claude-code", "agent.key", 600)+`]}]}}`)
	writeFile(".claude/settings.local.json", `{"disableAllHooks": true, "hooks": {"PreToolUse": [{"hooks": [`+formatHandler("claude-code", "agent.key", 600)+`]}]}}`)
	writeFile(".codex/hooks.json", `{"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [`+formatHandler("codex", "agent.key", 600)+`]}]}}`)
	writeFile(".gemini/settings.json", `{"hooks": {"BeforeTool": [{"hooks": [`+formatHandler("gemini-cli", "agent.key", 600)+`]}]}}`)
	writeFile(".cursor/hooks.json", `{"hooks": {"preToolUse": [`+formatHandler("cursor", "stale.key", 600)+`]}}`)
	cli.run(1, "doctor").requireNoOutput(agentKey, "stale-key").requireOutput(
		".claude/settings.json: the hook runs before every tool", "settings.local.json: the hook is turned off",
		".codex/hooks.json: the hook is not configured for PreToolUse without a matcher",
		"the client runs the tool after 600ms", ".cursor/hooks.json: the hook has no valid agent key")
}

func TestDoctorReportsDiskAndPublicURLFailures(t *testing.T) {
	t.Parallel()
	otherService := newFakeUpstream(t, http.NotFound)
	for health, expectedMessage := range map[string]string{
		`{"status": "ok", "warnings": [{"code": "disk_space_low"}]}`: "disk is nearly full",
		`{"status": "error", "code": "disk_full"}`:                   "disk is full",
	} {
		routes := http.NewServeMux()
		routes.Handle("/api/health", respondWithJSON(http.StatusOK, health))
		routes.Handle("/.well-known/", respondWithJSON(http.StatusOK, fmt.Sprintf(`{"issuer": %q}`, otherService.URL)))
		cliRunner{t: t}.withEnv("HOME="+t.TempDir(), "TOOLGATE_KEY=test").run(1, "doctor", "--url", newFakeUpstream(t, routes.ServeHTTP).URL).
			requireOutput(expectedMessage, "free space on", otherService.URL+" does not reach the instance", "set TOOLGATE_PUBLIC_URL")
	}
}
