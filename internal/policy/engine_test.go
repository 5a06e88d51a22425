package policy_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

type engineCase struct {
	rules          []rule
	profiles       []policy.Profile
	grants         []string
	arguments      string
	modifyCall     func(*policy.Call)
	expectedReason string
	expectedPolicy int // 1-based index of the deciding policy; 0 for none
}

func runCases(t *testing.T, cases map[string]engineCase) {
	effects := map[string]policy.Effect{"deny": policy.Deny, "allow": policy.Allow, "requires": policy.RequireApproval}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			call := newCall(c.arguments)
			if c.modifyCall != nil {
				c.modifyCall(&call)
			}
			d := compileEngine(c.rules, c.profiles, c.grants...).Decide(call, now)
			assert.Equal(t, c.expectedReason, d.ReasonCode)
			assert.Equal(t, effects[strings.Split(c.expectedReason, "_")[0]], d.Effect)
			assert.Equal(t, d.Effect == policy.Allow, d.Allowed)
			assert.NotEmpty(t, d.Explanation)
			var decidingPolicyIDs []ids.UUID
			if c.expectedPolicy > 0 {
				decidingPolicyIDs = []ids.UUID{newTestID(99 + c.expectedPolicy)}
			}
			assert.Equal(t, decidingPolicyIDs, d.MatchedPolicyIDs)
		})
	}
}

func markChanged(c *policy.Call)                { c.Tool.Changed = true }
func markAlwaysRequiresApproval(c *policy.Call) { c.Tool.AlwaysRequiresApproval = true }
func markPendingReview(c *policy.Call)          { c.Tool.PendingReviewSince = now }

func TestUnavailableToolsAreDenied(t *testing.T) {
	installForAgent := func(agentID ids.UUID) func(*policy.Call) {
		return func(c *policy.Call) { c.Tool.Installs = &policy.Installs{Agents: []ids.UUID{agentID}} }
	}
	rules := []rule{allowRule}
	runCases(t, map[string]engineCase{
		"unknown":                     {rules: rules, modifyCall: func(c *policy.Call) { c.Tool = nil }, expectedReason: "deny_missing_tool"},
		"removed":                     {rules: rules, modifyCall: func(c *policy.Call) { c.Tool.Removed = true }, expectedReason: "deny_missing_tool"},
		"disabled":                    {rules: rules, modifyCall: func(c *policy.Call) { c.Tool.Disabled = true }, expectedReason: "deny_disabled_connection"},
		"not installed":               {rules: rules, modifyCall: func(c *policy.Call) { c.Tool.Installs = nil }, expectedReason: "deny_not_installed"},
		"installed for another agent": {rules: rules, modifyCall: installForAgent(otherID), expectedReason: "deny_not_installed"},
		"installed for the agent":     {rules: rules, modifyCall: installForAgent(agent), expectedReason: "allow_policy", expectedPolicy: 1},
	})
}

func TestPolicyEvaluationOrder(t *testing.T) {
	setRequestedAt := func(requestedAt time.Time) func(*policy.Call) {
		return func(c *policy.Call) { c.ApprovalRequestedAt = requestedAt }
	}
	runCases(t, map[string]engineCase{
		"no rules":                           {expectedReason: "deny_default"},
		"allow before block":                 {rules: []rule{allowRule, blockRule}, expectedReason: "allow_policy", expectedPolicy: 1},
		"block before allow":                 {rules: []rule{blockRule, allowRule}, expectedReason: "deny_policy_block", expectedPolicy: 1},
		"block overrides grant and profile":  {rules: []rule{blockRule}, grants: []string{""}, profiles: allowAllProfiles, expectedReason: "deny_policy_block", expectedPolicy: 1},
		"grant before profile":               {grants: []string{""}, profiles: allowAllProfiles, expectedReason: "allow_explicit_grant"},
		"require_approval needs no profile":  {rules: []rule{approvalRule}, expectedReason: "requires_approval_policy", expectedPolicy: 1},
		"a rate limit does not allow":        {rules: []rule{rateLimitRule}, expectedReason: "deny_default"},
		"onlyIfAllowed does not allow":       {rules: []rule{approvalIfAllowedRule}, expectedReason: "deny_default"},
		"onlyIfAllowed with a profile":       {rules: []rule{approvalIfAllowedRule}, profiles: allowAllProfiles, expectedReason: "requires_approval_policy", expectedPolicy: 1},
		"onlyIfAllowed with a grant":         {rules: []rule{approvalIfAllowedRule}, grants: []string{"{}"}, expectedReason: "requires_approval_policy", expectedPolicy: 1},
		"onlyIfAllowed with a later allow":   {rules: []rule{approvalIfAllowedRule, allowRule}, expectedReason: "requires_approval_policy", expectedPolicy: 1},
		"onlyIfAllowed with a later block":   {rules: []rule{approvalIfAllowedRule, blockRule}, profiles: allowAllProfiles, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"onlyIfAllowed after an allow":       {rules: []rule{allowRule, approvalIfAllowedRule}, expectedReason: "allow_policy", expectedPolicy: 1},
		"an unknown selector denies":         {rules: []rule{allowRule, allowRule.withSelectors(`{"tool":"x"}`)}, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"an invalid pattern denies":          {rules: []rule{allowRule, blockRule.withArgumentConditions(`{"fieldMatches":{"a":"("}}`)}, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"an invalid rate limit denies":       {rules: []rule{allowRule, {kind: "rate_limit"}}, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"a stored redact policy denies":      {rules: []rule{allowRule, {kind: "redact"}}, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"invalid policy for another tool":    {rules: []rule{allowRule.withSelectors(`{"toolName":"read","x":1}`), allowRule}, expectedReason: "allow_policy", expectedPolicy: 2},
		"block edited after the request":     {rules: []rule{approvalRule, blockRule}, modifyCall: setRequestedAt(yesterday.Add(-time.Hour)), expectedReason: "deny_policy_block", expectedPolicy: 2},
		"block edited before the request":    {rules: []rule{approvalRule, blockRule}, modifyCall: setRequestedAt(now), expectedReason: "requires_approval_policy", expectedPolicy: 1},
		"an indeterminate rate limit denies": {rules: []rule{allowRule, rateLimitRule.withArgumentConditions(`{"fieldEquals":{"a":1}}`)}, arguments: `{"a":"1"}`, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"indeterminate block after an allow": {rules: []rule{allowRule, blockRule.withArgumentConditions(`{"fieldEquals":{"a":1}}`)}, arguments: `{"a":"1"}`, expectedReason: "allow_policy", expectedPolicy: 1},
	})
}

func TestTrustRules(t *testing.T) {
	const anyArguments = `"argumentFilters":{"allowAny":true}`
	setOtherArguments := func(c *policy.Call) { c.ArgumentsHash = "h2" }
	stale := newTrustRule("v0", anyArguments)
	runCases(t, map[string]engineCase{
		"the same arguments":                 {rules: []rule{exactTrustRule, approvalRule}, expectedReason: "allow_trust_rule", expectedPolicy: 1},
		"other arguments":                    {rules: []rule{exactTrustRule, approvalRule}, modifyCall: setOtherArguments, expectedReason: "requires_approval_policy", expectedPolicy: 2},
		"any arguments":                      {rules: []rule{newTrustRule("v1", anyArguments), approvalRule}, modifyCall: setOtherArguments, expectedReason: "allow_trust_rule", expectedPolicy: 1},
		"a later block overrides":            {rules: []rule{exactTrustRule, approvalRule, blockRule}, expectedReason: "deny_policy_block", expectedPolicy: 3},
		"an indeterminate block overrides":   {rules: []rule{exactTrustRule, blockRule.withArgumentConditions(`{"fieldEquals":{"a":1}}`)}, arguments: `{"A":1}`, expectedReason: "deny_policy_block", expectedPolicy: 2},
		"expired":                            {rules: []rule{newTrustRule("v1", anyArguments+`,"expiresAt":"2030-01-02T12:00:00Z"`)}, expectedReason: "deny_default"},
		"revoked":                            {rules: []rule{newTrustRule("v1", anyArguments+`,"revokedAt":"2029-01-01T00:00:00Z"`)}, expectedReason: "deny_default"},
		"another version":                    {rules: []rule{stale, allowRule}, expectedReason: "requires_review_changed_tool", expectedPolicy: 1},
		"another schema":                     {rules: []rule{exactTrustRule}, modifyCall: func(c *policy.Call) { c.Tool.SchemaHash = "s2" }, expectedReason: "requires_review_changed_tool", expectedPolicy: 1},
		"quarantined":                        {rules: []rule{exactTrustRule}, modifyCall: markChanged, expectedReason: "requires_review_changed_tool", expectedPolicy: 1},
		"later rule for the current version": {rules: []rule{stale, exactTrustRule, approvalRule}, expectedReason: "allow_trust_rule", expectedPolicy: 2},
		"an empty filter denies":             {rules: []rule{newTrustRule("v1", `"argumentFilters":{}`)}, expectedReason: "deny_policy_block", expectedPolicy: 1},
		"tool always requires approval":      {rules: []rule{exactTrustRule}, modifyCall: markAlwaysRequiresApproval, expectedReason: "requires_approval_tool", expectedPolicy: 1},
	})
}

func TestProfiles(t *testing.T) {
	newAgentProfiles := func(entries ...policy.Entry) []policy.Profile {
		return []policy.Profile{newProfile(policy.TargetAgent, false, entries...)}
	}
	inactiveProfile, app, otherApp := newProfile(policy.TargetAgent, true), newProfile(policy.TargetCompany, true), newProfile(policy.TargetAgent, true)
	inactiveProfile.Active, app.AppConnectionID, otherApp.AppConnectionID = false, connection, otherID
	write, smallArgument := newIncludeEntry("tool_name", "write"), `{"arguments":{"fieldLessThan":{"n":10}}}`
	excludeSmall := newAgentProfiles(write, withConditions(newExcludeEntry("risk_level", "write"), smallArgument))
	cases := map[string]engineCase{
		"unbound":                             {profiles: []policy.Profile{newProfile("", true)}, expectedReason: "deny_default"},
		"by application":                      {profiles: newAgentProfiles(newIncludeEntry("application", "$application")), expectedReason: "allow_profile"},
		"by connection":                       {profiles: newAgentProfiles(newIncludeEntry("connection", "$connection")), expectedReason: "allow_profile"},
		"by catalog entry":                    {profiles: newAgentProfiles(newIncludeEntry("catalog_entry", "$entry")), expectedReason: "allow_profile"},
		"by risk":                             {profiles: newAgentProfiles(newIncludeEntry("risk_level", "write")), expectedReason: "allow_profile"},
		"by upstream name":                    {profiles: newAgentProfiles(write), expectedReason: "allow_profile"},
		"by gateway name":                     {profiles: newAgentProfiles(newIncludeEntry("tool_name", "wiki__write")), expectedReason: "allow_profile"},
		"by scope":                            {profiles: newAgentProfiles(newIncludeEntry("tool_name", "wiki.write")), expectedReason: "allow_profile"},
		"another tool":                        {profiles: newAgentProfiles(newIncludeEntry("tool_name", "read")), expectedReason: "deny_default"},
		"exclude overrides include":           {profiles: newAgentProfiles(newIncludeEntry("catalog_entry", "$entry"), newExcludeEntry("risk_level", "write")), expectedReason: "deny_default"},
		"exclude is local to its profile":     {profiles: append(newAgentProfiles(newExcludeEntry("tool_name", "write")), newAgentProfiles(write)...), expectedReason: "allow_profile"},
		"inactive overrides company profile":  {profiles: []policy.Profile{inactiveProfile, allowAllProfile}, expectedReason: "deny_default"},
		"app profile adds to company profile": {profiles: []policy.Profile{newProfile(policy.TargetCompany, false), app}, expectedReason: "allow_profile"},
		"profile of another app":              {profiles: []policy.Profile{otherApp}, expectedReason: "deny_default"},
		"app profile overrides no profile":    {profiles: []policy.Profile{otherApp, allowAllProfile}, expectedReason: "allow_profile"},
		"conditional include":                 {profiles: newAgentProfiles(withConditions(write, smallArgument)), arguments: `{"n":1}`, expectedReason: "allow_profile"},
		"conditional include, mismatched":     {profiles: newAgentProfiles(withConditions(write, smallArgument)), arguments: `{"n":10}`, expectedReason: "deny_default"},
		"conditional include, indeterminate":  {profiles: newAgentProfiles(withConditions(write, smallArgument)), arguments: `{"n":"1"}`, expectedReason: "deny_default"},
		"conditional exclude, mismatched":     {profiles: excludeSmall, arguments: `{"n":10}`, expectedReason: "allow_profile"},
		"conditional exclude, indeterminate":  {profiles: excludeSmall, arguments: `{"N":1}`, expectedReason: "deny_default"},
		"invalid conditions":                  {profiles: newAgentProfiles(write, withConditions(write, `{"x":1}`)), expectedReason: "deny_default"},
		"unknown selector type":               {profiles: newAgentProfiles(write, newExcludeEntry("color", "red")), expectedReason: "deny_default"},
		"changed tool requires approval":      {profiles: allowAllProfiles, modifyCall: markChanged, expectedReason: "requires_review_changed_tool"},
		"changed tool without a profile":      {modifyCall: markChanged, expectedReason: "deny_default"},
		"tool always requires approval":       {profiles: allowAllProfiles, modifyCall: markAlwaysRequiresApproval, expectedReason: "requires_approval_tool"},
	}
	targetTypes := []string{"issue", "routine", "agent", "project", "company"}
	for i, specific := range targetTypes {
		for _, general := range targetTypes[i+1:] {
			cases[specific+" deny overrides "+general] = engineCase{profiles: []policy.Profile{newProfile(general, true), newProfile(specific, false)}, expectedReason: "deny_default"}
			cases[specific+" allow overrides "+general] = engineCase{profiles: []policy.Profile{newProfile(general, false), newProfile(specific, true)}, expectedReason: "allow_profile"}
		}
	}
	runCases(t, cases)
}

func TestNewTools(t *testing.T) {
	markReviewed := func(discoveredAt time.Time) func(*policy.Call) {
		return func(c *policy.Call) { c.Tool.PendingReviewSince, c.Tool.Reviewed = discoveredAt, true }
	}
	beforeProfileCreation := yesterday.Add(-time.Hour)
	references := []policy.Profile{newProfile(policy.TargetAgent, false, newIncludeEntry("catalog_entry", "$entry"))}
	runCases(t, map[string]engineCase{
		"pending review":                     {profiles: allowAllProfiles, modifyCall: markPendingReview, expectedReason: "deny_default"},
		"pending review in a newer profile":  {profiles: allowAllProfiles, modifyCall: func(c *policy.Call) { c.Tool.PendingReviewSince = beforeProfileCreation }, expectedReason: "deny_default"},
		"named by an entry":                  {profiles: references, modifyCall: markPendingReview, expectedReason: "requires_review_new_tool"},
		"named by an entry, and reviewed":    {profiles: references, modifyCall: markReviewed(now), expectedReason: "allow_profile"},
		"reviewed for another profile":       {profiles: allowAllProfiles, modifyCall: markReviewed(now), expectedReason: "deny_default"},
		"reviewed, and older than a profile": {profiles: allowAllProfiles, modifyCall: markReviewed(beforeProfileCreation), expectedReason: "allow_profile"},
		"allowed by a policy":                {rules: []rule{allowRule}, modifyCall: markPendingReview, expectedReason: "requires_review_new_tool", expectedPolicy: 1},
		"allowed by a grant":                 {grants: []string{""}, modifyCall: markPendingReview, expectedReason: "requires_review_new_tool"},
		"a policy allows once reviewed":      {rules: []rule{allowRule}, modifyCall: markReviewed(now), expectedReason: "allow_policy", expectedPolicy: 1},
	})
}

func TestGateways(t *testing.T) {
	denyAll, byDefault, explicit := newProfile("", false), newProfile("", true), newProfile("", false, newIncludeEntry("tool_name", "write"))
	gatewayOnly, both, gatewayFirst := setGateway(policy.GatewayOnly), setGateway(policy.ContextThenGateway), setGateway(policy.GatewayThenContext)
	listProfiles := func(profiles ...policy.Profile) []policy.Profile { return profiles }
	cases := map[string]engineCase{
		"gateway only":         {profiles: listProfiles(byDefault, newProfile("company", false)), modifyCall: gatewayOnly, expectedReason: "allow_profile"},
		"a missing profile":    {rules: []rule{allowRule}, modifyCall: gatewayOnly, expectedReason: "deny_default"},
		"block policy applies": {rules: []rule{blockRule}, profiles: listProfiles(explicit), modifyCall: gatewayOnly, expectedReason: "deny_policy_block", expectedPolicy: 1},
		"both permit":          {profiles: listProfiles(explicit, allowAllProfile), modifyCall: both, expectedReason: "allow_profile"},
		"the context denies":   {profiles: listProfiles(explicit), modifyCall: both, expectedReason: "deny_default"},
		"gateway profile is not a context profile":   {profiles: listProfiles(newProfile("gateway", true), newProfile("company", false)), modifyCall: both, expectedReason: "deny_default"},
		"other gateway-bound profile is the context": {profiles: listProfiles(byDefault, newProfile("gateway", false), allowAllProfile), modifyCall: both, expectedReason: "deny_default"},
		"an entry decides":                           {profiles: listProfiles(explicit), modifyCall: gatewayFirst, expectedReason: "allow_profile"},
		"default action requires the context":        {profiles: listProfiles(byDefault), modifyCall: gatewayFirst, expectedReason: "deny_default"},
		"default action and the context allow":       {profiles: listProfiles(byDefault, allowAllProfile), modifyCall: gatewayFirst, expectedReason: "allow_profile"},
	}
	for _, mode := range []string{policy.GatewayOnly, policy.ContextThenGateway, policy.GatewayThenContext} {
		for name, c := range map[string]engineCase{
			"allow": {rules: []rule{allowRule}}, "approval": {rules: []rule{approvalRule}}, "trust": {rules: []rule{exactTrustRule}}, "grant": {grants: []string{""}}, "context": {},
		} {
			c.profiles, c.modifyCall, c.expectedReason = listProfiles(denyAll, allowAllProfile), setGateway(mode), "deny_default"
			cases[mode+" profile denies despite "+name] = c
		}
	}
	runCases(t, cases)
}

func TestEveryMatchingLimitApplies(t *testing.T) {
	perUser := rule{kind: "rate_limit", config: `{"rateLimit":{"limit":2,"windowSeconds":1,"keyBy":["userId","tokenId","application"]}}`}
	limits := []rule{rateLimitRule, rateLimitRule.withSelectors(`{"toolName":"read"}`), rateLimitRule.withArgumentConditions(`{"fieldExists":["a"]}`), perUser}
	d := compileEngine(append([]rule{exactTrustRule}, limits...), nil).Decide(newCall("{}"), now)
	require.Equal(t, []policy.Limit{
		{PolicyID: newTestID(101), Bucket: placeholders.Replace("company|agent:$agent|connection:$connection|tool:$entry"), Limit: 5, WindowSeconds: 60},
		{PolicyID: newTestID(104), Bucket: placeholders.Replace("userId:$user|tokenId:$token|application:$application"), Limit: 2, WindowSeconds: 1},
	}, d.Limits)
	assert.Equal(t, newTestID(100), d.TrustRuleID)
	assert.Empty(t, compileEngine(limits, nil).Decide(newCall("{}"), now).Limits, "a denied call increments no counter")

	limited := d.ApplyRateLimit(&policy.RateLimitState{Limited: true, PolicyID: newTestID(101)})
	assert.Equal(t, policy.RateLimited, limited.Effect)
	assert.Equal(t, []ids.UUID{newTestID(101)}, limited.MatchedPolicyIDs)
	assert.Empty(t, limited.TrustRuleID)
	assert.False(t, limited.Allowed)
}

func TestApprovalTTL(t *testing.T) {
	shortExpiry := rule{kind: "require_approval", config: `{"expiresInSeconds":90}`}
	assert.Equal(t, 90*time.Second, compileEngine([]rule{shortExpiry}, nil).Decide(newCall(""), now).ApprovalTTL)
	assert.Equal(t, 24*time.Hour, compileEngine([]rule{approvalRule}, nil).Decide(newCall(""), now).ApprovalTTL)
}

func TestDecisionJSONEncoding(t *testing.T) {
	stored := policy.Rules{CompanyID: company, Policies: buildPolicies(blockRule.withArgumentConditions(`{"fieldAbsent":["a"]}`)), Profiles: []policy.Profile{allowAllProfile}}
	stored.Policies[0].Description, stored.Profiles[0].ID = "Frozen until Monday", newTestID(200)
	encoded := jsonapi.MustMarshal(policy.Compile(stored).Decide(newCall("{}"), now))
	assert.JSONEq(t, `{"decision":"deny","allowed":false,"reasonCode":"deny_policy_block","explanation":"Frozen until Monday",
		"effectiveProfileIds":["`+string(newTestID(200))+`"],"matchedPolicyIds":["`+string(newTestID(100))+`"],
		"policyExplanation":{"policyId":"`+string(newTestID(100))+`","policyType":"block","selectorMatched":true,"conditionsMatched":["arguments"]}}`, string(encoded))

	var decoded policy.Decision
	require.NoError(t, jsonapi.Unmarshal([]byte(`{"decision":"require_approval"}`), &decoded))
	assert.Equal(t, policy.RequireApproval, decoded.Effect)
}

func TestTrace(t *testing.T) {
	engine := compileEngine(
		[]rule{blockRule.withSelectors(`{"toolName":"read"}`), blockRule.withArgumentConditions(`{"fieldGreaterThan":{"n":100}}`), approvalRule, allowRule, rateLimitRule},
		[]policy.Profile{newProfile("agent", false), allowAllProfile, newProfile("", true)}, `{"allow":[]}`)
	d, steps := engine.Explain(newCall(`{"n":5}`), now)
	assert.Equal(t, engine.Decide(newCall(`{"n":5}`), now), d)
	assert.Equal(t, []policy.Step{
		{Kind: "policy", ID: newTestID(100), Name: "policy 0", Reason: `selectors.toolName does not match: the call's toolName is "write".`},
		{Kind: "policy", ID: newTestID(101), Name: "policy 1", Reason: "The condition n fieldGreaterThan 100 is false."},
		{Kind: "policy", ID: newTestID(102), Name: "policy 2", Matched: true, Decided: true, Reason: "This require_approval policy matches."},
		{Kind: "policy", ID: newTestID(103), Name: "policy 3", Matched: true, Reason: `It matches, but the policy "policy 2" decides.`},
		{Kind: "policy", ID: newTestID(104), Name: "policy 4", Matched: true, Reason: "The call counts against its limit of 5 per 60 s."},
		{Kind: "grant", Name: "tools:use", Reason: "Its scope is malformed, so it matches no call: Validation error: scope.allow must be a list of one or more strings that are not blank"},
		{Kind: "profile", ID: newTestID(200), Reason: "No entry includes the call, and the default action is deny."},
		{Kind: "profile", ID: newTestID(201), Reason: "A more specific binding overrides it."},
		{Kind: "profile", ID: newTestID(202), Reason: "It is not bound to this caller."},
	}, steps)
}
