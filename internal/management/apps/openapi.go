package apps

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json/jsontext"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"toolgate/connectors/openapi"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/management/mcpconfig"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

// serverVariablesKey is a key of configValues that only determines baseUrl, and is not stored.
const serverVariablesKey = "serverVariables"

// takeServerVariables removes serverVariablesKey from config, and parses it as an object or as a list of name=value.
func takeServerVariables(config map[string]jsontext.Value) (variables map[string]string, _ error) {
	raw := config[serverVariablesKey]
	delete(config, serverVariablesKey)
	if raw != nil && config["baseUrl"] != nil {
		return nil, apierror.InvalidField("configValues."+serverVariablesKey, "cannot be used with baseUrl")
	}
	if raw == nil || jsonapi.Unmarshal(raw, &variables) == nil {
		return variables, nil
	}
	var pairs []string
	if jsonapi.Unmarshal(raw, &pairs) != nil || slices.ContainsFunc(pairs, func(pair string) bool { return !strings.Contains(pair, "=") }) {
		return nil, apierror.InvalidField("configValues."+serverVariablesKey, "must be an object of strings, or a list of name=value")
	}
	variables = map[string]string{}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		variables[name] = value
	}
	return variables, nil
}

// fetchDocument returns the OpenAPI document at in.Link, and its URL after redirects.
func (s *Service) fetchDocument(ctx context.Context, in ConnectRequest) (document []byte, finalURL string, _ error) {
	probe, err := s.probeLink(ctx, in)
	if err != nil || probe.status == http.StatusOK {
		return probe.body, in.Link, err
	}
	if probe.status/100 == 3 {
		ctx, cancel := context.WithTimeout(ctx, catalog.ProbeTimeout)
		defer cancel()
		resp, err := s.Egress.GetWithRedirects(ctx, in.Link, nil)
		if err != nil {
			return nil, "", toUpstreamError(err)
		}
		defer func() { _ = resp.Body.Close() }()
		if probe.status = resp.StatusCode; probe.status == http.StatusOK {
			document, err = egress.ReadBody(resp, s.Catalog.Config.Limits.ResultBytes)
			return document, resp.Request.URL.String(), toUpstreamError(err)
		}
	}
	return nil, "", apierror.New(apierror.KindUpstream, "upstream_status", "The document's URL returned HTTP %d", probe.status)
}

// locateToken moves the request's token to the location that the security schemes of plan's OpenAPI document declare.
// It remains a bearer token if the request names that method, or if the document declares no other location.
func (s *Service) locateToken(ctx context.Context, in ConnectRequest, plan *connectionPlan) error {
	refs := plan.CredentialRefs
	index := slices.IndexFunc(refs, func(ref catalog.CredentialRef) bool { return ref.Name == mcpconfig.BearerKey })
	if index < 0 || in.MethodKey == "bearer" || in.AuthMode == "bearer" {
		return nil
	}
	token := in.CredentialValues[mcpconfig.BearerKey]
	locations, err := s.listKeyLocations(ctx, plan.Setup)
	for _, candidate := range locations {
		location := catalog.CredentialLocation{Placement: "header", Key: candidate.Name, Prefix: candidate.Prefix}
		if candidate.IsQuery {
			location.Placement = "url"
		}
		switch {
		case slices.ContainsFunc(refs, func(ref catalog.CredentialRef) bool {
			return ref.Name != mcpconfig.BearerKey && ref.Placement == location.Placement && strings.EqualFold(ref.Key, location.Key)
		}):
			continue // the request has another credential for this scheme
		case candidate == openapi.BasicLocation && !isUserAndPassword(token):
			err = apierror.InvalidField("credentialValues", "must have the token as user:password, because the document declares HTTP Basic authentication")
			continue
		case candidate.Prefix == "" && strings.EqualFold(candidate.Name, "Authorization") && mcpconfig.TrimBearerScheme(token) != token:
			return nil // the token has its own scheme
		}
		refs[index].CredentialLocation = location
		return nil
	}
	return err
}

// listKeyLocations reads the document without credential headers first, because a server may reject a key in the wrong header.
func (s *Service) listKeyLocations(ctx context.Context, setup catalog.Setup) ([]openapi.KeyLocation, error) {
	credential, err := s.Catalog.Credentials.BuildSetupCredential(ctx, setup)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, catalog.ProbeTimeout)
	defer cancel()
	withoutHeaders := credential
	withoutHeaders.Headers = nil
	locations, err := openapi.ListKeyLocations(ctx, s.Egress, s.Catalog.Config.Limits, setup.Config, withoutHeaders)
	if err != nil {
		// The caller's tool listing repeats this request, and reports an error with the credential scrubbed.
		locations, _ = openapi.ListKeyLocations(ctx, s.Egress, s.Catalog.Config.Limits, setup.Config, credential)
	}
	return locations, nil
}

// isUserAndPassword reports whether token is user:password, in plain text or in base64.
func isUserAndPassword(token string) bool {
	if strings.Contains(token, ":") {
		return true
	}
	// Many API keys are valid base64 too, but decode to random bytes.
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(strings.TrimSpace(token), "Basic "))
	return err == nil && bytes.ContainsRune(decoded, ':') && utf8.Valid(decoded) && !bytes.ContainsFunc(decoded, unicode.IsControl)
}
