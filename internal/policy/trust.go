package policy

import (
	"encoding/json/jsontext"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

// TrustCheck describes the trust rules for one caller and one tool.
type TrustCheck struct {
	// Filters has the argument filter of each active trust rule that matches the caller and the tool's current version.
	Filters map[ids.UUID]ArgumentFilters
	// OverriddenBy is the policy that denies the call, or requires approval for it. It is nil if no policy does.
	OverriddenBy *Policy
	// HasQuorum is true if OverriddenBy restricts its approvers, which no trust rule waives.
	HasQuorum bool
}

// CheckTrust evaluates the policies for call without reading call.Arguments. It skips each policy that has
// a condition on the arguments or a time window, since such a policy overrides a trust rule only for some calls.
func (e *Engine) CheckTrust(call Call, now time.Time) TrustCheck {
	s := e.newEvalContext(&call.Caller, now)
	s.selectTool(call.Tool)
	s.collectCandidateRules()
	s.rules = slices.DeleteFunc(s.rules, func(r *rule) bool { return r.window != nil || len(r.predicates) > 0 || r.isWaiver() })

	check := TrustCheck{Filters: map[ids.UUID]ArgumentFilters{}}
	for _, r := range s.rules {
		if r.trust != nil && r.trust.matchesToolVersion(call.Tool) {
			check.Filters[r.ID] = r.trust.ArgumentFilters
		}
	}
	call.Arguments = jsontext.Value("{}")
	if result := s.evaluatePermissions(s.newCallArguments(&call)); result.effect != Allow && result.rule != nil && result.rule.trust == nil {
		check.OverriddenBy, check.HasQuorum = result.rule.Policy, result.rule.quorum != nil && result.rule.quorum.RestrictsApprovers()
	}
	return check
}

// Matches reports whether the filter accepts arguments with argumentsHash.
func (f ArgumentFilters) Matches(argumentsHash string) bool {
	return f.AllowAny || f.ExactHash == argumentsHash
}
