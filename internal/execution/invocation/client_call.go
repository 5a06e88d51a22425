package invocation

import (
	"context"
	"encoding/json/jsontext"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// A call of EntryPointClient is run by a coding agent's client. Its claim is the authorization, and Toolgate sends nothing.
// The call remains Executing until the client reports its outcome, the client's session ends, or clientReportTimeout has passed.

const (
	// clientReportTimeout includes the time that the client waits for its own permission prompt.
	clientReportTimeout = time.Hour
	causeNotReported    = "not_reported"
)

// ClientCallRef identifies a call in the client's events. CallID need not be unique.
type ClientCallRef struct{ SessionID, CallID string }

// ClientReport is the outcome that a client reports for a call.
type ClientReport struct {
	Output       jsontext.Value // scanned for addresses, and not stored
	ErrorMessage string         // empty if the tool succeeded
	WasRejected  bool           // the client did not run the tool
}

// clientResult is the stored result of a client's call.
type clientResult struct {
	OutputBytes int `json:"outputBytes"`
}

// getSessionPrefix returns the prefix that the DedupKey of every call of caller in sessionID has.
func (r *resources) getSessionPrefix(caller access.Actor, sessionID string) string {
	return r.keys.HashStrings("client-session", string(caller.TokenID), sessionID) + "/"
}

func (r *resources) getClientCallKey(caller access.Actor, ref ClientCallRef) string {
	return r.getSessionPrefix(caller, ref.SessionID) + r.keys.HashStrings("client-call", ref.CallID)
}

func (inv *Invocation) isAwaitingReport() bool {
	return inv.Status == Executing && inv.EntryPoint == EntryPointClient && inv.ClaimToken != ""
}

// getLeaseDuration returns the time from the claim of inv until another step may complete it.
func (inv *Invocation) getLeaseDuration() time.Duration {
	if inv.EntryPoint == EntryPointClient {
		return clientReportTimeout
	}
	return leaseDuration
}

func (e *Executor) claimForClient(ctx context.Context, c *call, auth authorizationResult) error {
	c.dueIn = clientReportTimeout
	return e.store.claimCall(ctx, c, auth)
}

func newUnreportedResult() terminalResult {
	return terminalResult{status: Failed, failure: &Error{
		Code:    CodeOutcomeUnknown,
		Message: "The call was authorized, but the client reported no outcome. It may have run, or the user may have rejected or interrupted it in the client.",
		Details: jsonapi.MustMarshal(UnknownOutcomeDetails{Cause: causeNotReported}),
	}}
}

// SubmitClientCall is Submit for EntryPointClient. It bounds an agent's open calls, because they are not in flight in any process.
func (s *Submitter) SubmitClientCall(ctx context.Context, r Request) (*Handle, error) {
	openCount, err := db.QueryValue[int](ctx, s.pool, `SELECT count(*) FROM invocations WHERE entry_point = 'client' AND ended_at IS NULL AND agent_id = $1`, r.Caller.AgentID)
	if err != nil {
		return nil, err
	}
	if openCount >= s.limits.CallsPerCaller {
		return nil, apierror.New(apierror.KindRateLimited, "too_many_calls",
			"The agent has %d calls without a reported outcome (--max-calls-per-caller). Check that the hook is also configured for the event after a tool call", openCount)
	}
	r.EntryPoint = EntryPointClient
	return s.Submit(ctx, r)
}

// WaitForAuthorization returns once a client's call is Executing or has completed. It cancels a call that is neither when ctx is done or
// timeout has passed, so that a later approval cannot authorize a call that the client has abandoned.
func (h *Handle) WaitForAuthorization(ctx context.Context, timeout time.Duration) error {
	isSettled := func(inv *Invocation) bool { return !inv.IsUnsent() }
	waitCtx, cancelWait := context.WithTimeout(ctx, timeout)
	defer cancelWait()
	if h.waitUntil(waitCtx, isSettled); isSettled(h.Invocation) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachedWriteTimeout)
	defer cancel()
	if err := h.Cancel(ctx, h.GetCaller()); !isSettled(h.Invocation) {
		return err
	}
	return nil
}

// ReportOutcome completes the call ref of caller. If that call has been denied or has timed out, it only audits the report as late_answer.
func (s *Submitter) ReportOutcome(ctx context.Context, caller access.Actor, ref ClientCallRef, report ClientReport) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), decisionTimeout)
	defer cancel()
	outcome := report.toTerminalResult()
	for {
		// Of several calls with one key, this selects the newest that is executing: an older one may have been rejected without a report.
		id, err := db.QueryValue[string](ctx, s.pool, `
			SELECT coalesce((SELECT id FROM invocations WHERE entry_point = 'client' AND dedup_key = $1 ORDER BY status = 'executing' DESC, created_at DESC LIMIT 1), '')`,
			s.getClientCallKey(caller, ref))
		if err != nil || id == "" {
			return err
		}
		c, err := s.store.loadCall(ctx, id, true)
		switch {
		case err != nil:
			return err
		case c.Status != Executing && report.WasRejected:
			return nil
		case c.Status != Executing:
			return s.store.recordLateResponse(ctx, c, outcome)
		}
		if err := s.completeClientCall(ctx, c, outcome, report.Output); !db.IsCASConflict(err) {
			return err
		}
	}
}

func (r ClientReport) toTerminalResult() terminalResult {
	switch {
	case r.WasRejected:
		return terminalResult{status: Cancelled, noEffect: true, failure: &Error{Code: CodeCancelled, Message: "The client reported that it did not run the call."}}
	case r.ErrorMessage != "":
		return terminalResult{status: Failed, failure: &Error{Code: connectors.CodeToolError, Message: "The client reported an error: " + r.ErrorMessage}}
	}
	return terminalResult{status: Succeeded, result: jsonapi.MustMarshal(clientResult{len(r.Output)})}
}

// EndClientSession completes the calls of sessionID that caller has not reported.
func (s *Submitter) EndClientSession(ctx context.Context, caller access.Actor, sessionID string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), decisionTimeout)
	defer cancel()
	calls, err := db.QueryAll[Ref](ctx, s.pool, `
		SELECT id, agent_id, scope FROM invocations
		WHERE entry_point = 'client' AND dedup_key > $1 AND dedup_key < $1 || '~' AND status = 'executing'`, s.getSessionPrefix(caller, sessionID))
	if err != nil {
		return err
	}
	for _, ref := range calls {
		c, err := s.store.loadCall(ctx, ref.ID, false)
		if err == nil && c.Status == Executing {
			err = s.completeClientCall(ctx, c, newUnreportedResult(), nil)
		}
		if err != nil && !db.IsCASConflict(err) {
			return err
		}
	}
	return nil
}

// completeClientCall is completeCall that also records the addresses in output, and signals the workflow.
// The response does not wait for the signal: if it is lost, the workflow ends at its timer.
func (s *Submitter) completeClientCall(ctx context.Context, c *call, outcome terminalResult, output jsontext.Value) error {
	batch, publish := s.store.buildCompletionBatch(c, outcome)
	if output != nil {
		s.GetLabelLedger().QueueAddresses(batch, c.newReceipt(c.GetHolderID()), output, c.arguments)
	}
	if err := s.commits.SendBatch(ctx, batch); err != nil {
		return err
	}
	publish()
	go s.approvals.signalWorkflow(ctx, c.getRef(), SignalReconcile)
	return nil
}
