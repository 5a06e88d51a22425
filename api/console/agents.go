package console

import (
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type agentHandler struct {
	agents   *identity.Agents
	profiles *profiles.Service
}

func (h agentHandler) listEndpoints() []endpoint {
	const itemPath = "/agents/{agentId}"
	return []endpoint{
		newPage("/agents", func(rc *requestContext) error {
			agents, err := callService(rc, h.agents.ListAgents, jsonapi.Paging{})
			if err != nil {
				return err
			}
			return rc.renderPage("agents", "Agents", paginate(rc, agents, func(a identity.Agent) ids.UUID { return a.ID }))
		}),
		newActionFunc("/agents", h.agents.CreateAgent, func(rc *requestContext, out identity.Agent) error {
			return rc.redirect("/agents/"+string(out.ID), "Agent created. Next, create a key for it")
		}),
		newPage(itemPath, h.showAgent),
		newAction(itemPath, h.agents.UpdateAgent, "Agent saved"),
		newActionFunc(itemPath+"/keys", h.agents.CreateAgentKey, func(rc *requestContext, out identity.MintedKey) error {
			return rc.renderSecret("Key created", "The agent sends this as its bearer token. Copy it now: it is not shown again.", out.Token)
		}),
		newAction(itemPath+"/keys/{keyId}/revoke", h.agents.RevokeAgentKey, "Key revoked"),
	}
}

type agentPage struct {
	identity.Agent
	Keys      []identity.Key
	Effective profiles.EffectiveAccess
	Tools     rowPage[discovery.Tool]
}

// showAgent lists the same tools as the agent's tool discovery, which applies policies and grants as well as profiles.
func (h agentHandler) showAgent(rc *requestContext) (err error) {
	var page agentPage
	id := rc.getPathID("agentId")
	if page.Agent, err = callService(rc, h.agents.GetAgent, id); err != nil {
		return err
	}
	if page.Effective, err = callService(rc, h.profiles.GetEffectiveAccess, id); err != nil {
		return err
	}
	if page.Keys, err = callIfPermitted(rc, h.agents.ListAgentKeys, id); err != nil {
		return err
	}
	snap, err := rc.loadSnapshot()
	if err != nil {
		return err
	}
	tools := discovery.ListVisible(snap, snap.BuildCaller(access.Actor{Kind: access.AgentKey, AgentID: id.ID}), time.Now())
	tools = slices.DeleteFunc(tools, func(t discovery.Tool) bool { return !rc.matchesSearch(t.Scope, t.Description) })
	page.Tools = paginate(rc, tools, func(t discovery.Tool) ids.UUID { return t.EntryID })
	return rc.renderPage("agent", page.Name, page)
}
