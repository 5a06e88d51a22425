package mcp

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/issuer"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
)

// getGatewayParam returns the path parameter, which is the gateway's ID or public ID.
func getGatewayParam(r *route.Request) string { return r.Gin.Params[0].Value }

// authenticate sets the actor, snapshot and gateway of x. If it rejects token, it audits the rejection of a known gateway token,
// and sets the WWW-Authenticate challenge of a gateway that uses OAuth.
func (h *Handler) authenticate(x *exchange, token string) error {
	err := h.authorizeToken(x, token)
	apiErr := apierror.From(err)
	if apiErr == nil || apiErr.Kind != apierror.KindUnauthenticated && apiErr.Kind != apierror.KindForbidden {
		return err
	}
	if x.Actor.GatewayID != "" {
		err = cmp.Or(h.Gateways.RecordRejection(x.Context(), x.Actor, apiErr.Code), err)
	}
	resource, lookupErr := h.Gateways.FindResource(x.Context(), getGatewayParam(x.Request))
	if lookupErr == nil && resource != nil {
		x.Gin.Header("WWW-Authenticate", resource.BuildChallenge(h.getOrigin(x.Request, resource)+gateway.MetadataPrefix+x.Gin.Request.URL.Path, apiErr, token != ""))
	}
	return cmp.Or(lookupErr, err)
}

func (h *Handler) authorizeToken(x *exchange, token string) (err error) {
	switch {
	case token == "":
		return route.ErrNoBearer
	case authserver.IsAccessToken(token):
		err = authenticateAccessToken(x, func(ctx context.Context) (access.Actor, error) { return h.AuthServer.Authenticate(ctx, token) })
	case issuer.IsJWT(token):
		err = authenticateAccessToken(x, func(ctx context.Context) (access.Actor, error) {
			return h.Gateways.SignIn(ctx, getGatewayParam(x.Request), token)
		})
	default:
		err = x.Authenticate(token, access.GatewayToken)
	}
	if err != nil {
		return err
	}
	return x.loadGateway(x.Context(), h.Snapshots)
}

// loadGateway sets the snapshot and gateway of x, at the config version of x.Actor or later. It returns an error unless the gateway accepts the token.
func (x *exchange) loadGateway(ctx context.Context, snapshots *snapshot.Cache) (err error) {
	if x.snapshot, err = snapshots.Get(ctx, x.Actor); err != nil {
		return err
	}
	g := x.snapshot.Gateways[x.Actor.GatewayID]
	if g == nil || getGatewayParam(x.Request) != g.PublicID && !strings.EqualFold(getGatewayParam(x.Request), string(g.ID)) {
		return gateway.ErrWrongGateway
	}
	if err := g.CheckToken(x.Actor.TokenID, x.Actor.UserID); err != nil {
		return err
	}
	x.gateway, x.Actor, x.encoder.snapshot = g, g.ApplyContext(x.Actor), x.snapshot
	return nil
}

func authenticateAccessToken(x *exchange, identify func(context.Context) (access.Actor, error)) error {
	var cause error
	err := x.AuthenticateWith(func(ctx context.Context) (actor access.Actor, _ error) {
		actor, cause = identify(ctx)
		return actor, cause
	})
	if errors.Is(cause, issuer.ErrExpired) || errors.Is(cause, issuer.ErrScope) || errors.Is(cause, authserver.ErrExpired) {
		return cause // not throttled, because a client obtains a new token only after it receives the challenge
	}
	return err
}

// getAccessTokenExpiry returns the expiry time of an authenticated OAuth access token, or the zero time for any other token.
func getAccessTokenExpiry(token string) time.Time {
	switch {
	case authserver.IsAccessToken(token):
		return authserver.GetExpiry(token)
	case issuer.IsJWT(token):
		return issuer.GetExpiry(token)
	}
	return time.Time{}
}

// getOrigin returns the public URL, or the loopback alias of it that r was sent to. Clients require that the resource equals their URL.
func (h *Handler) getOrigin(r *route.Request, resource *gateway.Resource) string {
	if resource.OAuth.Enabled {
		return h.Gateways.PublicURL // the only origin that is accepted in the audience of an external issuer's token
	}
	scheme, _, _ := strings.Cut(h.Gateways.PublicURL, ":")
	if requested := (&url.URL{Scheme: scheme, Host: r.Gin.Request.Host}); egress.IsLoopbackName(requested.Hostname()) && gateway.IsOwnOrigin(h.Gateways.PublicURL, requested) {
		return requested.String()
	}
	return h.Gateways.PublicURL
}

// serveResourceMetadata serves a gateway's OAuth protected resource metadata (RFC 9728).
func (h *Handler) serveResourceMetadata(r *route.Request) error {
	resource, err := h.Gateways.FindResource(r.Context(), getGatewayParam(r))
	if err != nil {
		return err
	} else if resource == nil {
		return apierror.NotFound("Protected resource")
	}
	return r.WriteJSON(http.StatusOK, oauthex.ProtectedResourceMetadata{
		Resource:             h.getOrigin(r, resource) + strings.TrimPrefix(r.Gin.Request.URL.Path, gateway.MetadataPrefix),
		AuthorizationServers: []string{cmp.Or(resource.OAuth.Issuer, h.Gateways.PublicURL)}, ScopesSupported: resource.OAuth.Scopes, BearerMethodsSupported: []string{"header"},
	})
}
