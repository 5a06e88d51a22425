package catalog

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Grants manages the grants of connections, with their audiences, delegations and OAuth consents.
type Grants struct {
	pool   db.Store
	loader *Loader
	tokens TokenSource
}

// Values of GrantFields.Kind.
const (
	kindOrganization = "organization"
	kindPersonal     = "user"
)

// Tenant is a label for a grant's account at the provider.
type Tenant struct {
	Name       string `json:"name,omitzero" validate:"max=200"`
	ExternalID string `json:"externalId,omitzero" validate:"max=400"`
}

// GrantFields are the fields that are set when a grant is created.
type GrantFields struct {
	Kind                 string      `json:"kind" validate:"oneof=organization user"`
	ProviderTenant       *Tenant     `json:"providerTenant"`
	CredentialSecretRefs []SecretRef `json:"credentialSecretRefs" validate:"max=200,unique=ConfigPath,dive"`
	IsDefault            bool        `json:"isDefault"`
}

// Authorization contains the OAuth state of a grant.
type Authorization struct {
	Scopes             []string   `json:"scopes"`
	AuthorizedByUserID ids.UUID   `json:"authorizedByUserId"`
	AuthorizedAt       *time.Time `json:"authorizedAt"`
	StatusReason       *string    `json:"statusReason"`    // set with the status needs_reauthorization
	AccessExpiresAt    *time.Time `json:"accessExpiresAt"` // set if the provider issued an expiring token and no refresh token
	AuthorizationID    ids.UUID   `json:"-"`               // regenerated whenever the tokens may belong to a different account
	SealedTokens       []byte     `json:"-"`
	RefreshingUntil    *time.Time `json:"-"`
}

// Grant is an upstream identity on a connection. It belongs to the organization or to one member.
type Grant struct {
	ID           ids.UUID `json:"id"`
	CompanyID    ids.UUID `json:"companyId"`
	ConnectionID ids.UUID `json:"connectionId"`
	GrantFields
	Authorization
	SubjectUserID   ids.UUID          `json:"subjectUserId"`
	Status          string            `json:"status"`
	MemberUserIDs   []ids.UUID        `json:"memberUserIds"`
	Members         []GrantMember     `json:"members"`
	Delegations     []Delegation      `json:"delegations"`
	Capabilities    GrantCapabilities `json:"capabilities"`
	LastUsedAt      *time.Time        `json:"lastUsedAt"`
	RevokedAt       *time.Time        `json:"revokedAt"`
	RevokedByUserID ids.UUID          `json:"revokedByUserId"`
	CreatedByUserID ids.UUID          `json:"createdByUserId"`
	CreatedAt       time.Time         `json:"createdAt"`
	UpdatedAt       time.Time         `json:"updatedAt"`
}

// GrantMember is a current or eligible member of a grant's audience.
type GrantMember struct {
	UserID ids.UUID `json:"userId"`
	Name   string   `json:"name"`
	Email  *string  `json:"email"`
}

// GrantCapabilities are the caller's permissions on one grant.
type GrantCapabilities struct {
	CanRevoke       bool `json:"canRevoke"`
	CanEditAudience bool `json:"canEditAudience"`
}

var selectGrants = `
	SELECT ` + db.ListColumns[Grant]("g", "members", "delegations", "capabilities") + `,
		(SELECT coalesce(json_agg(json_build_object('userId', id, 'name', name, 'email', email) ORDER BY id), '[]')
			FROM users WHERE id = ANY (g.member_user_ids)) AS members,
		(SELECT coalesce(json_agg(json_build_object('id', id, 'companyId', company_id, 'grantId', grant_id, 'agentId', agent_id,
				'createdByUserId', created_by_user_id, 'createdAt', created_at) ORDER BY id), '[]')
			FROM grant_delegations WHERE grant_id = g.id) AS delegations
	FROM connection_grants g WHERE company_id = $1`

// listUnrevokedGrants returns the unrevoked grants of connectionID, or of the whole company if connectionID is empty.
func listUnrevokedGrants(ctx context.Context, q db.Querier, companyID, connectionID ids.UUID) ([]Grant, error) {
	return db.QueryAll[Grant](ctx, q, selectGrants+` AND connection_id = coalesce($2, connection_id) AND status <> 'revoked' ORDER BY id`, companyID, connectionID)
}

func findGrant(ctx context.Context, q db.Querier, actor access.Actor, c Connection, id ids.UUID) (Grant, error) {
	g, err := db.QueryOne[Grant](ctx, q, "Grant", selectGrants+` AND connection_id = $2 AND id = $3`, c.CompanyID, c.ID, id)
	g.Capabilities = g.getCapabilities(actor, c)
	return g, err
}

func (g Grant) getCapabilities(actor access.Actor, c Connection) GrantCapabilities {
	canManage := !actor.IsReadOnly() && g.Status != statusRevoked && (canConfigure(actor, c.CreatedByUserID) || canConfigure(actor, g.CreatedByUserID) || g.SubjectUserID == actor.UserID)
	return GrantCapabilities{CanRevoke: canManage, CanEditAudience: canManage && g.Kind == kindOrganization}
}

// GrantList is a page of the connection's grants that are visible to the caller.
type GrantList struct {
	Connection struct {
		ID  ids.UUID `json:"id"`
		UID string   `json:"uid"`
	} `json:"connection"`
	Grants       []Grant `json:"grants"`
	Capabilities struct {
		CanConfigure               bool `json:"canConfigure"`
		CanConnectAsCurrentUser    bool `json:"canConnectAsCurrentUser"`
		CanViewOtherPersonalGrants bool `json:"canViewOtherPersonalGrants"`
	} `json:"capabilities"`
	CurrentUserID ids.UUID      `json:"currentUserId"`
	Members       []GrantMember `json:"members"` // eligible audience members; set only for a connection manager
	jsonapi.Page
}

// ConnectionPageRequest requests one page of a list that belongs to a connection.
type ConnectionPageRequest struct {
	jsonapi.ByID
	jsonapi.Paging
}

// List lists a connection's organization grants and the caller's personal grant. A connection manager gets all grants.
func (s *Grants) List(ctx context.Context, actor access.Actor, in ConnectionPageRequest) (list GrantList, err error) {
	if actor.IsReadOnly() {
		return list, access.ErrViewerReadOnly
	}
	c, err := FindConnection(ctx, s.pool, actor.CompanyID, in.ID)
	if err != nil {
		return list, err
	}
	isManager := actor.HasPermission(access.ManageConnections)
	rows, err := db.QueryAll[Grant](ctx, s.pool, selectGrants+`
		AND connection_id = $2 AND ($3 OR kind = 'organization' OR subject_user_id = $4) AND id > $5 ORDER BY id LIMIT $6`,
		actor.CompanyID, c.ID, isManager, actor.UserID, in.GetCursorArg(), in.GetLimitArg())
	if err != nil {
		return list, err
	}
	for i, g := range rows {
		rows[i].Capabilities = g.getCapabilities(actor, c)
	}
	list.Grants, list.Page = jsonapi.Paginate(in.Paging, rows, func(g Grant) ids.UUID { return g.ID })
	list.Connection.ID, list.Connection.UID, list.CurrentUserID = c.ID, c.UID, actor.UserID
	list.Capabilities.CanConfigure = canConfigure(actor, c.CreatedByUserID)
	list.Capabilities.CanConnectAsCurrentUser = c.AcceptsPersonalGrants()
	list.Capabilities.CanViewOtherPersonalGrants = isManager
	if isManager {
		list.Members, err = listActiveMembers(ctx, s.pool, actor.CompanyID)
	}
	return list, err
}

func listActiveMembers(ctx context.Context, q db.Querier, companyID ids.UUID) ([]GrantMember, error) {
	return db.QueryAll[GrantMember](ctx, q, `
		SELECT u.id AS user_id, u.name, u.email FROM memberships m JOIN users u ON u.id = m.principal_id
		WHERE m.company_id = $1 AND m.status = 'active' ORDER BY u.id`, companyID)
}

func matchAnyGrant(Grant) bool { return true }

// revokeMatching revokes the connection's unrevoked grants for which matches is true, and returns their count.
func (s *Grants) revokeMatching(ctx context.Context, tx pgx.Tx, actor access.Actor, connectionID ids.UUID, matches func(Grant) bool) (int64, error) {
	grantIDs, err := s.scheduleTokenRevocation(ctx, tx, actor.CompanyID, connectionID, matches)
	if err != nil {
		return 0, err
	}
	tag, err := tx.Exec(ctx, `
		UPDATE connection_grants SET status = 'revoked', is_default = false, sealed_tokens = NULL,
			revoked_at = now(), revoked_by_user_id = $3, updated_at = now()
		WHERE company_id = $1 AND id = ANY ($2)`, actor.CompanyID, grantIDs, actor.UserID)
	return tag.RowsAffected(), err
}

// scheduleTokenRevocation revokes the matching grants' tokens at the provider after tx commits, and returns the grants' IDs.
// Call it before updating the connection, since only the OAuth client that obtained a token can revoke it.
func (s *Grants) scheduleTokenRevocation(ctx context.Context, tx pgx.Tx, companyID, connectionID ids.UUID, matches func(Grant) bool) (grantIDs []ids.UUID, err error) {
	grants, err := listUnrevokedGrants(ctx, tx, companyID, connectionID)
	if err != nil {
		return nil, err
	}
	grants = slices.DeleteFunc(grants, func(g Grant) bool { return !matches(g) })
	for _, g := range grants {
		grantIDs = append(grantIDs, g.ID)
	}
	if grants = slices.DeleteFunc(grants, func(g Grant) bool { return g.SealedTokens == nil }); len(grants) == 0 {
		return grantIDs, nil
	}
	connections, err := s.loader.loadConnections(ctx, tx, companyID, connectionID)
	if err == nil && connections[connectionID].OAuth != nil {
		db.AfterCommit(tx, func() { s.tokens.RevokeTokens(ctx, connections[connectionID].OAuth, grants) })
	}
	return grantIDs, err
}

// eraseTokens erases the tokens of c's grants after its authorization server or OAuth client has changed.
// If the new settings require consent, previously authorized grants get the status needs_reauthorization.
func eraseTokens(ctx context.Context, tx pgx.Tx, c Connection, oauth *OAuth) error {
	needsConsent := oauth != nil && oauth.NeedsConsent()
	_, err := tx.Exec(ctx, `
		UPDATE connection_grants SET sealed_tokens = NULL, scopes = '{}', authorization_id = gen_random_uuid(), refreshing_until = NULL, updated_at = now(),
			access_expires_at = NULL, refresh_failure_count = 0,
			status = CASE WHEN $3 AND authorized_at IS NOT NULL THEN 'needs_reauthorization' ELSE 'active' END,
			status_reason = CASE WHEN $3 AND authorized_at IS NOT NULL THEN 'The connection''s address or OAuth client changed' END
		WHERE company_id = $1 AND connection_id = $2 AND status <> 'revoked'`, c.CompanyID, c.ID, needsConsent)
	return err
}

// RevokePersonalGrants revokes userID's personal grants in actor's company. tx must belong to an audit.ChangeConfig.
func (s *Grants) RevokePersonalGrants(ctx context.Context, tx pgx.Tx, actor access.Actor, userID ids.UUID) error {
	grants, err := listUnrevokedGrants(ctx, tx, actor.CompanyID, "")
	if err != nil {
		return err
	}
	for _, grant := range grants {
		if grant.SubjectUserID != userID {
			continue
		}
		if _, err := s.revokeMatching(ctx, tx, actor, grant.ConnectionID, func(g Grant) bool { return g.ID == grant.ID }); err != nil {
			return err
		}
		if _, err := audit.RecordEvent(ctx, tx, actor, audit.Event{
			Action: "connection_grant.revoked", EntityType: "connection_grant", EntityID: string(grant.ID), ConnectionID: grant.ConnectionID, OwnerID: userID,
		}); err != nil {
			return err
		}
	}
	return nil
}
