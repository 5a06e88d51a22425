package mcp

import (
	"crypto/rand"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"strconv"
	"strings"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// modesSeparator precedes the elicitation modes at the end of a session ID.
const modesSeparator = ".e"

// appsSessionPrefix starts the session ID of a client that has declared the MCP Apps extension.
const appsSessionPrefix = "ui-"

// newSessionID returns the session ID for a client that sent initializeParams. No state is stored for it. It distinguishes the
// request IDs of clients that share a token, and carries the client's capabilities to every replica.
func newSessionID(initializeParams jsontext.Value) string {
	var declared struct {
		Capabilities struct {
			Elicitation jsontext.Value `json:"elicitation"`
			Extensions  jsontext.Value `json:"extensions"`
		} `json:"capabilities"`
	}
	_ = json.Unmarshal(initializeParams, &declared) // a client may send initialize without params
	id := rand.Text()
	if !jsonapi.IsNull(parseObject(declared.Capabilities.Extensions)[mcpproto.AppsExtension]) {
		id = appsSessionPrefix + id
	}
	if modes := mcpproto.ParseElicitationModes(declared.Capabilities.Elicitation); modes != 0 {
		return id + modesSeparator + strconv.Itoa(int(modes))
	}
	return id
}

// parseSessionModes returns the elicitation modes in sessionID.
func parseSessionModes(sessionID string) mcpproto.ElicitationModes {
	_, suffix, found := strings.Cut(sessionID, modesSeparator)
	if !found {
		return 0
	}
	modes, _ := strconv.Atoi(suffix)
	return mcpproto.ElicitationModes(modes) & mcpproto.AllElicitationModes
}
