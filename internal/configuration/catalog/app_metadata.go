package catalog

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
)

// AppMetadata is derived from a tool's _meta.ui, which the MCP Apps extension defines.
type AppMetadata struct {
	IsAppTool         bool // the tool has a view, or declares its visibility
	IsHiddenFromModel bool
	IsHiddenFromView  bool
}

func parseAppMetadata(definition jsontext.Value) AppMetadata {
	var decoded struct {
		Meta struct {
			UI struct {
				ResourceURI string   `json:"resourceUri"`
				Visibility  []string `json:"visibility"`
			} `json:"ui"`
			DeprecatedResourceURI string `json:"ui/resourceUri"`
			OpenAITemplateURI     string `json:"openai/outputTemplate"`
		} `json:"_meta"`
	}
	if !bytes.Contains(definition, []byte(`"_meta"`)) || json.Unmarshal(definition, &decoded) != nil {
		return AppMetadata{}
	}
	visibility := decoded.Meta.UI.Visibility
	return AppMetadata{
		IsAppTool:         cmp.Or(decoded.Meta.UI.ResourceURI, decoded.Meta.DeprecatedResourceURI, decoded.Meta.OpenAITemplateURI) != "" || visibility != nil,
		IsHiddenFromModel: visibility != nil && !slices.Contains(visibility, "model"),
		IsHiddenFromView:  visibility != nil && !slices.Contains(visibility, "app"),
	}
}

// FindViewTools returns the tools that a view can call as upstreamName: those of the connections that have an app tool.
func (c *Catalog) FindViewTools(upstreamName string) []*Tool {
	return c.viewToolsByName()[upstreamName]
}

func (c *Catalog) indexViewTools() map[string][]*Tool {
	byName := map[string][]*Tool{}
	for _, t := range c.Tools {
		if t.Connection.HasAppTools && !t.App.IsHiddenFromView {
			byName[t.Name] = append(byName[t.Name], t)
		}
	}
	return byName
}
