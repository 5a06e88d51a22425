package connectors

import "strings"

// EntryKind is the kind of a catalog entry. Only an MCP upstream has entries that are not tools.
type EntryKind string

// Values of EntryKind.
const (
	ToolEntry         EntryKind = "tool"
	PromptEntry       EntryKind = "prompt"
	InstructionsEntry EntryKind = "instructions" // its description is the text
	ResourcesEntry    EntryKind = "resources"    // one for all of a server's resources, since their list can differ by session
)

// The names of the entries that are not tools. Upstream.ListTools returns such an entry in the format of a tool definition.
const (
	InstructionsEntryName = "mcp:instructions"
	ResourcesEntryName    = "mcp:resources"
	PromptEntryPrefix     = "mcp:prompt:" // followed by the prompt's name
)

// ReservedNameReason is the SkippedTool.Reason of a tool for which IsReservedName is true.
const ReservedNameReason = "Its name is reserved for an MCP server's instructions, resources and prompts"

// GetEntryKind returns the kind of the entry with this name.
func GetEntryKind(name string) EntryKind {
	switch {
	case name == InstructionsEntryName:
		return InstructionsEntry
	case name == ResourcesEntryName:
		return ResourcesEntry
	case strings.HasPrefix(name, PromptEntryPrefix):
		return PromptEntry
	}
	return ToolEntry
}

// IsReservedName reports whether a rule that selects name could match an entry that is not a tool. No tool may have such a name.
func IsReservedName(name string) bool {
	return GetEntryKind(name) != ToolEntry || strings.HasPrefix(name, InstructionsEntryName+":") || strings.HasPrefix(name, ResourcesEntryName+":")
}

// ResourcesDefinition contains the members of a ResourcesEntry's definition that a review does not cover.
type ResourcesDefinition struct {
	URISchemes []string `json:"uriSchemes"` // of the resources and templates that discovery listed; sorted
	ListDigest string   `json:"listDigest"` // of their URIs and names, so that a refresh detects a change of the lists
}
