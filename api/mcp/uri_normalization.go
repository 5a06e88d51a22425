package mcp

import (
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
)

var (
	// ambiguousURIPattern matches a ".." path segment, with which a URI would satisfy a policy's prefix and name a resource outside it.
	// It also matches the characters that URL parsers remove, which could hide such a segment.
	ambiguousURIPattern = regexp.MustCompile(`(?i)(^|[/\\:]|%2f|%5c)(\.|%2e){2}([/\\?#]|%2f|%5c|$)|[\x00-\x1f]|^ | $`)
	// uriComponentsPattern captures the scheme, the authority with its slashes, the path, and the remainder (RFC 3986, appendix B).
	uriComponentsPattern = regexp.MustCompile(`(?s)^([^:/?#]+:)?(//[^/?#]*)?([^?#]*)(.*)$`)
	// unreservedEscapePattern matches a percent-encoded letter, digit, hyphen, period, underscore or tilde.
	unreservedEscapePattern = regexp.MustCompile(`(?i)%(2[de]|3[0-9]|[46][1-9a-f]|[57][0-9a]|5f|7e)`)
)

// normalizeURI returns the spelling that URL parsers derive from uri, which must not match ambiguousURIPattern.
func normalizeURI(uri string) string {
	components := uriComponentsPattern.FindStringSubmatch(unreservedEscapePattern.ReplaceAllStringFunc(uri, func(escape string) string {
		decoded, _ := url.PathUnescape(escape) // the pattern matches only valid escapes
		return decoded
	}))
	scheme, authority, uriPath, remainder := strings.ToLower(components[1]), components[2], components[3], components[4]
	switch scheme {
	case "http:", "https:":
		authority, uriPath = strings.ToLower(authority), strings.ReplaceAll(uriPath, `\`, "/")
	case "file:":
		if authority == "" || strings.EqualFold(authority, "//localhost") {
			authority = "//"
		}
		uriPath = cleanFilePath(strings.ReplaceAll(uriPath, `\`, "/"))
	}
	segments := slices.DeleteFunc(strings.Split(uriPath, "/"), func(segment string) bool { return segment == "." })
	return scheme + authority + strings.Join(segments, "/") + remainder
}

// cleanFilePath returns filePath as an absolute path without repeated slashes. It retains a trailing slash.
func cleanFilePath(filePath string) string {
	cleaned := path.Clean("/" + filePath)
	if cleaned != "/" && strings.HasSuffix(filePath, "/") {
		return cleaned + "/"
	}
	return cleaned
}
