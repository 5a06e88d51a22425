package e2e

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

const shopPNG = "\x89PNG\r\n\x1a\n\x00\xff"

var shopFiles = map[string]string{
	"/swagger.json": `{"swagger": "2.0", "host": "HOST", "basePath": "/v2", "produces": ["application/json"],
		"securityDefinitions": {"key": {"type": "apiKey", "in": "header", "name": "X-Shop-Key"}},
		"definitions": {"Order": {"type": "object", "required": ["item"]}},
		"paths": {
			"/orders": {
				"get": {"operationId": "list_orders", "parameters": [{"$ref": "./common.json#/Limit"}]},
				"post": {"operationId": "create_order", "parameters": [{"name": "order", "in": "body", "schema": {"$ref": "#/definitions/Order"}}]},
				"delete": {"parameters": [{"$ref": "./missing.json"}]}}}}`,
	"/common.json": `{"Limit": {"name": "limit", "in": "query", "type": "integer"}}`,
	"/openapi.yaml": `
openapi: 3.2.0
servers: [{url: '/{version}', variables: {version: {default: v1, enum: [v1, v3]}}}]
components: {securitySchemes: {login: {type: http, scheme: basic}}}
paths:
  /logo: {get: {operationId: get_logo, responses: {200: {content: {image/png: {}}}}}}
  /users/me: {get: {operationId: get_me}}
  /users/{id}: {get: {operationId: get_user}}
  /imports:
    put:
      operationId: upload
      requestBody:
        content:
          multipart/form-data:
            schema: {properties: {options: {type: object}, rows: {type: string, format: binary}}}
            encoding: {options: {contentType: application/json}, rows: {contentType: text/csv}}`,
	"/empty.json": `{"openapi": "3.1.0", "paths": {"/a": {"get": {"parameters": [{"$ref": "./missing.json"}]}}}}`,
	"/cookie.json": `{"openapi": "3.1.0", "paths": {"/a": {"get": {"operationId": "get", "parameters": [{"name": "theme", "in": "cookie"}]}}},
		"components": {"securitySchemes": {"key": {"type": "apiKey", "in": "cookie", "name": "visit"}}}}`,
}

// newShopUpstream serves shopFiles and a logo. Any other path returns the Basic password as JSON.
func newShopUpstream(t *testing.T) *fakeUpstream {
	return newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case shopFiles[r.URL.Path] != "":
			_, _ = io.WriteString(w, strings.ReplaceAll(shopFiles[r.URL.Path], "HOST", r.Host))
		case r.URL.Path == "/latest.json":
			http.Redirect(w, r, "/cookie.json", http.StatusFound)
		case r.URL.Path == "/missing.json":
			http.NotFound(w, r)
		case r.URL.Path == "/v3/logo":
			_, _ = io.WriteString(w, shopPNG)
		default:
			respondWithJSON(http.StatusOK, fmt.Sprintf(`{"password": %q}`, password))(w, r)
		}
	})
}

func TestCLIConnectsSwaggerDocumentWithReferencedFile(t *testing.T) {
	c := newCompany(t)
	u, caller := newShopUpstream(t), c.createAgent()
	cli := c.newCLI().withEnv("SHOP=" + u.key)
	cli.run(1, "connect", u.URL+"/empty.json").requireOutput("no operation", "./missing.json", "404")
	connectResponse := cli.run(0, "connect", u.URL+"/swagger.json", "--name", "shop", "--token-env", "SHOP", "--json").
		requireOutput("Connected shop, with 2 tools", "Skipped DELETE /orders", "./missing.json").parseJSON()

	caller.invokeAndWait("shop.list_orders", `{"limit": 5}`).requireField("status", "succeeded")
	lastRequest := u.getLastRequest()
	assert.Equal(t, []string{"/v2/orders?limit=5", u.key, "", "application/json"},
		[]string{lastRequest.Target, lastRequest.Header.Get("X-Shop-Key"), lastRequest.Header.Get("Authorization"), lastRequest.Header.Get("Accept")})

	caller.invoke("shop.create_order", `{"body": {}}`).requireStatus(http.StatusBadRequest)
	invocationID, requestID := caller.invoke("shop.create_order", `{"body": {"item":4611686018427387907}}`).requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	caller.waitForResult(invocationID).requireField("result.status", "200")
	assert.Equal(t, `{"item":4611686018427387907}`, u.getLastRequest().Body)

	connectionID := connectResponse.requireString("connections.0.id")
	c.admin.post("/api/tool-connections/"+connectionID+"/reconnect", `{"credentialValues": {"credentials.authorization": "rotated-shop-key"}}`).requireOK()
	caller.invokeAndWait("shop.list_orders", `{}`).requireField("status", "succeeded")
	assert.Equal(t, "rotated-shop-key", u.getLastRequest().Header.Get("X-Shop-Key"))
	assert.Contains(t, string(c.admin.get("/apps/"+connectionID).requireOK().Body), "DELETE /orders")
}

func TestOpenAPIMediaTypesAndPathOverlapOverMCP(t *testing.T) {
	c := newCompany(t)
	u := newShopUpstream(t)
	const connectBody = `{"link": %q, "name": "shop", "credentialValues": {"credentials.authorization": %q}, "configValues": {"serverVariables": %s}}`
	c.connectApp(connectBody, u.URL+"/openapi.yaml", u.key, `{}`).requireStatus(http.StatusBadRequest)
	c.connectApp(connectBody, u.URL+"/openapi.yaml", "ann:"+u.key, `{"version": "v2"}`).requireStatus(http.StatusBadRequest)
	connectResponse := c.connectApp(connectBody, u.URL+"/openapi.yaml", "ann:"+u.key, `"version=v3"`).requireStatus(http.StatusCreated).requireField("connection.config.baseUrl", u.URL+"/v3")
	c.admin.patch("/api/tool-connections/"+connectResponse.requireString("connectionId"), `{"status": "active", "enabled": true}`).requireOK()
	c.connectHTTP("wiki", u, "")
	g := c.createGateway(c.allowAllTools(), "")

	toolList := g.listTools().requireField(`result.tools.#(name=="shop__upload").annotations.readOnlyHint`, "false").
		requireNoField(`result.tools.#(name=="shop__upload").annotations.destructiveHint`).
		requireField(`result.tools.#(name=="wiki__write").annotations.readOnlyHint`, "false").requireNoField(`result.tools.#(name=="wiki__write").annotations.destructiveHint`)
	assert.NotContains(t, string(toolList.Body), "toolgate/mediaTypes")

	g.callTool("shop__get_logo", `{}`).requireField("result.content.0.type", "image").requireField("result.content.0.mimeType", "image/png").
		requireField("result.content.0.data", base64.StdEncoding.EncodeToString([]byte(shopPNG))).requireField("result.structuredContent.bodyEncoding", "base64")
	assert.Equal(t, "image/png", u.getLastRequest().Header.Get("Accept"))

	g.callTool("shop__upload", `{"body": {"options": {"n": 1}, "rows": {"content": "YSxi", "filename": "rows.csv"}}}`).
		requireField("result.structuredContent.body.password", "[REDACTED]")
	lastRequest := u.getLastRequest()
	assert.Equal(t, "Basic "+base64.StdEncoding.EncodeToString([]byte("ann:"+u.key)), lastRequest.Header.Get("Authorization"))
	assert.Contains(t, lastRequest.Body, "name=\"options\"\r\nContent-Type: application/json\r\n\r\n{\"n\":1}")
	assert.Contains(t, lastRequest.Body, "name=\"rows\"; filename=\"rows.csv\"\r\nContent-Type: text/csv\r\n\r\na,b")

	g.callTool("shop__get_user", `{"id": "7"}`).requireField("result.isError", "false")
	assert.Contains(t, string(g.callTool("shop__get_user", `{"id": "me"}`).Body), "another operation, GET /users/me")
	assert.Equal(t, "/v3/users/7", u.getLastRequest().Target)

	const filteredBody = `{"link": %q, "name": "filtered", "credentialValues": {"credentials.authorization": %q}, "configValues": {"includeTools": ["get_user"]}}`
	filtered := c.connectApp(filteredBody, u.URL+"/openapi.yaml", "ann:"+u.key).requireStatus(http.StatusCreated).requireField("catalog.#.name", `["get_user"]`)
	c.admin.patch("/api/tool-connections/"+filtered.requireString("connectionId"), `{"status": "active", "enabled": true}`).requireOK()
	assert.Contains(t, string(g.callTool("filtered__get_user", `{"id": "me"}`).Body), "another operation, GET /users/me", "an omitted operation must remain unreachable")
}

func TestOpenAPIRedirectedDocumentWithCookieCredential(t *testing.T) {
	c := newCompany(t)
	u, caller := newShopUpstream(t), c.createAgent()
	const connectBody = `{"link": %q, "name": %q, "authMode": %q, "credentialValues": {"credentials.authorization": %q}}`
	for name, expected := range map[string][]string{"auto": {"visit=" + u.key + "; theme=dark", ""}, "bearer": {"theme=dark", "Bearer " + u.key}} {
		c.finishApp(c.connectApp(connectBody, u.URL+"/latest.json", name, name, u.key).requireStatus(http.StatusCreated), `{}`).requireOK()
		caller.invokeAndWait(name+".get", `{"theme": "dark"}`).requireField("status", "succeeded")
		assert.Equal(t, expected, []string{u.getLastRequest().Header.Get("Cookie"), u.getLastRequest().Header.Get("Authorization")})
	}
}

// While schema.json is missing, the tool's definition is the one that releases without external references generated.
func TestOpenAPIRefreshRetainsReviewedLegacyDefinition(t *testing.T) {
	c := newCompany(t)
	var isSchemaServed atomic.Bool
	u := newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/openapi.json":
			_, _ = io.WriteString(w, `{"openapi": "3.1.0", "paths": {"/a": {"get": {"parameters": [{"name": "n", "in": "query", "schema": {"$ref": "schema.json"}}]}}}}`)
		case isSchemaServed.Load():
			_, _ = io.WriteString(w, `{"type": "integer"}`)
		default:
			http.NotFound(w, r)
		}
	})
	const connectBody = `{"link": %q, "name": %q}`
	existing := c.connectApp(connectBody, u.URL+"/openapi.json", "existing").requireStatus(http.StatusCreated)
	isSchemaServed.Store(true)
	reviewedHash := existing.requireString("catalog.0.versionHash")
	c.admin.post("/api/tool-connections/"+existing.requireString("connectionId")+"/catalog/refresh", `{}`).requireOK().
		requireField("quarantinedCount", "0").requireField("catalog.0.versionHash", reviewedHash)
	assert.NotEqual(t, reviewedHash, c.connectApp(connectBody, u.URL+"/openapi.json", "new").requireStatus(http.StatusCreated).requireString("catalog.0.versionHash"))
}
