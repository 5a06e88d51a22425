// Package mcp is the MCP entry point: one endpoint per named gateway, for revisions 2025-03-26 and later.
//
// Handler authenticates a POST and dispatches each JSON-RPC message through a method table (dispatch.go).
// Each capability has a handler type that adds its methods to that table: for example lifecycleHandler and toolsHandler.
//
// The official SDK validates each request against its revision and serves the lifecycle methods.
// All other responses are encoded here, because the SDK's types would round numbers and drop unknown fields.
package mcp

import (
	"encoding/json/jsontext"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"strings"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/configuration/authserver"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/egress"
)

// Handler serves the gateways' endpoints.
type Handler struct {
	Gateways    *gateway.Service
	AuthServer  *authserver.Service
	Snapshots   *snapshot.Cache
	Discovery   *discovery.Service
	Monitor     *discovery.Monitor
	LogLevels   *gateway.LogLevels
	Invocations *invocation.Submitter
	Version     string
	Log         *slog.Logger

	lifecycle   *lifecycleHandler
	elicitation *elicitationHandler
	streams     *streamsHandler
	methods     map[string]method
}

// Routes initializes h, and returns the routes of both endpoint paths.
func (h *Handler) Routes() (routes []route.Route) {
	h.initMethods()
	for _, path := range []string{gateway.EndpointPrefix + "{gatewayPublicId}", gateway.FormatPathByID("{gatewayId}")} {
		routes = append(routes,
			route.Raw(http.MethodPost, path, access.NewSelfAuthenticatedRule("gateway token"), "Send an MCP request to a gateway", h.serve),
			route.Raw(http.MethodGet, path, access.NewSelfAuthenticatedRule("gateway token"), "Open an event stream of a gateway's list changes", h.serveStream),
			route.Raw(http.MethodGet, gateway.MetadataPrefix+path, access.Public, "Get a gateway's OAuth protected resource metadata", h.serveResourceMetadata),
		)
	}
	return routes
}

func (h *Handler) serve(r *route.Request) error {
	if err := checkHostAndOrigin(r, h.Gateways.PublicURL); err != nil {
		return err
	}
	x := h.newExchange(r)
	authErr := h.authenticate(x, r.GetBearerToken())
	if errors.Is(authErr, route.ErrNoBearer) {
		return authErr
	} else if authErr != nil {
		r.AbandonBody()
	}
	x.encoder = resultEncoder{isModern: x.isModern(), usesErrorResults: x.getRevision() >= firstErrorResultRevision, serverVersion: h.Version, snapshot: x.snapshot, exchange: x}
	body, err := r.GetBody()
	switch {
	case authErr != nil:
		m, _ := parseMessage(body) // only the ID is used, if there is one
		x.writeReply(h.newErrorReply(x, m.ID, authErr))
	case err != nil:
		x.writeReply(h.newErrorReply(x, nil, err))
	case jsontext.Value(body).Kind() == '[':
		h.serveBatch(x, body)
	default:
		h.sendReply(x, h.handleMessage(x, body))
	}
	return nil
}

// sendReply writes response. If it contains a call's outcome, the ledger records whether the write succeeded.
func (h *Handler) sendReply(x *exchange, response reply) {
	if response.outcome == nil {
		x.writeReply(response)
		return
	}
	h.Invocations.WriteResults(x.Context(), []invocation.Outcome{*response.outcome}, func() bool { return x.writeReply(response) })
}

// checkHostAndOrigin rejects DNS rebinding, and cross-origin browser requests other than those of a client that signs in.
// A reverse proxy may forward the host of publicURL, or replace it with a loopback address.
func checkHostAndOrigin(request *route.Request, publicURL string) error {
	r := request.Gin.Request
	host := (&url.URL{Host: r.Host}).Hostname()
	localAddr, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if localAddr != nil && localAddr.IP.IsLoopback() && !egress.IsLoopbackName(host) && !strings.EqualFold(host, parseHostname(publicURL)) {
		return apierror.New(apierror.KindForbidden, "host_not_allowed", "The host %q does not match the public URL. Behind a proxy, set --public-url.", r.Host)
	}
	origin := r.Header.Get("Origin")
	if token := request.GetBearerToken(); origin == "" || token == "" || authserver.IsAccessToken(token) {
		return nil // a request without a token gets only the challenge
	}
	if !strings.EqualFold(origin, publicURL) && (!egress.IsLoopbackName(parseHostname(origin)) || !egress.IsLoopbackName(parseHostname(publicURL))) {
		return apierror.New(apierror.KindForbidden, "origin_not_allowed", "The origin %q is not allowed to use this gateway", origin)
	}
	return nil
}

func parseHostname(address string) string {
	parsed, err := url.Parse(address)
	if err != nil {
		return ""
	}
	return parsed.Hostname()
}
