package dataflow

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestSourceListsOnlyCallsOfOneIdentityOwner(t *testing.T) {
	pool, ledger := testdb.NewPool(t), Ledger{TTL: time.Hour}
	receipt := Receipt{CompanyID: ids.New(), HolderID: ids.New(), EntryID: ids.New(), Labels: policy.PrivateData}
	firstUserID, secondUserID := ids.New(), ids.New()
	for _, step := range []struct {
		invocationID    string
		identityOwnerID ids.UUID
		expectedIDs     []string
	}{
		{"a", firstUserID, []string{"a"}},
		{"b", firstUserID, []string{"b", "a"}},
		{"c", secondUserID, []string{"c"}},
		{"d", "", []string{"d"}},
		{"e", "", []string{"e", "d"}},
	} {
		batch := &pgx.Batch{}
		receipt.InvocationID, receipt.IdentityOwnerID = step.invocationID, step.identityOwnerID
		ledger.QueueLabels(batch, receipt)
		require.NoError(t, db.SendBatch(t.Context(), pool, batch))
		sources, err := listSources(t.Context(), pool, receipt.CompanyID, receipt.HolderID)
		require.NoError(t, err)
		require.Len(t, sources, 1)
		assert.Equal(t, step.expectedIDs, sources[0].InvocationIDs)
		assert.Equal(t, step.identityOwnerID, sources[0].IdentityOwnerID)
	}
}
