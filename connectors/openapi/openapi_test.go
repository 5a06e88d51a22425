package openapi

import (
	"encoding/json/jsontext"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"pgregory.net/rapid"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/limits"
)

const testBaseURL = "https://api.example.com/v1"

var testKind = NewKind(egress.NewClient(egress.Rules{Local: true}), limits.NewDefault())

func init() { _ = flag.Set("rapid.seed", "1") } // a default, which a command-line flag overrides

// importedAPI is an imported document. Its requests are built but never sent.
type importedAPI struct {
	*upstream
	t     *testing.T
	tools map[string]jsontext.Value
}

func importDocument(t *testing.T, document string) (importedAPI, error) {
	return importConfig(t, fmt.Sprintf(`{"baseUrl": %q, "document": %s}`, testBaseURL, encodeString(document)), connectors.Credential{Query: url.Values{"sig": {"secret"}}})
}

func importConfig(t *testing.T, config string, credential connectors.Credential) (importedAPI, error) {
	openedUpstream, err := testKind.Open(connectors.Connection{Config: jsontext.Value(config), CredentialHeaders: []string{"X-Wiki"}})
	require.NoError(t, err)
	a := importedAPI{openedUpstream.(*upstream), t, map[string]jsontext.Value{}}
	tools, err := a.ListTools(t.Context(), credential)
	a.SetDefinitions(tools)
	for _, tool := range tools {
		a.tools[gjson.GetBytes(tool, "name").String()] = tool
		if schema := gjson.GetBytes(tool, "inputSchema"); schema.Exists() {
			require.NoError(t, toolschema.CheckCompiles(jsontext.Value(schema.Raw)))
		}
	}
	return a, err
}

// mustImport imports an OpenAPI 3.0 document. format is the YAML after the version line.
func mustImport(t *testing.T, format string, args ...any) importedAPI {
	a, err := importDocument(t, "openapi: 3.0.3\n"+fmt.Sprintf(format, args...))
	require.NoError(t, err)
	return a
}

func (a importedAPI) getField(tool, path string) string {
	return gjson.GetBytes(a.tools[tool], path).String()
}

func (a importedAPI) validateAndBuild(tool, arguments string) (httpapi.Request, error) {
	require.Contains(a.t, a.tools, tool)
	if err := toolschema.GetCompiled(jsontext.Value(a.getField(tool, "inputSchema"))).Validate(jsontext.Value(arguments)); err != nil {
		return httpapi.Request{}, err
	}
	return a.buildRequest(a.tools[tool], jsontext.Value(arguments))
}

func (a importedAPI) requireRequest(tool, arguments string) httpapi.Request {
	req, err := a.validateAndBuild(tool, arguments)
	require.NoError(a.t, err, arguments)
	return req
}

func (a importedAPI) assertRejected(tool string, arguments ...string) {
	for _, input := range arguments {
		_, err := a.validateAndBuild(tool, input)
		assert.Error(a.t, err, input)
	}
}

func TestParameterStyles(t *testing.T) {
	values := []string{`"blue"`, `["blue","black"]`, `{"G":200,"R":100}`}
	for spec, expected := range map[string][]string{
		"in: path":                               {"/blue", "/blue,black", "/G,200,R,100"},
		"in: path, explode: true":                {"/blue", "/blue,black", "/G=200,R=100"},
		"in: path, style: label":                 {"/.blue", "/.blue,black", "/.G,200,R,100"},
		"in: path, style: label, explode: true":  {"/.blue", "/.blue.black", "/.G=200.R=100"},
		"in: path, style: matrix":                {"/;c=blue", "/;c=blue,black", "/;c=G,200,R,100"},
		"in: path, style: matrix, explode: true": {"/;c=blue", "/;c=blue;c=black", "/;G=200;R=100"},
		"in: query":                              {"/?c=blue", "/?c=blue&c=black", "/?G=200&R=100"},
		"in: query, explode: false":              {"/?c=blue", "/?c=blue,black", "/?c=G,200,R,100"},
		"in: query, style: spaceDelimited":       {"/?c=blue", "/?c=blue%20black", "/?c=G%20200%20R%20100"},
		"in: query, style: pipeDelimited":        {"/?c=blue", "/?c=blue%7Cblack", "/?c=G%7C200%7CR%7C100"},
		"in: query, style: deepObject":           {"/?c=blue", "/?c%5B0%5D=blue&c%5B1%5D=black", "/?c%5BG%5D=200&c%5BR%5D=100"},
		"in: query, content: {text/json: {}}":    {"/?c=%22blue%22", "/?c=%5B%22blue%22%2C%22black%22%5D", "/?c=%7B%22G%22%3A200%2C%22R%22%3A100%7D"},
	} {
		path := map[bool]string{true: "/{c}", false: "/"}[strings.Contains(spec, "path")]
		a := mustImport(t, `paths: {"%s": {get: {operationId: op, parameters: [{name: c, %s}]}}}`, path, spec)
		for i, value := range values {
			assert.Equal(t, testBaseURL+expected[i], a.requireRequest("op", `{"c":`+value+`}`).URL, spec)
		}
	}
}

func TestPathValueIsOneSegment(t *testing.T) {
	a := mustImport(t, `paths: {"/my notes/{id}/text": {get: {operationId: op}}}`)
	for id, expected := range map[string]string{"a/b": "a%2Fb", "x?y=1": "x%3Fy%3D1", "two words": "two%20words", "#é;:": "%23%C3%A9%3B%3A", "v1.2": "v1.2"} {
		assert.Equal(t, testBaseURL+"/my%20notes/"+expected+"/text", a.requireRequest("op", fmt.Sprintf(`{"id": %q}`, id)).URL)
	}
	a.assertRejected("op", `{}`, `{"id":null}`, `{"id":""}`, `{"id":"."}`, `{"id":".."}`, `{"id":"a/../b"}`, `{"id":"%2e%2e"}`, `{"id":"a\\b"}`, `{"id":"..;x"}`, `{"id":"a\n"}`)

	rapid.Check(t, func(t *rapid.T) {
		id := rapid.StringOf(rapid.RuneFrom([]rune(`./\%2eEfF?#; aé{}`))).Draw(t, "id")
		if req, err := a.validateAndBuild("op", fmt.Sprintf(`{"id": %s}`, encodeString(id))); err == nil {
			parsedURL, err := url.Parse(req.URL)
			require.NoError(t, err)
			assert.Equal(t, []string{"", "v1", "my%20notes", httpapi.EscapeComponent(id), "text"}, strings.Split(parsedURL.RequestURI(), "/"))
		}
	})
}

func TestSchemaOmitsCredentialAndReservedParameters(t *testing.T) {
	a := mustImport(t, `
paths:
  /notes/{id}:
    parameters: [{name: id, in: query, schema: {type: string}}, {$ref: '#/components/parameters/Size'}]
    get:
      operationId: op
      parameters:
        - {name: id, in: path, schema: {type: integer}}
        - {name: id, in: query, schema: {type: boolean}}
        - {name: filter, in: query, schema: {type: object}}
        - {name: X-Trace, in: header}
        - {name: Authorization, in: header}
        - {name: x-wiki, in: header}
        - {name: Host, in: header}
        - {name: Accept, in: header}
        - {name: sig, in: query}
        - {name: k, in: query}
        - {name: JSESSIONID, in: cookie}
components:
  parameters: {Size: {name: 'page[size]', in: query, schema: {type: integer}}}
  securitySchemes: {key: {type: apiKey, in: query, name: k}}`)
	assert.JSONEq(t, `["X-Trace","filter","id","page_size","query_id"]`, a.getField("op", "inputSchema.properties.@keys"))
	req := a.requireRequest("op", `{"id": 4611686018427387907, "query_id": true, "page_size": 5, "X-Trace": "t"}`)
	assert.Equal(t, testBaseURL+"/notes/4611686018427387907?id=true&page%5Bsize%5D=5", req.URL)
	assert.Equal(t, map[string]string{"x-trace": "t"}, req.Headers)
	a.assertRejected("op", `{"id":1,"X-Trace":"a\r\nb: c"}`, `{"id":1,"Host":"a"}`, `{"id":1,"filter":{"ID":2}}`, `{"id":1,"filter":{"_method":"DELETE"}}`)
}

func TestRequestBodyEncoding(t *testing.T) {
	for _, c := range []struct{ content, input, contentType, expected string }{
		{`text/xml: {}, application/json: {}`, `{"n":4611686018427387907}`, "application/json", `{"n":4611686018427387907}`},
		{`application/vnd.api+json: {}`, `"text"`, "application/vnd.api+json", `"text"`},
		{`'*/*': {}`, `[1]`, "application/json", `[1]`},
		{`text/csv: {}`, `"a,b"`, "text/csv", "a,b"},
		{`application/octet-stream: {}`, `"AAEC"`, "application/octet-stream", "\x00\x01\x02"},
		{`application/x-www-form-urlencoded: {encoding: {meta: {style: deepObject}}}`, `{"a":["x y",2],"meta":{"k":"v"},"o":{"p":1},"z":null}`,
			httpapi.FormType, "a=x%20y&a=2&meta%5Bk%5D=v&o=%7B%22p%22%3A1%7D"},
	} {
		req := mustImport(t, `paths: {/a: {post: {requestBody: {content: {%s}}}}}`, c.content).requireRequest("post_a", `{"body":`+c.input+`}`)
		assert.Equal(t, []string{c.contentType, c.expected}, []string{req.ContentType, string(req.Body)})
	}

	a := mustImport(t, `paths: {/a: {post: {requestBody: {required: true, content: {multipart/form-data: {schema: {properties: {file: {type: string, format: binary}}}}}}}}}`)
	req := a.requireRequest("post_a", `{"body": {"file": "AAEC", "note": "hi"}}`)
	received := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(string(req.Body)))
	received.Header.Set("Content-Type", req.ContentType)
	file, _, err := received.FormFile("file")
	require.NoError(t, err)
	content, _ := io.ReadAll(file)
	assert.Equal(t, []string{"\x00\x01\x02", "hi"}, []string{string(content), received.FormValue("note")})
	a.assertRejected("post_a", `{}`, `{"body": {"file": "not base64"}}`, `{"body": {"_method": "DELETE"}}`)
}

func TestSchemaConversion(t *testing.T) {
	for schema, c := range map[string]struct{ valid, invalid string }{
		`{type: string, nullable: true}`:                                    {`null "a"`, `1`},
		`{type: string, enum: [a], nullable: true}`:                         {`null "a"`, `"b"`},
		`{allOf: [$ref: '#/components/schemas/Directory'], nullable: true}`: {`null {"name":"a"}`, `{}`},
		`{type: [integer, 'null']}`:                                         {`null 1`, `"a"`},
		`{type: number, minimum: 1, exclusiveMinimum: true}`:                {`2`, `1`},
		`{maximum: '10', maxLength: 1.0}`:                                   {`10 "a"`, `11 "ab"`},
		`{type: number, exclusiveMaximum: 3}`:                               {`2`, `3`},
		`{type: integer, maximum: 9007199254740993}`:                        {`9007199254740993`, `9007199254740994`},
		`{enum: [2024-01-02, no, 0x10]}`:                                    {`"2024-01-02" "no" 16`, `false`},
		`{type: string, pattern: '^(?=a)', required: true}`:                 {`"b"`, `1`},
		`{oneOf: [type: number, type: integer]}`:                            {`1`, `"a"`},
		`{$ref: 'https://other.example.com/s.json'}`:                        {`1 {}`, ``},
		`{$ref: '#/components/schemas/Directory'}`:                          {`{"name":"a","children":[{"name":"b"}]}`, `{"name":"a","children":[{"name":"b","children":[{}]}]}`},
		`{$ref: '#/components/schemas/Pet'}`:                                {`{"kind":"cat","lives":9}`, `{"kind":"cat","lives":"many"} {}`},
		`{$ref: '#/components/schemas/Loop'}`:                               {`1`, ``},
		`{$ref: '#/components/schemas/a~1b%20c/properties/n'}`:              {`1`, `"a"`},
		`{<<: *text, maxLength: 1}`:                                         {`"a"`, `"ab" 1`},
	} {
		a := mustImport(t, `
components:
  schemas:
    Text: &text {type: string, maxLength: 5}
    Directory:
      required: [id, name]
      properties: {id: {readOnly: true}, name: {type: string}, children: {type: array, items: {$ref: '#/components/schemas/Directory'}}}
    Pet: {required: [kind], oneOf: [$ref: '#/components/schemas/Cat']}
    Cat: {allOf: [$ref: '#/components/schemas/Pet', properties: {lives: {type: integer}}]}
    Loop: {$ref: '#/components/schemas/Loop'}
    a/b c: {properties: {n: {type: integer}}}
paths: {/a: {post: {requestBody: {content: {application/json: {schema: %s}}}}}}`, schema)
		for value := range strings.FieldsSeq(c.valid) {
			a.requireRequest("post_a", `{"body":`+value+`}`)
		}
		for value := range strings.FieldsSeq(c.invalid) {
			a.assertRejected("post_a", `{"body":`+value+`}`)
		}
	}
}

// The catalog relies on this property, because the kind sets HasValidSchemas.
func TestEveryConvertedSchemaCompiles(t *testing.T) {
	keys := append(listSortedKeys(keywordValidators), strings.Fields(`$ref $id $schema type nullable required pattern properties items allOf oneOf anyOf not prefixItems
		additionalProperties propertyNames patternProperties`)...)
	leaves := strings.Fields(`true false null 0 -0 -1 1.5 3 1e5000 0.0 "5" "05" [] {} "" "(" "a{2}" "string" ["string","null","string"] [1e5000] ["a","a",1] {"a":1,"a":2}
		"#" "#/components/schemas/A" "#/components/schemas/B" "#/components/schemas/" "#/components/schemas/.." "#/openapi" "other.json" "#/%"`)
	var schema func(t *rapid.T, depth int) string
	schema = func(t *rapid.T, depth int) string {
		if depth == 0 || rapid.Bool().Draw(t, "leaf") && depth < 3 {
			return rapid.SampledFrom(leaves).Draw(t, "value")
		}
		var members []string
		for _, key := range rapid.SliceOfN(rapid.SampledFrom(keys), 1, 6).Draw(t, "keys") {
			members = append(members, fmt.Sprintf(rapid.SampledFrom([]string{"%q:%s", "%q:%s", "%q:[%s]"}).Draw(t, "form"), key, schema(t, depth-1)))
		}
		return "{" + strings.Join(members, ",") + "}"
	}
	rapid.Check(t, func(r *rapid.T) {
		_, err := importDocument(t, fmt.Sprintf(`{"openapi": "3.1.0", "components": {"schemas": {"A": %s, "B": %s}}, "paths": {"/a": {"get": {"parameters": [
			{"name": "a", "in": "query", "schema": {"$ref": "#/components/schemas/A"}}, {"name": "b", "in": "query", "schema": %s}]}}}}`, schema(r, 3), schema(r, 3), schema(r, 3)))
		require.NoError(t, err)
	})
}

func TestToolDefinitionsAreSizeLimited(t *testing.T) {
	var chain strings.Builder
	for i := range 2000 {
		fmt.Fprintf(&chain, "S%d: {type: object, properties: {next: {$ref: '#/components/schemas/S%d'}}},", i, i+1)
	}
	a := mustImport(t, `components: {schemas: {%s}}
paths: {/a: {post: {requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/S0'}}}}}}}`, chain.String())
	assert.Less(t, len(a.tools["post_a"]), 8<<10)
	a.assertRejected("post_a", `{"body": {"next": {"next": 1}}}`)
	a.requireRequest("post_a", `{"body":`+strings.Repeat(`{"next":`, 150)+"1"+strings.Repeat("}", 151))
}

func TestOperationsAreNamedOrSkippedWithReason(t *testing.T) {
	a := mustImport(t, `
servers: [url: 'https://api.example.com/v1']
paths:
  /a: {get: {operationId: notes/list}, delete: {operationId: notes/list}, trace: {}, summary: Notes}
  /b: {servers: [url: /v1/beta], get: {}}
  /c: {get: {servers: [url: 'https://api.example.com.other.example/v1']}}
  /d: {get: {parameters: [$ref: 'other.yaml#/p']}}
  /e: {get: {servers: [url: 'https://api.example.com/v10']}}
  /../admin: {get: {}}
  '@other.example/f': {get: {}}`)
	assert.Equal(t, "true", a.getField("notes_list", "annotations.readOnlyHint"))
	assert.Equal(t, "true", a.getField("delete_a", "annotations.destructiveHint"))
	assert.Equal(t, testBaseURL+"/beta/b", a.requireRequest("get_b", `{}`).URL)
	for name, reason := range map[string]string{
		"TRACE /a": "not supported", "GET /c": "baseUrl", "GET /d": "other.yaml", "GET /e": "baseUrl", "GET /../admin": "dot segment", "GET @other.example/f": "start with /",
	} {
		assert.Contains(t, a.getField(name, "toolgate/skipped"), reason, name)
	}
}

func TestListServerURLs(t *testing.T) {
	for servers, expected := range map[string][]string{
		`[]`:            {"https://docs.example.com"},
		`[url: ../v2/]`: {"https://docs.example.com/v2"},
		`[{url: 'https://{region}.example.com:{port}', variables: {region: {default: eu}, port: {default: 443}}}, url: 'https://{x}', url: 'ftp://a']`: {"https://eu.example.com"},
	} {
		found, err := ListServerURLs([]byte("openapi: 3.1.0\nservers: "+servers), "https://docs.example.com/api/openapi.yaml?v=1", nil, limits.NewDefault())
		require.NoError(t, err)
		assert.Equal(t, expected, found)
	}
}

func TestYAMLWithUnicodeSeparatorAndControlCharacter(t *testing.T) {
	a := mustImport(t, "paths:\n  /a:\n    get:\n      summary: |\n        a\u2028b\u0099c")
	assert.Equal(t, "a b c", a.getField("get_a", "title"))
}

func TestInvalidDocumentErrors(t *testing.T) {
	aliasExpansion := "openapi: 3.0.0\na0: &a0 [" + strings.Repeat("x", 1000) + "]\n"
	for i := range 40 {
		aliasExpansion += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	for document, reason := range map[string]string{
		"":                   "empty",
		`{"swagger": "2.0"}`: "no operations",
		"openapi: 4.0.0":     "only Swagger 2.0 and OpenAPI 3",
		"openapi: 3.0.0\npaths: {/a: {trace: {}}}": "TRACE /a, the first of 1, is skipped because the method TRACE is not supported",
		"<html></html>":                      "no openapi field",
		"openapi: 3.1.0":                     "no operations",
		"{\n\"openapi\": \"3.0.0\",\n oops}": "line 3",
		`{"openapi": "3.0.0"`:                "unexpected EOF",
		"openapi: 3.0.0\na: b\n  c: d":       "3",
		"openapi: 3.0.0\na: &a [*a]":         "cannot be read",
		strings.Repeat(`{"a":`, 300):         "--max-json-depth",
		aliasExpansion:                       "cannot be read",
	} {
		_, err := importDocument(t, document)
		assert.ErrorContains(t, err, reason, "%.60s", document)
	}
}
