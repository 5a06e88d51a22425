package catalog

import (
	"encoding/json/v2"
	"slices"
	"strings"

	"toolgate/connectors"
)

// gatewayNamePrefixes precede the exposed name in the GatewayName of an entry that is not a tool. A tool's GatewayName has no colon.
var gatewayNamePrefixes = map[connectors.EntryKind]string{
	connectors.PromptEntry:       connectors.PromptEntryPrefix,
	connectors.InstructionsEntry: connectors.InstructionsEntryName + ":",
	connectors.ResourcesEntry:    connectors.ResourcesEntryName + ":",
}

// allocateNonToolNames returns the GatewayName and BareName of a new entry that is not a tool, and adds them to the sets.
func allocateNonToolNames(e *entryRow, key string, gatewayNames, bareNames nameSet) (gatewayName, bareName string) {
	prefix := gatewayNamePrefixes[e.Kind]
	if promptName, isPrompt := strings.CutPrefix(e.Name, connectors.PromptEntryPrefix); isPrompt {
		return gatewayNames.allocatePrefixedName(prefix, key, promptName), bareNames.allocatePrefixedName(prefix, "", promptName)
	}
	return gatewayNames.allocatePrefixedName(prefix, "", key), e.Name
}

// GetExposedName returns a prompt's prefixed name, or the namespace of a connection's resources. Each is unique in the company.
func (t *Tool) GetExposedName() string {
	return strings.TrimPrefix(t.GatewayName, gatewayNamePrefixes[t.EntryKind])
}

// GetUpstreamName returns the name of a tool or prompt at its upstream.
func (t *Tool) GetUpstreamName() string {
	if t.EntryKind == connectors.PromptEntry {
		return strings.TrimPrefix(t.Name, connectors.PromptEntryPrefix)
	}
	return t.Name
}

// ListByKind returns the entries of a kind other than connectors.ToolEntry, sorted by GatewayName. It includes disabled and removed entries.
func (c *Catalog) ListByKind(kind connectors.EntryKind) []*Tool { return c.byKind[kind] }

func (c *Catalog) addNonTool(t *Tool) {
	c.byKind[t.EntryKind] = append(c.byKind[t.EntryKind], t)
	if t.EntryKind == connectors.ResourcesEntry && !t.Removed {
		var d connectors.ResourcesDefinition
		_ = json.Unmarshal(t.Definition, &d) // a template's declared definition may have no schemes
		t.Connection.Resources, t.Connection.URISchemes = t, d.URISchemes
	}
}

// IsTool reports whether the entry is a tool, as opposed to instructions, a prompt or resources.
func (e Entry) IsTool() bool { return e.EntryKind == connectors.ToolEntry }

// FilterTools returns the entries that are tools.
func FilterTools(entries []Entry) []Entry {
	return slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return !e.IsTool() })
}

func (l toolListing) countTools() (toolCount int) {
	for _, tool := range l.tools {
		if connectors.GetEntryKind(tool.name) == connectors.ToolEntry {
			toolCount++
		}
	}
	return toolCount
}
