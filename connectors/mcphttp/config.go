package mcphttp

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"toolgate/connectors"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

type config struct {
	connectors.Settings
	connectors.SessionSettings
	URL               string       `json:"url"`
	Endpoint          string       `json:"endpoint"`
	RemoteURL         string       `json:"remoteUrl"`
	IdempotencyHeader string       `json:"idempotencyHeader"`
	HeaderPolicy      headerPolicy `json:"headerPolicy"`

	// Accepted and ignored, so that a Paperclip config loads. docs/connectors.md lists the replacement for each.
	OnDemandTools        jsontext.Value `json:"onDemandTools"`
	QuarantineNewEntries bool           `json:"quarantineNewEntries"`
	SafeDefault          bool           `json:"safeDefault"`
	MCPSessionRequired   bool           `json:"mcpSessionRequired"`
}

type headerPolicy struct {
	StaticHeaders staticHeaders `json:"staticHeaders" validate:"max=100"`

	// Accepted and ignored, so that a Paperclip config loads.
	Version     int            `json:"version"`
	Passthrough jsontext.Value `json:"passthrough" validate:"object"`
	Metadata    jsontext.Value `json:"metadata" validate:"object"`
}

type staticHeader struct {
	Name  string `json:"name"`
	Value string `json:"value"`
}

type staticHeaders []staticHeader

// UnmarshalJSONFrom accepts an array of {name, value} objects, or an object that maps names to values.
func (s *staticHeaders) UnmarshalJSONFrom(dec *jsontext.Decoder) error {
	if dec.PeekKind() != '{' {
		return json.UnmarshalDecode(dec, (*[]staticHeader)(s))
	}
	var values map[string]string
	err := json.UnmarshalDecode(dec, &values)
	for _, name := range slices.Sorted(maps.Keys(values)) {
		*s = append(*s, staticHeader{name, values[name]})
	}
	return err
}

func parseConfig(raw jsontext.Value) (c config, err error) {
	if err := jsonapi.Decode(jsonapi.CoalesceObject(raw), &c); err != nil {
		return c, err
	}
	if c.IdempotencyHeader != "" {
		if err := checkHeaderName("idempotencyHeader", c.IdempotencyHeader); err != nil {
			return c, err
		}
	}
	c.URL = cmp.Or(c.URL, c.Endpoint, c.RemoteURL)
	parsed, err := url.Parse(c.URL)
	switch {
	case c.URL == "":
		return c, apierror.InvalidField("url", "is required")
	case cmp.Or(c.Endpoint, c.URL) != c.URL, cmp.Or(c.RemoteURL, c.URL) != c.URL:
		return c, apierror.InvalidField("url", "must not differ from its aliases, endpoint and remoteUrl")
	case err != nil, parsed.Scheme != "http" && parsed.Scheme != "https", parsed.Hostname() == "", strings.Contains(c.URL, " "):
		return c, apierror.InvalidField("url", "must be an http or https URL")
	case parsed.User != nil:
		return c, apierror.InvalidField("url", "must not contain a user name or password: use credentialRefs")
	}
	return c, nil
}

func (p headerPolicy) buildStaticHeaders() (http.Header, error) {
	header := http.Header{}
	for i, h := range p.StaticHeaders {
		field := fmt.Sprintf("headerPolicy.staticHeaders.%d", i)
		if err := checkHeaderName(field+".name", h.Name); err != nil {
			return nil, err
		}
		if !httpguts.ValidHeaderFieldValue(h.Value) {
			return nil, apierror.InvalidField(field+".value", "has a character that HTTP does not allow")
		}
		if redact.IsSecretKey(h.Name) {
			return nil, apierror.InvalidField(field+".name", "names a credential, and a config is not secret: use credentialRefs")
		}
		header.Add(h.Name, h.Value)
	}
	return header, nil
}

func checkHeaderName(field, name string) error {
	if isProtocolHeader(name) || strings.HasPrefix(egress.FoldHeader(name), "x-paperclip-") {
		return apierror.InvalidField(field, "names a header that Toolgate sets itself")
	}
	return egress.CheckHeaderName(field, name)
}

func isProtocolHeader(name string) bool {
	name = egress.FoldHeader(name)
	return strings.HasPrefix(name, "mcp-") || slices.Contains([]string{"accept", "content-type", "last-event-id"}, name)
}
