package mcpwire

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"maps"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
)

const (
	// maxTaskFieldBytes bounds taskId and createdAt, which the ledger stores.
	maxTaskFieldBytes  = 4096
	relatedTaskMetaKey = "io.modelcontextprotocol/related-task"
)

// taskOptions is the parameter of tools/call that requests a task in revision 2025-11-25.
type taskOptions struct {
	TTLMs int64 `json:"ttl"`
}

// newTaskOptions returns nil unless the tool can only be called as a task.
func newTaskOptions(revision string, definition jsontext.Value) *taskOptions {
	if revision == mcpproto.ModernRevision || !bytes.Contains(definition, []byte(`"taskSupport"`)) {
		return nil
	}
	var tool struct {
		Execution struct {
			TaskSupport string `json:"taskSupport"`
		} `json:"execution"`
	}
	if json.Unmarshal(definition, &tool) != nil || tool.Execution.TaskSupport != "required" {
		return nil
	}
	return &taskOptions{TTLMs: connectors.MaxTaskDuration.Milliseconds()}
}

// taskState is a task in the format of revision 2025-11-25 or of the tasks extension.
type taskState struct {
	TaskID             string  `json:"taskId"`
	Status             string  `json:"status"`
	StatusMessage      string  `json:"statusMessage"`
	CreatedAt          string  `json:"createdAt"`
	LegacyPollInterval float64 `json:"pollInterval"`
	PollIntervalMs     float64 `json:"pollIntervalMs"`

	// Only in the tasks extension.
	Result        jsontext.Value            `json:"result"`
	Error         *RPCError                 `json:"error"`
	InputRequests map[string]jsontext.Value `json:"inputRequests"`
}

// parseCreatedTask returns the *connectors.Task that a tools/call result describes, or a failure if it is invalid.
func parseCreatedTask(raw jsontext.Value) error {
	var state taskState
	if json.Unmarshal(raw, &state) != nil || state.TaskID == "" || max(len(state.TaskID), len(state.CreatedAt)) > maxTaskFieldBytes {
		return NewInvalidResponseFailure("is not a valid task")
	}
	return &connectors.Task{Key: ids.New(), ID: state.TaskID, CreatedAt: state.CreatedAt, PollIntervalMs: cmp.Or(state.PollIntervalMs, state.LegacyPollInterval)}
}

// TaskClient sends the requests for one task in one session.
type TaskClient struct {
	Task     *connectors.Task
	Call     connectors.Call
	Revision string
	Limits   limits.Limits
	Send     func(Request, connectors.Credential) (Message, error)
}

// Poll implements connectors.TaskPoller. It reads the task before it cancels it, so that it never cancels another task with the same ID.
func (c TaskClient) Poll(ctx context.Context) (jsontext.Value, error) {
	c.Task.Status = connectors.TaskRunning
	state, err := c.getState()
	if err != nil {
		return nil, err
	}
	switch isModern := c.Revision == mcpproto.ModernRevision; {
	case state.Status == "cancelled":
		c.Task.Status = connectors.TaskCancelled
		return nil, newTaskCancelledFailure(state)
	case state.Status == "completed" && isModern:
		return c.finishWithResult(state.Result)
	case state.Status == "failed" && isModern && state.Error != nil:
		return nil, c.finishWithError(state.Error.ToFailure())
	case state.Status == "failed" && isModern:
		return nil, c.finishWithError(newTaskFailedFailure(state))
	case state.Status == "completed", state.Status == "failed":
		return c.fetchLegacyResult(state)
	case c.Task.ShouldCancel:
		return c.cancelTask(ctx)
	case state.Status == "input_required" && isModern:
		return nil, c.provideInput(ctx, state.InputRequests)
	case state.Status == "input_required": // the server sends its requests during tasks/result
		return c.fetchLegacyResult(state)
	}
	return nil, nil
}

func (c TaskClient) sendTaskRequest(method string) (Message, error) {
	p := params{TaskID: c.Task.ID, Continuation: c.Call.Continuation, elicitationModes: c.Call.Credential.ElicitationModes, declaresApps: !c.Call.Credential.OmitsApps}
	return c.Send(p.newRequest(c.Revision, method, false), c.Call.Credential)
}

// provideInput relays the pending requests to the caller, and sends the responses with tasks/update.
func (c TaskClient) provideInput(ctx context.Context, requests map[string]jsontext.Value) (err error) {
	maps.DeleteFunc(requests, func(key string, _ jsontext.Value) bool { return slices.Contains(c.Task.AnsweredKeys, key) })
	if len(requests) == 0 {
		return nil
	}
	if c.Call, err = buildContinuation(ctx, c.Call, jsonapi.MustMarshal(struct {
		Requests map[string]jsontext.Value `json:"inputRequests"`
	}{requests})); err != nil {
		c.Task.Status, c.Task.InputProblem = connectors.TaskNeedsInput, err.Error()
		return nil
	}
	if _, err = c.sendTaskRequest("tasks/update"); err == nil {
		c.Task.AnsweredKeys = slices.AppendSeq(c.Task.AnsweredKeys, maps.Keys(requests))
	}
	return err
}

func (c TaskClient) getState() (state taskState, err error) {
	response, err := c.sendTaskRequest("tasks/get")
	rpcErr := AsRPCError(err)
	switch {
	case rpcErr != nil && slices.Contains([]int64{mcpproto.CodeInvalidParams, mcpproto.CodeMethodNotFound}, rpcErr.Code):
		return state, c.finishWithError(newTaskLostFailure(rpcErr.Message))
	case err != nil && AsFailure(err).Code == connectors.CodeTooLarge && c.Revision == mcpproto.ModernRevision: // only a finished task contains a result
		return state, c.finishWithError(err)
	case err != nil && c.Task.IsSessionReplaced && AsFailure(err).Effect == connectors.EffectErrorResponse && !AsFailure(err).Retryable:
		return state, c.finishWithError(newTaskLostFailure(err.Error()))
	case err != nil:
		return state, err
	case json.Unmarshal(response.Result, &state) != nil || state.Status == "":
		return state, c.finishWithError(NewInvalidResponseFailure("to tasks/get is not a valid task"))
	case c.Task.IsSessionReplaced && (state.CreatedAt != c.Task.CreatedAt || state.CreatedAt == ""):
		return state, c.finishWithError(newTaskLostFailure("its ID now refers to another task"))
	}
	c.Task.PollIntervalMs = cmp.Or(state.PollIntervalMs, state.LegacyPollInterval, c.Task.PollIntervalMs)
	return state, nil
}

// cancelTask sends tasks/cancel once. Cancellation is cooperative, so only the task's state determines the call's outcome.
func (c TaskClient) cancelTask(ctx context.Context) (jsontext.Value, error) {
	if c.Task.IsCancelSent {
		return nil, nil
	}
	response, err := c.sendTaskRequest("tasks/cancel")
	if err != nil && AsRPCError(err) == nil {
		return nil, err
	}
	c.Task.IsCancelSent = true
	// In revision 2025-11-25 the response is the task, which the server may delete immediately.
	if state := (taskState{}); json.Unmarshal(response.Result, &state) == nil && state.Status == "cancelled" {
		c.Task.Status = connectors.TaskCancelled
		return nil, newTaskCancelledFailure(state)
	}
	return c.Poll(ctx)
}

// fetchLegacyResult sends tasks/result, which blocks until the task has finished.
func (c TaskClient) fetchLegacyResult(state taskState) (jsontext.Value, error) {
	response, err := c.sendTaskRequest("tasks/result")
	switch rpcErr := AsRPCError(err); {
	case err == nil:
		return c.finishWithResult(response.Result)
	case AsFailure(err).Code == connectors.CodeTooLarge:
		return nil, c.finishWithError(err)
	case rpcErr != nil && state.Status == "failed":
		failure := rpcErr.ToFailure()
		failure.Effect, failure.Message = connectors.EffectErrorResponse, appendUpstreamText(failure.Message, state.StatusMessage)
		return nil, c.finishWithError(failure)
	case rpcErr != nil && state.Status == "completed":
		return nil, c.finishWithError(newTaskLostFailure(rpcErr.Message))
	}
	return nil, err
}

func (c TaskClient) finishWithResult(result jsontext.Value) (jsontext.Value, error) {
	response := Message{Result: removeRelatedTask(result)}
	_ = json.Unmarshal(response.Result, &response.summary) // ParseToolResult rejects a result that is not an object
	result, err := ParseToolResult(c.Limits, response)
	if _, isTask := errors.AsType[*connectors.Task](err); isTask {
		err = NewInvalidResponseFailure("is a task whose result is another task")
	}
	return result, c.finishWithError(err)
}

// finishWithError marks the task as finished, and returns err. The task has run, so no failure has EffectNone.
func (c TaskClient) finishWithError(err error) error {
	c.Task.Status = connectors.TaskFinished
	if failure, ok := errors.AsType[*connectors.Failure](err); ok && failure.Effect == connectors.EffectNone {
		failure.Effect = connectors.EffectErrorResponse
	}
	return err
}

// removeRelatedTask removes the reference to the upstream's task from the _meta of result, because the caller cannot address that task.
func removeRelatedTask(result jsontext.Value) jsontext.Value {
	var fields struct {
		Meta struct {
			RelatedTask jsontext.Value `json:"io.modelcontextprotocol/related-task"`
			Others      jsontext.Value `json:",embed"`
		} `json:"_meta,omitempty"`
		Others jsontext.Value `json:",embed"`
	}
	if !bytes.Contains(result, []byte(relatedTaskMetaKey)) || json.Unmarshal(result, &fields) != nil {
		return result
	}
	return jsonapi.MustMarshal(struct {
		Others jsontext.Value `json:",embed"`
		Meta   jsontext.Value `json:"_meta,omitzero"`
	}{fields.Others, fields.Meta.Others})
}

func newTaskLostFailure(upstreamText string) *connectors.Failure {
	return &connectors.Failure{Code: connectors.CodeTaskLost, Message: appendUpstreamText("The upstream no longer has the call's task", upstreamText)}
}

func newTaskFailedFailure(state taskState) *connectors.Failure {
	return &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeTaskFailed,
		Message: appendUpstreamText("The upstream's task failed", state.StatusMessage)}
}

func newTaskCancelledFailure(state taskState) *connectors.Failure {
	return &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeTaskCancelled,
		Message: appendUpstreamText("The upstream stopped the call's task, which may have had a partial effect", state.StatusMessage)}
}
