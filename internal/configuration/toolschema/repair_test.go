package toolschema

import (
	"encoding/json/jsontext"
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"toolgate/internal/platform/jsonapi"
)

func init() { _ = flag.Set("rapid.seed", "1") } // a default, which a command-line flag overrides

func TestRepairAppliesOnlyUnambiguousChanges(t *testing.T) {
	const integer, text = `{"type":"integer"}`, `{"type":"string"}`
	// An empty expected value means that the arguments remain invalid.
	for _, test := range []struct{ property, value, expected string }{
		{integer, `"4611686018427387907"`, `{"a":4611686018427387907}`},
		{`{"type":"number"}`, `" 1.50 "`, `{"a":1.50}`},
		{`{"type":"boolean"}`, `"false"`, `{"a":false}`},
		{`{"enum":[1,2]}`, `"2"`, `{"a":2}`},
		{`{"$ref":"#/$defs/count"}`, `"7"`, `{"a":7}`},
		{`{"type":"array","items":` + integer + `}`, `"[1,\"2\"]"`, `{"a":[1,2]}`},
		{`{"anyOf":[{"type":"object","properties":{"b":` + integer + `}},{"type":"null"}]}`, `{"b":"1"}`, `{"a":{"b":1}}`},
		{`{"anyOf":[{"const":"auto"},` + integer + `]}`, `"5"`, `{"a":5}`},
		{integer, `null`, `{}`},
		{`{"$ref":"#/$defs/count"}`, `null`, `{}`},
		{`{"oneOf":[` + text + `,` + integer + `]}`, `null`, `{}`},

		{`{"type":["string","integer"]}`, `"5"`, `{"a":"5"}`},
		{`{"type":["integer","null"]}`, `null`, `{"a":null}`},
		{`{"type":"integer","nullable":true}`, `null`, `{"a":null}`},
		{`{}`, `"{}"`, `{"a":"{}"}`},

		{integer, `"05"`, ""}, {integer, `"1,000"`, ""}, {integer, `"1.5"`, ""}, {integer, `""`, ""}, {integer, `"1 2"`, ""}, {integer, `"1e99999"`, ""},
		{integer, `"\"5\""`, ""}, {integer, `"null"`, ""}, {text, `5`, ""},
		{`{"type":"boolean"}`, `"1"`, ""},
		{`{"type":"object"}`, `"{\"b\":1,\"\\u0062\":2}"`, ""},
		{`{"type":"array"}`, `"` + strings.Repeat("[", 33) + strings.Repeat("]", 33) + `"`, ""},
		{`{"type":"array","items":` + integer + `}`, `[null]`, ""},
		{`{"additionalProperties":` + text + `}`, `{"b":null}`, ""},
		{`{"properties":{"b":` + text + `},"required":["b"]}`, `{"b":null}`, ""},
		{`{"anyOf":[{"properties":{"b":` + integer + `}},{"properties":{"c":` + integer + `}}]}`, `{"b":"1","c":"2"}`, ""},
	} {
		schema := GetCompiled(fmt.Appendf(nil, `{"type":"object","$defs":{"count":%s},"properties":{"a":%s}}`, integer, test.property))
		arguments := `{"a":` + test.value + `}`
		repaired, repair := schema.Repair([]byte(arguments))
		if test.expected == "" {
			assert.Error(t, schema.Validate(repaired), test)
			continue
		}
		assert.NoError(t, schema.Validate(repaired), test)
		assert.Equal(t, test.expected, string(repaired), test)
		assert.Equal(t, test.expected != arguments, repair != nil, test)
	}
}

// drawValue returns a schema, a valid value, and that value as a model might send it.
func drawValue(t *rapid.T, depth int) (schema, valid, sent string) {
	switch rapid.IntRange(0, min(2+depth*2, 4)).Draw(t, "type") {
	case 0:
		text := strconv.Quote(rapid.SampledFrom([]string{"5", "true", "null", "{}", `["a"]`, "text"}).Draw(t, "text"))
		return `{"type":"string"}`, text, text
	case 1:
		schema, valid = `{"type":"number"}`, rapid.StringMatching(`-?[1-9][0-9]{0,30}(\.[0-9]{1,20})?(e[0-9])?`).Draw(t, "number")
		sent = valid
	case 2:
		schema, valid = `{"type":"boolean"}`, strconv.FormatBool(rapid.Bool().Draw(t, "boolean"))
		sent = valid
	case 3:
		schema, valid, sent = drawValue(t, depth-1)
		schema, valid, sent = `{"type":"array","items":`+schema+`}`, "["+valid+"]", "["+sent+"]"
	default:
		schema, valid, sent = drawObject(t, depth-1)
	}
	if rapid.Bool().Draw(t, "isStringified") {
		sent = string(jsonapi.MustMarshal(sent))
	}
	return schema, valid, sent
}

func drawObject(t *rapid.T, depth int) (schema, valid, sent string) {
	var properties, validMembers, sentMembers []string
	for index := range rapid.IntRange(0, 3).Draw(t, "propertyCount") {
		key := fmt.Sprintf(`"%d":`, 3-index)
		schema, valid, sent = drawValue(t, depth)
		if properties = append(properties, key+schema); rapid.Bool().Draw(t, "isNull") {
			sentMembers = append(sentMembers, key+"null")
		} else {
			validMembers, sentMembers = append(validMembers, key+valid), append(sentMembers, key+sent)
		}
	}
	formatObject := func(members []string) string { return "{" + strings.Join(members, ",") + "}" }
	return `{"type":"object","properties":` + formatObject(properties) + `}`, formatObject(validMembers), formatObject(sentMembers)
}

func TestRepairRestoresOriginalArguments(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		schemaText, valid, sent := drawObject(t, 3)
		schema := GetCompiled(jsontext.Value(schemaText))
		repaired, repair := schema.Repair([]byte(sent))
		require.Equal(t, valid, string(repaired))
		require.Equal(t, sent != valid, repair != nil)
		require.NoError(t, schema.Validate(repaired))
		_, repair = schema.Repair(repaired)
		require.Nil(t, repair, "valid arguments must not be changed")
	})
}

func TestAreEquivalentIgnoresOnlyInsignificantOrder(t *testing.T) {
	for _, test := range []struct {
		a, b     string
		expected bool
	}{
		{`{"required":["a","b"],"type":"object"}`, `{"type":["object"],"required":["b","a"]}`, true},
		{`{"items":{"enum":[1,"x"],"type":["string","integer"]},"required":[]}`, `{"items":{"enum":["x",1],"type":["integer","string"]}}`, true},
		{`{"anyOf":[{"required":["b","a"]},{"type":"null"}]}`, `{"anyOf":[{"type":"null"},{"required":["a","b"]}]}`, true},
		{`{"required":["a"]}`, `{"required":["a","b"]}`, false},
		{`{"default":{"required":["a","b"]}}`, `{"default":{"required":["b","a"]}}`, false},
		{`{"enum":[[1,2]]}`, `{"enum":[[2,1]]}`, false},
		{`{"enum":[1,2],"enumNames":["read","delete"]}`, `{"enum":[2,1],"enumNames":["read","delete"]}`, false},
		{`{"prefixItems":[true,false]}`, `{"prefixItems":[false,true]}`, false},
		{`{"anyOf":[true,false],"not":{"$ref":"#/anyOf/0"}}`, `{"anyOf":[false,true],"not":{"$ref":"#/anyOf/0"}}`, false},
		{`{"maximum":9007199254740993}`, `{"maximum":9007199254740992}`, false},
	} {
		assert.Equal(t, test.expected, AreEquivalent([]byte(test.a), []byte(test.b)), test)
	}
}

func TestIsPortablePattern(t *testing.T) {
	for _, pattern := range []string{`^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)@[a-z0-9-]{2,}$`, `^[\w.-]+?\/\d{4}(?:-\u00e9|\p{L})*$`, `[^-\d]`, ``} {
		assert.True(t, isPortablePattern(pattern), pattern)
	}
	for _, pattern := range []string{`\_`, `a\-b`, `[\w-.]`, `[a-\d]`, `(?i)a`, `(?P<n>a)`, `\Aa\z`, `a{`, `a]`, `(a`, `[z-a]`, `a++`, `^*`, `(?=a)*`, `[[:alpha:]]`} {
		assert.False(t, isPortablePattern(pattern), pattern)
	}
}
