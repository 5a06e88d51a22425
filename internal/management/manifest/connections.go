package manifest

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"fmt"
	"maps"
	"slices"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

type connectionSpec struct {
	Key           string   `json:"key" validate:"key,max=160"`
	Transport     string   `json:"transport" validate:"required"`
	ApplicationID ids.UUID `json:"applicationId"`
	catalog.ConnectionFields
}

func newConnectionSpec(c catalog.Connection) connectionSpec {
	return connectionSpec{c.Key, c.Transport, c.ApplicationID, c.Normalize()}
}

func (c connectionSpec) toRequest() catalog.NewConnection {
	return catalog.NewConnection{ConnectionFields: c.ConnectionFields, Transport: c.Transport, ApplicationID: c.ApplicationID, Key: c.Key}
}

// mapConnections returns a storedObject for each of s.connections, sorted by key, with the value that getValue returns.
func mapConnections[T any](s *session, getValue func(catalog.Connection) T) (objects []storedObject[T]) {
	for _, key := range slices.Sorted(maps.Keys(s.connections)) {
		c := s.connections[key]
		isBuiltIn := s.services.Catalog.Config.Kinds[c.Transport].BuiltInKey != ""
		objects = append(objects, storedObject[T]{
			id: c.ID, name: key, value: getValue(c), isArchived: c.Status == statusArchived,
			isProtected: isBuiltIn, isImplicit: isBuiltIn && c.Enabled && c.Status == statusActive,
		})
	}
	return objects
}

type connectionSection struct{ baseSection[connectionSpec] }

func (*connectionSection) getLayout() layout {
	return layout{
		listKey: "connections", kind: "connection", nameKey: "key", apiKeyField: "key", isPrunable: true,
		opaqueFields: []string{"config", "transportConfig"},
		itemDefaults: map[string]any{"credentialRefs": catalog.CredentialRef{}, "credentialSecretRefs": catalog.SecretRef{}},
	}
}

// newDefault differs from the API's defaults: a connection in a file is active and enabled.
func (*connectionSection) newDefault() connectionSpec {
	return connectionSpec{ConnectionFields: catalog.ConnectionFields{Status: statusActive, Enabled: true, AuthKind: "none", DataFlow: policy.DataFlowRequireApproval}}
}

func (s *connectionSection) list(ctx context.Context) ([]storedObject[connectionSpec], error) {
	err := s.loadConnections(ctx)
	return mapConnections(s.session, newConnectionSpec), err
}

func (s *connectionSection) expandShorthand(n *node) {
	if key := n.getString("key"); s.names.byName[objectKey{"application", key}] != "" {
		n.addIfAbsent(newString("application", key))
	}
	if s.connections[n.getString("key")].DataFlow == policy.DataFlowShadow { // a file from before the upgrade must not start enforcing the rule
		n.addIfAbsent(newString("dataFlow", string(policy.DataFlowShadow)))
	}
}

func (*connectionSection) applyShorthand(n *node) {
	defaultPolicy := catalog.ConnectionFields{AuthKind: n.getString("authKind"), Config: jsonapi.MustMarshal(n.get("config"))}.Normalize().CredentialPolicy
	key := n.getString("key")
	n.deleteFunc(func(child *node) bool {
		return child.key == "application" && child.text == key || child.key == "credentialPolicy" && child.text == defaultPolicy
	})
}

func (*connectionSection) validate(c *connectionSpec) error {
	err := jsonapi.Validate(c)
	c.ConnectionFields = c.Normalize()
	return err
}

func (s *connectionSection) create(ctx context.Context, desired connectionSpec) (ids.UUID, error) {
	c, err := s.services.Catalog.Connections.Create(ctx, s.actor, desired.toRequest())
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Code == "application_archived" && desired.Status == statusArchived {
		// An export contains an archived connection of an archived application if a rule still refers to it.
		if err = setApplicationStatus(ctx, s.session, desired.ApplicationID, statusActive); err == nil {
			c, err = s.services.Catalog.Connections.Create(ctx, s.actor, desired.toRequest())
		}
		if err == nil {
			err = setApplicationStatus(ctx, s.session, desired.ApplicationID, statusArchived)
		}
	}
	if err == nil {
		s.createdConnections[c.ID] = true
		if desired.ApplicationID == "" {
			s.names.add("application", desired.Key, c.ApplicationID)
		}
	}
	return c.ID, err
}

func (s *connectionSection) update(ctx context.Context, current storedObject[connectionSpec], desired connectionSpec) error {
	const immutableMessage = "cannot change from %s; use a different key for the new connection"
	if desired.Transport != current.value.Transport {
		return apierror.InvalidField("transport", fmt.Sprintf(immutableMessage, current.value.Transport))
	}
	if desired.ApplicationID != current.value.ApplicationID {
		return apierror.InvalidField("applicationId", fmt.Sprintf(immutableMessage, s.names.byID[current.value.ApplicationID].name))
	}
	_, err := s.services.Catalog.Connections.Update(ctx, s.actor, buildPatch(current.id, current.value.ConnectionFields, desired.ConnectionFields))
	if err == nil && current.isArchived && desired.Status != statusArchived {
		err = s.services.Catalog.Connections.Unarchive(ctx, s.actor, current.id)
	}
	return err
}

func (s *connectionSection) remove(ctx context.Context, current storedObject[connectionSpec]) error {
	_, err := s.services.Catalog.Connections.Archive(ctx, s.actor, jsonapi.ByID{ID: current.id})
	return err
}

type installList struct {
	Installs []catalog.InstallTarget `json:"installs" validate:"max=1000,dive"`
}

type installSection struct{ baseSection[installList] }

func (*installSection) getLayout() layout {
	return layout{listKey: "connections", kind: "connection", nameKey: "key", subfield: "installs"}
}

func (s *installSection) newDefault() installList {
	return installList{[]catalog.InstallTarget{{TargetType: "company", TargetID: s.actor.CompanyID}}}
}

func (s *installSection) list(ctx context.Context) (_ []storedObject[installList], firstErr error) {
	objects := mapConnections(s.session, func(c catalog.Connection) (value installList) {
		list, err := s.services.Catalog.Connections.ListInstalls(ctx, s.actor, jsonapi.ByID{ID: c.ID})
		for _, install := range list.Installs {
			value.Installs = append(value.Installs, install.InstallTarget)
		}
		firstErr = cmp.Or(firstErr, err)
		return value
	})
	return objects, firstErr
}

func (s *installSection) expandShorthand(n *node) {
	addCompanyTargetIDs(n.get("installs"), s.actor.CompanyID)
}
func (*installSection) applyShorthand(n *node) { removeCompanyTargetIDs(n.get("installs")) }

func (s *installSection) update(ctx context.Context, current storedObject[installList], desired installList) error {
	if err := access.NewPermissionRule(access.ManageConnections).Check(s.actor); err != nil {
		return err
	}
	_, err := s.services.Catalog.Connections.SetInstalls(ctx, s.actor, catalog.NewInstalls{ByID: jsonapi.ByID{ID: current.id}, Installs: desired.Installs})
	return err
}

// addCompanyTargetIDs sets targetId in each target of type "company", because a file does not contain the company's ID.
func addCompanyTargetIDs(targets *node, companyID ids.UUID) {
	for _, target := range targets.getChildren() {
		if target.getString("targetType") == "company" {
			target.addIfAbsent(newString("targetId", string(companyID)))
		}
	}
}

func removeCompanyTargetIDs(targets *node) {
	for _, target := range targets.getChildren() {
		if target.getString("targetType") == "company" {
			target.delete("target")
		}
	}
}

// applicationSection is usually absent from a file: a connection without an application gets one with the same key and name.
type applicationSection struct {
	baseSection[catalog.ApplicationFields]
}

func (*applicationSection) getLayout() layout {
	return layout{listKey: "applications", kind: "application", nameKey: "key", apiKeyField: "applicationKey", isPrunable: true}
}

func (s *applicationSection) list(ctx context.Context) (objects []storedObject[catalog.ApplicationFields], err error) {
	if err := s.loadConnections(ctx); err != nil {
		return nil, err
	}
	list, err := s.services.Catalog.Applications.List(ctx, s.actor, jsonapi.Paging{})
	connectionCounts := map[ids.UUID]int{}
	for _, c := range s.connections {
		connectionCounts[c.ApplicationID]++
	}
	for _, app := range list.Applications {
		c := s.connections[app.ApplicationKey]
		implicitFields := catalog.ApplicationFields{Name: c.Name, Type: app.Type, ApplicationKey: c.Key, Status: statusActive}
		objects = append(objects, storedObject[catalog.ApplicationFields]{
			id: app.ID, name: app.ApplicationKey, value: app.ApplicationFields, isArchived: app.Status == statusArchived,
			isImplicit:  connectionCounts[app.ID] == 1 && c.Status != statusArchived && !hasChanges(implicitFields, app.ApplicationFields),
			isProtected: connectionCounts[app.ID] > 0, // archiving its last connection also archives the application
		})
	}
	return objects, err
}

func (s *applicationSection) create(ctx context.Context, desired catalog.ApplicationFields) (ids.UUID, error) {
	app, err := s.services.Catalog.Applications.Create(ctx, s.actor, desired)
	return app.ID, err
}

func (s *applicationSection) update(ctx context.Context, current storedObject[catalog.ApplicationFields], desired catalog.ApplicationFields) error {
	_, err := s.services.Catalog.Applications.Update(ctx, s.actor, buildPatch(current.id, current.value, desired))
	return err
}

func (s *applicationSection) remove(ctx context.Context, current storedObject[catalog.ApplicationFields]) error {
	return setApplicationStatus(ctx, s.session, current.id, statusArchived)
}

func setApplicationStatus(ctx context.Context, s *session, id ids.UUID, status string) error {
	_, err := s.services.Catalog.Applications.Update(ctx, s.actor, jsonapi.Patch[catalog.ApplicationFields]{
		ByID: jsonapi.ByID{ID: id}, Fields: map[string]jsontext.Value{"status": jsonapi.MustMarshal(status)},
	})
	return err
}
