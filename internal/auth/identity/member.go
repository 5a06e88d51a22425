package identity

import (
	"context"
	"encoding/json/jsontext"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Grant gives a member a permission key. Scope restricts tools:use, and is stored unmodified.
type Grant struct {
	PermissionKey access.Permission `json:"permissionKey" validate:"oneof=tools:admin tools:manage_runtime tools:view_audit tools:manage_connections tools:use tools:run_agents"`
	Scope         jsontext.Value    `json:"scope"`
}

// MemberFields are the writable fields of a membership. The role "member" is an alias of operator.
type MemberFields struct {
	Name           string      `json:"name"`
	Email          *string     `json:"email"` // can change only while the user has no credentials
	MembershipRole access.Role `json:"membershipRole" validate:"oneof=owner admin operator member viewer caller"`
	Status         string      `json:"status" validate:"oneof=pending active suspended archived"`
}

// Member is a user's or an agent's membership in a company.
type Member struct {
	ID            ids.UUID `json:"id"`
	CompanyID     ids.UUID `json:"companyId"`
	PrincipalType string   `json:"principalType"`
	PrincipalID   ids.UUID `json:"principalId"`
	UserID        ids.UUID `json:"userId"`
	MemberFields
	InvitedUntil *time.Time `json:"invitedUntil"` // the invitation's expiry, for a user who has never signed in
	Grants       []Grant    `json:"grants"`
	// ReadOnlyPermissions are the granted keys that permit only reads, because the member is a viewer.
	ReadOnlyPermissions []access.Permission `json:"readOnlyPermissions" db:"-"`
	// CreatedTokenCount counts the valid agent keys and gateway tokens that this member created. Archiving the member revokes them.
	CreatedTokenCount int       `json:"createdTokenCount"`
	CreatedAt         time.Time `json:"createdAt"`
	UpdatedAt         time.Time `json:"updatedAt"`
	// Ended is set only in the response to the request that archives the member.
	Ended *EndedAccess `json:"ended,omitzero" db:"-"`
}

// validTokenPredicate is an SQL condition on the row t of tokens.
const validTokenPredicate = `t.revoked_at IS NULL AND (t.expires_at IS NULL OR t.expires_at > now())`

const selectMembers = `
	SELECT m.id, m.company_id, m.principal_type, m.principal_id, u.id AS user_id, coalesce(u.name, a.name) AS name, u.email,
		m.membership_role, m.status, u.invited_until, m.grants, m.created_at, m.updated_at,
		(SELECT count(*) FROM tokens t WHERE t.creator_id = u.id AND t.company_id = $1 AND t.kind IN ('agent', 'gateway')
			AND ` + validTokenPredicate + `) AS created_token_count
	FROM memberships m LEFT JOIN users u ON u.id = m.principal_id LEFT JOIN agents a ON a.id = m.principal_id
	WHERE m.company_id = $1`

// MemberList is a page of members.
type MemberList struct {
	Members []Member `json:"members"`
	jsonapi.Page
}

// ListMembers returns a page of the company's users and agents.
func (s *Members) ListMembers(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list MemberList, err error) {
	rows, err := db.QueryAll[Member](ctx, s.Pool, selectMembers+` AND m.id > $2 ORDER BY m.id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	for i := range rows {
		rows[i].setReadOnlyPermissions()
	}
	list.Members, list.Page = jsonapi.Paginate(in, rows, func(m Member) ids.UUID { return m.ID })
	return list, err
}

func findMember(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Member, error) {
	member, err := db.QueryOne[Member](ctx, q, "Member", selectMembers+` AND m.id = $2`, companyID, id)
	member.setReadOnlyPermissions()
	return member, err
}

func (m *Member) setReadOnlyPermissions() {
	for _, grant := range m.Grants {
		if m.GetRestriction(grant.PermissionKey) != "" && !slices.Contains(m.ReadOnlyPermissions, grant.PermissionKey) {
			m.ReadOnlyPermissions = append(m.ReadOnlyPermissions, grant.PermissionKey)
		}
	}
}

func insertMembership(ctx context.Context, tx pgx.Tx, companyID ids.UUID, principalType string, principalID ids.UUID, role access.Role) (ids.UUID, error) {
	return db.QueryValue[ids.UUID](ctx, tx, `
		INSERT INTO memberships (id, company_id, principal_type, principal_id, membership_role, status)
		VALUES ($1, $2, $3, $4, $5, 'active') RETURNING id`, ids.New(), companyID, principalType, principalID, normalizeRole(role))
}

func normalizeRole(role access.Role) access.Role {
	if role == "member" {
		return access.Operator
	}
	return role
}

// requireAdminForRoles rejects a non-admin actor if roles include owner or admin, so tools:admin cannot add or remove an admin.
func requireAdminForRoles(actor access.Actor, roles ...access.Role) error {
	if !actor.IsAdmin() && (slices.Contains(roles, access.Owner) || slices.Contains(roles, access.AdminRole)) {
		return apierror.Forbidden("Only an admin can create or change an admin")
	}
	return nil
}

// UpdateMember changes a member's name, email address, role or status. Archiving a member also revokes their tokens and cancels their waiting calls.
func (s *Members) UpdateMember(ctx context.Context, actor access.Actor, in jsonapi.Patch[MemberFields]) (Member, error) {
	var ended *EndedAccess
	member, err := s.changeMember(ctx, actor, "member.updated", in.ID, func(tx pgx.Tx, current Member) error {
		next, err := in.Apply(current.MemberFields)
		if err == nil {
			err = requireAdminForRoles(actor, current.MembershipRole, next.MembershipRole)
		}
		if err != nil {
			return err
		}
		if next.MembershipRole = normalizeRole(next.MembershipRole); reflect.DeepEqual(next, current.MemberFields) {
			return audit.ErrUnchanged
		}
		if err := s.updateAccount(ctx, tx, actor, current, next); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, `UPDATE memberships SET membership_role = $3, status = $4, updated_at = now() WHERE company_id = $1 AND id = $2`,
			actor.CompanyID, in.ID, next.MembershipRole, next.Status); err != nil {
			return err
		}
		if current.IsActiveAdmin() && !next.IsActiveAdmin() {
			if err := requireRemainingAdmin(ctx, tx, actor); err != nil {
				return err
			}
		}
		switch wasArchived, isArchived := current.Status == "archived", next.Status == "archived"; {
		case isArchived && !wasArchived:
			ended, err = s.endAccess(ctx, tx, actor, current)
		case wasArchived && !isArchived:
			err = revokeTokensMintedWhileArchived(ctx, tx, actor, current.UserID)
		}
		return err
	})
	member.Ended = ended
	return member, err
}

// IsActiveAdmin reports whether the member is an active owner or admin.
func (f MemberFields) IsActiveAdmin() bool {
	return f.Status == "active" && (f.MembershipRole == access.Owner || f.MembershipRole == access.AdminRole)
}

// requireRemainingAdmin returns an error unless the company has an active owner or admin who can authenticate.
// An unaccepted invitation counts only if the actor is an instance admin, who retains access and can replace it.
func requireRemainingAdmin(ctx context.Context, q db.Querier, actor access.Actor) error {
	hasAdmin, err := db.QueryValue[bool](ctx, q, `
		SELECT EXISTS (SELECT FROM memberships m
			WHERE company_id = $1 AND principal_type = 'user' AND status = 'active' AND membership_role IN ('owner', 'admin') AND ($2
				OR EXISTS (SELECT FROM passwords WHERE user_id = m.principal_id)
				OR EXISTS (SELECT FROM sso_accounts WHERE user_id = m.principal_id)
				OR EXISTS (SELECT FROM tokens t WHERE t.user_id = m.principal_id AND t.kind IN ('board', 'browser') AND `+validTokenPredicate+`)))`,
		actor.CompanyID, actor.InstanceAdmin)
	if err == nil && !hasAdmin {
		return apierror.Conflict("last_admin", "A company needs at least one active owner or admin who can sign in. An unaccepted invitation does not count")
	}
	return err
}

// NewGrants is the input of SetPermissions.
type NewGrants struct {
	jsonapi.ByID
	Grants []Grant `json:"grants" validate:"required,max=200,dive"`
}

// SetPermissions replaces all of a member's permission grants.
func (s *Members) SetPermissions(ctx context.Context, actor access.Actor, in NewGrants) (Member, error) {
	return s.changeMember(ctx, actor, "member.permissions_updated", in.ID, func(tx pgx.Tx, current Member) error {
		if slices.Equal(encodeGrants(current.Grants), encodeGrants(in.Grants)) {
			return audit.ErrUnchanged
		}
		_, err := tx.Exec(ctx, `UPDATE memberships SET grants = $3, updated_at = now() WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID, in.Grants)
		return err
	})
}

// encodeGrants returns the grants as sorted JSON texts, for a comparison that ignores their order.
func encodeGrants(grants []Grant) []string {
	encoded := make([]string, len(grants))
	for i, grant := range grants {
		encoded[i] = string(jsonapi.MustMarshal(grant))
	}
	slices.Sort(encoded)
	return encoded
}

// viewerRestrictions describes the remaining effect of each permission for a viewer, whose writes are all rejected.
var viewerRestrictions = map[access.Permission]string{
	access.ToolsAdmin:        "Only reads gateways, keys and channels. Changes are rejected",
	access.ManageConnections: "Only reads app alerts and test-call access. Changes and test calls are rejected",
	access.ManageRuntime:     "Only reads runtimes. Stopping and restarting are rejected",
	access.UseTools:          "Only reads test-call access. Calls and test calls are rejected",
	access.RunAgents:         "Has no effect. Runs are rejected",
}

// GetRestriction describes how the member's role limits a permission, or returns "" if the permission has its full effect.
func (m Member) GetRestriction(key access.Permission) string {
	if m.MembershipRole != access.Viewer {
		return ""
	}
	return viewerRestrictions[key]
}

func (s *Members) changeMember(ctx context.Context, actor access.Actor, action string, id ids.UUID, change func(pgx.Tx, Member) error) (Member, error) {
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, action, func(tx pgx.Tx, entry *audit.Entry) (Member, error) {
		before, err := findMember(ctx, tx, actor.CompanyID, id)
		if err != nil {
			return before, err
		}
		if err := change(tx, before); err != nil {
			return before, err
		}
		after, err := findMember(ctx, tx, actor.CompanyID, id)
		*entry = audit.Entry{ID: id, Before: before, After: after}
		return after, err
	})
}

// RequireUsers returns a validation error for field unless each of userIDs is an active member of the company.
func RequireUsers(ctx context.Context, q db.Querier, companyID ids.UUID, field string, userIDs ...ids.UUID) error {
	nonMemberIDs, err := db.QueryValues[ids.UUID](ctx, q, `
		SELECT unnest($2::uuid[])
		EXCEPT SELECT principal_id FROM memberships WHERE company_id = $1 AND principal_type = 'user' AND status = 'active'`, companyID, userIDs)
	if err == nil && len(nonMemberIDs) > 0 {
		return apierror.Unprocessable("%s: %s is not an active member of this company", field, nonMemberIDs[0])
	}
	return err
}
