package profiles

import (
	"context"
	"encoding/json/jsontext"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Target is the object that a profile is bound to.
type Target struct {
	TargetType string   `json:"targetType" validate:"oneof=company agent project routine issue gateway user group"`
	TargetID   ids.UUID `json:"targetId" validate:"required"`
}

type BindingFields struct {
	Target
	Priority int            `json:"priority" validate:"min=0,max=10000"`
	Metadata jsontext.Value `json:"metadata" validate:"object"`
}

// SetDefaults implements jsonapi.Defaulter.
func (f *BindingFields) SetDefaults() { f.Priority = 100 }

// Binding applies a profile to a target.
type Binding struct {
	ID        ids.UUID `json:"id"`
	CompanyID ids.UUID `json:"companyId"`
	ProfileID ids.UUID `json:"profileId"`
	BindingFields
	CreatedByAgentID ids.UUID  `json:"createdByAgentId" db:"-"`
	CreatedByUserID  ids.UUID  `json:"createdByUserId"`
	CreatedAt        time.Time `json:"createdAt"`
	UpdatedAt        time.Time `json:"updatedAt"`
}

var bindingColumns = db.ListColumns[Binding]("profile_bindings")

func ListBindings(ctx context.Context, q db.Querier, companyID ids.UUID, profileIDs ...ids.UUID) ([]Binding, error) {
	return db.QueryAll[Binding](ctx, q, `SELECT `+bindingColumns+` FROM profile_bindings WHERE company_id = $1 AND profile_id = ANY($2) ORDER BY id`, companyID, profileIDs)
}

// BindRequest is the input of Bind. Its ID is the profile's.
type BindRequest struct {
	jsonapi.ByID
	BindingFields
}

// Bind binds a profile to a target. If the binding exists, it updates the priority and metadata.
func (s *Service) Bind(ctx context.Context, actor access.Actor, in BindRequest) (Binding, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_profile.bound", func(tx pgx.Tx, entry *audit.Entry) (Binding, error) {
		if _, err := FindProfile(ctx, tx, actor.CompanyID, in.ID); err != nil {
			return Binding{}, err
		}
		*entry = audit.Entry{ID: in.ID, After: in.BindingFields}
		return AddBinding(ctx, tx, actor, in.ID, in.BindingFields)
	})
}

// AddBinding validates and upserts a binding within an audit.ChangeConfig.
func AddBinding(ctx context.Context, tx pgx.Tx, actor access.Actor, profileID ids.UUID, f BindingFields) (Binding, error) {
	if err := (rules.References{f.TargetType + "Id": {f.TargetID}}).Validate(ctx, tx, actor.CompanyID); err != nil {
		return Binding{}, err
	}
	return db.QueryOne[Binding](ctx, tx, "Binding", `
		INSERT INTO profile_bindings (id, company_id, profile_id, target_type, target_id, priority, metadata, created_by_user_id)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
		ON CONFLICT (company_id, profile_id, target_type, target_id) DO UPDATE SET priority = $6, metadata = $7, updated_at = now()
		RETURNING `+bindingColumns, ids.New(), actor.CompanyID, profileID, f.TargetType, f.TargetID, f.Priority, jsonapi.CoalesceObject(f.Metadata), actor.UserID)
}

// DeleteBinding deletes a binding within an audit.ChangeConfig.
func DeleteBinding(ctx context.Context, tx pgx.Tx, id ids.UUID) error {
	_, err := tx.Exec(ctx, `DELETE FROM profile_bindings WHERE id = $1`, id)
	return err
}

// UnbindRequest is the input of Unbind. Its ID is the profile's.
type UnbindRequest struct {
	jsonapi.ByID
	Target
}

// UnbindResult is the number of deleted bindings: 0 or 1.
type UnbindResult struct {
	Unbound int64 `json:"unbound"`
}

func (s *Service) Unbind(ctx context.Context, actor access.Actor, in UnbindRequest) (UnbindResult, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_profile.unbound", func(tx pgx.Tx, entry *audit.Entry) (UnbindResult, error) {
		if _, err := FindProfile(ctx, tx, actor.CompanyID, in.ID); err != nil {
			return UnbindResult{}, err
		}
		*entry = audit.Entry{ID: in.ID, Before: in.Target}
		result, err := tx.Exec(ctx, `
			DELETE FROM profile_bindings WHERE company_id = $1 AND profile_id = $2 AND target_type = $3 AND target_id = $4`,
			actor.CompanyID, in.ID, in.TargetType, in.TargetID)
		return UnbindResult{result.RowsAffected()}, err
	})
}
