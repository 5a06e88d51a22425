package policy

import (
	"encoding/json/jsontext"
	"maps"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

// Engine is a company's compiled rules. It is immutable and safe for concurrent use.
type Engine struct {
	companyID ids.UUID
	rules     []*rule
	index     *ruleIndex
	fields    *fieldTree
	profiles  map[ids.UUID]*profile
	bindings  bindingIndex
	grants    map[principal][]*grant
}

// Compile builds an Engine. A stored policy that fails to compile denies every call that its valid selectors match.
func Compile(stored Rules) *Engine {
	e := &Engine{
		companyID: stored.CompanyID,
		fields:    newFieldTree(),
		profiles:  map[ids.UUID]*profile{},
		grants:    map[principal][]*grant{},
	}
	e.rules = compileRules(stored.Policies, e.fields)
	e.index = newRuleIndex(e.rules)
	profiles := make([]*profile, len(stored.Profiles))
	for i, p := range stored.Profiles {
		profiles[i] = compileProfile(p, e.fields)
		e.profiles[p.ID] = profiles[i]
	}
	e.bindings = newBindingIndex(profiles)
	for _, g := range stored.Grants {
		grantee := principal{g.PrincipalType, g.PrincipalID}
		e.grants[grantee] = append(e.grants[grantee], compileGrant(g.Scope))
	}
	return e
}

func (e *Engine) Decide(call Call, now time.Time) Decision {
	s := e.newEvalContext(&call.Caller, now)
	return s.decide(&call, s.newCallArguments(&call))
}

// DecideEdit is Decide for a call whose originalArguments an approver replaced. It also denies the call if a block
// policy of any priority matches the edited arguments but not the original ones.
func (e *Engine) DecideEdit(call Call, originalArguments jsontext.Value, now time.Time) Decision {
	s := e.newEvalContext(&call.Caller, now)
	args, originalArgs := s.newCallArguments(&call), s.newCallArguments(&Call{Arguments: originalArguments})
	d := s.decide(&call, args)
	for _, r := range s.rules {
		if r.Type != TypeBlock || d.Effect == Deny {
			continue
		}
		originalMatch, _ := r.matchArguments(originalArgs)
		if match, failedPredicate := r.matchArguments(args); match != mismatched && originalMatch == mismatched {
			return newBlockedResult(r, failedPredicate).toDecision()
		}
	}
	return d
}

// CloneWithProfilesOnly returns a copy of the engine without its policies and grants.
func (e *Engine) CloneWithProfilesOnly() *Engine {
	clone := *e
	clone.rules, clone.index, clone.grants = nil, newRuleIndex(nil), nil
	return &clone
}

// ListEffectiveProfileIDs returns the active profiles that apply to caller for at least one tool.
func (e *Engine) ListEffectiveProfileIDs(caller Caller) []ids.UUID {
	s := e.newEvalContext(&caller, time.Time{})
	for _, p := range e.profiles {
		if slices.Contains(s.boundProfiles, p) || p.AppConnectionID != "" && p.isBoundToAny(s.appTargets) {
			s.contextMatches = append(s.contextMatches, profileMatch{profile: p})
		}
	}
	return slices.Sorted(slices.Values(s.listActiveProfileIDs()))
}

// ListProfiles returns every profile, ordered by ID.
func (e *Engine) ListProfiles() (profiles []Profile) {
	for _, id := range slices.Sorted(maps.Keys(e.profiles)) {
		profiles = append(profiles, *e.profiles[id].Profile)
	}
	return profiles
}

func (s *evalContext) newCallArguments(call *Call) argumentSource {
	return &callArguments{raw: call.Arguments, hash: call.ArgumentsHash, evalContext: s}
}
