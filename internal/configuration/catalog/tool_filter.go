package catalog

import (
	"encoding/json/v2"
	"time"

	"toolgate/connectors"
)

// getToolFilter returns the includeTools and excludeTools of the connection's config.
func (c Connection) getToolFilter() (filter connectors.ToolFilter) {
	_ = json.Unmarshal(c.Config, &filter) // the connector has validated the config
	return filter
}

// isFilteredOut reports whether filter excludes the catalog entry name. It applies only to tools.
func isFilteredOut(filter connectors.ToolFilter, name string) bool {
	return !filter.Allows(name) && connectors.GetEntryKind(name) == connectors.ToolEntry
}

// newExcludedEntry returns a removed entry that stores the definition of a generated tool that the filter omits, so that the connector
// can reject another tool's arguments that select its operation. It is pending review. placeholder may be nil.
func newExcludedEntry(c Connection, tool upstreamTool, placeholder *entryRow, now time.Time) *entryRow {
	e := newEntry(c, tool, now)
	if placeholder != nil {
		e.ID, e.GatewayName, e.BareName, e.RiskOverride = placeholder.ID, placeholder.GatewayName, placeholder.BareName, placeholder.RiskOverride
	}
	e.PendingReviewSince = &now
	e.markRemoved(now)
	return e
}
