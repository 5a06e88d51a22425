package rules

import (
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"slices"
	"strings"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/spelling"
	"toolgate/internal/policy"
)

// catalogChecker compares policies with the company's tools. The message of each of its warnings lacks the subject.
type catalogChecker struct {
	tools     []*catalog.Tool // without the removed ones
	toolNames map[string]bool
	schemas   map[*catalog.Tool]*toolschema.FieldFinder // parsed on first use
}

func newCatalogChecker(tools []*catalog.Tool) *catalogChecker {
	c := &catalogChecker{toolNames: map[string]bool{}, schemas: map[*catalog.Tool]*toolschema.FieldFinder{}}
	for _, t := range tools {
		if !t.Removed {
			c.tools = append(c.tools, t)
			c.toolNames[t.Name], c.toolNames[t.GatewayName], c.toolNames[t.Scope] = true, true, true
		}
	}
	return c
}

func newUnknownNameWarning(code, message, nearestName string) policy.Warning {
	return policy.Warning{Code: code, NearestName: nearestName, Message: message + spelling.FormatSuggestion(nearestName)}
}

func (c *catalogChecker) checkToolNames(usage policy.Usage) (warnings []policy.Warning) {
	for _, name := range usage.ToolNames {
		if !c.toolNames[name] {
			warnings = append(warnings, newUnknownNameWarning("unknown_tool", fmt.Sprintf("names the tool %q, which no connection offers", name), c.findNearestToolName(name)))
		}
	}
	for _, name := range usage.UpstreamToolNames {
		if !slices.ContainsFunc(c.tools, func(t *catalog.Tool) bool { return t.Name == name }) {
			message := fmt.Sprintf("compares tool.name with %q, which is not the upstream's name of any tool", name)
			warnings = append(warnings, newUnknownNameWarning("unknown_tool", message, c.findNearestUpstreamName(name)))
		}
	}
	return warnings
}

// findNearestUpstreamName converts a name with a connection's prefix, and corrects the spelling of any other.
func (c *catalogChecker) findNearestUpstreamName(name string) string {
	var candidates []string
	for _, t := range c.tools {
		if t.Scope == name || t.GatewayName == name {
			return t.Name
		}
		candidates = append(candidates, t.Name)
	}
	return spelling.FindNearest(name, slices.Values(candidates))
}

// findNearestToolName prefers a tool of another connection with the same upstream name.
func (c *catalogChecker) findNearestToolName(name string) string {
	_, upstreamName, _ := strings.Cut(name, ".")
	if index := slices.IndexFunc(c.tools, func(t *catalog.Tool) bool { return t.Name == upstreamName }); index >= 0 {
		return c.tools[index].Scope
	}
	return spelling.FindNearest(name, maps.Keys(c.toolNames))
}

func (c *catalogChecker) checkFields(usage policy.Usage) (warnings []policy.Warning) {
	for _, condition := range usage.Fields {
		field := c.findField(usage, condition.Path)
		if field.Undeclared {
			message := fmt.Sprintf("reads the argument %q, which none of its tools declares", condition.Path)
			warnings = append(warnings, newUnknownNameWarning("unknown_argument", message, findNearestPath(c.listInputSchemas(usage), condition.Path)))
		} else if index := slices.IndexFunc(condition.Operands, func(v jsontext.Value) bool { return v.Kind() != 'n' && !field.Accepts(v) }); index >= 0 {
			warnings = append(warnings, policy.Warning{Code: "argument_type_mismatch", Message: fmt.Sprintf("compares the argument %q, of type %s, with the %s %.80s",
				condition.Path, strings.Join(field.Types, " or "), toolschema.GetTypeName(condition.Operands[index]), []byte(condition.Operands[index]))})
		}
	}
	return slices.Compact(warnings)
}

// listInputSchemas returns the input schemas of the tools that usage selects.
func (c *catalogChecker) listInputSchemas(usage policy.Usage) (schemas []*toolschema.FieldFinder) {
	for _, t := range c.tools {
		if !usage.SelectsTool(&t.Tool) {
			continue
		}
		if c.schemas[t] == nil {
			c.schemas[t] = toolschema.NewFieldFinder(t.InputSchema)
		}
		schemas = append(schemas, c.schemas[t])
	}
	return schemas
}

// findField merges what the input schemas of the tools that usage selects declare about path.
func (c *catalogChecker) findField(usage policy.Usage, path string) (merged toolschema.Field) {
	for _, schema := range c.listInputSchemas(usage) {
		merged = merged.Merge(schema.FindField(path))
	}
	return merged
}

func findNearestPath(schemas []*toolschema.FieldFinder, path string) string {
	var candidates []string
	for _, schema := range schemas {
		candidates = append(candidates, schema.ListSiblingPaths(path)...)
	}
	return spelling.FindNearest(path, slices.Values(candidates))
}

// NewFieldLookup returns a function that finds an argument path in the input schemas of the tools that f selects.
func NewFieldLookup(tools []*catalog.Tool, f PolicyFields) func(path string) toolschema.Field {
	checker, usage := newCatalogChecker(tools), f.toDefinition().ParseUsage()
	return func(path string) toolschema.Field { return checker.findField(usage, path) }
}
