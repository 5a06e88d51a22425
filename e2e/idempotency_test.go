package e2e

import (
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
)

func TestConcurrentRequestsWithOneKeyCreateOneInvocation(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	keyedAgent := agent.withIdempotencyKey("order-1")

	invocationIDs := slices.Compact(runConcurrently(50, func(int) string {
		return keyedAgent.invoke("wiki.write", wiki.formatWrite(`{"a": 1, "b": 2}`)).requireAccepted("allow")
	}))
	require.Len(t, invocationIDs, 1)
	agent.waitForSingleResult(invocationIDs[0]).requireField("status", "succeeded")
	agent.get("/hooks/v1/deliveries").requireField("deliveries.#", "1")

	assert.Equal(t, invocationIDs[0], agent.withIdempotencyKey(`"order-1"`).invoke("wiki.write", wiki.formatWrite(`{"b":2,"a":1}`)).requireAccepted("allow"),
		"header quoting and JSON key order must not affect deduplication")
	keyedAgent.invoke("wiki.write", wiki.formatWrite(`{"a": 1, "b": 3}`)).requireStatus(http.StatusUnprocessableEntity).
		requireField("error.code", "idempotency_key_reused")
	keyedAgent.invoke("wiki.read", wiki.formatRead()).requireStatus(http.StatusUnprocessableEntity).requireField("error.code", "idempotency_key_reused")
	assert.Len(t, wiki.listRequests(), 1)

	assert.NotEqual(t, invocationIDs[0], c.createAgent().withIdempotencyKey("order-1").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow"),
		"idempotency keys must be scoped to one caller")
}

func TestRetryReturnsStoredFailure(t *testing.T) {
	t.Parallel()
	for code, handler := range map[string]http.HandlerFunc{"outcome_unknown": dropConnection, "upstream_status": respondWithJSON(500, `{}`)} {
		t.Run(code, func(t *testing.T) {
			c := newCompany(t)
			agent, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(200, `{}`), handler))
			agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")) // opens a keep-alive connection for the next call

			id := agent.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
			agent.waitForResult(id).requireField("status", "failed").requireField("error.code", code)
			assert.Equal(t, id, agent.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow"))
			assert.Len(t, wiki.listRequests(), 2)
		})
	}
}

func TestUnknownOutcomeIsResolvedOnce(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(sequenceHandlers(dropConnection, respondWithJSON(200, `{}`)))
	unknownID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")
	agent.waitForResult(unknownID).requireField("error.code", "outcome_unknown")
	succeededID := agent.invoke("wiki.write", wiki.formatWrite(`2`)).requireAccepted("allow")
	agent.waitForResult(succeededID)

	const resolution = `{"outcome": "happened", "note": "The page shows the edit."}`
	c.admin.post("/api/tool-gateway/invocations/"+succeededID+"/resolve", resolution).requireStatus(http.StatusConflict)
	c.admin.post("/api/tool-gateway/invocations/"+unknownID+"/resolve", resolution).requireOK()
	c.admin.post("/api/tool-gateway/invocations/"+unknownID+"/resolve", resolution).requireStatus(http.StatusConflict).requireField("code", "already_resolved")
	assert.Contains(t, c.listAuditActions(unknownID), "tool_gateway.outcome_resolved")
	agent.waitForSingleResult(unknownID).requireField("error.code", "outcome_unknown")
}

func TestResendReusesProviderIdempotencyKey(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	agent := c.createAgent()
	flakyUpstream, failingUpstream := newFakeUpstream(t, sequenceHandlers(dropConnection, respondWithJSON(200, `{}`))), newFakeUpstream(t, dropConnection)
	c.connectHTTP("flaky", flakyUpstream, `, "idempotencyHeader": "Idempotency-Key"`)
	c.connectHTTP("failing", failingUpstream, `, "idempotencyHeader": "Idempotency-Key"`)

	agent.waitForSingleResult(agent.invoke("flaky.write", flakyUpstream.formatWrite(`{}`)).requireAccepted("allow")).requireField("status", "succeeded")
	requireOneProviderKey(t, flakyUpstream, 2)
	agent.waitForSingleResult(agent.invoke("failing.write", failingUpstream.formatWrite(`{}`)).requireAccepted("allow")).requireField("error.code", "outcome_unknown")
	requireOneProviderKey(t, failingUpstream, 3)
}

func requireOneProviderKey(t *testing.T, u *fakeUpstream, sendCount int) {
	t.Helper()
	requests := u.listRequests()
	require.Len(t, requests, sendCount)
	for _, request := range requests {
		require.NotEmpty(t, request.Header.Get("Idempotency-Key"))
		require.Equal(t, requests[0].Header.Get("Idempotency-Key"), request.Header.Get("Idempotency-Key"))
	}
}

func TestRetryOfUnsentCallInheritsApproval(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	c.createApprovalPolicy("wiki.write")
	wiki := newFakeUpstream(t, nil)
	port, err := instance.FindFreePort()
	require.NoError(t, err)
	wiki.URL = "http://127.0.0.1:" + port // no listener yet
	c.connectHTTP("wiki", wiki, `, "idempotencyHeader": "Idempotency-Key"`)
	agent := c.createAgent().withIdempotencyKey("k")

	firstID, request := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	c.approveAndWait(c.admin, request).requireOK().requireField("status", "failed")
	assert.Equal(t, firstID, agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("require_approval"),
		"a retry must be deduplicated until the result has been returned")
	agent.waitForResult(firstID).requireField("error.code", "upstream_unreachable").requireField("error.retryable", "true")

	listener, err := net.Listen("tcp", strings.TrimPrefix(wiki.URL, "http://"))
	require.NoError(t, err)
	go func() { _ = wiki.Config.Serve(listener) }()
	t.Cleanup(func() { _ = listener.Close() })

	retryIDs := slices.Compact(runConcurrently(10, func(int) string { return agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow") }))
	require.Len(t, retryIDs, 1)
	assert.NotEqual(t, firstID, retryIDs[0])
	agent.waitForSingleResult(retryIDs[0]).requireField("status", "succeeded")
	require.Len(t, wiki.listRequests(), 1)
	assert.Equal(t, firstID, wiki.listRequests()[0].Header.Get("Idempotency-Key"))
	c.admin.get(c.toolsPath+"/action-requests?status=executed").requireField("actionRequests.#.request.id", `["`+request+`"]`)
}

func TestDeduplicationWithoutIdempotencyKey(t *testing.T) {
	t.Parallel()
	t.Run("a write is deduplicated until its result has been returned", func(t *testing.T) {
		c := newCompany(t)
		blockingHandler, release := blockUntilReleased(respondWithJSON(200, `{}`))
		agent, wiki := c.setUpWiki(blockingHandler)
		invokeWrite := func() string { return agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow") }

		firstID := invokeWrite()
		assert.Equal(t, firstID, invokeWrite())
		release()
		waitUntil(t, "the call completed", func() bool { return slices.Contains(c.listAuditActions(firstID), "tool_gateway.call_completed") })
		assert.Equal(t, firstID, invokeWrite())

		agent.waitForResult(firstID)
		for range 20 {
			nextID := invokeWrite()
			agent.waitForResult(nextID)
		}
		assert.Len(t, wiki.listRequests(), 21, "a request that immediately follows a returned result must be a new call")
	})

	t.Run("a read is deduplicated only while it is pending approval", func(t *testing.T) {
		c := newCompany(t)
		blockingHandler, release := blockUntilReleased(respondWithJSON(200, `{}`))
		defer release()
		agent, wiki := c.setUpWiki(blockingHandler)
		assert.NotEqual(t, agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"),
			agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))

		c.createApprovalPolicy("wiki.read")
		_, request := agent.invoke("wiki.read", wiki.formatRead()).requirePendingApproval()
		agent.invoke("wiki.read", wiki.formatRead()).requireField("action_request_id", request)
	})

	t.Run("a write in reply to a delivery is deduplicated by the delivery ID", func(t *testing.T) {
		c := newCompany(t)
		agent, wiki := c.setUpWiki(nil)
		author := c.createUser("operator")
		deliveryID := c.sendMessage("direct", agent, author)

		firstID := agent.invokeInReply(deliveryID, "wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
		agent.waitForResult(firstID)
		assert.Equal(t, firstID, agent.invokeInReply(deliveryID, "wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow"))
		agent.waitForResult(agent.invokeInReply(c.sendMessage("direct", agent, author), "wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow"))
		assert.Len(t, wiki.listRequests(), 2)
	})

	t.Run("a denied write is sent after the policy is deleted", func(t *testing.T) {
		c := newCompany(t)
		agent, wiki := c.setUpWiki(nil)
		blockPolicyID := c.createPolicy("block", `"selectors": {"toolName": "wiki.write"}`)
		agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("deny")
		c.admin.delete(c.toolsPath + "/policies/" + blockPolicyID).requireOK()
		agent.waitForResult(agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")).requireField("status", "succeeded")
	})
}
