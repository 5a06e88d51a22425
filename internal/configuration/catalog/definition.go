package catalog

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"sync"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

const maxToolNameBytes = 512

var anyObjectSchema = jsontext.Value(`{"type":"object"}`)

// definition contains the unmodified fields of an MCP tool definition that a review covers.
type definition struct {
	Name         jsontext.Value `json:"name"`
	Title        jsontext.Value `json:"title"`
	Description  jsontext.Value `json:"description"`
	InputSchema  jsontext.Value `json:"inputSchema"`
	OutputSchema jsontext.Value `json:"outputSchema,omitzero"`
	Annotations  jsontext.Value `json:"annotations"`
}

// parseDefinition parses a definition that parseListing has validated.
func parseDefinition(raw jsontext.Value) (d definition) {
	_ = json.Unmarshal(raw, &d)
	return d
}

// getInputSchema returns InputSchema, or anyObjectSchema if it is not a JSON object.
func (d definition) getInputSchema() jsontext.Value {
	if d.InputSchema.Kind() != '{' {
		return anyObjectSchema
	}
	return d.InputSchema
}

func (d definition) findSchemaProblem() *string {
	if jsonapi.IsNull(d.InputSchema) {
		return nil
	}
	if err := toolschema.CheckCompiles(d.InputSchema); err != nil {
		return new(redact.RedactText(err.Error()))
	}
	return nil
}

func (d definition) classifyRisk() policy.Risk {
	if connectors.GetEntryKind(jsonapi.GetString(d.Name)) != connectors.ToolEntry {
		return policy.RiskRead
	}
	var h riskHints
	_ = json.Unmarshal(d.Annotations, &h) // missing or malformed annotations leave the hints empty
	return classifyRisk(jsonapi.GetString(d.Name), h)
}

func (d definition) computeHashes() (version, schema string) {
	d.InputSchema, d.Annotations = jsonapi.CoalesceObject(d.InputSchema), jsonapi.CoalesceObject(d.Annotations)
	return hashCanonicalJSON(jsonapi.MustMarshal(struct {
		Parts     definition  `json:",embed"`
		RiskLevel policy.Risk `json:"riskLevel"`
	}{d, d.classifyRisk()})), hashCanonicalJSON(d.InputSchema)
}

func hashCanonicalJSON(valid jsontext.Value) string {
	canonical, _ := jsonapi.Canonicalize(valid)
	sum := sha256.Sum256(canonical)
	return hex.EncodeToString(sum[:])
}

// upstreamTool is a tool in an upstream's current listing.
type upstreamTool struct {
	name                    string
	definition              jsontext.Value
	versionHash, schemaHash string
	findSchemaProblem       func() *string // compiles the schema lazily, at most once
	legacy                  *upstreamTool  // see connectors.LegacyDefinitionKey
}

// SkippedTool is a listed tool that could not be added to the catalog.
type SkippedTool struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// maxSkippedTools limits Connection.SkippedTools, which is stored in the connection's row.
const maxSkippedTools = 100

// toolListing is the parsed result of one listing of a connection's upstream.
type toolListing struct {
	startedAt time.Time // by the database's clock
	tools     []upstreamTool
	skipped   []SkippedTool
	// isGenerated means that the tools are generated from a document, so that one tool's arguments could select another.
	isGenerated bool
}

func parseListing(kind connectors.Kind, definitions []jsontext.Value, startedAt time.Time) toolListing {
	listing := toolListing{startedAt: startedAt, skipped: []SkippedTool{}, isGenerated: kind.DocumentKey != ""}
	seen := make(map[string]bool, len(definitions))
	for i, raw := range definitions {
		var d struct {
			definition
			Skipped jsontext.Value `json:"toolgate/skipped"` // as in connectors.Skipped
		}
		err := json.Unmarshal(raw, &d)
		name := jsonapi.GetString(d.Name)
		var reason string
		switch {
		case err != nil:
			reason = "Its definition is not a JSON object in UTF-8, or repeats a field"
		case d.Skipped != nil:
			reason = redact.RedactText(jsonapi.GetString(d.Skipped))
		case name == "" || len(name) > maxToolNameBytes || hasControlChars(name):
			reason = fmt.Sprintf("Its name must be text of 1 to %d bytes, with no control characters", maxToolNameBytes)
		case connectors.IsReservedName(name) && (!kind.IsMCP || connectors.GetEntryKind(name) == connectors.ToolEntry):
			reason = connectors.ReservedNameReason
		case seen[name]:
			reason = "An earlier tool has the same name"
		default:
			seen[name] = true
			tool := upstreamTool{name: name, definition: raw, findSchemaProblem: sync.OnceValue(d.findSchemaProblem)}
			if kind.HasValidSchemas {
				tool.findSchemaProblem = func() *string { return nil }
			}
			if tool.versionHash, tool.schemaHash = d.computeHashes(); kind.DocumentKey != "" {
				tool.splitLegacyVersion()
			}
			listing.tools = append(listing.tools, tool)
			continue
		}
		if len(listing.skipped) < maxSkippedTools {
			listing.skipped = append(listing.skipped, SkippedTool{Name: redact.RedactText(cmp.Or(name, fmt.Sprintf("tool %d of the list", i+1))), Reason: reason})
		}
	}
	return listing
}
