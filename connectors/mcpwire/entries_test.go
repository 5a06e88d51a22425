package mcpwire

import (
	"context"
	"encoding/json/jsontext"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

// listEntriesAsJSON runs ListEntries against a server that rejects each method without a result in resultsByMethod.
func listEntriesAsJSON(t *testing.T, server ServerInfo, resultsByMethod map[string]string) (string, error) {
	instanceLimits := limits.Limits{ToolsPerCompany: 10, ResultBytes: 1 << 20, JSONDepth: 20}
	entries, err := ListEntries(t.Context(), instanceLimits, server, func(_ context.Context, method, _ string) (Message, error) {
		if result, found := resultsByMethod[method]; found {
			return Message{Result: jsontext.Value(result)}, nil
		}
		return Message{}, (&RPCError{Code: mcpproto.CodeMethodNotFound}).ToFailure()
	})
	return string(jsonapi.MustMarshal(entries)), err
}

func TestListEntriesRequiresToolsOnlyIfDeclaredOrAlone(t *testing.T) {
	results := map[string]string{"resources/list": `{"resources": [{"uri": "DOCS://a"}, {"uri": "no-scheme"}]}`}
	entries, err := listEntriesAsJSON(t, ServerInfo{HasResources: true}, results)
	require.NoError(t, err)
	assert.Contains(t, entries, `"uriSchemes":["docs"]`)
	for _, server := range []ServerInfo{{}, {HasTools: true, HasResources: true}} {
		_, err = listEntriesAsJSON(t, server, results)
		assert.Error(t, err)
	}
}

func TestListEntriesSkipsOnlyInvalidEntries(t *testing.T) {
	results := map[string]string{"tools/list": `{"tools": [{"name": "search"}, {"name": "mcp:prompt:refund"}]}`}
	server := ServerInfo{HasTools: true, HasPrompts: true, Instructions: strings.Repeat("x", maxInstructionsBytes+1)}
	entries, err := listEntriesAsJSON(t, server, results)
	require.NoError(t, err)
	assert.Contains(t, entries, `{"name":"search"}`)
	for _, name := range []string{"mcp:prompt:refund", "mcp:instructions", "prompts/list"} {
		assert.Contains(t, entries, `{"name":"`+name+`","toolgate/skipped":`)
	}

	results["prompts/list"] = `{"prompts": [7, {"name": "twice", "arguments": [{"name": "a"}, {"name": "a", "description": "not covered by a review"}]},
		{"name": "valid", "description": null, "inputSchema": {}, "arguments": [{"name": "a", "description": "An order", "required": true}]}]}`
	entries, err = listEntriesAsJSON(t, server, results)
	require.NoError(t, err)
	assert.Contains(t, entries, `{"name":"mcp:prompt:twice","toolgate/skipped":`)
	assert.Contains(t, entries, `{"name":"mcp:prompt:valid","description":null,"inputSchema":{"type":"object",`+
		`"properties":{"a":{"type":"string","description":"An order"}},"required":["a"],"additionalProperties":{"type":"string"}}`)
}
