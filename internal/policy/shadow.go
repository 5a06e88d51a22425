package policy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

// ShadowResult is the effect that a call would get if one matching policy in shadow mode were enforced.
type ShadowResult struct {
	PolicyID     ids.UUID `json:"policyId"`
	ConnectionID ids.UUID `json:"connectionId,omitzero"` // set instead of PolicyID for a connection's built-in data-flow rule
	ActualEffect Effect   `json:"-"`
	ShadowEffect Effect   `json:"wouldDecide"`

	SavedAt time.Time     `json:"-"` // the policy's UpdatedAt, which identifies its version
	Limit   *Limit        `json:"-"` // set for a rate limit that would count the call; the caller checks whether it is exhausted
	Budget  *BudgetCharge `json:"-"` // likewise for a budget
}

// ChangesDecision reports whether enforcing the policy would change the effect.
func (s ShadowResult) ChangesDecision() bool { return s.ShadowEffect != s.ActualEffect }

// evaluateShadowPolicies reevaluates the call once per matching shadow policy, inserted among the enforced rules in evaluation order.
func (s *evalContext) evaluateShadowPolicies(args argumentSource, requestedAt time.Time, actualEffect Effect) (results []ShadowResult) {
	enforcedRules := s.rules
	for index := range s.toolRules.intersect(s.engine.index.shadow) {
		r := s.engine.rules[index]
		if match, _ := r.matchArguments(args); match == mismatched || r.dataFlowAction != "" && !s.dataFlow.ToolLabels.Contains(SendsOut) {
			continue
		}
		insertIndex, _ := slices.BinarySearchFunc(enforcedRules, index, func(other *rule, index int) int { return other.index - index })
		s.rules = slices.Insert(slices.Clip(enforcedRules), insertIndex, r)
		result := s.evaluate(args, requestedAt)
		shadow := ShadowResult{PolicyID: r.ID, ActualEffect: actualEffect, ShadowEffect: result.effect, SavedAt: r.UpdatedAt, Budget: result.findBudgetCharge(r.ID)}
		if r.rateLimit != nil && shadow.ShadowEffect != Deny {
			shadow.Limit = new(s.buildLimit(r))
		}
		results = append(results, shadow)
	}
	s.rules = enforcedRules
	return s.appendConnectionShadow(results, actualEffect)
}

// GetRuleID returns the ID under which the result is counted.
func (s ShadowResult) GetRuleID() ids.UUID { return cmp.Or(s.PolicyID, s.ConnectionID) }

var shadowEffectPhrases = map[Effect]string{Deny: "be denied", Allow: "be allowed", RequireApproval: "need approval", RateLimited: "be rate limited"}

// AnnotateTrace rewrites the shadow policy's entry in steps to report ShadowEffect.
func (s ShadowResult) AnnotateTrace(steps []Step) {
	step := &steps[slices.IndexFunc(steps, func(step Step) bool { return step.ID == s.GetRuleID() })]
	step.WouldDecide, step.Reason = &s.ShadowEffect, "It is in shadow mode. If enforced, it would not change the decision."
	switch {
	case s.ChangesDecision():
		step.Reason = fmt.Sprintf("It is in shadow mode. If it were enforced, the call would %s.", shadowEffectPhrases[s.ShadowEffect])
	case s.Limit != nil:
		step.Reason = fmt.Sprintf("It is in shadow mode. The call would count against its limit of %d per %d s.", s.Limit.Limit, s.Limit.WindowSeconds)
	}
}
