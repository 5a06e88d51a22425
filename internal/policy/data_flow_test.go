package policy_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy"
)

var (
	dataFlowRule      = rule{kind: policy.TypeDataFlow}
	dataFlowBlockRule = rule{kind: policy.TypeDataFlow, config: `{"action":"block"}`}
)

func newDataFlowCall(toolLabels, heldLabels policy.Labels, mode policy.DataFlowMode) policy.Call {
	call := newCall(`{"to":"a"}`)
	call.DataFlow = policy.DataFlow{ToolLabels: toolLabels, HeldLabels: heldLabels, ConnectionMode: mode}
	return call
}

func TestDataFlowRulesOnlyTightenDecision(t *testing.T) {
	const off, approval = policy.DataFlowOff, policy.DataFlowRequireApproval
	for name, test := range map[string]struct {
		rules          []rule
		mode           policy.DataFlowMode
		expectedReason string
	}{
		"no rule":                 {nil, off, policy.ReasonProfile},
		"connection":              {nil, approval, policy.ReasonDataFlowApproval},
		"connection in shadow":    {nil, policy.DataFlowShadow, policy.ReasonProfile},
		"after an allow policy":   {[]rule{allowRule, dataFlowRule}, off, policy.ReasonDataFlowApproval},
		"after a trust rule":      {[]rule{exactTrustRule}, approval, policy.ReasonDataFlowApproval},
		"before a block policy":   {[]rule{dataFlowRule, blockRule}, approval, policy.ReasonBlocked},
		"with an approval policy": {[]rule{dataFlowRule, approvalRule}, approval, policy.ReasonApprovalPolicy},
		"stricter policy":         {[]rule{approvalRule, dataFlowRule, dataFlowBlockRule}, approval, policy.ReasonDataFlowBlocked},
		"stricter connection":     {[]rule{dataFlowRule}, policy.DataFlowBlock, policy.ReasonDataFlowBlocked},
		"false condition":         {[]rule{dataFlowBlockRule.withArgumentConditions(`{"fieldEquals":{"to":"b"}}`)}, off, policy.ReasonProfile},
		"indeterminate condition": {[]rule{dataFlowRule.withArgumentConditions(`{"fieldGreaterThan":{"to":1}}`)}, off, policy.ReasonBlocked},
	} {
		engine := compileEngine(test.rules, allowAllProfiles)
		decision, trace := engine.Explain(newDataFlowCall(policy.SendsOut, policy.ResultLabels, test.mode), now)
		assert.Equal(t, test.expectedReason, decision.ReasonCode, name)
		assert.Len(t, slices.DeleteFunc(trace, func(step policy.Step) bool { return !step.Decided }), 1, name)
		assert.Empty(t, decision.TrustRuleID, name)
	}
	call := newDataFlowCall(policy.SendsOut, policy.ResultLabels, approval)
	assert.Equal(t, policy.ReasonDefault, compileEngine([]rule{dataFlowRule}, nil).Decide(call, now).ReasonCode, "a data-flow rule permits nothing")
}

func TestDataFlowRuleNeedsAllThreeLabels(t *testing.T) {
	engine := compileEngine([]rule{dataFlowBlockRule}, allowAllProfiles)
	for toolLabels := range policy.Labels(8) {
		for heldLabels := range policy.Labels(4) {
			isRestricted := toolLabels >= policy.SendsOut && heldLabels == policy.ResultLabels
			assert.Equal(t, !isRestricted, engine.Decide(newDataFlowCall(toolLabels, heldLabels, policy.DataFlowBlock), now).Allowed, "%03b %03b", toolLabels, heldLabels)
		}
	}
}

func TestDataFlowRulesInShadowMode(t *testing.T) {
	policies := buildPolicies(dataFlowBlockRule, allowRule)
	policies[0].Shadow = true
	decision := policy.Compile(policy.Rules{Policies: policies}).Decide(newDataFlowCall(policy.SendsOut, policy.ResultLabels, policy.DataFlowShadow), now)
	assert.True(t, decision.Allowed)
	assert.Equal(t, []policy.ShadowResult{
		{PolicyID: policies[0].ID, ActualEffect: policy.Allow, ShadowEffect: policy.Deny, SavedAt: yesterday},
		{ConnectionID: connection, ActualEffect: policy.Allow, ShadowEffect: policy.RequireApproval, SavedAt: policy.ConnectionRuleVersion},
	}, decision.Shadows)
}

func TestDataFlowPolicyValidation(t *testing.T) {
	for _, config := range []string{`{"action":"allow"}`, `{"action":"shadow"}`, `{"action":null}`, `{"limit":1}`} {
		assert.Error(t, policy.Policy{Type: policy.TypeDataFlow, Config: expandJSON(config)}.Validate(), config)
	}
	assert.Empty(t, policy.FindAllUnreachable(buildPolicies(dataFlowRule, allowRule, dataFlowBlockRule)))
}
