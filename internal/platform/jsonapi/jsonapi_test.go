package jsonapi_test

import (
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/jsonapi"
)

type rule struct {
	Enabled  bool     `json:"enabled"`
	Priority int      `json:"priority"`
	TTLMs    *int64   `json:"ttlMs"`
	Tools    []string `json:"tools"`
}

func newDefaultRule() rule {
	return rule{Enabled: true, Priority: 100, TTLMs: new(int64(5)), Tools: []string{"a", "b"}}
}

// Decode starts from the defaults and Patch.Apply from the current value. Both must interpret a body identically.
func TestDecodeAndPatchPreserveOmittedFields(t *testing.T) {
	for body, modify := range map[string]func(*rule){
		`{"enabled": null, "priority": null}`: func(*rule) {},
		`{"enabled": false, "priority": 0}`:   func(r *rule) { r.Enabled, r.Priority = false, 0 },
		`{"ttlMs": null, "tools": ["c"]}`:     func(r *rule) { r.TTLMs, r.Tools = nil, []string{"c"} },
		`{"priority": -10.0}`:                 func(r *rule) { r.Priority = -10 },
		`{"ttlMs": 9007199254740993.00}`:      func(r *rule) { *r.TTLMs = 9007199254740993 },
	} {
		expected, created := newDefaultRule(), newDefaultRule()
		modify(&expected)
		require.NoError(t, jsonapi.Decode([]byte(body), &created), body)
		assert.Equal(t, expected, created, body)

		var patch jsonapi.Patch[rule]
		require.NoError(t, jsonapi.Unmarshal([]byte(body), &patch), body)
		patched, err := patch.Apply(newDefaultRule())
		require.NoError(t, err, body)
		assert.Equal(t, expected, patched, body)
	}
}

func TestDecodeNamesFieldWithWrongType(t *testing.T) {
	for body, expected := range map[string]string{
		`{"priority": 1.5}`:               "priority must be a whole number",
		`{"priority": 1.0e-1}`:            "priority must be a whole number",
		`{"priority": "1"}`:               "priority must be a whole number",
		`{"ttlMs": 99999999999999999999}`: "ttlMs must be a whole number",
		`{"enabled": "false"}`:            "enabled must be true or false",
		`{"priority": 1.}`:                "Invalid JSON",
	} {
		assert.ErrorContains(t, jsonapi.Decode([]byte(body), new(rule)), expected, body)
	}
}

// Approvals and idempotency keys compare arguments in canonical form.
func TestCanonicalizePreservesNumberLiterals(t *testing.T) {
	const input = `{"b": [9007199254740993, 0.10000000000000000001], "a": "\u0041"}`
	value := jsontext.Value(input)
	canonical, err := jsonapi.Canonicalize(value)
	require.NoError(t, err)
	assert.Equal(t, `{"a":"A","b":[9007199254740993,0.10000000000000000001]}`, string(canonical))
	assert.Equal(t, input, string(value))
}

func TestCheckDepthIgnoresSiblingAndQuotedBrackets(t *testing.T) {
	assert.NoError(t, jsonapi.CheckDepth([]byte(`[[[]], [[]], "[[[["]`), 3))
	assert.ErrorContains(t, jsonapi.CheckDepth([]byte(`[[[{}]]]`), 3), "--max-json-depth")
}
