package manifest

import (
	"context"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// groupSection manages groups and their manual members. It prunes no group that a sign-in created, since the next one would create it again.
type groupSection struct {
	baseSection[identity.GroupFields]
}

func (*groupSection) getLayout() layout {
	return layout{listKey: "groups", kind: "group", nameKey: "name", isPrunable: true}
}

func (s *groupSection) list(ctx context.Context) (objects []storedObject[identity.GroupFields], err error) {
	list, err := s.services.Groups.ListGroups(ctx, s.actor, identity.GroupQuery{})
	for _, g := range list.Groups {
		objects = append(objects, storedObject[identity.GroupFields]{id: g.ID, name: g.Name, value: g.GroupFields, isProtected: g.Discovered})
	}
	return objects, err
}

func (s *groupSection) create(ctx context.Context, desired identity.GroupFields) (ids.UUID, error) {
	group, err := s.services.Groups.CreateGroup(ctx, s.actor, desired)
	return group.ID, err
}

func (s *groupSection) update(ctx context.Context, current storedObject[identity.GroupFields], desired identity.GroupFields) error {
	_, err := s.services.Groups.UpdateGroup(ctx, s.actor, buildPatch(current.id, current.value, desired))
	return err
}

func (s *groupSection) remove(ctx context.Context, current storedObject[identity.GroupFields]) error {
	_, err := s.services.Groups.DeleteGroup(ctx, s.actor, jsonapi.ByID{ID: current.id})
	return err
}
