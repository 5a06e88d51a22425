package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"toolgate/e2e/instance"
	"toolgate/internal/platform/db"
)

// pauseDatabase sends SIGSTOP to every process of the server's PostgreSQL.
func (s *server) pauseDatabase(t *testing.T) (resume func()) {
	postmaster, err := s.ReadPostmasterPID()
	require.NoError(t, err)
	ledger := s.openLedger(t)
	require.NoError(t, ledger.Ping(t.Context()))
	require.NoError(t, syscall.Kill(postmaster, syscall.SIGSTOP)) // first, so that it forks no more backends
	pids, err := db.QueryValues[int](t.Context(), ledger, `SELECT pid FROM pg_stat_activity`)
	signal := func(signal syscall.Signal) {
		for _, pid := range append(pids, postmaster) {
			_ = syscall.Kill(pid, signal) // a backend may have exited
		}
	}
	signal(syscall.SIGSTOP)
	assert.NoError(t, err)
	return func() { signal(syscall.SIGCONT) }
}

func TestDependencyOutageFailsFastAndRecovers(t *testing.T) {
	t.Parallel()
	port, err := instance.FindFreePort()
	require.NoError(t, err)

	// PostgreSQL and Temporal run in separate `toolgate services` processes, so that they can fail independently.
	cluster, temporal := newCluster(t), newServices(createDatabaseDir(t), "--temporal-port", port).start(t)
	database := cluster.services
	cluster.env = slices.Concat(cluster.env, temporal.readServices(t).ListVariables(), []string{"TOOLGATE_DATABASE_URL=" + database.readServices(t).DatabaseURL})

	c, wiki := cluster.startNode(t, "serve").createCompany(t), newFakeUpstream(t, nil)
	c.connectHTTP("wiki", wiki, "")
	entryPoints := c.createEntryPoints(c.allowAllTools())
	newStopFunc := func(s *server) func() func() {
		return func() func() {
			require.NoError(t, s.Stop())
			return func() { require.NoError(t, s.Start()) }
		}
	}
	for i, outage := range []struct {
		name  string
		start func() (restore func())
	}{
		{"Temporal is paused", func() func() { temporal.Pause(); return func() { temporal.Signal(syscall.SIGCONT) } }},
		{"PostgreSQL is paused", func() func() { return database.pauseDatabase(t) }},
		{"PostgreSQL stops", newStopFunc(database)},
		{"Temporal stops", newStopFunc(temporal)},
	} {
		hook, arguments := entryPoints["hook"], wiki.formatWrite(fmt.Sprint(i))
		hook.client = hook.withHeader("Idempotency-Key", outage.name)
		func() {
			defer outage.start()()
			startedAt := time.Now()
			hook.callTool("wiki.write", arguments).requireStatus(http.StatusServiceUnavailable).requireField("error.retryable", "true")
			t.Log(outage.name, "first rejection after", time.Since(startedAt))
			for range 10 {
				for _, entry := range entryPoints {
					require.Equal(t, "1", entry.callTool("wiki.read", wiki.formatRead()).requireStatus(http.StatusServiceUnavailable).Header.Get("Retry-After"))
				}
			}
			t.Log("30 more rejections after", time.Since(startedAt))
			require.Less(t, time.Since(startedAt), testTimeout, "%s: each request waited for a timeout", outage.name)
			c.admin.get("/api/health").requireStatus(http.StatusServiceUnavailable)
		}()

		retryResponse := retryUntilStatus(t, http.StatusAccepted, func() apiResponse { return hook.callTool("wiki.write", arguments) })
		agent{client: hook.client}.waitForSingleResult(retryResponse.requireAccepted("allow")).requireField("status", "succeeded")
		require.Len(t, wiki.listRequests(), i+1, "%s: a rejected call was sent", outage.name)
		hook.get("/hooks/v1/deliveries").requireField("deliveries.#", fmt.Sprint(i+1))
	}
}
