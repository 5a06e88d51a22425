package mcpproto

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var annotatedTool = jsontext.Value(`{"inputSchema":{"properties":{
	"region":{"type":"string","x-mcp-header":"Region"},
	"dry":{"type":"boolean","x-mcp-header":"Dry"},
	"page":{"properties":{"size":{"type":"integer","x-mcp-header":"Size"}}}}}}`)

func TestParseParamHeadersValidatesAnnotations(t *testing.T) {
	const annotated = `{"type":"string","x-mcp-header":"A"}`
	for schema, isValid := range map[string]bool{
		`{"properties":{"a":` + annotated + `,"b":true}}`:               true,
		`{"properties":{"x-mcp-header":{"default":` + annotated + `}}}`: true,
		`{"properties":{"a":{"type":"number","x-mcp-header":"A"}}}`:     false,
		`{"properties":{"a":{"type":["string"],"x-mcp-header":"A"}}}`:   false,
		`{"properties":{"a":{"type":"string","x-mcp-header":"A B"}}}`:   false,
		`{"properties":{"a":` + annotated + `,"b":` + annotated + `}}`:  false,
		`{"properties":{"a":{"items":` + annotated + `}}}`:              false,
		`{"anyOf":[{"properties":{"a":` + annotated + `}}]}`:            false,
		`{"$defs":{"a":` + annotated + `}}`:                             false,
		annotated:                                                       false,
	} {
		definition := jsontext.Value(`{"inputSchema":` + schema + `}`)
		_, err := ParseParamHeaders(definition)
		assert.Equal(t, isValid, err == nil, schema)
		if !isValid {
			assert.NoError(t, CheckParamHeaders(http.Header{}, definition, jsontext.Value(`{"a":"x"}`)), schema)
		}
	}
}

func TestSetHeadersEncodesArgumentsThatPassTheCheck(t *testing.T) {
	paramHeaders, err := ParseParamHeaders(annotatedTool)
	require.NoError(t, err)
	for arguments, expected := range map[string]http.Header{
		`{"region":"eu","dry":false,"page":{"size":1e2}}`: {"Mcp-Param-Region": {"eu"}, "Mcp-Param-Dry": {"false"}, "Mcp-Param-Size": {"100"}},
		`{"page":{"size":4611686018427387907}}`:           {"Mcp-Param-Size": {"4611686018427387907"}},
		`{"region":"a\r\nb"}`:                             {"Mcp-Param-Region": {"=?base64?YQ0KYg==?="}},
		`{"region":" eu"}`:                                {"Mcp-Param-Region": {"=?base64?IGV1?="}},
		`{"region":"=?base64?ZXU=?="}`:                    {"Mcp-Param-Region": {"=?base64?PT9iYXNlNjQ/WlhVPT89?="}},
		`{"region":null,"page":1}`:                        {},
		`[]`:                                              {},
	} {
		actual := http.Header{}
		paramHeaders.SetHeaders(actual, jsontext.Value(arguments))
		assert.Equal(t, expected, actual, arguments)
		assert.NoError(t, CheckParamHeaders(actual, annotatedTool, jsontext.Value(arguments)), arguments)
	}
}

func TestHeaderChecksRejectMissingDuplicateAndDifferentValues(t *testing.T) {
	for _, testCase := range []struct {
		values  []string
		isValid bool
	}{
		{[]string{"eu"}, true},
		{[]string{"=?base64?ZXU=?="}, true},
		{nil, false},
		{[]string{"us"}, false},
		{[]string{"EU"}, false},
		{[]string{"eu", "eu"}, false},
		{[]string{"ZXU="}, false},
		{[]string{"=?base64?ZXU="}, false},
	} {
		header := http.Header{NameHeader: testCase.values, "Mcp-Param-Region": testCase.values}
		assert.Equal(t, testCase.isValid, CheckNameHeader(header, "eu") == nil, testCase.values)
		assert.Equal(t, testCase.isValid, CheckParamHeaders(header, annotatedTool, jsontext.Value(`{"region":"eu"}`)) == nil, testCase.values)
	}
	assert.ErrorContains(t, CheckParamHeaders(http.Header{"Mcp-Param-Dry": {"true"}}, annotatedTool, jsontext.Value(`{}`)), "Mcp-Param-Dry")
}

func TestRequestRoundTripPreservesNumbersAndOmitsAbsentID(t *testing.T) {
	for _, expected := range []string{
		`{"jsonrpc":"2.0","id":9007199254740993,"method":"tools/call","params":{"n":1.50}}`,
		`{"jsonrpc":"2.0","method":"notifications/initialized"}`,
	} {
		var request Request
		require.NoError(t, json.Unmarshal([]byte(expected), &request))
		actual, err := json.Marshal(request)
		require.NoError(t, err)
		assert.Equal(t, expected, string(actual))
	}
}
