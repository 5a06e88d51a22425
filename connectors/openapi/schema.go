package openapi

import (
	"bytes"
	"crypto/sha256"
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

var (
	jsonTypes               = strings.Fields("object array string integer number boolean null")
	invalidNameCharsPattern = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)
)

// schemaConverter converts a document's schemas to JSON Schema 2020-12. Each referenced schema is converted once.
type schemaConverter struct {
	doc               *document
	referencedSchemas map[string]*referencedSchema // by $ref value
	conversionDepth   int                          // the number of nested conversions in progress

	properties map[string]properties // by $ref value
	// convertsFiles means that the schemas describe multipart bodies, in which a file is converted to fileSchema.
	convertsFiles bool
}

func newSchemaConverter(doc *document, convertsFiles bool) *schemaConverter {
	return &schemaConverter{doc: doc, convertsFiles: convertsFiles, referencedSchemas: map[string]*referencedSchema{}, properties: map[string]properties{}}
}

// referencedSchema is the target of a $ref.
type referencedSchema struct {
	convertedSchema
	ref, name  string
	converting bool
	stub       jsontext.Value // replaces the schema in a tool that has reached the size limit
}

// convertedSchema is a schema in JSON Schema 2020-12, with the references that it contains.
type convertedSchema struct {
	json       jsontext.Value
	references []*referencedSchema
	nodeCount  int // the number of subschemas, which approximates the cost for a validator and a model
}

func (s *schemaConverter) getReferencedSchema(ref string) *referencedSchema {
	if s.referencedSchemas[ref] == nil {
		componentName := strings.TrimPrefix(ref, "#/components/schemas/")
		if s.doc.isSwagger {
			componentName = strings.TrimPrefix(ref, "#/definitions/")
		}
		name := invalidNameCharsPattern.ReplaceAllString(componentName, "_")
		if name != componentName || strings.Trim(name, ".") == "" {
			name = fmt.Sprintf("%.80s_%.4x", strings.Trim(name, "_"), sha256.Sum256([]byte(ref)))
		}
		s.referencedSchemas[ref] = &referencedSchema{ref: ref, name: name}
	}
	return s.referencedSchemas[ref]
}

func (s *schemaConverter) convertReferencedSchema(referenced *referencedSchema) {
	if referenced.json == nil && !referenced.converting {
		referenced.converting, s.conversionDepth = true, s.conversionDepth+1
		referenced.json = s.convert(s.doc.lookupRef(referenced.ref), &referenced.convertedSchema, true)
		referenced.converting, s.conversionDepth = false, s.conversionDepth-1
	}
}

// convert converts raw, and adds its references and node count to destination.
// isSameInstance means that raw validates the same JSON instance as the enclosing referenced schema.
func (s *schemaConverter) convert(raw jsontext.Value, destination *convertedSchema, isSameInstance bool) jsontext.Value {
	if destination.nodeCount++; raw.Kind() == 'f' {
		return raw
	}
	input, out := decodeMembers(raw), object{}
	if s.convertsFiles && isFileSchema(input) {
		return encodeFileSchema(jsonapi.GetString(input["description"]))
	}
	if nullable := input["x-nullable"]; s.doc.isSwagger && nullable != nil {
		input["nullable"] = nullable
	}
	for key, value := range input {
		if value = normalizeKeywordValue(key, value); value != nil {
			out[key] = value
		}
	}
	if ref := jsonapi.GetString(input["$ref"]); ref != "" {
		s.convertRef(ref, out, destination, isSameInstance)
	}
	s.convertSubschemas(input, out, destination, isSameInstance)
	s.convertRequired(input, out)
	if _, err := regexp.Compile(jsonapi.GetString(input["pattern"])); err == nil && input["pattern"].Kind() == '"' {
		out["pattern"] = input["pattern"]
	}
	for bound, exclusive := range map[string]string{"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"} {
		if input[exclusive].Kind() == 't' && out[bound] != nil { // the boolean form of OpenAPI 3.0
			out[exclusive] = out[bound]
			delete(out, bound)
		}
	}
	return encodeWithType(input, out)
}

// convertRef omits a cyclic reference that applies to the same instance, such as one between a discriminator's
// parent schema and its variants, because it would cause infinite recursion in a validator.
func (s *schemaConverter) convertRef(ref string, out object, destination *convertedSchema, isSameInstance bool) {
	target := s.getReferencedSchema(ref)
	if isSameInstance {
		if target.converting || s.conversionDepth > maxRefDepth {
			return
		}
		s.convertReferencedSchema(target)
	}
	out["$ref"], destination.references = encodeString("#/$defs/"+target.name), append(destination.references, target)
}

func (s *schemaConverter) convertSubschemas(input, out object, destination *convertedSchema, isSameInstance bool) {
	convertList := func(key string, isSameInstance bool) (converted []jsontext.Value) {
		for _, item := range decodeItems(input[key]) {
			converted = append(converted, s.convert(item, destination, isSameInstance))
		}
		return converted
	}
	// oneOf is converted to anyOf, because alternatives often overlap, and one that is replaced by a stub matches any value.
	allOf, anyOf, oneOf := convertList("allOf", isSameInstance), convertList("anyOf", isSameInstance), convertList("oneOf", isSameInstance)
	if anyOf == nil {
		anyOf = oneOf
	} else if oneOf != nil {
		allOf = append(allOf, jsonapi.MustMarshal(map[string][]jsontext.Value{"anyOf": oneOf}))
	}
	for key, items := range map[string][]jsontext.Value{"allOf": allOf, "anyOf": anyOf, "prefixItems": convertList("prefixItems", false)} {
		if items != nil {
			out[key] = jsonapi.MustMarshal(items)
		}
	}
	for _, key := range []string{"items", "additionalProperties", "propertyNames"} {
		// patternProperties is dropped, and without it additionalProperties would reject valid values.
		if kind := input[key].Kind(); (kind == '{' || kind == 'f') && input["patternProperties"] == nil {
			out[key] = s.convert(input[key], destination, false)
		}
	}
	if properties := decodeMembers(input["properties"]); len(properties) > 0 {
		for _, name := range listSortedKeys(properties) {
			properties[name] = s.convert(properties[name], destination, false)
		}
		out["properties"] = jsonapi.MustMarshal(properties)
	}
}

// convertRequired omits read-only properties, which are required only in responses.
func (s *schemaConverter) convertRequired(input, out object) {
	items := decodeItems(input["required"])
	if len(items) == 0 {
		return
	}
	var required []string
	properties := decodeMembers(input["properties"])
	for _, item := range items {
		name := formatScalar(item)
		if !s.isReadOnly(properties[name]) {
			required = append(required, name)
		}
	}
	if slices.Sort(required); required != nil {
		out["required"] = jsonapi.MustMarshal(slices.Compact(required))
	}
}

func (s *schemaConverter) isReadOnly(property jsontext.Value) bool {
	target, _ := s.doc.resolveRefs(property)
	hasReadOnly := func(raw jsontext.Value) bool {
		return bytes.Contains(raw, []byte("readOnly")) && decodeMembers(raw)["readOnly"].Kind() == 't'
	}
	return hasReadOnly(property) || hasReadOnly(target)
}

// encodeWithType sets the type of out and encodes it. The nullable keyword of OpenAPI 3.0 becomes the type "null".
func encodeWithType(input, out object) jsontext.Value {
	var types []string
	for _, item := range append(decodeItems(input["type"]), input["type"]) {
		if name := jsonapi.GetString(item); slices.Contains(jsonTypes, name) {
			types = append(types, name)
		} else if item.Kind() == 'n' { // an unquoted null in YAML, as in [string, null]
			types = append(types, "null")
		}
	}
	if input["type"].Kind() == 'n' {
		types = nil
	}
	nullable := input["nullable"].Kind() == 't'
	isComposed := out["$ref"] != nil || out["allOf"] != nil || out["anyOf"] != nil || out["enum"] != nil
	if nullable && types != nil && !isComposed {
		types = append(types, "null")
	}
	if types = slices.Compact(slices.Sorted(slices.Values(types))); len(types) == 1 {
		out["type"] = encodeString(types[0])
	} else if types != nil {
		out["type"] = jsonapi.MustMarshal(types)
	}
	converted := jsonapi.MustMarshal(out)
	if nullable && isComposed {
		return fmt.Appendf(nil, `{"anyOf":[%s,{"type":"null"}]}`, converted)
	}
	return converted
}

// A tool includes its referenced schemas in breadth-first order, up to these numbers of subschemas and bytes.
// Otherwise, in an API whose schemas all reference each other, every tool would include all of them.
const (
	maxDefinitionNodes = 100
	maxDefinitionBytes = 32 << 10
	// directRefLimitFactor multiplies both limits for the schemas that a tool's arguments reference directly.
	directRefLimitFactor = 8
)

// buildDefinitions returns the $defs of a tool whose input schema is root.
func (s *schemaConverter) buildDefinitions(root convertedSchema) object {
	defs, queue := object{}, slices.Clone(root.references)
	nodeCount, byteCount := root.nodeCount, 0
	for i := 0; i < len(queue); i++ {
		referenced := queue[i]
		if defs[referenced.name] != nil {
			continue
		}
		s.convertReferencedSchema(referenced)
		limitFactor := 1
		if i < len(root.references) {
			limitFactor = directRefLimitFactor
		}
		if nodeCount+referenced.nodeCount+len(referenced.references) > limitFactor*maxDefinitionNodes || byteCount+len(referenced.json) > limitFactor*maxDefinitionBytes {
			defs[referenced.name] = referenced.getStub()
			continue
		}
		defs[referenced.name], queue = referenced.json, append(queue, referenced.references...)
		nodeCount, byteCount = nodeCount+referenced.nodeCount+len(referenced.references), byteCount+len(referenced.json)
	}
	return defs
}

func (referenced *referencedSchema) getStub() jsontext.Value {
	if referenced.stub == nil {
		stub := object{"description": encodeString("Not spelled out here; the API checks it.")}
		if kind := decodeMembers(referenced.json)["type"]; kind != nil {
			stub["type"] = kind
		}
		referenced.stub = jsonapi.MustMarshal(stub)
	}
	return referenced.stub
}

// properties maps the property names of an object to their schemas. It is nil for a schema that does not describe an object.
type properties object

func (p properties) listNames() []string {
	if p == nil {
		return nil
	}
	return append([]string{}, listSortedKeys(p)...)
}

// collectProperties merges the properties of schema, of its $ref target, and of its allOf, anyOf and oneOf subschemas.
func (s *schemaConverter) collectProperties(schema jsontext.Value, depth int) (merged properties) {
	input := decodeMembers(schema)
	addProperties := func(additional properties) {
		if additional != nil && merged == nil {
			merged = properties{}
		}
		maps.Copy(merged, additional)
	}
	if ref := jsonapi.GetString(input["$ref"]); ref != "" && depth < maxRefDepth {
		if _, seen := s.properties[ref]; !seen {
			s.properties[ref] = nil // terminates a reference cycle
			s.properties[ref] = s.collectProperties(s.doc.lookupRef(ref), depth+1)
		}
		addProperties(s.properties[ref])
	}
	for _, key := range []string{"allOf", "anyOf", "oneOf"} {
		for _, item := range decodeItems(input[key]) {
			addProperties(s.collectProperties(item, depth+1))
		}
	}
	for _, kind := range append(decodeItems(input["type"]), input["type"]) {
		if jsonapi.GetString(kind) == "object" {
			addProperties(properties{})
		}
	}
	addProperties(decodeMembers(input["properties"]))
	return merged
}
