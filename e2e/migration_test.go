package e2e

import (
	"net/http"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/db"
	"toolgate/migrations"
)

func TestDatabaseIsUpgradedFromFirstMigration(t *testing.T) {
	t.Parallel()
	const companyID, agentID = "00000000-0000-7000-8000-000000000001", "00000000-0000-7000-8000-000000000003"
	cluster := newCluster(t)
	ledger := cluster.services.openLedger(t)
	require.NoError(t, migrations.ApplyUpTo(t.Context(), ledger, 1))
	rows, err := os.ReadFile("testdata/first-migration.sql")
	require.NoError(t, err)
	_, err = ledger.Exec(t.Context(), string(rows))
	require.NoError(t, err)
	hasCalls, err := db.QueryValue[bool](t.Context(), ledger, `SELECT to_regclass('invocations') IS NOT NULL`)
	require.NoError(t, err)
	require.False(t, hasCalls)

	s := cluster.startNode(t, "serve")
	assert.NotContains(t, s.ReadLog(), "/sign-in/", "an existing database must not print a first sign-in link")
	owner := client{apiclient.Client{URL: s.URL, Key: "owner-key"}, t}
	c := s.getCompany(owner, companyID)
	owner.get("/api/companies").requireOK().requireField("#.name", `["Old company"]`)
	owner.withKey("revoked-key").get("/hooks/v1/deliveries").requireStatus(http.StatusUnauthorized).requireField("error.code", "token_revoked")

	// The existing agent replies to a message in the existing conversation, and the existing owner approves the call.
	_, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	existingAgent := agent{client: owner.withKey("agent-key"), id: agentID}
	message := owner.post("/api/conversations/00000000-0000-7000-8000-000000000004/messages", `{"text": "Please edit page 42."}`).requireStatus(http.StatusCreated)
	id, requestID := existingAgent.invokeInReply(message.requireString("deliveryId"), "wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	c.postDecision(owner, "approve", requestID).requireOK()
	existingAgent.waitForSingleResult(id).requireField("status", "succeeded")
	assert.Len(t, wiki.listRequests(), 1)
	assert.Contains(t, c.listAuditActions(id), "tool_gateway.approval_granted")
	owner.get(c.path + "/audit/verify").requireOK().requireNoField("problem.kind")
}
