package manifest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

func TestParseYAMLPreservesValues(t *testing.T) {
	for text, expected := range map[string]string{
		"\ufeffa: 1\r\nb: |\r\n  x\r\n  y\r\n":                      `{"a":1,"b":"x\ny\n"}`,
		"---\na: [9007199254740993, 1.10, 1e999, -0.0]\n---\n":      `{"a":[9007199254740993,1.10,1e999,-0.0]}`,
		"a: [no, on, True, ~, '1', !!str 2, 09:30, 2030-01-31]":     `{"a":["no","on",true,null,"1","2","09:30","2030-01-31"]}`,
		"a: x && ! y\nb: |-\n  ! z\nc: '! z'":                       `{"a":"x && ! y","b":"! z","c":"! z"}`,
		"x: &x {a: 1, b: 1}\ny: {b: 2, <<: [*x, {a: 3, c: 3}]}":     `{"x":{"a":1,"b":1},"y":{"b":2,"a":1,"c":3}}`,
		"{\n\t\"a\": {\"404\": true, \"<<\": \"\\u00e9\"}\n}":       `{"a":{"404":true,"<<":"é"}}`,
		"a: 123456789012345678901234567890123456789012345678901234": `{"a":123456789012345678901234567890123456789012345678901234}`,
	} {
		tree, err := parseYAML(text)
		require.NoError(t, err, text)
		assert.Equal(t, expected, string(jsonapi.MustMarshal(tree)))
	}
}

func TestParseYAMLRejectsInvalidOrAmbiguousInput(t *testing.T) {
	aliasBomb := "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
	for i := 1; i < 12; i++ {
		aliasBomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i, strings.Repeat(fmt.Sprintf("*a%d, ", i-1), 10))
	}
	for text, expected := range map[string]string{
		"":                       "line 1: the file must contain a mapping",
		"a: 1\nb: 010":           "line 2: 010 could be read",
		"a: 1\nb: .inf":          "line 2: .inf could be read",
		"a: 1\nb: 2\na: 3":       "line 3: a is already set on line 1",
		"a: 1\n---\nb: 2":        "line 3: a second document",
		"a: 1\nb: !env HOME":     "line 2: the tag !env",
		"a: 1\né: ! f(x)":        "line 2: the tag ! is not supported; put a value",
		"a:\n\tb: 1":             `line 2: found character that cannot start any token, in the line that starts "\tb: 1"`,
		"a: 1\nb: *nothing":      "line 2: ",
		"a: 1\nb: [1,\nc: 2":     "line ",
		"a: 1\nb: &b {c: *b}":    "line 2: ",
		"a: 1\nb: {<<: 1}":       "line 2: << merges only mappings",
		"a: 1\nb: {[1]: 2}":      "line 2: a key must be a scalar",
		"a: 1\nb: \"\x00\"":      "line ",
		aliasBomb:                "more than 1000000 values",
		"# only a comment\n\n\n": "line 1: the file must contain a mapping",
	} {
		_, err := parseYAML(text)
		assert.ErrorContains(t, err, expected, text)
	}
}

func TestFormatYAMLRoundTripsWithoutInvisibleCharacters(t *testing.T) {
	edgeCases := rapid.SampledFrom([]string{"", "null", "~", "true", "no", "1", "010", "1e999", "0x1F", "1_000", "<<", "- a", "a: b", " a ", "#", "*a", "2030-01-31", "a\u202eb", "\u00a0", "\ufe0f", "\U000e0041"})
	text := rapid.OneOf(edgeCases, rapid.String())
	rapid.Check(t, func(t *rapid.T) {
		tree := toTree(map[string]map[string][]string{"a": rapid.MapOf(text, rapid.SliceOf(text)).Draw(t, "value")})
		formatted := formatYAML(tree)
		require.False(t, strings.ContainsFunc(formatted, func(r rune) bool { return r != '\n' && redact.IsInvisible(r) }), "%+q", formatted)
		parsed, err := parseYAML(formatted)
		require.NoError(t, err, formatted)
		require.True(t, isEqual(tree, parsed), formatted)
	})
}

func FuzzParseYAML(f *testing.F) {
	for _, seed := range []string{
		"version: 1\npolicies:\n  - {name: a, priority: 9007199254740993}\n", "x: &x {a: 1}\ny: {<<: [*x, {b: ~}], a: 1.10}", "a: &a [*a]",
		"\ufeffa: |\r\n  x\r\n---\n", "a: 1\na: 2", "a: !!int 0x1F", "{\"<<\": \"\\u202e\", \"\": []}", "a:\n\tb: 1", "",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		tree, err := parseYAML(text)
		if err != nil {
			require.NotEmpty(t, GetProblems(err), "every parse error must have a line number")
			return
		}
		require.True(t, jsonapi.MustMarshal(tree).IsValid())
		formatted := formatYAML(tree)
		parsed, err := parseYAML(formatted)
		require.NoError(t, err, formatted)
		require.True(t, isEqual(tree, parsed), formatted)
	})
}
