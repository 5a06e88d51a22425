package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The subtests run sequentially on one Temporal server, each with a separate database.
func TestExternalDatabaseFaults(t *testing.T) {
	t.Parallel()
	services := newServices(createDatabaseDir(t))
	services.Env = []string{"TOOLGATE_POSTGRES_BIN=" + newInstallationWithoutFsync(t)}
	temporal := startCluster(t, services)

	t.Run("FsyncOff", func(t *testing.T) {
		s := newServer(t.TempDir())
		s.Env = temporal.env
		t.Cleanup(func() { _ = s.Stop() })
		require.ErrorContains(t, s.Start(), "set fsync=on, or pass --allow-fsync-off")
		temporal.startNode(t, "serve", "--allow-fsync-off").createCompany(t).admin.get("/api/health").requireOK()
	})
	for name, test := range map[string]func(*testing.T, *externalDatabase, *cluster){
		"AsynchronousCommit":    testAsynchronousCommit,
		"PointInTimeRecovery":   testPointInTimeRecovery,
		"AsynchronousFailover":  testAsynchronousFailover,
		"SynchronousFailover":   testSynchronousFailover,
		"SnapshotOfTheDatabase": testExternalSnapshot,
	} {
		t.Run(name, func(t *testing.T) {
			database := newExternalDatabase(t)
			test(t, database, database.attachTo(temporal))
		})
	}
}

func testAsynchronousCommit(t *testing.T, database *externalDatabase, cluster *cluster) {
	database.execSQL(`ALTER DATABASE ledger SET synchronous_commit = off`)
	c := cluster.startNode(t, "serve").createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	database.execSQL(`
		CREATE TABLE observed (setting text);
		CREATE FUNCTION observe() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
			AS $$ BEGIN INSERT INTO observed VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
		CREATE TRIGGER observe AFTER INSERT OR UPDATE ON invocations FOR EACH ROW EXECUTE FUNCTION observe()`)
	agent.waitForSingleResult(agent.invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")).requireField("status", "succeeded")
	assert.Equal(t, "on", database.execSQL(`SELECT string_agg(DISTINCT setting, ',') FROM observed`))

	// A configuration reload makes the open connections read-only.
	database.execSQL(`ALTER SYSTEM SET default_transaction_read_only = on`)
	database.execSQL(`SELECT pg_reload_conf()`)
	waitUntil(t, "the database was read-only", func() bool { return database.execSQL(`SHOW transaction_read_only`) == "on" })
	agent.withIdempotencyKey("retried").invoke("wiki.write", wiki.formatWrite(`2`)).requireStatus(http.StatusServiceUnavailable).
		requireField("error.retryable", "true")
	c.admin.get("/api/health").requireStatus(http.StatusServiceUnavailable)
	database.execSQL(`ALTER SYSTEM RESET default_transaction_read_only`)
	database.execSQL(`SELECT pg_reload_conf()`)
	retryResponse := retryUntilStatus(t, http.StatusAccepted, func() apiResponse {
		return agent.withIdempotencyKey("retried").invoke("wiki.write", wiki.formatWrite(`2`))
	})
	agent.waitForSingleResult(retryResponse.requireAccepted("allow")).requireField("status", "succeeded")
	assert.Empty(t, listRestoreCauses(c))
}

// The recovery target is between a write's admission and its claim. Toolgate is stopped during the recovery.
func testPointInTimeRecovery(t *testing.T, database *externalDatabase, cluster *cluster) {
	s := cluster.startNode(t, "serve")
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	database.execSQL(`
		CREATE FUNCTION create_restore_point() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
			AS $$ BEGIN PERFORM pg_create_restore_point('before_claim'); RETURN NULL; END $$;
		CREATE TRIGGER create_restore_point AFTER UPDATE ON invocations FOR EACH ROW WHEN (OLD.status = 'pending') EXECUTE FUNCTION create_restore_point()`)
	database.takeBaseBackup()
	id := agent.withIdempotencyKey("once").invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")
	agent.waitForResult(id).requireField("status", "succeeded")
	require.NoError(t, s.Stop())

	database.replaceWithBaseBackup()
	database.startRecovery("recovery.signal", "restore_command = 'cp ../lost/pg_wal/%f %p'\nrecovery_target_name = before_claim\nrecovery_target_action = promote\n")
	waitUntil(t, "recovery completed", func() bool { return database.execSQL(`SELECT pg_is_in_recovery()`) == "f" })
	require.Equal(t, "pending", database.execSQL(`SELECT status FROM invocations`))

	require.NoError(t, s.Start())
	triggerSchedule(t, cluster.services, "reconcile")
	result := agent.waitForSingleResult(id)
	require.Len(t, wiki.listRequests(), 1)
	result.requireField("error.code", "outcome_unknown").requireField("error.details.cause", "restored_from_backup")
	assert.Equal(t, id, agent.withIdempotencyKey("once").invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow"))

	require.NoError(t, s.Stop())
	require.NoError(t, s.Start())
	assert.Equal(t, []string{"timeline_changed"}, listRestoreCauses(c), "a restart must not duplicate the event")
}

// A lagging replica is promoted while two Toolgate processes are running.
func testAsynchronousFailover(t *testing.T, database *externalDatabase, cluster *cluster) {
	c := cluster.startNode(t, "serve").createCompany(t)
	secondReplica := cluster.startNode(t, "serve")
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
	agent, wiki := c.setUpWiki(blockingHandler)
	idempotentUpstream, approvalUpstream := newFakeUpstream(t, blockingHandler), newFakeUpstream(t, nil)
	c.connectHTTP("resendable", idempotentUpstream, `, "idempotencyHeader": "Idempotency-Key"`)
	c.connectHTTP("asked", approvalUpstream, "")
	c.createApprovalPolicy("asked.write")
	runningID := agent.invoke("resendable.write", idempotentUpstream.formatWrite(`1`)).requireAccepted("allow")
	pendingID, requestID := agent.invoke("asked.write", approvalUpstream.formatWrite(`2`)).requirePendingApproval()
	idempotentUpstream.waitForRequests(t, 1)
	database.takeBaseBackup()

	// The replica lacks the following commits: a running call, a completed approved call, and a policy that the first process has cached.
	rolledBackID := agent.withIdempotencyKey("lost").invoke("wiki.write", wiki.formatWrite(`3`)).requireAccepted("allow")
	wiki.waitForRequests(t, 1)
	c.postDecision(c.admin, "approve", requestID).requireOK()
	agent.waitForResult(pendingID).requireField("status", "succeeded")
	c.createApprovalPolicy("wiki.read")
	agent.invoke("wiki.read", wiki.formatRead()).requirePendingApproval()

	database.replaceWithBaseBackup()
	database.startRecovery("standby.signal", "")
	agent.invoke("wiki.write", wiki.formatWrite(`4`)).requireStatus(http.StatusServiceUnavailable).requireField("error.retryable", "true")
	c.admin.get("/api/health").requireStatus(http.StatusServiceUnavailable)
	requireCommandSuccess(t, cluster.env, "backup", filepath.Join(t.TempDir(), "from-standby.backup"))

	require.Equal(t, "t", database.execSQL(`SELECT pg_promote()`))
	onSecond := c.admin
	onSecond.URL = secondReplica.URL
	for _, admin := range []client{c.admin, onSecond} {
		retryUntilStatus(t, http.StatusOK, func() apiResponse { return admin.get("/api/health") })
	}
	assert.Equal(t, rolledBackID, agent.withIdempotencyKey("lost").invoke("wiki.write", wiki.formatWrite(`3`)).requireAccepted("allow"))
	release()
	c.getActionRequest(c.admin, requestID).requireField("request.status", "pending").requireField("request.possiblyRun", "true")
	triggerSchedule(t, cluster.services, "reconcile")
	for _, id := range []string{runningID, rolledBackID} {
		agent.waitForSingleResult(id).requireField("error.code", "outcome_unknown").requireField("error.details.cause", "restored_from_backup")
	}
	assert.Equal(t, []int{1, 1, 1}, []int{len(wiki.listRequests()), len(idempotentUpstream.listRequests()), len(approvalUpstream.listRequests())})
	assert.Equal(t, []string{"timeline_changed"}, listRestoreCauses(c))

	// If rollback handling did not increment config_version, this change would reuse the version of the cached policy.
	c.createApprovalPolicy("asked.read")
	agent.invoke("asked.read", approvalUpstream.formatRead()).requirePendingApproval()
	agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
}

func testSynchronousFailover(t *testing.T, database *externalDatabase, cluster *cluster) {
	require.NoError(t, cluster.startNode(t, "worker").Stop()) // stores the first timeline
	c := cluster.startNode(t, "serve", "--synchronous-replicas").createCompany(t)
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
	agent, wiki := c.setUpWiki(blockingHandler)
	runningID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")
	wiki.waitForRequests(t, 1)

	database.stop()
	database.startRecovery("standby.signal", "")
	require.Equal(t, "t", database.execSQL(`SELECT pg_promote()`))
	release()
	retryUntilStatus(t, http.StatusOK, func() apiResponse { return c.admin.get("/api/health") })
	assert.NotContains(t, agent.waitForSingleResult(runningID).String(), "restored_from_backup")
	assert.Empty(t, listRestoreCauses(c))
}

func testExternalSnapshot(t *testing.T, database *externalDatabase, cluster *cluster) {
	requireCommandError(t, "contains no Toolgate ledger", cluster.env, "admin", "mark-restored")
	s := cluster.startNode(t, "serve")
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	_, requestID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	require.NoError(t, s.Stop())

	assert.Contains(t, requireCommandSuccess(t, cluster.env, "admin", "mark-restored"), "possibly run: 1")
	require.NoError(t, s.Start())
	c.getActionRequest(c.admin, requestID).requireField("request.possiblyRun", "true")
	assert.Equal(t, []string{"operator"}, listRestoreCauses(c))

	// A logical dump that is loaded into a new database is detected without mark-restored.
	require.NoError(t, s.Stop())
	database.copyIntoNewDatabase()
	require.NoError(t, s.Start())
	assert.ElementsMatch(t, []string{"operator", "database_replaced"}, listRestoreCauses(c))
}

func TestMarkRestoredOnEmbeddedSnapshot(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	id, _ := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	waitForTimers(t, s.dialTemporal(t), id, 1)
	// The API cannot leave a call authorized but unsent during a snapshot, so the state is set in SQL.
	s.execSQL(t, `
		WITH approved AS (UPDATE invocations SET status = 'authorized', due_at = now() + interval '1 hour' WHERE id = $1)
		UPDATE action_requests SET status = 'approved' WHERE invocation_id = $1`, id)
	require.NoError(t, s.Stop())
	snapshot := filepath.Join(createDatabaseDir(t), "snapshot")
	runProgram(t, "cp", "-Rp", s.DataDir, snapshot)
	require.NoError(t, os.RemoveAll(s.DataDir))
	require.NoError(t, os.Rename(snapshot, s.DataDir))

	requireCommandError(t, "found no embedded database", nil, "admin", "mark-restored", "--data", snapshot)
	assert.Contains(t, requireCommandSuccess(t, nil, "admin", "mark-restored", "--data", s.DataDir), "outcome_unknown: 1")
	require.NoError(t, s.Start())
	triggerSchedule(t, s, "reconcile")
	agent.waitForSingleResult(id).requireField("error.code", "outcome_unknown").requireField("error.details.cause", "restored_from_backup")
	assert.Empty(t, wiki.listRequests())
	assert.Equal(t, []string{"operator"}, listRestoreCauses(c))
}

// listRestoreCauses returns details.cause of each of the company's instance.restored events.
func listRestoreCauses(c *company) []string {
	return c.queryAudit(c.admin, "").requireOK().getStrings(`events.#(action=="instance.restored")#.details.cause`)
}
