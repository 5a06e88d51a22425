package catalog

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/jsonapi"
)

// alignWithEntry returns tool with the schemas of a version that e stores, if it differs from that version only by equivalent schemas.
// The version's hashes therefore remain, and with them its review, trust rules and waiting approvals. e may be nil.
func (tool upstreamTool) alignWithEntry(e *entryRow) upstreamTool {
	if e == nil || tool.versionHash == e.VersionHash {
		return tool
	}
	if aligned, ok := tool.adoptSchemas(e.UpstreamDefinition, e.UpstreamVersionHash); ok {
		return aligned
	}
	aligned, _ := tool.adoptSchemas(e.Definition, e.VersionHash)
	return aligned
}

// adoptSchemas replaces each schema of tool with the equivalent one in stored. It returns tool and false unless the result has storedHash.
func (tool upstreamTool) adoptSchemas(stored jsontext.Value, storedHash string) (upstreamTool, bool) {
	var members, storedMembers map[string]jsontext.Value
	if json.Unmarshal(stored, &storedMembers) != nil || json.Unmarshal(tool.definition, &members) != nil {
		return tool, false
	}
	for _, name := range []string{"inputSchema", "outputSchema"} {
		if toolschema.AreEquivalent(members[name], storedMembers[name]) {
			members[name] = storedMembers[name]
		}
	}
	aligned := tool
	aligned.definition = jsonapi.MustMarshal(members)
	if aligned.versionHash, aligned.schemaHash = parseDefinition(aligned.definition).computeHashes(); aligned.versionHash != storedHash {
		return tool, false
	}
	return aligned, true
}
