package launch

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"toolgate/internal/platform/sandbox"
)

// completePolicy adds the defaults and the request's grants to the client's paths in s.policy, and selects how the policy is enforced.
func (s *session) completePolicy() error {
	readOnly, writable := joinPaths(s.workingDir, s.Grants.ReadOnly...), joinPaths(s.workingDir, s.Grants.Writable...)
	p := &s.policy
	p.Interactive, p.Network, p.AllowedPorts, p.Services = true, true, s.Grants.AllowedPorts, s.Protection.Services
	p.Writable = slices.Concat(p.Writable, []string{s.workingDir}, s.createToolchainCaches(), writable)
	readable := slices.Concat(p.ReadOnly, []string{s.home, "/opt", "/proc", "/sys", s.executable}, s.listToolchainPaths())
	if root, gitDir := s.findRepository(); root != "" {
		readable, p.Writable = append(readable, root), append(p.Writable, omitCoveredPaths([]string{gitDir}, p.Writable)...)
	}
	// A read-only grant inside a writable one would take precedence.
	p.ReadOnly = append(omitCoveredPaths(readable, p.Writable), readOnly...)

	p.SecretPaths = slices.Concat(p.SecretPaths, joinPaths(s.workingDir, s.Protection.SecretPaths...), s.listFilesWithUserKey(),
		s.listCredentialStores(slices.Concat(readOnly, writable)))
	settings := slices.DeleteFunc(p.ProgramPaths, func(path string) bool { return slices.Contains(writable, path) })
	p.ProgramPaths = slices.Concat(settings, s.Protection.ProgramPaths, []string{s.executable}, s.listStartupFiles())

	access := p.DescribeAccess()
	if !slices.Contains(access.Writable, s.workingDir) && !slices.Contains(readOnly, s.workingDir) {
		return fmt.Errorf("the working directory %s is protected: it is hidden, or is inside a directory of system programs or on the instance's PATH; start the command in a project directory", s.workingDir)
	}
	for _, path := range slices.Concat(readOnly, writable) {
		if slices.Contains(access.Rejected, path) {
			return fmt.Errorf("cannot grant %s: it does not exist, is protected, or is reached through a symbolic link in a writable directory", path)
		}
	}
	return s.selectEnforcement()
}

// selectEnforcement uses a mount namespace if it can. Landlock alone protects the same paths, but also blocks new entries next to them.
func (s *session) selectEnforcement() error {
	if _, err := sandbox.Command(s.policy, s.Command[0], nil, nil); err != nil {
		return err
	}
	err := sandbox.CheckMountNamespace(s.policy)
	if s.requiresRootOwner && runtime.GOOS == "linux" && os.Geteuid() != 0 {
		err = fmt.Errorf("in a user namespace, %s would ignore its system settings", s.Client.Name)
	}
	if s.policy.MountNamespace = err == nil; err != nil {
		s.Warn("The sandbox uses only Landlock, so the agent cannot create files next to a protected path, such as its settings in the working directory. "+
			"See docs/run.md. Cause: %v", err)
	}
	return nil
}

// omitCoveredPaths returns the paths that are not inside one of roots.
func omitCoveredPaths(paths, roots []string) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		return slices.ContainsFunc(roots, func(root string) bool { return sandbox.Contains(resolveLinks(root), resolveLinks(path)) })
	})
}

// listToolchainPaths returns the command's installation, the directories on PATH and their installations, and the paths that toolchainVariables name.
func (s *session) listToolchainPaths() []string {
	paths := append(sandbox.ListProgramPaths(s.Command[0]), s.Command[0]) // the last one adds the symbolic links that lead to it
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if !filepath.IsAbs(dir) {
			continue
		}
		if paths = append(paths, dir); filepath.Base(dir) == "bin" {
			paths = append(paths, joinPaths(filepath.Dir(dir), installationEntries...)...)
		}
	}
	for _, name := range toolchainVariables {
		if path := os.Getenv(name); filepath.IsAbs(path) {
			paths = append(paths, path)
		}
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !fileExists(path) })
}

// createToolchainCaches returns the cache directories of the installed package managers. It creates them, because the command cannot.
func (s *session) createToolchainCaches() (paths []string) {
	cacheDir, _ := os.UserCacheDir() // createDirectories has checked the error
	for _, cache := range toolchainCaches {
		path := filepath.Join(s.home, cache.path)
		if name, found := strings.CutPrefix(cache.path, ".cache/"); found {
			path = filepath.Join(cacheDir, name)
		}
		if configured := os.Getenv(cache.variable); filepath.IsAbs(configured) {
			path = configured
		}
		if _, err := exec.LookPath(cache.program); err == nil {
			_ = os.MkdirAll(path, 0o755) // the sandbox ignores a missing path
		}
		paths = append(paths, path)
	}
	return paths
}

// listCredentialStores returns the credential stores, except for those that granted names. For a grant inside a store, it returns the rest of that store.
func (s *session) listCredentialStores(granted []string) (paths []string) {
	stores := s.expandUserPaths(credentialStores)
	for _, name := range credentialVariables {
		stores = append(stores, slices.DeleteFunc(filepath.SplitList(os.Getenv(name)), func(path string) bool { return !filepath.IsAbs(path) || strings.HasPrefix(path, "/dev/") })...)
	}
	for _, client := range clients {
		if client != s.Client {
			stores = append(stores, joinPaths(client.getUserDir(s.home), client.credentialFiles...)...)
		}
	}
	// Without a credential, these files contain only settings such as the registry's URL.
	for _, path := range joinPaths(s.home, ".npmrc", ".yarnrc.yml") {
		if containsAny(path, "_auth", "_password", "npmAuth") {
			stores = append(stores, path)
		}
	}
	for len(stores) > 0 {
		store := stores[0]
		switch stores = stores[1:]; {
		case slices.Contains(granted, store):
		case slices.ContainsFunc(granted, func(path string) bool { return sandbox.Contains(store, path) }):
			entries, _ := os.ReadDir(store) // the command cannot read an unreadable directory either
			for _, entry := range entries {
				stores = append(stores, filepath.Join(store, entry.Name()))
			}
		default:
			paths = append(paths, store)
		}
	}
	return paths
}

func (s *session) listStartupFiles() []string {
	paths := s.expandUserPaths(startupFiles)
	if dir := os.Getenv("ZDOTDIR"); filepath.IsAbs(dir) {
		paths = append(paths, joinPaths(dir, ".zshenv", ".zprofile", ".zshrc", ".zlogin", ".zlogout")...)
	}
	for _, name := range []string{"BASH_ENV", "ENV"} {
		if path := os.Getenv(name); filepath.IsAbs(path) {
			paths = append(paths, path)
		}
	}
	return paths
}

// listFilesWithUserKey returns the start-up files and environment files that contain the user's key.
func (s *session) listFilesWithUserKey() []string {
	envFiles := []string{".env", ".env.local", ".envrc"}
	paths := slices.Concat(s.listStartupFiles(), joinPaths(s.home, envFiles...), joinPaths(s.workingDir, envFiles...))
	return slices.DeleteFunc(paths, func(path string) bool { return !containsAny(path, s.UserKey) })
}

// expandUserPaths joins names to the home directory. It joins those in .config and .local/share to the XDG directories too.
func (s *session) expandUserPaths(names []string) []string {
	paths := joinPaths(s.home, names...)
	for prefix, variable := range map[string]string{".config/": "XDG_CONFIG_HOME", ".local/share/": "XDG_DATA_HOME"} {
		for _, name := range names {
			if name, found := strings.CutPrefix(name, prefix); found && filepath.IsAbs(os.Getenv(variable)) {
				paths = append(paths, filepath.Join(os.Getenv(variable), name))
			}
		}
	}
	return paths
}

// containsAny reports whether path is a regular file that contains one of texts.
func containsAny(path string, texts ...string) bool {
	content := readRegularFile(path)
	return slices.ContainsFunc(texts, func(text string) bool { return bytes.Contains(content, []byte(text)) })
}

// readRegularFile returns nil unless path is a readable regular file. Reading a FIFO would block.
func readRegularFile(path string) []byte {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	content, _ := os.ReadFile(path) // the command cannot read an unreadable file either
	return content
}
