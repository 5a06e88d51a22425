package mcpwire

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const (
	// maxOpenElicitations bounds the pending requests of a server for one call.
	maxOpenElicitations = 16
	// maxPendingRejections bounds the error responses that one router sends concurrently. Further rejected requests get no response.
	maxPendingRejections = 64
	// abandonedCallWindow is how long a call that ended without a response is assumed to be still running at the server.
	abandonedCallWindow = 10 * time.Minute
	// legacyInputKey is the key of a legacy server's request in a round.
	legacyInputKey = "elicitation"

	elicitationRejection = "Toolgate cannot relay the elicitation request, because "
	noElicitorProblem    = "the caller does not support elicitation"
)

// InputRouter assigns the elicitation requests on a legacy server's stream to the calls that use that stream.
// The protocol does not identify which call a request belongs to. The zero value is ready to use.
type InputRouter struct {
	// IsShared means that the calls have different callers, so a request is relayed only if exactly one call can have caused it.
	IsShared bool
	// Parent is the session's router, if this one serves the stream of a single call. A completion may arrive on either stream.
	Parent *InputRouter

	rejectionCount atomic.Int64 // see maxPendingRejections
	completions    completionSet
	mu             sync.Mutex
	calls          []*RoutedCall                      // in the order of AddCall
	withdraw       map[string]context.CancelCauseFunc // by the ID of an open request
	abandonedAt    time.Time
}

// RoutedCall is a call that is registered with an InputRouter.
type RoutedCall struct {
	router    *InputRouter
	ctx       context.Context
	elicitor  connectors.Elicitor
	openCount int            // pending requests; guarded by the router's lock
	ambiguous sync.WaitGroup // pending requests that another call of the same caller may have caused
}

// AddCall registers a call before it is sent. elicitor may be nil. The result is nil if the call cannot affect routing.
func (r *InputRouter) AddCall(ctx context.Context, elicitor connectors.Elicitor) *RoutedCall {
	if elicitor == nil && !r.IsShared {
		return nil
	}
	call := &RoutedCall{router: r, ctx: ctx, elicitor: elicitor}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls = append(r.calls, call)
	return call
}

// Remove unregisters c, which may be nil, after its request returned err. It waits for the requests that c may be relaying for another call.
func (c *RoutedCall) Remove(err error) {
	if c == nil {
		return
	}
	r := c.router
	r.getCompletions().addError(c.elicitor, err)
	r.mu.Lock()
	r.calls = slices.DeleteFunc(r.calls, func(other *RoutedCall) bool { return other == c })
	if err != nil && AsFailure(err).Effect == connectors.EffectUnknown {
		r.abandonedAt = time.Now()
	}
	r.mu.Unlock()
	c.ambiguous.Wait()
}

func (r *InputRouter) getCompletions() *completionSet { return &cmp.Or(r.Parent, r).completions }

var errWithdrawn = &connectors.Failure{Message: "The server cancelled its request"}

// ResponseSender sends the response to an elicitation request. See connectors.InputResponse for credentialHeaders.
type ResponseSender func(response []byte, credentialHeaders http.Header)

// HandleMessage reports whether m is an elicitation request, or the cancellation or completion of one. It does not block:
// it calls send with the response from another goroutine.
func (r *InputRouter) HandleMessage(m Message, send ResponseSender) (isHandled bool) {
	switch {
	case m.Method == mcpproto.ElicitMethod && !jsonapi.IsNull(m.ID):
		if err := r.startRelay(m, send); err != nil {
			go r.sendResponse(send, m.ID.Clone(), connectors.InputResponse{Error: jsonapi.MustMarshal(err)})
		}
		return true
	case m.Method == mcpproto.ElicitationCompleteMethod:
		r.getCompletions().notifyCaller(m.Params)
		return true
	case m.Method == "notifications/cancelled":
		var params struct {
			RequestID jsontext.Value `json:"requestId"`
		}
		_ = json.Unmarshal(m.Params, &params) // an invalid ID matches no request
		r.mu.Lock()
		defer r.mu.Unlock()
		if withdraw := r.withdraw[string(params.RequestID)]; withdraw != nil {
			withdraw(errWithdrawn)
			return true
		}
	}
	return false
}

func (r *InputRouter) startRelay(m Message, send ResponseSender) *RPCError {
	r.mu.Lock()
	defer r.mu.Unlock()
	call, problem := r.selectCall(m)
	if call == nil {
		return &RPCError{Code: mcpproto.CodeInvalidRequest, Message: elicitationRejection + problem}
	}
	var request mcpproto.Elicitation
	if m.Params.Kind() != '{' || json.Unmarshal(removeRelatedTask(m.Params), &request) != nil {
		return &RPCError{Code: mcpproto.CodeInvalidParams, Message: "The params of the elicitation request are invalid"}
	}
	r.getCompletions().addRequest(call.elicitor, request)
	ctx, withdraw := context.WithCancelCause(call.ctx)
	if r.withdraw == nil {
		r.withdraw = map[string]context.CancelCauseFunc{}
	}
	id, isAmbiguous := m.ID.Clone(), len(r.calls) > 1
	r.withdraw[string(id)] = withdraw
	if call.openCount++; isAmbiguous {
		call.ambiguous.Add(1)
	}
	go func() {
		defer withdraw(nil)
		response := elicit(ctx, call.elicitor, request)
		r.mu.Lock()
		delete(r.withdraw, string(id))
		if call.openCount--; isAmbiguous {
			call.ambiguous.Done()
		}
		r.mu.Unlock()
		if !errors.Is(context.Cause(ctx), errWithdrawn) {
			r.sendResponse(send, id, response)
		}
	}()
	return nil
}

// sendResponse discards an error response above maxPendingRejections, because a server can cause any number of them.
func (r *InputRouter) sendResponse(send ResponseSender, id jsontext.Value, response connectors.InputResponse) {
	if response.Error != nil {
		defer r.rejectionCount.Add(-1)
		if r.rejectionCount.Add(1) > maxPendingRejections {
			return
		}
	}
	send(encodeElicitResponse(id, response), response.CredentialHeaders)
}

// selectCall returns the call that relays a request, or the reason that none can. Among the calls of one caller,
// it prefers the newest of those with the fewest open requests. The lock must be held.
func (r *InputRouter) selectCall(m Message) (selected *RoutedCall, problem string) {
	isForTask := bytes.Contains(m.Params, []byte(relatedTaskMetaKey)) // a task also runs between its polls
	if r.IsShared && (len(r.calls) > 1 || isForTask || time.Since(r.abandonedAt) < abandonedCallWindow) {
		return nil, "other calls may be running in this shared session, so its caller is unknown. Retry later, or set the connection's sessionScope to caller"
	}
	for _, call := range r.calls {
		if call.elicitor != nil && (selected == nil || call.openCount <= selected.openCount) {
			selected = call
		}
	}
	switch {
	case selected == nil:
		return nil, noElicitorProblem
	case selected.openCount >= maxOpenElicitations:
		return nil, "the call has too many unanswered requests"
	}
	return selected, ""
}

// elicit returns the caller's response to request. That is the action "cancel" if the caller does not respond.
func elicit(ctx context.Context, elicitor connectors.Elicitor, request mcpproto.Elicitation) connectors.InputResponse {
	responses, err := elicitor.Elicit(ctx, map[string]mcpproto.Elicitation{legacyInputKey: request})
	switch {
	case err == nil:
		return responses[legacyInputKey]
	case AsFailure(err).Code == connectors.CodeInputCancelled:
		return connectors.InputResponse{Result: jsontext.Value(`{"action":"cancel"}`)}
	default:
		return connectors.InputResponse{Error: jsonapi.MustMarshal(RPCError{Code: mcpproto.CodeInvalidParams, Message: err.Error()})}
	}
}

func encodeElicitResponse(id jsontext.Value, response connectors.InputResponse) []byte {
	return jsonapi.MustMarshal(struct {
		mcpproto.Request
		connectors.InputResponse
	}{mcpproto.Request{JSONRPC: "2.0", ID: id}, response})
}
