package policy_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1") // command-line flags are parsed later, and override both
	_ = flag.Set("rapid.checks", "300")
	m.Run()
}

func drawOneOf[T any](t *rapid.T, options ...T) T {
	return rapid.SampledFrom(options).Draw(t, "option")
}

// selector is a JSON member of a policy's selectors, with a reference implementation of it.
type selector struct {
	json    string
	matches func(policy.Call) bool
}

func drawSelector(t *rapid.T) selector {
	key := drawOneOf(t, "toolName", "riskLevel", "agentId", "connectionId")
	pool := map[string][]string{
		"toolName": {"a", "b", "wiki.a", "wiki__c"}, "riskLevel": {"read", "write", "high"},
		"agentId": {string(agent), string(otherID)}, "connectionId": {string(connection), string(otherID)},
	}[key]
	values := rapid.SliceOfN(rapid.SampledFrom(pool), 1, 2).Draw(t, "values")
	text := fmt.Sprintf(`"%ss":["%s"]`, key, strings.Join(values, `","`))
	if len(values) == 1 {
		text = fmt.Sprintf("%q:%q", key, values[0])
	}
	return selector{text, func(c policy.Call) bool {
		actual := map[string][]string{
			"toolName": {c.Tool.Name, c.Tool.GatewayName, c.Tool.Scope}, "riskLevel": {string(c.Tool.Risk)},
			"agentId": {string(c.Caller.AgentID)}, "connectionId": {string(c.Tool.ConnectionID)},
		}[key]
		return slices.ContainsFunc(actual, func(v string) bool { return slices.Contains(values, v) })
	}}
}

func drawCall(t *rapid.T) policy.Call {
	call, name := newCall("{}"), drawOneOf(t, "a", "b", "c")
	call.Tool.Name, call.Tool.GatewayName, call.Tool.Scope = name, "wiki__"+name, "wiki."+name
	call.Tool.Risk = drawOneOf(t, policy.RiskRead, policy.RiskWrite, policy.RiskHigh)
	call.Tool.ConnectionID, call.Caller.AgentID = drawOneOf(t, connection, otherID), drawOneOf(t, agent, otherID, "")
	return call
}

func TestRuleIndexMatchesLinearScan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rules := make([]rule, drawOneOf(t, 3, 10, 64, 65, 140))
		selectors := make([][]selector, len(rules))
		for i := range rules {
			selectors[i] = rapid.SliceOfNDistinct(rapid.Custom(drawSelector), 1, 3, func(s selector) string {
				return strings.Split(s.json, ":")[0]
			}).Draw(t, "selectors")
			var members []string
			for _, s := range selectors[i] {
				members = append(members, s.json)
			}
			rules[i] = drawOneOf(t, rateLimitRule, rateLimitRule, allowRule, approvalRule, blockRule).withSelectors("{" + strings.Join(members, ",") + "}")
		}
		stored := buildPolicies(rules...)
		for i := range stored {
			stored[i].Disabled = drawOneOf(t, false, false, false, true)
		}
		engine := policy.Compile(policy.Rules{Policies: rapid.Permutation(stored).Draw(t, "order")})

		for range 5 {
			call := drawCall(t)
			var decidingPolicyIDs, limits []ids.UUID
			effect := policy.Deny
			for i, p := range stored {
				switch {
				case p.Disabled || slices.ContainsFunc(selectors[i], func(s selector) bool { return !s.matches(call) }):
				case p.Type == policy.TypeRateLimit:
					limits = append(limits, p.ID)
				case decidingPolicyIDs == nil:
					decidingPolicyIDs = []ids.UUID{p.ID}
					effect = map[string]policy.Effect{"allow": policy.Allow, "require_approval": policy.RequireApproval}[p.Type]
				}
			}
			d := engine.Decide(call, now)
			require.Equal(t, decidingPolicyIDs, d.MatchedPolicyIDs)
			require.Equal(t, effect, d.Effect)
			if effect != policy.Deny {
				var limitPolicyIDs []ids.UUID
				for _, l := range d.Limits {
					limitPolicyIDs = append(limitPolicyIDs, l.PolicyID)
				}
				require.Equal(t, limits, limitPolicyIDs)
			}
		}
	})
}

// sampleValues has a value from each equivalence class of drawPredicates. The empty string omits the field.
var sampleValues = []string{``, `0`, `1`, `1.5`, `2`, `3`, `"x"`, `"xy"`, `"y"`, `"z"`, `true`, `false`, `null`, `[1]`, `[]`}

func drawPredicates(t *rapid.T) string {
	predicates := rapid.SliceOfNDistinct(rapid.SampledFrom([]string{
		`"fieldEquals":{"F":1}`, `"fieldEquals":{"F":"x"}`, `"fieldEquals":{"F":true}`, `"fieldEquals":{"F":null}`, `"fieldEquals":{"F":[1]}`,
		`"fieldNotEquals":{"F":2}`, `"fieldNotEquals":{"F":"y"}`, `"fieldIn":{"F":[1,"y"]}`, `"fieldMatches":{"F":"^x"}`,
		`"fieldGreaterThan":{"F":1}`, `"fieldGreaterThan":{"F":2}`, `"fieldLessThan":{"F":1}`, `"fieldLessThan":{"F":2}`,
		`"fieldExists":["F"]`, `"fieldAbsent":["F"]`,
	}), 1, 2, func(s string) string { return strings.Split(s, ":")[0] }).Draw(t, "predicates")
	for i := range predicates {
		predicates[i] = strings.Replace(predicates[i], "F", drawOneOf(t, "a", "a", "b"), 1)
	}
	return "{" + strings.Join(predicates, ",") + "}"
}

func drawEngine(t *rapid.T) *policy.Engine {
	rules := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) rule {
		r := drawOneOf(t, blockRule, allowRule, blockRule, approvalRule, approvalIfAllowedRule, rateLimitRule, exactTrustRule)
		if drawOneOf(t, false, false, true) {
			r = r.withSelectors("{" + drawSelector(t).json + "}")
		}
		if drawOneOf(t, true, true, true, false) {
			r = r.withArgumentConditions(drawPredicates(t))
		}
		return r
	}), 0, 5).Draw(t, "rules")
	entries := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) policy.Entry {
		e := drawOneOf(t, newIncludeEntry("connection", "$connection"), newExcludeEntry("application", "$application"), newIncludeEntry("tool_name", "a"), newExcludeEntry("risk_level", "high"))
		if drawOneOf(t, true, false) {
			e = withConditions(e, allowRule.withArgumentConditions(drawPredicates(t)).conditions)
		}
		return e
	}), 0, 2)
	profiles := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) policy.Profile {
		return newProfile(drawOneOf(t, "company", "agent", ""), drawOneOf(t, true, false), entries.Draw(t, "entries")...)
	}), 0, 3).Draw(t, "profiles")
	return compileEngine(rules, profiles, drawOneOf(t, `{"allow":[]}`, `{"allow":"tool:b"}`))
}

func TestVisibilityMatchesExhaustiveEvaluation(t *testing.T) {
	var argumentSamples []string
	for _, a := range sampleValues {
		for _, b := range append(sampleValues, `0,"A":1`) {
			members := slices.DeleteFunc([]string{`"a":` + a, `"b":` + b}, func(m string) bool { return strings.HasSuffix(m, ":") })
			argumentSamples = append(argumentSamples, "{"+strings.Join(members, ",")+"}")
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		engine, first := drawEngine(t), drawCall(t)
		if mode := drawOneOf(t, "", "", policy.GatewayOnly, policy.ContextThenGateway, policy.GatewayThenContext); mode != "" {
			setGateway(mode)(&first)
		}
		getVisibility := engine.NewVisibilityFunc(first.Caller, now)
		for range 3 {
			call := drawCall(t)
			call.Caller = first.Caller
			call.Tool.VersionHash = drawOneOf(t, "v1", "v2")
			drawOneOf(t, func(*policy.Call) {}, func(*policy.Call) {}, markChanged, markPendingReview, markAlwaysRequiresApproval)(&call)
			expected := policy.Hidden
			for _, arguments := range argumentSamples {
				for _, call.ArgumentsHash = range []string{"h1", "h2"} {
					call.Arguments = []byte(arguments)
					switch engine.Decide(call, now).Effect {
					case policy.Allow:
						expected = max(expected, policy.Allowed)
					case policy.RequireApproval:
						expected = policy.MayRequireApproval
					}
				}
			}
			require.Equal(t, expected, getVisibility(call.Tool))
		}
	})
}

func TestToolVisibility(t *testing.T) {
	lessThan := func(n string) string { return `{"fieldLessThan":{"amount":` + n + `}}` }
	for name, c := range map[string]struct {
		rules    []rule
		expected policy.Visibility
	}{
		"allowed for some amounts":         {[]rule{allowRule.withArgumentConditions(lessThan("100"))}, policy.Allowed},
		"blocked for all allowed amounts":  {[]rule{blockRule.withArgumentConditions(lessThan("200")), allowRule.withArgumentConditions(lessThan("100"))}, policy.Hidden},
		"blocked for some allowed amounts": {[]rule{blockRule.withArgumentConditions(lessThan("99.9")), allowRule.withArgumentConditions(lessThan("100"))}, policy.Allowed},
		"approval for the other amounts":   {[]rule{allowRule.withArgumentConditions(lessThan("100")), approvalRule}, policy.MayRequireApproval},
		"blocked if present or absent":     {[]rule{blockRule.withArgumentConditions(`{"fieldExists":["a"]}`), blockRule.withArgumentConditions(`{"fieldAbsent":["a"]}`), allowRule}, policy.Hidden},
		"a rate limit has no effect":       {[]rule{rateLimitRule, allowRule}, policy.Allowed},
		"onlyIfAllowed without an allow":   {[]rule{approvalIfAllowedRule}, policy.Hidden},
	} {
		call := newCall("")
		require.Equal(t, c.expected, compileEngine(c.rules, nil).NewVisibilityFunc(call.Caller, now)(call.Tool), name)
	}
}

// The reference result evaluates each rule alone as a profile entry, which bypasses the field index.
func TestFieldIndexMatchesLinearScan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rules := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) rule { return approvalRule.withArgumentConditions(drawPredicates(t)) }), 1, 8).Draw(t, "rules")
		call := newCall(fmt.Sprintf(`{%q:%s,"b":%s}`, drawOneOf(t, "a", "a", "a", "A", "c"), drawOneOf(t, sampleValues[1:]...), drawOneOf(t, sampleValues[1:]...)))
		isAllowed := func(defaultAllow bool, e policy.Entry, r rule) bool {
			return compileEngine(nil, []policy.Profile{newProfile("company", defaultAllow, withConditions(e, r.conditions))}).Decide(call, now).Allowed
		}
		expected, decidingPolicyIDs := onMismatch, []ids.UUID(nil)
		if index := slices.IndexFunc(rules, func(r rule) bool { return !isAllowed(true, newExcludeEntry("tool_name", "write"), r) }); index >= 0 {
			expected, decidingPolicyIDs = onIndeterminate, []ids.UUID{newTestID(100 + index)}
			if isAllowed(false, newIncludeEntry("tool_name", "write"), rules[index]) {
				expected = onMatch
			}
		}
		d := compileEngine(rules, allowAllProfiles).Decide(call, now)
		require.Equal(t, expected, d.Effect)
		require.Equal(t, decidingPolicyIDs, d.MatchedPolicyIDs)
	})
}
