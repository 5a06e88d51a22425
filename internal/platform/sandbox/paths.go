package sandbox

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// maxSymlinks is the kernel's limit on symbolic links in one path lookup.
const maxSymlinks = 40

// Contains reports whether path is root or is inside it. Both must be clean absolute paths.
func Contains(root, path string) bool {
	return root == path || root == "/" || strings.HasPrefix(path, root+"/")
}

func isInsideAny(roots []string, path string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return Contains(root, path) })
}

// selectDescendants returns the paths that are inside root and not equal to it.
func selectDescendants(root string, paths []string) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return path == root || !Contains(root, path) })
}

// resolvePath is filepath.EvalSymlinks that also accepts a missing file, and returns the location of each link that it followed.
func resolvePath(path string) (resolved string, links []string) {
	resolved = "/"
	for remaining := path; remaining != ""; {
		var name string
		name, remaining, _ = strings.Cut(remaining, "/")
		next := filepath.Join(resolved, name)
		target, err := os.Readlink(next)
		if err != nil || len(links) == maxSymlinks {
			resolved = next
			continue
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		links, remaining = append(links, next), target+"/"+remaining
	}
	return resolved, links
}

// resolvePaths applies resolvePath to each path.
func resolvePaths(paths []string) (resolved, links []string) {
	for _, path := range paths {
		target, followed := resolvePath(path)
		resolved, links = append(resolved, target), append(links, followed...)
	}
	return resolved, links
}

func fileExists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func sortUnique[T cmp.Ordered](values []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(values)))
}

// subtractPaths returns subtrees that together cover root except for the excluded paths and their ancestors. Landlock has no deny rules.
func subtractPaths(root string, excluded []string) (paths []string) {
	if isInsideAny(excluded, root) {
		return nil
	}
	if excluded = selectDescendants(root, excluded); len(excluded) == 0 {
		return []string{root}
	}
	entries, _ := os.ReadDir(root) // an unreadable directory contributes nothing
	for _, entry := range entries {
		if entry.Type() != os.ModeSymlink {
			paths = append(paths, subtractPaths(filepath.Join(root, entry.Name()), excluded)...)
		}
	}
	return paths
}
