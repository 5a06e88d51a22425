package openapi

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"net/url"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

const openIDConfigurationPath = "/.well-known/openid-configuration"

// OAuthFlow is a way to obtain tokens that a document declares. It has either Issuer or TokenURL.
type OAuthFlow struct {
	Issuer                     string
	AuthorizationURL, TokenURL string   // AuthorizationURL is empty for the client credentials flow
	Scopes                     []string // those that the operations require
}

// ListOAuthFlows returns the flows that the document of a connection's config declares, ordered by the number of operations that accept them.
// An error is an *apierror.Error or a *connectors.Failure.
func ListOAuthFlows(ctx context.Context, client *egress.Client, instanceLimits limits.Limits, config jsontext.Value) (flows []OAuthFlow, _ error) {
	u, err := openUpstream(client, instanceLimits, connectors.Connection{Config: config})
	if err != nil {
		return nil, err
	}
	err = u.readDocument(ctx, connectors.Credential{}, func(doc *document) error {
		uses, schemes := doc.collectSchemeUses(), doc.listSecuritySchemes()
		slices.SortStableFunc(schemes, func(a, b securityScheme) int {
			return cmp.Compare(uses[b.Key].operationCount, uses[a.Key].operationCount)
		})
		for _, scheme := range schemes {
			for _, flow := range scheme.listFlows(u.BaseURL) {
				flow.Scopes = slices.Compact(slices.Sorted(slices.Values(uses[scheme.Key].scopes)))
				flows = append(flows, flow)
			}
		}
		return nil
	})
	return flows, err
}

// listFlows omits the implicit and password flows, which OAuth 2.1 removes. A relative URL is resolved against baseURL.
func (s securityScheme) listFlows(baseURL string) (flows []OAuthFlow) {
	getURL := func(members object, name string) string {
		base, _ := url.Parse(baseURL + "/") // already validated
		text := jsonapi.GetString(members[name])
		if resolved, err := base.Parse(text); err == nil && text != "" {
			return resolved.String()
		}
		return ""
	}
	if issuer, found := strings.CutSuffix(getURL(s.members, "openIdConnectUrl"), openIDConfigurationPath); found {
		return []OAuthFlow{{Issuer: issuer}}
	}
	byName := decodeMembers(s.members["flows"])
	code, clientCredentials := decodeMembers(byName["authorizationCode"]), decodeMembers(byName["clientCredentials"])
	switch jsonapi.GetString(s.members["flow"]) { // Swagger 2.0
	case "accessCode":
		code = s.members
	case "application":
		clientCredentials = s.members
	}
	if flow := (OAuthFlow{AuthorizationURL: getURL(code, "authorizationUrl"), TokenURL: getURL(code, "tokenUrl")}); flow.AuthorizationURL != "" && flow.TokenURL != "" {
		flows = append(flows, flow)
	}
	if tokenURL := getURL(clientCredentials, "tokenUrl"); tokenURL != "" {
		flows = append(flows, OAuthFlow{TokenURL: tokenURL})
	}
	return flows
}
