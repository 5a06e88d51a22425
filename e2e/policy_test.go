package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"uuid"

	"github.com/stretchr/testify/assert"
)

// yearlyLimitFormat is a rate limit configuration with a one-year window, so that the counter is not reset during a test.
const yearlyLimitFormat = `"config": {"limit": %d, "windowSeconds": 31536000}`

// dryRun evaluates the policies for a call of tool by a. extraFields is empty or starts with a comma.
func (c *company) dryRun(a agent, tool, arguments, extraFields string) apiResponse {
	c.t.Helper()
	return c.admin.post(c.toolsPath+"/policy/test", `{"companyId": %q, "actor": {"actorType": "agent", "actorId": %q}, "request": {"toolName": %q, "arguments": %s} %s}`,
		c.id, a.id, tool, arguments, extraFields).requireOK()
}

func TestInvalidPoliciesAreRejected(t *testing.T) {
	c := newCompany(t)
	for fields, message := range map[string]string{
		`"trust_rule"`: "Trust rules are managed through the trust-rule promotion and revoke endpoints",
		`"redact"`:     "Tool policy type 'redact' is not supported at runtime",
		`"validate"`:   "Tool policy type 'validate' is not supported at runtime",
		`"rate_limit"`: "Rate-limit policy config requires positive numeric limit and windowSeconds",
		`"rate_limit", "config": {"limit": 0, "windowSeconds": 1}`:               "Rate-limit policy config requires positive numeric limit and windowSeconds",
		`"block", "conditions": {"arguments": {"fieldMatches": {"a": "(x+)+"}}}`: "Tool policy fieldMatches includes an unsafe regular expression",
		`"block", "conditions": {"args": {"fieldMatches": {"a": "(x*)*"}}}`:      "Tool policy fieldMatches includes an unsafe regular expression",
	} {
		c.admin.post(c.toolsPath+"/policies", `{"name": "P", "policyType": %s}`, fields).requireStatus(http.StatusUnprocessableEntity).requireField("error", message)
	}
	// Ignoring any of these errors would make the policy match too many calls, or none.
	for fields, fieldName := range map[string]string{
		`"selectors": {"tolName": "a"}`:                           "tolName",
		`"selectors": {"toolName": 7}`:                            "toolName",
		`"selectors": {"toolName": ""}`:                           "toolName",
		`"selectors": {"toolNames": []}`:                          "toolNames",
		`"selectors": {"riskLevel": "reed"}`:                      "riskLevel",
		`"selectors": {"agentId": "` + uuid.New().String() + `"}`: "agentId",
		`"conditions": {"request": {"fieldExists": ["a"]}}`:       "request",
		`"conditions": {"args": {"fieldEqual": {"a": 1}}}`:        "fieldEqual",
		`"conditions": {"args": {"fieldMatches": {"a": "(x"}}}`:   "fieldMatches",
		`"priority": "high"`:                                      "priority",
	} {
		response := c.admin.post(c.toolsPath+"/policies", `{"name": "P", "policyType": "allow", %s}`, fields)
		assert.Contains(t, []int{http.StatusBadRequest, http.StatusUnprocessableEntity}, response.Status, fields)
		assert.Contains(t, response.String(), fieldName)
	}
	c.admin.get(c.toolsPath+"/policies").requireOK().requireField("policies.#", "0")
}

func TestPolicyOrderAndDryRun(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, _ := c.connectFakeMCPServer("box", "pay", "get_rate")
	profileID, agent := c.allowAllTools(), c.createAgent()
	session := c.openSession(agent, `{}`)
	allowPolicyID := c.createPolicy("allow", `"priority": 10, "selectors": {"toolName": "pay"}, "conditions": {"arguments": {"fieldLessThan": {"amount": 4611686018427387907}}}`)
	blockPolicyID := c.createPolicy("block", `"priority": 20, "selectors": {"toolName": "pay"}`)
	assert.Contains(t, session.listToolNames(), "box__pay", "a tool must be listed if any arguments are allowed")

	for arguments, reason := range map[string]string{
		`{"amount":4611686018427387906}`: "allow_policy",
		`{"amount":4611686018427387907}`: "deny_policy_block",
		`{"amount":"1"}`:                 "deny_policy_block",
		`{"amount":1,"Amount":1e30}`:     "deny_policy_block",
	} {
		c.dryRun(agent, "pay", arguments, "").requireField("decision.reasonCode", reason)
		agent.waitForResult(agent.invoke("box.pay", arguments).requireField("reason_code", reason).requireString("invocation_id"))
	}
	assert.Equal(t, []string{`pay {"amount":4611686018427387906}`}, mcpServer.listCalls())

	dryRunResult := c.dryRun(agent, "box__pay", `{"accessToken": "t", "nested": [{"passwd": "p"}]}`, "")
	assert.Equal(t, "null", dryRunResult.getField("auditEvent").Raw)
	dryRunResult.selectField("decision").requireField("decision", "deny").requireField("allowed", "false").requireField("matchedPolicyIds.0", blockPolicyID).
		requireField("effectiveProfileIds.0", profileID).requireField("redactionPlan.redactedFieldCount", "2").
		requireField("redactionPlan.redactedFields.1", "nested[0].passwd").requireString("explanation")
	assert.Equal(t, []string{allowPolicyID, blockPolicyID, profileID}, dryRunResult.getStrings("trace.#.id"))
	assert.Equal(t, []string{"false", "true", "false"}, dryRunResult.getStrings("trace.#.decided"))
	assert.Contains(t, dryRunResult.requireField("trace.0.matched", "false").requireString("trace.0.reason"), "amount")

	c.queryAudit(c.admin, "search=tested").requireOK().requireField("events.#", "0")
	auditedDryRun := c.dryRun(agent, "get_rate", `{"password": "hunter2"}`, `, "writeAuditEvent": true`).requireField("decision.reasonCode", "allow_profile")
	auditEvents := c.queryAudit(c.admin, "search=tested").requireOK().requireField("events.0.id", auditedDryRun.requireString("auditEvent.toolCallEvent.id"))
	assert.NotContains(t, auditEvents.String()+auditedDryRun.String(), "hunter2")
	c.dryRun(agent, "nothing", `{}`, "").requireField("decision.reasonCode", "deny_missing_tool")
	c.dryRun(c.server.createCompany(t).createAgent(), "pay", `{}`, "").requireField("decision.reasonCode", "deny_missing_agent")
	c.dryRun(c.createAgent(), "pay", `{}`, `, "runContext": {"heartbeatRunId": "`+session.runID+`"}`).requireField("decision.reasonCode", "deny_run_context_mismatch")

	unreachablePolicy := c.admin.post(c.toolsPath+"/policies", `{"name": "Late", "policyType": "allow", "selectors": {"toolName": "pay", "agentId": %q}}`, agent.id).
		requireStatus(http.StatusCreated).requireField("warnings.#", "1")
	assert.Contains(t, unreachablePolicy.getField("warnings.0").Raw, blockPolicyID)
	copyID := c.admin.post(c.toolsPath+"/policies/"+unreachablePolicy.requireString("id")+"/duplicate", `{}`).requireStatus(http.StatusCreated).
		requireField("enabled", "false").requireField("name", "Late copy").requireString("id")
	c.admin.post(c.toolsPath+"/policies/reorder", `{"policyIds": [%q, %q]}`, blockPolicyID, allowPolicyID).
		requireStatus(http.StatusUnprocessableEntity).requireField("error", "Reorder must include every non-trust policy for the company")
	reordered := c.admin.post(c.toolsPath+"/policies/reorder", `{"policyIds": [%q, %q, %q, %q]}`, copyID, blockPolicyID, allowPolicyID,
		unreachablePolicy.requireString("id")).requireOK()
	assert.Equal(t, []string{"100", "200", "300", "400"}, reordered.getStrings("policies.#.priority"))
	assert.NotContains(t, session.listToolNames(), "box__pay")
	c.admin.patch(c.toolsPath+"/policies/"+copyID, `{"enabled": true}`).requireOK()
	c.dryRun(agent, "pay", `{}`, "").requireField("decision.matchedPolicyIds.0", copyID)
	assert.Len(t, mcpServer.listCalls(), 1)
}

func TestEveryConditionGroupAppliesToCalls(t *testing.T) {
	c := newCompany(t)
	_, connectionID, _ := c.connectFakeMCPServer("box", "send")
	c.allowAllTools()
	agent, member, issueID := c.createAgent(), c.createUser("operator"), uuid.New().String()
	session := c.openSession(agent, `{"issueId": %q, "responsibleUserId": %q}`, issueID, member.id)
	blockPolicyPath := c.toolsPath + "/policies/" + c.createPolicy("block", `"selectors": {}`)
	for _, testCase := range [][2]string{ // {matching condition, non-matching condition}
		{`"arguments": {"fieldIn": {"to.0": ["a", "b"]}}`, `"arguments": {"fieldMatches": {"to.0": "^(x|y)$"}}`},
		{`"actor": {"actorType": "agent", "userId": "` + member.id + `", "tokenId": "` + session.id + `"}`, `"actor": {"actorType": "user"}`},
		{`"context": {"issueId": "` + issueID + `"}`, `"context": {"requireProject": true}`},
		{`"risk": {"isWrite": true}`, `"risk": {"max": "read"}`},
		{`"credentialScope": {"connectionId": "` + connectionID + `"}`, `"credentialScope": {"applicationKey": "treasury"}`},
		{`"trustBoundary": {"remoteHttpOnly": true}`, `"trustBoundary": {"providerType": "mcp_local_stdio"}`},
		{`"timeWindow": {"startAt": "2020-01-01T00:00:00Z"}`, `"timeWindow": {"endAt": "2020-01-01T00:00:00Z"}`},
	} {
		c.admin.patch(blockPolicyPath, `{"conditions": {%s}}`, testCase[0]).requireOK()
		assert.Equal(t, http.StatusForbidden, session.callTool("box__send", `{"to": ["a"]}`).Status, testCase[0])
		c.admin.patch(blockPolicyPath, `{"conditions": {%s}}`, testCase[1]).requireOK()
		assert.Equal(t, http.StatusOK, session.callTool("box__send", `{"to": ["a"]}`).Status, testCase[1])
	}
}

func TestRateLimitsBudgetsAndLabelsApplyAcrossReplicas(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	first, second := cluster.startNode(t, "serve"), cluster.startNode(t, "serve")
	c := first.createCompany(t)
	mcpServer := newFakeMCPServer(t, "send", "get")
	c.createConnection("box", `"transport": "remote_http", "config": {"url": %q, "timeoutMs": %d}`, mcpServer.URL, testTimeout.Milliseconds()) // the default session timeout is only 10 s
	c.createPolicy("allow", `"priority": 1`)
	limitPolicyID := c.createPolicy("rate_limit", `"priority": 9000, `+yearlyLimitFormat, 8) // applies although it is ordered after the allow policy
	agent := c.createAgent()
	onFirst := c.openSession(agent, `{}`)
	onSecond := onFirst
	onSecond.URL = second.URL
	c.dryRun(agent, "send", `{}`, "").requireField("decision.decision", "allow")
	c.dryRun(agent, "send", `{}`, `, "consumeRateLimit": true`).requireField("decision.decision", "allow")

	statuses := map[int]int{}
	for _, response := range runConcurrently(40, func(i int) apiResponse {
		return []agentSession{onFirst, onSecond}[i%2].callTool("box__send", fmt.Sprintf(`{"n": %d}`, i))
	}) {
		statuses[response.Status]++
	}
	assert.Equal(t, map[int]int{http.StatusOK: 7, http.StatusTooManyRequests: 33}, statuses)
	assert.Len(t, mcpServer.listCalls(), 7)
	rateLimited := onSecond.callTool("box__send", `{}`, `"idempotencyKey": "k"`).requireError(http.StatusTooManyRequests, "rate_limited").
		requireField("decision", "rate_limited").requireField("retryable", "true").requireField("matchedPolicyIds.0", limitPolicyID).
		requireField("rateLimitState.count", "8")
	assert.NotEmpty(t, rateLimited.Header.Get("Retry-After"))
	c.dryRun(agent, "send", `{}`, "").requireField("decision.decision", "rate_limited").requireField("trace.@reverse.0.id", limitPolicyID)
	assert.Contains(t, onSecond.listToolNames(), "box__send")

	// By default, the counter is keyed by agent and tool.
	onSecond.callTool("box__get", `{}`).requireOK()
	c.openSession(c.createAgent(), `{}`).callTool("box__send", `{}`).requireOK()
	c.admin.delete(c.toolsPath + "/policies/" + limitPolicyID).requireOK()
	onSecond.callTool("box__send", `{}`, `"idempotencyKey": "k"`).requireOK().requireField("status", "completed")

	c.createPolicy("budget", `"config": {"amount": "args.amount", "limit": 1, "windowSeconds": 2000000000}`)
	clear(statuses)
	for _, response := range runConcurrently(20, func(i int) apiResponse {
		return []agentSession{onFirst, onSecond}[i%2].callTool("box__send", fmt.Sprintf(`{"n": %d, "amount": 0.1}`, i))
	}) {
		statuses[response.Status]++
	}
	assert.Equal(t, map[int]int{http.StatusOK: 10, http.StatusForbidden: 10}, statuses)
	c.admin.get(c.toolsPath+"/budgets").requireField("budgets.0.buckets.0.used", "1")

	assertLabelsApplyAcrossReplicas(t, first, second)
	assertSignInWorksAcrossReplicas(t, first, second)
}

func TestPermissionGrantMatchesOnlyItsScope(t *testing.T) {
	c := newCompany(t)
	_, connectionID, _ := c.connectFakeMCPServer("box", "get", "send")
	c.connectFakeMCPServer("far", "get")
	agent := c.createAgent()
	session := c.openSession(agent, `{}`)
	member := c.admin.get(c.path + "/members").requireOK().requireString(`members.#(principalId=="` + agent.id + `").id`)
	for scope, expected := range map[string]string{
		`null`:                         "box__get box__send far__get",
		`{}`:                           "box__get box__send far__get",
		`{"allow": "tool:get"}`:        "box__get far__get",
		`{"allow": ["tool:far__get"]}`: "far__get",
		`{"allow": ["connection:` + connectionID + `"], "riskLevels": ["write"]}`: "box__send",
		`{"allow": []}`:               "",
		`{"allow": ["tool:get", ""]}`: "",
		`{"allow": ["tool:get", 7]}`:  "",
		`{"tool": "get"}`:             "",
		`{"toolNames": "get"}`:        "",
		`["tool:get"]`:                "",
	} {
		c.setPermissions(member, `{"permissionKey": "tools:use", "scope": %s}`, scope)
		assert.Equal(t, expected, strings.Join(session.listToolNames(), " "), scope)
		reason := "deny_default"
		if strings.Contains(expected, "far__get") {
			reason = "allow_explicit_grant"
		}
		agent.waitForResult(agent.invoke("far.get", `{}`).requireField("reason_code", reason).requireString("invocation_id"))
	}
	c.setPermissions(member, `{"permissionKey": "tools:use"}`)
	c.createPolicy("block", `"selectors": {"applicationKey": "far"}`)
	assert.Equal(t, []string{"box__get", "box__send"}, session.listToolNames(), "a policy must take precedence over a permission grant")
}

func TestTrustRuleMatchesOnlyApprovedCall(t *testing.T) {
	c := newCompany(t)
	mcpServer, _, path := c.connectFakeMCPServer("box", "send")
	c.allowAllTools()
	c.createApprovalPolicy("send")
	agent := c.createAgent()
	session := c.openSession(agent, `{}`)
	formatArguments := func(secret, suffix string) string {
		return fmt.Sprintf(`{"password":%q,"text":"%s%s"}`, secret, strings.Repeat("x", 5000), suffix)
	}
	trustedArguments := formatArguments("a", "a")
	approveCall := func() (promotePath string) {
		requestID := session.callTool("box__send", trustedArguments).requireApprovalRequired()
		c.approveAndWait(c.admin, requestID).requireOK()
		session.callTool("box__send", trustedArguments).requireOK()
		return c.toolsPath + "/action-requests/" + requestID + "/trust-rule"
	}
	c.admin.post(approveCall(), `{}`).requireStatus(http.StatusUnprocessableEntity)
	promotePath := approveCall()
	c.createUser("operator").post(promotePath, `{}`).requireStatus(http.StatusForbidden)
	tool := c.getCatalogEntry(path, "send")
	ruleID := c.admin.post(promotePath, `{}`).requireStatus(http.StatusCreated).requireField("policyType", "trust_rule").
		requireField("config.trustRule.catalogVersionHash", tool.requireString("versionHash")).
		requireField("config.trustRule.schemaHash", tool.requireString("schemaHash")).requireString("id")
	c.admin.get(c.toolsPath+"/policies").requireOK().requireField("policies.#", "1")

	session.callTool("box__send", trustedArguments).requireOK()
	c.admin.get(c.toolsPath+"/trust-rules").requireOK().requireField("trustRules.0.config.trustRule.hitCount", "1")
	session.callTool("box__send", formatArguments("b", "a")).requireApprovalRequired() // differs only in a field that the summary redacts
	session.callTool("box__send", formatArguments("a", "b")).requireApprovalRequired() // differs only in the part that the summary truncates
	c.openSession(c.createAgent(), `{}`).callTool("box__send", trustedArguments).requireApprovalRequired()
	assert.NotContains(t, c.createUser("viewer").get(c.toolsPath+"/action-requests").requireOK().String(), strings.Repeat("x", 600))

	blockPolicyID := c.createPolicy("block", `"priority": 9000, "selectors": {"toolName": "send"}`)
	c.dryRun(agent, "send", trustedArguments, "").requireField("decision.reasonCode", "deny_policy_block")
	c.admin.delete(c.toolsPath + "/policies/" + blockPolicyID).requireOK()
	mcpServer.setEchoTool("send", "Now it also copies someone.")
	c.refreshCatalog(path)
	c.dryRun(agent, "send", trustedArguments, "").requireField("decision.reasonCode", "requires_review_changed_tool")
	mcpServer.setEchoTool("send", "Does send")
	c.refreshCatalog(path)
	c.dryRun(agent, "send", trustedArguments, "").requireField("decision.reasonCode", "allow_trust_rule")

	// Concurrent hitCount updates must not overwrite the revocation.
	runConcurrently(6, func(i int) apiResponse {
		if i == 3 {
			return c.admin.post(c.toolsPath+"/trust-rules/"+ruleID+"/revoke", `{"reason": "Done."}`)
		}
		return session.callTool("box__send", trustedArguments, `"idempotencyKey": "%d"`, i)
	})[3].requireOK()
	c.admin.get(c.toolsPath+"/trust-rules").requireOK().requireField("trustRules.0.enabled", "false").
		requireField("trustRules.0.config.trustRule.revocationReason", "Done.")
	session.callTool("box__send", trustedArguments).requireApprovalRequired()
}

func TestDryRunOfUndiscoveredTool(t *testing.T) {
	c := newCompany(t)
	_, discoveredID, _ := c.connectFakeMCPServer("box", "get_note")
	undiscoveredID := c.admin.createResource(c.toolsPath+"/connections",
		`{"name": "new", "status": "active", "enabled": true, "transport": "remote_http", "config": {"url": %q}}`, newFakeMCPServer(t).URL)
	c.allowAllTools()
	c.createPolicy("block", `"selectors": {"riskLevel": "destructive"}`)
	agent := c.createAgent()
	getReasonCode := func(connectionID, tool string) string {
		return c.admin.post(c.toolsPath+"/policy/test",
			`{"actor": {"actorType": "agent", "actorId": %q}, "request": {"connectionId": %q, "toolName": %q, "arguments": {"id": 1}}}`,
			agent.id, connectionID, tool).requireOK().requireString("decision.reasonCode")
	}
	assert.Equal(t, "deny_policy_block", getReasonCode(discoveredID, "delete_page"))
	assert.Equal(t, "deny_default", getReasonCode(discoveredID, "get_page"), "a new tool must be treated as pending review")
	assert.Equal(t, "allow_profile", getReasonCode(undiscoveredID, "get_page"), "a tool of an undiscovered connection must be treated as part of the baseline")
	assert.Equal(t, "deny_missing_tool", getReasonCode(uuid.New().String(), "get_page"))
}
