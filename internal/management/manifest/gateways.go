package manifest

import (
	"context"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type gatewaySection struct {
	baseSection[gateway.Fields]
	isSignInDisabled map[string]bool // by the name of a stored gateway
}

func (*gatewaySection) getLayout() layout {
	return layout{listKey: "gateways", kind: "gateway", nameKey: "name", isPrunable: true}
}

func (s *gatewaySection) list(ctx context.Context) (objects []storedObject[gateway.Fields], err error) {
	list, err := s.services.Gateways.List(ctx, s.actor, jsonapi.Paging{})
	s.isSignInDisabled = map[string]bool{}
	for _, g := range list.Gateways {
		s.isSignInDisabled[g.Name] = !g.AuthConfig.SignIn.Enabled
		objects = append(objects, storedObject[gateway.Fields]{id: g.ID, name: g.Name, value: g.Fields})
	}
	return objects, err
}

// expandShorthand retains a stored authConfig.signIn.enabled of false if n omits that field, whose default is true.
// Otherwise a file from an earlier release would enable sign-in on existing gateways.
func (s *gatewaySection) expandShorthand(n *node) {
	if !s.isSignInDisabled[n.getString("name")] {
		return
	}
	for _, key := range []string{"authConfig", "signIn"} {
		n.addIfAbsent(newObject().withKey(key))
		if n = n.get(key); n == nil { // the parent is not an object, which decoding reports
			return
		}
	}
	n.addIfAbsent(toTree(false).withKey("enabled"))
}

func (*gatewaySection) applyShorthand(n *node) {
	if n.getString("displaySlug") == n.getString("slug") {
		n.delete("displaySlug")
	}
	if n.get("displaySlug") == nil && n.getString("slug") == gateway.DeriveSlug(n.getString("name")) {
		n.delete("slug")
	}
}

func (*gatewaySection) validate(fields *gateway.Fields) error {
	if fields.Status == statusArchived {
		return apierror.InvalidField("status", "cannot be archived in a file: remove the gateway from the file, and apply it with prune")
	}
	return jsonapi.Validate(fields)
}

func (s *gatewaySection) create(ctx context.Context, desired gateway.Fields) (ids.UUID, error) {
	created, err := s.services.Gateways.Create(ctx, s.actor, desired)
	return created.ID, err
}

func (s *gatewaySection) update(ctx context.Context, current storedObject[gateway.Fields], desired gateway.Fields) error {
	_, err := s.services.Gateways.Update(ctx, s.actor, buildPatch(current.id, current.value, desired))
	return err
}

func (s *gatewaySection) remove(ctx context.Context, current storedObject[gateway.Fields]) error {
	archived := current.value
	archived.Status = statusArchived
	return s.update(ctx, current, archived)
}
