package e2e

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
)

func TestConsoleImportsCommandAndSetsExpiryInBrowser(t *testing.T) {
	c := newCompany(t)
	g, _ := c.setUpNotesGateway(0)
	c.admin.submitForm("/gateways/"+g.id+"/sign-in", "authConfig.bearer.personalTokens:json", "true").requireSubmitted()
	u, upstreamServer := newMCPUpstream(t, "get_page")
	cli := c.newCLI()
	connectionID := cli.run(0, "connect", u.URL+"/mcp", "--name", "mail", "--json").parseJSON().requireString("connections.0.id")
	addTool(upstreamServer, "get_payroll", "", echoArguments)
	cli.run(0, "connections", "refresh", "mail")

	// A sign-in of the shared admin would add an audit event to every other test's company.
	owner := c.createUser("owner")
	b := newBrowser(t, c.server.URL)
	b.navigate(owner.post("/api/sign-in-links", "").requireString("url"))
	b.waitForText("h1", "You are signed in")
	b.runActions(chromedp.EmulateViewport(390, 800), chromedp.Func(func(ctx context.Context, tab *chromedp.Target) error {
		_, err := cdp.Call(ctx, tab, emulation.SetTimezoneOverride, emulation.SetTimezoneOverrideParams{TimezoneID: "Etc/GMT+8"}) // UTC-8
		return err
	}))

	date := time.Now().UTC().AddDate(0, 0, 2)
	b.navigate("/my-gateways?company=" + c.id)
	b.clickButton("New token")
	b.fillField("Name", "Laptop")
	b.fillField("Expires", date.Format(time.DateOnly))
	b.clickButton("Create")
	b.waitForText("dialog[open]", "Copy")
	expiresAt := owner.get(c.toolsPath + "/my-gateways").getField(`gateways.#(id=="` + g.id + `").tokens.0.expiresAt`).Time()
	assert.Equal(t, date.AddDate(0, 0, 1).Format(time.DateOnly)+" 07:59:59", expiresAt.UTC().Format(time.DateTime))

	b.navigate("/apps/" + connectionID)
	b.requireAccessible()
	b.clickButton("Reject")
	b.clickElement("#confirm[open] button", "Reject")
	b.waitForNotice("Rejected")

	c.server.execSQL(t, `UPDATE users SET instance_admin = true WHERE id = $1`, owner.id)
	b.navigate("/apps/new?company=" + c.id)
	b.fillField("Config file", fmt.Sprintf(`{"mcpServers": {"local": {"command": %q, "args": [%q, %q]}}}`, testBinaryPath, stdioServerArg, t.TempDir()))
	b.clickButton("Find servers")
	b.waitForText("#imported", "Read and write")
	b.requireAccessible()
	b.clickButton("Approve and connect")
	b.waitForNotice("Connected, with")
}
