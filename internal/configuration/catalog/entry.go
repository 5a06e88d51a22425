package catalog

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// entryRow is a row of catalog_entries. Its methods implement the entry's state transitions.
type entryRow struct {
	ID, CompanyID, ApplicationID, ConnectionID ids.UUID
	Name, GatewayName, BareName, Status        string
	Kind                                       connectors.EntryKind

	Definition, UpstreamDefinition               []byte
	VersionHash, UpstreamVersionHash, SchemaHash string
	RiskLevel                                    policy.Risk
	RiskOverride                                 *policy.Risk
	LabelsOverride                               *policy.Labels
	SchemaError                                  *string

	ReviewedByUserID                                         ids.UUID
	PendingReviewSince, ReviewedAt, QuarantinedAt, RemovedAt *time.Time
	CreatedAt, UpdatedAt                                     time.Time
}

var entryColumns = db.ListColumns[entryRow]("catalog_entries")

func listEntryRows(ctx context.Context, q db.Querier, c Connection, paging jsonapi.Paging) ([]entryRow, error) {
	return db.QueryAll[entryRow](ctx, q, `SELECT `+entryColumns+` FROM catalog_entries WHERE company_id = $1 AND connection_id = $2 AND id > $3 ORDER BY id LIMIT $4`,
		c.CompanyID, c.ID, paging.GetCursorArg(), paging.GetLimitArg())
}

// newEntry returns an entry for tool. It is pending review unless this is c's first refresh (the baseline).
func newEntry(c Connection, tool upstreamTool, now time.Time) *entryRow {
	e := &entryRow{ID: ids.New(), CompanyID: c.CompanyID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, Name: tool.name, VersionHash: tool.versionHash}
	if e.Kind = connectors.GetEntryKind(tool.name); c.LastCatalogRefreshAt != nil {
		e.PendingReviewSince = &now
	}
	e.SchemaError = tool.findSchemaProblem()
	e.applyUpstreamVersion(tool, now)
	return e
}

// matches reports whether applyUpstreamVersion(tool) would leave the entry unchanged.
func (e *entryRow) matches(tool upstreamTool) bool {
	if e.Status == statusRemoved || e.UpstreamVersionHash != tool.versionHash {
		return false
	}
	return e.Status == statusQuarantined || bytes.Equal(e.Definition, tool.definition) || hashCanonicalJSON(e.Definition) == hashCanonicalJSON(tool.definition)
}

// applyUpstreamVersion records tool as the upstream's current version, and quarantines the entry if that is not the reviewed version.
func (e *entryRow) applyUpstreamVersion(tool upstreamTool, now time.Time) {
	e.UpstreamVersionHash, e.SchemaHash, e.RemovedAt = tool.versionHash, tool.schemaHash, nil
	if tool.versionHash == e.VersionHash {
		e.Status, e.Definition, e.UpstreamDefinition, e.QuarantinedAt = statusActive, tool.definition, nil, nil
	} else {
		e.Status, e.UpstreamDefinition, e.QuarantinedAt = statusQuarantined, tool.definition, cmp.Or(e.QuarantinedAt, &now)
	}
	e.updateRiskLevel()
}

func (e *entryRow) markRemoved(now time.Time) {
	e.Status, e.UpstreamDefinition, e.QuarantinedAt, e.RemovedAt = statusRemoved, nil, nil, &now
}

// acceptUpstreamVersion makes the upstream's version the reviewed one, and clears the pending review for all profiles.
func (e *entryRow) acceptUpstreamVersion(reviewerID ids.UUID, now time.Time) {
	if e.Status == statusQuarantined {
		upstreamVersion := parseDefinition(e.UpstreamDefinition)
		if isHigherRisk(upstreamVersion.classifyRisk(), parseDefinition(e.Definition).classifyRisk()) && e.RiskOverride != nil && isHigherRisk(upstreamVersion.classifyRisk(), *e.RiskOverride) {
			e.RiskOverride = nil // the override was set for a version with a lower risk
		}
		e.Status, e.Definition, e.VersionHash, e.SchemaError = statusActive, e.UpstreamDefinition, e.UpstreamVersionHash, upstreamVersion.findSchemaProblem()
		e.UpstreamDefinition, e.QuarantinedAt = nil, nil
	}
	e.PendingReviewSince, e.ReviewedAt, e.ReviewedByUserID = nil, &now, reviewerID
	e.updateRiskLevel()
}

// updateRiskLevel sets RiskLevel to RiskOverride or the reviewed definition's risk, or to a quarantined definition's risk if that is higher.
func (e *entryRow) updateRiskLevel() {
	e.RiskLevel = *cmp.Or(e.RiskOverride, new(parseDefinition(e.Definition).classifyRisk()))
	if e.Status == statusQuarantined {
		if upstreamRisk := parseDefinition(e.UpstreamDefinition).classifyRisk(); isHigherRisk(upstreamRisk, e.RiskLevel) {
			e.RiskLevel = upstreamRisk
		}
	}
}

func (e *entryRow) queueSave(batch *pgx.Batch) {
	batch.Queue(`
		INSERT INTO catalog_entries (id, company_id, application_id, connection_id, name, gateway_name, bare_name, status,
			definition, version_hash, upstream_definition, upstream_version_hash, schema_hash, risk_level, risk_override, schema_error,
			pending_review_since, reviewed_at, reviewed_by_user_id, quarantined_at, removed_at, kind, labels_override)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23)
		ON CONFLICT (id) DO UPDATE SET status = $8, definition = $9, version_hash = $10, upstream_definition = $11,
			upstream_version_hash = $12, schema_hash = $13, risk_level = $14, risk_override = $15, schema_error = $16,
			pending_review_since = $17, reviewed_at = $18, reviewed_by_user_id = $19, quarantined_at = $20, removed_at = $21, labels_override = $23, updated_at = now()`,
		e.ID, e.CompanyID, e.ApplicationID, e.ConnectionID, e.Name, e.GatewayName, e.BareName, e.Status,
		e.Definition, e.VersionHash, e.UpstreamDefinition, e.UpstreamVersionHash, e.SchemaHash, e.RiskLevel, e.RiskOverride, e.SchemaError,
		e.PendingReviewSince, e.ReviewedAt, e.ReviewedByUserID, e.QuarantinedAt, e.RemovedAt, string(e.Kind), (*int16)(e.LabelsOverride))
}

// Entry is a tool, a prompt, the instructions or the resources of a connection, as last reviewed.
// VersionHash and SchemaHash are those of the upstream's current version.
type Entry struct {
	ID            ids.UUID             `json:"id"`
	CompanyID     ids.UUID             `json:"companyId"`
	ApplicationID ids.UUID             `json:"applicationId"`
	ConnectionID  ids.UUID             `json:"connectionId"`
	EntryKind     connectors.EntryKind `json:"entryKind"`
	Name          string               `json:"name"`
	ToolName      string               `json:"toolName"` // alias of Name
	GatewayName   string               `json:"gatewayToolName"`
	Scope         string               `json:"scope"`

	Title        jsontext.Value `json:"title"`
	Description  string         `json:"description"`
	InputSchema  jsontext.Value `json:"inputSchema"`
	OutputSchema jsontext.Value `json:"outputSchema"`
	Annotations  jsontext.Value `json:"annotations"`
	SchemaError  *string        `json:"schemaProblem"`

	RiskLevel     policy.Risk  `json:"riskLevel"`
	RiskOverride  *policy.Risk `json:"riskOverride"`
	IsReadOnly    bool         `json:"isReadOnly"`
	IsWrite       bool         `json:"isWrite"`
	IsDestructive bool         `json:"isDestructive"`

	Labels         []string `json:"labels"`         // the data-flow labels in effect
	LabelsOverride []string `json:"labelsOverride"` // empty if Labels are the defaults

	Status             string     `json:"status"`
	VersionHash        string     `json:"versionHash"`
	SchemaHash         string     `json:"schemaHash"`
	Change             *Change    `json:"change"`
	PendingReviewSince *time.Time `json:"heldSince"`
	ReviewedAt         *time.Time `json:"reviewedAt"`
	ReviewedByUserID   ids.UUID   `json:"reviewedByUserId"`
	QuarantinedAt      *time.Time `json:"quarantinedAt"`
	QuarantineReason   *string    `json:"quarantineReason"`
	RemovedAt          *time.Time `json:"removedAt"`
	AddedAt            time.Time  `json:"addedAt"`
	FirstSeenAt        time.Time  `json:"firstSeenAt"`
	LastSeenAt         *time.Time `json:"lastSeenAt"`
	CreatedAt          time.Time  `json:"createdAt"`
	UpdatedAt          time.Time  `json:"updatedAt"`
}

// Change describes how a quarantined tool differs from its reviewed version.
type Change struct {
	ReviewedVersionHash string         `json:"reviewedVersionHash"`
	Definition          jsontext.Value `json:"definition"` // the upstream's current definition
	Diff                []Difference   `json:"diff"`
}

func (e *entryRow) toEntry(c Connection) Entry {
	d := parseDefinition(e.Definition)
	view := Entry{
		ID: e.ID, CompanyID: e.CompanyID, ApplicationID: e.ApplicationID, ConnectionID: e.ConnectionID, EntryKind: e.Kind,
		Name: e.Name, ToolName: e.Name, GatewayName: e.GatewayName, Scope: formatScope(c.Key, e.Name),
		Title: d.Title, Description: jsonapi.GetString(d.Description), InputSchema: d.getInputSchema(), OutputSchema: d.OutputSchema,
		Annotations: jsonapi.CoalesceObject(d.Annotations), SchemaError: e.SchemaError,
		RiskLevel: e.RiskLevel, RiskOverride: e.RiskOverride,
		IsReadOnly: e.RiskLevel.IsRead(), IsWrite: e.RiskLevel.IsWrite(), IsDestructive: e.RiskLevel.IsDestructive(),
		Status: e.Status, VersionHash: e.UpstreamVersionHash, SchemaHash: e.SchemaHash,
		PendingReviewSince: e.PendingReviewSince, ReviewedAt: e.ReviewedAt, ReviewedByUserID: e.ReviewedByUserID, QuarantinedAt: e.QuarantinedAt, RemovedAt: e.RemovedAt,
		AddedAt: e.CreatedAt, FirstSeenAt: e.CreatedAt, LastSeenAt: cmp.Or(e.RemovedAt, c.LastCatalogRefreshAt), CreatedAt: e.CreatedAt, UpdatedAt: e.UpdatedAt,
	}
	view.Labels = newLabelContext(c).getLabels(e.Name, e.RiskLevel, e.Definition, e.LabelsOverride).ListNames()
	view.LabelsOverride = formatLabelsOverride(e.LabelsOverride)
	if e.Status == statusQuarantined {
		view.QuarantineReason = new("pending_review")
		view.Change = &Change{ReviewedVersionHash: e.VersionHash, Definition: e.UpstreamDefinition, Diff: appendDiff(nil, nil, e.Definition, e.UpstreamDefinition)}
	}
	return view
}

func formatScope(key, tool string) string { return key + "." + tool }

// maxDiffDepth is where a diff stops descending and shows whole values, so that its cost stays linear.
const maxDiffDepth = 12

// Difference is one field that was added, removed or changed.
type Difference struct {
	Path   []string       `json:"path"`
	Before jsontext.Value `json:"before,omitzero"`
	After  jsontext.Value `json:"after,omitzero"`
}

func appendDiff(diff []Difference, path []string, before, after jsontext.Value) []Difference {
	var previous, updated map[string]jsontext.Value
	if before.Kind() != '{' || after.Kind() != '{' || len(path) == maxDiffDepth || json.Unmarshal(before, &previous) != nil || json.Unmarshal(after, &updated) != nil {
		if hashCanonicalJSON(before) == hashCanonicalJSON(after) {
			return diff
		}
		return append(diff, Difference{Path: slices.Clone(path), Before: before, After: after})
	}
	union := maps.Clone(previous)
	maps.Copy(union, updated)
	for _, name := range slices.Sorted(maps.Keys(union)) {
		diff = appendDiff(diff, append(path, name), previous[name], updated[name])
	}
	return diff
}
