package console

import (
	"toolgate/internal/configuration/authserver"
)

type signedInClientHandler struct{ server *authserver.Service }

func (h signedInClientHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/clients", h.showClients),
		newAction("/clients/{clientId}/revoke", h.server.RevokeSignedInClient, "Client signed out"),
	}
}

func (h signedInClientHandler) showClients(rc *requestContext) error {
	filter, err := bindRequest[authserver.SignedInClientFilter](rc)
	if err != nil {
		return err
	}
	filter.Paging = rc.getPaging()
	list, err := callService(rc, h.server.ListSignedInClients, filter)
	if err != nil {
		return err
	}
	return rc.renderPage("clients", "Signed-in clients", list)
}
