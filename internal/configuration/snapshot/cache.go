// Package snapshot compiles each company's configuration for policy evaluation, and caches it by config version.
package snapshot

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/singleflight"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

const loadTimeout = time.Minute

// Cache stores the most recent snapshot of each company.
type Cache struct {
	Pool   db.Store
	Loader *catalog.Loader
	// OnLoad, if set, is called with the catalog of each new snapshot. It must not block.
	OnLoad func(companyID ids.UUID, loaded *catalog.Catalog)

	snapshots sync.Map // company ID to *Snapshot
	loads     singleflight.Group
}

// WithTx returns an empty cache that loads from tx. The shared cache must never contain uncommitted state.
func (c *Cache) WithTx(tx db.Store) *Cache { return &Cache{Pool: tx, Loader: c.Loader} }

// Get returns a snapshot whose Version is at least actor.ConfigVersion.
func (c *Cache) Get(ctx context.Context, actor access.Actor) (*Snapshot, error) {
	for {
		if cached, ok := c.snapshots.Load(actor.CompanyID); ok && cached.(*Snapshot).Version >= actor.ConfigVersion {
			return cached.(*Snapshot), nil
		}
		// A load in progress may have started before that version was committed, so the loop checks again.
		loaded := c.loads.DoChan(string(actor.CompanyID), func() (any, error) { return nil, c.load(actor.CompanyID) })
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case result := <-loaded:
			if result.Err != nil {
				return nil, result.Err
			}
		}
	}
}

// LoadTools returns every catalog entry of the current snapshot.
func (c *Cache) LoadTools(ctx context.Context, actor access.Actor) ([]*catalog.Tool, error) {
	snap, err := c.Get(ctx, actor)
	if err != nil {
		return nil, err
	}
	return snap.Catalog.Entries, nil
}

func (c *Cache) load(companyID ids.UUID) error {
	ctx, cancel := context.WithTimeout(context.Background(), loadTimeout)
	defer cancel()
	return db.RunInReadTx(ctx, c.Pool, func(tx pgx.Tx) error {
		snap := &Snapshot{inactivePrincipals: map[ids.UUID]bool{}}
		var inactiveIDs []ids.UUID
		if err := tx.QueryRow(ctx, `
			SELECT config_version, status <> 'active', ARRAY(
				SELECT m.principal_id FROM memberships m LEFT JOIN agents a ON a.id = m.principal_id
				WHERE m.company_id = $1 AND (a.status IN ('paused', 'pending_approval', 'terminated') OR m.status <> 'active'))
			FROM companies WHERE id = $1`, companyID).Scan(&snap.Version, &snap.companyInactive, &inactiveIDs); err != nil {
			return err
		}
		for _, id := range inactiveIDs {
			snap.inactivePrincipals[id] = true
		}
		stored, err := rules.LoadRules(ctx, tx, companyID)
		if err != nil {
			return err
		}
		snap.Engine = policy.Compile(stored)
		if snap.groupsByUser, err = loadGroups(ctx, tx, companyID); err != nil {
			return err
		}
		if snap.Gateways, err = gateway.Load(ctx, tx, companyID); err != nil {
			return err
		}
		if snap.Catalog, err = c.Loader.Load(ctx, tx, companyID); err != nil {
			return err
		}
		if c.snapshots.Store(companyID, snap); c.OnLoad != nil {
			c.OnLoad(companyID, snap.Catalog)
		}
		return nil
	})
}
