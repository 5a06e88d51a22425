package manifest

import (
	"encoding/json/jsontext"
	"maps"
	"slices"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// SchemaPath is where an instance serves the file's JSON Schema.
const SchemaPath = "/toolgate.schema.json"

// inferredFields are required by the API but optional in a file.
var inferredFields = []string{"selectorType", "target"}

// BuildSchema returns the file's JSON Schema. buildTypeSchema returns the schema of a request type, given a value with its defaults.
func BuildSchema(buildTypeSchema func(defaults any) jsontext.Value) jsontext.Value {
	s := newSession(nil, access.Actor{})
	company := toTree(buildTypeSchema(identity.CompanyFields{})).withKey(companyKey)
	company.delete("required")
	lists := newObject(toTree(map[string]int{"const": 1}).withKey("version"), company)
	for _, section := range append(s.sections, newReconciler(s, &testSection{})) {
		l, item := section.getLayout(), toTree(buildTypeSchema(section.getDefault()))
		renameSchemaKeys(item, l)
		if l.subfield != "" {
			subfield := item.get("properties").get(l.subfield)
			subfield.delete("default")
			properties := lists.get(l.listKey).get("items").get("properties")
			properties.children = append(properties.children, subfield)
			continue
		}
		if l.apiKeyField != "" {
			updateRequiredKeys(item, func(keys []string) []string {
				return append(slices.DeleteFunc(keys, func(key string) bool { return key == "name" || key == l.nameKey }), l.nameKey)
			})
		}
		lists.addIfAbsent(newObject(toTree([]string{"array", "null"}).withKey("type"), item.withKey("items")).withKey(l.listKey))
	}
	return jsonapi.MustMarshal(newObject(
		newString("$schema", "https://json-schema.org/draft/2020-12/schema"), newString("title", "Toolgate configuration"), newString("type", "object"),
		lists.withKey("properties"), newObject(newObject().withKey("^x-")).withKey("patternProperties"), toTree(false).withKey("additionalProperties"),
	))
}

// renameSchemaKeys converts the schema of an API object, in place, to the schema of the same object in the file.
func renameSchemaKeys(schema *node, l layout) {
	selectors, conditions := policy.ListConditionKeys()
	for _, property := range schema.get("properties").getChildren() {
		switch _, apiKey, fileKey := parseReferenceKey(property.key, nil); {
		case property.key == l.apiKeyField:
			property.key = l.nameKey
		case property.key == "selectors":
			property.addIfAbsent(buildUntypedProperties(selectors))
		case property.key == "conditions":
			groups := newObject().withKey("properties")
			for _, group := range slices.Sorted(maps.Keys(conditions)) {
				groups.addIfAbsent(newObject(buildUntypedProperties(conditions[group])).withKey(group))
			}
			property.addIfAbsent(groups)
		case property.key == apiKey && apiKey != fileKey && !slices.Contains([]string{"boolean", "integer"}, property.getString("type")):
			property.key = fileKey
			property.delete("format")
			if items := property.get("items"); items != nil {
				items.delete("format")
			}
		default:
			for _, nested := range []*node{property, property.get("items"), property.get("additionalProperties")} {
				if nested != nil {
					renameSchemaKeys(nested, layout{})
				}
			}
		}
	}
	updateRequiredKeys(schema, func(keys []string) (required []string) {
		for _, key := range keys {
			if !slices.Contains(inferredFields, toFileKey(key)) {
				required = append(required, toFileKey(key))
			}
		}
		return required
	})
}

// buildUntypedProperties declares keys without a type, for editor completion only. The policy engine validates their values.
func buildUntypedProperties(keys []string) *node {
	properties := newObject().withKey("properties")
	for _, key := range keys {
		_, _, fileKey := parseReferenceKey(key, nil)
		properties.addIfAbsent(newObject().withKey(fileKey))
	}
	return properties
}

func updateRequiredKeys(schema *node, update func([]string) []string) {
	var keys []string
	for _, key := range schema.get("required").getChildren() {
		keys = append(keys, key.text)
	}
	schema.delete("required")
	if keys = update(keys); len(keys) > 0 {
		schema.addIfAbsent(toTree(keys).withKey("required"))
	}
}
