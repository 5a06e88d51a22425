package approval

import "toolgate/internal/access"

// concernsUserSQL tests that the user $2 requested the call i, or that a quorum of its request r names that user or one of their groups.
const concernsUserSQL = `$2 IN (i.user_id, i.identity_owner_id) OR EXISTS (
	SELECT FROM json_array_elements(CASE json_typeof(r.approval_state->'quorums') WHEN 'array' THEN r.approval_state->'quorums' END) quorum,
		unnest('{approverUserIds,approverGroupIds,escalationUserIds,escalationGroupIds}'::text[]) list_name
	WHERE (quorum->list_name)::jsonb ?| ARRAY(SELECT group_id::text FROM group_members WHERE company_id = $1 AND user_id = $2 UNION SELECT $2::uuid::text))`

// isVisibleSQL tests that the user $2 of the company $1, who is an admin if $3 is true, may see the request r of the call i.
var isVisibleSQL = access.BuildCanSeeSQL("i.identity_owner_id", "$2", "$3") + ` AND ($3
	OR NOT EXISTS (SELECT FROM memberships WHERE company_id = $1 AND principal_id = $2 AND membership_role = 'caller') OR ` + concernsUserSQL + `)`
