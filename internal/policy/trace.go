package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"toolgate/internal/platform/ids"
)

// Step is one entry of a trace: an evaluated rule and its result.
type Step struct {
	Kind    string   `json:"kind"` // tool, policy, data_flow, grant, gateway or profile
	ID      ids.UUID `json:"id"`
	Name    string   `json:"name"`
	Matched bool     `json:"matched"` // the rule applies to the call
	Decided bool     `json:"decided"` // the rule determined the decision
	Reason  string   `json:"reason"`
	// WouldDecide is set for a matching policy in shadow mode, to the effect that enforcing it would produce.
	WouldDecide *Effect `json:"wouldDecide,omitzero"`
}

// Explain is Decide with a trace of every policy, grant and profile, in the order of evaluation.
func (e *Engine) Explain(call Call, now time.Time) (Decision, []Step) {
	s := e.newEvalContext(&call.Caller, now)
	args := s.newCallArguments(&call)
	d := s.decide(&call, args)
	var steps []Step
	if _, isUnavailable := s.checkAvailability(call.Tool); isUnavailable {
		return d, append(steps, newToolStep(call.Tool, d))
	}
	result := s.evaluate(args, call.ApprovalRequestedAt)
	for _, r := range e.rules {
		steps = append(steps, s.buildPolicyStep(r, args, result))
	}
	steps = s.appendConnectionRuleStep(steps, result)
	for _, shadow := range d.Shadows {
		shadow.AnnotateTrace(steps)
	}
	for _, g := range s.grants {
		steps = append(steps, s.buildGrantStep(g, result))
	}
	steps = append(steps, s.buildProfileSteps(args, result)...)
	if slices.Contains([]string{ReasonChangedTool, ReasonNewTool, ReasonToolRequiresApproval}, result.reason) {
		steps = append(steps, newToolStep(call.Tool, d))
	}
	return d, steps
}

func newToolStep(t *Tool, d Decision) Step {
	t = cmp.Or(t, &Tool{})
	return Step{Kind: "tool", ID: t.EntryID, Name: t.Scope, Matched: true, Decided: true, Reason: d.Explanation}
}

func (s *evalContext) buildPolicyStep(r *rule, args argumentSource, result evalResult) Step {
	step := Step{Kind: "policy", ID: r.ID, Name: r.Name, Decided: r == result.rule, Reason: s.describeMismatch(r)}
	if step.Reason != "" {
		return step
	}
	match, failedPredicate := r.matchHashAndArguments(args)
	step.Matched = match != mismatched
	switch {
	case r.compileErr != nil:
		step.Reason = fmt.Sprintf("It cannot be evaluated, so it denies: %v", r.compileErr)
	case match == mismatched && failedPredicate == nil:
		step.Reason = "The trust rule is for other arguments."
	case match == mismatched:
		step.Reason = fmt.Sprintf("The condition %s is false.", failedPredicate.text)
	case r.resultFilter != nil:
		step.Reason = r.describeResultFilter(result.effect)
	case match == indeterminate && failedPredicate.err != nil:
		step.Reason = fmt.Sprintf("The condition %s failed: %v.", failedPredicate.text, failedPredicate.err)
	case match == indeterminate:
		step.Reason = fmt.Sprintf("The condition %s is indeterminate: the value has another type, or the key has another letter case.", failedPredicate.text)
	case r.dataFlowAction != "":
		return s.describeDataFlowStep(step)
	case r.trust != nil && !r.trust.matchesToolVersion(s.tool):
		step.Reason = "It matches, but the tool has changed since the rule was created."
	case step.Decided && result.amountErr != nil:
		step.Reason = result.describeAmountError()
	case r.isWaiver() && !step.Decided:
		step.Reason = "It replaces only one policy's approval, for one user, and another rule decides this call."
	case r.budget != nil && result.effect != Deny:
		step.Reason = fmt.Sprintf("The call counts against its budget of %s per %d s.", r.budget.Limit, r.budget.WindowSeconds)
	case step.Decided:
		step.Reason = fmt.Sprintf("This %s policy matches.", r.Type)
	case result.deniedByGateway:
		step.Reason = "It matches, but the gateway's profile does not permit the call."
	case r.rateLimit != nil && result.effect != Deny:
		step.Reason = fmt.Sprintf("The call counts against its limit of %d per %d s.", r.rateLimit.limit, r.rateLimit.windowSeconds)
	case result.rule == nil && (result.reason == ReasonDataFlowApproval || result.reason == ReasonDataFlowBlocked):
		step.Reason = "It matches, but the connection's data-flow rule decides."
	case result.rule != nil:
		step.Reason = fmt.Sprintf("It matches, but the policy %q decides.", result.rule.Name)
	default:
		step.Reason = "It matches, but it applies only to a call that another rule permits, and none does."
	}
	return step
}

// describeMismatch returns why r does not apply regardless of the arguments, or "" if it may apply.
func (s *evalContext) describeMismatch(r *rule) string {
	unmet := findUnmetConstraint(r.constraints, &s.attributes)
	switch {
	case r.trust.isInactive(s.attributes.now):
		return "It has expired or was revoked."
	case r.Disabled:
		return "It is disabled."
	case unmet != nil:
		return s.describeUnmetConstraint(unmet)
	case !r.window.contains(s.attributes.now):
		return "The time is outside conditions.timeWindow."
	}
	return ""
}

func (s *evalContext) describeUnmetConstraint(c *constraint) string {
	if c.attribute == groupID {
		return c.source + " does not match: the call has no user in these groups."
	}
	actual := s.attributes.values[c.attribute]
	if actual == "" {
		return fmt.Sprintf("%s does not match: the call has no %s.", c.source, c.attribute)
	}
	return fmt.Sprintf("%s does not match: the call's %s is %q.", c.source, c.attribute, actual)
}

func (s *evalContext) buildGrantStep(g *grant, result evalResult) Step {
	step := Step{Kind: "grant", Name: "tools:use", Matched: g.matches(&s.attributes)}
	step.Decided = step.Matched && result.reason == ReasonExplicitGrant
	switch unmet := findUnmetConstraint(g.constraints, &s.attributes); {
	case step.Matched:
		step.Reason = "Its scope matches the call."
	case g.parseErr != nil:
		step.Reason = fmt.Sprintf("Its scope is malformed, so it matches no call: %v", g.parseErr)
	case unmet != nil:
		step.Reason = s.describeUnmetConstraint(unmet)
	default:
		step.Reason = "scope.allow does not name the tool."
	}
	return step
}

var profileEffectReasons = [...]string{
	noMatch:          "No entry includes the call, and the default action is deny.",
	allowedByDefault: "No entry excludes the call, and the default action is allow.",
	included:         "An entry includes the call.",
	excluded:         "An entry excludes the call.",
	expressionFailed: "The expression of an entry failed, which excludes the call.",
	pendingReview:    "The tool is new and pending review.",
	inactive:         "It is not active.",
}

func (s *evalContext) buildProfileSteps(args argumentSource, result evalResult) []Step {
	var steps []Step
	unused := maps.Clone(s.engine.profiles)
	add := func(kind string, c profileMatch) {
		effect := c.getEffect(args)
		decided := effect.allows() && result.reason == ReasonProfile || kind == "gateway" && result.deniedByGateway
		steps = append(steps, Step{Kind: kind, ID: c.profile.ID, Name: c.profile.Name, Matched: effect.allows(), Decided: decided, Reason: profileEffectReasons[effect]})
		delete(unused, c.profile.ID)
	}
	if s.gatewayProfile != nil {
		add("gateway", s.gatewayMatch)
	}
	for _, c := range s.contextMatches {
		add("profile", c)
	}
	if s.gatewayProfile != nil && s.gatewayProfile.AppConnectionID != "" && s.gatewayMode == ContextThenGateway && !s.gatewayProfile.isBoundToAny(s.appTargets) {
		unused[s.gatewayProfile.ID] = s.gatewayProfile // adds a second step that explains why it does not apply to the gateway's context
	}
	for _, id := range slices.Sorted(maps.Keys(unused)) {
		p, reason := unused[id], "A more specific binding overrides it."
		switch {
		case !p.isBoundToAny(s.targets):
			reason = "It is not bound to this caller."
		case s.gatewayMode == GatewayOnly:
			reason = "The gateway uses only its own profile."
		case p.AppConnectionID != "" && p.AppConnectionID != s.tool.ConnectionID:
			reason = "It is the profile of another app."
		}
		steps = append(steps, Step{Kind: "profile", ID: id, Name: p.Name, Reason: reason})
	}
	return steps
}
