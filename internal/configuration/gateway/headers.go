package gateway

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

// HeaderPolicy configures the request headers that a gateway sends to upstreams, and the response headers that it returns.
type HeaderPolicy struct {
	Version           int             `json:"version" validate:"oneof=1"`
	CallerPassthrough HeaderList      `json:"callerPassthrough"`
	StaticHeaders     []StaticHeader  `json:"staticHeaders" validate:"max=50,dive"`
	GeneratedMetadata HeaderList      `json:"generatedMetadata"`
	ResponseHeaders   ResponseHeaders `json:"responseHeaders"`
}

// HeaderList is an allowlist of header names that applies if Enabled is true.
type HeaderList struct {
	Enabled        bool     `json:"enabled"`
	AllowedHeaders []string `json:"allowedHeaders" validate:"max=50,dive,max=120"`
}

// StaticHeader is sent with every call. Exactly one of Value and ValueRef (a secret's ID) is set.
type StaticHeader struct {
	Name     string   `json:"name" validate:"max=120"`
	Value    *string  `json:"value" validate:"omitnil,max=4000"`
	ValueRef ids.UUID `json:"valueRef"`
}

// ResponseHeaders selects the upstream response headers that are returned to the client.
type ResponseHeaders struct {
	ForwardMCPRequiredHeaders bool `json:"forwardMcpRequiredHeaders"`
	ForwardSafeCacheHeaders   bool `json:"forwardSafeCacheHeaders"`
}

// MetadataPolicy selects the identifiers that are sent to upstreams as headers.
type MetadataPolicy struct {
	Version              int  `json:"version" validate:"oneof=1"`
	ForwardCompanyID     bool `json:"forwardCompanyId"`
	ForwardGatewayID     bool `json:"forwardGatewayId"`
	ForwardProjectID     bool `json:"forwardProjectId"`
	ForwardIssueID       bool `json:"forwardIssueId"`
	ForwardAgentID       bool `json:"forwardAgentId"`
	ForwardRunID         bool `json:"forwardRunId"`
	ForwardCorrelationID bool `json:"forwardCorrelationId"`
}

var (
	// reservedHeaderPattern matches framing and routing headers, and those that Toolgate sets.
	reservedHeaderPattern = regexp.MustCompile(`(?i)^(accept|accept-encoding|connection|content-.*|expect|host|idempotency-key|keep-alive|last-event-id|` +
		`mcp-.*|proxy-.*|te|trailer|transfer-encoding|upgrade|x-(http-)?method(-override)?|x-paperclip-.*)$`)
	credentialHeaderPattern = regexp.MustCompile(`(?i)(^|[-_])(auth|authorization|cookie|password|secret|session|token|api[-_]?key)([-_]|$)`)
	cacheHeaders            = []string{"Cache-Control", "Etag", "Expires", "Last-Modified"}
)

func (p HeaderPolicy) validate() error {
	for i, name := range p.CallerPassthrough.AllowedHeaders {
		problem := findHeaderNameProblem(name)
		if credentialHeaderPattern.MatchString(name) {
			problem = "names a credential, which is never forwarded from a caller"
		}
		if problem != "" {
			return apierror.InvalidField(fmt.Sprintf("headerPolicy.callerPassthrough.allowedHeaders.%d", i), problem)
		}
	}
	for i, header := range p.StaticHeaders {
		if problem := header.findProblem(p.StaticHeaders[:i]); problem != "" {
			return apierror.InvalidField(fmt.Sprintf("headerPolicy.staticHeaders.%d", i), problem)
		}
	}
	for i, name := range p.GeneratedMetadata.AllowedHeaders {
		if !slices.ContainsFunc(new(Compiled).listMetadataHeaders(Call{}), func(m metadataHeader) bool { return strings.EqualFold(m.name, name) }) {
			return apierror.InvalidField(fmt.Sprintf("headerPolicy.generatedMetadata.allowedHeaders.%d", i),
				"is not a header that Toolgate generates, such as "+toolNameHeader)
		}
	}
	return nil
}

func findHeaderNameProblem(name string) string {
	switch {
	case !httpguts.ValidHeaderFieldName(name):
		return "needs a valid header name"
	case reservedHeaderPattern.MatchString(name):
		return "names a header that only Toolgate sets"
	default:
		return ""
	}
}

func (h StaticHeader) findProblem(previous []StaticHeader) string {
	switch {
	case slices.ContainsFunc(previous, func(other StaticHeader) bool { return strings.EqualFold(other.Name, h.Name) }):
		return "repeats a header"
	case (h.Value == nil) == (h.ValueRef == ""):
		return "needs either a value or a valueRef"
	case h.Value != nil && !httpguts.ValidHeaderFieldValue(*h.Value):
		return "has a value that is invalid in a header"
	case h.Value != nil && credentialHeaderPattern.MatchString(h.Name):
		return "names a credential: store it as a secret, and give the secret's ID as valueRef"
	default:
		return findHeaderNameProblem(h.Name)
	}
}

func (p HeaderPolicy) listSecretRefs() (refs []secrets.Ref) {
	for _, header := range p.StaticHeaders {
		if header.ValueRef != "" {
			refs = append(refs, secrets.Ref{ID: header.ValueRef})
		}
	}
	return refs
}

// hasSameSecretHeaders reports whether old sends each of p's secrets in the same header.
func (p HeaderPolicy) hasSameSecretHeaders(old HeaderPolicy) bool {
	return !slices.ContainsFunc(p.StaticHeaders, func(h StaticHeader) bool { return h.ValueRef != "" && !slices.Contains(old.StaticHeaders, h) })
}

// FilterRequestHeaders returns the client's request headers that are forwarded to the upstream.
func (p HeaderPolicy) FilterRequestHeaders(requestHeaders http.Header) http.Header {
	if !p.CallerPassthrough.Enabled {
		return nil
	}
	return selectHeaders(requestHeaders, p.CallerPassthrough.AllowedHeaders)
}

// FilterResponseHeaders returns the upstream's response headers that are forwarded to the client.
func (p HeaderPolicy) FilterResponseHeaders(responseHeaders http.Header) http.Header {
	if !p.ResponseHeaders.ForwardSafeCacheHeaders {
		return nil
	}
	return selectHeaders(responseHeaders, cacheHeaders)
}

func selectHeaders(headers http.Header, names []string) http.Header {
	selected := http.Header{}
	for _, name := range names {
		if values := headers.Values(name); len(values) > 0 {
			selected[http.CanonicalHeaderKey(name)] = values
		}
	}
	return selected
}
