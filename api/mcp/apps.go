package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// This file adapts tools to the MCP Apps extension, in which a tool refers to a ui:// resource (its view), and the view calls tools.

// validToolNamePattern is the format of tool names that MCP recommends.
var validToolNamePattern = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,128}$`)

// supportsApps reports whether r's client has declared the extension, and therefore hides app-only tools from its model.
func (r request) supportsApps() bool {
	if r.isModern() {
		return !jsonapi.IsNull(r.params.Meta.Capabilities.Extensions[mcpproto.AppsExtension])
	}
	return strings.HasPrefix(r.Gin.GetHeader(mcpproto.SessionHeader), appsSessionPrefix)
}

// findViewTool returns the only visible tool that a view can call by the upstream's own name, or nil.
func findViewTool(x *exchange, upstreamName string) *catalog.Tool {
	if visible := filterVisibleTools(x, x.snapshot.Catalog.FindViewTools(upstreamName)...); len(visible) == 1 {
		return visible[0].Tool
	}
	return nil
}

// encodeViewTools returns an app-only definition for each tool in visible that a view may call, and that the model's list lacks
// under its upstream name. A host looks up a view's call in its tool list.
func (h *toolsHandler) encodeViewTools(r request, visible []discovery.Tool, getName func(discovery.Tool) string) (definitions [][]byte) {
	mapper := newURIMapper(r.exchange)
	for _, tool := range visible {
		if !tool.Connection.HasAppTools || tool.App.IsHiddenFromView {
			continue
		}
		name := getName(tool)
		if resolved, _ := resolveTool(r.exchange, tool.Name); resolved == tool.Tool && validToolNamePattern.MatchString(tool.Name) && !r.gateway.IsReservedToolName(tool.Name) {
			name = tool.Name
		}
		if tool.App.IsHiddenFromModel || name != getName(tool) && slices.Contains(mapper.visible, tool.Connection.Resources) {
			for _, definition := range h.encodeDefinitions(r, []discovery.Tool{tool}, func(discovery.Tool) string { return name }) {
				definitions = append(definitions, editAppMetadata(definition, func(_, ui jsonObject) { ui["visibility"] = jsontext.Value(`["app"]`) }))
			}
		}
	}
	return definitions
}

// exposeView converts the URI of a tool's view. It removes the URI if the caller may not read it, so that the host shows the text result.
func exposeView(mapper *uriMapper, tool discovery.Tool, definition []byte) []byte {
	entry := tool.Connection.Resources
	exposeMember := func(object jsonObject, key string) {
		if object[key].Kind() == '"' && slices.Contains(mapper.visible, entry) {
			object[key] = jsonapi.MustMarshal(mapper.exposeURI(entry, jsonapi.GetString(object[key])))
		} else {
			delete(object, key)
		}
	}
	return editAppMetadata(definition, func(meta, ui jsonObject) {
		exposeMember(ui, "resourceUri")
		exposeMember(meta, "ui/resourceUri")
		exposeMember(meta, "openai/outputTemplate")
	})
}

type jsonObject map[string]jsontext.Value

// parseObject returns the members of value, or an empty map if it is not an object.
func parseObject(value jsontext.Value) (members jsonObject) {
	if json.Unmarshal(value, &members) != nil || members == nil {
		return jsonObject{}
	}
	return members
}

// editAppMetadata returns definition after edit has modified its _meta and _meta.ui.
func editAppMetadata(definition []byte, edit func(meta, ui jsonObject)) []byte {
	members := parseObject(definition)
	meta := parseObject(members["_meta"])
	ui := parseObject(meta["ui"])
	edit(meta, ui)
	if delete(meta, "ui"); len(ui) > 0 {
		meta["ui"] = jsonapi.MustMarshal(ui)
	}
	members["_meta"] = jsonapi.MustMarshal(meta)
	return jsonapi.MustMarshal(members)
}
