package toolschema_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/configuration/toolschema"
)

func TestFindField(t *testing.T) {
	const inputSchema = `{"type": "object", "$defs": {"person": {"properties": {"address": {"type": "string"}}}, "cycle": {"$ref": "#/$defs/cycle"}},
		"properties": {
			"id": {"type": "integer"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "untyped": {}, "options": {"type": "object"},
			"to": {"type": "array", "items": {"$ref": "#/$defs/person"}}, "cycle": {"$ref": "#/$defs/cycle"},
			"headers": {"type": "object", "additionalProperties": {"type": ["string", "boolean"]}}}}`
	for path, expected := range map[string]toolschema.Field{
		"id":           {Types: []string{"number"}},
		"idd":          {Undeclared: true},
		"note":         {Types: []string{"null", "string"}},
		"untyped":      {Types: []string{toolschema.AnyType}},
		"options.size": {},
		"to.0.address": {Types: []string{"string"}},
		"to.0.domain":  {Undeclared: true},
		"headers.etag": {Types: []string{"boolean", "string"}},
		"cycle":        {Types: []string{toolschema.AnyType}},
	} {
		assert.Equal(t, expected, toolschema.NewFieldFinder([]byte(inputSchema)).FindField(path), path)
	}
	assert.Zero(t, toolschema.NewFieldFinder([]byte(`not JSON`)).FindField("id"))
}
