package toolschema_test

import (
	"encoding/json/jsontext"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/apierror"
)

const paymentSchema = `{"type":"object","additionalProperties":false,"required":["price"],
	"properties":{"price":{"$ref":"#/$defs/Money"},"order":{"type":"integer","maximum":4611686018427387907},
		"codes":{"type":"array","uniqueItems":true,"items":{"type":"string","pattern":"^[A-Z]+$"}}},
	"$defs":{"Money":{"type":"object","properties":{"unit":{"enum":["EUR","USD"]},"amount":{"type":"number","multipleOf":0.01}}}}}`

func TestValidateReportsFieldsWithoutValues(t *testing.T) {
	for arguments, expected := range map[string]string{
		`{"price":{"amount":19.99},"order":4611686018427387907}`: "",
		`{"price":{},"order":4611686018427387908}`:               "order must meet the schema's maximum",
		`{"price":{"unit":"canary"}}`:                            `price.unit must be one of ["EUR","USD"]`,
		`{"price":{"amount":"canary"}}`:                          "price.amount must be of type number",
		`{"price":{},"codes":["A","canary"]}`:                    "codes.1 must meet the schema's pattern",
		`{"extra":"canary"}`:                                     "extra is not a known field; price is required",
		`["canary"]`:                                             "the arguments must be an object",
		`{"price":{},"price":{}}`:                                "must be valid JSON, with no repeated field",
		`{"price":{"amount":1e999999999}}`:                       "price.amount must have at most 1000 digits",
		`{"price":{"amount":1E-99999999999999999999}}`:           "price.amount must have at most 1000 digits",
		`{"order":` + strings.Repeat("9", 1<<20) + `}`:           "order must have at most 1000 digits",
	} {
		err := toolschema.GetCompiled(jsontext.Value(paymentSchema)).Validate(jsontext.Value(arguments))
		if expected == "" {
			assert.NoError(t, err)
		} else if assert.ErrorContains(t, err, expected) {
			assert.NotContains(t, err.Error(), "canary")
			assert.Equal(t, "invalid_parameters", apierror.From(err).Code)
		}
	}
}

func TestProjectionValidatesConstrainedMembers(t *testing.T) {
	for _, tc := range [][3]string{
		{`{"type":"object"}`, `{"a":[{"b":1,"b":2}]}`, "no repeated field"},
		{`{"properties":{"a":{"type":"string"}}}`, `{"a":["x"]}`, "a must be of type string"},
		{`{"properties":{"a":{"type":"integer"}}}`, `{"a":1.5}`, "a must be of type integer"},
		{`{"properties":{"a":false}}`, `{"a":{}}`, "a is not allowed"},
		{`{"properties":{"a":{"minLength":1},"b":{"required":["c"]}}}`, `{"a":"x","b":{"c":[1]},"d":"x"}`, ""},
		{`{"properties":{"a":{"additionalProperties":false}}}`, `{"a":{"b":1}}`, "a.b is not a known field"},
		{`{"additionalProperties":{"maxItems":1}}`, `{"a":[1,2]}`, "maxItems"},
		{`{"properties":{"a":{"type":"string"}},"allOf":[{"properties":{"a":{"maxLength":1}}}]}`, `{"a":"xy"}`, "maxLength"},
		{`{"properties":{"a":{"$ref":"#"},"b":{"const":"x"}}}`, `{"a":{"a":{"b":"y"}}}`, "a.a.b must meet"},
	} {
		if err := toolschema.GetCompiled(jsontext.Value(tc[0])).Validate(jsontext.Value(tc[1])); tc[2] == "" {
			assert.NoError(t, err, tc[0])
		} else {
			assert.ErrorContains(t, err, tc[2], tc[0])
		}
	}
}

func TestSchemaCannotLoadExternalResources(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the schema was fetched") }))
	defer server.Close()
	file := filepath.Join(t.TempDir(), "schema.json")
	require.NoError(t, os.WriteFile(file, []byte(`{"required":["a"]}`), 0o600))
	for _, schema := range []string{
		`{"$ref":"file://` + file + `"}`, `{"$ref":"` + server.URL + `"}`, `{"$schema":"` + server.URL + `"}`, `{"maximum":1e999999999}`, `{"type":5}`, `true`,
	} {
		assert.Error(t, toolschema.CheckCompiles(jsontext.Value(schema)), schema)
		assert.NoError(t, toolschema.GetCompiled(jsontext.Value(schema)).Validate(jsontext.Value(`{}`)), schema)
	}
}

func TestStepBudgetStopsNestedAlternatives(t *testing.T) {
	const branch = `{"required":["leaf"],"properties":{"and":{"$ref":"#"}}}`
	for _, draft := range []string{"http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"} {
		schema := toolschema.GetCompiled(jsontext.Value(`{"$schema":"` + draft + `","anyOf":[` + branch + `,` + branch + `]}`))
		nestedArguments := strings.Repeat(`{"and":`, 100) + `{}` + strings.Repeat(`}`, 100)
		require.ErrorContains(t, schema.Validate(jsontext.Value(nestedArguments)), "take too long")
		assert.NoError(t, schema.Validate(jsontext.Value(`{"leaf":1}`)))
	}
}

func BenchmarkValidate5MB(b *testing.B) {
	const row = `{"id":4611686018427387907,"title":"A page about things","tags":["a","b"]},`
	schema := toolschema.GetCompiled(jsontext.Value(`{"type":"object","properties":{"text":{"type":"string"},"rows":{"type":"array"}}}`))
	for name, arguments := range map[string]jsontext.Value{
		"prose": jsontext.Value(`{"text":"` + strings.Repeat("The report lists each open order. ", 5<<20/34) + `"}`),
		"rows":  jsontext.Value(`{"rows":[` + strings.Repeat(row, 5<<20/len(row)) + `1]}`),
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, schema.Validate(arguments))
			}
		})
	}
}
