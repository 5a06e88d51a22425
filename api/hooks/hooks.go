// Package hooks serves the mediation entry point, /hooks/v1: an agent requests a call, and later receives its tool.result.
package hooks

import (
	"encoding/json/jsontext"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"

	"toolgate/api/route"
	"toolgate/internal/access"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/delivery"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const (
	maxWait               = 60 * time.Second
	supersededWaitTimeout = 10 * time.Second
)

// Handler serves /hooks/v1.
type Handler struct {
	Snapshots   *snapshot.Cache
	Invocations *invocation.Submitter
	Deliveries  *delivery.Service
	Discovery   *discovery.Service
}

// ListRoutes returns the routes under /hooks/v1.
func (h *Handler) ListRoutes() []route.Route {
	const call = "/hooks/v1/tools/invocations/{invocationId}"
	routes := []route.Route{
		route.Get("/hooks/v1/tools", access.Agent, "List the scopes that the agent may request", h.listScopes),
		route.Custom[Invoke, Accepted](http.MethodPost, "/hooks/v1/tools/invoke", access.Agent, "Request a tool call", http.StatusAccepted, h.invoke),
		route.Custom[CallQuery, invocation.ToolResult](http.MethodGet, call, access.Agent, "Get a call's result, or wait for it", http.StatusOK, h.getResult),
		route.Custom[CallRef, invocation.ToolResult](http.MethodPost, call+"/cancel", access.Agent, "Cancel a call that has not been sent", http.StatusOK, h.cancel),
		route.Custom[Wait, delivery.Inbox](http.MethodGet, "/hooks/v1/deliveries", access.Agent, "Get deliveries, or wait for one", http.StatusOK, h.pollDeliveries),
		route.Post("/hooks/v1/deliveries/{deliveryId}/ack", access.Agent, "Acknowledge a delivery", h.Deliveries.Ack),
		h.newClientEventRoute(),
	}
	for i := range routes {
		routes[i].WriteError = WriteError
	}
	return routes
}

// Invoke is the request body for a tool call.
type Invoke struct {
	Version             string         `json:"version" validate:"oneof=1"`
	InReplyToDeliveryID string         `json:"in_reply_to_delivery_id" validate:"max=100"`
	RequestedScope      string         `json:"requested_scope" validate:"required,max=1000"`
	Arguments           jsontext.Value `json:"arguments" validate:"object"`
}

// Accepted is the policy decision for a call. A tool.result always follows it.
type Accepted struct {
	InvocationID    string             `json:"invocation_id"`
	Decision        policy.Effect      `json:"decision"`
	ReasonCode      string             `json:"reason_code"`
	ActionRequestID ids.UUID           `json:"action_request_id,omitzero"`
	ExpiresAt       *time.Time         `json:"expires_at,omitzero"`
	Replay          *invocation.Replay `json:"replay,omitzero"`

	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`
}

func (h *Handler) invoke(r *route.Request, in Invoke) error {
	call, err := h.buildInvocationRequest(r, in)
	if err != nil {
		return err
	}
	handle, err := h.Invocations.Submit(r.Context(), call)
	if err != nil {
		return err
	}
	defer handle.Close()
	if handle.Superseded {
		return writeSupersededError(r, handle)
	}
	if err := handle.EnableDelivery(r.Context()); err != nil {
		return err
	}
	accepted := Accepted{InvocationID: handle.ID, Decision: handle.Decision.Effect, ReasonCode: handle.Decision.ReasonCode, Replay: handle.GetReplay(), Repaired: handle.Repair}
	switch accepted.Decision {
	case policy.Deny, policy.RateLimited: // the decision is the terminal result
		return r.WriteCallResult(handle, http.StatusAccepted, accepted)
	case policy.RequireApproval:
		accepted.ActionRequestID, accepted.ExpiresAt = handle.ActionRequestID, handle.ExpiresAt
		handle.MarkDetached(r.Context())
	case policy.DeferRuntime:
		handle.MarkDetached(r.Context())
	}
	return r.WriteJSON(http.StatusAccepted, accepted)
}

type supersededDetails struct {
	InvocationID string `json:"invocation_id"`
	*invocation.Replay
}

// writeSupersededError rejects a duplicate request whose earlier call was superseded by another write. It waits for that call to complete, to report its result.
func writeSupersededError(r *route.Request, handle *invocation.Handle) error {
	handle.WaitFor(r.Context(), supersededWaitTimeout)
	replay := handle.GetReplay()
	if replay == nil {
		return apierror.New(apierror.KindConflict, "action_execution_in_progress",
			"Nothing ran now. An identical earlier call (%s) is still running, and you have made another write on this connection since.", handle.ID).WithRetryAfter(time.Second)
	}
	return r.WriteCallResult(handle, http.StatusConflict, ErrorBody{invocation.Error{
		Code: invocation.CodeSuperseded, Message: replay.Notice, Details: jsonapi.MustMarshal(supersededDetails{handle.ID, replay}),
	}})
}

func (h *Handler) buildInvocationRequest(r *route.Request, in Invoke) (call invocation.Request, err error) {
	currentSnapshot, err := h.Snapshots.Get(r.Context(), r.Actor)
	if err != nil {
		return call, err
	}
	call = invocation.Request{
		EntryPoint: invocation.EntryPointHook, Caller: r.Actor, Tool: currentSnapshot.Catalog.FindByScope(in.RequestedScope), ToolName: in.RequestedScope, Arguments: in.Arguments,
	}
	if call.Tool == nil {
		return call, apierror.New(apierror.KindNotFound, "unknown_scope", "No tool has the scope %q. A scope is <applicationKey>.<tool>.", in.RequestedScope)
	}
	if call.IdempotencyKey, err = r.GetIdempotencyKey(""); err == nil && in.InReplyToDeliveryID != "" {
		err = h.Deliveries.ApplyReplyContext(r.Context(), &call, in.InReplyToDeliveryID)
	}
	return call, err
}

// Wait is the long-poll timeout in seconds. Values above 60 are treated as 60.
type Wait struct {
	Seconds int `json:"-" query:"wait" validate:"min=0"`
}

func (w Wait) getDuration() time.Duration {
	return time.Duration(min(w.Seconds, int(maxWait.Seconds()))) * time.Second
}

// CallRef is the invocationId path parameter.
type CallRef struct {
	ID string `json:"-" path:"invocationId"`
}

// CallQuery is the request for a call's result.
type CallQuery struct {
	CallRef
	Wait
}

func (h *Handler) getResult(r *route.Request, in CallQuery) error {
	handle, err := h.Invocations.OpenHandle(r.Context(), r.Actor, in.ID)
	if err != nil {
		return err
	}
	defer handle.Close()
	handle.WaitFor(r.Context(), in.getDuration())
	return r.WriteCallResult(handle, http.StatusOK, handle.GetToolResult())
}

func (h *Handler) cancel(r *route.Request, in CallRef) error {
	handle, err := h.Invocations.OpenHandle(r.Context(), r.Actor, in.ID)
	if err != nil {
		return err
	}
	defer handle.Close()
	if err := handle.Cancel(r.Context(), r.Actor); err != nil {
		return err
	}
	return r.WriteCallResult(handle, http.StatusOK, handle.GetToolResult())
}

func (h *Handler) pollDeliveries(r *route.Request, in Wait) error {
	inbox, err := h.Deliveries.Poll(r.Context(), r.Actor, in.getDuration())
	if err != nil {
		return err
	}
	h.Invocations.WriteResults(r.Context(), inbox.Outcomes, func() bool {
		err = r.WriteJSON(http.StatusOK, inbox)
		return r.IsResponseSent()
	})
	return err
}

// ErrorBody is the error response of /hooks/v1.
type ErrorBody struct {
	Error invocation.Error `json:"error"`
}

type issueDetails struct {
	Issues []apierror.Issue `json:"issues"`
}

// WriteError writes apiErr as an ErrorBody.
func WriteError(c *gin.Context, apiErr *apierror.Error) {
	object := invocation.Error{Code: apiErr.Code, Message: apiErr.Error(), Retryable: apiErr.RetryAfter > 0}
	if apiErr.Issues != nil {
		object.Details = jsonapi.MustMarshal(issueDetails{apiErr.Issues})
	} else if apiErr.Details != nil {
		object.Details = jsonapi.MustMarshal(apiErr.Details)
	}
	route.WriteError(c, apiErr, ErrorBody{object})
}
