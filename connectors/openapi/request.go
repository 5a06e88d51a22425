package openapi

import (
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"net/url"
	"strings"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
)

// route specifies how a tool's arguments are mapped to an HTTP request.
type route struct {
	Method     string       `json:"method"`
	Path       string       `json:"path"` // relative to the base URL, with parameters in braces
	Parameters []parameter  `json:"parameters,omitempty"`
	Body       *requestBody `json:"body,omitzero"`

	mediaTypes mediaTypes // set by decodeCall
}

func (r route) allowsBody() bool { return r.Method != http.MethodGet && r.Method != http.MethodHead }

type parameter struct {
	Argument string `json:"argument"`
	Name     string `json:"name"`
	In       string `json:"in"`
	JSON     bool   `json:"json,omitzero"` // the value is sent as JSON text
	// AllowReserved means that a query value's reserved characters, such as the slash, are not percent-encoded.
	AllowReserved bool `json:"allowReserved,omitzero"`
	style
}

type requestBody struct {
	ContentType string           `json:"contentType"`
	Fields      []string         `json:"fields,omitempty"` // the form fields that the document declares
	Styles      map[string]style `json:"styles,omitempty"` // by form field
	Files       []string         `json:"files,omitempty"`  // the multipart fields whose content the caller supplies in base64
	Base64      bool             `json:"base64,omitzero"`
}

func decodeCall(definition, arguments jsontext.Value) (_ route, args object, _ error) {
	var decoded struct {
		Annotations annotations `json:"annotations"`
		MediaTypes  mediaTypes  `json:"toolgate/mediaTypes"`
	}
	if json.Unmarshal(definition, &decoded) != nil || json.Unmarshal(jsonapi.CoalesceObject(arguments), &args) != nil {
		return route{}, nil, httpapi.NewArgumentError("The arguments must be an object")
	}
	decoded.Annotations.Route.mediaTypes = decoded.MediaTypes
	return decoded.Annotations.Route, args, nil
}

func (u *upstream) buildRequest(definition, arguments jsontext.Value) (req httpapi.Request, err error) {
	r, args, err := decodeCall(definition, arguments)
	if err != nil {
		return req, err
	}
	path, err := r.buildPath(args)
	if err != nil {
		return req, err
	}
	if err := u.checkOverlap(r, path); err != nil {
		return req, err
	}
	query, err := r.buildQuery(args)
	if err != nil {
		return req, err
	}
	req.Method, req.URL = r.Method, strings.TrimSuffix(u.BaseURL+path+"?"+query, "?")
	if req.Headers, err = u.buildHeaders(r, args); err != nil {
		return req, err
	}
	if input := args[bodyArgument]; r.Body != nil && input != nil {
		req.Body, req.ContentType, err = r.Body.encode(input, r.mediaTypes.Parts)
	}
	return req, err
}

func (u *upstream) buildHeaders(r route, args object) (_ map[string]string, err error) {
	headers := map[string]string{}
	for _, p := range r.Parameters {
		if value := p.getValue(args); p.In == "header" && value != nil {
			headers[p.Name] = p.formatInline(p.Name, value, strings.Clone)
			if err := p.checkHeader(value, headers[p.Name]); err != nil {
				return nil, err
			}
		}
	}
	if headers, err = u.NormalizeHeaders(headers); err != nil {
		return nil, err
	}
	if r.mediaTypes.Accept != "" {
		headers["accept"] = r.mediaTypes.Accept
	}
	cookies, err := r.buildCookies(args)
	if cookies != "" {
		headers[cookieHeader] = cookies
	}
	return headers, err
}

// getValue returns the argument for p, or nil if it is absent or null.
func (p parameter) getValue(args object) jsontext.Value {
	switch value := args[p.Argument]; {
	case jsonapi.IsNull(value):
		return nil
	case p.JSON:
		return encodeString(formatCompactJSON(value))
	default:
		return value
	}
}

func (r route) buildPath(args object) (string, error) {
	values := map[string]string{}
	for _, p := range r.Parameters {
		if p.In != "path" {
			continue
		}
		value := p.getValue(args)
		if value == nil || strings.Trim(p.formatInline("", value, httpapi.EscapeComponent), ",.;=") == "" {
			return "", httpapi.NewArgumentError("%s is part of the path, and must not be missing, empty or only dots", p.Argument)
		}
		if err := p.checkValue(p.Argument, value); err != nil {
			return "", err
		}
		values[p.Name] = p.formatInline(p.Name, value, httpapi.EscapeComponent)
		if err := httpapi.CheckEscapedPath(values[p.Name]); err != nil {
			return "", httpapi.NewArgumentError("%s is part of the path, and %s", p.Argument, err)
		}
	}
	var path strings.Builder
	names := templateVariablePattern.FindAllStringSubmatch(r.Path, -1)
	for i, literal := range templateVariablePattern.Split(r.Path, -1) {
		// The entire path must be validly encoded. Otherwise net/http re-encodes it, and converts %2F to a slash.
		if decoded, err := url.PathUnescape(literal); err == nil {
			path.WriteString((&url.URL{Path: decoded, RawPath: literal}).EscapedPath())
		} else {
			path.WriteString((&url.URL{Path: literal}).EscapedPath())
		}
		if i < len(names) {
			path.WriteString(values[names[i][1]])
		}
	}
	if err := httpapi.CheckEscapedPath(path.String()); err != nil {
		return "", httpapi.NewArgumentError("The path's parameters together %s", err)
	}
	return path.String(), nil
}

func (r route) buildQuery(args object) (string, error) {
	var pairs []string
	for _, p := range r.Parameters {
		value := p.getValue(args)
		if p.In != "query" || value == nil {
			continue
		}
		if err := r.checkQuery(p, value); err != nil {
			return "", err
		}
		pairs = append(pairs, p.formatQueryPairs(value)...)
	}
	query := strings.Join(pairs, "&")
	if egress.HasParameter(query, "_method") {
		return "", httpapi.NewArgumentError("The query must not override the method with _method")
	}
	return query, nil
}

func (b *requestBody) isForm() bool {
	mediaType := parseMediaType(b.ContentType)
	return mediaType == httpapi.FormType || mediaType == multipartType
}

func (b *requestBody) encode(input jsontext.Value, partTypes map[string]string) (encoded []byte, contentType string, err error) {
	switch {
	case isJSON(b.ContentType):
		return input, b.ContentType, nil
	case b.isForm():
		return b.encodeForm(input, partTypes)
	case b.Base64:
		encoded, err = decodeBase64(bodyArgument, input)
		return encoded, b.ContentType, err
	}
	return []byte(jsonapi.GetString(input)), b.ContentType, nil
}

func (b *requestBody) encodeForm(input jsontext.Value, partTypes map[string]string) ([]byte, string, error) {
	if input.Kind() != '{' {
		return nil, "", httpapi.NewArgumentError("body must be an object")
	}
	fields := decodeMembers(input)
	if err := b.checkForm(fields); err != nil {
		return nil, "", err
	}
	if parseMediaType(b.ContentType) == multipartType {
		return b.encodeMultipart(fields, partTypes)
	}
	var pairs []string
	for _, name := range listSortedKeys(fields) {
		pairs = append(pairs, b.encodeField(name, fields[name])...)
	}
	return []byte(strings.Join(pairs, "&")), b.ContentType, nil
}

// encodeField returns the name=value pairs of one form field. An object without a style is sent as JSON.
func (b *requestBody) encodeField(name string, value jsontext.Value) []string {
	if jsonapi.IsNull(value) {
		return nil
	}
	if s, hasStyle := b.Styles[name]; hasStyle {
		return s.formatPairs(name, value)
	}
	if value.Kind() == '{' {
		value = encodeString(formatCompactJSON(value))
	}
	return formatExploded(name, value)
}

func decodeBase64(field string, value jsontext.Value) ([]byte, error) {
	content, err := base64.StdEncoding.DecodeString(jsonapi.GetString(value))
	if err != nil || value.Kind() != '"' {
		return nil, httpapi.NewArgumentError("%s must be in base64", field)
	}
	return content, nil
}
