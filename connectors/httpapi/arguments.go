package httpapi

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"maps"
	"mime"
	"net/url"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// FormType is the media type of a URL-encoded form.
const FormType = "application/x-www-form-urlencoded"

type arguments struct {
	Method  string            `json:"method"`
	URL     string            `json:"url"`
	Headers map[string]string `json:"headers,omitempty"`
	Body    jsontext.Value    `json:"body,omitzero"`
}

// parseArguments returns the normalized arguments, or an *apierror.Error.
func (u *upstream) parseArguments(tool string, raw jsontext.Value) (args arguments, err error) {
	if err := jsonapi.Unmarshal(jsonapi.CoalesceObject(raw), &args); err != nil {
		return args, NewArgumentError("%s", err)
	}
	if args.Headers, err = u.NormalizeHeaders(args.Headers); err != nil {
		return args, err
	}
	if args.Method = strings.ToUpper(args.Method); !slices.Contains(methodsByTool[tool], args.Method) {
		return args, NewArgumentError("method must be one of %s for the tool %s", strings.Join(methodsByTool[tool], ", "), tool)
	}
	if args.URL, err = normalizeURL(args.URL); err != nil {
		return args, NewArgumentError("url %s", err)
	}
	if jsonapi.IsNull(args.Body) {
		args.Body = nil
	} else if tool == "read" {
		return args, NewArgumentError("body cannot be sent with %s", args.Method)
	}
	return args, nil
}

// readURLArgument stops decoding at the url member, which in normalized arguments precedes the potentially large body.
func readURLArgument(raw jsontext.Value) (target string) {
	dec := jsontext.NewDecoder(bytes.NewBuffer(raw))
	for _, err := dec.ReadToken(); err == nil && raw.Kind() == '{'; err = dec.SkipValue() {
		if name, err := dec.ReadToken(); err == nil && name.String() == "url" {
			_ = json.UnmarshalDecode(dec, &target) // after an error target is empty, which no allowlist matches
			break
		}
	}
	return target
}

// NormalizeHeaders rejects the headers that callers may not set. It converts names to lower case,
// so that a policy on a header needs to match only one form.
func (s *Sender) NormalizeHeaders(input map[string]string) (map[string]string, error) {
	names := slices.Sorted(maps.Keys(input))
	if i := slices.IndexFunc(names, s.isCredentialHeader); i >= 0 {
		return nil, apierror.New(apierror.KindInvalid, "credential_header",
			"The header %.100q contains a credential, which only the connection may supply", names[i])
	}
	headers, seen := map[string]string{}, map[string]bool{}
	for _, name := range names {
		folded := egress.FoldHeader(name)
		switch {
		case !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(input[name]):
			return nil, NewArgumentError("The header %.100q has a character that HTTP does not allow", name)
		case egress.IsReservedHeader(name), strings.HasPrefix(folded, "x-paperclip-"):
			return nil, NewArgumentError("The header %.100q may not be set", name)
		case strings.TrimPrefix(folded, "x-") == "idempotency-key", folded == egress.FoldHeader(s.idempotencyHeader):
			return nil, NewArgumentError("The header %.100q may not be set: pass the idempotency key to Toolgate instead", name)
		case seen[folded]:
			return nil, NewArgumentError("The header %.100q is specified twice", name)
		}
		seen[folded] = true
		headers[strings.ToLower(name)] = strings.Trim(input[name], " \t")
	}
	return headers, nil
}

// isCredentialHeader checks the lower-case name, because redact.IsSecretKey splits words at changes of case.
func (s *Sender) isCredentialHeader(name string) bool {
	folded := egress.FoldHeader(name)
	return redact.IsSecretKey(folded) || slices.Contains(s.credentialHeaders, folded)
}

// isForm reports whether the body is sent as a URL-encoded form.
func (a arguments) isForm() bool {
	mediaType, _, _ := mime.ParseMediaType(a.Headers["content-type"])
	return mediaType == FormType && a.Body != nil && a.Body.Kind() != '"'
}

func (a arguments) encodeBody() (body []byte, contentType string, err error) {
	contentType = a.Headers["content-type"]
	switch {
	case a.Body == nil:
		return nil, contentType, nil
	case a.Body.Kind() == '"':
		body, err = jsontext.AppendUnquote(nil, a.Body)
		return body, cmp.Or(contentType, "text/plain; charset=utf-8"), err
	case a.isForm():
		body, err = encodeForm(a.Body)
		return body, contentType, err
	}
	return a.Body, cmp.Or(contentType, "application/json"), nil
}

func encodeForm(body jsontext.Value) ([]byte, error) {
	var fields map[string]jsontext.Value
	if json.Unmarshal(body, &fields) != nil {
		return nil, NewArgumentError("body must be an object or a string to be sent as a form")
	}
	form := url.Values{}
	for name, field := range fields {
		var values []jsontext.Value
		if field.Kind() != '[' || json.Unmarshal(field, &values) != nil {
			values = []jsontext.Value{field}
		}
		for _, value := range values {
			switch value.Kind() {
			case '{', '[', 'n':
				return nil, NewArgumentError("The form field %.100q must be a string, a number, a boolean or a list of those", name)
			case '"':
				value, _ = jsontext.AppendUnquote(nil, value) // cannot fail: value was just decoded
			}
			form.Add(name, string(value))
		}
	}
	return []byte(form.Encode()), nil
}

// NewArgumentError returns an invalid_parameters error.
func NewArgumentError(format string, args ...any) error {
	return apierror.New(apierror.KindInvalid, "invalid_parameters", format, args...)
}
