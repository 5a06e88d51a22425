package e2e

import (
	"crypto/rand"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.temporal.io/api/common/v1"
	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/history/v1"
	"go.temporal.io/api/workflowservice/v1"
	temporal "go.temporal.io/sdk/client"

	"toolgate/internal/platform/temporalconn"
)

func getHistory(t *testing.T, c temporal.Client, workflowID string) []*history.HistoryEvent {
	t.Helper()
	return getRunHistory(t, c, workflowID, "")
}

func getRunHistory(t *testing.T, c temporal.Client, workflowID, runID string) (events []*history.HistoryEvent) {
	t.Helper()
	for page := c.GetWorkflowHistory(t.Context(), workflowID, runID, false, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); page.HasNext(); {
		event, err := page.Next()
		require.NoError(t, err)
		events = append(events, event)
	}
	return events
}

// waitForCompletedHistory waits for the workflow's latest run to complete, and returns its history.
func waitForCompletedHistory(t *testing.T, c temporal.Client, workflowID string) []*history.HistoryEvent {
	t.Helper()
	require.NoError(t, c.GetWorkflow(t.Context(), workflowID, "").Get(t.Context(), nil))
	return getHistory(t, c, workflowID)
}

func filterEvents(events []*history.HistoryEvent, eventType enums.EventType) (matches []*history.HistoryEvent) {
	for _, event := range events {
		if event.EventType == eventType {
			matches = append(matches, event)
		}
	}
	return matches
}

func waitForTimers(t *testing.T, c temporal.Client, workflowID string, count int) {
	t.Helper()
	waitUntil(t, "the workflow started a timer", func() bool {
		return len(filterEvents(getHistory(t, c, workflowID), enums.EVENT_TYPE_TIMER_STARTED)) >= count
	})
}

func resetWorkflow(t *testing.T, c temporal.Client, workflowID string, eventID int64) {
	t.Helper()
	_, err := c.ResetWorkflowExecution(t.Context(), &workflowservice.ResetWorkflowExecutionRequest{
		Namespace: temporalconn.DefaultNamespace, WorkflowExecution: &common.WorkflowExecution{WorkflowId: workflowID},
		WorkflowTaskFinishEventId: eventID, Reason: "test", RequestId: rand.Text(),
	})
	require.NoError(t, err)
}

func TestDirectTemporalSignalDoesNotApproveCall(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	c.createApprovalPolicy("wiki.write")
	temporalClient := c.server.dialTemporal(t)
	id, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
	waitForTimers(t, temporalClient, id, 1)

	for i, signal := range []string{"approve", "decline"} {
		require.NoError(t, temporalClient.SignalWorkflow(t.Context(), id, "", signal, true))
		waitForTimers(t, temporalClient, id, i+2) // the workflow received the signal, read the ledger, and started a new timer
	}
	agent.get("/hooks/v1/tools/invocations/"+id).requireField("status", "pending_approval")
	assert.Empty(t, wiki.listRequests())

	c.approveAndWait(c.admin, requestID).requireOK().requireField("status", "executed")
	assert.Len(t, wiki.listRequests(), 1)
}

func TestWorkflowResetDoesNotResendCall(t *testing.T) {
	c := newCompany(t)
	agent, wiki := c.setUpWiki(nil)
	temporalClient := c.server.dialTemporal(t)
	allowedID := agent.invoke("wiki.write", wiki.formatWrite(`1`)).requireAccepted("allow")
	agent.waitForResult(allowedID)
	c.createApprovalPolicy("wiki.write")
	approvedID, requestID := agent.invoke("wiki.write", wiki.formatWrite(`2`)).requirePendingApproval()
	c.postDecision(c.admin, "approve", requestID).requireOK()

	for _, id := range []string{allowedID, approvedID} {
		tasks := filterEvents(waitForCompletedHistory(t, temporalClient, id), enums.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)
		for i := range tasks { // reset to each workflow task, in reverse order
			resetWorkflow(t, temporalClient, id, tasks[len(tasks)-1-i].EventId)
			waitForCompletedHistory(t, temporalClient, id)
		}
		agent.waitForSingleResult(id).requireField("status", "succeeded")
	}
	assert.Len(t, wiki.listRequests(), 2)
}

func TestCallCompletesOnceAfterWorkflowTermination(t *testing.T) {
	t.Parallel()
	t.Run("approved after termination", func(t *testing.T) {
		c := newCompany(t)
		agent, wiki := c.setUpWiki(nil)
		c.createApprovalPolicy("wiki.write")
		id, requestID := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
		require.NoError(t, c.server.dialTemporal(t).TerminateWorkflow(t.Context(), id, "", "test"))
		c.postDecision(c.admin, "approve", requestID).requireOK()
		agent.waitForSingleResult(id).requireField("status", "succeeded")
		assert.Len(t, wiki.listRequests(), 1)
	})

	t.Run("expired by the reconciler", func(t *testing.T) {
		c := newCompany(t)
		agent, wiki := c.setUpWiki(nil)
		c.createApprovalPolicy("wiki.write")
		temporalClient := c.server.dialTemporal(t)
		id, _ := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requirePendingApproval()
		require.NoError(t, temporalClient.TerminateWorkflow(t.Context(), id, "", "test"))
		c.server.execSQL(t, `UPDATE invocations SET due_at = now() WHERE id = $1`, id) // simulates the 24-hour expiry
		agent.waitForSingleResult(id).requireField("status", "expired")
		assert.Empty(t, wiki.listRequests())
	})

	t.Run("terminated twice while in flight, with a webhook", func(t *testing.T) {
		c := newCompany(t)
		blockingHandler, release := blockUntilReleased(respondWithJSON(http.StatusOK, `{}`))
		agent, wiki := c.setUpWiki(blockingHandler)
		receiver := newFakeUpstream(t, nil)
		c.admin.put("/api/agents/"+agent.id+"/webhook", `{"url": %q}`, receiver.URL).requireOK()
		temporalClient := c.server.dialTemporal(t)
		id := agent.invoke("wiki.write", wiki.formatWrite(`{}`)).requireAccepted("allow")
		wiki.waitForRequests(t, 1)

		require.NoError(t, temporalClient.TerminateWorkflow(t.Context(), id, "", "test"))
		_, err := temporalClient.ExecuteWorkflow(t.Context(), temporal.StartWorkflowOptions{ID: id, TaskQueue: "toolgate"}, "Invocation")
		require.NoError(t, err)
		waitUntil(t, "the second run detected the existing claim", func() bool {
			return len(filterEvents(getHistory(t, temporalClient, id), enums.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED)) > 0
		})
		require.NoError(t, temporalClient.TerminateWorkflow(t.Context(), id, "", "test"))
		release()

		agent.waitForResult(id).requireField("status", "succeeded")
		receiver.waitForRequests(t, 1) // with both runs terminated, only the reconciler can push the result
		assert.Len(t, wiki.listRequests(), 1)
	})
}
