package approval_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/bench/fill"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/approval"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestListQueuePaginatesVisibleRequestsNewestFirst(t *testing.T) {
	ctx, pool := t.Context(), testdb.NewPool(t)
	admin := testdb.CreateCompany(t, pool)
	operator := testdb.CreateMember(t, pool, admin.CompanyID, access.Operator)
	require.NoError(t, fill.InsertAuditEvents(ctx, pool, admin.CompanyID, 200))
	_, err := pool.Exec(ctx, `
		UPDATE invocations SET decision = '{"reasonCode": "", "explanation": ""}';
		INSERT INTO action_requests (id, company_id, invocation_id, status, version_hash, schema_hash, expires_at)
		SELECT gen_random_uuid(), company_id, id, 'pending', '', '', now() + interval '1 hour' FROM invocations`)
	require.NoError(t, err)
	snapshots := &snapshot.Cache{Pool: pool, Loader: catalog.New(catalog.Config{Pool: pool, Keys: testdb.OpenKeys(t, pool)}).Loader}
	s := &approval.Service{Pool: pool, Snapshots: snapshots}

	for _, actor := range []access.Actor{admin, operator} {
		expected, err := db.QueryValues[ids.UUID](ctx, pool, `
			SELECT r.id FROM action_requests r JOIN invocations i ON i.id = invocation_id WHERE $1 OR identity_owner_id IS NULL ORDER BY r.id DESC`, actor.IsAdmin())
		require.NoError(t, err)
		var actual []ids.UUID
		for filter, more := (approval.QueueFilter{Limit: 20}), true; more; {
			views, page, err := s.ListQueue(ctx, actor, filter)
			require.NoError(t, err)
			for _, view := range views {
				actual = append(actual, view.ID)
			}
			filter.Before, more = page.NextCursor, page.NextCursor != ""
		}
		assert.Equal(t, expected, actual)
		pending, err := s.CountPending(ctx, actor)
		require.NoError(t, err)
		assert.Len(t, expected, pending)
	}
}
