// Package mcpwire is the transport-independent part of the MCP client: JSON-RPC, the handshake, pagination and results.
// JSON that is only forwarded is not decoded.
package mcpwire

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// Values of connectors.Failure.Code.
const (
	CodeRPCError    = connectors.CodeRPCError
	CodeInvalidJSON = "mcp_remote_invalid_json"
)

var lastRequestID atomic.Int64

// Request is an outgoing request, or a notification if ID is zero.
type Request struct {
	JSONRPC string `json:"jsonrpc"`
	ID      int64  `json:"id,omitzero"`
	Method  string `json:"method"`
	Params  any    `json:"params,omitzero"`

	arguments jsontext.Value // the tool arguments, which Encode substitutes for the {} at the end of Params
}

// Encode returns the request as one line without a trailing newline. The arguments may be large and were
// validated at admission, so they are copied without being parsed again.
func (r Request) Encode() []byte {
	encoded := jsonapi.MustMarshal(r)
	if r.arguments == nil {
		return encoded
	}
	line := slices.Concat(bytes.TrimSuffix(encoded, []byte("{}}}")), r.arguments, []byte("}}"))
	if bytes.IndexByte(line, '\n') >= 0 || bytes.IndexByte(line, '\r') >= 0 {
		_ = line.Compact() // cannot fail: the JSON is valid
	}
	return line
}

func newRequest(method string, params any) Request {
	return Request{JSONRPC: "2.0", ID: lastRequestID.Add(1), Method: method, Params: params}
}

// Message is any JSON-RPC message from a server, or the response to a server's request.
type Message struct {
	mcpproto.Request
	Result jsontext.Value `json:"result,omitzero"`
	Error  *RPCError      `json:"error,omitzero"`

	// Revision is set by the connector in the response to a call. Only in the modern revision is input_required continued.
	Revision string `json:"-"`

	summary resultSummary // set by ParseMessages
}

// RPCError is the error member of a server's response.
type RPCError mcpproto.Error[jsontext.Value]

// ParseID parses a Request.ID or progress token, which some servers return as a string. It returns 0, which no request uses, for any other value.
func ParseID(raw jsontext.Value) int64 {
	id, _ := strconv.ParseUint(string(bytes.Trim(raw, `"`)), 10, 63)
	return int64(id)
}

// IsResponseTo reports whether m is the response to request id. An error without an ID also matches, because a server sends that if it cannot parse the request.
func (m Message) IsResponseTo(id int64) bool {
	if m.Error != nil {
		return ParseID(m.ID) == id || jsonapi.IsNull(m.ID)
	}
	return m.Result != nil && ParseID(m.ID) == id
}

// BuildReply returns the response if m is a server's request. It rejects every method except ping, so it applies only if no InputRouter handles m.
func (m Message) BuildReply() (_ []byte, isRequest bool) {
	if m.Method == "" || jsonapi.IsNull(m.ID) {
		return nil, false
	}
	reply := Message{JSONRPC: "2.0", ID: m.ID}
	switch m.Method {
	case "ping":
		reply.Result = jsontext.Value("{}")
	case mcpproto.ElicitMethod:
		reply.Error = &RPCError{Code: mcpproto.CodeMethodNotFound, Message: elicitationRejection + noElicitorProblem}
	case "sampling/createMessage", "roots/list":
		reply.Error = &RPCError{Code: mcpproto.CodeMethodNotFound, Message: samplingRejection}
	default:
		reply.Error = &RPCError{Code: mcpproto.CodeMethodNotFound, Message: "Toolgate does not relay this request to its callers"}
	}
	return jsonapi.MustMarshal(reply), true
}

// ParseProgress returns the progress in m and the ID of its request. The ID is 0 if m is not a valid progress notification.
func (m Message) ParseProgress() (_ connectors.Progress, id int64) {
	var params struct {
		connectors.Progress
		Token jsontext.Value `json:"progressToken"`
	}
	if m.Method != "notifications/progress" || json.Unmarshal(m.Params, &params) != nil {
		return connectors.Progress{}, 0
	}
	return params.Progress, ParseID(params.Token)
}

// ToFailure converts e to a failure, and classifies its effect.
func (e *RPCError) ToFailure() *connectors.Failure {
	message := fmt.Sprintf("The upstream returned JSON-RPC error %d", e.Code)
	failure := &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: CodeRPCError, Message: appendUpstreamText(message, e.Message), Details: jsonapi.MustMarshal(e)}
	if e.Code == mcpproto.CodeHeaderMismatch || e.Code == mcpproto.CodeUnsupportedVersion { // a server checks both before it runs a tool
		failure.Effect = connectors.EffectNone
	}
	return failure
}

// appendUpstreamText appends upstreamText to message if it is short. It is never truncated,
// because a partial credential could not be scrubbed. Failure.Details contains the full text.
func appendUpstreamText(message, upstreamText string) string {
	if upstreamText == "" || len(upstreamText) > 2000 {
		return message
	}
	return message + ": " + upstreamText
}

// NewInvalidResponseFailure returns the failure for a response that cannot be interpreted. The effect is unknown, because the request may have run.
func NewInvalidResponseFailure(description string) *connectors.Failure {
	return &connectors.Failure{Code: CodeInvalidJSON, Message: "The upstream's response " + description}
}

// AsFailure returns the failure that err wraps, or a CodeDropped failure with an unknown effect.
func AsFailure(err error) *connectors.Failure {
	if failure, ok := errors.AsType[*connectors.Failure](err); ok {
		return failure
	}
	return &connectors.Failure{Code: connectors.CodeDropped, Message: err.Error()}
}

// AsRPCError returns the JSON-RPC error that err was converted from, or nil.
func AsRPCError(err error) (rpcErr *RPCError) {
	if failure, ok := errors.AsType[*connectors.Failure](err); !ok || failure.Code != CodeRPCError || json.Unmarshal(failure.Details, &rpcErr) != nil {
		return nil
	}
	return rpcErr
}

// ParseMessages parses one message, or a batch as revision 2025-03-26 allows. It rejects duplicate keys.
// A result may be large, so it is scanned once and Message.Result is a subslice of data.
func ParseMessages(data jsontext.Value) ([]Message, error) {
	messages, err := unmarshalMessages(data)
	// JavaScript servers can truncate text inside a surrogate pair. Substituting U+FFFD preserves the result of a call that ran.
	if err != nil && data.Format(jsontext.AllowInvalidUTF8(true)) == nil {
		return unmarshalMessages(data)
	}
	return messages, err
}

func unmarshalMessages(data jsontext.Value) ([]Message, error) {
	parsed := make([]struct {
		Message
		Result resultSpan `json:"result"`
	}, 1)
	var target any = &parsed[0]
	if data.Kind() == '[' {
		target = &parsed
	}
	if err := json.Unmarshal(data, target); err != nil {
		return nil, err
	}
	messages := make([]Message, len(parsed))
	for i, p := range parsed {
		if messages[i] = p.Message; p.Result.end > 0 {
			messages[i].Result = slices.Clip(bytes.TrimLeft(data[p.Result.start:p.Result.end], ": \t\r\n"))
			messages[i].summary = p.Result.summary
		}
	}
	return messages, nil
}

// resultSpan is the byte range of a result in its message. start is the offset after the member name.
type resultSpan struct {
	start, end int64
	summary    resultSummary
}

func (s *resultSpan) UnmarshalJSONFrom(dec *jsontext.Decoder) (err error) {
	if s.start = dec.InputOffset(); dec.PeekKind() == '{' {
		err = json.UnmarshalDecode(dec, &s.summary)
	} else {
		_, err = dec.ReadValue()
	}
	s.end = dec.InputOffset()
	return err
}

// resultSummary has the members that determine the type of a tool result. Any JSON object decodes into it.
type resultSummary struct {
	ResultType jsontext.Value `json:"resultType"`
	IsError    jsontext.Value `json:"isError"`
	Task       jsontext.Value `json:"task"` // the task format of revision 2025-11-25
	Content    presenceFlag   `json:"content"`
	Structured presenceFlag   `json:"structuredContent"` // declared only because skipping an unknown member is slower
}

// presenceFlag records that a member is present, without copying its potentially large value.
type presenceFlag bool

func (p *presenceFlag) UnmarshalJSON([]byte) error {
	*p = true
	return nil
}
