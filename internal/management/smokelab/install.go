package smokelab

import (
	"context"
	"encoding/json/jsontext"
	"net/http"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// installation is the IDs of the objects that Install created in a company. ProfileID is empty after Reset.
type installation struct {
	OpenConnectionID      ids.UUID `json:"openConnectionId"`
	ProtectedConnectionID ids.UUID `json:"protectedConnectionId"`
	ProfileID             ids.UUID `json:"profileId"`
}

func findInstallation(ctx context.Context, q db.Querier, companyID ids.UUID) (installation, error) {
	found, err := db.QueryOne[installation](ctx, q, "Fixtures", `SELECT open_connection_id, protected_connection_id, profile_id FROM smoke_fixtures WHERE company_id = $1`, companyID)
	if apierror.IsNotFound(err) {
		return installation{}, nil
	}
	return found, err
}

// InstallResult is the installed configuration. The OAuth connection has no tools until a user authorizes it.
type InstallResult struct {
	Created      bool                  `json:"created"`
	Applications []catalog.Application `json:"applications"`
	Connections  []catalog.Connection  `json:"connections"`
	Catalog      []catalog.Entry       `json:"catalog"`
	Profile      profiles.Profile      `json:"profile"`
}

// StatusCode implements route.StatusCoder.
func (i InstallResult) StatusCode() int {
	if i.Created {
		return http.StatusCreated
	}
	return http.StatusOK
}

// Install starts the fixtures, connects the notes server with and without OAuth, and binds a profile for both to the company.
func (s *Service) Install(ctx context.Context, actor access.Actor, _ jsonapi.None) (out InstallResult, err error) {
	installed, err := audit.ChangeConfig(ctx, s.Pool, actor, "smoke_lab.fixtures_installed", func(tx pgx.Tx, entry *audit.Entry) (installed installation, err error) {
		if installed, err = findInstallation(ctx, tx, actor.CompanyID); err != nil {
			return installed, err
		}
		out.Created = installed.ProfileID == ""
		installed, err = s.installFixtures(ctx, tx, actor, installed)
		*entry = audit.Entry{ID: actor.CompanyID, After: installed}
		return installed, err
	})
	if err != nil {
		return out, err
	}
	s.running.Store(actor.CompanyID, true)
	if _, err := s.Catalog.Syncer.Refresh(ctx, actor, jsonapi.ByID{ID: installed.OpenConnectionID}); err != nil {
		return out, err
	}
	for _, id := range []ids.UUID{installed.OpenConnectionID, installed.ProtectedConnectionID} {
		saved, err := s.Catalog.Connections.GetSetupResult(ctx, actor, id)
		if err != nil {
			return out, err
		}
		out.Applications, out.Connections, out.Catalog = append(out.Applications, saved.Application), append(out.Connections, saved.Connection), append(out.Catalog, saved.Catalog...)
	}
	out.Profile, err = profiles.FindProfile(ctx, s.Pool, actor.CompanyID, installed.ProfileID)
	return out, err
}

func (s *Service) installFixtures(ctx context.Context, tx pgx.Tx, actor access.Actor, installed installation) (_ installation, err error) {
	lab := s.getLab(actor.CompanyID)
	if installed.OpenConnectionID, err = s.ensureConnection(ctx, tx, actor, installed.OpenConnectionID, "Smoke Lab", "none", lab.OpenURL); err != nil {
		return installed, err
	}
	if installed.ProtectedConnectionID, err = s.ensureConnection(ctx, tx, actor, installed.ProtectedConnectionID, "Smoke Lab OAuth", "oauth", lab.ProtectedURL); err != nil {
		return installed, err
	}
	if installed.ProfileID == "" {
		if installed.ProfileID, err = addProfile(ctx, tx, actor, installed); err != nil {
			return installed, err
		}
	}
	_, err = tx.Exec(ctx, `INSERT INTO smoke_fixtures VALUES ($1, $2, $3, $4) ON CONFLICT (company_id) DO UPDATE SET profile_id = $4`,
		actor.CompanyID, installed.OpenConnectionID, installed.ProtectedConnectionID, installed.ProfileID)
	return installed, err
}

// ensureConnection creates a connection if id is empty. Otherwise it reactivates that connection and updates its URL,
// because the connection may be archived and the instance's port may have changed.
func (s *Service) ensureConnection(ctx context.Context, tx pgx.Tx, actor access.Actor, id ids.UUID, name, authKind, url string) (ids.UUID, error) {
	catalogService, config := s.Catalog.WithTx(tx), jsonapi.MustMarshal(map[string]string{"url": url})
	if id == "" {
		c, err := catalogService.Connections.Create(ctx, actor, catalog.NewConnection{Transport: "remote_http", ConnectionFields: catalog.ConnectionFields{
			Name: name, Status: "active", Enabled: true, AuthKind: authKind, CredentialPolicy: "shared", Config: config,
		}})
		return c.ID, err
	}
	saved, err := catalogService.Connections.GetSetupResult(ctx, actor, id)
	if err != nil {
		return id, err
	}
	active := jsontext.Value(`"active"`)
	if _, err := catalogService.Applications.Update(ctx, actor, jsonapi.Patch[catalog.ApplicationFields]{
		ByID: jsonapi.ByID{ID: saved.Application.ID}, Fields: map[string]jsontext.Value{"status": active},
	}); err != nil {
		return id, err
	}
	c, err := catalogService.Connections.Update(ctx, actor, jsonapi.Patch[catalog.ConnectionFields]{
		ByID: jsonapi.ByID{ID: id}, Fields: map[string]jsontext.Value{"status": active, "enabled": jsontext.Value(`true`), "config": config},
	})
	if err != nil {
		return id, err
	}
	return id, catalog.EnsureDefaultGrant(ctx, tx, actor, c)
}

func addProfile(ctx context.Context, tx pgx.Tx, actor access.Actor, installed installation) (ids.UUID, error) {
	spec := profiles.Spec{Fields: profiles.Fields{ProfileKey: "smoke-lab", Name: "Smoke Lab"}, Entries: []profiles.EntryFields{
		{SelectorType: policy.ByConnection, ConnectionID: installed.OpenConnectionID},
		{SelectorType: policy.ByConnection, ConnectionID: installed.ProtectedConnectionID},
	}}
	spec.SetDefaults()
	id, err := profiles.AddProfile(ctx, tx, actor.CompanyID, spec)
	if err != nil {
		return id, err
	}
	binding := profiles.BindingFields{Target: profiles.Target{TargetType: "company", TargetID: actor.CompanyID}}
	binding.SetDefaults()
	_, err = profiles.AddBinding(ctx, tx, actor, id, binding)
	return id, err
}

type ResetResult struct {
	Reset bool `json:"reset"`
}

// Reset stops the fixtures, discards their state, archives the lab's connections, and deletes its profile and runs. Audit events are retained.
func (s *Service) Reset(ctx context.Context, actor access.Actor, _ jsonapi.None) (ResetResult, error) {
	installed, err := findInstallation(ctx, s.Pool, actor.CompanyID)
	if err == nil && installed.ProfileID != "" {
		_, err = s.Profiles.Delete(ctx, actor, profiles.DeleteRequest{ByID: jsonapi.ByID{ID: installed.ProfileID}, Force: true})
	}
	if err != nil {
		return ResetResult{}, err
	}
	result, err := audit.ChangeConfig(ctx, s.Pool, actor, "smoke_lab.reset", func(tx pgx.Tx, entry *audit.Entry) (ResetResult, error) {
		entry.ID = actor.CompanyID
		for _, id := range []ids.UUID{installed.OpenConnectionID, installed.ProtectedConnectionID} {
			if id == "" {
				continue
			}
			if _, err := s.Catalog.WithTx(tx).Connections.Archive(ctx, actor, jsonapi.ByID{ID: id}); err != nil {
				return ResetResult{}, err
			}
		}
		_, err := tx.Exec(ctx, `DELETE FROM smoke_runs WHERE company_id = $1`, actor.CompanyID)
		return ResetResult{true}, err
	})
	if err == nil {
		s.running.Delete(actor.CompanyID)
		s.labs.Delete(actor.CompanyID)
	}
	return result, err
}
