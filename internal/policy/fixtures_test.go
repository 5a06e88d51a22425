package policy_test

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"
	"time"

	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

func newTestID(n int) ids.UUID { return ids.UUID(fmt.Sprintf("abcdef00-0000-7000-8000-%012d", n)) }

var (
	company, agent, user, token      = newTestID(1), newTestID(2), newTestID(3), newTestID(4)
	project, routine, issue, gateway = newTestID(5), newTestID(6), newTestID(7), newTestID(8)
	application, connection, entry   = newTestID(9), newTestID(10), newTestID(11)
	otherID                          = newTestID(12)

	now       = time.Date(2030, 1, 2, 12, 0, 0, 0, time.UTC) // a Wednesday
	yesterday = now.AddDate(0, 0, -1)

	placeholders = strings.NewReplacer(
		"$agent", string(agent), "$AGENT", strings.ToUpper(string(agent)), "$user", string(user), "$token", string(token),
		"$project", string(project), "$routine", string(routine), "$issue", string(issue), "$gateway", string(gateway),
		"$application", string(application), "$connection", string(connection), "$entry", string(entry), "$other", string(otherID))
)

func expandJSON(text string) jsontext.Value { return jsontext.Value(placeholders.Replace(text)) }

// newCall returns an agent's call to wiki.write, with every context ID set and no gateway.
func newCall(arguments string) policy.Call {
	return policy.Call{
		Tool: &policy.Tool{
			EntryID: entry, ConnectionID: connection, ApplicationID: application, ApplicationKey: "wiki", ProviderType: "mcp_remote_http",
			Name: "write", GatewayName: "wiki__write", Scope: "wiki.write", Risk: policy.RiskWrite,
			VersionHash: "v1", SchemaHash: "s1", Installs: &policy.Installs{Company: true},
		},
		Caller: policy.Caller{
			ActorType: policy.ActorAgent, AgentID: agent, UserID: user, TokenID: token, ProjectID: project, RoutineID: routine, IssueID: issue,
		},
		Arguments: expandJSON(arguments), ArgumentsHash: "h1",
	}
}

// rule is a compact policy definition. buildPolicies assigns IDs from newTestID(100), in order of priority.
type rule struct{ kind, selectors, conditions, config string }

var (
	allowRule             = rule{kind: policy.TypeAllow}
	blockRule             = rule{kind: policy.TypeBlock}
	approvalRule          = rule{kind: policy.TypeRequireApproval}
	approvalIfAllowedRule = rule{kind: policy.TypeRequireApproval, config: `{"onlyIfAllowed":true}`}
	rateLimitRule         = rule{kind: policy.TypeRateLimit, config: `{"limit":5,"windowSeconds":60}`}
	exactTrustRule        = newTrustRule("v1", `"argumentFilters":{"exactHash":"h1"}`)
)

func newTrustRule(version, fields string) rule {
	return rule{kind: policy.TypeTrustRule, config: fmt.Sprintf(`{"trustRule":{"catalogVersionHash":%q,"schemaHash":"s1",%s}}`, version, fields)}
}

func (r rule) withSelectors(selectors string) rule { r.selectors = selectors; return r }

func (r rule) withArgumentConditions(arguments string) rule {
	r.conditions = `{"arguments":` + arguments + `}`
	return r
}

func buildPolicies(rules ...rule) []policy.Policy {
	stored := make([]policy.Policy, len(rules))
	for i, r := range rules {
		stored[i] = policy.Policy{
			ID: newTestID(100 + i), Name: fmt.Sprint("policy ", i), Type: r.kind, Priority: i, CreatedAt: yesterday, UpdatedAt: yesterday,
			Selectors: expandJSON(r.selectors), Conditions: expandJSON(r.conditions), Config: expandJSON(r.config),
		}
	}
	return stored
}

var targetIDs = map[string]ids.UUID{
	policy.TargetCompany: company, policy.TargetProject: project, policy.TargetAgent: agent,
	policy.TargetRoutine: routine, policy.TargetIssue: issue, policy.TargetGateway: gateway,
}

// newProfile returns a profile bound to newCall's target of the given type, or unbound if target is "".
func newProfile(target string, defaultAllow bool, entries ...policy.Entry) policy.Profile {
	p := policy.Profile{Active: true, DefaultAllow: defaultAllow, Entries: entries, CreatedAt: yesterday}
	if target != "" {
		p.Bindings = []policy.Binding{{Target: policy.Target{Type: target, ID: targetIDs[target]}}}
	}
	return p
}

func newIncludeEntry(selectorType, value string) policy.Entry {
	return policy.Entry{SelectorType: selectorType, Value: placeholders.Replace(value)}
}

func newExcludeEntry(selectorType, value string) policy.Entry {
	e := newIncludeEntry(selectorType, value)
	e.Exclude = true
	return e
}

func withConditions(e policy.Entry, conditions string) policy.Entry {
	e.Conditions = expandJSON(conditions)
	return e
}

// compileEngine assigns profile IDs from newTestID(200).
func compileEngine(rules []rule, profiles []policy.Profile, agentScopes ...string) *policy.Engine {
	stored := policy.Rules{CompanyID: company, Policies: buildPolicies(rules...)}
	for i, p := range profiles {
		p.ID = newTestID(200 + i)
		stored.Profiles = append(stored.Profiles, p)
	}
	for _, scope := range agentScopes {
		stored.Grants = append(stored.Grants, policy.Grant{PrincipalType: policy.ActorAgent, PrincipalID: agent, Scope: expandJSON(scope)})
	}
	return policy.Compile(stored)
}

var (
	allowAllProfile  = newProfile(policy.TargetCompany, true)
	allowAllProfiles = []policy.Profile{allowAllProfile}
)

// setGateway returns a modifier that routes a call through a gateway with the first profile.
func setGateway(mode string) func(*policy.Call) {
	return func(c *policy.Call) {
		c.Caller.Gateway = &policy.Gateway{ID: gateway, ProfileID: newTestID(200), Mode: mode}
	}
}
