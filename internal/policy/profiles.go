package policy

import (
	"cmp"
	"slices"

	"toolgate/internal/platform/ids"
)

var entryAttributes = map[string]attribute{
	ByApplication: applicationID, ByConnection: connectionID, ByCatalogEntry: catalogEntryID,
	ByToolName: toolName, ByRiskLevel: riskLevel,
}

type profile struct {
	*Profile
	entries [attributeCount]map[string][]*entry
	targets map[Target]bool
}

type entry struct {
	criteria
	exclude bool
	index   int // into Profile.Entries
}

// missingProfile replaces a gateway's profile that does not exist. It allows no tool.
var missingProfile = &profile{Profile: &Profile{Name: "missing"}}

func compileProfile(stored Profile, fields *fieldTree) *profile {
	p := &profile{Profile: &stored, targets: map[Target]bool{}}
	for i, e := range stored.Entries {
		a, ok := entryAttributes[e.SelectorType]
		if !ok {
			p.Active = false // fail closed: the entry might exclude any tool
			continue
		}
		compiled := &entry{exclude: true, index: i} // fail closed: invalid conditions make it an unconditional exclude
		if conditions, err := parseConditions(e.Conditions, fields); err == nil {
			compiled.criteria, compiled.exclude = conditions, e.Exclude
		}
		if p.entries[a] == nil {
			p.entries[a] = map[string][]*entry{}
		}
		p.entries[a][e.Value] = append(p.entries[a][e.Value], compiled)
	}
	for _, b := range stored.Bindings {
		p.targets[b.Target] = true
	}
	return p
}

// requiresReview reports whether t was discovered after its connection's first refresh, and is pending review for this profile.
func (p *profile) requiresReview(t *Tool) bool {
	return !t.PendingReviewSince.IsZero() && p.entries[catalogEntryID][string(t.EntryID)] == nil &&
		(!t.Reviewed || t.PendingReviewSince.After(p.CreatedAt))
}

// profileEffect is a profile's result for a call. If several entries match, the greatest value takes precedence.
type profileEffect uint8

const (
	noMatch profileEffect = iota
	allowedByDefault
	included
	excluded
	expressionFailed
	pendingReview
	inactive
)

func (s profileEffect) allows() bool { return s == allowedByDefault || s == included }

// profileMatch is a profile's effect on a tool, and the entries that can change the effect depending on the arguments.
type profileMatch struct {
	profile     *profile
	effect      profileEffect
	conditional []*entry
}

func (p *profile) matchTool(t *Tool, attributes *callAttributes) profileMatch {
	switch {
	case !p.Active:
		return profileMatch{profile: p, effect: inactive}
	case p.requiresReview(t):
		return profileMatch{profile: p, effect: pendingReview}
	}
	return p.matchEntries(attributes)
}

func (p *profile) matchEntries(attributes *callAttributes) profileMatch {
	match := profileMatch{profile: p}
	if p.DefaultAllow {
		match.effect = allowedByDefault
	}
	for a := applicationID; a < attributeCount; a++ {
		if p.entries[a] == nil {
			continue
		}
		for _, value := range attributes.getValues(a) {
			for _, e := range p.entries[a][value] {
				switch {
				case !e.matchesAttributes(attributes):
				case len(e.predicates) > 0:
					match.conditional = append(match.conditional, e)
				default:
					match.effect = max(match.effect, e.getEffect(matched))
				}
			}
		}
	}
	return match
}

// getEffect fails closed: indeterminate conditions match an exclude entry, and do not match an include entry.
func (e *entry) getEffect(conditions matchResult) profileEffect {
	switch {
	case e.exclude && conditions != mismatched:
		return excluded
	case conditions == matched:
		return included
	default:
		return noMatch
	}
}

func (s *profileMatch) getEffect(args argumentSource) profileEffect {
	result := s.effect
	for _, e := range s.conditional {
		match, failedPredicate := e.matchArguments(args)
		if match == indeterminate && failedPredicate.err != nil {
			return max(result, expressionFailed)
		}
		result = max(result, e.getEffect(match))
	}
	return result
}

// bindingIndex finds the profiles that apply to a caller.
type bindingIndex struct {
	byTarget map[Target][]*profile   // in order of priority; excludes app profiles
	apps     map[ids.UUID][]*profile // by connection ID

	boundUserTargets map[Target]bool // the users and groups to which any profile is bound
}

func newBindingIndex(profiles []*profile) bindingIndex {
	type profileBinding struct {
		Binding
		profile *profile
	}
	var bindings []profileBinding
	b := bindingIndex{byTarget: map[Target][]*profile{}, apps: map[ids.UUID][]*profile{}, boundUserTargets: map[Target]bool{}}
	for _, p := range profiles {
		for target := range p.targets {
			if target.Type == TargetUser || target.Type == TargetGroup {
				b.boundUserTargets[target] = true
			}
		}
		if p.AppConnectionID != "" {
			b.apps[p.AppConnectionID] = append(b.apps[p.AppConnectionID], p)
			continue
		}
		for _, binding := range p.Bindings {
			bindings = append(bindings, profileBinding{binding, p})
		}
	}
	slices.SortFunc(bindings, func(x, y profileBinding) int {
		return cmp.Or(cmp.Compare(x.Priority, y.Priority), x.CreatedAt.Compare(y.CreatedAt), cmp.Compare(x.profile.ID, y.profile.ID))
	})
	for _, binding := range bindings {
		b.byTarget[binding.Target] = append(b.byTarget[binding.Target], binding.profile)
	}
	return b
}

// hasUserBinding reports whether a profile is bound to a user or a group in targets.
func (b bindingIndex) hasUserBinding(targets []Target) bool {
	return slices.ContainsFunc(targets, func(target Target) bool { return b.boundUserTargets[target] })
}

// appendCallerTargets appends c's binding targets, most specific first. The user and the groups are targets
// only if the user is the caller: an agent that acts for a user does not get that user's profiles.
func appendCallerTargets(targets []Target, companyID ids.UUID, c *Caller) []Target {
	if c.Gateway != nil {
		targets = append(targets, Target{TargetGateway, c.Gateway.ID})
	}
	if getGrantPrincipal(c).kind == ActorUser {
		targets = append(targets, Target{TargetUser, c.UserID})
		for _, id := range c.Groups.listIDs() {
			targets = append(targets, Target{TargetGroup, ids.UUID(id)})
		}
	}
	return append(targets, Target{TargetIssue, c.IssueID}, Target{TargetRoutine, c.RoutineID},
		Target{TargetAgent, c.AgentID}, Target{TargetProject, c.ProjectID}, Target{TargetCompany, companyID})
}

// findMostSpecific returns the profiles of the most specific target that has any. Inactive profiles count, so that disabling a profile
// never makes a less specific one apply. gatewayProfile is excluded from the gateway target.
//
// appTargets are the targets through which an app profile applies: those more specific than that target.
// Profiles bound to the company do not override an app profile.
func (b bindingIndex) findMostSpecific(targets []Target, gatewayProfile *profile) (profiles []*profile, appTargets []Target) {
	for index, target := range targets {
		if target.ID == "" {
			continue
		}
		profiles = b.byTarget[target]
		if target.Type == TargetGateway && slices.Contains(profiles, gatewayProfile) {
			profiles = slices.DeleteFunc(slices.Clone(profiles), func(p *profile) bool { return p == gatewayProfile })
		}
		if len(profiles) > 0 && target.Type == TargetGroup {
			return b.mergeGroupProfiles(targets, index)
		}
		if len(profiles) > 0 && target.Type != TargetCompany {
			return profiles, targets[:index]
		}
	}
	return profiles, targets
}

// mergeGroupProfiles is findMostSpecific for the consecutive group targets from targets[index]. All groups
// are equally specific, so it returns the union of their profiles, and appTargets includes every group.
func (b bindingIndex) mergeGroupProfiles(targets []Target, index int) (profiles []*profile, appTargets []Target) {
	for ; targets[index].Type == TargetGroup; index++ {
		for _, p := range b.byTarget[targets[index]] {
			if !slices.Contains(profiles, p) {
				profiles = append(profiles, p)
			}
		}
	}
	return profiles, targets[:index]
}

func (p *profile) isBoundToAny(targets []Target) bool {
	return slices.ContainsFunc(targets, func(target Target) bool { return target.ID != "" && p.targets[target] })
}
