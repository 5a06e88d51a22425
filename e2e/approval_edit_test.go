package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (c *company) getActionRequest(actor client, requestID string) apiResponse {
	c.t.Helper()
	return actor.get("/api/tool-gateway/action-requests/" + requestID + "?companyId=" + c.id).requireOK()
}

// postDecisionWithFields is postDecision with additional JSON fields. Like approveAndWait, it waits for the call to complete.
func (c *company) postDecisionWithFields(actor client, decision, requestID, fields string, args ...any) apiResponse {
	c.t.Helper()
	return c.retryWhileExecuting(func() apiResponse {
		return actor.post("/api/tool-gateway/action-requests/"+requestID+"/"+decision, `{"companyId": %q, %s}`, c.id, fmt.Sprintf(fields, args...))
	})
}

func (c *company) approveWithEdit(actor client, requestID, arguments string) apiResponse {
	c.t.Helper()
	return c.postDecisionWithFields(actor, "approve", requestID, `"arguments": %s`, arguments)
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	respondWithJSON(http.StatusOK, string(body))(w, r)
}

func TestEditedArgumentsReplaceOriginalArguments(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(echoBody)
	c.createApprovalPolicy("wiki.write")
	caller = caller.withIdempotencyKey("k")
	original := wiki.formatWrite(`{"amount": 900, "id": 9007199254740993, "apiKey": "the-agents-own"}`)
	id, requestID := caller.invoke("wiki.write", original).requirePendingApproval()
	details := c.getActionRequest(c.admin, requestID).requireField("request.arguments.body.apiKey", "[REDACTED]")
	originalHash := details.requireString("request.canonicalArgumentsHash")

	const approverInput = "typed-by-the-approver"
	edit := strings.Replace(details.getField("request.arguments").Raw, `"amount":900`, `"amount":90,"password":"`+approverInput+`","note":"use `+approverInput+`"`, 1)
	edit = strings.Replace(edit, "/api/page/42", "/api/page/43", 1)
	edit = strings.Replace(edit, "http://", "HTTP://", 1)
	var editedHash string
	for _, response := range runConcurrently(3, func(int) apiResponse { return c.approveWithEdit(c.admin, requestID, edit) }) {
		editedHash = response.requireOK().requireField("status", "executed").requireField("askedArgumentsHash", originalHash).requireString("canonicalArgumentsHash")
	}
	require.Len(t, wiki.listRequests(), 1)
	assert.Equal(t, "/api/page/43", wiki.listRequests()[0].Target)
	assert.Contains(t, wiki.listRequests()[0].Body, "9007199254740993")
	assert.JSONEq(t, `{"amount": 90, "id": 9007199254740993, "apiKey": "the-agents-own", "password": "`+approverInput+`", "note": "use `+approverInput+`"}`,
		wiki.listRequests()[0].Body)

	result := caller.waitForSingleResult(id).requireField("result.body.amount", "90").requireField("edited.arguments.body.amount", "90").
		requireField("edited.arguments.url", wiki.URL+"/api/page/43").requireField(`edited.changes.#(path=="body.amount")`, `{"path":"body.amount","from":900,"to":90}`)
	assert.Equal(t, id, caller.invoke("wiki.write", original).requireAccepted("require_approval"), "a retry with the original arguments must be deduplicated")
	c.postDecision(c.admin, "approve", requestID).requireStatus(http.StatusConflict).requireField("reasonCode", "arguments_changed")

	auditEvents := c.queryAudit(c.admin, "invocationId="+id).requireOK()
	const edited = `events.#(action=="tool_gateway.arguments_edited").details.`
	auditEvents.requireField(edited+"askedArgumentsHash", originalHash).requireField(edited+"argumentsHash", editedHash).
		requireField(edited+`changes.#(path=="body.password").to`, "[REDACTED]")
	assert.NotEqual(t, originalHash, editedHash)
	for _, response := range []apiResponse{result, auditEvents, c.getActionRequest(c.createUser("viewer").client, requestID)} {
		assert.NotContains(t, response.String(), approverInput)
	}
	var sentHash string
	require.NoError(t, c.server.openLedger(t).QueryRow(t.Context(), `SELECT sent_hash FROM invocations WHERE id = $1`, id).Scan(&sentHash))
	assert.Equal(t, editedHash, sentHash)
}

func TestEditedArgumentsAreRevalidated(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	c.createPolicy("block", `"priority": 500, "conditions": {"arguments": {"fieldGreaterThan": {"body.amount": 1000}}}`)
	id, requestID := caller.invoke("wiki.write", wiki.formatWrite(`{"amount": 1, "text": "see https://example.com/?token=abcdefgh12345678"}`)).requirePendingApproval()

	for arguments, code := range map[string]string{
		`{"method": "POST"}`: "invalid_parameters",
		`[]`:                 "validation_error",
		`{"method": "POST", "url": "` + wiki.URL + `/admin"}`:                      "deny_egress",
		wiki.formatWrite(`{"amount": 1001}`):                                       "deny_policy_block",
		wiki.formatWrite(`{"amount": "1001"}`):                                     "deny_policy_block",
		wiki.formatWrite(`{"text": "read https://example.com/?token=[REDACTED]"}`): "masked_value",
		wiki.formatWrite(`{"password": "[REDACTED]"}`):                             "masked_value",
	} {
		rejection := c.approveWithEdit(c.admin, requestID, arguments).requireField("code", code)
		assert.Equal(t, 4, rejection.Status/100)
	}
	c.postDecisionWithFields(c.admin, "approve", requestID, `"rememberAction": true, "arguments": %s`, wiki.formatWrite(`2`)).
		requireStatus(http.StatusUnprocessableEntity)
	c.approveWithEdit(c.createUser("viewer").client, requestID, wiki.formatWrite(`2`)).requireStatus(http.StatusForbidden)
	assert.Equal(t, []string{"tool_gateway.approval_requested"}, c.listAuditActions(id))

	// Submitting the displayed arguments unchanged is not recorded as an edit.
	c.approveWithEdit(c.admin, requestID, c.getActionRequest(c.admin, requestID).getField("request.arguments").Raw).requireOK().requireField("status", "executed").
		requireField("edit", "")
	caller.waitForResult(id).requireNoField("edited")
	assert.Contains(t, wiki.listRequests()[0].Body, "token=abcdefgh12345678")
}

func TestEveryEntryPointReportsEditedArguments(t *testing.T) {
	c := newCompany(t)
	mcpServer, _ := newMCPUpstream(t, "send")
	c.connectMCP("box", mcpServer)
	wiki := newFakeUpstream(t, sequenceHandlers(echoBody, dropConnection))
	c.connectHTTP("wiki", wiki, "")
	g := c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 0`)
	c.createPolicy("require_approval", `"selectors": {}`)

	session := c.openSession(c.createAgent(), `{}`)
	requestID := session.callTool("box__send", `{"to":"a"}`).requireApprovalRequired()
	c.approveWithEdit(c.admin, requestID, `{"to":"b"}`).requireOK()
	session.callTool("box__send", `{"to":"a"}`, `"approvedActionRequestId": %q`, requestID).requireOK().requireField("result.content", `{"to":"b"}`).
		requireField("edited.arguments.to", "b")

	callAndEdit := func(tool, original, edited string) apiResponse {
		_, requestID := g.callTool(tool, original).requirePendingResult()
		c.approveWithEdit(c.admin, requestID, edited).requireOK()
		return g.callTool(tool, original)
	}
	mcpResult := callAndEdit("box__send", `{"to":"a"}`, `{"to":"c"}`).requireField("result._meta.toolgate/edited.arguments.to", "c")
	mcpResult.requireField("result.content.#.type", `["text","text","text"]`).requireField("result.content.0.text", `{"to":"c"}`)
	assert.Contains(t, mcpResult.requireString("result.content.2.text"), "stored outcome of an identical earlier call")
	assert.Regexp(t, `^An approver changed this call's arguments.*"from":"a","to":"c"`, mcpResult.requireString("result.content.1.text"))
	httpResult := callAndEdit("wiki__write", wiki.formatWrite(`[1]`), wiki.formatWrite(`[2]`)).requireField("result.structuredContent.body", "[2]").
		requireField("result._meta.toolgate/edited.arguments.body", "[2]")
	assert.Contains(t, httpResult.requireString("result.content.1.text"), "An approver changed this call's arguments")
	callAndEdit("wiki__write", wiki.formatWrite(`[3]`), wiki.formatWrite(`[4]`)).requireRPCError("outcome_unknown").
		requireField("error.data.edited.arguments.body", "[4]")
}

func TestEditedApprovalIsNotInheritedOrPromoted(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(http.StatusUnauthorized, `{}`), respondWithJSON(http.StatusOK, `{}`)))
	c.createApprovalPolicy("wiki.write")
	promoteRequest := func(requestID string) apiResponse {
		return c.admin.post(c.toolsPath+"/action-requests/"+requestID+"/trust-rule", `{"argumentMode": "action"}`).requireStatus(http.StatusUnprocessableEntity)
	}
	requestApproval := func(key string) (id, requestID string) {
		return caller.withIdempotencyKey(key).invoke("wiki.write", wiki.formatWrite(`900`)).requirePendingApproval()
	}

	firstID, requestID := requestApproval("a")
	c.approveWithEdit(c.admin, requestID, wiki.formatWrite(`9`)).requireOK().requireField("status", "failed")
	caller.waitForResult(firstID).requireField("error.code", "upstream_status").requireField("edited.arguments.body", "9")
	retryID, retryRequestID := requestApproval("a")
	assert.NotEqual(t, firstID, retryID)
	assert.NotEqual(t, requestID, retryRequestID)
	assert.Len(t, wiki.listRequests(), 1)

	c.approveWithEdit(c.admin, retryRequestID, wiki.formatWrite(`9`)).requireOK().requireField("status", "executed")
	assert.Contains(t, promoteRequest(retryRequestID).requireString("error"), "edited")
	_, uneditedRequestID := requestApproval("b")
	c.approveAndWait(c.admin, uneditedRequestID).requireOK()
	assert.Contains(t, promoteRequest(uneditedRequestID).requireString("error"), "found 1")
}

func TestConcurrentEditAndApprovalExecuteOnce(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(echoBody)
	c.createApprovalPolicy("wiki.write")
	approvers := []user{c.createUser("operator"), c.createUser("operator"), c.createUser("operator")}

	runConcurrently(8, func(i int) bool {
		id, requestID := caller.invoke("wiki.write", wiki.formatWrite(fmt.Sprintf(`{"call": %d, "by": 0}`, i))).requirePendingApproval()
		var successfulIndexes []string
		for approverIndex, response := range runConcurrently(3, func(approverIndex int) apiResponse {
			if approverIndex == 0 {
				return c.postDecision(approvers[0].client, "approve", requestID)
			}
			return c.approveWithEdit(approvers[approverIndex].client, requestID, wiki.formatWrite(fmt.Sprintf(`{"call": %d, "by": %d}`, i, approverIndex)))
		}) {
			if response.Status == http.StatusOK {
				successfulIndexes = append(successfulIndexes, fmt.Sprint(approverIndex))
			} else {
				response.requireStatus(http.StatusConflict)
			}
		}
		result := caller.waitForSingleResult(id)
		assert.Equal(t, []string{result.requireString("result.body.by")}, successfulIndexes, "only the approver whose arguments were sent may receive status 200")
		return assert.Equal(t, result.requireString("result.body.by") != "0", result.getField("edited").Exists())
	})
	assert.Len(t, wiki.listRequests(), 8)
}
