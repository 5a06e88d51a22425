package gateway

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
)

const tokenPlaceholder = "<gateway token>"

// Snippet is the configuration that connects one MCP client to a gateway. Text is for pasting, and Config is its JSON equivalent.
type Snippet struct {
	Client string         `json:"client"`
	Label  string         `json:"label"`
	Config jsontext.Value `json:"config"`
	Text   string         `json:"text"`
	Notes  []string       `json:"notes"`
}

// snippetTemplate contains format strings. In them, %[1]q is the server's name, %[2]q its URL and %[3]q the Authorization header's value.
// All three are printable ASCII, so Go's quoting is also valid in JSON, TOML and a shell.
type snippetTemplate struct {
	client, label, note string
	config              string
	text                string // empty if the text is the config
}

var snippetTemplates = []snippetTemplate{
	{
		client: "claude_code", label: "Claude Code", note: "Run this command, or put the config in .mcp.json.",
		config: `{"mcpServers": {%[1]q: {"type": "http", "url": %[2]q, "headers": {"Authorization": %[3]q}}}}`,
		text:   `claude mcp add --transport http %[1]s %[2]q --header "Authorization: %[3]s"`,
	},
	{
		client: "cursor", label: "Cursor", note: "Put this in ~/.cursor/mcp.json.",
		config: `{"mcpServers": {%[1]q: {"url": %[2]q, "headers": {"Authorization": %[3]q}}}}`,
	},
	{
		client: "vscode", label: "VS Code", note: "Put this in .vscode/mcp.json, or in your user profile's mcp.json.",
		config: `{"servers": {%[1]q: {"type": "http", "url": %[2]q, "headers": {"Authorization": %[3]q}}}}`,
	},
	{
		client: "claude_desktop", label: "Claude Desktop",
		note: "Put this in claude_desktop_config.json. That file only starts local programs, so it runs the mcp-remote bridge, which needs Node.js.",
		config: `{"mcpServers": {%[1]q: {"command": "npx", "args": ["-y", "mcp-remote", %[2]q, %[4]s"--header", "Authorization:${TOOLGATE_AUTHORIZATION}"],
			"env": {"TOOLGATE_AUTHORIZATION": %[3]q}}}}`,
	},
	{
		client: "opencode", label: "OpenCode", note: "Put this in opencode.json.",
		config: `{"mcp": {%[1]q: {"type": "remote", "url": %[2]q, "enabled": true, "headers": {"Authorization": %[3]q}}}}`,
	},
	{
		client: "codex", label: "Codex", note: "Put this in ~/.codex/config.toml.",
		config: `{"mcp_servers": {%[1]q: {"url": %[2]q, "http_headers": {"Authorization": %[3]q}}}}`,
		text:   "[mcp_servers.%[1]s]\nurl = %[2]q\nhttp_headers = { Authorization = %[3]q }",
	},
	{
		client: "gemini_cli", label: "Gemini CLI", note: "Put this in ~/.gemini/settings.json.",
		config: `{"mcpServers": {%[1]q: {"httpUrl": %[2]q, "headers": {"Authorization": %[3]q}}}}`,
	},
}

func buildSnippets(g Gateway, url, token string) []Snippet {
	return renderSnippets(snippetTemplates, g, url, token)
}

func renderSnippets(templates []snippetTemplate, g Gateway, url, token string) []Snippet {
	var allowHTTP string // a flag of mcp-remote
	if strings.HasPrefix(url, "http:") {
		allowHTTP = `"--allow-http", `
	}
	snippets := make([]Snippet, len(templates))
	for i, t := range templates {
		render := func(template string) string {
			return fmt.Sprintf(template, getServerName(g, t.client), url, "Bearer "+token, allowHTTP)
		}
		config := jsontext.Value(render(t.config))
		_ = config.Indent(jsontext.WithIndent("  ")) // the templates are valid JSON
		snippets[i] = Snippet{Client: t.client, Label: t.label, Config: config, Text: string(config), Notes: []string{t.note}}
		if t.text != "" {
			snippets[i].Text = render(t.text)
		}
		if token == tokenPlaceholder {
			snippets[i].Notes = append(snippets[i].Notes, "Replace "+tokenPlaceholder+" with a token of this gateway.")
		}
	}
	return snippets
}

// getServerName returns the gateway's name in the configuration of client. Claude Code names a tool mcp__<server>__<tool>, and model APIs
// reject the whole request if that exceeds 64 characters, so its name is truncated, unless MaxToolNameLength was raised above the default.
func getServerName(g Gateway, client string) string {
	name, maxLength := DeriveSlug(*g.DisplaySlug), 64-len("mcp____")-g.MaxToolNameLength
	if client != "claude_code" || g.MaxToolNameLength > defaultMaxToolNameLength {
		return name
	}
	return strings.TrimRight(name[:min(len(name), maxLength)], "-")
}

// ListSnippetClients returns the names of the MCP clients that have a snippet.
func ListSnippetClients() (names []string) {
	for _, t := range snippetTemplates {
		names = append(names, t.client)
	}
	return names
}
