package catalog

import (
	"context"
	"encoding/json/jsontext"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Applications creates, updates, deletes and lists a company's applications.
type Applications struct {
	pool   db.Store
	loader *Loader
}

// ApplicationFields are the writable fields of an application.
type ApplicationFields struct {
	Name           string         `json:"name" validate:"name"`
	Type           string         `json:"type" validate:"required"`
	ApplicationKey string         `json:"applicationKey" validate:"omitempty,max=160,key"`
	Description    *string        `json:"description" validate:"omitnil,max=4000"`
	Status         string         `json:"status" validate:"oneof=draft active disabled archived"`
	PluginID       ids.UUID       `json:"pluginId"`
	OwnerAgentID   ids.UUID       `json:"ownerAgentId"`
	OwnerUserID    ids.UUID       `json:"ownerUserId"`
	Metadata       jsontext.Value `json:"metadata" validate:"object"`
}

// SetDefaults implements jsonapi.Defaulter.
func (f *ApplicationFields) SetDefaults() { f.Status = statusActive }

// Application is an external service or tool provider. It groups the connections to that service.
type Application struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	ApplicationFields
	BuiltIn         bool       `json:"builtIn"`
	CreatedByUserID ids.UUID   `json:"createdByUserId"`
	ArchivedAt      *time.Time `json:"archivedAt"`
	CreatedAt       time.Time  `json:"createdAt"`
	UpdatedAt       time.Time  `json:"updatedAt"`
}

var applicationColumns = db.ListColumns[Application]("applications")

type ApplicationList struct {
	Applications []Application `json:"applications"`
	jsonapi.Page
}

func (s *Applications) List(ctx context.Context, actor access.Actor, in jsonapi.Paging) (list ApplicationList, err error) {
	rows, err := db.QueryAll[Application](ctx, s.pool, `SELECT `+applicationColumns+` FROM applications WHERE company_id = $1 AND id > $2 ORDER BY id LIMIT $3`,
		actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	list.Applications, list.Page = jsonapi.Paginate(in, rows, func(a Application) ids.UUID { return a.ID })
	return list, err
}

func findApplication(ctx context.Context, q db.Querier, companyID, id ids.UUID) (Application, error) {
	return db.QueryOne[Application](ctx, q, "Application", `SELECT `+applicationColumns+` FROM applications WHERE company_id = $1 AND id = $2`, companyID, id)
}

// Create creates an application. An empty ApplicationKey is derived from Name.
func (s *Applications) Create(ctx context.Context, actor access.Actor, in ApplicationFields) (Application, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_application.created", func(tx pgx.Tx, entry *audit.Entry) (Application, error) {
		if err := s.validateApplication(ctx, tx, actor.CompanyID, ApplicationFields{}, in); err != nil {
			return Application{}, err
		}
		app, err := insertApplication(ctx, tx, actor, in, false)
		*entry = audit.Entry{ID: app.ID, ApplicationID: app.ID, After: app.ApplicationFields}
		return app, err
	})
}

func insertApplication(ctx context.Context, tx pgx.Tx, actor access.Actor, in ApplicationFields, builtIn bool) (app Application, err error) {
	if in.ApplicationKey == "" {
		if in.ApplicationKey, err = findUnusedKey(ctx, tx, actor.CompanyID, deriveKey(in.Name)); err != nil {
			return app, err
		}
	}
	app, err = db.QueryOne[Application](ctx, tx, "Application", `
		INSERT INTO applications (id, company_id, application_key, name, description, type, status, built_in, plugin_id,
			owner_agent_id, owner_user_id, metadata, created_by_user_id, archived_at)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, CASE WHEN $7 = 'archived' THEN now() END) RETURNING `+applicationColumns,
		ids.New(), actor.CompanyID, in.ApplicationKey, in.Name, in.Description, in.Type, in.Status, builtIn, in.PluginID,
		in.OwnerAgentID, in.OwnerUserID, jsonapi.CoalesceObject(in.Metadata), actor.UserID)
	return app, mapNameConflict(err)
}

// validateApplication validates the fields of updated that differ from previous.
func (s *Applications) validateApplication(ctx context.Context, q db.Querier, companyID ids.UUID, previous, updated ApplicationFields) error {
	if types := s.loader.listApplicationTypes(); updated.Type != previous.Type && !slices.Contains(types, updated.Type) {
		return apierror.InvalidField("type", "must be one of "+strings.Join(types, ", "))
	}
	if updated.ApplicationKey != previous.ApplicationKey {
		if err := requireUnusedKey(ctx, q, companyID, updated.ApplicationKey); err != nil {
			return err
		}
	}
	if updated.OwnerUserID != previous.OwnerUserID && updated.OwnerUserID != "" {
		if err := identity.RequireUsers(ctx, q, companyID, "ownerUserId", updated.OwnerUserID); err != nil {
			return err
		}
	}
	if updated.OwnerAgentID != "" {
		return requireAgent(ctx, q, companyID, "ownerAgentId", updated.OwnerAgentID)
	}
	return nil
}

// listApplicationTypes returns the connectors' application types, and those that scripts may register without a connection.
func (l *Loader) listApplicationTypes() []string {
	types := []string{"mcp_http", "mcp_stdio", "paperclip_plugin", "a2a", "chat"}
	for _, kind := range l.kinds {
		if kind.BuiltInKey == "" {
			types = append(types, kind.ApplicationType)
		}
	}
	slices.Sort(types)
	return slices.Compact(types)
}

func requireAgent(ctx context.Context, q db.Querier, companyID ids.UUID, field string, id ids.UUID) error {
	_, err := identity.FindAgent(ctx, q, companyID, id)
	if apierror.IsNotFound(err) {
		return apierror.Unprocessable("%s: %s is not an agent of this company", field, id)
	}
	return err
}

// Update applies a patch. ApplicationKey and Type are immutable once the application has a connection.
func (s *Applications) Update(ctx context.Context, actor access.Actor, in jsonapi.Patch[ApplicationFields]) (Application, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_application.updated", func(tx pgx.Tx, entry *audit.Entry) (Application, error) {
		current, err := findConfigurableApplication(ctx, tx, actor, in.ID)
		if err != nil {
			return current, err
		}
		next, err := in.Apply(current.ApplicationFields)
		if err != nil {
			return current, err
		}
		statusOnly := current.ApplicationFields
		statusOnly.Status = next.Status
		if current.BuiltIn && (next.Status == statusArchived || !reflect.DeepEqual(statusOnly, next)) {
			return current, errBuiltIn
		}
		if next.ApplicationKey != current.ApplicationKey || next.Type != current.Type {
			if err := requireNoConnections(ctx, tx, current, "change its key or type"); err != nil {
				return current, err
			}
		}
		if err := s.validateApplication(ctx, tx, actor.CompanyID, current.ApplicationFields, next); err != nil {
			return current, err
		}
		*entry = audit.Entry{ID: in.ID, ApplicationID: in.ID, Before: current.ApplicationFields, After: next}
		updated, err := db.QueryOne[Application](ctx, tx, "Application", `
			UPDATE applications SET application_key = $3, name = $4, description = $5, type = $6, status = $7, plugin_id = $8,
				owner_agent_id = $9, owner_user_id = $10, metadata = $11, updated_at = now(),
				archived_at = CASE WHEN $7 = 'archived' THEN coalesce(archived_at, now()) END
			WHERE company_id = $1 AND id = $2 RETURNING `+applicationColumns,
			actor.CompanyID, in.ID, next.ApplicationKey, next.Name, next.Description, next.Type, next.Status, next.PluginID,
			next.OwnerAgentID, next.OwnerUserID, jsonapi.CoalesceObject(next.Metadata))
		return updated, mapNameConflict(err)
	})
}

// Delete deletes an application that has no connections, archived ones included.
func (s *Applications) Delete(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Application, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_application.deleted", func(tx pgx.Tx, entry *audit.Entry) (Application, error) {
		app, err := findConfigurableApplication(ctx, tx, actor, in.ID)
		if err != nil {
			return app, err
		}
		if err := requireNoConnections(ctx, tx, app, "be deleted"); err != nil {
			return app, err
		}
		*entry = audit.Entry{ID: in.ID, ApplicationID: in.ID, Before: app.ApplicationFields}
		_, err = tx.Exec(ctx, `DELETE FROM applications WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
		return app, err
	})
}

func findConfigurableApplication(ctx context.Context, q db.Querier, actor access.Actor, id ids.UUID) (Application, error) {
	app, err := findApplication(ctx, q, actor.CompanyID, id)
	if err == nil && !canConfigure(actor, app.CreatedByUserID) {
		return app, errCannotConfigure
	}
	return app, err
}

func countConnections(ctx context.Context, q db.Querier, app Application) (int, error) {
	return db.QueryValue[int](ctx, q, `SELECT count(*) FROM connections WHERE company_id = $1 AND application_id = $2`, app.CompanyID, app.ID)
}

func requireNoConnections(ctx context.Context, q db.Querier, app Application, action string) error {
	count, err := countConnections(ctx, q, app)
	if err != nil || count == 0 {
		return err
	}
	return apierror.Conflict("application_has_connections", "An application that has connections cannot %s", action).WithDetails(struct {
		ConnectionCount int `json:"connectionCount"`
	}{count})
}

func mapNameConflict(err error) error {
	if db.IsConstraintViolation(err, "application_name_taken") {
		return apierror.NameConflict("An application with this name already exists")
	}
	return err
}
