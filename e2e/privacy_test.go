package e2e

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/api"
	"toolgate/internal/platform/db"
)

// canaryPrefix starts every canary value. It matches no secret pattern, so it is not redacted.
const canaryPrefix = "zebrafish"

// privateCalls is a company whose calls have a canary in each kind of content.
type privateCalls struct {
	*company
	agent                     agent
	requester, approver       user
	receivers                 []*fakeUpstream
	connectionID, runID       string
	shadowPolicyID            string
	allowedID, failedID       string
	editedID, editedRequestID string
	pendingRequestID          string
	invocationIDs, requestIDs []string
}

func createPrivateCalls(c *company) privateCalls {
	p := privateCalls{company: c, agent: c.createAgent(), requester: c.createUser("operator"), approver: c.createUser("operator")}
	wiki := newFakeUpstream(c.t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		switch {
		case strings.Contains(string(body), "fail"):
			respondWithJSON(http.StatusBadRequest, `{"error": "zebrafish-error"}`)(w, r)
		case strings.Contains(string(body), "drop"):
			dropConnection(w, r)
		default:
			respondWithJSON(http.StatusOK, `{"title": "zebrafish-result"}`)(w, r)
		}
	})
	p.connectionID = c.connectHTTP("wiki", wiki, "")
	c.allowAllTools()
	p.shadowPolicyID = c.createPolicy("block", `"shadow": true, "selectors": {"toolName": "wiki.write"}`)
	for _, kind := range []string{"webhook", "slack"} {
		p.receivers = append(p.receivers, newFakeUpstream(c.t, nil))
		c.createChannel(kind, p.receivers[len(p.receivers)-1].URL)
	}
	run := c.admin.post("/api/agents/"+p.agent.id+"/runs", `{"responsibleUserId": %q}`, p.requester.id).requireStatus(http.StatusCreated)
	caller := agent{client: c.admin.withKey(run.requireString("token"))}
	invokeWrite := func(action string) apiResponse {
		return caller.invoke("wiki.write", wiki.formatWrite(fmt.Sprintf(`{"text": "zebrafish-argument", "action": %q}`, action)))
	}
	p.runID, p.allowedID, p.failedID = run.requireString("id"), invokeWrite("allow").requireAccepted("allow"), invokeWrite("fail").requireAccepted("allow")
	unknownID := invokeWrite("drop").requireAccepted("allow")
	for _, id := range []string{p.allowedID, p.failedID, unknownID} {
		caller.waitForResult(id)
	}
	c.admin.post("/api/tool-gateway/invocations/"+unknownID+"/resolve", `{"outcome": "happened", "note": "zebrafish-note"}`).requireOK()
	disallowedArguments := fmt.Sprintf(`{"method": "GET", "url": %q}`, wiki.URL+"/zebrafish-url")
	denied := caller.invoke("wiki.read", disallowedArguments).requireField("reason_code", "deny_egress")
	assert.Contains(c.t, caller.waitForResult(denied.requireString("invocation_id")).requireString("error.message"), "zebrafish-url")
	c.admin.post(c.toolsPath+"/policy/test", `{"actor": {"actorType": "agent", "actorId": %q}, "writeAuditEvent": true,
		"request": {"toolName": "wiki.read", "arguments": %s}}`, p.agent.id, disallowedArguments).requireOK()

	c.createPolicy("require_approval", `"selectors": {"toolName": "wiki.write"}, "config": {"approverUserIds": [%q]}`, p.approver.id)
	p.editedID, p.editedRequestID = invokeWrite("edit").requirePendingApproval()
	c.approveWithEdit(p.approver.client, p.editedRequestID, wiki.formatWrite(`{"text": "zebrafish-edited"}`)).requireOK()
	caller.waitForResult(p.editedID)
	declinedID, declinedRequestID := invokeWrite("decline").requirePendingApproval()
	c.postDecisionWithFields(p.approver.client, "decline", declinedRequestID, `"reason": "zebrafish-reason"`).requireOK()
	pendingID, pendingRequestID := invokeWrite("wait").requirePendingApproval()
	p.pendingRequestID, p.requestIDs = pendingRequestID, []string{p.editedRequestID, declinedRequestID, pendingRequestID}
	p.invocationIDs = []string{p.allowedID, p.failedID, unknownID, denied.requireString("invocation_id"), p.editedID, declinedID, pendingID}
	return p
}

// readAllRoutes requests every route of the API, and returns the responses by method and path.
func (p privateCalls) readAllRoutes(reader client) map[string]string {
	responses := map[string]string{}
	send := func(method, path, body string) {
		if _, isSent := responses[method+" "+path]; !isSent {
			responses[method+" "+path] = reader.send(method, path, body).String()
		}
	}
	objects := map[string]string{"connectionId": p.connectionID, "runId": p.runID, "policyId": p.shadowPolicyID, "agentId": p.agent.id}
	for _, r := range new(api.Server).ListRoutes() {
		requestCount := 1
		if strings.Contains(r.Path, "action-requests/") || strings.Contains(r.Path, "{actionRequestId}") || strings.Contains(r.Path, "{invocationId}") {
			requestCount = len(p.invocationIDs)
		}
		for i := range requestCount {
			requestID := p.requestIDs[i%len(p.requestIDs)]
			objects["invocationId"], objects["action-requests"], objects["actionRequestId"] = p.invocationIDs[i], requestID, requestID
			send(r.Method, formatRoutePath(r, objects, p.id), `{"notAField": true}`) // every route rejects this field, so no request changes state
		}
	}
	for _, status := range []string{"executed", "rejected"} {
		send(http.MethodGet, p.toolsPath+"/action-requests?status="+status, "")
	}
	return responses
}

// readAllPages returns the console pages that reader can reach by links, and the page of every call and action request.
func (p privateCalls) readAllPages(reader client) map[string]string {
	pages := map[string]string{}
	if reader.get("/?company="+p.id).Status == http.StatusOK && reader.get(p.path+"/members").Status == http.StatusOK {
		pages = crawlPages(reader, p.id)
	}
	paths := []string{"/audit.csv?", "/audit?", "/audit/calls?", "/audit/calls.csv?", "/approvals?view=decided&", "/approvals?view=table&", "/approvals?view=similar&",
		"/news?queue=1&shown=" + strings.Join(p.requestIDs, ",") + "&"}
	for _, id := range p.invocationIDs {
		paths = append(paths, "/invocations/"+id+"?")
	}
	for _, id := range p.requestIDs {
		paths = append(paths, "/approvals/"+id+"?")
	}
	for _, path := range paths {
		pages[path] = reader.get(path + "company=" + p.id).String()
	}
	return pages
}

func assertContainsCanaries(t *testing.T, text string, suffixes ...string) {
	t.Helper()
	for _, suffix := range suffixes {
		assert.True(t, strings.Contains(text, canaryPrefix+"-"+suffix), "the canary %s is missing", suffix)
	}
}

func joinResponses(responses map[string]string) string {
	return strings.Join(slices.Collect(maps.Values(responses)), "\n")
}

func TestCallContentIsVisibleOnlyToRequesterApproversAndAuditors(t *testing.T) {
	p := createPrivateCalls(newCompany(t))
	allCanaries := []string{"argument", "result", "error", "note", "url", "edited", "reason"}
	argumentsHash := p.admin.get(p.toolsPath + "/action-requests").requireString("actionRequests.0.request.canonicalArgumentsHash")

	for _, principal := range createPrincipals(p.company, p.server.createCompany(t), p.createAgent()) {
		responses, pages := p.readAllRoutes(principal.client), map[string]string{}
		if principal.Key != "" { // an anonymous client is redirected to the sign-in page
			pages = p.readAllPages(principal.client)
		}
		if slices.Contains(principal.ruleNames, "tools:view_audit") && !principal.isOtherCompany {
			assertContainsCanaries(t, joinResponses(responses), allCanaries...)
			assertContainsCanaries(t, pages["/audit.csv?"], allCanaries...)
			continue
		}
		maps.Copy(responses, pages)
		for _, action := range []string{"reveal", "approve", "decline"} {
			responses[action] = p.postDecision(principal.client, action, p.pendingRequestID).String()
		}
		responses["trust rule"] = principal.post(p.toolsPath+"/action-requests/"+p.editedRequestID+"/trust-rule", `{}`).String()
		for path, response := range responses {
			assert.False(t, strings.Contains(response, canaryPrefix) || strings.Contains(response, argumentsHash), "%s received call content from %s", principal.kind, path)
		}
	}

	assertContainsCanaries(t, joinResponses(p.readAllRoutes(p.requester.client)), allCanaries...)
	assertContainsCanaries(t, joinResponses(p.readAllPages(p.requester.client)), allCanaries...)
	assertContainsCanaries(t, p.approver.get("/invocations/"+p.editedID).requireOK().String(), "argument", "edited", "result")
	assertContainsCanaries(t, p.approver.get("/approvals/"+p.editedRequestID).requireOK().String(), "argument", "edited", "result")
	assert.NotContains(t, p.approver.get("/invocations/"+p.allowedID).requireOK().String(), canaryPrefix, "an allowed call has no approver")

	viewer := p.createUser("viewer")
	viewer.get("/api/tool-connections/"+p.connectionID+"/activity").requireOK().selectField(`events.#(entityId=="`+p.failedID+`")`).
		requireField("toolName", "wiki.write").requireField("invocation.status", "failed").requireField("invocation.contentHidden", "true")
	assert.Contains(t, viewer.get("/approvals/"+p.pendingRequestID).requireOK().String(), "are private")
	p.queryAudit(p.admin, "search="+canaryPrefix).requireOK().requireField("events.#", "0")

	viewerCLI := p.newCLI().withEnv("TOOLGATE_KEY=" + viewer.Key)
	viewerCLI.run(0, "approvals", "list").requireOutput("wiki.write", "[PRIVATE]").requireNoOutput(canaryPrefix)
	viewerCLI.run(0, "approvals", "show", p.editedRequestID).requireOutput("[PRIVATE]").requireNoOutput(canaryPrefix)
	p.newCLI().run(0, "approvals", "show", p.editedRequestID).requireOutput("zebrafish-edited", "zebrafish-result")

	for _, receiver := range p.receivers {
		receiver.waitForRequests(t, 5)
		for _, request := range receiver.listRequests() {
			assert.NotContains(t, request.Body, canaryPrefix)
		}
	}
}

// Version 1 stored summaries as plaintext, in the invocation's row and in its audit events.
func TestVisibilityRuleAppliesToVersion1PlaintextSummaries(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	id := caller.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	caller.waitForResult(id)
	ledger := c.server.openLedger(t)
	_, err := ledger.Exec(t.Context(), `
		WITH copied AS (
			INSERT INTO audit_events (id, company_id, kind_key, app_key, action, outcome, reason_code, actor_type, entity_type, entity_id, connection_id, tool_name, details)
			SELECT gen_random_uuid(), company_id, kind_key, app_key, action, outcome, reason_code, actor_type, entity_type, copy_id, connection_id, tool_name, $2
			FROM audit_events, unnest(ARRAY[entity_id, 'inv_deleted']) copy_id WHERE entity_id = $1
		) UPDATE invocations SET arguments_summary = '{"summary": "zebrafish-row"}', sealed_arguments_summary = NULL WHERE id = $1`, id,
		`{"argumentsSummary": {"summary": "zebrafish-argument"}, "resultSummary": {"summary": "zebrafish-result"}, "errorMessage": "zebrafish-error"}`)
	require.NoError(t, err)

	activityPath := "/api/tool-connections/" + c.queryAudit(c.admin, "invocationId="+id).requireString("events.0.connectionId") + "/activity"
	assertContainsCanaries(t, c.admin.get(activityPath).requireOK().String(), "row", "argument", "result", "error")
	assert.NotContains(t, c.createUser("operator").get(activityPath).requireOK().requireField("events.#", "6").String(), canaryPrefix)
}

// dumpAllDatabases returns every row of every database in the server's cluster, Temporal's included, with bytea in hex.
func (s *server) dumpAllDatabases(t *testing.T) map[string]string {
	ledger := s.openLedger(t)
	names, err := db.QueryValues[string](t.Context(), ledger, `SELECT datname::text FROM pg_database WHERE NOT datistemplate`)
	require.NoError(t, err)
	dumps := map[string]string{}
	for _, name := range names {
		config := ledger.Config().ConnConfig
		config.Database = name
		dumps[name] = dumpDatabase(t, config)
	}
	return dumps
}

// exportVerifiedAudit returns the audit export with its decrypted content, after checking the hash of every line.
func (c *company) exportVerifiedAudit(head string) string {
	verifyAuditChain(c, head).requireField("intact", "true")
	export := c.newCLI().run(0, "audit", "export", "--content").stdout.String()
	previousHash := strings.Repeat("0", 64)
	for line := range strings.Lines(export) {
		previousHash = fmt.Sprintf("%x", sha256.Sum256([]byte(previousHash+gjson.Get(line, "event").Raw)))
		require.Equal(c.t, previousHash, gjson.Get(line, "hash").Str)
	}
	return export
}

func TestCallContentIsSealedAndResultsAreErased(t *testing.T) {
	t.Parallel()
	original := startServer(t)
	p := createPrivateCalls(original.createCompany(t))
	head := p.admin.get(p.path + "/audit/head").requireOK().requireString("head")

	dumps := original.dumpAllDatabases(t)
	var databasesWithCall int
	for _, dump := range dumps {
		if strings.Contains(dump, p.editedID) {
			databasesWithCall++
		}
	}
	require.GreaterOrEqual(t, databasesWithCall, 2, "the dumps must include the ledger and Temporal")
	dumps["the log"] = original.readAllLogs(t)
	assertNoLeak(t, canaryPrefix, dumps)

	original.execSQL(t, `UPDATE retention SET results = '1 millisecond'`)
	waitUntil(t, "retention deleted the results", func() bool {
		triggerSchedule(t, original, "retention")
		return !p.queryAudit(p.admin, "invocationId="+p.editedID).requireOK().getField("events.0.invocation.id").Exists()
	})
	p.queryAudit(p.admin, "invocationId="+p.allowedID).requireField("events.0.details.resultSummary.summary", "[ERASED]")

	requireCommandSuccess(t, nil, "master-key", "rotate", "--data", original.DataDir)
	backupFile := filepath.Join(t.TempDir(), "backup")
	requireCommandSuccess(t, nil, "backup", "--data", original.DataDir, backupFile)
	restored, _ := startRestoredServer(t, backupFile, original.readDataFile(t, "master.key"))
	for _, s := range []*server{original, restored} {
		c := *p.company
		c.server, c.admin.URL, c.admin.Key = s, s.URL, s.readDataFile(t, "admin.key")
		for _, text := range []string{c.exportVerifiedAudit(head), c.queryAudit(c.admin, "").requireOK().String()} {
			assertContainsCanaries(t, text, "argument", "edited", "note", "url", "reason")
			assert.NotRegexp(t, "zebrafish-(result|error)", text)
		}
	}
}
