package db_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/platform/db"
)

func TestListColumnsOmitsFieldsWithoutColumn(t *testing.T) {
	type embedded struct{ TimeoutMs int }
	type row struct {
		ID, CompanyID string
		embedded
		MemberUserIDs []string
		URLPath       string `db:"url_path"`
		Ignored       string `db:"-"`
		RowCount      int
		unexported    bool //nolint:unused // the test asserts that the list omits it
	}
	assert.Equal(t, "t.id, t.company_id, t.timeout_ms, t.member_user_ids, t.url_path", db.ListColumns[row]("t", "row_count"))
}
