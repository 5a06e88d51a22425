package e2e

import (
	"net/http"
	"testing"
)

func TestUpgradedGatewayAcceptsEntraClaimOnlyAfterOAuthIsEnabledAgain(t *testing.T) {
	c := newCompany(t)
	provider, member := newSigningProvider(t), c.createUser("operator")
	g := c.createGateway(c.allowAllTools(), "")
	c.trustIssuer(g, provider)
	c.server.execSQL(t, `UPDATE gateways SET requires_email_verified = true WHERE id = $1`, g.id) // as the upgrade does
	entraClient := provider.newSignedInClient(g, member, `"email_verified": null, "xms_edov": true`)

	c.trustIssuer(g, provider)
	entraClient.requireRejected(http.StatusForbidden, "gateway_subject_unknown")
	c.patchGateway(g, `"authConfig": {"oauth": {"enabled": false}}`).requireOK()
	c.trustIssuer(g, provider)
	entraClient.listTools()
}
