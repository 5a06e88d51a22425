package e2e

import (
	"context"
	"fmt"
	"net/http"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
)

func TestRejectionsAndFailuresAreErrorResults(t *testing.T) {
	c := newCompany(t)
	oldestClient, _ := c.setUpNotesGateway(0)
	jobs, jobServer := newMCPUpstream(t, "list_jobs")
	addTool(jobServer, "run_job", "", func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return nil, &jsonrpc.Error{Code: jsonrpc.CodeInternalError, Message: "queue is full"}
	})
	c.connectMCP("jobs", jobs)
	wiki := newFakeUpstream(t, respondWithJSON(http.StatusNotFound, `{"error":"gone"}`))
	c.connectHTTP("wiki", wiki, "")
	c.createPolicy("rate_limit", `"selectors": {"toolName": "echo"}, "config": {"limit": 1, "windowSeconds": 31536000}`)
	c.createPolicy("require_approval", `"selectors": {"toolName": "list_jobs"}, "config": {"expiresInSeconds": 1}`)
	c.patchGateway(oldestClient, `"onDemandToolsConfig": {"enabled": true}`).requireOK()
	legacyClient := oldestClient.withRequestHeader("Mcp-Protocol-Version", "2025-06-18")
	expiringID := legacyClient.callTool("jobs__list_jobs", `{}`).getField("[result._meta.toolgate/pending.invocationId,result._meta.toolgate/error.invocationId].0").String()
	legacyClient.withRequestHeader("Idempotency-Key", "first").callTool("notes__echo", `{}`).requireToolText(`{}`)

	for _, g := range []mcpClient{legacyClient, oldestClient.withStatelessRevision("{}")} {
		denial := g.callTool("notes__delete_note", `{}`).requireNoField("result.structuredContent").requireField("result._meta.toolgate/error.decision", "deny")
		assert.Contains(t, denial.requireErrorResult("deny_policy_block"), "An unchanged retry will be denied too")
		assert.Contains(t, c.listAuditActions(denial.requireString("result._meta.toolgate/error.invocationId")), "tool_gateway.call_denied")
		g.callTool("run_tool", `{"tool": "notes__delete_note"}`).requireErrorResult("deny_policy_block")
		assert.Contains(t, g.callTool("search_tools", `{"limit": 51}`).requireErrorResult("invalid_parameters"), "limit")
		assert.Contains(t, g.callTool("notes__echo", `[]`).requireErrorResult("invalid_parameters"), "Correct the arguments and retry")
		g.withRequestHeader("Idempotency-Key", "first").callTool("notes__echo", `{"n": 1}`).requireErrorResult("idempotency_key_reused")
		assert.Contains(t, g.callTool("notes__echo", `{}`).requireField("result._meta.toolgate/error.retryable", "true").requireErrorResult("rate_limited"), "A retry can succeed")
		assert.Contains(t, g.callTool("jobs__run_job", `{}`).requireErrorResult("remote_mcp_error"), "queue is full")
		assert.Contains(t, g.callTool("wiki__read", wiki.formatRead()).requireField("result.structuredContent.status", "404").requireErrorResult("upstream_status"), "404")

		id, requestID := g.callTool("notes__send_note", `{}`).requirePendingResult()
		c.admin.post("/api/tool-gateway/action-requests/"+requestID+"/decline", `{"companyId": %q, "reason": "wrong recipient"}`, c.id).requireOK()
		assert.Contains(t, g.waitForResult(id).requireErrorResult("action_declined"), "An approver declined this call: wrong recipient. The call did not run. Do not retry")

		g.callTool("notes__nothing", `{}`).requireRPCError("tool_not_found")
		g.callTool("notes__delete_note", `[]`).requireRPCError("tool_not_found")
		g.sendRPC("tools/call", "").requireStatus(http.StatusBadRequest).requireRPCError("invalid_params")
	}
	assert.Contains(t, legacyClient.waitForResult(expiringID).requireErrorResult("action_expired"), "A retry creates a new approval request")
	oldestClient.withRequestHeader("Mcp-Protocol-Version", "2025-03-26").callTool("toolgate_wait", fmt.Sprintf(`{"invocationId": %q}`, expiringID)).requireRPCError("action_expired")
}
