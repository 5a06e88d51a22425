package manifest

import (
	"context"
	"fmt"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// agentSection creates and updates the agents that the file's rules refer to. It creates no API keys and prunes no agents.
type agentSection struct {
	baseSection[identity.AgentFields]
	statusByName map[string]string
}

func (*agentSection) getLayout() layout {
	return layout{listKey: "agents", kind: "agent", nameKey: "name"}
}

// list appends an ID suffix to the name of each agent that shares its name with another, non-terminated agent.
func (s *agentSection) list(ctx context.Context) (objects []storedObject[identity.AgentFields], err error) {
	agents, err := s.services.Agents.ListAgents(ctx, s.actor, jsonapi.Paging{})
	nameCounts := map[string]int{}
	for _, a := range agents {
		if a.Status != "terminated" {
			nameCounts[a.Name]++
		}
	}
	s.statusByName = map[string]string{}
	for _, a := range agents {
		isTerminated := a.Status == "terminated"
		if nameCounts[a.Name] > 1 {
			s.names.add("agent", a.Name, a.ID) // marks the name without a suffix as ambiguous
		}
		if nameCounts[a.Name] > 1 || isTerminated && nameCounts[a.Name] > 0 {
			a.Name = fmt.Sprintf("%.150s (%s)", a.Name, a.ID[len(a.ID)-6:])
		}
		s.statusByName[a.Name] = a.Status
		objects = append(objects, storedObject[identity.AgentFields]{id: a.ID, name: a.Name, value: a.AgentFields, isArchived: isTerminated})
	}
	return objects, err
}

// expandShorthand defaults status to the stored value, so that listing a paused or terminated agent does not reactivate it.
func (s *agentSection) expandShorthand(n *node) {
	if status, exists := s.statusByName[n.getString("name")]; exists {
		n.addIfAbsent(newString("status", status))
	}
}

func (s *agentSection) create(ctx context.Context, desired identity.AgentFields) (ids.UUID, error) {
	agent, err := s.services.Agents.CreateAgent(ctx, s.actor, desired)
	return agent.ID, err
}

func (s *agentSection) update(ctx context.Context, current storedObject[identity.AgentFields], desired identity.AgentFields) error {
	_, err := s.services.Agents.UpdateAgent(ctx, s.actor, buildPatch(current.id, current.value, desired))
	return err
}

// agentGrantSection is grantSection for agents.
type agentGrantSection struct {
	baseSection[grantList]
	memberIDs map[ids.UUID]ids.UUID // by agent ID
}

func (*agentGrantSection) getLayout() layout {
	return layout{listKey: "agents", kind: "agent", nameKey: "name", subfield: "grants", itemDefaults: map[string]any{"grants": identity.Grant{}}}
}

func (s *agentGrantSection) list(ctx context.Context) (objects []storedObject[grantList], err error) {
	list, err := s.services.Members.ListMembers(ctx, s.actor, jsonapi.Paging{})
	s.memberIDs = map[ids.UUID]ids.UUID{}
	for _, m := range list.Members {
		if key := s.names.byID[m.PrincipalID]; key.kind == "agent" { // agentSection has made the name unique
			s.memberIDs[m.PrincipalID] = m.ID
			objects = append(objects, storedObject[grantList]{id: m.PrincipalID, name: key.name, value: grantList{m.Grants}})
		}
	}
	return objects, err
}

// update retains the stored grants if the file omits the field, as every file for an earlier release does.
func (s *agentGrantSection) update(ctx context.Context, current storedObject[grantList], desired grantList) error {
	if desired.Grants == nil {
		return nil
	}
	return s.setGrants(ctx, s.memberIDs[current.id], desired)
}
