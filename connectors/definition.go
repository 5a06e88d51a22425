package connectors

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/platform/jsonapi"
)

// LegacyDefinitionKey is the member of a generated tool definition that contains the definition that an earlier release generated from the
// same source. The catalog uses it for a tool whose reviewed version it is, so that an upgrade quarantines nothing.
const LegacyDefinitionKey = "toolgate/legacy"

// DefinitionReceiver is an Upstream that validates a call against the connection's other tools.
type DefinitionReceiver interface {
	// SetDefinitions receives the reviewed definitions of the tools that are not removed or that the ToolFilter omits, once and before any call.
	SetDefinitions([]jsontext.Value)
}

// ListingFormatter is an Upstream whose definitions are listed to clients in another form than is stored and hashed.
type ListingFormatter interface {
	FormatListing(definition jsontext.Value) jsontext.Value
}

// OmitNonDestructiveHint returns a generated definition without destructiveHint: false, which declares that a tool only adds data.
func OmitNonDestructiveHint(definition jsontext.Value) jsontext.Value {
	var decoded struct {
		Annotations    map[string]jsontext.Value `json:"annotations"`
		UnknownMembers jsontext.Value            `json:",embed"`
	}
	if json.Unmarshal(definition, &decoded) != nil || decoded.Annotations["destructiveHint"].Kind() != 'f' || decoded.Annotations["readOnlyHint"].Kind() == 't' {
		return definition
	}
	delete(decoded.Annotations, "destructiveHint")
	return jsonapi.MustMarshal(decoded)
}
