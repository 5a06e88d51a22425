package invocation

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/audit"
	"toolgate/internal/platform/db"
)

// CodeSuperseded is the reason code for a duplicate without an idempotency key that follows another write of the same caller.
const CodeSuperseded = "repeat_superseded"

// Replay describes the earlier call that a request without an idempotency key joined.
type Replay struct {
	Notice string    `json:"notice"` // for the model
	Status Status    `json:"status"`
	Time   time.Time `json:"time"` // when the earlier call completed
	// Superseded means that the response carries Notice as an error, in place of the earlier call's outcome.
	Superseded bool `json:"superseded"`
}

// GetReplay returns nil unless the handle's request had no idempotency key and joined a call that has now completed.
func (h *Handle) GetReplay() *Replay {
	if !h.UnkeyedDuplicate || !h.Status.IsTerminal() {
		return nil
	}
	return h.newReplay(h.Superseded)
}

// GetRecordedReplay returns the notice for a tool.result or an MCP task. It is nil unless the call has completed and recordDuplicate marked it.
func (inv *Invocation) GetRecordedReplay() *Replay {
	if !inv.ResultReplayed || !inv.Status.IsTerminal() {
		return nil
	}
	return inv.newReplay(false)
}

// GetError returns the error to report for the handle's request, with any replay notice in its message. It is nil if there is none.
func (h *Handle) GetError() *Error {
	switch replay := h.GetReplay(); {
	case replay != nil && replay.Superseded:
		return &Error{Code: CodeSuperseded, Message: replay.Notice}
	case replay != nil && h.Error != nil:
		failure := *h.Error
		failure.Message += " " + replay.Notice
		return &failure
	}
	return h.Error
}

func (inv *Invocation) newReplay(superseded bool) *Replay {
	existing := fmt.Sprintf("an identical earlier call (%s), which %s", inv.ID, inv.describeOutcome())
	notice := "This is the stored outcome of " + existing + ". This request did not run the tool again."
	if superseded {
		instruction := "repeat this request"
		if inv.HasIdempotencyKey && !inv.NoEffect { // the key derives from Request.InReplyTo, which an agent may process again after a crash
			instruction = "send this request with an idempotency key"
		}
		notice = "Nothing ran now. This request matches " + existing + ". You made another write on this connection after you requested that call, " +
			"so its outcome may not describe the current state. To run it as a new call, " + instruction + "."
	}
	return &Replay{Notice: notice, Status: inv.Status, Time: *inv.EndedAt, Superseded: superseded}
}

// describeOutcome returns a phrase that gives the call's completion time and outcome, such as "ran at … and succeeded".
func (inv *Invocation) describeOutcome() string {
	endedAt := inv.EndedAt.UTC().Format(time.RFC3339)
	switch {
	case inv.Status == Succeeded:
		return fmt.Sprintf("ran at %s and succeeded", endedAt)
	case inv.ErrorCode == CodeResultWithheld:
		return fmt.Sprintf("ran at %s, and had its response withheld (%s)", endedAt, inv.ErrorCode)
	case inv.ErrorCode == CodeResultUnreadable:
		return fmt.Sprintf("ended at %s with a result that cannot be read (%s)", endedAt, inv.ErrorCode)
	case inv.ErrorCode == CodeOutcomeUnknown:
		return fmt.Sprintf("ended at %s and may or may not have taken effect (%s)", endedAt, inv.ErrorCode)
	case inv.Status == Failed && !inv.NoEffect:
		return fmt.Sprintf("ran at %s and failed (%s)", endedAt, inv.ErrorCode)
	default:
		return fmt.Sprintf("ended at %s without running (%s)", endedAt, inv.ErrorCode)
	}
}

// recordDuplicate classifies a request that joined the handle's call, and audits it if that call has completed.
func (h *Handle) recordDuplicate(ctx context.Context, r Request) (err error) {
	h.UnkeyedDuplicate = r.IdempotencyKey == ""
	h.Replayed = h.Status.IsTerminal() && h.Decision != nil
	// A call that has not been sent will run after this request, so its outcome cannot be stale.
	if h.UnkeyedDuplicate && (h.Replayed || h.Status == Executing) {
		if h.Superseded, err = h.submitter.hasLaterWrite(ctx, h.Invocation); err != nil {
			return err
		}
	}
	batch, reasonCode := &pgx.Batch{}, "idempotent_replay"
	// A hooks request, or an MCP request that may become a task, reads the outcome in a later request, so the row records the duplicate.
	readsOutcomeLater := r.EntryPoint == EntryPointHook || r.EntryPoint == EntryPointMCP && !h.Replayed
	if h.Superseded {
		reasonCode = CodeSuperseded
	} else if h.UnkeyedDuplicate && readsOutcomeLater && !h.ResultReplayed {
		batch.Queue(`UPDATE invocations SET result_replayed = true WHERE id = $1`, h.ID)
	}
	if h.Replayed {
		audit.QueueEvent(batch, r.Caller, h.newAuditEvent("call_replayed", "", reasonCode, eventDetails{}))
	}
	if batch.Len() == 0 {
		return nil
	}
	return h.submitter.commits.SendBatch(ctx, batch)
}

// hasLaterWrite reports whether the caller has made another write on the connection since inv was admitted, through any entry point.
// A write that completed with no effect does not count. Two gateway tokens are different callers even if they act as one agent.
func (s *Submitter) hasLaterWrite(ctx context.Context, inv *Invocation) (bool, error) {
	return db.QueryValue[bool](ctx, s.pool, `
		SELECT EXISTS (
			SELECT FROM invocations
			WHERE connection_id = $2 AND coalesce(agent_id, token_id) = coalesce($3::uuid, $4::uuid) AND created_at >= $6 AND risk_level NOT IN ('read', 'low')
				AND id <> $1 AND user_id IS NOT DISTINCT FROM $5 AND (token_id = $4 OR entry_point <> 'mcp' OR NOT $7)
				AND (ended_at IS NULL OR status IN ('succeeded', 'failed') AND NOT no_effect))`,
		inv.ID, inv.ConnectionID, inv.AgentID, inv.TokenID, inv.UserID, inv.CreatedAt, inv.EntryPoint == EntryPointMCP)
}
