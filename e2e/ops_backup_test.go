package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
	temporal "go.temporal.io/sdk/client"

	"toolgate/e2e/instance"
)

// runCommand runs toolgate with args and env, and returns its combined output.
func runCommand(t *testing.T, env []string, args ...string) (string, error) {
	output, err := instance.NewCommand(t.Context(), binaryPath, env, args...).CombinedOutput()
	return string(output), err
}

func requireCommandSuccess(t *testing.T, env []string, args ...string) string {
	t.Helper()
	output, err := runCommand(t, env, args...)
	require.NoError(t, err, output)
	return output
}

func requireCommandError(t *testing.T, expectedOutput string, env []string, args ...string) {
	t.Helper()
	output, err := runCommand(t, env, args...)
	require.Error(t, err, output)
	assert.Contains(t, output, expectedOutput)
}

func triggerSchedule(t *testing.T, s *server, id string) {
	t.Helper()
	handle := s.dialTemporal(t).ScheduleClient().GetHandle(t.Context(), id)
	waitUntil(t, "the schedule was triggered", func() bool {
		return handle.Trigger(t.Context(), temporal.ScheduleTriggerOptions{Overlap: enums.SCHEDULE_OVERLAP_POLICY_BUFFER_ONE}) == nil
	})
}

// The ledger is restored from an embedded instance into a scaled-out one, and then into another embedded one.
func TestRestoreCausesNoDuplicateEffects(t *testing.T) {
	t.Parallel()
	original := startServer(t)
	c := original.createCompany(t)
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
	agent, wiki := c.setUpWiki(sequenceHandlers(respondWithJSON(http.StatusOK, `{"page": 1}`), blockingHandler))
	approvalUpstream := newFakeUpstream(t, nil)
	c.connectHTTP("asked", approvalUpstream, "")
	c.createApprovalPolicy("asked.write")
	idempotentUpstream := newFakeUpstream(t, blockingHandler)
	c.connectHTTP("keyed", idempotentUpstream, `, "idempotencyHeader": "Idempotency-Key"`)

	completedID := agent.withIdempotencyKey("ended").invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")
	agent.waitForResult(completedID)
	runningID := agent.withIdempotencyKey("running").invoke("wiki.write", wiki.formatWrite(`2`)).requireAccepted("allow")
	idempotentID := agent.invoke("keyed.write", idempotentUpstream.formatWrite(`3`)).requireAccepted("allow")
	pendingID, requestID := agent.invoke("asked.write", approvalUpstream.formatWrite(`4`)).requirePendingApproval()
	wiki.waitForRequests(t, 2)
	idempotentUpstream.waitForRequests(t, 1)
	// The API cannot leave a call in status authorized or pending during a backup, so these states are set in SQL.
	approvedID, _ := agent.invoke("asked.write", approvalUpstream.formatWrite(`5`)).requirePendingApproval()
	admittedID, _ := agent.withIdempotencyKey("admitted").invoke("asked.write", approvalUpstream.formatWrite(`6`)).requirePendingApproval()
	waitForTimers(t, original.dialTemporal(t), approvedID, 1)
	waitForTimers(t, original.dialTemporal(t), admittedID, 1)
	original.execSQL(t, `
		WITH approved AS (UPDATE invocations SET status = 'authorized' WHERE id = $1),
			approved_request AS (UPDATE action_requests SET status = 'approved' WHERE invocation_id = $1),
			deleted_request AS (DELETE FROM action_requests WHERE invocation_id = $2)
		UPDATE invocations SET status = 'pending', decision = NULL, action_request_id = NULL WHERE id = $2`, approvedID, admittedID)
	requestPath := "/api/tool-gateway/action-requests/" + requestID + "?companyId=" + c.id
	c.admin.get(requestPath).requireField("request.possiblyRun", "false")
	head := c.admin.get(c.path + "/audit/head").requireOK().requireString("head")

	file := filepath.Join(t.TempDir(), "first.backup")
	requireCommandSuccess(t, nil, "backup", "--data", original.DataDir, file)
	release()
	agent.waitForResult(runningID).requireField("status", "succeeded")
	masterKeyEnv := "TOOLGATE_MASTER_KEY=" + original.readDataFile(t, "master.key")
	info, err := os.Stat(file)
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode().Perm())
	requireCommandError(t, "never overwrites", nil, "backup", "--data", original.DataDir, file)
	requireCommandError(t, "not empty", nil, "restore", "--data", original.DataDir, file)
	require.NoError(t, original.Stop())
	requireCommandError(t, "not empty", nil, "restore", "--data", original.DataDir, file)

	cluster, dataDir := newCluster(t), filepath.Join(t.TempDir(), "data")
	requireCommandError(t, "is sealed with master key", cluster.env, "restore", "--data", dataDir, file)
	cluster.env = append(cluster.env, masterKeyEnv)
	assert.Regexp(t, `outcome_unknown: 4\n.*possibly run: 1\n.*admin\.key`, requireCommandSuccess(t, cluster.env, "restore", "--data", dataDir, file))
	scaledOutNode := cluster.startNode(t, "serve", "--data", dataDir)
	agent.URL, c.admin.URL = scaledOutNode.URL, scaledOutNode.URL
	triggerSchedule(t, cluster.services, "reconcile")

	for _, id := range []string{runningID, idempotentID, approvedID, admittedID} {
		agent.waitForSingleResult(id).requireField("error.code", "outcome_unknown").requireField("error.details.cause", "restored_from_backup")
	}
	assert.Equal(t, completedID, agent.withIdempotencyKey("ended").invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow"))
	assert.Equal(t, runningID, agent.withIdempotencyKey("running").invoke("wiki.write", wiki.formatWrite(`2`)).requireAccepted("allow"))
	assert.Equal(t, admittedID, agent.withIdempotencyKey("admitted").invoke("asked.write", approvalUpstream.formatWrite(`6`)).requireAccepted("allow"))
	c.admin.get(requestPath).requireField("request.status", "pending").requireField("request.possiblyRun", "true")
	assert.Contains(t, c.getPage("/approvals/"+requestID), "may have run already")
	assert.Contains(t, requireCommandSuccess(t, nil, "approvals", "show", requestID, "--data", dataDir, "--company", c.id), "may have run already")
	assert.Equal(t, []int{2, 1, 0}, []int{len(wiki.listRequests()), len(idempotentUpstream.listRequests()), len(approvalUpstream.listRequests())})

	file = filepath.Join(t.TempDir(), "second.backup")
	requireCommandSuccess(t, cluster.env, "backup", file)
	require.NoError(t, scaledOutNode.Stop())
	embeddedServer := newServer(createDatabaseDir(t))
	requireCommandError(t, "the master key is needed", nil, "restore", "--data", embeddedServer.DataDir, file)
	embeddedServer.Env = []string{masterKeyEnv}
	requireCommandSuccess(t, embeddedServer.Env, "restore", "--data", embeddedServer.DataDir, file)
	embeddedServer.start(t)
	agent.URL, c.admin.URL, c.admin.Key = embeddedServer.URL, embeddedServer.URL, embeddedServer.readDataFile(t, "admin.key")

	agent.waitForSingleResult(completedID).requireField("result.body.page", "1")
	c.postDecision(c.admin, "approve", requestID).requireOK()
	agent.waitForSingleResult(pendingID).requireField("status", "succeeded")
	require.Len(t, approvalUpstream.listRequests(), 1)
	assert.Equal(t, approvalUpstream.key, approvalUpstream.listRequests()[0].Header.Get("X-API-Key"))
	assert.Equal(t, 2, strings.Count(c.queryAudit(c.admin, "").String(), `"instance.restored"`))
	verifyAuditChain(c, head).requireField("intact", "true")
}

func TestRestoreHidesUndecidedPersonalCalls(t *testing.T) {
	t.Parallel()
	original := startServer(t)
	c := original.createCompany(t)
	c.allowAllTools()
	caller, mail, auditor := c.createAgent(), newFakeUpstream(t, nil), c.createUser("operator")
	c.setPermissions(auditor.memberID, `{"permissionKey": "tools:view_audit"}`)
	connectionID := c.admin.createResource(c.toolsPath+"/connections", `{"name": "mail", "transport": "rest_api", "status": "active", "enabled": true,
		"credentialPolicy": "per_user", "config": {"allow": [%q]}}`, mail.URL)
	c.createApprovalPolicy("mail.write")
	startPersonalRun := func(member user) agent {
		member.createResource("/api/tool-connections/"+connectionID+"/grants/installations",
			`{"kind": "user", "credentialSecretRefs": [{"secretId": %q, "configPath": "credentials.authorization"}]}`,
			member.createResource(c.path+"/secrets", `{"name": %q, "value": "my-own-key"}`, member.id))
		return c.startRun(caller, member.id)
	}
	requestApproval := func(actor agent, key string) string {
		id, _ := actor.withIdempotencyKey(key).invoke("mail.write", mail.formatWrite(`"dear diary"`)).requirePendingApproval()
		waitForTimers(t, original.dialTemporal(t), id, 1)
		return id
	}
	original.execSQL(t, `
		CREATE SCHEMA probe;
		CREATE TABLE probe.admitted (id text, owner_id uuid);
		CREATE FUNCTION probe.note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO probe.admitted VALUES (NEW.id, NEW.identity_owner_id); RETURN NULL; END';
		CREATE TRIGGER note AFTER INSERT ON invocations FOR EACH ROW EXECUTE FUNCTION probe.note()`)
	expiredUser := c.createUser("operator")
	activeUserRun, expiredUserRun := startPersonalRun(c.createUser("operator")), startPersonalRun(expiredUser)
	firstID, earlierID, retryID := requestApproval(activeUserRun, "first"), requestApproval(expiredUserRun, "earlier"), requestApproval(expiredUserRun, "retry")
	original.execSQL(t, `
		WITH expired AS (UPDATE connection_grants SET status = 'needs_reauthorization' WHERE subject_user_id = $4)
		UPDATE invocations i SET status = 'pending', decision = NULL, retry_of = CASE WHEN id = $2 THEN $3 END,
			identity_owner_id = (SELECT owner_id FROM probe.admitted WHERE id = i.id) WHERE id IN ($1, $2)`,
		firstID, retryID, earlierID, expiredUser.id)
	channelReceiver := newFakeUpstream(t, nil)
	c.createChannel("webhook", channelReceiver.URL)

	file := filepath.Join(t.TempDir(), "backup")
	requireCommandSuccess(t, nil, "backup", "--data", original.DataDir, file)
	require.NoError(t, original.Stop())
	restored, _ := startRestoredServer(t, file, original.readDataFile(t, "master.key"))
	c.admin.URL, auditor.URL = restored.URL, restored.URL

	channelReceiver.waitForRequests(t, 2)
	for _, id := range []string{firstID, retryID} {
		assert.NotContains(t, fmt.Sprint(channelReceiver.listRequests()), id)
		assert.NotContains(t, c.queryAudit(auditor.client, "").requireOK().String(), id)
		assert.Contains(t, c.listAuditActions(id), "tool_gateway.call_failed")
	}
	assert.NotContains(t, fmt.Sprint(channelReceiver.listRequests()), "diary")
	assert.Empty(t, mail.listRequests())
}
