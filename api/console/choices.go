package console

import (
	"cmp"
	"slices"
	"strings"

	"toolgate/api/rest"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// choice is an object that a form can select or a rule can reference.
type choice struct {
	ID         ids.UUID
	Name       string
	Selected   bool
	IsInactive bool // archived or terminated: its name resolves, but forms do not list it
	IsEmpty    bool // a profile that is inactive, or that allows no tool
}

// choiceLoaders is keyed by kind, which is a selector name without its suffix: agent for agentId.
type choiceLoaders map[string]func(*requestContext) ([]choice, error)

func newChoiceLoaders(s rest.Services) choiceLoaders {
	return choiceLoaders{
		"agent": func(rc *requestContext) (choices []choice, err error) {
			agents, err := callService(rc, s.Agents.ListAgents, jsonapi.Paging{})
			for _, a := range agents {
				choices = append(choices, choice{ID: a.ID, Name: a.Name, IsInactive: a.Status == "terminated"})
			}
			return choices, err
		},
		"user": func(rc *requestContext) (choices []choice, err error) {
			list, err := callService(rc, s.Members.ListMembers, jsonapi.Paging{})
			for _, m := range list.Members {
				if m.UserID != "" {
					choices = append(choices, choice{ID: m.UserID, Name: m.Name, IsInactive: m.Status != "active"})
				}
			}
			return choices, err
		},
		"group": func(rc *requestContext) (choices []choice, err error) {
			list, err := callService(rc, s.Groups.ListGroups, identity.GroupQuery{OmitMembers: true})
			for _, g := range list.Groups {
				choices = append(choices, choice{ID: g.ID, Name: g.Name})
			}
			return choices, err
		},
		"connection": func(rc *requestContext) (choices []choice, err error) {
			list, err := callService(rc, s.Catalog.Connections.List, jsonapi.Paging{})
			for _, c := range list.Connections {
				choices = append(choices, choice{ID: c.ID, Name: c.Name, IsInactive: c.Status == "archived"})
			}
			return choices, err
		},
		"application": func(rc *requestContext) (choices []choice, err error) {
			list, err := callService(rc, s.Catalog.Applications.List, jsonapi.Paging{})
			for _, a := range list.Applications {
				choices = append(choices, choice{ID: a.ID, Name: a.Name, IsInactive: a.Status == "archived"})
			}
			return choices, err
		},
		"profile": func(rc *requestContext) (choices []choice, err error) {
			list, err := callService(rc, s.Profiles.ListProfiles, jsonapi.Paging{})
			for _, p := range list.Profiles {
				choices = append(choices, choice{ID: p.ID, Name: p.Name, IsInactive: p.Status == "archived", IsEmpty: p.Status != "active" || p.Summary.AllowedToolCount == 0})
			}
			return choices, err
		},
		"gateway": func(rc *requestContext) (choices []choice, err error) {
			list, err := callIfPermitted(rc, s.Gateways.List, jsonapi.Paging{}) // without permission, GetName returns the gateway's ID
			for _, g := range list.Gateways {
				choices = append(choices, choice{ID: g.ID, Name: g.Name})
			}
			return choices, err
		},
		"company": func(rc *requestContext) ([]choice, error) {
			return []choice{{ID: rc.Company.ID, Name: "Everyone"}}, nil
		},
	}
}

// ListAllChoices returns the active and inactive choices of one kind, sorted by name.
func (rc *requestContext) ListAllChoices(kind string) ([]choice, error) {
	choices, isCached := rc.choicesByKind[kind]
	if load := rc.renderer.choiceLoaders[kind]; !isCached && load != nil && !rc.Actor.HasCallerRole() {
		var err error
		if choices, err = load(rc); err != nil {
			return nil, err
		}
		slices.SortStableFunc(choices, func(a, b choice) int { return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)) })
		rc.choicesByKind[kind] = choices
	}
	return choices, nil
}

// ListChoices returns the active choices of one kind, sorted by name.
func (rc *requestContext) ListChoices(kind string) ([]choice, error) {
	choices, err := rc.ListAllChoices(kind)
	return slices.DeleteFunc(slices.Clone(choices), func(c choice) bool { return c.IsInactive }), err
}

// ListPickerChoices returns the choices of one kind, with selectedIDs marked as selected. It includes selected objects
// that are inactive, so that saving the form does not silently remove them.
func (rc *requestContext) ListPickerChoices(kind string, selectedIDs []ids.UUID) ([]choice, error) {
	choices, err := rc.ListChoices(kind)
	for i := 0; i < len(selectedIDs) && err == nil; i++ {
		index := slices.IndexFunc(choices, func(c choice) bool { return c.ID == selectedIDs[i] })
		if index < 0 {
			index, choices = len(choices), append(choices, choice{ID: selectedIDs[i]})
			choices[index].Name, err = rc.GetName(kind, selectedIDs[i])
		}
		choices[index].Selected = true
	}
	return choices, err
}

// ListSelectChoices is ListPickerChoices for a field with at most one ID.
func (rc *requestContext) ListSelectChoices(kind string, selectedID ids.UUID) ([]choice, error) {
	if selectedID == "" {
		return rc.ListChoices(kind)
	}
	return rc.ListPickerChoices(kind, []ids.UUID{selectedID})
}

// GetName returns the name of the object id of the given kind, or id if no such object is found.
func (rc *requestContext) GetName(kind string, id any) (string, error) {
	objectID := ids.UUID(toText(id))
	rc = rc.getNameLookupContext()
	if kind == "catalogEntry" {
		snap, err := rc.loadSnapshot()
		if err != nil || snap.Catalog.FindByEntryID(objectID) == nil {
			return string(objectID), err
		}
		tool := snap.Catalog.FindByEntryID(objectID)
		return markArchived(tool.Scope, tool.Connection.Archived), nil
	}
	choices, err := rc.ListAllChoices(kind)
	for _, c := range choices {
		if c.ID == objectID {
			return markArchived(c.Name, c.IsInactive && (kind == "connection" || kind == "application")), err
		}
	}
	return string(objectID), err
}

func markArchived(name string, isArchived bool) string {
	if isArchived {
		return name + " (archived)"
	}
	return name
}

// loadSnapshot returns the company's compiled configuration, or an error if the user may not list tools.
func (rc *requestContext) loadSnapshot() (*snapshot.Snapshot, error) {
	if err := rc.checkPermission((*catalog.Entries).List); err != nil {
		return nil, err
	}
	return rc.renderer.Snapshots.Get(rc.Context(), rc.Actor)
}

// maxSuggestedTools limits the autocomplete list of a tool name field.
const maxSuggestedTools = 500

// ListSuggestedTools returns up to maxSuggestedTools enabled catalog entries.
func (rc *requestContext) ListSuggestedTools() (tools []*catalog.Tool, err error) {
	if rc.Actor.HasCallerRole() {
		return nil, nil
	}
	snap, err := rc.loadSnapshot()
	if err != nil {
		return nil, err
	}
	for _, tool := range snap.Catalog.Entries {
		if !tool.Removed && !tool.Disabled && len(tools) < maxSuggestedTools {
			tools = append(tools, tool)
		}
	}
	return tools, nil
}
