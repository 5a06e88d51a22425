package invocation

import (
	"bytes"
	"encoding/json/jsontext"

	"toolgate/internal/platform/redact"
)

// The layouts of the messages that result filters apply to. A member whose layout is nil is the upstream's payload.

type members = map[string]*redact.Layout

var (
	identifierLayout = &redact.Layout{IsIdentifier: true}
	base64Layout     = &redact.Layout{IsBase64: true}

	annotationsLayout = &redact.Layout{Members: members{"audience": identifierLayout, "priority": identifierLayout, "lastModified": identifierLayout}}
	// resourceLayout is that of a resource's contents, and of an item of a listing.
	resourceLayout = &redact.Layout{Members: members{
		"uri": nil, "uriTemplate": nil, "name": nil, "text": nil, "blob": base64Layout, "_meta": nil,
		"mimeType": identifierLayout, "size": identifierLayout, "annotations": annotationsLayout,
	}}
	contentBlockLayout = &redact.Layout{Members: members{
		"type": identifierLayout, "text": nil, "data": base64Layout, "resource": resourceLayout, "uri": nil, "name": nil, "_meta": nil,
		"mimeType": identifierLayout, "size": identifierLayout, "annotations": annotationsLayout,
	}}
	// mcpLayout is the union of every MCP result, and of a JSON-RPC error.
	mcpLayout = &redact.Layout{Members: members{
		"resultType": identifierLayout, "ttlMs": identifierLayout, "cacheScope": identifierLayout, "nextCursor": identifierLayout, "_meta": nil,
		"content": contentBlockLayout, "structuredContent": nil, "isError": identifierLayout,
		"contents": resourceLayout, "resources": resourceLayout, "resourceTemplates": resourceLayout,
		"messages":   {Members: members{"role": identifierLayout, "content": contentBlockLayout}},
		"completion": {Members: members{"values": {}, "total": identifierLayout, "hasMore": identifierLayout}},
		"code":       identifierLayout, "message": nil, "data": nil,
	}}
	logLayout         = &redact.Layout{Members: members{"level": identifierLayout, "logger": nil, "data": nil, "_meta": nil}}
	elicitationLayout = &redact.Layout{Members: members{"mode": identifierLayout, "elicitationId": identifierLayout, "message": nil, "url": nil, "requestedSchema": {IsSchema: true}, "_meta": nil}}

	httpLayout       = &redact.Layout{Members: members{"status": identifierLayout, "headers": nil, "body": nil}}
	httpBase64Layout = &redact.Layout{Members: members{"status": identifierLayout, "headers": nil, "body": base64Layout, "bodyEncoding": identifierLayout}}
)

// selectLayout returns the layout of an upstream's response. It is nil for a connector that returns neither MCP nor an HTTP response.
func selectLayout(response jsontext.Value, isMCP bool) *redact.Layout {
	switch {
	case isMCP:
		return mcpLayout
	case !bytes.HasPrefix(response, []byte(`{"status":`)) || !bytes.Contains(response, []byte(`,"headers":`)):
		return nil
	case bytes.HasSuffix(response, []byte(`,"bodyEncoding":"base64"}`)):
		return httpBase64Layout
	}
	return httpLayout
}
