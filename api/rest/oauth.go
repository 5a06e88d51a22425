package rest

import (
	"context"
	"net/http"
	"strings"

	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/configuration/oauthclient/provider"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

func listOAuthRoutes(s *oauthclient.Service) []route.Route {
	const agentConnectionPath = "/api/agents/me/connections/{connectionId}"
	return []route.Route{
		route.Post("/api/tools/oauth/{connectionId}/start", access.MemberOrCaller, "Start the OAuth authorization of a connection", s.Start),
		route.Custom[provider.CallbackParams, oauthclient.CompletedAuthorization](http.MethodGet, oauthclient.CallbackPath, access.User, "Complete an OAuth authorization", http.StatusOK,
			func(r *route.Request, in provider.CallbackParams) error {
				completion, err := s.Complete(r.Context(), r.Actor, in)
				switch {
				case err != nil:
					return err
				case IsBrowser(r.Gin):
					r.Gin.Redirect(http.StatusSeeOther, completion.ReturnTo)
					return nil
				}
				return r.WriteJSON(http.StatusOK, completion)
			}).WithErrorWriter(writeCallbackError),
		route.Get(oauthclient.MetadataPath, access.Public, "Get Toolgate's OAuth client ID metadata document",
			func(context.Context, access.Actor, jsonapi.None) (provider.ClientMetadata, error) {
				return s.Provider.GetClientMetadata(), nil
			}),

		newRunScopedRoute(agentConnectionPath+"/start-authorization", "Get a link with which a user authorizes a connection", s.StartForAgent),
		newRunScopedRoute(agentConnectionPath+"/token", "Mint a short-lived token for a connection's upstream", s.Mint).WithErrorWriter(writeTokenError),
	}
}

// newRunScopedRoute returns a POST route that requires an agent with an active run.
func newRunScopedRoute[In, Out any](path, summary string, handle route.Handler[In, Out]) route.Route {
	return route.Custom[In, Out](http.MethodPost, path, access.Agent, summary, http.StatusOK, func(r *route.Request, in In) error {
		if err := oauthclient.RequireRun(r.Actor, r.Gin.GetHeader(route.RunHeader)); err != nil {
			return err
		}
		out, err := handle(r.Context(), r.Actor, in)
		if err != nil {
			return err
		}
		return r.WriteJSON(http.StatusOK, out)
	})
}

// IsBrowser reports whether the request accepts an HTML page.
func IsBrowser(c *gin.Context) bool { return strings.Contains(c.GetHeader("Accept"), "text/html") }

func writeCallbackError(c *gin.Context, apiErr *apierror.Error) {
	if IsBrowser(c) && apiErr.Kind == apierror.KindUnauthenticated {
		c.String(route.GetHTTPStatus(apiErr), "Sign in to Toolgate in another tab, then reload this page to finish connecting.\n")
	} else {
		route.WriteRESTError(c, apiErr)
	}
}

func writeTokenError(c *gin.Context, apiErr *apierror.Error) {
	if apiErr.Code != oauthclient.CodeUseEnvLease {
		route.WriteRESTError(c, apiErr)
		return
	}
	route.WriteError(c, apiErr, struct {
		Status string `json:"status"`
		route.ErrorBody
	}{apiErr.Code, route.NewErrorBody(apiErr)})
}
