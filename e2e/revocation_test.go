package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// partialRequest is a POST on a dedicated TCP connection, whose body may be incomplete.
type partialRequest struct {
	*net.TCPConn
	t         *testing.T
	reader    *bufio.Reader
	remainder string
}

// startRequest sends a POST without the last withheldBytes of its body. It returns once the server has authenticated it and reads the body.
func (c client) startRequest(path, body string, withheldBytes int) partialRequest {
	c.t.Helper()
	host := strings.TrimPrefix(c.URL, "http://")
	connection, err := net.Dial("tcp", host)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = connection.Close() })
	require.NoError(c.t, connection.SetDeadline(time.Now().Add(testTimeout)))
	request := partialRequest{connection.(*net.TCPConn), c.t, bufio.NewReader(connection), body[len(body)-withheldBytes:]}
	_, err = fmt.Fprintf(connection, "POST %s HTTP/1.1\r\nHost: %s\r\nAuthorization: Bearer %s\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n%s",
		path, host, c.Key, len(body), body[:len(body)-withheldBytes])
	require.NoError(c.t, err)
	request.readResponse().requireStatus(http.StatusContinue)
	return request
}

func (r partialRequest) finishBody() apiResponse {
	r.t.Helper()
	_, err := io.WriteString(r, r.remainder)
	require.NoError(r.t, err)
	return r.readResponse()
}

func (r partialRequest) readResponse() apiResponse {
	r.t.Helper()
	response, err := http.ReadResponse(r.reader, nil)
	require.NoError(r.t, err)
	defer func() { _ = response.Body.Close() }()
	result := apiResponse{t: r.t}
	result.Status = response.StatusCode
	result.Body, err = io.ReadAll(response.Body)
	require.NoError(r.t, err)
	return result
}

func (c *company) revokeGatewayToken(g mcpClient) {
	c.admin.post("/api/tool-gateway/gateway-tokens/"+g.tokenID+"/revoke", `{"companyId": %q}`, c.id).requireOK()
}

func TestChangeDuringRequestBodyPreventsCall(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct {
		reasonCode string
		change     func(c *company, a agent, connectionPath string)
	}{
		"key revoked": {"deny_caller_revoked", func(c *company, a agent, _ string) {
			c.admin.delete("/api/agents/" + a.id + "/keys/" + a.keyID).requireOK()
		}},
		"agent paused": {"deny_agent_inactive", func(c *company, a agent, _ string) {
			c.admin.patch("/api/agents/"+a.id, `{"status": "paused"}`).requireOK()
		}},
		"block policy": {"deny_policy_block", func(c *company, _ agent, _ string) {
			c.createPolicy("block", `"selectors": {"toolName": "update_flag"}`)
		}},
		"connection disabled": {"deny_disabled_connection", func(c *company, _ agent, path string) {
			c.admin.patch(path, `{"enabled": false}`).requireOK()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCompany(t)
			mcpServer, connectionPath, _ := c.connectFlagServer()
			agent := c.createAgent()
			agent.waitForResult(agent.invoke("flags.update_flag", flagOff).requireAccepted("allow")) // caches the configuration
			request := agent.startRequest("/hooks/v1/tools/invoke", `{"version": "1", "requested_scope": "flags.update_flag", "arguments": {}}`, 5)
			testCase.change(c, agent, connectionPath)
			request.finishBody().requireField("decision", "deny").requireField("reason_code", testCase.reasonCode)
			assert.Len(t, mcpServer.listCalls(), 1)
		})
	}
}

func TestNoCallIsClaimedAfterGatewayTokenRevocation(t *testing.T) {
	c := newCompany(t)
	_, _, profileID := c.connectFlagServer()
	g, ledger := c.createGateway(profileID, ""), c.server.openLedger(t)
	countClaims := func() (claimCount int) {
		require.NoError(t, ledger.QueryRow(t.Context(), `SELECT count(*) FROM invocations WHERE token_id = $1 AND send_count > 0`, g.tokenID).Scan(&claimCount))
		return claimCount
	}
	slowRequest := g.startRequest(g.path, formatToolCall(0, "flags__update_flag", flagOn), 5)
	var responses []<-chan apiResponse
	for index := range 100 {
		responses = append(responses, g.postAsync(t.Context(), g.path, formatToolCall(index, "flags__update_flag", fmt.Sprintf(`{"n":%d}`, index))))
	}
	waitUntil(t, "a call was claimed", func() bool { return countClaims() > 0 })
	c.revokeGatewayToken(g)
	claimsAtRevocation := countClaims()
	for _, response := range responses {
		<-response
	}
	assert.Equal(t, claimsAtRevocation, countClaims())
	slowRequest.finishBody().requireRPCError("deny_caller_revoked")
}

func TestLossOfAccessCancelsPendingApprovals(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, profileID := c.connectFlagServer()
	revokedToken, archivedGateway := c.createGateway(profileID, `, "approvalWaitSeconds": 0`), c.createGateway(profileID, `, "approvalWaitSeconds": 0`)
	revokedKey, terminated, memberAgent, unaffected, member := c.createAgent(), c.createAgent(), c.createAgent(), c.createAgent(), c.createUser("operator")
	revokedSession, memberSession := c.openSession(c.createAgent(), `{}`), c.openSession(memberAgent, `{"responsibleUserId": %q}`, member.id)
	requestViaMCP := func(g mcpClient) string {
		_, id := g.callTool("flags__send_flag", flagOn).requirePendingResult()
		return id
	}
	requestViaHook := func(a agent) string { _, id := a.invoke("flags.send_flag", flagOn).requirePendingApproval(); return id }
	unaffectedID := requestViaHook(unaffected)

	for requestID, removeAccess := range map[string]func(){
		requestViaMCP(revokedToken):    func() { c.revokeGatewayToken(revokedToken) },
		requestViaMCP(archivedGateway): func() { c.patchGateway(archivedGateway, `"status": "archived"`).requireOK() },
		requestViaHook(revokedKey):     func() { c.admin.delete("/api/agents/" + revokedKey.id + "/keys/" + revokedKey.keyID).requireOK() },
		requestViaHook(terminated):     func() { c.admin.patch("/api/agents/"+terminated.id, `{"status": "terminated"}`).requireOK() },
		revokedSession.callTool("flags.send_flag", flagOn).requireApprovalRequired(): func() {
			revokedSession.runClient.post("/api/tool-gateway/sessions/"+revokedSession.id+"/revoke", `{}`).requireOK()
		},
		memberSession.callTool("flags.send_flag", flagOn).requireApprovalRequired(): func() {
			c.admin.patch(c.path+"/members/"+member.memberID, `{"status": "archived"}`).requireOK()
		},
	} {
		removeAccess()
		require.NotContains(t, c.admin.get(c.toolsPath+"/action-requests").requireOK().getStrings("actionRequests.#.request.id"), requestID)
		id := c.getActionRequest(c.admin, requestID).requireField("request.status", "cancelled").requireString("request.invocationId")
		waitUntil(t, "the call completed", func() bool { return len(c.listAuditActions(id)) == 2 })
		assert.Equal(t, []string{"tool_gateway.approval_requested", "tool_gateway.call_cancelled"}, c.listAuditActions(id))
		c.postDecision(c.admin, "approve", requestID).requireStatus(http.StatusConflict)
		waitForCompletedHistory(t, c.server.dialTemporal(t), id)
	}
	assert.Equal(t, []string{unaffectedID}, c.admin.get(c.toolsPath+"/action-requests").requireOK().getStrings("actionRequests.#.request.id"))
	assert.Empty(t, mcpServer.listCalls())
}
