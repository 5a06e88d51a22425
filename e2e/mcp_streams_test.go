package e2e

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/cli/apiclient"
)

const toolsChanged = "notifications/tools/list_changed"

// eventStream reads the server-sent events of one response.
type eventStream struct {
	t           *testing.T
	status      int
	lines       *bufio.Scanner
	lastEventID string
	disconnect  func()
}

// openEventStream sends a request that accepts an event stream, and returns once the response headers have arrived.
func (g mcpClient) openEventStream(method, body string, header http.Header) *eventStream {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.t.Context(), testTimeout)
	request, err := http.NewRequestWithContext(ctx, method, g.URL+g.path, strings.NewReader(body))
	require.NoError(g.t, err)
	request.Header = header
	request.Header.Set("Accept", "application/json, text/event-stream")
	response, err := bearerTransport(g.Key).RoundTrip(request)
	require.NoError(g.t, err)
	disconnect := func() { cancel(); _ = response.Body.Close() }
	g.t.Cleanup(disconnect)
	return &eventStream{t: g.t, status: response.StatusCode, lines: bufio.NewScanner(response.Body), disconnect: disconnect}
}

func (g mcpClient) openLegacyStream(lastEventID string) *eventStream {
	g.t.Helper()
	return g.openEventStream(http.MethodGet, "", http.Header{"Mcp-Protocol-Version": {"2025-11-25"}, "Last-Event-Id": {lastEventID}})
}

// sendListenRequest sends subscriptions/listen with the ID "s1".
func (g mcpClient) sendListenRequest(filter string) *eventStream {
	g.t.Helper()
	return g.openEventStream(http.MethodPost, fmt.Sprintf(`{"jsonrpc": "2.0", "id": "s1", "method": "subscriptions/listen", "params": {"notifications": %s,
		"_meta": {"io.modelcontextprotocol/protocolVersion": %q, "io.modelcontextprotocol/clientCapabilities": {}}}}`, filter, statelessRevision),
		http.Header{"Mcp-Protocol-Version": {statelessRevision}, "Mcp-Method": {"subscriptions/listen"}})
}

// openSubscription calls sendListenRequest, and requires that the gateway acknowledges filter.
func (g mcpClient) openSubscription(filter string) *eventStream {
	g.t.Helper()
	stream := g.sendListenRequest(filter)
	stream.requireNotification("notifications/subscriptions/acknowledged").requireField("params.notifications", filter)
	return stream
}

// readMessage returns the next JSON-RPC message. Its body is empty at the end of the stream.
func (s *eventStream) readMessage() apiResponse {
	s.t.Helper()
	require.Equal(s.t, http.StatusOK, s.status)
	for s.lines.Scan() {
		switch field, value, _ := strings.Cut(s.lines.Text(), ": "); {
		case field == "id":
			s.lastEventID = value
		case field == "data" && value != "":
			return apiResponse{apiclient.Response{Body: []byte(value)}, s.t}
		}
	}
	require.NoError(s.t, s.lines.Err())
	return apiResponse{t: s.t}
}

func (s *eventStream) requireNotification(method string) apiResponse {
	s.t.Helper()
	return s.readMessage().requireField("method", method)
}

func receiveWithTimeout[T any](t *testing.T, values <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-values:
	case <-time.After(testTimeout):
		require.FailNow(t, "no value was received within testTimeout")
	}
	return value
}

func TestListChangedReachesOnlyAffectedCallers(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, connectionPath := c.connectFakeMCPServer("notes", "get_note", "send_note")
	affected := c.createGateway(c.allowAllTools(), "")
	unaffected := c.createGatewayToken(affected, "")
	affectedStream, unaffectedStream := affected.openLegacyStream(""), unaffected.openLegacyStream("")
	subscription, promptSubscription := affected.openSubscription(`{"toolsListChanged":true}`), affected.openSubscription(`{"promptsListChanged":true}`)
	unaffectedSubscription := unaffected.openSubscription(`{"toolsListChanged":true}`)

	c.createPolicy("block", `"selectors": {"toolName": "send_note"}, "conditions": {"actor": {"tokenId": %q}}`, affected.tokenID)
	affectedStream.requireNotification(toolsChanged)
	subscription.requireNotification(toolsChanged).requireField(`params._meta.io\.modelcontextprotocol/subscriptionId`, "s1")
	assert.Equal(t, []string{"notes__get_note"}, affected.listToolNames())

	c.revokeGatewayToken(unaffected)
	assert.Empty(t, unaffectedStream.readMessage().String(), "the stream of a revoked token must end, with no notification for an unchanged list")
	unaffectedSubscription.readMessage().requireRPCError("gateway_token_revoked").requireField("id", "s1")
	assert.Equal(t, http.StatusUnauthorized, unaffected.openLegacyStream("").status)

	affectedStream.disconnect()
	mcpServer.sdk.RemoveTools("get_note")
	c.refreshCatalog(connectionPath)
	subscription.requireNotification(toolsChanged)
	resumedStream := affected.openLegacyStream(affectedStream.lastEventID)
	resumedStream.requireNotification(toolsChanged)

	c.patchGateway(affected, `"status": "disabled"`).requireOK()
	assert.Empty(t, resumedStream.readMessage().String())
	promptSubscription.readMessage().requireRPCError("gateway_disabled")
}

func TestListChangedNamesTheChangedList(t *testing.T) {
	c := newCompany(t)
	u, server := newMCPUpstream(t, "get_note")
	for _, name := range []string{"first", "second"} {
		server.AddPrompt(&mcp.Prompt{Name: name}, nil)
		server.AddResource(&mcp.Resource{Name: name, URI: "note:///" + name}, nil)
	}
	connectionPath := "/api/tool-connections/" + c.connectMCP("notes", u)
	g := c.createGateway(c.allowAllTools(), "")
	streams := []*eventStream{g.openLegacyStream(""), g.openSubscription(`{"toolsListChanged":true,"promptsListChanged":true,"resourcesListChanged":true}`)}
	for list, changeUpstream := range map[string]func(){
		"tools":     func() { server.RemoveTools("get_note") },
		"prompts":   func() { server.RemovePrompts("first") },
		"resources": func() { server.RemoveResources("note:///first") },
	} {
		changeUpstream()
		c.refreshCatalog(connectionPath)
		for _, stream := range streams {
			stream.requireNotification("notifications/" + list + "/list_changed")
		}
	}
}

func TestListChangedFollowsTimeWindowAndTokenExpiry(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	provider, owner := newSigningProvider(t), c.createUser("operator")
	c.trustIssuer(g, provider)
	provider.newSignedInClient(g, owner, "").listTools() // fetches the issuer's keys, and links the subject
	var sessionChanges []chan struct{}
	for _, revision := range mcpRevisions[:3] {
		changes := make(chan struct{}, 10)
		g.connectSDKClient(revision, &mcp.ClientOptions{ToolListChangedHandler: func(context.Context, *mcp.ToolListChangedRequest) { changes <- struct{}{} }})
		sessionChanges = append(sessionChanges, changes)
	}
	subscription := g.openSubscription(`{"toolsListChanged":true}`)

	const leeway = 30 * time.Second
	var boundary time.Time
	var signedInSubscription *eventStream
	lifetime := 2 * time.Second
	waitUntil(t, "a stream was opened before its token expired", func() bool {
		lifetime *= 2
		boundary = time.Now().Add(lifetime)
		signedIn := provider.newSignedInClient(g, owner, fmt.Sprintf(`"exp": %d`, boundary.Add(time.Second-leeway).Unix()))
		signedInSubscription = signedIn.sendListenRequest(`{"promptsListChanged":true}`)
		return signedInSubscription.status == http.StatusOK && signedInSubscription.readMessage().getField("method").Str == "notifications/subscriptions/acknowledged"
	})
	c.createPolicy("block", `"selectors": {"toolName": "echo"}, "conditions": {"timeWindow": {"startAt": %q}}`, boundary.UTC().Format(time.RFC3339))

	subscription.requireNotification(toolsChanged)
	assert.NotContains(t, g.listToolNames(), "notes__echo")
	for _, changes := range sessionChanges {
		receiveWithTimeout(t, changes)
	}
	signedInSubscription.readMessage().requireRPCError("gateway_token_expired")
}

func TestStreamsAndLogLevelsOnAnotherReplica(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	c := cluster.startNode(t, "serve").createCompany(t)
	replica := cluster.startNode(t, "serve", "--max-streams", "8", "--max-requests", "8")
	g, _ := c.setUpNotesGateway(600)
	onReplica := g
	onReplica.URL = replica.URL
	stream, subscription := onReplica.openLegacyStream(""), onReplica.openSubscription(`{"toolsListChanged":true}`)
	assert.Equal(t, http.StatusTooManyRequests, onReplica.openLegacyStream("").status)
	onReplica.callTool("notes__echo", `{}`).requireToolText(`{}`) // the two streams would exhaust the caller's share of --max-requests

	c.connectMCP("ci", newLoggingUpstream(t))
	stream.requireNotification(toolsChanged)
	subscription.requireNotification(toolsChanged)

	onReplica.withRequestHeader("Mcp-Session-Id", "mine").sendRPC("logging/setLevel", `"level": "error"`).requireOK()
	waitUntil(t, "the other replica relayed a log message", func() bool {
		return strings.Contains(g.withRequestHeader("Mcp-Session-Id", "mine").withRequestHeader("Accept", "text/event-stream").callTool("ci__build", `{}`).String(), "build failed")
	})

	pendingResponse := onReplica.postModernCallAsync(t.Context(), "notes__send_note", `{}`)
	request := c.waitForActionRequest()
	require.NoError(t, replica.Stop())
	assert.Empty(t, stream.readMessage().String())
	subscription.readMessage().requireField("id", "s1").requireField("result.resultType", "complete")
	(<-pendingResponse).requirePendingResult()
	c.approveAndWaitForSuccess(request)
}

// newLoggingUpstream serves the tool build, which logs at the levels info and error. The error has the request's X-Key header.
func newLoggingUpstream(t *testing.T) *fakeUpstream {
	u, server := newMCPUpstream(t)
	addTool(server, "build", "", func(ctx context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		if err := call.Session.Log(ctx, &mcp.LoggingMessageParams{Level: "info", Data: "build started"}); err != nil {
			return nil, err
		}
		return newTextResult("done"), call.Session.Log(ctx, &mcp.LoggingMessageParams{Level: "error", Data: "build failed: " + call.Extra.Header.Get("X-Key")})
	})
	return u
}

func TestLogMessagesReachOnlyTheRequestingCaller(t *testing.T) {
	c := newCompany(t)
	u := newLoggingUpstream(t)
	c.createConnection("ci", `"transport": "remote_http", "config": {"url": %q},
		"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-Key"}]`, u.URL, c.createSecret(u.key))
	g := c.createGateway(c.allowAllTools(), "").withRequestHeader("Mcp-Protocol-Version", "2025-11-25").withRequestHeader("Accept", "application/json, text/event-stream")
	session := g.withRequestHeader("Mcp-Session-Id", "mine")
	session.sendRPC("logging/setLevel", `"level": "loud"`).requireOK().requireRPCError("invalid_params")
	session.sendRPC("logging/setLevel", `"level": "warning"`).requireOK().requireField("result", "{}")
	events := session.callTool("ci__build", `{}`).String()
	assert.Contains(t, events, "build failed: [REDACTED]")
	assert.NotContains(t, events, "build started")

	for _, silentClient := range []mcpClient{g.withRequestHeader("Mcp-Session-Id", "other"), g.withStatelessRevision("{}")} {
		response := silentClient.callTool("ci__build", `{}`)
		assert.True(t, gjson.ValidBytes(response.Body), "a client without a log level must get plain JSON: %s", response)
	}
	stream := g.openEventStream(http.MethodPost, formatModernCall("ci__build", `{}`, `, "io.modelcontextprotocol/logLevel": "info"`),
		http.Header{"Mcp-Protocol-Version": {statelessRevision}, "Mcp-Method": {"tools/call"}, "Mcp-Name": {"ci__build"}})
	stream.requireNotification("notifications/message").requireField("params.data", "build started")
	stream.requireNotification("notifications/message").requireField("params.level", "error")
	stream.readMessage().requireToolText("done")
}

func TestUnknownMethodDoesNotEndLegacySession(t *testing.T) {
	c := newCompany(t)
	g := c.createGateway(c.allowAllTools(), "")
	session := g.withRequestHeader("Mcp-Protocol-Version", "2025-11-25").withRequestHeader("Mcp-Session-Id", "mine")
	for _, method := range []string{"unknown/method", "tasks/list", "subscriptions/listen", "server/discover"} {
		session.sendRPC(method, "").requireOK().requireField("error.code", "-32601")
	}
	session.post(g.path, `{"jsonrpc": "2.0", "method": "unknown/method"}`).requireStatus(http.StatusBadRequest)
	session.withStatelessRevision("{}").sendRPC("unknown/method", "").requireStatus(http.StatusNotFound)
	session.withStatelessRevision("{}").sendRPC("logging/setLevel", `"level": "info"`).requireStatus(http.StatusNotFound)

	session.get(g.path).requireStatus(http.StatusMethodNotAllowed)
	for _, header := range []http.Header{{}, {"Mcp-Protocol-Version": {statelessRevision}}} {
		assert.Equal(t, http.StatusMethodNotAllowed, g.openEventStream(http.MethodGet, "", header).status, header)
	}
}

// formatModernCall returns a tools/call request at statelessRevision. extraMeta is empty or starts with a comma.
func formatModernCall(tool, arguments, extraMeta string) string {
	return fmt.Sprintf(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": %q, "arguments": %s,
		"_meta": {"io.modelcontextprotocol/protocolVersion": %q, "io.modelcontextprotocol/clientCapabilities": {} %s}}}`, tool, arguments, statelessRevision, extraMeta)
}

func (g mcpClient) postModernCallAsync(ctx context.Context, tool, arguments string) <-chan apiResponse {
	return g.withStatelessRevision("{}").withRequestHeader("Mcp-Method", "tools/call").withRequestHeader("Mcp-Name", tool).postAsync(ctx, g.path, formatModernCall(tool, arguments, ""))
}

func TestDisconnectCancelsUnawaitedCallInModernRevision(t *testing.T) {
	c := newCompany(t)
	g, u := c.setUpNotesGateway(600)
	ledger := c.server.openLedger(t)
	waitForRequestCount := func(expected int) {
		waitUntil(t, fmt.Sprint(expected, " requests were waiting"), func() bool {
			var requestCount int
			require.NoError(t, ledger.QueryRow(t.Context(),
				`SELECT count(*) FROM waiting_mcp_requests JOIN invocations i ON i.id = invocation_id WHERE company_id = $1`, c.id).Scan(&requestCount))
			return requestCount == expected
		})
	}
	findInvocationID := func(condition string) (id string) {
		waitUntil(t, "an invocation matched "+condition, func() bool {
			return ledger.QueryRow(t.Context(), `SELECT id FROM invocations WHERE company_id = $1 AND `+condition, c.id).Scan(&id) == nil
		})
		return id
	}
	startCall := func(tool, arguments string, waitingCount int) (disconnect func()) {
		ctx, cancel := context.WithCancel(t.Context())
		g.postModernCallAsync(ctx, tool, arguments)
		waitForRequestCount(waitingCount + 1)
		return func() { cancel(); waitForRequestCount(waitingCount) }
	}

	disconnect := startCall("notes__send_note", `{}`, 0)
	request := c.waitForActionRequest()
	disconnect()
	findInvocationID("status = 'cancelled' AND result_returned_at IS NOT NULL")
	c.postDecision(c.admin, "approve", request).requireStatus(http.StatusConflict)
	assert.Empty(t, u.listToolCalls())

	ctx, disconnectFirst := context.WithCancel(t.Context())
	defer disconnectFirst()
	g.postModernCallAsync(ctx, "notes__send_note", `{}`) // identical to the cancelled call, and a new call
	waitForRequestCount(1)
	waitArguments := fmt.Sprintf(`{"invocationId": %q}`, findInvocationID("status = 'awaiting_approval'"))
	startCall("notes__send_note", `{}`, 1)()
	waitResponse := g.postModernCallAsync(t.Context(), "toolgate_wait", waitArguments)
	waitForRequestCount(2)
	disconnectFirst()
	waitForRequestCount(1)
	c.postDecision(c.admin, "approve", c.waitForActionRequest()).requireOK()
	(<-waitResponse).requireOK().requireToolText(`{}`)

	c.patchGateway(g, `"approvalWaitSeconds": 1`).requireOK()
	id, request := g.withStatelessRevision("{}").callTool("notes__send_note", `{"n":1}`).requirePendingResult()
	c.patchGateway(g, `"approvalWaitSeconds": 600`).requireOK()
	startCall("toolgate_wait", fmt.Sprintf(`{"invocationId": %q}`, id), 0)()
	c.approveAndWaitForSuccess(request)
	assert.Len(t, u.listToolCalls(), 2)
}
