package e2e

import (
	"context"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
)

func TestCancellationBeforeTaskIsStoredReachesUpstream(t *testing.T) {
	c := newCompany(t)
	server, receivedCalls, releasedCalls := &taskServer{isModern: true}, make(chan bool, 1), make(chan bool, 1)
	c.connectMCP("jobs", newFakeUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if gjson.GetBytes(body, "method").Str == "tools/call" {
			receivedCalls <- true
			select {
			case <-releasedCalls:
			case <-t.Context().Done():
			}
		}
		respondWithJSON(http.StatusOK, server.handleMessage(gjson.ParseBytes(body)))(w, r)
	}))
	g, ledger := c.createGateway(c.allowAllTools(), ""), c.server.openLedger(t)
	waitForCancelReason := func() {
		waitUntil(t, "the cancellation was recorded", func() (isRecorded bool) {
			require.NoError(t, ledger.QueryRow(t.Context(),
				`SELECT EXISTS (SELECT FROM invocations WHERE company_id = $1 AND sealed_task IS NULL AND ended_at IS NULL AND task_cancel_reason <> '')`, c.id).Scan(&isRecorded))
			return isRecorded
		})
	}
	for index, testCase := range []struct {
		name                  string
		isLegacy, disconnects bool
	}{{"modern disconnect", false, true}, {"legacy notification", true, false}, {"legacy notification and disconnect", true, true}} {
		ctx, disconnect := context.WithCancel(t.Context())
		arguments, session := `{"status": "working", "text": "`+testCase.name+`"}`, g.withElicitationSession()
		if testCase.isLegacy {
			session.postAsync(ctx, g.path, `{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "jobs__run", "arguments": `+arguments+`}}`)
		} else {
			g.postModernCallAsync(ctx, "jobs__run", arguments)
		}
		receiveWithTimeout(t, receivedCalls)
		if testCase.isLegacy {
			session.post(g.path, `{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}`).requireStatus(http.StatusAccepted)
		}
		if testCase.disconnects {
			disconnect()
			waitForCancelReason()
		}
		releasedCalls <- true
		waitUntil(t, "the task was cancelled after a "+testCase.name, func() bool {
			tasks := server.listTasks()
			return len(tasks) > index && tasks[index].status == "cancelled"
		})
		disconnect()
	}
}
