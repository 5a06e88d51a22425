package console

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/management/apps"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

type accessHandler struct {
	catalog catalog.Services
	apps    *apps.Service
}

func (h accessHandler) listEndpoints() []endpoint {
	return []endpoint{
		newAppTab(h.catalog, "/access", "app-access", h.loadAccessTab), newPost(appPath+"/access", h.saveAccess),
		newAction("/tools/{catalogEntryId}/reject", h.apps.RejectTool, "Rejected. A policy now blocks it"),
		newActionFunc("/coding-agent/enable", h.apps.EnableCodingAgent, func(rc *requestContext, out apps.CodingAgentSetup) error {
			return rc.redirect("/apps/"+string(out.ConnectionID), "Toolgate governs these tools for agents that use toolgate run or toolgate hook")
		}),
	}
}

// accessTab is an app's stored choices, and the effective access that results from them and from all other rules.
type accessTab struct {
	apps.AccessView
	Rows             []toolAccess
	ToolCount        int // the Rows that are tools
	NewToolCount     int // tools that are pending review and off
	Agents, Gateways []callerAccess
	GatewayChoices   []choice
}

type toolAccess struct {
	catalog.Entry
	Choice string // apps.ToolAllow, apps.ToolAskFirst or apps.ToolOff
}

// IsNew reports whether the tool appeared after the baseline, and is unreviewed or still off for this app.
func (t toolAccess) IsNew() bool {
	return t.PendingReviewSince != nil && (t.ReviewedAt == nil || t.Choice == apps.ToolOff)
}

func (h accessHandler) loadAccessTab(rc *requestContext, app appView) (_ any, err error) {
	if err := rc.checkPermission((*profiles.Service).ListProfiles); err != nil {
		return nil, err
	}
	var tab accessTab
	if tab.AccessView, err = h.apps.GetAccess(rc.Context(), rc.Actor, app.ID); err != nil {
		return nil, err
	}
	for _, entry := range tab.Catalog {
		row := toolAccess{entry, cmp.Or(tab.Tools[entry.ID], apps.ToolOff)}
		if row.IsTool() {
			tab.ToolCount++
		}
		if row.IsTool() && row.IsNew() && row.Choice == apps.ToolOff {
			tab.NewToolCount++
		}
		tab.Rows = append(tab.Rows, row)
	}
	slices.SortFunc(tab.Rows, func(a, b toolAccess) int { return cmp.Compare(a.Name, b.Name) })
	tab.Agents, tab.Gateways, err = listCallerAccess(rc, app.ID, tab.AccessView)
	if err != nil {
		return nil, err
	}
	choices, err := rc.ListPickerChoices("gateway", tab.GatewayIDs)
	tab.GatewayChoices = slices.DeleteFunc(choices, func(c choice) bool { return !c.Selected && !tab.needsBinding(c.ID) })
	return tab, err
}

// needsBinding reports whether the gateway serves the app's profile and acts as no agent, so that choosing an agent cannot give it access.
func (t accessTab) needsBinding(gatewayID ids.UUID) bool {
	return slices.ContainsFunc(t.Gateways, func(g callerAccess) bool {
		return g.ID == gatewayID && g.ProfileIDs[0] == t.Profile.ID && g.AgentID == ""
	})
}

func (h accessHandler) saveAccess(rc *requestContext) error {
	if err := rc.checkPermission(h.apps.Finish); err != nil {
		return err
	}
	update, err := bindRequest[apps.AccessUpdate](rc, func(_ *requestContext, form formFields) error {
		form["agentIds"], form["gatewayIds"], form["ifVersion"] = nil, nil, rc.getFormValue("_version")
		if selection, ok := form["access"].(formFields); ok {
			form["agentIds"], form["gatewayIds"] = selection["agentIds"], selection["gatewayIds"]
		}
		form["allAgents"] = rc.getFormValue("_who") == "all" || rc.getFormValue("_who") == "" && form["access"] == nil
		form["perTool"] = rc.getFormValue("_tools") == "each"
		delete(form, "access")
		for name := range rc.Gin.Request.PostForm {
			if entryID, ok := strings.CutPrefix(name, "_tool/"); ok {
				form.set([]string{"tools", entryID}, rc.getFormValue(name))
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	saved, err := h.apps.UpdateAccess(rc.Context(), rc.Actor, update)
	if err != nil {
		return err
	}
	notice := "Access saved. The app is ready for agents and gateways"
	if !saved.Connection.Enabled || saved.Connection.Status != "active" {
		notice = "Access saved. The app stays disabled until you enable it under Settings"
	}
	return rc.redirect("/apps/"+rc.Gin.Param("connectionId"), notice)
}

// callerAccess counts the tools of one app that an agent or gateway can call, after all profiles, policies and grants.
type callerAccess struct {
	ID                          ids.UUID
	Name                        string
	AllowedCount, ApprovalCount int
	ProfileIDs                  []ids.UUID // the profiles that apply to the caller; for a gateway, only the profile that it serves
	AgentID                     ids.UUID   // the agent that a gateway acts as
	Status                      string     // of a gateway
}

func (a *callerAccess) countTools(snap *snapshot.Snapshot, caller policy.Caller, tools []*catalog.Tool) {
	if snap.IsCallerInactive(caller) {
		return
	}
	getVisibility := snap.Engine.NewVisibilityFunc(caller, time.Now())
	for _, tool := range tools {
		switch getVisibility(&tool.Tool) {
		case policy.Allowed:
			a.AllowedCount++
		case policy.MayRequireApproval:
			a.ApprovalCount++
		case policy.Hidden:
		}
	}
}

func buildGatewayCaller(snap *snapshot.Snapshot, g *gateway.Compiled) policy.Caller {
	return snap.BuildCaller(g.ApplyContext(access.Actor{Kind: access.GatewayToken, GatewayID: g.ID}))
}

// FindDeniedApp returns the ID of the connection whose app profile the gateway serves, if the gateway can call none of its tools.
func (rc *requestContext) FindDeniedApp(gatewayID ids.UUID) (ids.UUID, error) {
	snap, err := rc.loadSnapshot()
	if err != nil || snap.Gateways[gatewayID] == nil {
		return "", err
	}
	g := snap.Gateways[gatewayID]
	for _, profile := range snap.Engine.ListProfiles() {
		if source := snap.Catalog.FindConnection(profile.AppConnectionID); profile.ID == g.ProfileID && source != nil {
			var row callerAccess
			if row.countTools(snap, buildGatewayCaller(snap, g), source.Tools); row.AllowedCount+row.ApprovalCount == 0 {
				return profile.AppConnectionID, nil
			}
		}
	}
	return "", nil
}

// listCallerAccess returns the agents that are chosen for an app or can call it, and the gateways whose profile permits one of its tools.
func listCallerAccess(rc *requestContext, connectionID ids.UUID, view apps.AccessView) (agents, gateways []callerAccess, err error) {
	snap, err := rc.loadSnapshot()
	if err != nil || snap.Catalog.FindConnection(connectionID) == nil {
		return nil, nil, err
	}
	tools, profilesByID := omitRemovedTools(snap.Catalog.FindConnection(connectionID).Tools), map[ids.UUID]policy.Profile{}
	for _, profile := range snap.Engine.ListProfiles() {
		profilesByID[profile.ID] = profile
	}

	choices, err := rc.ListChoices("agent")
	if err != nil {
		return nil, nil, err
	}
	for _, agent := range choices {
		row, caller := callerAccess{ID: agent.ID, Name: agent.Name}, policy.Caller{ActorType: policy.ActorAgent, AgentID: agent.ID}
		row.countTools(snap, caller, tools)
		isChosen := view.Profile.ID != "" && (view.AllAgents || slices.Contains(view.AgentIDs, agent.ID))
		if isChosen || row.AllowedCount+row.ApprovalCount > 0 {
			row.ProfileIDs = slices.DeleteFunc(snap.Engine.ListEffectiveProfileIDs(caller), func(id ids.UUID) bool {
				return profilesByID[id].AppConnectionID != "" && profilesByID[id].AppConnectionID != connectionID
			})
			agents = append(agents, row)
		}
	}

	for _, g := range snap.Gateways {
		permits := profilesByID[g.ProfileID].NewToolFilter()
		isServed := g.ProfileID == view.Profile.ID || slices.ContainsFunc(tools, func(t *catalog.Tool) bool { return permits(&t.Tool) })
		if !isServed || g.Status == "archived" {
			continue
		}
		caller := buildGatewayCaller(snap, g)
		row := callerAccess{ID: g.ID, ProfileIDs: []ids.UUID{g.ProfileID}, AgentID: caller.AgentID, Status: g.Status}
		if row.Name, err = rc.GetName("gateway", g.ID); err != nil {
			return nil, nil, err
		}
		if g.Status == "active" {
			row.countTools(snap, caller, tools)
		}
		gateways = append(gateways, row)
	}
	slices.SortFunc(gateways, func(a, b callerAccess) int { return cmp.Compare(a.Name, b.Name) })
	return agents, gateways, nil
}
