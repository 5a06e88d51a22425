package openapi

import (
	"crypto/sha256"
	"encoding/json/jsontext"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/limits"
)

// The hashes are of the definitions that the first release generated. A change to one would quarantine that tool in existing connections.
func TestReleasedDefinitionsAreStillGenerated(t *testing.T) {
	document, err := os.ReadFile("testdata/released.yaml")
	require.NoError(t, err)
	server := newFileServer(t, map[string]string{"/openapi.yaml": string(document), "/common.yaml": "Limit: {name: limit, in: query}\nNote: {type: object}"})
	a, err := importURL(t, server.URL+"/openapi.yaml", testBaseURL)
	require.NoError(t, err)
	hashes, hasLegacy := map[string]string{}, []string{}
	for _, name := range listSortedKeys(a.tools) {
		definition := a.tools[name]
		if legacy := decodeMembers(definition)[connectors.LegacyDefinitionKey]; legacy != nil {
			definition, hasLegacy = legacy, append(hasLegacy, name)
		}
		if hashed, _, hasMediaTypes := strings.Cut(string(definition), `,"toolgate/mediaTypes"`); hasMediaTypes {
			definition = jsontext.Value(hashed + "}")
		}
		hashes[name] = fmt.Sprintf("%.8x", sha256.Sum256(definition))
	}
	assert.Contains(t, hashes, "get_a", "an operation that was skipped does not take the name of an existing tool")
	delete(hashes, "get_a")
	assert.Equal(t, map[string]string{
		"list": "6c75e820f4bdf90f", "create": "4b70cdcae9268429", "form": "b44ef0cba826a44c", "external": "18ab9c2d0a2c635d",
		"cookie": "67a6a4bda307ea40", "upload": "90a5ee24e9fcb4bb", "binary": "8723ec15fbb8f57a", "delete_notes_id": "80155c2e17441c57",
	}, hashes)
	assert.Equal(t, []string{"binary", "cookie", "external", "upload"}, hasLegacy)
}

func TestSwaggerOperations(t *testing.T) {
	const document = `
swagger: 2.0
host: api.example.com
basePath: /v1
schemes: [http, https]
produces: [application/xml, application/json]
securityDefinitions: {key: {type: apiKey, in: query, name: k}}
parameters: {Limit: {name: limit, in: query, type: integer, maximum: 9007199254740993}}
definitions:
  Pet: {required: [name], properties: {name: {type: string}, tag: {type: string, x-nullable: true}, parent: {$ref: '#/definitions/Pet'}}}
paths:
  /pets/{ids}:
    parameters: [{name: ids, in: path, type: array, collectionFormat: pipes}]
    get:
      operationId: list
      parameters:
        - $ref: '#/parameters/Limit'
        - {name: k, in: query, type: string}
        - {name: csv, in: query, type: array, items: {type: integer}}
        - {name: multi, in: query, type: array, collectionFormat: multi}
        - {name: tsv, in: query, type: array, collectionFormat: tsv}
        - {name: X-Tags, in: header, type: array, collectionFormat: ssv}
  /pets:
    post: {operationId: create, produces: [], parameters: [{name: pet, in: body, required: true, schema: {$ref: '#/definitions/Pet'}}]}
    put: {operationId: form, parameters: [{name: name, in: formData, type: string, required: true}, {name: tags, in: formData, type: array}]}
    patch: {operationId: upload, parameters: [{name: photo, in: formData, type: file}, {name: tags, in: formData, type: array}]}
  /raw:
    put: {operationId: raw, consumes: [application/json, image/png], parameters: [{name: data, in: body, schema: {type: string, format: binary}}]}`
	servers, err := ListServerURLs([]byte(document), "", nil, limits.NewDefault())
	require.NoError(t, err)
	assert.Equal(t, []string{testBaseURL, "http://api.example.com/v1"}, servers)
	a, err := importDocument(t, document)
	require.NoError(t, err)

	req := a.requireRequest("list", `{"ids": [1, 2], "limit": 9007199254740993, "csv": [1, 2], "multi": [1, 2], "tsv": [1, 2], "X-Tags": ["a", "b"]}`)
	assert.Equal(t, testBaseURL+"/pets/1%7C2?csv=1,2&limit=9007199254740993&multi=1&multi=2&tsv=1%092", req.URL)
	assert.Equal(t, map[string]string{"x-tags": "a b", "accept": "application/json, application/xml;q=0.9"}, req.Headers)
	a.assertRejected("list", `{"ids": [1], "limit": 9007199254740994}`, `{"ids": [1], "k": "x"}`, `{"ids": ["1|2"]}`, `{"ids": [1], "csv": ["a"]}`, `{"ids": [1], "X-Tags": ["a b"]}`)

	req = a.requireRequest("create", `{"body": {"name":"a","tag":null}}`)
	assert.Equal(t, []string{"application/json", `{"name":"a","tag":null}`, ""}, []string{req.ContentType, string(req.Body), req.Headers["accept"]})
	a.assertRejected("create", `{}`, `{"body": {"name": "a", "parent": {}}}`)
	assert.Equal(t, "name=a&tags=x,y", string(a.requireRequest("form", `{"body": {"name": "a", "tags": ["x", "y"]}}`).Body))
	a.assertRejected("form", `{}`, `{"body": {}}`)
	assert.Equal(t, []string{`photo "a.png" image/png: hi`, `tags "" : x,y`},
		listParts(t, a.requireRequest("upload", `{"body": {"photo": {"content": "aGk=", "filename": "a.png", "contentType": "image/png"}, "tags": ["x", "y"]}}`)))
	a.assertRejected("upload", `{"body": {"tags": ["x,y"]}}`)
	req = a.requireRequest("raw", `{"body": "aGk="}`)
	assert.Equal(t, []string{"image/png", "hi"}, []string{req.ContentType, string(req.Body)})
}

func TestOpenAPI32Operations(t *testing.T) {
	a, err := importDocument(t, `
openapi: 3.2.0
components: {mediaTypes: {Filter: {schema: {required: [text]}}}}
paths:
  /notes:
    get: {parameters: [{name: q, in: querystring, content: {application/x-www-form-urlencoded: {schema: {properties: {a: {}, b: {}}}}}}]}
    put: {parameters: [{name: q, in: querystring, content: {application/json: {}}}]}
    query: {requestBody: {content: {application/json: {$ref: '#/components/mediaTypes/Filter'}}}}
    additionalOperations: {COPY: {parameters: [{name: view, in: cookie, style: cookie}]}, CONNECT: {}}`)
	require.NoError(t, err)
	assert.Equal(t, testBaseURL+"/notes?a=1&b=x%20y", a.requireRequest("get_notes", `{"q": {"a": 1, "b": "x y"}}`).URL)
	assert.Equal(t, "QUERY", a.requireRequest("query_notes", `{"body": {"text": "a"}}`).Method)
	a.assertRejected("query_notes", `{"body": {}}`)
	assert.Equal(t, "view=a/b", a.requireRequest("copy_notes", `{"view": "a/b"}`).Headers["cookie"])
	a.assertRejected("copy_notes", `{"view": "a; admin=1"}`)
	assert.Equal(t, "false", a.getField("copy_notes", "annotations.readOnlyHint"))
	assert.Contains(t, a.getField("PUT /notes", "toolgate/skipped"), "querystring")
	assert.Contains(t, a.getField("CONNECT /notes", "toolgate/skipped"), "not supported")
}

// listParts formats each part of a multipart request as: name "filename" type: content.
func listParts(t *testing.T, req httpapi.Request) (parts []string) {
	_, parameters, err := mime.ParseMediaType(req.ContentType)
	require.NoError(t, err)
	for reader := multipart.NewReader(strings.NewReader(string(req.Body)), parameters["boundary"]); ; {
		p, err := reader.NextPart()
		if err != nil {
			require.ErrorIs(t, err, io.EOF)
			return parts
		}
		content, _ := io.ReadAll(p)
		parts = append(parts, fmt.Sprintf("%s %q %s: %s", p.FormName(), p.FileName(), p.Header.Get("Content-Type"), content))
	}
}

func TestMultipartParts(t *testing.T) {
	a := mustImport(t, `
components: {schemas: {File: {type: string, format: binary}, Upload: {properties: {data: {$ref: '#/components/schemas/File'}}}}}
paths:
  /a:
    post:
      requestBody:
        content:
          multipart/form-data:
            schema:
              allOf: [$ref: '#/components/schemas/Upload']
              properties: {images: {items: {format: binary}}, optional: {anyOf: [$ref: '#/components/schemas/File', type: 'null']}, pdf: {}, meta: {}, note: {type: string}}
            encoding: {data: {contentType: text/csv}, images: {contentType: 'image/png, image/gif'}, pdf: {contentType: application/pdf}, note: {contentType: text/markdown}}
  /b: {post: {requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Upload'}}}}}}`)
	assert.Equal(t, []string{
		`data "data" text/csv: hi`, `images "images" image/gif: GIF89a`, `images "é 100%.webp" image/webp: hi`, `meta "" application/json: {"n":9007199254740993}`,
		`note "" text/markdown: # a`, `optional "optional" application/octet-stream: hi`, `other "" : 1`, `pdf "pdf" application/pdf: hi`,
	}, listParts(t, a.requireRequest("post_a", `{"body": {"data": "aGk=", "meta": {"n": 9007199254740993}, "note": "# a", "optional": "aGk=", "other": 1, "pdf": "aGk=",
		"images": ["R0lGODlh", {"content": "aGk=", "filename": "é 100%.webp", "contentType": "image/webp"}]}}`)))
	for _, field := range []string{
		`"a\"b": 1`, `"a%22b": 1`, `"a\\b": 1`, `"a\nb": 1`, `"data": {"filename": "a"}`, `"pdf": {"content": "", "size": 1}`,
		`"data": {"content": "", "filename": "../a"}`, `"data": {"content": "", "filename": "a\"; name=\"b"}`, `"data": {"content": "", "contentType": "a/b\r\nX: y"}`,
	} {
		a.assertRejected("post_a", `{"body": {`+field+`}}`)
	}
	a.assertRejected("post_b", `{"body": {"data": {"content": "aGk="}}}`)
}

func TestCookiesReservedCharactersAndAccept(t *testing.T) {
	a := mustImport(t, `
paths:
  /a:
    get:
      parameters: [{name: theme, in: cookie}, {name: ids, in: cookie, explode: false}, {name: path, in: query, allowReserved: true}]
      responses: {200: {content: {image/png: {}, "a/b\n": {}}}, 404: {content: {text/html: {}}}, default: {content: {application/json: {}}}}`)
	req := a.requireRequest("get_a", `{"theme": "a; admin=1", "ids": [1, 2], "path": "/a:b,c&d=e#f"}`)
	assert.Equal(t, testBaseURL+"/a?path=/a:b,c%26d%3De%23f", req.URL)
	assert.Equal(t, map[string]string{"cookie": "ids=1,2; theme=a%3B%20admin%3D1", "accept": "image/png"}, req.Headers)
	a.assertRejected("get_a", `{"theme": {"session": "x"}}`)

	merged, err := mergeCookies(http.Header{"Cookie": {"key=secret"}}, "theme=dark")
	require.NoError(t, err)
	assert.Equal(t, "key=secret; theme=dark", merged.Get("Cookie"))
	_, err = mergeCookies(http.Header{"Cookie": {"key=secret"}}, "theme=dark; KEY=other")
	assert.Error(t, err)
}

func TestPathValueCannotSelectAnotherOperation(t *testing.T) {
	a := mustImport(t, `
paths:
  /users: {get: {}}
  /users/me: {get: {}}
  /users/{id}: {get: {operationId: get}, head: {operationId: head}, delete: {operationId: delete}}
  /users/{id}/keys: {get: {operationId: keys}}
  /users/{id}:export: {get: {operationId: export}}`)
	for _, id := range []string{"me", "ME", "me/", "/me", "me;v=1", "me.json", "me ", "%6De", "ｍｅ", "/", "7/keys", "7:export"} {
		_, err := a.validateAndBuild("get", fmt.Sprintf(`{"id": %q}`, id))
		assert.ErrorContains(t, err, "another operation", id)
	}
	a.assertRejected("head", `{"id": "me"}`)
	for _, id := range []string{"7", "meg", "me.smith", "a/b", "keys", "export"} {
		a.requireRequest("get", fmt.Sprintf(`{"id": %q}`, id))
	}
	for _, tool := range []string{"delete", "keys", "export"} {
		a.requireRequest(tool, `{"id": "me"}`)
	}
}

func TestServerVariables(t *testing.T) {
	const document = `
openapi: 3.1.0
servers:
  - {url: 'https://{region}.example.com/{base}', variables: {region: {enum: [eu, us]}, base: {default: /v1}}}
  - url: 'https://{tenant}.example.org'`
	listURLs := func(variables map[string]string) string {
		return fmt.Sprint(ListServerURLs([]byte(document), "", variables, limits.NewDefault()))
	}
	assert.Equal(t, "[https://eu.example.com/v1] <nil>", listURLs(nil))
	assert.Equal(t, "[https://us.example.com/v1] <nil>", listURLs(map[string]string{"region": "us"}))
	assert.Equal(t, "[https://acme.example.org] <nil>", listURLs(map[string]string{"tenant": "acme"}))
	assert.Contains(t, listURLs(map[string]string{"region": "asia"}), "one of eu, us")
	assert.Contains(t, listURLs(map[string]string{"zone": "a"}), "not a variable")
}

func TestKeyLocations(t *testing.T) {
	const schemes = `components: {securitySchemes: {a: {type: apiKey, in: header, name: X-Key}, b: {type: http, scheme: Basic}, c: {type: apiKey, in: cookie, name: sid},
  d: {type: oauth2}, e: {type: apiKey, in: query, name: key}, f: {type: mutualTLS}, g: {type: apiKey, in: header, name: Authorization, description: Bearer TOKEN}}}`
	for requirements, expected := range map[string]KeyLocation{
		`[a: []]`: {Name: "X-Key"}, `[b: []]`: BasicLocation, `[c: []]`: {Name: "Cookie", Prefix: "sid="}, `[e: [], f: []]`: {IsQuery: true, Name: "key"},
		`[a: [], d: []]`: BearerLocation, `[g: []]`: BearerLocation,
	} {
		document := fmt.Sprintf("openapi: 3.0.0\nsecurity: %s\npaths: {/a: {get: {}, put: {}, post: {security: [e: []]}}, /b: {get: {}}}\n%s", requirements, schemes)
		config := fmt.Appendf(nil, `{"baseUrl": %q, "document": %s}`, testBaseURL, encodeString(document))
		locations, err := ListKeyLocations(t.Context(), egress.NewClient(egress.Rules{}), limits.NewDefault(), config, connectors.Credential{})
		require.NoError(t, err)
		assert.Equal(t, expected, locations[0], requirements)
	}
}

type fileServer struct {
	*httptest.Server
	keysByPath map[string]string // the X-Key header of each request; an import sends its requests sequentially
}

// newFileServer serves files by path. The content "redirect URL" is a redirect, and "unavailable" is HTTP 503.
func newFileServer(t *testing.T, files map[string]string) fileServer {
	s := fileServer{keysByPath: map[string]string{}}
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.keysByPath[r.URL.Path] += r.Header.Get("X-Key")
		switch location, isRedirect := strings.CutPrefix(files[r.URL.Path], "redirect "); {
		case isRedirect:
			http.Redirect(w, r, location, http.StatusFound)
		case location == "unavailable":
			w.WriteHeader(http.StatusServiceUnavailable)
		case location == "":
			w.WriteHeader(http.StatusNotFound)
		default:
			_, _ = io.WriteString(w, location)
		}
	}))
	t.Cleanup(s.Close)
	return s
}

func importURL(t *testing.T, documentURL, baseURL string) (importedAPI, error) {
	return importConfig(t, fmt.Sprintf(`{"baseUrl": %q, "documentUrl": %q}`, baseURL, documentURL), connectors.Credential{Headers: http.Header{"X-Key": {"secret"}}})
}

func TestReferencedFiles(t *testing.T) {
	otherOrigin := newFileServer(t, map[string]string{"/p.yaml": "{name: p, in: query}"})
	server := newFileServer(t, map[string]string{
		"/latest": "redirect /spec/openapi.yaml",
		"/spec/openapi.yaml": fmt.Sprintf(`
openapi: 3.0.3
components: {schemas: {$ref: schemas/index.yaml}}
paths:
  /pets: {$ref: paths/pets.yaml}
  /other: {get: {parameters: [$ref: '%s/p.yaml']}}
  /moved: {get: {parameters: [$ref: moved.yaml]}}
  /missing: {get: {parameters: [$ref: missing.yaml]}}
  /file: {get: {parameters: [$ref: 'file:///missing.yaml']}}`, otherOrigin.URL),
		"/spec/moved.yaml": "redirect " + otherOrigin.URL + "/p.yaml",
		"/spec/paths/pets.yaml": `
post:
  parameters: [$ref: '../../common.json#/Limit']
  requestBody: {content: {application/json: {schema: {$ref: '../openapi.yaml#/components/schemas/Pet'}}}}`,
		"/common.json":             `{"Limit": {"name": "limit", "in": "query", "schema": {"$ref": "#/Count"}}, "Count": {"maximum": 9007199254740993}}`,
		"/spec/schemas/index.yaml": "Pet: {$ref: pet.yaml}",
		"/spec/schemas/pet.yaml":   "required: [name]\nproperties: {parent: {$ref: '#'}}",
	})
	a, err := importURL(t, server.URL+"/latest", server.URL)
	require.NoError(t, err)
	assert.Equal(t, server.URL+"/pets?limit=9007199254740993", a.requireRequest("post_pets", `{"limit": 9007199254740993, "body": {"name": "a"}}`).URL)
	a.assertRejected("post_pets", `{"limit": 9007199254740994}`, `{"body": {"name": "a", "parent": {}}}`)
	for name, reason := range map[string]string{"GET /other": "origin", "GET /moved": "302", "GET /missing": "404", "GET /file": "origin"} {
		assert.Contains(t, a.getField(name, "toolgate/skipped"), reason, name)
	}
	assert.Equal(t, "secret", server.keysByPath["/common.json"], "the file is fetched once")
	assert.Empty(t, otherOrigin.keysByPath)

	clear(server.keysByPath)
	redirector := newFileServer(t, map[string]string{"/": "redirect " + server.URL + "/latest"})
	for documentURL, baseURL := range map[string]string{server.URL + "/latest": testBaseURL, redirector.URL: redirector.URL} {
		_, err = importURL(t, documentURL, baseURL)
		require.NoError(t, err)
	}
	for path, key := range server.keysByPath {
		assert.Empty(t, key, path)
	}
}

func TestReferencedFileOutageFailsImport(t *testing.T) {
	server := newFileServer(t, map[string]string{
		"/": "openapi: 3.1.0\npaths: {/a: {get: {parameters: [{name: p, in: query, schema: {$ref: schema.yaml}}]}}}", "/schema.yaml": "unavailable",
	})
	_, err := importURL(t, server.URL, server.URL)
	assert.ErrorContains(t, err, "/schema.yaml could not be fetched")
}

func TestReferencedFilesAreBounded(t *testing.T) {
	var paths strings.Builder
	for i := range maxReferencedFiles + 1 {
		fmt.Fprintf(&paths, "/p%04d: {$ref: 'item.yaml?%[1]d'},", i)
	}
	server := newFileServer(t, map[string]string{"/": "openapi: 3.2.0\npaths: {" + paths.String() + "}", "/item.yaml": "get: {}"})
	opened, err := testKind.Open(connectors.Connection{Config: fmt.Appendf(nil, `{"baseUrl": %q, "documentUrl": %[1]q}`, server.URL)})
	require.NoError(t, err)
	tools, err := opened.ListTools(t.Context(), connectors.Credential{})
	require.NoError(t, err)
	assert.False(t, gjson.GetBytes(tools[maxReferencedFiles-1], "toolgate/skipped").Exists())
	assert.Contains(t, string(tools[maxReferencedFiles]), "limit of 1000 referenced files")
}
