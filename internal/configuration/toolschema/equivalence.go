package toolschema

import (
	"encoding/json/jsontext"
	"maps"
	"slices"
	"strings"
)

// AreEquivalent reports whether two schemas differ at most in the order of object keys and of lists that JSON Schema treats as sets.
func AreEquivalent(a, b jsontext.Value) bool {
	first, second := parseNode(a), parseNode(b)
	return first != nil && second != nil && encodeNormalized(first) == encodeNormalized(second)
}

// encodeNormalized modifies root.
func encodeNormalized(root *node) string {
	var schemas []*node
	var hasBranchRef bool // the index of a branch is then significant
	walkSchemas(root, func(schema *node) { schemas = append(schemas, schema) })
	root.walkValues(func(value *node) {
		hasBranchRef = hasBranchRef || strings.Contains(value.get("$ref").getString(), "Of/")
	})
	for _, schema := range slices.Backward(schemas) { // a branch is normalized before its list is sorted
		if isString(schema.get("type")) {
			schema.set("type", newArray(schema.get("type")))
		}
		if required := schema.get("required"); required.getKind() == '[' && len(required.items) == 0 {
			schema.remove("required")
		}
		sortItems(schema.get("type"))
		sortItems(schema.get("required"))
		for _, names := range schema.get("dependentRequired").iterateMembers() {
			sortItems(names)
		}
		if !slices.ContainsFunc(schema.names, isEnumLabelKeyword) {
			sortItems(schema.get("enum"))
		}
		for _, keyword := range combinatorKeywords {
			if !hasBranchRef {
				sortItems(schema.get(keyword))
			}
		}
	}
	return root.encodeCanonical()
}

// isEnumLabelKeyword matches extensions such as enumNames and x-enum-descriptions, which refer to the values of enum by index.
func isEnumLabelKeyword(keyword string) bool {
	return keyword != "enum" && strings.Contains(strings.ToLower(keyword), "enum")
}

func sortItems(array *node) {
	if len(array.getItems()) < 2 {
		return
	}
	byText := map[string][]*node{}
	for _, item := range array.items {
		text := item.encodeCanonical()
		byText[text] = append(byText[text], item)
	}
	array.items = nil
	for _, text := range slices.Sorted(maps.Keys(byText)) {
		array.items = append(array.items, byText[text]...)
	}
}
