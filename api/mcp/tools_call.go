package mcp

import (
	"encoding/json/jsontext"
	"log/slog"
	"math"
	"sync"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/telemetry"
)

const (
	// keepAliveInterval is the interval between SSE keep-alive comments while a call is pending.
	keepAliveInterval = 10 * time.Second
	// minWaitTimeout prevents a model from calling the wait tool in a tight loop.
	minWaitTimeout = time.Second
	// recoveryTimeout is added to a call's timeout, to allow for recovery after a worker crash.
	recoveryTimeout = time.Minute
)

// toolsHandler serves tools/list and tools/call, including the gateway's built-in tools.
type toolsHandler struct {
	gateways    *gateway.Service
	discovery   *discovery.Service
	invocations *invocation.Submitter
	logging     *loggingHandler
	log         *slog.Logger
	caches      sync.Map // company ID to *toolCache
}

func (h *toolsHandler) registerMethods(methods map[string]method) {
	methods[gateway.ListAction] = method{serve: h.listTools}
	methods[gateway.CallAction] = method{serve: h.traceCall, requiresName: true}
}

// traceCall runs callTool in a server span. The span is named after the tool only once it is resolved, because params.name is untrusted text.
func (h *toolsHandler) traceCall(r request) (reply, error) {
	r.span = telemetry.StartServerToolCall(r.Context(), jsonapi.GetString(r.params.Meta.TraceParent), r.getRevision())
	response, err := h.callTool(r)
	var errorType string
	switch apiErr := apierror.From(err); {
	case apiErr != nil:
		errorType = apiErr.Code
	case err != nil:
		errorType = "_OTHER"
	case response.outcome != nil:
		errorType = response.outcome.ErrorCode
	}
	r.span.End(errorType)
	if err != nil {
		return r.convertRejection(err)
	}
	return response, nil
}

func (h *toolsHandler) callTool(r request) (reply, error) {
	if err := r.requireAction(gateway.CallAction); err != nil {
		return reply{}, err
	}
	if r.gateway.IsReservedToolName(r.params.Name) {
		switch r.params.Name {
		case gateway.WaitToolName:
			return h.waitForPendingCall(r)
		case r.gateway.OnDemandToolsConfig.SearchToolName:
			return h.searchTools(r)
		default:
			return h.runTool(r)
		}
	}
	tool, err := resolveTool(r.exchange, r.params.Name)
	if err != nil {
		return reply{}, err
	}
	if r.isModern() {
		if err := mcpproto.CheckParamHeaders(r.Gin.Request.Header, tool.Definition, r.params.Arguments); err != nil {
			return reply{}, newHeaderMismatchError(err)
		}
	}
	return h.submitCall(r, tool)
}

func (h *toolsHandler) submitCall(r request, tool *catalog.Tool) (reply, error) {
	key, err := r.GetIdempotencyKey(r.params.Meta.IdempotencyKey)
	if err == nil {
		err = r.checkURLResponses()
	}
	if err != nil {
		return reply{}, toInBandError(err)
	}
	handle, err := h.invocations.Submit(r.span.BindTool(r.Context(), tool.GatewayName), invocation.Request{
		EntryPoint: invocation.EntryPointMCP, Caller: r.Actor, Tool: tool, ToolName: r.params.Name, Arguments: r.params.Arguments,
		IdempotencyKey: key, Headers: r.gateway.HeaderPolicy.FilterRequestHeaders(r.Gin.Request.Header), OnLog: h.logging.newRelayFunc(r),
		ElicitationModes: r.getElicitationModes(), InputState: r.params.RequestState, InputResponses: r.listInputResponses(""),
	})
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Issues != nil && len(filterVisibleTools(r.exchange, tool)) == 0 {
		return reply{}, newToolNotFoundError(r.params.Name) // the issues would describe a hidden tool's schema
	} else if err != nil {
		return reply{}, toInBandError(err)
	}
	defer handle.Close()
	if handle.Repair != nil && len(filterVisibleTools(r.exchange, tool)) > 0 {
		r.repair = toolschema.MergeRepairs(r.repair, handle.Repair)
	}

	switch {
	case handle.Status.IsTerminal():
	case handle.Superseded, r.params.RequestState != "", handle.ActionRequestID == "" && handle.Status != invocation.Deferred:
		handle.WatchesTask = true
		waitForCall(r, handle, time.Duration(handle.TimeoutMs)*time.Millisecond+recoveryTimeout)
		canBecomeTask := tool.Connection.Kind.IsMCP && !r.isEntryRequest() && !handle.Status.IsTerminal()
		if handle.WatchesTask = false; canBecomeTask && !handle.UnkeyedDuplicate && r.Context().Err() != nil {
			h.handleDisconnect(r, handle)
		} else if handle.HasTask && handle.Input == nil {
			return h.waitForUpstreamTask(r, handle), nil
		} else if r.Context().Err() == nil && handle.Input == nil {
			handle.MarkDetached(r.Context())
		}
	case supportsTasks(r) && !r.isEntryRequest():
		handle.MarkDetached(r.Context())
		return r.newTaskReply(handle.Invocation), nil
	default:
		handle.MarkDetached(r.Context()) // a retry now joins this call instead of creating another approval request
		h.waitForApproval(r, handle)
	}
	return newCallReply(r, handle), nil
}

type progressParams struct {
	Token jsontext.Value `json:"progressToken"`
	connectors.Progress
}

// waitForCall relays progress and elicitation requests until the call completes, timeout expires or the client disconnects.
func waitForCall(r request, handle *invocation.Handle, timeout time.Duration) {
	if handle.ElicitationModes == 0 {
		waitWithProgress(r, handle, timeout)
	} else {
		r.elicitation.waitWithInput(r, handle, timeout)
	}
}

func waitWithProgress(r request, handle *invocation.Handle, timeout time.Duration) {
	if token := r.params.Meta.ProgressToken; !jsonapi.IsNull(token) && handle.OnProgress == nil {
		writer, lastProgress := &r.writer, math.Inf(-1) // capturing r would move it to the heap
		handle.OnProgress = func(update connectors.Progress) {
			if update.Progress > lastProgress { // MCP requires progress to increase
				lastProgress = update.Progress
				writer.writeNotification([]byte(`{"jsonrpc":"2.0","method":"notifications/progress","params":` + string(jsonapi.MustMarshal(progressParams{token, update})) + `}`))
			}
		}
	}
	for ; timeout > keepAliveInterval; timeout -= keepAliveInterval {
		startedAt := time.Now()
		if handle.WaitFor(r.Context(), keepAliveInterval); time.Since(startedAt) < keepAliveInterval {
			return // the call completed, the client disconnected, or the server is shutting down
		}
		r.writer.writeKeepAlive()
	}
	handle.WaitFor(r.Context(), timeout)
}
