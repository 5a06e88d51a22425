package clienthook

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"path"
	"regexp"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/jsonapi"
)

var (
	// patchPathPattern matches the headers of Codex's apply_patch format, whose parser trims each line.
	patchPathPattern = regexp.MustCompile(`(?m)^[\s\pZ\v\x{85}]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.*?)[\s\pZ\v\x{85}]*$`)
	urlPattern       = regexp.MustCompile(`(?i)\bhttps?://\S+`)
)

// normalizeCall returns the tool of connectors.ClientTransport for the call in event, and its arguments.
// A tool whose input lacks the expected members is connectors.ClientOther, like an unknown one.
func (c *client) normalizeCall(event Event, options Options) (tool string, arguments connectors.ClientArguments) {
	project := options.Project
	if project == "" && len(event.WorkspaceRoots) > 0 {
		project = event.WorkspaceRoots[0]
	}
	arguments = connectors.ClientArguments{
		Client: c.name, Tool: event.ToolName, Input: event.ToolInput,
		Directory: path.Clean(cmp.Or(event.Directory, project)), Project: path.Clean(cmp.Or(project, event.Directory)),
	}
	if server, name, isMCP := parseMCPName(event); isMCP {
		arguments.Server, arguments.Tool = &server, name
		return connectors.ClientMCP, arguments
	}
	var input map[string]jsontext.Value
	mapping, isKnown := c.tools[event.ToolName]
	if !isKnown || json.Unmarshal(event.ToolInput, &input) != nil {
		return connectors.ClientOther, arguments
	}
	values := collectStrings(input, mapping.keys)
	if mapping.isPatch {
		values = listPatchPaths(strings.Join(values, "\n"))
	}
	if len(values) == 0 && mapping.tool == connectors.ClientReadFile { // a search of the working directory
		values = []string{"."}
	} else if len(values) == 0 && mapping.tool != connectors.ClientMCP {
		return connectors.ClientOther, arguments
	}

	text := strings.Join(values, " ")
	switch mapping.tool {
	case connectors.ClientMCP:
		arguments.Server, arguments.Tool = &text, "read_resource"
	case connectors.ClientShell:
		// Without Input, which includes a description, a trust rule for these arguments matches the same command again.
		arguments.Command, arguments.Input = &text, nil
		if directories := collectStrings(input, mapping.directoryKeys); len(directories) > 0 {
			arguments.Directory = resolvePath(directories[0], arguments.Directory, options.Home)
		}
	case connectors.ClientWebFetch:
		arguments.URLs = append([]string{}, urlPattern.FindAllString(text, -1)...)
	case connectors.ClientWebSearch:
		arguments.Query = &text
	default:
		for _, value := range values {
			arguments.Paths = append(arguments.Paths, resolvePath(value, arguments.Directory, options.Home))
		}
	}
	return mapping.tool, arguments
}

// getCallRef identifies a call without an ID, as in Gemini CLI, by its normalized arguments.
// It omits the input of a known tool, because Gemini CLI's grep_search changes that while it runs.
func (c *client) getCallRef(event Event, options Options) invocation.ClientCallRef {
	ref := invocation.ClientCallRef{SessionID: event.getSessionID(), CallID: event.ToolUseID}
	if ref.CallID != "" {
		return ref
	}
	tool, arguments := c.normalizeCall(event, options)
	if tool != connectors.ClientMCP && tool != connectors.ClientOther {
		arguments.Input = nil
	}
	encoded, _ := jsonapi.Marshal(arguments) // a call whose arguments cannot be encoded is not admitted
	ref.CallID = string(encoded)
	return ref
}

// parseMCPName returns an empty server for Cursor, which does not report it.
func parseMCPName(event Event) (server, tool string, isMCP bool) {
	if event.MCPContext.ServerName != "" {
		return event.MCPContext.ServerName, event.MCPContext.ToolName, true
	}
	if name, hasPrefix := strings.CutPrefix(event.ToolName, "mcp__"); hasPrefix {
		return strings.Cut(name, "__")
	}
	tool, isMCP = strings.CutPrefix(event.ToolName, "MCP:")
	return "", tool, isMCP
}

// collectStrings returns the values of the members of input named keys that are a non-empty string or a list of strings.
func collectStrings(input map[string]jsontext.Value, keys []string) (values []string) {
	for _, key := range keys {
		var value string
		var list []string
		if json.Unmarshal(input[key], &value) == nil && value != "" {
			values = append(values, value)
		} else if json.Unmarshal(input[key], &list) == nil {
			values = append(values, list...)
		}
	}
	return values
}

func listPatchPaths(patch string) (paths []string) {
	for _, match := range patchPathPattern.FindAllStringSubmatch(patch, -1) {
		paths = append(paths, match[1])
	}
	return paths
}

// resolvePath returns name as a clean absolute path. It trims name and expands a leading ~, as Claude Code does. It cannot follow symbolic links.
func resolvePath(name, directory, home string) string {
	switch name = strings.TrimSpace(name); {
	case name == "~", strings.HasPrefix(name, "~/"):
		return path.Join("/", home, name[1:])
	case path.IsAbs(name):
		return path.Clean(name)
	}
	return path.Join(directory, name)
}
