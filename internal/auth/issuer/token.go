// Package issuer verifies the JWT access tokens of external OpenID Connect issuers.
package issuer

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

const (
	clockSkew       = 30 * time.Second
	maxSubjectBytes = 255 // the limit in OpenID Connect Core
)

// algorithms excludes "none", and the HMAC algorithms, with which a public key could be used as the secret.
var algorithms = []jose.SignatureAlgorithm{
	jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA,
}

// Errors that a client can resolve by requesting a new token.
var (
	ErrExpired = apierror.New(apierror.KindUnauthenticated, "gateway_token_expired", "The access token has expired")
	ErrScope   = apierror.New(apierror.KindForbidden, "insufficient_scope", "The access token lacks a scope that this gateway requires")
)

func newInvalidTokenError(format string, args ...any) error {
	return apierror.New(apierror.KindUnauthenticated, "gateway_token_invalid", "The access token "+format, args...)
}

// IsJWT reports whether token has three dot-separated parts, which no token minted by Toolgate has.
func IsJWT(token string) bool { return strings.Count(token, ".") == 2 }

// GetExpiry returns the time from which Verify rejects token as expired. token must have passed Verify.
func GetExpiry(token string) time.Time {
	var claims Claims
	if signed, err := jose.ParseSignedCompact(token, algorithms); err == nil {
		_ = json.Unmarshal(signed.UnsafePayloadWithoutVerification(), &claims) // Verify has decoded the same payload
	}
	return claims.Expiry.Time().Add(clockSkew)
}

// ExpectedClaims are the values that Verify requires.
type ExpectedClaims struct {
	Issuer    string
	Audiences []string // at least one is required
	Scopes    []string // all are required
}

// Claims are the payload of a verified token.
type Claims struct {
	jwt.Claims
	Extra map[string]jsontext.Value `json:",embed"`
}

// GetString returns the claim name, or "" if it is absent or not a string.
func (c Claims) GetString(name string) (text string) {
	_ = json.Unmarshal(c.Extra[name], &text) // on error, text stays empty
	return text
}

// IsTrue reports whether the claim name is true or, as some issuers send it, "true".
func (c Claims) IsTrue(name string) bool {
	return c.Extra[name].Kind() == 't' || c.GetString(name) == "true"
}

// StandardEmailClaim is the email claim of OpenID Connect, whose value a user can often choose.
const StandardEmailClaim = "email"

// GetTrustedEmail returns the email address in the claim name. For StandardEmailClaim it returns "" unless the issuer has verified
// the address. Entra ID has no email_verified, and reports with xms_edov that the user's tenant owns the address's domain.
func (c Claims) GetTrustedEmail(name string) string {
	isVerified := c.IsTrue("email_verified") || jsonapi.IsNull(c.Extra["email_verified"]) && (c.IsTrue("xms_edov") || c.GetString("xms_edov") == "1")
	if name == StandardEmailClaim && !isVerified {
		return ""
	}
	return c.GetString(name)
}

// listScopes reads RFC 9068's claim, and scp, which Entra ID sends as a string and Okta as a list.
func (c Claims) listScopes() (scopes []string) {
	for _, name := range []string{"scope", "scp"} {
		var listed []string
		if json.Unmarshal(c.Extra[name], &listed) != nil {
			listed = strings.Fields(c.GetString(name))
		}
		scopes = append(scopes, listed...)
	}
	return scopes
}

// Verify checks the token's signature against the keys of expected.Issuer, validates its claims, and returns them.
func (k *Keyring) Verify(ctx context.Context, token string, expected ExpectedClaims) (claims Claims, err error) {
	signed, err := jose.ParseSignedCompact(token, algorithms)
	if err != nil {
		return claims, newInvalidTokenError("is not a JWT signed with a public key")
	}
	header := signed.Signatures[0].Header
	keys, err := k.getKeys(ctx, expected.Issuer, header.KeyID)
	if err != nil {
		return claims, err
	}
	for _, key := range keys {
		payload, err := signed.Verify(key)
		if err != nil || key.Algorithm != "" && key.Algorithm != header.Algorithm {
			continue
		}
		if json.Unmarshal(payload, &claims) != nil {
			return claims, newInvalidTokenError("has malformed claims")
		}
		return claims, claims.validate(expected)
	}
	return claims, newInvalidTokenError("is not signed by a key of %s", expected.Issuer)
}

func (c Claims) validate(expected ExpectedClaims) error {
	timeErr, granted := c.ValidateWithLeeway(jwt.Expected{}, clockSkew), c.listScopes()
	switch {
	case c.Issuer != expected.Issuer:
		return newInvalidTokenError("names the issuer %.200q, and not %q", c.Issuer, expected.Issuer)
	case !slices.ContainsFunc(expected.Audiences, c.Audience.Contains):
		return newInvalidTokenError("does not have the audience %q", expected.Audiences[0])
	case c.Expiry == nil, c.Subject == "", len(c.Subject) > maxSubjectBytes:
		return newInvalidTokenError("needs an exp, and a sub of at most %d bytes", maxSubjectBytes)
	case errors.Is(timeErr, jwt.ErrExpired):
		return ErrExpired
	case timeErr != nil:
		return newInvalidTokenError("is not valid yet")
	case slices.ContainsFunc(expected.Scopes, func(scope string) bool { return !slices.Contains(granted, scope) }):
		return ErrScope
	}
	return nil
}
