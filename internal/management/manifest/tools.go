package manifest

import (
	"context"
	"maps"
	"slices"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/ids"
)

// toolList contains the tools of a connection that have non-default settings or that the upstream does not list.
type toolList struct {
	Tools map[string]catalog.ToolSettings `json:"tools" validate:"dive"`
}

type toolSection struct {
	baseSection[toolList]
	isListedUpstream map[ids.UUID]bool
}

func (*toolSection) getLayout() layout {
	return layout{listKey: "connections", kind: "connection", nameKey: "key", subfield: "tools"}
}

func (s *toolSection) list(ctx context.Context) ([]storedObject[toolList], error) {
	byConnection, err := s.services.Catalog.Entries.ListToolSettings(ctx, s.actor)
	s.isListedUpstream = map[ids.UUID]bool{}
	return mapConnections(s.session, func(c catalog.Connection) toolList {
		list := toolList{map[string]catalog.ToolSettings{}}
		for _, tool := range byConnection[c.ID] {
			s.names.addTool(c, tool.Name, tool.ID)
			if s.isListedUpstream[tool.ID] = tool.IsListed; !tool.IsListed || !toTree(tool.ToolSettings).isEmpty() {
				list.Tools[tool.Name] = tool.ToolSettings
			}
		}
		return list
	}), err
}

// update sets the pending-review state only for a new connection or tool. After that, only a review changes it.
func (s *toolSection) update(ctx context.Context, current storedObject[toolList], desired toolList) error {
	c := s.connections[current.name]
	names := slices.Concat(slices.Collect(maps.Keys(current.value.Tools)), slices.Collect(maps.Keys(desired.Tools)))
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		settings, key := desired.Tools[name], objectKey{toolKind, c.Key + "." + name}
		if s.createdConnections[c.ID] || s.names.byName[key] == "" {
			if err := declareTool(ctx, s.session, c, name, settings); err != nil {
				return err
			}
		}
		patch := buildPatch(s.names.byName[key], getOverrides(current.value.Tools[name]), getOverrides(settings))
		if len(patch.Fields) == 0 {
			continue
		}
		if _, err := s.services.Catalog.Entries.Review(ctx, s.actor, patch); err != nil {
			return err
		}
	}
	return nil
}

func getOverrides(settings catalog.ToolSettings) catalog.Review {
	return catalog.Review{RiskLevel: settings.RiskLevel, Labels: settings.Labels}
}

// finishApply warns about each configured tool that its upstream does not list, because settings under a misspelled name have no effect.
func (s *toolSection) finishApply(context.Context) error {
	for _, source := range s.root.get("connections").getChildren() {
		c := s.connections[source.getString("key")]
		for _, tool := range source.get("tools").getChildren() {
			if c.LastCatalogRefreshAt != nil && !tool.isEmpty() && !s.isListedUpstream[s.names.byName[objectKey{toolKind, c.Key + "." + tool.key}]] {
				s.addWarning(tool.line, "%s does not list a tool %q", c.Key, tool.key)
			}
		}
	}
	return nil
}

func declareTool(ctx context.Context, s *session, c catalog.Connection, name string, settings catalog.ToolSettings) error {
	id, err := s.services.Catalog.Entries.Declare(ctx, s.actor, c.ID, name, settings)
	if err == nil {
		s.names.addTool(c, name, id)
	}
	return err
}
