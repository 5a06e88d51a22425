// Package authserver is the OAuth 2.1 authorization server at which MCP clients sign in to gateways.
//
// A user's consent yields an authorization code, and the code yields a signed-in client. That client is one row in tokens,
// to which all of its calls are attributed. Its access tokens and refresh tokens only refer to that row.
package authserver

import (
	"context"
	"net/url"
	"slices"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/vault"
)

// The paths of the endpoints, under the public URL, which is the issuer identifier.
const (
	MetadataPath      = "/.well-known/oauth-authorization-server"
	AuthorizationPath = "/oauth/authorize"
	TokenPath         = "/oauth/token"
	RegistrationPath  = "/oauth/register"
	RevocationPath    = "/oauth/revoke"
)

// Config holds the dependencies of Service.
type Config struct {
	Pool          *pgxpool.Pool
	Keys          *vault.Keys
	Egress        *egress.Client
	Snapshots     *snapshot.Cache
	Authenticator *identity.Authenticator
	PublicURL     string
}

// Service implements the authorization server's endpoints, and manages signed-in clients.
type Service struct {
	Config
	documents       *documentCache
	usedGenerations *lru.Cache[ids.UUID, int64] // by token ID: the used_generation that this process has stored
}

const maxCachedGenerations = 50_000

// NewService returns a Service with empty caches.
func NewService(config Config) *Service {
	usedGenerations, _ := lru.New[ids.UUID, int64](maxCachedGenerations) // fails only for a size below 1
	return &Service{Config: config, documents: newDocumentCache(config.Egress), usedGenerations: usedGenerations}
}

// ServerMetadata is the authorization server metadata of RFC 8414. The SDK's type is not used, because it encodes an empty jwks_uri.
type ServerMetadata struct {
	Issuer                string   `json:"issuer"`
	AuthorizationEndpoint string   `json:"authorization_endpoint"`
	TokenEndpoint         string   `json:"token_endpoint"`
	RegistrationEndpoint  string   `json:"registration_endpoint"`
	RevocationEndpoint    string   `json:"revocation_endpoint"`
	ResponseTypes         []string `json:"response_types_supported"`
	ResponseModes         []string `json:"response_modes_supported"`
	GrantTypes            []string `json:"grant_types_supported"`
	TokenAuthMethods      []string `json:"token_endpoint_auth_methods_supported"`
	RevocationAuthMethods []string `json:"revocation_endpoint_auth_methods_supported"`
	CodeChallengeMethods  []string `json:"code_challenge_methods_supported"`
	SupportsDocuments     bool     `json:"client_id_metadata_document_supported"`
	SendsIssuer           bool     `json:"authorization_response_iss_parameter_supported"`
}

// Every client is a public client that uses the authorization code flow.
const publicClientAuthMethod = "none"

var (
	responseTypes = []string{"code"}
	grantTypes    = []string{"authorization_code", "refresh_token"}
)

// GetMetadata returns the document that is served at MetadataPath.
func (s *Service) GetMetadata() ServerMetadata {
	return ServerMetadata{
		Issuer: s.PublicURL, AuthorizationEndpoint: s.PublicURL + AuthorizationPath, TokenEndpoint: s.PublicURL + TokenPath,
		RegistrationEndpoint: s.PublicURL + RegistrationPath, RevocationEndpoint: s.PublicURL + RevocationPath,
		ResponseTypes: responseTypes, ResponseModes: []string{"query"}, GrantTypes: grantTypes, CodeChallengeMethods: []string{"S256"},
		TokenAuthMethods: []string{publicClientAuthMethod}, RevocationAuthMethods: []string{publicClientAuthMethod},
		SupportsDocuments: true, SendsIssuer: true,
	}
}

// newOAuthError returns an error whose Code is the error parameter of RFC 6749.
func newOAuthError(code, format string, args ...any) *apierror.Error {
	return apierror.New(apierror.KindInvalid, code, format, args...)
}

// IsOAuthError reports whether apiErr.Code is an error code of the token or registration endpoint.
func IsOAuthError(apiErr *apierror.Error) bool {
	return slices.Contains(strings.Fields(`invalid_request invalid_client invalid_grant invalid_target unsupported_grant_type
		invalid_client_metadata invalid_redirect_uri`), apiErr.Code)
}

// checkSingleValues rejects a repeated parameter, as RFC 6749 requires.
func checkSingleValues(parameters url.Values) error {
	for name, values := range parameters {
		if len(values) > 1 {
			return newOAuthError("invalid_request", "The parameter %.40s is repeated", url.QueryEscape(name))
		}
	}
	return nil
}

// parseResource returns the gateway ID or public ID in a resource indicator (RFC 8707), or "" if it is not a gateway's endpoint URL.
func (s *Service) parseResource(resource string) string {
	parsed, err := url.Parse(resource)
	if err != nil || parsed.Fragment != "" || !gateway.IsOwnOrigin(s.PublicURL, parsed) {
		return ""
	}
	return gateway.ParseEndpointPath(strings.TrimSuffix(parsed.Path, "/"))
}

// subject identifies a user of a gateway, at the company's current config version.
type subject struct {
	CompanyID, GatewayID, UserID ids.UUID
	ConfigVersion                int64
}

func (s subject) buildActor(tokenID ids.UUID) access.Actor {
	return access.Actor{Kind: access.GatewayToken, TokenID: tokenID, CompanyID: s.CompanyID, ConfigVersion: s.ConfigVersion, GatewayID: s.GatewayID, UserID: s.UserID}
}

// loadGateway returns the gateway of subject, and the snapshot that contains it.
func (s *Service) loadGateway(ctx context.Context, subject subject) (*snapshot.Snapshot, *gateway.Compiled, error) {
	snap, err := s.Snapshots.Get(ctx, subject.buildActor(""))
	if err != nil {
		return nil, nil, err
	}
	return snap, snap.Gateways[subject.GatewayID], nil
}

// listSubjects returns a subject of userID for each active gateway that satisfies the SQL condition. args start at $2.
func (s *Service) listSubjects(ctx context.Context, userID ids.UUID, condition string, args ...any) ([]subject, error) {
	return db.QueryAll[subject](ctx, s.Pool, `
		SELECT g.company_id, g.id AS gateway_id, $1::uuid AS user_id, c.config_version FROM gateways g JOIN companies c ON c.id = g.company_id
		WHERE g.status = 'active' AND c.status <> 'archived' AND (`+condition+`) ORDER BY g.name, g.id`, append([]any{userID}, args...)...)
}
