package route

import (
	"encoding/json/jsontext"
	"log/slog"
	"strings"

	"github.com/gin-gonic/gin"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
)

var ginPathReplacer = strings.NewReplacer("{path...}", "*path", "{", ":", "}", "")

// Guard authenticates each request, resolves its company, and enforces its route's access rule.
type Guard struct {
	Authenticator *identity.Authenticator
	Database      *limits.CircuitBreaker
	Limits        limits.Limits
	Log           *slog.Logger

	authFailures                         *failureThrottle
	authLimiter                          *shardedLimiter
	requestQuota, streamQuota, byteQuota limits.Quota
}

// Mount serves the routes on engine.
func (g *Guard) Mount(engine *gin.Engine, routes []Route) {
	g.authFailures, g.authLimiter = newFailureThrottle(), newShardedLimiter(g.Limits.CallsPerCaller)
	for _, route := range routes {
		engine.Handle(route.Method, ginPathReplacer.Replace(route.Path), g.NewHandler(route))
	}
}

// NewHandler returns the Gin handler for route.
func (g *Guard) NewHandler(route Route) gin.HandlerFunc {
	return func(c *gin.Context) {
		request := &Request{Gin: c, guard: g, isCompanyScoped: !route.Rule.Instance}
		request.installMeters()
		g.serveRequest(request, route)
		request.drainBody()
	}
}

func (g *Guard) serveRequest(r *Request, route Route) {
	defer r.releaseQuotas()
	err := g.authorizeRequest(r, route)
	if err == nil {
		err = route.serve(r)
	}
	if err != nil {
		if apiErr := ToAPIError(g.Log, route.Path, err); !r.Gin.Writer.Written() {
			route.WriteError(r.Gin, apiErr)
		}
	}
}

func (g *Guard) authorizeRequest(r *Request, route Route) error {
	if route.Rule.Anonymous {
		return nil
	}
	if err := r.authenticateAPI(); err != nil {
		return err
	}
	if !route.Rule.Instance {
		if err := g.scopeToCompany(r, route); err != nil {
			return err
		}
	}
	return route.checkPermission(r.Actor)
}

// ErrNoCompany is returned when a route with CompanyInRequest gets no companyId.
var ErrNoCompany = apierror.BadRequest("companyId is required")

func (g *Guard) scopeToCompany(r *Request, route Route) error {
	companyID, notFoundErr, err := g.resolveCompany(r, route)
	if err != nil {
		return err
	}
	var isMember bool
	r.Actor, isMember, err = g.Authenticator.ResolveMembership(r.Context(), r.Actor, companyID)
	switch {
	case err != nil || isMember:
		return err
	case notFoundErr != nil:
		return notFoundErr // does not reveal that the object exists in another company
	case r.Actor.IsUser():
		return access.ErrNotMember
	default:
		return apierror.Forbidden("An agent cannot act in another company")
	}
}

// resolveCompany returns the request's company. If the path identifies it only through an object, notFoundErr is the error for non-members.
func (g *Guard) resolveCompany(r *Request, route Route) (companyID ids.UUID, notFoundErr, err error) {
	if route.CompanyInRequest {
		companyID, err = parseRequestCompanyID(r)
		return companyID, nil, err
	}
	first := r.Gin.Params[0]
	if first.Key == "companyId" {
		if companyID, err = ids.Parse(first.Value); err != nil {
			return "", nil, apierror.NotFound("Company")
		}
		return companyID, nil, nil
	}
	kind := identity.ResourceKinds[first.Key]
	companyID, err = g.Authenticator.FindOwningCompany(r.Context(), kind, first.Value)
	return companyID, apierror.NotFound(kind.Name), err
}

func parseRequestCompanyID(r *Request) (ids.UUID, error) {
	body, err := r.GetBody()
	if err != nil {
		return "", err
	}
	request := struct {
		CompanyID string         `json:"companyId"`
		Others    jsontext.Value `json:",embed"`
	}{CompanyID: r.Gin.Query("companyId")}
	if err := jsonapi.Unmarshal(body, &request); err != nil {
		return "", err
	}
	if request.CompanyID == "" {
		if r.Actor.IsAgent() {
			return r.Actor.CompanyID, nil
		}
		return "", ErrNoCompany
	}
	companyID, err := ids.Parse(request.CompanyID)
	if err != nil {
		return "", apierror.InvalidField("companyId", err.Error())
	}
	return companyID, nil
}
