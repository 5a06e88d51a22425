package catalog

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

const targetCompany = "company"

// InstallTarget is either the whole company or one agent.
type InstallTarget struct {
	TargetType string   `json:"targetType" validate:"oneof=company agent"`
	TargetID   ids.UUID `json:"targetId" validate:"required"`
}

// Install makes a connection visible to its target.
type Install struct {
	ID           ids.UUID `json:"id"`
	CompanyID    ids.UUID `json:"companyId"`
	ConnectionID ids.UUID `json:"connectionId"`
	InstallTarget
	CreatedByUserID ids.UUID  `json:"createdByUserId"`
	CreatedAt       time.Time `json:"createdAt"`
}

var installColumns = db.ListColumns[Install]("connection_installs")

type InstallList struct {
	ConnectionID ids.UUID  `json:"connectionId"`
	Installs     []Install `json:"installs"`
}

// ListInstalls returns the targets to which a connection is visible.
func (s *Connections) ListInstalls(ctx context.Context, actor access.Actor, in jsonapi.ByID) (InstallList, error) {
	c, err := s.Get(ctx, actor, in)
	return InstallList{ConnectionID: in.ID, Installs: c.Installs}, err
}

func listInstalls(ctx context.Context, q db.Querier, c Connection) ([]Install, error) {
	return db.QueryAll[Install](ctx, q, `SELECT `+installColumns+` FROM connection_installs WHERE company_id = $1 AND connection_id = $2 ORDER BY id`, c.CompanyID, c.ID)
}

// NewInstalls is a request to replace all of a connection's installs.
type NewInstalls struct {
	jsonapi.ByID
	Installs []InstallTarget `json:"installs" validate:"required,max=1000,dive"`
}

// SetInstalls replaces a connection's installs. An install whose target remains is not recreated.
func (s *Connections) SetInstalls(ctx context.Context, actor access.Actor, in NewInstalls) (InstallList, error) {
	return audit.ChangeConfig(ctx, s.pool, actor, "tool_connection.installs_updated", func(tx pgx.Tx, entry *audit.Entry) (list InstallList, err error) {
		c, err := FindConnection(ctx, tx, actor.CompanyID, in.ID)
		if err != nil {
			return list, err
		}
		before, err := listInstalls(ctx, tx, c)
		if err != nil {
			return list, err
		}
		batch, retainedIDs := &pgx.Batch{}, []ids.UUID{}
		for _, target := range in.Installs {
			if err := validateInstallTarget(ctx, tx, actor.CompanyID, target); err != nil {
				return list, err
			}
			queueInstall(batch, actor, c.ID, target)
			retainedIDs = append(retainedIDs, target.TargetID)
		}
		batch.Queue(`DELETE FROM connection_installs WHERE company_id = $1 AND connection_id = $2 AND target_id <> ALL ($3)`, actor.CompanyID, c.ID, retainedIDs)
		if err := db.SendBatch(ctx, tx, batch); err != nil {
			return list, err
		}
		after, err := listInstalls(ctx, tx, c)
		list = InstallList{c.ID, after}
		*entry = audit.Entry{ID: c.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, Before: InstallList{c.ID, before}, After: list}
		return list, err
	})
}

func validateInstallTarget(ctx context.Context, q db.Querier, companyID ids.UUID, target InstallTarget) error {
	if target.TargetType != targetCompany {
		return requireAgent(ctx, q, companyID, "targetId", target.TargetID)
	}
	if target.TargetID != companyID {
		return apierror.Unprocessable("targetId: a company install must name this company")
	}
	return nil
}

func queueInstall(batch *pgx.Batch, actor access.Actor, connectionID ids.UUID, target InstallTarget) {
	batch.Queue(`
		INSERT INTO connection_installs (id, company_id, connection_id, target_type, target_id, created_by_user_id)
		VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING`, ids.New(), actor.CompanyID, connectionID, target.TargetType, target.TargetID, actor.UserID)
}
