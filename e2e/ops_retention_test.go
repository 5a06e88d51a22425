package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/workflowservice/v1"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/temporalconn"
)

func TestRetentionDeletesOnlyCompletedRecords(t *testing.T) {
	t.Parallel()
	requireCommandError(t, "such as 30d or 36h", nil, "serve", "--data", t.TempDir(), "--keep-results", "30m")
	s := startServer(t, "--keep-results", "90d", "--keep-histories", "2h")
	assert.Contains(t, s.ReadLog(), "results=90d audit=365d")
	namespace, err := s.dialTemporal(t).WorkflowService().
		DescribeNamespace(t.Context(), &workflowservice.DescribeNamespaceRequest{Namespace: temporalconn.DefaultNamespace})
	require.NoError(t, err)
	assert.Equal(t, 2*time.Hour, namespace.Config.WorkflowExecutionRetentionTtl.AsDuration())

	c, ledger := s.createCompany(t), s.openLedger(t)
	countRows := func(fromClause string) int {
		rowCount, err := db.QueryValue[int](t.Context(), ledger, `SELECT count(*) FROM `+fromClause)
		require.NoError(t, err)
		return rowCount
	}
	agent, wiki := c.setUpWiki(sequenceHandlers(dropConnection, respondWithJSON(http.StatusOK, `{}`)))
	c.createPolicy("rate_limit", `"selectors": {"toolName": "wiki.write"}, "config": {"limit": 100, "windowSeconds": 3600}`)
	invokeWithKey := func(key string) string {
		return agent.withIdempotencyKey(key).invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	}
	unknownID := invokeWithKey("unknown")
	agent.waitForResult(unknownID).requireField("error.code", "outcome_unknown")
	completedID := invokeWithKey("ended")
	agent.waitForResult(completedID).requireField("status", "succeeded")
	s.execSQL(t, `UPDATE invocations SET ended_at = ended_at - interval '60 days' WHERE id = $1`, completedID)
	assert.Equal(t, completedID, invokeWithKey("ended"), "an idempotency key must be retained for --keep-results")

	c.createApprovalPolicy("wiki.read")
	declinedID, requestID := agent.withIdempotencyKey("declined").invoke("wiki.read", wiki.formatRead()).requirePendingApproval()
	c.postDecision(c.admin, "decline", requestID).requireOK()
	pendingID, requestID := agent.withIdempotencyKey("waiting").invoke("wiki.read", wiki.formatRead()).requirePendingApproval()
	c.sendMessage("direct", agent, c.createUser("operator"))
	webhookAgent := c.createAgent()
	c.admin.put("/api/agents/"+webhookAgent.id+"/webhook", `{"url": %q}`, newFakeUpstream(t, respondWithJSON(http.StatusInternalServerError, `{}`)).URL).requireOK()
	undeliveredID := webhookAgent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	webhookAgent.waitForResult(undeliveredID)
	runID := agent.createResource("/api/agents/"+agent.id+"/runs", `{}`)
	agent.post("/api/runs/"+runID+"/finish", `{}`).requireOK()
	require.Positive(t, countRows("rate_counters"))
	s.execSQL(t, `UPDATE tokens SET expires_at = now() WHERE kind = 'link'; UPDATE rate_counters SET window_end = window_end - 7200`)

	triggerSchedule(t, s, "seal-audit")
	waitUntil(t, "the schedule had sealed the audit", func() bool {
		return countRows("audit_links WHERE seq IN (SELECT seq FROM audit_events WHERE entity_id = '"+runID+"')") == 2
	})
	head := c.admin.get(c.path + "/audit/head").requireOK().requireString("head")
	s.execSQL(t, `UPDATE retention SET results = '1 millisecond', audit = '1 millisecond'`) // below the minimums of --keep-results and --keep-audit
	waitUntil(t, "the old rows were removed", func() bool {
		triggerSchedule(t, s, "retention")
		time.Sleep(250 * time.Millisecond)
		return countRows("invocations") == 3 && countRows("deliveries") == 2 && len(c.listAuditActions(completedID)) == 0 &&
			countRows("runs")+countRows("rate_counters")+countRows("tokens WHERE kind IN ('link', 'run')") == 0
	})
	s.execSQL(t, `UPDATE retention SET results = DEFAULT, audit = DEFAULT`)

	agent.get("/hooks/v1/tools/invocations/" + declinedID).requireStatus(http.StatusNotFound)
	assert.Equal(t, unknownID, invokeWithKey("unknown"), "an unresolved call must retain its idempotency key")
	agent.waitForSingleResult(unknownID)
	webhookAgent.waitForSingleResult(undeliveredID)
	assert.Contains(t, c.listAuditActions(unknownID), "tool_gateway.call_failed")
	assert.Equal(t, []string{"tool_gateway.approval_requested"}, c.listAuditActions(pendingID))
	assert.Len(t, wiki.listRequests(), 3)
	assert.NotEqual(t, completedID, invokeWithKey("ended"), "the idempotency key must be deleted with its result")
	c.postDecision(c.admin, "approve", requestID).requireOK()
	agent.waitForSingleResult(pendingID).requireField("status", "succeeded")

	verifyAuditChain(c, "").requireField("intact", "true")
	assert.NotEqual(t, head, verifyAuditChain(c, "").requireString("head"))
}
