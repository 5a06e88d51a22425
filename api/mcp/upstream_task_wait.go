package mcp

import (
	"time"

	"toolgate/internal/execution/invocation"
)

// minTaskWaitTimeout is shorter than the 60 s after which common clients cancel a request, which would cancel the task too.
const minTaskWaitTimeout = 45 * time.Second

// waitForUpstreamTask responds to a call that continues as a task at its upstream. A client that supports tasks gets one.
// Any other client waits for the result, and can cancel the call meanwhile as it would while waiting for an approval.
func (h *toolsHandler) waitForUpstreamTask(r request, handle *invocation.Handle) reply {
	if handle.MarkDetached(r.Context()); supportsTasks(r) {
		return r.newTaskReply(handle.Invocation)
	}
	h.waitWithRegistration(r, handle, max(getApprovalTimeout(r.gateway), minTaskWaitTimeout), !r.isModern())
	if r.isModern() && r.Context().Err() != nil && handle.HasTask {
		h.cancelAbandonedCall(r, handle)
	}
	return newCallReply(r, handle)
}

// handleDisconnect handles a client that disconnected while its call was being sent, so that its cancellation reaches a task that the upstream returns later.
func (h *toolsHandler) handleDisconnect(r request, handle *invocation.Handle) {
	if r.isModern() {
		h.cancelAbandonedCall(r, handle)
	} else if err := h.registerCancellableRequest(r, handle, 0); err != nil {
		h.log.Warn("failed to save a pending MCP request", "invocation", handle.ID, "error", err)
	}
}
