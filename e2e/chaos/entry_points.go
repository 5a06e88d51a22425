package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"toolgate/internal/cli/apiclient"
	"toolgate/internal/execution/invocation"
)

// entryPoint sends one request for an operation.
type entryPoint func(*workload, context.Context, *operation) callResponse

func (w *workload) formatArguments(op *operation) string {
	if op.rule == ruleCharge {
		return fmt.Sprintf(`{"amount": %d, "reason": %q}`, op.amount, op.name)
	}
	return fmt.Sprintf(`{"method": "POST", "url": "%s/%s/%s"}`, w.external.URL, op.rule, op.name)
}

func (w *workload) callViaHook(ctx context.Context, op *operation) callResponse {
	agent := apiclient.Client{Key: w.agentKey.Load().token}
	scope := op.connection + ".write"
	if op.rule == ruleCharge {
		scope = "treasury.charge"
	}
	status, accepted := w.send(ctx, agent.WithHeader("Idempotency-Key", op.name), http.MethodPost, "/hooks/v1/tools/invoke",
		fmt.Sprintf(`{"version": "1", "in_reply_to_delivery_id": %q, "requested_scope": %q, "arguments": %s}`, w.messageID, scope, w.formatArguments(op)))
	if status != http.StatusAccepted {
		return callResponse{httpStatus: status, code: accepted.Get("error.code").Str}
	}
	call := "/hooks/v1/tools/invocations/" + accepted.Get("invocation_id").Str
	if op.isCancelled {
		w.send(ctx, agent, http.MethodPost, call+"/cancel", "")
	}
	status, result := w.send(ctx, agent, http.MethodGet, call+"?wait=3", "")
	return callResponse{
		isTerminal:   status == http.StatusOK && (result.Get("result").Exists() || result.Get("error").Exists()),
		invocationID: accepted.Get("invocation_id").Str, code: result.Get("error.code").Str,
	}
}

func (w *workload) formatMCPCall(op *operation, meta string) string {
	return fmt.Sprintf(`{"jsonrpc": "2.0", "id": %q, "method": "tools/call", "params": {"name": "%s__write", "arguments": %s, "_meta": {%s}}}`,
		op.name, op.connection, w.formatArguments(op), meta)
}

func (w *workload) callViaMCP(ctx context.Context, op *operation) callResponse {
	_, reply := w.send(ctx, apiclient.Client{Key: w.gatewayToken}, http.MethodPost, w.mcpPath,
		w.formatMCPCall(op, fmt.Sprintf(`"toolgate/idempotencyKey": %q`, op.name)))
	return parseMCPResponse(reply)
}

func parseMCPResponse(reply gjson.Result) callResponse {
	errorData, meta := reply.Get("error.data"), reply.Get("result._meta")
	switch replay := meta.Get("toolgate/replay"); {
	case errorData.Get("invocationId").Exists():
		return callResponse{isTerminal: true, invocationID: errorData.Get("invocationId").Str, code: errorData.Get("reasonCode").Str}
	case !reply.Get("result").Exists() || meta.Get("toolgate/pending").Exists():
		return callResponse{}
	case replay.Get("superseded").Bool():
		return callResponse{isTerminal: true, invocationID: replay.Get("invocationId").Str, status: invocation.Status(replay.Get("status").Str)}
	case reply.Get("result.isError").Bool():
		return callResponse{isTerminal: true, status: invocation.Failed}
	default:
		return callResponse{isTerminal: true}
	}
}

// callViaUnkeyedMCP calls with no idempotency key, and disconnects with a TCP half-close. The server detects the disconnect,
// but a response that is already in transit still arrives. No server can detect the loss of such a response,
// so a client that discarded it would cause duplicate effects that Toolgate cannot prevent.
func (w *workload) callViaUnkeyedMCP(ctx context.Context, op *operation) callResponse {
	w.mu.Lock()
	op.requestCount++
	isFirst := op.requestCount == 1
	w.mu.Unlock()
	disconnectAfter := requestTimeout
	if isFirst {
		disconnectAfter = op.disconnectAfter
	}
	request, err := http.NewRequest(http.MethodPost, w.pickGatewayURL()+w.mcpPath, strings.NewReader(w.formatMCPCall(op, "")))
	if err != nil {
		return callResponse{}
	}
	request.Header = http.Header{"Authorization": {"Bearer " + w.gatewayToken}, "Content-Type": {"application/json"}}
	conn, err := net.Dial("tcp", request.URL.Host)
	if err != nil {
		return callResponse{}
	}
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if request.Write(conn) != nil {
		return callResponse{}
	}
	defer time.AfterFunc(disconnectAfter, func() { _ = conn.(*net.TCPConn).CloseWrite() }).Stop()
	response, err := http.ReadResponse(bufio.NewReader(conn), request)
	if err != nil {
		return callResponse{}
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body) // a complete JSON value is accepted even if the process was killed before the last chunk
	w.external.leaks.scan("an MCP response", string(body))
	if !gjson.ValidBytes(body) {
		return callResponse{}
	}
	return parseMCPResponse(gjson.ParseBytes(body))
}

func (w *workload) callViaSession(ctx context.Context, op *operation) callResponse {
	status, reply := w.send(ctx, apiclient.Client{}.WithHeader("X-Paperclip-Tool-Gateway-Token", w.sessionToken), http.MethodPost, "/api/tool-gateway/tools/call",
		fmt.Sprintf(`{"tool": "%s__write", "parameters": %s, "idempotencyKey": %q}`, op.connection, w.formatArguments(op), op.name))
	response := callResponse{invocationID: reply.Get("invocationId").Str, code: reply.Get("code").Str}
	response.isTerminal = response.invocationID != "" && response.code != "approval_required" && response.code != "action_execution_in_progress"
	if status == http.StatusOK && reply.Get("result.error").Str != "" {
		response.status = invocation.Failed
	}
	return response
}
