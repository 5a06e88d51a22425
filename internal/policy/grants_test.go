package policy_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"toolgate/internal/policy"
)

func TestGrantScopes(t *testing.T) {
	for scope, isAllowed := range map[string]bool{
		``: true, `null`: true, `{}`: true,
		`{"allow":"tool:write"}`: true, `{"allow":["tool:read","tool:wiki__write"]}`: true,
		`{"allow":["connection:$connection"]}`: true, `{"allow":["invalid","application:$application"]}`: true,
		`{"allow":"tool:write","agentIds":["other","$agent"],"riskLevel":"write"}`: true,

		`{"allow":"tool:read"}`: false, `{"allow":"write"}`: false, `{"allow":"tool:"}`: false,
		`{"allow":"tool:write","riskLevel":"read"}`: false, `{"userId":"$user"}`: false,
		`[]`: false, `"tool:write"`: false, `true`: false,
	} {
		assert.Equal(t, isAllowed, compileEngine(nil, nil, scope).Decide(newCall(""), now).Allowed, scope)
	}
}

func TestGrantPrincipalSelection(t *testing.T) {
	compileGrant := func(g policy.Grant) *policy.Engine { return policy.Compile(policy.Rules{Grants: []policy.Grant{g}}) }
	agentEngine := compileGrant(policy.Grant{PrincipalType: "agent", PrincipalID: agent})
	userEngine := compileGrant(policy.Grant{PrincipalType: "user", PrincipalID: user})
	for name, c := range map[string]struct {
		caller          policy.Caller
		byAgent, byUser bool
	}{
		"an agent, for a user": {policy.Caller{ActorType: "agent", AgentID: agent, UserID: user}, true, false},
		"a user":               {policy.Caller{ActorType: "user", UserID: user}, false, true},
		"a user, as an agent":  {policy.Caller{ActorType: "user", AgentID: agent, UserID: user}, true, false},
		"a gateway's client":   {policy.Caller{ActorType: "system", AgentID: agent, UserID: user}, false, false},
	} {
		call := newCall("")
		call.Caller = c.caller
		assert.Equal(t, c.byAgent, agentEngine.Decide(call, now).Allowed, name)
		assert.Equal(t, c.byUser, userEngine.Decide(call, now).Allowed, name)
	}
}

func TestMalformedGrantNeverAllows(t *testing.T) {
	validMembers := []string{`"allow":"tool:write"`, `"agentId":"$agent"`, `"toolNames":["write"]`, `"riskLevel":"write"`}
	getKey := func(member string) string { return strings.Split(member, ":")[0] }
	invalidMembers := rapid.OneOf(
		rapid.Map(rapid.StringMatching(`x[a-zA-Z]{0,8}|AgentId|tool`), func(key string) string { return `"` + key + `":"write"` }),
		rapid.Custom(func(t *rapid.T) string {
			key := rapid.SampledFrom([]string{"allow", "toolName", "toolNames", "issueId", "agentIds"}).Draw(t, "key")
			invalid := []string{`null`, `""`, `" "`, `1`, `true`, `{}`, `[]`, `["tool:write","write",""]`, `["tool:write","write",1]`, `["$agent",null]`, `[["write"]]`}
			return `"` + key + `":` + rapid.SampledFrom(invalid).Draw(t, "value")
		}),
		rapid.SampledFrom([]string{`"toolName":["write"]`, `"toolNames":"write"`}))
	rapid.Check(t, func(t *rapid.T) {
		members := rapid.SliceOfDistinct(rapid.SampledFrom(validMembers), getKey).Draw(t, "valid")
		call := newCall("")
		require.True(t, compileEngine(nil, nil, "{"+strings.Join(members, ",")+"}").Decide(call, now).Allowed)

		invalid := invalidMembers.Draw(t, "invalid")
		scope := []string{invalid}
		for _, member := range members {
			if getKey(member) != getKey(invalid) {
				scope = append(scope, member)
			}
		}
		engine := compileEngine(nil, nil, "{"+strings.Join(rapid.Permutation(scope).Draw(t, "order"), ",")+"}")
		require.Equal(t, policy.ReasonDefault, engine.Decide(call, now).ReasonCode)
		require.Equal(t, policy.Hidden, engine.NewVisibilityFunc(call.Caller, now)(call.Tool))
	})
}
