package clienthook

import (
	"toolgate/connectors"
)

// Output is the JSON that a hook prints. Each client reads different fields, and {} leaves the decision to its own permission settings.
type Output struct {
	// Claude Code and Codex.
	HookSpecificOutput *PermissionOutput `json:"hookSpecificOutput,omitzero"`
	// Gemini CLI.
	Decision string `json:"decision,omitzero"`
	Reason   string `json:"reason,omitzero"`
	// Cursor.
	Permission   string `json:"permission,omitzero"`
	AgentMessage string `json:"agent_message,omitzero"`
	UserMessage  string `json:"user_message,omitzero"`
}

// PermissionOutput is the denial of Claude Code and Codex.
type PermissionOutput struct {
	HookEventName            string `json:"hookEventName"`
	PermissionDecision       string `json:"permissionDecision"`
	PermissionDecisionReason string `json:"permissionDecisionReason"`
}

// client describes one coding agent's hook format.
type client struct {
	name          string
	tools         map[string]toolMapping
	internalTools []string // they affect only the conversation, or start a subagent whose own calls reach the hook
	passOutput    Output
	formatDenial  func(reason string) Output
}

// toolMapping maps one of a client's tools to a tool of connectors.ClientTransport.
type toolMapping struct {
	tool          string
	keys          []string // the members of tool_input that contain the command, the paths, the URLs or the query
	directoryKeys []string // those that replace the working directory
	isPatch       bool     // the member is a patch that names the paths
}

func mapTool(tool string, keys ...string) toolMapping { return toolMapping{tool: tool, keys: keys} }

func mapShell(directoryKeys ...string) toolMapping {
	return toolMapping{tool: connectors.ClientShell, keys: []string{"command"}, directoryKeys: directoryKeys}
}

func formatPermissionDenial(reason string) Output {
	return Output{HookSpecificOutput: &PermissionOutput{HookEventName: "PreToolUse", PermissionDecision: "deny", PermissionDecisionReason: reason}}
}

var (
	// The clients, and the versions of one client, use different names for a path.
	pathKeys     = []string{"file_path", "notebook_path", "absolute_path", "path", "paths", "dir_path", "target_file", "target_directory", "filePath"}
	readMapping  = mapTool(connectors.ClientReadFile, pathKeys...)
	writeMapping = mapTool(connectors.ClientWriteFile, pathKeys...)
	// resourceMapping is for a client's tool that reads a resource of an MCP server.
	resourceMapping = mapTool(connectors.ClientMCP, "server")
)

var claudeCode = &client{
	name: "claude-code", formatDenial: formatPermissionDenial,
	tools: map[string]toolMapping{
		"Bash": mapShell(), "Monitor": mapShell(), "ReadMcpResourceTool": resourceMapping,
		"Read": readMapping, "Glob": readMapping, "Grep": readMapping, "LS": readMapping, "LSP": readMapping, "NotebookRead": readMapping,
		"Write": writeMapping, "Edit": writeMapping, "MultiEdit": writeMapping, "NotebookEdit": writeMapping,
		"WebFetch": mapTool(connectors.ClientWebFetch, "url"), "WebSearch": mapTool(connectors.ClientWebSearch, "query"),
	},
	internalTools: []string{
		"Agent", "Task", "AskUserQuestion", "BashOutput", "EnterPlanMode", "ExitPlanMode", "KillShell", "ListMcpResourcesTool", "Skill", "StructuredOutput",
		"CronList", "ReadNotifications", "ReportFindings", "ScheduleWakeup", "TaskCreate", "TaskGet", "TaskList", "TaskOutput", "TaskStop", "TaskUpdate", "TodoWrite", "ToolSearch",
	},
}

var codex = &client{
	name: "codex", formatDenial: formatPermissionDenial,
	tools: map[string]toolMapping{
		"Bash": mapShell("workdir"), "view_image": readMapping, "read_mcp_resource": resourceMapping,
		"apply_patch": {tool: connectors.ClientWriteFile, keys: []string{"command"}, isPatch: true},
	},
	internalTools: []string{
		"close_agent", "list_mcp_resource_templates", "list_mcp_resources", "request_user_input", "resume_agent", "send_input", "spawn_agent", "tool_search", "update_plan", "wait_agent",
		"create_goal", "get_goal", "update_goal",
		// Codex joins a namespace and a name without a separator.
		"clockcurr_time", "clocksleep", "multi_agent_v1close_agent", "multi_agent_v1resume_agent", "multi_agent_v1send_input", "multi_agent_v1wait_agent",
		"collaborationfollowup_task", "collaborationinterrupt_agent", "collaborationlist_agents", "collaborationsend_message", "collaborationspawn_agent", "collaborationwait_agent",
	},
}

var geminiCLI = &client{
	name: "gemini-cli", formatDenial: func(reason string) Output { return Output{Decision: "deny", Reason: reason} },
	tools: map[string]toolMapping{
		"run_shell_command": mapShell("dir_path", "directory"),
		"read_file":         readMapping, "list_directory": readMapping, "glob": readMapping, "grep_search": readMapping, "search_file_content": readMapping,
		"read_many_files": mapTool(connectors.ClientReadFile, "include", "paths"),
		"write_file":      writeMapping, "replace": writeMapping, "read_mcp_resource": resourceMapping,
		"web_fetch": mapTool(connectors.ClientWebFetch, "url", "prompt"), "google_web_search": mapTool(connectors.ClientWebSearch, "query"),
	},
	internalTools: []string{
		"activate_skill", "ask_user", "cli_help", "codebase_investigator", "complete_task", "enter_plan_mode", "exit_plan_mode", "get_internal_docs",
		"invoke_agent", "list_background_processes", "list_mcp_resources", "read_background_output", "update_topic", "write_todos",
		"tracker_add_dependency", "tracker_create_task", "tracker_get_task", "tracker_list_tasks", "tracker_update_task", "tracker_visualize",
	},
}

var cursor = &client{
	name: "cursor", passOutput: Output{Permission: "allow"},
	formatDenial: func(reason string) Output {
		return Output{Permission: "deny", AgentMessage: reason, UserMessage: reason}
	},
	tools: map[string]toolMapping{
		"Shell": mapShell("working_directory", "cwd"),
		"Read":  readMapping, "Grep": readMapping, "Glob": readMapping, "List": readMapping, "ReadLints": readMapping,
		"Write": writeMapping, "Edit": writeMapping, "Delete": writeMapping,
		"WebFetch": mapTool(connectors.ClientWebFetch, "url"), "WebSearch": mapTool(connectors.ClientWebSearch, "search_term", "query"),
	},
	internalTools: []string{"Task", "TodoWrite"},
}

// clients maps the values of --client to their formats.
var clients = map[string]*client{"claude-code": claudeCode, "claude": claudeCode, "codex": codex, "gemini-cli": geminiCLI, "gemini": geminiCLI, "cursor": cursor}
