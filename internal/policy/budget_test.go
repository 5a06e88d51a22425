package policy_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/policy"
)

func newBudgetRule(extraFields string) rule {
	return rule{kind: policy.TypeBudget, config: `{"amount":"args.amount","limit":500,"windowSeconds":86400` + extraFields + `}`}
}

func TestInvalidBudgetConfigIsRejected(t *testing.T) {
	const format = `{"amount":"args.amount","limit":%s,"windowSeconds":60}`
	configs := []string{`{}`, `{"amount":"'text'","limit":1,"windowSeconds":60}`, newBudgetRule(`,"onExceeded":"allow"`).config, newBudgetRule(`,"other":1`).config}
	for _, limit := range []string{`0`, `-1`, `"5"`, `null`, `1e18`, `1e-19`, `1e999999999999`} {
		configs = append(configs, fmt.Sprintf(format, limit))
	}
	for _, config := range configs {
		assert.Error(t, policy.Policy{Type: policy.TypeBudget, Config: expandJSON(config)}.Validate(), config)
	}
	config, err := policy.ParseBudgetConfig(expandJSON(`{"amount":"1","limit":1.2050e2,"windowSeconds":60,"keyBy":["tool","company","agent","tool"]}`))
	require.NoError(t, err)
	assert.Equal(t, policy.BudgetConfig{Amount: "1", Limit: "120.5", WindowSeconds: 60, KeyBy: []string{"company", "agent", "tool"}, OnExceeded: policy.Deny}, config)
}

func TestBudgetAppliesAtAnyPriorityAndPermitsNothing(t *testing.T) {
	call, approvalBudget := newCall(`{"amount":0.3}`), newBudgetRule(`,"onExceeded":"require_approval"`)
	assert.Equal(t, policy.ReasonDefault, compileEngine([]rule{approvalBudget}, nil).Decide(call, now).ReasonCode)

	engine := compileEngine([]rule{exactTrustRule, approvalBudget, newBudgetRule("")}, nil)
	decision := engine.Decide(call, now)
	require.Len(t, decision.Budgets, 2)
	for totals, expected := range map[[2]policy.Amount]string{
		{"499.7", "499.7"}: policy.ReasonTrustRule, {"499.71", "0"}: policy.ReasonBudgetApproval, {"500", "500"}: policy.ReasonBudgetExceeded,
	} {
		states := []policy.BudgetState{{BudgetCharge: decision.Budgets[0], Used: totals[0]}, {BudgetCharge: decision.Budgets[1], Used: totals[1]}}
		assert.Equal(t, expected, decision.ApplyBudgets(states).ReasonCode, totals)
	}

	assert.Equal(t, policy.MayRequireApproval, compileEngine([]rule{approvalBudget}, allowAllProfiles).NewVisibilityFunc(call.Caller, now)(call.Tool))
	assert.Equal(t, policy.Allowed, compileEngine([]rule{newBudgetRule("")}, allowAllProfiles).NewVisibilityFunc(call.Caller, now)(call.Tool))
}

func TestWaiverReplacesOnlyOneApproval(t *testing.T) {
	expiresAt := now.Add(time.Hour)
	waiver := newTrustRule("v1", fmt.Sprintf(`"argumentFilters":{"allowAny":true},"expiresAt":%q,"waiver":{"policyId":%q,"userId":"$user"}`,
		expiresAt.Format(time.RFC3339), newTestID(101)))
	const largeAmount = `{"fieldGreaterThan":{"amount":100}}`
	for name, test := range map[string]struct {
		rules    []rule
		modify   func(*policy.Call)
		elapsed  time.Duration
		expected policy.Effect
	}{
		"the waived policy":      {rules: []rule{approvalRule}, expected: policy.Allow},
		"after its expiry":       {rules: []rule{approvalRule}, elapsed: time.Hour, expected: policy.RequireApproval},
		"another user":           {rules: []rule{approvalRule}, modify: func(c *policy.Call) { c.Caller.UserID = otherID }, expected: policy.RequireApproval},
		"another tool version":   {rules: []rule{approvalRule}, modify: func(c *policy.Call) { c.Tool.VersionHash = "v2" }, expected: policy.RequireApproval},
		"AlwaysRequiresApproval": {rules: []rule{approvalRule}, modify: func(c *policy.Call) { c.Tool.AlwaysRequiresApproval = true }, expected: policy.RequireApproval},
		"a data-flow rule": {rules: []rule{approvalRule, {kind: policy.TypeDataFlow}}, expected: policy.RequireApproval, modify: func(c *policy.Call) {
			c.DataFlow = policy.DataFlow{ToolLabels: policy.SendsOut, HeldLabels: policy.ResultLabels}
		}},
		"another policy":             {rules: []rule{rateLimitRule, approvalRule}, expected: policy.RequireApproval},
		"a later argument condition": {rules: []rule{approvalRule, approvalRule.withArgumentConditions(largeAmount)}, expected: policy.RequireApproval},
		"a later block":              {rules: []rule{approvalRule, blockRule.withArgumentConditions(largeAmount)}, expected: policy.RequireApproval},
		"a quorum":                   {rules: []rule{approvalRule, {kind: policy.TypeRequireApproval, config: `{"requiredApprovals":2}`}}, expected: policy.RequireApproval},
		"a call without permission":  {rules: []rule{approvalIfAllowedRule}, expected: policy.Deny},
	} {
		call := newCall(`{"amount":200}`)
		if test.modify != nil {
			test.modify(&call)
		}
		assert.Equal(t, test.expected, compileEngine(append([]rule{waiver}, test.rules...), nil).Decide(call, now.Add(test.elapsed)).Effect, name)
	}
}
