package mcpwire

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/platform/mcpproto"
)

// ParseListChanged returns the listChanged capabilities in an initialize or server/discover result.
func ParseListChanged(result jsontext.Value) mcpproto.ListChangedFilter {
	type capability struct {
		ListChanged bool `json:"listChanged"`
	}
	var decoded struct {
		Capabilities struct {
			Tools     capability `json:"tools"`
			Prompts   capability `json:"prompts"`
			Resources capability `json:"resources"`
		} `json:"capabilities"`
	}
	_ = json.Unmarshal(result, &decoded) // an invalid capability counts as absent
	declared := decoded.Capabilities
	return mcpproto.ListChangedFilter{Tools: declared.Tools.ListChanged, Prompts: declared.Prompts.ListChanged, Resources: declared.Resources.ListChanged}
}

// IsListChanged reports whether m notifies a change of the tool, prompt or resource list.
func (m Message) IsListChanged() bool {
	return m.Method == "notifications/tools/list_changed" || m.Method == "notifications/prompts/list_changed" || m.Method == "notifications/resources/list_changed"
}

// NewListenRequest returns the request that subscribes to notifications in the modern revision.
func NewListenRequest(filter mcpproto.NotificationFilter) Request {
	return params{Notifications: filter}.newRequest(mcpproto.ModernRevision, "subscriptions/listen", false)
}
