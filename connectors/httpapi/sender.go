package httpapi

import (
	"context"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"mime"
	"net/http"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/htmlindex"
	"golang.org/x/text/encoding/unicode"

	"toolgate/connectors"
	"toolgate/connectors/httpcall"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/redact"
)

// Sender sends the HTTP requests of one connection. The openapi and sheets connectors also use it.
type Sender struct {
	client            *egress.Client
	limits            limits.Limits
	idempotencyHeader string
	credentialHeaders []string
}

// NewSender returns a connection's Sender. idempotencyHeader is empty unless the provider supports one.
func NewSender(client *egress.Client, instanceLimits limits.Limits, connection connectors.Connection, idempotencyHeader string) (*Sender, error) {
	if idempotencyHeader != "" {
		if err := egress.CheckHeaderName("idempotencyHeader", idempotencyHeader); err != nil {
			return nil, err
		}
	}
	s := &Sender{client: client, limits: instanceLimits, idempotencyHeader: idempotencyHeader}
	for _, name := range connection.CredentialHeaders {
		s.credentialHeaders = append(s.credentialHeaders, egress.FoldHeader(name))
	}
	return s, nil
}

// SupportsIdempotencyKeys implements connectors.Deduplicator.
func (s *Sender) SupportsIdempotencyKeys() bool { return s.idempotencyHeader != "" }

// Request is the HTTP request that is built from a call's arguments. URL and Headers are already validated.
type Request struct {
	Method, URL string
	Headers     map[string]string
	Body        []byte
	ContentType string
}

// Send adds the call's credential, sends the request at most once, and returns {status, headers, body}.
func (s *Sender) Send(ctx context.Context, call connectors.Call, r Request) (jsontext.Value, error) {
	input, generatedHeaders := http.Header{}, http.Header{}
	for name, value := range r.Headers {
		input.Set(name, value)
	}
	if r.ContentType != "" {
		generatedHeaders.Set("Content-Type", r.ContentType)
	}
	if s.SupportsIdempotencyKeys() && call.ProviderKey != "" {
		generatedHeaders.Set(s.idempotencyHeader, call.ProviderKey)
	}
	resp, err := httpcall.Send(ctx, s.client, r.Method, r.URL, r.Body, call.Credential, input, call.Headers, generatedHeaders)
	if err != nil {
		return nil, err
	}
	defer func() { _ = resp.Body.Close() }()
	return s.readResult(resp, call)
}

// ToUnsentFailure converts an *apierror.Error to a failure with EffectNone. It returns any other error unchanged.
func ToUnsentFailure(err error) error {
	if apiErr := apierror.From(err); apiErr != nil {
		return &connectors.Failure{Effect: connectors.EffectNone, Code: apiErr.Code, Message: apiErr.Error()}
	}
	return err
}

// CodeStatus is the failure code for a response status other than 2xx.
const CodeStatus = "upstream_status"

type result struct {
	Status       int               `json:"status"`
	Headers      map[string]string `json:"headers"`
	Body         any               `json:"body"` // a string, or raw JSON
	BodyEncoding string            `json:"bodyEncoding,omitzero"`
}

func (s *Sender) readResult(resp *http.Response, call connectors.Call) (jsontext.Value, error) {
	safeHeaders := httpcall.FilterSafeHeaders(resp.Header)
	if call.OnResponseHeaders != nil {
		call.OnResponseHeaders(safeHeaders)
	}
	succeeded := resp.StatusCode/100 == 2
	body, err := httpcall.ReadBody(resp, s.limits.ResultBytes)
	if err != nil && succeeded { // an error status determines the effect, even if the body cannot be read
		return nil, err
	}
	r := result{Status: resp.StatusCode, Headers: map[string]string{}}
	for name, values := range safeHeaders {
		r.Headers[strings.ToLower(name)] = strings.ToValidUTF8(strings.Join(values, ", "), "\uFFFD")
	}
	resultJSON := s.encodeResult(r, body, resp.Header.Get("Content-Type"), call.Credential.Secrets)
	if succeeded {
		return resultJSON, nil
	}
	failure := httpcall.NewStatusFailure(CodeStatus, resp.StatusCode)
	failure.Challenge = httpcall.GetChallenge(resp)
	failure.Details = resultJSON
	if err != nil {
		failure.Message += ". The body is omitted: " + err.Error()
	}
	return nil, failure
}

// encodeResult encodes r with body: JSON is embedded, text becomes a string, and binary data becomes base64.
func (s *Sender) encodeResult(r result, body []byte, contentType string, secrets []string) jsontext.Value {
	// Secrets are scrubbed before transcoding or base64 encoding, after which they might not match, or not be removed completely.
	scrubBody := func() []byte { return []byte(redact.NewScrubber(secrets).ScrubText(string(body))) }

	mediaType, parameters, _ := mime.ParseMediaType(contentType)
	isMedia := len(body) > 0 && connectors.GetMediaBlockType(mediaType) != ""
	if charset, err := htmlindex.Get(parameters["charset"]); err == nil && !isMedia && charset != unicode.UTF8 {
		if text, err := charset.NewDecoder().Bytes(scrubBody()); err == nil {
			body = text
		}
	}
	isJSON := strings.HasSuffix(mediaType, "/json") || strings.HasSuffix(mediaType, "+json")
	if isJSON && len(body) > 0 && jsonapi.CheckDepth(body, s.limits.JSONDepth) == nil {
		r.Body = jsontext.Value(body)
		if resultJSON, err := json.Marshal(r, json.Deterministic(true)); err == nil { // Marshal also validates body
			return resultJSON
		}
	}
	if utf8.Valid(body) && !isMedia {
		r.Body = string(body)
	} else {
		r.Body, r.BodyEncoding = base64.StdEncoding.EncodeToString(scrubBody()), "base64"
	}
	return jsonapi.MustMarshal(r)
}
