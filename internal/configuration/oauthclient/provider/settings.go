// Package provider implements the OAuth client protocol: discovery, client registration, and token requests.
// It is stateless, and sends each request once, through egress.
package provider

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// Values of Settings.GrantType.
const (
	AuthorizationCode = "authorization_code"
	ClientCredentials = "client_credentials"
	JWTBearer         = "jwt_bearer"
)

// Values of Settings.Registration.
const (
	registrationDynamic          = "dynamic"
	registrationMetadataDocument = "metadata_document"
)

// Settings are a connection's config.oauth. An MCP server that publishes its metadata needs none of them.
type Settings struct {
	GrantType string   `json:"grantType,omitzero" validate:"omitempty,oneof=authorization_code client_credentials jwt_bearer"`
	Scopes    []string `json:"scopes,omitzero" validate:"max=100"`

	ClientID       string   `json:"clientId,omitzero" validate:"max=2000"`
	ClientSecretID ids.UUID `json:"clientSecretId,omitzero"`
	// KeySecretID is the secret with a private key: the client's PEM key, or a service account's JSON file for JWTBearer.
	KeySecretID ids.UUID `json:"keySecretId,omitzero"`
	AuthMethod  string   `json:"tokenEndpointAuthMethod,omitzero" validate:"omitempty,oneof=client_secret_basic client_secret_post"`
	// KeyID and AssertionAudience are the kid header and the aud claim of a private_key_jwt assertion.
	KeyID             string `json:"kid,omitzero" validate:"max=2000"`
	AssertionAudience string `json:"assertionAudience,omitzero" validate:"max=2000"`
	// Registration selects how Toolgate obtains a client if ClientID is empty.
	Registration string `json:"registration,omitzero" validate:"omitempty,oneof=dynamic metadata_document"`

	Issuer string `json:"issuer,omitzero"`
	// ReportedIssuer is accepted as the issuer in the metadata that is fetched from Issuer.
	ReportedIssuer   string `json:"reportedIssuer,omitzero" validate:"max=2000"`
	AuthorizationURL string `json:"authorizationUrl,omitzero"`
	TokenURL         string `json:"tokenUrl,omitzero"`
	RevocationURL    string `json:"revocationUrl,omitzero"`
	// Resource overrides the discovered resource indicator (RFC 8707). An empty string omits the parameter.
	Resource *string `json:"resource,omitzero" validate:"omitempty,max=2000"`
	// OfflineAccess overrides whether the scope offline_access is added to an authorization request.
	OfflineAccess *bool `json:"offlineAccess,omitzero"`
	// AuthorizeParameters are added to the authorization request. An empty value omits a default parameter.
	AuthorizeParameters map[string]string `json:"authorizeParameters,omitzero" validate:"max=20,dive,max=2000"`

	Exchange *Exchange `json:"exchange,omitzero"`

	// MCPURL is the connection's URL, if it is a remote MCP server.
	MCPURL string `json:"-"`
}

// Exchange allows agents to exchange an account's token for one with narrower scopes (RFC 8693).
type Exchange struct {
	Scopes        []string `json:"scopes" validate:"required,min=1,max=100"` // the scopes that an agent may request
	Audience      string   `json:"audience,omitzero" validate:"max=2000"`
	MaxTTLSeconds int      `json:"maxTtlSeconds,omitzero" validate:"min=0,max=86400"`
}

// reservedParameters are the authorization request parameters that Toolgate sets.
var reservedParameters = strings.Fields(`response_type response_mode client_id redirect_uri state scope resource code_challenge code_challenge_method`)

// NeedsConsent reports whether a user must sign in to obtain the first token.
func (s Settings) NeedsConsent() bool { return s.GrantType == "" || s.GrantType == AuthorizationCode }

// GetBinding returns a string that identifies the client, server and resource. Tokens obtained under a different binding are invalid.
func (s Settings) GetBinding() string {
	parts := []string{s.ClientID, s.Issuer, s.AuthorizationURL, s.TokenURL, *cmp.Or(s.Resource, new("")), s.MCPURL}
	if s.ReportedIssuer != "" {
		parts = append(parts, s.ReportedIssuer)
	}
	if !s.NeedsConsent() {
		parts = append(append(parts, s.GrantType, string(s.KeySecretID)), s.Scopes...)
	}
	return fmt.Sprintf("%q", parts)
}

// Validate returns a field error for incomplete or inconsistent settings.
func (s Settings) Validate() error {
	for _, field := range [][2]string{{"issuer", s.Issuer}, {"authorizationUrl", s.AuthorizationURL}, {"tokenUrl", s.TokenURL}, {"revocationUrl", s.RevocationURL}} {
		if field[1] != "" && !isWebURL(field[1]) {
			return newFieldError(field[0], "must be an http or https URL with no user name or fragment")
		}
	}
	for name := range s.AuthorizeParameters {
		if slices.Contains(reservedParameters, name) {
			return newFieldError("authorizeParameters."+name, "is set by Toolgate")
		}
	}
	switch {
	case s.TokenURL == "" && (s.Issuer == "" && s.MCPURL == "" || s.AuthorizationURL != ""):
		return newFieldError("tokenUrl", "is required, unless an issuer or an MCP server publishes all the endpoints")
	case s.ReportedIssuer != "" && (s.Issuer == "" || s.TokenURL != ""): // without Issuer, the MCP server could name any host that claims ReportedIssuer
		return newFieldError("reportedIssuer", "requires issuer, the URL that the metadata is fetched from, and cannot be set together with tokenUrl")
	case s.TokenURL != "" && s.NeedsConsent() && s.AuthorizationURL == "":
		return newFieldError("authorizationUrl", "is required with tokenUrl")
	case s.GrantType == JWTBearer && s.KeySecretID == "":
		return newFieldError("keySecretId", "is required: the secret that holds the service account's key file")
	case s.GrantType != JWTBearer && s.ClientID == "" && (s.TokenURL != "" || s.ClientSecretID != "" || s.KeySecretID != ""):
		return newFieldError("clientId", "is required")
	case s.GrantType == ClientCredentials && s.ClientSecretID == "" && s.KeySecretID == "":
		return newFieldError("clientSecretId", "is required, or keySecretId")
	case (s.KeyID != "" || s.AssertionAudience != "") && (s.KeySecretID == "" || s.GrantType == JWTBearer):
		return newFieldError("keySecretId", "must be the client's private key, since kid or assertionAudience is set")
	case s.Registration != "" && s.ClientID != "":
		return newFieldError("registration", "cannot be set together with clientId")
	case s.ClientSecretID != "" && s.KeySecretID != "":
		return newFieldError("keySecretId", "cannot be set together with clientSecretId")
	}
	if s.Exchange != nil {
		if err := ValidateScopes("config.oauth.exchange.scopes", s.Exchange.Scopes, nil); err != nil {
			return err
		}
	}
	return ValidateScopes("config.oauth.scopes", s.Scopes, nil)
}

// ValidateScopes rejects a malformed scope, and one that is not in allowedScopes unless that is empty.
func ValidateScopes(field string, scopes, allowedScopes []string) error {
	for _, scope := range scopes {
		if scope == "" || len(scope) > 500 || strings.ContainsFunc(scope, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return apierror.InvalidField(field, "must list scopes separately, each in ASCII with no space")
		}
		if len(allowedScopes) > 0 && !slices.Contains(allowedScopes, scope) {
			return apierror.Forbidden("The scope %s is not among those that the connection allows: %s", scope, strings.Join(allowedScopes, ", "))
		}
	}
	return nil
}

func newFieldError(field, problem string) error {
	return apierror.InvalidField("config.oauth."+field, problem)
}

func isWebURL(text string) bool {
	u, err := url.Parse(text)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != "" && u.User == nil && u.Fragment == ""
}
