package authserver

import (
	"context"
	"net/url"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

const (
	// refreshGracePeriod is how long the previous refresh token remains valid after a rotation, for a client's parallel requests.
	refreshGracePeriod = time.Minute
	// minRotationInterval delays a rotation that follows another. The TypeScript SDK refreshes once for each rejected call, so a request
	// with the new token can overtake one with the previous token, which a second rotation would turn into a reuse.
	minRotationInterval = 2 * time.Second
)

var (
	errInvalidRefreshToken = newInvalidGrantError("The refresh token is invalid, expired or revoked, or was issued to another client_id")
	errRefreshTokenReused  = newInvalidGrantError("The refresh token was already used, so the client has been signed out")
)

// rotationState is the stored state of a client's refresh tokens.
type rotationState struct {
	RefreshGeneration int64
	UsedGeneration    int64 // the highest generation whose access token has been used
	IsInGracePeriod   bool
	CreatedAt         time.Time
}

// getNextGeneration returns the generation of the tokens to issue for a refresh token of presentedGeneration, or 0 if that is a reuse.
// The previous token yields the current one again, so the client's state is correct whichever response it stores.
func (r rotationState) getNextGeneration(presentedGeneration int64) int64 {
	isResponseLost := r.UsedGeneration < r.RefreshGeneration
	switch {
	case presentedGeneration >= r.RefreshGeneration: // greater after the restore of a backup
		return presentedGeneration + 1
	case presentedGeneration == r.RefreshGeneration-1 && (r.IsInGracePeriod || isResponseLost):
		return r.RefreshGeneration
	}
	return 0
}

// refreshTokens implements the refresh token grant. The reuse of a refresh token revokes the client.
func (s *Service) refreshTokens(ctx context.Context, form url.Values) (Tokens, error) {
	presented, isAuthentic := s.decodeCredential(refreshTokenPrefix, form.Get("refresh_token"))
	if !isAuthentic {
		return Tokens{}, errInvalidRefreshToken
	}
	client, err := s.findActiveClient(ctx, presented.tokenID)
	if err != nil && !apierror.IsNotFound(err) {
		return Tokens{}, err
	} else if err != nil || client.ClientID != form.Get("client_id") {
		return Tokens{}, errInvalidRefreshToken
	}
	if err := s.checkGateway(ctx, client.subject, form.Get("resource")); err != nil {
		return Tokens{}, err
	}
	if presented.generation == client.RefreshGeneration && presented.generation > 1 {
		select {
		case <-ctx.Done():
			return Tokens{}, ctx.Err()
		case <-time.After(min(minRotationInterval-client.RotationAge, minRotationInterval)):
		}
	}
	var generation int64
	err = db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		state, err := db.QueryOne[rotationState](ctx, tx, "Signed-in client", `
			SELECT s.refresh_generation, s.used_generation, s.rotated_at > now() - $2::interval AS is_in_grace_period, t.created_at
			FROM signed_in_clients s JOIN tokens t USING (id) WHERE s.id = $1 FOR NO KEY UPDATE OF s`, presented.tokenID, refreshGracePeriod)
		if err != nil {
			return err
		}
		switch generation = state.getNextGeneration(presented.generation); {
		case generation == 0:
			return revokeClient(ctx, tx, client.buildActor(presented.tokenID), presented.tokenID, "refresh_token_reused")
		case generation == state.RefreshGeneration && state.IsInGracePeriod: // a duplicate request does not extend the grace period
			return nil
		}
		return saveRotation(ctx, tx, presented.tokenID, generation, state.CreatedAt)
	})
	if err != nil {
		return Tokens{}, err
	} else if generation == 0 {
		return Tokens{}, errRefreshTokenReused
	}
	return s.buildTokens(presented.tokenID, generation), nil
}

func saveRotation(ctx context.Context, tx pgx.Tx, tokenID ids.UUID, generation int64, createdAt time.Time) error {
	if _, err := tx.Exec(ctx, `UPDATE signed_in_clients SET refresh_generation = $2, rotated_at = now() WHERE id = $1`, tokenID, generation); err != nil {
		return err
	}
	return identity.SetTokenExpiry(ctx, tx, tokenID, time.Now().Add(min(idleLifetime, time.Until(createdAt.Add(maxLifetime)))))
}

type activeClient struct {
	subject
	ClientID          string
	RefreshGeneration int64
	RotationAge       time.Duration
}

func (s *Service) findActiveClient(ctx context.Context, tokenID ids.UUID) (activeClient, error) {
	return db.QueryOne[activeClient](ctx, s.Pool, "Signed-in client", `
		SELECT s.client_id, s.refresh_generation, now() - s.rotated_at AS rotation_age, t.company_id, t.gateway_id, t.user_id, c.config_version
		FROM signed_in_clients s JOIN tokens t USING (id) JOIN companies c ON c.id = s.company_id
		WHERE s.id = $1 AND c.status <> 'archived' AND `+isActiveSQL, tokenID)
}

// RevokeCredential implements the revocation endpoint (RFC 7009). Either kind of token revokes the whole client. An unknown token is not an error.
func (s *Service) RevokeCredential(ctx context.Context, form url.Values) error {
	token, prefix := form.Get("token"), refreshTokenPrefix
	if token == "" {
		return newOAuthError("invalid_request", "The body must be a form with token")
	} else if IsAccessToken(token) {
		prefix = accessTokenPrefix
	}
	presented, isAuthentic := s.decodeCredential(prefix, token)
	if !isAuthentic {
		return nil
	}
	client, err := s.findActiveClient(ctx, presented.tokenID)
	switch {
	case apierror.IsNotFound(err):
		return nil
	case err != nil:
		return err
	case form.Has("client_id") && form.Get("client_id") != client.ClientID:
		return newInvalidGrantError("The token was issued to another client_id")
	}
	return db.RunInTx(ctx, s.Pool, func(tx pgx.Tx) error {
		return revokeClient(ctx, tx, client.buildActor(presented.tokenID), presented.tokenID, "client_signed_out")
	})
}
