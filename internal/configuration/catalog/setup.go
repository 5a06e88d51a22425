package catalog

import (
	"context"
	"encoding/json/jsontext"
	"maps"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/redact"
)

// Setup is an unsaved connection with the plaintext values of its credentials.
type Setup struct {
	NewConnection

	secrets []unsavedSecret
	listing *toolListing
}

type unsavedSecret struct {
	id           ids.UUID
	label, value string
}

// AddSecret adds a secret to be stored by SaveSetup, and returns its ID.
func (s *Setup) AddSecret(label, value string) ids.UUID {
	s.secrets = append(s.secrets, unsavedSecret{ids.New(), label, value})
	return s.secrets[len(s.secrets)-1].id
}

// AddCredential adds a CredentialRef with a new secret, and sets AuthKind to api_key.
func (s *Setup) AddCredential(name string, location CredentialLocation, value string) {
	s.CredentialRefs = append(s.CredentialRefs, CredentialRef{Name: name, SecretID: s.AddSecret(location.Key, value), CredentialLocation: location})
	s.AuthKind = "api_key"
}

// ExtractURLCredentials moves the credentials in the URLs of the setup's config to its secrets.
func (s *Setup) ExtractURLCredentials() {
	config, credentials := splitConfigURLs(s.Config)
	s.Config = config
	for _, credential := range credentials {
		credential.ref.SecretID = s.AddSecret(credential.ref.Key, credential.value)
		s.CredentialRefs = append(s.CredentialRefs, credential.ref)
	}
}

// CanTestBeforeSave returns false for OAuth and stdio connections, whose tokens or process require a stored grant.
func (s *Setup) CanTestBeforeSave() bool {
	return s.AuthKind != authOAuth && s.Transport != transportLocalMCP
}

// newUnsavedAccount returns the default account that c will have once it is saved with the secrets in values.
func (s *Credentials) newUnsavedAccount(c Connection, stored map[secrets.Ref]secrets.Sealed, values []unsavedSecret) *ProviderAccount {
	sealed := map[secrets.Ref]secrets.Sealed{}
	maps.Copy(sealed, stored)
	for _, secret := range values {
		sealed[secrets.Ref{ID: secret.id}] = secrets.SealUnsaved(s.keys, secret.value)
	}
	return newAccount(c, nil, Grant{ID: ids.New(), GrantFields: GrantFields{Kind: kindOrganization}, Status: statusActive}, nil, sealed)
}

// BuildSetupCredential returns the credential that a request to the setup's upstream would carry.
func (s *Credentials) BuildSetupCredential(ctx context.Context, setup Setup) (connectors.Credential, error) {
	c := Connection{Transport: setup.Transport, ConnectionFields: setup.Normalize()}
	if err := validateCredentialRefs(c); err != nil {
		return connectors.Credential{}, err
	}
	credential, err := s.UnsealCredential(ctx, s.newUnsavedAccount(c, nil, setup.secrets))
	if err != nil {
		return credential, apierror.Unprocessable("%v", err)
	}
	return credential, nil
}

// TestSetup lists the upstream's tools and caches them in the setup for SaveSetup. It writes nothing to the database.
func (s *Syncer) TestSetup(ctx context.Context, actor access.Actor, setup *Setup) error {
	kind, err := s.loader.getKind(setup.Transport)
	if err != nil {
		return err
	}
	c := Connection{ID: ids.New(), CompanyID: actor.CompanyID, Transport: kind.Transport, ConnectionFields: setup.Normalize()}
	compiled := &CompiledConnection{accountIndex: accountIndex{defaultAccount: s.credentials.newUnsavedAccount(c, nil, setup.secrets)}}
	if compiled.Upstream, err = s.loader.validateConnection(c, nil); err != nil {
		return err
	}
	definitions, err := s.listTools(ctx, actor, probe{connection: c, compiled: compiled})
	if err != nil {
		return err
	}
	setup.listing = new(newToolPreview(kind, definitions).listing)
	return s.checkToolLimit(ctx, s.pool, c, setup.listing.countTools())
}

// SetupResult contains the objects that SaveSetup created.
type SetupResult struct {
	Application Application `json:"application"`
	Connection  Connection  `json:"connection"`
	Catalog     []Entry     `json:"catalog"`
}

// SaveSetup stores a setup's secrets, application and connection, and the tools that TestSetup listed, in one transaction.
func (s *Connections) SaveSetup(ctx context.Context, actor access.Actor, setup Setup) (SetupResult, error) {
	kind, err := s.loader.getKind(setup.Transport)
	if err != nil {
		return SetupResult{}, err
	}
	c, err := audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.created", func(tx pgx.Tx, entry *audit.Entry) (c Connection, err error) {
		if err := s.saveSecrets(ctx, tx, actor, setup.Name, setup.secrets); err != nil {
			return c, err
		}
		app, err := findOrCreateApplication(ctx, tx, actor, kind, setup.NewConnection)
		if err != nil {
			return c, err
		}
		if c, err = s.insertConnection(ctx, tx, actor, app, kind, setup.NewConnection); err != nil {
			return c, err
		}
		*entry = audit.Entry{ID: c.ID, ApplicationID: app.ID, ConnectionID: c.ID, After: c.Normalize()}
		if setup.listing == nil || kind.HasStaticTools {
			return c, nil
		}
		return c, s.syncer.writeBaseline(ctx, tx, c, *setup.listing)
	})
	if err != nil {
		return SetupResult{}, err
	}
	return s.GetSetupResult(ctx, actor, c.ID)
}

// GetSetupResult returns a connection with its application and tools.
func (s *Connections) GetSetupResult(ctx context.Context, actor access.Actor, connectionID ids.UUID) (saved SetupResult, err error) {
	if saved.Connection, err = FindConnection(ctx, s.pool, actor.CompanyID, connectionID); err != nil {
		return saved, err
	}
	if saved.Application, err = findApplication(ctx, s.pool, actor.CompanyID, saved.Connection.ApplicationID); err != nil {
		return saved, err
	}
	saved.Catalog, err = listCurrentEntries(ctx, s.pool, saved.Connection)
	return saved, err
}

func (s *Connections) saveSecrets(ctx context.Context, tx pgx.Tx, actor access.Actor, connectionName string, unsaved []unsavedSecret) error {
	for _, secret := range unsaved {
		in := secrets.NewSecret{Value: secrets.Value{Value: secret.value}}
		in.SetDefaults()
		in.Name = secrets.GenerateName(connectionName, secret.label, secret.id)
		if _, err := secrets.Add(ctx, tx, s.keys, actor, secret.id, in); err != nil {
			return err
		}
		if _, err := audit.RecordEvent(ctx, tx, actor, audit.Event{Action: "secret.created", EntityType: "secret", EntityID: string(secret.id), Details: in.Fields}); err != nil {
			return err
		}
	}
	return nil
}

// DiscardSetup deletes what SaveSetup created, after a setup that could not be tested beforehand has failed.
func (s *Connections) DiscardSetup(ctx context.Context, actor access.Actor, setup Setup, c Connection) error {
	_, err := audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.discarded", func(tx pgx.Tx, entry *audit.Entry) (Connection, error) {
		*entry = audit.Entry{ID: c.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, Before: c.Normalize()}
		batch := &pgx.Batch{}
		for _, table := range []string{"catalog_entries", "connection_installs", "connection_grants"} {
			batch.Queue(`DELETE FROM `+table+` WHERE connection_id = $1`, c.ID)
		}
		batch.Queue(`DELETE FROM connections WHERE id = $1`, c.ID)
		if setup.ApplicationID == "" {
			batch.Queue(`DELETE FROM applications WHERE id = $1`, c.ApplicationID)
		}
		for _, secret := range setup.secrets {
			secrets.QueueDelete(batch, secret.id)
		}
		return c, db.SendBatch(ctx, tx, batch)
	})
	return err
}

func (s *Syncer) writeBaseline(ctx context.Context, tx pgx.Tx, c Connection, listing toolListing) error {
	listing.startedAt = c.CreatedAt
	if _, err := s.applyListing(ctx, tx, c, listing); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, `UPDATE connections SET health_status = 'ok', health_checked_at = $2, last_health_at = $2 WHERE id = $1`, c.ID, listing.startedAt)
	return err
}

// Activate enables c, and activates its application if that is a draft. tx must belong to an audit.ChangeConfig.
func (s *Connections) Activate(ctx context.Context, tx pgx.Tx, c Connection) (Connection, error) {
	if _, err := tx.Exec(ctx, `UPDATE applications SET status = 'active', updated_at = now() WHERE id = $1 AND status = 'draft'`, c.ApplicationID); err != nil {
		return c, err
	}
	c.Status, c.Enabled = statusActive, true
	return saveConnection(ctx, tx, c)
}

// CheckAccessEditable rejects an archived or built-in connection, for which an app's profile cannot be saved.
func (s *Connections) CheckAccessEditable(c Connection) error {
	switch {
	case c.Status == statusArchived:
		return errArchived
	case s.loader.isBuiltIn(c):
		return errBuiltIn
	}
	return nil
}

// ToolPreview is the tool listing of a connection that may not be saved yet.
type ToolPreview struct{ listing toolListing }

// ErrSaveRequired is returned by PreviewTools for a stdio or OAuth connection, whose process or token requires a stored grant.
var ErrSaveRequired = apierror.Unprocessable("The tools of a stdio or OAuth connection can be listed only once it is saved")

// PreviewTools lists an upstream's tools using stored secrets. It writes an audit event, since it sends the secrets even if nothing is saved.
func (s *Syncer) PreviewTools(ctx context.Context, actor access.Actor, in NewConnection) (ToolPreview, error) {
	kind, err := s.loader.getKind(in.Transport)
	if err != nil || kind.HasStaticTools {
		return ToolPreview{}, err
	}
	templates, err := loadTemplates(ctx, s.pool, actor.CompanyID)
	if err != nil {
		return ToolPreview{}, err
	}
	in.ConnectionFields = in.Normalize()
	setup := Setup{NewConnection: in}
	setup.ExtractURLCredentials()
	c := Connection{ID: ids.New(), CompanyID: actor.CompanyID, Transport: kind.Transport, ConnectionFields: setup.ConnectionFields}
	compiled := &CompiledConnection{}
	if compiled.Upstream, err = s.loader.validateConnection(c, templates); err != nil {
		return ToolPreview{}, err
	}
	if runtime, ok := compiled.Upstream.(connectors.Runtime); ok && len(runtime.ListDeclaredTools()) > 0 {
		return newToolPreview(kind, runtime.ListDeclaredTools()), nil
	} else if ok || c.AuthKind == authOAuth {
		return ToolPreview{}, ErrSaveRequired
	}
	if err := secrets.RequireOwnership(ctx, s.pool, actor, in.listSecretRefs()); err != nil {
		return ToolPreview{}, err
	}
	sealed, err := secrets.LoadSealed(ctx, s.pool, actor.CompanyID, in.listSecretRefs())
	if err != nil {
		return ToolPreview{}, err
	}
	compiled.defaultAccount = s.credentials.newUnsavedAccount(c, sealed, setup.secrets)
	if _, err := audit.RecordEvent(ctx, s.pool, actor, audit.Event{
		Action: "tool_connection.surveyed", EntityType: "tool_connection", EntityID: in.Key, Details: redact.RedactJSON(jsonapi.MustMarshal(c.ConnectionFields)),
	}); err != nil {
		return ToolPreview{}, err
	}
	definitions, err := s.listTools(ctx, actor, probe{connection: c, compiled: compiled})
	return newToolPreview(kind, definitions), err
}

func newToolPreview(kind connectors.Kind, definitions []jsontext.Value) ToolPreview {
	listing := parseListing(kind, definitions, time.Time{}) // writeBaseline sets startedAt
	for _, tool := range listing.tools {
		tool.findSchemaProblem() // compile now, to avoid doing so under the company's lock
	}
	return ToolPreview{listing}
}

// SaveBaseline stores preview as the baseline of a connection that has none, and returns its tools.
func (s *Syncer) SaveBaseline(ctx context.Context, actor access.Actor, id ids.UUID, preview ToolPreview) ([]Entry, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.catalog_refreshed", func(tx pgx.Tx, record *audit.Entry) ([]Entry, error) {
		c, err := findConfigurableConnection(ctx, tx, actor, id)
		if err == nil {
			err = s.writeBaseline(ctx, tx, c, preview.listing)
		}
		if err != nil {
			return nil, err
		}
		*record = audit.Entry{ID: id, ApplicationID: c.ApplicationID, ConnectionID: id, After: refreshSummary{AddedCount: len(preview.listing.tools)}}
		return listCurrentEntries(ctx, tx, c)
	})
}
