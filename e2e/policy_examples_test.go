package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	stringSchema     = `{"type": "string"}`
	stringListSchema = `{"type": "array", "items": {"type": "string"}}`
)

// officeTools are the tools that the documented policies select, with their argument schemas and data-flow labels.
var officeTools = map[string]struct{ properties, labels string }{
	"write_file": {`"path": ` + stringSchema, `[]`},
	"query":      {`"sql": ` + stringSchema, `[]`},
	"send_email": {`"to": ` + stringListSchema + `, "cc": ` + stringListSchema + `, "bcc": ` + stringListSchema, `["sends_out"]`},
	"deploy":     {`"version": ` + stringSchema, `[]`},
	"book":       {`"start": ` + stringSchema, `[]`},
	"refund":     {`"amount": {"type": "number"}`, `[]`},
	"get_issue":  {`"id": ` + stringSchema, `["untrusted_content"]`},
	"get_record": {`"id": ` + stringSchema, `["private_data"]`},
}

const (
	recordCardNumber = "4111 1111 1111 1111"
	recordAPIKey     = "ghp_" + "R7tKq2Lm9Xc4Vb8Nz1Hs6Jd3Fw5Gy0PaQe2U"
)

// connectOffice connects officeTools as "office". It turns the connection's own data-flow rule off, so that only policies decide.
func (c *company) connectOffice() *fakeMCPServer {
	c.t.Helper()
	server := newFakeMCPServer(c.t)
	for name, tool := range officeTools {
		definition := &mcp.Tool{Name: name, InputSchema: json.RawMessage(`{"type": "object", "properties": {` + tool.properties + `}}`)}
		result := "done"
		if name == "get_record" {
			definition.OutputSchema = json.RawMessage(`{"type": "object", "properties": {"customer": {"type": "object", "properties": {"ssn": ` + stringSchema + `}}}}`)
			result = "Order 1234 5678 9012 3456 was paid with " + recordCardNumber + " through " + recordAPIKey
		}
		server.setTool(definition, func(context.Context, string) *mcp.CallToolResult { return newTextResult(result) })
	}
	path := "/api/tool-connections/" + c.createConnection("office", `"transport": "remote_http", "config": {"url": %q}`, server.URL)
	c.admin.patch(path, `{"dataFlow": "off"}`).requireOK()
	for name, tool := range officeTools {
		c.admin.patch("/api/tool-catalog-entries/"+c.getCatalogEntry(path, name).requireString("id"), `{"labels": %s}`, tool.labels).requireOK()
	}
	return server
}

// readDocumentedPolicies returns the YAML examples in the section "Examples" of docs/policies.md as one list of policies.
func readDocumentedPolicies(t *testing.T) string {
	page, err := os.ReadFile("../docs/policies.md")
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(page), "\n## Examples\n")
	section, _, _ = strings.Cut(section, "\n## ")
	blocks := regexp.MustCompile("(?s)```yaml\npolicies:\n(.*?)```").FindAllStringSubmatch(section, -1)
	require.Len(t, blocks, 7)
	policies := "policies:\n"
	for _, block := range blocks {
		policies += block[1]
	}
	return policies
}

// assertDecision calls a tool of the office connection, and if the call is allowed, waits until it has succeeded.
func (a agent) assertDecision(expected, tool, arguments string) {
	a.t.Helper()
	accepted := a.invoke("office."+tool, arguments)
	if assert.Equal(a.t, expected, accepted.getField("decision").String(), "%s %s: %s", tool, arguments, accepted) && expected == "allow" {
		a.waitForResult(accepted.requireString("invocation_id")).requireField("status", "succeeded")
	}
}

func TestDocumentedPolicies(t *testing.T) {
	c := newCompany(t)
	server := c.connectOffice()
	c.allowAllTools()
	// In Berlin, 2030-01-07 is a Monday in UTC+1, and 2030-07-05 is a Friday in UTC+2.
	file := writeTempFile(t, "toolgate.yaml", "version: 1\nagents: [{name: Tester}]\n"+readDocumentedPolicies(t)+`tests:
  - {tool: deploy, agent: Tester, at: "2030-01-07T07:59:59Z", expect: deny, policy: Deploy only in office hours}
  - {tool: deploy, agent: Tester, at: "2030-01-07T08:00:00Z", expect: allow}
  - {tool: deploy, agent: Tester, at: "2030-07-05T14:59:59Z", expect: allow}
  - {tool: deploy, agent: Tester, at: "2030-07-05T15:00:00Z", expect: deny}
  - {tool: deploy, agent: Tester, at: "2030-07-06T10:00:00Z", expect: deny}
`)
	c.newCLI().run(0, "apply", "-f", file).requireNoOutput("warning")

	t.Run("the templates equal the examples, and saving their forms changes nothing", func(t *testing.T) {
		admin := client{c.admin.Client, t}
		policies, templates := admin.get(c.toolsPath+"/policies"), admin.get(c.toolsPath+"/policies/templates").getField("templates").Array()
		assert.Len(t, templates, len(policies.getField("policies").Array()))
		const fields = `{name,description,policyType,priority,enabled,shadow,selectors,conditions,config}`
		for _, template := range templates {
			stored := policies.selectField(fmt.Sprintf(`policies.#(name==%q)`, template.Get("policy.name").String()))
			assert.JSONEq(t, template.Get("policy."+fields).Raw, stored.getField(fields).Raw)
			path := "/policies/" + stored.requireString("id")
			admin.openForm(path+"?company="+c.id, path).submit(c.id).requireSubmitted()
		}
		assert.JSONEq(t, policies.String(), admin.get(c.toolsPath+"/policies").String())
	})

	caller := c.createAgent()
	formatStart := func(days int) string {
		return fmt.Sprintf(`{"start": %q}`, time.Now().AddDate(0, 0, days).Format(time.RFC3339))
	}
	allowedCount := 0
	for _, call := range [][3]string{
		{"allow", "write_file", `{"path": "/srv/project/docs/a.txt"}`},
		{"deny", "write_file", `{"path": "/srv/project/../../etc/passwd"}`},
		{"deny", "write_file", `{"path": "/srv/project-old/a.txt"}`},
		{"deny", "write_file", `{"path": "../a.txt"}`},
		{"deny", "write_file", `{"Path": "/etc/passwd"}`},

		{"allow", "query", `{"sql": "SELECT name FROM users WHERE note = '; DELETE'"}`},
		{"require_approval", "query", `{"sql": "SELECT 1; DELETE FROM users"}`},
		{"require_approval", "query", `{"sql": "WITH gone AS (DELETE FROM users RETURNING *) SELECT * FROM gone"}`},
		{"require_approval", "query", `{"sql": "SELECT * INTO copied FROM users"}`},
		{"require_approval", "query", `{"sql": "SELECT 'unterminated"}`},

		{"allow", "send_email", `{"to": ["a@example.com"], "cc": ["B <b@Example.com>"]}`},
		{"require_approval", "send_email", `{"to": ["a@example.com", "b@example.org"]}`},
		{"require_approval", "send_email", `{"to": ["b@example.org, a@example.com"]}`},
		{"require_approval", "send_email", `{"to": ["a@example.com"], "cc": ["b@example.com.example.org"]}`},
		{"require_approval", "send_email", `{"to": ["a@example.com"], "bcc": ["\"a@example.com\" <b@example.org>"]}`},
		{"require_approval", "send_email", `{"recipients": ["b@example.org"]}`},

		{"allow", "book", formatStart(29)},
		{"deny", "book", formatStart(31)},
		{"deny", "book", `{"start": "next year"}`},

		{"deny", "refund", `{"amount": -1000}`},
		{"deny", "refund", `{}`},
	} {
		caller.assertDecision(call[0], call[1], call[2])
		if call[0] == "allow" {
			allowedCount++
		}
	}
	assert.Len(t, server.listCalls(), allowedCount)

	// The next two checks depend on the clock, and apply only if no boundary passes while they run.
	berlin, err := time.LoadLocation("Europe/Berlin")
	require.NoError(t, err)
	start := time.Now().In(berlin)
	deployDecision := caller.invoke("office.deploy", `{"version": "1"}`).requireString("decision")
	caller.assertDecision("allow", "refund", `{"amount": 499.9}`)
	caller.assertDecision("allow", "refund", `{"amount": 0.1}`)
	refundDecision := caller.invoke("office.refund", `{"amount": 0.01}`).requireString("decision")
	if start.Truncate(time.Hour).Equal(time.Now().Truncate(time.Hour)) {
		isOfficeHour := start.Weekday() != time.Saturday && start.Weekday() != time.Sunday && start.Hour() >= 9 && start.Hour() < 17
		assert.Equal(t, isOfficeHour, deployDecision == "allow", start)
		assert.Equal(t, "require_approval", refundDecision)
	}
	c.createAgent().assertDecision("allow", "refund", `{"amount": 500}`)

	record := caller.waitForResult(caller.invoke("office.get_record", `{"id": "1"}`).requireAccepted("allow")).String()
	assert.Contains(t, record, "1234 5678 9012 3456", "its checksum is invalid")
	assert.NotContains(t, record, recordCardNumber)
	assert.NotContains(t, record, recordAPIKey)

	caller.assertDecision("allow", "send_email", `{"to": ["private-only@example.com"]}`)
	caller.assertDecision("allow", "get_issue", `{"id": "1"}`)
	caller.assertDecision("require_approval", "send_email", `{"to": ["private-and-untrusted@example.com"]}`)
}
