package e2e

import (
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	temporal "go.temporal.io/sdk/client"

	"toolgate/workflows"
)

const fastPathsMetricPattern = `toolgate_temporal_fast_paths_enabled\{server_version="(\d+)\.(\d+)\.\d+"\} `

func TestCallsRunWithFastPathsDisabledAndResumeWithThemEnabled(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--metrics-listen", "127.0.0.1:0", "--disable-temporal-fast-paths")
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	for _, id := range runConcurrently(20, func(int) string { return agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow") }) {
		agent.waitForSingleResult(id).requireField("status", "succeeded")
	}
	c.createApprovalPolicy("wiki.write")
	firstID, firstRequestID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	secondID, secondRequestID := agent.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	c.approveAndWait(c.admin, firstRequestID).requireOK()
	agent.waitForSingleResult(firstID).requireField("status", "succeeded")
	metrics := s.getMetrics(t)
	assert.Regexp(t, fastPathsMetricPattern+"0\n", metrics)
	assert.NotRegexp(t, `toolgate_temporal_fallbacks_total\S* [1-9]`, metrics)

	require.NoError(t, s.Stop())
	s.Args = append(s.Args, "--disable-temporal-fast-paths=false")
	require.NoError(t, s.Start())
	c.approveAndWait(c.admin, secondRequestID).requireOK()
	agent.waitForSingleResult(secondID).requireField("status", "succeeded")
	assert.Len(t, wiki.listRequests(), 22)
	assert.Regexp(t, fastPathsMetricPattern+"1\n", s.getMetrics(t), "after upgrading Temporal, check the fast paths and update serverversion.fastPathsTestedVersion")
	temporalClient := s.dialTemporal(t)
	waitUntil(t, "a fallback was counted", func() bool { // reusing a workflow ID falls back to Temporal's default store
		_, err := temporalClient.ExecuteWorkflow(t.Context(), temporal.StartWorkflowOptions{ID: "reused", TaskQueue: workflows.CallQueue}, workflows.ReconcileName)
		require.NoError(t, err)
		return regexp.MustCompile(`toolgate_temporal_fallbacks_total\S* [1-9]`).MatchString(s.getMetrics(t))
	})
}

func TestEmbeddedTemporalDisablesTelemetryAndNewsFetch(t *testing.T) {
	t.Parallel()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer func() { _ = listener.Close() }()
	var connectionCount atomic.Int32
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			connectionCount.Add(1)
			_ = conn.Close()
		}
	}()

	s, collectorURL := newServices(createDatabaseDir(t)), "http://"+listener.Addr().String()
	for _, variables := range [][]string{
		{"OTEL_TRACES_EXPORTER=console"},
		{"OTEL_TRACES_EXPORTER=otlp", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc"},
	} {
		s.Env = append(variables, "OTEL_EXPORTER_OTLP_ENDPOINT="+collectorURL)
		require.NoError(t, s.Start(), variables)
		require.NoError(t, s.Stop()) // shutdown would flush any spans
	}
	assert.Zero(t, connectionCount.Load())
	getSharedServer(t).createCompany(t).admin.get("/temporal/api/v1/settings").requireOK().requireField("DisableNewsFetch", "true").
		requireField("NotifyOnNewVersion", "false")
}

func TestSkippedTemporalVersionIsRejectedWithUpgradeInstructions(t *testing.T) {
	t.Parallel()
	newDirectory := filepath.Join(createDatabaseDir(t), "data") // created first, so that its cleanup runs after the server stops
	s := startServer(t)
	agent, wiki := s.createCompany(t).setUpWiki(nil)
	id := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
	agent.waitForResult(id)

	s.execInDatabase(t, "temporal", `DROP TABLE toolgate_server_version`) // the first release had no such table
	require.NoError(t, s.Stop())
	services := newServer(t.TempDir())
	services.DataDir, services.Args = s.DataDir, []string{"services", "--data", s.DataDir, "--temporal-metrics-listen", "127.0.0.1:0"}
	services.start(t)
	version := regexp.MustCompile(fastPathsMetricPattern).FindStringSubmatch(services.getMetrics(t))
	require.NotNil(t, version)
	minor, err := strconv.Atoi(version[2])
	require.NoError(t, err)

	services.execInDatabase(t, "temporal", fmt.Sprintf(`UPDATE toolgate_server_version SET version = '%s.%d.0'`, version[1], minor-2))
	require.NoError(t, services.Stop())
	require.ErrorContains(t, s.Start(), fmt.Sprintf("first start a Toolgate release that embeds Temporal %s.%d, or run 'toolgate backup'", version[1], minor-1))

	// The backup and restore that the error message recommends work on the rejected directory.
	backupPath := filepath.Join(t.TempDir(), "backup")
	s.Env = []string{"TOOLGATE_MASTER_KEY=" + s.readDataFile(t, "master.key")}
	for _, args := range [][]string{{"backup", backupPath, "--data", s.DataDir}, {"restore", backupPath, "--data", newDirectory}} {
		requireCommandSuccess(t, s.Env, args...)
	}
	s.Args = append(s.Args, "--data", newDirectory)
	require.NoError(t, s.Start())
	agent.waitForSingleResult(id).requireField("status", "succeeded")
}
