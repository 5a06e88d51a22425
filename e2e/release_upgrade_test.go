//go:build upgrades

// These tests run the binaries of released commits, which scripts/build-release.sh builds.

package e2e

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
)

var recordedCommit = flag.String("record-release", "", "the released `commit` whose backup TestRecordReleaseBackup writes")

func startRelease(t *testing.T, commit string, args ...string) *server {
	t.Helper()
	s := newServer(t.TempDir(), args...)
	var err error
	s.Binary, err = filepath.Abs(filepath.Join("..", ".cache", "releases", commit, "toolgate"))
	require.NoError(t, err)
	return s.start(t)
}

func TestUpgradeFromEveryRelease(t *testing.T) {
	for _, commit := range listReleases(t) {
		t.Run(commit+" after SIGTERM", func(t *testing.T) { testUpgrade(t, commit, func(s *server) { require.NoError(t, s.Stop()) }) })
		t.Run(commit+" after SIGKILL", func(t *testing.T) { testUpgrade(t, commit, func(s *server) { s.Kill() }) })
	}
}

func testUpgrade(t *testing.T, commit string, stop func(*server)) {
	t.Parallel()
	s, provider := startRelease(t, commit, "--drain", "1s"), newFakeUpstream(t, newReleaseProvider(t))
	state := seedRelease(t, s, provider)
	c, caller := state.newClients(t, s)

	node, err := exec.LookPath("node")
	require.NoError(t, err)
	script := getNpmServerScript(t, "filesystem")
	file := writeTempFile(t, "note.txt", "stored text")
	c.admin.createResource(c.toolsPath+"/stdio-templates", `{"templateId": "files", "name": "Files", "command": %q, "args": [%q, %q]}`, node, script,
		filepath.Dir(file))
	c.createConnection("files", `"transport": "local_stdio", "config": {"templateId": "files"}`)
	c.createApprovalPolicy("files.read_text_file")
	stdioID, stdioRequestID := caller.invoke("files.read_text_file", fmt.Sprintf(`{"path": %q}`, file)).requirePendingApproval()

	c.connectHTTP("slow", provider, "")
	c.connectHTTP("expiring", provider, "")
	c.createPolicy("require_approval", `"selectors": {"toolName": "expiring.write"}, "config": {"expiresInSeconds": 30}`)
	state.captureConfiguration(c)
	expiringID, _ := caller.invoke("expiring.write", provider.formatWrite(`"expiring"`)).requirePendingApproval()
	waitForTimers(t, s.dialTemporal(t), expiringID, 1)
	hangingCall := fmt.Sprintf(`{"method": "POST", "url": "%s/api/hang", "body": "in flight"}`, provider.URL)
	inFlightID := caller.withIdempotencyKey("in flight").invoke("slow.write", hangingCall).requireAccepted("allow")
	waitUntil(t, "the call reached the provider", func() bool { return len(provider.listRequestsContaining(0, "in flight")) > 0 })

	stop(s)
	s.Binary = binaryPath
	require.NoError(t, s.Start())

	caller.waitForSingleResult(expiringID).requireField("status", "expired")
	assert.NotEmpty(t, filterEvents(waitForCompletedHistory(t, s.dialTemporal(t), expiringID), enums.EVENT_TYPE_TIMER_FIRED))
	caller.waitForSingleResult(inFlightID).requireField("error.code", "outcome_unknown")
	caller.withIdempotencyKey("in flight").invoke("slow.write", hangingCall).requireStatus(http.StatusAccepted).requireField("invocation_id", inFlightID)
	c.postDecision(c.admin, "approve", stdioRequestID).requireOK()
	caller.waitForSingleResult(stdioID).requireField("result.content.0.text", "stored text")
	state.requireIntact(t, s, provider)

	// The workflow that the released binary started executed the call: a restarted workflow would have no timer.
	assert.NotEmpty(t, filterEvents(waitForCompletedHistory(t, s.dialTemporal(t), state.WaitingID), enums.EVENT_TYPE_TIMER_STARTED))
	assert.Len(t, provider.listRequestsContaining(0, "in flight"), 1)
	assert.Empty(t, provider.listRequestsContaining(0, "expiring"))
	assert.NotContains(t, strings.ToLower(s.ReadLog()), "nondeterministic")
}

func TestRecordReleaseBackup(t *testing.T) {
	require.NotEmpty(t, *recordedCommit, "-record-release is required")
	// The backup must stay valid in later years, so its retention periods and expiry times are about a century.
	s := startRelease(t, *recordedCommit, "--keep-results", "36500d", "--keep-audit", "36500d")
	state := seedRelease(t, s, serveReleaseProvider(t, "http://127.0.0.1:19471"))
	s.execSQL(t, `
		UPDATE tokens SET expires_at = expires_at + interval '100 years';
		UPDATE action_requests SET expires_at = expires_at + interval '100 years';
		UPDATE invocations SET expires_at = expires_at + interval '100 years', due_at = due_at + interval '100 years' WHERE ended_at IS NULL`)

	dir := filepath.Join(releasesDir, *recordedCommit)
	require.NoError(t, os.MkdirAll(dir, 0o755))
	output, err := exec.Command(s.Binary, "backup", "--data", s.DataDir, filepath.Join(dir, "backup")).CombinedOutput()
	require.NoError(t, err, "%s", output)
	text, err := json.Marshal(state, json.Deterministic(true), jsontext.WithIndent("  "))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "state.json"), append(text, '\n'), 0o644))
}
