package catalog

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// ToolSettings is the overrides and review state of one tool, as a configuration file declares them.
type ToolSettings struct {
	RiskLevel *policy.Risk `json:"riskLevel,omitzero" validate:"omitnil,oneof=read write destructive low medium high critical"` // overrides the classified risk
	// Labels is as in Review.
	Labels []string `json:"labels,omitempty" db:"-" validate:"max=3,dive,oneof=untrusted_content private_data sends_out none"`
	// ReviewState is set for a tool that was added after the baseline. It is "reviewed" once a profile review has allowed the tool.
	ReviewState string `json:"held,omitzero" validate:"omitempty,oneof=unreviewed reviewed"`
	// ReviewedAs is the last reviewed definition, if it differs from the upstream's current one.
	ReviewedAs jsontext.Value `json:"reviewedAs,omitzero" validate:"object"`
}

// DeclaredTool is a catalog entry's name and settings.
type DeclaredTool struct {
	ID, ConnectionID ids.UUID
	Name             string
	IsListed         bool // the upstream currently lists the tool
	LabelsOverride   *policy.Labels
	ToolSettings
}

// ListToolSettings returns all of the company's tools, by connection ID.
func (s *Entries) ListToolSettings(ctx context.Context, actor access.Actor) (map[ids.UUID][]DeclaredTool, error) {
	tools, err := db.QueryAll[DeclaredTool](ctx, s.pool, `
		SELECT id, connection_id, name, status <> 'removed' AS is_listed, risk_override AS risk_level, labels_override,
			CASE WHEN pending_review_since IS NULL THEN '' WHEN reviewed_at IS NULL THEN 'unreviewed' ELSE 'reviewed' END AS review_state,
			CASE WHEN status = 'quarantined' THEN definition END AS reviewed_as
		FROM catalog_entries WHERE company_id = $1`, actor.CompanyID)
	byConnection := map[ids.UUID][]DeclaredTool{}
	for _, tool := range tools {
		tool.Labels = formatLabelsOverride(tool.LabelsOverride)
		byConnection[tool.ConnectionID] = append(byConnection[tool.ConnectionID], tool)
	}
	return byConnection, err
}

// Declare applies the review state in settings to a tool, and returns its entry ID. If the upstream has not listed the tool yet,
// it creates a placeholder entry with the status removed, so that policies and profiles can refer to it.
func (s *Entries) Declare(ctx context.Context, actor access.Actor, connectionID ids.UUID, name string, settings ToolSettings) (ids.UUID, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_catalog_entry.declared", func(tx pgx.Tx, record *audit.Entry) (ids.UUID, error) {
		c, err := findConfigurableConnection(ctx, tx, actor, connectionID)
		if err != nil {
			return "", err
		}
		now := time.Now()
		e, err := db.QueryOne[entryRow](ctx, tx, "Catalog entry", `SELECT `+entryColumns+` FROM catalog_entries WHERE connection_id = $1 AND name = $2`, c.ID, name)
		if apierror.IsNotFound(err) {
			e, err = newPlaceholderEntry(ctx, tx, c, name, now)
		}
		if err == nil {
			err = e.markPendingReview(settings, now)
		}
		if err != nil {
			return "", err
		}
		*record = audit.Entry{ID: e.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, After: e.toAuditState(name)}
		batch := &pgx.Batch{}
		e.queueSave(batch)
		return e.ID, db.SendBatch(ctx, tx, batch)
	})
}

func parseUpstreamTool(name string, definition jsontext.Value) (upstreamTool, error) {
	listing := parseListing(connectors.Kind{IsMCP: true}, []jsontext.Value{definition}, time.Time{})
	switch {
	case len(listing.skipped) > 0:
		return upstreamTool{}, apierror.Unprocessable("%q cannot be a tool. %s", name, listing.skipped[0].Reason)
	case listing.tools[0].name != name:
		return upstreamTool{}, apierror.Unprocessable("The definition under %q is that of %q", name, listing.tools[0].name)
	}
	return listing.tools[0], nil
}

// newPlaceholderEntry returns an entry without a reviewed version. initPlaceholder sets that when the upstream first lists the tool.
func newPlaceholderEntry(ctx context.Context, q db.Querier, c Connection, name string, now time.Time) (entryRow, error) {
	tool, err := parseUpstreamTool(name, jsonapi.MustMarshal(map[string]string{"name": name}))
	if err != nil {
		return entryRow{}, err
	}
	e := newEntry(c, tool, now)
	e.markRemoved(now)
	e.VersionHash, e.PendingReviewSince = "", nil
	err = assignExposedNames(ctx, q, c, []*entryRow{e})
	return *e, err
}

// initPlaceholder initializes a placeholder entry from tool, as newEntry would. It does nothing to other entries.
func (e *entryRow) initPlaceholder(c Connection, tool upstreamTool, now time.Time) {
	if e.VersionHash == "" {
		initial := newEntry(c, tool, now)
		e.VersionHash, e.SchemaError, e.PendingReviewSince = initial.VersionHash, initial.SchemaError, cmp.Or(e.PendingReviewSince, initial.PendingReviewSince)
		if initial.PendingReviewSince != nil {
			e.ReviewedAt = nil // "held: reviewed" does not cover a definition that appears after the baseline
		}
	}
}

func (e *entryRow) markPendingReview(settings ToolSettings, now time.Time) error {
	if settings.ReviewState != "" {
		e.PendingReviewSince = &now
	}
	if settings.ReviewState == "reviewed" {
		e.ReviewedAt = &now
	}
	if jsonapi.IsNull(settings.ReviewedAs) || e.Status == statusQuarantined {
		return nil
	}
	reviewedTool, err := parseUpstreamTool(e.Name, settings.ReviewedAs)
	if err != nil {
		return err
	}
	upstreamVersion, err := parseUpstreamTool(e.Name, e.Definition)
	e.Definition, e.VersionHash, e.SchemaError = reviewedTool.definition, reviewedTool.versionHash, reviewedTool.findSchemaProblem()
	if e.Status != statusRemoved {
		e.applyUpstreamVersion(upstreamVersion, now)
	}
	return err
}
