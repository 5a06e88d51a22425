package authserver

import (
	"context"
	"crypto/rand"
	"errors"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

const (
	codeLifetime    = 5 * time.Minute
	maxCodesPerUser = 50 // a new code deletes the user's oldest
)

// codeChallengePattern matches a SHA-256 hash in base64url.
var codeChallengePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{43}$`)

var (
	errUnknownResource = newOAuthError("invalid_target", "The resource is not the URL of an active gateway that allows sign-in. Check the URL in your client, or ask an admin to enable sign-in")
	errUserNotAllowed  = newOAuthError("access_denied", "This gateway does not allow your account. Ask an admin to add you or one of your groups to it, with a role other than viewer")
	errNoGateway       = newOAuthError("access_denied", "No gateway allows your account. Ask an admin to add you or one of your groups to a gateway")
	errConsentDenied   = newOAuthError("access_denied", "The user denied the request")
)

// Consent is an authorization request whose client and redirect URI are valid. Exactly one of Rejection, Choices and Gateway is set.
type Consent struct {
	Client Client
	// Rejection is the reason that the request cannot be granted.
	Rejection *apierror.Error
	// Choices lists the user's gateways, if there are several and the request has no resource.
	Choices  []*gateway.Compiled
	Gateway  *gateway.Compiled
	Snapshot *snapshot.Snapshot // contains Gateway
	Caller   access.Actor       // the actor of the client's future calls, without a token ID

	issuer, redirectURI string
	parameters          url.Values
}

// PrepareConsent validates the parameters of an authorization request for userID. An error must not be sent to the redirect URI.
func (s *Service) PrepareConsent(ctx context.Context, userID ids.UUID, parameters url.Values) (c Consent, err error) {
	c.issuer, c.parameters = s.PublicURL, parameters
	if err := checkSingleValues(parameters); err != nil {
		return c, err
	}
	if c.Client, err = s.findClient(ctx, parameters.Get("client_id")); err != nil {
		return c, err
	}
	if c.redirectURI, err = c.Client.resolveRedirectURI(parameters.Get("redirect_uri")); err != nil {
		return c, err
	}
	switch {
	case parameters.Get("response_type") != "code":
		err = newOAuthError("unsupported_response_type", "The response_type must be code")
	case parameters.Get("code_challenge_method") != "S256" || !codeChallengePattern.MatchString(parameters.Get("code_challenge")):
		err = newOAuthError("invalid_request", "PKCE is required: send a code_challenge with the code_challenge_method S256")
	case parameters.Get("resource") == "":
		err = s.selectDefaultGateway(ctx, &c, userID)
	default:
		err = s.selectGateway(ctx, &c, userID, s.parseResource(parameters.Get("resource")))
	}
	if c.Rejection = apierror.From(err); c.Rejection != nil {
		return c, nil
	}
	return c, err
}

// selectGateway sets c.Gateway to the gateway whose ID or public ID is pathID, if userID may sign in to it.
func (s *Service) selectGateway(ctx context.Context, c *Consent, userID ids.UUID, pathID string) error {
	id, _ := ids.Parse(pathID) // empty for a public ID
	subjects, err := s.listSubjects(ctx, userID, `g.id = $2 OR g.public_id = $3`, id, pathID)
	if err != nil {
		return err
	} else if len(subjects) == 0 {
		return errUnknownResource
	}
	snap, g, err := s.loadGateway(ctx, subjects[0])
	if err != nil {
		return err
	}
	if err := g.CheckSignIn(userID); errors.Is(err, gateway.ErrDisabled) {
		return errUnknownResource
	} else if err != nil {
		return errUserNotAllowed
	}
	c.Gateway, c.Snapshot, c.Caller = g, snap, g.ApplyContext(subjects[0].buildActor(""))
	return nil
}

// selectDefaultGateway handles a request without a resource. It selects the only gateway that allows userID, or sets c.Choices.
func (s *Service) selectDefaultGateway(ctx context.Context, c *Consent, userID ids.UUID) error {
	subjects, err := s.listSubjects(ctx, userID, `g.company_id IN (SELECT company_id FROM memberships WHERE principal_id = $1 AND status = 'active')`)
	if err != nil {
		return err
	}
	var allowed []*gateway.Compiled
	for _, subject := range subjects {
		if _, g, err := s.loadGateway(ctx, subject); err != nil {
			return err
		} else if g.CheckSignIn(userID) == nil {
			allowed = append(allowed, g)
		}
	}
	switch len(allowed) {
	case 0:
		return errNoGateway
	case 1:
		return s.selectGateway(ctx, c, userID, allowed[0].PublicID)
	}
	c.Choices = allowed
	return nil
}

// GetRedirectHost returns the host, or the private-use scheme and host, that receives the authorization code.
func (c Consent) GetRedirectHost() string { return formatRedirectHost(c.redirectURI) }

// HasLoopbackRedirect reports whether the redirect URI is a loopback address of the user's computer.
func (c Consent) HasLoopbackRedirect() bool { return isLoopbackURI(parseRedirectURI(c.redirectURI)) }

// BuildRequestPath returns the path and query of the same authorization request, with g as its resource and an explicit redirect URI.
// A form that posts to it grants what the page showed, even if the defaults have changed since.
func (c Consent) BuildRequestPath(g *gateway.Compiled) string {
	parameters := c.parameters.Clone()
	parameters.Set("redirect_uri", c.redirectURI)
	parameters.Set("resource", c.issuer+gateway.EndpointPrefix+g.PublicID)
	return AuthorizationPath + "?" + parameters.Encode()
}

// BuildErrorURL returns the redirect that reports c.Rejection to the client, or the user's denial if there is no rejection.
func (c Consent) BuildErrorURL() string {
	apiErr := errConsentDenied
	if c.Rejection != nil {
		apiErr = c.Rejection
	}
	return c.buildResponseURL(url.Values{"error": {apiErr.Code}, "error_description": {apiErr.Message}})
}

// buildResponseURL appends response, the request's state and the issuer (RFC 9207) to the redirect URI.
func (c Consent) buildResponseURL(response url.Values) string {
	response.Set("iss", c.issuer)
	if state := c.parameters.Get("state"); state != "" {
		response.Set("state", state)
	}
	if strings.Contains(c.redirectURI, "?") {
		return c.redirectURI + "&" + response.Encode()
	}
	return c.redirectURI + "?" + response.Encode()
}

// GrantConsent stores an authorization code for c, whose Gateway must be set. It returns the redirect that delivers the code.
// sessionID is the token that authenticated the user.
func (s *Service) GrantConsent(ctx context.Context, sessionID ids.UUID, c Consent) (string, error) {
	code, batch := codePrefix+rand.Text(), &pgx.Batch{}
	batch.Queue(`DELETE FROM authorization_codes WHERE hash IN (SELECT hash FROM authorization_codes WHERE user_id = $1 ORDER BY expires_at DESC OFFSET $2)`,
		c.Caller.UserID, maxCodesPerUser-1)
	batch.Queue(`
		INSERT INTO authorization_codes (hash, company_id, gateway_id, user_id, session_id, client_id, client_name, redirect_uri, code_challenge, expires_at)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, now() + $10::interval)`,
		s.hashCode(code), c.Caller.CompanyID, c.Gateway.ID, c.Caller.UserID, sessionID,
		c.Client.ID, c.Client.Name, c.redirectURI, c.parameters.Get("code_challenge"), codeLifetime)
	if err := db.SendBatch(ctx, s.Pool, batch); err != nil {
		return "", err
	}
	return c.buildResponseURL(url.Values{"code": {code}}), nil
}

func (s *Service) hashCode(code string) string { return s.Keys.HashStrings("authorization code", code) }
