package main

import (
	"context"
	"encoding/json/v2"
	"errors"
	"net/http"
	"os"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/egress"
)

// maxAuthorizations limits the authorization attempts in one scenario.
const maxAuthorizations = 3

// runAuthorized simulates the agent and the user in an auth scenario. Toolgate never retries a rejected call itself,
// so after each authorization error this function authorizes and retries.
func runAuthorized(ctx context.Context, url string) error {
	var credential connectors.Credential
	var token provider.Token
	for attempt := 0; ; attempt++ {
		err := callTools(ctx, url, credential)
		failure, ok := errors.AsType[*connectors.Failure](err)
		if !ok || len(failure.Challenge) == 0 && !failure.CredentialRejected || attempt == maxAuthorizations {
			return err
		}
		var requiredScopes []string
		if challenge := provider.ParseBearerChallenge(failure.Challenge); challenge["error"] == "insufficient_scope" {
			requiredScopes = provider.MergeScopes(token.Scopes, strings.Fields(challenge["scope"]))
		}
		if token, err = authorize(ctx, url, requiredScopes); err != nil {
			return err
		}
		credential.Headers = http.Header{"Authorization": {"Bearer " + token.Access}}
	}
}

func authorize(ctx context.Context, url string, extraScopes []string) (token provider.Token, err error) {
	var scenarioContext struct {
		ID     string `json:"client_id"`
		Secret string `json:"client_secret"`
		Key    string `json:"private_key_pem"`
	}
	_ = json.Unmarshal([]byte(os.Getenv("MCP_CONFORMANCE_CONTEXT")), &scenarioContext) // most scenarios have no preregistered client
	settings := provider.Settings{MCPURL: url, ClientID: scenarioContext.ID}
	if strings.Contains(os.Getenv("MCP_CONFORMANCE_SCENARIO"), "client-credentials") {
		settings.GrantType = provider.ClientCredentials
	}
	// The suite compares both URLs as text, and fetches neither.
	caller := &provider.Requester{
		Egress: egress.NewClient(egress.Rules{Local: true}), RedirectURI: "http://localhost/callback", MetadataURL: "https://conformance-test.local/client-metadata.json",
		IsInternetReachable: true,
	}
	link := provider.ClientConfig{Client: provider.Client{ID: scenarioContext.ID, Secret: scenarioContext.Secret, Key: scenarioContext.Key}}
	if link.Target, err = caller.Discover(ctx, settings); err != nil {
		return token, err
	}
	if !settings.NeedsConsent() {
		return caller.RequestServiceToken(ctx, link, settings.GrantType)
	}
	link.ExtendScopes(extraScopes, nil, nil)
	if scenarioContext.ID == "" {
		if link.Client, err = caller.RegisterClient(ctx, link.Target, settings); err != nil {
			return token, err
		}
	}
	authorizationURL, _, consent := caller.BuildAuthorizationURL(link, nil)
	response, err := followConsentRedirect(ctx, caller.Egress, authorizationURL)
	if err != nil {
		return token, err
	}
	return caller.ExchangeCode(ctx, consent, response)
}

// followConsentRedirect requests the suite's consent page, which redirects immediately, and returns the redirect's parameters.
func followConsentRedirect(ctx context.Context, client *egress.Client, authorizationURL string) (provider.CallbackParams, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, authorizationURL, nil)
	if err != nil {
		return provider.CallbackParams{}, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return provider.CallbackParams{}, err
	}
	defer func() { _ = resp.Body.Close() }()
	redirectURL, err := resp.Location()
	if err != nil {
		return provider.CallbackParams{}, err
	}
	query := redirectURL.Query()
	return provider.CallbackParams{Code: query.Get("code"), Issuer: query.Get("iss"), Error: query.Get("error")}, nil
}
