package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCallsForSuspendedUserAreDenied(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(respondWithJSON(http.StatusOK, `{}`))
	c.createApprovalPolicy("write")
	member := c.createUser("operator")
	run, session := c.startRun(agent, member.id), c.openSession(agent, `{"responsibleUserId": %q}`, member.id)
	deliveryID := c.sendMessage("direct", agent, member)
	pendingID, requestID := run.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	assert.NotEmpty(t, session.listToolNames())

	c.admin.patch(c.path+"/members/"+member.memberID, `{"status": "suspended"}`).requireOK()
	run.invoke("wiki.read", wiki.formatRead()).requireField("reason_code", "deny_caller_revoked")
	agent.invokeInReply(deliveryID, "wiki.read", wiki.formatRead()).requireField("reason_code", "deny_caller_revoked")
	session.callTool("wiki__read", wiki.formatRead()).requireError(http.StatusForbidden, "deny_caller_revoked")
	assert.Empty(t, session.listToolNames())
	c.postDecision(c.admin, "approve", requestID).requireOK()
	run.waitForResult(pendingID).requireField("error.code", "deny_caller_revoked")
	assert.Empty(t, wiki.listRequests())

	agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	c.admin.patch(c.path+"/members/"+member.memberID, `{"status": "active"}`).requireOK()
	run.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
}

func TestRunsAreIsolatedByResponsibleUser(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(respondWithJSON(http.StatusOK, `{}`))
	first, second := c.createUser("operator"), c.createUser("operator")
	firstUserRun, secondUserRun := c.startRun(agent, first.id), c.startRun(agent, second.id)
	directMessageID, groupMessageID := c.sendMessage("direct", agent, first), c.sendMessage("group", agent, first, second)
	invocationID := firstUserRun.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	firstUserRun.waitForSingleResult(invocationID)

	secondUserRun.get("/hooks/v1/tools/invocations/" + invocationID).requireStatus(http.StatusNotFound)
	secondUserRun.post("/hooks/v1/tools/invocations/"+invocationID+"/cancel", "").requireStatus(http.StatusNotFound)
	secondUserRun.post("/hooks/v1/deliveries/"+directMessageID+"/ack", "").requireStatus(http.StatusNotFound)
	assert.Equal(t, []string{groupMessageID}, secondUserRun.get("/hooks/v1/deliveries").requireOK().getStrings("deliveries.#.id"))

	firstUserRun.get("/hooks/v1/deliveries").requireField("deliveries.#", "3")
	agent.waitForSingleResult(invocationID)
	secondUserRun.waitForSingleResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))
}
