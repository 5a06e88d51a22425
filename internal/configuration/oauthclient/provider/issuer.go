package provider

import (
	"regexp"
	"slices"
	"strings"
)

// tenantPlaceholder is a path segment of the issuer that Microsoft Entra ID reports at its multi-tenant endpoints.
const tenantPlaceholder = "{tenantid}"

var (
	multiTenantPattern = regexp.MustCompile(`^(common|organizations|consumers)$`)
	tenantIDPattern    = regexp.MustCompile(`^[0-9A-Za-z][0-9A-Za-z.-]*$`)
)

// isSameIssuer ignores a trailing slash, which servers often use inconsistently in their metadata.
func isSameIssuer(a, b string) bool { return strings.TrimSuffix(a, "/") == strings.TrimSuffix(b, "/") }

// matchesTenantTemplate reports whether issuer is template with tenantPlaceholder replaced by a segment that matches tenantPattern.
func matchesTenantTemplate(template, issuer string, tenantPattern *regexp.Regexp) bool {
	const firstPathIndex = 3 // after the scheme, an empty segment and the host
	templateSegments, segments := strings.Split(template, "/"), strings.Split(issuer, "/")
	index := slices.Index(templateSegments, tenantPlaceholder)
	if index < firstPathIndex || len(segments) != len(templateSegments) || !tenantPattern.MatchString(segments[index]) {
		return false
	}
	templateSegments[index] = segments[index]
	return slices.Equal(templateSegments, segments)
}

// checkIssuer rejects metadata that was fetched for expected and reports another issuer (RFC 8414, section 3.3).
// It accepts the tenant template of a multi-tenant endpoint, and s.ReportedIssuer.
func (s Settings) checkIssuer(expected, reported string) error {
	if isSameIssuer(reported, expected) || s.ReportedIssuer != "" && isSameIssuer(reported, s.ReportedIssuer) ||
		matchesTenantTemplate(strings.TrimSuffix(reported, "/"), strings.TrimSuffix(expected, "/"), multiTenantPattern) {
		return nil
	}
	return newUpstreamError(CodeDiscovery, "The metadata of %s names another issuer, %.200q. "+
		"If both belong to the provider, set config.oauth.issuer to the first and config.oauth.reportedIssuer to the second", expected, reported)
}

// acceptsResponseIssuer reports whether iss, the possibly empty parameter of an authorization response, identifies s (RFC 9207).
func (s Server) acceptsResponseIssuer(iss string) bool {
	return s.Issuer == "" || iss == s.Issuer || iss == "" && !s.SendsIssuer || matchesTenantTemplate(s.Issuer, iss, tenantIDPattern)
}
