package e2e

import (
	"net/http"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
)

func TestPolicyFormInBrowser(t *testing.T) {
	c := newCompany(t)
	c.connectOffice()
	c.allowAllTools()
	caller := c.createAgent()
	caller.assertDecision("allow", "refund", `{"amount": 12.5}`)
	caller.assertDecision("allow", "deploy", `{"version": "1"}`)
	b := newBrowser(t, c.server.URL)
	b.navigate(c.createUser("admin").post("/api/sign-in-links", "").requireString("url"))
	getPolicy := func(name string) apiResponse {
		return c.admin.get(c.toolsPath + "/policies").selectField(`policies.#(name=="` + name + `")`)
	}

	// A template fills the form, and the preview follows the selectors.
	b.navigate("/policies/new")
	b.waitForText("#preview", "2 recent calls")
	b.requireAccessible()
	b.clickElement(".templates a", "Refund at most")
	assert.Contains(t, b.waitForText("#preview", "1 recent call."), "12.5")
	b.fillField("Tools", "refunds")
	b.waitForText("#preview .callout", `The nearest name is "refund"`)
	b.fillField("Tools", "refund")
	b.fillField("Name", "Budget")
	b.fillField("Limit of the total", "99.95")
	b.clickButton("Save policy")
	b.waitForText("li", "up to 99.95")
	assert.JSONEq(t, `{"amount": "args.amount", "limit": 99.95, "windowSeconds": 86400, "keyBy": ["company", "agent"], "onExceeded": "require_approval"}`,
		getPolicy("Budget").getField("config").Raw)

	// The schedule controls write an expression.
	b.runActions(chromedp.EmulateViewport(390, 800))
	b.navigate("/policies/new")
	b.fillField("Name", "Hours")
	b.fillField("What it does", "Block")
	b.fillField("Tools", "deploy")
	b.clickElement("summary", "Days and hours")
	b.fillField("Time zone", "Asia/Tokyo")
	b.clickButton("Add to the expression") // the change of the time zone has already added it
	b.requireAccessible()
	b.clickButton("Save policy")
	b.waitForText("li", "Asia/Tokyo")
	getPolicy("Hours").requireField("conditions.expression",
		`!(now.getDayOfWeek("Asia/Tokyo") in [1, 2, 3, 4, 5] && now.getHours("Asia/Tokyo") >= 9 && now.getHours("Asia/Tokyo") < 17)`)

	// A warning remains on the saved policy's page.
	b.navigate("/policies/new")
	b.fillField("Name", "Prefix")
	b.fillField("What it does", "Block")
	b.fillField("Tools", "write_file")
	b.fillField("Expression", `!args.path.startsWith("/srv/project")`)
	b.clickButton("Save policy")
	b.waitForNotice("with 1 warning")
	b.waitForText("main > .callout pre", `!path.within(args.path, "/srv/project")`)
	b.requireAccessible()

	// Errors use the form's labels.
	b.fillField("What it does", "Ask first (require approval)")
	b.clickElement("summary", "Who approves")
	b.fillField("Seconds until escalation", "60")
	b.clickButton("Save policy")
	assert.NotContains(t, b.waitForText(".error", "Additional approvers after escalation"), "config.")
	b.fillField("Tool", "office.refnud")
	b.clickButton("Decide")
	b.waitForText("#try .error", `The nearest name is "office.refund"`)
	b.fillField("Tool", "office.refund")
	b.fillField("Arguments", `{"amount": "many"}`)
	b.clickButton("Decide")
	b.waitForText("#try label .error", "amount must be of type number")
	_, requestID := caller.invoke("office.refund", `{"amount": 100}`).requirePendingApproval()
	b.navigate("/approvals/" + requestID)
	b.clickButton("Edit…")
	b.fillField("Arguments", `{"amount": "many"}`)
	b.clickButton("Save and approve")
	b.waitForText("label .error", "amount must be of type number")
	b.navigate("/apps/new")
	b.fillField("URL", newFakeUpstream(t, respondWithJSON(http.StatusUnauthorized, `{}`)).URL)
	b.clickButton("Connect")
	b.waitForText("label .error", "HTTP 401: enter its token")

	b.navigate("/policies/new?template=mask-secrets")
	b.fillField("Patterns", `EMP-\d{2,6}`)
	b.clickButton("Save policy")
	b.waitForText("li code", `EMP-\d{2,6}`)
	b.requireAccessible()
}
