package gateway

import (
	"net/url"
	"regexp"

	"toolgate/internal/platform/egress"
)

var endpointPathPattern = regexp.MustCompile(`^(?:` + EndpointPrefix + `([\w-]+)|` + FormatPathByID(`([\w-]+)`) + `)$`)

// ParseEndpointPath returns the public ID or the ID in the path of a gateway's endpoint, or "" for any other path.
func ParseEndpointPath(path string) string {
	if match := endpointPathPattern.FindStringSubmatch(path); match != nil {
		return match[1] + match[2]
	}
	return ""
}

// IsOwnOrigin reports whether address has the origin of publicURL. On a local instance all loopback names are equivalent,
// because a user may type localhost for 127.0.0.1.
func IsOwnOrigin(publicURL string, address *url.URL) bool {
	public, err := url.Parse(publicURL)
	if err != nil {
		return false
	}
	isLoopbackAlias := egress.IsLoopbackName(public.Hostname()) && egress.IsLoopbackName(address.Hostname()) &&
		public.Scheme == address.Scheme && public.Port() == address.Port()
	return isLoopbackAlias || egress.IsSameOrigin(public, address)
}
