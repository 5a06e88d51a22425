package rest

import (
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/configuration/authserver"
)

func listSignedInClientRoutes(s *authserver.Service) []route.Route {
	const path = toolsPath + "/signed-in-clients"
	return []route.Route{
		route.Get(path, access.MemberOrCaller, "List your signed-in clients, or all of them with tools:admin", s.ListSignedInClients),
		route.Post(path+"/{clientId}/revoke", access.MemberOrCaller, "Revoke one of your signed-in clients, or any with tools:admin", s.RevokeSignedInClient),
	}
}
