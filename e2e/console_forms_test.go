package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

// runAdministrationSteps tests the administration forms. It requires the state that TestConsoleInBrowser creates.
func runAdministrationSteps(b *browser, c *company, caller agent) {
	b.runStep("a stdio server is connected and restarted, and its template is disabled", func(t *testing.T, b *browser) {
		c.approveFaultyStdioServer("local")
		b.navigate("/runtimes")
		b.clickButton("Connect")
		b.clickButton("Connect")
		b.waitForNotice("Connected")
		b.clickButton("Save access")
		b.waitForNotice("Access saved")
		key := c.admin.get(c.toolsPath + "/connections").requireOK().requireString(`connections.#(transport=="local_stdio").key`)
		caller.invokeForText(key + ".get_pid") // starts a process to restart, since the discovery process has exited
		b.navigate("/runtimes")
		b.clickElement(`form[action*="`+c.listCallSlots().requireString("0.id")+`"] button`, "Restart")
		b.waitForNotice("Process restarted")
		b.clickButton("Withdraw")
		b.clickButton("Withdraw")
		b.waitForNotice("Command withdrawn")
		b.clickButton("Approve a command")
		for label, value := range map[string]string{"Name": "Files", "ID": "files", "Command": "cat", "Arguments": "-u\na, b"} {
			b.fillField(label, value)
		}
		b.clickButton("Review grants")
		b.waitForText("#command-preview", "its own HOME and TMPDIR")
		b.clickButton("Approve")
		b.waitForNotice("Command approved")
		assert.Equal(t, []string{"-u", "a, b"}, c.admin.get(c.toolsPath+"/stdio-templates").getStrings(`templates.#(templateId=="files").args`))
	})

	b.runStep("a secret is stored and rotated, and a wallet is credited", func(t *testing.T, b *browser) {
		b.navigate("/secrets")
		b.clickButton("New secret")
		b.fillField("Name", "Spare")
		b.fillField("Value", "first value")
		b.clickButton("Store")
		b.waitForNotice("Secret stored")
		b.clickElement("tr:last-child button", "Rotate")
		b.fillField("Value", "second value")
		b.clickButton("Rotate")
		b.waitForNotice("Secret rotated")
		c.admin.get(c.path+"/secrets").requireField(`#(name=="Spare").latestVersion`, "2")
		b.clickElement("tr:first-child button", "Erase")
		b.clickButton("Erase")
		b.waitForNotice("The secret is in use")

		b.navigate("/wallets")
		b.clickButton("Add coins")
		b.fillField("Coins", "1500")
		b.clickButton("Add")
		b.waitForText("tr", "1,500 coins")
	})

	b.runStep("an app, a gateway and an agent are edited", func(t *testing.T, b *browser) {
		b.navigate("/gateways")
		b.clickElement("td a", "Editors")
		b.clickButton("Edit")
		b.fillField("Acts as", "Scribe")
		b.clickButton("Save")
		b.waitForNotice("Gateway saved")
		c.admin.get(c.toolsPath+"/gateways").requireField("gateways.0.agentId", caller.get("/api/agents/me").requireString("id"))

		b.navigate("/apps")
		b.clickElement("td a", "Treasury")
		b.clickElement(".tabs a", "Settings")
		b.clickElement("label", "Enabled")
		b.clickButton("Save")
		b.waitForText("h1", "Disabled")
		b.navigate("/apps")
		b.clickElement("td a", "pages")
		b.clickButton("Details")
		b.fillField("Risk", "Destructive")
		b.clickButton("Save")
		b.waitForText("td", "overridden")
		b.clickElement(".tabs a", "Settings")
		b.clickButton("Save")
		b.waitForNotice("No changes to save")
		b.clickButton("Archive")
		b.clickButton("Archive")
		b.waitForNotice("App archived")

		b.navigate("/agents")
		b.clickElement("td a", "Scribe")
		b.clickButton("Edit")
		b.fillField("Status", "Paused")
		b.clickButton("Save")
		b.waitForText(".empty", "No tools")
		caller.invoke("notes.list_notes", `{}`).requireAccepted("deny")
	})

	b.runStep("a profile is assigned, copied and deleted", func(t *testing.T, b *browser) {
		b.navigate("/profiles")
		b.clickElement("td a", "Readers")
		b.clickButton("Assign")
		b.clickButton("Assign")
		b.waitForText("li", "Scribe")
		b.clickButton("Duplicate")
		b.clickButton("Duplicate")
		b.waitForText("h1", "Readers copy")
		b.clickButton("Delete")
		b.clickButton("Delete")
		b.waitForNotice("Profile deleted")
	})

	b.runStep("a member gets a permission, and the theme and company are switched", func(t *testing.T, b *browser) {
		auditor := c.createUser("operator")
		b.navigate("/members")
		b.clickElement("tr:last-child button", "Permissions")
		b.clickElement("dialog[open] label", "Read the audit trail")
		b.clickButton("Save")
		b.waitForNotice("Permissions saved")
		auditor.get("/audit").requireStatus(http.StatusOK)

		b.clickElement(".user-menu summary", "Admin")
		b.fillField("Theme", "Dark")
		b.navigate("/settings")
		assert.Equal(t, "dark", b.waitForValue(`getComputedStyle(document.documentElement).colorScheme`))
		b.clickButton("New company")
		b.fillField("Name", "Second")
		b.clickButton("Create")
		b.clickElement(".switcher summary", "Second")
		b.clickElement(".switcher a", "My company")
		b.waitForText(".switcher summary", "My company")
	})
}
