package toolschema

import (
	"encoding/json/jsontext"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// The JSON Schema keywords that contain subschemas, in any draft.
var (
	subschemaKeywords    = []string{"additionalItems", "additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"}
	combinatorKeywords   = []string{"allOf", "anyOf", "oneOf"}
	subschemaMapKeywords = []string{"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)

var schemaTypes = append(slices.Collect(maps.Values(typeNames)), "integer")

// walkSchemas calls visit for schema and then for each of its subschemas, except boolean ones. visit may modify its argument.
func walkSchemas(schema *node, visit func(*node)) {
	if schema.getKind() != '{' {
		return
	}
	visit(schema)
	for keyword, value := range schema.iterateMembers() {
		switch {
		case slices.Contains(subschemaMapKeywords, keyword):
			for _, subschema := range value.iterateMembers() {
				walkSchemas(subschema, visit)
			}
		case slices.Contains(subschemaKeywords, keyword), slices.Contains(combinatorKeywords, keyword), keyword == "prefixItems":
			walkSchemas(value, visit)
			for _, subschema := range value.items {
				walkSchemas(subschema, visit)
			}
		}
	}
}

func isSchema(n *node) bool   { return n.getKind() == '{' || n.getKind() == 't' || n.getKind() == 'f' }
func isString(n *node) bool   { return n.getKind() == '"' }
func isTypeName(n *node) bool { return slices.Contains(schemaTypes, n.getString()) }

func isArrayOf(n *node, isValid func(*node) bool) bool {
	return n.kind == '[' && !slices.ContainsFunc(n.items, func(item *node) bool { return !isValid(item) })
}

// isValidKeyword reports whether value has the JSON type that keyword requires. An unknown keyword accepts any value.
func isValidKeyword(keyword string, value *node) bool {
	switch keyword {
	case "type":
		return isTypeName(value) || isArrayOf(value, isTypeName) && len(value.items) > 0
	case "required":
		return isArrayOf(value, isString)
	case "enum":
		return len(value.items) > 0
	case "examples":
		return value.kind == '['
	case "items":
		return isSchema(value) || isArrayOf(value, isSchema)
	case "allOf", "anyOf", "oneOf", "prefixItems":
		return isArrayOf(value, isSchema) && len(value.items) > 0
	case "$schema", "$id", "$ref", "$comment", "title", "description", "format", "pattern":
		return isString(value)
	case "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
		"minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties":
		return value.kind == '0'
	case "uniqueItems", "nullable", "deprecated", "readOnly", "writeOnly":
		return value.kind == 't' || value.kind == 'f'
	}
	if slices.Contains(subschemaMapKeywords, keyword) || keyword == "dependentRequired" {
		for _, member := range value.iterateMembers() {
			isNameList := (keyword == "dependencies" || keyword == "dependentRequired") && isArrayOf(member, isString)
			if !isNameList && (!isSchema(member) || keyword == "dependentRequired") {
				return false
			}
		}
		return value.kind == '{'
	}
	return isSchema(value) || !slices.Contains(subschemaKeywords, keyword)
}

// listTypes returns the type names that schema declares.
func listTypes(schema *node) []*node {
	if declared := schema.get("type"); isString(declared) {
		return []*node{declared}
	}
	return schema.get("type").getItems()
}

func declaresType(schema *node, name string) bool {
	return slices.ContainsFunc(listTypes(schema), func(declared *node) bool { return declared.getString() == name })
}

// resolveRef returns the target of a $ref that is a JSON pointer into root. It returns nil for any other reference.
func resolveRef(root *node, ref string) *node {
	fragment, isLocal := strings.CutPrefix(ref, "#")
	pointer, err := url.PathUnescape(fragment)
	if !isLocal || err != nil || !jsontext.Pointer(pointer).IsValid() {
		return nil
	}
	return findNode(root, slices.Collect(jsontext.Pointer(pointer).Tokens()))
}

// findNode returns the value at path, or nil.
func findNode(n *node, path []string) *node {
	for _, segment := range path {
		if index, err := strconv.Atoi(segment); err == nil && index >= 0 && index < len(n.getItems()) {
			n = n.items[index]
		} else {
			n = n.get(segment)
		}
	}
	return n
}
