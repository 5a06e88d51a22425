package identity

import (
	"context"
	"errors"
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
	// SignInPath is the path of a one-time sign-in link, without its token.
	SignInPath = "/sign-in/"

	linkLifetime         = time.Hour
	browserTokenLifetime = 14 * 24 * time.Hour
)

// The link kinds. Each is stored as the name of the link's token, and of the browser token for which the link is redeemed.
const (
	hostLink       = "link" // created at the first startup, or by a command on the host
	invitationLink = "invitation"
	// SelfIssuedLink was created with the user's own key or cookie, so it is no stronger proof of identity than those.
	SelfIssuedLink = "own_link"
)

var errInvalidLink = apierror.New(apierror.KindUnauthenticated, "link_invalid", "This sign-in link has been used or has expired")

// Link is a one-time sign-in link.
type Link struct {
	URL string `json:"url"`
}

// CreateSignInLink returns a one-time link that signs a browser in as the actor.
func (s *Authenticator) CreateSignInLink(ctx context.Context, actor access.Actor, _ jsonapi.None) (Link, error) {
	kind := SelfIssuedLink
	if actor.TokenID == "" {
		kind = hostLink
	}
	url, err := mintSignInLink(ctx, s.Pool, s.PublicURL, actor.UserID, kind, linkLifetime)
	return Link{URL: url}, err
}

func mintSignInLink(ctx context.Context, q db.Querier, publicURL string, userID ids.UUID, kind string, lifetime time.Duration) (string, error) {
	link, err := MintToken(ctx, q, access.Actor{Kind: access.SignInLink, UserID: userID}, kind, new(time.Now().Add(lifetime)))
	return publicURL + SignInPath + link.Token, err
}

const validLinkPredicate = `hash = $1 AND kind = 'link' AND expires_at > now()`

const deleteSignInLinksSQL = `DELETE FROM tokens WHERE kind = 'link' AND user_id = $1`

// IsInvitation reports whether linkToken belongs to an unexpired, unused invitation.
func (s *Authenticator) IsInvitation(ctx context.Context, linkToken string) (bool, error) {
	return db.QueryValue[bool](ctx, s.Pool, `SELECT EXISTS (SELECT FROM tokens WHERE `+validLinkPredicate+` AND name = $2)`, hashToken(linkToken), invitationLink)
}

// RedeemSignInLink deletes the link's token, and returns a new token for the browser's cookie.
func (s *Authenticator) RedeemSignInLink(ctx context.Context, linkToken string) (cookie MintedKey, err error) {
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		var userID ids.UUID
		var kind string
		err := tx.QueryRow(ctx, `DELETE FROM tokens WHERE `+validLinkPredicate+` RETURNING user_id, name`, hashToken(linkToken)).Scan(&userID, &kind)
		if errors.Is(err, pgx.ErrNoRows) {
			return errInvalidLink
		} else if err != nil {
			return err
		}
		cookie, err = CreateBrowserToken(ctx, tx, userID, kind)
		return err
	})
	return cookie, err
}

// CreateBrowserToken returns the cookie token for a user who has just authenticated by method, and audits the sign-in.
func CreateBrowserToken(ctx context.Context, tx pgx.Tx, userID ids.UUID, method string) (MintedKey, error) {
	actor := access.Actor{Kind: access.Browser, UserID: userID}
	cookie, err := MintToken(ctx, tx, actor, method, new(time.Now().Add(browserTokenLifetime)))
	if err != nil {
		return cookie, err
	}
	if _, err := tx.Exec(ctx, `UPDATE users SET invited_until = NULL WHERE id = $1 AND invited_until IS NOT NULL`, userID); err != nil {
		return cookie, err
	}
	actor.TokenID = cookie.ID
	return cookie, AuditAccountEvent(ctx, tx, actor, "user.signed_in", method)
}

// AuditAccountEvent writes an event about the actor's own account to the audit log of each of their companies.
func AuditAccountEvent(ctx context.Context, tx pgx.Tx, actor access.Actor, action, reasonCode string) error {
	return auditInCompanies(ctx, tx, actor, audit.Event{Action: action, ReasonCode: reasonCode, EntityType: "user", EntityID: string(actor.UserID)},
		`SELECT company_id FROM memberships WHERE principal_id = $1`, actor.UserID)
}

// User is a human user's account.
type User struct {
	ID            ids.UUID `json:"id"`
	Name          string   `json:"name"`
	Email         *string  `json:"email"`
	InstanceAdmin bool     `json:"instanceAdmin"`
}

// GetCurrentUser returns the authenticated user.
func (s *Authenticator) GetCurrentUser(ctx context.Context, actor access.Actor, _ jsonapi.None) (User, error) {
	return db.QueryOne[User](ctx, s.Pool, "User", `SELECT id, name, email, instance_admin FROM users WHERE id = $1`, actor.UserID)
}

// QueueSetEmail adds a statement that sets the user's email address.
func QueueSetEmail(batch *pgx.Batch, userID ids.UUID, email string) {
	batch.Queue(`UPDATE users SET email = $2 WHERE id = $1`, userID, email)
}

// QueueRevokeBrowserTokens adds a statement that revokes the user's browser tokens, except exceptID, which may be empty.
func QueueRevokeBrowserTokens(batch *pgx.Batch, userID, exceptID ids.UUID) {
	batch.Queue(`UPDATE tokens SET revoked_at = now() WHERE kind = 'browser' AND user_id = $1 AND id IS DISTINCT FROM $2 AND revoked_at IS NULL`, userID, exceptID)
}

// QueueDeleteSignInLinks adds a statement that deletes the user's unused sign-in links and invitations.
func QueueDeleteSignInLinks(batch *pgx.Batch, userID ids.UUID) {
	batch.Queue(deleteSignInLinksSQL, userID)
}
