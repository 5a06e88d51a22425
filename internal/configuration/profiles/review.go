package profiles

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// NewTools lists the tools that are pending a profile's review.
type NewTools struct {
	ProfileID    ids.UUID   `json:"profileId"`
	ReviewedAt   *time.Time `json:"reviewedAt"`
	PendingCount int        `json:"pendingCount"`
	Tools        []NewTool  `json:"tools"`
}

// NewTool is a catalog entry, with its ID repeated under the key that ReviewDecision uses.
type NewTool struct {
	CatalogEntryID ids.UUID `json:"catalogEntryId"`
	catalog.Entry
}

// ListNewTools returns the tools that are pending the review of the profile in.ID.
func (s *Service) ListNewTools(ctx context.Context, actor access.Actor, in jsonapi.ByID) (NewTools, error) {
	d, err := s.GetProfile(ctx, actor, in)
	if err != nil {
		return NewTools{}, err
	}
	entries, err := s.listCatalogEntries(ctx, actor, d.pendingTools)
	list := NewTools{ProfileID: d.ID, ReviewedAt: d.NewToolsReviewedAt, PendingCount: len(entries)}
	for _, e := range entries {
		list.Tools = append(list.Tools, NewTool{e.ID, e})
	}
	return list, err
}

type ReviewDecision struct {
	CatalogEntryID ids.UUID `json:"catalogEntryId" validate:"required"`
	Decision       string   `json:"decision" validate:"oneof=allow keep_blocked"`
}

// ReviewRequest has one decision for each tool that is pending the review of the profile ID.
type ReviewRequest struct {
	jsonapi.ByID
	Decisions []ReviewDecision `json:"decisions" validate:"min=1,dive"`
}

type ReviewResult struct {
	Profile                 Detail     `json:"profile"`
	ReviewedAt              *time.Time `json:"reviewedAt"`
	AllowedCount            int        `json:"allowedCount"`
	KeptBlockedCount        int        `json:"keptBlockedCount"`
	EntriesCreated          []Entry    `json:"entriesCreated"`
	ReviewedCatalogEntryIDs []ids.UUID `json:"reviewedCatalogEntryIds"`
}

// ReviewNewTools adds an include or exclude entry for each pending tool. It rejects a request that
// omits one, since the reviewer's list was then stale.
func (s *Service) ReviewNewTools(ctx context.Context, actor access.Actor, in ReviewRequest) (ReviewResult, error) {
	const action = "tool_profile.new_tools_reviewed"
	return changeWithInventory(ctx, s, actor, action, func(tx pgx.Tx, entry *audit.Entry, inventory *policy.Inventory) (result ReviewResult, err error) {
		before, err := loadDetail(ctx, tx, actor.CompanyID, in.ID, inventory)
		if err != nil {
			return result, err
		}
		var pending, allowed []ids.UUID
		var entries []EntryFields
		for _, t := range before.pendingTools {
			pending = append(pending, t.EntryID)
		}
		for _, decision := range in.Decisions {
			effect := "exclude"
			if decision.Decision == "allow" {
				effect, allowed = "include", append(allowed, decision.CatalogEntryID)
			}
			entries = append(entries, EntryFields{SelectorType: policy.ByCatalogEntry, CatalogEntryID: decision.CatalogEntryID, Effect: effect})
			result.ReviewedCatalogEntryIDs = append(result.ReviewedCatalogEntryIDs, decision.CatalogEntryID)
		}
		if slices.Sort(pending); !slices.Equal(pending, slices.Sorted(slices.Values(result.ReviewedCatalogEntryIDs))) {
			return result, apierror.BadRequest("decisions must cover each of the %d pending tools exactly once", len(pending))
		}

		*entry = audit.Entry{ID: in.ID, After: in}
		if result.EntriesCreated, err = insertEntries(ctx, tx, actor.CompanyID, in.ID, entries); err != nil {
			return result, err
		}
		batch := &pgx.Batch{}
		batch.Queue(`UPDATE profiles SET new_tools_reviewed_at = now(), updated_at = now() WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
		catalog.QueueMarkReviewed(batch, actor, allowed)
		if err := db.SendBatch(ctx, tx, batch); err != nil {
			return result, err
		}
		result.Profile, err = loadDetail(ctx, tx, actor.CompanyID, in.ID, inventory)
		result.ReviewedAt, result.AllowedCount, result.KeptBlockedCount = result.Profile.NewToolsReviewedAt, len(allowed), len(entries)-len(allowed)
		return result, err
	})
}
