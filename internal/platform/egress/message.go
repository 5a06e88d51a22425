package egress

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"toolgate/internal/platform/apierror"
)

// reservedHeaders control message framing, or override the method, path, host or client address of a request.
var reservedHeaders = strings.Fields(`host connection keep-alive proxy te trailer transfer-encoding upgrade http2-settings expect
	content-length content-encoding accept-encoding x-http-method x-http-method-override x-method-override
	x-original-url x-original-uri x-original-method x-rewrite-url x-host x-http-host-override forwarded x-real-ip`)

// FoldHeader normalizes a header name so that names that a server may treat as equal compare equal. CGI converts - to _.
func FoldHeader(name string) string { return strings.ReplaceAll(strings.ToLower(name), "_", "-") }

// IsReservedHeader reports whether name is a hop-by-hop or override header, which neither callers nor configuration may set.
func IsReservedHeader(name string) bool {
	name = FoldHeader(name)
	return slices.Contains(reservedHeaders, name) || strings.HasPrefix(name, "proxy-") || strings.HasPrefix(name, "x-forwarded-")
}

// CheckHeaderName returns a validation error for field if name is invalid or reserved.
func CheckHeaderName(field, name string) error {
	if !httpguts.ValidHeaderFieldName(name) || IsReservedHeader(name) {
		return apierror.InvalidField(field, "must name a header that a request may set")
	}
	return nil
}

// NewRequest builds a request. Each of headerLayers overrides the earlier ones, and reserved headers are dropped.
// credentialQuery is prepended to the query of target, which may not set any of its parameters. An error is an *Error.
func NewRequest(ctx context.Context, method, target string, body []byte, credentialQuery url.Values, headerLayers ...http.Header) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, method, target, bytes.NewReader(body))
	if err != nil {
		return nil, newInvalidRequestError("The method or URL is not valid")
	}
	req.Header.Set("User-Agent", "Toolgate")
	for _, layer := range headerLayers {
		for name, values := range layer {
			if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(strings.Join(values, "")) {
				return nil, newInvalidRequestError("The header %q has a character that HTTP does not allow, such as a line break", name)
			}
			if !IsReservedHeader(name) {
				req.Header[http.CanonicalHeaderKey(name)] = values
			}
		}
	}
	for name := range credentialQuery {
		if HasParameter(req.URL.RawQuery, name) {
			return nil, newInvalidRequestError("The query parameter %q contains the connection's credential, and the URL may not set it", name)
		}
	}
	if len(credentialQuery) > 0 {
		// Prepended, because some servers ignore all parameters after the first 1,000.
		req.URL.RawQuery = strings.TrimSuffix(credentialQuery.Encode()+"&"+req.URL.RawQuery, "&")
	}
	return req, nil
}

// HasParameter reports whether a server could interpret rawQuery as containing the parameter name.
// Servers differ in case sensitivity, in accepting ; as a separator and name[] as name, and in converting . and space to _.
func HasParameter(rawQuery, name string) bool {
	name = foldParameter(name)
	for pair := range strings.FieldsFuncSeq(rawQuery, func(r rune) bool { return r == '&' || r == ';' }) {
		candidate, _, _ := strings.Cut(pair, "=")
		if decoded, err := url.QueryUnescape(candidate); err == nil {
			candidate = decoded
		}
		if rest, ok := strings.CutPrefix(foldParameter(candidate), name); ok && (rest == "" || rest[0] == '[' || rest[0] == 0) {
			return true
		}
	}
	return false
}

func foldParameter(name string) string {
	return strings.Map(func(r rune) rune {
		if r == '.' || r == ' ' {
			return '_'
		}
		return unicode.ToUpper(r)
	}, strings.TrimSpace(name))
}

// ReadBody reads a response body of at most maxBytes after gzip decoding. The caller must close the body.
// An error is an *Error.
func ReadBody(resp *http.Response, maxBytes int64) ([]byte, error) {
	// After a 101 response, Body is the raw connection, whose reads ignore the context's deadline.
	if resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		return nil, nil
	}
	if resp.ContentLength > maxBytes {
		return nil, NewTooLargeError(maxBytes)
	}
	// net/http has decoded gzip, the only coding that it requests. Any other coding would prevent scrubbing an echoed credential.
	if coding := resp.Header.Get("Content-Encoding"); coding != "" && !strings.EqualFold(coding, "identity") {
		return nil, &Error{Code: CodeUnsupportedEncoding, RequestSent: true,
			Message: fmt.Sprintf("The upstream returned HTTP %d with a Content-Encoding that was not requested", resp.StatusCode)}
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxBytes+1))
	switch {
	case int64(len(body)) > maxBytes:
		return nil, NewTooLargeError(maxBytes)
	case err != nil:
		return nil, NewInterruptedError(resp.Request)
	}
	return body, nil
}

// IsEventStream reports whether the response body is a stream of server-sent events, which may never end.
func IsEventStream(resp *http.Response) bool {
	mediaType, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	return mediaType == "text/event-stream"
}
