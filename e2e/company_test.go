package e2e

import (
	"crypto/rand"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"toolgate/internal/cli/apiclient"
)

// company is a company that one test owns, with an instance admin client.
type company struct {
	t         *testing.T
	server    *server
	admin     client
	id        string
	path      string // /api/companies/{id}
	toolsPath string // /api/companies/{id}/tools
}

// newCompany marks the test as parallel, and creates a company on the shared server.
func newCompany(t *testing.T) *company {
	t.Helper()
	t.Parallel()
	return getSharedServer(t).createCompany(t)
}

func (s *server) createCompany(t *testing.T) *company {
	t.Helper()
	admin := s.newAdminClient(t)
	return s.getCompany(admin, admin.createResource("/api/companies", `{"name": "Test company"}`))
}

func (s *server) newAdminClient(t *testing.T) client {
	t.Helper()
	return client{apiclient.Client{URL: s.URL, Key: s.readDataFile(t, "admin.key")}, t}
}

// getCompany returns the existing company id, which admin manages.
func (s *server) getCompany(admin client, id string) *company {
	path := "/api/companies/" + id
	return &company{t: admin.t, server: s, admin: admin, id: id, path: path, toolsPath: path + "/tools"}
}

type user struct {
	client
	id, memberID string
}

// createUser adds a member with role, and creates an API key for them.
func (c *company) createUser(role string) user {
	c.t.Helper()
	member := c.admin.post(c.path+"/members", `{"name": %q, "email": "%s@example.com", "membershipRole": %q}`, role, rand.Text(), role).
		requireStatus(http.StatusCreated)
	key := c.admin.post("/api/board-api-keys", `{"name": "test", "userId": %q}`, member.requireString("userId")).requireStatus(http.StatusCreated)
	return user{c.admin.withKey(key.requireString("token")), member.requireString("userId"), member.requireString("id")}
}

type agent struct {
	client
	id, keyID string
}

func (c *company) createAgent() agent {
	c.t.Helper()
	id := c.admin.createResource(c.path+"/agents", `{"name": "Test agent"}`)
	key := c.admin.post("/api/agents/"+id+"/keys", `{}`).requireStatus(http.StatusCreated)
	return agent{c.admin.withKey(key.requireString("token")), id, key.requireString("id")}
}

func (c *company) createSecret(value string) string {
	c.t.Helper()
	return c.admin.createResource(c.path+"/secrets", `{"name": %q, "value": %q}`, rand.Text(), value)
}

// createConnection creates an active connection from the JSON fields, refreshes its catalog, and returns its ID.
func (c *company) createConnection(name, fields string, args ...any) string {
	c.t.Helper()
	id := c.admin.createResource(c.toolsPath+"/connections", `{"name": %q, "status": "active", "enabled": true, %s}`, name, fmt.Sprintf(fields, args...))
	c.admin.post("/api/tool-connections/"+id+"/catalog/refresh", `{}`).requireOK()
	return id
}

// connectHTTP creates a rest_api connection that allows u's /api/ and sends u.key in X-API-Key. extraConfig is empty or starts with a comma.
func (c *company) connectHTTP(name string, u *fakeUpstream, extraConfig string) string {
	c.t.Helper()
	return c.createConnection(name, `"transport": "rest_api", "config": {"allow": [%q] %s},
		"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-API-Key"}]`, u.URL+"/api/", extraConfig, c.createSecret(u.key))
}

// allowAllTools binds a profile that allows every tool to the company, and returns the profile ID.
func (c *company) allowAllTools() string {
	c.t.Helper()
	id := c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "all", "name": "Everything", "defaultAction": "allow"}`)
	c.admin.post(c.toolsPath+"/profiles/"+id+"/bind", `{"targetType": "company", "targetId": %q}`, c.id).requireStatus(http.StatusCreated)
	return id
}

// createPolicy creates a policy of policyType from the JSON fields, and returns its ID.
func (c *company) createPolicy(policyType, fields string, args ...any) string {
	c.t.Helper()
	return c.admin.createResource(c.toolsPath+"/policies", `{"name": %q, "policyType": %q, %s}`, rand.Text(), policyType, fmt.Sprintf(fields, args...))
}

func (c *company) createApprovalPolicy(toolName string) string {
	c.t.Helper()
	return c.createPolicy("require_approval", `"selectors": {"toolName": %q}`, toolName)
}

// postDecision sends decision, "approve" or "decline", for the action request requestID.
func (c *company) postDecision(actor client, decision, requestID string) apiResponse {
	c.t.Helper()
	return actor.post("/api/tool-gateway/action-requests/"+requestID+"/"+decision, `{"companyId": %q}`, c.id)
}

// listAuditActions returns the audit actions of invocationID, oldest first.
func (c *company) listAuditActions(invocationID string) []string {
	c.t.Helper()
	return c.queryAudit(c.admin, "invocationId="+invocationID).requireOK().getStrings("events.#.action|@reverse")
}

// setUpWiki creates the HTTP connection "wiki" to an upstream that runs handler, and an agent that may call every tool.
func (c *company) setUpWiki(handler http.HandlerFunc) (agent, *fakeUpstream) {
	c.t.Helper()
	u := newFakeUpstream(c.t, handler)
	c.connectHTTP("wiki", u, "")
	c.allowAllTools()
	return c.createAgent(), u
}

func (a agent) withIdempotencyKey(key string) agent {
	a.client = a.withHeader("Idempotency-Key", key)
	return a
}

func (a agent) invoke(scope, arguments string) apiResponse {
	a.t.Helper()
	return a.post("/hooks/v1/tools/invoke", `{"version": "1", "requested_scope": %q, "arguments": %s}`, scope, arguments)
}

func (a agent) invokeInReply(deliveryID, scope, arguments string) apiResponse {
	a.t.Helper()
	return a.post("/hooks/v1/tools/invoke", `{"version": "1", "in_reply_to_delivery_id": %q, "requested_scope": %q, "arguments": %s}`, deliveryID, scope, arguments)
}

// requireAccepted requires status 202 with decision, and returns the invocation ID.
func (r apiResponse) requireAccepted(decision string) string {
	r.t.Helper()
	return r.requireStatus(http.StatusAccepted).requireField("decision", decision).requireString("invocation_id")
}

// requirePendingApproval requires the decision require_approval, and returns the invocation ID and the action request ID.
func (r apiResponse) requirePendingApproval() (invocationID, requestID string) {
	r.t.Helper()
	return r.requireAccepted("require_approval"), r.requireString("action_request_id")
}

// waitForResult returns the tool.result of invocationID once the call has completed.
func (a agent) waitForResult(invocationID string) (result apiResponse) {
	a.t.Helper()
	waitUntil(a.t, invocationID+" completed", func() bool {
		result = a.get("/hooks/v1/tools/invocations/" + invocationID + "?wait=30").requireOK()
		return result.getField("result").Exists() || result.getField("error").Exists()
	})
	return result
}

// waitForSingleResult is waitForResult that also requires exactly one inbox delivery with that result.
func (a agent) waitForSingleResult(invocationID string) apiResponse {
	a.t.Helper()
	result := a.waitForResult(invocationID)
	deliveries := a.get("/hooks/v1/deliveries").requireOK().getField(`deliveries.#(data.invocation_id=="` + invocationID + `")#`).Array()
	require.Len(a.t, deliveries, 1)
	require.Equal(a.t, "tool.result", deliveries[0].Get("type").String())
	require.JSONEq(a.t, result.String(), deliveries[0].Get("data").Raw)
	return result
}

// sendMessage creates a conversation, posts a message from users[0] to recipient, and returns the delivery ID.
func (c *company) sendMessage(kind string, recipient agent, users ...user) string {
	c.t.Helper()
	userIDs := fmt.Sprintf("%q", users[0].id)
	for _, participant := range users[1:] {
		userIDs += fmt.Sprintf(",%q", participant.id)
	}
	conversationID := c.admin.createResource(c.path+"/conversations", `{"kind": %q, "agentId": %q, "userIds": [%s]}`, kind, recipient.id, userIDs)
	return users[0].post("/api/conversations/"+conversationID+"/messages", `{"text": "Please look at page 42."}`).requireStatus(http.StatusCreated).
		requireString("deliveryId")
}
