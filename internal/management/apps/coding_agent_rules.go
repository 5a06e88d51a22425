package apps

import (
	"fmt"

	"toolgate/connectors"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// The following constants are CEL. In them, c is a shell command, and p is a path or an argument.
const (
	// isUnknownPath is true for a path that the path functions reject, which would deny the call instead of requiring approval.
	isUnknownPath = `p.matches(r'^~|[\\\pC]')`

	isOutsideProject = `(` + isUnknownPath + ` || !path.within(path.resolve(args.cwd, p), args.project))`

	// isProtectedPath matches the files that make Git or a client run commands, or that configure the hook.
	isProtectedPath = `p.matches(r'(?i)(^|/)(\.git/(hooks|config)|\.(claude|gemini)/(settings[^/]*|hooks|skills|commands|agents)|\.codex|\.cursor/(hooks|mcp)\.json|\.mcp\.json)(/|$)')`

	isUnsafeShellTarget = `(` + isUnknownPath + ` || ` + isProtectedPath + ` ||
    !path.within(path.resolve(args.cwd, p), [args.project, "/tmp", "/private/tmp", "/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd"]))`

	// isUnsafeOperand is isUnsafeShellTarget for a program whose other operands are not paths, such as a URL or the script /x/d of sed.
	isUnsafeOperand = `(p.matches(r'^"?\$\{?HOME\b') || p.matches(r'^(~|\.\.)?/[\w./-]+$') && !p.matches(r'/[dp]$') && ` + isUnsafeShellTarget + `)`

	// isClientScratchPath matches the plans, memories and temporary files that the clients write outside the project.
	isClientScratchPath = `p.matches(r'/\.claude/(plans|projects/[^/]+/memory)/|/\.gemini/tmp/|^(/private)?/tmp/claude[^/]*/')`

	isCredentialPath = `p.matches(r'(?i)(^|[/=@])(\.(ssh|aws|azure|gnupg|kube|netrc|pgpass|git-credentials)|\.config/(gh|gcloud|toolgate)|\.local/share/toolgate|\.docker/config\.json|\.claude/\.credentials\.json|\.codex/auth\.json)(/|$)|(~|HOME\}?|/root|/(home|Users)/[^/]+)/\.(npmrc|pypirc)\b')`

	isAdminKeyPath = `p.matches(r'(?i)/admin\.key$')`

	isShell       = `c.program in ["sh", "bash", "zsh", "dash", "ash", "ksh", "fish", "source", "."]`
	isInterpreter = `c.program.matches(r'^(python[\d.]*|node|deno|bun|perl|ruby|php|pwsh)$')`

	// isDownload is true for a command that saves a file from another host.
	isDownload = `(c.program == "wget" || c.program == "curl" && (size(c.writes) > 0 || c.flags.exists(f, f in ["-O", "--remote-name"]) ||
    c.flags.exists(f, f in ["-o", "--output"]) && !("/dev/null" in c.operands))) &&
  !c.operands.exists(p, p.matches(r'^(http://)?(localhost|127\.0\.0\.1)(:\d+)?(/|$)'))`

	// isUnknownGitArgument is true for an expansion, unless it names a branch.
	isUnknownGitArgument = `p.matches(r'[$\x60{*?[]') && !p.matches(r'(?i)^"?\$(\{?\w*branch\w*\}?|\(git (branch --show-current|rev-parse --abbrev-ref HEAD)\))"?$')`
)

// matchAnyCommand returns an expression that is true if condition holds for a command of the script. Another rule handles a script that does not parse.
func matchAnyCommand(condition string) string {
	return "shell.isValid(args.command) && shell.commands(args.command).exists(c,\n  " + condition + ")"
}

func matchAnyWord(condition string) string {
	return matchAnyCommand(`(c.args + c.redirects.map(r, r.target)).exists(p, ` + condition + `)`)
}

// listCodingAgentRules returns the default rules for a coding agent's own tools. A call that matches none of them is allowed.
func listCodingAgentRules() []rules.PolicyFields {
	const adminKeyDescription = "An agent must not read Toolgate's admin key."
	return []rules.PolicyFields{
		newBlockRule("admin key in a command", adminKeyDescription, connectors.ClientShell, matchAnyWord(isAdminKeyPath)),
		newBlockRule("admin key", adminKeyDescription, connectors.ClientReadFile, `args.paths.exists(p, `+isAdminKeyPath+`)`),

		newClientRule("download that is executed", "The command runs code that it downloads.", connectors.ClientShell, matchAnyCommand(
			`c.inputs.exists(p, p in ["curl", "wget"]) && (`+isShell+` ||
    `+isInterpreter+` && ("-" in c.args || (size(c.operands) == 0 ? !("-m" in c.flags) :
      c.operands[0].startsWith("/dev/") || c.dynamic && c.operands[0].matches(r'[$\x60(]'))))`)+` ||
`+matchAnyCommand(isDownload)+` &&
`+matchAnyCommand(isShell+` && !("-c" in c.flags) && !c.operands.exists(p, p.endsWith("/activate")) || c.program == "chmod" ||
  `+isInterpreter+` && size(c.operands) > 0 &&
    shell.commands(args.command).exists(d, d.program in ["curl", "wget"] && (d.operands + d.writes).exists(p, ("/" + p).endsWith("/" + c.operands[0]) || p == c.operands[0]))`)),

		newClientRule("command that cannot be analyzed", "Toolgate cannot determine which programs the command runs.", connectors.ClientShell,
			`!shell.isValid(args.command) || shell.commands(args.command).exists(c,
  `+isShell+` && size(c.inputs) > 0 && !("-c" in c.flags) && (size(c.operands) == 0 || "-s" in c.flags || c.operands[0].matches(r'^(-$|<\(|/dev/)')) ||
  c.program == "apply_patch" ||
  c.program == "git" && (size(c.operands) > 0 && c.dynamic && c.args[0].matches(r'[$\x60{]') || !("--get" in c.flags) && c.args.exists(p, p.matches(r'(?i)^(alias\.|core\.hookspath)'))))`),

		newClientRule("force push", "The command overwrites or deletes history on a Git remote.", connectors.ClientShell, matchAnyCommand(
			`c.program == "git" && "push" in c.operands && !(c.operands[c.args[0] == "-C" && size(c.operands) > 1 ? 1 : 0] in ["stash", "commit", "log", "grep"]) && (
    c.dynamic && c.args.exists(p, `+isUnknownGitArgument+`) ||
    c.flags.exists(f, f in ["-f", "-d"] || f.matches(r'^--(for|de|m|pru)')) || c.operands.exists(p, p.matches(r'^[+:]')))`)),

		newClientRule("discarded work", "The command discards uncommitted changes.", connectors.ClientShell, matchAnyCommand(
			`c.program == "git" && ("reset" in c.operands && "--hard" in c.flags ||
    c.operands.exists(p, p in ["clean", "checkout", "switch"]) && c.flags.exists(f, f in ["-f", "--force", "--discard-changes"]) && !c.flags.exists(f, f in ["-n", "--dry-run"]) ||
    c.args == ["stash", "clear"] ||
    c.operands.exists(p, p in ["checkout", "restore"]) && "." in c.operands && !("--staged" in c.flags))`)),

		newClientRule("deletion outside the project", "The command deletes a path that may be outside the project, or deletes the whole project or its repository.", connectors.ClientShell, matchAnyCommand(
			`(c.program in ["rm", "rmdir", "unlink", "shred", "trash", "rimraf"] || c.program == "npx" && "rimraf" in c.operands) &&
    c.paths.exists(p, `+isOutsideProject+` || path.resolve(args.cwd, p) in [args.project, args.project + "/*"] ||
      p.matches(r'(^|/)\.(git(/|$)|(g|gi|git)\*)') && !p.endsWith(".lock")) ||
  c.program == "find" && ("-delete" in c.args || "rm" in c.args) &&
    (size(c.args) <= 2 || ".git" in c.args && !("-prune" in c.args) || "-delete" in c.args && c.paths.exists(p, `+isOutsideProject+`))`)),

		newClientRule("write outside the project", "The command writes a path that may be outside the project, or the settings of Git or of the client.", connectors.ClientShell, matchAnyCommand(
			`(c.writes + (
    c.program in ["tee", "mv", "touch", "truncate", "chmod", "chown", "chgrp"] ||
      c.program in ["cp", "ln", "install"] && c.flags.exists(f, f == "-t") ? c.paths :
    size(c.paths) > 0 && (c.program in ["cp", "ln", "install", "rsync"] || c.program == "tar" && size(c.args) > 1 && c.args[size(c.args) - 2] == "-C" ||
      c.program in ["sed", "perl"] && c.flags.exists(f, f in ["-i", "--in-place"])) ? [c.paths[size(c.paths) - 1]] : []
  )).exists(p, `+isUnsafeShellTarget+`) ||
  (c.program in ["sed", "perl"] && c.flags.exists(f, f in ["-i", "--in-place"]) ||
    c.program in ["curl", "wget"] && c.flags.exists(f, f in ["-o", "-O", "-P", "--output"])) && c.operands.exists(p, `+isUnsafeOperand+`) ||
  c.program == "dd" && c.operands.exists(p, p.startsWith("of=") && !p.matches(r'^of=(/dev/null|(/tmp/)?\w[\w.-]*(/\w[\w.-]*)*)$')) || "--target-directory" in c.flags`)),

		newClientRule("privileged command", "The command changes the system, or runs as another user.", connectors.ClientShell, matchAnyCommand(
			`c.program in ["sudo", "doas", "pkexec", "shutdown", "reboot", "halt", "poweroff", "fdisk", "parted", "wipefs", "toolgate"] || c.program.startsWith("mkfs") ||
  c.program == "crontab" && !("-l" in c.flags)`)),

		newClientRule("release or deployment", "The command publishes a release, or changes a deployment or a remote repository.", connectors.ClientShell, matchAnyCommand(
			`c.program in ["npm", "pnpm", "yarn", "bun", "cargo", "poetry", "uv", "twine", "gem", "docker", "podman"] &&
    c.operands.exists(p, p in ["publish", "unpublish", "upload", "push"]) && !("--dry-run" in c.flags) &&
    !(c.operands[0] in ["test", "exec", "logs"] || c.operands[0] == "run" && c.operands[1] != "publish") ||
  c.program == "docker" && "--push" in c.flags ||
  c.program in ["terraform", "tofu", "pulumi", "kubectl", "helm"] && c.operands.exists(p, p in ["apply", "destroy", "delete", "up", "install", "upgrade", "uninstall"]) ||
  c.program == "gh" && size(c.operands) > 1 && !(c.operands[1] in ["list", "view", "comment"] || c.operands[0] in ["pr", "issue"] && c.operands[1] == "create") &&
    (c.operands.exists(p, p in ["delete", "DELETE", "merge"]) || "release" in c.operands && "create" in c.operands)`)),

		newClientRule("credentials in a command", "The command names a credential store.", connectors.ClientShell, matchAnyWord(isCredentialPath)),
		newClientRule("credentials", "The call reads a credential store.", connectors.ClientReadFile, `args.paths.exists(p, `+isCredentialPath+`)`),

		newClientRule("edit outside the project", "The call changes a file outside the project, or the settings of Git or of the client.", connectors.ClientWriteFile,
			`args.paths.exists(p, `+isOutsideProject+` && !`+isClientScratchPath+` ||
  `+isProtectedPath+`)`),

		newClientRule("other MCP server", "The call goes directly to an MCP server, and the tool's name does not indicate a read.", connectors.ClientMCP,
			`!args.tool.matches(r'^(read|get|list|search|find|describe|show|view|lookup|count|inspect)([A-Z_-]|$)') || args.tool.matches(r'(?i)[_-](and|or|then)[_-]')`),
		newClientRule("unknown tool", "Toolgate does not know what this tool does.", connectors.ClientOther, `true`),
	}
}

// newClientRule returns a policy that requires approval for an otherwise allowed call of tool for which expression is true.
func newClientRule(name, description, tool, expression string) rules.PolicyFields {
	return rules.PolicyFields{
		Name: "Coding agents: " + name, Description: &description, PolicyType: policy.TypeRequireApproval, Priority: approvalRulePriority, Enabled: true,
		Selectors:  fmt.Appendf(nil, `{"toolName":"%s.%s"}`, connectors.ClientConnectionKey, tool),
		Conditions: jsonapi.MustMarshal(map[string]string{"expression": expression}), Config: defaultApprovalConfig,
	}
}

func newBlockRule(name, description, tool, expression string) rules.PolicyFields {
	rule := newClientRule(name, description, tool, expression)
	rule.PolicyType, rule.Config = policy.TypeBlock, nil
	return rule
}
