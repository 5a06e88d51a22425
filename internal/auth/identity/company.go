package identity

import (
	"context"
	"reflect"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// CompanyFields are the writable fields of a company.
type CompanyFields struct {
	Name        string  `json:"name" validate:"name"`
	Description *string `json:"description" validate:"omitnil,max=4000"`
	Status      string  `json:"status" validate:"oneof=active paused archived"`
	Approvers   string  `json:"approvers" validate:"oneof=members admins"`
}

// SetDefaults implements jsonapi.Defaulter.
func (f *CompanyFields) SetDefaults() { f.Status, f.Approvers = "active", "members" }

// Company is a tenant. Its objects are not visible to other companies.
type Company struct {
	ID ids.UUID `json:"id"`
	CompanyFields
	CreatedAt time.Time `json:"createdAt"`
	UpdatedAt time.Time `json:"updatedAt"`
}

const companyColumns = `id, name, description, status, approvers, created_at, updated_at`

// ListCompanies returns the companies in which the actor is an active member, or all companies for an instance admin.
func (s *Companies) ListCompanies(ctx context.Context, actor access.Actor, _ jsonapi.None) ([]Company, error) {
	return db.QueryAll[Company](ctx, s.Pool, `
		SELECT `+companyColumns+` FROM companies
		WHERE $2 OR id IN (SELECT company_id FROM memberships WHERE principal_id = $1 AND status = 'active')
		ORDER BY id`, actor.UserID, actor.InstanceAdmin)
}

// GetCompany returns the actor's company.
func (s *Companies) GetCompany(ctx context.Context, actor access.Actor, _ jsonapi.None) (Company, error) {
	return findCompany(ctx, s.Pool, actor.CompanyID)
}

func findCompany(ctx context.Context, q db.Querier, id ids.UUID) (Company, error) {
	return db.QueryOne[Company](ctx, q, "Company", `SELECT `+companyColumns+` FROM companies WHERE id = $1`, id)
}

// CreateCompany creates a company, with the actor as its owner.
func (s *Companies) CreateCompany(ctx context.Context, actor access.Actor, in CompanyFields) (Company, error) {
	actor.CompanyID = ids.New()
	return audit.ChangeState(ctx, s.Pool, actor, "company.created", func(tx pgx.Tx, entry *audit.Entry) (Company, error) {
		*entry = audit.Entry{ID: actor.CompanyID, After: in}
		return s.insertCompany(ctx, tx, actor, in)
	})
}

func (s *Companies) insertCompany(ctx context.Context, tx pgx.Tx, owner access.Actor, in CompanyFields) (Company, error) {
	created, err := db.QueryOne[Company](ctx, tx, "Company", `
		INSERT INTO companies (id, name, description, status, approvers) VALUES ($1, $2, $3, $4, $5) RETURNING `+companyColumns,
		owner.CompanyID, in.Name, in.Description, in.Status, in.Approvers)
	if err != nil {
		return created, err
	}
	if _, err := insertMembership(ctx, tx, created.ID, "user", owner.UserID, access.Owner); err != nil {
		return created, err
	}
	return created, s.SeedCompany(ctx, tx, created.ID)
}

// UpdateCompany changes a company's name, status or approvers.
func (s *Companies) UpdateCompany(ctx context.Context, actor access.Actor, in jsonapi.Patch[CompanyFields]) (Company, error) {
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "company.updated", func(tx pgx.Tx, entry *audit.Entry) (Company, error) {
		current, err := findCompany(ctx, tx, actor.CompanyID)
		if err != nil {
			return current, err
		}
		next, err := in.Apply(current.CompanyFields)
		if err != nil {
			return current, err
		}
		if reflect.DeepEqual(next, current.CompanyFields) {
			return current, audit.ErrUnchanged
		}
		*entry = audit.Entry{ID: current.ID, Before: current.CompanyFields, After: next}
		return db.QueryOne[Company](ctx, tx, "Company", `
			UPDATE companies SET name = $2, description = $3, status = $4, approvers = $5, updated_at = now()
			WHERE id = $1 RETURNING `+companyColumns, actor.CompanyID, next.Name, next.Description, next.Status, next.Approvers)
	})
}
