package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
)

func TestCallProducesExactlyOneResult(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct {
		upstream                 http.HandlerFunc
		policyType, policyFields string
		decision, status         string
		code                     string
		sendCount                int
		audit                    []string
	}{
		"succeeded": {decision: "allow", status: "succeeded", sendCount: 1, audit: []string{"call_allowed", "call_completed"}},
		"failed": {upstream: respondWithJSON(500, `{"why":"disk full"}`), decision: "allow", status: "failed", code: "upstream_status", sendCount: 1,
			audit: []string{"call_allowed", "call_failed"}},
		"denied": {policyType: "block", decision: "deny", status: "denied", code: "deny_policy_block", audit: []string{"call_denied"}},
		"expired": {policyType: "require_approval", policyFields: `, "config": {"expiresInSeconds": 1}`, decision: "require_approval", status: "expired",
			code: "action_expired", audit: []string{"approval_requested", "approval_expired"}},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCompany(t)
			agent, wiki := c.setUpWiki(testCase.upstream)
			if testCase.policyType != "" {
				c.createPolicy(testCase.policyType, `"selectors": {"toolName": "wiki.read"}%s`, testCase.policyFields)
			}
			deliveryID := c.sendMessage("direct", agent, c.createUser("operator"))

			id := agent.invokeInReply(deliveryID, "wiki.read", wiki.formatRead()).requireAccepted(testCase.decision)
			assert.Regexp(t, `^inv_[0-9A-Z]{26}$`, id)
			result := agent.waitForSingleResult(id).requireField("invocation_id", id).requireField("requested_scope", "wiki.read").
				requireField("status", testCase.status)
			if testCase.code == "" {
				result.requireField("@keys", `["invocation_id","requested_scope","status","result"]`).requireField("result.status", "200").
					requireField("result.body.title", "Page 42")
			} else {
				result.requireField("@keys", `["invocation_id","requested_scope","status","error"]`).requireField("error.code", testCase.code).
					requireField("error.retryable", "false")
			}

			require.Len(t, wiki.listRequests(), testCase.sendCount)
			for _, request := range wiki.listRequests() {
				assert.Equal(t, wiki.key, request.Header.Get("X-API-Key"))
				assert.NotContains(t, fmt.Sprint(request.Header), agent.Key)
			}
			assert.Equal(t, "tool_gateway."+strings.Join(testCase.audit, " tool_gateway."), strings.Join(c.listAuditActions(id), " "))
			c.queryAudit(c.admin, "invocationId="+id).requireField("events.0.details.decision", testCase.decision)
		})
	}
}

func TestAllowedCallUsesOneWorkflowTask(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	id := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	agent.waitForResult(id).requireField("status", "succeeded")

	var eventTypes []enums.EventType
	for _, event := range waitForCompletedHistory(t, c.server.dialTemporal(t), id) {
		eventTypes = append(eventTypes, event.EventType)
	}
	assert.Equal(t, []enums.EventType{
		enums.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED, enums.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED, enums.EVENT_TYPE_WORKFLOW_TASK_STARTED,
		enums.EVENT_TYPE_WORKFLOW_TASK_COMPLETED, enums.EVENT_TYPE_MARKER_RECORDED, enums.EVENT_TYPE_WORKFLOW_EXECUTION_COMPLETED,
	}, eventTypes)
}

func TestCallsAreDeniedByDefault(t *testing.T) {
	c := newCompany(t)
	wiki := newFakeUpstream(t, nil)
	c.connectHTTP("wiki", wiki, "")
	agent := c.createAgent()
	agent.waitForSingleResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("deny")).requireField("error.code", "deny_default")
	assert.Empty(t, wiki.listRequests())
}

func TestJSONIsForwardedUnmodified(t *testing.T) {
	const body = `{"order":4611686018427387907,"price":1.10,"z":null,"a":"\u0000"}`
	c := newCompany(t)
	agent, wiki := c.setUpWiki(respondWithJSON(200, body))
	c.createApprovalPolicy("wiki.write")

	id, request := agent.invoke("wiki.write", wiki.formatWrite(body)).requirePendingApproval()
	assert.Equal(t, body, c.admin.get(c.toolsPath+"/action-requests").requireOK().getField("actionRequests.0.request.arguments.body").Raw)
	c.approveAndWait(c.admin, request).requireOK().requireField("status", "executed")
	assert.Equal(t, body, agent.waitForResult(id).getField("result.body").Raw)
	assert.Equal(t, body, wiki.listRequests()[0].Body)
}

func TestInvalidRequestsAreRejectedBeforeAdmission(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	request := func(arguments string) string {
		return `{"version": "1", "requested_scope": "wiki.read", "arguments": ` + arguments + `}`
	}
	formatWithHeader := func(name string) string {
		return request(fmt.Sprintf(`{"method": "GET", "url": %q, "headers": {%q: "x"}}`, wiki.URL+"/api/page", name))
	}
	type apiError struct {
		status int
		code   string
	}
	cases := map[string]apiError{
		`{"version": "1"`: {400, "invalid_json"},
		`{"version": "2", "requested_scope": "wiki.read", "arguments": ` + wiki.formatRead() + `}`:                      {400, "validation_error"},
		`{"version": "1", "requested_scope": "wiki.read", "user": "x", "arguments": ` + wiki.formatRead() + `}`:         {400, "validation_error"},
		`{"version": "1", "requested_scope": "wiki.admin", "arguments": {}}`:                                            {404, "unknown_scope"},
		`{"version": "1", "in_reply_to_delivery_id": "dlv_01ARZ3NDEKTSV4RRFFQ69G5FAV", "requested_scope": "wiki.read"}`: {422, "unknown_delivery"},
		request(fmt.Sprintf(`{"method": "GET", "url": %q, "proxy": "x"}`, wiki.URL+"/api/page")):                        {400, "invalid_parameters"},
		request(fmt.Sprintf(`{"method": "DELETE", "url": %q}`, wiki.URL+"/api/page")):                                   {400, "invalid_parameters"},
		request(fmt.Sprintf(`{"method": "GET", "url": %q, "url": %q}`, wiki.URL+"/api/page", wiki.URL+"/admin")):        {400, "invalid_json"},
		request(`{"method": "GET", "url": "` + wiki.URL + `/api/` + strings.Repeat("a", 8<<20) + `"}`):                  {413, "request_too_large"},
		request(`{"method": "GET", "body": ` + strings.Repeat("[", 300) + strings.Repeat("]", 300) + `}`):               {400, "json_too_deep"},
		formatWithHeader("Host"): {400, "invalid_parameters"}, formatWithHeader("X-HTTP-Method-Override"): {400, "invalid_parameters"},
	}
	for _, name := range []string{"Authorization", "authorization", "COOKIE", "set-Cookie", "Proxy-Authorization", "x-api-KEY"} {
		cases[formatWithHeader(name)] = apiError{400, "credential_header"}
	}
	for body, expected := range cases {
		response := agent.post("/hooks/v1/tools/invoke", body)
		assert.Equal(t, expected, apiError{response.Status, response.getField("error.code").String()}, "%.200s returned %s", body, response)
		assert.NotEmpty(t, response.getField("error.message").String())
	}
	agent.get("/hooks/v1/tools/invoke").requireStatus(http.StatusMethodNotAllowed).requireField("error.code", "method_not_allowed")
	agent.post("/hooks/v1/invoke", `{}`).requireStatus(http.StatusNotFound).requireField("error.code", "route_not_found")
	agent.get("/hooks/v1/deliveries").requireOK().requireField("deliveries", "[]")
	assert.Empty(t, wiki.listRequests())
}

func TestAllowlistRejectsAmbiguousURLs(t *testing.T) {
	c := newCompany(t)
	otherUpstream := newFakeUpstream(t, nil)
	agent, wiki := c.setUpWiki(func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, otherUpstream.URL+"/api/page", http.StatusTemporaryRedirect)
	})
	host, otherHost := strings.TrimPrefix(wiki.URL, "http://"), strings.TrimPrefix(otherUpstream.URL, "http://")
	readURL := func(url string) apiResponse {
		return agent.invoke("wiki.read", fmt.Sprintf(`{"method": "GET", "url": %q}`, url))
	}

	for _, url := range []string{
		"http://" + host + "@" + otherHost + "/api/page", "http://user:pass@" + host + "/api/page", otherUpstream.URL + "/api/page",
		wiki.URL + "/api/../admin", wiki.URL + "/api/%2e%2e/admin", wiki.URL + "/api/..%2fadmin", wiki.URL + "/api%2f../admin",
		wiki.URL + `/api/..\admin`, wiki.URL + "/api/..;/admin", wiki.URL + "/apiary", wiki.URL + "/admin#/api/", wiki.URL + "/admin?/api/",
	} {
		if response := readURL(url); response.Status == http.StatusAccepted {
			agent.waitForResult(response.requireAccepted("deny")).requireField("status", "denied").requireField("error.code", "deny_egress")
		} else {
			response.requireStatus(http.StatusBadRequest).requireField("error.code", "invalid_parameters")
		}
	}
	assert.Empty(t, wiki.listRequests())

	// A host name that only starts with an allowed one is denied before DNS resolution.
	c.createConnection("site", `"transport": "rest_api", "config": {"allow": ["https://wiki.example.test/api/"]}`)
	agent.waitForResult(agent.invoke("site.read", `{"method": "GET", "url": "https://wiki.example.test.other.test/api/page"}`).requireAccepted("deny")).
		requireField("error.code", "deny_egress")

	agent.waitForResult(readURL(wiki.URL+"/api/moved").requireAccepted("allow")).requireField("status", "failed").requireField("error.details.status", "307")
	assert.Len(t, wiki.listRequests(), 1)
	assert.Empty(t, otherUpstream.listRequests())
}
