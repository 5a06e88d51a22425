package policy_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy"
)

func formatExpression(source string) string { return fmt.Sprintf(`{"expression":%q}`, source) }

func (r rule) withExpression(source string) rule {
	r.conditions = formatExpression(source)
	return r
}

func TestExpressionErrorDeniesForEveryPolicyType(t *testing.T) {
	for _, r := range []rule{allowRule, blockRule, approvalRule, approvalIfAllowedRule, rateLimitRule, exactTrustRule} {
		engine := compileEngine([]rule{r.withExpression("args.amount > 5")}, allowAllProfiles)
		assert.Equal(t, policy.ReasonProfile, engine.Decide(newCall(`{"amount":5}`), now).ReasonCode, r.kind)
		decision, steps := engine.Explain(newCall(`{"amount":"6"}`), now)
		assert.Equal(t, policy.Deny, decision.Effect, r.kind)
		assert.Contains(t, decision.Explanation, `The expression of the policy "policy 0" failed`)
		assert.Equal(t, "The condition args.amount > 5 failed: line 1, column 13: the operator does not apply to string and int.", steps[0].Reason)
	}
}

func TestExpressionInProfileEntry(t *testing.T) {
	include := withConditions(newIncludeEntry(policy.ByToolName, "write"), formatExpression("args.amount <= 5"))
	for _, defaultAllow := range []bool{false, true} {
		engine := compileEngine(nil, []policy.Profile{newProfile(policy.TargetCompany, defaultAllow, include)})
		assert.True(t, engine.Decide(newCall(`{"amount":5}`), now).Allowed)
		assert.Equal(t, defaultAllow, engine.Decide(newCall(`{"amount":5.01}`), now).Allowed)
		assert.False(t, engine.Decide(newCall(`{}`), now).Allowed)
	}
}

func TestExpressionErrorInShadowModeDeniesNothing(t *testing.T) {
	policies := buildPolicies(allowRule.withExpression("args.amount > 5"), allowRule)
	policies[0].Shadow = true
	decision := policy.Compile(policy.Rules{CompanyID: company, Policies: policies}).Decide(newCall(`{}`), now)
	assert.True(t, decision.Allowed)
	if assert.Len(t, decision.Shadows, 1) {
		assert.Equal(t, policy.Deny, decision.Shadows[0].ShadowEffect)
	}
}

func TestExpressionInListing(t *testing.T) {
	call, readTool := newCall(""), newCall("").Tool
	readTool.Name = "read"
	for r, expected := range map[rule][2]policy.Visibility{
		blockRule.withExpression(`args.amount > 5`):                            {policy.Allowed, policy.Allowed},
		blockRule.withExpression(`tool.name == "write" || args.amount > 5`):    {policy.Hidden, policy.Allowed},
		approvalRule.withExpression(`args.amount > 5 && tool.name == "write"`): {policy.MayRequireApproval, policy.Allowed},
		blockRule.withExpression(`now.getHours("Europe/Berlin") == 13`):        {policy.Hidden, policy.Hidden},
		allowRule.withExpression(`caller.groups[0] == "finance"`):              {policy.Hidden, policy.Hidden},
	} {
		getVisibility := compileEngine([]rule{r}, allowAllProfiles).NewVisibilityFunc(call.Caller, now)
		assert.Equal(t, expected, [2]policy.Visibility{getVisibility(call.Tool), getVisibility(readTool)}, r.conditions)
	}
	engine := compileEngine([]rule{blockRule.withExpression(`caller.tokenId == "" && now.getMinutes() > 30`)}, nil)
	assert.True(t, engine.SelectsTokens())
	assert.Equal(t, now.Add(time.Minute), engine.GetNextTimeBoundary(now))
}
