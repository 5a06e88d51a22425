package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"toolgate/internal/platform/ids"
	"toolgate/internal/policy/expression"
)

// The reason codes of budget policies.
const (
	ReasonBudgetAmount   = "deny_budget_amount"
	ReasonBudgetExceeded = "deny_budget_exceeded"
	ReasonBudgetApproval = "requires_approval_budget"
)

// budget is the compiled config of a budget policy.
type budget struct {
	BudgetConfig
	program *expression.Program
}

func compileBudget(raw jsontext.Value) (*budget, error) {
	config, err := ParseBudgetConfig(raw)
	if err != nil {
		return nil, err
	}
	program, err := compileAmount("config.amount", config.Amount)
	return &budget{config, program}, err
}

// BudgetCharge is the amount that a call adds to one bucket of a budget. The engine stores no totals.
type BudgetCharge struct {
	PolicyID      ids.UUID `json:"policyId"`
	PolicyName    string   `json:"policyName"`
	BucketKey     string   `json:"bucketKey"`
	Amount        Amount   `json:"amount"`
	Limit         Amount   `json:"limit"`
	WindowSeconds int      `json:"windowSeconds"`
	OnExceeded    Effect   `json:"onExceeded"`
}

// BudgetState is a charge with its bucket's total in the current window.
type BudgetState struct {
	BudgetCharge
	Used     Amount    `json:"used"` // by other calls
	Reserved Amount    `json:"-"`    // by this call, in an earlier decision
	ResetsAt time.Time `json:"resetsAt"`
}

// IsExceeded reports whether the charge increases the total to more than the limit. The SQL function reserve_budget has the same condition.
func (s BudgetState) IsExceeded() bool {
	amount := s.Amount.toDecimal()
	return amount.GreaterThan(s.Reserved.toDecimal()) && amount.Add(s.Used.toDecimal()).GreaterThan(s.Limit.toDecimal())
}

// DescribeExcess returns the explanation of an exceeded budget.
func (s BudgetState) DescribeExcess() string {
	return fmt.Sprintf("The amount %s exceeds the budget %q: %s.", s.Amount, s.PolicyName, s.describeUsage())
}

func (s BudgetState) describeUsage() string {
	return fmt.Sprintf("%s of %s is used, and %s remains until %s", s.Used, s.Limit, s.Limit.GetRemainder(s.Used), s.ResetsAt.UTC().Format(time.RFC3339))
}

// AnnotateTrace rewrites the budget's entry in steps to report the amounts.
func (s BudgetState) AnnotateTrace(steps []Step) {
	step := &steps[slices.IndexFunc(steps, func(step Step) bool { return step.Kind == "policy" && step.ID == s.PolicyID })]
	usage := fmt.Sprintf("The amount %s is within the budget: %s.", s.Amount, s.describeUsage())
	if s.IsExceeded() {
		usage = s.DescribeExcess()
	}
	if step.WouldDecide != nil {
		usage = step.Reason + " " + usage
	}
	step.Reason = usage
}

// ApplyBudgets returns the decision for states, which are those of d.Budgets. An exceeded budget can only make the effect stricter.
func (d Decision) ApplyBudgets(states []BudgetState) Decision {
	exceeded := slices.DeleteFunc(slices.Clone(states), func(s BudgetState) bool { return !s.IsExceeded() })
	if len(exceeded) == 0 {
		return d
	}
	var explanations []string
	var policyIDs []ids.UUID
	slices.SortStableFunc(exceeded, func(a, b BudgetState) int { return cmp.Compare(a.OnExceeded, b.OnExceeded) }) // Deny is first
	for _, s := range exceeded {
		explanations, policyIDs = append(explanations, s.DescribeExcess()), append(policyIDs, s.PolicyID)
	}
	effect, explanation := exceeded[0].OnExceeded, strings.Join(explanations, " ")
	if effect == d.Effect { // another rule requires approval too, and remains the reason
		d.Explanation, d.MatchedPolicyIDs, d.ExceededBudgets = d.Explanation+" "+explanation, slices.Concat(d.MatchedPolicyIDs, policyIDs), exceeded
	} else {
		d.Effect, d.Allowed, d.TrustRuleID, d.ExceededBudgets = effect, false, "", exceeded
		d.ReasonCode, d.Explanation, d.MatchedPolicyIDs = ReasonBudgetApproval, explanation, policyIDs
		d.PolicyExplanation = &Match{PolicyID: policyIDs[0], PolicyType: TypeBudget, SelectorMatched: true}
		d.ApprovalTTL = cmp.Or(d.ApprovalTTL, DefaultApprovalTTL)
	}
	if effect == Deny {
		d.ReasonCode, d.Quorums, d.Limits, d.Budgets, d.ResultFilterIDs, d.ResultFilters = ReasonBudgetExceeded, nil, nil, nil, nil, nil
	}
	d.Shadows = slices.Clone(d.Shadows)
	for i := range d.Shadows {
		d.Shadows[i].ActualEffect, d.Shadows[i].ShadowEffect = effect, GetStricterEffect(d.Shadows[i].ShadowEffect, effect)
	}
	return d
}

// GetStricterEffect returns the effect of a call whose decision is current, and that exceeds a budget with onExceeded.
func GetStricterEffect(current, onExceeded Effect) Effect {
	if current == Deny {
		return Deny
	}
	return onExceeded
}

// addBudgetCharges sets result.budgets, ordered by policy ID so that concurrent calls lock counters in the same order.
// It returns a denial if an amount is invalid.
func (s *evalContext) addBudgetCharges(result evalResult, args argumentSource) evalResult {
	for _, r := range s.rules {
		if r.budget == nil || result.effect == Deny {
			continue
		}
		if match, _ := r.matchArguments(args); match != matched {
			continue
		}
		charge, err := s.buildBudgetCharge(r, args)
		if err != nil {
			return evalResult{reason: ReasonBudgetAmount, rule: r, amountErr: err}
		}
		result.budgets = append(result.budgets, charge)
	}
	slices.SortFunc(result.budgets, func(a, b BudgetCharge) int { return cmp.Compare(a.PolicyID, b.PolicyID) })
	return result
}

func (v evalResult) describeAmountError() string {
	return fmt.Sprintf("The budget %q cannot count this call by its amount %s: %v.", v.rule.Name, v.rule.budget.Amount, v.amountErr)
}

// findBudgetCharge returns nil unless the call is charged to the budget policyID.
func (v evalResult) findBudgetCharge(policyID ids.UUID) *BudgetCharge {
	if index := slices.IndexFunc(v.budgets, func(c BudgetCharge) bool { return c.PolicyID == policyID }); index >= 0 {
		return &v.budgets[index]
	}
	return nil
}

func (s *evalContext) buildBudgetCharge(r *rule, args argumentSource) (BudgetCharge, error) {
	amount, err := args.evaluateAmount(r.budget.program)
	switch {
	case err != nil:
		return BudgetCharge{}, err
	case amount.IsNegative():
		return BudgetCharge{}, errors.New("the value is negative")
	case amount.GreaterThanOrEqual(amountUpperBound):
		return BudgetCharge{}, fmt.Errorf("the value has more than %d integer digits", maxAmountDigits)
	}
	return BudgetCharge{
		PolicyID: r.ID, PolicyName: r.Name, BucketKey: buildBucketKey(r.budget.KeyBy, &s.attributes), Amount: newAmount(amount.RoundCeil(maxAmountDigits)),
		Limit: r.budget.Limit, WindowSeconds: r.budget.WindowSeconds, OnExceeded: r.budget.OnExceeded,
	}, nil
}

// isCounter reports whether r is a rate limit or a budget. Such a rule applies at any priority, and never permits a call.
func (r *rule) isCounter() bool { return r.rateLimit != nil || r.budget != nil }

// applyBudgetVisibility returns MayRequireApproval for an Allowed tool if a budget can require approval. A listing does not depend on the totals.
func (s *evalContext) applyBudgetVisibility(visibility Visibility) Visibility {
	if visibility == Allowed && slices.ContainsFunc(s.rules, func(r *rule) bool { return r.budget != nil && r.budget.OnExceeded == RequireApproval }) {
		return MayRequireApproval
	}
	return visibility
}
