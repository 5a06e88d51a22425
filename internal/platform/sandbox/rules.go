package sandbox

import (
	"io/fs"
	"os"
	"slices"
)

// pathRule allows access to root and its subtree, except for the excluded subtrees. Its paths contain no symbolic links.
type pathRule struct {
	root     string
	writable bool // otherwise it allows only reading and executing
	excluded []string
	// listable keeps root listable even if it contains an excluded path. Landlock then also allows listing the excluded directories.
	listable bool
}

// resolvedPolicy is a Policy with its symbolic links resolved, and without the grants that cannot be applied.
type resolvedPolicy struct {
	readOnly, writable, rejected []string
	unreadable, unwritable       []string // regardless of any grant
	programs                     []string // the part of unwritable that also applies inside a private directory
	explicitRead, explicitWrite  []string // excluded from a grant of an ancestor
}

// FollowsWritableLink reports whether resolving path follows a symbolic link inside a writable grant.
// The command could have created that link during an earlier run, so its target must not be granted.
func (g Grants) FollowsWritableLink(path string) bool {
	_, links := resolvePath(path)
	if len(links) == 0 {
		return false
	}
	writable, _ := resolvePaths(g.Writable)
	return slices.ContainsFunc(links, func(link string) bool { return isInsideAny(writable, link) })
}

func resolvePolicy(p Policy) resolvedPolicy {
	secrets, secretLinks := resolvePaths(p.SecretPaths)
	programs, programLinks := resolvePaths(slices.Concat(p.ProgramPaths, systemProgramPaths))
	r := resolvedPolicy{
		// Links are included so that the command cannot redirect the next lookup of a protected path.
		unreadable: secrets, unwritable: sortUnique(slices.Concat(secrets, secretLinks, programs, programLinks)),
		programs:     slices.Concat(programs, programLinks),
		explicitRead: sortUnique(slices.Concat(listExplicitReadPaths(), p.PrivateFiles)), explicitWrite: listExplicitWritePaths(),
	}
	trustedWritable, _ := resolvePaths(slices.DeleteFunc(slices.Clone(p.Writable), p.FollowsWritableLink))
	for index, path := range slices.Concat(p.ReadOnly, p.Writable) {
		root, _ := resolvePath(path)
		info, err := os.Stat(root)
		switch {
		case err != nil, isInsideAny(secrets, root),
			// A block device or /dev/shm would expose the contents of protected files and shared memory.
			Contains("/dev", root) && info.Mode()&fs.ModeCharDevice == 0,
			p.FollowsWritableLink(path) && !isInsideAny(trustedWritable, root):
			r.rejected = append(r.rejected, path)
		case index < len(p.ReadOnly), slices.Contains(r.readOnly, root), isInsideAny(r.unwritable, root):
			r.readOnly = append(r.readOnly, root)
		default:
			r.writable = append(r.writable, root)
		}
	}
	r.readOnly, r.writable = sortUnique(r.readOnly), sortUnique(r.writable)
	return r
}

func (r resolvedPolicy) buildReadRule(root string) pathRule {
	return pathRule{root: root, excluded: slices.Concat(r.unreadable, selectDescendants(root, r.explicitRead))}
}

func (r resolvedPolicy) buildWriteRule(root string) pathRule {
	nested := selectDescendants(root, slices.Concat(r.explicitRead, r.explicitWrite, r.readOnly))
	return pathRule{root: root, writable: true, excluded: slices.Concat(r.unwritable, nested)}
}

// buildPathRules returns all file system rules of a policy. Access is allowed if any one rule allows it.
func buildPathRules(p Policy) (rules []pathRule) {
	r := resolvePolicy(p)
	system, _ := resolvePaths(systemPaths)
	for _, root := range sortUnique(system) {
		rules = append(rules, r.buildReadRule(root))
	}
	for _, root := range slices.Concat(r.readOnly, r.writable) {
		rule := r.buildReadRule(root)
		rule.listable = true // the MCP filesystem server, for one, lists its root before it creates any file
		rules = append(rules, rule)
	}
	for _, root := range r.writable {
		rules = append(rules, r.buildWriteRule(root))
	}
	readable, _ := resolvePaths(slices.Concat(kernelPaths, p.PrivateReadOnlyDirs))
	for _, root := range readable {
		rules = append(rules, pathRule{root: root})
	}
	private, _ := resolvePaths(p.PrivateDirs)
	if p.Interactive {
		private = append(private, "/dev/tty")
	}
	for _, root := range slices.Concat(devicePaths, private) {
		rules = append(rules, pathRule{root: root, writable: true, excluded: selectDescendants(root, r.programs)})
	}
	return slices.DeleteFunc(rules, func(rule pathRule) bool { return !fileExists(rule.root) })
}

// Access describes what a policy allows on this host, in addition to the system directories and the private directories.
type Access struct {
	ReadOnly []string `json:"readOnly"`
	Writable []string `json:"writable"`
	// Hidden are protected paths inside a grant. On Linux, the file names in them are visible, and their ancestors cannot get new entries.
	Hidden []string `json:"hidden"`
	// WriteProtected are paths inside a writable grant that stay read-only. On Linux, their ancestors cannot get new entries.
	WriteProtected []string `json:"writeProtected"`
	// Rejected are granted paths that do not exist or that the sandbox does not allow.
	Rejected     []string `json:"rejected"`
	Network      bool     `json:"network"`
	BlockedPorts []uint16 `json:"blockedPorts"`
}

// DescribeAccess returns the access that the policy would give to a command that started now.
func (p Policy) DescribeAccess() Access {
	r := resolvePolicy(p)
	access := Access{ReadOnly: r.readOnly, Writable: r.writable, Rejected: r.rejected, Network: p.Network}
	for _, root := range slices.Concat(r.readOnly, r.writable) {
		access.Hidden = append(access.Hidden, selectDescendants(root, r.buildReadRule(root).excluded)...)
	}
	for _, root := range r.writable {
		access.WriteProtected = append(access.WriteProtected, selectDescendants(root, r.buildWriteRule(root).excluded)...)
	}
	access.Hidden = selectOutermost(access.Hidden)
	access.WriteProtected = slices.DeleteFunc(selectOutermost(access.WriteProtected), func(path string) bool { return isInsideAny(access.Hidden, path) })
	for _, service := range p.listBlockedServices() {
		access.BlockedPorts = append(access.BlockedPorts, service.Port)
	}
	access.BlockedPorts = sortUnique(access.BlockedPorts)
	return access
}

// selectOutermost returns the paths that are not inside another of the paths.
func selectOutermost(paths []string) (outermost []string) {
	for _, path := range sortUnique(paths) {
		if !isInsideAny(outermost, path) {
			outermost = append(outermost, path)
		}
	}
	return outermost
}
