package approval

import (
	"context"
	"fmt"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// Criteria selects the requests that match every non-empty field.
type Criteria struct {
	UserID       ids.UUID `json:"-" query:"userId"`                    // the requester, or the owner of a shared gateway token
	Client       string   `json:"-" query:"client" validate:"max=500"` // the name or ID of a gateway token or signed-in client
	AgentID      ids.UUID `json:"-" query:"agentId"`
	ConnectionID ids.UUID `json:"-" query:"connectionId"`
	Tool         string   `json:"-" query:"tool" validate:"max=1000"` // with or without the connection's key
	Risk         string   `json:"-" query:"risk" validate:"omitempty,oneof=read write destructive"`
	Search       string   `json:"-" query:"search" validate:"max=500"`
}

// buildCondition returns an SQL condition on the action request r for c, and args with its parameters appended. args[0] must be the company ID.
// The result of a search is valid only for requests in storedStatuses.
func (s *Service) buildCondition(ctx context.Context, actor access.Actor, c Criteria, storedStatuses []string, args []any) (string, []any, error) {
	text := strings.ToLower(strings.TrimSpace(c.Search))
	if text == "" {
		condition, args := c.buildFieldCondition(args)
		return condition, args, nil
	}
	matchedIDs, err := s.searchRequests(ctx, actor, c, storedStatuses, text)
	// IS TRUE makes the list a hashed subplan, so that the query still reads requests in index order and stops at its limit.
	return fmt.Sprintf(`(r.id IN (SELECT unnest($%d::uuid[]))) IS TRUE`, len(args)+1), append(args, matchedIDs), err
}

// buildFieldCondition is buildCondition for every field except Search.
func (c Criteria) buildFieldCondition(args []any) (string, []any) {
	var conditions []string
	add := func(isSet bool, format string, value any) {
		if isSet {
			args = append(args, value)
			conditions = append(conditions, fmt.Sprintf(format, len(args)))
		}
	}
	client, tool := strings.TrimSpace(c.Client), strings.TrimSpace(c.Tool)
	add(c.UserID != "", `coalesce(i.user_id, `+invocation.TokenOwnerSQL+`) = $%d`, c.UserID)
	add(client != "", `i.token_id = ANY (ARRAY(SELECT id FROM tokens WHERE company_id = $1 AND kind = 'gateway' AND lower($%d) IN (id::text, lower(name))))`, client)
	add(c.AgentID != "", `i.agent_id = $%d`, c.AgentID)
	add(c.ConnectionID != "", `i.connection_id = $%d`, c.ConnectionID)
	add(tool != "", `$%d::text IN (i.scope, i.upstream_tool_name)`, tool)
	add(c.Risk != "", `i.risk_level = ANY ($%d)`, policy.ListRiskLevels(c.Risk))
	if len(conditions) == 0 {
		return "true", args
	}
	return `(SELECT ` + strings.Join(conditions, " AND ") + ` FROM invocations i WHERE i.id = r.invocation_id)`, args
}
