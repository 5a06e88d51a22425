package e2e

import (
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/platform/db"
)

// dumpLedger returns the result of dumpDatabase for the ledger.
func (s *server) dumpLedger(t *testing.T) string {
	t.Helper()
	config, err := pgx.ParseConfig(s.readServices(t).DatabaseURL)
	require.NoError(t, err)
	return dumpDatabase(t, config)
}

// dumpDatabase returns every row of every table in COPY text format, with bytea in hex.
func dumpDatabase(t *testing.T, config *pgx.ConnConfig) string {
	t.Helper()
	conn, err := pgx.ConnectConfig(t.Context(), config)
	require.NoError(t, err)
	defer func() { _ = conn.Close(t.Context()) }()
	tables, err := db.QueryValues[string](t.Context(), conn, `SELECT relid::regclass::text FROM pg_stat_user_tables JOIN pg_class ON oid = relid WHERE relkind = 'r'`)
	require.NoError(t, err)
	var dump strings.Builder
	for _, table := range tables {
		_, err := conn.PgConn().CopyTo(t.Context(), &dump, "COPY "+table+" TO STDOUT")
		require.NoError(t, err)
	}
	return dump.String()
}

// readAllLogs returns the server's output and every log file in its data directory.
func (s *server) readAllLogs(t *testing.T) string {
	t.Helper()
	logText := s.ReadLog()
	for _, pattern := range []string{"*.log", "*/*.log"} {
		paths, err := filepath.Glob(filepath.Join(s.DataDir, pattern))
		require.NoError(t, err)
		for _, path := range paths {
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			logText += string(text)
		}
	}
	return logText
}

func assertNoLeak(t *testing.T, canary string, sources map[string]string) {
	t.Helper()
	encodings := []string{canary, url.QueryEscape(canary), hex.EncodeToString([]byte(canary)), base64.RawStdEncoding.EncodeToString([]byte(canary))}
	for source, text := range sources {
		for _, encoded := range encodings {
			assert.False(t, strings.Contains(text, encoded), "%s contains %s", source, encoded)
		}
	}
}

func TestCredentialsDoNotLeak(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(func(w http.ResponseWriter, r *http.Request) {
		key := r.Header.Get("X-API-Key")
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("ETag", key)
		status := int(gjson.GetBytes(body, "status").Int())
		respondWithJSON(status, fmt.Sprintf(`{"seen": %q, "encoded": %q, "link": %q, "escaped": "%s", "you sent": %q, "greeting": "Hello, %s"}`,
			key, base64.StdEncoding.EncodeToString([]byte(key)), "/x?k="+url.QueryEscape(key), strings.ReplaceAll(key, "/", `\/`),
			body, gjson.GetBytes(body, "password")))(w, r)
	})
	password := "canary" + rand.Text()
	invokeWrite := func(status int) apiResponse {
		return agent.invoke("wiki.write", wiki.formatWrite(fmt.Sprintf(`{"status": %d, "password": %q}`, status, password)))
	}

	succeededID, failedID := invokeWrite(200).requireAccepted("allow"), invokeWrite(500).requireAccepted("allow")
	pathSecret := "ghp_" + rand.Text() + rand.Text()
	disallowedArguments := fmt.Sprintf(`{"method": "GET", "url": %q}`, wiki.URL+"/elsewhere/"+pathSecret)
	agent.invoke("wiki.read", disallowedArguments).requireField("reason_code", "deny_egress")
	c.admin.post(c.toolsPath+"/policy/test", `{"actor": {"actorType": "agent", "actorId": %q}, "writeAuditEvent": true,
		"request": {"toolName": "wiki.read", "arguments": %s}}`, agent.id, disallowedArguments).requireField("decision.reasonCode", "deny_egress")
	c.createApprovalPolicy("wiki.write")
	approvedID, requestID := invokeWrite(201).requirePendingApproval()
	pendingID, _ := invokeWrite(202).requirePendingApproval()
	operatorResponses := c.admin.get(c.toolsPath+"/action-requests").String() + c.approveAndWait(c.admin, requestID).requireOK().String()

	var agentResponses, histories string
	temporal := c.server.dialTemporal(t)
	for _, id := range []string{succeededID, failedID, approvedID} {
		result := agent.waitForResult(id).String()
		require.Contains(t, result, "Hello, "+password, "an agent's own arguments must not be redacted from its result")
		agentResponses += result
		waitForCompletedHistory(t, temporal, id)
	}
	for _, id := range []string{succeededID, failedID, approvedID, pendingID} {
		histories += fmt.Sprint(getHistory(t, temporal, id))
	}
	agentResponses += agent.get("/hooks/v1/deliveries").String()
	for _, path := range []string{"/api/tool-gateway/audit?companyId=" + c.id, c.path + "/secrets", c.toolsPath + "/connections", c.toolsPath + "/action-requests?status=executed"} {
		operatorResponses += c.admin.get(path).requireOK().String()
	}
	sources := map[string]string{"a log": c.server.readAllLogs(t), "the database": c.server.dumpLedger(t), "a history": histories, "a response to an operator": operatorResponses}

	// Verify that the canaries were sent and that each source contains data, so that the assertions below are not vacuous.
	require.Equal(t, wiki.key, wiki.listRequests()[0].Header.Get("X-API-Key"))
	require.Contains(t, histories, "wiki.write")
	for _, source := range []string{"a log", "the database", "a response to an operator"} {
		require.Contains(t, sources[source], succeededID, source)
	}

	assertNoLeak(t, password, sources)
	assertNoLeak(t, pathSecret, sources)
	assertNoLeak(t, agent.Key, sources)
	sources["a response to the agent"] = agentResponses
	assertNoLeak(t, wiki.key, sources)
}

func TestCallersAndCompaniesAreIsolated(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	id, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	otherCompany := c.server.createCompany(t)
	otherCompany.allowAllTools()
	otherCompanyAgent, otherCompanyOwner := otherCompany.createAgent(), otherCompany.createUser("owner")

	for _, otherAgent := range []client{c.createAgent().client, otherCompanyAgent.client} {
		otherAgent.get("/hooks/v1/tools/invocations/" + id).requireStatus(http.StatusNotFound)
		otherAgent.post("/hooks/v1/tools/invocations/"+id+"/cancel", "").requireStatus(http.StatusNotFound)
		otherAgent.get(c.toolsPath + "/action-requests").requireStatus(http.StatusForbidden)
		otherAgent.get("/hooks/v1/deliveries").requireField("deliveries", "[]")
	}
	otherCompanyAgent.invoke("wiki.read", wiki.formatRead()).requireStatus(http.StatusNotFound)

	otherCompanyOwner.get("/api/companies").requireField("#.id", `["`+otherCompany.id+`"]`)
	otherCompanyOwner.get(c.toolsPath + "/connections").requireStatus(http.StatusForbidden)
	otherCompanyOwner.get("/api/agents/" + agent.id).requireStatus(http.StatusNotFound)
	otherCompanyOwner.get("/api/tool-gateway/action-requests/" + requestID + "?companyId=" + otherCompany.id).requireStatus(http.StatusNotFound)
	otherCompanyOwner.get(otherCompany.toolsPath+"/action-requests").requireField("actionRequests", "[]")
	assert.NotContains(t, otherCompanyOwner.get("/api/tool-gateway/audit?companyId="+otherCompany.id).requireOK().String(), id)
	otherCompanyOwner.post(otherCompany.path+"/conversations", `{"kind": "direct", "agentId": %q, "userIds": [%q]}`, agent.id, otherCompanyOwner.id).
		requireStatus(http.StatusNotFound)
	otherCompanyOwner.post(otherCompany.toolsPath+"/connections", `{"name": "mine", "transport": "rest_api", "config": {"allow": [%q]},
		"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-API-Key"}]}`, wiki.URL+"/", c.createSecret("not yours")).requireStatus(http.StatusUnprocessableEntity)

	// An invitation never authenticates as an existing user.
	localMember := c.admin.post(c.path+"/members", `{"name": "Approver", "email": "approver@example.com"}`).requireStatus(http.StatusCreated)
	otherCompanyMember := otherCompanyOwner.post(otherCompany.path+"/members", `{"name": "Approver", "email": "approver@example.com"}`).requireStatus(http.StatusCreated)
	assert.NotEqual(t, localMember.requireString("userId"), otherCompanyMember.requireString("userId"))
	otherCompanyOwner.post("/api/board-api-keys", `{"userId": %q}`, localMember.requireString("userId")).requireStatus(http.StatusForbidden)
	assert.Empty(t, wiki.listRequests())
}

func TestRunTokenScopeAndRevocation(t *testing.T) {
	c := newCompany(t)
	agent := c.createAgent()
	runsPath := "/api/agents/" + agent.id + "/runs"
	agent.post(runsPath, `{"responsibleUserId": %q}`, c.createUser("operator").id).requireStatus(http.StatusForbidden)
	c.createAgent().post(runsPath, `{}`).requireStatus(http.StatusForbidden)

	first, second := agent.post(runsPath, `{}`).requireStatus(http.StatusCreated).requireField("status", "running"), agent.post(runsPath, `{}`)
	firstRunClient, secondRunClient := agent.withKey(first.requireString("token")), agent.withKey(second.requireString("token"))
	firstRunClient.get("/api/agents/me").requireOK().requireField("id", agent.id)
	firstRunClient.post(runsPath, `{}`).requireStatus(http.StatusForbidden)
	firstRunClient.post("/api/runs/"+second.requireString("id")+"/finish", "").requireStatus(http.StatusForbidden)
	firstRunClient.post("/api/runs/"+first.requireString("id")+"/finish", "").requireOK().requireField("status", "succeeded")
	firstRunClient.get("/api/agents/me").requireStatus(http.StatusUnauthorized)

	secondRunClient.get("/api/agents/me").requireOK()
	c.admin.delete("/api/agents/" + agent.id + "/keys/" + agent.keyID).requireOK()
	for _, revoked := range []client{agent.client, secondRunClient} {
		revoked.get("/api/agents/me").requireError(http.StatusUnauthorized, "token_revoked")
	}
}
