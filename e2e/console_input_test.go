package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// signInBrowser starts a browser that is signed in as member.
func (c *company) signInBrowser(member user) *browser {
	c.t.Helper()
	b := newBrowser(c.t, c.server.URL)
	b.navigate(member.post("/api/sign-in-links", "").requireStatus(http.StatusCreated).requireString("url"))
	b.waitForText("h1", "You are signed in")
	return b
}

// runCheck is runStep for an independent subtest: a failure does not stop the parent test.
func (b *browser) runCheck(name string, run func(*testing.T, *browser)) {
	b.t.Run(name, func(t *testing.T) { run(t, &browser{t, b.ctx, b.baseURL}) })
}

func TestConsoleScriptsPreserveInputAndCompany(t *testing.T) {
	c := newCompany(t)
	c.connectFakeMCPServer("notes", "create_note")
	profileID := c.allowAllTools()
	c.createApprovalPolicy("create_note")
	caller, admin := c.createAgent(), c.createUser("owner")
	b := c.signInBrowser(admin)

	b.runCheck("blank or null edited arguments are rejected", func(t *testing.T, b *browser) {
		_, requestID := caller.invoke("notes.create_note", `{"title": "Original"}`).requirePendingApproval()
		b.navigate("/approvals/" + requestID)
		b.clickButton("Edit…")
		b.fillField("Arguments", "null")
		b.clickButton("Save and approve")
		require.Contains(t, b.waitForText(".edit .error, .outcome", ""), "Arguments must be a JSON object")
		b.fillField("Arguments", " ")
		b.clickButton("Save and approve")
		assert.Contains(t, b.waitForValue(`document.querySelector(".edit textarea").validationMessage`), "whitespace")
		admin.submitForm("/approvals/"+requestID+"/approve", "arguments:json", " ").requireStatus(http.StatusBadRequest)
		c.getActionRequest(c.admin, requestID).requireField("request.status", "pending")
		c.postDecision(c.admin, "decline", requestID).requireOK()
	})

	b.runCheck("reveal preserves an edit and a decline reason", func(t *testing.T, b *browser) {
		callID, requestID := caller.invoke("notes.create_note", `{"title": "Draft", "password": "hunter2hunter2"}`).requirePendingApproval()
		const editedArguments = `{"title": "Final", "password": "[REDACTED]"}`
		b.navigate("/approvals/" + requestID)
		b.clickButton("Decline…")
		b.fillField("Reason", "Not sure")
		b.clickButton("Cancel")
		b.clickButton("Edit…")
		b.fillField("Arguments", editedArguments)
		b.clickButton("Reveal")
		b.waitForText(".card", "hunter2hunter2")
		require.Equal(t, editedArguments, b.waitForValue(`document.querySelector(".edit textarea").value`))
		assert.Equal(t, "Not sure", b.waitForValue(`document.querySelector("[name=reason]").value`))
		b.clickButton("Save and approve")
		b.waitForText(".outcome", "Approved and run")
		caller.waitForResult(callID).requireField("edited.arguments.title", "Final")
	})

	b.runCheck("each tab retains its company", func(t *testing.T, b *browser) {
		otherCompany := getSharedServer(t).createCompany(t)
		otherCompany.admin.createResource(otherCompany.path+"/members", `{"userId": %q, "membershipRole": "admin"}`, admin.id)
		tabContext, closeTab := chromedp.NewContext(b.ctx)
		defer closeTab()
		require.NoError(t, chromedp.Do(tabContext))
		secondTab := &browser{t, tabContext, b.baseURL}
		switchSecondTab := func() { secondTab.navigate("/settings?company=" + otherCompany.id) }
		requireOwnCompany := func(heading string) {
			t.Helper()
			b.waitForText("h1", heading)
			require.Equal(t, c.id, b.waitForValue(`document.documentElement.dataset.company`))
		}

		b.navigate("/settings")
		requireOwnCompany("Company settings")
		switchSecondTab()
		b.fillField("Name", "Renamed")
		b.clickButton("Save")
		b.waitForNotice("Company saved")
		requireOwnCompany("Company settings")
		c.admin.get(c.path).requireField("name", "Renamed")

		switchSecondTab()
		b.clickElement("nav a", "Audit")
		requireOwnCompany("Audit")
		switchSecondTab()
		b.waitForValue(`(window.beforeSubmit = true, document.querySelector("form.filters").requestSubmit(), true)`)
		b.waitForValue(`!window.beforeSubmit || null`)
		requireOwnCompany("Audit")
		secondTab.clickElement("nav a", "Members")
		secondTab.waitForText("h1", "Members")
		assert.Equal(t, otherCompany.id, secondTab.waitForValue(`document.documentElement.dataset.company`))
	})

	b.runCheck("a stale form writes only what was edited", func(t *testing.T, b *browser) {
		g := c.createGateway(profileID, "")
		b.navigate("/gateways/" + g.id)
		c.patchGateway(g, `"status": "disabled"`).requireOK()
		b.clickButton("Edit")
		b.fillField("Name", "Renamed")
		b.clickButton("Save")
		b.waitForNotice("Gateway saved")
		c.admin.get("/api/tool-gateway/gateways/"+g.id).requireField("name", "Renamed").requireField("status", "disabled")
	})

	b.runCheck("decided cards are evicted, and the pagination link is updated", func(t *testing.T, b *browser) {
		const requestCount = 65 // exceeds the page's limit of 60 cards
		requestIDs := make([]string, requestCount)
		for i := range requestIDs {
			_, requestIDs[i] = caller.invoke("notes.create_note", fmt.Sprintf(`{"title": "Note %d"}`, i)).requirePendingApproval()
		}
		b.navigate("/?company=" + c.id)
		stalePage := b.waitForValue(findVisibleElementScript+`?.href`, "a", "Next page")
		for i := requestCount - 1; i >= 0; i-- {
			if i == requestCount-61 {
				b.waitForValue(`!document.querySelector(".card[data-open]") || null`)
				b.clickElement("#new-requests", "5 new")
			}
			b.waitForValue(`document.getElementById(%q)?.id`, requestIDs[i])
			c.postDecision(c.admin, "decline", requestIDs[i]).requireOK()
		}
		b.waitForValue(`!document.querySelector(".card[data-open]") || null`)
		_, newestID := caller.invoke("notes.create_note", `{"title": "Newest"}`).requirePendingApproval()
		b.clickElement("#new-requests", "1 new")
		assert.Equal(t, newestID, b.waitForValue(`[...document.querySelectorAll(".card")].map(card => card.id)`))
		assert.Equal(t, "false", b.waitForValue(`!!`+findVisibleElementScript, "a", "Next page"))
		b.navigate(stalePage)
		b.waitForText(".card", "Newest")
	})
}

// TestUnchangedSettingsFormsWriteNothing submits each settings form twice: through its script, and with all of its controls.
func TestUnchangedSettingsFormsWriteNothing(t *testing.T) {
	c := newCompany(t)
	appID := c.connectHTTP("wiki", newFakeUpstream(t, nil), `, "timeoutMs": 5000`)
	caller, admin, member := c.createAgent(), c.createUser("owner"), c.createUser("operator")
	g := c.createGateway(c.allowAllTools(), `, "description": "Line one.\nLine two.", "agentId": %q, "metadata": {"id": 9007199254740993},
		"authConfig": {"oauth": {"issuer": "https://issuer.example.com", "scopes": ["b", "a"]}}`, caller.id)
	channelPath, channel := c.createChannel("webhook", newFakeUpstream(t, nil).URL)
	c.admin.patch(channelPath, `{"topics": ["attention", "approval"]}`).requireOK()
	c.admin.patch("/api/agents/"+caller.id, `{"status": "idle"}`).requireOK()
	c.setPermissions(member.memberID, `{"permissionKey": "tools:use", "scope": {"toolName": "wiki.read"}}, {"permissionKey": "tools:admin"}`)
	b := c.signInBrowser(admin)

	appPath := "/apps/" + appID
	for page, expectedFormCount := range map[string]int{
		appPath: 2, appPath + "/settings": 1, appPath + "/identities": 1, "/gateways/" + g.id: 2, "/agents/" + caller.id: 1,
		"/members": 6, "/notifications/" + channel.requireString("id"): 1, "/settings": 1,
	} {
		b.navigate(page)
		const formsScript = `[...document.querySelectorAll("main form[method=post]")].filter(form => form.querySelector("button.primary")?.textContent === "Save")`
		require.Equal(t, fmt.Sprint(expectedFormCount), b.waitForValue(formsScript+`.length`), page)
		c.requireNoChanges(func() {
			for i := range expectedFormCount {
				form := fmt.Sprintf(`%s[%d]`, formsScript, i)
				action, body := b.waitForValue(form+`.getAttribute("action")`), b.waitForValue(`new URLSearchParams(new FormData(%s))`, form)
				admin.withHeader("Content-Type", "application/x-www-form-urlencoded").withHeader("Toolgate-Script", "1").post(action, "%s", body).requireSubmitted()
			}
		})
		c.requireNoChanges(func() {
			for i := range expectedFormCount {
				b.waitForValue(`(document.getElementById("notice").textContent = "", %s[%d].requestSubmit(), true)`, formsScript, i)
				b.waitForNotice("No changes to save")
			}
		})
	}
}
