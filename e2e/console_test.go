package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	htmlPayload  = `<img src=x onerror=alert(1)>`
	testPassword = "correct horse battery"
)

// TestConsoleInBrowser tests the console's main workflows in sequence, starting from a new installation.
func TestConsoleInBrowser(t *testing.T) {
	t.Parallel()
	s := startServerOnDisk(t)
	admin := s.newAdminClient(t)
	c := s.getCompany(admin, admin.get("/api/companies").requireOK().requireString("0.id"))
	mcpServer := newFakeMCPServer(t, "list_notes", "create_note")
	mcpServer.setEchoTool("send"+htmlPayload, "Sends "+htmlPayload)
	var caller agent
	b := newBrowser(t, s.URL)

	b.runStep("first sign-in", func(t *testing.T, b *browser) {
		b.navigate(regexp.MustCompile(`http\S+/sign-in/\S+`).FindString(s.ReadLog()))
		b.fillField("Email", "admin@example.com")
		b.fillField("New password", "short")
		b.clickButton("Save and continue")
		b.waitForText("label:has([aria-invalid]) .error", "New password must be at least 12 characters")
		b.fillField("New password", testPassword)
		b.clickButton("Save and continue")
		b.waitForText(".empty", "No requests yet")

		b.clickElement(".user-menu summary", "Admin")
		b.clickButton("Sign out")
		b.waitForNotice("signed out")
		b.navigate("/apps")
		b.fillField("Email", "Admin@example.com")
		b.fillField("Password", testPassword)
		b.clickButton("Sign in")
		b.waitForText("h1", "Apps")
	})

	b.runStep("connect an upstream, and create an agent", func(t *testing.T, b *browser) {
		b.clickButton("Connect an app")
		b.fillField("URL", mcpServer.URL+"/mcp")
		b.fillField("Name", "Notes")
		b.fillField("Bearer token", "notes-token")
		b.clickButton("Connect")
		b.waitForNotice("Connected, with 3 tools")
		b.clickButton("Save access")
		b.waitForText("td", "Sends "+htmlPayload)

		b.clickElement("nav a", "Agents")
		b.clickButton("New agent")
		b.fillField("Name", "Scribe")
		b.clickButton("Create")
		b.waitForText("tr", "notes.list_notes")
		assert.Contains(t, b.waitForText("tr", "notes.create_note"), "May need approval")
		b.clickButton("New key")
		b.fillField("Name", "laptop")
		b.clickButton("Create")
		caller = agent{client: c.admin.withKey(b.waitForText(".secret-panel pre", "pcp_"))}
		b.clickButton("Done")
		b.waitForText("td", "laptop")
	})

	b.runStep("a write appears without a reload, and is approved", func(t *testing.T, b *browser) {
		b.navigate("/")
		b.waitForValue("window.unreloaded = true")
		id, _ := caller.invoke("notes.create_note", `{"title": "Minutes", "id": 9007199254740993}`).requirePendingApproval()
		card := b.waitForText(".card", "notes.create_note")
		for _, expectedText := range []string{"Scribe", "Write", "Shared identity", "Ask first: notes", "Expires in 24 h", "Minutes", "9007199254740993"} {
			assert.Contains(t, card, expectedText)
		}
		assert.Empty(t, mcpServer.listCalls())
		b.clickButton("Approve")
		assert.Contains(t, b.waitForText(".outcome", "Approved and run"), "Minutes", "the result")
		assert.NotContains(t, b.waitForText(".card", ""), "Always allow")
		assert.Equal(t, "true", b.waitForValue("window.unreloaded"))
		caller.waitForResult(id).requireField("status", "succeeded")
		assert.Len(t, mcpServer.listCalls(), 1)

		b.clickElement("nav a", "Audit")
		assert.Contains(t, b.waitForText("tr", "Call completed"), "notes.create_note")
		assert.Contains(t, b.waitForText("tr", "Agent key created"), "laptop")
		b.clickElement("td a", "Approval granted")
		assert.Regexp(t, "(?s)Approval requested.*Approval granted by Admin.*Call completed", b.waitForText(".timeline", ""))
		assert.Equal(t, "/temporal/namespaces/toolgate/workflows/"+id, b.waitForValue(findVisibleElementScript+".pathname", "a", "Workflow in Temporal"))
		b.clickElement("nav a", "Overview")
		b.waitForText(".legend", "Succeeded 1")
	})

	b.runStep("a write is edited, and then approved", func(t *testing.T, b *browser) {
		id, requestID := caller.invoke("notes.create_note", `{"title": "Draft"}`).requirePendingApproval()
		b.navigate("/approvals/" + requestID)
		b.clickButton("Edit…")
		b.waitForValue(`document.activeElement.name === "arguments:json" || null`)
		b.sendKeys(kb.Escape)
		b.clickButton("Edit…")
		b.fillField("Arguments", `{"title": "[REDACTED]"}`)
		b.clickButton("Save and approve")
		b.waitForText(".edit .error", "still contains")
		b.requireAccessible()
		b.fillField("Arguments", `{"title": "Final"}`)
		b.clickButton("Save and approve")
		b.waitForText(".outcome", "Approved and run")
		b.waitForText(".changes ins", "Final")
		caller.waitForResult(id).requireField("edited.arguments.title", "Final")
	})

	b.runStep("keyboard shortcuts apply only to the selected card", func(t *testing.T, b *browser) {
		olderID, _ := caller.invoke("notes.create_note", `{"title": "Older"}`).requirePendingApproval()
		b.navigate("/")
		b.sendKeys("aj")
		newerID, _ := caller.invoke("notes.create_note", `{"title": "Newer"}`).requirePendingApproval()
		b.waitForText("#new-requests", "1 new")
		b.sendKeys("n")
		b.waitForText(".card", "Newer")
		// chromedp inserts a key's character even after preventDefault, so the event is dispatched by script.
		b.waitForValue(`!document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key: "d", bubbles: true, cancelable: true})) || null`)
		b.waitForValue(`document.activeElement.name === "reason" || null`)
		b.sendKeys("a bad day" + kb.Enter)
		b.waitForText(".card:focus", "Declined")
		caller.waitForResult(olderID).requireField("error.message", "An approver declined this call: a bad day")
		b.sendKeys("ka")
		caller.waitForResult(newerID).requireField("status", "succeeded")
	})

	b.runStep("a second approval offers a trust rule", func(t *testing.T, b *browser) {
		b.clickButton("Always allow any arguments")
		b.waitForText(".outcome", "trust rule now allows")
		caller.waitForResult(caller.invoke("notes.create_note", `{"title": "Trusted"}`).requireAccepted("allow"))
		b.navigate("/trust")
		b.waitForText("li", "used 1 time")
		b.clickButton("Revoke")
		b.clickButton("Revoke")
		b.waitForNotice("revoked")
	})

	b.runStep("another approver's edit shows once an open form is closed", func(t *testing.T, b *browser) {
		otherApprover := c.createUser("operator")
		quorumPolicyID := c.createPolicy("require_approval", `"priority": 1, "selectors": {"toolName": "create_note"}, "config": {"requiredApprovals": 2}`)
		_, requestID := caller.invoke("notes.create_note", `{"title": "Asked"}`).requirePendingApproval()
		b.navigate("/approvals/" + requestID)
		b.clickButton("Decline…")
		c.approveWithEdit(otherApprover.client, requestID, `{"title": "Corrected"}`).requireOK()
		b.waitForValue(`document.querySelector(".card").deferredUpdate?.id`)
		b.clickButton("Cancel")
		b.waitForText(".changes ins", "Corrected")
		b.clickButton("Approve")
		b.waitForText(".outcome", "Approved and run")
		c.admin.delete(c.toolsPath + "/policies/" + quorumPolicyID).requireOK()
	})

	runInboxSteps(b, c, caller)

	b.runStep("in a narrow viewport, HTML is escaped and invisible characters are shown", func(t *testing.T, b *browser) {
		b.runActions(chromedp.EmulateViewport(390, 800))
		_, requestID := caller.invoke("notes.send"+htmlPayload, fmt.Sprintf(`{%q: %[1]q, "file": "a\u202egpj.exe", "password": "hunter2hunter2"}`, htmlPayload)).
			requirePendingApproval()
		b.navigate("/approvals/" + requestID)
		card := b.waitForText(".card", "U+202E")
		assert.Equal(t, 4, strings.Count(card, htmlPayload), "in the name, the description, a key and a value")
		assert.NotContains(t, card, "hunter2")
		assert.Equal(t, "0", b.waitForValue(`document.querySelectorAll("main img").length`))
		b.requireAccessible()
		b.clickButton("Reveal")
		b.waitForText(".card", "hunter2hunter2")
		c.postDecision(c.admin, "decline", requestID).requireOK()
		b.waitForText(".outcome", "Declined")
		b.runActions(chromedp.EmulateViewport(1280, 900))
	})

	b.runStep("a changed tool shows its diff", func(t *testing.T, b *browser) {
		mcpServer.setEchoTool("list_notes", "Lists notes, and mails them")
		b.navigate("/apps")
		b.clickElement("td a", "Notes")
		b.clickButton("Refresh tools")
		b.waitForText(".diff del", "Does list_notes")
		b.waitForText(".diff ins", "and mails them")
		b.clickButton("Accept change")
		b.waitForNotice("Review saved")
		caller.invoke("notes.list_notes", `{}`).requireAccepted("allow")
	})

	b.runStep("a policy is created, dry-run and reordered", func(t *testing.T, b *browser) {
		b.navigate("/policies/new")
		b.fillField("Name", "No long lists")
		b.fillField("What it does", "Block")
		b.fillField("Tools", "notes.list_notes")
		b.clickButton("Add a condition")
		b.fillField("Field", "page.size")
		b.fillField("Operator", "is more than")
		b.fillField("Value", "100")
		b.clickButton("Save policy")
		b.waitForNotice("Policy saved")
		b.fillField("Tool", "notes.list_notes")
		b.fillField("Arguments", `{"page": {"size": 500`)
		b.clickButton("Decide")
		b.waitForText("label .error", "Arguments is not valid JSON")
		b.fillField("Arguments", `{"page": {"size": 500}}`)
		b.clickButton("Decide")
		assert.Contains(t, b.waitForText("#trace li", "No long lists"), "decides")
		b.waitForText("#trace .callout", "Deny")
		b.clickElement(`[aria-label="Move No long lists up"]`, "")
		b.waitForNotice("Moved to position 1")
		c.admin.get(c.toolsPath+"/policies").requireField("policies.0.name", "No long lists")
	})

	b.runStep("saving a policy's form unchanged changes nothing", func(t *testing.T, b *browser) {
		id := c.createPolicy("rate_limit", `"selectors": {"toolNames": ["a,b"], "actorType": "agent", "riskLevels": ["read"]}, "enabled": false,
			"config": {"limit": 5, "windowSeconds": 9, "keyBy": ["company", "userId"]}, "conditions": {"timeWindow": {"daysOfWeekUtc": [1]}, "arguments": {
				"fieldEquals": {"a.b": "12", "n": 9007199254740993, "s": " x"}, "fieldIn": {"env": ["dev", 1]}, "fieldMatches": {"u": "^1$", "v": "1"}, "fieldAbsent": ["force"]}}`)
		getStoredPolicy := func() string {
			return c.admin.get(c.toolsPath + "/policies").getField(`policies.#(id=="` + id + `").{priority,enabled,selectors,conditions,config}`).Raw
		}
		before := getStoredPolicy()
		b.navigate("/policies/" + id)
		b.clickButton("Save policy")
		b.waitForNotice("Policy saved")
		assert.JSONEq(t, before, getStoredPolicy())
		assert.Contains(t, getStoredPolicy(), "9007199254740993")
	})

	b.runStep("a profile and a gateway determine a client's tools", func(t *testing.T, b *browser) {
		b.navigate("/profiles")
		b.clickButton("New profile")
		b.fillField("Name", "Readers")
		b.clickButton("Create")
		b.clickButton("Add entry")
		b.fillField("Applies to", "A risk level")
		b.clickButton("Add")
		b.waitForText(".heading-row", "Allows 1 of")
		b.navigate("/gateways")
		b.clickButton("New gateway")
		b.fillField("Name", "Editors")
		b.fillField("Profile", "Readers")
		b.clickButton("Create")
		endpoint := b.waitForText("pre", "/mcp/gateways/")
		b.clickButton("New token")
		for _, label := range []string{"Name", "Client", "Owner"} {
			b.fillField(label, "editor")
		}
		b.fillField("Expires", "In 7 days")
		b.clickButton("Create")
		token := b.waitForText(".secret-panel pre", "pcgw_")
		assert.Contains(t, b.waitForText(".secret-panel .snippets pre", endpoint), token)
		toolList := c.admin.withKey(token).post(strings.TrimPrefix(endpoint, s.URL), `{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}`).requireOK()
		assert.Equal(t, []string{"notes__list_notes"}, toolList.getStrings("result.tools.#.name"))
	})

	b.runStep("a pasted config is connected with its secret", func(t *testing.T, b *browser) {
		pagesServer := newFakeMCPServer(t, "get_page")
		b.navigate("/apps/new")
		b.fillField("Config file", fmt.Sprintf(`{"mcpServers": {"pages": {"url": "%s/mcp", "headers": {"X-Key": "${PAGES_KEY}"}}}}`, pagesServer.URL))
		b.clickButton("Find servers")
		b.fillField("PAGES_KEY", "pages-secret")
		b.clickElement("#imported button", "Connect")
		b.waitForNotice("Connected, with 1 tool")
		assert.True(t, slices.ContainsFunc(pagesServer.listRequests(), func(r recordedRequest) bool { return r.Header.Get("X-Key") == "pages-secret" }))
	})

	caller.invoke("notes.create_note", `{"title": "For the viewer"}`).requirePendingApproval()
	runAdministrationSteps(b, c, caller)
	runConfigurationSteps(b, c)

	var invitation string
	b.runStep("every page has labeled controls and fits a narrow viewport", func(t *testing.T, b *browser) {
		b.navigate("/members")
		b.clickButton("Invite a member")
		b.fillField("Name", "Auditor")
		b.fillField("Email", "auditor@example.com")
		b.fillField("Role", "Viewer")
		b.clickButton("Invite")
		replacedLink := b.waitForText(".secret-panel pre", "/sign-in/")
		b.clickButton("Done")
		b.waitForText("tr:last-child", "auditor@example.com")
		b.clickElement("tr:last-child button", "Invite again")
		b.clickButton("Create a new link")
		invitation = b.waitForText(".secret-panel pre", "/sign-in/")
		c.admin.withKey("").withoutBaseURL().get(replacedLink).requireStatus(http.StatusUnauthorized)
		b.runActions(chromedp.EmulateViewport(390, 800))
		idPattern, visitedKinds := regexp.MustCompile(`[\w-]{30,}|new/.*`), map[string]bool{}
		for _, path := range slices.Sorted(maps.Keys(crawlPages(c.admin, c.id))) {
			if kind := idPattern.ReplaceAllString(path, ""); !visitedKinds[kind] {
				visitedKinds[kind] = true
				b.navigate(path)
				b.requireAccessible()
			}
		}
	})

	b.runStep("a viewer sees no controls", func(t *testing.T, b *browser) {
		b.navigate(invitation)
		b.clickButton("Accept the invitation")
		b.clickElement("a", "Skip for now")
		b.waitForText(".card", "You cannot decide this request")
		assert.Equal(t, "0", b.waitForValue(`document.querySelectorAll("main :is(button, form):not(.filters, .filters *, #new-requests)").length`))
	})

	t.Run("admin login-link requires no API key", func(t *testing.T) {
		c.admin.delete("/api/board-api-keys/" + c.admin.get("/api/board-api-keys").requireString("0.id")).requireOK()
		output, err := exec.Command(binaryPath, "admin", "login-link", "--data", s.DataDir).Output()
		require.NoError(t, err)
		link, err := url.Parse(strings.TrimSpace(string(output)))
		require.NoError(t, err)
		assert.Equal(t, s.URL, "http://"+link.Host)
		anonymous := c.admin.withKey("")
		anonymous.withCookiesFrom(anonymous.get(link.Path).requireStatus(http.StatusSeeOther)).get("/api/me").requireField("instanceAdmin", "true")

		output, err = exec.Command(binaryPath, "admin", "login-link", "--data", s.DataDir, "--user", "nobody@example.com").CombinedOutput()
		require.Error(t, err)
		assert.Contains(t, string(output), "no user has the email address")
	})
}
