package openapi

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/limits"
)

func TestOverloadedPathsAreImported(t *testing.T) {
	a := mustImport(t, `
paths: {/blobs: {get: {operationId: list}}}
x-ms-paths:
  /blobs?comp=stats: {get: {operationId: list, parameters: [{name: comp, in: query, required: true, schema: {enum: [stats]}}]}}
  /blobs: {get: {operationId: duplicate}}`)
	assert.Equal(t, testBaseURL+"/blobs", a.requireRequest("list", `{}`).URL)
	assert.Equal(t, testBaseURL+"/blobs?comp=stats", a.requireRequest("get_blobs_comp_stats", `{"comp": "stats"}`).URL)
	a.assertRejected("list", `{"comp": "stats"}`)
	assert.Len(t, a.tools, 2)
}

func TestSelfURLIsTheBaseOfReferences(t *testing.T) {
	const document = `
openapi: 3.2.0
$self: %s
components: {parameters: {Own: {name: own, in: query}}}
paths: {/a: {get: {parameters: [$ref: '%[1]s#/components/parameters/Own', $ref: shared.yaml]}}}`
	server := newFileServer(t, map[string]string{
		"/latest": fmt.Sprintf(document, "/v2/api"), "/v2/shared.yaml": "name: v2\nin: query",
		"/mirror": fmt.Sprintf(document, "https://example.test/v2/api"), "/shared.yaml": "name: mirrored\nin: query",
	})
	for path, expected := range map[string]string{"/latest": `["own","v2"]`, "/mirror": `["mirrored","own"]`} {
		a, err := importURL(t, server.URL+path, server.URL)
		require.NoError(t, err)
		assert.Equal(t, expected, a.getField("get_a", "inputSchema.properties.@keys"), path)
	}
}

func TestOAuthFlowsAreListedWithRequiredScopes(t *testing.T) {
	const operations = "\nsecurity: [b: [read]]\npaths: {/a: {get: {}, put: {security: [b: [write, read], b: [admin]]}}}"
	scopes := []string{"read", "write"}
	for schemes, expected := range map[string][]OAuthFlow{
		`openapi: 3.1.0
components: {securitySchemes: {a: {type: openIdConnect, openIdConnectUrl: 'https://id.test/.well-known/openid-configuration'},
  b: {type: oauth2, flows: {implicit: {authorizationUrl: i}, clientCredentials: {tokenUrl: c}, authorizationCode: {authorizationUrl: a, tokenUrl: 'https://id.test/t'}}}}}`: {
			{AuthorizationURL: testBaseURL + "/a", TokenURL: "https://id.test/t", Scopes: scopes}, {TokenURL: testBaseURL + "/c", Scopes: scopes}, {Issuer: "https://id.test"},
		},
		"swagger: '2.0'\nsecurityDefinitions: {b: {type: oauth2, flow: application, tokenUrl: t}}": {{TokenURL: testBaseURL + "/t", Scopes: scopes}},
		"swagger: '2.0'\nsecurityDefinitions: {b: {type: oauth2, flow: password, tokenUrl: t}}":    nil,
	} {
		config := fmt.Appendf(nil, `{"baseUrl": %q, "document": %s}`, testBaseURL, encodeString(schemes+operations))
		flows, err := ListOAuthFlows(t.Context(), egress.NewClient(egress.Rules{}), limits.NewDefault(), config)
		require.NoError(t, err)
		assert.Equal(t, expected, flows, schemes)
	}
}

func TestParameterLocationIgnoresCase(t *testing.T) {
	a := mustImport(t, `paths: {/a: {get: {parameters: [{name: limit, in: Query}]}}}`)
	assert.Equal(t, testBaseURL+"/a?limit=5", a.requireRequest("get_a", `{"limit": 5}`).URL)
}
