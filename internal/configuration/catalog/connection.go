package catalog

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/vault"
	"toolgate/internal/policy"
)

// Connections creates, updates and archives connections, and manages their installs.
type Connections struct {
	pool          db.Store
	keys          *vault.Keys
	loader        *Loader
	grants        *Grants
	syncer        *Syncer
	renameProfile ProfileRenamer
}

// Transports that the catalog handles specially.
const (
	transportRemoteMCP = "remote_http"
	transportLocalMCP  = "local_stdio"
	transportOpenAPI   = "openapi"
	transportHTTP      = "rest_api"
	transportBuiltIn   = "builtin"
)

// Values of CredentialPolicy, which determines the account that a call runs as.
const (
	policyShared  = "shared"
	policyPerUser = "per_user"
)

// ConnectionFields are the writable fields of a connection.
type ConnectionFields struct {
	Name                 string          `json:"name" validate:"name"`
	Status               string          `json:"status" validate:"oneof=draft active disabled archived"`
	Enabled              bool            `json:"enabled"`
	AuthKind             string          `json:"authKind" validate:"oneof=none api_key oauth"`
	CredentialPolicy     string          `json:"credentialPolicy" validate:"omitempty,oneof=shared per_user per_user_with_fallback"`
	Config               jsontext.Value  `json:"config" validate:"object"`
	TransportConfig      jsontext.Value  `json:"transportConfig,omitzero" validate:"object"` // alias of Config
	CredentialRefs       []CredentialRef `json:"credentialRefs" validate:"max=50,unique=Name,dive"`
	CredentialSecretRefs []SecretRef     `json:"credentialSecretRefs" validate:"max=200,unique=ConfigPath,dive"`
	// DataFlow is the mode of the built-in data-flow rule for calls to the connection. The default is require_approval.
	DataFlow policy.DataFlowMode `json:"dataFlow" validate:"omitempty,oneof=require_approval block shadow off"`
}

// Normalize returns the fields in stored form: TransportConfig merged into Config, and CredentialPolicy and DataFlow set.
func (f ConnectionFields) Normalize() ConnectionFields {
	if jsonapi.IsNull(f.Config) {
		f.Config = f.TransportConfig
	}
	f.Config, f.TransportConfig = jsonapi.CoalesceObject(f.Config), nil
	switch oauth, _ := f.parseOAuthSettings(); {
	case f.CredentialPolicy != "":
	case f.AuthKind == authOAuth && oauth.NeedsConsent():
		f.CredentialPolicy = policyPerUser
	default:
		f.CredentialPolicy = policyShared
	}
	f.DataFlow = cmp.Or(f.DataFlow, policy.DataFlowRequireApproval)
	// A nil slice would be stored as NULL.
	f.CredentialRefs = append([]CredentialRef{}, f.CredentialRefs...)
	f.CredentialSecretRefs = append([]SecretRef{}, f.CredentialSecretRefs...)
	return f
}

// Connection is a configured endpoint of an application, with its transport and credential references.
type Connection struct {
	ID            ids.UUID `json:"id"`
	CompanyID     ids.UUID `json:"companyId"`
	ApplicationID ids.UUID `json:"applicationId"`
	Key           string   `json:"key"`
	UID           string   `json:"uid"` // alias of Key
	Transport     string   `json:"transport"`
	ConnectionFields
	Sandbox              string        `json:"sandbox,omitzero"` // on or off, from the template; only for local_stdio
	HealthStatus         string        `json:"healthStatus"`
	HealthMessage        *string       `json:"healthMessage"`
	LastError            *string       `json:"lastError"` // alias of HealthMessage
	HealthCheckedAt      *time.Time    `json:"healthCheckedAt"`
	LastHealthAt         *time.Time    `json:"lastHealthAt"`
	LastCatalogRefreshAt *time.Time    `json:"lastCatalogRefreshAt"`
	SkippedTools         []SkippedTool `json:"skippedTools"`
	CreatedByUserID      ids.UUID      `json:"createdByUserId"`
	CreatedAt            time.Time     `json:"createdAt"`
	UpdatedAt            time.Time     `json:"updatedAt"`
}

var (
	storedConnectionColumns = db.ListColumns[Connection]("connections", "uid", "transport_config", "last_error", "sandbox")
	connectionColumns       = storedConnectionColumns + `, key AS uid, config AS transport_config, health_message AS last_error,
		coalesce((SELECT CASE t.sandbox WHEN '"off"' THEN 'off' ELSE 'on' END FROM stdio_templates t
			WHERE connections.transport = 'local_stdio' AND t.company_id = connections.company_id AND t.template_id = connections.config->>'templateId'), '') AS sandbox`
)

type ConnectionList struct {
	Connections []Connection `json:"connections"`
	jsonapi.Page
}

// List lists the company's connections, including archived ones.
func (s *Connections) List(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list ConnectionList, err error) {
	rows, err := db.QueryAll[Connection](ctx, s.pool, `
		SELECT `+connectionColumns+` FROM connections WHERE company_id = $1 AND id > $2 ORDER BY id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	list.Connections, list.Page = jsonapi.Paginate(in, rows, func(c Connection) ids.UUID { return c.ID })
	return list, err
}

type InstalledConnection struct {
	Connection
	Installs []Install `json:"installs"`
}

func (s *Connections) Get(ctx context.Context, actor access.Actor, in jsonapi.ByID) (found InstalledConnection, err error) {
	if found.Connection, err = FindConnection(ctx, s.pool, actor.CompanyID, in.ID); err == nil {
		found.Installs, err = listInstalls(ctx, s.pool, found.Connection)
	}
	return found, err
}

func FindConnection(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Connection, error) {
	return db.QueryOne[Connection](ctx, q, "Connection", `SELECT `+connectionColumns+` FROM connections WHERE company_id = $1 AND id = $2`, companyID, id)
}

func findConfigurableConnection(ctx context.Context, q db.Querier, actor access.Actor, id ids.UUID) (Connection, error) {
	c, err := FindConnection(ctx, q, actor.CompanyID, id)
	if err == nil && !canConfigure(actor, c.CreatedByUserID) {
		return c, errCannotConfigure
	}
	return c, err
}

// checkDataFlowChange requires an admin for a change of DataFlow, as for a change of a policy.
func checkDataFlowChange(actor access.Actor, current, next ConnectionFields) error {
	if current.Normalize().DataFlow != next.Normalize().DataFlow && !actor.IsAdmin() {
		return apierror.Forbidden("Only an admin can change a connection's dataFlow")
	}
	return nil
}

func (l *Loader) isBuiltIn(c Connection) bool { return l.kinds[c.Transport].BuiltInKey != "" }

// openUpstream returns the Upstream that the connector for c.Transport builds from c.Config.
func (l *Loader) openUpstream(c Connection, templates templatesByID) (connectors.Upstream, error) {
	kind, ok := l.kinds[c.Transport]
	if !ok {
		return nil, apierror.Unprocessable("This release has no connector for the transport %s", c.Transport)
	}
	connection := connectors.Connection{ID: c.ID, CompanyID: c.CompanyID, Config: c.Config, Templates: templates}
	for _, ref := range c.CredentialRefs {
		if ref.Placement == placementHeader {
			connection.CredentialHeaders = append(connection.CredentialHeaders, ref.Key)
		}
	}
	if c.AuthKind == authOAuth {
		connection.CredentialHeaders = append(connection.CredentialHeaders, bearerLocation.Key)
	}
	return kind.Open(connection)
}

func (l *Loader) stripDocument(c Connection) jsontext.Value {
	var config map[string]jsontext.Value
	key := l.kinds[c.Transport].DocumentKey
	if key == "" || jsonapi.Unmarshal(c.Config, &config) != nil {
		return c.Config
	}
	delete(config, key)
	return jsonapi.MustMarshal(config)
}

// validateConnection opens c's upstream. It rejects an invalid connection, and a secret in c.Config, which every member can read.
func (l *Loader) validateConnection(c Connection, templates templatesByID) (connectors.Upstream, error) {
	if _, fields := redact.Mask(l.stripDocument(c)); len(fields) > 0 {
		return nil, apierror.InvalidField("config."+fields[0], "looks like a secret; store it as one, and name it in credentialRefs")
	}
	if err := validateCredentialRefs(c); err != nil {
		return nil, err
	}
	upstream, err := l.openUpstream(c, templates)
	if err != nil {
		return nil, err
	}
	bindings, _ := bindCredentials(c, kindOrganization, nil) // validateCredentialRefs has checked the error
	if err := validateEnvKeys(upstream, bindings); err != nil {
		return nil, err
	}
	return upstream, validateOAuth(c, upstream)
}
