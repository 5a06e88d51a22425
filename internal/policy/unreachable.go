package policy

import (
	"fmt"
	"slices"

	"toolgate/internal/platform/ids"
)

// Warning reports a valid policy that probably does not have the intended effect.
type Warning struct {
	Code       string   `json:"code"`
	PolicyID   ids.UUID `json:"policyId"`
	ShadowedBy ids.UUID `json:"shadowedByPolicyId"`
	Message    string   `json:"message"`

	NearestName string `json:"nearestName,omitzero"` // the existing name that an unknown one most resembles
	Expression  string `json:"expression,omitzero"`  // replaces a bypassable condition; Message ends with it
}

// FindUnreachable returns a warning if an earlier policy makes the policy savedID unreachable, and
// one for each later policy that it makes unreachable.
func FindUnreachable(policies []Policy, savedID ids.UUID) []Warning {
	rules := compileRules(policies, newFieldTree())
	index := slices.IndexFunc(rules, func(r *rule) bool { return r.ID == savedID })
	if index < 0 {
		return nil
	}
	warnings := appendUnreachableWarning(nil, rules[:index], rules[index])
	for _, laterRule := range rules[index+1:] {
		warnings = appendUnreachableWarning(warnings, rules[index:index+1], laterRule)
	}
	return warnings
}

// FindAllUnreachable returns a warning for each policy whose matching calls are all decided by one earlier policy.
func FindAllUnreachable(policies []Policy) (warnings []Warning) {
	rules := compileRules(policies, newFieldTree())
	for index, r := range rules {
		warnings = appendUnreachableWarning(warnings, rules[:index], r)
	}
	return warnings
}

func appendUnreachableWarning(warnings []Warning, earlierRules []*rule, laterRule *rule) []Warning {
	first := slices.IndexFunc(earlierRules, func(r *rule) bool { return r.makesUnreachable(laterRule) })
	if first < 0 {
		return warnings
	}
	return append(warnings, Warning{
		Code: "unreachable_policy", PolicyID: laterRule.ID, ShadowedBy: earlierRules[first].ID,
		Message: fmt.Sprintf("The policy %q is unreachable: %q precedes it and decides every call that it matches", laterRule.Name, earlierRules[first].Name),
	})
}

func (r *rule) makesUnreachable(laterRule *rule) bool {
	if r.Type == TypeResultFilter || laterRule.Type == TypeResultFilter {
		return false
	}
	if r.Type == TypeDataFlow || laterRule.Type == TypeDataFlow && r.Type != TypeBlock {
		return false
	}
	isDeciding := r.compileErr == nil && !r.isCounter() && r.trust == nil && !r.onlyIfAllowed && !r.Shadow
	if r.Disabled || laterRule.Disabled || !isDeciding || (laterRule.isCounter() || laterRule.isWaiver()) && r.Type != TypeBlock || laterRule.quorum != nil && r.Type == TypeRequireApproval {
		return false
	}
	for _, general := range r.constraints {
		if !slices.ContainsFunc(laterRule.constraints, general.isImpliedBy) {
			return false
		}
	}
	for _, general := range r.predicates {
		if !slices.ContainsFunc(laterRule.predicates, general.isImpliedBy) {
			return false
		}
	}
	return r.window == nil || laterRule.window != nil && *r.window == *laterRule.window
}

// isImpliedBy reports whether c is satisfied whenever specific is.
func (c *constraint) isImpliedBy(specific constraint) bool {
	rejects := func(value string) bool { return !c.accepts(value) }
	return c.attribute == specific.attribute && (c.values == nil || specific.values != nil && !slices.ContainsFunc(specific.values, rejects))
}

// isImpliedBy reports whether the predicate matches whenever specific does. It returns false if it cannot prove that.
func (p *predicate) isImpliedBy(specific predicate) bool {
	switch {
	case p.field != specific.field:
		return false
	case specific.operator == fieldEquals, specific.operator == fieldIn:
		return !slices.ContainsFunc(specific.operands, func(v *value) bool { return p.evaluate(constantArguments{value: v}) != matched })
	case p.operator == specific.operator && (p.operator == fieldGreaterThan || p.operator == fieldLessThan):
		bound := specific.operands[0]
		return bound.equals(p.operands[0]) == matched || p.evaluate(constantArguments{value: bound}) == matched
	}
	return p.text == specific.text
}

// constantArguments is an argumentSource that returns the same value for every field.
type constantArguments struct {
	*callArguments
	value *value
}

func (a constantArguments) findValue(*field) *value { return a.value }
