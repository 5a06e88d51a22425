package httpapi

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"toolgate/connectors"
	"toolgate/internal/platform/egress"
)

const (
	maxURLBytes = 64 << 10
	// maxDecodePasses is the maximum number of percent-encoding layers in a path segment.
	maxDecodePasses = 3
)

var (
	hostNamePattern      = regexp.MustCompile(`^[a-z0-9_-]+(\.[a-z0-9_-]+)*\.?$`)
	percentEscapePattern = regexp.MustCompile(`%[0-9A-Fa-f]{2}`)
	defaultPorts         = map[string]string{"http": "80", "https": "443"}
	errURLTooLong        = fmt.Errorf("is longer than %d bytes", maxURLBytes)
)

// allowlist contains normalized URL prefixes without a trailing slash.
type allowlist []string

func (a allowlist) checkURL(target string) error {
	if normalized, err := normalizeURL(target); err != nil || normalized != target {
		return newEgressDeniedFailure("The URL is not normalized")
	}
	location, _, _ := strings.Cut(target, "?")
	for _, prefix := range a {
		if remainder, ok := strings.CutPrefix(location, prefix); ok && (remainder == "" || remainder[0] == '/') {
			return nil
		}
	}
	return newEgressDeniedFailure(fmt.Sprintf("%.200s is not under any prefix in the connection's allow list", location))
}

func newEgressDeniedFailure(message string) error {
	return &connectors.Failure{Effect: connectors.EffectNone, Code: connectors.CodeEgressDenied, Message: message}
}

// NormalizePrefix returns the canonical form of a URL prefix, without a trailing slash. The caller prefixes an error with the field name.
func NormalizePrefix(text string) (string, error) {
	if strings.ContainsAny(text, "?#*") {
		return "", errors.New("must be a URL prefix, with no query, fragment or wildcard")
	}
	prefix, err := normalizeURL(text)
	return strings.TrimSuffix(prefix, "/"), err
}

// normalizeURL returns the canonical form of a URL, and rejects a URL that servers could interpret differently.
// An error never contains the URL, and the caller prefixes it with the field name.
func normalizeURL(text string) (string, error) {
	if len(text) > maxURLBytes {
		return "", errURLTooLong
	}
	text, _, _ = strings.Cut(text, "#")
	parsed, err := url.Parse(text)
	if err != nil || defaultPorts[parsed.Scheme] == "" || parsed.Host == "" {
		return "", errors.New("must be a full http or https URL")
	}
	if parsed.User != nil {
		return "", errors.New("must not contain a user name or password")
	}
	host, err := normalizeHost(parsed)
	if err != nil {
		return "", err
	}
	// RawPath is the original path, and is empty if that equals the default encoding.
	path := normalizeEscapes(cmp.Or(parsed.RawPath, parsed.EscapedPath(), "/"), "/")
	if err := checkPath(path); err != nil {
		return "", err
	}
	normalized := parsed.Scheme + "://" + host + path
	if query := normalizeEscapes(parsed.RawQuery, "/?[]"); egress.HasParameter(query, "_method") {
		return "", errors.New("must not override the method with _method")
	} else if query != "" {
		normalized += "?" + query
	}
	if len(normalized) > maxURLBytes {
		return "", errURLTooLong
	}
	return normalized, nil
}

func normalizeHost(parsed *url.URL) (string, error) {
	host := strings.ToLower(parsed.Hostname())
	if addr, err := netip.ParseAddr(host); err == nil && addr.Is6() && addr.Zone() == "" {
		host = "[" + addr.String() + "]"
	} else if !hostNamePattern.MatchString(host) {
		return "", errors.New("must have an IP address or an ASCII host name (punycode for others)")
	}
	port, err := strconv.ParseUint(cmp.Or(parsed.Port(), defaultPorts[parsed.Scheme]), 10, 16)
	if err != nil || port == 0 {
		return "", errors.New("must have a port from 1 to 65535")
	}
	if text := strconv.FormatUint(port, 10); text != defaultPorts[parsed.Scheme] {
		host += ":" + text
	}
	return host, nil
}

// normalizeEscapes implements RFC 3986, section 6.2.2: unreserved characters are decoded, delimiters are
// unchanged, and all other bytes are percent-encoded in upper case.
func normalizeEscapes(text, delimiters string) string {
	var out strings.Builder
	for i := 0; i < len(text); i++ {
		c, escaped := text[i], false
		if c == '%' && i+2 < len(text) {
			if decoded, err := strconv.ParseUint(text[i+1:i+3], 16, 8); err == nil {
				c, escaped = byte(decoded), true
				i += 2
			}
		}
		unreserved := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' || strings.IndexByte("-._~", c) >= 0
		delimiter := strings.IndexByte("!$&'()*+,;=:@", c) >= 0 || strings.IndexByte(delimiters, c) >= 0
		if unreserved || delimiter && !escaped {
			out.WriteByte(c)
		} else {
			fmt.Fprintf(&out, "%%%02X", c)
		}
	}
	return out.String()
}

func checkPath(path string) error {
	if strings.Contains(path, "//") || strings.Contains(path, ";") {
		return errors.New("must not have // or ; in its path")
	}
	for segment := range strings.SplitSeq(path, "/") {
		if !isSafeSegment(segment) {
			return errors.New("must not have a dot segment, a backslash, an encoded slash or a control character in its path")
		}
	}
	return nil
}

// EscapeComponent percent-encodes every character of value that has a special meaning in a URL.
func EscapeComponent(value string) string {
	return strings.ReplaceAll(url.QueryEscape(value), "+", "%20")
}

// CheckEscapedPath rejects a path, built with EscapeComponent, that allows path traversal.
// Encoded slashes are allowed, so the text between them is also validated as a segment.
func CheckEscapedPath(path string) error {
	for segment := range strings.SplitSeq(strings.ReplaceAll(path, "%2F", "/"), "/") {
		if !isSafeSegment(segment) {
			return errors.New("must not be a dot segment, or contain one, a backslash or a control character")
		}
	}
	return nil
}

// isSafeSegment reports whether segment remains a single non-dot segment after repeated percent-decoding,
// NFKC normalization and removal of path parameters, any of which a proxy or server may apply.
func isSafeSegment(segment string) bool {
	for range maxDecodePasses + 1 {
		name, _, _ := strings.Cut(segment, ";")
		isDots := strings.Contains(name, ".") && strings.Trim(name, ". +") == ""
		if isDots || strings.ContainsAny(segment, `/\`) || strings.ContainsFunc(segment, unicode.IsControl) {
			return false
		}
		if !strings.Contains(segment, "%") {
			return true
		}
		decoded := percentEscapePattern.ReplaceAllStringFunc(segment, func(escape string) string {
			c, _ := url.PathUnescape(escape) // percentEscapePattern matches only valid escapes
			return c
		})
		if decoded == segment {
			return true
		}
		if !utf8.ValidString(decoded) {
			return false
		}
		segment = norm.NFKC.String(decoded)
	}
	return false
}
