package apps

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"slices"

	"toolgate/connectors"
	"toolgate/connectors/openapi"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// applyDocumentFlow completes settings from an OAuth flow of the OpenAPI document in config, unless they already name an authorization server.
func (s *Service) applyDocumentFlow(ctx context.Context, config map[string]jsontext.Value, settings *provider.Settings) error {
	if settings.Issuer != "" || settings.TokenURL != "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, catalog.ProbeTimeout)
	defer cancel()
	flows, err := openapi.ListOAuthFlows(ctx, s.Egress, s.Catalog.Config.Limits, jsonapi.MustMarshal(config))
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		return apierror.New(apierror.KindUpstream, failure.Code, "%s", failure.Message)
	} else if err != nil {
		return err
	}
	index := slices.IndexFunc(flows, func(flow openapi.OAuthFlow) bool {
		return settings.GrantType == "" || flow.Issuer != "" || settings.NeedsConsent() == (flow.AuthorizationURL != "")
	})
	if index < 0 {
		return apierror.InvalidField("configValues.oauth", "must have issuer or tokenUrl, because the document declares no matching authorization code or client credentials flow")
	}
	flow, baseURL := flows[index], jsonapi.GetString(config["baseUrl"])
	// A host that serves only the document must not choose where the client's secret is sent.
	serverURL := cmp.Or(flow.Issuer, flow.TokenURL)
	if config["document"] == nil && !openapi.IsSameOrigin(jsonapi.GetString(config["documentUrl"]), baseURL) && !openapi.IsSameOrigin(serverURL, baseURL) {
		return apierror.New(apierror.KindUnprocessable, "oauth_server_required", "The document is not on the API's host, and names the authorization server %.200s. "+
			"To send the client's credentials there, set issuer, or tokenUrl and authorizationUrl, in configValues.oauth", serverURL)
	}
	settings.Issuer, settings.TokenURL, settings.AuthorizationURL = flow.Issuer, flow.TokenURL, cmp.Or(settings.AuthorizationURL, flow.AuthorizationURL)
	if flow.TokenURL != "" && flow.AuthorizationURL == "" {
		settings.GrantType = cmp.Or(settings.GrantType, provider.ClientCredentials)
	}
	if len(settings.Scopes) == 0 {
		settings.Scopes = flow.Scopes
	}
	return nil
}
