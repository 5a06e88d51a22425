package manifest

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"toolgate/internal/configuration/profiles"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// appPrefix is the prefix of an app profile's key. It is followed by the connection's ID in the API, and by its key in the file.
const appPrefix = "app:"

// selectorTypes pairs each selector field of an entry with the selectorType that it implies, most specific first.
var selectorTypes = [][2]string{
	{"catalogEntry", policy.ByCatalogEntry}, {"toolName", policy.ByToolName}, {"riskLevel", policy.ByRiskLevel},
	{"connection", policy.ByConnection}, {"application", policy.ByApplication},
}

// mapProfiles returns a storedObject for each profile, with the value that getValue returns.
func mapProfiles[T any](ctx context.Context, s *session, getValue func(profiles.Detail) T) (objects []storedObject[T], err error) {
	list, err := s.services.Profiles.ListProfiles(ctx, s.actor, jsonapi.Paging{})
	for _, p := range list.Profiles {
		name := p.ProfileKey
		if connection, isApp := s.names.byID[p.AppConnectionID]; isApp {
			name = appPrefix + connection.name
		}
		objects = append(objects, storedObject[T]{id: p.ID, name: name, value: getValue(p)})
	}
	return objects, err
}

type profileSection struct{ baseSection[profiles.Spec] }

func (*profileSection) getLayout() layout {
	return layout{
		listKey: "profiles", kind: "profile", nameKey: "key", apiKeyField: "profileKey", isPrunable: true,
		itemDefaults: map[string]any{"entries": profiles.EntryFields{Effect: "include"}},
	}
}

func (s *profileSection) list(ctx context.Context) ([]storedObject[profiles.Spec], error) {
	return mapProfiles(ctx, s.session, func(p profiles.Detail) profiles.Spec {
		spec := profiles.Spec{Fields: p.Fields}
		for _, entry := range p.Entries {
			spec.Entries = append(spec.Entries, entry.EntryFields)
		}
		return spec
	})
}

func (s *profileSection) expandShorthand(n *node) {
	if id := s.resolveAppConnection(n.get("profileKey"), n); id != "" {
		n.get("profileKey").text = appPrefix + string(id)
	}
	for _, entry := range n.get("entries").getChildren() {
		if index := slices.IndexFunc(selectorTypes, func(pair [2]string) bool { return entry.get(pair[0]) != nil }); index >= 0 {
			entry.addIfAbsent(newString("selectorType", selectorTypes[index][1]))
		}
	}
}

func (s *profileSection) applyShorthand(n *node) {
	s.resolveAppConnection(n.get("key"), n)
	for _, entry := range n.get("entries").getChildren() {
		entry.delete("selectorType")
	}
}

// resolveAppConnection returns the ID of an app profile's connection, and records a reference to it. It returns "" for other profiles.
func (s *profileSection) resolveAppConnection(key, profile *node) ids.UUID {
	connectionKey, isApp := strings.CutPrefix(key.text, appPrefix)
	if !isApp || profile.get("metadata").getString("source") != profiles.AppSource {
		return ""
	}
	id := s.names.byName[objectKey{"connection", connectionKey}]
	s.names.recordReference(id, key.line)
	return id
}

// validate does not limit the number of entries, because a stored profile can have more than profiles.MaxEntriesPerRequest.
func (*profileSection) validate(spec *profiles.Spec) error {
	var issues []apierror.Issue
	if apiErr := apierror.From(jsonapi.Validate(&spec.Fields)); apiErr != nil {
		issues = apiErr.Issues
	}
	for i := range spec.Entries {
		if apiErr := apierror.From(cmp.Or(jsonapi.Validate(&spec.Entries[i]), policy.ValidateConditions(spec.Entries[i].Conditions))); apiErr != nil {
			for _, issue := range apiErr.Issues {
				issue.Path, issue.Message = append([]string{"entries", strconv.Itoa(i)}, issue.Path...), "entries."+strconv.Itoa(i)+"."+issue.Message
				issues = append(issues, issue)
			}
		}
	}
	if issues != nil {
		return apierror.Invalid(issues...)
	}
	return nil
}

func (s *profileSection) create(ctx context.Context, desired profiles.Spec) (ids.UUID, error) {
	created, err := s.services.Profiles.Create(ctx, s.actor, desired)
	return created.ID, err
}

// update sends up to profiles.MaxEntriesPerRequest entries in the patch, and adds the remaining entries one at a time.
func (s *profileSection) update(ctx context.Context, current storedObject[profiles.Spec], desired profiles.Spec) error {
	patch := buildPatch(current.id, current.value, desired)
	var remaining []profiles.EntryFields
	if count := min(len(desired.Entries), profiles.MaxEntriesPerRequest); patch.Fields["entries"] != nil {
		patch.Fields["entries"], remaining = jsonapi.MustMarshal(desired.Entries[:count]), desired.Entries[count:]
	}
	_, err := s.services.Profiles.Update(ctx, s.actor, patch)
	for _, entry := range remaining {
		if err == nil {
			_, err = s.services.Profiles.AddEntry(ctx, s.actor, profiles.AddEntryRequest{ByID: patch.ByID, EntryFields: entry})
		}
	}
	return err
}

func (s *profileSection) remove(ctx context.Context, current storedObject[profiles.Spec]) error {
	_, err := s.services.Profiles.Delete(ctx, s.actor, profiles.DeleteRequest{ByID: jsonapi.ByID{ID: current.id}, Force: true})
	return err
}

type bindingList struct {
	Bindings []profiles.BindingFields `json:"bindings" validate:"unique=Target,dive"`
}

// bindingSection is separate from profileSection, because a gateway refers to a profile and a binding can refer to a gateway.
type bindingSection struct{ baseSection[bindingList] }

func (*bindingSection) getLayout() layout {
	return layout{
		listKey: "profiles", kind: "profile", nameKey: "key", subfield: "bindings",
		itemDefaults: map[string]any{"bindings": jsonapi.NewWithDefaults[profiles.BindingFields]()},
	}
}

func (s *bindingSection) list(ctx context.Context) ([]storedObject[bindingList], error) {
	return mapProfiles(ctx, s.session, func(p profiles.Detail) (value bindingList) {
		for _, binding := range p.Bindings {
			value.Bindings = append(value.Bindings, binding.BindingFields)
		}
		return value
	})
}

func (s *bindingSection) expandShorthand(n *node) {
	addCompanyTargetIDs(n.get("bindings"), s.actor.CompanyID)
}
func (*bindingSection) applyShorthand(n *node) { removeCompanyTargetIDs(n.get("bindings")) }

func (s *bindingSection) update(ctx context.Context, current storedObject[bindingList], desired bindingList) error {
	profile, stale := jsonapi.ByID{ID: current.id}, map[profiles.Target]profiles.BindingFields{}
	for _, binding := range current.value.Bindings {
		stale[binding.Target] = binding
	}
	for _, binding := range desired.Bindings {
		if hasChanges(stale[binding.Target], binding) {
			if _, err := s.services.Profiles.Bind(ctx, s.actor, profiles.BindRequest{ByID: profile, BindingFields: binding}); err != nil {
				return err
			}
		}
		delete(stale, binding.Target)
	}
	for target := range stale {
		if _, err := s.services.Profiles.Unbind(ctx, s.actor, profiles.UnbindRequest{ByID: profile, Target: target}); err != nil {
			return err
		}
	}
	return nil
}
