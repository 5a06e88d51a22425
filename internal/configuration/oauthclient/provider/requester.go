package provider

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"toolgate/internal/platform/egress"
)

const (
	// RequestTimeout is the timeout of one request to a provider.
	RequestTimeout   = 10 * time.Second
	maxResponseBytes = 1 << 20
)

// Requester sends Toolgate's OAuth client requests.
type Requester struct {
	Egress      *egress.Client
	RedirectURI string
	// MetadataURL is the URL of ClientMetadata. It is empty unless the instance has a public https URL.
	MetadataURL string
	// IsInternetReachable means that the operator has declared that providers can fetch MetadataURL.
	IsInternetReachable bool
}

type httpResponse struct {
	status   int
	header   http.Header
	location *url.URL // the target of a redirect, or nil
	body     []byte
}

// sendRequest sends one request, and follows no redirect.
func (c *Requester) sendRequest(ctx context.Context, method, target string, header http.Header, body []byte) (httpResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	req, err := egress.NewRequest(ctx, method, target, body, nil, http.Header{"Accept": {"application/json"}}, header)
	if err != nil {
		return httpResponse{}, newUpstreamError(CodeUnavailable, "%v", err)
	}
	resp, err := c.Egress.Do(req)
	if err != nil {
		return httpResponse{}, newUpstreamError(CodeUnavailable, "%v", err)
	}
	defer func() { _ = resp.Body.Close() }()
	return readResponse(resp)
}

// fetchDocument sends a GET without credentials, and follows redirects. A redirect that is not followed is an error with CodeDiscovery.
func (c *Requester) fetchDocument(ctx context.Context, target string) (httpResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, RequestTimeout)
	defer cancel()
	resp, err := c.Egress.GetWithRedirects(ctx, target, http.Header{"Accept": {"application/json"}})
	if egressErr, ok := errors.AsType[*egress.Error](err); ok && egressErr.Code == egress.CodeRedirectRejected {
		return httpResponse{}, newUpstreamError(CodeDiscovery, "%v", err)
	} else if err != nil {
		return httpResponse{}, newUpstreamError(CodeUnavailable, "%v", err)
	}
	defer func() { _ = resp.Body.Close() }()
	return readResponse(resp)
}

func readResponse(resp *http.Response) (response httpResponse, err error) {
	response = httpResponse{status: resp.StatusCode, header: resp.Header, location: egress.GetRedirectLocation(resp)}
	if egress.IsEventStream(resp) { // an MCP server that requires no token may leave the stream open indefinitely
		return response, nil
	}
	if response.body, err = egress.ReadBody(resp, maxResponseBytes); err != nil {
		return response, newUpstreamError(CodeUnavailable, "The provider's response is incomplete or larger than %d bytes", maxResponseBytes)
	}
	return response, nil
}
