package apiclient

import (
	"context"
	"slices"

	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/runtimes"
	"toolgate/internal/platform/ids"
)

// The resources of the commands that administer an instance.
var (
	// AllAgents includes terminated agents.
	AllAgents = newResource("agent", "/agents", slices.Clone[[]identity.Agent], Agents.Identify)
	Templates = newResource("template", "/tools/stdio-templates",
		func(list catalog.TemplateList) []catalog.Template { return list.Templates },
		func(t catalog.Template) (ids.UUID, string) { return t.ID, t.TemplateID })
	// Slots are named by their connection.
	Slots = newResource("runtime slot", "/tools/runtime-slots",
		func(list runtimes.SlotList) []runtimes.Slot { return list.RuntimeSlots },
		func(s runtimes.Slot) (ids.UUID, string) { return s.ID, s.ConnectionName })
	// Grants are the identities of all connections that the user may list. They have no names.
	Grants = Resource[catalog.Grant]{Kind: "identity", List: listGrants, Identify: func(g catalog.Grant) (ids.UUID, string) { return g.ID, string(g.ID) }}
)

func listGrants(ctx context.Context, c Company) (grants []catalog.Grant, err error) {
	connections, err := Connections.List(ctx, c)
	for _, connection := range connections {
		list, err := c.Client.Get[catalog.GrantList](ctx, BuildConnectionPath(connection.ID, "/grants"))
		if err != nil {
			return nil, err
		}
		grants = append(grants, list.Grants...)
	}
	return grants, err
}
