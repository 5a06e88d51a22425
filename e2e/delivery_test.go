package e2e

import (
	"net/http"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

func TestInboxRetainsOrderedDeliveriesUntilAcknowledged(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	author := c.createUser("operator")
	agent.get("/hooks/v1/deliveries?wait=1").requireOK().requireField("deliveries", "[]")

	pollResponse := make(chan apiResponse)
	go func() { pollResponse <- agent.get("/hooks/v1/deliveries?wait=60") }()
	deliveryID := c.sendMessage("direct", agent, author)
	(<-pollResponse).requireField("deliveries.0.id", deliveryID).requireField("deliveries.0.type", "message").
		requireField("deliveries.0.data.text", "Please look at page 42.").requireField("deliveries.0.data.user_id", author.id)
	assert.Regexp(t, `^dlv_[0-9A-Z]{26}$`, deliveryID)

	agent.waitForResult(agent.invokeInReply(deliveryID, "wiki.read", wiki.formatRead()).requireAccepted("allow"))
	agent.get("/hooks/v1/deliveries").requireField("deliveries.#.type", `["message","tool.result"]`)
	c.createAgent().post("/hooks/v1/deliveries/"+deliveryID+"/ack", "").requireStatus(http.StatusNotFound)
	for range 2 {
		agent.post("/hooks/v1/deliveries/"+deliveryID+"/ack", "").requireOK()
	}
	agent.get("/hooks/v1/deliveries").requireField("deliveries.#.type", `["tool.result"]`)
}

func TestWebhookIsSignedAndRetriedUntilAcknowledged(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	receiver := newFakeUpstream(t, sequenceHandlers(respondWithJSON(500, `{}`), dropConnection, respondWithJSON(204, ``)))
	verifier, err := standardwebhooks.NewWebhook(c.admin.put("/api/agents/"+agent.id+"/webhook", `{"url": %q}`, receiver.URL+"/hook").requireOK().requireString("secret"))
	require.NoError(t, err)

	id := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	receiver.waitForRequests(t, 3)
	waitUntil(t, "the 2xx response acknowledged the delivery", func() bool { return agent.get("/hooks/v1/deliveries").getField("deliveries.#").Int() == 0 })
	pushes := receiver.listRequests()
	waitForCompletedHistory(t, c.server.dialTemporal(t), pushes[0].Header.Get("webhook-id"))
	require.Len(t, receiver.listRequests(), 3)
	for _, push := range pushes {
		require.NoError(t, verifier.Verify([]byte(push.Body), push.Header))
		assert.Equal(t, pushes[0].Body, push.Body)
		assert.Equal(t, gjson.Get(push.Body, "id").String(), push.Header.Get("webhook-id"))
	}
	assert.JSONEq(t, agent.waitForResult(id).String(), gjson.Get(pushes[0].Body, "data").Raw)
	assert.Len(t, wiki.listRequests(), 1)

	// Messages and the results of declined calls are also pushed.
	deliveryID := c.sendMessage("direct", agent, c.createUser("operator"))
	receiver.waitForRequests(t, 4)
	assert.Equal(t, deliveryID, receiver.listRequests()[3].Header.Get("webhook-id"))
	c.createApprovalPolicy("wiki.write")
	_, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	c.postDecision(c.admin, "decline", requestID).requireOK()
	receiver.waitForRequests(t, 5)
	assert.Equal(t, "denied", gjson.Get(receiver.listRequests()[4].Body, "data.status").String())
}

func TestWebhookStatus410RemovesWebhookAndRetainsDelivery(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	receiver := newFakeUpstream(t, respondWithJSON(http.StatusGone, `{}`))
	c.admin.put("/api/agents/"+agent.id+"/webhook", `{"url": %q}`, receiver.URL).requireOK()

	id := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	receiver.waitForRequests(t, 1)
	waitForCompletedHistory(t, c.server.dialTemporal(t), id)
	c.admin.delete("/api/agents/" + agent.id + "/webhook").requireStatus(http.StatusNotFound)
	agent.waitForSingleResult(id)
	assert.Len(t, receiver.listRequests(), 1)
}

func TestHookRetryOfSessionCallReturnsStoredResult(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(respondWithJSON(http.StatusOK, `{}`))
	id := c.openSession(agent, `{}`).callTool("wiki__write", wiki.formatWrite(`{}`), `"idempotencyKey": "k"`).requireOK().requireString("invocationId")
	agent.get("/hooks/v1/deliveries").requireField("deliveries.#", "0")
	for range 2 {
		agent.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireStatus(http.StatusAccepted).requireField("invocation_id", id)
		agent.waitForSingleResult(id).requireField("status", "succeeded")
	}
	assert.Len(t, wiki.listRequests(), 1)
}
