// Package signin authenticates console users with a password or an OpenID Connect provider.
package signin

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/coreos/go-oidc/v3/oidc"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
)

// Service signs users in and out.
type Service struct {
	Pool      *pgxpool.Pool
	Keys      *vault.Keys
	Egress    *egress.Client
	Provider  Provider // zero if SSO is not configured
	PublicURL string
	Groups    *identity.Groups

	cachedProvider atomic.Pointer[oidc.Provider]
}

// Account describes a user's sign-in methods.
type Account struct {
	Email       string
	HasPassword bool
	UsesSSO     bool
	// NeedsCurrent is true if SetPassword requires the current password: the browser signed in over 15 minutes ago, or with a self-issued link.
	NeedsCurrent bool
}

// GetAccount returns the actor's account.
func (s *Service) GetAccount(ctx context.Context, actor access.Actor) (Account, error) {
	return db.QueryOne[Account](ctx, s.Pool, "User", `
		SELECT coalesce(u.email, '') AS email, p.hash IS NOT NULL AS has_password,
			EXISTS (SELECT FROM sso_accounts WHERE issuer = $3 AND user_id = u.id) AS uses_sso,
			p.hash IS NOT NULL AND (SELECT created_at < now() - interval '15 minutes' OR name = $4 FROM tokens WHERE id = $2) AS needs_current
		FROM users u LEFT JOIN passwords p ON p.user_id = u.id WHERE u.id = $1`, actor.UserID, actor.TokenID, s.Provider.Issuer, identity.SelfIssuedLink)
}

// SignOut revokes the actor's browser token.
func (s *Service) SignOut(ctx context.Context, actor access.Actor) error {
	return pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		if actor.Kind == access.Browser {
			if _, err := identity.RevokeToken(ctx, tx, actor.TokenID); err != nil {
				return err
			}
		}
		return identity.AuditAccountEvent(ctx, tx, actor, "user.signed_out", "")
	})
}

// QueueDeleteCredentials adds the statements that delete the user's password and linked SSO accounts.
func QueueDeleteCredentials(batch *pgx.Batch, userID ids.UUID) {
	batch.Queue(`DELETE FROM passwords WHERE user_id = $1`, userID)
	batch.Queue(`DELETE FROM sso_accounts WHERE user_id = $1`, userID)
}

// CreateRecoveryLink returns a sign-in link without authentication: database access is the authorization.
// user is an email address or an ID, or empty for the first instance admin.
func CreateRecoveryLink(ctx context.Context, authenticator *identity.Authenticator, user string) (string, error) {
	userIDs, err := db.QueryValues[ids.UUID](ctx, authenticator.Pool, `
		SELECT id FROM users WHERE $1 = '' AND instance_admin OR lower(email) = lower($1) OR id::text = lower($1) ORDER BY id`, user)
	switch {
	case err != nil:
		return "", err
	case len(userIDs) == 0 && user == "":
		return "", errors.New("the instance has no admin yet: 'toolgate serve' creates one")
	case len(userIDs) == 0:
		return "", fmt.Errorf("no user has the email address or ID %q", user)
	case len(userIDs) > 1 && user != "":
		return "", fmt.Errorf("several users have the address %q; give one of their IDs: %v", user, userIDs)
	}
	actor := access.Actor{UserID: userIDs[0]}
	if err := pgx.BeginFunc(ctx, authenticator.Pool, func(tx pgx.Tx) error {
		return identity.AuditAccountEvent(ctx, tx, actor, "user.recovery_link_made", "")
	}); err != nil {
		return "", err
	}
	link, err := authenticator.CreateSignInLink(ctx, actor, jsonapi.None{})
	return link.URL, err
}
