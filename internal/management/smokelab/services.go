// Package smokelab lets a company test connection setup, OAuth authorization, tool calls and auditing against fixtures.
// The instance serves the fixtures itself, and stores their state in memory.
package smokelab

import (
	"context"
	"net/http"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/management/fixture"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var (
	errDisabled = apierror.New(apierror.KindNotFound, "smoke_lab_disabled", "Smoke lab is disabled")
	errPublic   = apierror.New(apierror.KindForbidden, "smoke_lab_public_instance",
		"Smoke lab runs only on a local instance: one that listens on loopback and has no external public URL")
	errStopped = apierror.New(apierror.KindUnavailable, "smoke_lab_stopped", "The Smoke Lab's services are stopped")
)

// Service runs each company's lab.
type Service struct {
	Pool      *pgxpool.Pool
	Companies *identity.Companies
	Catalog   catalog.Services
	Profiles  *profiles.Service
	PublicURL string
	Local     bool

	labs    sync.Map // company ID to *fixture.Lab
	running sync.Map // company ID to bool
}

// RequireAvailable returns an error unless the smoke lab is enabled and the instance is local.
func (s *Service) RequireAvailable(ctx context.Context) error {
	settings, err := s.Companies.GetSettings(ctx, access.Actor{}, jsonapi.None{})
	switch {
	case err != nil:
		return err
	case !settings.EnableSmokeLab:
		return errDisabled
	case !s.Local:
		return errPublic
	}
	return nil
}

func (s *Service) getLab(companyID ids.UUID) *fixture.Lab {
	lab, ok := s.labs.Load(companyID)
	if !ok {
		lab, _ = s.labs.LoadOrStore(companyID, fixture.NewLab(s.PublicURL+"/api/companies/"+string(companyID)+"/smoke-lab", s.PublicURL))
	}
	return lab.(*fixture.Lab)
}

func (s *Service) isRunning(companyID ids.UUID) bool {
	running, _ := s.running.Load(companyID)
	return running == true
}

// GetFixtureHandler returns the handler of a company's OAuth provider and notes server, or an error if they are stopped.
func (s *Service) GetFixtureHandler(companyID ids.UUID) (http.Handler, error) {
	if !s.isRunning(companyID) {
		return nil, errStopped
	}
	return s.getLab(companyID), nil
}

type ServiceStatus struct {
	ID     string `json:"id"`
	Label  string `json:"label"`
	Status string `json:"status" validate:"oneof=running stopped"`
	URL    string `json:"url"`
	Health Health `json:"health"`
}

// Health is a fixture's availability and counters.
type Health struct {
	OK bool `json:"ok"`
	*fixture.Counts
	Notes *int `json:"notes,omitzero"`
}

// ServiceList is the status of all fixtures of a company.
type ServiceList struct {
	Services []ServiceStatus `json:"services"`
}

func (s *Service) ListServices(_ context.Context, actor access.Actor, _ jsonapi.None) (ServiceList, error) {
	lab, running, status := s.getLab(actor.CompanyID), s.isRunning(actor.CompanyID), "stopped"
	if running {
		status = "running"
	}
	notesHealth := Health{OK: running, Notes: new(len(lab.Notes.ListNotes()))}
	return ServiceList{[]ServiceStatus{
		{"fake-oauth", "OAuth provider", status, lab.Provider.Issuer, Health{OK: running, Counts: new(lab.Provider.GetCounts())}},
		{"http-mcp-fixture", "MCP notes server", status, lab.OpenURL, notesHealth},
		{"oauth-mcp-fixture", "MCP notes server behind OAuth", status, lab.ProtectedURL, notesHealth},
	}}, nil
}

// Start makes the company's fixtures accept requests.
func (s *Service) Start(ctx context.Context, actor access.Actor, _ jsonapi.None) (ServiceList, error) {
	return s.setRunning(ctx, actor, true, "smoke_lab.services_started")
}

// Stop makes the company's fixtures return HTTP 503, to simulate an outage. They retain their notes and tokens.
func (s *Service) Stop(ctx context.Context, actor access.Actor, _ jsonapi.None) (ServiceList, error) {
	return s.setRunning(ctx, actor, false, "smoke_lab.services_stopped")
}

func (s *Service) setRunning(ctx context.Context, actor access.Actor, running bool, action string) (ServiceList, error) {
	if _, err := audit.ChangeState(ctx, s.Pool, actor, action, func(_ pgx.Tx, entry *audit.Entry) (jsonapi.None, error) {
		entry.ID = actor.CompanyID
		return jsonapi.None{}, nil
	}); err != nil {
		return ServiceList{}, err
	}
	s.running.Store(actor.CompanyID, running)
	return s.ListServices(ctx, actor, jsonapi.None{})
}
