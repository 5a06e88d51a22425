package mcpconfig

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestResolvePaths(t *testing.T) {
	project := t.TempDir()
	require.NoError(t, errors.Join(os.Mkdir(filepath.Join(project, "run"), 0o700), os.WriteFile(filepath.Join(project, "server.py"), nil, 0o600)))
	assert.Equal(t, project, GetProjectDir(filepath.Join(project, ".vscode/mcp.json")))
	assert.Equal(t, project, GetProjectDir(filepath.Join(project, ".mcp.json")))

	for name, test := range map[string]struct{ input, expected Server }{
		"subcommand that matches a directory": {Server{Command: "uv", Args: []string{"run", "@scope/package"}}, Server{Command: "uv", Args: []string{"run", "@scope/package"}}},
		"relative script":                     {Server{Command: "uv", Args: []string{"server.py"}}, Server{Command: "uv", Args: []string{"server.py"}, Cwd: project}},
		"relative flag value":                 {Server{Command: "x", Args: []string{"--dir=./run"}}, Server{Command: "x", Args: []string{"--dir=./run"}, Cwd: project}},
		"relative command and cwd":            {Server{Command: "./server", Cwd: "run"}, Server{Command: project + "/run/server", Cwd: project + "/run"}},
		"home directory": {
			Server{Command: "~/bin/x", Args: []string{"~/docs", "~other"}, Cwd: "~"},
			Server{Command: "/home/user/bin/x", Args: []string{"/home/user/docs", "~other"}, Cwd: "/home/user"},
		},
	} {
		assert.Equal(t, test.expected, test.input.ResolvePaths(project, "/home/user"), name)
	}
}
