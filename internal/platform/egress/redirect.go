package egress

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
)

// MaxRedirects is the maximum number of redirects that one GET request or one MCP handshake follows.
const MaxRedirects = 5

// CodeRedirectRejected is the Error.Code for a redirect that GetWithRedirects does not follow.
const CodeRedirectRejected = "redirect_rejected"

// GetWithRedirects fetches a public document, such as OAuth metadata, and follows up to MaxRedirects redirects to any origin.
// Rules apply to every address, and a redirect from https to http is rejected. header is sent to every origin, so it must contain
// no credential. Response.Request.URL is the final URL. An error is an *Error.
func (c *Client) GetWithRedirects(ctx context.Context, target string, header http.Header) (*http.Response, error) {
	for redirectCount := 0; ; redirectCount++ {
		req, err := NewRequest(ctx, http.MethodGet, target, nil, nil, header)
		if err != nil {
			return nil, err
		}
		resp, err := c.Do(req)
		if err != nil {
			return nil, err
		}
		location := GetRedirectLocation(resp)
		if location == nil {
			return resp, nil
		}
		_ = resp.Body.Close()
		if reason := CheckRedirect(req.URL, location, redirectCount); reason != "" {
			return nil, &Error{Code: CodeRedirectRejected, RequestSent: true,
				Message: fmt.Sprintf("%s redirects to %s, which is not followed: %s", req.URL.Host, FormatLocation(location), reason)}
		}
		target = location.String()
	}
}

// CheckRedirect returns the reason that a redirect from source to location is not followed, or "".
func CheckRedirect(source, location *url.URL, redirectCount int) string {
	switch {
	case redirectCount == MaxRedirects:
		return fmt.Sprintf("the limit is %d redirects", MaxRedirects)
	case location.Scheme != "https" && location.Scheme != source.Scheme:
		return "it does not use https"
	case location.User != nil:
		return "it contains a user name"
	}
	return ""
}

// GetRedirectLocation returns the absolute target of a redirect, or nil if resp is not a redirect with a valid Location.
func GetRedirectLocation(resp *http.Response) *url.URL {
	switch resp.StatusCode {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		location, _ := resp.Location() // nil after an error
		return location
	}
	return nil
}

// FormatLocation formats location for an error message. It omits the user information and the query, which can contain a credential.
// An overlong path is omitted instead of truncated, because a partial credential could not be scrubbed.
func FormatLocation(location *url.URL) string {
	formatted := url.URL{Scheme: location.Scheme, Host: location.Host, Path: location.Path, RawPath: location.RawPath}
	if len(formatted.Host)+len(formatted.Path) > 1000 {
		return "a URL that is too long to show"
	}
	return formatted.String()
}

// IsSameOrigin reports whether two absolute URLs have the same scheme, host and port.
func IsSameOrigin(a, b *url.URL) bool {
	defaultPort := "80"
	if a.Scheme == "https" {
		defaultPort = "443"
	}
	return a.Scheme == b.Scheme && strings.EqualFold(a.Hostname(), b.Hostname()) && cmp.Or(a.Port(), defaultPort) == cmp.Or(b.Port(), defaultPort)
}
