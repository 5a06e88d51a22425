package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
)

// requireUsageLimitError requires status 429 with Retry-After, and a body that names code and flag.
func (r apiResponse) requireUsageLimitError(code, flag string) {
	r.t.Helper()
	r.requireStatus(http.StatusTooManyRequests)
	assert.Contains(r.t, r.String(), `"`+code+`"`)
	assert.Contains(r.t, r.String(), "("+flag+")")
	assert.NotEmpty(r.t, r.Header.Get("Retry-After"))
}

// requireAcceptedCount sends requestCount concurrent requests, requires that expectedCount succeed and the rest exceed the limit, and returns the successes.
func requireAcceptedCount(t *testing.T, expectedCount, requestCount int, code, flag string, send func(i int) apiResponse) (accepted []apiResponse) {
	t.Helper()
	for _, r := range runConcurrently(requestCount, send) {
		if r.Status/100 == 2 {
			accepted = append(accepted, r)
		} else {
			r.requireUsageLimitError(code, flag)
		}
	}
	require.Len(t, accepted, expectedCount)
	return accepted
}

func TestUsageLimitsAreEnforcedAcrossReplicas(t *testing.T) {
	t.Parallel()
	flags := []string{"--max-waiting-bytes-per-caller", "100000", "--max-waiting-bytes", "150000"}
	for _, name := range []string{"waiting-calls", "open-runs", "conversations", "deliveries"} {
		flags = append(flags, "--max-"+name+"-per-caller", "3", "--max-"+name, "5")
	}
	cluster := newCluster(t)
	replicas := []*server{cluster.startNode(t, "serve", flags...), cluster.startNode(t, "serve", flags...)}
	onReplica := func(c client, i int) client {
		c.URL = replicas[i%2].URL
		return c
	}
	ledger := cluster.services.openLedger(t)

	t.Run("waiting calls", func(t *testing.T) {
		c := replicas[0].createCompany(t)
		first, wiki := c.setUpWiki(nil)
		c.createApprovalPolicy("wiki.write")
		newWriteFunc := func(a agent) func(int) apiResponse {
			return func(i int) apiResponse {
				replica := a
				replica.client = onReplica(a.client, i)
				return replica.withIdempotencyKey(fmt.Sprint(i)).invoke("wiki.write", wiki.formatWrite(fmt.Sprint(i)))
			}
		}
		pendingCalls := requireAcceptedCount(t, 3, 12, "too_many_waiting_calls", "--max-waiting-calls-per-caller", newWriteFunc(first))
		requireAcceptedCount(t, 2, 12, "too_many_waiting_calls", "--max-waiting-calls", newWriteFunc(c.createAgent()))
		first.get("/hooks/v1/deliveries").requireField("deliveries", "[]")
		first.invokeAndWait("wiki.read", wiki.formatRead()).requireField("status", "succeeded")
		g := c.createGateway(c.admin.get(c.toolsPath+"/profiles").requireString("profiles.0.id"), "")
		g.sendRPC("tools/call", `"name": "wiki__write", "arguments": `+wiki.formatWrite(`1`)).requireUsageLimitError("too_many_waiting_calls", "--max-waiting-calls")
		c.openSession(c.createAgent(), `{}`).callTool("wiki.write", wiki.formatWrite(`1`)).requireUsageLimitError("too_many_waiting_calls", "--max-waiting-calls")

		// A rejected idempotency key can be reused, and an approval, a decline and a cancellation each release quota.
		newWriteFunc(first)(99).requireUsageLimitError("too_many_waiting_calls", "--max-waiting-calls-per-caller")
		c.postDecision(c.admin, "approve", pendingCalls[0].requireString("action_request_id")).requireOK()
		c.postDecision(c.admin, "decline", pendingCalls[1].requireString("action_request_id")).requireOK()
		first.post("/hooks/v1/tools/invocations/"+pendingCalls[2].requireString("invocation_id")+"/cancel", `{}`).requireOK()
		for i := 99; i < 102; i++ {
			newWriteFunc(first)(i).requirePendingApproval()
		}
		newWriteFunc(first)(101).requirePendingApproval() // a duplicate request is deduplicated, and uses no quota
	})

	t.Run("waiting bytes", func(t *testing.T) {
		c := replicas[0].createCompany(t)
		first, wiki := c.setUpWiki(nil)
		c.createApprovalPolicy("wiki.write")
		invokeWrite := func(a agent, letter string) apiResponse {
			return a.invoke("wiki.write", wiki.formatWrite(`"`+strings.Repeat(letter, 60_000)+`"`))
		}
		_, requestID := invokeWrite(first, "a").requirePendingApproval()
		invokeWrite(first, "b").requireUsageLimitError("too_many_waiting_bytes", "--max-waiting-bytes-per-caller")
		invokeWrite(c.createAgent(), "a").requirePendingApproval()
		invokeWrite(c.createAgent(), "a").requireUsageLimitError("too_many_waiting_bytes", "--max-waiting-bytes")
		c.postDecision(c.admin, "decline", requestID).requireOK()
		invokeWrite(first, "b").requirePendingApproval()
	})

	t.Run("deferred calls", func(t *testing.T) {
		c := replicas[0].createCompany(t)
		c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "s", "name": "Unserved", "command": "false", "tools": [{"name": "get"}]}`)
		c.createConnection("s", `"transport": "local_stdio", "config": {"templateId": "s", "taskQueue": "unserved"}`)
		c.allowAllTools()
		agent := c.createAgent()
		requireAcceptedCount(t, 3, 6, "too_many_waiting_calls", "--max-waiting-calls-per-caller",
			func(i int) apiResponse { return agent.withIdempotencyKey(fmt.Sprint(i)).invoke("s.get", `{}`) })
	})

	t.Run("runs", func(t *testing.T) {
		c := replicas[0].createCompany(t)
		first, second := c.createAgent(), c.createAgent()
		newStartRunFunc := func(a agent) func(int) apiResponse {
			return func(i int) apiResponse { return onReplica(a.client, i).post("/api/agents/"+a.id+"/runs", `{}`) }
		}
		runs := requireAcceptedCount(t, 3, 12, "too_many_open_runs", "--max-open-runs-per-caller", newStartRunFunc(first))
		requireAcceptedCount(t, 2, 12, "too_many_open_runs", "--max-open-runs", newStartRunFunc(second))
		first.post("/api/runs/"+runs[0].requireString("id")+"/finish", `{}`).requireOK()
		newStartRunFunc(first)(0).requireStatus(http.StatusCreated)

		idleRun, activeRun := runs[1], runs[2]
		runIDs := []string{idleRun.requireString("id"), activeRun.requireString("id")}
		cluster.services.execSQL(t, `UPDATE runs SET created_at = now() - interval '8 days' WHERE id::text = ANY ($1)`, runIDs)
		cluster.services.execSQL(t, `UPDATE tokens SET created_at = now() - interval '8 days' WHERE run_id::text = ANY ($1)`, runIDs)
		first.withKey(activeRun.requireString("token")).get("/hooks/v1/deliveries").requireOK()
		triggerSchedule(t, cluster.services, "retention")
		waitUntil(t, "the idle run expired", func() bool {
			return first.get("/api/heartbeat-runs/"+idleRun.requireString("id")).requireString("status") == "timed_out"
		})
		first.withKey(idleRun.requireString("token")).get("/hooks/v1/deliveries").requireStatus(http.StatusUnauthorized)
		first.get("/api/heartbeat-runs/"+activeRun.requireString("id")).requireField("status", "running")
		c.queryAudit(c.admin, "search=run.expired").requireField("events.#", "1")
		newStartRunFunc(first)(0).requireStatus(http.StatusCreated)
	})

	t.Run("conversations and messages", func(t *testing.T) {
		c := replicas[0].createCompany(t)
		agent, first, second := c.createAgent(), c.createUser("operator"), c.createUser("operator")
		newCreateConversationFunc := func(p user) func(int) apiResponse {
			return func(i int) apiResponse {
				return onReplica(p.client, i).post(c.path+"/conversations", `{"kind": "group", "agentId": %q, "userIds": [%q, %q]}`, agent.id, first.id, second.id)
			}
		}
		activeID := requireAcceptedCount(t, 3, 12, "too_many_conversations", "--max-conversations-per-caller", newCreateConversationFunc(first))[0].requireString("id")
		requireAcceptedCount(t, 2, 12, "too_many_conversations", "--max-conversations", newCreateConversationFunc(second))
		cluster.services.execSQL(t, `UPDATE conversations SET last_active_at = now() - interval '31 days' WHERE company_id = $1`, c.id)

		newPostMessageFunc := func(p user) func(int) apiResponse {
			return func(i int) apiResponse {
				return onReplica(p.client, i).post("/api/conversations/"+activeID+"/messages", `{"text": "Hello"}`)
			}
		}
		posted := requireAcceptedCount(t, 3, 12, "too_many_deliveries", "--max-deliveries-per-caller", newPostMessageFunc(first))
		requireAcceptedCount(t, 2, 12, "too_many_deliveries", "--max-deliveries", newPostMessageFunc(second))
		for range 2 { // the second acknowledgement must release nothing
			agent.post("/hooks/v1/deliveries/"+posted[0].requireString("deliveryId")+"/ack", `{}`).requireOK()
		}
		requireAcceptedCount(t, 1, 2, "too_many_deliveries", "--max-deliveries-per-caller", newPostMessageFunc(first))

		triggerSchedule(t, cluster.services, "retention")
		waitUntil(t, "only the active conversation was left", func() bool {
			remainingIDs, err := db.QueryValues[string](t.Context(), ledger, `SELECT id::text FROM conversations WHERE company_id = $1`, c.id)
			return assert.NoError(t, err) && len(remainingIDs) == 1 && remainingIDs[0] == activeID
		})
		requireAcceptedCount(t, 2, 3, "too_many_conversations", "--max-conversations-per-caller", newCreateConversationFunc(first))
	})

	t.Run("webhook retries", func(t *testing.T) {
		c := replicas[0].createCompany(t)
		agent, wiki := c.setUpWiki(nil)
		for range 4 { // without a webhook, unacknowledged results do not count against the limit
			agent.invokeAndWait("wiki.read", wiki.formatRead())
		}
		c.admin.put("/api/agents/"+agent.id+"/webhook", `{"url": %q}`, newFakeUpstream(t, respondWithJSON(http.StatusInternalServerError, `{}`)).URL).requireOK()
		for range 3 {
			agent.invokeAndWait("wiki.read", wiki.formatRead())
		}
		waitUntil(t, "three pushes failed", func() bool { return c.queryAudit(c.admin, "search=push_failed").getField("events.#").Int() == 3 })
		agent.invoke("wiki.read", wiki.formatRead()).requireUsageLimitError("too_many_deliveries", "--max-deliveries-per-caller")
		agent.post("/hooks/v1/deliveries/"+agent.get("/hooks/v1/deliveries").requireString("deliveries.6.id")+"/ack", `{}`).requireOK()
		agent.invokeAndWait("wiki.read", wiki.formatRead()).requireField("status", "succeeded")
	})
}
