package toolschema

import (
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFitMaskedResult(t *testing.T) {
	for _, test := range []struct {
		schema, original, expected string
		isValid                    bool
	}{
		{`{"type":"string"}`, `"a"`, `"[REDACTED]"`, true},
		{`{"type":"integer","exclusiveMinimum":2.5}`, `7`, `4`, true},
		{`{"type":"number","nullable":true}`, `7`, `null`, true},
		{`{"anyOf":[{"type":"string","format":"email"},{"type":"null"}]}`, `"a@example.com"`, `"redacted@redacted.invalid"`, true},
		{`{"type":"string","pattern":"^\\d{3}-[A-Z]+$"}`, `"123-XY"`, `"000-A"`, true},
		{`{"type":"string","maxLength":4}`, `"1234"`, `"****"`, true},
		{`{"type":"string","minLength":12}`, `"123456789012"`, `"[REDACTED]**"`, true},
		{`{"enum":["a","b"]}`, `"b"`, `"a"`, true},
		{`{"type":"object","required":["x","y"],"properties":{"y":{"type":"boolean"}}}`, `{"x":1,"y":true}`, `{"x":"[REDACTED]","y":false}`, true},
		{`{"type":"array","minItems":2}`, `[1,2]`, `"[REDACTED]"`, false},
		{`{"type":"array","minItems":2}`, `"invalid before masking"`, `"[REDACTED]"`, true},
	} {
		formatResult := func(value string) jsontext.Value {
			return jsontext.Value(`{"structuredContent":{"id":12345678901234567890,"value":` + value + `}}`)
		}
		definition := jsontext.Value(`{"outputSchema":{"type":"object","properties":{"value":` + test.schema + `}}}`)
		result, isValid := FitMaskedResult(definition, formatResult(test.original), formatResult(`"[REDACTED]"`))
		assert.Equal(t, string(formatResult(test.expected)), string(result), test.schema)
		assert.Equal(t, test.isValid, isValid, test.schema)
	}
}
