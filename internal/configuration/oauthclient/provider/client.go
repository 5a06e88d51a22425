package provider

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

const (
	authMethodBasic = "client_secret_basic"
	authMethodPost  = "client_secret_post"
	authMethodNone  = "none"
)

// Client contains Toolgate's client credentials at one authorization server, with the field names of RFC 7591.
type Client struct {
	ID         string `json:"client_id"`
	Secret     string `json:"client_secret,omitzero"`
	AuthMethod string `json:"token_endpoint_auth_method,omitzero"`
	IsDynamic  bool   `json:"isDynamic,omitzero"` // the client was obtained by dynamic registration

	Key               string `json:"-"` // the value of the secret Settings.KeySecretID
	KeyID             string `json:"-"`
	AssertionAudience string `json:"-"`
}

// ClientMetadata describes Toolgate to an authorization server.
type ClientMetadata struct {
	ID              string   `json:"client_id,omitzero"`
	Name            string   `json:"client_name"`
	ApplicationType string   `json:"application_type"`
	RedirectURIs    []string `json:"redirect_uris"`
	GrantTypes      []string `json:"grant_types"`
	ResponseTypes   []string `json:"response_types"`
	AuthMethod      string   `json:"token_endpoint_auth_method"`
	Scope           string   `json:"scope,omitzero"`
}

// GetClientMetadata returns the document to publish at MetadataURL.
func (c *Requester) GetClientMetadata() ClientMetadata {
	m := ClientMetadata{
		ID: c.MetadataURL, Name: "Toolgate", ApplicationType: "web", RedirectURIs: []string{c.RedirectURI},
		GrantTypes: []string{AuthorizationCode, "refresh_token"}, ResponseTypes: []string{"code"}, AuthMethod: authMethodNone,
	}
	if strings.HasPrefix(c.RedirectURI, "http:") {
		m.ApplicationType = "native" // OpenID Connect allows a loopback redirect URI only for native clients
	}
	return m
}

// supportsMetadataURL reports whether MetadataURL may be used as a client ID at server.
func (c *Requester) supportsMetadataURL(server Server, s Settings) bool {
	return server.SupportsMetadataURL && c.MetadataURL != "" && s.Registration != registrationDynamic
}

// prefersMetadataURL reports whether RegisterClient skips dynamic registration. The provider must fetch MetadataURL,
// and if a private network prevents that, consent fails on the provider's page with no callback.
func (c *Requester) prefersMetadataURL(server Server, s Settings) bool {
	return c.supportsMetadataURL(server, s) && (c.IsInternetReachable || s.Registration == registrationMetadataDocument || server.RegistrationURL == "")
}

// CanReuseClient reports whether the client of an earlier authorization can request target. A server limits a client to its registered scopes.
func (c *Requester) CanReuseClient(earlier ClientConfig, target Target, s Settings) bool {
	return earlier.Server.Issuer == target.Server.Issuer && earlier.Client.ID != c.MetadataURL && !c.prefersMetadataURL(target.Server, s) &&
		s.Registration != registrationMetadataDocument && (s.AuthMethod == "" || s.AuthMethod == earlier.Client.AuthMethod) &&
		len(MergeScopes(earlier.Scopes, target.Scopes)) == len(MergeScopes(earlier.Scopes))
}

// RegisterClient returns a client for target: a dynamically registered one (RFC 7591), or one whose ID is MetadataURL.
func (c *Requester) RegisterClient(ctx context.Context, target Target, s Settings) (Client, error) {
	const codeClientRequired = "oauth_client_required"
	switch server := target.Server; {
	case c.prefersMetadataURL(server, s):
		return Client{ID: c.MetadataURL}, nil
	case s.Registration == registrationMetadataDocument:
		return Client{}, apierror.New(apierror.KindUnprocessable, codeClientRequired,
			"config.oauth.registration is metadata_document, which requires an https public URL and a provider that supports client ID metadata documents")
	case server.RegistrationURL == "":
		return Client{}, apierror.New(apierror.KindUnprocessable, codeClientRequired, "The provider does not support dynamic client registration; %s", c.formatClientAdvice())
	}
	client, err := c.registerDynamically(ctx, target.Server, s.AuthMethod, target.Scopes)
	if IsRejection(err) && len(target.Scopes) > 0 { // some servers accept scopes only in the authorization request
		client, err = c.registerDynamically(ctx, target.Server, s.AuthMethod, nil)
	}
	switch {
	case !IsRejection(err):
		return client, err
	case c.supportsMetadataURL(target.Server, s):
		return Client{ID: c.MetadataURL}, nil
	}
	apiErr := *apierror.From(err)
	apiErr.Message += "; " + c.formatClientAdvice()
	return client, &apiErr
}

func (c *Requester) formatClientAdvice() string {
	return "register a client with the redirect URI " + cmp.Or(c.RedirectURI, "of this instance") + ", and set config.oauth.clientId"
}

// registerDynamically registers a public client if server allows that and authMethod, the configured method, is empty.
func (c *Requester) registerDynamically(ctx context.Context, server Server, authMethod string, scopes []string) (client Client, err error) {
	secretMethod := authMethodBasic
	if slices.Contains(server.AuthMethods, authMethodPost) { // servers that list both methods often implement only this one
		secretMethod = authMethodPost
	}
	request := c.GetClientMetadata()
	request.ID, request.Scope = "", strings.Join(scopes, " ")
	if authMethod != "" || len(server.AuthMethods) > 0 && !slices.Contains(server.AuthMethods, authMethodNone) {
		request.AuthMethod = cmp.Or(authMethod, secretMethod)
	}
	response, err := c.sendRequest(ctx, http.MethodPost, server.RegistrationURL, http.Header{"Content-Type": {"application/json"}}, jsonapi.MustMarshal(request))
	if err == nil {
		err = response.toError("the client's registration")
	}
	if err == nil && (json.Unmarshal(response.body, &client) != nil || client.ID == "") {
		err = newUpstreamError(CodeRejected, "The provider's response to the client's registration has no client_id")
	}
	client.AuthMethod, client.IsDynamic = cmp.Or(authMethod, client.AuthMethod, secretMethod), true
	return client, err
}

// getSecretAuthMethod returns client_secret_basic, which RFC 6749 requires, unless the server lists only client_secret_post.
func (s Server) getSecretAuthMethod() string {
	if slices.Contains(s.AuthMethods, authMethodPost) && !slices.Contains(s.AuthMethods, authMethodBasic) {
		return authMethodPost
	}
	return authMethodBasic
}

// authenticate adds client authentication to the header or form of a request to endpoint.
func (c Client) authenticate(server Server, endpoint string, header http.Header, form url.Values) error {
	switch method := cmp.Or(c.AuthMethod, server.getSecretAuthMethod()); {
	case c.ID == "": // a service account's assertion needs no client authentication
	case c.Key != "":
		assertion, err := c.signAssertion(server, endpoint)
		form.Set("client_id", c.ID)
		form.Set("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer")
		form.Set("client_assertion", assertion)
		return err
	case c.Secret == "" || method == authMethodNone:
		form.Set("client_id", c.ID)
	case method == authMethodPost:
		form.Set("client_id", c.ID)
		form.Set("client_secret", c.Secret)
	default:
		if c.IsDynamic { // the Python MCP SDK's server requires client_id here. Some providers that register clients manually reject it
			form.Set("client_id", c.ID)
		}
		header.Set("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(url.QueryEscape(c.ID)+":"+url.QueryEscape(c.Secret))))
	}
	return nil
}
