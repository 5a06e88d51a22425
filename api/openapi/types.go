package openapi

import (
	"cmp"
	"encoding"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// direction distinguishes request schemas, which have constraints and defaults, from response schemas, which have required fields.
type direction string

// Each direction is the suffix of its components' names.
const (
	requestDirection  direction = "Input"
	responseDirection direction = ""
)

var importPathPattern = regexp.MustCompile(`[\w.-]+/`)

type typeUsage struct {
	goType    reflect.Type
	direction direction
}

// components collects the schemas of named structs.
type components struct {
	schemas      map[string]*schema
	namesByUsage map[typeUsage]string
	usedNames    nameSet
	inlined      bool // emit no $ref
}

// BuildSchema returns a JSON Schema without references for the request type of defaults, whose field values become default keywords.
func BuildSchema(defaults any) jsontext.Value {
	return jsonapi.MustMarshal((&components{inlined: true}).describeValue(reflect.ValueOf(defaults), requestDirection))
}

// describeValue returns the schema of v's type, with v's values as defaults. A named struct without defaults
// becomes a component and a $ref, which also terminates the recursion for recursive types.
func (c *components) describeValue(v reflect.Value, dataDirection direction) *schema {
	t := v.Type()
	composite := t.Kind() == reflect.Struct || isSelfRecursive(t)
	if c.inlined || !composite || t.Name() == "" || !v.IsZero() || describeCustomEncoding(t, dataDirection) != nil {
		return c.describeInline(v, dataDirection)
	}
	name, seen := c.namesByUsage[typeUsage{t, dataDirection}]
	if !seen {
		name = c.usedNames.allocate(getSchemaName(t) + string(dataDirection))
		c.namesByUsage[typeUsage{t, dataDirection}] = name
		c.schemas[name] = c.describeInline(v, dataDirection)
	}
	return &schema{Ref: "#/components/schemas/" + name}
}

// isSelfRecursive reports whether t is a list or map of its own type.
func isSelfRecursive(t reflect.Type) bool {
	return (t.Kind() == reflect.Slice || t.Kind() == reflect.Map) && t.Elem() == t
}

func (c *components) describeInline(v reflect.Value, dataDirection direction) *schema {
	t := v.Type()
	if customSchema := describeCustomEncoding(t, dataDirection); customSchema != nil {
		return customSchema
	}
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return c.describeValue(dereference(v), dataDirection).allowNull()
	case kind == reflect.Struct:
		return c.describeObject(v, dataDirection)
	case kind == reflect.Map:
		return &schema{Type: "object", kind: "object", Additional: c.describeValue(newZeroValue(t.Elem()), dataDirection)}
	case kind == reflect.Slice, kind == reflect.Array:
		if t.Elem() == reflect.TypeFor[byte]() {
			return newStringSchema("byte")
		}
		return &schema{Type: "array", kind: "array", Items: c.describeValue(newZeroValue(t.Elem()), dataDirection)}
	case kind == reflect.String:
		return newSchema("string")
	case kind == reflect.Bool:
		return newSchema("boolean")
	case v.CanInt(), v.CanUint():
		return newSchema("integer")
	case v.CanFloat():
		return newSchema("number")
	default:
		return &schema{}
	}
}

// describeCustomEncoding returns the schema of a type that encodes itself, and nil for any other.
func describeCustomEncoding(t reflect.Type, dataDirection direction) *schema {
	switch {
	case t == reflect.TypeFor[time.Time]():
		return newStringSchema("date-time")
	case t == reflect.TypeFor[ids.UUID]():
		return newStringSchema("uuid").allowNull()
	case dataDirection == responseDirection && (implements[json.Marshaler](t) || implements[json.MarshalerTo](t)),
		dataDirection == requestDirection && (implements[json.Unmarshaler](t) || implements[json.UnmarshalerFrom](t)):
		return &schema{}
	case dataDirection == responseDirection && implements[encoding.TextMarshaler](t), dataDirection == requestDirection && implements[encoding.TextUnmarshaler](t):
		return newSchema("string")
	default:
		return nil
	}
}

func (c *components) describeObject(v reflect.Value, dataDirection direction) *schema {
	object := newSchema("object")
	var required map[string]bool
	if dataDirection == requestDirection {
		object.Additional, required = false, findRequiredFields(v)
	}
	members := listJSONMembers(v, 0, false)
	slices.SortStableFunc(members, func(a, b jsonMember) int { return cmp.Compare(a.depth, b.depth) })
	for _, m := range members {
		switch {
		case m.name == "":
			object.Additional = &schema{}
		case object.Properties[m.name] != nil: // hidden by a shallower field
		case required[m.name]:
			object.addProperty(m.name, c.describeField(m.field, m.value, dataDirection).disallowNull(), true)
		default:
			object.addProperty(m.name, c.describeField(m.field, m.value, dataDirection), dataDirection == responseDirection && !m.optional)
		}
	}
	return object
}

func (c *components) describeField(field reflect.StructField, v reflect.Value, dataDirection direction) *schema {
	described := c.describeValue(v, dataDirection)
	if dataDirection == requestDirection {
		described.addConstraints(field.Tag.Get("validate"))
		if !v.IsZero() && described.Properties == nil {
			described.Default = jsonapi.MustMarshal(v.Interface())
		}
	}
	return described
}

// jsonMember is one field of a JSON object. A member with an empty name collects the unknown fields.
type jsonMember struct {
	name     string
	field    reflect.StructField
	value    reflect.Value
	depth    int
	optional bool
}

func listJSONMembers(v reflect.Value, depth int, optional bool) (members []jsonMember) {
	for field, value := range v.Fields() {
		options := strings.Split(field.Tag.Get("json"), ",")
		name, embedded := options[0], slices.Contains(options[1:], "embed") || field.Anonymous && options[0] == ""
		switch {
		case name == "-", !field.IsExported() && !field.Anonymous:
		case !embedded:
			omitted := slices.Contains(options[1:], "omitzero") || slices.Contains(options[1:], "omitempty")
			members = append(members, jsonMember{cmp.Or(name, field.Name), field, value, depth, optional || omitted})
		case dereference(value).Kind() == reflect.Struct:
			members = append(members, listJSONMembers(dereference(value), depth+1, optional || value.Kind() == reflect.Pointer)...)
		case implements[patch](v.Type()):
			members = append(members, listJSONMembers(reflect.ValueOf(newZeroValue(v.Type()).Interface().(patch).NewZeroValue()), depth+1, true)...)
		default:
			members = append(members, jsonMember{})
		}
	}
	return members
}

// patch is implemented by every jsonapi.Patch.
type patch interface{ NewZeroValue() any }

// findRequiredFields runs the server's validator on v, and returns the fields that it rejects when omitted.
func findRequiredFields(v reflect.Value) map[string]bool {
	required := map[string]bool{}
	if apiErr := apierror.From(jsonapi.Validate(v.Interface())); apiErr != nil {
		for _, issue := range apiErr.Issues {
			if conditional := strings.HasPrefix(issue.Code, "required_"); !conditional && len(issue.Path) > 0 {
				required[issue.Path[0]] = true
			}
		}
	}
	return required
}

func implements[Interface any](t reflect.Type) bool {
	return reflect.PointerTo(t).Implements(reflect.TypeFor[Interface]())
}

func newZeroValue(t reflect.Type) reflect.Value { return reflect.New(t).Elem() }

// dereference returns the value that v points to, or a zero value if v is nil. It returns a non-pointer unchanged.
func dereference(v reflect.Value) reflect.Value {
	if v.Kind() == reflect.Pointer && v.IsNil() {
		return newZeroValue(v.Type().Elem())
	}
	return reflect.Indirect(v)
}
