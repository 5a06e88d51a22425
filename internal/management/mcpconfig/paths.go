package mcpconfig

import (
	"path/filepath"
	"slices"
	"strings"

	"toolgate/internal/platform/sandbox"
)

// clientConfigDirs are the project subdirectories in which MCP clients store their config files.
var clientConfigDirs = []string{".vscode", ".cursor", ".claude", ".gemini", ".roo", ".codex", ".opencode", ".zed"}

// GetProjectDir returns the directory that the relative paths in a config file refer to. configPath must be absolute.
func GetProjectDir(configPath string) string {
	dir := filepath.Dir(configPath)
	if slices.Contains(clientConfigDirs, filepath.Base(dir)) {
		return filepath.Dir(dir)
	}
	return dir
}

// ResolvePaths resolves the paths of a stdio server as its MCP client would, because Toolgate has a different working directory and HOME.
// It expands ~, and makes Cwd and a relative Command absolute. If Cwd is empty and Args has a relative path, Cwd becomes projectDir.
func (s Server) ResolvePaths(projectDir, homeDir string) Server {
	expandHome := func(path string) string {
		if homeDir != "" && (path == "~" || strings.HasPrefix(path, "~/")) {
			return homeDir + path[1:]
		}
		return path
	}
	resolve := func(dir, path string) string {
		if path = expandHome(path); filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(dir, path)
	}
	workingDir := resolve(projectDir, s.Cwd)
	if s.Cwd != "" {
		s.Cwd = workingDir
	}
	// A command with a space probably includes arguments. It is not resolved, so that the API rejects it.
	if strings.Contains(s.Command, "/") && !strings.Contains(s.Command, " ") {
		s.Command = resolve(workingDir, s.Command)
	}
	s.Args = slices.Clone(s.Args)
	for index, arg := range s.Args {
		s.Args[index] = expandHome(arg)
		_, isAbsolutePath := sandbox.ResolvePathArgument(s.Args[index], "")
		if _, isPath := sandbox.ResolvePathArgument(s.Args[index], workingDir); isPath && !isAbsolutePath {
			s.Cwd = workingDir
		}
	}
	return s
}
