//go:build amd64 || arm64

package sandbox

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// mountMode is the access that a mount namespace gives to one subtree.
type mountMode int

const (
	mountReadOnly mountMode = iota + 1
	mountWritable
	mountHidden
)

// planMounts returns the mounts that enforce rules on an empty root file system, by path.
//
// An excluded path in a writable grant gets its own mount, so its parent directory still accepts new entries.
// Every other excluded path is omitted by mounting its siblings, which also covers a file that is created or replaced later.
func planMounts(rules []pathRule) map[string]mountMode {
	home, _ := resolvePath(os.Getenv("HOME"))
	var readable, writable, unreadable, overmounted []string
	for _, rule := range rules {
		if !rule.writable {
			readable, unreadable = append(readable, subtractPaths(rule.root, rule.excluded)...), append(unreadable, selectDescendants(rule.root, rule.excluded)...)
			continue
		}
		var omitted, existing []string
		for _, path := range rule.excluded {
			// Any new dotfile in the home directory could be a start-up file.
			if _, err := os.Lstat(path); err != nil || Contains(rule.root, home) || Contains(path, rule.root) {
				omitted = append(omitted, path)
			} else {
				existing = append(existing, path)
			}
		}
		omitted = slices.DeleteFunc(omitted, func(path string) bool { return isInsideAny(selectDescendants(rule.root, existing), path) })
		subtrees := subtractPaths(rule.root, omitted)
		writable = append(writable, subtrees...)
		overmounted = append(overmounted, slices.DeleteFunc(existing, func(path string) bool { return !isInsideAny(subtrees, path) })...)
	}

	mounts := map[string]mountMode{}
	for _, path := range selectOutermost(readable) {
		if !isInsideAny(writable, path) {
			mounts[path] = mountReadOnly
		}
	}
	for _, path := range writable {
		mounts[path] = mountWritable
	}
	for _, path := range sortUnique(overmounted) {
		isGranted := slices.ContainsFunc(rules, func(rule pathRule) bool {
			return rule.writable && rule.root == path && !isInsideAny(rule.excluded, path)
		})
		switch parentMode := getMountMode(mounts, filepath.Dir(path)); {
		case isGranted, parentMode == mountHidden:
			continue
		case slices.Contains(unreadable, path) && !slices.Contains(readable, path):
			mounts[path] = mountHidden
		default:
			mounts[path] = mountReadOnly
		}
		// A mount point cannot be renamed, so these mounts keep the excluded path at its location.
		for dir := filepath.Dir(path); mounts[dir] == 0 && getMountMode(mounts, dir) == mountWritable; dir = filepath.Dir(dir) {
			mounts[dir] = mountWritable
		}
	}
	for _, path := range readable {
		if getMountMode(mounts, path) == mountHidden { // a grant inside a hidden directory
			mounts[path] = mountReadOnly
		}
	}
	maps.DeleteFunc(mounts, func(path string, _ mountMode) bool { return Contains("/proc", path) }) // see rootBuilder.mountProc
	return mounts
}

// getMountMode returns the mode of the innermost mount that contains path, or 0 if there is none.
func getMountMode(mounts map[string]mountMode, path string) mountMode {
	for mounts[path] == 0 && path != "/" {
		path = filepath.Dir(path)
	}
	return mounts[path]
}
