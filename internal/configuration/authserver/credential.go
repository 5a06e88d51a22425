package authserver

import (
	"context"
	"crypto/subtle"
	"fmt"
	"strconv"
	"strings"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// The prefixes start with pcp_, which redaction recognizes. A gateway's tokenPrefix cannot produce them.
const (
	accessTokenPrefix  = "pcp_access_"
	refreshTokenPrefix = "pcp_refresh_"
	codePrefix         = "pcp_code_"
)

// ErrExpired is returned for an authentic access token that the client must refresh.
var ErrExpired = apierror.New(apierror.KindUnauthenticated, "gateway_token_expired", "The access token has expired")

// credential is the content of an access token or a refresh token. Its text is the prefix, these fields and an HMAC of both.
type credential struct {
	tokenID    ids.UUID // the signed-in client
	generation int64    // the refresh generation that it was issued in
	expiresAt  int64    // Unix time; 0 for a refresh token, which expires with the signed-in client
}

func (s *Service) encodeCredential(prefix string, c credential) string {
	payload := fmt.Sprintf("%s%s_%d_%d", prefix, c.tokenID, c.generation, c.expiresAt)
	return payload + "_" + s.signPayload(payload)
}

func (s *Service) signPayload(payload string) string {
	return s.Keys.HashStrings("signed-in client credential", payload)
}

// decodeCredential reports whether token is the output of encodeCredential with prefix.
func (s *Service) decodeCredential(prefix, token string) (c credential, isAuthentic bool) {
	payload, signature, _ := strings.CutLast(token, "_")
	if !strings.HasPrefix(payload, prefix) || subtle.ConstantTimeCompare([]byte(signature), []byte(s.signPayload(payload))) != 1 {
		return c, false
	}
	return parseCredential(prefix, token), true
}

// parseCredential requires that token is authentic.
func parseCredential(prefix, token string) credential {
	fields := strings.Split(strings.TrimPrefix(token, prefix), "_")
	generation, _ := strconv.ParseInt(fields[1], 10, 64) // encodeCredential wrote both numbers
	expiresAt, _ := strconv.ParseInt(fields[2], 10, 64)
	return credential{ids.UUID(fields[0]), generation, expiresAt}
}

// IsAccessToken reports whether token has the prefix of this server's access tokens.
func IsAccessToken(token string) bool { return strings.HasPrefix(token, accessTokenPrefix) }

// GetExpiry returns the expiry time of an access token that has passed Authenticate.
func GetExpiry(token string) time.Time {
	return time.Unix(parseCredential(accessTokenPrefix, token).expiresAt, 0)
}

// Authenticate returns the signed-in client that an access token belongs to, with one read. Like identity.Authenticator,
// it returns the actor of a revoked client with the error. The first request after a refresh also records that the response arrived.
func (s *Service) Authenticate(ctx context.Context, token string) (access.Actor, error) {
	c, isAuthentic := s.decodeCredential(accessTokenPrefix, token)
	if !isAuthentic {
		return access.Actor{}, gateway.ErrWrongGateway
	} else if time.Now().Unix() >= c.expiresAt {
		return access.Actor{}, ErrExpired
	}
	actor, err := s.Authenticator.AuthenticateClient(ctx, c.tokenID)
	if usedGeneration, _ := s.usedGenerations.Get(c.tokenID); err != nil || usedGeneration >= c.generation {
		return actor, err
	}
	if _, err = s.Pool.Exec(ctx, `UPDATE signed_in_clients SET used_generation = $2 WHERE id = $1 AND used_generation < $2`, c.tokenID, c.generation); err == nil {
		s.usedGenerations.Add(c.tokenID, c.generation)
	}
	return actor, err
}
