package sandbox

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

var (
	// installationEntries are the parts of an installation prefix that its programs load.
	// The whole prefix is not granted, because one such as ~/.local or ~/.cargo also contains private data.
	installationEntries = []string{"bin", "lib", "lib64", "libexec", "pyvenv.cfg"}
	// configEntries belong to a Java or conda installation. In the user's home, directories with these names are unrelated to the program.
	configEntries    = []string{"conf", "ssl"}
	scriptExtensions = []string{".js", ".mjs", ".cjs", ".ts", ".mts", ".py", ".rb", ".php", ".pl", ".sh", ".jar", ".dll"}
	packageManifests = []string{"package.json", "deno.json", "pyproject.toml", "requirements.txt", "Gemfile", "composer.json"}
)

// ListProgramPaths returns the paths outside the system directories that are needed to run a program:
// the executable, its installation and, if it is a script, its package and its interpreter.
func ListProgramPaths(program string) []string {
	path, err := exec.LookPath(program)
	if err != nil {
		return nil
	}
	paths := listInstallationPaths(path)
	if home, err := os.UserHomeDir(); err == nil && filepath.Base(path) == "uv" {
		paths = append(paths, filepath.Join(home, ".local/share/uv/python")) // a project's .venv links to an interpreter there
	}
	if interpreter := readInterpreter(path); interpreter != "" {
		paths = append(paths, ListScriptPaths(path)...)
		if interpreter, err = exec.LookPath(interpreter); err == nil {
			paths = append(paths, listInstallationPaths(interpreter)...)
		}
	}
	return omitSystemPaths(paths)
}

// listInstallationPaths returns an executable, with the installation of its target and of each link to it, such as a Python virtual environment.
func listInstallationPaths(executable string) []string {
	target, links := resolvePath(executable)
	paths := []string{target}
	for _, path := range append(links, target) {
		dir := filepath.Dir(path)
		switch prefix := filepath.Dir(dir); filepath.Base(dir) {
		case "shims": // pyenv, rbenv, asdf and mise select a version from their own directory
			if !isSharedDir(prefix) {
				paths = append(paths, prefix)
			}
		case "bin":
			entries := installationEntries
			if !isSharedDir(prefix) {
				entries = slices.Concat(entries, configEntries)
			}
			for _, name := range entries {
				paths = append(paths, filepath.Join(prefix, name))
			}
		}
	}
	return paths
}

// readInterpreter returns the program that a script's #! line names, or "" if the file has no such line.
func readInterpreter(path string) string {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.Open(path)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	header, _ := io.ReadAll(io.LimitReader(file, 256)) // the kernel reads as many bytes
	line, _, _ := bytes.Cut(header, []byte("\n"))
	if command, isScript := strings.CutPrefix(string(line), "#!"); isScript {
		for word := range strings.FieldsSeq(command) {
			if filepath.Base(word) != "env" && !strings.HasPrefix(word, "-") && !strings.Contains(word, "=") {
				return word
			}
		}
	}
	return ""
}

// IsScript reports whether path is a file with a script's extension or a #! line.
func IsScript(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && (HasScriptExtension(path) || readInterpreter(path) != "")
}

// HasScriptExtension reports whether path, or its target if it is a symbolic link, has a script's extension.
func HasScriptExtension(path string) bool {
	target, _ := resolvePath(path)
	return slices.Contains(scriptExtensions, filepath.Ext(path)) || slices.Contains(scriptExtensions, filepath.Ext(target))
}

// ListScriptPaths returns the paths outside the system directories that are needed to run a script:
// the file, the nearest directory with a package manifest, and each node_modules directory in which Node.js looks up its imports.
func ListScriptPaths(script string) []string {
	target, _ := resolvePath(script)
	paths, foundPackage := []string{target}, false
	for dir := filepath.Dir(target); dir != "/"; dir = filepath.Dir(dir) {
		paths = append(paths, filepath.Join(dir, "node_modules"))
		hasManifest := slices.ContainsFunc(packageManifests, func(name string) bool { return fileExists(filepath.Join(dir, name)) })
		if hasManifest && !foundPackage && !isSharedDir(dir) {
			paths, foundPackage = append(paths, dir), true
		}
	}
	return omitSystemPaths(paths)
}

// isSharedDir reports whether dir contains unrelated files: it is the user's home, an ancestor of that, or a sticky directory such as /tmp.
func isSharedDir(dir string) bool {
	home, _ := resolvePath(os.Getenv("HOME"))
	info, err := os.Stat(dir)
	return err != nil || Contains(dir, home) || info.Mode()&fs.ModeSticky != 0
}

// omitSystemPaths returns the outermost of the paths that exist and are not readable by default.
func omitSystemPaths(paths []string) []string {
	return selectOutermost(slices.DeleteFunc(paths, func(path string) bool { return isInsideAny(systemPaths, path) || !fileExists(path) }))
}

// ResolvePathArgument returns the path that an argument, or the value in --name=value, may refer to, and whether that path exists.
// A relative path requires cwd. A single word counts only if it is a script, because a subcommand may match a file's name by chance.
func ResolvePathArgument(arg, cwd string) (path string, exists bool) {
	if path = arg; strings.HasPrefix(arg, "-") {
		_, path, _ = strings.Cut(arg, "=")
	}
	if !filepath.IsAbs(path) {
		isSingleWord := !strings.Contains(path, "/") && path != "." && path != ".."
		path = filepath.Join(cwd, path)
		// A missing relative path is usually a package name or a URL.
		if _, err := os.Stat(path); err != nil || cwd == "" || isSingleWord && !IsScript(path) {
			return "", false
		}
	}
	_, err := os.Stat(path)
	return path, err == nil
}
