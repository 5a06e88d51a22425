package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

// runConfigurationSteps tests the configuration page. It requires the state that TestConsoleInBrowser creates.
func runConfigurationSteps(b *browser, c *company) {
	const file = "policies:\r\n  - name: " + htmlPayload + "\r\n    policyType: block\r\n    selectors: {toolName: nothing}\r\n"
	b.runStep("a configuration file is planned, and applied only as planned", func(t *testing.T, b *browser) {
		b.navigate("/configuration")
		b.clickButton("Plan")
		b.waitForText(".plan", "No changes")

		b.fillField("File", "policies:\n  - name: Typo\n    policyType: blok\n")
		b.clickButton("Plan")
		assert.Contains(t, b.waitForText(".plan .callout", "Line 3:"), "policyType: blok")
		b.fillField("File", file+"tests:\n  - {tool: notes.nothing, expect: allow}\n")
		b.clickButton("Plan")
		b.waitForText(".plan", "1 of 1 test failed")
		assert.Equal(t, "0", b.waitForValue(`document.querySelectorAll(".plan form").length`))

		utf16File, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(file)
		require.NoError(t, err)
		b.uploadFile(writeTempFile(t, "toolgate.yaml", utf16File))
		b.waitForValue(`!document.querySelector(".plan") && !document.querySelector("main textarea").value.includes("tests") || null`)
		b.clickButton("Plan")
		b.waitForText(".plan h3", htmlPayload)
		b.waitForText(".plan ins", "policyType: block")
		c.createAgent()
		b.clickButton("Apply")
		b.waitForText(".plan .error", "plan again")
		assert.NotContains(t, c.exportManifest(), "onerror")

		b.clickButton("Plan")
		b.clickButton("Apply")
		b.waitForNotice("Applied 1 change")
		assert.Contains(t, c.exportManifest(), "onerror")
		assert.Equal(t, c.exportManifest(), c.admin.get("/configuration.yaml").requireOK().String())
	})
}

func TestConsolePrunesOnlyWithPruneOption(t *testing.T) {
	c := newCompany(t)
	c.createApprovalPolicy("write")
	planPath := "/configuration/plan?company=" + c.id
	assert.Contains(t, c.admin.submitForm(planPath, "yaml:secret", "version: 1").requireOK().String(), "No changes")
	prunePlan := c.admin.submitForm(planPath, "yaml:secret", "version: 1", "prune:json", "true").requireOK().String()
	assert.Contains(t, prunePlan, "This deletes 1 object")
	assert.Contains(t, prunePlan, `name="prune:json" value="true"`)

	operator := c.createUser("operator")
	operator.get("/configuration.yaml").requireStatus(http.StatusForbidden)
	operator.submitForm("/configuration/apply", "yaml:secret", "version: 1", "prune:json", "true").requireStatus(http.StatusForbidden)
	assert.Contains(t, c.exportManifest(), "require_approval")
}
