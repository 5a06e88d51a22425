package gateway

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// The first request of an OAuth subject links it to a member. The link is a gateway token whose secret is never disclosed.
// Calls are attributed to that token, so their idempotency keys, tasks and approvals remain valid across access tokens.
// The link grants no other access: console sign-in does not read it.

var (
	errLinkRevoked    = apierror.New(apierror.KindUnauthenticated, "gateway_token_revoked", "The sign-in has been revoked since this access token was issued")
	errUnknownSubject = apierror.New(apierror.KindForbidden, "gateway_subject_unknown",
		"The access token contains no verified email address of an active member who may call tools")
	errSubjectConflict = apierror.New(apierror.KindForbidden, "gateway_subject_conflict",
		"This member has signed in as another subject of the issuer. Revoke that sign-in first")
	errLinkedConcurrently = errors.New("another request has linked the subject")
)

// SignIn verifies an access token from the issuer of the gateway pathID, and returns its actor.
// If it rejects a token that passed verification, the returned actor still has GatewayID set.
func (s *Service) SignIn(ctx context.Context, pathID, token string) (access.Actor, error) {
	r, err := s.FindResource(ctx, pathID)
	if err != nil {
		return access.Actor{}, err
	} else if r == nil || !r.OAuth.Enabled {
		return access.Actor{}, ErrWrongGateway
	}
	expected := issuer.ExpectedClaims{Issuer: r.OAuth.Issuer, Scopes: r.OAuth.Scopes, Audiences: []string{
		s.PublicURL + EndpointPrefix + r.PublicID, s.PublicURL + FormatPathByID(r.ID),
	}}
	if r.OAuth.Audience != "" {
		expected.Audiences = append([]string{r.OAuth.Audience}, expected.Audiences...)
	}
	claims, err := s.Issuers.Verify(ctx, token, expected)
	if err != nil {
		return access.Actor{}, err
	}
	actor := access.Actor{Kind: access.GatewayToken, CompanyID: r.CompanyID, GatewayID: r.ID}
	link, err := findLink(ctx, s.Pool, r, claims)
	if err == nil && link.ID == "" {
		if err = s.createLink(ctx, actor, r, claims); err == nil || errors.Is(err, errLinkedConcurrently) {
			link, err = findLink(ctx, s.Pool, r, claims)
		}
	}
	actor.TokenID, actor.UserID, actor.ConfigVersion = link.ID, link.UserID, link.ConfigVersion
	switch {
	case err != nil:
	case link.ID == "", link.RevokedAt != nil:
		err = errLinkRevoked
	case link.Archived:
		err = ErrDisabled
	case link.IsLastUsedStale:
		err = identity.MarkTokenUsed(ctx, s.Pool, link.ID)
	}
	return actor, err
}

type subjectLink struct {
	ID, UserID                ids.UUID
	RevokedAt                 *time.Time
	ConfigVersion             int64
	Archived, IsLastUsedStale bool
}

// findLink returns the first of a subject's links that had not been revoked when the access token was issued, or the zero value.
func findLink(ctx context.Context, q db.Querier, r *Resource, claims issuer.Claims) (subjectLink, error) {
	var issuedAt *time.Time // without iat, a revocation only causes the next request to create a new link
	if claims.IssuedAt != nil {
		issuedAt = new(claims.IssuedAt.Time())
	}
	found, err := db.QueryOne[subjectLink](ctx, q, "Sign-in", `
		SELECT t.id, t.user_id, t.revoked_at, c.config_version, c.status = 'archived' AS archived,
			t.last_used_at IS NULL OR t.last_used_at < now() - interval '1 minute' AS is_last_used_stale
		FROM gateway_tokens g JOIN tokens t USING (id) JOIN companies c ON c.id = g.company_id
		WHERE g.gateway_id = $1 AND g.issuer = $2 AND g.subject_id = $3 AND (t.revoked_at IS NULL OR t.revoked_at > $4)
		ORDER BY t.revoked_at LIMIT 1`, r.ID, r.OAuth.Issuer, claims.Subject, issuedAt)
	if apierror.IsNotFound(err) {
		return subjectLink{}, nil
	}
	return found, err
}

// createLink increments the config version, since snapshots contain each link's issuer. This also serializes concurrent requests.
func (s *Service) createLink(ctx context.Context, actor access.Actor, r *Resource, claims issuer.Claims) (err error) {
	if actor.UserID, err = s.findSubjectMember(ctx, r, claims); err != nil {
		return err
	}
	_, err = audit.ChangeConfig(ctx, s.Pool, actor, actionTokenCreated, func(tx pgx.Tx, entry *audit.Entry) (minted MintedToken, err error) {
		isSameSubject, err := db.QueryValues[bool](ctx, tx, `
			SELECT g.subject_id = $3 FROM gateway_tokens g JOIN tokens t USING (id)
			WHERE g.gateway_id = $1 AND g.issuer = $2 AND (g.subject_id = $3 OR t.user_id = $4) AND t.revoked_at IS NULL ORDER BY 1 DESC`,
			r.ID, r.OAuth.Issuer, claims.Subject, actor.UserID)
		switch {
		case err != nil:
			return minted, err
		case len(isSameSubject) > 0 && isSameSubject[0]:
			return minted, errLinkedConcurrently
		case len(isSameSubject) > 0:
			return minted, errSubjectConflict
		}
		g, err := Find(ctx, tx, r.CompanyID, r.ID)
		if err != nil {
			return minted, err
		}
		return s.insertToken(ctx, tx, actor, entry, g, Token{UserID: actor.UserID, Issuer: &r.OAuth.Issuer, SubjectType: oauthSubject, TokenFields: TokenFields{
			Name: "OAuth sign-in", ClientLabel: "Any", OwnerNote: "Linked at the first sign-in",
			SubjectID: &claims.Subject, AllowedActions: allActions,
		}})
	})
	return err
}

// findSubjectMember returns the member whose SSO account has this issuer and subject, or else the member with the token's email address.
func (s *Service) findSubjectMember(ctx context.Context, r *Resource, claims issuer.Claims) (ids.UUID, error) {
	email := claims.GetTrustedEmail(r.OAuth.EmailClaim)
	if r.RequiresEmailVerified && r.OAuth.EmailClaim == standardEmailClaim && !claims.IsTrue("email_verified") {
		email = ""
	}
	// The C collation folds only ASCII letters. Unicode case folding would make the Kelvin sign equal to k.
	found, err := db.QueryValues[ids.UUID](ctx, s.Pool, `
		SELECT id FROM users WHERE id IN (`+selectCallerMembers+`) AND coalesce(
			id = (SELECT user_id FROM sso_accounts WHERE issuer = $2 AND subject = $3 AND user_id IN (SELECT principal_id FROM memberships WHERE company_id = $1)),
			lower(email COLLATE "C") = lower(nullif($4, '') COLLATE "C"))`, r.CompanyID, r.OAuth.Issuer, claims.Subject, email)
	if err != nil {
		return "", err
	} else if len(found) != 1 {
		return "", errUnknownSubject
	}
	return found[0], nil
}

// MetadataPrefix followed by an endpoint's path is the path of its protected resource metadata (RFC 9728).
const MetadataPrefix = "/.well-known/oauth-protected-resource"

const standardEmailClaim = issuer.StandardEmailClaim

// scopePattern is the scope syntax of RFC 6749. It excludes the characters that would terminate a quoted string in a challenge.
var scopePattern = regexp.MustCompile(`^[!#-\[\]-~]{1,200}$`)

// OAuthConfig allows a gateway's clients to authenticate with an external OpenID Connect issuer.
type OAuthConfig struct {
	Enabled bool   `json:"enabled"`
	Issuer  string `json:"issuer" validate:"max=2000"`
	// Audience is accepted in addition to the endpoint's URL, for an issuer that ignores the resource parameter.
	Audience string   `json:"audience" validate:"max=2000"`
	Scopes   []string `json:"scopes" validate:"max=20,unique"` // a token must have all of them
	// EmailClaim is the claim that maps a new subject to a member. The standard claim "email" must also be marked as verified.
	EmailClaim  string `json:"emailClaim" validate:"notblank,max=200"`
	ReservedFor string `json:"reservedFor" validate:"max=40"` // ignored; accepted for script compatibility
}

func (c OAuthConfig) validate() error {
	switch {
	case (c.Enabled || c.Issuer != "") && (!provider.IsSecureURL(c.Issuer) || strings.ContainsAny(c.Issuer, "?#")):
		return apierror.InvalidField("authConfig.oauth.issuer", "must be an https URL with no query, identical to the iss claim of the issuer's tokens")
	case slices.ContainsFunc(c.Scopes, func(scope string) bool { return !scopePattern.MatchString(scope) }):
		return apierror.InvalidField("authConfig.oauth.scopes", "must each be up to 200 ASCII characters, with no space, quote or backslash")
	}
	return nil
}

// Resource is an active gateway with sign-in or an external issuer enabled: an OAuth protected resource.
type Resource struct {
	ID, CompanyID ids.UUID
	PublicID      string
	OAuth         OAuthConfig `db:"oauth"` // zero if Toolgate is the authorization server
	// RequiresEmailVerified is set if OAuth was enabled by a release that did not accept xms_edov.
	RequiresEmailVerified bool
}

// FindResource returns the Resource whose ID or public ID is pathID, or nil.
func (s *Service) FindResource(ctx context.Context, pathID string) (*Resource, error) {
	id, _ := ids.Parse(pathID) // empty for a public ID
	r, err := db.QueryOne[Resource](ctx, s.Pool, "Gateway", `
		SELECT id, company_id, public_id, auth_config -> 'oauth' AS oauth, requires_email_verified FROM gateways
		WHERE (id = $1 OR public_id = $2) AND status = 'active'
			AND ((auth_config #>> '{oauth,enabled}')::boolean OR (auth_config #>> '{signIn,enabled}')::boolean)`, id, pathID)
	if apierror.IsNotFound(err) {
		return nil, nil
	} else if !r.OAuth.Enabled {
		r.OAuth = OAuthConfig{}
	}
	return &r, err
}

// BuildChallenge returns the WWW-Authenticate header for apiErr, or "" if a new access token would not resolve the error.
func (r *Resource) BuildChallenge(metadataURL string, apiErr *apierror.Error, sentToken bool) string {
	challenge := `Bearer resource_metadata="` + metadataURL + `"`
	if len(r.OAuth.Scopes) > 0 {
		challenge += `, scope="` + strings.Join(r.OAuth.Scopes, " ") + `"`
	}
	switch {
	case apiErr.Code == issuer.ErrScope.Code:
		return challenge + `, error="insufficient_scope"`
	case apiErr.Kind != apierror.KindUnauthenticated:
		return ""
	case sentToken:
		return challenge + `, error="invalid_token"`
	}
	return challenge
}
