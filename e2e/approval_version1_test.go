package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// Version 1 stored an approver's edit as plaintext in an audit event, where a value can be an escaped NUL.
func TestRequestListReadsVersion1EventsWithEscapedNUL(t *testing.T) {
	c := newCompany(t)
	c.connectFlagServer()
	caller := c.createAgent()
	id, requestID := caller.invoke("flags.send_flag", flagOn).requirePendingApproval()
	c.postDecision(c.admin, "decline", requestID).requireOK()
	caller.waitForResult(id)
	c.server.execSQL(t, `
		WITH copied AS (
			INSERT INTO audit_events (id, company_id, kind_key, app_key, action, outcome, reason_code, actor_type, entity_type, entity_id, connection_id, tool_name, details)
			SELECT gen_random_uuid(), company_id, kind_key, app_key, action, outcome, reason_code, actor_type, entity_type, entity_id, connection_id, tool_name, $2
			FROM audit_events WHERE entity_id = $1
		) UPDATE invocations SET sealed_result_summary = NULL WHERE id = $1`, id, `{"errorMessage": "clear error message", "note": "\u0000"}`)

	c.admin.get(c.toolsPath+"/action-requests?status=rejected").requireOK().requireField("actionRequests.0.request.id", requestID)
	assert.Contains(t, c.admin.get("/approvals/"+requestID).requireOK().String(), "clear error message")
}
