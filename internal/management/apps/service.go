// Package apps implements guided setup. Connect creates a connection from a gallery entry or a URL, and Finish
// generates its profile, bindings and approval rules.
package apps

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/oauthclient"
	"toolgate/internal/management/testcall"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/egress"
)

// Service implements the gallery, connect, access, import and example routes.
type Service struct {
	Pool      *pgxpool.Pool
	Catalog   catalog.Services
	Egress    *egress.Client
	OAuth     *oauthclient.Service
	Agents    *identity.Agents
	TestCalls *testcall.Service
}

var errDisabled = apierror.New(apierror.KindNotFound, "apps_disabled", "Apps are disabled")

// RequireEnabled returns a not-found error if the instance setting enableApps is off.
func RequireEnabled(ctx context.Context, q db.Querier) error {
	enabled, err := db.QueryValue[bool](ctx, q, `SELECT enable_apps FROM instance_settings`)
	if err == nil && !enabled {
		return errDisabled
	}
	return err
}
