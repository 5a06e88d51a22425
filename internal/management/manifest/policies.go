package manifest

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type policySection struct {
	baseSection[rules.PolicyFields]
}

func (*policySection) getLayout() layout {
	return layout{listKey: "policies", kind: "policy", nameKey: "name", isPrunable: true}
}

func (s *policySection) list(ctx context.Context) (objects []storedObject[rules.PolicyFields], err error) {
	list, err := s.services.Rules.ListPolicies(ctx, s.actor, jsonapi.Paging{})
	for _, p := range list.Policies {
		objects = append(objects, storedObject[rules.PolicyFields]{id: p.ID, name: p.Name, value: p.PolicyFields})
	}
	return objects, err
}

func (s *policySection) create(ctx context.Context, desired rules.PolicyFields) (ids.UUID, error) {
	created, err := s.services.Rules.CreatePolicy(ctx, s.actor, rules.CreateRequest{PolicyFields: desired, Priority: &desired.Priority})
	return created.ID, err
}

func (s *policySection) update(ctx context.Context, current storedObject[rules.PolicyFields], desired rules.PolicyFields) error {
	_, err := s.services.Rules.UpdatePolicy(ctx, s.actor, buildPatch(current.id, current.value, desired))
	return err
}

func (s *policySection) remove(ctx context.Context, current storedObject[rules.PolicyFields]) error {
	_, err := s.services.Rules.DeletePolicy(ctx, s.actor, jsonapi.ByID{ID: current.id})
	return err
}

// finishApply sorts policies of equal priority into the file's order, so that the file produces the same decisions on every instance.
func (s *policySection) finishApply(ctx context.Context) error {
	policies, err := s.list(ctx)
	if err != nil {
		return err
	}
	positions := map[string]int{} // 1-based
	for i, source := range s.root.get("policies").getChildren() {
		positions[source.getString("name")] = i + 1
	}
	namesByPriority := map[int][]string{}
	for _, p := range policies {
		if positions[p.name] != 0 {
			namesByPriority[p.value.Priority] = append(namesByPriority[p.value.Priority], p.name)
		}
	}
	for _, priority := range slices.Sorted(maps.Keys(namesByPriority)) {
		current := namesByPriority[priority]
		desired := slices.SortedFunc(slices.Values(current), func(a, b string) int { return positions[a] - positions[b] })
		if slices.Equal(current, desired) {
			continue
		}
		var request rules.ReorderRequest
		for _, name := range desired {
			request.PolicyIDs = append(request.PolicyIDs, s.names.byName[objectKey{"policy", name}])
		}
		if err := s.services.Rules.ReorderEqualPriorities(ctx, s.actor, request); err != nil {
			return err
		}
		s.extraChanges = append(s.extraChanges, Change{Action: ActionReorder, Kind: "policy", Name: fmt.Sprintf("priority %d", priority), Diff: diffLines(current, desired)})
	}
	return nil
}

// addRuleWarnings reports the warnings of all policies and profiles.
func addRuleWarnings(ctx context.Context, s *session, services *Service) error {
	found, err := services.Rules.ListWarnings(ctx, s.actor, jsonapi.None{})
	if err != nil {
		return err
	}
	for _, warning := range found.Warnings {
		s.addWarning(s.lines[s.names.byID[warning.PolicyID]], "%s", warning.Message)
	}
	list, err := services.Profiles.ListProfiles(ctx, s.actor, jsonapi.Paging{})
	for _, p := range list.Profiles {
		for _, warning := range p.Warnings {
			s.addWarning(s.lines[s.names.byID[p.ID]], "%s", warning.Message)
		}
	}
	return err
}
