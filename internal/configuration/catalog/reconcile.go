package catalog

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// syncPlan contains the entries that a toolListing changes, in their new state.
type syncPlan struct {
	added, changed, removed []*entryRow
	excluded                []*entryRow // see newExcludedEntry
}

func buildSyncPlan(ctx context.Context, q db.Querier, c Connection, listing toolListing) (plan syncPlan, err error) {
	stored, err := listEntryRows(ctx, q, c, jsonapi.Paging{})
	if err != nil {
		return plan, err
	}
	now, filter := time.Now(), c.getToolFilter()
	unlisted := make(map[string]*entryRow, len(stored))
	for i := range stored {
		unlisted[stored[i].Name] = &stored[i]
	}
	for _, tool := range listing.tools {
		tool = tool.selectVersion(unlisted[tool.name])
		if isFilteredOut(filter, tool.name) {
			if e := unlisted[tool.name]; listing.isGenerated && (e == nil || e.VersionHash == "") {
				plan.excluded = append(plan.excluded, newExcludedEntry(c, tool, e, now))
			}
			continue
		}
		tool = tool.alignWithEntry(unlisted[tool.name])
		if e := unlisted[tool.name]; e == nil {
			plan.added = append(plan.added, newEntry(c, tool, now))
		} else if !e.matches(tool) {
			e.initPlaceholder(c, tool, now)
			e.applyUpstreamVersion(tool, now)
			plan.changed = append(plan.changed, e)
		}
		delete(unlisted, tool.name)
	}
	for i := range stored {
		if e := &stored[i]; unlisted[e.Name] != nil && e.Status != statusRemoved {
			e.markRemoved(now)
			plan.removed = append(plan.removed, e)
		}
	}
	return plan, nil
}

func (plan syncPlan) isEmpty() bool {
	return len(plan.added)+len(plan.changed)+len(plan.removed)+len(plan.excluded) == 0
}

// refreshSummary is the audit detail of a syncPlan. It has counts because the audit log truncates long lists.
type refreshSummary struct {
	Added        []string `json:"added,omitempty"`
	Changed      []string `json:"changed,omitempty"`
	Removed      []string `json:"removed,omitempty"`
	AddedCount   int      `json:"addedCount"`
	ChangedCount int      `json:"changedCount"`
	RemovedCount int      `json:"removedCount"`
}

func (plan syncPlan) summarize() refreshSummary {
	listNames := func(entries []*entryRow) (names []string) {
		for _, e := range entries {
			names = append(names, e.Name)
		}
		return names
	}
	return refreshSummary{listNames(plan.added), listNames(plan.changed), listNames(plan.removed), len(plan.added), len(plan.changed), len(plan.removed)}
}

// applyListing updates c's catalog entries to match listing. tx must belong to an audit.ChangeConfig.
func (s *Syncer) applyListing(ctx context.Context, tx pgx.Tx, c Connection, listing toolListing) (syncPlan, error) {
	if err := s.checkToolLimit(ctx, tx, c, listing.countTools()); err != nil {
		return syncPlan{}, err
	}
	plan, err := buildSyncPlan(ctx, tx, c, listing)
	if err != nil {
		return plan, err
	}
	if unnamed := slices.DeleteFunc(slices.Concat(plan.added, plan.excluded), func(e *entryRow) bool { return e.GatewayName != "" }); len(unnamed) > 0 {
		if err := assignExposedNames(ctx, tx, c, unnamed); err != nil {
			return plan, err
		}
	}
	batch := &pgx.Batch{}
	for _, e := range slices.Concat(plan.added, plan.changed, plan.removed, plan.excluded) {
		e.queueSave(batch)
	}
	queueRefreshTimestamp(batch, c, listing)
	return plan, db.SendBatch(ctx, tx, batch)
}

func queueRefreshTimestamp(batch *pgx.Batch, c Connection, listing toolListing) {
	batch.Queue(`UPDATE connections SET last_catalog_refresh_at = greatest(last_catalog_refresh_at, $3), skipped_tools = $4 WHERE company_id = $1 AND id = $2`,
		c.CompanyID, c.ID, listing.startedAt, listing.skipped)
}

// syncStaticTools updates the entries of a connection whose connector lists its tools without a request to the upstream.
func (s *Syncer) syncStaticTools(ctx context.Context, tx pgx.Tx, c Connection, upstream connectors.Upstream) (Connection, error) {
	kind := s.loader.kinds[c.Transport]
	if !kind.HasStaticTools && kind.BuiltInKey == "" {
		return c, nil
	}
	definitions, err := upstream.ListTools(ctx, connectors.Credential{})
	if err != nil {
		return c, err
	}
	if _, err := s.applyListing(ctx, tx, c, parseListing(kind, definitions, c.UpdatedAt)); err != nil {
		return c, err
	}
	return FindConnection(ctx, tx, c.CompanyID, c.ID)
}

// checkToolLimit returns an error if toolCount is more than c has now and takes the company above maxTools.
func (s *Syncer) checkToolLimit(ctx context.Context, q db.Querier, c Connection, toolCount int) error {
	var currentCount, otherCount int
	err := q.QueryRow(ctx, `
		SELECT count(*) FILTER (WHERE c.id = $2), count(*) FILTER (WHERE c.id <> $2)
		FROM catalog_entries e JOIN connections c ON c.id = e.connection_id
		WHERE e.company_id = $1 AND e.kind = 'tool' AND e.status <> 'removed' AND c.status <> 'archived'`, c.CompanyID, c.ID).Scan(&currentCount, &otherCount)
	if err == nil && toolCount > currentCount && toolCount+otherCount > s.maxTools {
		return apierror.New(apierror.KindUnprocessable, "too_many_tools",
			"The connection's %d tools would give the company more than %d (--max-tools)", toolCount, s.maxTools)
	}
	return err
}

func (s *Syncer) checkToolLimitForUnarchive(ctx context.Context, q db.Querier, c Connection) error {
	toolCount, err := db.QueryValue[int](ctx, q, `SELECT count(*) FROM catalog_entries WHERE connection_id = $1 AND kind = 'tool' AND status <> 'removed'`, c.ID)
	if err != nil {
		return err
	}
	return s.checkToolLimit(ctx, q, c, toolCount)
}
