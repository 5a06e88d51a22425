package snapshot

import (
	"context"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// GetUserGroups returns the groups of userID, or nil if the user has none.
func (s *Snapshot) GetUserGroups(userID ids.UUID) *policy.Groups { return s.groupsByUser[userID] }

// loadGroups returns the groups of each of the company's users, in the order of their names.
func loadGroups(ctx context.Context, q db.Querier, companyID ids.UUID) (map[ids.UUID]*policy.Groups, error) {
	groups, err := db.QueryAll[struct {
		ID      ids.UUID
		Name    string
		UserIDs []ids.UUID
	}](ctx, q, `
		SELECT id, name, ARRAY(SELECT DISTINCT user_id FROM group_members WHERE group_id = g.id) AS user_ids
		FROM groups g WHERE company_id = $1 ORDER BY name`, companyID)
	groupsByUser := map[ids.UUID]*policy.Groups{}
	for _, group := range groups {
		for _, userID := range group.UserIDs {
			if groupsByUser[userID] == nil {
				groupsByUser[userID] = &policy.Groups{}
			}
			groupsByUser[userID].Add(group.ID, group.Name)
		}
	}
	return groupsByUser, err
}
