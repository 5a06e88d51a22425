package apiclient

import (
	"context"
	"net/url"

	"toolgate/internal/configuration/authserver"
	"toolgate/internal/platform/ids"
)

// SignedInClients are the active clients that the user may revoke.
var SignedInClients = Resource[authserver.SignedInClient]{
	Kind: "client",
	List: func(ctx context.Context, c Company) ([]authserver.SignedInClient, error) {
		return c.ListSignedInClients(ctx, url.Values{})
	},
	Identify: func(c authserver.SignedInClient) (ids.UUID, string) { return c.ID, c.Name },
}

// ListSignedInClients returns all pages of the clients that match filter. It sets the cursor in filter.
func (c Company) ListSignedInClients(ctx context.Context, filter url.Values) (clients []authserver.SignedInClient, err error) {
	for {
		page, err := c.Client.Get[authserver.SignedInClientList](ctx, c.BuildPath("/tools/signed-in-clients?"+filter.Encode()))
		if clients = append(clients, page.Clients...); err != nil || page.NextCursor == "" {
			return clients, err
		}
		filter.Set("cursor", string(page.NextCursor))
	}
}
