package policy_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"toolgate/internal/policy"
)

// BenchmarkDecideWithTemplates decides an allowed call that no policy, one template, or every template selects.
func BenchmarkDecideWithTemplates(b *testing.B) {
	templates, err := os.ReadFile("../configuration/rules/templates.json")
	require.NoError(b, err)
	call := newCall(`{"path":"/srv/project/docs/report.md","sql":"SELECT id, owner FROM orders WHERE status = 'open' ORDER BY id LIMIT 20",
		"to":["support@example.com"],"cc":["sales@example.com"],"start":"2020-01-07T09:00:00Z","amount":12.5}`)
	runBenchmark := func(name string, rules ...rule) {
		engine := compileEngine(rules, allowAllProfiles)
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if decision := engine.Decide(call, now); decision.Effect != policy.Allow {
					b.Fatal(decision.Explanation)
				}
			}
		})
	}
	runBenchmark("none")
	var rules []rule
	for _, template := range gjson.ParseBytes(templates).Array() {
		r := rule{kind: template.Get("policy.policyType").Str, conditions: template.Get("policy.conditions").Raw, config: template.Get("policy.config").Raw}
		runBenchmark(template.Get("key").Str, r)
		rules = append(rules, r)
	}
	runBenchmark("all", rules...)
}
