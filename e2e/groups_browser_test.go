package e2e

import (
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
)

func TestConsoleManagesGroupsAndRemovesMembers(t *testing.T) {
	c := newCompany(t)
	member := c.createUser("admin")
	email, profileID := member.get("/api/me").requireString("email"), c.allowAllTools()
	g := c.createSharedToken(member, c.createGateway(profileID, ""))
	b := newBrowser(t, c.server.URL)
	b.navigate(c.createUser("owner").post("/api/sign-in-links", "").requireString("url"))
	b.waitForText("h1", "You are signed in")

	b.navigate("/groups")
	b.clickButton("Create a group")
	b.fillField("Name", "Engineering")
	b.fillField("Identity provider group", "eng")
	b.clickElement("dialog[open] button.primary", "Create")
	b.waitForText("h1", "Engineering")
	b.clickButton("Add members")
	b.fillField("Email addresses", email)
	b.clickElement("dialog[open] button.primary", "Add")
	b.waitForText("li", email)
	b.requireAccessible()
	c.admin.get(c.path+"/groups").requireField("groups.0.claimValue", "eng")

	b.navigate("/profiles/" + profileID)
	b.clickButton("Assign")
	b.fillField("To", "Group")
	b.clickElement("dialog[open] button.primary", "Assign")
	b.waitForText("li", "Engineering")
	b.navigate("/gateways/" + g.id)
	b.clickButton("Edit")
	b.fillField("Each caller gets", "Only the tools that are also assigned to them")
	b.clickButton("Save")
	b.waitForNotice("Gateway saved")
	c.admin.get(c.toolsPath+"/gateways").requireField("gateways.0.defaultProfileMode", "inherit_context_then_gateway")

	b.runActions(chromedp.EmulateViewport(390, 800))
	b.navigate("/members?search=" + email)
	b.requireAccessible()
	b.clickButton("Remove")
	b.clickButton("Remove member")
	assert.Contains(t, b.waitForText("dialog[open]", "was removed"), "Laptop")

	runTeamPageSteps(b, c.server.createCompany(t))
}
