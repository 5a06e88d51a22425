package mcphttp

import (
	"net/http"
	"net/url"
	"slices"
	"strings"

	"toolgate/internal/platform/egress"
)

// adoptRedirect makes the target of resp the session's URL, if resp is a 307 or 308 within the connection's origin.
// Only a handshake calls it, so a call is never sent again.
func (x *exchange) adoptRedirect(resp *http.Response) (isAdopted bool) {
	location := egress.GetRedirectLocation(resp)
	preservesMethod := resp.StatusCode == http.StatusTemporaryRedirect || resp.StatusCode == http.StatusPermanentRedirect
	if location == nil || !preservesMethod {
		return false
	}
	return x.adoptURL(resp.Request.URL, location)
}

// adoptURL makes target the session's URL, if it has the origin of source. It removes the credential's query parameters,
// which a server may echo and which each request adds again.
func (x *exchange) adoptURL(source, target *url.URL) (isAdopted bool) {
	if !egress.IsSameOrigin(source, target) || target.User != nil || len(target.String()) > maxSessionURLBytes {
		return false
	}
	pairs := strings.Split(target.RawQuery, "&")
	for name := range x.credential.Query {
		pairs = slices.DeleteFunc(pairs, func(pair string) bool { return egress.HasParameter(pair, name) })
	}
	target.RawQuery, target.Fragment = strings.Join(pairs, "&"), ""
	x.session.url = target.String()
	return true
}

// describeRedirect returns the suffix of an error message that names the target of resp, or "" if resp is not a redirect.
func describeRedirect(resp *http.Response) string {
	location := egress.GetRedirectLocation(resp)
	if location == nil {
		return ""
	}
	return ". It redirects to " + egress.FormatLocation(location) + ": if that is the MCP server, use it as the connection's url"
}
