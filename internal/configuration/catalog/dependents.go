package catalog

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/secrets"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Dependent is an object that refers to a connection or to one of its tools, or a secret that the connection uses.
type Dependent struct {
	Kind string   `json:"kind"` // gateway, policy, profile or secret
	ID   ids.UUID `json:"id"`
	Name string   `json:"name"`
}

// DependentList is a connection's dependents, in order of kind and name.
type DependentList struct {
	Dependents []Dependent `json:"dependents"`
}

// ListDependents returns the objects that archiving the connection affects. Gateways are listed only for holders of tools:admin.
func (s *Connections) ListDependents(ctx context.Context, actor access.Actor, in jsonapi.ByID) (list DependentList, err error) {
	c, err := FindConnection(ctx, s.pool, actor.CompanyID, in.ID)
	if err == nil {
		list.Dependents, err = findDependents(ctx, s.pool, actor, c)
	}
	return list, err
}

func findDependents(ctx context.Context, q db.Querier, actor access.Actor, c Connection) ([]Dependent, error) {
	return db.QueryAll[Dependent](ctx, q, `
		WITH tools AS (SELECT id, name, gateway_name FROM catalog_entries WHERE connection_id = $2),
		selector_values (value) AS (
			SELECT unnest(ARRAY[$2::text, $3::uuid::text]) UNION SELECT unnest(ARRAY[id::text, gateway_name, $4 || '.' || name]) FROM tools),
		dependent_profiles AS (
			SELECT id, name FROM profiles WHERE company_id = $1 AND status <> 'archived' AND (app_connection_id = $2 OR id IN (
				SELECT profile_id FROM profile_entries WHERE company_id = $1 AND
					coalesce(connection_id::text, application_id::text, catalog_entry_id::text, tool_name) IN (SELECT value FROM selector_values))))
		SELECT 'profile' AS kind, id, name FROM dependent_profiles
		UNION ALL SELECT 'gateway', id, name FROM gateways
		WHERE company_id = $1 AND $6 AND status <> 'archived' AND profile_id IN (SELECT id FROM dependent_profiles)
		UNION ALL SELECT 'policy', id, name FROM policies
		WHERE company_id = $1 AND EXISTS (SELECT FROM selector_values WHERE strpos(selectors::text, to_json(value)::text) > 0)
		UNION ALL SELECT 'secret', id, name FROM secrets WHERE company_id = $1 AND id = ANY ($5)
		ORDER BY kind, name`, c.CompanyID, c.ID, c.ApplicationID, c.Key, c.ListSecretIDs(), actor.HasPermission(access.ToolsAdmin))
}

// ListSecretIDs returns the secrets that the connection's own fields refer to.
func (c Connection) ListSecretIDs() (secretIDs []ids.UUID) {
	for _, ref := range c.listSecretRefs() {
		secretIDs = append(secretIDs, ref.ID)
	}
	return secretIDs
}

// ProfileRenamer renames the connection's app profile if it is named previousName, and returns the IDs of the renamed rows.
type ProfileRenamer func(ctx context.Context, tx pgx.Tx, c Connection, previousName string) ([]ids.UUID, error)

// renameGeneratedObjects renames the application, profile and secrets whose names are still those generated from previousName.
// An application or secret is skipped if its new name is taken.
func (s *Connections) renameGeneratedObjects(ctx context.Context, tx pgx.Tx, actor access.Actor, c Connection, previousName string) error {
	renamed, err := db.QueryAll[Dependent](ctx, tx, `
		UPDATE applications SET name = $5, updated_at = now() WHERE id = $3 AND name = $4
			AND NOT EXISTS (SELECT FROM connections WHERE application_id = $3 AND id <> $2 AND status <> 'archived')
			AND NOT EXISTS (SELECT FROM applications WHERE company_id = $1 AND name = $5 AND status <> 'archived')
		RETURNING 'tool_application' AS kind, id, name`, c.CompanyID, c.ID, c.ApplicationID, previousName, c.Name)
	if err != nil {
		return err
	}
	profileIDs, err := s.renameProfile(ctx, tx, c, previousName)
	if err != nil {
		return err
	}
	for _, id := range profileIDs {
		renamed = append(renamed, Dependent{"tool_profile", id, c.Name})
	}
	renamedSecrets, err := secrets.RenameGenerated(ctx, tx, c.CompanyID, c.ListSecretIDs(), previousName, c.Name)
	if err != nil {
		return err
	}
	for _, secret := range renamedSecrets {
		renamed = append(renamed, Dependent{"secret", secret.ID, secret.Name})
	}
	batch := &pgx.Batch{}
	for _, object := range renamed {
		audit.QueueEvent(batch, actor, audit.Event{
			Action: object.Kind + ".updated", ReasonCode: "connection_renamed", EntityType: object.Kind, EntityID: string(object.ID), ConnectionID: c.ID, Details: object,
		})
	}
	return db.SendBatch(ctx, tx, batch)
}
