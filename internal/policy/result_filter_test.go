package policy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

var resultFilterRule = rule{kind: policy.TypeResultFilter, config: `{"detectors":["email"]}`}

func TestResultFilterAppliesAtAnyPriorityAndNeverDecides(t *testing.T) {
	conditionalFilter := resultFilterRule.withArgumentConditions(`{"fieldEquals":{"scope":"all"}}`)
	for name, test := range map[string]struct {
		rules           []rule
		arguments       string
		expectedEffect  policy.Effect
		expectedFilters []ids.UUID
	}{
		"alone":                   {[]rule{resultFilterRule}, `{}`, policy.Deny, nil},
		"before a block policy":   {[]rule{resultFilterRule, blockRule}, `{}`, policy.Deny, nil},
		"after an allow policy":   {[]rule{allowRule, resultFilterRule, resultFilterRule}, `{}`, policy.Allow, []ids.UUID{newTestID(101), newTestID(102)}},
		"after an approval":       {[]rule{approvalRule, resultFilterRule}, `{}`, policy.RequireApproval, []ids.UUID{newTestID(101)}},
		"after a trust rule":      {[]rule{exactTrustRule, resultFilterRule}, `{}`, policy.Allow, []ids.UUID{newTestID(101)}},
		"for another tool":        {[]rule{allowRule, resultFilterRule.withSelectors(`{"toolName":"read"}`)}, `{}`, policy.Allow, nil},
		"false condition":         {[]rule{allowRule, conditionalFilter}, `{"scope":"own"}`, policy.Allow, nil},
		"indeterminate condition": {[]rule{allowRule, conditionalFilter}, `{"Scope":"all"}`, policy.Allow, []ids.UUID{newTestID(101)}},
		"invalid stored config":   {[]rule{allowRule, {kind: policy.TypeResultFilter, config: `{"patterns":["("]}`}}, `{}`, policy.Deny, nil},
	} {
		decision := compileEngine(test.rules, nil).Decide(newCall(test.arguments), now)
		assert.Equal(t, test.expectedEffect, decision.Effect, name)
		assert.Equal(t, test.expectedFilters, decision.ResultFilterIDs, name)
	}

	call := newCall(`{}`)
	listing := compileEngine([]rule{allowRule, conditionalFilter}, nil).DecideListing(call.Tool, call.Caller, now)
	assert.Equal(t, []ids.UUID{newTestID(101)}, listing.ResultFilterIDs, "a listing has no arguments to test")
	assert.Empty(t, policy.FindAllUnreachable(buildPolicies(resultFilterRule, allowRule, resultFilterRule)))
}
