package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// driveAPIDocument is a format string whose parameter is the server URL.
const driveAPIDocument = `openapi: 3.0.3
servers: [url: '%s']
paths:
  /folders/{id}:
    get: {operationId: folder}
    put:
      operationId: replace
      requestBody: {content: {application/json: {schema: {$ref: '#/components/schemas/Folder'}}}}
    delete: {operationId: bin}
    trace: {}
components:
  schemas:
    Folder:
      properties:
        password: {type: string, nullable: true}
        size: {type: integer}
        children: {type: array, items: {$ref: '#/components/schemas/Folder'}}
`

// newOpenAPIUpstream serves document at /openapi.yaml. For any other path it returns the X-API-Key header as JSON.
func newOpenAPIUpstream(t *testing.T, document func() string) *fakeUpstream {
	return newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/openapi.yaml" {
			_, _ = io.WriteString(w, document())
			return
		}
		respondWithJSON(http.StatusOK, fmt.Sprintf(`{"seen": %q}`, r.Header.Get("X-API-Key")))(w, r)
	})
}

func TestOpenAPIDocumentURLGeneratesTypedTools(t *testing.T) {
	c := newCompany(t)
	u, caller := newOpenAPIUpstream(t, func() string { return fmt.Sprintf(driveAPIDocument, "/v1") }), c.createAgent()
	connectResponse := c.connectApp(`{"link": %q, "name": "drive", "credentialValues": {"headers.X-API-Key": %q}}`, u.URL+"/openapi.yaml", u.key).
		requireStatus(http.StatusCreated).requireField("connection.config.baseUrl", u.URL+"/v1").requireField("catalog.#.name", `["folder","replace","bin"]`).
		requireField("catalog.#.riskLevel", `["read","write","destructive"]`).requireField("connection.skippedTools.0.name", "TRACE /folders/{id}")
	c.finishApp(connectResponse, `{}`).requireOK()

	for id, segment := range map[string]string{"a/b": "a%2Fb", "x?y=1": "x%3Fy%3D1", "two words": "two%20words"} {
		caller.waitForResult(caller.invoke("drive.folder", fmt.Sprintf(`{"id": %q}`, id)).requireAccepted("allow")).requireField("result.body.seen", "[REDACTED]")
		assert.Equal(t, "/v1/folders/"+segment, u.getLastRequest().Target)
	}
	for _, arguments := range []string{`{"id": ".."}`, `{}`, `{"id": "a", "body": {"children": [{"size": "big"}]}}`} {
		caller.invoke("drive.replace", arguments).requireStatus(http.StatusBadRequest).requireField("error.code", "invalid_parameters")
	}

	const requestBody = `{"password":null,"children":[{"size":4611686018427387907}]}`
	invocationID, requestID := caller.invoke("drive.replace", `{"id": "a", "body": `+requestBody+`}`).requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	caller.waitForResult(invocationID).requireField("result.status", "200")
	lastRequest := u.getLastRequest()
	assert.Equal(t, []string{"PUT", u.key}, []string{lastRequest.Method, lastRequest.Header.Get("X-API-Key")})
	assert.Contains(t, lastRequest.Body, "4611686018427387907")
}

func TestOpenAPIDocumentCannotRedirectCredential(t *testing.T) {
	c := newCompany(t)
	api, otherUpstream, caller := newFakeUpstream(t, nil), newFakeUpstream(t, nil), c.createAgent()
	var document atomic.Value
	document.Store(fmt.Sprintf(driveAPIDocument, otherUpstream.URL))
	documentHost := newOpenAPIUpstream(t, func() string { return document.Load().(string) })
	const connectBody = `{"link": %q, "name": "drive", "credentialValues": {"headers.X-API-Key": %q}, "configValues": {%s}}`

	c.connectApp(connectBody, documentHost.URL+"/openapi.yaml", api.key, "").requireStatus(http.StatusUnprocessableEntity).requireField("code", "base_url_required")
	c.connectApp(connectBody, documentHost.URL+"/openapi.yaml?token=for-the-document", api.key, fmt.Sprintf(`"baseUrl": %q`, api.URL)).
		requireStatus(http.StatusUnprocessableEntity)
	c.requireNoApps()

	connectResponse := c.connectApp(connectBody, documentHost.URL+"/openapi.yaml", api.key, fmt.Sprintf(`"baseUrl": %q`, api.URL)).requireStatus(http.StatusCreated)
	c.finishApp(connectResponse, `{}`).requireOK()
	caller.waitForResult(caller.invoke("drive.folder", `{"id": "a"}`).requireAccepted("allow")).requireField("result.status", "200")

	document.Store(strings.Replace(document.Load().(string), "/folders/", "/admin/", 1))
	c.admin.post("/api/tool-connections/"+connectResponse.requireString("connectionId")+"/catalog/refresh", `{}`).requireOK().requireField("quarantinedCount", "3")
	invocationID, requestID := caller.invoke("drive.folder", `{"id": "b"}`).requireField("reason_code", "requires_review_changed_tool").requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	caller.waitForResult(invocationID).requireField("result.status", "200")

	assert.Equal(t, "/folders/b", api.getLastRequest().Target)
	assert.Empty(t, otherUpstream.listRequests())
	for _, r := range documentHost.listRequests() {
		require.Empty(t, r.Header.Get("X-API-Key"))
	}
}

func TestOpenAPIOmittedArgumentIsAbsentForPolicies(t *testing.T) {
	c := newCompany(t)
	u, caller := newFakeUpstream(t, nil), c.createAgent()
	c.createConnection("shop", `"transport": "openapi", "config": {"baseUrl": %q, "document": %q}`, u.URL,
		`{"openapi": "3.1.0", "paths": {"/orders": {"delete": {"operationId": "clear", "parameters": [{"name": "id", "in": "query"}]}}}}`)
	c.allowAllTools()
	c.createPolicy("block", `"selectors": {"toolName": "clear"}, "conditions": {"arguments": {"fieldAbsent": ["id"]}}`)
	for _, emptyArguments := range []string{`{}`, `{"id": null}`, `{"id": []}`, `{"id": {}}`} {
		caller.invoke("shop.clear", emptyArguments).requireField("reason_code", "deny_policy_block")
	}
	caller.invokeAndWait("shop.clear", `{"id": [7]}`).requireField("status", "succeeded")
	require.Len(t, u.listRequests(), 1)
	assert.Equal(t, "/orders?id=7", u.listRequests()[0].Target)
}

func TestOpenAPIInlineDocument(t *testing.T) {
	c := newCompany(t)
	u, caller := newFakeUpstream(t, nil), c.createAgent()
	c.finishApp(c.connectApp(`{"galleryKey": "openapi", "name": "drive", "credentialValues": {"credentials.authorization": %q}, "configValues": {"document": %q}}`,
		u.key, fmt.Sprintf(driveAPIDocument, u.URL)).requireStatus(http.StatusCreated), `{}`).requireOK()
	caller.waitForResult(caller.invoke("drive.folder", `{"id": "a"}`).requireAccepted("allow")).requireField("result.body.title", "Page 42")
	assert.Equal(t, "Bearer "+u.key, u.getLastRequest().Header.Get("Authorization"))

	const inlineDocument = `{"openapi": "3.1.0", "paths": {"/ping": {"get": {}}}}`
	c.connectApp(`{"galleryKey": "openapi", "configValues": {"document": %s}}`, inlineDocument).requireStatus(http.StatusBadRequest)
	c.connectApp(`{"galleryKey": "openapi", "configValues": {"document": %s, "baseUrl": %q}}`, inlineDocument, u.URL).requireStatus(http.StatusCreated).
		requireField("catalog.0.name", "get_ping")
	c.connectApp(`{"galleryKey": "openapi", "configValues": {"document": {"swagger": "1.2"}}}`).requireStatus(http.StatusUnprocessableEntity).
		requireField("code", "invalid_openapi")
}
