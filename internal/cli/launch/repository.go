package launch

import (
	"os"
	"path/filepath"
	"strings"

	"toolgate/internal/platform/sandbox"
)

// findRepository returns the root of the Git worktree that contains the working directory, and the directory that a commit writes to.
// Both are empty if there is no such worktree, or if it contains the home directory.
func (s *session) findRepository() (root, gitDir string) {
	for dir := s.workingDir; !sandbox.Contains(dir, resolveLinks(s.home)); dir = filepath.Dir(dir) {
		entry := filepath.Join(dir, ".git")
		info, err := os.Lstat(entry)
		if err != nil {
			continue
		}
		if info.IsDir() {
			return dir, entry
		}
		if gitDir = findCommonGitDir(entry); gitDir != "" {
			return dir, gitDir
		}
		break
	}
	return "", ""
}

// findCommonGitDir returns the repository of the linked worktree whose .git file is gitFile, or "".
// The agent can rewrite gitFile, so the repository must also refer back to it.
func findCommonGitDir(gitFile string) string {
	metadataDir := readGitPath(gitFile)
	worktreesDir := filepath.Dir(metadataDir)
	commonDir := filepath.Dir(worktreesDir)
	if filepath.Base(worktreesDir) != "worktrees" || !fileExists(filepath.Join(commonDir, "HEAD")) || readGitPath(filepath.Join(metadataDir, "gitdir")) != gitFile {
		return ""
	}
	return commonDir
}

// readGitPath returns the resolved path that Git stored in file, or "" if file is not a readable regular file.
func readGitPath(file string) string {
	text := strings.TrimSpace(strings.TrimPrefix(string(readRegularFile(file)), "gitdir:"))
	if text == "" {
		return ""
	}
	return resolveLinks(joinPaths(filepath.Dir(file), text)[0])
}
