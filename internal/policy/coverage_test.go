package policy_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// newNumberedTool returns tool n of a catalog with perConnection tools per connection and two connections per application.
func newNumberedTool(n, perConnection int) *policy.Tool {
	return &policy.Tool{
		EntryID: newTestID(100_000 + n), ConnectionID: newTestID(1000 + n/perConnection), ApplicationID: newTestID(2000 + n/perConnection/2),
		Name: fmt.Sprint("tool", n%perConnection), Scope: fmt.Sprint("app.", n), Risk: policy.RiskRead, Installs: &policy.Installs{Company: true},
	}
}

func TestCoverageMatchesDecisions(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tools := make([]*policy.Tool, drawOneOf(t, 1, 12, 70))
		for n := range tools {
			tool := newNumberedTool(n, 3)
			tool.Risk, tool.Removed = drawOneOf(t, policy.RiskRead, policy.RiskWrite), drawOneOf(t, false, false, false, true)
			tool.PendingReviewSince, tools[n] = drawOneOf(t, time.Time{}, time.Time{}, now), tool
		}
		p := newProfile(policy.TargetCompany, drawOneOf(t, false, true), rapid.SliceOfN(rapid.Custom(func(t *rapid.T) policy.Entry {
			tool := drawOneOf(t, tools...)
			return drawOneOf(t, newIncludeEntry, newExcludeEntry)(drawEntrySelector(t, tool))
		}), 0, 4).Draw(t, "entries")...)

		engine := compileEngine(nil, []policy.Profile{p})
		isAllowed := func(tool policy.Tool) bool {
			call := newCall("{}")
			call.Tool = &tool
			return engine.Decide(call, now).Allowed
		}
		var expected policy.Coverage
		applications := map[ids.UUID]bool{}
		coverage := p.ComputeCoverage(policy.NewInventory(tools))
		for _, tool := range tools {
			accepted := *tool
			accepted.PendingReviewSince = time.Time{}
			if isAllowed(*tool) {
				expected.Allowed++
				applications[tool.ApplicationID] = true
				require.NotContains(t, coverage.Pending, tool)
			} else if isAllowed(accepted) {
				require.Contains(t, coverage.Pending, tool)
			}
			if !tool.Removed {
				expected.Total++
			}
		}
		expected.Applications, expected.Pending = len(applications), coverage.Pending
		require.Equal(t, expected, coverage)
	})
}

func drawEntrySelector(t *rapid.T, tool *policy.Tool) (selectorType, value string) {
	selector := drawOneOf(t,
		[2]string{policy.ByApplication, string(tool.ApplicationID)}, [2]string{policy.ByConnection, string(tool.ConnectionID)},
		[2]string{policy.ByCatalogEntry, string(tool.EntryID)}, [2]string{policy.ByRiskLevel, string(tool.Risk)},
		[2]string{policy.ByToolName, tool.Name}, [2]string{policy.ByToolName, tool.Scope})
	return selector[0], selector[1]
}

func BenchmarkCoverageOf50ProfilesWith10000Tools(b *testing.B) {
	tools := make([]*policy.Tool, 10_000)
	for n := range tools {
		tools[n] = newNumberedTool(n, 100)
	}
	inventory := policy.NewInventory(tools)
	for b.Loop() {
		for n := range 50 {
			newProfile("", false, policy.Entry{SelectorType: policy.ByConnection, Value: string(newTestID(1000 + n))}).ComputeCoverage(inventory)
		}
	}
}
