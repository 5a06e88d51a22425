package catalog

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
)

// splitLegacyVersion moves the connectors.LegacyDefinitionKey member of a generated definition to tool.legacy.
func (tool *upstreamTool) splitLegacyVersion() {
	var members map[string]jsontext.Value
	if !bytes.Contains(tool.definition, []byte(connectors.LegacyDefinitionKey)) || json.Unmarshal(tool.definition, &members) != nil || members[connectors.LegacyDefinitionKey] == nil {
		return
	}
	legacy := *tool
	legacy.definition = members[connectors.LegacyDefinitionKey]
	legacy.versionHash, legacy.schemaHash = parseDefinition(legacy.definition).computeHashes()
	delete(members, connectors.LegacyDefinitionKey)
	tool.definition, tool.legacy = jsonapi.MustMarshal(members), &legacy
}

// selectVersion returns the legacy version of tool if e has reviewed it, or is waiting for its review. Otherwise it returns tool.
func (tool upstreamTool) selectVersion(e *entryRow) upstreamTool {
	if e != nil && tool.legacy != nil && (tool.legacy.versionHash == e.VersionHash || tool.legacy.versionHash == e.UpstreamVersionHash) {
		return *tool.legacy
	}
	return tool
}

// GetListedDefinition returns the reviewed definition as clients receive it.
func (t *Tool) GetListedDefinition() jsontext.Value {
	if formatter, ok := t.Connection.Upstream.(connectors.ListingFormatter); ok {
		return formatter.FormatListing(t.Definition)
	}
	return t.Definition
}

// passDefinitions gives c's tool definitions to an upstream that is a connectors.DefinitionReceiver.
func (c *CompiledConnection) passDefinitions() {
	receiver, ok := c.Upstream.(connectors.DefinitionReceiver)
	if !ok {
		return
	}
	definitions := make([]jsontext.Value, 0, len(c.Tools))
	for _, t := range c.Tools {
		if !t.Removed || isFilteredOut(c.toolFilter, t.Name) {
			definitions = append(definitions, t.Definition)
		}
	}
	receiver.SetDefinitions(definitions)
}
