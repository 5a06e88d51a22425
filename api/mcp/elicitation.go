package mcp

import (
	"context"
	"crypto/rand"
	"encoding/json/jsontext"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

// elicitationHandler relays the elicitation requests of a running call to its client, and stores the client's responses.
// A legacy client gets requests on the call's event stream. A modern client gets an input_required result (input_required.go).
type elicitationHandler struct {
	gateways    *gateway.Service
	invocations *invocation.Submitter
	log         *slog.Logger
}

// getElicitationModes returns the modes in which the client of r can receive a request.
func (r request) getElicitationModes() mcpproto.ElicitationModes {
	if r.isModern() {
		return mcpproto.ParseElicitationModes(r.params.Meta.Capabilities.Elicitation)
	}
	if modes := parseSessionModes(r.Gin.GetHeader(mcpproto.SessionHeader)); modes != 0 && r.writer.acceptsEventStream() {
		return modes
	}
	return 0
}

// waitWithInput is waitWithProgress for a call whose upstream may request input. It also returns if r cannot receive a request,
// or if it has set handle.Input for a modern client.
func (h *elicitationHandler) waitWithInput(r request, handle *invocation.Handle, timeout time.Duration) {
	handle.WatchesInput = true
	if writer := &r.writer; !r.isModern() && r.getElicitationModes().Contains(mcpproto.URLMode) {
		handle.OnElicitationComplete = func(id string) { writer.writeNotification(encodeCompleteNotification(id)) }
	}
	var sent *invocation.Input // the last round that was sent on the event stream
	for waitWithProgress(r, handle, timeout); handle.HasUnreadInput() && r.Context().Err() == nil; waitWithProgress(r, handle, timeout) {
		input, err := handle.ReadInput(r.Context(), r.getElicitationModes())
		if err == nil && input != nil && !r.isModern() && sent == nil {
			err = h.gateways.SavePendingRequest(r.Context(), r.newPendingRequest(r.message.ID), handle.ID, invocation.InputTimeout)
		}
		if err != nil {
			h.log.Warn("elicitation request not relayed", "invocation", handle.ID, "error", err)
		}
		if err != nil || handle.HasUnreadInput() {
			break
		}
		timeout = time.Duration(handle.TimeoutMs)*time.Millisecond + recoveryTimeout
		switch {
		case input == nil:
		case !r.isModern():
			r.writer.writeNotification(encodeElicitRequest(input))
			sent, timeout = input, timeout+invocation.InputTimeout
			handle.WatchesTask = false // returning for an upstream's task would withdraw the request
		case !submitEarlyResponses(r, handle, input):
			handle.Input = input
			return
		}
	}
	if sent != nil {
		h.finishStream(r, handle, sent)
	}
}

// finishStream withdraws the request for sent if it has no response: from the upstream after a disconnect, and otherwise from the client.
func (h *elicitationHandler) finishStream(r request, handle *invocation.Handle, sent *invocation.Input) {
	if r.Context().Err() != nil {
		handle.CancelInput(r.Context(), r.Actor)
	} else if handle.InputRound == sent.Round && handle.InputStatus != invocation.InputAnswered {
		r.writer.writeNotification(jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", Method: "notifications/cancelled",
			Params: jsonapi.MustMarshal(map[string]string{"requestId": sent.State})}))
	}
	if _, err := h.gateways.DeletePendingRequest(context.WithoutCancel(r.Context()), r.newPendingRequest(r.message.ID)); err != nil {
		h.log.Warn("failed to delete a pending MCP request", "invocation", handle.ID, "error", err)
	}
}

// getFirstKey returns the key of the one request of input that a legacy client gets. The next round repeats the others.
func getFirstKey(input *invocation.Input) string {
	return slices.Min(slices.Collect(maps.Keys(input.Requests)))
}

// encodeElicitRequest returns the request for a legacy client. Its ID is the state of the round, so any replica can handle the response.
func encodeElicitRequest(input *invocation.Input) []byte {
	elicitation := input.Requests[getFirstKey(input)]
	if elicitation.GetMode() == mcpproto.URLMode && elicitation.ID == "" { // a modern upstream sends no ID
		elicitation.ID = rand.Text()
	}
	return jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", ID: jsonapi.MustMarshal(input.State), Method: mcpproto.ElicitMethod, Params: jsonapi.MustMarshal(elicitation)})
}

func encodeCompleteNotification(elicitationID string) []byte {
	return jsonapi.MustMarshal(mcpproto.Request{JSONRPC: "2.0", Method: mcpproto.ElicitationCompleteMethod, Params: jsonapi.MustMarshal(mcpproto.Elicitation{ID: elicitationID})})
}

// watchCompletions returns the events for relayCompletion. The channel is nil unless r is the stream of a legacy client that declared URL mode.
func (h *elicitationHandler) watchCompletions(r request) (events <-chan any, stop func()) {
	if r.isModern() || !r.getElicitationModes().Contains(mcpproto.URLMode) {
		return nil, func() {}
	}
	watcher := h.invocations.WatchCompletions(r.Actor)
	return watcher.C, watcher.Close
}

func (h *elicitationHandler) relayCompletion(r request, event any) {
	if id := h.invocations.ParseCompletion(r.Actor.TokenID, event); id != "" {
		writeStreamEvent(r, formatMessageEvent(encodeCompleteNotification(id)))
	}
}

// isElicitResponse reports whether m has the form of a response to a request of encodeElicitRequest.
func isElicitResponse(m mcpproto.Request) bool {
	return m.Method == "" && m.JSONRPC == "2.0" && strings.HasPrefix(jsonapi.GetString(m.ID), "inv_")
}

// handleResponse stores a legacy client's response. A late or repeated response is accepted and ignored, as JSON-RPC peers do.
func (h *elicitationHandler) handleResponse(x *exchange, id jsontext.Value, data []byte) (reply, error) {
	var response struct {
		Result         jsontext.Value `json:"result"`
		Error          jsontext.Value `json:"error"`
		UnknownMembers jsontext.Value `json:",embed"`
	}
	if err := jsonapi.Unmarshal(data, &response); err != nil {
		return reply{}, err
	}
	handle, round, err := h.invocations.OpenInputHandle(x.Context(), x.Actor, jsonapi.GetString(id))
	if err != nil {
		return reply{}, err
	}
	defer handle.Close()
	accepted := reply{status: http.StatusAccepted}
	input, err := handle.ReadInput(x.Context(), mcpproto.AllElicitationModes)
	if err != nil || input == nil {
		return accepted, err
	}
	inputResponse := connectors.InputResponse{Result: response.Result}
	if response.Error.Kind() == '{' {
		inputResponse = connectors.InputResponse{Error: response.Error}
	}
	_, err = handle.SubmitInputResponses(x.Context(), x.Actor, round, map[string]connectors.InputResponse{getFirstKey(input): inputResponse})
	if apierror.From(err) != nil { // a client does not send a second response
		handle.CancelInput(x.Context(), x.Actor)
	}
	return accepted, err
}
