package mcp

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"slices"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// resultEncoder encodes the state of a call in the format of the client's revision.
type resultEncoder struct {
	isModern         bool
	usesErrorResults bool // see firstErrorResultRevision
	serverVersion    string
	snapshot         *snapshot.Snapshot
	exchange         *exchange // determines the form of resource links
}

// toolResult is a tool result that Toolgate generates, as opposed to one that it forwards.
type toolResult struct {
	ResultType        string                    `json:"resultType,omitzero"`
	Content           []connectors.ContentBlock `json:"content"`
	StructuredContent jsontext.Value            `json:"structuredContent,omitzero"`
	IsError           bool                      `json:"isError"`
	Meta              resultMeta                `json:"_meta,omitzero"`
}

type resultMeta struct {
	Server  mcpproto.Implementation `json:"io.modelcontextprotocol/serverInfo,omitzero"`
	Pending pendingMeta             `json:"toolgate/pending,omitzero"`
	Replay  replayMeta              `json:"toolgate/replay,omitzero"`
	Error   *errorData              `json:"toolgate/error,omitzero"`

	Repaired *toolschema.ArgumentRepair `json:"toolgate/repaired,omitzero"`
}

type pendingMeta struct {
	InvocationID    string     `json:"invocationId"`
	ActionRequestID ids.UUID   `json:"actionRequestId,omitzero"`
	Status          string     `json:"status"`
	ExpiresAt       *time.Time `json:"expiresAt,omitzero"`
}

func newPendingMeta(inv *invocation.Invocation) pendingMeta {
	return pendingMeta{InvocationID: inv.ID, ActionRequestID: inv.ActionRequestID, Status: inv.GetToolResult().Status, ExpiresAt: inv.ExpiresAt}
}

func (e resultEncoder) newResultMeta() resultMeta {
	return resultMeta{Server: mcpproto.Implementation{Name: serverName, Version: e.serverVersion}}
}

func (e resultEncoder) newTextResult(text string, isError bool) toolResult {
	result := toolResult{Content: []connectors.ContentBlock{{Type: "text", Text: text}}, IsError: isError}
	if e.isModern {
		result.ResultType, result.Meta = "complete", e.newResultMeta()
	}
	return result
}

// encodeStructuredResult wraps a JSON value in a tool result.
func (e resultEncoder) encodeStructuredResult(value jsontext.Value, isError bool) jsontext.Value {
	result := e.newTextResult("", isError)
	result.Content = connectors.BuildContent(value)
	if value.Kind() == '{' || e.isModern {
		result.StructuredContent = value
	}
	return jsonapi.MustMarshal(result)
}

// newCallReply returns the call's terminal result, or a pending result if the call has not completed.
func newCallReply(r request, handle *invocation.Handle) reply {
	inv := handle.Invocation
	if input := handle.Input; input != nil && !inv.Status.IsTerminal() {
		return r.newInputRequiredReply(newInputRequests(input.Requests, ""), input.State)
	} else if !inv.Status.IsTerminal() && r.isEntryRequest() {
		return newEntryPendingReply(r, inv)
	} else if !inv.Status.IsTerminal() {
		return r.newToolResultReply(jsonapi.MustMarshal(r.encoder.newPendingResult(inv)))
	}
	var response reply
	replay := handle.GetReplay()
	if urlReply, found := r.newURLRequiredReply(handle); found && !handle.Superseded {
		response = urlReply
	} else if r.isEntryRequest() {
		response = newEntryReply(r, handle)
	} else if replay != nil && replay.Superseded {
		response = r.newResultReply(jsonapi.MustMarshal(r.encoder.newSupersededResult(inv, replay)))
	} else if result := r.encoder.encodeCallResult(inv); result != nil {
		response = r.newToolResultReply(addReplayToResult(result, inv, replay)...)
	} else {
		response = addRepairToError(addReplayToError(r.encoder.newCallError(inv), replay), r.repair).toReply(r.message.ID, http.StatusOK)
	}
	response.outcome, response.header = r.newOutcome(inv), r.gateway.HeaderPolicy.FilterResponseHeaders(inv.ResponseHeaders)
	response.call = handle
	return response
}

func (e resultEncoder) newPendingResult(inv *invocation.Invocation) toolResult {
	state := "This call is pending: it is still running."
	switch inv.Status {
	case invocation.AwaitingApproval:
		state = "This call is pending: it has not run yet, because a user must approve it. It has not been rejected, and it will run once when it is approved."
	case invocation.Deferred:
		state = "This call is pending: it has not run yet, because the tool's server is not ready. It will run once when the server is."
	}
	if inv.IsInputOpen() {
		state = "This call is pending: it is waiting for a user's input, which this request cannot supply."
	}
	result := e.newTextResult(fmt.Sprintf(`%s To collect its result, call %s with {"invocationId": %q}, or repeat this call with the same arguments. `+
		`Do not try to do the same thing another way.`, state, gateway.WaitToolName, inv.ID), true)
	result.Meta.Pending = newPendingMeta(inv)
	return result
}

// encodeCallResult returns the fragments of the tool result of a completed call, or nil if its outcome is a JSON-RPC error.
func (e resultEncoder) encodeCallResult(inv *invocation.Invocation) [][]byte {
	connection := e.snapshot.Catalog.FindConnection(inv.ConnectionID)
	// The wait tool can also return the result of a resource or prompt, which is not a tool result.
	entry := e.snapshot.Catalog.FindByEntryID(inv.EntryID)
	isMCP := connection != nil && connection.Kind.IsMCP && (entry == nil || !entry.IsNonTool)
	result := exposeLinks(e.exchange, connection, e.encodeUpstreamResult(inv, isMCP))
	if e.usesErrorResults && inv.Error != nil && (result == nil || !isMCP) { // an MCP upstream's own error result is unchanged
		result = e.encodeCallErrorResult(inv, result)
	}
	result = addMaskingToResult(result, inv)
	if edit := inv.GetAppliedEdit(); edit != nil && result != nil {
		return appendNotice(result, formatEditNotice(edit), "toolgate/edited", edit)
	}
	return result
}

func (e resultEncoder) encodeUpstreamResult(inv *invocation.Invocation, isMCP bool) [][]byte {
	switch failure := inv.Error; {
	case failure == nil && isMCP:
		return e.adaptMCPResult(inv.Result)
	case failure == nil:
		return [][]byte{e.encodeStructuredResult(inv.Result, false)}
	case isMCP && failure.Code == connectors.CodeToolError:
		return e.adaptMCPResult(failure.Details)
	case !isMCP && inv.Status == invocation.Failed && failure.Details != nil && failure.Code != invocation.CodeOutcomeUnknown:
		return [][]byte{e.encodeStructuredResult(failure.Details, true)}
	default:
		return nil
	}
}

// adaptMCPResult returns an upstream's result with only the changes that the client's revision requires.
func (e resultEncoder) adaptMCPResult(result jsontext.Value) [][]byte {
	var fields struct {
		ResultType        valueKind `json:"resultType"`
		StructuredContent valueKind `json:"structuredContent"`
	}
	_ = json.Unmarshal(result, &fields) // the connector has validated that it is an object
	switch {
	case e.isModern && fields.ResultType == 0:
		return prependMember(`"resultType":"complete"`, result)
	case !e.isModern && fields.StructuredContent != 0 && fields.StructuredContent != '{':
		return [][]byte{wrapStructuredContent(result)}
	default:
		return [][]byte{result}
	}
}

// valueKind decodes only the kind of a JSON value, so that a large value is not copied.
type valueKind jsontext.Kind

func (k *valueKind) UnmarshalJSON(value []byte) error {
	*k = valueKind(jsontext.Value(value).Kind())
	return nil
}

// wrapStructuredContent nests structuredContent under the key "result", because legacy revisions require an object.
func wrapStructuredContent(result jsontext.Value) jsontext.Value {
	var fields struct {
		StructuredContent jsontext.Value `json:"structuredContent"`
		UnknownMembers    jsontext.Value `json:",embed"`
	}
	_ = json.Unmarshal(result, &fields)
	fields.StructuredContent = slices.Concat([]byte(`{"result":`), fields.StructuredContent, []byte("}"))
	return jsonapi.MustMarshal(fields)
}

// newCallError returns the JSON-RPC error for a call that completed without a tool result.
func (e resultEncoder) newCallError(inv *invocation.Invocation) rpcError {
	callErr := rpcError{Code: getRejectionCode(e.isModern), Message: inv.Error.Message, Data: newCallErrorData(inv)}
	if callErr.Data.Edited = inv.GetAppliedEdit(); callErr.Data.Edited != nil {
		callErr.Message += " " + formatEditNotice(callErr.Data.Edited)
	}
	if callErr.Data.Masked = inv.GetMasking(); callErr.Data.Masked != nil {
		callErr.Message += " " + callErr.Data.Masked.Notice
	}
	if inv.Status == invocation.Failed {
		callErr.Code = mcpproto.CodeInternalError
	}
	return callErr
}

func newCallErrorData(inv *invocation.Invocation) errorData {
	data := errorData{ReasonCode: inv.Error.Code, Retryable: inv.Error.Retryable, InvocationID: inv.ID, ActionRequestID: inv.ActionRequestID, Tool: inv.ToolName}
	if inv.Decision != nil {
		data.Decision = inv.Decision.Effect.String()
	}
	if inv.Status != invocation.Failed {
		_ = json.Unmarshal(inv.Error.Details, &data.DenialDetails) // only a policy denial has details
	} else if inv.Error.Details != nil {
		data.Details = inv.Error.Details
	}
	return data
}

type replayMeta struct {
	InvocationID string `json:"invocationId"`
	invocation.Replay
}

// newSupersededResult returns the result for a request without an idempotency key that joined the superseded call inv.
func (e resultEncoder) newSupersededResult(inv *invocation.Invocation, replay *invocation.Replay) toolResult {
	result := e.newTextResult(fmt.Sprintf(`%s To read the earlier call's result instead, call %s with {"invocationId": %q}.`, replay.Notice, gateway.WaitToolName, inv.ID), true)
	result.Meta.Replay = replayMeta{InvocationID: inv.ID, Replay: *replay}
	return result
}

// addReplayToResult returns result unchanged if replay is nil.
func addReplayToResult(result [][]byte, inv *invocation.Invocation, replay *invocation.Replay) [][]byte {
	if replay == nil {
		return result
	}
	return appendNotice(result, replay.Notice, "toolgate/replay", replayMeta{InvocationID: inv.ID, Replay: *replay})
}

// addReplayToError returns failure unchanged if replay is nil.
func addReplayToError(failure rpcError, replay *invocation.Replay) rpcError {
	if replay != nil {
		failure.Message, failure.Data.Replay = failure.Message+" "+replay.Notice, replay
	}
	return failure
}

func formatEditNotice(edit *invocation.Edit) string {
	return edit.Notice + " The changes: " + string(jsonapi.MustMarshal(edit.Changes))
}

// appendNotice adds metaValue to the result's _meta, and text as a last content block, since most clients hide _meta from the model.
func appendNotice(resultParts [][]byte, text, metaKey string, metaValue any) [][]byte {
	var fields, meta map[string]jsontext.Value
	_ = json.Unmarshal(bytes.Join(resultParts, nil), &fields) // already validated as an object
	if json.Unmarshal(fields["_meta"], &meta) != nil || meta == nil {
		meta = map[string]jsontext.Value{}
	}
	meta[metaKey] = jsonapi.MustMarshal(metaValue)
	fields["_meta"] = jsonapi.MustMarshal(meta)
	fields["content"] = appendItem(fields["content"], mcpproto.NewTextBlock(text))
	return [][]byte{jsonapi.MustMarshal(fields)}
}
