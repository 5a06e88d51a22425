package profiles

import (
	"context"
	"maps"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// EffectiveAccess lists what an agent's profiles allow for calls without an issue, routine or project. It ignores policies and grants.
type EffectiveAccess struct {
	AgentID              ids.UUID             `json:"agentId"`
	Profiles             []Profile            `json:"profiles"`
	Entries              []Entry              `json:"entries"`
	Bindings             []Binding            `json:"bindings"`
	AllowedTools         []catalog.Entry      `json:"allowedTools"`
	AllowedToolNames     []string             `json:"allowedToolNames"` // upstream names
	InstalledConnections []catalog.Connection `json:"installedConnections"`
}

func (s *Service) GetEffectiveAccess(ctx context.Context, actor access.Actor, in jsonapi.ByID) (e EffectiveAccess, err error) {
	if _, err := identity.FindAgent(ctx, s.Pool, actor.CompanyID, in.ID); err != nil {
		return e, err
	}
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return e, err
	}
	caller := policy.Caller{ActorType: policy.ActorAgent, AgentID: in.ID}
	e.AgentID = in.ID
	if err := e.loadProfiles(ctx, s.Pool, actor.CompanyID, snap.Engine.ListEffectiveProfileIDs(caller)); err != nil {
		return e, err
	}

	var allowed []*policy.Tool
	getVisibility := snap.Engine.CloneWithProfilesOnly().NewVisibilityFunc(caller, time.Now())
	for _, t := range snap.Catalog.Tools {
		if getVisibility(&t.Tool) != policy.Hidden {
			allowed, e.AllowedToolNames = append(allowed, &t.Tool), append(e.AllowedToolNames, t.Name)
		}
	}
	slices.Sort(e.AllowedToolNames)
	e.AllowedToolNames = slices.Compact(e.AllowedToolNames)
	if e.AllowedTools, err = s.listCatalogEntries(ctx, actor, allowed); err != nil {
		return e, err
	}

	page, err := s.Catalog.Connections.List(ctx, actor, jsonapi.Paging{})
	e.InstalledConnections = slices.DeleteFunc(page.Connections, func(c catalog.Connection) bool {
		connection := snap.Catalog.FindConnection(c.ID)
		return connection == nil || c.Status == "archived" || !connection.Installs.IncludesAgent(in.ID)
	})
	return e, err
}

func (e *EffectiveAccess) loadProfiles(ctx context.Context, q db.Querier, companyID ids.UUID, profileIDs []ids.UUID) (err error) {
	if e.Profiles, err = db.QueryAll[Profile](ctx, q, `SELECT `+ProfileColumns+` FROM profiles WHERE company_id = $1 AND id = ANY($2) ORDER BY id`, companyID, profileIDs); err != nil {
		return err
	}
	if e.Entries, err = ListEntries(ctx, q, companyID, profileIDs...); err != nil {
		return err
	}
	e.Bindings, err = ListBindings(ctx, q, companyID, profileIDs...)
	e.Bindings = slices.DeleteFunc(e.Bindings, func(b Binding) bool { return b.TargetID != e.AgentID && b.TargetID != companyID })
	return err
}

// listCatalogEntries returns the catalog entries of tools, as the catalog routes return them.
func (s *Service) listCatalogEntries(ctx context.Context, actor access.Actor, tools []*policy.Tool) ([]catalog.Entry, error) {
	connections, requestedIDs := map[ids.UUID]bool{}, map[ids.UUID]bool{}
	for _, t := range tools {
		connections[t.ConnectionID], requestedIDs[t.EntryID] = true, true
	}
	var entries []catalog.Entry
	for _, id := range slices.Sorted(maps.Keys(connections)) {
		list, err := s.Catalog.Entries.List(ctx, actor, catalog.ConnectionPageRequest{ByID: jsonapi.ByID{ID: id}})
		if err != nil {
			return nil, err
		}
		entries = append(entries, slices.DeleteFunc(list.Catalog, func(e catalog.Entry) bool { return !requestedIDs[e.ID] })...)
	}
	return entries, nil
}
