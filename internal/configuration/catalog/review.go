package catalog

import (
	"context"
	"encoding/json/jsontext"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// Entries lists and reviews the tools of connections.
type Entries struct {
	pool   db.Store
	loader *Loader
}

// EntryList is a page of a connection's tools.
type EntryList struct {
	Catalog []Entry `json:"catalog"`
	jsonapi.Page
}

// List lists a connection's tools, including removed ones. It does not contact the upstream.
func (s *Entries) List(ctx context.Context, actor access.Actor, in ConnectionPageRequest) (list EntryList, err error) {
	c, err := FindConnection(ctx, s.pool, actor.CompanyID, in.ID)
	if err != nil {
		return list, err
	}
	return listEntryPage(ctx, s.pool, c, in.Paging)
}

func listEntryPage(ctx context.Context, q db.Querier, c Connection, paging jsonapi.Paging) (list EntryList, err error) {
	rows, err := listEntryRows(ctx, q, c, paging)
	rows, list.Page = jsonapi.Paginate(paging, rows, func(e entryRow) ids.UUID { return e.ID })
	list.Catalog = make([]Entry, len(rows))
	for i := range rows {
		list.Catalog[i] = rows[i].toEntry(c)
	}
	return list, err
}

// listCurrentEntries returns c's entries whose status is not removed.
func listCurrentEntries(ctx context.Context, q db.Querier, c Connection) ([]Entry, error) {
	all, err := listEntryPage(ctx, q, c, jsonapi.Paging{})
	return slices.DeleteFunc(all.Catalog, func(e Entry) bool { return e.Status == statusRemoved }), err
}

// Review is an admin's decision about one tool.
type Review struct {
	// RiskLevel overrides the risk classified from the tool's name and annotations. Null removes the override.
	RiskLevel         *policy.Risk `json:"riskLevel" validate:"omitnil,oneof=read write destructive low medium high critical"`
	AcceptVersionHash *string      `json:"acceptVersionHash"`
	// Labels overrides the default data-flow labels; ["none"] removes all of them. Null or an empty list restores the defaults.
	Labels []string `json:"labels" validate:"max=3,dive,oneof=untrusted_content private_data sends_out none"`
}

// Review overrides a tool's risk or labels, or accepts a new or changed tool. Raising the risk requires an admin,
// as lowering it does, since either change stops policies that select the previous level from matching.
func (s *Entries) Review(ctx context.Context, actor access.Actor, in jsonapi.Patch[Review]) (Entry, error) {
	review, err := in.Apply(Review{})
	if err != nil {
		return Entry{}, err
	}
	return audit.ChangeConfigIfModified(ctx, s.pool, actor, actionReviewed, func(tx pgx.Tx, record *audit.Entry) (Entry, error) {
		return s.applyReview(ctx, tx, actor, record, in.ID, review, in.Fields)
	})
}

// AcceptVersion accepts a new or changed tool if versionHash is the upstream's current version.
// It runs txHook in the same transaction, so that both commit or neither does.
func (s *Entries) AcceptVersion(ctx context.Context, actor access.Actor, entryID ids.UUID, versionHash string, txHook func(pgx.Tx) error) error {
	_, err := audit.ChangeConfig(ctx, s.pool, actor, actionReviewed, func(tx pgx.Tx, record *audit.Entry) (Entry, error) {
		accepted, err := s.applyReview(ctx, tx, actor, record, entryID, Review{AcceptVersionHash: &versionHash}, nil)
		if err != nil {
			return accepted, err
		}
		return accepted, txHook(tx)
	})
	return err
}

const actionReviewed = "tool_catalog_entry.reviewed"

// entryAuditState contains the fields of an entry that audit events record.
type entryAuditState struct {
	Status             string       `json:"status"`
	VersionHash        string       `json:"versionHash"`
	RiskLevel          policy.Risk  `json:"riskLevel"`
	RiskOverride       *policy.Risk `json:"riskOverride"`
	PendingReviewSince *time.Time   `json:"heldSince"`
	LabelsOverride     []string     `json:"labelsOverride"`
	ToolName           string       `json:"toolName,omitzero"`
}

// toAuditState takes toolName as a parameter because the audit log records only fields that differ: pass "" for the previous state.
func (e *entryRow) toAuditState(toolName string) entryAuditState {
	return entryAuditState{e.Status, e.VersionHash, e.RiskLevel, e.RiskOverride, e.PendingReviewSince, formatLabelsOverride(e.LabelsOverride), toolName}
}

// applyReview changes only the overrides whose names are keys of requestFields.
func (s *Entries) applyReview(ctx context.Context, tx pgx.Tx, actor access.Actor, record *audit.Entry, id ids.UUID, review Review, requestFields map[string]jsontext.Value) (Entry, error) {
	if err := access.Admin.Check(actor); err != nil {
		return Entry{}, err
	}
	e, err := db.QueryOne[entryRow](ctx, tx, "Catalog entry", `SELECT `+entryColumns+` FROM catalog_entries WHERE company_id = $1 AND id = $2`, actor.CompanyID, id)
	if err != nil {
		return Entry{}, err
	}
	c, err := FindConnection(ctx, tx, actor.CompanyID, e.ConnectionID)
	if err != nil {
		return Entry{}, err
	}
	_, hasRiskOverride := requestFields["riskLevel"]
	_, hasLabels := requestFields["labels"]
	labelsOverride := parseLabelsOverride(review.Labels)
	changesLabels := hasLabels && !reflect.DeepEqual(labelsOverride, e.LabelsOverride)
	if review.AcceptVersionHash == nil && !changesLabels && (!hasRiskOverride || reflect.DeepEqual(review.RiskLevel, e.RiskOverride)) {
		return e.toEntry(c), audit.ErrUnchanged
	}
	*record = audit.Entry{ID: id, ApplicationID: c.ApplicationID, ConnectionID: c.ID, Before: e.toAuditState("")}
	e.UpdatedAt = time.Now()
	if hash := review.AcceptVersionHash; hash != nil {
		if e.Status == statusRemoved || *hash != e.UpstreamVersionHash {
			return Entry{}, apierror.Conflict("version_hash_mismatch", "The upstream no longer lists this version of the tool; review its current version")
		}
		e.acceptUpstreamVersion(actor.UserID, e.UpdatedAt)
	}
	if (hasRiskOverride || changesLabels) && s.loader.isBuiltIn(c) {
		return Entry{}, errBuiltIn
	}
	if changesLabels {
		e.LabelsOverride = labelsOverride
	}
	if hasRiskOverride {
		e.RiskOverride = review.RiskLevel
		e.updateRiskLevel()
	}
	record.After = e.toAuditState(e.Name)
	batch := &pgx.Batch{}
	e.queueSave(batch)
	return e.toEntry(c), db.SendBatch(ctx, tx, batch)
}

// QueueMarkReviewed records actor as the reviewer of each of entryIDs that has no review yet, within an audit.ChangeConfig.
func QueueMarkReviewed(batch *pgx.Batch, actor access.Actor, entryIDs []ids.UUID) {
	batch.Queue(`
		UPDATE catalog_entries SET reviewed_at = now(), reviewed_by_user_id = $3, updated_at = now()
		WHERE company_id = $1 AND id = ANY($2) AND reviewed_at IS NULL`, actor.CompanyID, entryIDs, actor.UserID)
}
