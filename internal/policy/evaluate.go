package policy

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

// evalResult is the internal form of a Decision.
type evalResult struct {
	effect                 Effect
	reason                 string
	rule                   *rule      // the deciding policy, if any
	indeterminatePredicate *predicate // the predicate that caused a denial by being indeterminate
	deniedByGateway        bool
	quorums                []Quorum
	budgets                []BudgetCharge
	amountErr              error // why the amount of the budget rule is invalid
}

func newBlockedResult(r *rule, failedPredicate *predicate) evalResult {
	return evalResult{reason: ReasonBlocked, rule: r, indeterminatePredicate: failedPredicate}
}

func (v evalResult) requireApproval(reason string) evalResult {
	return evalResult{effect: RequireApproval, reason: reason, rule: v.rule, quorums: v.quorums}
}

// evaluate applies the access rules, then the data-flow rules, and then computes the budget charges.
func (s *evalContext) evaluate(args argumentSource, requestedAt time.Time) evalResult {
	return s.addBudgetCharges(s.applyDataFlow(s.evaluateAccess(args, requestedAt), args), args)
}

// evaluateAccess applies, in order: overriding denials, policies, grants, profiles, the gateway's profile, and the tool's review state.
func (s *evalContext) evaluateAccess(args argumentSource, requestedAt time.Time) evalResult {
	if result, found := s.findOverridingDeny(args, requestedAt); found {
		return result
	}
	result := s.evaluatePermissions(args)
	switch {
	case result.reason == ReasonBlocked:
		return result
	case s.gatewayProfile != nil && !s.gatewayMatch.getEffect(args).allows():
		return evalResult{reason: ReasonDefault, deniedByGateway: true}
	case result.effect == Deny:
		return result
	case s.tool.Changed:
		return result.requireApproval(ReasonChangedTool)
	case result.effect == RequireApproval:
		return result
	case s.tool.AlwaysRequiresApproval:
		return result.requireApproval(ReasonToolRequiresApproval)
	case s.tool.isUnreviewed():
		return result.requireApproval(ReasonNewTool)
	}
	return result
}

// findOverridingDeny finds a policy that denies at any priority: one that failed to compile, a rate limit or budget with an
// indeterminate predicate, or a block policy edited after requestedAt.
func (s *evalContext) findOverridingDeny(args argumentSource, requestedAt time.Time) (evalResult, bool) {
	for _, r := range s.rules {
		switch {
		case r.compileErr != nil:
			return newBlockedResult(r, nil), true
		case r.isCounter():
			if match, failedPredicate := r.matchArguments(args); match == indeterminate {
				return newBlockedResult(r, failedPredicate), true
			}
		case !requestedAt.IsZero() && r.Type == TypeBlock && r.UpdatedAt.After(requestedAt):
			if match, failedPredicate := r.matchArguments(args); match != mismatched {
				return newBlockedResult(r, failedPredicate), true
			}
		}
	}
	return evalResult{}, false
}

// evaluatePermissions evaluates the policies in order, then the grants, then the profiles.
func (s *evalContext) evaluatePermissions(args argumentSource) evalResult {
	result, approvalRule := s.evaluatePolicies(args)
	switch {
	case result.rule != nil:
	case s.granted:
		result = evalResult{effect: Allow, reason: ReasonExplicitGrant}
	case s.isAllowedByProfiles(args):
		result = evalResult{effect: Allow, reason: ReasonProfile}
	default:
		result = evalResult{reason: ReasonDefault}
	}
	if approvalRule != nil && result.effect != Deny {
		result = evalResult{effect: RequireApproval, reason: ReasonApprovalPolicy, rule: approvalRule}
	}
	if result.effect == RequireApproval || result.reason == ReasonTrustRule {
		return s.applyWaivers(s.applyQuorums(result, args), args)
	}
	return result
}

// evaluatePolicies returns the result of the first deciding policy, and the first matching onlyIfAllowed policy that precedes it.
func (s *evalContext) evaluatePolicies(args argumentSource) (_ evalResult, approvalRule *rule) {
	for i, r := range s.rules {
		if r.isCounter() || r.isWaiver() || r.dataFlowAction != "" {
			continue
		}
		switch match, failedPredicate := r.matchHashAndArguments(args); {
		case match == mismatched:
		case match == indeterminate, r.Type == TypeBlock:
			return newBlockedResult(r, failedPredicate), approvalRule
		case r.onlyIfAllowed, s.hasUserBinding && r.Type == TypeRequireApproval:
			approvalRule = cmp.Or(approvalRule, r)
		case r.trust != nil:
			return s.evaluateTrustRules(s.rules[i:], args), approvalRule
		case r.Type == TypeRequireApproval:
			return evalResult{effect: RequireApproval, reason: ReasonApprovalPolicy, rule: r}, approvalRule
		default:
			return evalResult{effect: Allow, reason: ReasonAllowPolicy, rule: r}, approvalRule
		}
	}
	return evalResult{}, approvalRule
}

// evaluateTrustRules returns the result for the matching trust rule rules[0]. A later matching block policy overrides it. If the tool's version
// differs from the rule's, the call requires approval, unless a later trust rule matches the current version.
func (s *evalContext) evaluateTrustRules(rules []*rule, args argumentSource) evalResult {
	result := evalResult{effect: RequireApproval, reason: ReasonChangedTool, rule: rules[0]}
	for _, r := range rules {
		switch {
		case r.Type == TypeBlock:
			if match, failedPredicate := r.matchArguments(args); match != mismatched {
				return newBlockedResult(r, failedPredicate)
			}
		case r.trust != nil && !r.isWaiver() && result.effect != Allow && r.trust.matchesToolVersion(s.tool):
			if match, _ := r.matchHashAndArguments(args); match == matched {
				result = evalResult{effect: Allow, reason: ReasonTrustRule, rule: r}
			}
		}
	}
	return result
}

// isAllowedByProfiles reports whether the context's profiles allow the call, or are not consulted. evaluate checks the gateway's profile.
func (s *evalContext) isAllowedByProfiles(args argumentSource) bool {
	if s.gatewayMode == GatewayOnly || s.gatewayMode == GatewayThenContext && s.gatewayMatch.getEffect(args) == included {
		return true
	}
	return slices.ContainsFunc(s.contextMatches, func(c profileMatch) bool { return c.getEffect(args).allows() })
}

var explanations = map[string]string{
	ReasonMissingTool:          "The tool does not exist, or its connection no longer offers it.",
	ReasonDisabled:             "The tool's connection or application is not active.",
	ReasonNotInstalled:         "The tool's connection is not installed for this caller.",
	ReasonPendingReview:        "An admin has not reviewed this prompt, or this app's resources or instructions, yet.",
	ReasonBlocked:              "A policy blocks this call.",
	ReasonDefault:              "No policy, grant or profile permits this call.",
	ReasonApprovalPolicy:       "A policy requires a person's approval.",
	ReasonToolRequiresApproval: "This tool always requires a person's approval.",
	ReasonChangedTool:          "The tool has changed since it was reviewed, so a person must approve the call.",
	ReasonNewTool:              "The tool is new and not yet reviewed, so a person must approve the call.",
	ReasonDataFlowApproval:     dataFlowExplanation + " A person must approve the call.",
	ReasonDataFlowBlocked:      dataFlowExplanation + " A data-flow rule blocks the call.",
	ReasonTrustRule:            "A trust rule allows this call.",
	ReasonAllowPolicy:          "A policy allows this call.",
	ReasonExplicitGrant:        "An explicit grant allows this call.",
	ReasonProfile:              "A profile permits this call.",
	ReasonVisible:              "The request lists or completes an entry that the caller may use.",
}

func (v evalResult) getExplanation() string {
	switch {
	case v.amountErr != nil:
		return v.describeAmountError()
	case v.deniedByGateway:
		return "The gateway's profile does not permit this call."
	case v.indeterminatePredicate != nil && v.indeterminatePredicate.err != nil:
		return fmt.Sprintf("The expression of the policy %q failed, so the call is denied: %v.", v.rule.Name, v.indeterminatePredicate.err)
	case v.indeterminatePredicate != nil:
		return fmt.Sprintf("A policy tests the argument %q, which this call gives in another type or letter case.", v.indeterminatePredicate.field.path)
	case v.rule != nil && v.rule.compileErr != nil:
		return fmt.Sprintf("The policy %q cannot be evaluated: %v", v.rule.Name, v.rule.compileErr)
	case v.reason == ReasonBlocked, v.reason == ReasonApprovalPolicy, v.reason == ReasonTrustRule:
		return cmp.Or(v.rule.Description, explanations[v.reason])
	}
	return explanations[v.reason]
}

func (v evalResult) toDecision() Decision {
	d := Decision{Effect: v.effect, Allowed: v.effect == Allow, ReasonCode: v.reason, Explanation: v.getExplanation(), Budgets: v.budgets}
	if r := v.rule; r != nil {
		d.MatchedPolicyIDs = []ids.UUID{r.ID}
		d.PolicyExplanation = &Match{PolicyID: r.ID, PolicyType: r.Type, SelectorMatched: true, ConditionsMatched: r.groups}
		d.ApprovalTTL = r.ttl
	}
	if v.effect == RequireApproval {
		d.ApprovalTTL, d.Quorums = cmp.Or(d.ApprovalTTL, DefaultApprovalTTL), v.quorums
	}
	if v.reason == ReasonTrustRule {
		d.TrustRuleID = v.rule.ID
	}
	return d
}
