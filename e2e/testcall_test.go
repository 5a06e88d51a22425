package e2e

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestTestCallRunsAsSelectedAgent(t *testing.T) {
	c := newCompany(t)
	mcpServer, id, path := c.connectFakeMCPServer("box", "get_note", "send_note", "delete_note", "pay_bill")
	agent, unboundAgent := c.createAgent(), c.createAgent()
	profileID := c.admin.createResource(c.toolsPath+"/profiles",
		`{"profileKey": "p", "name": "P", "entries": [{"selectorType": "connection", "connectionId": %q}]}`, id)
	c.admin.post(c.toolsPath+"/profiles/"+profileID+"/bind", `{"targetType": "agent", "targetId": %q}`, agent.id).requireStatus(http.StatusCreated)
	c.createPolicy("require_approval", `"selectors": {"toolName": "send_note"}, "config": {"onlyIfAllowed": true}`)
	blockPolicyID := c.createPolicy("block", `"selectors": {"toolName": "delete_note"}`)
	lastChange := time.Now().Truncate(time.Millisecond)
	c.createPolicy("block", `"selectors": {"toolName": "pay_bill"}, "conditions": {"arguments": {"fieldAbsent": ["amount"]}}`)

	agents := c.admin.get(path + "/test-agents").requireOK()
	assert.Equal(t, []string{agent.id, unboundAgent.id}, agents.getStrings("agents.#.id"))
	agents.requireField("agents.1.effectiveAccess.offCount", "4").selectField("agents.0.effectiveAccess").
		requireField("toolCount", "4").requireField("allowedCount", "2").requireField("askFirstCount", "1").requireField("offCount", "1")
	access := c.admin.get(path + "/test-agents/" + agent.id + "/access").requireOK().selectField("access")
	assert.Equal(t, []string{"off", "allowed", "allowed", "ask_first"}, access.getStrings("tools.#.decision"))
	assert.Equal(t, []string{"false", "false", "true", "false"}, access.getStrings("tools.#.dependsOnArguments"))
	access.requireField("tools.0.gatewayToolName", "box__delete_note").requireField("tools.0.matchedPolicyIds.0", blockPolicyID).
		requireField("tools.1.reasonCode", "allow_profile")
	assert.WithinRange(t, access.getField("lastChangedAt").Time(), lastChange, time.Now())

	tester, otherUser := c.createUser("operator"), c.createUser("operator")
	postTestCall := func(actor client, agentID, tool string) apiResponse {
		return actor.post(path+"/test-calls", `{"agentId": %q, "toolName": %q, "parameters": {"text":"hi","password":"hunter2"}}`, agentID, tool)
	}
	postTestCall(tester.client, agent.id, "get_note").requireStatus(http.StatusForbidden).
		requireField("error", "Missing permission: tools:use or tools:manage_connections")
	c.setPermissions(tester.memberID, `{"permissionKey": "tools:manage_connections"}`)
	c.setPermissions(otherUser.memberID, `{"permissionKey": "tools:use"}`)
	tester.get(path+"/test-agents").requireOK().requireField("agents.#", "0")
	postTestCall(tester.client, agent.id, "get_note").requireError(http.StatusForbidden, "agent_not_assignable")
	tester.get(path+"/test-agents/"+agent.id+"/access").requireError(http.StatusForbidden, "agent_not_assignable")
	c.admin.createResource("/api/agents/"+agent.id+"/runs", `{"responsibleUserId": %q}`, tester.id)
	assert.Equal(t, []string{agent.id}, tester.get(path+"/test-agents").requireOK().getStrings("agents.#.id"))

	const arguments = `{"text":"hi","password":"hunter2"}`
	allowedCall := postTestCall(tester.client, agent.id, "box__get_note").requireOK().requireField("decision", "allowed").requireField("result.content", arguments)
	c.queryAudit(c.admin, "invocationId="+allowedCall.requireString("invocationId")).requireOK().selectField("events.0").
		requireField("actorType", "user").requireField("actorId", tester.id).requireField("agentId", agent.id).requireField("details.door", "test")
	postTestCall(tester.client, agent.id, "delete_note").requireOK().requireField("decision", "off").requireField("error.reasonCode", "deny_policy_block").
		requireNoField("result")
	postTestCall(c.admin, unboundAgent.id, "get_note").requireOK().requireField("decision", "off").requireField("error.reasonCode", "deny_default")
	postTestCall(c.admin, agent.id, "nothing").requireError(http.StatusNotFound, "tool_not_found")

	requestID := postTestCall(tester.client, agent.id, "send_note").requireOK().requireField("decision", "ask_first").requireString("actionRequestId")
	pollPath := path + "/test-calls/" + requestID
	tester.get(pollPath).requireOK().requireField("phase", "waiting").requireField("parameters.text", "hi").requireField("parameters.password", "[REDACTED]").
		requireNoField("result")
	otherUser.get(pollPath).requireStatus(http.StatusNotFound)
	c.postDecision(c.admin, "approve", requestID).requireOK()
	waitUntil(t, "the call completed", func() bool { return tester.get(pollPath).requireOK().getField("phase").String() == "done" })
	tester.get(pollPath).requireField("result.content", arguments).requireString("durationMs")

	declinedRequestID := postTestCall(tester.client, agent.id, "send_note").requireOK().requireString("actionRequestId")
	c.postDecision(c.admin, "decline", declinedRequestID).requireOK()
	tester.get(path+"/test-calls/"+declinedRequestID).requireOK().requireField("phase", "denied").requireField("error.reasonCode", "action_declined")
	_, hookRequestID := agent.invoke("box.send_note", `{}`).requirePendingApproval()
	c.admin.get(path + "/test-calls/" + hookRequestID).requireStatus(http.StatusNotFound)
	assert.Equal(t, []string{"get_note " + arguments, "send_note " + arguments}, mcpServer.listCalls())
}
