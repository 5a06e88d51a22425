package mcp

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"slices"
	"time"

	"toolgate/api/route"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// codeRejectedModern replaces mcpproto.CodeServerError in the modern revision, which reserves the range -32768 to -32000.
const codeRejectedModern = -31000

// rpcCodeByReason lists the reason codes that have a specific JSON-RPC error code.
var rpcCodeByReason = map[string]int64{
	"invalid_json":       mcpproto.CodeParseError,
	"invalid_request":    mcpproto.CodeInvalidRequest,
	"method_not_found":   mcpproto.CodeMethodNotFound,
	"invalid_params":     mcpproto.CodeInvalidParams,
	"invalid_parameters": mcpproto.CodeInvalidParams,
	"tool_not_found":     mcpproto.CodeInvalidParams,
	"prompt_not_found":   mcpproto.CodeInvalidParams,
	codeResourceNotFound: mcpproto.CodeInvalidParams,
	"task_not_found":     mcpproto.CodeInvalidParams,
	"header_mismatch":    mcpproto.CodeHeaderMismatch,
	"missing_capability": mcpproto.CodeMissingCapability,

	invocation.CodeInvalidInputState:    mcpproto.CodeInvalidParams,
	invocation.CodeInvalidInputResponse: mcpproto.CodeInvalidParams,
}

func newInvalidRequestError(format string, args ...any) error {
	return apierror.New(apierror.KindInvalid, "invalid_request", format, args...)
}

func newInvalidParamsError(format string, args ...any) error {
	return apierror.New(apierror.KindInvalid, "invalid_params", format, args...)
}

func newHeaderMismatchError(err error) error {
	return apierror.New(apierror.KindInvalid, "header_mismatch", "Header mismatch: %s", err)
}

// params is the union of the parameters of all methods that the SDK does not serve.
type params struct {
	Name      string         `json:"name"`
	Arguments jsontext.Value `json:"arguments"`
	URI       string         `json:"uri"`
	Cursor    string         `json:"cursor"`
	TaskID    string         `json:"taskId"`
	RequestID jsontext.Value `json:"requestId"`

	RequestState   string                    `json:"requestState"`
	InputResponses map[string]jsontext.Value `json:"inputResponses"`

	Meta struct {
		ProgressToken  jsontext.Value `json:"progressToken"`
		TraceParent    jsontext.Value `json:"traceparent"` // ignored if invalid
		IdempotencyKey string         `json:"toolgate/idempotencyKey"`
		LogLevel       string         `json:"io.modelcontextprotocol/logLevel"`
		Capabilities   struct {
			Extensions  map[string]jsontext.Value `json:"extensions"`
			Elicitation jsontext.Value            `json:"elicitation"`
		} `json:"io.modelcontextprotocol/clientCapabilities"`
	} `json:"_meta"`
}

// parseMessage rejects duplicate keys at any depth, so that policies and the upstream cannot read different values.
func parseMessage(data []byte) (m mcpproto.Request, err error) {
	var decoded struct {
		mcpproto.Request
		UnknownMembers jsontext.Value `json:",embed"`
	}
	err = jsonapi.Unmarshal(data, &decoded)
	m = decoded.Request
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Issues != nil {
		err = newInvalidRequestError("Invalid request: %s", apiErr.Issues[0].Message)
	}
	switch kind := m.ID.Kind(); {
	case len(m.ID) > 0 && kind != '"' && kind != '0':
		return mcpproto.Request{}, newInvalidRequestError("Invalid request: id must be a string or a number")
	case err == nil && (m.JSONRPC != "2.0" || m.Method == ""):
		return m, newInvalidRequestError(`Invalid request: a message needs "jsonrpc": "2.0" and a method`)
	}
	return m, err
}

func parseParams(m mcpproto.Request) (p params, err error) {
	if err := json.Unmarshal(jsonapi.CoalesceObject(m.Params), &p); err != nil {
		return p, newInvalidParamsError("params and its inputResponses must be objects, and its name, uri, cursor, taskId, requestState and idempotency key must be strings")
	}
	return p, nil
}

// reply is the response to one message, with its HTTP status and headers.
type reply struct {
	status     int
	parts      [][]byte // JSON fragments, so that a large result is not copied; nil for a notification
	header     http.Header
	outcome    *invocation.Outcome // set if the response reports the state of a call
	call       *invocation.Handle  // set if it is the response of tools/call for a completed call
	retryAfter time.Duration
}

// newReply returns a JSON-RPC response in which member ("result" or "error") is the concatenation of valueParts. An empty id is encoded as null.
func newReply(status int, id jsontext.Value, member string, valueParts ...[]byte) reply {
	if len(id) == 0 {
		id = jsontext.Value("null")
	}
	prefix := []byte(`{"jsonrpc":"2.0","id":` + string(id) + `,"` + member + `":`)
	return reply{status: status, parts: slices.Concat([][]byte{prefix}, valueParts, [][]byte{[]byte("}")})}
}

func (r reply) countBytes() (byteCount int) {
	for _, part := range r.parts {
		byteCount += len(part)
	}
	return byteCount
}

type rpcError mcpproto.Error[errorData]

type errorData struct {
	ReasonCode   string           `json:"reasonCode"`
	Retryable    bool             `json:"retryable"`
	RetryAfterMs int64            `json:"retryAfterMs,omitzero"`
	Issues       []apierror.Issue `json:"issues,omitempty"`

	InvocationID    string   `json:"invocationId,omitzero"`
	ActionRequestID ids.UUID `json:"actionRequestId,omitzero"`
	Tool            string   `json:"tool,omitzero"`
	URI             string   `json:"uri,omitzero"`
	Decision        string   `json:"decision,omitzero"`
	invocation.DenialDetails
	Details any                 `json:"details,omitzero"`
	Edited  *invocation.Edit    `json:"edited,omitzero"`
	Masked  *invocation.Masking `json:"masked,omitzero"`
	Replay  *invocation.Replay  `json:"replay,omitzero"`

	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`

	RequiredCapabilities jsontext.Value `json:"requiredCapabilities,omitzero"`
}

func newErrorData(apiErr *apierror.Error) errorData {
	return errorData{
		ReasonCode: apiErr.Code, Retryable: apiErr.RetryAfter > 0, RetryAfterMs: apiErr.RetryAfter.Milliseconds(),
		Issues: apiErr.Issues, Details: apiErr.Details,
	}
}

func (e rpcError) toReply(id jsontext.Value, status int) reply {
	return newReply(status, id, "error", jsonapi.MustMarshal(e))
}

func getRejectionCode(isModern bool) int64 {
	if isModern {
		return codeRejectedModern
	}
	return mcpproto.CodeServerError
}

// newErrorReply returns the response to a request that was not admitted, with the HTTP status of err.
func (h *Handler) newErrorReply(x *exchange, id jsontext.Value, err error) reply {
	apiErr := route.ToAPIError(h.Log, "MCP gateway", err)
	e := rpcError{Code: cmp.Or(rpcCodeByReason[apiErr.Code], getRejectionCode(x.isModern())), Message: apiErr.Error(), Data: newErrorData(apiErr)}
	if apiErr.Kind.IsServerError() {
		e.Code = mcpproto.CodeInternalError
	}
	if e.Code == mcpproto.CodeMissingCapability {
		e.Data.RequiredCapabilities = jsontext.Value(`{"extensions":{"` + tasksExtension + `":{}}}`)
	}
	response := e.toReply(id, route.GetHTTPStatus(apiErr))
	response.retryAfter = apiErr.RetryAfter
	return response
}

// toInBandError sets the HTTP status of a rejection to 200, because clients treat any other status as a transport error,
// and resend the call after a 401 or 403. An overload error retains its status, so that the client backs off.
func toInBandError(err error) error {
	apiErr := apierror.From(err)
	if apiErr == nil || apiErr.RetryAfter > 0 {
		return err
	}
	inBandErr := *apiErr
	inBandErr.Kind = apierror.KindInBand
	return &inBandErr
}

// prependMember returns the fragments of object with member, in the form `"name":value`, inserted first.
func prependMember(member string, object jsontext.Value) [][]byte {
	rest := bytes.TrimSpace(bytes.TrimSpace(object)[1:])
	if rest[0] != '}' {
		member += ","
	}
	return [][]byte{[]byte("{" + member), rest}
}
