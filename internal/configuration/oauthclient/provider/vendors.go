package provider

import (
	"regexp"
	"slices"

	"github.com/go-jose/go-jose/v4"
)

// vendorDefaults lists how one vendor's authorization servers differ from the standards. The zero value is a standard server.
type vendorDefaults struct {
	urlPattern *regexp.Regexp // matches the issuer or an endpoint

	omitsResource       bool              // the server rejects an MCP server's URL as the resource parameter
	needsOfflineAccess  bool              // offline_access is requested even if no metadata lists it
	authorizeParameters map[string]string // an empty value omits the parameter
	exclusiveScope      string            // the last path segment of a scope that cannot be combined with other API scopes

	hasEndpointAudience  bool                    // a client assertion's aud is the endpoint instead of the issuer
	certificateAlgorithm jose.SignatureAlgorithm // signs a client assertion whose RSA key has a certificate
}

var vendors = []vendorDefaults{
	{
		// Microsoft Entra ID. National clouds and custom domains have other hosts, but the same paths.
		urlPattern:    regexp.MustCompile(`^https://login\.microsoftonline\.com/[^/]+/v2\.0/?$|/\{tenantid\}/v2\.0/?$|/oauth2/v2\.0/token($|\?)`),
		omitsResource: true, needsOfflineAccess: true, exclusiveScope: ".default",
		authorizeParameters: map[string]string{"prompt": ""}, // prompt=consent blocks users whose admin has consented for them
		hasEndpointAudience: true, certificateAlgorithm: jose.PS256,
	},
	{
		// Google issues a refresh token only for access_type=offline, and only if it shows the consent page.
		urlPattern:          regexp.MustCompile(`^https://accounts\.google\.com(/|$)`),
		authorizeParameters: map[string]string{"access_type": "offline", "prompt": "consent"},
	},
}

func (s Server) getVendorDefaults() vendorDefaults {
	for _, vendor := range vendors {
		if slices.ContainsFunc([]string{s.Issuer, s.AuthorizationURL, s.TokenURL}, vendor.urlPattern.MatchString) {
			return vendor
		}
	}
	return vendorDefaults{}
}
