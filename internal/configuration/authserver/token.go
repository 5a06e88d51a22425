package authserver

import (
	"context"
	"net/url"
	"strings"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

const (
	accessTokenLifetime = time.Hour
	// A signed-in client expires after idleLifetime without a refresh, and after maxLifetime in any case.
	idleLifetime = 30 * 24 * time.Hour
	maxLifetime  = 90 * 24 * time.Hour
)

// Tokens is a successful response of the token endpoint.
type Tokens struct {
	AccessToken  string `json:"access_token"`
	TokenType    string `json:"token_type"`
	ExpiresIn    int    `json:"expires_in"`
	RefreshToken string `json:"refresh_token"`
}

// IssueTokens implements the token endpoint.
func (s *Service) IssueTokens(ctx context.Context, form url.Values) (Tokens, error) {
	if err := checkSingleValues(form); err != nil {
		return Tokens{}, err
	}
	switch grantType := form.Get("grant_type"); {
	case grantType == "" || form.Get("client_id") == "":
		return Tokens{}, newOAuthError("invalid_request", "The body must be a form with grant_type and client_id")
	case grantType == "authorization_code":
		return s.redeemCode(ctx, form)
	case grantType == "refresh_token":
		return s.refreshTokens(ctx, form)
	default:
		return Tokens{}, newOAuthError("unsupported_grant_type", "The grant_type must be authorization_code or refresh_token")
	}
}

func (s *Service) buildTokens(tokenID ids.UUID, generation int64) Tokens {
	return Tokens{
		AccessToken:  s.encodeCredential(accessTokenPrefix, credential{tokenID, generation, time.Now().Add(accessTokenLifetime).Unix()}),
		RefreshToken: s.encodeCredential(refreshTokenPrefix, credential{tokenID: tokenID, generation: generation}),
		TokenType:    "Bearer", ExpiresIn: int(accessTokenLifetime.Seconds()),
	}
}

func newInvalidGrantError(message string) *apierror.Error {
	return newOAuthError("invalid_grant", "%s", message)
}

var errNoLongerAllowed = newInvalidGrantError("The gateway no longer allows this user to sign in")

// checkGateway rejects a token request if the gateway of subject does not allow its user, or if resource is set and identifies another gateway.
func (s *Service) checkGateway(ctx context.Context, subject subject, resource string) error {
	_, g, err := s.loadGateway(ctx, subject)
	switch pathID := s.parseResource(resource); {
	case err != nil:
		return err
	case resource != "" && pathID != g.PublicID && !strings.EqualFold(pathID, string(g.ID)):
		return newOAuthError("invalid_target", "The resource is not the gateway that the user authorized")
	case g.CheckSignIn(subject.UserID) != nil:
		return errNoLongerAllowed
	}
	return nil
}
