package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

func TestResultFilterAppliesToWebhooksAndForwardedHeaders(t *testing.T) {
	c := newCompany(t)
	c.connectMCP("crm", newRawMCPUpstream(t, `{"name":"in_body"},{"name":"in_header"}`, func(w http.ResponseWriter, _ *http.Request, tool string) string {
		w.Header().Set("Cache-Control", "private")
		if tool == "in_header" {
			w.Header().Set("Etag", `"`+cardNumber+`"`)
			return `{"content":[{"type":"text","text":"done"}]}`
		}
		w.Header().Set("Etag", `"v1"`)
		return `{"content":[{"type":"text","text":"card ` + cardNumber + `"}]}`
	}))
	g, caller, receiver := c.createGateway(c.allowAllTools(), ""), c.createAgent(), newFakeUpstream(t, respondWithJSON(http.StatusNoContent, ``))
	c.admin.put("/api/agents/"+caller.id+"/webhook", `{"url": %q}`, receiver.URL+"/hook").requireOK()
	waitForPush := func(arguments string) (push gjson.Result) {
		id := caller.invoke("crm.in_body", arguments).requireAccepted("allow")
		waitUntil(t, "the result was pushed", func() bool {
			for _, request := range receiver.listRequests() {
				if strings.Contains(request.Body, id) {
					push = gjson.Parse(request.Body)
				}
			}
			return push.Exists()
		})
		assert.NotContains(t, push.Raw, cardNumber)
		return push
	}

	filterID := c.createCardFilter("mask", "")
	masked := waitForPush(`{"n": 1}`)
	assert.Equal(t, "card [REDACTED]", masked.Get("data.result.content.0.text").Str)
	assert.Contains(t, masked.Get("data.masked.notice").Str, maskingNotice)
	assert.Equal(t, `"[REDACTED]"`, g.callTool("crm__in_header", `{"n": 1}`).Header.Get("Etag"))
	assert.Equal(t, `"v1"`, g.callTool("crm__in_body", `{"n": 1}`).Header.Get("Etag"))

	c.admin.patch(c.toolsPath+"/policies/"+filterID, `{"config": {"action": "block", "detectors": ["card_number"]}}`).requireOK()
	assert.Equal(t, "result_withheld", waitForPush(`{"n": 2}`).Get("data.error.code").Str)
	assert.Empty(t, g.callTool("crm__in_header", `{"n": 2}`).requireToolText("done").Header.Get("Etag"))
	assert.Empty(t, g.callTool("crm__in_body", `{"n": 2}`).Header.Get("Etag"), "a withheld result has no headers")
}

func TestTypeScriptClientAcceptsMaskedResults(t *testing.T) {
	c := newCompany(t)
	const tools = `{"name":"customer","inputSchema":{"type":"object"},"outputSchema":{"type":"object","required":["card","email","ssn","address"],"additionalProperties":false,"properties":{
			"card":{"type":"integer","minimum":1},"email":{"type":"string","format":"email"},"ssn":{"type":"string","pattern":"^\\d{3}-\\d{2}-\\d{4}$"},
			"address":{"type":"object","required":["city"],"properties":{"city":{"type":"string"}}}}}},
		{"name":"pair","inputSchema":{"type":"object"},"outputSchema":{"type":"object","properties":{"ssn":{"type":"array","minItems":2}}}}`
	contents := map[string]string{"customer": `{"card":4242424242424242,"email":"a@example.com","ssn":"078-05-1120","address":{"city":"Berlin"}}`, "pair": `{"ssn":[1,2]}`}
	c.connectMCP("crm", newRawMCPUpstream(t, tools, func(_ http.ResponseWriter, _ *http.Request, tool string) string {
		return `{"content":[],"structuredContent":` + contents[tool] + `}`
	}))
	g := c.createGateway(c.allowAllTools(), "")
	c.createPolicy("result_filter", `"config": {"paths": ["ssn", "address"], "detectors": ["card_number", "email"]}`)

	for _, sdkVersion := range []string{"v1", "v2"} {
		script := newNodeCommand(t, "typescript_call.js", sdkVersion, g.URL+g.path, "crm__customer", "crm__pair")
		var stderr strings.Builder
		script.Env, script.Stderr = append(script.Env, "GATEWAY_TOKEN="+g.Key), &stderr
		output, err := script.Output()
		require.NoError(t, err, stderr.String())
		results := gjson.ParseBytes(output)
		assert.JSONEq(t, `{"card":1,"email":"redacted@redacted.invalid","ssn":"000-00-0000","address":{"city":"[REDACTED]"}}`, results.Get("0.structuredContent").Raw, results.Raw)
		assert.Contains(t, results.Get("0.content").Raw, maskingNotice)
		assert.True(t, results.Get("1.isError").Bool(), "no placeholder fits the schema")
		assert.Contains(t, results.Get("1.content").Raw, "The call ran and succeeded")
	}
}
