package mcp

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"strings"

	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const (
	maskingMetaKey   = "toolgate/masked"
	maskingNoticeURI = "toolgate://notice/masked"
)

// addMaskingToResult returns result unchanged unless a filter masked part of it.
// A strict client discards a result that violates the tool's outputSchema, unless it is an isError result without structuredContent.
func addMaskingToResult(result [][]byte, inv *invocation.Invocation) [][]byte {
	masking := inv.GetMasking()
	if masking == nil || result == nil {
		return result
	}
	if inv.FilterReport.ViolatesSchema {
		members := parseObject(bytes.Join(result, nil))
		text := "The masked result does not satisfy the tool's output schema, so it is returned as text: " + string(members["structuredContent"])
		if inv.Error == nil {
			text = "The call ran and succeeded, and a retry would repeat its effect. " + text
		}
		delete(members, "structuredContent")
		members["isError"], members["content"] = jsontext.Value("true"), appendItem(members["content"], mcpproto.NewTextBlock(text))
		result = [][]byte{jsonapi.MustMarshal(members)}
	}
	return appendNotice(result, masking.Notice, maskingMetaKey, masking)
}

// addMaskingToEntry appends the notice to the members of a prompt or resource result, since most clients hide _meta from the model.
// An MCP App's resource gets none, because it is rendered for the user, and must have exactly one item.
func addMaskingToEntry(r request, members map[string]jsontext.Value, masking *invocation.Masking) {
	switch {
	case r.message.Method == mcpproto.MethodGetPrompt:
		members["messages"] = appendItem(members["messages"], struct {
			Role    string             `json:"role"`
			Content mcpproto.TextBlock `json:"content"`
		}{"user", mcpproto.NewTextBlock(masking.Notice)})
	case !strings.HasPrefix(r.params.URI, "ui://"):
		members["contents"] = appendItem(members["contents"], struct {
			URI      string `json:"uri"`
			MIMEType string `json:"mimeType"`
			Text     string `json:"text"`
		}{maskingNoticeURI, "text/plain", masking.Notice})
	}
}

// appendItem treats an absent or malformed array as empty.
func appendItem(array jsontext.Value, item any) jsontext.Value {
	var items []jsontext.Value
	_ = json.Unmarshal(array, &items)
	return jsonapi.MustMarshal(append(items, jsonapi.MustMarshal(item)))
}
