package console

import (
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

type secretHandler struct {
	secrets     *secrets.Service
	connections *catalog.Connections
}

func (h secretHandler) listEndpoints() []endpoint {
	return []endpoint{
		newPage("/secrets", h.showSecrets),
		newAction("/secrets", h.secrets.Create, "Secret stored"),
		newAction("/secrets/{secretId}/rotate", h.secrets.Rotate, "Secret rotated"),
		newAction("/secrets/{secretId}/delete", h.secrets.Delete, "Secret erased"),
	}
}

type secretsPage struct {
	rowPage[secrets.Secret]
	ConnectionIDs map[ids.UUID][]ids.UUID // by secret: the connections that refer to it, including archived ones
}

func (h secretHandler) showSecrets(rc *requestContext) error {
	stored, err := callService(rc, h.secrets.List, jsonapi.Paging{})
	if err != nil {
		return err
	}
	list, err := callService(rc, h.connections.List, jsonapi.Paging{})
	if err != nil {
		return err
	}
	page := secretsPage{paginate(rc, stored, func(s secrets.Secret) ids.UUID { return s.ID }), map[ids.UUID][]ids.UUID{}}
	for _, connection := range list.Connections {
		for _, secretID := range connection.ListSecretIDs() {
			page.ConnectionIDs[secretID] = append(page.ConnectionIDs[secretID], connection.ID)
		}
	}
	return rc.renderPage("secrets", "Secrets", page)
}
