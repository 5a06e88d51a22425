package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/cli/apiclient"
)

const (
	elicitationCapabilities = `{"elicitation": {"form": {}, "url": {}}}`
	nameResponse            = `{"action": "accept", "content": {"name": "Ada"}}`
)

func newNameRequest(message string) *mcp.ElicitParams {
	return &mcp.ElicitParams{Message: message, RequestedSchema: json.RawMessage(`{"type":"object","properties":{"name":{"type":"string"}}}`)}
}

func newURLRequest() *mcp.ElicitParams {
	return &mcp.ElicitParams{Mode: "url", Message: "Sign in", URL: "https://example.com/sign-in", ElicitationID: "sign-in"}
}

func describeElicitResult(response mcp.InputResponse) string {
	result := response.(*mcp.ElicitResult)
	return fmt.Sprint(result.Action, result.Content)
}

// elicitingUpstream is an SDK server whose tools request input. For a legacy session, the SDK converts input_required to elicitation/create.
type elicitingUpstream struct {
	*fakeUpstream
	server      *mcp.Server
	effectCount atomic.Int32
}

// newElicitingUpstream serves transport, which is modern, legacy or sse.
func newElicitingUpstream(t *testing.T, transport string) *elicitingUpstream {
	u := &elicitingUpstream{server: mcp.NewServer(&mcp.Implementation{Name: "upstream", Version: "1"}, nil)}
	addTool(u.server, "greet", "", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		response, found := call.Params.InputResponses["name"]
		if !found {
			return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"name": newNameRequest("Name? " + u.key)}, RequestState: "upstream-state"}, nil
		}
		u.effectCount.Add(1)
		return newTextResult(call.Params.RequestState + " " + describeElicitResult(response)), nil
	})
	addTool(u.server, "register", "", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		switch responses, state := call.Params.InputResponses, call.Params.RequestState; state {
		case "":
			return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"a": newNameRequest("first"), "b": newNameRequest("second")}, RequestState: "names"}, nil
		case "names":
			return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"url": newURLRequest()}, RequestState: describeElicitResult(responses["a"]) + " " + describeElicitResult(responses["b"])}, nil
		default:
			u.effectCount.Add(1)
			return newTextResult(state + " " + describeElicitResult(responses["url"])), nil
		}
	})
	addTool(u.server, "sample", "", func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"text": &mcp.CreateMessageParams{MaxTokens: 1, Messages: []*mcp.SamplingMessage{}}}}, nil
	})
	getServer := func(*http.Request) *mcp.Server { return u.server }
	var handler http.Handler = mcp.NewStreamableHTTPHandler(getServer, &mcp.StreamableHTTPOptions{Stateless: transport == "modern"})
	if transport == "sse" {
		handler = mcp.NewSSEHandler(getServer, nil)
	}
	u.fakeUpstream = newFakeUpstream(t, handler.ServeHTTP)
	return u
}

// acceptElicitation fills in a form with its message, and accepts a URL.
func acceptElicitation(_ context.Context, request *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
	if request.Params.Mode == "url" {
		return &mcp.ElicitResult{Action: "accept"}, nil
	}
	return &mcp.ElicitResult{Action: "accept", Content: map[string]any{"name": request.Params.Message}}, nil
}

func newElicitationOptions(handler func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error)) *mcp.ClientOptions {
	return &mcp.ClientOptions{ElicitationHandler: handler, Capabilities: &mcp.ClientCapabilities{
		Elicitation: &mcp.ElicitationCapabilities{Form: &mcp.FormElicitationCapabilities{}, URL: &mcp.URLElicitationCapabilities{}},
	}}
}

// callForText returns the first text block of the tool's result, or the error of the call.
func callForText(t *testing.T, session *mcp.ClientSession, tool string) string {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: tool})
	if err != nil {
		return err.Error()
	}
	return result.Content[0].(*mcp.TextContent).Text
}

const registerResult = "acceptmap[name:first] acceptmap[name:second] acceptmap[]"

func TestElicitationReachesGoClientAcrossRevisions(t *testing.T) {
	t.Parallel()
	for _, transport := range []string{"modern", "legacy", "sse"} {
		t.Run(transport, func(t *testing.T) {
			c, u := newCompany(t), newElicitingUpstream(t, transport)
			c.connectMCP("crm", u.fakeUpstream)
			g := c.createGateway(c.allowAllTools(), "")
			for _, revision := range mcpRevisions {
				session := g.connectSDKClient(revision, newElicitationOptions(acceptElicitation))
				assert.Equal(t, registerResult, callForText(t, session, "crm__register"), revision)
				assert.Contains(t, callForText(t, session, "crm__sample"), "sampling", revision)
				assert.Contains(t, callForText(t, g.connectSDKClient(revision, nil), "crm__greet"), "does not support elicitation", revision)
			}
			assert.EqualValues(t, len(mcpRevisions), u.effectCount.Load())
			requestsPerClient := map[string]int{"modern": 3 + 1 + 1, "legacy": 3, "sse": 3}[transport]
			assert.Len(t, u.listToolCalls(), requestsPerClient*len(mcpRevisions))

			formOnly := g.connectSDKClient("2025-11-25", &mcp.ClientOptions{ElicitationHandler: acceptElicitation,
				Capabilities: &mcp.ClientCapabilities{Elicitation: &mcp.ElicitationCapabilities{}}})
			assert.Regexp(t, `elicitation mode|"url" elicitation`, callForText(t, formOnly, "crm__register"))
			restAgent := c.createAgent()
			restAgent.waitForResult(restAgent.invoke("crm.greet", `{}`).requireAccepted("allow")).requireField("status", "failed")
		})
	}
}

func (g mcpClient) retryWithInput(tool, arguments, state, responses string) apiResponse {
	g.t.Helper()
	return g.sendRPC("tools/call", fmt.Sprintf(`"name": %q, "arguments": %s, "requestState": %q, "inputResponses": %s`, tool, arguments, state, responses)).requireOK()
}

func TestRequestStateIsSingleUseAndBoundToCallerAndArguments(t *testing.T) {
	c, u := newCompany(t), newElicitingUpstream(t, "modern")
	c.createConnection("crm", `"transport": "remote_http", "config": {"url": %q},
		"credentialRefs": [{"name": "key", "secretId": %q, "placement": "header", "key": "X-Key"}]`, u.URL, c.createSecret(u.key))
	g := c.createGateway(c.allowAllTools(), "").withStatelessRevision(elicitationCapabilities)
	const arguments, responses = `{"id": 1}`, `{"name": ` + nameResponse + `}`

	inputRequired := g.callTool("crm__greet", arguments).requireField("result.resultType", "input_required").requireField("result.inputRequests.name.method", "elicitation/create")
	assert.NotContains(t, inputRequired.String(), "upstream-state")
	assert.NotContains(t, inputRequired.String(), u.key)
	state := inputRequired.requireString("result.requestState")
	invocationID, _, _ := strings.Cut(state, ".")
	ledger := c.server.openLedger(t)
	queryInvocation := func(expression string) (value string) {
		require.NoError(t, ledger.QueryRow(t.Context(), `SELECT `+expression+` FROM invocations WHERE id = $1`, invocationID).Scan(&value))
		return value
	}

	for description, response := range map[string]apiResponse{
		"altered state":   g.retryWithInput("crm__greet", arguments, state+"0", responses),
		"other arguments": g.retryWithInput("crm__greet", `{"id": 2}`, state, responses),
		"other tool":      g.retryWithInput("crm__register", arguments, state, responses),
		"other caller":    c.createGatewayToken(g, "").withStatelessRevision(elicitationCapabilities).retryWithInput("crm__greet", arguments, state, responses),
	} {
		assert.Equal(t, `[-32602,"invalid_request_state"]`, response.getField("[error.code,error.data.reasonCode]").Raw, description)
	}
	g.retryWithInput("crm__greet", arguments, state, `{"name": {"action": "maybe"}}`).requireRPCError("invalid_input_response")
	assert.Equal(t, "true", queryInvocation(`(sealed_input_request IS NOT NULL AND position('Name?' IN sealed_input_request) = 0)::text`))
	assert.Contains(t, g.withStatelessRevision(`{}`).callTool("crm__greet", arguments).String(), "waiting for a user's input")

	// A retry without the response consumes its state, and gets the request again.
	nextState := g.retryWithInput("crm__greet", arguments, state, `{}`).requireField("result.resultType", "input_required").requireString("result.requestState")
	g.retryWithInput("crm__greet", arguments, state, responses).requireRPCError("invalid_request_state")
	assert.Len(t, u.listToolCalls(), 1)

	g.retryWithInput("crm__greet", arguments, nextState, responses).requireToolText("upstream-state acceptmap[name:Ada]")
	g.retryWithInput("crm__greet", arguments, nextState, responses).requireRPCError("invalid_request_state")
	assert.Len(t, u.listToolCalls(), 2)
	assert.EqualValues(t, 1, u.effectCount.Load())

	assert.Equal(t, strings.Fields("call_allowed input_requested input_answered input_requested input_answered call_completed"),
		strings.Fields(strings.ReplaceAll(strings.Join(c.listAuditActions(invocationID), " "), "tool_gateway.", "")))
	events := c.queryAudit(c.admin, "invocationId="+invocationID)
	assert.JSONEq(t, `{"round": 2, "actions": ["accept"]}`, events.getField("events.1.details.input").Raw)
	assert.NotContains(t, events.String(), "Name?")
	assert.Equal(t, "true", queryInvocation(`(sealed_input_request IS NULL AND sealed_input_response IS NULL)::text`))

	g.sendRPC("tools/call", `"name": "crm__greet", "inputResponses": `+responses).requireToolText("upstream-state acceptmap[name:Ada]")
}

func TestApprovedCallRequestsInputThroughTaskAndWaitTool(t *testing.T) {
	c, u := newCompany(t), newElicitingUpstream(t, "legacy")
	c.connectMCP("crm", u.fakeUpstream)
	c.createApprovalPolicy("greet")
	g := c.createGateway(c.allowAllTools(), `, "approvalWaitSeconds": 0`)

	taskClient := g.withStatelessRevision(`{"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}`)
	task := taskClient.callTool("crm__greet", `{}`)
	taskParams := fmt.Sprintf(`"taskId": %q`, task.requireString("result.taskId"))
	waitForStatus := func(status string) {
		waitUntil(t, "the task is "+status, func() bool {
			task = taskClient.sendRPC("tasks/get", taskParams)
			return task.getField("result.status").String() == status
		})
	}
	c.postDecision(c.admin, "approve", task.requireString("result._meta.toolgate/pending.actionRequestId")).requireOK()
	waitForStatus("input_required")
	taskClient.sendRPC("tasks/update", fmt.Sprintf(`%s, "inputResponses": {%q: %s}`, taskParams, task.requireString("result.inputRequests|@keys|0"), nameResponse)).requireNoField("error")
	waitForStatus("completed")
	task.requireField("result.result.content.0.text", "upstream-state acceptmap[name:Ada]")

	for _, revision := range []string{"2025-11-25", statelessRevision} {
		session := g.connectSDKClient(revision, newElicitationOptions(acceptElicitation))
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "crm__greet", Arguments: map[string]string{"revision": revision}})
		require.NoError(t, err)
		pending := result.Meta["toolgate/pending"].(map[string]any)
		c.postDecision(c.admin, "approve", pending["actionRequestId"].(string)).requireOK()
		waitUntil(t, "the wait tool returned the result", func() bool {
			result, err = session.CallTool(t.Context(), &mcp.CallToolParams{Name: "toolgate_wait", Arguments: map[string]any{"invocationId": pending["invocationId"]}})
			return err != nil || result.Meta["toolgate/pending"] == nil
		})
		require.NoError(t, err)
		assert.Contains(t, result.Content[0].(*mcp.TextContent).Text, "accept", revision)
	}
	assert.Len(t, u.listToolCalls(), 3)
}

// withElicitationSession returns a client at revision 2025-11-25 that has declared both elicitation modes.
func (g mcpClient) withElicitationSession() mcpClient {
	g.t.Helper()
	initialized := g.sendRPC("initialize", `"protocolVersion": "2025-11-25", "clientInfo": {"name": "test", "version": "1"}, "capabilities": `+elicitationCapabilities).requireOK()
	return g.withRequestHeader("Mcp-Session-Id", initialized.Header.Get("Mcp-Session-Id")).withRequestHeader("Mcp-Protocol-Version", "2025-11-25").
		withRequestHeader("Accept", "application/json, text/event-stream")
}

// openCallStream sends tools/call with the ID 1, and returns functions that read the response's next message and close the connection.
func (g mcpClient) openCallStream(tool string) (readMessage func() apiResponse, disconnect func()) {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.t.Context(), time.Minute)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, g.URL+g.path,
		strings.NewReader(fmt.Sprintf(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": %q}}`, tool)))
	require.NoError(g.t, err)
	request.Header = g.Header.Clone()
	response, err := bearerTransport(g.Key).RoundTrip(request)
	require.NoError(g.t, err)
	disconnect = func() { cancel(); _ = response.Body.Close() }
	g.t.Cleanup(disconnect)
	lines := bufio.NewScanner(response.Body)
	return func() apiResponse {
		for lines.Scan() {
			if data := strings.TrimPrefix(lines.Text(), "data: "); strings.HasPrefix(data, "{") {
				return apiResponse{apiclient.Response{Body: []byte(data)}, g.t}
			}
		}
		g.t.Fatal("the stream ended: ", lines.Err())
		return apiResponse{}
	}, disconnect
}

func (g mcpClient) postResponse(request apiResponse, member string) apiResponse {
	g.t.Helper()
	return g.post(g.path, `{"jsonrpc": "2.0", "id": %s, %s}`, request.getField("id").Raw, member)
}

func TestLegacyElicitationIsCancelledWithoutResponse(t *testing.T) {
	c, u := newCompany(t), newElicitingUpstream(t, "legacy")
	outcomes, cancelFuncs := make(chan string, 10), make(chan context.CancelFunc, 10)
	addTool(u.server, "confirm", "", func(ctx context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		cancelFuncs <- cancel
		outcome := ""
		if result, err := call.Session.Elicit(ctx, newNameRequest("Name?")); err != nil {
			outcome = err.Error()
		} else {
			outcome = result.Action
		}
		outcomes <- outcome
		return newTextResult(outcome), nil
	})
	c.connectMCP("crm", u.fakeUpstream)
	gateway := c.createGateway(c.allowAllTools(), "")
	startCall := func() (g mcpClient, request apiResponse, readMessage func() apiResponse, disconnect, withdrawRequest func()) {
		g = c.createGatewayToken(gateway, "").withElicitationSession()
		readMessage, disconnect = g.openCallStream("crm__confirm")
		return g, readMessage().requireField("method", "elicitation/create"), readMessage, disconnect, <-cancelFuncs
	}

	g, request, readMessage, _, _ := startCall()
	gateway.postResponse(request, `"result": `+nameResponse).requireStatus(http.StatusBadRequest).requireRPCError("invalid_request_state")
	g.postResponse(request, `"error": {"code": -32603, "message": "no display"}`).requireStatus(http.StatusAccepted)
	g.postResponse(request, `"result": `+nameResponse).requireStatus(http.StatusAccepted)
	assert.Contains(t, readMessage().requireString("result.content.0.text"), "no display")
	<-outcomes

	_, _, _, disconnect, _ := startCall()
	disconnect()
	assert.Equal(t, "cancel", <-outcomes)

	g, _, _, _, _ = startCall()
	g.post(g.path, `{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}`).requireStatus(http.StatusAccepted)
	assert.Equal(t, "cancel", <-outcomes)

	_, request, readMessage, _, withdrawRequest := startCall()
	withdrawRequest()
	readMessage().requireField("method", "notifications/cancelled").requireField("params.requestId", request.requireString("id"))
	readMessage().requireField("id", "1")
}

func TestSharedSessionRelaysOnlyAttributableElicitation(t *testing.T) {
	c, u := newCompany(t), newElicitingUpstream(t, "legacy")
	addTool(u.server, "confirm", "", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		result, err := call.Session.Elicit(t.Context(), newNameRequest("Name?")) // without the call's context, the SDK uses the standalone stream
		if err != nil {
			return nil, err
		}
		return newTextResult(describeElicitResult(result)), nil
	})
	c.createConnection("crm", `"transport": "remote_http", "config": {"url": %q, "sessionScope": "shared"}`, u.URL)
	gateway := c.createGateway(c.allowAllTools(), "")
	first, second := gateway.withElicitationSession(), c.createGatewayToken(gateway, "")

	readMessage, _ := first.openCallStream("crm__confirm")
	request := readMessage().requireField("method", "elicitation/create")
	secondSession := second.connectSDKClient("2025-11-25", newElicitationOptions(acceptElicitation))
	assert.Contains(t, callForText(t, secondSession, "crm__confirm"), "its caller is unknown")
	assert.Equal(t, registerResult, callForText(t, secondSession, "crm__register"), "a request on the call's own stream is unambiguous")
	first.postResponse(request, `"result": `+nameResponse).requireStatus(http.StatusAccepted)
	readMessage().requireToolText("acceptmap[name:Ada]")
}

func TestElicitationWorksAcrossReplicas(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	replicas := []*server{cluster.startNode(t, "serve"), cluster.startNode(t, "serve")}
	c := replicas[0].createCompany(t)
	modern, legacy := newElicitingUpstream(t, "modern"), newElicitingUpstream(t, "legacy")
	sessions := make(chan *mcp.ServerSession, 1)
	addTool(legacy.server, "sign_in", "", func(ctx context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		if _, err := call.Session.Elicit(ctx, newURLRequest()); err != nil {
			return nil, err
		}
		return newTextResult("signed in"), call.Session.NotifyElicitationComplete(ctx, &mcp.ElicitationCompleteParams{ElicitationID: "sign-in"})
	})
	addTool(legacy.server, "require_sign_in", "", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		sessions <- call.Session
		return nil, mcp.URLElicitationRequiredError([]*mcp.ElicitParams{newURLRequest()})
	})
	c.connectMCP("modern", modern.fakeUpstream)
	c.connectMCP("legacy", legacy.fakeUpstream)
	g := c.createGateway(c.allowAllTools(), "")
	var requestCount atomic.Int32
	proxy := &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		target, _ := url.Parse(replicas[requestCount.Add(1)%2].URL)
		r.SetURL(target)
	}}
	g.URL = newFakeUpstream(t, proxy.ServeHTTP).URL

	completedIDs := make(chan string, 10)
	options := newElicitationOptions(acceptElicitation)
	options.ElicitationCompleteHandler = func(_ context.Context, n *mcp.ElicitationCompleteNotificationRequest) {
		completedIDs <- n.Params.ElicitationID
	}
	var session *mcp.ClientSession
	for _, revision := range []string{statelessRevision, "2025-11-25"} {
		session = g.connectSDKClient(revision, options)
		assert.Equal(t, registerResult, callForText(t, session, "modern__register"), revision)
		assert.Equal(t, registerResult, callForText(t, session, "legacy__register"), revision)
	}
	assert.Len(t, modern.listToolCalls(), 6)
	assert.Len(t, legacy.listToolCalls(), 2)

	assert.Equal(t, "signed in", callForText(t, session, "legacy__sign_in"))
	waitUntil(t, "the completion arrived on the call's stream", func() bool { return len(completedIDs) == 1 })
	for expectedCount := 2; expectedCount <= 3; expectedCount++ { // one call on each replica
		assert.Contains(t, callForText(t, session, "legacy__require_sign_in"), "URL elicitation required")
		require.NoError(t, (<-sessions).NotifyElicitationComplete(t.Context(), &mcp.ElicitationCompleteParams{ElicitationID: "sign-in"}))
		waitUntil(t, "the completion arrived on the standalone stream", func() bool { return len(completedIDs) == expectedCount })
	}
	assert.Equal(t, "sign-in", <-completedIDs)
}
