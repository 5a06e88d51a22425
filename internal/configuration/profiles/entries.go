package profiles

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// EntryFields are the writable fields of an entry. Of the five selector fields, only the one that SelectorType names is used.
type EntryFields struct {
	SelectorType   string         `json:"selectorType" validate:"oneof=application connection catalog_entry tool_name risk_level"`
	Effect         string         `json:"effect" validate:"omitempty,oneof=include exclude"`
	ApplicationID  ids.UUID       `json:"applicationId" validate:"required_if=SelectorType application"`
	ConnectionID   ids.UUID       `json:"connectionId" validate:"required_if=SelectorType connection"`
	CatalogEntryID ids.UUID       `json:"catalogEntryId" validate:"required_if=SelectorType catalog_entry"`
	ToolName       *string        `json:"toolName" validate:"required_if=SelectorType tool_name,omitnil,notblank,max=1000"`
	RiskLevel      *string        `json:"riskLevel" validate:"required_if=SelectorType risk_level,omitnil,oneof=read write destructive low medium high critical"`
	Conditions     jsontext.Value `json:"conditions" validate:"object"`
}

// normalize returns the entry as it is stored: with the default effect, and only the selector that SelectorType names.
func (f EntryFields) normalize() EntryFields {
	normalized := EntryFields{SelectorType: f.SelectorType, Effect: cmp.Or(f.Effect, "include"), Conditions: f.Conditions}
	switch f.SelectorType {
	case policy.ByApplication:
		normalized.ApplicationID = f.ApplicationID
	case policy.ByConnection:
		normalized.ConnectionID = f.ConnectionID
	case policy.ByCatalogEntry:
		normalized.CatalogEntryID = f.CatalogEntryID
	case policy.ByToolName:
		normalized.ToolName = f.ToolName
	case policy.ByRiskLevel:
		normalized.RiskLevel = f.RiskLevel
	}
	return normalized
}

// toPolicyEntry converts a normalized entry to the engine's type.
func (f EntryFields) toPolicyEntry() policy.Entry {
	value := *cmp.Or(f.ToolName, f.RiskLevel, new(string(cmp.Or(f.ApplicationID, f.ConnectionID, f.CatalogEntryID))))
	return policy.Entry{SelectorType: f.SelectorType, Value: value, Exclude: f.Effect == "exclude", Conditions: f.Conditions}
}

// rejectIgnoredSelectors rejects a selector that appears to narrow the entry but is ignored, such as connectionId with tool_name. It
// accepts redundant ones: a catalog entry's other attributes, and a connection's application.
func (f EntryFields) rejectIgnoredSelectors() error {
	isBroadSelector := f.SelectorType == policy.ByToolName || f.SelectorType == policy.ByRiskLevel
	var ignoredKeys []string
	for _, selector := range []struct {
		key       string
		isIgnored bool
	}{
		{"applicationId", f.ApplicationID != "" && isBroadSelector},
		{"connectionId", f.ConnectionID != "" && (isBroadSelector || f.SelectorType == policy.ByApplication)},
		{"catalogEntryId", f.CatalogEntryID != "" && f.SelectorType != policy.ByCatalogEntry},
		{"toolName", f.ToolName != nil && f.SelectorType != policy.ByToolName && f.SelectorType != policy.ByCatalogEntry},
		{"riskLevel", f.RiskLevel != nil && f.SelectorType != policy.ByRiskLevel && f.SelectorType != policy.ByCatalogEntry},
	} {
		if selector.isIgnored {
			ignoredKeys = append(ignoredKeys, selector.key)
		}
	}
	if ignoredKeys != nil {
		return apierror.BadRequest("An entry of type %s is not narrowed by %s; use conditions", f.SelectorType, strings.Join(ignoredKeys, " or "))
	}
	return nil
}

// Entry includes tools in a profile, or excludes them.
type Entry struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	ProfileID ids.UUID `json:"profileId"`
	EntryFields
	CreatedAt time.Time `json:"createdAt"`
	UpdatedAt time.Time `json:"updatedAt"`
}

var entryColumns = db.ListColumns[Entry]("profile_entries")

func ListEntries(ctx context.Context, q db.Querier, companyID ids.UUID, profileIDs ...ids.UUID) ([]Entry, error) {
	return db.QueryAll[Entry](ctx, q, `SELECT `+entryColumns+` FROM profile_entries WHERE company_id = $1 AND profile_id = ANY($2) ORDER BY id`, companyID, profileIDs)
}

func validateEntries(ctx context.Context, q db.Querier, companyID ids.UUID, entries ...EntryFields) error {
	references := rules.References{}
	for _, f := range entries {
		if err := cmp.Or(f.rejectIgnoredSelectors(), policy.ValidateConditions(f.Conditions)); err != nil {
			return err
		}
		if f.ToolName != nil && f.SelectorType == policy.ByToolName {
			if err := policy.RejectWildcard("toolName", *f.ToolName); err != nil {
				return err
			}
		}
		for key, conditionIDs := range (policy.Policy{Type: policy.TypeAllow, Conditions: f.Conditions}).ListReferences() {
			references[key] = append(references[key], conditionIDs...)
		}
		for key, id := range map[string]ids.UUID{"applicationId": f.ApplicationID, "connectionId": f.ConnectionID, "catalogEntryId": f.CatalogEntryID} {
			if id != "" {
				references[key] = append(references[key], id)
			}
		}
	}
	return references.Validate(ctx, q, companyID)
}

func addEntries(ctx context.Context, tx pgx.Tx, companyID, profileID ids.UUID, entries []EntryFields) ([]Entry, error) {
	if err := validateEntries(ctx, tx, companyID, entries...); err != nil {
		return nil, err
	}
	return insertEntries(ctx, tx, companyID, profileID, entries)
}

func insertEntries(ctx context.Context, tx pgx.Tx, companyID, profileID ids.UUID, entries []EntryFields) ([]Entry, error) {
	added, batch := make([]Entry, len(entries)), &pgx.Batch{}
	for i, f := range entries {
		f = f.normalize()
		batch.Queue(`
			INSERT INTO profile_entries (id, company_id, profile_id, selector_type, effect,
				application_id, connection_id, catalog_entry_id, tool_name, risk_level, conditions)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) RETURNING `+entryColumns,
			ids.New(), companyID, profileID, f.SelectorType, f.Effect,
			f.ApplicationID, f.ConnectionID, f.CatalogEntryID, f.ToolName, f.RiskLevel, f.Conditions,
		).Query(func(rows pgx.Rows) (err error) {
			added[i], err = pgx.CollectOneRow(rows, pgx.RowToStructByName[Entry])
			return err
		})
	}
	return added, db.SendBatch(ctx, tx, batch)
}

// ReplaceEntries replaces a profile's entries within an audit.ChangeConfig, and returns the previous entries.
func ReplaceEntries(ctx context.Context, tx pgx.Tx, companyID, profileID ids.UUID, entries []EntryFields) ([]EntryFields, error) {
	previousEntries, err := db.QueryAll[Entry](ctx, tx, `DELETE FROM profile_entries WHERE company_id = $1 AND profile_id = $2 RETURNING `+entryColumns, companyID, profileID)
	if err == nil {
		_, err = addEntries(ctx, tx, companyID, profileID, entries)
	}
	return GetEntryFields(previousEntries), err
}

// SetAllowList replaces a profile's entries and sets its default action to deny, within an audit.ChangeConfig.
func SetAllowList(ctx context.Context, tx pgx.Tx, companyID, profileID ids.UUID, entries []EntryFields) error {
	_, err := tx.Exec(ctx, `UPDATE profiles SET default_action = 'deny', updated_at = now() WHERE id = $1`, profileID)
	if err == nil {
		_, err = ReplaceEntries(ctx, tx, companyID, profileID, entries)
	}
	return err
}

// Equal reports whether two entries, as they are stored, have the same effect, selector and conditions.
func (f EntryFields) Equal(other EntryFields) bool {
	return jsonapi.HashContent(f) == jsonapi.HashContent(other)
}

// EqualEntries reports whether a and b have the same entries, in any order.
func EqualEntries(a, b []EntryFields) bool {
	hashAll := func(entries []EntryFields) (hashes []string) {
		for _, f := range entries {
			hashes = append(hashes, jsonapi.HashContent(f.normalize()))
		}
		slices.Sort(hashes)
		return hashes
	}
	return slices.Equal(hashAll(a), hashAll(b))
}

func GetEntryFields(entries []Entry) []EntryFields {
	fields := make([]EntryFields, len(entries))
	for i, e := range entries {
		fields[i] = e.EntryFields
	}
	return fields
}

// AddEntryRequest is the input of AddEntry. Its ID is the profile's.
type AddEntryRequest struct {
	jsonapi.ByID
	EntryFields
}

func (s *Service) AddEntry(ctx context.Context, actor access.Actor, in AddEntryRequest) (Entry, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_profile_entry.created", func(tx pgx.Tx, entry *audit.Entry) (Entry, error) {
		if _, err := FindProfile(ctx, tx, actor.CompanyID, in.ID); err != nil {
			return Entry{}, err
		}
		added, err := addEntries(ctx, tx, actor.CompanyID, in.ID, []EntryFields{in.EntryFields})
		if err != nil {
			return Entry{}, err
		}
		*entry = audit.Entry{ID: added[0].ID, After: added[0]}
		return added[0], nil
	})
}

// UpdateEntry applies a patch to an entry. Changing selectorType clears the previous selector.
func (s *Service) UpdateEntry(ctx context.Context, actor access.Actor, in jsonapi.Patch[EntryFields]) (Entry, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_profile_entry.updated", func(tx pgx.Tx, entry *audit.Entry) (Entry, error) {
		current, err := db.QueryOne[Entry](ctx, tx, "Profile entry", `SELECT `+entryColumns+` FROM profile_entries WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
		if err != nil {
			return current, err
		}
		f, err := in.Apply(current.EntryFields)
		if err == nil && f.SelectorType != current.SelectorType {
			f, err = in.Apply(EntryFields{Effect: current.Effect, Conditions: current.Conditions})
		}
		if err == nil {
			err = validateEntries(ctx, tx, actor.CompanyID, f)
		}
		if err != nil {
			return current, err
		}
		f = f.normalize()
		*entry = audit.Entry{ID: in.ID, Before: current.EntryFields, After: f}
		return db.QueryOne[Entry](ctx, tx, "Profile entry", `
			UPDATE profile_entries SET selector_type = $3, effect = $4, application_id = $5, connection_id = $6, catalog_entry_id = $7,
				tool_name = $8, risk_level = $9, conditions = $10, updated_at = now()
			WHERE company_id = $1 AND id = $2 RETURNING `+entryColumns,
			actor.CompanyID, in.ID, f.SelectorType, f.Effect, f.ApplicationID, f.ConnectionID, f.CatalogEntryID, f.ToolName, f.RiskLevel, f.Conditions)
	})
}

// DeleteEntry deletes an entry, and returns it.
func (s *Service) DeleteEntry(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Entry, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_profile_entry.deleted", func(tx pgx.Tx, entry *audit.Entry) (Entry, error) {
		deleted, err := db.QueryOne[Entry](ctx, tx, "Profile entry", `
			DELETE FROM profile_entries WHERE company_id = $1 AND id = $2 RETURNING `+entryColumns, actor.CompanyID, in.ID)
		*entry = audit.Entry{ID: in.ID, Before: deleted}
		return deleted, err
	})
}
