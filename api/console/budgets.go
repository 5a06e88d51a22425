package console

import (
	"slices"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// loadBudgetUsage returns the usage of each enabled budget by policy ID. It reads nothing if displayed has no budget.
func (h policyHandler) loadBudgetUsage(rc *requestContext, displayed ...rules.Policy) (map[ids.UUID]*rules.BudgetUsage, error) {
	if !slices.ContainsFunc(displayed, func(p rules.Policy) bool { return p.PolicyType == policy.TypeBudget }) {
		return nil, nil
	}
	list, err := callService(rc, h.rules.ListBudgetUsage, jsonapi.None{})
	usage := map[ids.UUID]*rules.BudgetUsage{}
	for _, budget := range list.Budgets {
		usage[budget.PolicyID] = &budget
	}
	return usage, err
}

// rememberOption is one value of the approval card's rememberForSeconds control.
type rememberOption struct {
	Seconds int
	Label   string
}

// ListRememberOptions returns the durations for which the current user may allow the request's tool.
func (c requestCard) ListRememberOptions() []rememberOption {
	options := []rememberOption{{15 * 60, "15 minutes"}, {60 * 60, "1 hour"}, {8 * 60 * 60, "8 hours"}, {24 * 60 * 60, "1 day"}}
	return slices.DeleteFunc(options, func(o rememberOption) bool { return o.Seconds > c.MaxRememberSeconds })
}
