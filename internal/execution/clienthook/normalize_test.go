package clienthook

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
)

func TestNormalizeCall(t *testing.T) {
	const patch = `{"command": "*** Begin Patch\n*** Update File: a.go\n*** Move to: ../b.go\n+*** Add File: text\n  *** Delete File: /etc/hosts \r\n*** End Patch"}`
	for _, c := range []struct{ client, name, input, tool, expected string }{
		{"claude", "Bash", `{"command": "ls", "description": "List"}`, "shell", `"command":"ls","cwd":"/app/src","project":"/app"`},
		{"gemini", "run_shell_command", `{"command": "ls", "dir_path": "../../etc"}`, "shell", `"cwd":"/etc"`},
		{"cursor", "Shell", `{"command": "ls", "working_directory": "/var"}`, "shell", `"cwd":"/var"`},
		{"claude", "Read", `{"file_path": " ~/.ssh/id"}`, "read_file", `"paths":["/home/dev/.ssh/id"]`},
		{"claude", "Grep", `{"pattern": "x"}`, "read_file", `"paths":["/app/src"]`},
		{"gemini", "read_many_files", `{"include": ["a", "/b"]}`, "read_file", `"paths":["/app/src/a","/b"]`},
		{"claude", "NotebookEdit", `{"notebook_path": "/app/../n.ipynb"}`, "write_file", `"paths":["/n.ipynb"]`},
		{"cursor", "Delete", `{"file_path": "a", "path": "/b"}`, "write_file", `"paths":["/app/src/a","/b"]`},
		{"codex", "apply_patch", patch, "write_file", `"paths":["/app/src/a.go","/app/b.go","/etc/hosts"]`},
		{"gemini", "web_fetch", `{"prompt": "Compare https://a.example/x and HTTP://b.example"}`, "web_fetch", `"urls":["https://a.example/x","HTTP://b.example"]`},
		{"claude", "WebSearch", `{"query": "go"}`, "web_search", `"query":"go"`},
		{"codex", "mcp__db__run__sql", `{}`, "mcp", `"server":"db"`},
		{"codex", "read_mcp_resource", `{"server": "db", "uri": "x"}`, "mcp", `"server":"db"`},
		{"cursor", "MCP:query", `{}`, "mcp", `"tool":"query"`},
		{"claude", "Bash", `{"command": 1}`, "other", `"input":{"command":1}`},
		{"claude", "Write", `{"target": "/etc/hosts"}`, "other", `"tool":"Write"`},
		{"codex", "apply_patch", `{"command": "no headers"}`, "other", `"tool":"apply_patch"`},
		{"claude", "PowerShell", `{"command": "ls"}`, "other", `"tool":"PowerShell"`},
	} {
		event, err := ParseEvent(fmt.Appendf(nil, `{"cwd": "/app/src", "workspace_roots": ["/app"], "tool_name": %q, "tool_input": %s}`, c.name, c.input))
		require.NoError(t, err)
		tool, arguments := clients[c.client].normalizeCall(event, Options{Home: "/home/dev"})
		assert.Equal(t, c.tool, tool, c.input)
		assert.Contains(t, string(jsonapi.MustMarshal(arguments)), c.expected)
	}
}
