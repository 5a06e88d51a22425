package policy_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"toolgate/internal/policy"
)

// newBenchmarkTool returns tool n of a company with 10,000 tools on 100 connections, 200 agents and 1,000 policies.
func newBenchmarkTool(n int) *policy.Tool {
	name, key := fmt.Sprint("tool", n), fmt.Sprint("app", n/100)
	return &policy.Tool{
		EntryID: newTestID(10_000 + n), ConnectionID: newTestID(3000 + n/100), ApplicationID: newTestID(4000 + n/100), ApplicationKey: key,
		Name: name, GatewayName: key + "__" + name, Scope: key + "." + name, Installs: &policy.Installs{Company: true},
		Risk: []policy.Risk{policy.RiskRead, policy.RiskWrite, policy.RiskDestructive}[n%3],
	}
}

var benchmarkScenarios = map[string]func(i int) rule{
	"by tool": func(i int) rule { return approvalRule.withSelectors(fmt.Sprintf(`{"toolName":"tool%d"}`, i*10)) },
	"by agent": func(i int) rule {
		return approvalRule.withSelectors(fmt.Sprintf(`{"agentId":%q,"riskLevel":"destructive"}`, newTestID(5000+i%200)))
	},
	"by connection and risk": func(i int) rule {
		return []rule{approvalRule, allowRule, rateLimitRule}[i%3].withSelectors(fmt.Sprintf(`{"connectionId":%q,"riskLevels":["write","destructive"]}`, newTestID(3000+i%100)))
	},
	"by connection with conditions": func(i int) rule {
		return blockRule.withSelectors(fmt.Sprintf(`{"connectionId":%q}`, newTestID(3000+i%100))).
			withArgumentConditions(fmt.Sprintf(`{"fieldGreaterThan":{"amount":%d},"fieldMatches":{"to.address":"@example\\.org$"}}`, i))
	},
	"100 thresholds on every call": func(i int) rule {
		if i%10 > 0 {
			return approvalRule.withSelectors(fmt.Sprintf(`{"toolName":"tool%d"}`, i*10))
		}
		return blockRule.withArgumentConditions(fmt.Sprintf(`{"fieldGreaterThan":{"amount":%d}}`, 1000+i))
	},
	"1000 thresholds on every call": func(i int) rule {
		return blockRule.withArgumentConditions(fmt.Sprintf(`{"fieldGreaterThan":{"amount":%d}}`, 1000+i))
	},
	"1000 values on every call": func(i int) rule {
		return blockRule.withArgumentConditions(fmt.Sprintf(`{"fieldEquals":{"account":"frozen-%d"}}`, i))
	},
}

func runScenarios(b *testing.B, run func(*testing.B, *policy.Engine, []*policy.Tool)) {
	tools, benchmarkProfile := make([]*policy.Tool, 10_000), newProfile(policy.TargetCompany, false)
	for n := range tools {
		tools[n] = newBenchmarkTool(n)
		benchmarkProfile.Entries = append(benchmarkProfile.Entries, newIncludeEntry(policy.ByCatalogEntry, string(tools[n].EntryID)))
	}
	for _, name := range slices.Sorted(maps.Keys(benchmarkScenarios)) {
		rules := make([]rule, 1000)
		for i := range rules {
			rules[i] = benchmarkScenarios[name](i)
		}
		engine := compileEngine(rules, []policy.Profile{benchmarkProfile})
		b.Run(name, func(b *testing.B) { run(b, engine, tools) })
	}
}

func BenchmarkDecide(b *testing.B) {
	runScenarios(b, func(b *testing.B, engine *policy.Engine, tools []*policy.Tool) {
		call := newCall(`{"account":"active-1","amount":250.5,"to":{"address":"payer@example.com"},"memo":"Invoice 42"}`)
		call.Caller.AgentID = newTestID(5007)
		for n := 0; b.Loop(); n += 7919 {
			call.Tool = tools[n%len(tools)]
			if engine.Decide(call, now).Effect == policy.Deny {
				b.Fatal("unexpected denial, which skips most of the evaluation")
			}
		}
	})
}

func BenchmarkList1000Tools(b *testing.B) {
	runScenarios(b, func(b *testing.B, engine *policy.Engine, tools []*policy.Tool) {
		caller := policy.Caller{ActorType: policy.ActorAgent, AgentID: newTestID(5007)}
		for b.Loop() {
			getVisibility := engine.NewVisibilityFunc(caller, now)
			for _, tool := range tools[:1000] {
				if getVisibility(tool) == policy.Hidden {
					b.Fatal("unexpected hidden tool")
				}
			}
		}
	})
}
