package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
)

// This test uses a dedicated server, so that commits of other tests are not counted.
func TestOAuthAndStdioCallsAddNoCommits(t *testing.T) {
	t.Parallel()
	c := startServerOnDisk(t).createCompany(t)
	ledger, temporal := c.server.openLedger(t), c.server.dialTemporal(t)
	_, err := ledger.Exec(t.Context(), `
		CREATE SCHEMA probe;
		CREATE TABLE probe.writers (id xid8);
		CREATE FUNCTION probe.note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO probe.writers VALUES (pg_current_xact_id()); RETURN NULL; END';
		DO $$ DECLARE name text; BEGIN
			FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'public' LOOP
				EXECUTE format('CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON %I EXECUTE FUNCTION probe.note()', name);
			END LOOP;
		END $$`)
	require.NoError(t, err)
	agent, oauthServer, _ := c.setUpSharedNotes()
	c.createConnection("plain", `"transport": "remote_http", "config": {"url": %q}`, oauthServer.OpenURL)
	c.approveFaultyStdioServer("s").connect("", "")

	// Heartbeats and schedules can only increase a count, so the minimum over several calls is the cost of the call itself.
	measureCost := func(scope string) string {
		minCommits, minTasks := 1000, 1000
		for range 8 {
			_, err := ledger.Exec(t.Context(), `DELETE FROM probe.writers`)
			require.NoError(t, err)
			history := waitForCompletedHistory(t, temporal, agent.invokeAndWait(scope, `{}`).requireField("status", "succeeded").requireString("invocation_id"))
			var commitCount int
			require.NoError(t, ledger.QueryRow(t.Context(), `SELECT count(DISTINCT id::text) FROM probe.writers`).Scan(&commitCount))
			minCommits, minTasks = min(minCommits, commitCount), min(minTasks, len(filterEvents(history, enums.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)))
		}
		return fmt.Sprintf("%d commits, %d workflow task", minCommits, minTasks)
	}
	for _, scope := range []string{"plain.list_notes", "notes.list_notes", "s.get_pid"} {
		assert.Equal(t, "3 commits, 1 workflow task", measureCost(scope), scope)
	}
}
