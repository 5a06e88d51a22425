package toolschema

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strconv"
	"strings"
)

// maxFieldLookupSteps bounds the subschemas visited for one path, since $ref can form a cycle.
const maxFieldLookupSteps = 1000

// Field is what an input schema declares about one path into the arguments.
type Field struct {
	// Types has the JSON Schema type of each declaration, with "integer" as "number". An untyped declaration adds AnyType.
	Types []string
	// Undeclared is true if an object on the path lists its properties, and the path's segment is not among them.
	Undeclared bool
}

// AnyType is in Field.Types if the schema does not restrict the field's type.
const AnyType = "any"

// Merge returns the field as either f or other declares it.
func (f Field) Merge(other Field) Field {
	types := slices.Compact(slices.Sorted(slices.Values(slices.Concat(f.Types, other.Types))))
	return Field{Types: types, Undeclared: (f.Undeclared || other.Undeclared) && types == nil}
}

// FieldFinder looks up paths in one input schema.
type FieldFinder struct{ root any }

// NewFieldFinder parses inputSchema. Invalid JSON gives a schema that declares nothing.
func NewFieldFinder(inputSchema jsontext.Value) *FieldFinder {
	var finder FieldFinder
	if json.Unmarshal(inputSchema, &finder.root) != nil {
		return &FieldFinder{}
	}
	return &finder
}

// FindField looks up a dotted path, such as to.0.address.
// It returns the zero Field if the schema neither declares the path nor rules it out.
func (f *FieldFinder) FindField(path string) Field {
	return Field{}.Merge(f.lookUpPath(path).Field)
}

// ListSiblingPaths returns path with its undeclared segment replaced by each property that is declared in its place.
func (f *FieldFinder) ListSiblingPaths(path string) []string { return f.lookUpPath(path).siblingPaths }

func (f *FieldFinder) lookUpPath(path string) *fieldLookup {
	lookup := &fieldLookup{root: f.root, fullPath: strings.Split(path, ".")}
	lookup.visitSchema(f.root, lookup.fullPath)
	return lookup
}

type fieldLookup struct {
	Field
	root         any
	fullPath     []string
	siblingPaths []string
	stepCount    int
}

func (l *fieldLookup) visitSchema(schema any, path []string) {
	if l.stepCount++; l.stepCount > maxFieldLookupSteps {
		l.Types = append(l.Types, AnyType)
		return
	}
	keywords, _ := schema.(map[string]any)
	subschemas := l.listSubschemas(keywords)
	if len(path) == 0 && (keywords["type"] != nil || subschemas == nil) {
		l.addTypes(keywords["type"])
		return
	}
	for _, subschema := range subschemas {
		l.visitSchema(subschema, path)
	}
	if len(path) == 0 {
		return
	}
	properties, _ := keywords["properties"].(map[string]any)
	_, indexErr := strconv.ParseUint(path[0], 10, 31)
	switch additional := keywords["additionalProperties"]; {
	case properties[path[0]] != nil:
		l.visitSchema(properties[path[0]], path[1:])
	case indexErr == nil && keywords["items"] != nil:
		l.visitSchema(keywords["items"], path[1:])
	case keywords["patternProperties"] != nil:
		l.Types = append(l.Types, AnyType)
	case additional != nil && additional != false:
		l.visitSchema(additional, path[1:])
	case len(properties) > 0 || additional == false:
		l.Undeclared = true
		for name := range properties {
			sibling := slices.Clone(l.fullPath)
			sibling[len(sibling)-len(path)] = name
			l.siblingPaths = append(l.siblingPaths, strings.Join(sibling, "."))
		}
	}
}

// listSubschemas returns the schemas that apply to the same value as keywords does.
func (l *fieldLookup) listSubschemas(keywords map[string]any) (subschemas []any) {
	for _, keyword := range []string{"allOf", "anyOf", "oneOf"} {
		branches, _ := keywords[keyword].([]any)
		subschemas = append(subschemas, branches...)
	}
	if ref, _ := keywords["$ref"].(string); strings.HasPrefix(ref, "#") {
		target := l.root
		for token := range jsontext.Pointer(ref[1:]).Tokens() {
			members, _ := target.(map[string]any)
			target = members[token]
		}
		subschemas = append(subschemas, target)
	}
	return subschemas
}

func (l *fieldLookup) addTypes(declared any) {
	switch declared := declared.(type) {
	case string:
		l.Types = append(l.Types, strings.Replace(declared, "integer", "number", 1))
	case []any:
		for _, item := range declared {
			l.addTypes(item)
		}
	default:
		l.Types = append(l.Types, AnyType)
	}
}

// Accepts reports whether the field's declared types allow value. With no declared type it allows any value.
func (f Field) Accepts(value jsontext.Value) bool {
	return len(f.Types) == 0 || slices.Contains(f.Types, AnyType) || slices.Contains(f.Types, GetTypeName(value))
}

// GetTypeName returns the JSON Schema type of value.
func GetTypeName(value jsontext.Value) string { return typeNames[value.Kind()] }

var typeNames = map[jsontext.Kind]string{'n': "null", 't': "boolean", 'f': "boolean", '"': "string", '0': "number", '{': "object", '[': "array"}
