package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/jsonapi"
)

func formatExpression(source string) string {
	return `"conditions": {"expression": ` + string(jsonapi.MustMarshal(source)) + `}`
}

func TestExpressionsDecideCallsListingsAndTraces(t *testing.T) {
	c := newCompany(t)
	server, _, _ := c.connectFakeMCPServer("box", "pay", "run", "wipe")
	profileID, caller := c.allowAllTools(), c.createAgent()
	c.admin.post(c.toolsPath+"/policies", `{"name": "P", "policyType": "block", %s}`, formatExpression(`caller.agent == "a"`)).requireStatus(http.StatusBadRequest).
		requireField("details.0.message", "conditions.expression is invalid: line 1, column 7: undefined field 'agent'")

	c.createPolicy("block", `"selectors": {"toolName": "pay"}, %s`, formatExpression(`args.amount + 0.2 > 0.3 && args.amount != 9007199254740993`))
	c.createPolicy("block", `%s`, formatExpression(`tool.name == "wipe" && caller.actorType == "agent"`))
	c.createPolicy("rate_limit", `"selectors": {"toolName": "run"}, %s, `+yearlyLimitFormat, formatExpression(`args.command.startsWith("make")`), 1)
	c.admin.createResource("/api/tool-profiles/"+profileID+"/entries", `{"selectorType": "tool_name", "toolName": "run", "effect": "exclude", %s}`,
		formatExpression(`shell.commands(args.command).exists(c, c.program == "rm")`))

	assert.Subset(t, c.openSession(caller, `{}`).listToolNames(), []string{"box__pay", "box__run"})
	assert.NotContains(t, c.openSession(caller, `{}`).listToolNames(), "box__wipe")
	for _, call := range [][3]string{
		{"allow_profile", "pay", `{"amount":0.1}`},
		{"allow_profile", "pay", `{"amount":9007199254740993}`},
		{"deny_policy_block", "pay", `{"amount":9007199254740992}`},
		{"deny_policy_block", "pay", `{"amount":0.10000000000000000001}`},
		{"deny_policy_block", "pay", `{}`},
		{"allow_profile", "run", `{"command":"make"}`},
		{"deny_default", "run", `{"command":"ls && sudo rm a"}`},
		{"deny_default", "run", `{"command":"$PROGRAM"}`},
	} {
		c.dryRun(caller, call[1], call[2], "").requireField("decision.reasonCode", call[0])
		caller.waitForResult(caller.invoke("box."+call[1], call[2]).requireField("reason_code", call[0]).requireString("invocation_id"))
	}
	assert.Len(t, server.listCalls(), 3)
	c.dryRun(caller, "run", `{"command":"ls"}`, "").requireField("decision.reasonCode", "allow_profile")
	assert.Contains(t, c.dryRun(caller, "pay", `{}`, "").requireString("trace.0.reason"), `failed: line 1, column 5: the field "amount" is absent`)

	exported := c.exportManifest()
	c.requireValidManifest(exported)
	assert.Empty(t, listChanges(c.postManifest("plan", exported, "")))
}

func TestTrustRuleWithExpression(t *testing.T) {
	app := newExampleApp(t)
	requestID := app.approveCreateNote(1, "")[0]
	promote := func(source string) apiResponse {
		return app.promoteRequest(requestID, `{"approvalThreshold": 1, "argumentMode": "action", `+formatExpression(source)+`}`)
	}
	promote("args.title ==").requireStatus(http.StatusBadRequest)
	ruleID := promote(`args.title == "draft"`).requireStatus(http.StatusCreated).requireString("id")
	promote(`args.title == "draft"`).requireField("id", ruleID)
	promote(`args.title == "memo"`).requireStatus(http.StatusCreated)
	assert.Contains(t, app.getPage("/trust"), "args.title ==")
	app.dryRun(app.agent, "notes.create_note", `{"title": "draft"}`, "").requireField("decision.reasonCode", "allow_trust_rule")
	app.callCreateNote().requirePendingApproval()

	app.admin.post(app.toolsPath+"/trust-rules/"+ruleID+"/revoke", `{}`).requireOK()
	app.agent.invoke("notes.create_note", `{"title": "draft"}`).requirePendingApproval()
	app.agent.invoke("notes.create_note", `{"title": "memo"}`).requireAccepted("allow")
}
