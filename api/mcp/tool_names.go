package mcp

import (
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/apierror"
)

func (x *exchange) getShortNames() *catalog.ShortNames {
	return x.snapshot.Catalog.GetShortNames(x.gateway.MaxToolNameLength)
}

// canOmitPrefix reports whether a tool may be addressed as bareName. An upstream cannot shadow a reserved name or another tool's full or shortened name.
func canOmitPrefix(x *exchange, bareName string) bool {
	return x.gateway.ToolNaming == gateway.UpstreamNaming && !x.gateway.IsReservedToolName(bareName) && x.snapshot.Catalog.FindByGatewayName(bareName) == nil &&
		x.getShortNames().Expand(bareName) == bareName
}

// newNameFunc returns a function that gives the listed name of a tool in visible. Tools with the same bare name retain their prefixes.
func newNameFunc(x *exchange, visible []discovery.Tool) func(discovery.Tool) string {
	toolCounts := map[string]int{}
	for _, tool := range visible {
		if canOmitPrefix(x, tool.BareName) {
			toolCounts[tool.BareName]++
		}
	}
	shortNames := x.getShortNames()
	return func(tool discovery.Tool) string {
		if toolCounts[tool.BareName] == 1 {
			return shortNames.Shorten(tool.BareName)
		}
		return shortNames.Shorten(tool.GatewayName)
	}
}

// resolveTool finds a tool by its full, bare or shortened name, or by the upstream name that a view uses.
// It also returns a hidden tool, so that the call is denied with a reason and audited.
func resolveTool(x *exchange, name string) (*catalog.Tool, error) {
	if tool := x.snapshot.Catalog.FindByGatewayName(name); tool != nil {
		return tool, nil
	}
	name = x.getShortNames().Expand(name)
	if tool := x.snapshot.Catalog.FindByGatewayName(name); tool != nil {
		return tool, nil
	}
	candidates := x.snapshot.Catalog.FindByBareName(name)
	if !canOmitPrefix(x, name) || len(candidates) == 0 {
		if tool := findViewTool(x, name); tool != nil {
			return tool, nil
		}
		return nil, newToolNotFoundError(name)
	}
	if len(candidates) > 1 {
		switch visible := filterVisibleTools(x, candidates...); len(visible) {
		case 0:
		case 1:
			return visible[0].Tool, nil
		default:
			return nil, apierror.New(apierror.KindInBand, "tool_not_found", "More than one tool is named %q. Use a full name, such as %q.", name, visible[0].GatewayName)
		}
	}
	return candidates[0], nil
}
