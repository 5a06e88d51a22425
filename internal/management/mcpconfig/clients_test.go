package mcpconfig

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/connectors"
)

func parseSingleServer(t *testing.T, path, file string) Server {
	t.Helper()
	servers, err := ParseFile(path, []byte(file), func(name string) (string, bool) { return "abc", name == "TOKEN" || name == "file:key.txt" })
	require.NoError(t, err, file)
	require.Len(t, servers, 1, file)
	return servers[0]
}

func TestParseReadsCommandOfEachClient(t *testing.T) {
	for _, file := range []string{
		"# comment\r\nmodel = 'x'\r\n[mcp_servers.a]\r\ncommand = 'run'\r\nargs = ['-p', 80]\r\nenv_vars = ['TOKEN', {name = 'UNSET'}]\r\n[mcp_servers.a.tools.x]\r\n",
		`{"context_servers": {"a": {"source": "custom", "command": "run", "args": ["-p", "80"], "env": {"TOKEN": "abc"}}}}`,
		`{"context_servers": {"a": {"command": {"path": "run", "args": ["-p", "80"], "env": {"TOKEN": "abc"}}, "settings": {}}}}`,
		`{"mcp": {"a": {"type": "local", "command": ["run", "-p", "80"], "environment": {"TOKEN": "{env:TOKEN}"}}}}`,
		"```toml\r[mcp_servers.a]\rcommand = ' run '\rargs = ['-p', '80']\renv.TOKEN = 'abc'\r```\r",
		"claude mcp add -s user --env=TOKEN=$TOKEN a \\\n -- 'run' -p \"80\"\n",
	} {
		s := parseSingleServer(t, "", file)
		s.Warnings = nil
		assert.Equal(t, Server{Name: "a", Transport: TransportLocal, Command: "run", Args: []string{"-p", "80"}, Credentials: []Credential{{"env.TOKEN", "abc"}}}, s, file)
	}
}

func TestParseExpandsVariablesAsEachClientDoes(t *testing.T) {
	formatFile := func(key, value string) string {
		return `{"` + key + `": {"a": {"url": "https://a.example.com", "headers": {"Authorization": "Bearer ` + value + `"}}}}`
	}
	for _, test := range []struct {
		path, file, expected string
		unresolved           []string
	}{
		{"/p/.gemini/settings.json", formatFile("mcpServers", "$TOKEN-${TOKEN}"), "abc-abc", nil},
		{"/p/.gemini/settings.json", formatFile("mcpServers", "pa$word"), "pa$word", nil},
		{"/p/.gemini/settings.json", formatFile("mcpServers", "$UNSET"), "$UNSET", []string{"$UNSET"}},
		{"", formatFile("mcpServers", "$TOKEN"), "abc", nil},
		{"", formatFile("mcpServers", "pa$TOKEN"), "pa$TOKEN", nil},
		{"/p/.mcp.json", formatFile("mcpServers", "$TOKEN"), "$TOKEN", nil},
		{"", formatFile("mcp", "{env:TOKEN}{file:key.txt}${TOKEN}"), "abcabc${TOKEN}", nil},
		{"", formatFile("mcp", "{env:UNSET}"), "{env:UNSET}", []string{"{env:UNSET}"}},
		{"", formatFile("context_servers", "${TOKEN}"), "${TOKEN}", nil},
		{"", "[mcp_servers.a]\nurl = 'https://a.example.com'\nbearer_token_env_var = 'TOKEN'\nenv_http_headers = {X-Team = 'UNSET'}", "abc", nil},
		{"", "[mcp_servers.a]\nurl = 'https://a.example.com'\nbearer_token_env_var = 'UNSET'", "${UNSET}", []string{"${UNSET}"}},
	} {
		s := parseSingleServer(t, test.path, test.file)
		assert.Equal(t, []Credential{{BearerKey, test.expected}}, s.Credentials, test)
		assert.Equal(t, test.unresolved, s.Unresolved, test)
		for _, placeholder := range s.Unresolved {
			assert.Equal(t, "UNSET", GetPlaceholderName(placeholder))
		}
	}
}

func TestParseRetainsDisabledServersAndTools(t *testing.T) {
	const url = `"url": "https://a.example.com"`
	for _, file := range []string{
		"[mcp_servers.a]\nurl = 'https://a.example.com'\nenabled = false",
		`{"mcp": {"a": {` + url + `, "enabled": false}}}`,
		`{"mcpServers": {"a": {` + url + `}}, "mcp": {"excluded": ["a"]}}`,
		`{"mcpServers": {"a": {` + url + `}}, "mcp": {"allowed": ["b"]}}`,
		`{"projects": {"/x": {"mcpServers": {"a": {` + url + `}}, "disabledMcpServers": ["a"]}}}`,
	} {
		assert.True(t, parseSingleServer(t, "", file).Disabled, file)
	}
	for _, file := range []string{
		"[mcp_servers.a]\nurl = 'https://a.example.com'\nenabled_tools = ['get', 'pay.all']\ndisabled_tools = ['pay.all']",
		`{"mcpServers": {"a": {` + url + `, "excludeTools": ["pay.all"]}}}`,
		`{"mcpServers": {"a": {` + url + `, "includeTools": ["get(id)"]}}}`,
		`{"mcpServers": {"a": {` + url + `, "disabledTools": ["pay.all"]}}}`,
		`{"mcpServers": {"a": {` + url + `}}, "tools": {"exclude": ["a__pay.all", "b__get"]}}`,
		`{"mcpServers": {"a": {"command": "npx", "args": ["mcp-remote", "https://a.example.com", "--ignore-tool", "pay*"]}}}`,
		`{"mcp": {"a": {` + url + `}}, "tools": {"a_pay_all": false, "b_get": false, "get": false}}`,
		`{"mcp": {"a": {` + url + `}}, "permission": {"a*": "deny", "a_get": "ask", "bash": {"*": "deny"}}}`,
		`{"mcp": {"a": {` + url + `}}, "tools": {"*_pay*": false}}`,
		`{"mcp": {"a": {"command": ["npx", "mcp-remote", "https://a.example.com", "--ignore-tool", "pay*"]}}, "permission": "allow"}`,
		`{"context_servers": {"a": {` + url + `}}, "agent": {"profiles": {"write": {"context_servers": {"a": {"tools": {"pay.all": false}}}}}}}`,
	} {
		filter := parseSingleServer(t, "", file).ToolFilter
		assert.True(t, filter.Allows("get"), file)
		assert.False(t, filter.Allows("pay.all"), file)
	}
	s := parseSingleServer(t, "", `{"mcpServers": {"a": {`+url+`, "includeTools": []}}}`)
	assert.Equal(t, connectors.ToolFilter{IncludeTools: []string{}}, s.ToolFilter)
	_, config := s.SplitValues()
	assert.Equal(t, "[]", string(config["includeTools"]))
}

func TestParseErrorsOmitTOMLContent(t *testing.T) {
	for file, expected := range map[string]string{
		"[mcp_servers.a]\nurl = hunter2":   "line 2, column 7: not valid TOML",
		"model = 'hunter2'":                "no servers",
		"claude mcp add a -H 'X: hunter2":  "every quote closed",
		"claude mcp add --key=hunter2 a b": "an option other than",
	} {
		_, err := Parse([]byte(file), nil)
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
