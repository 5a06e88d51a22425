// Package console serves the web UI. Each group of pages has a handler type and a template file.
//
// Handlers read and write through the service methods of the REST API, and define no permissions of their own:
// callService and submitForm look the method up in the API's route table, and apply that route's access rule.
package console

import (
	"log/slog"
	"net/http"
	"slices"

	"toolgate/api/rest"
	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/auth/signin"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/apierror"
)

// Renderer has the dependencies that all pages share: company selection, permission checks, the layout and name lookups.
type Renderer struct {
	API       route.Table
	SignIn    *signin.Service
	Snapshots *snapshot.Cache
	Temporal  http.Handler // nil unless Temporal is embedded
	Log       *slog.Logger

	authenticator *identity.Authenticator
	companies     *identity.Companies
	approvals     *approval.Service
	choiceLoaders choiceLoaders
}

// ListRoutes completes r with the services in s, and returns all routes of the console.
func ListRoutes(r *Renderer, s rest.Services) []route.Route {
	r.authenticator, r.companies, r.approvals, r.choiceLoaders = s.Authenticator, s.Companies, s.Approvals, newChoiceLoaders(s)
	endpoints := slices.Concat(
		signInHandler{r.SignIn, s.Authenticator, r.Log}.listEndpoints(),
		approvalHandler{s.Approvals}.listEndpoints(),
		invocationHandler{s.Invocations.Store, s.Audit}.listEndpoints(),
		auditHandler{s.Audit}.listEndpoints(),
		overviewHandler{s.Audit, s.Alerts, s.Approvals, s.Notifier}.listEndpoints(),
		appHandler{s.Catalog, s.Alerts}.listEndpoints(),
		connectHandler{s.Apps, s.Catalog.Connections, s.Catalog.Templates}.listEndpoints(),
		accessHandler{s.Catalog, s.Apps}.listEndpoints(),
		identityHandler{s.Catalog, s.OAuth, s.Secrets, s.Audit}.listEndpoints(),
		gatewayHandler{s.Gateways}.listEndpoints(),
		signedInClientHandler{s.AuthServer}.listEndpoints(),
		consentHandler{s.AuthServer}.listEndpoints(),
		runtimeHandler{s.Runtimes, s.Catalog.Templates}.listEndpoints(),
		agentHandler{s.Agents, s.Profiles}.listEndpoints(),
		profileHandler{s.Profiles}.listEndpoints(),
		policyHandler{s.Rules, s.DryRun, s.Audit}.listEndpoints(),
		dataFlowHandler{s.DataFlow, s.Audit}.listEndpoints(),
		configurationHandler{s.Manifest}.listEndpoints(),
		memberHandler{s.Members}.listEndpoints(),
		groupHandler{s.Groups, s.Members}.listEndpoints(),
		secretHandler{s.Secrets, s.Catalog.Connections}.listEndpoints(),
		notificationHandler{s.Notifier}.listEndpoints(),
		walletHandler{s.Treasury}.listEndpoints(),
		settingsHandler{s.Companies, s.Authenticator}.listEndpoints(),
	)
	for _, method := range []string{http.MethodGet, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete} {
		endpoints = append(endpoints, endpoint{method, "/temporal/{path...}", access.InstanceAdmin, r.serveTemporal})
	}
	routes := []route.Route{route.Raw(http.MethodGet, "/assets/{name}", access.Public, "", serveAsset)}
	for _, e := range endpoints {
		routes = append(routes, r.newRoute(e))
	}
	return routes
}

// newRoute returns a route for e that renders errors as pages, including those of authentication and of e.rule.
func (r *Renderer) newRoute(e endpoint) route.Route {
	return route.Raw(e.method, e.path, e.rule, "", func(request *route.Request) error {
		rc := &requestContext{Request: request, renderer: r, choicesByKind: map[string][]choice{}}
		if err := e.serve(rc); err != nil {
			rc.writeError(route.ToAPIError(r.Log, e.path, err))
		}
		return nil
	}).WithErrorWriter(r.WriteError)
}

func (r *Renderer) serveTemporal(rc *requestContext) error {
	if r.Temporal == nil {
		return apierror.New(apierror.KindNotFound, "not_embedded", "This instance uses an external Temporal server, which has its own console")
	}
	r.Temporal.ServeHTTP(rc.Gin.Writer, rc.Gin.Request)
	return nil
}

type serveFunc func(*requestContext) error

// endpoint is a console route. Renderer.newRoute converts it to a route.Route.
type endpoint struct {
	method, path string
	rule         access.Rule
	serve        serveFunc
}

// newPage returns a GET endpoint for the members of a company.
func newPage(path string, serve serveFunc) endpoint {
	return endpoint{http.MethodGet, path, access.User, requireCompany(serve)}
}

// newPost returns a POST endpoint for the members of a company.
func newPost(path string, serve serveFunc) endpoint {
	return endpoint{http.MethodPost, path, access.User, requireCompany(serve)}
}

func requireCompany(serve serveFunc) serveFunc {
	return func(rc *requestContext) error {
		if err := rc.selectCompany(); err != nil {
			return err
		}
		return rc.serveForRole(serve)
	}
}

// newAction returns an endpoint that submits a form to handle, and then reloads the referring page with notice.
func newAction[In, Out any](path string, handle route.Handler[In, Out], notice string, edits ...formEdit) endpoint {
	return newRedirectAction(path, handle, "", notice, edits...)
}

// newRedirectAction is newAction with a redirect to targetURL instead of a reload.
func newRedirectAction[In, Out any](path string, handle route.Handler[In, Out], targetURL, notice string, edits ...formEdit) endpoint {
	return newActionFunc(path, handle, func(rc *requestContext, _ Out) error { return rc.redirect(targetURL, notice) }, edits...)
}

// newActionFunc returns an endpoint that submits a form to handle, and then calls onSuccess to write the response.
func newActionFunc[In, Out any](path string, handle route.Handler[In, Out], onSuccess func(*requestContext, Out) error, edits ...formEdit) endpoint {
	return newPost(path, func(rc *requestContext) error {
		out, err := submitForm(rc, handle, edits...)
		if err != nil {
			return err
		}
		return onSuccess(rc, out)
	})
}
