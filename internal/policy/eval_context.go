package policy

import (
	"cmp"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
	"toolgate/internal/policy/expression"
)

// evalContext contains the rules that apply to one caller and, after selectTool, to one tool. The arguments are its only remaining input.
type evalContext struct {
	engine     *Engine
	attributes callAttributes

	// Set by newEvalContext.
	agentID        ids.UUID
	callerRules    bitSet
	grants         []*grant
	targets        []Target  // most specific first
	targetBuffer   [8]Target // the initial storage of targets
	gatewayProfile *profile  // nil if the call has no gateway
	gatewayMode    string
	hasUserBinding bool // see Gateway.AppliesUserBindings
	boundProfiles  []*profile
	appTargets     []Target // an app profile applies if it is bound to one of these

	// Set by selectTool.
	tool           *Tool
	toolRules      bitSet
	rules          []*rule // the enforced rules of toolRules, in order; set by collectCandidateRules
	granted        bool
	gatewayMatch   profileMatch
	contextMatches []profileMatch
	listingInput   *expression.Input // built for the first expression of a listing

	dataFlow DataFlow // set by decide
	scratch  bitSet
}

func (e *Engine) newEvalContext(c *Caller, now time.Time) *evalContext {
	s := &evalContext{engine: e, agentID: c.AgentID, grants: e.grants[getGrantPrincipal(c)]}
	s.targets = appendCallerTargets(s.targetBuffer[:0], e.companyID, c)
	s.attributes.now = now
	s.attributes.setCaller(c)

	wordCount := len(e.index.enabled)
	sets := make(bitSet, 3*wordCount)
	s.callerRules, s.toolRules, s.scratch = sets[:wordCount], sets[wordCount:2*wordCount], sets[2*wordCount:]
	copy(s.callerRules, e.index.enabled)
	e.index.filterByAttributes(s.callerRules, s.scratch, &s.attributes, 0, applicationID)

	if c.Gateway != nil {
		s.gatewayProfile, s.gatewayMode = cmp.Or(e.profiles[c.Gateway.ProfileID], missingProfile), cmp.Or(c.Gateway.Mode, GatewayOnly)
		if s.gatewayProfile.AppConnectionID != "" && (c.AgentID != "" || !s.gatewayProfile.isBoundToAny(s.targets)) {
			s.gatewayMode = ContextThenGateway // otherwise the gateway would bypass the app profile's bindings
		}
		s.hasUserBinding = c.Gateway.AppliesUserBindings && e.bindings.hasUserBinding(s.targets)
		if s.hasUserBinding && s.gatewayMode == GatewayOnly {
			s.gatewayMode = ContextThenGateway
		}
	}
	if s.gatewayMode != GatewayOnly {
		s.boundProfiles, s.appTargets = e.bindings.findMostSpecific(s.targets, s.gatewayProfile)
	}
	return s
}

// checkAvailability returns a denial and true if t is missing, disabled, not installed, or an unreviewed entry that is not a tool. No rule overrides that.
func (s *evalContext) checkAvailability(t *Tool) (evalResult, bool) {
	switch {
	case t == nil || t.Removed:
		return evalResult{reason: ReasonMissingTool}, true
	case t.Disabled:
		return evalResult{reason: ReasonDisabled}, true
	case !t.Installs.IncludesAgent(s.agentID):
		return evalResult{reason: ReasonNotInstalled}, true
	case t.IsNonTool && t.isUnreviewed():
		return evalResult{reason: ReasonPendingReview}, true
	}
	return evalResult{}, false
}

func (s *evalContext) selectTool(t *Tool) {
	attributes := &s.attributes
	attributes.setTool(t)
	s.tool, s.contextMatches, s.listingInput = t, s.contextMatches[:0], nil

	copy(s.toolRules, s.callerRules)
	s.engine.index.filterByAttributes(s.toolRules, s.scratch, attributes, applicationID, attributeCount)
	for index := range s.toolRules.intersect(s.engine.index.inexact) {
		if r := s.engine.rules[index]; !r.matchesAttributes(attributes) || r.trust.isInactive(attributes.now) {
			s.toolRules.remove(index)
		}
	}
	s.granted = slices.ContainsFunc(s.grants, func(g *grant) bool { return g.matches(attributes) })

	if s.gatewayProfile != nil {
		s.gatewayMatch = s.gatewayProfile.matchTool(t, attributes)
	}
	if s.gatewayMode == GatewayOnly {
		return
	}
	for _, p := range s.boundProfiles {
		s.contextMatches = append(s.contextMatches, p.matchTool(t, attributes))
	}
	for _, p := range s.engine.bindings.apps[t.ConnectionID] {
		if p.isBoundToAny(s.appTargets) {
			s.contextMatches = append(s.contextMatches, p.matchTool(t, attributes))
		}
	}
}

// collectCandidateRules sets rules to the enforced members of toolRules.
func (s *evalContext) collectCandidateRules() {
	s.rules = slices.Grow(s.rules[:0], s.toolRules.countBits())
	for index := range s.toolRules.intersect(s.engine.index.enforced) {
		s.rules = append(s.rules, s.engine.rules[index])
	}
}

func (s *evalContext) decide(call *Call, args argumentSource) Decision {
	if result, isUnavailable := s.checkAvailability(call.Tool); isUnavailable {
		return result.toDecision()
	}
	s.selectTool(call.Tool)
	s.dataFlow = call.DataFlow
	s.engine.index.filterByArguments(s.toolRules, s.scratch, args)
	s.collectCandidateRules()
	d := s.evaluate(args, call.ApprovalRequestedAt).toDecision()
	d.EffectiveProfileIDs = s.listActiveProfileIDs()
	if d.Effect != Deny {
		d.Limits = s.listRateLimits(args)
		d.setResultFilters(s.listResultFilters(args))
	}
	d.Shadows = s.evaluateShadowPolicies(args, call.ApprovalRequestedAt, d.Effect)
	return d
}

func (s *evalContext) listActiveProfileIDs() []ids.UUID {
	var active []ids.UUID
	if s.gatewayProfile != nil && s.gatewayProfile.Active {
		active = append(active, s.gatewayProfile.ID)
	}
	for _, c := range s.contextMatches {
		if c.profile.Active && c.profile != s.gatewayProfile {
			active = append(active, c.profile.ID)
		}
	}
	return active
}

// listRateLimits orders the matching limits by policy ID, which is immutable, so that concurrent calls lock counters in the same order.
func (s *evalContext) listRateLimits(args argumentSource) []Limit {
	var limits []Limit
	for _, r := range s.rules {
		if r.rateLimit == nil {
			continue
		}
		if match, _ := r.matchArguments(args); match == matched {
			limits = append(limits, s.buildLimit(r))
		}
	}
	slices.SortFunc(limits, func(a, b Limit) int { return cmp.Compare(a.PolicyID, b.PolicyID) })
	return limits
}

func (s *evalContext) buildLimit(r *rule) Limit {
	return Limit{PolicyID: r.ID, Bucket: buildBucketKey(r.rateLimit.keyBy, &s.attributes), Limit: r.rateLimit.limit, WindowSeconds: r.rateLimit.windowSeconds}
}
