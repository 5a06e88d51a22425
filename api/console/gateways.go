package console

import (
	"strings"

	"toolgate/internal/configuration/gateway"
)

type gatewayHandler struct{ gateways *gateway.Service }

func (h gatewayHandler) listEndpoints() []endpoint {
	const itemPath = "/gateways/{gatewayId}"
	return []endpoint{
		newListPage("/gateways", "gateways", "Gateways", h.gateways.List),
		newActionFunc("/gateways", h.gateways.Create, func(rc *requestContext, out gateway.Detail) error {
			return rc.redirect("/gateways/"+string(out.ID), "Gateway created. Next, choose who can sign in, or create a token")
		}),
		newPage(itemPath, newResultRenderer("gateway", "Gateway", h.gateways.Get)),
		newAction(itemPath, h.gateways.Update, "Gateway saved"),
		newPost(itemPath+"/tokens", newResultRenderer("gateway-token", "Token created", h.gateways.CreateToken)),
		newAction(itemPath+"/tokens/{tokenId}/revoke", h.gateways.RevokeToken, "Token revoked"),
		newAction(itemPath+"/sign-in", h.gateways.Update, "Gateway saved", splitOAuthScopes),
		newPage("/my-gateways", newResultRenderer("my-gateways", "My gateways", h.gateways.ListMemberGateways)),
		newPost("/my-gateways/{gatewayId}/tokens", newResultRenderer("gateway-token", "Token created", h.gateways.CreatePersonalToken)),
		newAction("/my-gateways/{gatewayId}/tokens/{tokenId}/revoke", h.gateways.RevokePersonalToken, "Token revoked"),
	}
}

// splitOAuthScopes converts the space-separated _scopes control to a list.
func splitOAuthScopes(rc *requestContext, form formFields) error {
	if rc.hasFormValue("_scopes") {
		form.set([]string{"authConfig", "oauth", "scopes"}, strings.Fields(rc.getFormValue("_scopes")))
	}
	return nil
}
