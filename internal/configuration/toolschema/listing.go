package toolschema

import (
	"encoding/json/jsontext"
	"math"
	"slices"
	"strconv"
)

// RepairDefinition returns a tool's definition in a form that strict MCP clients accept: they reject a whole list for one invalid tool.
// isModern is true from revision 2026-07-28, which allows any keyword at the root of inputSchema, and any type in outputSchema.
// removeHeaderAnnotations removes every x-mcp-header keyword. definition must be a valid JSON object.
func RepairDefinition(definition jsontext.Value, isModern, removeHeaderAnnotations bool) jsontext.Value {
	tool := parseNode(definition)
	tool.walkValues(clampNumber)
	removeMistyped(tool, map[string]func(*node) bool{"title": isString, "description": isString, "annotations": isObject, "_meta": isObject, "icons": isArray})
	removeMistyped(tool.get("annotations"), map[string]func(*node) bool{
		"title": isString, "readOnlyHint": isBoolean, "destructiveHint": isBoolean, "idempotentHint": isBoolean, "openWorldHint": isBoolean,
	})
	if icons := tool.get("icons"); icons != nil {
		repairIcons(icons)
	}
	input := tool.ensureObject("inputSchema")
	repairSchemas(input)
	input.set("type", newString("object"))
	if removeHeaderAnnotations {
		walkSchemas(input, func(schema *node) { schema.remove("x-mcp-header") })
	}
	if !isModern {
		flattenRoot(input)
	}
	if output := tool.get("outputSchema"); !isModern && output.get("type").getString() != "object" || !repairOutputSchema(output) {
		tool.remove("outputSchema")
	}
	return tool.encode()
}

func isObject(n *node) bool  { return n.kind == '{' }
func isArray(n *node) bool   { return n.kind == '[' }
func isBoolean(n *node) bool { return n.kind == 't' || n.kind == 'f' }

// clampNumber replaces a number outside the range of float64, for which the Go SDK rejects the list.
func clampNumber(n *node) {
	if n.kind != '0' {
		return
	}
	if number, _ := strconv.ParseFloat(string(n.literal), 64); math.IsInf(number, 0) {
		n.literal = strconv.AppendFloat(nil, math.Copysign(math.MaxFloat64, number), 'g', -1, 64)
	}
}

func removeMistyped(object *node, validators map[string]func(*node) bool) {
	for name, value := range object.iterateMembers() {
		if isValid := validators[name]; isValid != nil && !isValid(value) {
			object.remove(name)
		}
	}
}

func repairIcons(icons *node) {
	icons.items = slices.DeleteFunc(icons.items, func(icon *node) bool { return !isString(icon.get("src")) })
	for _, icon := range icons.items {
		removeMistyped(icon, map[string]func(*node) bool{
			"mimeType": isString,
			"sizes":    func(sizes *node) bool { return isArrayOf(sizes, isString) },
			"theme":    func(theme *node) bool { return theme.getString() == "light" || theme.getString() == "dark" },
		})
	}
}

// repairSchemas removes the invalid keywords of an input schema. Arguments are still validated against the upstream's own schema.
func repairSchemas(root *node) {
	walkSchemas(root, func(schema *node) {
		for _, property := range schema.get("properties").iterateMembers() {
			if !isSchema(property) {
				*property = *newObject()
			}
		}
		expandBooleanProperties(schema)
		if required := schema.get("required"); required.getKind() == '[' {
			required.items = removeDuplicates(slices.DeleteFunc(required.items, func(name *node) bool { return !isString(name) }))
		}
		for keyword, value := range schema.iterateMembers() {
			if !isValidKeyword(keyword, value) {
				schema.remove(keyword)
			}
		}
	})
}

// expandBooleanProperties replaces the property schemas true and false with their object forms.
func expandBooleanProperties(schema *node) {
	for _, property := range schema.get("properties").iterateMembers() {
		switch property.kind {
		case 't':
			*property = *newObject()
		case 'f':
			*property = *newObject()
			property.set("not", newObject())
		}
	}
}
