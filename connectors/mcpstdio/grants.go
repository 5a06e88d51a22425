package mcpstdio

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/sandbox"
)

// interpreterPattern matches a program whose first operand is a script, regardless of the file extension.
var interpreterPattern = regexp.MustCompile(`^(node|bun|deno|python[\d.]*|ruby|perl|php|sh|bash|zsh)$`)

// buildGrants returns a template's explicit grants, and those that its command, args and cwd imply on this host.
func buildGrants(template connectors.Template) sandbox.Grants {
	setting := template.Sandbox
	grants := sandbox.Grants{
		ReadOnly: slices.Clone(setting.ReadOnly), Writable: slices.Clone(setting.Writable),
		Network: setting.HasNetwork(), AllowedPorts: setting.AllowPorts,
	}
	required := sandbox.ListProgramPaths(template.Command)
	if template.Cwd != "" {
		required = append(required, template.Cwd)
	}
	var scripts []string
	scriptIndex := findScriptOperand(template)
	for index, arg := range template.Args {
		switch path, pathExists := sandbox.ResolvePathArgument(arg, template.Cwd); {
		case path == "":
		case !pathExists: // the sandbox rejects it, so the approver sees a path that becomes a grant once it exists
			grants.ReadOnly = append(grants.ReadOnly, path)
		case !sandbox.IsScript(path):
			if !isInsideAny(setting.ReadOnly, path) {
				grants.Writable = append(grants.Writable, path)
			}
		case index == scriptIndex || sandbox.HasScriptExtension(path):
			scripts = append(scripts, path)
		default: // the server may have written the #! line into a writable file, which must not grant access to the enclosing package
			required = append(required, path)
		}
	}
	for _, script := range scripts {
		if grants.FollowsWritableLink(script) {
			required = append(required, script) // the sandbox rejects it, unless its target is in a writable grant
		} else {
			required = append(required, sandbox.ListScriptPaths(script)...)
		}
	}
	// A read-only grant inside a writable one would remove the write access that the template requests.
	for _, path := range required {
		if !isInsideAny(grants.Writable, path) {
			grants.ReadOnly = append(grants.ReadOnly, path)
		}
	}
	return grants
}

// findScriptOperand returns the index of the argument that the template's command interprets, or -1.
func findScriptOperand(template connectors.Template) int {
	if !interpreterPattern.MatchString(filepath.Base(template.Command)) {
		return -1
	}
	return slices.IndexFunc(template.Args, func(arg string) bool { return !strings.HasPrefix(arg, "-") })
}

// isInsideAny reports whether path is one of the roots or is inside one, after symbolic links are resolved.
func isInsideAny(roots []string, path string) bool {
	resolved, err := filepath.EvalSymlinks(path)
	return err == nil && slices.ContainsFunc(roots, func(root string) bool {
		root, err := filepath.EvalSymlinks(root)
		return err == nil && sandbox.Contains(root, resolved)
	})
}
