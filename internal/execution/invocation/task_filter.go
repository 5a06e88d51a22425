package invocation

import (
	"fmt"
	"slices"
	"time"

	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// taskFilter is a result filter that applied when a call was sent. It is part of upstreamTask, so its JSON keys must not change.
type taskFilter struct {
	PolicyID ids.UUID            `json:"policyId"`
	SavedAt  time.Time           `json:"savedAt"`
	Config   redact.FilterConfig `json:"config"`
}

func listTaskFilters(filters []policy.ResultFilter) (stored []taskFilter) {
	for _, f := range filters {
		if !f.Shadow {
			stored = append(stored, taskFilter{PolicyID: f.PolicyID, SavedAt: f.SavedAt, Config: f.Config})
		}
	}
	return stored
}

// loadTaskFilters returns the filters that apply to c now, and those that applied when it was sent.
// So neither a new policy is missed, nor one whose time window has ended or whose tool was deleted.
func (c *call) loadTaskFilters(snap *snapshot.Snapshot) (*resultFilters, error) {
	var filters []policy.ResultFilter
	tool := snap.Catalog.FindByEntryID(c.EntryID)
	if tool != nil {
		filters = snap.Engine.ListResultFilters(policy.Call{Tool: &tool.Tool, Caller: snap.BuildCaller(c.GetCaller()), Arguments: c.arguments}, time.Now())
	}
	for _, stored := range c.task.Filters {
		if slices.ContainsFunc(filters, func(f policy.ResultFilter) bool {
			return f.PolicyID == stored.PolicyID && f.SavedAt.Equal(stored.SavedAt) && !f.Shadow
		}) {
			continue
		}
		filter, err := redact.CompileFilter(stored.Config)
		if err != nil {
			return nil, fmt.Errorf("compile the task's result filter %s: %w", stored.PolicyID, err)
		}
		filters = append(filters, policy.ResultFilter{Filter: filter, PolicyID: stored.PolicyID, SavedAt: stored.SavedAt})
	}
	return newResultFilters(filters, tool), nil
}
