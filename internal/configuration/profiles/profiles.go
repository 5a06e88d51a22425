// Package profiles manages named sets of tools: their entries, their bindings, and the review of new tools.
package profiles

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const (
	// AppSource is the metadata.source of the profile that app setup creates.
	AppSource = "app_gallery_finish"
	// MaxEntriesPerRequest equals the limit in the validate tag of Spec.Entries.
	MaxEntriesPerRequest = 250
)

type Service struct {
	Pool      db.Store
	Snapshots *snapshot.Cache
	Catalog   catalog.Services
}

// WithTx returns a copy of s whose queries run in tx, with a private snapshot cache.
func (s *Service) WithTx(tx db.Store) *Service {
	return &Service{Pool: tx, Snapshots: s.Snapshots.WithTx(tx), Catalog: s.Catalog.WithTx(tx)}
}

type Fields struct {
	ProfileKey    string         `json:"profileKey" validate:"key,max=160"`
	Name          string         `json:"name" validate:"name"`
	Description   *string        `json:"description" validate:"omitnil,max=4000"`
	Status        string         `json:"status" validate:"oneof=draft active disabled archived"`
	DefaultAction string         `json:"defaultAction" validate:"oneof=deny allow"`
	Metadata      jsontext.Value `json:"metadata" validate:"object"`
}

// getAppConnectionID returns the connection whose setup created this profile, or "".
func (f Fields) getAppConnectionID() ids.UUID {
	var metadata struct {
		Source string `json:"source"`
	}
	suffix, isApp := strings.CutPrefix(f.ProfileKey, "app:")
	if !isApp || json.Unmarshal(f.Metadata, &metadata) != nil || metadata.Source != AppSource {
		return ""
	}
	connectionID, _ := ids.Parse(suffix)
	return connectionID
}

// Spec is a profile in a create or update request. In an update, Entries replaces the stored entries.
type Spec struct {
	Fields
	Entries []EntryFields `json:"entries,omitzero" validate:"max=250,dive"`
}

// SetDefaults implements jsonapi.Defaulter.
func (s *Spec) SetDefaults() { s.Status, s.DefaultAction = "active", "deny" }

// Profile is a named set of tools.
type Profile struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	Fields
	AppConnectionID    ids.UUID   `json:"-"`
	NewToolsReviewedAt *time.Time `json:"newToolsReviewedAt"`
	CreatedAt          time.Time  `json:"createdAt"`
	UpdatedAt          time.Time  `json:"updatedAt"`
}

var ProfileColumns = db.ListColumns[Profile]("profiles")

// FindProfile returns the company's profile id, or a not-found error.
func FindProfile(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Profile, error) {
	return db.QueryOne[Profile](ctx, q, "Profile", `SELECT `+ProfileColumns+` FROM profiles WHERE company_id = $1 AND id = $2`, companyID, id)
}

// FindAppProfile returns the profile that app setup created for connectionID.
func FindAppProfile(ctx context.Context, q db.Querier, companyID, connectionID ids.UUID) (Profile, error) {
	return db.QueryOne[Profile](ctx, q, "Profile", `SELECT `+ProfileColumns+` FROM profiles WHERE company_id = $1 AND app_connection_id = $2 ORDER BY id LIMIT 1`, companyID, connectionID)
}

// ToPolicyProfile converts the profile to the engine's type, with entries and without bindings.
func (p Profile) ToPolicyProfile(entries []EntryFields) policy.Profile {
	converted := policy.Profile{Active: p.Status == "active", DefaultAllow: p.DefaultAction == "allow", CreatedAt: p.CreatedAt}
	for _, f := range entries {
		converted.Entries = append(converted.Entries, f.toPolicyEntry())
	}
	return converted
}

type List struct {
	Profiles []Detail `json:"profiles"`
	jsonapi.Page
}

func (s *Service) ListProfiles(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list List, err error) {
	inventory, err := s.loadInventory(ctx, actor)
	if err != nil {
		return list, err
	}
	rows, err := db.QueryAll[Profile](ctx, s.Pool, `
		SELECT `+ProfileColumns+` FROM profiles WHERE company_id = $1 AND id > $2 ORDER BY id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	if err != nil {
		return list, err
	}
	rows, list.Page = jsonapi.Paginate(in, rows, func(p Profile) ids.UUID { return p.ID })
	list.Profiles, err = loadDetails(ctx, s.Pool, actor.CompanyID, rows, inventory)
	return list, err
}

func (s *Service) GetProfile(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Detail, error) {
	inventory, err := s.loadInventory(ctx, actor)
	if err != nil {
		return Detail{}, err
	}
	return loadDetail(ctx, s.Pool, actor.CompanyID, in.ID, inventory)
}

// saveProfile runs change, which must set entry.ID to the profile's ID, and returns the resulting Detail.
func (s *Service) saveProfile(ctx context.Context, actor access.Actor, action string, change func(pgx.Tx, *audit.Entry, *policy.Inventory) error) (Detail, error) {
	return changeWithInventory(ctx, s, actor, action, func(tx pgx.Tx, entry *audit.Entry, inventory *policy.Inventory) (Detail, error) {
		changeErr := change(tx, entry, inventory)
		if changeErr != nil && !errors.Is(changeErr, audit.ErrUnchanged) {
			return Detail{}, changeErr
		}
		detail, err := loadDetail(ctx, tx, actor.CompanyID, entry.ID, inventory)
		return detail, cmp.Or(err, changeErr)
	})
}

// changeWithInventory loads the inventory before the transaction begins: a snapshot load needs a second connection, which could deadlock the pool.
func changeWithInventory[T any](ctx context.Context, s *Service, actor access.Actor, action string,
	change func(pgx.Tx, *audit.Entry, *policy.Inventory) (T, error),
) (zero T, err error) {
	inventory, err := s.loadInventory(ctx, actor)
	if err != nil {
		return zero, err
	}
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, action, func(tx pgx.Tx, entry *audit.Entry) (T, error) { return change(tx, entry, inventory) })
}

// Create stores a new profile. It has no effect until a binding or a gateway references it.
func (s *Service) Create(ctx context.Context, actor access.Actor, in Spec) (Detail, error) {
	return s.saveProfile(ctx, actor, "tool_profile.created", func(tx pgx.Tx, entry *audit.Entry, _ *policy.Inventory) error {
		id, err := AddProfile(ctx, tx, actor.CompanyID, in)
		*entry = audit.Entry{ID: id, After: in}
		return err
	})
}

// AddProfile validates and stores a profile within an audit.ChangeConfig.
func AddProfile(ctx context.Context, tx pgx.Tx, companyID ids.UUID, spec Spec) (ids.UUID, error) {
	id := ids.New()
	if _, err := tx.Exec(ctx, `
		INSERT INTO profiles (id, company_id, profile_key, name, description, status, default_action, metadata, app_connection_id)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)`,
		id, companyID, spec.ProfileKey, spec.Name, spec.Description, spec.Status, spec.DefaultAction, jsonapi.CoalesceObject(spec.Metadata), spec.getAppConnectionID()); err != nil {
		return "", mapKeyConflict(err, spec.ProfileKey)
	}
	_, err := addEntries(ctx, tx, companyID, id, spec.Entries)
	return id, err
}

func mapKeyConflict(err error, key string) error {
	if db.IsConstraintViolation(err, "profile_key_taken") {
		return apierror.NameConflict("A profile with the key %q already exists", key)
	}
	return err
}

// Update applies a patch to a profile. A patch that has no entries and changes no value writes nothing.
func (s *Service) Update(ctx context.Context, actor access.Actor, in jsonapi.Patch[Spec]) (Detail, error) {
	return s.saveProfile(ctx, actor, "tool_profile.updated", func(tx pgx.Tx, entry *audit.Entry, _ *policy.Inventory) error {
		current, err := FindProfile(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return err
		}
		before := Spec{Fields: current.Fields}
		spec, err := in.Apply(before)
		if err != nil {
			return err
		}
		if spec.Entries == nil && jsonapi.HashContent(spec) == jsonapi.HashContent(before) {
			entry.ID = in.ID
			return audit.ErrUnchanged
		}
		if spec.Entries != nil {
			if before.Entries, err = ReplaceEntries(ctx, tx, actor.CompanyID, in.ID, spec.Entries); err != nil {
				return err
			}
		}
		*entry = audit.Entry{ID: in.ID, Before: before, After: spec}
		_, err = tx.Exec(ctx, `
			UPDATE profiles SET profile_key = $3, name = $4, description = $5, status = $6, default_action = $7, metadata = $8, app_connection_id = $9,
				updated_at = now()
			WHERE company_id = $1 AND id = $2`,
			actor.CompanyID, in.ID, spec.ProfileKey, spec.Name, spec.Description, spec.Status, spec.DefaultAction, jsonapi.CoalesceObject(spec.Metadata), spec.getAppConnectionID())
		return mapKeyConflict(err, spec.ProfileKey)
	})
}

// RenameAppProfile implements catalog.ProfileRenamer.
func RenameAppProfile(ctx context.Context, tx pgx.Tx, c catalog.Connection, previousName string) ([]ids.UUID, error) {
	return db.QueryValues[ids.UUID](ctx, tx, `
		UPDATE profiles SET name = $4, updated_at = now() WHERE company_id = $1 AND app_connection_id = $2 AND name = $3 RETURNING id`,
		c.CompanyID, c.ID, previousName, c.Name)
}
