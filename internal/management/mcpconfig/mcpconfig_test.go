package mcpconfig

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parseEntry(t *testing.T, entry string, lookup LookupFunc) Server {
	t.Helper()
	servers, err := Parse([]byte(`{"mcpServers": {"a": `+entry+`}}`), lookup)
	require.NoError(t, err)
	require.Len(t, servers, 1)
	return servers[0]
}

func TestParseAcceptsEachClientFormat(t *testing.T) {
	const entry = `{"a": {"url": "https://a.example.com//mcp"}}`
	for _, file := range []string{
		`{"mcpServers": ` + entry + `}`,
		`{"inputs": [], "servers": ` + entry + `}`,
		`{"editor.tabSize": 2, "mcp": {"servers": ` + entry + `}}`,
		`{"mcpServers": {}, "projects": {"/x": {"mcpServers": ` + entry + `}, "/y": {"mcpServers": ` + entry + `}}}`,
		entry,
		`{"mcpServers": {"a": {"serverUrl": "https://a.example.com//mcp"}}}`,
		"\uFEFF// first\r\n{\"mcpServers\": /* [[ */ " + entry + ",\r\n} // last",
		"\xff\xfe" + strings.Join(strings.Split(entry, ""), "\x00") + "\x00",
	} {
		servers, err := Parse([]byte(file), nil)
		require.NoError(t, err, file)
		assert.Equal(t, []Server{{Name: "a", Transport: TransportRemote, URL: "https://a.example.com//mcp"}}, servers, file)
	}
}

func TestParseContinuesAfterInvalidEntry(t *testing.T) {
	servers, err := Parse([]byte(`{"mcpServers": {"a": {"command": "x", "args": "hunter2"}, "b": {}, "c": {"command": "x", "args": [80], "env": {"N": 1, "E": null}}},
		"servers": {"c": {"command": "y", "disabled": true}}}`), nil)
	require.NoError(t, err)
	require.Len(t, servers, 4)
	assert.Equal(t, []string{"It cannot be imported: args has the wrong type."}, servers[0].Warnings)
	assert.Empty(t, servers[1].Transport)
	assert.Equal(t, []string{"80"}, servers[2].Args)
	assert.Equal(t, []Credential{{"env.N", "1"}}, servers[2].Credentials)
	assert.Equal(t, []any{"c 2", true}, []any{servers[3].Name, servers[3].Disabled})
}

func TestParseExpandsPlaceholders(t *testing.T) {
	const entry = `{"url": "${BASE:-https://a.example.com}/mcp", "headers": {"authorization": "Bearer ${env:TOKEN}", "X-Team": "${input:team-id}"}}`
	s := parseEntry(t, entry, func(name string) (string, bool) { return "abc", name == "TOKEN" })
	assert.Equal(t, "https://a.example.com/mcp", s.URL)
	assert.Equal(t, []Credential{{"headers.X-Team", "${input:team-id}"}, {BearerKey, "abc"}}, s.Credentials)
	assert.Equal(t, []string{"${input:team-id}"}, s.Unresolved)
	assert.Equal(t, []string{"${env:TOKEN}", "${input:team-id}"}, parseEntry(t, entry, nil).Unresolved)
}

func TestParseUnwrapsMCPRemote(t *testing.T) {
	s := parseEntry(t, `{"command": "npx", "args": ["-y", "mcp-remote@latest", "https://a.example.com/mcp", "--header", "Authorization:${AUTH}"], "env": {"AUTH": "Bearer abc"}}`, nil)
	assert.Equal(t, Server{Name: "a", Transport: TransportRemote, URL: "https://a.example.com/mcp", Credentials: []Credential{{BearerKey, "abc"}}}, s)
}

func TestSplitURL(t *testing.T) {
	strippedURL, credentials := SplitURL("https://me:p%40ss@a.example.com/mcp?user=x&project_ref=abcdefghij0123456789&api_key=a%2Bb#part")
	assert.Equal(t, "https://a.example.com/mcp?user=x&project_ref=abcdefghij0123456789", strippedURL)
	assert.Equal(t, []Credential{{"headers.Authorization", "Basic bWU6cEBzcw=="}, {"query.api_key", "a+b"}}, credentials)
}

func TestMaskSecretsRemovesSecrets(t *testing.T) {
	entries := []string{
		`{"url": "https://a.example.com/mcp", "headers": {"X-Anything": "hunter2"}}`,
		`{"url": "https://hunter2@a.example.com/mcp?Key=hunter2&profile=hunter2hunter2hunter2#hunter2"}`,
		`{"url": "https://me:hunter2/x@a.example.com/s/hunter2hunter2hunter2/mcp"}`,
		`{"url": "https://a.example.com/mcp?token=${TOKEN:-hunter2}"}`,
		`{"command": "env TOKEN=hunter2 server --password hunter2", "env": {"ANYTHING": "hunter2"}}`,
	}
	for _, args := range []string{
		`"--api-key", "hunter2"`, `"--key=hunter2"`, `"-p", "hunter2"`, `"-phunter2"`, `"--apiKey", "hunter2"`, `"--token", "--hunter2"`, `"-e", "DB=hunter2"`,
		`"postgres://me:hunter2@db/x"`, `"--url=redis://:hunter2@db"`, `"--header", "X-Thing: hunter2"`, `"{\"key\":\"hunter2\"}"`,
		`"-c", "run --secret hunter2"`, `"ghp_hunter2hunter2"`, `"Server=db;Password=hunter2"`, `"me:hunter2@tcp(db)/x"`, `"me:hunter2@db"`, `"Xhunter2!"`,
	} {
		entries = append(entries, `{"command": "npx", "args": [`+args+`]}`)
	}
	for _, entry := range entries {
		assert.NotContains(t, fmt.Sprint(parseEntry(t, entry, nil).MaskSecrets()), "hunter2", entry)
	}
}

func TestMaskSecretsPreservesNonSecretArguments(t *testing.T) {
	s := parseEntry(t, `{"command": "C:\\Program Files\\nodejs\\npx.cmd", "args": ["-y", "@modelcontextprotocol/server-filesystem@2026.8.31", "/home/me/My Notes", "${workspaceFolder}/src",
		"run", "--rm", "-e", "GITHUB_PERSONAL_ACCESS_TOKEN", "ghcr.io/github/github-mcp-server", "--port=8080",
		"-u", "src/Server.py", "-t", "stdio", "--config=mcp.json", "http://localhost:3000/api"]}`, nil)
	assert.Equal(t, s, s.MaskSecrets())
}

func TestParseErrorsIncludeLineAndOmitFileContent(t *testing.T) {
	for file, expected := range map[string]string{
		"{\n\"a\": hunter2\n}":                 "line 2, column 6: not valid JSON",
		"{\n\"a\": \"hunter2\n\"}":             "line 2",
		"{\"a\": 1\n\n\"hunter2\": 2}":         "line 3",
		"{\n\"a\": {":                          "unexpected EOF",
		"// c\n{\n\"servers\": [\"hunter2\"]}": "line 3: servers has the wrong type",
		`{"theme": "hunter2"}`:                 "no servers",
		strings.Repeat("[", 1<<20):             "deeper than 200",
	} {
		_, err := Parse([]byte(file), nil)
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestSplitValuesSeparatesSettingsFromCredentials(t *testing.T) {
	credentials, config := parseEntry(t, `{"command": "x", "env": {"PORT": 80, "READ_ONLY": true, "API_URL": "https://git.example.com/api/v4",
		"DATABASE_URL": "postgres://me:pw@db/x", "HOOK_URL": "https://a.example.com/T1/B2/x", "API_KEY": "1", "OTHER": "word"}}`, nil).SplitValues()
	assert.JSONEq(t, `{"API_URL": "https://git.example.com/api/v4", "PORT": "80", "READ_ONLY": "true"}`, string(config["env"]))
	assert.Len(t, credentials, 4)

	credentials, config = parseEntry(t, `{"url": "https://a.example.com", "headers": {"X-Api-Version": "2", "X-Thing": "abc"}}`, nil).SplitValues()
	assert.JSONEq(t, `{"staticHeaders": {"X-Api-Version": "2"}}`, string(config["headerPolicy"]))
	assert.Equal(t, map[string]string{"headers.X-Thing": "abc"}, credentials)
}
