package mcp

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const (
	tasksExtension   = "io.modelcontextprotocol/tasks"
	taskPollInterval = time.Second
)

var (
	errTasksNotDeclared = apierror.New(apierror.KindInvalid, "missing_capability", "The client has not declared the extension %s", tasksExtension)
	errTaskNotFound     = apierror.New(apierror.KindInBand, "task_not_found", "Task not found")
)

// task is the representation of a call in the tasks extension. TaskID is the invocation ID.
type task struct {
	ResultType     string         `json:"resultType"`
	TaskID         string         `json:"taskId"`
	Status         string         `json:"status"`
	StatusMessage  string         `json:"statusMessage,omitzero"`
	CreatedAt      time.Time      `json:"createdAt"`
	LastUpdatedAt  time.Time      `json:"lastUpdatedAt"`
	TTLMs          *int64         `json:"ttlMs"` // always null: the task exists as long as the ledger retains the call
	PollIntervalMs int64          `json:"pollIntervalMs"`
	InputRequests  inputRequests  `json:"inputRequests,omitzero"`
	Result         jsontext.Value `json:"result,omitzero"`
	Error          *rpcError      `json:"error,omitzero"`
	Meta           resultMeta     `json:"_meta"`
}

func supportsTasks(r request) bool {
	return r.isModern() && !jsonapi.IsNull(r.params.Meta.Capabilities.Extensions[tasksExtension])
}

// newTask returns the task that tools/call responds with. Its status is always "working", so the client reads the outcome with tasks/get.
func (e resultEncoder) newTask(inv *invocation.Invocation) task {
	t := task{
		ResultType: "task", TaskID: inv.ID, Status: "working", CreatedAt: inv.CreatedAt,
		LastUpdatedAt: *cmp.Or(inv.EndedAt, inv.DecidedAt, &inv.CreatedAt), PollIntervalMs: taskPollInterval.Milliseconds(), Meta: e.newResultMeta(),
	}
	if inv.Status == invocation.AwaitingApproval {
		t.StatusMessage, t.Meta.Pending = "Waiting for approval.", newPendingMeta(inv)
	}
	return t
}

// newTaskReply responds to tools/call with the task of inv.
func (r request) newTaskReply(inv *invocation.Invocation) reply {
	created := r.encoder.newTask(inv)
	created.Meta.Repaired = r.repair
	return r.newResultReply(jsonapi.MustMarshal(created))
}

func (e resultEncoder) newTaskStatus(inv *invocation.Invocation) task {
	t := e.newTask(inv)
	if t.ResultType = "complete"; !inv.Status.IsTerminal() {
		return t
	}
	switch replay, repair := inv.GetRecordedReplay(), e.exchange.getVisibleRepair(inv); {
	case inv.Status == invocation.Cancelled:
		t.Status, t.StatusMessage = "cancelled", inv.Error.Message
	case inv.ErrorCode == connectors.CodeRPCError: // the extension reserves "failed" for JSON-RPC errors
		t.Status, t.StatusMessage, t.Error = "failed", inv.Error.Message, new(addRepairToError(addReplayToError(e.newCallError(inv), replay), repair))
	default:
		t.Status, t.Result = "completed", bytes.Join(addRepairToResult(addReplayToResult(e.encodeCallResult(inv), inv, replay), repair), nil)
	}
	return t
}

// tasksHandler serves the tasks extension, through which a client polls or cancels a pending call.
type tasksHandler struct{ invocations *invocation.Submitter }

func (h *tasksHandler) registerMethods(methods map[string]method) {
	for _, name := range []string{"tasks/get", "tasks/update", "tasks/cancel"} {
		methods[name] = method{serve: h.serveTask, isExtension: true}
	}
}

// serveTask serves all task methods.
func (h *tasksHandler) serveTask(r request) (reply, error) {
	if err := mcpproto.CheckNameHeader(r.Gin.Request.Header, r.params.TaskID); err != nil {
		return reply{}, newHeaderMismatchError(err)
	}
	if !supportsTasks(r) {
		return reply{}, errTasksNotDeclared
	}
	if err := r.requireAction(gateway.CallAction); err != nil {
		return reply{}, err
	}
	handle, err := h.invocations.OpenHandle(r.Context(), r.Actor, r.params.TaskID)
	if apierror.IsNotFound(err) {
		return reply{}, errTaskNotFound
	} else if err != nil {
		return reply{}, err
	}
	defer handle.Close()
	switch r.message.Method {
	case "tasks/get":
		t := r.encoder.newTaskStatus(handle.Invocation)
		err = addTaskInput(r, handle, &t)
		response := r.newResultReply(jsonapi.MustMarshal(t))
		response.outcome = r.newOutcome(handle.Invocation)
		return response, err
	case "tasks/update":
		err = updateTask(r, handle)
	case "tasks/cancel":
		err = cancelCall(r.Context(), handle, r.Actor)
	}
	return r.newResultReply([]byte(`{"resultType":"complete"}`)), err
}
