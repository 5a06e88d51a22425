package rules

import (
	"context"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// ListApprovers returns the users who are not viewers, suspended or archived. It includes invited users, who can decide after they join.
func ListApprovers(ctx context.Context, q db.Querier, companyID ids.UUID) ([]policy.Approver, error) {
	return db.QueryAll[policy.Approver](ctx, q, `
		SELECT u.id AS user_id, member.is_admin, member.is_admin OR c.approvers = 'members' AS decides_shared_calls,
			m.membership_role = 'caller' AND NOT member.is_admin AS has_caller_role,
			ARRAY(SELECT DISTINCT group_id FROM group_members WHERE company_id = $1 AND user_id = u.id) AS group_ids
		FROM memberships m JOIN users u ON u.id = m.principal_id JOIN companies c ON c.id = m.company_id,
			LATERAL (SELECT u.instance_admin OR m.membership_role IN ('owner', 'admin') AS is_admin) member
		WHERE m.company_id = $1 AND (u.instance_admin OR m.status IN ('pending', 'active') AND m.membership_role <> 'viewer')`, companyID)
}
