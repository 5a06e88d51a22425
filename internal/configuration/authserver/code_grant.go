package authserver

import (
	"context"
	"errors"
	"net/url"
	"regexp"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/oauth2"

	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// maxClientsPerUser limits a user's signed-in clients of one gateway. A new one replaces the least recently used,
// because clients sign in again without revoking their earlier tokens.
const maxClientsPerUser = 20

// codeVerifierPattern is the syntax of RFC 7636.
var codeVerifierPattern = regexp.MustCompile(`^[A-Za-z0-9._~-]{43,128}$`)

var errInvalidCode = newInvalidGrantError("The code is invalid, expired or already used, or was issued to another client_id or redirect_uri")

type authorizationCode struct {
	subject
	Hash, ClientID, ClientName, RedirectURI, CodeChallenge string
}

// redeemCode implements the authorization code grant. Redeeming a code again revokes the client that it created.
func (s *Service) redeemCode(ctx context.Context, form url.Values) (Tokens, error) {
	code, err := db.QueryOne[authorizationCode](ctx, s.Pool, "Code", `
		SELECT a.hash, a.company_id, a.gateway_id, a.user_id, a.client_id, a.client_name, a.redirect_uri, a.code_challenge, c.config_version
		FROM authorization_codes a JOIN companies c ON c.id = a.company_id
		WHERE a.hash = $1 AND a.expires_at > now() AND c.status <> 'archived'`, s.hashCode(form.Get("code")))
	switch verifier := form.Get("code_verifier"); {
	case err != nil && !apierror.IsNotFound(err):
		return Tokens{}, err
	case err != nil, form.Get("client_id") != code.ClientID, !isCodeRedirectURI(code.RedirectURI, form.Get("redirect_uri")):
		return Tokens{}, errInvalidCode
	case !codeVerifierPattern.MatchString(verifier) || oauth2.S256ChallengeFromVerifier(verifier) != code.CodeChallenge:
		return Tokens{}, newInvalidGrantError("The code_verifier does not match the code_challenge")
	}
	if err := s.checkGateway(ctx, code.subject, form.Get("resource")); err != nil {
		return Tokens{}, err
	}
	var tokenID ids.UUID
	err = db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		earlierTokenID, err := lockCode(ctx, tx, code)
		switch {
		case errors.Is(err, pgx.ErrNoRows):
			return errInvalidCode
		case err != nil:
			return err
		case earlierTokenID != "":
			return revokeClient(ctx, tx, code.buildActor(earlierTokenID), earlierTokenID, "authorization_code_reused")
		}
		tokenID, err = insertClient(ctx, tx, code)
		return err
	})
	if err != nil {
		return Tokens{}, err
	} else if tokenID == "" {
		return Tokens{}, errInvalidCode
	}
	return s.buildTokens(tokenID, 1), nil
}

// lockCode returns the token that code was redeemed for, if any, or pgx.ErrNoRows if its member or session is not active.
// It also locks the membership, which serializes the sign-in with the user's other sign-ins and with the member's removal.
func lockCode(ctx context.Context, tx pgx.Tx, code authorizationCode) (ids.UUID, error) {
	return db.QueryValue[ids.UUID](ctx, tx, `
		SELECT a.token_id FROM authorization_codes a JOIN memberships m ON m.company_id = a.company_id AND m.principal_id = a.user_id
		WHERE a.hash = $1 AND m.status = 'active' AND (SELECT revoked_at IS NULL FROM tokens WHERE id = a.session_id) FOR NO KEY UPDATE`, code.Hash)
}

// insertClient creates the signed-in client of code, and returns its token ID.
func insertClient(ctx context.Context, tx pgx.Tx, code authorizationCode) (ids.UUID, error) {
	replacedIDs, err := db.QueryValues[ids.UUID](ctx, tx, `
		SELECT t.id FROM signed_in_clients s JOIN tokens t USING (id)
		WHERE s.company_id = $1 AND t.gateway_id = $2 AND t.user_id = $3 AND `+isActiveSQL+`
		ORDER BY greatest(t.last_used_at, s.rotated_at) DESC OFFSET $4`, code.CompanyID, code.GatewayID, code.UserID, maxClientsPerUser-1)
	if err != nil {
		return "", err
	}
	for _, replacedID := range replacedIDs {
		if err := revokeClient(ctx, tx, code.buildActor(replacedID), replacedID, "client_limit_reached"); err != nil {
			return "", err
		}
	}
	tokenID, err := identity.MintClientToken(ctx, tx, code.buildActor(""), code.ClientName, time.Now().Add(idleLifetime))
	if err != nil {
		return "", err
	}
	batch := &pgx.Batch{}
	batch.Queue(`INSERT INTO signed_in_clients (id, company_id, client_id, redirect_uri) VALUES ($1, $2, $3, $4)`, tokenID, code.CompanyID, code.ClientID, code.RedirectURI)
	batch.Queue(`UPDATE authorization_codes SET token_id = $2 WHERE hash = $1`, code.Hash, tokenID)
	audit.QueueEvent(batch, code.buildActor(tokenID), audit.Event{
		Action: "signed_in_client.created", EntityType: auditEntityType, EntityID: string(tokenID),
		Details: auditDetails{ClientName: code.ClientName, RedirectHost: formatRedirectHost(code.RedirectURI), GatewayID: code.GatewayID, UserID: code.UserID},
	})
	return tokenID, db.SendBatch(ctx, tx, batch)
}
