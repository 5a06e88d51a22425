package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
)

// retryUntilStatus repeats request until its response has status.
func retryUntilStatus(t *testing.T, status int, request func() apiResponse) (response apiResponse) {
	t.Helper()
	waitUntil(t, fmt.Sprint("a request returned ", status), func() bool {
		response = request()
		return response.Status == status
	})
	return response
}

// sendHeadersOnly sends the request headers, and returns the first response status. It sends no request body and reads no response body.
func (c client) sendHeadersOnly(method, path string, headers ...string) (status int) {
	c.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(c.URL, "http://"))
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = conn.Close() })
	require.NoError(c.t, conn.(*net.TCPConn).SetReadBuffer(64<<10))
	require.NoError(c.t, conn.SetDeadline(time.Now().Add(testTimeout/2))) // shorter than the server's 2-minute read timeout
	var request strings.Builder
	fmt.Fprintf(&request, "%s %s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\n", method, path, c.Key)
	_ = c.Header.Write(&request)
	_, err = io.WriteString(conn, request.String()+strings.Join(append(headers, "", ""), "\r\n"))
	require.NoError(c.t, err)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil) //nolint:bodyclose // Close would read the body
	require.NoError(c.t, err, "%s %s %s", method, path, headers)
	return response.StatusCode
}

// exhaustRequestQuota opens quota+1 long polls. It returns once one is rejected, which shows that the others occupy the agent's quota.
func (a agent) exhaustRequestQuota(quota int) {
	var polls sync.WaitGroup
	a.t.Cleanup(polls.Wait)
	rejection := make(chan apiResponse, quota+1)
	for range quota + 1 {
		polls.Go(func() {
			for a.t.Context().Err() == nil {
				if response, _ := a.Send(a.t.Context(), http.MethodGet, "/hooks/v1/deliveries?wait=60", nil); response.Status == http.StatusTooManyRequests {
					rejection <- apiResponse{response, a.t}
					return
				}
			}
		})
	}
	waitUntil(a.t, "a long poll was rejected", func() bool { return len(rejection) > 0 })
	(<-rejection).requireLoadShed(http.StatusTooManyRequests, "--max-requests")
}

func TestRejectionDoesNotWaitForRequestBody(t *testing.T) {
	c := newCompany(t)
	entryPoints := c.createEntryPoints(c.allowAllTools())
	for _, length := range []string{"Content-Length: 100", "Content-Length: 100000", "Transfer-Encoding: chunked"} {
		for name, entry := range entryPoints {
			assert.Equal(t, http.StatusUnauthorized, entry.withInvalidToken().sendHeadersOnly(http.MethodPost, entry.path, length), name)
		}
		assert.Equal(t, http.StatusNotFound, c.admin.sendHeadersOnly(http.MethodPost, "/nowhere", length))
	}

	// Like many HTTP clients, this one reads the response only after it has sent the whole request.
	conn, err := net.Dial("tcp", strings.TrimPrefix(c.admin.URL, "http://"))
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	_, err = fmt.Fprintf(conn, "POST /api/companies HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s", 12<<20, make([]byte, 12<<20))
	require.NoError(t, err)
	response, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Contains(t, string(response), "bearer_token_required")
}

// withInvalidToken returns the entry point with a token that does not exist.
func (entry entryPoint) withInvalidToken() entryPoint {
	entry.client = entry.withKey("wrong").withHeader("X-Paperclip-Tool-Gateway-Token", "wrong")
	return entry
}

// The server releases a request's permits only after the client has received the response or disconnected.
// Therefore no subtest asserts an exact count for a limit that an earlier subtest exhausted on the same server.
func TestConcurrencyLimitsShedLoad(t *testing.T) {
	t.Parallel()
	largeText := `"` + strings.Repeat("x", 300_000) + `"`
	globalLimitServer := startServer(t, "--max-held-bytes=200000", "--max-calls=10", "--max-requests=40")
	callerLimitServer := startServer(t, "--max-held-bytes=200000", "--max-calls-per-caller=9", "--max-tools=8", "--max-auth-failures=3")
	setUpCompany := func(t *testing.T, s *server, handler http.HandlerFunc) (*company, map[string]entryPoint, *fakeUpstream) {
		c, u := s.createCompany(t), newFakeUpstream(t, handler)
		c.connectHTTP("wiki", u, `, "timeoutMs": 600000`)
		return c, c.createEntryPoints(c.allowAllTools()), u
	}

	t.Run("max-calls reserves capacity for other callers and for approvals", func(t *testing.T) {
		blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
		c, entryPoints, wiki := setUpCompany(t, globalLimitServer, blockingHandler)
		fastUpstream := newFakeUpstream(t, nil)
		c.connectHTTP("quick", fastUpstream, "")
		c.createApprovalPolicy("quick.write")
		busyAgent, second, third := c.createAgent(), c.createAgent(), c.createAgent()
		_, request := second.invoke("quick.write", fastUpstream.formatWrite(`{}`)).requirePendingApproval()
		var invocationIDs []string
		for range 8 {
			invocationIDs = append(invocationIDs, busyAgent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))
		}
		second.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
		busyAgent.invoke("wiki.read", wiki.formatRead()).requireLoadShed(http.StatusServiceUnavailable, "--max-calls")
		third.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
		for _, entry := range entryPoints {
			entry.callTool("wiki.read", wiki.formatRead()).requireLoadShed(http.StatusServiceUnavailable, "--max-calls")
		}
		c.postDecision(c.admin, "approve", request).requireOK()
		fastUpstream.waitForRequests(t, 1)
		release()
		for _, id := range invocationIDs {
			busyAgent.waitForResult(id).requireField("status", "succeeded")
		}
	})

	t.Run("max-calls-per-caller counts calls of disconnected clients", func(t *testing.T) {
		for _, name := range []string{"hook", "session", "MCP"} {
			blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
			_, entryPoints, wiki := setUpCompany(t, callerLimitServer, blockingHandler)
			entry := entryPoints[name]
			for i := range 9 {
				ctx, disconnect := context.WithCancel(t.Context())
				entry.postAsync(ctx, entry.path, entry.formatBody("wiki.write", wiki.formatWrite(fmt.Sprint(i))))
				wiki.waitForRequests(t, i+1)
				disconnect()
			}
			entry.callTool("wiki.read", wiki.formatRead()).requireLoadShed(http.StatusTooManyRequests, "--max-calls-per-caller")
			release()
			retryUntilStatus(t, http.StatusOK, func() apiResponse { return entry.callAndWait("wiki.read", wiki.formatRead()) })
		}
	})

	t.Run("incomplete bodies block only large requests", func(t *testing.T) {
		c, entryPoints, wiki := setUpCompany(t, globalLimitServer, nil)
		const largeLengthHeader = "Content-Length: 100000"
		for range 2 {
			slowAgent, path := c.createAgent(), entryPoints["hook"].path
			// The server sends 100 Continue after it has reserved memory for the body.
			require.Equal(t, http.StatusContinue, slowAgent.sendHeadersOnly(http.MethodPost, path, largeLengthHeader, "Expect: 100-continue"))
			slowAgent.post(path, "%100000s", "{}").requireLoadShed(http.StatusTooManyRequests, "--max-held-bytes")
			require.Equal(t, http.StatusTooManyRequests, slowAgent.sendHeadersOnly(http.MethodPost, path, largeLengthHeader))
		}
		for _, entry := range entryPoints {
			entry.post(entry.path, "%100000s", "{}").requireLoadShed(http.StatusServiceUnavailable, "--max-held-bytes")
			require.Equal(t, http.StatusServiceUnavailable, entry.sendHeadersOnly(http.MethodPost, entry.path, largeLengthHeader))
			entry.callAndWait("wiki.read", wiki.formatRead()).requireOK().requireNoField("error")
		}
	})

	t.Run("long polls do not block user requests", func(t *testing.T) {
		c, entryPoints, wiki := setUpCompany(t, globalLimitServer, nil)
		c.createApprovalPolicy("wiki.write")
		_, request := entryPoints["hook"].callTool("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
		for range 4 {
			c.createAgent().exhaustRequestQuota(10)
		}
		for _, entry := range entryPoints {
			retryUntilStatus(t, http.StatusServiceUnavailable, func() apiResponse { return entry.callTool("wiki.read", wiki.formatRead()) }).
				requireLoadShed(http.StatusServiceUnavailable, "--max-requests")
		}
		c.postDecision(c.admin, "approve", request).requireOK()
		waitUntil(t, "the approved call was sent", func() bool {
			return slices.ContainsFunc(wiki.listRequests(), func(r recordedRequest) bool { return r.Method == http.MethodPost })
		})
	})

	t.Run("large arguments count until the call completes", func(t *testing.T) {
		blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
		_, entryPoints, wiki := setUpCompany(t, callerLimitServer, blockingHandler)
		hook := entryPoints["hook"]
		id := hook.callTool("wiki.write", wiki.formatWrite(largeText)).requireAccepted("allow")
		waitUntil(t, "only the arguments were still buffered", func() bool {
			rejection := hook.callTool("wiki.write", wiki.formatWrite("["+largeText+"]"))
			rejection.requireLoadShed(http.StatusTooManyRequests, "--max-held-bytes")
			return strings.Contains(rejection.String(), "arguments")
		})
		release()
		agent{client: hook.client}.waitForResult(id).requireField("status", "succeeded")
	})

	t.Run("an unread response counts against the caller's quota", func(t *testing.T) {
		c, _, wiki := setUpCompany(t, callerLimitServer, respondWithJSON(http.StatusOK, `"`+strings.Repeat("x", 20<<20)+`"`)) // exceeds the socket buffers
		reader := c.createAgent()
		id := reader.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
		path := "/hooks/v1/tools/invocations/" + id
		reader.waitForResult(id)
		waitUntil(t, "a response was started and not read", func() bool { return reader.sendHeadersOnly(http.MethodGet, path) == http.StatusOK })
		reader.get(path).requireLoadShed(http.StatusTooManyRequests, "--max-held-bytes")
	})

	t.Run("the wait tool returns a large result that a batch omitted", func(t *testing.T) {
		_, entryPoints, wiki := setUpCompany(t, callerLimitServer, respondWithJSON(http.StatusOK, largeText))
		entry := entryPoints["MCP"]
		messages := []string{entry.formatBody("wiki.write", wiki.formatWrite(`1`)), entry.formatBody("wiki.write", wiki.formatWrite(`2`))}
		batchResponse := entry.post(entry.path, "["+strings.Join(messages, ",")+"]").requireOK().requireField("#.error.data.reasonCode", `["reply_withheld"]`)
		omittedID := batchResponse.requireString(`#(error.data.reasonCode=="reply_withheld").error.data.invocationId`)
		entry.post(entry.path, `{"jsonrpc": "2.0", "id": 8, "method": "tools/call", "params": {"name": "toolgate_wait", "arguments": {"invocationId": %q}}}`, omittedID).
			requireOK().requireField("result.isError", "false")
		assert.Len(t, wiki.listRequests(), 2)
	})

	t.Run("large upstream responses are queued and all succeed", func(t *testing.T) {
		c, _, wiki := setUpCompany(t, callerLimitServer, respondWithJSON(http.StatusOK, largeText))
		caller := c.createAgent()
		for range 6 {
			caller.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
		}
		waitUntil(t, "all calls succeeded", func() bool {
			return c.queryAudit(c.admin, "").getField(`events.#(action=="tool_gateway.call_completed")#|#`).Int() == 6
		})
	})

	t.Run("large results are pushed sequentially to a slow webhook", func(t *testing.T) {
		c, _, wiki := setUpCompany(t, callerLimitServer, respondWithJSON(http.StatusOK, largeText))
		blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusNoContent, ``))
		caller, receiver, temporalClient, ledger := c.createAgent(), newFakeUpstream(t, blockingHandler), callerLimitServer.dialTemporal(t), callerLimitServer.openLedger(t)
		c.admin.put("/api/agents/"+caller.id+"/webhook", `{"url": %q}`, receiver.URL).requireOK()
		for range 2 {
			caller.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
		}
		waitUntil(t, "a push was deferred without incrementing push_attempts", func() bool {
			unattemptedIDs, err := db.QueryValues[string](t.Context(), ledger, `SELECT id FROM deliveries WHERE agent_id = $1 AND push_attempts = 0`, caller.id)
			require.NoError(t, err)
			return slices.ContainsFunc(unattemptedIDs, func(id string) bool {
				push, _ := temporalClient.DescribeWorkflowExecution(t.Context(), id, "") // the workflow may not have started
				return len(push.GetPendingActivities()) == 1 && push.PendingActivities[0].Attempt > 1
			})
		})
		release()
		receiver.waitForRequests(t, 2)
		waitUntil(t, "both deliveries were acknowledged", func() bool { return caller.get("/hooks/v1/deliveries").String() == `{"deliveries":[]}` })
	})

	t.Run("max-tools limits a company's catalog", func(t *testing.T) {
		c, _, _ := setUpCompany(t, callerLimitServer, nil)
		mcpUpstream, _ := newMCPUpstream(t, strings.Fields("a b c d e f g")...)
		id := c.admin.createResource(c.toolsPath+"/connections", `{"name": "many", "transport": "remote_http", "config": {"url": %q}}`, mcpUpstream.URL)
		c.admin.post("/api/tool-connections/"+id+"/catalog/refresh", `{}`).requireLimitFlag("--max-tools")
	})

	t.Run("throttling failed authentication does not affect valid callers", func(t *testing.T) {
		_, entryPoints, wiki := setUpCompany(t, callerLimitServer, nil)
		entryPoints["MCP"].withInvalidToken().post(entryPoints["MCP"].path, `{"id": 7 %100000s}`, "").requireStatus(http.StatusUnauthorized).requireField("id", "") // the id is empty because the body is not read
		for _, entry := range entryPoints {
			throttled := retryUntilStatus(t, http.StatusTooManyRequests, func() apiResponse { return entry.withInvalidToken().callTool("wiki.read", wiki.formatRead()) })
			throttled.requireLimitFlag("--max-auth-failures")
			assert.Equal(t, "60", throttled.Header.Get("Retry-After"))
			entry.callAndWait("wiki.read", wiki.formatRead()).requireOK().requireNoField("error")
		}
	})
}
