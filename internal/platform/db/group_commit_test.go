package db_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

// sendAsOneGroup sends each statement as a batch, all in one group, and returns a result channel for each.
func sendAsOneGroup(t *testing.T, pool *pgxpool.Pool, statements ...*pgx.QueuedQuery) (results []chan error) {
	g := db.NewGroupCommitter(pool)
	release := db.DelayBatch(g, len(statements))
	for _, statement := range statements {
		result := make(chan error, 1)
		results = append(results, result)
		go func() { result <- g.SendBatch(t.Context(), &pgx.Batch{QueuedQueries: []*pgx.QueuedQuery{statement}}) }()
	}
	release()
	return results
}

func createTestTable(t *testing.T) (pool *pgxpool.Pool, newInsert func(any) *pgx.QueuedQuery) {
	pool = testdb.NewPool(t)
	_, err := pool.Exec(t.Context(), `CREATE TABLE test_rows (id integer PRIMARY KEY CHECK (id > 0), transaction_id text DEFAULT pg_current_xact_id())`)
	require.NoError(t, err)
	return pool, func(id any) *pgx.QueuedQuery {
		return &pgx.QueuedQuery{SQL: `INSERT INTO test_rows VALUES ($1) ON CONFLICT DO NOTHING`, Arguments: []any{id}}
	}
}

func TestConcurrentBatchesShareOneCommit(t *testing.T) {
	pool, newInsert := createTestTable(t)
	for _, result := range sendAsOneGroup(t, pool, newInsert(1), newInsert(2), newInsert(3)) {
		require.NoError(t, <-result)
	}
	rowsPerTransaction, err := db.QueryValues[int](t.Context(), pool, `SELECT count(*) FROM test_rows GROUP BY transaction_id`)
	require.NoError(t, err)
	assert.Equal(t, []int{3}, rowsPerTransaction)
}

func TestInvalidBatchDoesNotFailItsGroup(t *testing.T) {
	for name, invalidValue := range map[string]any{"constraint violation": -1, "encoding error": struct{}{}} {
		t.Run(name, func(t *testing.T) {
			pool, newInsert := createTestTable(t)
			results := sendAsOneGroup(t, pool, newInsert(1), newInsert(invalidValue), newInsert(2))
			assert.NoError(t, <-results[0])
			assert.True(t, db.IsNotCommitted(<-results[1]))
			assert.NoError(t, <-results[2])
			insertedIDs, err := db.QueryValues[int](t.Context(), pool, `SELECT id FROM test_rows ORDER BY id`)
			require.NoError(t, err)
			assert.Equal(t, []int{1, 2}, insertedIDs)
		})
	}
}

func TestLockWaitDoesNotBlockOtherBatches(t *testing.T) {
	pool, newInsert := createTestTable(t)
	lockingTx, err := pool.Begin(t.Context())
	require.NoError(t, err)
	defer func() { _ = lockingTx.Rollback(context.Background()) }()
	_, err = lockingTx.Exec(t.Context(), `INSERT INTO test_rows VALUES (1)`)
	require.NoError(t, err)

	results := sendAsOneGroup(t, pool, newInsert(1), newInsert(2))
	assert.NoError(t, <-results[1])
	assert.Empty(t, results[0])
	require.NoError(t, lockingTx.Rollback(t.Context()))
	assert.NoError(t, <-results[0])
}
