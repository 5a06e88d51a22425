// Package catalog stores applications, their connections, the grants that calls run as, and each connection's tools.
// Loader.Load compiles them into the Catalog that invocations use.
package catalog

import (
	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/sandbox"
	"toolgate/internal/platform/vault"
)

// Config holds the dependencies of the catalog's services.
type Config struct {
	Pool            db.Store
	Keys            *vault.Keys
	Kinds           connectors.Registry
	Tokens          TokenSource
	Limits          limits.Limits
	ListRemoteTools RemoteToolLister
	RenameProfile   ProfileRenamer
	// BuildSandboxPolicy returns the policy that a template's process would get on this host.
	BuildSandboxPolicy func(connectors.Template) sandbox.Policy
}

// Services groups the catalog's services. Each depends only on those declared before it.
type Services struct {
	Config Config // read-only; use WithTx to change Pool

	Loader       *Loader
	Credentials  *Credentials
	Templates    *Templates
	Applications *Applications
	Entries      *Entries
	Grants       *Grants
	Syncer       *Syncer
	Connections  *Connections
}

func New(config Config) Services {
	pool, keys := config.Pool, config.Keys
	s := Services{Config: config, Loader: &Loader{config.Kinds}, Credentials: &Credentials{pool, keys, config.Tokens}}
	s.Templates = &Templates{pool, config.BuildSandboxPolicy}
	s.Applications = &Applications{pool, s.Loader}
	s.Entries = &Entries{pool, s.Loader}
	s.Grants = &Grants{pool, s.Loader, config.Tokens}
	s.Syncer = &Syncer{pool, keys, s.Loader, s.Credentials, config.Limits.ToolsPerCompany, config.ListRemoteTools}
	s.Connections = &Connections{pool, keys, s.Loader, s.Grants, s.Syncer, config.RenameProfile}
	return s
}

// WithTx returns services whose queries run in tx.
func (s Services) WithTx(tx db.Store) Services {
	config := s.Config
	config.Pool = tx
	return New(config)
}

// Statuses of applications, connections, grants and entries.
const (
	statusActive      = "active"
	statusArchived    = "archived"
	statusRevoked     = "revoked"
	statusQuarantined = "quarantined"
	statusRemoved     = "removed"
)

var (
	errBuiltIn         = apierror.Conflict("built_in", "A built-in application can be disabled, but not otherwise changed")
	errArchived        = apierror.Conflict("connection_archived", "The connection is archived")
	errCannotConfigure = apierror.Forbidden("Missing permission: %s", access.ManageConnections)
)

// canConfigure reports whether actor is creatorID or has the permission to manage all connections.
func canConfigure(actor access.Actor, creatorID ids.UUID) bool {
	return actor.HasPermission(access.ManageConnections) || creatorID != "" && creatorID == actor.UserID && !actor.HasCallerRole()
}
