package e2e

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCLIManagesMembersAgentsAndKeys(t *testing.T) {
	c := newCompany(t)
	cli, misspelledEmail, email := c.newCLI(), newEmail(), newEmail()
	assert.True(t, strings.HasPrefix(cli.run(0, "members", "invite", misspelledEmail, "--name", "Auditr", "--role", "viewer").stdout.String(), "http"))
	cli.run(0, "members", "update", misspelledEmail, "--name", "Auditor", "--email", email)
	assert.Equal(t, "Auditor", c.getMemberField(email, "name"))
	cli.run(2, "members", "update", email)
	cli.run(0, "members", "reinvite", email).requireOutput("http")
	cli.run(0, "members", "permissions", email, "--add", "tools:view_audit,tools:use").requireOutput("tools:view_audit", "are rejected")
	cli.run(0, "members", "permissions", email, "--remove", "tools:use,tools:view_audit").requireOutput("only the permissions of their role")

	// The address of an account that has credentials changes only after a reset, and never to another member's.
	operator := c.createUser("operator")
	operatorPath := c.path + "/members/" + operator.memberID
	c.admin.patch(operatorPath, `{"email": %q}`, newEmail()).requireError(http.StatusConflict, "account_in_use")
	c.admin.patch(operatorPath, `{"name": " "}`).requireStatus(http.StatusBadRequest)
	cli.run(0, "members", "reset-sign-in", operator.id).requireOutput("http")
	c.admin.patch(operatorPath, `{"email": %q}`, strings.ToUpper(email)).requireError(http.StatusConflict, "member_exists")
	c.admin.submitForm("/members/"+operator.memberID+"?company="+c.id, "email", misspelledEmail, "name", "Operator").requireSubmitted()
	assert.Equal(t, "Operator", c.getMemberField(misspelledEmail, "name"))
	c.createUser("admin").patch(c.path+"/members/"+c.admin.get(c.path+"/members").requireString("members.0.id"), `{"name": "Renamed"}`).
		requireError(http.StatusConflict, "account_has_other_access")

	cli.run(0, "agents", "create", "worker")
	worker := c.admin.withKey(strings.TrimSpace(cli.run(0, "keys", "create", "deploy", "--agent", "worker").stdout.String()))
	worker.get("/api/agents/me").requireField("name", "worker")
	cli.run(0, "keys", "list", "--agent", "worker").requireOutput("deploy").requireNoOutput(worker.Key)
	cli.run(0, "keys", "revoke", "deploy", "--agent", "worker")
	worker.get("/api/agents/me").requireStatus(http.StatusUnauthorized)
	cli.run(1, "keys", "create", "deploy", "--agent", "")
	cli.run(0, "agents", "update", "worker", "--status", "paused")
	cli.run(0, "agents", "list").requireOutput("paused")

	cli.run(0, "companies", "update", "--approvers", "admins")
	c.admin.get(c.path).requireField("approvers", "admins")
	cli.run(0, "wallets", "credit", email, "75")
	cli.run(0, "wallets", "list", "--json").parseJSON().requireField("0.balance", "75")
}

func TestCLIManagesConnectionsAndIdentities(t *testing.T) {
	c := newCompany(t)
	u, _ := newNotesUpstream(t)
	cli := c.newCLI().withEnv("NOTES_TOKEN=" + u.key)
	connectionID := cli.run(0, "connect", u.URL+"/mcp", "--name", "notes", "--token-env", "NOTES_TOKEN", "--json").parseJSON().requireString("connections.0.id")
	cli.run(0, "connections", "refresh", "notes").requireOutput("0 new")
	cli.withStdin("incorrect-token").run(1, "connections", "reconnect", "notes", "credentials.authorization")
	cli.run(0, "connections", "reconnect", "notes", "credentials.authorization", "--from-env", "NOTES_TOKEN")
	cli.run(0, "connections", "disable", "notes")
	cli.run(0, "connections", "list").requireOutput("false")
	cli.run(0, "connections", "enable", "notes")
	cli.run(0, "tools", "notes.whoami", "--risk", "high")
	cli.run(0, "tools", "notes.whoami", "--json").parseJSON().requireField("riskLevel", "high")

	c.admin.patch("/api/tool-connections/"+connectionID, `{"credentialPolicy": "per_user_with_fallback"}`).requireOK()
	cli.run(0, "secrets", "set", "personal-token", "--from-env", "NOTES_TOKEN")
	cli.run(2, "identities", "add", "notes", "credentials.authorization="+u.key).requireNoOutput(u.key)
	personalID := cli.run(0, "identities", "add", "notes", "credentials.authorization=personal-token", "--personal", "--json").parseJSON().requireString("id")
	agentID := c.createAgent().id
	cli.run(0, "identities", "delegate", personalID, agentID)
	cli.run(0, "identities", "undelegate", personalID, agentID)
	cli.run(0, "identities", "revoke", personalID)
	sharedID := cli.run(0, "identities", "list", "notes", "--json").parseJSON().requireString(`#(kind=="organization").id`)
	cli.run(0, "identities", "audience", sharedID, c.createUser("operator").id)
	cli.run(0, "identities", "list", "notes").requireOutput("1 member", "revoked")
	cli.run(0, "identities", "audience", sharedID, "all")

	cli.run(0, "gateways", "revoke", "toolgate", "claude_code")
	cli.run(0, "gateways", "tokens", "toolgate").requireOutput("no active tokens")
	cli.run(0, "connections", "archive", "notes")
	cli.run(0, "secrets", "delete", "personal-token")
}

func TestCLIControlsRuntimes(t *testing.T) {
	c := newCompany(t)
	stdioServer, cli := c.approveFaultyStdioServer("local").connect("", ""), c.newCLI()
	c.allowAllTools()
	c.createAgent().invokeForText("local.get_pid")
	slotID := stdioServer.waitForSlotStatus("idle").requireString("id")
	cli.run(0, "runtimes", "list").requireOutput(slotID)
	cli.run(0, "runtimes", "restart", slotID)
	cli.run(0, "runtimes", "stop", slotID)
	stdioServer.waitForSlotStatus("stopped")
}

func TestOnlyWritesNeedManualResolution(t *testing.T) {
	c := newCompany(t)
	caller, wiki := c.setUpWiki(dropConnection)
	caller.waitForResult(caller.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")).requireField("error.code", "outcome_unknown")
	writeID := caller.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	caller.waitForResult(writeID).requireField("error.code", "outcome_unknown")
	cli := c.newCLI()
	cli.run(0, "resolve", "--json").parseJSON().requireField("#.invocationId", `["`+writeID+`"]`)
	cli.run(0, "resolve", writeID, "did_not_happen", "--note", "The page is unchanged")
	cli.run(0, "resolve").requireOutput("No call has an unknown outcome")
}

func TestAgentListsScopesAndRejectedToolIsBlocked(t *testing.T) {
	c := newCompany(t)
	u, upstreamServer := newMCPUpstream(t, "get_page", "send")
	cli, caller := c.newCLI(), c.createAgent()
	connectionID := cli.run(0, "connect", u.URL+"/mcp", "--name", "mail", "--json").parseJSON().requireString("connections.0.id")
	c.createPolicy("allow", `"priority": 0, "selectors": {"toolName": "get_payroll"}`)
	addTool(upstreamServer, "get_payroll", "", echoArguments)
	cli.run(0, "connections", "refresh", "mail")
	assert.Contains(t, c.getPage("/apps/"+connectionID), "/reject")
	cli.run(1, "tools", "mail.get_payroll", "--reject", "stale")
	versionHash := cli.run(0, "tools", "mail.get_payroll", "--json").parseJSON().requireString("versionHash")
	for range 2 {
		cli.run(0, "tools", "mail.get_payroll", "--reject", versionHash)
	}
	assert.NotContains(t, c.getPage("/apps/"+connectionID), "to review")
	caller.invoke("mail.get_payroll", `{}`).requireField("reason_code", "deny_policy_block")
	assert.Empty(t, listChanges(c.postManifest("plan", c.exportManifest(), "")))

	caller.get("/hooks/v1/tools").requireOK().requireField("tools.#.scope", `["mail.get_page","mail.send"]`).
		requireField("tools.#.may_require_approval", "[false,true]").requireField("tools.0.input_schema.type", "object")
	agentCLI := cliRunner{t: t, env: []string{"TOOLGATE_URL=" + c.server.URL, "TOOLGATE_KEY=" + caller.Key}}
	agentCLI.run(0, "tools").requireOutput("mail.send", "ask_first").requireNoOutput("get_payroll")
	agentCLI.run(0, "tools", "mail.send").requireOutput("Arguments")
}
