package mcp

import (
	"context"
	"crypto/rand"
	"time"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
)

const detachedWriteTimeout = 5 * time.Second

// newDetachedContext returns the context for a write that a disconnect must not cancel.
func (x *exchange) newDetachedContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(x.Context()), detachedWriteTimeout)
}

func getApprovalTimeout(g *gateway.Compiled) time.Duration {
	return time.Duration(g.ApprovalWaitSeconds) * time.Second
}

// waitForApproval waits for an approver or a runtime, so that the call returns its result inline if it is approved in time.
// The client cancels the call with notifications/cancelled in a legacy revision, and by disconnecting in the modern one.
func (h *toolsHandler) waitForApproval(r request, handle *invocation.Handle) {
	switch timeout := getApprovalTimeout(r.gateway); {
	case timeout == 0:
		waitForCall(r, handle, 0)
	case r.isModern():
		h.waitWithRegistration(r, handle, timeout, false)
		if r.Context().Err() != nil && !handle.Status.IsTerminal() {
			h.cancelAbandonedCall(r, handle)
		}
	default:
		h.waitWithRegistration(r, handle, timeout, true)
	}
}

// waitWithRegistration is waitForCall for a request that every process can find in the ledger while it waits.
// If acceptsCancellation is set, a notifications/cancelled for r cancels the call, even if it arrives after a disconnect.
func (h *toolsHandler) waitWithRegistration(r request, handle *invocation.Handle, timeout time.Duration, acceptsCancellation bool) {
	pendingRequest := r.newPendingRequest(r.message.ID)
	var err error
	if acceptsCancellation {
		err = h.registerCancellableRequest(r, handle, timeout)
	} else {
		saveCtx, cancel := r.newDetachedContext()
		defer cancel()
		pendingRequest.SessionID = rand.Text()
		err = h.gateways.SavePendingRequest(saveCtx, pendingRequest, handle.ID, timeout)
	}
	waitForCall(r, handle, timeout)
	if err == nil && (r.Context().Err() == nil || !acceptsCancellation) {
		deleteCtx, cancel := r.newDetachedContext()
		defer cancel()
		_, err = h.gateways.DeletePendingRequest(deleteCtx, pendingRequest)
	}
	if err != nil {
		h.log.Warn("failed to save or delete a pending MCP request", "invocation", handle.ID, "error", err)
	}
}

// registerCancellableRequest makes a notifications/cancelled for r cancel the call, including one that has already arrived.
// Its handler records it before it looks for the registration, so at least one of the two finds the other.
func (h *toolsHandler) registerCancellableRequest(r request, handle *invocation.Handle, timeout time.Duration) error {
	ctx, cancel := r.newDetachedContext()
	defer cancel()
	pendingRequest := r.newPendingRequest(r.message.ID)
	if err := h.gateways.SavePendingRequest(ctx, pendingRequest, handle.ID, timeout); err != nil {
		return err
	}
	isCancelled, err := h.invocations.IsRequestCancelled(ctx, pendingRequest.GetKey(), r.receivedAt)
	if err != nil || !isCancelled {
		return err
	}
	return cancelCall(ctx, handle, r.Actor)
}

// cancelAbandonedCall cancels the call of a request that has disconnected, unless another request is waiting for it.
// Each request deletes its registration first, so of two that disconnect concurrently, at least one finds no other.
func (h *toolsHandler) cancelAbandonedCall(r request, handle *invocation.Handle) {
	ctx, cancel := r.newDetachedContext()
	defer cancel()
	isAwaited, err := h.gateways.HasPendingRequest(ctx, handle.ID)
	if err == nil && !isAwaited && !h.invocations.IsShuttingDown() {
		err = cancelCall(ctx, handle, r.Actor)
		if handle.Status == invocation.Cancelled { // the client caused this outcome, so an identical request is a new call
			handle.WriteResult(ctx, func() bool { return true })
		}
	}
	if err != nil {
		h.log.Warn("failed to cancel the call of a disconnected MCP request", "invocation", handle.ID, "error", err)
	}
}
