package mcp

import (
	"fmt"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/configuration/gateway"
)

// maxInstructionsBytes bounds a gateway's combined instructions. An upstream's instructions that would exceed it are omitted whole.
const maxInstructionsBytes = 256 << 10

// buildInstructions returns the reviewed instructions of the upstreams that the caller may use.
// Each text follows a heading that names its upstream, unless it is the only one and names have no prefix.
func buildInstructions(x *exchange) string {
	if !x.gateway.AllowsAction(x.Actor.TokenID, gateway.ListAction) {
		return ""
	}
	visible, hasPrefixes := listVisibleEntries(x, connectors.InstructionsEntry), x.gateway.ToolNaming != gateway.UpstreamNaming
	if len(visible) == 1 && !hasPrefixes {
		return visible[0].Description
	}
	var sections []string
	byteCount := 0
	for _, entry := range visible {
		section := fmt.Sprintf("# Instructions of the server %q\n\n", entry.Connection.Key)
		if hasPrefixes {
			section += fmt.Sprintf("The names of its tools and prompts start with %q.\n\n", entry.Connection.Key+"__")
		}
		if section += entry.Description; byteCount+len(section) <= maxInstructionsBytes {
			sections, byteCount = append(sections, section), byteCount+len(section)
		}
	}
	return strings.Join(sections, "\n\n")
}
