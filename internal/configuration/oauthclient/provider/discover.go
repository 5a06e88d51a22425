package provider

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/go-jose/go-jose/v4"
	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"toolgate/internal/platform/egress"
)

// Server is the metadata of an authorization server (RFC 8414).
type Server struct {
	Issuer              string   `json:"issuer"`
	AuthorizationURL    string   `json:"authorization_endpoint"`
	TokenURL            string   `json:"token_endpoint"`
	RegistrationURL     string   `json:"registration_endpoint,omitzero"`
	RevocationURL       string   `json:"revocation_endpoint,omitzero"`
	AuthMethods         []string `json:"token_endpoint_auth_methods_supported,omitzero"`
	SupportsMetadataURL bool     `json:"client_id_metadata_document_supported,omitzero"`
	SendsIssuer         bool     `json:"authorization_response_iss_parameter_supported,omitzero"`
}

// Target is an authorization server, with the resource and scopes to request from it.
type Target struct {
	Server   Server   `json:"server"`
	Resource string   `json:"resource,omitzero"`
	Scopes   []string `json:"scopes,omitzero"`
	// IsDeclared means that the MCP server declares OAuth, in its challenge or with metadata. Discover also sets it with an error.
	IsDeclared bool `json:"-"`

	requestsOfflineAccess bool
}

// Discover completes the settings from the MCP server's resource metadata (RFC 9728), and then its authorization server's metadata.
func (c *Requester) Discover(ctx context.Context, s Settings) (_ Target, err error) {
	var resource resourceMetadata
	server := serverMetadata{Server: Server{Issuer: s.Issuer, AuthorizationURL: s.AuthorizationURL, TokenURL: s.TokenURL}}
	if s.TokenURL == "" {
		if s.MCPURL != "" {
			if resource, err = c.fetchResourceMetadata(ctx, s.MCPURL); err != nil {
				return Target{IsDeclared: resource.isDeclared}, err
			}
		}
		server, err = c.discoverServer(ctx, s, resource)
	}
	target := Target{Server: server.Server, IsDeclared: resource.isDeclared || server.Issuer != "" && !server.isAssumed}
	vendor := server.getVendorDefaults()
	if s.Resource != nil {
		target.Resource = *s.Resource
	} else if !vendor.omitsResource {
		target.Resource = resource.Resource
	}
	target.requestsOfflineAccess = s.NeedsConsent() && *cmp.Or(s.OfflineAccess, new(vendor.needsOfflineAccess || slices.Contains(server.Scopes, offlineAccess)))
	if target.SetScopes(s.Scopes); len(s.Scopes) == 0 {
		target.SetScopes(resource.Scopes)
	}
	return target, err
}

// discoverServer fetches and validates the metadata of the authorization server that s or resource names.
func (c *Requester) discoverServer(ctx context.Context, s Settings, resource resourceMetadata) (serverMetadata, error) {
	issuer := cmp.Or(s.Issuer, resource.getIssuer())
	server, err := c.fetchServerMetadata(ctx, issuer, s.Issuer == "" && resource.legacy)
	if err == nil {
		err = s.checkIssuer(issuer, server.Issuer)
	}
	switch {
	case err != nil:
	case !isWebURL(server.TokenURL) || s.NeedsConsent() && !isWebURL(server.AuthorizationURL):
		err = newUpstreamError(CodeDiscovery, "The authorization server %s does not publish its endpoints as http or https URLs; %s", issuer, explicitEndpointsAdvice)
	case !s.NeedsConsent() || slices.Contains(server.PKCEMethods, "S256"):
	case server.PKCEMethods != nil:
		err = newUpstreamError(CodeDiscovery, "The authorization server %s does not offer PKCE with S256, which Toolgate requires", issuer)
	case s.ClientID == "": // Entra ID and Cognito support S256 without listing it, and both require a configured client
		err = newUpstreamError(CodeDiscovery, "The authorization server %s does not list PKCE in code_challenge_methods_supported. If it supports S256, %s", issuer, c.formatClientAdvice())
	}
	return server, err
}

const explicitEndpointsAdvice = "set authorizationUrl, tokenUrl and clientId in config.oauth"

type resourceMetadata struct {
	Resource   string   `json:"resource"`
	Issuers    []string `json:"authorization_servers"`
	Scopes     []string `json:"scopes_supported"`
	legacy     bool     // the server requires a token but publishes no metadata, as in MCP 2025-03-26
	isDeclared bool     // the server publishes metadata, or its challenge names some
}

func (m resourceMetadata) getIssuer() string {
	if len(m.Issuers) == 0 {
		return ""
	}
	return m.Issuers[0]
}

// describes reports whether mcpURL is m.Resource, or a URL under it.
func (m resourceMetadata) describes(mcpURL string) bool {
	origin, path := splitURL(mcpURL)
	claimedOrigin, claimedPath := splitURL(m.Resource)
	return claimedOrigin == origin && strings.HasPrefix(path+"/", claimedPath+"/")
}

func listResourceMetadataURLs(mcpURL string) []string {
	const wellKnown = "/.well-known/oauth-protected-resource"
	origin, path := splitURL(mcpURL)
	return []string{origin + wellKnown + path, origin + wellKnown}
}

// PublishesResourceMetadata reports whether the MCP server names an authorization server at its well-known URLs.
// A server that lists its tools without a token sends no challenge until a tool is called.
func (c *Requester) PublishesResourceMetadata(ctx context.Context, mcpURL string) bool {
	var found resourceMetadata
	exists, err := c.fetchFirstDocument(ctx, &found, listResourceMetadataURLs(mcpURL)...)
	return err == nil && exists && found.describes(mcpURL) && found.getIssuer() != ""
}

func (c *Requester) fetchResourceMetadata(ctx context.Context, mcpURL string) (found resourceMetadata, err error) {
	response, finalURL, err := c.requestChallenge(ctx, mcpURL)
	if err != nil {
		return found, err
	}
	challenge := ParseBearerChallenge(response.header.Values("WWW-Authenticate"))
	exists, err := c.fetchFirstDocument(ctx, &found, append([]string{challenge["resource_metadata"]}, listResourceMetadataURLs(finalURL)...)...)
	found.isDeclared = challenge["resource_metadata"] != "" || found.Resource != ""
	switch origin, path := splitURL(finalURL); {
	case err != nil:
		return found, err
	case !exists:
		found = resourceMetadata{Resource: origin + path, Issuers: []string{origin}, legacy: response.status == http.StatusUnauthorized, isDeclared: found.isDeclared}
	case !found.describes(finalURL) && !found.describes(mcpURL):
		return found, newUpstreamError(CodeDiscovery, "The metadata of %s describes another resource, %.200q. Connect that URL instead, or %s", origin+path, found.Resource, explicitEndpointsAdvice)
	}
	if scopes := strings.Fields(challenge["scope"]); len(scopes) > 0 {
		found.Scopes = scopes
	}
	return found, nil
}

// requestChallenge sends tools/list without a token. It follows a 307 or 308 within the origin, and returns the URL that responded.
func (c *Requester) requestChallenge(ctx context.Context, mcpURL string) (response httpResponse, finalURL string, err error) {
	header := http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	configuredURL, _ := url.Parse(mcpURL) // sendRequest rejects an invalid URL
	for redirectCount := 0; ; redirectCount++ {
		response, err = c.sendRequest(ctx, http.MethodPost, mcpURL, header, []byte(`{"jsonrpc":"2.0","id":1,"method":"tools/list"}`))
		preservesMethod := response.status == http.StatusTemporaryRedirect || response.status == http.StatusPermanentRedirect
		if err != nil || !preservesMethod || response.location == nil || !egress.IsSameOrigin(configuredURL, response.location) || redirectCount == egress.MaxRedirects {
			return response, mcpURL, err
		}
		response.location.RawQuery = cmp.Or(response.location.RawQuery, configuredURL.RawQuery)
		mcpURL = response.location.String()
	}
}

type serverMetadata struct {
	Server
	Scopes      []string `json:"scopes_supported"`
	PKCEMethods []string `json:"code_challenge_methods_supported"`
	KeysURL     string   `json:"jwks_uri"`
	isAssumed   bool     // the server publishes no metadata, and these are the default endpoints of MCP 2025-03-26
}

func (c *Requester) fetchServerMetadata(ctx context.Context, issuer string, legacy bool) (found serverMetadata, err error) {
	if !isWebURL(issuer) {
		return found, newUpstreamError(CodeDiscovery, "The MCP server names no authorization server; set config.oauth.issuer")
	}
	origin, path := splitURL(issuer)
	const oauth, openID = "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration"
	exists, err := c.fetchFirstDocument(ctx, &found, origin+oauth+path, origin+openID+path, origin+path+openID)
	switch {
	case err != nil:
	case !exists && legacy:
		found.Server = Server{Issuer: origin, AuthorizationURL: origin + "/authorize", TokenURL: origin + "/token", RegistrationURL: origin + "/register"}
		found.PKCEMethods, found.isAssumed = []string{"S256"}, true
	case !exists:
		err = newUpstreamError(CodeDiscovery, "%s publishes no OAuth metadata; %s", issuer, explicitEndpointsAdvice)
	}
	return found, err
}

// fetchFirstDocument decodes the first of candidates that returns a JSON object. It skips HTML from a site's catch-all page.
// It also skips a redirect that cannot be followed, and returns that error if no candidate has the document.
func (c *Requester) fetchFirstDocument(ctx context.Context, target any, candidates ...string) (exists bool, redirectErr error) {
	for _, candidate := range slices.Compact(candidates) {
		if candidate == "" {
			continue
		}
		response, err := c.fetchDocument(ctx, candidate)
		switch {
		case hasCode(err, CodeDiscovery):
			redirectErr = err
		case err != nil:
			return false, err
		case response.status >= 500:
			return false, response.toError("a request for " + candidate)
		case response.status == http.StatusOK && json.Unmarshal(response.body, target) == nil:
			return true, nil
		}
	}
	return false, redirectErr
}

// splitURL returns a URL's origin, and its path without a trailing slash.
func splitURL(rawURL string) (origin, path string) {
	u, err := url.Parse(rawURL)
	if err != nil {
		return "", ""
	}
	return u.Scheme + "://" + strings.ToLower(u.Host), strings.TrimSuffix(u.EscapedPath(), "/")
}

// ParseBearerChallenge returns the parameters of the Bearer challenge in WWW-Authenticate headers.
func ParseBearerChallenge(headers []string) map[string]string {
	challenges, _ := oauthex.ParseWWWAuthenticate(headers) // a malformed header is ignored
	for _, challenge := range challenges {
		if challenge.Scheme == "bearer" {
			return challenge.Params
		}
	}
	return nil
}

// FetchKeys returns the public signing keys in issuer's JWKS.
func (c *Requester) FetchKeys(ctx context.Context, issuer string) (keys []jose.JSONWebKey, err error) {
	server, err := c.fetchServerMetadata(ctx, issuer, false)
	if err != nil {
		return nil, err
	}
	if !isSameIssuer(server.Issuer, issuer) {
		return nil, newUpstreamError(CodeDiscovery, "The metadata of %s names another issuer, %q", issuer, server.Issuer)
	}
	if !IsSecureURL(server.KeysURL) {
		return nil, newUpstreamError(CodeDiscovery, "The metadata of %s has no https URL as jwks_uri", issuer)
	}
	var set struct {
		Keys []jsontext.Value `json:"keys"`
	}
	if exists, err := c.fetchFirstDocument(ctx, &set, server.KeysURL); err != nil {
		return nil, err
	} else if !exists {
		return nil, newUpstreamError(CodeDiscovery, "%s returned no JSON Web Key Set", server.KeysURL)
	}
	for _, raw := range set.Keys {
		var key jose.JSONWebKey
		if key.UnmarshalJSON(raw) == nil && key.IsPublic() && key.Use != "enc" { // a key of an unknown type is skipped
			keys = append(keys, key)
		}
	}
	return keys, nil
}

// IsSecureURL reports whether rawURL is an https URL or a loopback http URL, so that its response cannot be modified in transit.
func IsSecureURL(rawURL string) bool {
	u, err := url.Parse(rawURL)
	if err != nil || u.Host == "" || u.User != nil {
		return false
	}
	return u.Scheme == "https" || u.Scheme == "http" && egress.IsLoopbackName(u.Hostname())
}
