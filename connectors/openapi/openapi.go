// Package openapi is the connector for APIs that have a Swagger 2.0 or OpenAPI 3 document. Each operation becomes a tool whose
// definition includes its route, so a call does not need the document, and a changed path or method requires review.
// The credential's destination is always the config's baseUrl, never a URL from the document.
package openapi

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"net/url"
	"strings"

	"toolgate/connectors"
	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

// Transport is the transport value of this connector's connections.
const Transport = "openapi"

// CodeInvalidDocument is the failure code for a document that cannot be imported.
const CodeInvalidDocument = "invalid_openapi"

// NewKind returns the openapi connector.
func NewKind(client *egress.Client, instanceLimits limits.Limits) connectors.Kind {
	return connectors.Kind{
		Transport:       Transport,
		ApplicationType: "rest_api",
		ProviderType:    "openapi",
		HasValidSchemas: true,
		DocumentKey:     "document",
		Open: func(connection connectors.Connection) (connectors.Upstream, error) {
			return openUpstream(client, instanceLimits, connection)
		},
	}
}

type config struct {
	connectors.Settings
	BaseURL           string         `json:"baseUrl" validate:"required"`
	DocumentURL       string         `json:"documentUrl" validate:"omitempty,http_url"`
	Document          jsontext.Value `json:"document"`
	IdempotencyHeader string         `json:"idempotencyHeader"`
}

type upstream struct {
	*httpapi.Sender
	config
	client        *egress.Client
	limits        limits.Limits
	getRouteIndex func() routeIndex
}

func openUpstream(client *egress.Client, instanceLimits limits.Limits, connection connectors.Connection) (_ *upstream, err error) {
	u := &upstream{client: client, limits: instanceLimits}
	u.SetDefinitions(nil)
	if err := jsonapi.Decode(jsonapi.CoalesceObject(connection.Config), &u.config); err != nil {
		return nil, err
	}
	if jsonapi.IsNull(u.Document) == (u.DocumentURL == "") {
		return nil, apierror.InvalidField("documentUrl", "or document is required, and not both")
	}
	if u.BaseURL, err = httpapi.NormalizePrefix(u.BaseURL); err != nil {
		return nil, apierror.InvalidField("baseUrl", err.Error())
	}
	u.Sender, err = httpapi.NewSender(client, instanceLimits, connection, u.IdempotencyHeader)
	return u, err
}

// GetDestination includes the document URL if the credential is also sent to it.
func (u *upstream) GetDestination() string {
	if IsSameOrigin(u.DocumentURL, u.BaseURL) {
		return u.BaseURL + " " + u.DocumentURL
	}
	return u.BaseURL
}

func (u *upstream) ListTools(ctx context.Context, credential connectors.Credential) (tools []jsontext.Value, err error) {
	err = u.readDocument(ctx, credential, func(doc *document) (err error) {
		tools, err = u.importTools(doc, credential)
		return err
	})
	if err != nil {
		return nil, err
	}
	return tools, nil
}

// FormatListing removes what only the connector reads. It also removes destructiveHint: false, which would claim that a write only adds data.
func (u *upstream) FormatListing(definition jsontext.Value) jsontext.Value {
	members := decodeMembers(connectors.OmitNonDestructiveHint(definition))
	delete(members, "toolgate/mediaTypes")
	return jsonapi.MustMarshal(members)
}

// DecodeInlineDocument returns the text of a config's document, which is a JSON string or object.
func DecodeInlineDocument(document jsontext.Value) []byte {
	if text, err := jsontext.AppendUnquote(nil, document); err == nil {
		return text
	}
	return document
}

func (u *upstream) ValidateArguments(definition, arguments jsontext.Value) error {
	_, err := u.buildRequest(definition, arguments)
	return err
}

func (u *upstream) Call(ctx context.Context, call connectors.Call) (jsontext.Value, error) {
	req, err := u.buildRequest(call.Definition, call.Arguments)
	if err != nil {
		return nil, httpapi.ToUnsentFailure(err)
	}
	if call.Credential.Headers, err = mergeCookies(call.Credential.Headers, req.Headers[cookieHeader]); err != nil {
		return nil, httpapi.ToUnsentFailure(err)
	}
	return u.Send(ctx, call, req)
}

// IsSameOrigin reports whether two URLs have the same scheme, host and port.
func IsSameOrigin(a, b string) bool { return parseOrigin(a) != "" && parseOrigin(a) == parseOrigin(b) }

func parseOrigin(rawURL string) string {
	parsed, err := url.Parse(rawURL)
	if err != nil || parsed.Host == "" {
		return ""
	}
	return parsed.Scheme + "://" + strings.ToLower(parsed.Hostname()) + " " + cmp.Or(parsed.Port(), map[string]string{"http": "80", "https": "443"}[parsed.Scheme])
}
