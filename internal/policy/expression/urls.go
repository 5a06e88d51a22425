package expression

import (
	"net/url"
	"path"
	"strconv"
	"strings"
	"unicode"
)

const (
	errInvalidURL   = valueFreeError("a URL must have a scheme and a host, and no whitespace or backslash")
	errAmbiguousURL = valueFreeError("the path of a URL must not have a .. segment, which servers resolve differently")
)

var defaultPorts = map[string]int64{"http": 80, "ws": 80, "https": 443, "wss": 443}

// URL is the result of url.parse.
type URL struct {
	Scheme string `cel:"scheme"`
	Host   string `cel:"host"` // normalized, without the port
	Port   int64  `cel:"port"` // the scheme's default if absent, or 0
	Path   string `cel:"path"` // decoded and cleaned
	Query  string `cel:"query"`

	hasParentSegment bool
}

// parseURL rejects the forms in which RFC 3986 and WHATWG parsers find different hosts.
func parseURL(text string) (*URL, error) {
	parsed, err := url.Parse(text)
	if err != nil || parsed.Scheme == "" || parsed.Host == "" || strings.Contains(parsed.User.String(), "%40") ||
		strings.ContainsFunc(text, func(r rune) bool { return r == '\\' || unicode.IsSpace(r) }) {
		return nil, errInvalidURL
	}
	u := &URL{Scheme: parsed.Scheme, Port: defaultPorts[parsed.Scheme], Path: path.Clean("/" + parsed.Path), Query: parsed.RawQuery, hasParentSegment: hasParentSegment(parsed.Path)}
	if parsed.Port() != "" {
		port, err := strconv.ParseUint(parsed.Port(), 10, 16)
		if err != nil {
			return nil, errInvalidURL
		}
		u.Port = int64(port)
	}
	u.Host, err = normalizeHost(parsed.Hostname())
	return u, err
}

// hasParentSegment also detects the forms that only some servers resolve: "..;x", a backslash as separator, and a second percent-encoding.
func hasParentSegment(decodedPath string) bool {
	decodedPath = strings.NewReplacer("%2e", ".", "%2f", "/", "%5c", "/", `\`, "/", ";", "/").Replace(strings.ToLower(decodedPath))
	return strings.Contains(decodedPath+"/", "/../")
}

func parseURLHost(text string) (string, error) {
	u, err := parseURL(text)
	if err != nil {
		return "", err
	}
	return u.Host, nil
}

func parseUnambiguousURL(text string) (*URL, error) {
	u, err := parseURL(text)
	if err == nil && u.hasParentSegment {
		return nil, errAmbiguousURL
	}
	return u, err
}

// containsURL reports whether other has u's origin, and a path within u's.
func (u *URL) containsURL(other *URL) bool {
	return u.Scheme == other.Scheme && u.Host == other.Host && u.Port == other.Port && containsPath(u.Path, other.Path)
}
