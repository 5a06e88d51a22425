package identity

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const (
	maxGroups = 2000
	// Sign-ins create no group in a company that has maxDiscoveredGroups, so that an admin can still create one.
	maxDiscoveredGroups = 1000
	maxListedUses       = 5 // in an error message
)

// Groups manages a company's groups and their members.
type Groups struct {
	Pool db.Store
	// FindUses returns the rules and gateways that depend on each of groups, by group ID.
	FindUses func(ctx context.Context, q db.Querier, companyID ids.UUID, groups ...Group) (map[ids.UUID][]GroupUse, error)
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Groups) WithTx(tx db.Store) *Groups { return &Groups{Pool: tx, FindUses: s.FindUses} }

// GroupFields are the writable fields of a group.
type GroupFields struct {
	Name        string  `json:"name" validate:"name"`
	Description *string `json:"description" validate:"omitnil,max=4000"`
	// ClaimValue makes a user a member if the OIDC groups claim of their last sign-in contained it.
	ClaimValue    *string    `json:"claimValue" validate:"omitnil,notblank,max=1000"`
	MemberUserIDs []ids.UUID `json:"memberUserIds" validate:"max=10000,dive,required"` // the manually added members
}

// Group is a named set of a company's users. Its members are the union of MemberUserIDs and ClaimUserIDs.
type Group struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	GroupFields
	ClaimUserIDs []ids.UUID `json:"claimUserIds"` // the members by ClaimValue
	MemberCount  int        `json:"memberCount"`
	Discovered   bool       `json:"discovered"` // a sign-in created it
	CreatedAt    time.Time  `json:"createdAt"`
	UpdatedAt    time.Time  `json:"updatedAt"`
}

// GroupUse is a policy, profile or gateway that depends on a group.
type GroupUse struct {
	Kind   string   `json:"kind"` // policy, profile or gateway
	ID     ids.UUID `json:"id"`
	Name   string   `json:"name"`
	ByName bool     `json:"byName"` // an expression depends on the group's name
}

// GroupDetail is a Group with its uses.
type GroupDetail struct {
	Group
	UsedBy []GroupUse `json:"usedBy"`
}

// selectGroups takes $1 the company ID, and $2 whether to read the lists of members.
const selectGroups = `
	SELECT id, company_id, name, description, claim_value, discovered, created_at, updated_at,
		ARRAY(SELECT user_id FROM group_members WHERE $2 AND group_id = g.id AND source = 'manual' ORDER BY 1) AS member_user_ids,
		ARRAY(SELECT user_id FROM group_members WHERE $2 AND group_id = g.id AND source = 'claim' ORDER BY 1) AS claim_user_ids,
		(SELECT count(DISTINCT user_id) FROM group_members WHERE group_id = g.id) AS member_count
	FROM groups g WHERE company_id = $1`

// GroupQuery is the input of ListGroups.
type GroupQuery struct {
	jsonapi.Paging
	OmitMembers bool `json:"-" query:"omitMembers"` // leaves MemberUserIDs and ClaimUserIDs empty
}

// GroupList is a page of groups.
type GroupList struct {
	Groups []Group `json:"groups"`
	jsonapi.Page
}

// ListGroups returns a page of the company's groups.
func (s *Groups) ListGroups(ctx context.Context, actor access.Actor, in GroupQuery) (list GroupList, err error) {
	rows, err := db.QueryAll[Group](ctx, s.Pool, selectGroups+` AND id > $3 ORDER BY id LIMIT $4`, actor.CompanyID, !in.OmitMembers, in.GetCursorArg(), in.GetLimitArg())
	list.Groups, list.Page = jsonapi.Paginate(in.Paging, rows, func(g Group) ids.UUID { return g.ID })
	return list, err
}

func findGroup(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Group, error) {
	return db.QueryOne[Group](ctx, q, "Group", selectGroups+` AND id = $3`, companyID, true, id)
}

// GetGroup returns a group with its uses.
func (s *Groups) GetGroup(ctx context.Context, actor access.Actor, in jsonapi.ByID) (GroupDetail, error) {
	group, err := findGroup(ctx, s.Pool, actor.CompanyID, in.ID)
	if err != nil {
		return GroupDetail{}, err
	}
	uses, err := s.FindUses(ctx, s.Pool, actor.CompanyID, group)
	return GroupDetail{Group: group, UsedBy: uses[group.ID]}, err
}

// groupChange is the audited state of a group. It lists the changed members, because a group can have thousands.
type groupChange struct {
	Name           string     `json:"name"`
	Description    *string    `json:"description"`
	ClaimValue     *string    `json:"claimValue"`
	AddedUserIDs   []ids.UUID `json:"addedUserIds,omitempty"`
	RemovedUserIDs []ids.UUID `json:"removedUserIds,omitempty"`
}

func newGroupChange(f GroupFields) groupChange {
	return groupChange{Name: f.Name, Description: f.Description, ClaimValue: f.ClaimValue}
}

// CreateGroup creates a group with its manual members.
func (s *Groups) CreateGroup(ctx context.Context, actor access.Actor, in GroupFields) (Group, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "group.created", func(tx pgx.Tx, entry *audit.Entry) (Group, error) {
		id, change := ids.New(), newGroupChange(in)
		inserted, err := tx.Exec(ctx, `
			INSERT INTO groups (id, company_id, name, description, claim_value)
			SELECT $1, $2, $3, $4, $5 WHERE (SELECT count(*) FROM groups WHERE company_id = $2) < $6`,
			id, actor.CompanyID, in.Name, in.Description, in.ClaimValue, maxGroups)
		if err != nil {
			return Group{}, convertGroupNameError(err, in.Name)
		} else if inserted.RowsAffected() == 0 {
			return Group{}, apierror.Conflict("too_many_groups", "A company can have at most %d groups: delete one first", maxGroups)
		}
		if err := replaceManualMembers(ctx, tx, actor.CompanyID, id, in.MemberUserIDs, &change); err != nil {
			return Group{}, err
		}
		*entry = audit.Entry{ID: id, After: change}
		return findGroup(ctx, tx, actor.CompanyID, id)
	})
}

func convertGroupNameError(err error, name string) error {
	if db.IsConstraintViolation(err, "group_name_taken") {
		return apierror.NameConflict("A group named %q already exists", name)
	}
	return err
}

// UpdateGroup changes a group. A change of ClaimValue removes the members that the old value added.
func (s *Groups) UpdateGroup(ctx context.Context, actor access.Actor, in jsonapi.Patch[GroupFields]) (Group, error) {
	return s.changeGroup(ctx, actor, in.ID, func(current Group) (GroupFields, error) { return in.Apply(current.GroupFields) })
}

// changeGroup stores the fields that edit returns. If they equal the stored ones, the config version does not change.
func (s *Groups) changeGroup(ctx context.Context, actor access.Actor, id ids.UUID, edit func(Group) (GroupFields, error)) (Group, error) {
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "group.updated", func(tx pgx.Tx, entry *audit.Entry) (Group, error) {
		current, err := findGroup(ctx, tx, actor.CompanyID, id)
		if err != nil {
			return current, err
		}
		next, err := edit(current)
		if err == nil && next.Name != current.Name {
			err = s.requireUnused(ctx, tx, current, "rename", func(use GroupUse) bool { return use.ByName })
		}
		if err != nil {
			return current, err
		}
		before, after := newGroupChange(current.GroupFields), newGroupChange(next)
		if err := replaceManualMembers(ctx, tx, actor.CompanyID, id, next.MemberUserIDs, &after); err != nil {
			return current, err
		}
		if jsonapi.HashContent(before) == jsonapi.HashContent(after) {
			return current, audit.ErrUnchanged
		}
		if _, err := tx.Exec(ctx, `
			WITH removed AS (
				DELETE FROM group_members WHERE group_id = $1 AND source = 'claim' AND (SELECT claim_value IS DISTINCT FROM $4 FROM groups WHERE id = $1)
			) UPDATE groups SET name = $2, description = $3, claim_value = $4, updated_at = now() WHERE id = $1`,
			id, next.Name, next.Description, next.ClaimValue); err != nil {
			return current, convertGroupNameError(err, next.Name)
		}
		*entry = audit.Entry{ID: id, Before: before, After: after}
		return findGroup(ctx, tx, actor.CompanyID, id)
	})
}

// DeleteGroup deletes a group that nothing uses. Otherwise the deletion could lift a block policy, or let a broader profile apply.
func (s *Groups) DeleteGroup(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Group, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "group.deleted", func(tx pgx.Tx, entry *audit.Entry) (Group, error) {
		group, err := findGroup(ctx, tx, actor.CompanyID, in.ID)
		if err == nil {
			err = s.requireUnused(ctx, tx, group, "delete", func(GroupUse) bool { return true })
		}
		if err != nil {
			return group, err
		}
		*entry = audit.Entry{ID: in.ID, Before: newGroupChange(group.GroupFields)}
		_, err = tx.Exec(ctx, `DELETE FROM groups WHERE id = $1`, in.ID)
		return group, err
	})
}

// requireUnused returns a conflict error if group has a use for which isAffected is true. verb is the rejected operation.
func (s *Groups) requireUnused(ctx context.Context, tx pgx.Tx, group Group, verb string, isAffected func(GroupUse) bool) error {
	uses, err := s.FindUses(ctx, tx, group.CompanyID, group)
	affected := slices.DeleteFunc(uses[group.ID], func(use GroupUse) bool { return !isAffected(use) })
	if err != nil || len(affected) == 0 {
		return err
	}
	var names []string
	for _, use := range affected[:min(len(affected), maxListedUses)] {
		names = append(names, "the "+use.Kind+` "`+use.Name+`"`)
	}
	return apierror.Conflict("group_in_use", "Cannot %s the group %q, because it is used by %s", verb, group.Name, strings.Join(names, ", ")).WithDetails(affected)
}
