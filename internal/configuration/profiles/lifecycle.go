package profiles

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

type DuplicateRequest struct {
	jsonapi.ByID
	Name               string `json:"name" validate:"name"`
	IncludeAssignments bool   `json:"includeAssignments"`
}

// Duplicate copies a profile and its entries, and its bindings if in.IncludeAssignments is set. The
// copy allows no tool that is pending review in the original. Its key is "KEY-copy", "KEY-copy-2", and so on.
func (s *Service) Duplicate(ctx context.Context, actor access.Actor, in DuplicateRequest) (Detail, error) {
	return s.saveProfile(ctx, actor, "tool_profile.duplicated", func(tx pgx.Tx, entry *audit.Entry, inventory *policy.Inventory) error {
		original, err := loadDetail(ctx, tx, actor.CompanyID, in.ID, inventory)
		if err != nil {
			return err
		}
		f := original.Fields
		f.Name = in.Name
		baseKey := fmt.Sprintf("%.150s-copy", original.ProfileKey)
		if f.ProfileKey, err = db.FindUnusedName(ctx, tx, actor.CompanyID, baseKey, "-", `SELECT profile_key FROM profiles WHERE company_id = $1`); err != nil {
			return err
		}
		id, err := AddProfile(ctx, tx, actor.CompanyID, Spec{Fields: f})
		if err != nil {
			return err
		}
		entries := GetEntryFields(original.Entries)
		for _, t := range original.pendingTools {
			if t.Reviewed { // the copy is newer than the tool, so it would not require a review
				entries = append(entries, EntryFields{SelectorType: policy.ByCatalogEntry, CatalogEntryID: t.EntryID, Effect: "exclude"})
			}
		}
		*entry = audit.Entry{ID: id, After: Spec{Fields: f, Entries: entries}}
		if _, err := insertEntries(ctx, tx, actor.CompanyID, id, entries); err != nil || !in.IncludeAssignments {
			return err
		}
		return copyBindings(ctx, tx, actor, id, original.Bindings)
	})
}

func copyBindings(ctx context.Context, tx pgx.Tx, actor access.Actor, profileID ids.UUID, bindings []Binding) error {
	for _, b := range bindings {
		if _, err := AddBinding(ctx, tx, actor, profileID, b.BindingFields); err != nil {
			return err
		}
	}
	return nil
}

// DeleteRequest is the input of Delete. Its options may be in the body or the query string.
type DeleteRequest struct {
	jsonapi.ByID
	Force               bool     `json:"force" query:"force"`
	ReassignToProfileID ids.UUID `json:"reassignToProfileId" query:"reassignToProfileId"`
}

// DeleteResult is the deleted profile, and the profile that received its bindings.
type DeleteResult struct {
	Profile                Profile  `json:"profile"`
	Summary                Summary  `json:"summary"`
	ReassignedToProfileID  ids.UUID `json:"reassignedToProfileId"`
	ReassignedBindingCount int      `json:"reassignedBindingCount"`
}

// Delete deletes a profile and its entries. in.ReassignToProfileID, if set, receives its bindings and gateways.
func (s *Service) Delete(ctx context.Context, actor access.Actor, in DeleteRequest) (DeleteResult, error) {
	return changeWithInventory(ctx, s, actor, "tool_profile.deleted", func(tx pgx.Tx, entry *audit.Entry, inventory *policy.Inventory) (DeleteResult, error) {
		d, err := loadDetail(ctx, tx, actor.CompanyID, in.ID, inventory)
		if err != nil {
			return DeleteResult{}, err
		}
		deleted := DeleteResult{Profile: d.Profile, Summary: d.Summary, ReassignedToProfileID: in.ReassignToProfileID}
		if in.ReassignToProfileID != "" {
			deleted.ReassignedBindingCount, err = len(d.Bindings), reassignProfile(ctx, tx, actor, d, in.ReassignToProfileID)
		} else {
			err = rejectIfInUse(ctx, tx, d, in.Force)
		}
		if err != nil {
			return deleted, err
		}
		*entry = audit.Entry{ID: in.ID, Before: d, After: in}
		_, err = tx.Exec(ctx, `DELETE FROM profiles WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
		return deleted, err
	})
}

func rejectIfInUse(ctx context.Context, q db.Querier, d Detail, force bool) error {
	gateways, err := db.QueryValues[ids.UUID](ctx, q, `
		SELECT id FROM gateways WHERE company_id = $1 AND profile_id = $2 AND status <> 'archived' ORDER BY id`, d.CompanyID, d.ID)
	switch {
	case err != nil:
		return err
	case len(gateways) > 0:
		return apierror.Conflict("profile_in_use", "A gateway uses this profile: assign it another profile, or send reassignToProfileId").
			WithDetails(struct {
				GatewayIDs []ids.UUID `json:"gatewayIds"`
			}{gateways})
	case d.Summary.IsCompanyDefault && !force:
		return apierror.Unprocessable("This profile is bound to the whole company: send reassignToProfileId or force to delete it")
	}
	return nil
}

func reassignProfile(ctx context.Context, tx pgx.Tx, actor access.Actor, source Detail, targetID ids.UUID) error {
	target, err := FindProfile(ctx, tx, actor.CompanyID, targetID)
	if apierror.IsNotFound(err) || err == nil && (target.ID == source.ID || target.Status != "active") {
		return apierror.Unprocessable("reassignToProfileId must be another active profile of this company")
	}
	if err != nil {
		return err
	}
	if err := gateway.ReassignProfile(ctx, tx, actor.CompanyID, source.ID, target.ID); err != nil {
		return err
	}
	return copyBindings(ctx, tx, actor, target.ID, source.Bindings)
}
