package route

import (
	"context"
	"fmt"
	"net/http"
	"reflect"
	"runtime"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/platform/jsonapi"
)

// Table maps a service method to the route that exposes it, so that the console can enforce the same access rule.
type Table map[string]Route

// NewTable indexes the routes by Operation.
func NewTable(routes []Route) Table {
	table := Table{}
	for _, route := range routes {
		if route.Operation != "" {
			table[route.Operation] = route
		}
	}
	return table
}

// GetOperationName returns the qualified Go name of a method value or method expression. It is used only as a Table key within one process.
func GetOperationName(method any) string {
	return strings.TrimSuffix(runtime.FuncForPC(reflect.ValueOf(method).Pointer()).Name(), "-fm")
}

// CheckPermission applies the access rule of operation's route to actor. It returns an error for an operation without a route.
func (t Table) CheckPermission(actor access.Actor, operation string) error {
	route, found := t[operation]
	if !found {
		return fmt.Errorf("no route exposes %s", operation)
	}
	return route.checkPermission(actor)
}

// Call invokes handle after the permission check and input validation that its route would apply.
func Call[In, Out any](ctx context.Context, t Table, actor access.Actor, handle Handler[In, Out], in In) (out Out, err error) {
	if err := t.CheckPermission(actor, GetOperationName(handle)); err != nil {
		return out, err
	}
	if err := jsonapi.Validate(&in); err != nil {
		return out, err
	}
	return handle(ctx, actor, in)
}

func (r Route) checkPermission(actor access.Actor) error {
	if r.Method == http.MethodGet {
		return r.Rule.Check(actor)
	}
	return r.Rule.CheckWrite(actor)
}
