package provider

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

const (
	accessTokenType = "urn:ietf:params:oauth:token-type:access_token"
	formMediaType   = "application/x-www-form-urlencoded"
)

// ClientConfig contains the inputs of a token request other than its grant.
type ClientConfig struct {
	Target `json:"target"`
	Client Client `json:"client"`
}

// Token is the result of a token request.
type Token struct {
	Access     string    `json:"access"`
	Refresh    string    `json:"refresh,omitzero"`
	Scopes     []string  `json:"scopes,omitzero"`
	ObtainedAt time.Time `json:"obtainedAt"`
	ExpiresAt  time.Time `json:"expiresAt,omitzero"` // zero if the response has no expires_in
}

// RefreshToken renews a token. If the response has no refresh token, the result retains old.Refresh.
func (c *Requester) RefreshToken(ctx context.Context, clientConfig ClientConfig, old Token) (Token, error) {
	clientConfig.Scopes = old.Scopes
	token, err := c.requestToken(ctx, clientConfig, "the refresh token", url.Values{"grant_type": {"refresh_token"}, "refresh_token": {old.Refresh}})
	token.Refresh = cmp.Or(token.Refresh, old.Refresh)
	return token, err
}

// RequestServiceToken obtains a token without user consent. grantType is ClientCredentials or JWTBearer.
func (c *Requester) RequestServiceToken(ctx context.Context, clientConfig ClientConfig, grantType string) (Token, error) {
	if grantType == ClientCredentials {
		return c.requestToken(ctx, clientConfig, "the client's credentials", url.Values{"grant_type": {ClientCredentials}, "scope": {strings.Join(clientConfig.Scopes, " ")}})
	}
	assertion, err := signServiceAccountAssertion(clientConfig.Client.Key, clientConfig.Target)
	if err != nil {
		return Token{}, err
	}
	clientConfig.Client = Client{}
	return c.requestToken(ctx, clientConfig, "the service account's key", url.Values{"grant_type": {"urn:ietf:params:oauth:grant-type:jwt-bearer"}, "assertion": {assertion}})
}

// ExchangeToken exchanges an access token for another with the given scopes (RFC 8693).
func (c *Requester) ExchangeToken(ctx context.Context, clientConfig ClientConfig, subject Token, audience string, scopes []string) (Token, error) {
	clientConfig.Scopes = scopes
	return c.requestToken(ctx, clientConfig, "the token exchange", url.Values{
		"grant_type": {"urn:ietf:params:oauth:grant-type:token-exchange"}, "audience": {audience}, "scope": {strings.Join(scopes, " ")},
		"subject_token": {subject.Access}, "subject_token_type": {accessTokenType}, "requested_token_type": {accessTokenType},
	})
}

// RevokeToken revokes token at the provider (RFC 7009), if a revocation endpoint is known.
// A configured endpoint is read from the current settings, and is never stored in a ClientConfig.
func (c *Requester) RevokeToken(ctx context.Context, clientConfig ClientConfig, settings Settings, token Token) error {
	endpoint := cmp.Or(settings.RevocationURL, clientConfig.Server.RevocationURL)
	if endpoint == "" {
		return nil
	}
	_, err := c.postForm(ctx, clientConfig, endpoint, "the revocation", url.Values{"token": {cmp.Or(token.Refresh, token.Access)}})
	return err
}

func (c *Requester) requestToken(ctx context.Context, clientConfig ClientConfig, operation string, form url.Values) (Token, error) {
	form.Set("resource", clientConfig.Resource)
	token := Token{ObtainedAt: time.Now(), Scopes: clientConfig.Scopes}
	body, err := c.postForm(ctx, clientConfig, clientConfig.Server.TokenURL, operation, form)
	if err != nil {
		return Token{}, err
	}
	issued, err := parseTokenResponse(body)
	if err != nil || issued.Access == "" || !httpguts.ValidHeaderFieldValue(issued.Access) || strings.EqualFold(issued.Type, "DPoP") {
		return Token{}, newUpstreamError(CodeRejected, "The provider's response to %s contains no usable access_token", operation)
	}
	token.Access, token.Refresh = issued.Access, issued.Refresh
	if seconds, _ := strconv.ParseFloat(strings.Trim(string(issued.ExpiresIn), `"`), 64); seconds > 0 && seconds < 1e9 {
		token.ExpiresAt = token.ObtainedAt.Add(time.Duration(seconds * float64(time.Second)))
	}
	if granted, _ := issued.Scope.(string); granted != "" {
		token.Scopes = strings.FieldsFunc(granted, func(r rune) bool { return r <= ' ' || r == ',' }) // GitHub and Slack use commas
	}
	return token, nil
}

type tokenResponse struct {
	Access    string         `json:"access_token"`
	Refresh   string         `json:"refresh_token"`
	Type      string         `json:"token_type"`
	ExpiresIn jsontext.Value `json:"expires_in"` // some providers send a string
	Scope     any            `json:"scope"`      // some providers send an array

	AuthedUser jsontext.Value `json:"authed_user"` // contains Slack's user token
	Data       jsontext.Value `json:"data"`        // the envelope of some providers' responses
}

// parseTokenResponse returns the top-level token fields or, if there is no access_token among them, those of a nested object.
func parseTokenResponse(body []byte) (issued tokenResponse, err error) {
	if err := json.Unmarshal(body, &issued); err != nil || issued.Access != "" {
		return issued, err
	}
	for _, object := range []jsontext.Value{issued.AuthedUser, issued.Data} {
		var nested tokenResponse
		if json.Unmarshal(object, &nested) == nil && nested.Access != "" {
			return nested, nil
		}
	}
	return issued, nil
}

// convertFormToJSON returns a form-encoded response body as a JSON object. Some token endpoints ignore the Accept header.
func convertFormToJSON(body []byte) []byte {
	form, _ := url.ParseQuery(string(body)) // malformed pairs are skipped
	fields := map[string]string{}
	for name := range form {
		fields[name] = form.Get(name)
	}
	converted, _ := json.Marshal(fields) // invalid UTF-8 yields a body without a token
	return converted
}

func (c *Requester) postForm(ctx context.Context, clientConfig ClientConfig, endpoint, operation string, form url.Values) ([]byte, error) {
	header := http.Header{"Content-Type": {formMediaType}}
	if err := clientConfig.Client.authenticate(clientConfig.Server, endpoint, header, form); err != nil {
		return nil, err
	}
	for name := range form {
		if form.Get(name) == "" {
			form.Del(name)
		}
	}
	response, err := c.sendRequest(ctx, http.MethodPost, endpoint, header, []byte(form.Encode()))
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(response.header.Get("Content-Type"), formMediaType) && !jsontext.Value(response.body).IsValid() {
		response.body = convertFormToJSON(response.body)
	}
	sentSecrets := []string{clientConfig.Client.Secret, strings.TrimPrefix(header.Get("Authorization"), "Basic ")}
	for _, name := range strings.Fields(`code code_verifier refresh_token subject_token token assertion client_assertion`) {
		sentSecrets = append(sentSecrets, form.Get(name))
	}
	return response.body, response.toError(operation, sentSecrets...)
}
