package identity

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// NewGroupMembers is the input of AddGroupMembers. Its ID is the group's.
type NewGroupMembers struct {
	jsonapi.ByID
	UserIDs []ids.UUID `json:"userIds" validate:"min=1,max=10000,dive,required"`
}

// AddGroupMembers adds manual members to a group, and retains the others.
func (s *Groups) AddGroupMembers(ctx context.Context, actor access.Actor, in NewGroupMembers) (Group, error) {
	return s.changeGroup(ctx, actor, in.ID, func(group Group) (GroupFields, error) {
		group.MemberUserIDs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(group.MemberUserIDs, in.UserIDs))))
		return group.GroupFields, jsonapi.Validate(&group.GroupFields)
	})
}

// GroupMemberRef is the input of RemoveGroupMember.
type GroupMemberRef struct {
	GroupID ids.UUID `json:"-" path:"groupId"`
	UserID  ids.UUID `json:"-" path:"userId"`
}

// RemoveGroupMember removes a manual member. It rejects a user who is a member only by a claim, which the next sign-in would restore.
func (s *Groups) RemoveGroupMember(ctx context.Context, actor access.Actor, in GroupMemberRef) (Group, error) {
	return s.changeGroup(ctx, actor, in.GroupID, func(group Group) (GroupFields, error) {
		if !slices.Contains(group.MemberUserIDs, in.UserID) && slices.Contains(group.ClaimUserIDs, in.UserID) {
			return GroupFields{}, apierror.Conflict("member_by_claim", "The identity provider lists this user in the group. Remove them there, or suspend the member")
		}
		group.MemberUserIDs = slices.DeleteFunc(slices.Clone(group.MemberUserIDs), func(id ids.UUID) bool { return id == in.UserID })
		return group.GroupFields, nil
	})
}

// replaceManualMembers makes userIDs the manual members of groupID, and records the difference in change.
func replaceManualMembers(ctx context.Context, tx pgx.Tx, companyID, groupID ids.UUID, userIDs []ids.UUID, change *groupChange) error {
	nonMemberIDs, err := db.QueryValues[ids.UUID](ctx, tx, `
		SELECT unnest($2::uuid[]) EXCEPT SELECT principal_id FROM memberships WHERE company_id = $1 AND principal_type = 'user'`, companyID, userIDs)
	if err != nil {
		return err
	} else if len(nonMemberIDs) > 0 {
		return apierror.Unprocessable("The user %s is not a member of this company", nonMemberIDs[0])
	}
	return tx.QueryRow(ctx, `
		WITH added AS (
			INSERT INTO group_members (company_id, group_id, user_id, source) SELECT $1, $2, unnest($3::uuid[]), 'manual'
			ON CONFLICT DO NOTHING RETURNING user_id
		), removed AS (
			DELETE FROM group_members WHERE group_id = $2 AND source = 'manual' AND user_id NOT IN (SELECT unnest($3::uuid[])) RETURNING user_id
		) SELECT ARRAY(SELECT user_id FROM added), ARRAY(SELECT user_id FROM removed)`,
		companyID, groupID, userIDs).Scan(&change.AddedUserIDs, &change.RemovedUserIDs)
}
