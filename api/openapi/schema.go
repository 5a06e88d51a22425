package openapi

import (
	"encoding/json/jsontext"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/platform/jsonapi"
)

// schema is a JSON Schema. The zero value accepts any JSON.
type schema struct {
	Ref        string             `json:"$ref,omitzero"`
	AnyOf      []*schema          `json:"anyOf,omitzero"`
	Type       any                `json:"type,omitzero"` // a name, or a name and "null"
	Format     string             `json:"format,omitzero"`
	Pattern    string             `json:"pattern,omitzero"`
	Enum       []jsontext.Value   `json:"enum,omitzero"`
	Default    jsontext.Value     `json:"default,omitzero"`
	Items      *schema            `json:"items,omitzero"`
	Unique     bool               `json:"uniqueItems,omitzero"`
	Properties map[string]*schema `json:"properties,omitempty"`
	Required   []string           `json:"required,omitempty"`
	Additional any                `json:"additionalProperties,omitzero"` // false or a schema
	Bounds     map[string]float64 `json:",embed"`

	kind string // the name in Type
}

func newSchema(kind string) *schema { return &schema{Type: kind, kind: kind} }

func newStringSchema(format string) *schema {
	return &schema{Type: "string", kind: "string", Format: format}
}

func (s *schema) allowNull() *schema {
	switch {
	case s.Ref != "":
		return &schema{AnyOf: []*schema{s, newSchema("null")}}
	case s.kind != "":
		s.Type = []string{s.kind, "null"}
	}
	return s
}

func (s *schema) disallowNull() *schema {
	switch {
	case s.AnyOf != nil:
		return s.AnyOf[0]
	case s.kind != "":
		s.Type = s.kind
		s.Enum = slices.DeleteFunc(s.Enum, jsonapi.IsNull)
	}
	return s
}

func (s *schema) addProperty(name string, property *schema, required bool) {
	if s.Properties == nil {
		s.Properties = map[string]*schema{}
	}
	s.Properties[name] = property
	if required && !slices.Contains(s.Required, name) {
		s.Required = append(s.Required, name)
	}
}

func (s *schema) isEmptyObject() bool { return s.Additional == false && len(s.Properties) == 0 }

// addConstraints adds the keywords for the rules of a validate tag. It omits rules that JSON Schema cannot express.
func (s *schema) addConstraints(tag string) {
	for tag != "" {
		var rule string
		rule, tag, _ = strings.Cut(tag, ",")
		switch name, argument, _ := strings.Cut(rule, "="); name {
		case "dive":
			s.addElementConstraints(tag)
			return
		case "name":
			s.addConstraints("notblank,max=160")
		case "notblank":
			s.Pattern = `\S`
		case "key":
			s.Pattern = jsonapi.KeyPattern.String()
		case "object":
			*s = *newSchema("object").allowNull()
		case "email", "uuid":
			s.Format = name
		case "url", "http_url":
			s.Format = "uri"
		case "unique":
			s.Unique = s.kind == "array"
		case "oneof":
			s.setEnum(strings.Fields(argument))
		case "min", "gte", "gt", "max", "lte", "lt":
			s.addBound(name, argument)
		}
	}
}

func (s *schema) addElementConstraints(tag string) {
	if _, values, checksKeys := strings.Cut(tag, "endkeys"); checksKeys {
		tag = values
	}
	if values, ok := s.Additional.(*schema); ok {
		values.addConstraints(tag)
	} else if s.Items != nil {
		s.Items.addConstraints(tag)
	}
}

func (s *schema) setEnum(values []string) {
	for _, value := range values {
		if s.kind == "integer" {
			s.Enum = append(s.Enum, jsontext.Value(value))
		} else {
			s.Enum = append(s.Enum, jsonapi.MustMarshal(value))
		}
	}
	if _, nullable := s.Type.([]string); nullable {
		s.Enum = append(s.Enum, jsontext.Value("null"))
	}
}

func (s *schema) addBound(rule, argument string) {
	limit, err := strconv.ParseFloat(argument, 64)
	if err != nil || s.kind == "" {
		return // a bound on a time value, or on the length of raw JSON
	}
	prefix := map[string]string{"min": "min", "gte": "min", "gt": "min", "max": "max", "lte": "max", "lt": "max"}[rule]
	keyword := prefix + map[string]string{"string": "Length", "array": "Items", "object": "Properties", "integer": "imum", "number": "imum"}[s.kind]
	if step := map[string]float64{"gt": 1, "lt": -1}[rule]; step != 0 && s.kind == "number" {
		keyword = "exclusive" + toPascalCase(keyword)
	} else {
		limit += step
	}
	if s.Bounds == nil {
		s.Bounds = map[string]float64{}
	}
	s.Bounds[keyword] = limit
}
