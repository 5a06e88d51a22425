package e2e

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	cardNumber    = "4242 4242 4242 4242"
	maskingNotice = "A policy masked values"
)

func (c *company) createCardFilter(action, extraFields string) string {
	c.t.Helper()
	return c.createPolicy("result_filter", `"config": {"action": %q, "detectors": ["card_number"]} %s`, action, extraFields)
}

func TestResultFilterMasksToolResults(t *testing.T) {
	c := newCompany(t)
	const (
		customer = `{"id":4611686018427387907,"card":4242424242424242,"ssn":"078-05-1120","total":1.50}`
		clean    = `{"content":[{"type":"text","text":"<a> \u00e9 1799294000006"}],"structuredContent":{"z":1e400,"a":1.50}}`
	)
	apiKey := "sk_live_" + strings.Repeat("a1", 12)
	encodeBase64 := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	results := map[string]string{
		"clean": clean,
		"get": fmt.Sprintf(`{"content":[{"type":"text","text":%q},{"type":"text","text":"key %s"},{"type":"resource","resource":{"uri":"a://b","blob":%q}}],"structuredContent":%s}`,
			customer, apiKey, encodeBase64("card,"+cardNumber), customer),
		"fail": `{"isError":true,"content":[{"type":"text","text":"declined ` + cardNumber + `"}]}`,
		"pair": `{"content":[],"structuredContent":{"ssn":[1,2]}}`,
	}
	u := newRawMCPUpstream(t, `{"name":"clean"},{"name":"fail"},{"name":"pair","outputSchema":{"type":"object","properties":{"ssn":{"type":"array","minItems":2}}}},`+
		`{"name":"get","outputSchema":{"type":"object","properties":{"card":{"type":"integer"},"ssn":{"type":"string","pattern":"^\\d{3}-\\d{2}-\\d{4}$"}}}}`,
		func(_ http.ResponseWriter, _ *http.Request, tool string) string { return results[tool] })
	connectionID := c.connectMCP("crm", u)
	g, caller := c.createGateway(c.allowAllTools(), ""), c.createAgent()
	c.createPolicy("allow", `"priority": 1`)
	filterID := c.createPolicy("result_filter", `"priority": 900, "config": {"paths": ["ssn"], "detectors": ["card_number", "secret"]}`)

	assert.Equal(t, clean, g.callTool("crm__clean", `{}`).getField("result").Raw)
	for _, client := range []mcpClient{g, g.withStatelessRevision("{}")} {
		result := client.callTool("crm__get", `{}`).
			requireToolText(`{"id":4611686018427387907,"card":"[REDACTED]","ssn":"[REDACTED]","total":1.50}`).
			requireField("result.content.1.text", "key [REDACTED]").requireField("result.content.2.resource.blob", encodeBase64("card,[REDACTED]")).
			requireField("result.structuredContent", `{"id":4611686018427387907,"card":0,"ssn":"000-00-0000","total":1.50}`)
		assert.JSONEq(t, `{"card_number":3,"path":2,"secret":1}`, result.getField("result._meta.toolgate/masked.counts").Raw)
		assert.Contains(t, result.getField("result.content.3.text").Str, maskingNotice)
	}
	assert.Contains(t, g.callTool("crm__fail", `{}`).requireField("result.content.0.text", "declined [REDACTED]").String(), maskingNotice)
	assert.Contains(t, g.callTool("crm__pair", `{}`).requireField("result.isError", "true").requireNoField("result.structuredContent").String(), "The call ran and succeeded")

	dryRun := c.dryRun(caller, "crm.get", `{}`, "").requireField("decision.resultFilterIds.0", filterID)
	assert.Contains(t, dryRun.getField(`trace.#(id=="`+filterID+`").reason`).Str, "It masks these in the result: card_number, secret, the path ssn")

	c.createPolicy("require_approval", `"priority": 0, "selectors": {"toolName": "get"}`)
	approvedID, requestID := caller.invoke("crm.get", `{}`).requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()
	failedID := caller.invoke("crm.fail", `{}`).requireAccepted("allow")
	for name, output := range map[string]string{
		"approved call": caller.waitForResult(approvedID).requireField("status", "succeeded").requireField("masked.policyIds.0", filterID).String(),
		"failed call":   caller.waitForResult(failedID).requireField("error.message", "The tool reported an error: declined [REDACTED]").String(),
		"session":       c.openSession(caller, `{}`).callTool("crm.fail", `{"n": 1}`).requireField("masked.counts.card_number", "2").requireString("result.content"),
		"test call":     c.admin.post("/api/tool-connections/"+connectionID+"/test-calls", `{"agentId": %q, "toolName": "fail", "parameters": {}}`, caller.id).requireOK().String(),
	} {
		assert.Contains(t, output, maskingNotice, name)
		assert.NotRegexp(t, `4242 ?4242 ?4242|078-05-1120|`+apiKey, output, name)
	}
	audit := c.queryAudit(c.admin, "invocationId="+approvedID).requireOK().
		requireField(`events.#(action=="tool_gateway.call_completed").details.resultFilters.matches.0.counts.card_number`, "3")
	page := c.getPage("/invocations/" + approvedID)
	assert.Contains(t, page, "card_number: 3, path: 2, secret: 1")
	assert.NotRegexp(t, `4242 ?4242 ?4242|078-05-1120|`+apiKey, audit.String()+page)
	assert.Contains(t, c.exportManifest(), "result_filter")
	c.newCLI().run(6, "call", "crm.fail", "n:=2", "--agent", caller.id).requireOutput("declined [REDACTED]", maskingNotice)
}

func TestResultFilterWithholdsHTTPResponses(t *testing.T) {
	c := newCompany(t)
	caller, u := c.setUpWiki(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", "/cards/4242424242424242")
		status := map[string]int{"/api/ok": http.StatusOK, "/api/rejected": http.StatusBadRequest, "/api/unknown": http.StatusBadGateway}[r.URL.Path]
		respondWithJSON(status, `{"status":"open","card":"`+cardNumber+`"}`)(w, r)
	})
	callPath := func(path string) apiResponse {
		return caller.waitForResult(caller.invoke("wiki.read", fmt.Sprintf(`{"method": "GET", "url": %q}`, u.URL+"/api/"+path)).requireAccepted("allow"))
	}
	blockID := c.createCardFilter("block", `, "shadow": true`)
	callPath("ok").requireField("result.body.card", cardNumber).requireNoField("masked")
	c.admin.get(c.toolsPath + "/policies/" + blockID + "/shadow").requireOK().requireShadowOutcomes(`[["allow","withhold",1]]`)

	c.createPolicy("result_filter", `"config": {"paths": ["status", "card"], "detectors": ["card_number"]}`)
	callPath("ok").requireField("result.status", "200").requireField("result.body", `{"status":"[REDACTED]","card":"[REDACTED]"}`).
		requireField("result.headers.location", "/cards/[REDACTED]").requireField("masked.policyIds.#", "1")
	callPath("rejected").requireField("error.code", "upstream_status").requireField("error.details.body.card", "[REDACTED]")
	callPath("unknown").requireField("error.code", "outcome_unknown").requireField("error.details.answer.body.card", "[REDACTED]")

	c.admin.patch(c.toolsPath+"/policies/"+blockID, `{"shadow": false}`).requireOK()
	withheld := callPath("ok").requireField("status", "failed").requireField("error.code", "result_withheld").requireField("error.retryable", "false").requireNoField("result")
	assert.Regexp(t, `^The call ran and succeeded.*repeat its effect`, withheld.getField("error.message").Str)
	assert.Contains(t, callPath("rejected").requireField("error.code", "result_withheld").requireNoField("error.details").String(), "The call ran and failed")
	callPath("unknown").requireField("error.code", "outcome_unknown").requireNoField("error.details.answer")

	g := c.createGateway(c.admin.createResource(c.toolsPath+"/profiles", `{"profileKey": "mcp", "name": "MCP", "defaultAction": "allow"}`), "").withStatelessRevision("{}")
	assert.Contains(t, g.callTool("wiki__read", fmt.Sprintf(`{"method": "GET", "url": %q}`, u.URL+"/api/ok")).requireErrorResult("result_withheld"), "Do not retry automatically")

	for _, config := range []string{`{}`, `{"detectors": ["phone"]}`, `{"patterns": ["("]}`, `{"paths": ["a"], "mode": "mask"}`} {
		rejected := c.admin.post(c.toolsPath+"/policies", `{"name": "invalid", "policyType": "result_filter", "config": %s}`, config)
		assert.Equal(t, http.StatusBadRequest, rejected.Status, rejected.String())
	}
}

func TestResultFilterMasksResourcesPromptsAndMessages(t *testing.T) {
	c := newCompany(t)
	server := newShopServer("shop", "")
	addRefundPrompt(server, cardNumber, "Refunds an order")
	server.AddResource(&mcp.Resource{URI: "docs://card", Name: "card"}, func(context.Context, *mcp.ReadResourceRequest) (*mcp.ReadResourceResult, error) {
		return &mcp.ReadResourceResult{Contents: []*mcp.ResourceContents{{URI: "docs://card", Text: "card " + cardNumber}}}, nil
	})
	release := make(chan struct{})
	addTool(server, "build", "", func(ctx context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		err := call.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: call.Params.GetProgressToken(), Progress: 1, Message: "charging " + cardNumber})
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return newTextResult("built"), err
	})
	addTool(server, "confirm", "", func(_ context.Context, call *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		response, isAnswered := call.Params.InputResponses["name"]
		if !isAnswered {
			return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"name": newNameRequest("Charge " + cardNumber + "?")}}, nil
		}
		return newTextResult(describeElicitResult(response)), nil
	})
	c.connectMCP("shop", newReplaceableUpstream(t, server, false).fakeUpstream)
	g := c.createGateway(c.allowAllTools(), "")
	c.connectMCP("ci", newLoggingUpstream(t))
	filterID := c.createCardFilter("mask", "")
	c.admin.post(c.toolsPath+"/configuration/apply", `{"yaml": %q}`,
		"version: 1\npolicies:\n  - {name: Logs, policyType: result_filter, selectors: {connection: ci}, config: {patterns: [start.d]}}\n").requireOK()

	stream := g.openEventStream(http.MethodPost, formatModernCall("ci__build", `{}`, `, "io.modelcontextprotocol/logLevel": "info"`),
		http.Header{"Mcp-Protocol-Version": {statelessRevision}, "Mcp-Method": {"tools/call"}, "Mcp-Name": {"ci__build"}})
	stream.requireNotification("notifications/message").requireField("params.data", "build [REDACTED]")

	resource := g.readResource("toolgate://shop/docs://card").requireField("result.contents.0.text", "card [REDACTED]")
	assert.Contains(t, resource.getField("result.contents.1.text").Str, maskingNotice)
	prompt := g.getPrompt("shop__refund", `{"order": "7"}`).requireField("result.messages.0.content.text", "[REDACTED] refund 7")
	assert.Contains(t, prompt.getField("result.messages.2.content.text").Str, maskingNotice)
	assert.Equal(t, []string{"shop refund [REDACTED]"}, g.completeArgument(`{"type": "ref/prompt", "name": "shop__refund"}`, cardNumber))

	messages := make(chan string, 2)
	options := newElicitationOptions(func(ctx context.Context, request *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
		messages <- request.Params.Message
		return acceptElicitation(ctx, request)
	})
	options.ProgressNotificationHandler = func(_ context.Context, request *mcp.ProgressNotificationClientRequest) {
		messages <- request.Params.Message
		close(release)
	}
	session := g.connectSDKClient("2025-11-25", options)
	_, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "shop__build", Meta: mcp.Meta{"progressToken": "p"}})
	require.NoError(t, err)
	require.Equal(t, "acceptmap[name:Charge [REDACTED]?]", callForText(t, session, "shop__confirm"))
	assert.Equal(t, []string{"charging [REDACTED]", "Charge [REDACTED]?"}, []string{<-messages, <-messages})

	c.admin.patch(c.toolsPath+"/policies/"+filterID, `{"config": {"action": "block", "detectors": ["card_number"]}}`).requireOK()
	g.readResource("toolgate://shop/docs://card").requireRPCError("result_withheld")
	assert.NotContains(t, callForText(t, session, "shop__confirm"), "accept")
	assert.Empty(t, messages)
}

func TestResultFilterMasksTaskResults(t *testing.T) {
	c := newCompany(t)
	c.allowAllTools()
	caller := c.createAgent()
	server, _ := c.connectTaskServer("jobs", true)
	deletedFilterID := c.createCardFilter("mask", "")
	id := caller.invoke("jobs.run", `{"status": "working", "text": "`+cardNumber+` a@example.com"}`).requireAccepted("allow")
	server.waitForPoll(t, 0)

	c.admin.delete(c.toolsPath + "/policies/" + deletedFilterID).requireOK()
	c.createPolicy("result_filter", `"config": {"detectors": ["email"]}`)
	pollCount := server.listTasks()[0].pollCount
	waitUntil(t, "a poll started after the change", func() bool { return server.listTasks()[0].pollCount > pollCount+1 })
	server.setStatus(0, "completed")
	caller.waitForResult(id).requireField("result.content.0.text", "[REDACTED] [REDACTED]").requireField("masked.policyIds.#", "2")
}
