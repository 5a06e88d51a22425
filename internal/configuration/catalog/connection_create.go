package catalog

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
)

// NewConnection is a request to create a connection. If ApplicationID is empty, an application is created too.
type NewConnection struct {
	ConnectionFields
	Transport       string   `json:"transport" validate:"required"`
	ApplicationID   ids.UUID `json:"applicationId"`
	ApplicationName string   `json:"applicationName" validate:"omitempty,name"`
	Key             string   `json:"-"` // set by a configuration file; otherwise derived from the application's key
}

// SetDefaults implements jsonapi.Defaulter.
func (n *NewConnection) SetDefaults() { n.Status, n.AuthKind = "draft", "none" }

// Create creates a connection with a default grant and a company-wide install.
func (s *Connections) Create(ctx context.Context, actor access.Actor, in NewConnection) (Connection, error) {
	kind, err := s.loader.getKind(in.Transport)
	if err != nil {
		return Connection{}, err
	}
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.created", func(tx pgx.Tx, entry *audit.Entry) (Connection, error) {
		app, err := findOrCreateApplication(ctx, tx, actor, kind, in)
		if err != nil {
			return Connection{}, err
		}
		in.ConnectionFields = in.Normalize()
		if err := s.sealURLCredentials(ctx, tx, actor, &in.ConnectionFields, nil); err != nil {
			return Connection{}, err
		}
		c, err := s.insertConnection(ctx, tx, actor, app, kind, in)
		*entry = audit.Entry{ID: c.ID, ApplicationID: app.ID, ConnectionID: c.ID, After: c.Normalize()}
		return c, err
	})
}

func (l *Loader) getKind(transport string) (connectors.Kind, error) {
	if transport == "mcp_remote" {
		transport = transportRemoteMCP
	}
	creatableKinds := maps.Clone(l.kinds)
	maps.DeleteFunc(creatableKinds, func(_ string, kind connectors.Kind) bool { return kind.BuiltInKey != "" })
	kind, ok := creatableKinds[transport]
	if !ok {
		return kind, apierror.InvalidField("transport", "must be one of "+strings.Join(slices.Sorted(maps.Keys(creatableKinds)), ", "))
	}
	return kind, nil
}

func findOrCreateApplication(ctx context.Context, tx pgx.Tx, actor access.Actor, kind connectors.Kind, in NewConnection) (Application, error) {
	if in.ApplicationID == "" {
		if in.Key != "" {
			if err := requireUnusedKey(ctx, tx, actor.CompanyID, in.Key); err != nil {
				return Application{}, err
			}
		}
		return insertApplication(ctx, tx, actor, ApplicationFields{Name: cmp.Or(in.ApplicationName, in.Name), ApplicationKey: in.Key, Type: kind.ApplicationType, Status: statusActive}, false)
	}
	app, err := findApplication(ctx, tx, actor.CompanyID, in.ApplicationID)
	switch {
	case err != nil:
		return app, err
	case app.BuiltIn:
		return app, errBuiltIn
	case app.Status == statusArchived:
		return app, apierror.Conflict("application_archived", "The application is archived; set its status to active first")
	case app.Type != kind.ApplicationType:
		return app, apierror.Unprocessable("A %s connection needs an application of type %s, not %s", kind.Transport, kind.ApplicationType, app.Type)
	}
	return app, nil
}

func (s *Connections) insertConnection(ctx context.Context, tx pgx.Tx, actor access.Actor, app Application, kind connectors.Kind, in NewConnection) (Connection, error) {
	c := Connection{ID: ids.New(), Transport: kind.Transport, ConnectionFields: in.Normalize()}
	if err := checkDataFlowChange(actor, ConnectionFields{}, c.ConnectionFields); err != nil {
		return c, err
	}
	templates, err := loadTemplates(ctx, tx, actor.CompanyID)
	if err != nil {
		return c, err
	}
	upstream, err := s.loader.validateConnection(c, templates)
	if err != nil {
		return c, err
	}
	key, err := chooseConnectionKey(ctx, tx, app, in.Key)
	if err != nil {
		return c, err
	}
	c, err = db.QueryOne[Connection](ctx, tx, "Connection", `
		INSERT INTO connections (id, company_id, application_id, key, name, transport, status, enabled, auth_kind, credential_policy,
			config, credential_refs, credential_secret_refs, created_by_user_id, data_flow)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15) RETURNING `+connectionColumns,
		c.ID, actor.CompanyID, app.ID, key, c.Name, c.Transport, c.Status, c.Enabled, c.AuthKind, c.CredentialPolicy,
		c.Config, c.CredentialRefs, c.CredentialSecretRefs, actor.UserID, string(c.DataFlow))
	if err != nil {
		return c, err
	}
	if err := EnsureDefaultGrant(ctx, tx, actor, c); err != nil {
		return c, err
	}
	batch := &pgx.Batch{}
	queueInstall(batch, actor, c.ID, InstallTarget{TargetType: targetCompany, TargetID: actor.CompanyID})
	if err := db.SendBatch(ctx, tx, batch); err != nil {
		return c, err
	}
	return s.syncer.syncStaticTools(ctx, tx, c, upstream)
}

// chooseConnectionKey returns the requested key if set. Otherwise the first connection gets app's key, and later ones a numbered variant.
func chooseConnectionKey(ctx context.Context, q db.Querier, app Application, requestedKey string) (string, error) {
	if requestedKey == app.ApplicationKey {
		return requestedKey, nil
	} else if requestedKey != "" {
		return requestedKey, requireUnusedKey(ctx, q, app.CompanyID, requestedKey)
	}
	count, err := countConnections(ctx, q, app)
	if err != nil || count == 0 {
		return app.ApplicationKey, err
	}
	return findUnusedKey(ctx, q, app.CompanyID, app.ApplicationKey)
}

// SeedBuiltInApplications installs the built-in applications in a new company.
func (s *Connections) SeedBuiltInApplications(ctx context.Context, tx pgx.Tx, companyID ids.UUID) error {
	actor := access.NewSystemActor(companyID)
	for _, transport := range slices.Sorted(maps.Keys(s.loader.kinds)) {
		kind := s.loader.kinds[transport]
		if kind.BuiltInKey == "" {
			continue
		}
		name := strings.ToUpper(kind.BuiltInKey[:1]) + kind.BuiltInKey[1:]
		app, err := insertApplication(ctx, tx, actor, ApplicationFields{Name: name, ApplicationKey: kind.BuiltInKey, Type: kind.ApplicationType, Status: statusActive}, true)
		if err != nil {
			return err
		}
		if _, err := s.insertConnection(ctx, tx, actor, app, kind, NewConnection{ConnectionFields: ConnectionFields{Name: name, Status: statusActive, Enabled: true, AuthKind: "none"}}); err != nil {
			return err
		}
	}
	return nil
}
