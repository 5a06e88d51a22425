package policy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/policy"
)

// For every ordered pair of rules, a rule in shadow mode must decide as if disabled, and report the effect that it has when enforced.
func TestShadowPolicyReportsEffectWithoutChangingDecision(t *testing.T) {
	invalidRule := rule{kind: policy.TypeBlock, conditions: `{"unknown":1}`}
	kinds := []rule{allowRule, blockRule, approvalRule, approvalIfAllowedRule, rateLimitRule, invalidRule, blockRule.withArgumentConditions(`{"fieldEquals":{"a":"x"}}`), rateLimitRule.withArgumentConditions(`{"fieldGreaterThan":{"a":1}}`)}
	changedCount := 0
	for _, first := range kinds {
		for _, second := range kinds {
			for shadowed := range 2 {
				for _, profiles := range [][]policy.Profile{nil, allowAllProfiles} {
					compileVariant := func(shadow, disabled bool) *policy.Engine {
						stored := buildPolicies(first, second)
						stored[shadowed].Shadow, stored[shadowed].Disabled = shadow, disabled
						return policy.Compile(policy.Rules{CompanyID: company, Policies: stored, Profiles: profiles})
					}
					shadowEngine, enforcedEngine, disabledEngine := compileVariant(true, false), compileVariant(false, false), compileVariant(false, true)
					for _, arguments := range []string{`{}`, `{"a":"x"}`, `{"a":2}`} {
						call := newCall(arguments)
						actual, trace := shadowEngine.Explain(call, now)
						predicted := actual.Effect
						for _, shadow := range actual.Shadows {
							predicted = shadow.ShadowEffect
							assert.Equal(t, &predicted, trace[shadowed].WouldDecide)
						}
						if predicted != actual.Effect {
							changedCount++
						}
						assert.False(t, trace[shadowed].Decided)
						require.Equal(t, enforcedEngine.Decide(call, now).Effect, predicted, "%v %v %d %s", first, second, shadowed, arguments)
						actual.Shadows = nil
						require.Equal(t, disabledEngine.Decide(call, now), actual)
						require.Equal(t, disabledEngine.NewVisibilityFunc(call.Caller, now)(call.Tool), shadowEngine.NewVisibilityFunc(call.Caller, now)(call.Tool))
						require.Empty(t, compileVariant(true, true).Decide(call, now).Shadows)
					}
				}
			}
		}
	}
	assert.Positive(t, changedCount)
}

func TestShadowLeavesLaterPoliciesReachable(t *testing.T) {
	stored := buildPolicies(blockRule, allowRule)
	stored[0].Shadow = true
	assert.Empty(t, policy.FindUnreachable(stored, newTestID(100)))
}
