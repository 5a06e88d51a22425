package invocation

import (
	"context"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/pubsub"
)

// detachedWriteTimeout bounds a write that is not canceled with its request.
const detachedWriteTimeout = 5 * time.Second

// Handle lets an entry point wait for a call or cancel it. Invocation is the last state read; it is shared, and must not be modified.
type Handle struct {
	*Invocation
	Replayed         bool // the request duplicated a call that had already completed
	UnkeyedDuplicate bool // the request duplicated a call, and had no idempotency key; see GetReplay
	Superseded       bool // UnkeyedDuplicate of a sent or completed call, and the caller has made a later write
	// Repair is set if the arguments of the handle's request were repaired. The response to that request must report it.
	Repair *toolschema.ArgumentRepair
	// OnProgress, if set, is called with each upstream progress report during WaitFor.
	OnProgress func(connectors.Progress)
	// WatchesTask makes WaitFor return once the call continues as a task at its upstream.
	WatchesTask bool
	// OnElicitationComplete, if set, is called when the upstream reports the completion of a URL elicitation during WaitFor.
	OnElicitationComplete func(elicitationID string)
	// WatchesClientClaim makes WaitFor return once a coding agent's client may run the call.
	WatchesClientClaim bool
	// WatchesInput makes WaitFor also return when HasUnreadInput is true.
	WatchesInput bool
	Input        *Input // the round that the response to the handle's request must contain, if any

	readRound         int // see HasUnreadInput
	submitter         *Submitter
	changes, progress *pubsub.Watcher
	logs              logRelay
}

func getProgressKey(id string) string { return id + "/progress" }

func (s *Submitter) newHandle(inv *Invocation) *Handle {
	return &Handle{Invocation: inv, submitter: s, changes: s.hub.Watch(inv.ID), progress: s.hub.WatchBuffered(16, getProgressKey(inv.ID))}
}

func (s *Submitter) loadHandle(ctx context.Context, inv *Invocation) (*Handle, error) {
	handle := s.newHandle(inv)
	if err := handle.reloadInvocation(ctx); err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

// OpenHandle returns a Handle for the invocation id. An agent or a gateway token can open only its own calls, and a run for one user
// cannot open those of another user. If actor is a user, the caller of OpenHandle must check visibility.
func (s *Submitter) OpenHandle(ctx context.Context, actor access.Actor, id string) (*Handle, error) {
	handle, err := s.loadHandle(ctx, &Invocation{ID: id, CompanyID: actor.CompanyID})
	if err != nil || actor.IsUser() {
		return handle, err
	}
	if !handle.isOwnedBy(actor) {
		err = apierror.NotFound("Invocation")
	} else {
		err = s.store.RecordReceipts(ctx, []ids.UUID{dataflow.GetHolderID(actor)}, handle.Invocation)
	}
	if err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

func (inv *Invocation) isOwnedBy(actor access.Actor) bool {
	if actor.Kind == access.GatewayToken {
		return inv.TokenID == actor.TokenID
	}
	isOtherUser := actor.UserID != "" && inv.UserID != "" && inv.UserID != actor.UserID
	return getCallerID(inv) == actor.AgentID && !isOtherUser
}

// Close releases the handle's subscriptions. It does not affect the call.
func (h *Handle) Close() {
	h.changes.Close()
	h.progress.Close()
	h.logs.close()
}

// WaitFor returns when the call has completed, timeout has elapsed or ctx is done.
// During shutdown it also returns if the call is AwaitingApproval or Deferred, or runs as a task.
func (h *Handle) WaitFor(ctx context.Context, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	h.waitUntil(ctx, func(inv *Invocation) bool {
		return inv.Status.IsTerminal() || h.WatchesInput && h.HasUnreadInput() || h.WatchesTask && inv.HasTask || h.WatchesClientClaim && inv.isAwaitingReport()
	})
}

func (h *Handle) waitUntil(ctx context.Context, isDone func(*Invocation) bool) {
	shutdown := h.submitter.hub.Done()
	var progress chan any
	if h.OnProgress != nil || h.OnElicitationComplete != nil {
		progress = h.progress.C
	}
	for !isDone(h.Invocation) && (shutdown != nil || h.Status != AwaitingApproval && h.Status != Deferred && !h.HasTask) {
		var event any
		select {
		case <-ctx.Done():
			return
		case <-shutdown:
			shutdown = nil
			continue
		case report := <-progress:
			h.reportProgress(report)
			continue
		case message := <-h.logs.messages:
			h.logs.relayMessage(message)
			continue
		case event = <-h.changes.C:
		case <-time.After(pubsub.FallbackPollInterval):
		}
		if latest, ok := event.(*Invocation); ok {
			h.Invocation = latest
		} else if err := h.reloadInvocation(ctx); err != nil && ctx.Err() == nil {
			h.submitter.log.Warn("invocation not read", "invocation", h.ID, "error", err)
		}
	}
	for len(progress) > 0 {
		h.reportProgress(<-progress)
	}
	h.logs.flush()
}

func (h *Handle) reportProgress(event any) {
	if report, ok := event.(connectors.Progress); ok && h.OnProgress != nil {
		h.OnProgress(report)
	} else if !ok && h.OnElicitationComplete != nil {
		if elicitationID := h.submitter.ParseCompletion(h.TokenID, event); elicitationID != "" {
			h.OnElicitationComplete(elicitationID)
		}
	}
}

func (h *Handle) reloadInvocation(ctx context.Context) error {
	latest, err := h.submitter.store.Find(ctx, h.CompanyID, h.ID)
	if err == nil {
		h.Invocation = latest
	}
	return err
}

// MarkDetached must precede a response that reports the call as open. Duplicates then join the call, even if it is a read,
// and a session's agent gets the tool.result as a delivery. If the call has completed meanwhile, MarkDetached reloads it.
func (h *Handle) MarkDetached(ctx context.Context) {
	if h.Status.IsTerminal() || h.DedupActive && h.EntryPoint != EntryPointSession {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachedWriteTimeout)
	defer cancel()
	const detachSQL = `UPDATE invocations SET deliver = deliver OR entry_point = 'session', dedup_active = dedup_active OR $2 WHERE id = $1 AND ended_at IS NULL`
	tag, err := h.submitter.pool.Exec(ctx, detachSQL, h.ID, true)
	if db.IsConstraintViolation(err, "invocations_by_dedup_key") { // an identical read already has the key, and duplicates join that call
		tag, err = h.submitter.pool.Exec(ctx, detachSQL, h.ID, false)
	}
	if err == nil && tag.RowsAffected() == 0 {
		err = h.reloadInvocation(ctx)
	}
	if err != nil { // the call remains accepted, and can be read by its ID
		h.submitter.log.Warn("call not marked as detached", "invocation", h.ID, "error", err)
	}
}

// WriteResult is Submitter.WriteResults for this call only.
func (h *Handle) WriteResult(ctx context.Context, write func() (delivered bool)) {
	h.submitter.WriteResults(ctx, []Outcome{{Invocation: h.Invocation}}, write)
}

// EnableDelivery ensures that the agent gets a tool.result delivery, which only EntryPointHook creates by default.
// If the call has already completed, the reconciler starts the webhook push.
func (h *Handle) EnableDelivery(ctx context.Context) error {
	if h.EntryPoint == EntryPointHook {
		return nil
	}
	tag, err := h.submitter.pool.Exec(ctx, `
		WITH updated AS (
			UPDATE invocations SET deliver = true, delivery_id = CASE WHEN ended_at IS NOT NULL THEN $2 END
			WHERE id = $1 AND NOT deliver RETURNING `+recipientColumns+`
		)`+insertDeliverySQL, h.ID, ids.NewDelivery())
	if err != nil {
		h.submitter.log.Warn("delivery not enabled", "invocation", h.ID, "error", err)
		return errAcceptanceUnknown
	}
	if tag.RowsAffected() > 0 {
		h.submitter.hub.Publish(GetInboxKey(h.AgentID), nil)
	}
	return nil
}

// Cancel completes the call as Cancelled, unless it has been claimed or has completed.
// If the call runs as a task, Cancel requests its cancellation at the upstream. Cancel is idempotent.
func (h *Handle) Cancel(ctx context.Context, actor access.Actor) error {
	err := h.submitter.approvals.applyAndSignal(ctx, actor, h.ID, SignalCancel, false, func(c *call) error {
		if c.Status.IsTerminal() || c.Status == Executing {
			return nil
		}
		cancellation := terminalResult{status: Cancelled, actor: &actor, failure: &Error{Code: CodeCancelled, Message: "The call was cancelled before it ran."}}
		if c.Status == AwaitingApproval {
			cancellation.expectOverdue = new(false)
		}
		return h.submitter.store.completeCall(ctx, c, cancellation)
	})
	if err == nil {
		err = h.reloadInvocation(ctx)
	}
	if err == nil && h.Status == Executing && h.HasTask {
		err = h.cancelTask(ctx, actor)
	}
	if err == nil && h.Status != Cancelled {
		return apierror.Conflict("not_cancellable", "The call can no longer be cancelled: it is %s", h.GetToolResult().Status)
	}
	return err
}

// awaitDecision starts the workflow of a pending call, and waits for its decision.
// If there is none when ctx is done, it cancels the call, so that errUnavailable guarantees that nothing will run.
func (h *Handle) awaitDecision(ctx context.Context) (*Handle, error) {
	if !isDecided(h.Invocation) {
		if err := h.submitter.workflows.StartInvocation(ctx, h.getRef()); err != nil {
			h.submitter.log.Warn("workflow not started", "invocation", h.ID, "error", err)
		} else {
			h.waitUntil(ctx, isDecided)
		}
	}
	var err error
	if !isDecided(h.Invocation) {
		err = h.cancelUndecidedCall(ctx)
	}
	if err == nil && h.Decision == nil {
		err = errUnavailable
	} else if err == nil {
		err = h.getWaitingLimitError()
	}
	if err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

func (h *Handle) cancelUndecidedCall(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachedWriteTimeout)
	defer cancel()
	c := &call{Invocation: *h.Invocation}
	err := h.submitter.store.completeCall(ctx, c, terminalResult{
		status: Cancelled, noEffect: true, skipDelivery: true,
		failure: &Error{Code: CodeUnavailable, Message: errUnavailable.Message, Retryable: true},
	})
	if err == nil {
		h.Invocation = &c.Invocation
	} else if db.IsCASConflict(err) { // the decision committed first
		err = h.reloadInvocation(ctx)
	}
	if err != nil {
		h.submitter.log.Warn("ambiguous commit of a cancellation", "invocation", h.ID, "error", err)
		return errAcceptanceUnknown
	}
	return nil
}
