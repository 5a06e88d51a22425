package main

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"
)

// policyToolCount is the number of templates that select a tool: five expressions and the budget.
const policyToolCount = 6

// benchmarkPolicies compares allowed calls without policies to the same calls with every policy template enabled.
// The calls rotate through policyToolCount tools. The result filter and the data-flow rule apply to all of them.
func benchmarkPolicies(b *bench) {
	plain, perTool, allTools := b.startServer(), b.startServer(), b.startServer()
	targets := []loadTarget{
		plain.newRotatingTarget("allowed call, no policies", false),
		perTool.newRotatingTarget("all templates, each on its own tool", true),
		allTools.newRotatingTarget("all templates, each on every tool", true),
	}
	perTool.createTemplatePolicies(func(index int) string { return fmt.Sprintf(`{"toolName": %q}`, formatPolicyToolName(index)) })
	allTools.createTemplatePolicies(func(int) string { return `{}` })
	for _, target := range targets {
		warmUp(target, 32, *warmUpDuration)
	}
	b.addComparison("the rate without policies", compareTargets(32, targets...))
}

// formatPolicyToolName returns the name of a read-only echo tool, for an index below policyToolCount.
func formatPolicyToolName(index int) string { return fmt.Sprint("echo_", 2*index+2) }

// newRotatingTarget returns a target whose arguments every template allows. With hasLabels, one tool sends data out and the others return private data.
func (s *server) newRotatingTarget(name string, hasLabels bool) loadTarget {
	connectionID := s.connectEcho("echo", fmt.Sprint("?tools=", 2*policyToolCount+1))
	catalog := s.admin.get("/api/tool-connections/" + connectionID + "/catalog")
	for index := 0; hasLabels && index < policyToolCount; index++ {
		label := "private_data"
		if index == 2 { // the tool of the email template
			label = "sends_out"
		}
		entryID := catalog.Get(fmt.Sprintf(`catalog.#(name==%q).id`, formatPolicyToolName(index))).String()
		s.admin.send(http.MethodPatch, "/api/tool-catalog-entries/"+entryID, `{"labels": [%q]}`, label)
	}
	gateway := s.createGateway(s.allowAllTools())
	fields := fmt.Sprintf(`, "path": "/srv/project/docs/report.md", "sql": "SELECT id, owner FROM orders WHERE status = 'open' ORDER BY id LIMIT 20",
		"to": ["support@example.com"], "cc": ["sales@example.com"], "start": %q, "amount": 12.5}`, time.Now().Format(time.RFC3339))
	return s.newTarget(name, func(n int64) {
		arguments := strings.TrimSuffix(formatArguments(n, 100), "}") + fields
		response := gateway.callTool("echo__"+formatPolicyToolName(int(n%policyToolCount)), arguments)
		requireField(response, "result.content.0.text", gjson.Get(arguments, "message").String())
	})
}

// createTemplatePolicies creates a policy from each template. A template that selects a tool gets formatSelectors(its index) instead.
// The budget's limit is raised, and the office hours are evaluated but never block, so that every call is allowed.
func (s *server) createTemplatePolicies(formatSelectors func(index int) string) {
	for index, template := range s.admin.get(s.toolsPath + "/policies/templates").Get("templates").Array() {
		body := template.Get("policy").Raw
		if index < policyToolCount {
			body = strings.Replace(body, template.Get("policy.selectors").Raw, formatSelectors(index), 1)
		}
		body = strings.NewReplacer(`"limit":500`, `"limit":1000000000`, `< 17)`, `< 17) && args.message == ''`).Replace(body)
		s.admin.createResource(s.toolsPath+"/policies", "%s", body)
	}
}
