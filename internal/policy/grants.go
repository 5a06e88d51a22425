package policy

import (
	"encoding/json/jsontext"
	"slices"
	"strings"

	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var allowPrefixes = map[string]string{"tool": "toolName", "connection": "connectionId", "application": "applicationId"}

// grant is a compiled tools:use permission.
type grant struct {
	parseErr    error // if set, the grant matches no call
	hasAllow    bool
	allow       []constraint // at least one must be satisfied
	constraints []constraint // all must be satisfied
}

type principal struct {
	kind string
	id   ids.UUID
}

// getGrantPrincipal returns the principal whose grants apply to c. A user acting as an agent gets the agent's grants, but a user
// calling through a gateway gets the user's, regardless of the gateway's context agent.
func getGrantPrincipal(c *Caller) principal {
	switch {
	case c.ActorType != ActorAgent && c.ActorType != ActorUser:
		return principal{}
	case c.AgentID != "" && c.Gateway == nil || c.ActorType == ActorAgent:
		return principal{ActorAgent, c.AgentID}
	default:
		return principal{ActorUser, c.UserID}
	}
}

func compileGrant(scope jsontext.Value) *grant {
	g := &grant{}
	g.parseErr = forEachKey("scope", jsonapi.CoalesceObject(scope), func(path, key string, value jsontext.Value) error {
		if key == "allow" {
			return g.setAllow(path, value)
		}
		c, err := readConstraint(path, key, value)
		if c.attribute == userID || c.attribute == groupID || c.attribute == tokenID {
			return newUnknownKeyError(path)
		}
		g.constraints = append(g.constraints, c)
		return err
	})
	return g
}

func (g *grant) setAllow(path string, raw jsontext.Value) error {
	g.hasAllow = true
	items, err := readStrings(path, raw, raw.Kind() == kindArray)
	for _, item := range items {
		prefix, name, _ := strings.Cut(item, ":")
		// An invalid item matches no call, and does not invalidate the other items.
		if c, err := readConstraint(path, allowPrefixes[prefix], jsonapi.MustMarshal(name)); err == nil {
			g.allow = append(g.allow, c)
		}
	}
	return err
}

func (g *grant) matches(attributes *callAttributes) bool {
	return g.parseErr == nil && findUnmetConstraint(g.constraints, attributes) == nil &&
		(!g.hasAllow || slices.ContainsFunc(g.allow, func(c constraint) bool { return c.isSatisfied(attributes) }))
}
