package apps

import (
	"context"
	"encoding/json/jsontext"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// accessEditor changes an app's access in one transaction. Each method writes only the rows that differ.
type accessEditor struct {
	accessState
	ctx      context.Context
	tx       pgx.Tx
	actor    access.Actor
	catalog  catalog.Services // bound to tx
	modified bool             // a method has written a row
}

func (e *accessEditor) checkToolIDs(entryIDs []ids.UUID) error {
	if index := slices.IndexFunc(entryIDs, func(id ids.UUID) bool { return e.bareNames[id] == "" }); index >= 0 {
		return apierror.Unprocessable("The catalog entry %s is not a tool of this connection", entryIDs[index])
	}
	return nil
}

func (e *accessEditor) activateConnection() (err error) {
	e.modified = true
	e.connection, err = e.catalog.Connections.Activate(e.ctx, e.tx, e.connection)
	return err
}

// acceptVersions accepts each new or changed tool in versionHashes. It returns an error if such a tool is in requiredIDs and has no hash.
func (e *accessEditor) acceptVersions(requiredIDs []ids.UUID, versionHashes map[ids.UUID]string) (err error) {
	for i, t := range e.tools {
		hash, hasHash := versionHashes[t.ID]
		switch {
		case t.RemovedAt != nil, t.PendingReviewSince == nil && t.Change == nil:
		case hasHash:
			e.modified = true
			if e.tools[i], err = e.catalog.Entries.Review(e.ctx, e.actor, jsonapi.Patch[catalog.Review]{
				ByID: jsonapi.ByID{ID: t.ID}, Fields: map[string]jsontext.Value{"acceptVersionHash": jsonapi.MustMarshal(hash)},
			}); err != nil {
				return err
			}
		case slices.Contains(requiredIDs, t.ID):
			return newReviewRequiredError(t)
		}
	}
	return nil
}

func newReviewRequiredError(t catalog.Entry) error {
	return apierror.Conflict("version_hash_required",
		"The tool %s awaits review. Accept it first, or send the versionHash that you reviewed in reviewedVersionHashes", t.Scope)
}

// saveEntries makes the profile permit the tools in toolIDs and, if allTools is true, every tool that is not pending review.
func (e *accessEditor) saveEntries(allTools bool, toolIDs []ids.UUID) error {
	selectedIDs := map[ids.UUID]bool{}
	for _, id := range toolIDs {
		selectedIDs[id] = true
	}
	entries, err := e.planEntries(allTools, selectedIDs)
	if err != nil {
		return err
	}
	return e.saveProfile(entries)
}

func newConnectionEntry(id ids.UUID) profiles.EntryFields {
	return profiles.EntryFields{SelectorType: policy.ByConnection, Effect: "include", ConnectionID: id}
}

func newToolEntry(effect string, id ids.UUID) profiles.EntryFields {
	return profiles.EntryFields{SelectorType: policy.ByCatalogEntry, Effect: effect, CatalogEntryID: id}
}

// planEntries returns entries that permit selectedIDs and, if allTools is true, every tool that is not pending review.
func (e *accessEditor) planEntries(allTools bool, selectedIDs map[ids.UUID]bool) ([]profiles.EntryFields, error) {
	current := profiles.GetEntryFields(e.entries)
	denyByDefault := e.profile
	denyByDefault.DefaultAction = "deny"
	planned := slices.DeleteFunc(slices.Clone(current), func(entry profiles.EntryFields) bool { return e.isReplaced(entry, allTools, selectedIDs) })
	// An include with conditions permits only some calls, so it does not replace an include without conditions.
	unconditionalBefore := newPermitFilter(e.profile, omitConditionalEntries(current))
	unconditionalByRetained := newPermitFilter(denyByDefault, omitConditionalEntries(planned))
	permittedBefore, permittedByRetained := newPermitFilter(e.profile, current), newPermitFilter(denyByDefault, planned)
	if allTools {
		planned = append(planned, newConnectionEntry(e.connection.ID))
	}
	for _, t := range e.tools {
		switch {
		case selectedIDs[t.ID] && isUnreviewed(t) && t.RemovedAt == nil && !permittedBefore(t):
			return nil, newReviewRequiredError(t)
		case selectedIDs[t.ID] && (!permittedByRetained(t) || unconditionalBefore(t) && !unconditionalByRetained(t)):
			planned = append(planned, newToolEntry("include", t.ID))
		case !selectedIDs[t.ID] && !allTools && permittedByRetained(t):
			planned = append(planned, newToolEntry("exclude", t.ID))
		}
	}
	permitted := newPermitFilter(denyByDefault, planned)
	for _, t := range e.tools {
		if (selectedIDs[t.ID] || allTools && t.PendingReviewSince == nil && t.RemovedAt == nil) && !permitted(t) {
			return nil, apierror.Unprocessable("An entry of the profile %q excludes %s. Remove that entry, or leave the tool off", e.profile.Name, t.Scope)
		}
	}
	return planned, nil
}

func omitConditionalEntries(entries []profiles.EntryFields) []profiles.EntryFields {
	return slices.DeleteFunc(slices.Clone(entries), func(entry profiles.EntryFields) bool { return !jsonapi.IsNull(entry.Conditions) })
}

// isReplaced reports whether planEntries drops a stored entry. It retains an entry with conditions, an entry for another
// connection, an entry that records the review of a new tool, and an exclude, unless that exclude names only a tool that is being enabled.
func (e *accessEditor) isReplaced(entry profiles.EntryFields, allTools bool, selectedIDs map[ids.UUID]bool) bool {
	if !jsonapi.IsNull(entry.Conditions) {
		return false
	}
	index := slices.IndexFunc(e.tools, func(t catalog.Entry) bool {
		return entry.CatalogEntryID == t.ID || entry.ToolName != nil && slices.Contains([]string{t.Name, t.GatewayName, t.Scope}, *entry.ToolName)
	})
	if index < 0 {
		isForOtherConnection := entry.CatalogEntryID != "" || entry.ConnectionID != "" && entry.ConnectionID != e.connection.ID
		return entry.Effect == "include" && !isForOtherConnection
	}
	t := e.tools[index]
	isNewToolEntry := t.PendingReviewSince != nil && entry.CatalogEntryID != ""
	if entry.Effect == "include" {
		return !allTools || !isNewToolEntry
	}
	return selectedIDs[t.ID] || allTools && !isNewToolEntry
}

// saveProfile creates the app's profile, or replaces its entries. It does not change the profile's status.
func (e *accessEditor) saveProfile(entries []profiles.EntryFields) (err error) {
	c := e.connection
	if e.profile.ID == "" {
		spec := profiles.Spec{Entries: entries}
		spec.SetDefaults()
		spec.ProfileKey, spec.Name, spec.Metadata = "app:"+string(c.ID), c.Name, jsontext.Value(`{"source":"`+profiles.AppSource+`"}`)
		e.modified = true
		e.profile.ID, err = profiles.AddProfile(e.ctx, e.tx, c.CompanyID, spec)
		return err
	}
	if e.profile.DefaultAction == "deny" && profiles.EqualEntries(profiles.GetEntryFields(e.entries), entries) {
		return nil
	}
	e.modified = true
	return profiles.SetAllowList(e.ctx, e.tx, c.CompanyID, e.profile.ID, entries)
}

// saveBindings binds the profile to targets, and deletes each other binding for which shouldRetain returns false.
func (e *accessEditor) saveBindings(targets []profiles.Target, shouldRetain func(profiles.Binding) bool) error {
	for _, binding := range e.bindings {
		if index := slices.Index(targets, binding.Target); index >= 0 {
			targets = slices.Delete(targets, index, index+1)
		} else if !shouldRetain(binding) {
			e.modified = true
			if err := profiles.DeleteBinding(e.ctx, e.tx, binding.ID); err != nil {
				return err
			}
		}
	}
	for _, target := range targets {
		fields := profiles.BindingFields{Target: target}
		fields.SetDefaults()
		e.modified = true
		if _, err := profiles.AddBinding(e.ctx, e.tx, e.actor, e.profile.ID, fields); err != nil {
			return err
		}
	}
	return nil
}
