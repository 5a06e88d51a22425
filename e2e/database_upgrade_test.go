//go:build upgrades

package e2e

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
	"toolgate/internal/embedded/postgres"
	"toolgate/internal/platform/db"
)

// findTwoInstallations returns the default installation and the one from `scripts/postgres.sh second`, in order of version.
func findTwoInstallations(t *testing.T) (older, newer postgres.Installation) {
	older, err := postgres.FindInstallation(t.Context(), 0)
	require.NoError(t, err)
	dir := "/opt/toolgate/postgres-second/bin"
	if os.Geteuid() != 0 {
		dir = filepath.Join(os.Getenv("HOME"), ".cache/toolgate/postgres-second/bin")
	}
	newer, ok := postgres.InspectInstallation(t.Context(), dir)
	require.True(t, ok && newer.Major != older.Major, "this test needs a second PostgreSQL version: run scripts/postgres.sh second")
	if newer.Major < older.Major {
		return newer, older
	}
	return older, newer
}

func TestEmbeddedPostgresMajorUpgrade(t *testing.T) {
	t.Parallel()
	older, newer := findTwoInstallations(t)
	onlyOlder, onlyNewer := []string{"TOOLGATE_POSTGRES_BIN=" + older.Dir}, []string{"TOOLGATE_POSTGRES_BIN=" + newer.Dir}
	bothVersions := []string{"TOOLGATE_POSTGRES_BIN=" + older.Dir + ":" + newer.Dir}
	parent := filepath.Join(t.TempDir(), `a "quoted" $name`)
	require.NoError(t, os.Mkdir(parent, 0o700))
	s := newServer(parent)
	s.Env = onlyOlder
	s.start(t)
	upgradeArgs := []string{"admin", "upgrade-postgres", "--data", s.DataDir}
	getPath := func(name string) string { return filepath.Join(s.DataDir, "postgres", name) }

	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	completedID := agent.withIdempotencyKey("ended").invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")
	agent.waitForResult(completedID)
	c.createApprovalPolicy("wiki.write")
	pendingID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	waitForTimers(t, s.dialTemporal(t), pendingID, 1)
	head := c.admin.get(c.path + "/audit/head").requireOK().requireString("head")
	s.execSQL(t, `ALTER SYSTEM SET work_mem = '5MB'`)
	requireCommandError(t, "another Toolgate is using the data directory", bothVersions, upgradeArgs...)
	require.NoError(t, s.Stop())

	requireCommandError(t, "apt install postgresql-"+strconv.Itoa(older.Major), onlyNewer, upgradeArgs...)
	assert.Contains(t, requireCommandSuccess(t, onlyOlder, upgradeArgs...), "no newer version is installed")
	runProgram(t, older.GetProgramPath("pg_checksums"), "--disable", "--pgdata", getPath("data")) // as in the first release's clusters
	runProgram(t, "cp", "-Rp", getPath("data"), getPath("copy"))

	// Send SIGKILL while pg_upgrade runs a server on the new cluster. The old cluster must remain usable.
	killedUpgrade := instance.NewCommand(t.Context(), binaryPath, bothVersions, upgradeArgs...)
	require.NoError(t, killedUpgrade.Start())
	waitUntil(t, "pg_upgrade started the new cluster", func() bool {
		_, err := os.Stat(getPath("draft/postmaster.opts"))
		_, logErr := os.Stat(getPath("draft/pg_upgrade_output.d"))
		_, pidErr := os.Stat(getPath("draft/postmaster.pid"))
		return err == nil && logErr == nil && pidErr == nil
	})
	require.NoError(t, killedUpgrade.Process.Kill())
	require.Error(t, killedUpgrade.Wait())
	requireCommandSuccess(t, onlyOlder, "backup", "--data", s.DataDir, filepath.Join(t.TempDir(), "backup"))
	assert.NoDirExists(t, getPath("draft"))

	assert.Contains(t, requireCommandSuccess(t, bothVersions, upgradeArgs...), "to "+strconv.Itoa(newer.Major))
	assert.NoDirExists(t, getPath("retired"))

	// A crash after the commit leaves the old cluster in either "data" or "retired".
	require.NoError(t, os.Rename(getPath("data"), getPath("upgraded")))
	require.NoError(t, os.Rename(getPath("copy"), getPath("data")))
	assert.Contains(t, requireCommandSuccess(t, onlyNewer, upgradeArgs...), "no newer version is installed")
	require.NoError(t, os.Rename(getPath("data"), getPath("upgraded")))
	require.NoError(t, os.Mkdir(getPath("retired"), 0o700))

	s.Env = onlyNewer
	require.NoError(t, s.Start())
	assert.NoDirExists(t, getPath("retired"))
	settings, err := db.QueryValue[string](t.Context(), s.openLedger(t), `
		SELECT concat_ws(' ', current_setting('server_version_num')::int / 10000, current_setting('data_checksums'), current_setting('work_mem'))`)
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(newer.Major)+" on 5MB", settings)
	assert.Equal(t, completedID, agent.withIdempotencyKey("ended").invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow"))
	c.getActionRequest(c.admin, requestID).requireField("request.status", "pending").requireField("request.possiblyRun", "false")
	waitForTimers(t, s.dialTemporal(t), pendingID, 1)
	c.postDecision(c.admin, "approve", requestID).requireOK()
	agent.waitForSingleResult(pendingID).requireField("status", "succeeded")
	assert.Len(t, wiki.listRequests(), 2)
	assert.Empty(t, listRestoreCauses(c))
	verifyAuditChain(c, head).requireField("intact", "true")
}
