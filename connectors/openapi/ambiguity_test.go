package openapi

import (
	"encoding/json/jsontext"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Each schema in ambiguousDocument is more permissive than the API, as schemas can be after conversion.
const ambiguousDocument = `
paths:
  /pay:
    post:
      operationId: op
      parameters:
        - {name: filter, in: query, schema: {oneOf: [$ref: '#/components/schemas/Filter', type: 'null']}}
        - {name: q, in: query, schema: {$ref: 'elsewhere.json'}}
        - {name: deep, in: query, style: deepObject}
        - {name: piped, in: query, style: pipeDelimited}
        - {name: X-Roles, in: header}
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: {allOf: [properties: {amount: {}, dry_run: {}, transfer: {}, 'tags[]': {}, flat: {properties: {note: {}}}}]}
            encoding: {transfer: {style: deepObject}, flat: {explode: true}}
  /upload:
    post: {operationId: upload, requestBody: {content: {multipart/form-data: {schema: {properties: {user: {}}}}}}}
components:
  schemas:
    Filter: {allOf: [$ref: '#/components/schemas/Filter'], properties: {status: {}}}`

func TestCollidingArgumentsAreRejected(t *testing.T) {
	a := mustImport(t, ambiguousDocument)
	a.assertRejected("op",
		`{"q": {"status": "closed"}}`, `{"filter": {"status[]": "closed"}}`, `{"filter": {"q": 1}}`,
		`{"deep": {"a][b": 1}}`, `{"deep": {"a": [{"b]": 1}]}}`, `{"deep": {"a": 1, "b": []}}`,
		`{"piped": ["reader|admin"]}`, `{"X-Roles": ["reader,admin"]}`, `{"X-Roles": " admin"}`,
		`{"body": {"transfer[to]": "x"}}`, `{"body": {"amount": 1, "amount[]": 900}}`, `{"body": {"dry.run": false}}`,
		`{"body": {"transfer": {"to][": "x"}}}`, `{"body": {"flat": {"amount": 900}}}`, `{"body": {"flat": {"_method": "DELETE"}}}`, `{"body": {"note": "x"}}`)
	a.assertRejected("upload", `{"body": {"user[admin]": true}}`)

	req := a.requireRequest("op", `{"filter": {"status": "open", "other": 1}, "q": ["a,b"], "deep": {"a": ["[x]"]}, "piped": ["a", "b"], "X-Roles": ["a", "b"],
		"body": {"tags[]": ["x"], "transfer": {"to": "y"}, "flat": {"note": "z"}, "extra": 1}}`)
	assert.Equal(t, testBaseURL+"/pay?deep%5Ba%5D%5B0%5D=%5Bx%5D&other=1&status=open&piped=a%7Cb&q=a%2Cb", req.URL)
	assert.Equal(t, "extra=1&note=z&tags%5B%5D=x&transfer%5Bto%5D=y", string(req.Body))
}

func TestTrimArgumentsRemovesUnsentValues(t *testing.T) {
	a := mustImport(t, ambiguousDocument)
	for input, expected := range map[string]string{
		`{"filter": null, "q": [], "deep": {}, "X-Roles": null}`:                `{}`,
		`{"body": {"amount": 9007199254740993, "dry_run": null, "tags[]": []}}`: `{"body":{"amount":9007199254740993}}`,
		`{"q": "", "piped": [], "body": {"amount": {}}}`:                        `{"q": "", "piped": [], "body": {"amount": {}}}`,
	} {
		trimmed := string(a.TrimArguments(a.tools["op"], jsontext.Value(input)))
		assert.Equal(t, expected, trimmed)
		assert.Equal(t, a.requireRequest("op", input), a.requireRequest("op", trimmed))
	}
}
