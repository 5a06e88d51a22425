// Package route defines the route table and enforces authentication, permissions and request limits for each route.
// The HTTP server, the OpenAPI document and the permission test are all built from that table.
package route

import (
	"context"
	"net/http"
	"reflect"

	"github.com/gin-gonic/gin"

	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
)

// Route is one method on one path.
type Route struct {
	Method  string
	Path    string // with parameters in braces
	Summary string
	Rule    access.Rule
	// Operation names the service method behind the route, if it has one. See Table.
	Operation string
	Status    int          // the HTTP status of a successful response
	In, Out   reflect.Type // nil where the body is not JSON of a fixed shape

	// CompanyInRequest means that the caller names the company as companyId, in the body or the query.
	// Otherwise it is the path's companyId, or the company of the first object that the path names.
	CompanyInRequest bool
	// WriteError writes an error in this route's error format. The default is WriteRESTError.
	WriteError func(*gin.Context, *apierror.Error)

	serve func(*Request) error
}

// Handler is a service method that a route exposes. Package jsonapi documents the struct tags of In.
type Handler[In, Out any] = func(context.Context, access.Actor, In) (Out, error)

// StatusCoder is a response value that overrides its route's Status.
type StatusCoder interface{ StatusCode() int }

// Get exposes handle on GET.
func Get[In, Out any](path string, rule access.Rule, summary string, handle Handler[In, Out]) Route {
	return newTypedRoute(http.MethodGet, path, rule, summary, http.StatusOK, handle)
}

// Post exposes handle on POST.
func Post[In, Out any](path string, rule access.Rule, summary string, handle Handler[In, Out]) Route {
	return newTypedRoute(http.MethodPost, path, rule, summary, http.StatusOK, handle)
}

// Create exposes handle on POST, with status 201.
func Create[In, Out any](path string, rule access.Rule, summary string, handle Handler[In, Out]) Route {
	return newTypedRoute(http.MethodPost, path, rule, summary, http.StatusCreated, handle)
}

// Put exposes handle on PUT.
func Put[In, Out any](path string, rule access.Rule, summary string, handle Handler[In, Out]) Route {
	return newTypedRoute(http.MethodPut, path, rule, summary, http.StatusOK, handle)
}

// Patch exposes handle on PATCH.
func Patch[In, Out any](path string, rule access.Rule, summary string, handle Handler[In, Out]) Route {
	return newTypedRoute(http.MethodPatch, path, rule, summary, http.StatusOK, handle)
}

// Delete exposes handle on DELETE.
func Delete[In, Out any](path string, rule access.Rule, summary string, handle Handler[In, Out]) Route {
	return newTypedRoute(http.MethodDelete, path, rule, summary, http.StatusOK, handle)
}

// Custom returns a route with typed JSON whose handler needs the HTTP request or writes the response itself.
func Custom[In, Out any](method, path string, rule access.Rule, summary string, status int, serve func(*Request, In) error) Route {
	route := Raw(method, path, rule, summary, func(r *Request) error {
		in, err := Bind[In](r)
		if err != nil {
			return err
		}
		return serve(r, in)
	})
	route.Status, route.In, route.Out = status, reflect.TypeFor[In](), reflect.TypeFor[Out]()
	return route
}

// Raw returns a route whose handler reads the request and writes the response itself.
func Raw(method, path string, rule access.Rule, summary string, serve func(*Request) error) Route {
	return Route{Method: method, Path: path, Summary: summary, Rule: rule, Status: http.StatusOK, WriteError: WriteRESTError, serve: serve}
}

// WithCompanyInRequest returns the route with CompanyInRequest set.
func (r Route) WithCompanyInRequest() Route {
	r.CompanyInRequest = true
	return r
}

// WithPrecondition returns the route with a check, such as a feature flag, that runs before the request body is read.
func (r Route) WithPrecondition(precondition func(context.Context) error) Route {
	serve := r.serve
	r.serve = func(request *Request) error {
		if err := precondition(request.Context()); err != nil {
			return err
		}
		return serve(request)
	}
	return r
}

// WithErrorWriter returns the route with WriteError replaced.
func (r Route) WithErrorWriter(writeError func(*gin.Context, *apierror.Error)) Route {
	r.WriteError = writeError
	return r
}

// WithBodyTypes returns the route with the body types that the API document shows for it.
func WithBodyTypes[In, Out any](r Route) Route {
	r.In, r.Out = reflect.TypeFor[In](), reflect.TypeFor[Out]()
	return r
}

func newTypedRoute[In, Out any](method, path string, rule access.Rule, summary string, status int, handle Handler[In, Out]) Route {
	route := Custom[In, Out](method, path, rule, summary, status, func(r *Request, in In) error {
		out, err := handle(r.Context(), r.Actor, in)
		if err != nil {
			return err
		}
		if statusCoder, ok := any(out).(StatusCoder); ok {
			return r.WriteJSON(statusCoder.StatusCode(), out)
		}
		return r.WriteJSON(status, out)
	})
	route.Operation = GetOperationName(handle)
	return route
}
