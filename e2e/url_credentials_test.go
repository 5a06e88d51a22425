package e2e

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/vault"
)

// readConnectionViews returns the API responses and console pages that describe the company's connections to a viewer or an admin.
func (c *company) readConnectionViews(connectionIDs ...string) map[string]string {
	viewer := c.createUser("viewer")
	views := map[string]string{
		"the list": viewer.get(c.toolsPath + "/connections").requireOK().String(), "the export": c.exportManifest(),
		"the feed": c.queryAudit(c.admin, "").requireOK().String(), "the CSV": c.getPage("/audit.csv"),
	}
	for _, id := range connectionIDs {
		views["the activity of "+id] = viewer.get("/api/tool-connections/" + id + "/activity").requireOK().String()
	}
	maps.Copy(views, crawlPages(viewer.client, c.id))
	return views
}

func TestURLCredentialIsSealedOnEveryPath(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	caller, mcpServer, key := c.createAgent(), newFakeMCPServer(t, "get_note"), "canary"+rand.Text()[:8]
	callTool := func(scope string) recordedRequest {
		caller.waitForResult(caller.invoke(scope, `{}`).requireAccepted("allow")).requireField("status", "succeeded")
		return mcpServer.getLastRequest()
	}

	id := c.createConnection("notes", `"transport": "remote_http", "config": {"url": "%s/mcp?region=eu&key=%s-1"}`, mcpServer.URL, key)
	path := "/api/tool-connections/" + id
	secretID := c.admin.get(path).requireField("config.url", mcpServer.URL+"/mcp?region=eu").requireField("credentialRefs.0.placement", "url").
		requireString("credentialRefs.0.secretId")
	assert.Equal(t, "/mcp?key="+key+"-1&region=eu", callTool("notes.get_note").Target)
	c.admin.patch(path, `{"config": {"url": "%s/mcp?key=%s-1"}}`, mcpServer.URL, key).requireOK().requireField("credentialRefs.#.secretId", `["`+secretID+`"]`)
	c.admin.patch(path, `{"config": {"endpoint": "%s/mcp?key=%s-2"}}`, mcpServer.URL, key).requireOK().requireField("credentialRefs.#", "1")
	assert.Equal(t, "/mcp?key="+key+"-2", callTool("notes.get_note").Target)
	c.admin.post(c.toolsPath+"/connections", `{"name": "twice", "transport": "remote_http", "config": {"url": "%s?key=%s-a&key=%[2]s-b"}}`, mcpServer.URL, key).
		requireStatus(http.StatusBadRequest)

	c.createConnection("basic", `"transport": "remote_http", "config": {"url": %q}`, strings.Replace(mcpServer.URL, "://", "://alice:"+key+"@", 1))
	assert.Equal(t, "Basic "+base64.StdEncoding.EncodeToString([]byte("alice:"+key)), callTool("basic.get_note").Header.Get("Authorization"))

	file := fmt.Sprintf("connections:\n  - {key: filed, transport: remote_http, config: {url: '%s/mcp?key=%s-3'}}\n", mcpServer.URL, key)
	planned, applied := c.postManifest("plan", file, "").requireOK(), c.postManifest("apply", file, "").requireOK()
	assert.Equal(t, "/mcp?key="+key+"-3", callTool("filed.get_note").Target)
	for _, unchanged := range []string{file, c.exportManifest()} {
		assert.Empty(t, listChanges(c.postManifest("plan", unchanged, "").requireOK()))
	}

	// Each of an OpenAPI connection's two hosts gets only its own key.
	service, documents := newFakeUpstream(t, nil), newFakeUpstream(t, respondWithJSON(http.StatusOK,
		`{"openapi": "3.0.0", "info": {"title": "Pets", "version": "1"}, "paths": {"/pets": {"get": {"operationId": "list_pets"}}}}`))
	petsID := c.createConnection("pets", `"transport": "openapi", "config": {"baseUrl": "%s/v1?key=%s-4", "documentUrl": "%s/doc?sig=%[2]s-5"}`, service.URL,
		key, documents.URL)
	callTool("pets.list_pets")
	assert.Equal(t, []string{"/v1/pets?key=" + key + "-4", "/doc?sig=" + key + "-5"}, []string{service.getLastRequest().Target, documents.getLastRequest().Target})
	manager := c.createUser("operator")
	c.setPermissions(manager.memberID, `{"permissionKey": "tools:manage_connections"}`)
	manager.patch("/api/tool-connections/"+petsID, `{"config": {"baseUrl": "%s/v1", "documentUrl": %q}}`, service.URL, mcpServer.URL).
		requireStatus(http.StatusForbidden)

	views := c.readConnectionViews(id, petsID)
	views["the plan"], views["the database"] = planned.String()+applied.String(), c.server.dumpLedger(t)
	assertNoLeak(t, key, views)
}

// restoreVersion1URL rewrites a connection, its audit trail and its waiting calls as version 1 stored them: with the key in the URL.
func (c *company) restoreVersion1URL(connectionID, upstreamURL string) {
	ctx, ledger := c.t.Context(), c.server.openLedger(c.t)
	masterKey, err := vault.ParseMasterKey(c.server.readDataFile(c.t, "master.key"))
	require.NoError(c.t, err)
	keys, err := vault.Open(ctx, ledger, masterKey)
	require.NoError(c.t, err)
	stored, err := db.QueryOne[struct{ GrantID, VersionHash, SchemaHash string }](ctx, ledger, "Connection", `
		SELECT g.id::text AS grant_id, e.upstream_version_hash AS version_hash, e.schema_hash
		FROM connection_grants g JOIN catalog_entries e USING (connection_id) WHERE connection_id = $1 AND is_default`, connectionID)
	require.NoError(c.t, err)
	fingerprint := fmt.Sprintf("%x", sha256.Sum256([]byte(stored.GrantID+"[]")))
	_, err = ledger.Exec(ctx, `
		WITH config AS (UPDATE connections SET config = json_build_object('url', $2::text) WHERE id = $1),
			pins AS (UPDATE invocations SET target_fingerprint = $3 WHERE connection_id = $1)
		INSERT INTO audit_events (id, company_id, kind_key, app_key, action, outcome, reason_code, actor_type, entity_type, entity_id, connection_id, tool_name, details)
		SELECT gen_random_uuid(), company_id, kind_key, app_key, action, outcome, reason_code, actor_type, entity_type, entity_id, connection_id, tool_name,
			json_build_object('after', json_build_object('config', json_build_object('url', $2::text)))
		FROM audit_events WHERE connection_id = $1 AND action = 'tool_connection.created'`,
		connectionID, upstreamURL, keys.HashStrings("pin", upstreamURL, fingerprint, stored.VersionHash, stored.SchemaHash))
	require.NoError(c.t, err)
}

func TestStoredURLCredentialIsSealedAtStartup(t *testing.T) {
	t.Parallel()
	c, key := startServer(t).createCompany(t), "canary"+rand.Text()[:8]
	mcpServer, id, path := c.connectFakeMCPServer("notes", "send_note")
	c.allowAllTools()
	c.createApprovalPolicy("send_note")
	caller, owner := c.createAgent(), c.createUser("operator")
	invocationID, requestID := caller.invoke("notes.send_note", `{}`).requirePendingApproval()
	c.admin.patch(path, `{"credentialPolicy": "per_user_with_fallback", "credentialSecretRefs": []}`).requireOK()
	owner.createResource(path+"/grants/installations", `{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`,
		owner.createResource(c.path+"/secrets", `{"name": "mine", "value": "personal-token"}`))
	c.admin.patch(path, `{"credentialPolicy": "shared"}`).requireOK()
	upstreamURL := mcpServer.URL + "/mcp?key=" + key
	version1File := strings.Replace(c.exportManifest(), mcpServer.URL, upstreamURL, 1)
	c.restoreVersion1URL(id, upstreamURL)

	for range 2 {
		require.NoError(t, c.server.Stop())
		c.server.start(t)
	}
	c.queryAudit(c.admin, "search=url_credentials_sealed").requireOK().requireField("events.#", "1")
	assertNoLeak(t, key, c.readConnectionViews(id))
	assert.Empty(t, listChanges(c.postManifest("plan", version1File, "").requireOK()))
	c.approveAndWait(c.admin, requestID).requireOK()
	caller.waitForResult(invocationID).requireField("status", "succeeded")
	assert.Equal(t, "/mcp?key="+url.QueryEscape(key), mcpServer.getLastRequest().Target)
	verifyAuditChain(c, "").requireField("intact", "true")

	// A personal identity still sends the URL key, and the URL key alone is not used as a shared identity.
	c.admin.patch(path, `{"credentialPolicy": "per_user_with_fallback"}`).requireOK()
	c.approveAndWait(owner.client, c.openSession(caller, `{"responsibleUserId": %q}`, owner.id).callTool("notes__send_note", `{}`).requireApprovalRequired()).
		requireField("status", "executed")
	lastRequest := mcpServer.getLastRequest()
	assert.Equal(t, []string{"/mcp?key=" + key, "Bearer personal-token"}, []string{lastRequest.Target, lastRequest.Header.Get("Authorization")})
	caller.invoke("notes.send_note", `{"page": 2}`).requireField("reason_code", "organization_authorization_required")
}
