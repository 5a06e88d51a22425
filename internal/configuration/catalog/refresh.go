package catalog

import (
	"bytes"
	"context"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

var errStaleListing = apierror.Conflict("connection_changed", "The connection changed while its tools were being listed; refresh it again")

// HealthCheckResult is the result of a successful CheckHealth.
type HealthCheckResult struct {
	Connection Connection `json:"connection"`
}

// CheckHealth lists the upstream's tools and records the connection's health. It does not modify catalog entries.
func (s *Syncer) CheckHealth(ctx context.Context, actor access.Actor, in jsonapi.ByID) (out HealthCheckResult, err error) {
	p, err := s.beginProbe(ctx, actor.CompanyID, in.ID)
	if err != nil {
		return out, err
	}
	_, err = s.listTools(ctx, actor, p)
	if err := s.recordProbeResult(ctx, actor, p, err); err != nil {
		return out, err
	}
	out.Connection, err = FindConnection(ctx, s.pool, actor.CompanyID, in.ID)
	return out, err
}

// RefreshResult is a connection with the tools that its upstream currently lists.
type RefreshResult struct {
	Connection         Connection `json:"connection"`
	Catalog            []Entry    `json:"catalog"`
	DiscoveredCount    int        `json:"discoveredCount"`
	QuarantinedCount   int        `json:"quarantinedCount"`
	PendingReviewCount int        `json:"heldCount"`
}

// Refresh updates a connection's catalog entries to match its upstream. It grants no access.
func (s *Syncer) Refresh(ctx context.Context, actor access.Actor, in jsonapi.ByID) (out RefreshResult, err error) {
	if err := s.refreshConnection(ctx, actor, in.ID); err != nil {
		return out, err
	}
	if out.Connection, err = FindConnection(ctx, s.pool, actor.CompanyID, in.ID); err != nil {
		return out, err
	}
	out.Catalog, err = listCurrentEntries(ctx, s.pool, out.Connection)
	out.DiscoveredCount = len(FilterTools(out.Catalog))
	for _, e := range out.Catalog {
		if e.Status == statusQuarantined {
			out.QuarantinedCount++
		}
		if e.PendingReviewSince != nil {
			out.PendingReviewCount++
		}
	}
	return out, err
}

func (s *Syncer) refreshConnection(ctx context.Context, actor access.Actor, id ids.UUID) error {
	p, err := s.beginProbe(ctx, actor.CompanyID, id)
	if err != nil {
		return err
	}
	return s.recordProbeResult(ctx, actor, p, s.syncTools(ctx, actor, p))
}

func (s *Syncer) syncTools(ctx context.Context, actor access.Actor, p probe) error {
	definitions, err := s.listDeclaredOrUpstreamTools(ctx, actor, p)
	if err != nil {
		return err
	}
	c := p.connection
	listing := parseListing(p.compiled.Kind, definitions, p.startedAt)
	if err := s.checkToolLimit(ctx, s.pool, c, listing.countTools()); err != nil {
		return err
	}
	// This plan is built without a lock. It avoids a config change in most refreshes, and precompiles new schemas in the others.
	preliminaryPlan, err := buildSyncPlan(ctx, s.pool, c, listing)
	if err != nil {
		return err
	}
	if preliminaryPlan.isEmpty() {
		batch := &pgx.Batch{}
		queueRefreshTimestamp(batch, c, listing)
		return db.SendBatch(ctx, s.pool, batch)
	}
	_, err = audit.ChangeConfigIfModified(ctx, s.pool, actor, "tool_connection.catalog_refreshed", func(tx pgx.Tx, entry *audit.Entry) (applied syncPlan, err error) {
		current, err := FindConnection(ctx, tx, c.CompanyID, c.ID)
		switch {
		case err != nil:
			return applied, err
		case !bytes.Equal(current.Config, c.Config):
			return applied, errStaleListing
		case current.LastCatalogRefreshAt != nil && current.LastCatalogRefreshAt.After(p.startedAt):
			return applied, audit.ErrUnchanged // a concurrent refresh has applied a newer listing
		}
		if applied, err = s.applyListing(ctx, tx, current, listing); err == nil && applied.isEmpty() {
			return applied, audit.ErrUnchanged // a concurrent refresh has applied the same changes
		}
		*entry = audit.Entry{ID: c.ID, ApplicationID: c.ApplicationID, ConnectionID: c.ID, After: applied.summarize()}
		return applied, err
	})
	return err
}

// ConnectionRef identifies a connection for background work. Workflow histories store its JSON keys, which must not change.
type ConnectionRef struct {
	CompanyID    ids.UUID `json:"CompanyID"`
	ConnectionID ids.UUID `json:"ConnectionID"`
}

// maxDueConnections limits one scheduled refresh to what a worker's slots and Temporal's pending activity limit allow. The next run continues.
const maxDueConnections = 500

// ListDueConnections returns the active remote MCP connections that have not been checked for five minutes, least recently checked first.
// A connection that was never checked is due one minute after its last update, so that its creator's own refresh sets the baseline.
func (s *Syncer) ListDueConnections(ctx context.Context) ([]ConnectionRef, error) {
	return db.QueryAll[ConnectionRef](ctx, s.pool, `
		SELECT c.company_id, c.id AS connection_id
		FROM connections c JOIN applications a ON a.id = c.application_id JOIN companies ON companies.id = c.company_id
		WHERE c.transport = $1 AND c.status = 'active' AND c.enabled AND a.status = 'active' AND companies.status = 'active'
			AND coalesce(c.health_checked_at + interval '5 minutes', c.updated_at + interval '1 minute') < now()
		ORDER BY c.health_checked_at NULLS FIRST, c.id LIMIT $2`, transportRemoteMCP, maxDueConnections)
}

// RefreshInBackground refreshes one connection as the system actor. An upstream failure is stored as the health status and is not returned.
func (s *Syncer) RefreshInBackground(ctx context.Context, ref ConnectionRef) error {
	err := s.refreshConnection(ctx, access.NewSystemActor(ref.CompanyID), ref.ConnectionID)
	if apierror.From(err) != nil {
		return nil
	}
	return err
}
