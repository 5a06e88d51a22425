package invocation

import (
	"encoding/json/jsontext"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/mcpproto"
)

var listingMethods = []string{mcpproto.MethodListResources, mcpproto.MethodListTemplates, mcpproto.MethodComplete, mcpproto.MethodSubscribe}

// isListing reports whether an invocation of entry with toolName lists resources, completes an argument or subscribes to a resource. Its arguments
// are then not validated against the schema of entry, it requires no approval and consumes no limit, and it is never deduplicated.
func isListing(entry *catalog.Tool, toolName string) bool {
	return entry.IsNonTool && slices.Contains(listingMethods, toolName)
}

// isListingSQL is isListing for a row of invocations.
const isListingSQL = `(starts_with(upstream_tool_name, 'mcp:') AND
	tool_name IN ('` + mcpproto.MethodListResources + `', '` + mcpproto.MethodListTemplates + `', '` + mcpproto.MethodComplete + `', '` + mcpproto.MethodSubscribe + `'))`

// getUpstreamMethod returns the connectors.Call.Method of an invocation of entry with toolName.
func getUpstreamMethod(entry *catalog.Tool, toolName string) string {
	switch {
	case isListing(entry, toolName):
		return toolName
	case entry.EntryKind == connectors.PromptEntry:
		return mcpproto.MethodGetPrompt
	case entry.EntryKind == connectors.ResourcesEntry:
		return mcpproto.MethodReadResource
	}
	return ""
}

func (r Request) prepareArguments() (jsontext.Value, *toolschema.ArgumentRepair, error) {
	if isListing(r.Tool, r.ToolName) {
		return r.Arguments, nil, nil
	}
	return r.Tool.PrepareOrRepairArguments(r.Arguments)
}
