package approval

import (
	"context"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// maxGroups is the number of largest groups that ListGroups returns.
const maxGroups = 200

// GroupQuery is the input of ListGroups.
type GroupQuery struct {
	Criteria
	GroupBy string `json:"-" query:"groupBy" validate:"omitempty,oneof=caller tool"` // caller, the default, groups by tool and caller
}

// Group counts the pending requests of one tool and, unless they are grouped by tool alone, one agent or client.
type Group struct {
	Tool            string    `json:"tool"`
	RiskLevel       string    `json:"riskLevel"`
	AgentID         ids.UUID  `json:"agentId"`
	AgentName       *string   `json:"agentName"`
	ClientID        ids.UUID  `json:"clientId"`
	ClientName      *string   `json:"clientName"`
	UserID          ids.UUID  `json:"userId"` // the client's user or owner
	UserName        *string   `json:"userName"`
	RequestCount    int       `json:"requestCount"`
	OldestCreatedAt time.Time `json:"oldestCreatedAt"`
	NextExpiresAt   time.Time `json:"nextExpiresAt"`

	TotalGroupCount   int `json:"-"`
	TotalRequestCount int `json:"-"`
}

// GroupList has the largest groups first. Its counts include the groups after the first maxGroups.
type GroupList struct {
	Groups       []Group `json:"groups"`
	GroupCount   int     `json:"groupCount"`
	RequestCount int     `json:"requestCount"`
}

// ListGroups groups the pending requests that actor may see and that match in.
func (s *Service) ListGroups(ctx context.Context, actor access.Actor, in GroupQuery) (list GroupList, err error) {
	condition, args, err := s.buildCondition(ctx, actor, in.Criteria, []string{"pending"}, []any{actor.CompanyID, actor.UserID, actor.IsAdmin(), in.GroupBy != "tool", maxGroups})
	if err != nil {
		return list, err
	}
	// The requests are first grouped by token, so that revocation is checked once for each group. OFFSET 0 prevents the check's pushdown.
	list.Groups, err = db.QueryAll[Group](ctx, s.Pool, `
		WITH by_token AS (
			SELECT i.company_id, i.scope, i.risk_level, i.token_kind, i.token_id, i.root_id, i.agent_id, i.user_id, i.gateway_id,
				count(*) AS request_count, min(r.created_at) AS created_at, min(r.expires_at) AS expires_at
			FROM (SELECT * FROM action_requests r WHERE `+visibleRequestsSQL+` AND status = 'pending' AND expires_at > now() AND `+condition+`) r,
				LATERAL (SELECT * FROM invocations WHERE id = r.invocation_id LIMIT 1) i
			GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9 OFFSET 0
		), by_caller AS (
			SELECT i.scope AS tool, i.risk_level, CASE WHEN $4 THEN i.agent_id END AS agent_id,
				CASE WHEN $4 AND i.token_kind = 'gateway' THEN i.token_id END AS client_id,
				CASE WHEN $4 AND i.token_kind = 'gateway' THEN coalesce(i.user_id, `+invocation.TokenOwnerSQL+`) END AS user_id,
				sum(request_count)::int AS request_count, min(created_at) AS oldest_created_at, min(expires_at) AS next_expires_at
			FROM by_token i WHERE NOT `+invocation.CallerRevokedSQL+` GROUP BY 1, 2, 3, 4, 5
		)
		SELECT g.*, (SELECT name FROM agents WHERE id = g.agent_id) AS agent_name, (SELECT name FROM tokens WHERE id = g.client_id) AS client_name,
			(SELECT name FROM users WHERE id = g.user_id) AS user_name, count(*) OVER () AS total_group_count, sum(request_count) OVER () AS total_request_count
		FROM by_caller g ORDER BY request_count DESC, oldest_created_at LIMIT $5`, args...)
	if len(list.Groups) > 0 {
		list.GroupCount, list.RequestCount = list.Groups[0].TotalGroupCount, list.Groups[0].TotalRequestCount
	}
	return list, err
}
