package invocation

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// Each transition in this file locks the invocation's row and compares action_requests.version with the value that it read.
// That serializes votes, edits, reminders, decisions and expiry.

// requestApproval moves c to AwaitingApproval, and inserts its action request.
func (a *Approvals) requestApproval(ctx context.Context, c *call, auth authorizationResult) error {
	if c.EntryPoint == EntryPointClient { // the hook stops waiting then
		auth.ApprovalTTL = min(auth.ApprovalTTL, time.Duration(c.TimeoutMs)*time.Millisecond)
	}
	next := c.withDecision(auth)
	next.Status, next.ActionRequestID = AwaitingApproval, ids.New()
	next.ExpiresAt = new(time.Now().Add(auth.ApprovalTTL)) // for the notification; replaced below by the database's value
	c.approvalState = ApprovalState{}.addQuorums(auth.Quorums)
	if c.UserID == "" {
		const selectCreator = `SELECT (SELECT creator_id FROM tokens WHERE id = $1)`
		if err := a.pool.QueryRow(ctx, selectCreator, c.TokenID).Scan(&c.approvalState.TokenCreatorID); err != nil {
			return err
		}
	}
	c.approvalState.ExceededBudgets = auth.ExceededBudgets
	if err := a.loadEvidence(ctx, c); err != nil {
		return err
	}
	var payerID ids.UUID
	if auth.tool.Connection.Kind.ChargesCoins {
		payerID = c.UserID
		c.approvalState = c.approvalState.addQuorums([]policy.Quorum{{RequiredApprovals: 1, ApproverUserIDs: []ids.UUID{payerID}}})
	}
	batch := &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET status = 'awaiting_approval', action_request_id = $4, approval_requested_at = now(), expires_at = now() + $5, due_at = now() + $5,
				decision = $6, decided_at = coalesce(decided_at, now()), target_fingerprint = $7, identity_owner_id = $8
			WHERE `+casPredicate+` RETURNING company_id, expires_at,
				coalesce((SELECT approval_issue_id FROM gateways g WHERE g.id = gateway_id), issue_id) AS issue_id
		), inserted AS (
			INSERT INTO action_requests (id, company_id, invocation_id, status, issue_id, payer_id, version_hash, schema_hash, expires_at, approval_state, requires_quorum, next_reminder_at)
			SELECT $4, company_id, $1, 'pending', issue_id, $9, $10, $11, expires_at, $12, $13, now() + nullif($14, interval '0') FROM updated
		) SELECT assert_rows_affected(count(*) = 1), now(), min(expires_at) FROM updated`,
		c.ID, string(c.Status), c.ClaimToken, next.ActionRequestID, auth.ApprovalTTL, next.Decision, next.TargetFingerprint, next.IdentityOwnerID,
		payerID, auth.tool.VersionHash, auth.tool.SchemaHash, c.approvalState, c.approvalState.RequiresQuorum(), c.approvalState.getNextReminderOffset(c.UserID),
	).QueryRow(func(row pgx.Row) error { return row.Scan(nil, &next.ApprovalRequestedAt, &next.ExpiresAt) })
	audit.QueueEvent(batch, c.GetCaller(), next.newAuditEvent("approval_requested", audit.ApprovalRequested, auth.ReasonCode, a.store.buildDecisionDetails(c, auth.Decision)))
	c.dueIn, c.queuedNotifications = auth.ApprovalTTL, notify.Enqueue(batch, c.CompanyID, c.newNotification(notify.EventRequested, next, ""))
	return a.store.commitTransition(ctx, c, next, auth.Limits, batch)
}

// recordVote records the actor's vote, and edit if it is not nil. The last required vote moves c to Authorized.
func (a *Approvals) recordVote(ctx context.Context, c *call, actor access.Actor, edit *validatedEdit) error {
	next, batch := new(c.Invocation), &pgx.Batch{}
	if edit != nil {
		c.approvalState, c.summary, next.EditedHash, next.Edit = edit.approvalState, &edit.summary, edit.summary.SHA256, &edit.agentView
	}
	if c.approvalState.CanVote(actor.UserID, c.UserID, actor.GroupIDs...) { // an edit can add a quorum that excludes the editor
		c.approvalState.Votes = append(slices.Clip(c.approvalState.Votes), c.approvalState.newVote(actor))
	}
	approvalsNeeded := c.approvalState.CountApprovalsNeeded(c.UserID)
	if approvalsNeeded == 0 {
		next.Status = Authorized
	}
	queueUpdateBeforeDeadline(batch, c, next.Status)
	if edit != nil {
		a.queueEdit(batch, c, actor, edit)
	}
	details := eventDetails{ArgumentsHash: next.getCurrentHash(), ApprovalsNeeded: approvalsNeeded, Origin: access.GetOrigin(ctx)}
	if edit == nil || approvalsNeeded == 0 {
		c.queuedNotifications = notify.EnqueueVote(batch, c.CompanyID, c.ActionRequestID)
	}
	if approvalsNeeded == 0 {
		queueApprovalUpdate(batch, c, "approved", actor.UserID)
		audit.QueueEvent(batch, actor, c.newAuditEvent("approval_granted", audit.Unknown, "action_approved", details))
		return a.store.commitTransition(ctx, c, next, nil, batch)
	}
	queueApprovalUpdate(batch, c, "pending", "")
	if c.approvalState.HasVoted(actor.UserID) {
		audit.QueueEvent(batch, actor, c.newAuditEvent("approval_voted", audit.Unknown, "more_approvals_needed", details))
	}
	if edit != nil {
		c.queuedNotifications = notify.Enqueue(batch, c.CompanyID, c.newNotification(notify.EventEdited, next, ""))
	}
	return a.store.commitTransition(ctx, c, next, nil, batch)
}

// getWaitDuration returns the time since approval was requested, by the database's clock.
func (c *call) getWaitDuration() time.Duration {
	return c.ExpiresAt.Sub(*c.ApprovalRequestedAt) - c.dueIn
}

// getReminderDelay returns the time until the next reminder or escalation of a call that awaits approval.
func (c *call) getReminderDelay() (_ time.Duration, hasReminder bool) {
	offset := c.approvalState.getNextReminderOffset(c.UserID)
	if c.Status != AwaitingApproval || offset == 0 {
		return 0, false
	}
	return offset - c.getWaitDuration(), true
}

// sendReminder notifies the approvers again, or escalates the request to additional approvers.
func (a *Approvals) sendReminder(ctx context.Context, c *call) error {
	var escalated bool
	c.approvalState, escalated = c.approvalState.applyReminder(c.getWaitDuration(), c.UserID)
	action, eventType := "approval_reminded", notify.EventReminder
	if escalated {
		action, eventType = "approval_escalated", notify.EventEscalated
	}
	batch := &pgx.Batch{}
	queueUpdateBeforeDeadline(batch, c, AwaitingApproval)
	queueApprovalUpdate(batch, c, "pending", "")
	audit.QueueEvent(batch, access.NewSystemActor(c.CompanyID), c.newAuditEvent(action, audit.Unknown, action, eventDetails{ApprovalsNeeded: c.approvalState.CountApprovalsNeeded(c.UserID)}))
	c.queuedNotifications = notify.Enqueue(batch, c.CompanyID, c.newNotification(eventType, &c.Invocation, ""))
	return a.store.commitTransition(ctx, c, new(c.Invocation), nil, batch)
}

// queueUpdateBeforeDeadline locks the row of a call that awaits approval and sets its status. It conflicts if due_at has passed.
func queueUpdateBeforeDeadline(batch *pgx.Batch, c *call, status Status) {
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET status = $4::text, due_at = CASE WHEN status = $4 THEN due_at ELSE now() END
			WHERE `+casPredicate+` AND due_at > clock_timestamp() RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`, c.ID, string(AwaitingApproval), c.ClaimToken, string(status))
}

// queueApprovalUpdate stores c.approvalState and requestStatus. It conflicts if the row's version is no longer c.approvalVersion.
func queueApprovalUpdate(batch *pgx.Batch, c *call, requestStatus string, decidedBy ids.UUID) {
	batch.Queue(`
		WITH updated AS (
			UPDATE action_requests SET version = version + 1, status = $3, decided_by_user_id = $4, approval_state = $5, requires_quorum = $6, updated_at = now(),
				decided_at = CASE WHEN $3 <> 'pending' THEN now() END, next_reminder_at = CASE WHEN $3 = 'pending' THEN created_at + nullif($7, interval '0') END
			WHERE id = $1 AND version = $2 RETURNING 1
		) SELECT assert_rows_affected(count(*) = 1) FROM updated`,
		c.ActionRequestID, c.approvalVersion, requestStatus, decidedBy, c.approvalState, c.approvalState.RequiresQuorum(), c.approvalState.getNextReminderOffset(c.UserID))
}

// newNotification returns the event that describes the action request after the transition to next.
func (c *call) newNotification(eventType string, next *Invocation, declinedBy ids.UUID) notify.Event {
	request := &notify.Request{ID: next.ActionRequestID, Status: getRequestStatus(c.Status, next.Status), ExpiresAt: *next.ExpiresAt}
	request.OutcomeUnknown = next.ErrorCode == CodeOutcomeUnknown
	if next.IdentityOwnerID == "" {
		request.Call = &notify.Call{
			InvocationID: c.ID, Tool: c.Scope, RiskLevel: string(c.RiskLevel), AgentID: c.AgentID, UserID: c.UserID, TokenOwnerUserID: c.TokenOwnerID,
			Edited: next.EditedHash != "", DeclinedByUserID: declinedBy, ErrorCode: next.ErrorCode,
		}
		for _, vote := range c.approvalState.Votes {
			request.Call.ApprovedByUserIDs = append(request.Call.ApprovedByUserIDs, vote.UserID)
		}
		if next.Status == AwaitingApproval {
			request.Call.ApprovalsNeeded, request.Call.AwaitedUserIDs = c.approvalState.CountApprovalsNeeded(c.UserID), c.approvalState.ListAwaitedApprovers(c.UserID)
			request.Call.AwaitedGroupIDs = c.approvalState.ListAwaitedGroups(c.UserID)
		}
	}
	return notify.Event{Type: eventType, Path: "/approvals/" + string(request.ID), Request: request}
}
