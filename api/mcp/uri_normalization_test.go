package mcp

import (
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestNormalizeURI(t *testing.T) {
	for uri, expected := range map[string]string{
		"DOCS://Payroll/Plan":               "docs://Payroll/Plan",
		"docs://p%61yroll/./%2e/a%2Fb%20c":  "docs://payroll/a%2Fb%20c",
		"web://fetch/https://example.com/a": "web://fetch/https://example.com/a",
		`HTTPS://Example.COM/a\b?c=/./`:     "https://example.com/a/b?c=/./",
		"file:/data//payroll/":              "file:///data/payroll/",
		"file://localhost/data/./payroll":   "file:///data/payroll",
		"orders://{id}/receipt":             "orders://{id}/receipt",
	} {
		assert.Equal(t, expected, normalizeURI(uri), uri)
	}
}

func TestAmbiguousURIPatternMatchesHiddenParentSegments(t *testing.T) {
	for _, uri := range []string{"docs://public/../a", "docs://public/.\t./a", "docs://public/.\n./a", "docs://public/a/.. ", " docs://a"} {
		assert.Regexp(t, ambiguousURIPattern, uri)
	}
	assert.NotRegexp(t, ambiguousURIPattern, "file:///My Documents/a..b")
}

func TestFilterCompletionOmitsDeniedValuesAndTotal(t *testing.T) {
	isDenied := func(value string) bool { return value == "secret" }
	assert.JSONEq(t, `{"completion":{"values":["public"]}}`, string(filterCompletion(jsontext.Value(`{"completion":{"values":["secret","public"],"total":2}}`), isDenied)))
	assert.JSONEq(t, string(emptyCompletion), string(filterCompletion(jsontext.Value(`{"completion":{"values":[1]}}`), isDenied)))
}
