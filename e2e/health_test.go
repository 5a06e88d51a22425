package e2e

import (
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/operatorservice/v1"
	"go.temporal.io/api/workflowservice/v1"
	temporal "go.temporal.io/sdk/client"
	"google.golang.org/protobuf/types/known/durationpb"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/platform/temporalconn"
)

// getMetrics scrapes a server that was started with --metrics-listen.
func (s *server) getMetrics(t *testing.T) string {
	t.Helper()
	matches := regexp.MustCompile(`url=(\S+)/metrics`).FindAllStringSubmatch(s.ReadLog(), -1)
	return client{apiclient.Client{URL: matches[len(matches)-1][1]}, t}.get("/metrics").requireOK().String()
}

// waitForHealthCode waits until /api/health reports code. The empty code means healthy.
func (c client) waitForHealthCode(code string) (health apiResponse) {
	c.t.Helper()
	waitUntil(c.t, "the health code was '"+code+"'", func() bool {
		health = c.get("/api/health")
		return health.getField("code").String() == code
	})
	return health
}

// execInDatabase runs statements in one database of the server's embedded PostgreSQL.
func (s *server) execInDatabase(t *testing.T, database, statements string) {
	t.Helper()
	config, err := pgx.ParseConfig(s.readServices(t).DatabaseURL)
	require.NoError(t, err)
	config.Database = database
	conn, err := pgx.ConnectConfig(t.Context(), config)
	require.NoError(t, err)
	defer func() { _ = conn.Close(t.Context()) }()
	_, err = conn.Exec(t.Context(), statements)
	require.NoError(t, err)
}

func TestDeletedScheduleIsRecreatedAndPausedScheduleIsReported(t *testing.T) {
	t.Parallel()
	s := startServer(t, "--metrics-listen", "127.0.0.1:0")
	c, schedules := s.createCompany(t), s.dialTemporal(t).ScheduleClient()
	reconcile, callStats := schedules.GetHandle(t.Context(), "reconcile"), schedules.GetHandle(t.Context(), "tally")
	waitUntil(t, "the call statistics schedule was paused", func() bool { return callStats.Pause(t.Context(), temporal.SchedulePauseOptions{}) == nil })
	require.NoError(t, reconcile.Delete(t.Context()))

	waitUntil(t, "a schedule check detected both changes", func() bool {
		return strings.Contains(s.ReadLog(), `has been recreated" schedule=reconcile`) && strings.Contains(c.admin.get("/api/health").String(), "paused")
	})
	c.admin.get("/api/health").requireOK().requireField("warnings.#", "1").requireField("warnings.0.reason", "the Temporal schedule tally is paused")
	_, err := reconcile.Describe(t.Context())
	require.NoError(t, err)
	metrics := s.getMetrics(t)
	assert.Contains(t, metrics, `toolgate_schedule_active{schedule="reconcile"} 1`)
	assert.Contains(t, metrics, `toolgate_schedule_active{schedule="tally"} 0`)
	assert.Contains(t, metrics, `toolgate_schedule_last_run_timestamp_seconds{schedule="retention"} 1.`)
}

func TestRecreatedNamespaceGetsSchedulesAndRunsCalls(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	c, temporalClient := s.createCompany(t), s.dialTemporal(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	id, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()

	_, err := temporalClient.OperatorService().DeleteNamespace(t.Context(), &operatorservice.DeleteNamespaceRequest{Namespace: temporalconn.DefaultNamespace})
	require.NoError(t, err)
	waitUntil(t, "the health check reported the missing namespace", func() bool {
		return c.admin.get("/api/health").getField("reason").String() == "the Temporal namespace does not exist"
	})
	_, err = temporalClient.WorkflowService().RegisterNamespace(t.Context(), &workflowservice.RegisterNamespaceRequest{
		Namespace: temporalconn.DefaultNamespace, WorkflowExecutionRetentionPeriod: durationpb.New(24 * time.Hour),
	})
	require.NoError(t, err)

	c.admin.waitForHealthCode("").requireOK()
	waitUntil(t, "the last schedule was recreated", func() bool { return strings.Contains(s.ReadLog(), `has been recreated" schedule=tally`) })
	triggerSchedule(t, s, "reconcile")
	c.approveAndWait(c.admin, requestID).requireOK()
	agent.waitForSingleResult(id).requireField("status", "succeeded")
}

func TestHealthFailsWhileTemporalCannotStartWorkflows(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	c := s.createCompany(t)
	agent, wiki := c.setUpWiki(nil)
	// The constraint rejects new workflows but allows reads and shard updates, like a full disk.
	s.execInDatabase(t, "temporal", `ALTER TABLE history_tree ADD CONSTRAINT reject_inserts CHECK (false) NOT VALID`)
	agent.invoke("wiki.read", wiki.formatRead()).requireStatus(http.StatusServiceUnavailable)
	c.admin.get("/api/health").requireStatus(http.StatusServiceUnavailable)
	c.admin.waitForHealthCode("temporal_not_writable")

	s.execInDatabase(t, "temporal", `ALTER TABLE history_tree DROP CONSTRAINT reject_inserts`)
	c.admin.waitForHealthCode("").requireOK()
	agent.waitForResult(agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")).requireField("status", "succeeded")
}
