package policy_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy"
)

func newAppProfile(targetType string) policy.Profile {
	p := newProfile(targetType, false, newIncludeEntry("connection", "$connection"))
	p.AppConnectionID = connection
	return p
}

func TestAppProfilePrecedence(t *testing.T) {
	const allowed, denied = "allow_profile", "deny_default"
	newReadOnlyProfile := func(targetType string) policy.Profile {
		return newProfile(targetType, false, newIncludeEntry("risk_level", "read"))
	}
	listProfiles := func(profiles ...policy.Profile) []policy.Profile { return profiles }
	inactive := newProfile("agent", true)
	inactive.Active = false
	cases := map[string]engineCase{
		"an agent's profile overrides a company binding":  {profiles: listProfiles(newAppProfile("company"), newReadOnlyProfile("agent")), expectedReason: denied},
		"an agent's profile overrides an agent binding":   {profiles: listProfiles(newAppProfile("agent"), newReadOnlyProfile("agent")), expectedReason: denied},
		"a project's profile overrides a company binding": {profiles: listProfiles(newAppProfile("company"), newReadOnlyProfile("project")), expectedReason: denied},
		"an inactive profile overrides too":               {profiles: listProfiles(newAppProfile("company"), inactive), expectedReason: denied},
		"an agent binding adds to a project's profile":    {profiles: listProfiles(newAppProfile("agent"), newReadOnlyProfile("project")), expectedReason: allowed},
	}
	for _, mode := range []string{policy.GatewayOnly, policy.ContextThenGateway, policy.GatewayThenContext} {
		setGatewayWithoutAgent := func(c *policy.Call) {
			setGateway(mode)(c)
			c.Caller.AgentID = ""
		}
		for targetType, expected := range map[string]string{"company": allowed, "gateway": allowed, "agent": denied} {
			cases[mode+" without an agent, binding to "+targetType] = engineCase{profiles: listProfiles(newAppProfile(targetType)), modifyCall: setGatewayWithoutAgent, expectedReason: expected}
		}
		cases[mode+" as a bound agent"] = engineCase{profiles: listProfiles(newAppProfile("agent")), modifyCall: setGateway(mode), expectedReason: allowed}
		cases[mode+" as an unbound agent"] = engineCase{profiles: listProfiles(newAppProfile("")), modifyCall: setGateway(mode), expectedReason: denied}
		cases[mode+" as a restricted agent"] = engineCase{profiles: listProfiles(newAppProfile("company"), newReadOnlyProfile("agent")), modifyCall: setGateway(mode), expectedReason: denied}
	}
	runCases(t, cases)

	_, steps := compileEngine(nil, listProfiles(newAppProfile("company"), newReadOnlyProfile("agent"))).Explain(newCall("{}"), now)
	assert.Equal(t, policy.Step{Kind: "profile", ID: newTestID(200), Reason: "A more specific binding overrides it."}, steps[1])
}
