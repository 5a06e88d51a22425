// Package oauth serves the authorization server's endpoints for clients. The console serves the authorization endpoint.
package oauth

import (
	"cmp"
	"net/http"
	"net/url"

	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/platform/apierror"
)

// Handler serves the metadata, registration, token and revocation endpoints.
type Handler struct{ Server *authserver.Service }

// ListRoutes returns the endpoints' routes.
func (h *Handler) ListRoutes() []route.Route {
	newRoute := func(method, path, summary string, serve func(*route.Request) error) route.Route {
		return route.Raw(method, path, access.Public, summary, serve).WithErrorWriter(writeError)
	}
	registration := newRoute(http.MethodPost, authserver.RegistrationPath, "Register an OAuth client", registerClient)
	registration.Status = http.StatusCreated
	return []route.Route{
		newRoute(http.MethodGet, authserver.MetadataPath, "Get the OAuth authorization server metadata", h.serveMetadata),
		registration,
		newRoute(http.MethodPost, authserver.TokenPath, "Exchange an authorization code or a refresh token for tokens", h.issueTokens),
		newRoute(http.MethodPost, authserver.RevocationPath, "Revoke a signed-in client with one of its tokens", h.revokeCredential),
	}
}

func (h *Handler) serveMetadata(r *route.Request) error {
	return r.WriteJSON(http.StatusOK, h.Server.GetMetadata())
}

func registerClient(r *route.Request) error {
	body, err := r.GetBody()
	if err != nil {
		return err
	}
	registration, err := authserver.RegisterClient(body)
	if err != nil {
		return err
	}
	return r.WriteJSON(http.StatusCreated, registration)
}

func (h *Handler) issueTokens(r *route.Request) error {
	form, err := parseForm(r.Gin.Request)
	if err != nil {
		return err
	}
	tokens, err := h.Server.IssueTokens(r.Context(), form)
	if err != nil {
		return err
	}
	return r.WriteJSON(http.StatusOK, tokens)
}

func (h *Handler) revokeCredential(r *route.Request) error {
	form, err := parseForm(r.Gin.Request)
	if err == nil {
		err = h.Server.RevokeCredential(r.Context(), form)
	}
	if err != nil {
		return err
	}
	return r.WriteJSON(http.StatusOK, struct{}{})
}

// parseForm returns the request's form. Some libraries send even a public client's ID as the user name of HTTP Basic authentication.
func parseForm(request *http.Request) (url.Values, error) {
	if err := request.ParseForm(); err != nil {
		return nil, cmp.Or(apierror.From(err), apierror.BadRequest("The form is malformed"))
	}
	if userName, _, hasBasicAuth := request.BasicAuth(); hasBasicAuth && !request.PostForm.Has("client_id") {
		clientID, _ := url.QueryUnescape(userName) // empty if malformed
		request.PostForm.Set("client_id", clientID)
	}
	return request.PostForm, nil
}

// writeError writes apiErr in the format of RFC 6749, section 5.2.
func writeError(c *gin.Context, apiErr *apierror.Error) {
	code := apiErr.Code
	switch {
	case apiErr.Kind == apierror.KindUnavailable:
		code = "temporarily_unavailable"
	case apiErr.Kind.IsServerError():
		code = "server_error"
	case !authserver.IsOAuthError(apiErr):
		code = "invalid_request"
	}
	route.WriteError(c, apiErr, struct {
		Error       string `json:"error"`
		Description string `json:"error_description"`
	}{code, apiErr.Message})
}
