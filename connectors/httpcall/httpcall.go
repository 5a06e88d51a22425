// Package httpcall sends a connector's HTTP requests through egress. It attaches the connection's credential,
// and maps transport errors and HTTP statuses to connectors.Failure.
package httpcall

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"toolgate/connectors"
	"toolgate/internal/platform/egress"
)

var safeHeaders = strings.Fields(`accept-ranges age allow cache-control content-disposition content-language content-length
	content-range content-type date etag expires last-modified link location mcp-protocol-version request-id retry-after vary
	x-next-page x-request-id x-total-count`)

// Send sends one request at most once. Each of headerLayers overrides the earlier ones, and credential overrides all of them.
// An error is a *connectors.Failure.
func Send(ctx context.Context, client *egress.Client, method, target string, body []byte, credential connectors.Credential, headerLayers ...http.Header) (*http.Response, error) {
	req, err := egress.NewRequest(ctx, method, target, body, credential.Query, append(slices.Clip(headerLayers), credential.Headers)...)
	if err != nil {
		return nil, ToFailure(err)
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, ToFailure(err)
	}
	return resp, nil
}

// ReadBody is egress.ReadBody, except that an error is a *connectors.Failure.
func ReadBody(resp *http.Response, maxBytes int64) ([]byte, error) {
	body, err := egress.ReadBody(resp, maxBytes)
	if err != nil {
		return nil, ToFailure(err)
	}
	return body, nil
}

// ToFailure maps an *egress.Error to a failure. Any other error, and any code that is not listed here, has EffectUnknown.
func ToFailure(err error) *connectors.Failure {
	cause, ok := errors.AsType[*egress.Error](err)
	if !ok {
		return &connectors.Failure{Code: connectors.CodeDropped, Message: err.Error()}
	}
	failure := &connectors.Failure{Code: cause.Code, Message: cause.Message}
	switch cause.Code {
	case egress.CodeTooLarge, egress.CodeUnsupportedEncoding:
		failure.Effect = connectors.EffectErrorResponse
	case egress.CodeInvalidRequest, egress.CodeDenied, egress.CodeUnreachable, egress.CodeTimeout:
		if !cause.RequestSent {
			failure.Effect = connectors.EffectNone
			failure.Retryable = cause.Code == egress.CodeUnreachable || cause.Code == egress.CodeTimeout
		}
	}
	return failure
}

// NewStatusFailure returns the failure, with the given code, for an HTTP status other than 2xx.
func NewStatusFailure(code string, status int) *connectors.Failure {
	failure := &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: code,
		Message: strings.TrimSpace(fmt.Sprintf("The upstream returned HTTP %d %s", status, http.StatusText(status)))}
	switch status {
	case http.StatusUnauthorized:
		failure.Effect, failure.CredentialRejected = connectors.EffectNone, true
	case http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusServiceUnavailable:
		failure.Retryable = true
	case http.StatusBadGateway, http.StatusGatewayTimeout, 520, 524: // 520 and 524 are Cloudflare's equivalents of 502 and 504
		failure.Effect = connectors.EffectUnknown // a proxy generated the status, and the origin may have processed the request
	}
	if status/100 == 3 {
		failure.Message += ", and redirects are not followed"
	}
	return failure
}

// GetChallenge returns the WWW-Authenticate headers of a 401 or 403 response, and nil for any other status.
func GetChallenge(resp *http.Response) []string {
	if resp.StatusCode != http.StatusUnauthorized && resp.StatusCode != http.StatusForbidden {
		return nil
	}
	return resp.Header.Values("WWW-Authenticate")
}

// FilterSafeHeaders returns the response headers that may be returned to an agent.
func FilterSafeHeaders(header http.Header) http.Header {
	filtered := http.Header{}
	for name, values := range header {
		lowerName := strings.ToLower(name)
		if slices.Contains(safeHeaders, lowerName) || strings.HasPrefix(strings.TrimPrefix(lowerName, "x-"), "ratelimit") {
			filtered[name] = values
		}
	}
	return filtered
}
