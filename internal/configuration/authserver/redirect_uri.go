package authserver

import (
	"net/url"
	"slices"
	"strings"

	"toolgate/internal/platform/egress"
)

const maxRedirectURILength = 500

// forbiddenSchemes are handled by the browser itself, and so are not the private-use scheme of an application.
var forbiddenSchemes = strings.Fields("about blob data file filesystem ftp intent javascript vbscript view-source ws wss")

// parseRedirectURI returns nil unless uri is an https URL, an http URL on loopback, or has a private-use scheme (RFC 8252).
func parseRedirectURI(uri string) *url.URL {
	parsed, err := url.Parse(uri)
	switch {
	case err != nil, len(uri) > maxRedirectURILength, strings.ContainsAny(uri, `#\`), !isVisibleASCII(uri), !isVisibleASCII(parsed.Host):
		return nil
	case parsed.Scheme == "", parsed.Opaque != "", parsed.User != nil, slices.Contains(forbiddenSchemes, parsed.Scheme):
		return nil
	case parsed.Scheme == "https" && parsed.Hostname() == "", parsed.Scheme == "http" && !isLoopbackURI(parsed):
		return nil
	}
	return parsed
}

// isVisibleASCII excludes the spaces, control characters and homoglyphs that could disguise a host on the consent page.
func isVisibleASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

func isLoopbackURI(uri *url.URL) bool {
	return uri.Scheme == "http" && egress.IsLoopbackName(uri.Hostname())
}

// matchesRedirectURI reports whether requested equals registered. It ignores the port of a loopback URI (RFC 8252, section 7.3).
func matchesRedirectURI(registered, requested string) bool {
	a, b := parseRedirectURI(registered), parseRedirectURI(requested)
	if a == nil || b == nil {
		return false
	}
	return registered == requested || isLoopbackURI(a) && isLoopbackURI(b) && a.Hostname() == b.Hostname() && a.RequestURI() == b.RequestURI()
}

// formatRedirectHost returns the part of a redirect URI that identifies the receiver of the code.
func formatRedirectHost(uri string) string {
	switch parsed := parseRedirectURI(uri); {
	case parsed == nil:
		return ""
	case parsed.Scheme == "http" || parsed.Scheme == "https":
		return parsed.Host
	default:
		return parsed.Scheme + "://" + parsed.Host
	}
}
