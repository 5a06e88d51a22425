package policy

import (
	"slices"

	"toolgate/internal/platform/ids"
)

// Waiver restricts a time-limited trust rule. Such a rule has no position in the order of evaluation and permits no call by itself:
// it only replaces the approval that one policy requires. So it grants nothing that its creator could not approve call by call.
type Waiver struct {
	PolicyID ids.UUID `json:"policyId"` // the require_approval policy
	UserID   ids.UUID `json:"userId"`   // the user for whom the calls are made; if empty, only calls without a user match
}

func (r *rule) isWaiver() bool { return r.trust != nil && r.trust.Waiver != nil }

// findWaiver returns an active trust rule that waives the policy approvalRule for this call, or nil.
func (s *evalContext) findWaiver(approvalRule *rule) *rule {
	for _, r := range s.rules {
		if r.isWaiver() && *r.trust.Waiver == (Waiver{approvalRule.ID, ids.UUID(s.attributes.values[userID])}) && r.trust.matchesToolVersion(s.tool) {
			return r
		}
	}
	return nil
}

// applyWaivers allows a call whose deciding require_approval policy is waived, unless a quorum applies. A later policy
// that matches by a condition on the arguments or the time also keeps the approval, since the approver saw only one call.
func (s *evalContext) applyWaivers(result evalResult, args argumentSource) evalResult {
	if result.reason != ReasonApprovalPolicy || slices.ContainsFunc(result.quorums, Quorum.RestrictsApprovers) {
		return result
	}
	waiver := s.findWaiver(result.rule)
	if waiver == nil {
		return result
	}
	for _, r := range s.rules {
		if r.Type != TypeAllow && (r.Type != TypeRequireApproval && r.Type != TypeBlock || len(r.predicates) == 0 && r.window == nil) {
			continue
		}
		match, _ := r.matchArguments(args)
		if r.Type == TypeAllow && match == matched {
			break
		}
		if r.Type == TypeAllow || match == mismatched {
			continue
		}
		if r.Type == TypeBlock || match == indeterminate {
			return result
		}
		if s.findWaiver(r) == nil {
			result.rule = r
			return result
		}
	}
	return evalResult{effect: Allow, reason: ReasonTrustRule, rule: waiver}
}
