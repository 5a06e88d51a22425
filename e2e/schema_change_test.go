package e2e

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/api"
)

// During a rolling upgrade, the first new replica migrates the schema while the old replicas are running.
func TestAddedColumnsDoNotAffectRunningProcess(t *testing.T) {
	t.Parallel()
	s := startServerOnDisk(t)
	c := s.createCompany(t)
	c.admin.patch("/api/instance/settings/experimental", `{"enableSmokeLab": true}`).requireOK()
	caller := c.createAgent()
	objects := seedRouteFixtures(c, caller)
	getStatuses := func() map[string]int {
		statuses := map[string]int{}
		for _, r := range new(api.Server).ListRoutes() {
			if r.Method == http.MethodGet {
				statuses[r.Path] = c.admin.get(formatRoutePath(r, objects, c.id)).Status
			}
		}
		return statuses
	}
	expected := getStatuses()

	s.execSQL(t, `
		DO $$ DECLARE table_name text; BEGIN
			FOR table_name IN SELECT tablename FROM pg_tables WHERE schemaname = current_schema() LOOP
				EXECUTE format('ALTER TABLE %I ADD COLUMN added_by_next_release text', table_name);
				COMMIT;
			END LOOP;
		END $$`)

	assert.Equal(t, expected, getStatuses())
	c.postDecision(c.admin, "approve", objects["action-requests"]).requireOK()
	caller.waitForSingleResult(objects["invocationId"]).requireField("status", "succeeded")
	second := s.createCompany(t)
	seedRouteFixtures(second, second.createAgent())
	c.admin.get(c.path+"/audit/verify").requireOK().requireField("intact", "true")
}
