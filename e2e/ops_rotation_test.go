package e2e

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/operatorservice/v1"

	"toolgate/internal/platform/temporalconn"
)

// sendWithFailover sends a request to each replica in round-robin order until one responds, like a load balancer.
func sendWithFailover(actor client, replicas []string, firstIndex int, method, path, body string) (gjson.Result, error) {
	for i := firstIndex; actor.t.Context().Err() == nil; i++ {
		actor.URL = replicas[i%len(replicas)]
		if response, err := actor.Send(actor.t.Context(), method, path, body); err == nil && response.Status/100 == 2 {
			return gjson.ParseBytes(response.Body), nil
		} else if err == nil {
			return gjson.Result{}, fmt.Errorf("%s: %d %s", path, response.Status, response.Body)
		}
	}
	return gjson.Result{}, actor.t.Context().Err()
}

// invokeWithFailover sends one call, approves it if required, and returns an error unless it succeeds.
func invokeWithFailover(c *company, actor agent, replicas []string, callIndex int, scope, arguments string) error {
	accepted, err := sendWithFailover(actor.withIdempotencyKey(fmt.Sprint(callIndex)).client, replicas, callIndex/2, http.MethodPost, "/hooks/v1/tools/invoke",
		fmt.Sprintf(`{"version": "1", "requested_scope": %q, "arguments": %s}`, scope, arguments))
	if request := accepted.Get("action_request_id").String(); request != "" {
		_, err = sendWithFailover(c.admin, replicas, callIndex/4, http.MethodPost, "/api/tool-gateway/action-requests/"+request+"/approve?companyId="+c.id, "")
	}
	for err == nil {
		var result gjson.Result
		result, err = sendWithFailover(actor.client, replicas, callIndex, http.MethodGet,
			"/hooks/v1/tools/invocations/"+accepted.Get("invocation_id").String()+"?wait=30", "")
		if result.Get("result").Exists() {
			return nil
		} else if result.Get("error").Exists() {
			return errors.New(result.Raw)
		}
	}
	return err
}

// Every process is restarted under load with a new master key. Temporal has no capacity for Toolgate's search attributes.
func TestRollingRestartRotatesMasterKeyWithoutFailedCalls(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	searchAttributes := map[string]enums.IndexedValueType{}
	for i := range 10 {
		searchAttributes[fmt.Sprint("Taken", i)] = enums.INDEXED_VALUE_TYPE_KEYWORD
	}
	_, err := cluster.services.dialTemporal(t).OperatorService().AddSearchAttributes(t.Context(),
		&operatorservice.AddSearchAttributesRequest{Namespace: temporalconn.DefaultNamespace, SearchAttributes: searchAttributes})
	require.NoError(t, err)
	var processes []*server
	for _, command := range []string{"serve", "serve", "worker"} {
		processes = append(processes, cluster.startNode(t, command, "--drain", "50s"))
	}
	assert.Contains(t, processes[0].getWarningLogs(), "ToolgateAgent")
	replicas := []string{processes[0].URL, processes[1].URL}

	c := processes[0].createCompany(t)
	agent, wiki := c.setUpWiki(func(http.ResponseWriter, *http.Request) { time.Sleep(400 * time.Millisecond) })
	c.connectHTTP("asked", wiki, "")
	c.createApprovalPolicy("asked.write")
	var callCount atomic.Int64
	var isStopped atomic.Bool
	var callers sync.WaitGroup
	stopCallers := func() { isStopped.Store(true); callers.Wait() }
	defer stopCallers()
	for range 6 {
		callers.Go(func() {
			for !isStopped.Load() {
				callIndex := int(callCount.Add(1))
				assert.NoError(t, invokeWithFailover(c, agent, replicas, callIndex, []string{"wiki.write", "asked.write"}[callIndex%2], wiki.formatWrite(fmt.Sprint(callIndex))))
			}
		})
	}

	newKey := base64.StdEncoding.EncodeToString([]byte(strings.Repeat("n", 32)))
	newEnv := append(slices.Clone(cluster.env), "TOOLGATE_MASTER_KEY="+newKey)
	requireCommandError(t, "the master key is not the one", newEnv, "master-key", "retire")
	requireCommandSuccess(t, append(slices.Clone(cluster.env), "TOOLGATE_NEW_MASTER_KEY="+newKey), "master-key", "add")
	for _, process := range processes {
		wiki.waitForRequests(t, len(wiki.listRequests())+8)
		require.NoError(t, process.Stop())
		process.Env = newEnv
		require.NoError(t, process.Start())
	}
	requireCommandError(t, "was added after", cluster.env, "master-key", "retire")
	requireCommandSuccess(t, newEnv, "master-key", "retire")
	wiki.waitForRequests(t, len(wiki.listRequests())+8)
	stopCallers()

	seenBodies := map[string]bool{}
	for _, request := range wiki.listRequests() {
		assert.False(t, seenBodies[request.Body], "call %s was sent twice", request.Body)
		seenBodies[request.Body] = true
		assert.Equal(t, wiki.key, request.Header.Get("X-API-Key"))
	}
	assert.Len(t, seenBodies, int(callCount.Load()))
	oldKeyServer := newServer(t.TempDir())
	oldKeyServer.Env = cluster.env
	require.ErrorContains(t, oldKeyServer.Start(), "the master key is not the one")
}

func TestEmbeddedMasterKeyFileRotation(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	agent, wiki := s.createCompany(t).setUpWiki(nil)
	oldKey := s.readDataFile(t, "master.key")
	requireCommandSuccess(t, nil, "master-key", "rotate", "--data", s.DataDir)
	assert.NotEqual(t, oldKey, s.readDataFile(t, "master.key"))
	id := agent.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
	agent.waitForResult(id).requireField("status", "succeeded")

	retiredKeyFiles, _ := filepath.Glob(filepath.Join(s.DataDir, "master-*.retired"))
	require.Len(t, retiredKeyFiles, 1)
	assert.Equal(t, oldKey, s.readDataFile(t, filepath.Base(retiredKeyFiles[0])))
	requireCommandError(t, "the master key is not the one", []string{"TOOLGATE_MASTER_KEY=" + oldKey}, "backup", "--data", s.DataDir, "-")
	missingDir := filepath.Join(t.TempDir(), "typo")
	requireCommandError(t, "found no embedded database", nil, "master-key", "rotate", "--data", missingDir)
	_, err := os.Stat(missingDir)
	assert.ErrorIs(t, err, os.ErrNotExist)

	require.NoError(t, s.Stop())
	require.NoError(t, s.Start())
	assert.Equal(t, id, agent.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow"))
	agent.waitForResult(id).requireField("result.body.title", "Page 42")
}

func TestCallAdmittedDuringDrainGetsFullDrainTimeout(t *testing.T) {
	t.Parallel()
	const drain = 12 * time.Second
	s := startServer(t, "--drain", drain.String())
	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
	agent, wiki := s.createCompany(t).setUpWiki(blockingHandler)
	body := fmt.Sprintf(`{"version": "1", "requested_scope": "wiki.write", "arguments": %s}`, wiki.formatWrite(`{}`))
	slowConn, err := net.Dial("tcp", strings.TrimPrefix(s.URL, "http://"))
	require.NoError(t, err)
	defer func() { _ = slowConn.Close() }()
	_, err = fmt.Fprintf(slowConn, "POST /hooks/v1/tools/invoke HTTP/1.1\r\nHost: toolgate\r\nAuthorization: Bearer %s\r\n"+
		"Idempotency-Key: k\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n", agent.Key, len(body))
	require.NoError(t, err)
	_, err = slowConn.Read(make([]byte, 1)) // waits for 100 Continue
	require.NoError(t, err)

	s.Signal(syscall.SIGTERM)
	time.AfterFunc(drain+time.Second, release)
	time.Sleep(drain / 2)
	_, err = io.WriteString(slowConn, body)
	require.NoError(t, err)
	require.NoError(t, s.Wait())

	require.NoError(t, s.Start())
	agent.waitForSingleResult(agent.withIdempotencyKey("k").invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")).requireField("status", "succeeded")
	assert.Len(t, wiki.listRequests(), 1)
}
