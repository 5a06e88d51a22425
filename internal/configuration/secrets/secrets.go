// Package secrets stores credential values as sealed versions. No API returns a stored value.
package secrets

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/vault"
)

// Service creates, rotates, updates and deletes secrets.
type Service struct {
	Pool db.Store
	Keys *vault.Keys
}

// WithTx returns a copy of s whose queries run in tx.
func (s *Service) WithTx(tx db.Store) *Service { return &Service{Pool: tx, Keys: s.Keys} }

// Fields are the writable metadata of a secret.
type Fields struct {
	Name        string  `json:"name" validate:"name"`
	Key         *string `json:"key" validate:"omitnil,max=160,key"`
	Description *string `json:"description" validate:"omitnil,max=4000"`
}

// Secret describes a secret without its value.
type Secret struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	Fields
	Provider        string    `json:"provider"`
	LatestVersion   int       `json:"latestVersion"`
	CreatedByUserID ids.UUID  `json:"createdByUserId"`
	CreatedAt       time.Time `json:"createdAt"`
	UpdatedAt       time.Time `json:"updatedAt"`
}

var secretColumns = db.ListColumns[Secret]("secrets")

// Value is the plaintext of a secret in a request.
type Value struct {
	Value string `json:"value" validate:"notblank,max=65536"`
}

// NewSecret is a request to create a secret.
type NewSecret struct {
	Fields
	Value
	Provider string `json:"provider" validate:"oneof=local_encrypted"`
}

// SetDefaults implements jsonapi.Defaulter.
func (n *NewSecret) SetDefaults() { n.Provider = "local_encrypted" }

// List lists the company's secrets. The cursor for the next page is the last secret's ID.
func (s *Service) List(ctx context.Context, actor access.Actor, in jsonapi.Paging) ([]Secret, error) {
	rows, err := db.QueryAll[Secret](ctx, s.Pool, `SELECT `+secretColumns+` FROM secrets WHERE company_id = $1 AND id > $2 ORDER BY id LIMIT $3`, actor.CompanyID, in.GetCursorArg(), in.GetLimitArg())
	rows, _ = jsonapi.Paginate(in, rows, func(secret Secret) ids.UUID { return secret.ID })
	return rows, err
}

// Create seals a value as the first version of a new secret.
func (s *Service) Create(ctx context.Context, actor access.Actor, in NewSecret) (Secret, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "secret.created", func(tx pgx.Tx, entry *audit.Entry) (Secret, error) {
		*entry = audit.Entry{ID: ids.New(), After: in.Fields}
		return Add(ctx, tx, s.Keys, actor, entry.ID, in)
	})
}

// Add stores a new secret. tx must belong to an audit.ChangeConfig.
func Add(ctx context.Context, tx pgx.Tx, keys *vault.Keys, actor access.Actor, id ids.UUID, in NewSecret) (Secret, error) {
	if _, err := tx.Exec(ctx, `
		INSERT INTO secrets (id, company_id, name, key, description, provider, latest_version, created_by_user_id)
		VALUES ($1, $2, $3, $4, $5, $6, 0, $7)`, id, actor.CompanyID, in.Name, in.Key, in.Description, in.Provider, actor.UserID); err != nil {
		return Secret{}, mapNameConflict(err)
	}
	return AddVersion(ctx, tx, keys, actor, id, in.Value.Value)
}

// Rotation is a request to add a version to a secret.
type Rotation struct {
	jsonapi.ByID
	Value
}

// Rotate adds a version. References to Latest use it from the next call on.
func (s *Service) Rotate(ctx context.Context, actor access.Actor, in Rotation) (Secret, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "secret.rotated", func(tx pgx.Tx, entry *audit.Entry) (Secret, error) {
		secret, err := AddVersion(ctx, tx, s.Keys, actor, in.ID, in.Value.Value)
		*entry = audit.Entry{ID: in.ID, After: secret}
		return secret, err
	})
}

// Update changes a secret's name, key or description.
func (s *Service) Update(ctx context.Context, actor access.Actor, in jsonapi.Patch[Fields]) (Secret, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "secret.updated", func(tx pgx.Tx, entry *audit.Entry) (Secret, error) {
		current, err := findOwnedSecret(ctx, tx, actor, in.ID)
		if err != nil {
			return current, err
		}
		next, err := in.Apply(current.Fields)
		if err != nil {
			return current, err
		}
		*entry = audit.Entry{ID: in.ID, Before: current.Fields, After: next}
		updated, err := db.QueryOne[Secret](ctx, tx, "Secret", `
			UPDATE secrets SET name = $3, key = $4, description = $5, updated_at = now()
			WHERE company_id = $1 AND id = $2 RETURNING `+secretColumns, actor.CompanyID, in.ID, next.Name, next.Key, next.Description)
		return updated, mapNameConflict(err)
	})
}

// Delete deletes a secret and all its versions, unless a connection, a grant, a gateway or a Slack app refers to it.
func (s *Service) Delete(ctx context.Context, actor access.Actor, in jsonapi.ByID) (Secret, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "secret.deleted", func(tx pgx.Tx, entry *audit.Entry) (Secret, error) {
		secret, err := findOwnedSecret(ctx, tx, actor, in.ID)
		if err != nil {
			return secret, err
		}
		connectionIDs, err := db.QueryValues[ids.UUID](ctx, tx, `
			SELECT c.id FROM connections c, jsonb_build_array(jsonb_build_object('secretId', $2::text)) AS ref
			WHERE c.company_id = $1 AND c.status <> 'archived' AND (
				$2 IN (lower(c.config->'oauth'->>'clientSecretId'), lower(c.config->'oauth'->>'keySecretId')) OR
				c.credential_refs::jsonb @> ref OR c.credential_secret_refs::jsonb @> ref OR EXISTS (
					SELECT FROM connection_grants g
					WHERE g.company_id = $1 AND g.connection_id = c.id AND g.status <> 'revoked' AND g.credential_secret_refs::jsonb @> ref))
			ORDER BY c.id`, actor.CompanyID, string(in.ID))
		if err != nil {
			return secret, err
		}
		if len(connectionIDs) > 0 {
			return secret, apierror.Conflict("secret_in_use", "The secret is in use by connection %s", connectionIDs[0]).WithDetails(struct {
				ConnectionIDs []ids.UUID `json:"connectionIds"`
			}{connectionIDs})
		}
		gatewayIDs, err := db.QueryValues[ids.UUID](ctx, tx, `
			SELECT id FROM gateways WHERE company_id = $1 AND status <> 'archived'
				AND EXISTS (SELECT FROM json_array_elements(header_policy->'staticHeaders') h WHERE h->>'valueRef' = $2)`, actor.CompanyID, string(in.ID))
		if err != nil {
			return secret, err
		}
		if len(gatewayIDs) > 0 {
			return secret, apierror.Conflict("secret_in_use", "The secret is in use by gateway %s", gatewayIDs[0])
		}
		*entry = audit.Entry{ID: in.ID, Before: secret.Fields}
		_, err = tx.Exec(ctx, `DELETE FROM secrets WHERE company_id = $1 AND id = $2`, actor.CompanyID, in.ID)
		if db.IsConstraintViolation(err, "bot_token_secret_exists") || db.IsConstraintViolation(err, "app_token_secret_exists") || db.IsConstraintViolation(err, "url_secret_exists") {
			err = apierror.Conflict("secret_in_use", "The secret is in use by a notification channel")
		}
		return secret, err
	})
}

func findOwnedSecret(ctx context.Context, q db.Querier, actor access.Actor, id ids.UUID) (Secret, error) {
	secret, err := db.QueryOne[Secret](ctx, q, "Secret", `SELECT `+secretColumns+` FROM secrets WHERE company_id = $1 AND id = $2`, actor.CompanyID, id)
	if err == nil && secret.CreatedByUserID != actor.UserID && !actor.IsAdmin() {
		return secret, ErrNotOwner
	}
	return secret, err
}

func mapNameConflict(err error) error {
	if db.IsConstraintViolation(err, "secret_name_taken") {
		return apierror.Conflict("secret_name_conflict", "A secret with this name already exists")
	}
	return err
}

// GenerateName returns the name of a secret that is created together with a connection.
// The suffix from id avoids a conflict with a secret of an archived connection of the same name.
func GenerateName(connectionName, label string, id ids.UUID) string {
	return fmt.Sprintf("%.80s %.60s %s", connectionName, label, id[len(id)-6:])
}

// RenameGenerated replaces the connection name in those of secretIDs that still have a name from GenerateName, and returns them.
// It skips a secret whose new name is taken.
func RenameGenerated(ctx context.Context, tx pgx.Tx, companyID ids.UUID, secretIDs []ids.UUID, previousName, newName string) ([]Secret, error) {
	return db.QueryAll[Secret](ctx, tx, `
		WITH new_names AS (
			SELECT id, left($4, 80) || substr(name, length(left($3, 80)) + 1) AS name FROM secrets
			WHERE company_id = $1 AND id = ANY ($2) AND starts_with(name, left($3, 80) || ' ') AND right(name, 7) = ' ' || right(id::text, 6))
		UPDATE secrets SET name = n.name, updated_at = now() FROM new_names n
		WHERE secrets.id = n.id AND NOT EXISTS (SELECT FROM secrets other WHERE other.company_id = $1 AND other.name = n.name)
		RETURNING `+secretColumns, companyID, secretIDs, previousName, newName)
}

// QueueDelete appends the deletion of a secret and its versions to batch. The caller must ensure that nothing refers to the secret.
func QueueDelete(batch *pgx.Batch, id ids.UUID) {
	batch.Queue(`DELETE FROM secrets WHERE id = $1`, id)
}
