package apps

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"errors"
	"mime"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/connectors/openapi"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

var (
	mcpURLPattern      = regexp.MustCompile(`(?i)\bmcp\b|/sse/?$`)
	documentURLPattern = regexp.MustCompile(`(?i)\.(json|ya?ml)(\?|$)`)
)

// probeResponse is the response to a GET request for a link.
type probeResponse struct {
	status    int
	mediaType string
	body      []byte
}

// detectAndPlan detects the kind of server at in.Link, and plans its connection. It sends a GET first, because
// the POST of an MCP handshake could create an object in a plain HTTP API.
func (s *Service) detectAndPlan(ctx context.Context, actor access.Actor, in ConnectRequest) (plan connectionPlan, err error) {
	var probe probeResponse
	planAs := func(galleryKey string) (connectionPlan, error) {
		in.GalleryKey = galleryKey
		return s.planConnection(ctx, actor, in, probe.body)
	}
	hasOAuthClient, hasAPIKey := in.classifyCredentials()
	usesOAuth := in.AuthMode == authOAuth || hasOAuthClient
	switch {
	case strings.HasPrefix(in.Link, "https://docs.google.com/spreadsheets/"):
		return planAs("sheets")
	case in.ConfigValues["baseUrl"] != nil:
		return planAs("openapi")
	case usesOAuth && (in.LinkKind == MCPLink || mcpURLPattern.MatchString(in.Link)):
		return planAs("mcp")
	}
	if in.LinkKind != MCPLink {
		if probe, err = s.probeLink(ctx, in); err != nil {
			return plan, err
		}
	}
	isDefinitelyMCP := in.LinkKind == MCPLink || mcpURLPattern.MatchString(in.Link) || probe.mediaType == "text/event-stream"
	switch {
	case in.LinkKind == MCPLink:
	case probe.mediaType != "text/html" && openapi.IsDocument(probe.body), documentURLPattern.MatchString(in.Link):
		return planAs("openapi")
	case usesOAuth:
		return planAs("mcp")
	case probe.status/100 == 2 && probe.mediaType != "text/html" && !isDefinitelyMCP:
		return planAs("http")
	}
	plan, err = s.planMCPServer(ctx, actor, in)
	apiErr := apierror.From(err)
	if apiErr == nil || apiErr.Kind != apierror.KindUpstream {
		return plan, err
	}
	_, rejected := apiErr.Details.(catalog.RejectionDetails)
	switch {
	case rejected && hasAPIKey:
		return plan, apierror.New(apierror.KindUnprocessable, "credential_rejected", "The server rejected the credential with HTTP 401")
	case rejected && !in.namesAuthMethod():
		return s.planChallengedServer(ctx, actor, in)
	case rejected:
		return plan, newCredentialRequiredError("")
	case isDefinitelyMCP || probe.status >= 500 || probe.status/100 == 3:
		return plan, err
	case probe.status >= http.StatusBadRequest:
		return plan, apierror.New(apierror.KindUpstream, "link_not_recognized",
			"The link returned HTTP %d %s, and is not an MCP server. Check the URL and the credential. "+
				"If it is the base URL of an HTTP API, choose HTTP API in the gallery (galleryKey \"http\")", probe.status, http.StatusText(probe.status))
	}
	return planAs("http")
}

func newCredentialRequiredError(messageSuffix string) error {
	return apierror.New(apierror.KindUnprocessable, "credential_required", "The server returned HTTP 401: pass its credential in credentialValues%s", messageSuffix)
}

// probeLink fetches in.Link without the credential first, because the link may be a document on a different host than the API.
// It retries with the credential after HTTP 401 or 403.
func (s *Service) probeLink(ctx context.Context, in ConnectRequest) (probeResponse, error) {
	setup, err := in.newSetup("remote_http")
	if err != nil {
		return probeResponse{}, err
	}
	credential, err := s.Catalog.Credentials.BuildSetupCredential(ctx, setup)
	if err != nil {
		return probeResponse{}, err
	}
	probe, err := s.fetchURL(ctx, in.Link, connectors.Credential{})
	isAuthFailure := probe.status == http.StatusUnauthorized || probe.status == http.StatusForbidden
	if err == nil && isAuthFailure && len(in.CredentialValues) > 0 {
		probe, err = s.fetchURL(ctx, in.Link, credential)
	}
	return probe, toUpstreamError(err)
}

// toUpstreamError converts an *egress.Error to an error for the caller. It returns any other error unchanged.
func toUpstreamError(err error) error {
	if egressErr, ok := errors.AsType[*egress.Error](err); ok {
		return apierror.New(apierror.KindUpstream, egressErr.Code, "%s", egressErr.Message)
	}
	return err
}

func (s *Service) fetchURL(ctx context.Context, link string, credential connectors.Credential) (probe probeResponse, err error) {
	ctx, cancel := context.WithTimeout(ctx, catalog.ProbeTimeout)
	defer cancel()
	req, err := egress.NewRequest(ctx, http.MethodGet, link, nil, credential.Query, credential.Headers)
	if err != nil {
		return probe, err
	}
	resp, err := s.Egress.Do(req)
	if err != nil {
		return probe, err
	}
	defer func() { _ = resp.Body.Close() }()
	probe.status = resp.StatusCode
	probe.mediaType, _, _ = mime.ParseMediaType(resp.Header.Get("Content-Type"))
	if probe.status == http.StatusOK && probe.mediaType != "text/event-stream" {
		probe.body, err = egress.ReadBody(resp, s.Catalog.Config.Limits.ResultBytes)
	}
	return probe, err
}

// resolveBaseURL returns config's baseUrl, or else a server URL from the OpenAPI document. For a fetched document it accepts a
// different origin only if there is no credential, because the document's host could otherwise choose where the credential is sent.
func (s *Service) resolveBaseURL(ctx context.Context, in ConnectRequest, config map[string]jsontext.Value, document []byte, method AuthMethod) (string, error) {
	variables, err := takeServerVariables(config)
	if err != nil {
		return "", err
	}
	if rawValue := config["baseUrl"]; rawValue != nil {
		var base string
		if jsonapi.Unmarshal(rawValue, &base) != nil {
			return "", apierror.InvalidField("configValues.baseUrl", "must be a string")
		}
		if in.linkHadSecret && !openapi.IsSameOrigin(base, in.Link) {
			return "", apierror.Unprocessable("The link contains a secret that must not be sent to the host of baseUrl. Pass the document in configValues.document instead")
		}
		return base, nil
	}
	isInline := config["document"] != nil
	if in.Link = ""; jsonapi.Unmarshal(config["documentUrl"], &in.Link) != nil && !isInline {
		return "", apierror.InvalidField("configValues.documentUrl", "is required, unless configValues.document is set")
	}
	documentURL := in.Link
	if isInline {
		document = openapi.DecodeInlineDocument(config["document"])
	} else if document == nil {
		if document, documentURL, err = s.fetchDocument(ctx, in); err != nil {
			return "", err
		}
	}
	servers, err := openapi.ListServerURLs(document, documentURL, variables, s.Catalog.Config.Limits)
	if err != nil {
		return "", cmp.Or(apierror.From(err), apierror.New(apierror.KindUnprocessable, openapi.CodeInvalidDocument, "%v", err))
	}
	sameOriginIndex := slices.IndexFunc(servers, func(server string) bool { return openapi.IsSameOrigin(server, in.Link) })
	switch {
	case len(servers) == 0:
		return "", apierror.InvalidField("configValues.baseUrl", "is required, because the document has no absolute server URL")
	case sameOriginIndex < 0 && !isInline && method.AuthKind != "none":
		return "", apierror.New(apierror.KindUnprocessable, "base_url_required",
			"The document sends calls to another host, %.200s. To send the credential to that host, set configValues.baseUrl", servers[0]).
			WithDetails(struct {
				Servers []string `json:"servers"`
			}{servers})
	}
	return servers[max(sameOriginIndex, 0)], nil
}
