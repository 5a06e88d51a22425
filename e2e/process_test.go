package e2e

import (
	"encoding/base64"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFirstStartAndMasterKeyValidation(t *testing.T) {
	t.Parallel()
	s := newServer(filepath.Join(t.TempDir(), strings.Repeat("a long directory name ", 6)))
	require.NoError(t, os.Mkdir(filepath.Dir(s.DataDir), 0o700))
	s.start(t)
	c := s.createCompany(t)
	anonymous := c.admin.withKey("")
	assert.JSONEq(t, `{"status":"ok"}`, anonymous.get("/api/health").requireOK().String())
	anonymous.get("/api/companies").requireStatus(http.StatusUnauthorized)
	for _, name := range []string{"admin.key", "master.key"} {
		info, err := os.Stat(filepath.Join(s.DataDir, name))
		require.NoError(t, err)
		assert.EqualValues(t, 0o600, info.Mode().Perm(), name)
	}

	signInPath := regexp.MustCompile(`/sign-in/\S+`).FindString(s.ReadLog())
	cookie := anonymous.get(signInPath).requireStatus(http.StatusSeeOther).Header.Get("Set-Cookie")
	assert.Contains(t, cookie, "HttpOnly")
	anonymous.get(signInPath).requireStatus(http.StatusUnauthorized)
	cookieClient := anonymous.withHeader("Cookie", strings.Split(cookie, ";")[0])
	assert.Contains(t, cookieClient.get("/").requireOK().String(), "/temporal/")
	cookieClient.withHeader("Sec-Fetch-Site", "same-site").post("/api/companies", `{"name": "Forged"}`).requireStatus(http.StatusForbidden)

	agent, wiki := c.setUpWiki(nil)
	id := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	agent.waitForResult(id)
	assert.Contains(t, cookieClient.get("/temporal/").requireOK().Header.Get("Content-Security-Policy"), "default-src")
	workflowPath := "/temporal/api/v1/namespaces/toolgate/workflows/" + id
	assert.Contains(t, cookieClient.get(workflowPath).requireOK().String(), "Invocation")
	anonymous.get(workflowPath).requireStatus(http.StatusUnauthorized)
	agent.get(workflowPath).requireStatus(http.StatusForbidden)
	c.createUser("owner").get(workflowPath).requireStatus(http.StatusForbidden)

	secondServer := newServer(t.TempDir(), "--data", s.DataDir)
	require.ErrorContains(t, secondServer.Start(), s.DataDir)

	require.NoError(t, s.Stop())
	masterKey := s.readDataFile(t, "master.key")
	require.NoError(t, os.Remove(filepath.Join(s.DataDir, "master.key")))
	require.ErrorContains(t, s.Start(), "the master key is missing")
	s.Env = []string{"TOOLGATE_MASTER_KEY=" + base64.StdEncoding.EncodeToString(make([]byte, 32))}
	require.ErrorContains(t, s.Start(), "the master key is not the one")
	s.Env = []string{"TOOLGATE_MASTER_KEY=" + masterKey}
	require.NoError(t, s.Start())
	agent.waitForResult(id).requireField("result.body.title", "Page 42")
	assert.Equal(t, 1, strings.Count(s.ReadLog(), "  "+s.URL+"/sign-in/"), "only the first start prints a link")
}

func TestScaledOutTopology(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	firstServer, secondServer, worker := cluster.startNode(t, "serve"), cluster.startNode(t, "serve"), cluster.startNode(t, "worker")
	c := firstServer.createCompany(t)
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{"note": "late `+cardNumber+`"}`))
	wiki := newFakeUpstream(t, sequenceHandlers(respondWithJSON(http.StatusOK, `{}`), respondWithJSON(http.StatusOK, `{}`), blockingHandler))
	c.connectHTTP("wiki", wiki, `, "timeoutMs": 600000`) // longer than the pause below
	c.allowAllTools()
	onFirst := c.createAgent()
	onSecond, onWorker := onFirst, onFirst
	onSecond.URL, onWorker.URL = secondServer.URL, worker.URL
	onWorker.get("/api/health").requireOK()
	onWorker.get("/api/agents/me").requireStatus(http.StatusNotFound)

	invocationIDs := runConcurrently(20, func(i int) string {
		return []agent{onFirst, onSecond}[i%2].withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	})
	assert.Len(t, slices.Compact(invocationIDs), 1)
	onSecond.waitForSingleResult(invocationIDs[0]).requireField("status", "succeeded")

	c.createApprovalPolicy("wiki.write")
	id, requestID := onSecond.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval() // a policy that is created on one replica applies immediately on the other
	c.approveAndWait(c.admin, requestID).requireOK().requireField("status", "executed")
	onSecond.waitForSingleResult(id).requireField("status", "succeeded")

	// If a process is paused until its lease expires, another process completes the call, and the late response does not change the result.
	c.createCardFilter("mask", "")
	id = onFirst.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	wiki.waitForRequests(t, 3)
	firstServer.Pause()
	defer firstServer.Signal(syscall.SIGCONT)
	release()
	onSecond.waitForResult(id).requireField("error.code", "outcome_unknown")
	firstServer.Signal(syscall.SIGCONT)
	waitUntil(t, "the late response was audited", func() bool { return slices.Contains(c.listAuditActions(id), "tool_gateway.late_answer") })
	onFirst.waitForSingleResult(id).requireField("error.code", "outcome_unknown")
	audit := c.queryAudit(c.admin, "invocationId="+id).requireOK().String()
	assert.Contains(t, audit, "late [REDACTED]", "a result filter applies to a late response")
	assert.NotContains(t, audit, cardNumber)
	assert.Len(t, wiki.listRequests(), 3)
}

func TestDemo(t *testing.T) {
	t.Parallel()
	for name, testCase := range map[string]struct {
		args             []string
		stdin, editCount string
	}{
		"with --yes": {args: []string{"--yes"}, editCount: "1"},
		"declined":   {stdin: "maybe\nN\r\n", editCount: "0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			demo := exec.CommandContext(t.Context(), binaryPath, append([]string{"demo"}, testCase.args...)...)
			demo.Stdin = strings.NewReader(testCase.stdin)
			output, err := demo.CombinedOutput()
			require.NoError(t, err, "%s", output)
			assert.Regexp(t, `(?s)allow \(.*Release checklist.*deny \(deny_policy_block.*require_approval.*edits received: `+testCase.editCount+`.*edits received: `+testCase.editCount+`\n`, string(output))
			assert.NoDirExists(t, regexp.MustCompile(`\S*toolgate-demo-\S+`).FindString(string(output)))
		})
	}
}

func TestWorkerOfPublicGatewayDeniesLoopbackEgress(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	cluster.startNode(t, "worker")
	gateway := cluster.startNode(t, "serve", "--public-url", "https://toolgate.example.com")
	c, wiki := gateway.createCompany(t), newFakeUpstream(t, nil)
	c.connectHTTP("wiki", wiki, "")
	c.createApprovalPolicy("wiki.write")
	c.allowAllTools()
	id, _ := c.createAgent().invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	require.NoError(t, gateway.Stop()) // so that only the worker can send it

	ledger := cluster.services.openLedger(t)
	_, err := ledger.Exec(t.Context(), `UPDATE invocations SET status = 'authorized', due_at = now() WHERE id = $1`, id)
	require.NoError(t, err)
	require.NoError(t, cluster.services.dialTemporal(t).SignalWorkflow(t.Context(), id, "", "approve", nil))
	var code string
	waitUntil(t, "the call completed", func() bool {
		return ledger.QueryRow(t.Context(), `SELECT error_code FROM invocations WHERE id = $1 AND ended_at IS NOT NULL`, id).Scan(&code) == nil
	})
	assert.Equal(t, "deny_egress", code)
	assert.Empty(t, wiki.listRequests())
}
