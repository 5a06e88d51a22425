package signin

import (
	"errors"
	"regexp"

	"toolgate/internal/auth/issuer"
)

// Provider is an OpenID Connect issuer, with this instance's client credentials.
type Provider struct {
	Issuer, ClientID, ClientSecret string
	// EmailClaim is the claim that contains a user's email address. Only the default, issuer.StandardEmailClaim, must be marked as verified.
	EmailClaim string
	// GroupsClaim is the claim that lists a user's groups. If it is "none" or empty, no user is a member of a group by a claim.
	GroupsClaim string
}

// multiTenantIssuerPattern matches issuers whose accounts the operator does not control: Entra ID's multi-tenant endpoints,
// its tenant of personal accounts, and public providers.
var multiTenantIssuerPattern = regexp.MustCompile(`(?i)/(common|organizations|consumers|\{tenantid\}|9188040d-6c67-4c5b-b112-36a304b66dad)(/v2\.0)?/?$|` +
	`^https://(accounts\.google\.com|appleid\.apple\.com|login\.live\.com|gitlab\.com|slack\.com|login\.salesforce\.com)(/|$)`)

func (p Provider) hasCustomEmailClaim() bool {
	return p.EmailClaim != "" && p.EmailClaim != issuer.StandardEmailClaim
}

// Validate returns an error that names a flag with an invalid value.
func (p Provider) Validate() error {
	switch {
	case (p.Issuer == "") != (p.ClientID == ""):
		return errors.New("give both --oidc-issuer and --oidc-client-id, or neither")
	case p.hasCustomEmailClaim() && (p.Issuer == "" || multiTenantIssuerPattern.MatchString(p.Issuer)):
		return errors.New("--oidc-email-claim is trusted without verification, so --oidc-issuer must be a single-tenant issuer whose accounts your organization controls")
	}
	return nil
}
