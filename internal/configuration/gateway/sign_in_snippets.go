package gateway

// signInTemplates are snippetTemplates without a token, for a gateway whose clients sign in.
var signInTemplates = []snippetTemplate{
	{
		client: "claude_code", label: "Claude Code", note: "Run this command, and then /mcp in Claude Code to sign in.",
		config: `{"mcpServers": {%[1]q: {"type": "http", "url": %[2]q}}}`,
		text:   `claude mcp add --transport http %[1]s %[2]q`,
	},
	{
		client: "cursor", label: "Cursor", note: "Put this in ~/.cursor/mcp.json, and sign in from Cursor's MCP settings.",
		config: `{"mcpServers": {%[1]q: {"url": %[2]q}}}`,
	},
	{
		client: "vscode", label: "VS Code", note: "Put this in .vscode/mcp.json, or in your user profile's mcp.json.",
		config: `{"servers": {%[1]q: {"type": "http", "url": %[2]q}}}`,
	},
	{
		client: "claude_desktop", label: "Claude Desktop",
		note:   "If Toolgate is reachable from the internet, add the URL as a custom connector. Otherwise put this in claude_desktop_config.json, which needs Node.js.",
		config: `{"mcpServers": {%[1]q: {"command": "npx", "args": ["-y", "mcp-remote", %[2]q, %[4]s"--transport", "http-only"]}}}`,
	},
	{
		client: "opencode", label: "OpenCode", note: "Put this in opencode.json, and sign in with 'opencode mcp auth'.",
		config: `{"mcp": {%[1]q: {"type": "remote", "url": %[2]q, "enabled": true}}}`,
	},
	{
		client: "codex", label: "Codex", note: "Put this in ~/.codex/config.toml, and sign in with 'codex mcp login' and the server's name.",
		config: `{"mcp_servers": {%[1]q: {"url": %[2]q}}}`,
		text:   "[mcp_servers.%[1]s]\nurl = %[2]q",
	},
	{
		client: "gemini_cli", label: "Gemini CLI", note: "Put this in ~/.gemini/settings.json, and sign in with /mcp auth.",
		config: `{"mcpServers": {%[1]q: {"httpUrl": %[2]q}}}`,
	},
}

// buildSignInSnippets returns the snippets that contain only url, or nil if the gateway has no authorization server.
func buildSignInSnippets(g Gateway, url string) []Snippet {
	if !g.AuthConfig.SignIn.Enabled && !g.AuthConfig.OAuth.Enabled {
		return nil
	}
	return renderSnippets(signInTemplates, g, url, "")
}
