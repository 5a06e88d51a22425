package identity

import (
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// Bootstrap creates the first company and instance admin, and returns a sign-in link. If a user exists, it returns "".
// It calls storeKey before the commit, so that a crash cannot leave an admin whose key was never stored.
func (s *Companies) Bootstrap(ctx context.Context, storeKey func(adminKey string) error) (link string, err error) {
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT FROM instance_settings FOR UPDATE`); err != nil {
			return err
		}
		if hasUsers, err := db.QueryValue[bool](ctx, tx, `SELECT EXISTS (SELECT FROM users)`); err != nil || hasUsers {
			return err
		}
		admin := access.Actor{Kind: access.BoardKey, UserID: ids.New()}
		if _, err := tx.Exec(ctx, `INSERT INTO users (id, name, instance_admin) VALUES ($1, 'Admin', true)`, admin.UserID); err != nil {
			return err
		}
		key, err := MintToken(ctx, tx, admin, "admin.key", nil)
		if err != nil {
			return err
		}
		admin.CompanyID = ids.New()
		firstCompany := CompanyFields{Name: "My company"}
		firstCompany.SetDefaults()
		if _, err := s.insertCompany(ctx, tx, admin, firstCompany); err != nil {
			return err
		}
		if link, err = mintSignInLink(ctx, tx, s.PublicURL, admin.UserID, hostLink, linkLifetime); err != nil {
			return err
		}
		return storeKey(key.Token)
	})
	return link, err
}

// Settings are the instance's feature flags.
type Settings struct {
	EnableApps     bool `json:"enableApps"`
	EnableSmokeLab bool `json:"enableSmokeLab"`
}

// SettingsPatch is the input of UpdateSettings. A nil field is left unchanged.
type SettingsPatch struct {
	EnableApps     *bool `json:"enableApps,omitzero"`
	EnableSmokeLab *bool `json:"enableSmokeLab,omitzero"`
}

// GetSettings returns the instance's feature flags.
func (s *Companies) GetSettings(ctx context.Context, _ access.Actor, _ jsonapi.None) (Settings, error) {
	return db.QueryOne[Settings](ctx, s.Pool, "Settings", `SELECT enable_apps, enable_smoke_lab FROM instance_settings`)
}

// UpdateSettings changes the instance's feature flags, and audits the change in every company.
func (s *Companies) UpdateSettings(ctx context.Context, actor access.Actor, in SettingsPatch) (settings Settings, err error) {
	err = pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
		if settings, err = db.QueryOne[Settings](ctx, tx, "Settings", `
			UPDATE instance_settings SET enable_apps = coalesce($1, enable_apps), enable_smoke_lab = coalesce($2, enable_smoke_lab)
			RETURNING enable_apps, enable_smoke_lab`, in.EnableApps, in.EnableSmokeLab); err != nil {
			return err
		}
		return auditInCompanies(ctx, tx, actor, audit.Event{Action: "instance.settings_updated", EntityType: "instance", Details: in},
			`SELECT id FROM companies`)
	})
	return settings, err
}

// auditInCompanies writes an instance-level event to the audit log of each company whose ID companyQuery selects.
func auditInCompanies(ctx context.Context, tx pgx.Tx, actor access.Actor, event audit.Event, companyQuery string, args ...any) error {
	companyIDs, err := db.QueryValues[ids.UUID](ctx, tx, companyQuery, args...)
	if err != nil {
		return err
	}
	batch := &pgx.Batch{}
	for _, companyID := range companyIDs {
		actor.CompanyID = companyID
		audit.QueueEvent(batch, actor, event)
	}
	return db.SendBatch(ctx, tx, batch)
}

// Site is the instance's network exposure. A gateway derives it from its flags, and a worker reads it from the ledger.
type Site struct {
	PublicURL string
	Local     bool
}

// Save stores a gateway's site for workers to load.
func (s Site) Save(ctx context.Context, q db.Querier) error {
	_, err := q.Exec(ctx, `UPDATE instance_settings SET public_url = $1, local = $2`, s.PublicURL, s.Local)
	return err
}

// LoadSite returns the saved site, or the zero Site if no gateway has started yet.
func LoadSite(ctx context.Context, q db.Querier) (Site, error) {
	return db.QueryOne[Site](ctx, q, "Settings", `SELECT public_url, local FROM instance_settings`)
}
