package reporting

import (
	"context"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// DataFlowShadowReport is a page of the connections whose built-in data-flow rule is in shadow mode.
type DataFlowShadowReport struct {
	Connections []ConnectionShadowReport `json:"connections"`
	jsonapi.Page
}

// ConnectionShadowReport counts the allowed calls for which one connection's rule would have required approval.
type ConnectionShadowReport struct {
	ConnectionID ids.UUID        `json:"connectionId"`
	Key          string          `json:"key"`
	Name         string          `json:"name"`
	Changed      int64           `json:"changed"`
	Examples     []ShadowExample `json:"examples" db:"-"` // the most recent calls
}

// GetDataFlowShadowReport omits archived connections.
func (s *Service) GetDataFlowShadowReport(ctx context.Context, actor access.Actor, in jsonapi.Paging) (report DataFlowShadowReport, err error) {
	in = in.WithDefaultLimit()
	rows, err := db.QueryAll[ConnectionShadowReport](ctx, s.Pool, `
		SELECT id AS connection_id, key, name, (SELECT coalesce(sum(call_count), 0)::bigint FROM shadow_counts WHERE policy_id = c.id) AS changed
		FROM connections c WHERE company_id = $1 AND data_flow = 'shadow' AND status <> 'archived' AND id > $2 ORDER BY id LIMIT $3`,
		actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	report.Connections, report.Page = jsonapi.Paginate(in, rows, func(c ConnectionShadowReport) ids.UUID { return c.ConnectionID })
	for i := 0; i < len(report.Connections) && err == nil; i++ {
		if c := &report.Connections[i]; c.Changed > 0 {
			c.Examples, err = s.listShadowExamples(ctx, actor, ShadowReport{PolicyID: c.ConnectionID, Since: policy.ConnectionRuleVersion})
		}
	}
	return report, err
}
