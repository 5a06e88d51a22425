// Package api assembles the REST, MCP, session and console entry points into one HTTP handler.
package api

import (
	"encoding/json/jsontext"
	"io"
	"log/slog"
	"net/http"
	"runtime/debug"
	"slices"
	"strings"
	"sync"

	"github.com/gin-gonic/gin"

	"toolgate/api/console"
	"toolgate/api/hooks"
	"toolgate/api/mcp"
	"toolgate/api/oauth"
	"toolgate/api/openapi"
	"toolgate/api/rest"
	"toolgate/api/route"
	"toolgate/api/sessions"
	"toolgate/internal/access"
	"toolgate/internal/auth/signin"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/session"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/telemetry"
)

//go:generate go run ./reference ../docs/routes.md

// Server holds the dependencies of all entry points.
type Server struct {
	rest.Services
	Snapshots *snapshot.Cache
	Discovery *discovery.Service
	Monitor   *discovery.Monitor
	LogLevels *gateway.LogLevels
	Sessions  *session.Service
	SignIn    *signin.Service
	// TemporalConsole is Temporal's web console, or nil if this process does not embed Temporal.
	TemporalConsole http.Handler
	// Database rejects requests while PostgreSQL is unreachable.
	Database *limits.CircuitBreaker
	// HealthChecks are evaluated in order for each request to /api/health.
	HealthChecks []HealthCheck

	Limits  limits.Limits
	Version string
	Log     *slog.Logger
}

// ListRoutes returns every API route. The console's pages are not included.
func (s *Server) ListRoutes() []route.Route {
	var all []route.Route
	document := sync.OnceValue(func() jsontext.Value { return openapi.BuildDocument(all, s.Version) })
	all = slices.Concat(
		[]route.Route{
			s.newHealthRoute(),
			route.Raw(http.MethodGet, "/openapi.json", access.Public, "Describe this API in OpenAPI 3.1", func(r *route.Request) error {
				return r.WriteJSON(http.StatusOK, document())
			}),
		},
		(&hooks.Handler{Snapshots: s.Snapshots, Invocations: s.Invocations.Submitter, Deliveries: s.Deliveries, Discovery: s.Discovery}).ListRoutes(),
		(&sessions.Handler{Sessions: s.Sessions}).ListRoutes(),
		(&mcp.Handler{
			Gateways: s.Gateways, AuthServer: s.AuthServer, Snapshots: s.Snapshots, Discovery: s.Discovery, Monitor: s.Monitor, LogLevels: s.LogLevels,
			Invocations: s.Invocations.Submitter, Version: s.Version, Log: s.Log,
		}).Routes(),
		(&oauth.Handler{Server: s.AuthServer}).ListRoutes(),
		rest.ListRoutes(s.Services),
	)
	return all
}

// NewHandler serves the API and the console.
func (s *Server) NewHandler() http.Handler {
	routes := s.ListRoutes()
	renderer := &console.Renderer{API: route.NewTable(routes), SignIn: s.SignIn, Snapshots: s.Snapshots, Temporal: s.TemporalConsole, Log: s.Log}
	for i, r := range routes {
		if r.Path == oauthclient.CallbackPath {
			routes[i].WriteError = withErrorPage(renderer.WriteError, r.WriteError)
		}
	}
	return s.newEngine(append(routes, console.ListRoutes(renderer, s.Services)...), withErrorPage(renderer.WriteError, writeFallbackError))
}

type errorWriter = func(*gin.Context, *apierror.Error)

// withErrorPage returns a writer that calls writePage for a browser's navigation, and writeDefault for any other request.
func withErrorPage(writePage, writeDefault errorWriter) errorWriter {
	return func(c *gin.Context, apiErr *apierror.Error) {
		if c.Request.Method == http.MethodGet && rest.IsBrowser(c) && apiErr.Kind != apierror.KindUnauthenticated {
			writePage(c, apiErr)
		} else {
			writeDefault(c, apiErr)
		}
	}
}

// NewHealthHandler serves only the health check, as a worker process does.
func (s *Server) NewHealthHandler() http.Handler {
	return s.newEngine([]route.Route{s.newHealthRoute()}, writeFallbackError)
}

func (s *Server) newEngine(routes []route.Route, writeError errorWriter) http.Handler {
	gin.SetMode(gin.ReleaseMode)
	engine := gin.New()
	engine.HandleMethodNotAllowed = true
	engine.Use(instrumentRequest, gin.CustomRecoveryWithWriter(io.Discard, s.recoverPanic), func(c *gin.Context) {
		c.Header("X-Content-Type-Options", "nosniff")
		c.Header("Cache-Control", "no-store")
	}, oauth.AllowCrossOrigin)
	guard := &route.Guard{Authenticator: s.Authenticator, Database: s.Database, Limits: s.Limits, Log: s.Log}
	guard.Mount(engine, routes)
	engine.NoRoute(guard.NewHandler(newFallbackRoute(apierror.NotFound("Route"), writeError)))
	engine.NoMethod(guard.NewHandler(newFallbackRoute(route.ErrMethodNotAllowed, writeError)))
	return engine
}

func newFallbackRoute(apiErr error, writeError errorWriter) route.Route {
	return route.Raw("", "", access.Public, "", func(*route.Request) error { return apiErr }).WithErrorWriter(writeError)
}

// writeFallbackError writes apiErr in the error format of the entry point that the request path belongs to.
func writeFallbackError(c *gin.Context, apiErr *apierror.Error) {
	if strings.HasPrefix(c.Request.URL.Path, "/hooks/") {
		hooks.WriteError(c, apiErr)
	} else {
		route.WriteRESTError(c, apiErr)
	}
}

// instrumentRequest records metrics and a span under the route's pattern, because the actual path can contain a secret.
func instrumentRequest(c *gin.Context) {
	if c.FullPath() == "" {
		return
	}
	telemetry.ObserveInboundRequest(c.Request, c.FullPath(), func(request *http.Request) int {
		c.Request = request
		c.Next()
		return c.Writer.Status()
	})
}

// recoverPanic logs a panic and responds with 500. Gin's default recovery would log the request headers, which contain tokens.
func (s *Server) recoverPanic(c *gin.Context, cause any) {
	s.Log.Error("handler panicked", "route", c.FullPath(), "cause", cause, "stack", string(debug.Stack()))
	route.WriteRESTError(c, apierror.New(apierror.KindInternal, "internal_error", "Internal server error"))
}
