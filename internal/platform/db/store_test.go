package db_test

import (
	"errors"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/db"
	"toolgate/internal/testdb"
)

func TestMain(m *testing.M) { testdb.RunTests(m) }

func TestAfterCommitHookRunsAfterOutermostCommit(t *testing.T) {
	pool := testdb.NewPool(t)
	for _, outcome := range []error{nil, errors.New("rolled back")} {
		hookRan := false
		err := db.RunInTx(t.Context(), pool, func(outer pgx.Tx) error {
			assert.NoError(t, db.RunInTx(t.Context(), outer, func(inner pgx.Tx) error {
				db.AfterCommit(inner, func() { hookRan = true })
				return nil
			}))
			assert.False(t, hookRan)
			return outcome
		})
		assert.Equal(t, outcome, err)
		assert.Equal(t, outcome == nil, hookRan)
	}
}
