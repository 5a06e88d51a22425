package catalog

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var errSharedPolicy = apierror.Unprocessable("The connection's credentialPolicy is shared, so no call would run as a personal identity")

// NewGrant is a request to add a grant to a connection. A grant of the kind user belongs to the caller.
type NewGrant struct {
	jsonapi.ByID
	GrantFields
}

// SetDefaults implements jsonapi.Defaulter.
func (n *NewGrant) SetDefaults() { n.Kind = kindOrganization }

// Add adds a grant. A personal grant revokes the caller's previous one, and IsDefault clears that flag on the previous default.
func (s *Grants) Add(ctx context.Context, actor access.Actor, in NewGrant) (Grant, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "connection_grant.created", func(tx pgx.Tx, entry *audit.Entry) (Grant, error) {
		c, err := FindConnection(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return Grant{}, err
		}
		if err := s.validateGrant(ctx, tx, actor, c, in.GrantFields); err != nil {
			return Grant{}, err
		}
		*entry = audit.Entry{ID: ids.New(), ApplicationID: c.ApplicationID, ConnectionID: c.ID, After: in.GrantFields}
		batch := &pgx.Batch{}
		if in.Kind == kindPersonal {
			entry.OwnerID = actor.UserID
			if _, err := s.revokeMatching(ctx, tx, actor, c.ID, func(g Grant) bool { return g.SubjectUserID == actor.UserID }); err != nil {
				return Grant{}, err
			}
		} else if in.IsDefault {
			batch.Queue(`UPDATE connection_grants SET is_default = false, updated_at = now() WHERE connection_id = $1 AND is_default`, c.ID)
		}
		batch.Queue(`
			INSERT INTO connection_grants (id, company_id, connection_id, kind, subject_user_id, provider_tenant, credential_secret_refs,
				status, is_default, created_by_user_id)
			VALUES ($1, $2, $3, $4, $5, $6, $7, 'active', $8, $9)`,
			entry.ID, actor.CompanyID, c.ID, in.Kind, entry.OwnerID, in.ProviderTenant, jsonapi.MustMarshal(in.CredentialSecretRefs), in.IsDefault, actor.UserID)
		if err := db.SendBatch(ctx, tx, batch); err != nil {
			return Grant{}, err
		}
		return findGrant(ctx, tx, actor, c, entry.ID)
	})
}

func (s *Grants) validateGrant(ctx context.Context, q db.Querier, actor access.Actor, c Connection, in GrantFields) error {
	switch {
	case in.Kind == kindOrganization && !canConfigure(actor, c.CreatedByUserID):
		return errCannotConfigure
	case s.loader.isBuiltIn(c):
		return errBuiltIn
	case c.Status == statusArchived:
		return errArchived
	}
	bindings, err := bindCredentials(c, in.Kind, in.CredentialSecretRefs)
	if err != nil {
		return err
	}
	if name := findUnboundCredential(bindings); name != "" || in.Kind == kindPersonal && len(bindings) == 0 {
		return apierror.InvalidField("credentialSecretRefs", "needs a secret whose configPath is "+cmp.Or(name, "credentials.authorization or env.<KEY>"))
	}
	templates, err := loadTemplates(ctx, q, c.CompanyID)
	if err != nil {
		return err
	}
	if upstream, openErr := s.loader.openUpstream(c, templates); openErr == nil { // otherwise indexAccounts validates them once the config is valid
		if err := validateEnvKeys(upstream, bindings); err != nil {
			return err
		}
	}
	if in.Kind == kindPersonal {
		if in.IsDefault {
			return apierror.InvalidField("isDefault", "is only for an organization grant")
		}
		if c.CredentialPolicy == policyShared {
			return errSharedPolicy
		}
		if err := identity.RequireUsers(ctx, q, actor.CompanyID, "kind", actor.UserID); err != nil {
			return err
		}
	}
	if len(in.CredentialSecretRefs) == 0 { // the grant inherits the connection's secrets, which counts as attaching them
		return secrets.RequireOwnership(ctx, q, actor, c.listSecretRefs())
	}
	return secrets.RequireOwnership(ctx, q, actor, appendSecretRefs(nil, in.CredentialSecretRefs))
}

// EnsureDefaultGrant creates a default grant that inherits c's secrets, unless c already has one.
func EnsureDefaultGrant(ctx context.Context, tx pgx.Tx, actor access.Actor, c Connection) error {
	added, err := tx.Exec(ctx, `
		INSERT INTO connection_grants (id, company_id, connection_id, kind, status, is_default, created_by_user_id)
		VALUES ($1, $2, $3, 'organization', 'active', true, $4) ON CONFLICT DO NOTHING`, ids.New(), actor.CompanyID, c.ID, actor.UserID)
	if err != nil || added.RowsAffected() == 0 {
		return err
	}
	return secrets.RequireOwnership(ctx, tx, actor, c.listSecretRefs())
}

// GrantRef identifies one of a connection's grants.
type GrantRef struct {
	ConnectionID ids.UUID `json:"-" path:"connectionId"`
	GrantID      ids.UUID `json:"-" path:"grantId"`
}

// Revoke revokes a grant, effective from the next call, and revokes its OAuth tokens at the provider.
func (s *Grants) Revoke(ctx context.Context, actor access.Actor, in GrantRef) (Grant, error) {
	return s.changeGrant(ctx, actor, "connection_grant.revoked", in, func(tx pgx.Tx, g Grant) error {
		if !g.Capabilities.CanRevoke {
			return errCannotConfigure
		}
		_, err := s.revokeMatching(ctx, tx, actor, in.ConnectionID, func(other Grant) bool { return other.ID == g.ID })
		return err
	})
}

// NewAudience lists the members whose calls may use an organization grant. An empty list allows all calls.
type NewAudience struct {
	GrantRef
	MemberUserIDs []ids.UUID `json:"memberUserIds" validate:"required,max=1000"`
}

// SetAudience replaces the audience of an organization grant.
func (s *Grants) SetAudience(ctx context.Context, actor access.Actor, in NewAudience) (Grant, error) {
	return s.changeGrant(ctx, actor, "connection_grant.audience_updated", in.GrantRef, func(tx pgx.Tx, g Grant) error {
		if !g.Capabilities.CanRevoke {
			return errCannotConfigure
		}
		if !g.Capabilities.CanEditAudience {
			return apierror.Unprocessable("Only an organization grant has an audience")
		}
		if err := identity.RequireUsers(ctx, tx, actor.CompanyID, "memberUserIds", in.MemberUserIDs...); err != nil {
			return err
		}
		memberIDs := slices.Compact(slices.Sorted(slices.Values(in.MemberUserIDs)))
		if slices.Equal(memberIDs, g.MemberUserIDs) {
			return audit.ErrUnchanged
		}
		_, err := tx.Exec(ctx, `UPDATE connection_grants SET member_user_ids = coalesce($3::uuid[], '{}'), updated_at = now() WHERE company_id = $1 AND id = $2`,
			actor.CompanyID, g.ID, memberIDs)
		return err
	})
}

// changeGrant runs change on an unrevoked grant in an audited transaction, and returns the updated grant.
func (s *Grants) changeGrant(ctx context.Context, actor access.Actor, action string, ref GrantRef, change func(pgx.Tx, Grant) error) (Grant, error) {
	return audit.ChangeConfigIfModified(ctx, s.pool, actor, action, func(tx pgx.Tx, entry *audit.Entry) (Grant, error) {
		c, err := FindConnection(ctx, tx, actor.CompanyID, ref.ConnectionID)
		if err != nil {
			return Grant{}, err
		}
		before, err := findGrant(ctx, tx, actor, c, ref.GrantID)
		switch {
		case err != nil:
			return before, err
		case s.loader.isBuiltIn(c):
			return before, errBuiltIn
		case before.Status == statusRevoked:
			return before, apierror.Conflict("grant_revoked", "The grant is revoked")
		}
		if err := change(tx, before); err != nil {
			return before, err
		}
		after, err := findGrant(ctx, tx, actor, c, ref.GrantID)
		*entry = audit.Entry{ID: after.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, OwnerID: after.SubjectUserID, Before: before, After: after}
		return after, err
	})
}

// Delegation allows an agent to use a personal grant for calls that are not made for a specific user.
type Delegation struct {
	ID              ids.UUID  `json:"id"`
	CompanyID       ids.UUID  `json:"companyId"`
	GrantID         ids.UUID  `json:"grantId"`
	AgentID         ids.UUID  `json:"agentId"`
	CreatedByUserID ids.UUID  `json:"createdByUserId"`
	CreatedAt       time.Time `json:"createdAt"`
}

// NewDelegation is a request to delegate the caller's personal grant to an agent.
type NewDelegation struct {
	GrantRef
	AgentID ids.UUID `json:"agentId" validate:"required"`
}

// CreateDelegation delegates a personal grant to an agent. Only the grant's owner may do so; an admin may not.
func (s *Grants) CreateDelegation(ctx context.Context, actor access.Actor, in NewDelegation) (Delegation, error) {
	g, err := s.changeGrant(ctx, actor, "connection_grant.delegated", in.GrantRef, func(tx pgx.Tx, g Grant) error {
		if g.Kind != kindPersonal || g.SubjectUserID != actor.UserID {
			return apierror.Forbidden("Only the owner of a personal grant can delegate it to an agent")
		}
		if err := requireAgent(ctx, tx, actor.CompanyID, "agentId", in.AgentID); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, `
			INSERT INTO grant_delegations (id, company_id, grant_id, agent_id, created_by_user_id)
			VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING`, ids.New(), actor.CompanyID, g.ID, in.AgentID, actor.UserID)
		return err
	})
	if err != nil {
		return Delegation{}, err
	}
	return g.Delegations[slices.IndexFunc(g.Delegations, func(d Delegation) bool { return d.AgentID == in.AgentID })], nil
}

// DelegationRef identifies one of a grant's delegations.
type DelegationRef struct {
	GrantRef
	DelegationID ids.UUID `json:"-" path:"delegationId"`
}

// DeleteDelegation deletes a delegation. It requires the grant's owner or a connection manager.
func (s *Grants) DeleteDelegation(ctx context.Context, actor access.Actor, in DelegationRef) (deleted Delegation, err error) {
	_, err = s.changeGrant(ctx, actor, "connection_grant.delegation_ended", in.GrantRef, func(tx pgx.Tx, g Grant) error {
		if !canConfigure(actor, g.SubjectUserID) {
			return errCannotConfigure
		}
		index := slices.IndexFunc(g.Delegations, func(d Delegation) bool { return d.ID == in.DelegationID })
		if index < 0 {
			return apierror.NotFound("Delegation")
		}
		deleted = g.Delegations[index]
		_, err := tx.Exec(ctx, `DELETE FROM grant_delegations WHERE company_id = $1 AND id = $2`, actor.CompanyID, deleted.ID)
		return err
	})
	return deleted, err
}
