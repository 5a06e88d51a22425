// Package mcpproto contains the MCP definitions that the server (api/mcp) and the clients (connectors) share:
// protocol revisions, JSON-RPC types and HTTP headers.
package mcpproto

import "encoding/json/jsontext"

// Revisions are dates, so they can be compared as strings.
const (
	// ModernRevision is the first stateless revision. All earlier ("legacy") revisions begin with an initialize handshake.
	ModernRevision = "2026-07-28"
	// LatestLegacyRevision is the revision that Toolgate requests in initialize.
	LatestLegacyRevision = "2025-11-25"
	// OldestServedRevision is the first with streamable HTTP, and the default for a request without VersionHeader.
	OldestServedRevision = "2025-03-26"
	// OldestUpstreamRevision is the oldest that an upstream may negotiate.
	OldestUpstreamRevision = "2024-11-05"
)

var (
	// ServedRevisions are the revisions that a gateway accepts, newest first.
	ServedRevisions = []string{ModernRevision, LatestLegacyRevision, "2025-06-18", OldestServedRevision}
	// LegacyRevisions are the revisions that an upstream may return from initialize, newest first.
	LegacyRevisions = []string{LatestLegacyRevision, "2025-06-18", OldestServedRevision, OldestUpstreamRevision}
)

// LogMethod is the notification that carries a server's log message.
const LogMethod = "notifications/message"

// JSON-RPC error codes.
const (
	CodeParseError         = -32700
	CodeInvalidRequest     = -32600
	CodeMethodNotFound     = -32601
	CodeInvalidParams      = -32602
	CodeInternalError      = -32603
	CodeServerError        = -32000
	CodeHeaderMismatch     = -32020
	CodeMissingCapability  = -32021
	CodeUnsupportedVersion = -32022
)

// Request is a JSON-RPC request, or a notification if ID is empty. ID and Params are not decoded, so numbers stay exact.
type Request struct {
	JSONRPC string         `json:"jsonrpc"`
	ID      jsontext.Value `json:"id,omitzero"`
	Method  string         `json:"method,omitzero"`
	Params  jsontext.Value `json:"params,omitzero"`
}

// Error is the error member of a JSON-RPC response.
type Error[Data any] struct {
	Code    int64  `json:"code"`
	Message string `json:"message"`
	Data    Data   `json:"data,omitzero"`
}

// ListChangedFilter selects the lists whose changes a server reports.
type ListChangedFilter struct {
	Tools     bool `json:"toolsListChanged,omitzero"`
	Prompts   bool `json:"promptsListChanged,omitzero"`
	Resources bool `json:"resourcesListChanged,omitzero"`
}

// Implementation is the value of clientInfo and serverInfo.
type Implementation struct {
	Name    string `json:"name"`
	Version string `json:"version"`
}

// TextBlock is a text content block of a tool result.
type TextBlock struct {
	Type string `json:"type"`
	Text string `json:"text"`
}

// NewTextBlock returns a content block of type "text".
func NewTextBlock(text string) TextBlock { return TextBlock{Type: "text", Text: text} }
