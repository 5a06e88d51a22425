package apps

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"maps"
	"slices"
	"strings"

	"toolgate/connectors/openapi"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

const authOAuth = "oauth"

// The keys of ConnectRequest.CredentialValues that configure an OAuth client.
const (
	clientIDField     = "oauth.clientId"
	clientSecretField = "oauth.clientSecret"
	clientKeyField    = "oauth.key"
)

var oauthClientFields = []string{clientIDField, clientSecretField, clientKeyField}

// extractSecrets returns a copy of in with the secrets of Link and OAuthClient moved to CredentialValues.
func (in ConnectRequest) extractSecrets() ConnectRequest {
	values := map[string]string{}
	link, urlCredentials := mcpconfig.SplitURL(in.Link)
	for _, credential := range urlCredentials {
		values[credential.Key] = credential.Value
	}
	if client := in.OAuthClient; client != nil {
		values[clientIDField], values[clientSecretField] = client.ClientID, client.ClientSecret
	}
	maps.Copy(values, in.CredentialValues)
	maps.DeleteFunc(values, func(_, value string) bool { return value == "" })
	in.Link, in.CredentialValues, in.linkHadSecret = link, values, urlCredentials != nil
	return in
}

// classifyCredentials reports whether the request contains OAuth client values or settings, and whether it contains static credentials.
func (in ConnectRequest) classifyCredentials() (hasOAuthClient, hasAPIKey bool) {
	hasOAuthClient = !jsonapi.IsNull(in.ConfigValues["oauth"])
	for key := range in.CredentialValues {
		hasOAuthClient, hasAPIKey = hasOAuthClient || slices.Contains(oauthClientFields, key), hasAPIKey || !slices.Contains(oauthClientFields, key)
	}
	return hasOAuthClient, hasAPIKey
}

// findMissingCredential returns the key of a credential that m requires and the request lacks, or "".
// A generic app accepts an API key under any name.
func (in ConnectRequest) findMissingCredential(app App, m AuthMethod) string {
	_, hasAPIKey := in.classifyCredentials()
	index := slices.IndexFunc(m.CredentialFields, func(f CredentialField) bool { return in.CredentialValues[f.Key] == "" })
	if index < 0 || app.Generic && hasAPIKey {
		return ""
	}
	return m.CredentialFields[index].Key
}

// selectAuthMethod returns the method that MethodKey or AuthMode names, or else the first that matches the request's credentials.
func (in ConnectRequest) selectAuthMethod(app App) (method AuthMethod, err error) {
	hasOAuthClient, hasAPIKey := in.classifyCredentials()
	acceptsCredentials := func(m AuthMethod) bool {
		return (!hasAPIKey || m.AuthKind == "api_key") && (!hasOAuthClient || m.AuthKind == authOAuth)
	}
	switch {
	case in.MethodKey != "":
		method, err = app.findAuthMethod("connectionMethodKey", in.MethodKey)
	case in.AuthMode != "" && in.AuthMode != "auto":
		method, err = app.findAuthMethod("authMode", in.AuthMode)
	default:
		completeIndex := slices.IndexFunc(app.Methods, func(m AuthMethod) bool { return acceptsCredentials(m) && in.findMissingCredential(app, m) == "" })
		method = app.Methods[max(0, slices.IndexFunc(app.Methods, acceptsCredentials), completeIndex)]
	}
	switch {
	case err != nil:
		return method, err
	case !acceptsCredentials(method):
		return method, apierror.InvalidField("credentialValues", "do not match the method "+method.Key)
	case in.findMissingCredential(app, method) != "":
		return method, apierror.InvalidField("credentialValues", "must contain "+in.findMissingCredential(app, method))
	case method.AuthKind != authOAuth && in.GrantKind == "user":
		return method, apierror.InvalidField("grantKind", "can be user only with OAuth")
	}
	return method, nil
}

// newSetup returns a setup that contains only the request's name, application ID and static credentials.
func (in ConnectRequest) newSetup(transport string) (setup catalog.Setup, err error) {
	setup.SetDefaults()
	setup.Transport, setup.Name, setup.ApplicationID = transport, in.Name, in.ApplicationID
	placements := map[string]string{"headers": "header", "query": "url", "env": "env"}
	for _, key := range slices.Sorted(maps.Keys(in.CredentialValues)) {
		if slices.Contains(oauthClientFields, key) {
			continue
		}
		group, name, _ := strings.Cut(key, ".")
		location, value := catalog.CredentialLocation{Placement: placements[group], Key: name}, in.CredentialValues[key]
		if key == mcpconfig.BearerKey {
			location = catalog.CredentialLocation{Placement: "header", Key: "Authorization", Prefix: "Bearer "}
			value = mcpconfig.TrimBearerScheme(value)
		} else if scheme, rest, ok := strings.Cut(value, " "); ok && strings.EqualFold(key, "headers.Authorization") && len(scheme) < 12 {
			location.Prefix, value = scheme+" ", rest // so that the token is also redacted from results that contain it without the scheme
		}
		if jsonapi.Validate(&location) != nil {
			return setup, apierror.InvalidField("credentialValues", "must be keyed by credentials.authorization, headers.<Name>, query.<name> or env.<KEY>")
		}
		setup.AddCredential(key, location, value)
	}
	return setup, nil
}

// configureOAuth sets plan's OAuth fields and returns config.oauth: method.OAuth, overridden by the request's settings and client.
// config is the rest of the connection's config.
func (s *Service) configureOAuth(ctx context.Context, in ConnectRequest, plan *connectionPlan, method AuthMethod, config map[string]jsontext.Value) (jsontext.Value, error) {
	var settings provider.Settings
	for _, layer := range []jsontext.Value{method.OAuth, in.ConfigValues["oauth"]} {
		if err := jsonapi.Unmarshal(jsonapi.CoalesceObject(layer), &settings); err != nil {
			return nil, err
		}
	}
	if plan.Transport == openapi.Transport {
		if err := s.applyDocumentFlow(ctx, config, &settings); err != nil {
			return nil, err
		}
	}
	settings.ClientID = cmp.Or(in.CredentialValues[clientIDField], settings.ClientID)
	if secret := in.CredentialValues[clientSecretField]; secret != "" {
		settings.ClientSecretID = plan.AddSecret("client secret", secret)
	}
	if key := in.CredentialValues[clientKeyField]; key != "" {
		settings.KeySecretID = plan.AddSecret("key", key)
	}
	plan.AuthKind, plan.CredentialPolicy, plan.needsConsent = authOAuth, "shared", settings.NeedsConsent()
	if in.GrantKind == "user" {
		plan.CredentialPolicy = "per_user"
	}
	return jsonapi.Marshal(settings)
}
