package catalog

import (
	"encoding/json/jsontext"
	"fmt"

	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/jsonapi"
)

// PrepareOrRepairArguments is PrepareArguments for a caller's request. If arguments are invalid, it tries again after
// toolschema.Schema.Repair. A charge is never repaired. The returned repair is nil if none was applied.
func (t *Tool) PrepareOrRepairArguments(arguments jsontext.Value) (jsontext.Value, *toolschema.ArgumentRepair, error) {
	prepared, err := t.PrepareArguments(arguments)
	if err == nil || t.Connection.Kind.ChargesCoins {
		return prepared, nil, err
	}
	repaired, repair := toolschema.GetCompiled(t.InputSchema).Repair(arguments)
	if repair == nil {
		return nil, nil, err
	}
	prepared, err = t.PrepareArguments(repaired)
	return prepared, repair, err
}

// maxListedDepth keeps a list of tools within the nesting limits of clients' JSON parsers, of which Rust's serde_json has the lowest, 128.
const maxListedDepth = 100

// WithheldReason is why MCP gateways do not list a tool for which IsWithheld is true.
var WithheldReason = fmt.Sprintf("Its definition is nested deeper than %d levels, which clients cannot parse", maxListedDepth)

// IsWithheld reports whether MCP gateways omit the tool from their lists. It can still be called.
func (t *Tool) IsWithheld() bool { return jsonapi.CheckDepth(t.Definition, maxListedDepth) != nil }
