package openapi

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"toolgate/connectors/httpapi"
	"toolgate/internal/platform/redact"
)

const cookieHeader = "cookie"

var sessionCookiePattern = regexp.MustCompile(`(?i)sess|auth|jwt|(^|[^a-z])sid$`)

// isSessionCookie reports whether name suggests a credential, which only the connection may supply, or is not a valid cookie name.
func isSessionCookie(name string) bool {
	return redact.IsSecretKey(name) || sessionCookiePattern.MatchString(name) || !httpguts.ValidHeaderFieldName(name)
}

// buildCookies returns the Cookie header for the cookie parameters in args.
func (r route) buildCookies(args object) (string, error) {
	var pairs []string
	for _, p := range r.Parameters {
		value := p.getValue(args)
		if p.In != "cookie" || value == nil {
			continue
		}
		if err := r.checkQuery(p, value); err != nil {
			return "", err
		}
		for _, pair := range p.formatPairs(p.Name, value) {
			if p.Style == "cookie" { // this style has no percent-encoding
				pair, _ = url.PathUnescape(pair)
				if name, text, _ := strings.Cut(pair, "="); (&http.Cookie{Name: name, Value: text}).Valid() != nil || strings.Contains(text, " ") {
					return "", httpapi.NewArgumentError("%s is a cookie, and must be printable ASCII without a space, quote, semicolon or backslash", p.Argument)
				}
			}
			pairs = append(pairs, pair)
		}
	}
	return strings.Join(pairs, "; "), nil
}

func listCookieNames(header string) (names []string) {
	for pair := range strings.SplitSeq(header, ";") {
		name, _, _ := strings.Cut(pair, "=")
		names = append(names, strings.TrimSpace(name))
	}
	return names
}

// mergeCookies returns credentialHeaders with cookies appended to their Cookie header, which would otherwise replace them.
func mergeCookies(credentialHeaders http.Header, cookies string) (http.Header, error) {
	credentialCookies := credentialHeaders.Get(cookieHeader)
	if cookies == "" || credentialCookies == "" {
		return credentialHeaders, nil
	}
	for _, name := range listCookieNames(cookies) {
		if slices.ContainsFunc(listCookieNames(credentialCookies), func(other string) bool { return strings.EqualFold(name, other) }) {
			return nil, httpapi.NewArgumentError("The cookie %.100q contains the connection's credential, and an argument may not set it", name)
		}
	}
	merged := credentialHeaders.Clone()
	merged.Set(cookieHeader, credentialCookies+"; "+cookies)
	return merged, nil
}
