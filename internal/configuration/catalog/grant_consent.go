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
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// ErrDestinationChanged rejects a consent if the connection's OAuth.Destination changed after the authorization started.
var ErrDestinationChanged = apierror.Conflict("connection_changed", "The connection changed while it was being authorized. Start again")

// GrantSelector selects the grant that a consent is stored in. The default is the user's personal grant,
// or the default grant if the credential policy is shared.
type GrantSelector struct {
	AsCurrentUser *bool    `json:"asCurrentUser"`
	GrantID       ids.UUID `json:"grantId"`
}

// PlanConsent returns the connection's OAuth settings and the grant that user's consent would be stored in.
// The grant's ID is empty if it does not exist yet.
func (s *Grants) PlanConsent(ctx context.Context, user access.Actor, connectionID ids.UUID, selector GrantSelector) (o *OAuth, g Grant, err error) {
	err = db.RunInReadTx(ctx, s.pool, func(tx pgx.Tx) error {
		o, g, err = s.planConsent(ctx, tx, user, connectionID, selector)
		return err
	})
	return o, g, err
}

func (s *Grants) planConsent(ctx context.Context, q db.Querier, user access.Actor, connectionID ids.UUID, selector GrantSelector) (*OAuth, Grant, error) {
	c, err := FindConnection(ctx, q, user.CompanyID, connectionID)
	if err != nil {
		return nil, Grant{}, err
	}
	connections, err := s.loader.loadConnections(ctx, q, c.CompanyID, c.ID)
	if err != nil {
		return nil, Grant{}, err
	}
	o := connections[c.ID].OAuth
	switch {
	case user.IsReadOnly():
		return nil, Grant{}, access.ErrViewerReadOnly
	case c.Status == statusArchived:
		return nil, Grant{}, errArchived
	case o == nil:
		return nil, Grant{}, apierror.Unprocessable("The connection does not use OAuth: set authKind to oauth, and config.oauth unless it is a remote MCP server")
	case !o.NeedsConsent():
		return nil, Grant{}, apierror.Unprocessable("The connection uses %s, which does not require user consent", o.GrantType)
	}
	g, err := selectGrant(ctx, q, user, c, selector)
	return o, g, err
}

func selectGrant(ctx context.Context, q db.Querier, user access.Actor, c Connection, selector GrantSelector) (g Grant, err error) {
	grants, err := listUnrevokedGrants(ctx, q, c.CompanyID, c.ID)
	if err != nil {
		return g, err
	}
	g.Kind, g.IsDefault = kindOrganization, true
	matches := func(g Grant) bool { return g.IsDefault }
	if selector.GrantID != "" {
		matches = func(g Grant) bool { return g.ID == selector.GrantID }
	} else if *cmp.Or(selector.AsCurrentUser, new(c.CredentialPolicy != policyShared)) {
		g.Kind, g.IsDefault, g.SubjectUserID = kindPersonal, false, user.UserID
		matches = func(g Grant) bool { return g.SubjectUserID == user.UserID }
	}
	if index := slices.IndexFunc(grants, matches); index >= 0 {
		g = grants[index]
	} else if selector.GrantID != "" {
		return g, apierror.NotFound("Grant")
	}
	switch {
	case g.Kind == kindOrganization && !canConfigure(user, c.CreatedByUserID):
		return g, errCannotConfigure
	case g.Kind == kindOrganization:
		return g, nil
	case g.SubjectUserID != user.UserID:
		return g, apierror.Forbidden("Only its owner can authorize a personal identity")
	case c.CredentialPolicy == policyShared:
		return g, errSharedPolicy
	case g.ID == "" && slices.ContainsFunc(c.CredentialRefs, func(ref CredentialRef) bool { return !ref.AllIdentities }):
		return g, apierror.Unprocessable("The connection requires credentials in addition to its token. Add your identity with your secrets for them first")
	}
	return g, identity.RequireUsers(ctx, q, c.CompanyID, "asCurrentUser", user.UserID)
}

// SaveConsent stores token, in the form that seal returns, in the selected grant. The grant retains its audience and delegations,
// and gets a new AuthorizationID, since the user may have signed in to a different account.
func (s *Grants) SaveConsent(ctx context.Context, actor access.Actor, requested *OAuth, selector GrantSelector, token provider.Token, seal func(grantID ids.UUID) []byte) (Grant, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "connection_grant.authorized", func(tx pgx.Tx, entry *audit.Entry) (Grant, error) {
		o, g, err := s.planConsent(ctx, tx, actor, requested.ConnectionID, selector)
		if err != nil {
			return g, err
		}
		if o.Destination != requested.Destination {
			return g, ErrDestinationChanged
		}
		id := cmp.Or(g.ID, ids.New())
		var accessExpiresAt *time.Time
		if token.Refresh == "" && !token.ExpiresAt.IsZero() {
			accessExpiresAt = &token.ExpiresAt
		}
		if _, err := tx.Exec(ctx, `
			INSERT INTO connection_grants (id, company_id, connection_id, kind, subject_user_id, is_default, status, created_by_user_id,
				sealed_tokens, scopes, authorization_id, authorized_by_user_id, authorized_at, access_expires_at)
			VALUES ($1, $2, $3, $4, $5, $6, 'active', $7, $8, $9, $10, $7, now(), $11)
			ON CONFLICT (id) DO UPDATE SET status = 'active', status_reason = NULL, sealed_tokens = $8, scopes = $9, authorization_id = $10,
				authorized_by_user_id = $7, authorized_at = now(), access_expires_at = $11, refresh_failure_count = 0, refreshing_until = NULL, updated_at = now()`,
			id, o.CompanyID, o.ConnectionID, g.Kind, g.SubjectUserID, g.IsDefault, actor.UserID, seal(id), append([]string{}, token.Scopes...), ids.New(), accessExpiresAt); err != nil {
			return g, err
		}
		c, err := FindConnection(ctx, tx, o.CompanyID, o.ConnectionID)
		if err != nil {
			return g, err
		}
		g, err = findGrant(ctx, tx, actor, c, id)
		*entry = audit.Entry{ID: id, ApplicationID: c.ApplicationID, ConnectionID: c.ID, OwnerID: g.SubjectUserID, After: g}
		return g, err
	})
}
