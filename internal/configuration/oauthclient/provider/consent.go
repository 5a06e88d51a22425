package provider

import (
	"context"
	"crypto/rand"
	"maps"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/oauth2"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/redact"
)

// Consent is the state of a pending authorization request. It contains secrets.
type Consent struct {
	ClientConfig `json:"link"`
	RedirectURI  string `json:"redirectUri"`
	Verifier     string `json:"verifier"`
}

// BuildAuthorizationURL returns the authorization URL, its state parameter, and the Consent to store until the callback.
func (c *Requester) BuildAuthorizationURL(clientConfig ClientConfig, configuredParameters map[string]string) (rawURL, state string, consent Consent) {
	consent = Consent{ClientConfig: clientConfig, RedirectURI: c.RedirectURI, Verifier: oauth2.GenerateVerifier()}
	options := []oauth2.AuthCodeOption{oauth2.S256ChallengeOption(consent.Verifier)}
	parameters := clientConfig.getDefaultParameters()
	maps.Copy(parameters, configuredParameters)
	parameters["resource"] = clientConfig.Resource
	for name, value := range parameters {
		if value != "" {
			options = append(options, oauth2.SetAuthURLParam(name, value))
		}
	}
	config := oauth2.Config{ClientID: clientConfig.Client.ID, RedirectURL: c.RedirectURI, Scopes: clientConfig.Scopes, Endpoint: oauth2.Endpoint{AuthURL: clientConfig.Server.AuthorizationURL}}
	state = rand.Text()
	return config.AuthCodeURL(state, options...), state, consent
}

// getDefaultParameters returns the parameters that the server requires for a refresh token, except those already in its authorization URL.
func (t Target) getDefaultParameters() map[string]string {
	parameters := map[string]string{}
	if slices.Contains(t.Scopes, offlineAccess) {
		parameters["prompt"] = "consent" // OpenID Connect Core, section 11
	}
	maps.Copy(parameters, t.Server.getVendorDefaults().authorizeParameters)
	if endpoint, err := url.Parse(t.Server.AuthorizationURL); err == nil {
		maps.DeleteFunc(parameters, func(name, _ string) bool { return endpoint.Query().Has(name) })
	}
	return parameters
}

// CallbackParams are the query parameters of the provider's redirect to the callback.
type CallbackParams struct {
	State            string `json:"-" query:"state" validate:"required"`
	Code             string `json:"-" query:"code"`
	Issuer           string `json:"-" query:"iss"`
	Error            string `json:"-" query:"error"`
	ErrorDescription string `json:"-" query:"error_description"`
}

// ExchangeCode exchanges the authorization code for tokens, after verifying the issuer of the response (RFC 9207).
func (c *Requester) ExchangeCode(ctx context.Context, consent Consent, r CallbackParams) (Token, error) {
	switch server := consent.Server; {
	case !server.acceptsResponseIssuer(r.Issuer):
		return Token{}, apierror.New(apierror.KindInvalid, "oauth_issuer_mismatch", "The iss parameter of the authorization response is %.200q, and the expected issuer is %s",
			redact.RedactText(r.Issuer), server.Issuer)
	case r.Error != "":
		return Token{}, apierror.New(apierror.KindInvalid, "oauth_denied", "The provider did not authorize the connection: %.300q",
			redact.RedactText(strings.TrimSpace(r.Error+" "+r.ErrorDescription)))
	case r.Code == "":
		return Token{}, apierror.InvalidField("code", "is required")
	}
	return c.requestToken(ctx, consent.ClientConfig, "the authorization code", url.Values{
		"grant_type": {AuthorizationCode}, "code": {r.Code}, "code_verifier": {consent.Verifier}, "redirect_uri": {consent.RedirectURI},
	})
}
