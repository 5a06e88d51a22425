package e2e

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"flag"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/history/v1"
	"go.temporal.io/api/workflowservice/v1"
	temporal "go.temporal.io/sdk/client"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

var historiesDir = flag.String("histories", "", "store the recorded workflow histories in this `directory`")

// A worker's identity and the name of its sticky queue contain the host name.
var (
	workerIdentityPattern = regexp.MustCompile(`"identity":"[^"]*"`)
	stickyQueuePattern    = regexp.MustCompile(`"name":"[^"]*","kind":"TASK_QUEUE_KIND_STICKY"`)
)

// historyRecorder writes workflow histories in the format that worker/replay_test.go reads.
type historyRecorder struct {
	t              *testing.T
	temporalClient temporal.Client
	dir            string
}

func (r historyRecorder) writeHistory(name string, events []*history.HistoryEvent) {
	host, err := os.Hostname()
	require.NoError(r.t, err)
	lines := make([][]byte, len(events))
	for i, event := range events {
		line := jsontext.Value(protojson.Format(event))
		require.NoError(r.t, line.Compact())
		line = workerIdentityPattern.ReplaceAll(line, []byte(`"identity":"worker"`))
		lines[i] = stickyQueuePattern.ReplaceAll(line, []byte(`"name":"sticky","kind":"TASK_QUEUE_KIND_STICKY"`))

		require.NoError(r.t, protojson.Unmarshal(lines[i], event))
		encoded, err := proto.Marshal(event) // unlike JSON, the binary encoding does not base64-encode payloads
		require.NoError(r.t, err)
		for _, hostDetail := range []string{"@" + host, host + ":", filepath.Clean(os.TempDir()) + "/", ".go:"} {
			require.NotContains(r.t, string(encoded), hostDetail, name)
		}
	}
	text := "{\"events\":[\n" + string(bytes.Join(lines, []byte(",\n"))) + "\n]}\n"
	require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, name+".json"), []byte(text), 0o644))
}

func (r historyRecorder) recordCompleted(name, workflowID string) {
	r.writeHistory(name, waitForCompletedHistory(r.t, r.temporalClient, workflowID))
}

func (r historyRecorder) recordAtTimer(name, workflowID string) {
	waitForTimers(r.t, r.temporalClient, workflowID, 1)
	r.writeHistory(name, getHistory(r.t, r.temporalClient, workflowID))
}

// recordLatestRun waits for a completed run of workflowType with at least minActivityCount activities, and records it.
func (r historyRecorder) recordLatestRun(workflowType string, minActivityCount int) {
	waitUntil(r.t, "a "+workflowType+" workflow completed", func() bool {
		runs, err := r.temporalClient.ListWorkflow(r.t.Context(), &workflowservice.ListWorkflowExecutionsRequest{
			Query: "WorkflowType = '" + workflowType + "' AND ExecutionStatus = 'Completed'",
		})
		require.NoError(r.t, err)
		for _, run := range runs.Executions {
			if events := getRunHistory(r.t, r.temporalClient, run.Execution.WorkflowId, run.Execution.RunId); len(filterEvents(events, enums.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED)) >= minActivityCount {
				r.writeHistory(strings.ToLower(workflowType), events)
				return true
			}
		}
		return false
	})
}

// `make histories` runs this test with -histories to store the recorded files.
func TestHistoriesAreRecordedWithoutHostDetails(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t)
	c := cluster.startNode(t, "serve").createCompany(t)
	cluster.startNode(t, "worker", "--task-queue", "files")
	recorder := historyRecorder{t, cluster.services.dialTemporal(t), cmp.Or(*historiesDir, t.TempDir())}
	require.NoError(t, os.MkdirAll(recorder.dir, 0o755))
	agent, wiki := c.setUpWiki(nil)

	recorder.recordCompleted("allowed", agent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))

	approvalPolicyID := c.createApprovalPolicy("wiki.write")
	approvedID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requirePendingApproval()
	recorder.recordAtTimer("awaiting-approval", approvedID)
	require.NoError(t, recorder.temporalClient.SignalWorkflow(t.Context(), approvedID, "", "reconcile", nil))
	waitForTimers(t, recorder.temporalClient, approvedID, 2)
	c.postDecision(c.admin, "approve", requestID).requireOK()
	recorder.recordCompleted("approved", approvedID)

	declinedID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	waitForTimers(t, recorder.temporalClient, declinedID, 1)
	c.postDecision(c.admin, "decline", requestID).requireOK()
	recorder.recordCompleted("declined", declinedID)

	restartedID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`3`)).requirePendingApproval()
	require.NoError(t, recorder.temporalClient.TerminateWorkflow(t.Context(), restartedID, "", "test"))
	c.postDecision(c.admin, "approve", requestID).requireOK()
	agent.waitForResult(restartedID)
	recorder.recordCompleted("rebuilt", restartedID)

	c.admin.patch(c.toolsPath+"/policies/"+approvalPolicyID, `{"config": {"expiresInSeconds": 10}}`).requireOK()
	expiredID, _ := agent.invoke("wiki.write", wiki.formatWrite(`4`)).requirePendingApproval()

	channelReceiver := newFakeUpstream(t, sequenceHandlers(respondWithJSON(http.StatusInternalServerError, `{}`), respondWithJSON(http.StatusOK, `{}`)))
	c.createChannel("webhook", channelReceiver.URL)
	c.admin.patch(c.toolsPath+"/policies/"+approvalPolicyID, `{"config": {"remindEverySeconds": 2}}`).requireOK()
	remindedID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`5`)).requirePendingApproval()
	channelReceiver.waitForRequests(t, 2)
	recorder.recordLatestRun("Channel", 2)
	waitForTimers(t, recorder.temporalClient, remindedID, 2)
	recorder.recordAtTimer("reminded", remindedID)
	c.postDecision(c.admin, "decline", requestID).requireOK()
	recorder.recordCompleted("reminded-then-declined", remindedID)

	pinnedServer := c.approveFaultyStdioServer("pinned").connect(`, "taskQueue": "files", "sessionScope": "shared"`, "")
	recorder.recordLatestRun("Errand", 1)
	recorder.recordCompleted("pinned", agent.invoke("pinned.echo", `{}`).requireStatus(http.StatusAccepted).requireString("invocation_id"))
	pinnedServer.controlSlot("stop")
	pinnedServer.setFlag("delay_start")
	deferredID := agent.invoke("pinned.add_tool", `{}`).requireStatus(http.StatusAccepted).requireString("invocation_id")
	recorder.recordAtTimer("deferred", deferredID)
	pinnedServer.clearFlag("delay_start")
	recorder.recordCompleted("deferred-then-sent", deferredID)

	blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusNoContent, ``))
	receiver, webhookAgent := newFakeUpstream(t, sequenceHandlers(respondWithJSON(http.StatusInternalServerError, `{}`), blockingHandler)), c.createAgent()
	c.admin.put("/api/agents/"+webhookAgent.id+"/webhook", `{"url": %q}`, receiver.URL).requireOK()
	recorder.recordCompleted("allowed-and-push-failed", webhookAgent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))
	receiver.waitForRequests(t, 2)
	deliveryID := receiver.listRequests()[0].Header.Get("webhook-id")
	recorder.writeHistory("delivery-retrying", getHistory(t, recorder.temporalClient, deliveryID))
	release()
	recorder.recordCompleted("delivery-retried", deliveryID)
	recorder.recordCompleted("allowed-and-pushed", webhookAgent.invoke("wiki.read", wiki.formatRead()).requireAccepted("allow"))

	notes, _ := newMCPUpstream(t, "echo")
	c.connectMCP("notes", notes)
	cluster.services.execSQL(t, `UPDATE connections SET health_checked_at = now() - interval '1 hour'`)
	require.NoError(t, recorder.temporalClient.ScheduleClient().GetHandle(t.Context(), "upkeep").Trigger(t.Context(), temporal.ScheduleTriggerOptions{}))
	recorder.recordLatestRun("Upkeep", 2)
	for _, workflowType := range []string{"Reconcile", "Attention", "SealAudit", "Retention", "Tally"} {
		recorder.recordLatestRun(workflowType, 0)
	}
	recorder.recordCompleted("expired", expiredID)
}
