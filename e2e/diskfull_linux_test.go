package e2e

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"toolgate/e2e/instance"
)

const mebibyte = 1 << 20

// runInMountNamespace runs body in a copy of this test process that has its own user and mount namespaces,
// where any user may mount a tmpfs.
func runInMountNamespace(t *testing.T, body func()) {
	if instance.IsInMountNamespace() {
		body()
		return
	}
	t.Parallel()
	child := instance.NewMountNamespaceCommand(t.Context(), "-test.run=^"+t.Name()+"$", "-test.v")
	child.Env = append(child.Env, "TOOLGATE_BIN="+binaryPath)
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
	t.Logf("%s", output)
}

// tmpfs is a small file system whose free space a test controls with a filler file.
type tmpfs struct {
	t         *testing.T
	directory string
}

func mountTmpfs(t *testing.T, sizeBytes int64) tmpfs {
	directory := t.TempDir()
	require.NoError(t, unix.Mount("tmpfs", directory, "tmpfs", 0, fmt.Sprintf("size=%d", sizeBytes)), "this test needs unprivileged user namespaces")
	t.Cleanup(func() { require.NoError(t, unix.Unmount(directory, unix.MNT_DETACH)) })
	return tmpfs{t, directory}
}

func (f tmpfs) getFreeBytes() int64 {
	var stat unix.Statfs_t
	require.NoError(f.t, unix.Statfs(f.directory, &stat))
	return int64(stat.Bavail) * stat.Bsize
}

// fillUntil enlarges the filler file until freeBytes remain.
func (f tmpfs) fillUntil(freeBytes int64) {
	filler, err := os.OpenFile(filepath.Join(f.directory, "filler"), os.O_CREATE|os.O_WRONLY, 0o600)
	require.NoError(f.t, err)
	defer func() { _ = filler.Close() }()
	waitUntil(f.t, "the file system was filled", func() bool { // PostgreSQL allocates concurrently
		info, err := filler.Stat()
		require.NoError(f.t, err)
		excessBytes := f.getFreeBytes() - freeBytes
		return excessBytes <= 0 || unix.Fallocate(int(filler.Fd()), 0, info.Size(), excessBytes) == nil
	})
}

func (f tmpfs) removeFiller() { require.NoError(f.t, os.Remove(filepath.Join(f.directory, "filler"))) }

// newRandomJSON returns an incompressible JSON object of about sizeBytes.
func newRandomJSON(sizeBytes int) string {
	data := make([]byte, sizeBytes*3/4)
	_, _ = rand.Read(data)
	return `{"data": "` + base64.StdEncoding.EncodeToString(data) + `"}`
}

func TestFullDiskStopsAdmissionUntilRetentionRuns(t *testing.T) {
	runInMountNamespace(t, func() {
		disk := mountTmpfs(t, 512*mebibyte)
		s := newServer(t.TempDir(), "--metrics-listen", "127.0.0.1:0", "--data", filepath.Join(disk.directory, "data"))
		s.DataDir = filepath.Join(disk.directory, "data")
		s.start(t)
		defer func() { assert.NotContains(t, s.readDataFile(t, "postgres.log"), "No space left") }()
		c, receiver := s.createCompany(t), newFakeUpstream(t, nil)
		channelPath, _ := c.createChannel("webhook", receiver.URL)
		c.admin.patch(channelPath, `{"topics": ["attention"]}`).requireOK()
		largeResultHandler := respondWithJSON(http.StatusOK, newRandomJSON(4*mebibyte))
		blockingHandler, releaseResult := blockUntilReleased(largeResultHandler)
		agent, wiki := c.setUpWiki(sequenceHandlers(blockingHandler, largeResultHandler))
		inFlightID := agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow")
		wiki.waitForRequests(t, 1)
		assert.JSONEq(t, `{"status":"ok"}`, c.admin.get("/api/health").requireOK().String())

		caller, acceptedCount := c.createAgent(), 1
		invokeOnce := func() apiResponse {
			response := caller.invoke("wiki.read", wiki.formatRead())
			if response.Status == http.StatusAccepted {
				acceptedCount++
				caller.waitForResult(response.requireAccepted("allow")).requireField("status", "succeeded")
			}
			return response
		}
		for !c.admin.get("/api/health").requireOK().getField("warnings").Exists() {
			invokeOnce().requireStatus(http.StatusAccepted)
		}
		c.admin.get("/api/health").requireOK().requireField("warnings.0.code", "disk_space_low")
		receiver.waitForRequests(t, 1)
		assert.Contains(t, receiver.listRequests()[0].Body, `"reason":"disk_space_low"`)
		assert.Contains(t, s.ReadLog(), "disk space is low")
		assert.Contains(t, s.getMetrics(t), "toolgate_disk_level 1\n")
		c.admin.get(c.toolsPath+"/apps/attention").requireOK().requireField("instanceAlerts.0.reason", "disk_space_low")
		assert.Contains(t, c.admin.get("/overview").requireOK().String(), "disk is nearly full")
		c.newCLI().run(0, "status").requireOutput("disk is nearly full")

		response := invokeOnce()
		for response.Status == http.StatusAccepted {
			response = invokeOnce()
		}
		response.requireStatus(http.StatusServiceUnavailable).requireField("error.code", "disk_full").requireField("error.retryable", "true")
		t.Logf("admission stopped after %d calls, with %d MiB free", acceptedCount, disk.getFreeBytes()/mebibyte)
		disk.fillUntil(100 * mebibyte) // prevents a checkpoint from freeing enough space by removing WAL segments
		c.admin.waitForHealthCode("disk_full").requireStatus(http.StatusServiceUnavailable)
		receiver.waitForRequests(t, 2)
		assert.Contains(t, receiver.listRequests()[1].Body, `"reason":"disk_full"`)
		assert.Regexp(t, `(?s)toolgate_disk_free_bytes [1-9].*toolgate_disk_level 2\n.*toolgate_temporal_bytes [1-9].*toolgate_wal_bytes [1-9]`, s.getMetrics(t))

		releaseResult()
		agent.waitForSingleResult(inFlightID).requireField("status", "succeeded")
		requireCommandSuccess(t, nil, "backup", filepath.Join(t.TempDir(), "backup"), "--data", s.DataDir)

		// The newest result is exempt from retention, so VACUUM cannot free the space by truncating the table.
		s.execSQL(t, `UPDATE invocations SET ended_at = now() + interval '1 day' WHERE id = $1`, inFlightID)
		require.NoError(t, s.Stop())
		disk.fillUntil(100 * mebibyte) // the shutdown checkpoint has removed WAL segments
		require.NoError(t, s.Start())
		c.admin.get("/api/health").requireStatus(http.StatusServiceUnavailable).requireField("code", "disk_full")
		s.execSQL(t, `UPDATE retention SET results = '1 millisecond'`) // below the minimum of --keep-results
		triggerSchedule(t, s, "retention")

		c.admin.waitForHealthCode("").requireOK()
		invokeOnce().requireStatus(http.StatusAccepted)
		agent.waitForSingleResult(inFlightID).requireField("status", "succeeded")
		assert.Len(t, wiki.listRequests(), acceptedCount)
		assert.Contains(t, s.ReadLog(), "rewriting a table")
	})
}

func TestExternalDatabaseDiskFullErrorsStopAdmission(t *testing.T) {
	runInMountNamespace(t, func() {
		// Only the tablespace fills, so PostgreSQL keeps running and reports SQLSTATE 53100.
		disk, cluster := mountTmpfs(t, 32*mebibyte), newCluster(t)
		tablespace := filepath.Join(disk.directory, "tablespace")
		require.NoError(t, os.Mkdir(tablespace, 0o700))
		cluster.services.execInDatabase(t, "temporal", fmt.Sprintf(`CREATE TABLESPACE small LOCATION '%s'`, tablespace))
		cluster.services.execInDatabase(t, "temporal", `ALTER DATABASE toolgate SET TABLESPACE small`)
		cluster.env = slices.DeleteFunc(cluster.env, func(v string) bool { return strings.HasPrefix(v, "TOOLGATE_DATABASE_DIR=") })
		s := cluster.startNode(t, "serve", "--metrics-listen", "127.0.0.1:0")
		c := s.createCompany(t)
		agent, wiki := c.setUpWiki(nil)
		arguments := wiki.formatWrite(newRandomJSON(mebibyte))

		disk.fillUntil(0)
		agent.invoke("wiki.write", arguments).requireStatus(http.StatusServiceUnavailable).requireField("error.code", "disk_full")
		for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) { // longer than the probe interval
			c.admin.get("/api/health").requireStatus(http.StatusServiceUnavailable).requireField("code", "disk_full")
			agent.invoke("wiki.read", wiki.formatRead()).requireStatus(http.StatusServiceUnavailable).requireField("error.code", "disk_full")
		}
		metrics := s.getMetrics(t)
		assert.Contains(t, metrics, "toolgate_disk_level 2\n")
		assert.NotContains(t, metrics, "toolgate_disk_free_bytes")

		disk.removeFiller()
		c.admin.waitForHealthCode("").requireOK()
		agent.waitForSingleResult(agent.invoke("wiki.write", arguments).requireAccepted("allow")).requireField("status", "succeeded")
		assert.Len(t, wiki.listRequests(), 1)
	})
}
