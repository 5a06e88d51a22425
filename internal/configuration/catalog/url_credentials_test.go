package catalog

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"toolgate/internal/platform/db"
)

func TestConcurrentReplicasMigrateURLCredentialOnce(t *testing.T) {
	f := newFixture(t)
	c := must(f.createConnection(f.member, `"name":"Notes","transport":"remote_http","config":{"url":"https://example.com/mcp?region=eu"}`))
	f.execSQL(`UPDATE connections SET config = '{"url":"https://example.com/mcp?key=canary&region=eu"}', health_message = 'canary was rejected' WHERE id = $1`, c.ID)

	var rewriteCount atomic.Int32
	var replicas errgroup.Group
	for range 4 {
		replicas.Go(func() error {
			return f.Connections.MigrateURLCredentials(t.Context(), func(context.Context, pgx.Tx, *CompiledConnection, *CompiledConnection) error {
				rewriteCount.Add(1)
				return nil
			})
		})
	}
	require.NoError(t, replicas.Wait())

	assert.EqualValues(t, 1, rewriteCount.Load())
	assert.Equal(t, 1, must(db.QueryValue[int](t.Context(), f.Config.Pool, `SELECT count(*) FROM secrets WHERE created_by_user_id = $1`, f.member.UserID)))
	migrated := must(FindConnection(t.Context(), f.Config.Pool, c.CompanyID, c.ID))
	assert.JSONEq(t, string(c.Config), string(migrated.Config))
	assert.Equal(t, "[REDACTED] was rejected", *migrated.HealthMessage)
	assert.Equal(t, "key=canary", must(f.Credentials.UnsealCredential(t.Context(), f.loadCatalog().FindConnection(c.ID).defaultAccount)).Query.Encode())
}
