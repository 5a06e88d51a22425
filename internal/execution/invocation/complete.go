package invocation

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/audit"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/execution/notify"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/telemetry"
	"toolgate/internal/policy"
)

// completeCall commits the terminal state, its audit event and its tool.result delivery together, and erases the arguments.
func (s *Store) completeCall(ctx context.Context, c *call, terminal terminalResult) error {
	batch, publish := s.buildCompletionBatch(c, terminal)
	if err := s.commits.SendBatch(ctx, batch); err != nil {
		return err
	}
	publish()
	return nil
}

// completeCallInTx is completeCall for a call whose effect runs in the same transaction.
func (s *Store) completeCallInTx(ctx context.Context, c *call, limits []policy.Limit, effect func(pgx.Tx) (terminalResult, error)) error {
	var publish func()
	err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if err := toRateLimitError(rules.ConsumeRateLimits(ctx, tx, limits)); err != nil {
			return err
		}
		terminal, err := effect(tx)
		if err != nil {
			return err
		}
		var batch *pgx.Batch
		batch, publish = s.buildCompletionBatch(c, terminal)
		c.queueAuthorizationCheck(batch)
		return db.SendBatch(ctx, tx, batch)
	})
	if err == nil {
		publish()
	}
	return err
}

func (s *Store) buildCompletionBatch(c *call, terminal terminalResult) (batch *pgx.Batch, publish func()) {
	next := new(c.Invocation)
	next.Status, next.Result, next.Error, next.ErrorCode, next.NoEffect = terminal.status, terminal.result, terminal.failure, terminal.getErrorCode(), terminal.noEffect
	next.Decision, next.HasTask = cmp.Or(c.Decision, terminal.decision), false
	if next.FilterReport = terminal.filterReport; terminal.filterReport != nil && terminal.filterReport.IsWithheld {
		next.ResponseHeaders = nil
	}
	outcome := terminal.result
	if terminal.failure != nil {
		outcome = jsonapi.MustMarshal(terminal.failure)
	}
	details, result := s.describeCompletion(c, terminal)
	sealedSummary := result.Seal(s.keys, c.ID, callcontent.ResultColumn)

	var delivered bool
	var pushID string
	batch = &pgx.Batch{}
	batch.Queue(`
		WITH updated AS (
			UPDATE invocations SET status = $4, ended_at = clock_timestamp(), sealed_arguments = NULL, sealed_original_arguments = NULL, sealed_headers = NULL,
				sealed_input_request = NULL, sealed_input_response = NULL, sealed_task = NULL,
				sealed_outcome = $5, sealed_result_summary = $6, error_code = $7, no_effect = $8, filter_report = $14, decision = $9, decided_at = coalesce(decided_at, now()),
				identity_owner_id = $10, result_returned_at = CASE WHEN $11 THEN now() END, delivery_id = CASE WHEN deliver AND NOT $11 THEN $12 END
			WHERE `+casPredicate+` AND coalesce((due_at <= clock_timestamp()) = $13, true)
			RETURNING `+recipientColumns+`, dedup_active, result_replayed, ended_at
		), delivered AS (`+insertDeliverySQL+` RETURNING id, push_due_at
		) SELECT assert_rows_affected(count(*) = 1), bool_or(dedup_active), bool_or(result_replayed), min(ended_at), count(delivery_id) = 1,
			coalesce((SELECT id FROM delivered WHERE push_due_at IS NOT NULL), '') FROM updated`,
		c.ID, string(c.Status), c.ClaimToken, string(terminal.status), s.keys.Seal(getOutcomeAAD(c.ID), outcome), sealedSummary, next.ErrorCode,
		terminal.noEffect, next.Decision, next.IdentityOwnerID, terminal.skipDelivery, ids.NewDelivery(), terminal.expectOverdue, terminal.filterReport,
	).QueryRow(func(row pgx.Row) error {
		return row.Scan(nil, &next.DedupActive, &next.ResultReplayed, &next.EndedAt, &delivered, &pushID)
	})
	s.queueResultLabels(batch, next, outcome, c.arguments)

	actor := c.GetCaller()
	if terminal.actor != nil {
		actor = *terminal.actor
	}
	completion := completionAudits[terminal.status]
	var decidedBy ids.UUID
	if c.Status == AwaitingApproval {
		completion = awaitingCompletionAudits[terminal.status]
		if actor.IsUser() {
			decidedBy, details.Origin = actor.UserID, terminal.origin
		}
		queueApprovalUpdate(batch, c, completion.requestStatus, decidedBy)
	}
	audit.QueueEvent(batch, actor, c.newAuditEvent(completion.action, completion.outcome, terminal.getReasonCode(), details))
	c.queueShadows(batch, next)
	terminal.queueShadowFilterCounts(batch, c.ID)
	c.queueBudgetCompletion(batch, terminal)
	if c.ActionRequestID != "" && (c.Status != Pending || terminal.status == Succeeded) { // a rejected retry has not used its approval
		c.queuedNotifications = notify.Enqueue(batch, c.CompanyID, c.newNotification(notify.EventResolved, next, decidedBy))
	}

	return batch, func() {
		c.pushID = pushID
		s.publishTransition(c, next)
		if delivered {
			s.hub.Publish(GetInboxKey(c.AgentID), nil)
		}
		telemetry.RecordCallCompletion(string(c.EntryPoint), string(c.Status), c.CreatedAt)
		s.log.Info("call completed", "invocation", c.ID, "company", c.CompanyID, "agent", c.AgentID, "door", c.EntryPoint, "tool", c.Scope,
			"status", c.Status, "reason", terminal.getReasonCode(), "ms", time.Since(c.CreatedAt).Milliseconds())
	}
}

// completionAudit holds the audit action and outcome of a terminal status and, if the call awaited approval, the action request's new status.
type completionAudit struct {
	action        string
	outcome       audit.Outcome
	requestStatus string
}

var (
	completionAudits = map[Status]completionAudit{
		Succeeded:   {action: "call_completed", outcome: audit.Allowed},
		Failed:      {action: "call_failed", outcome: audit.Failed},
		Denied:      {action: "call_denied", outcome: audit.Blocked},
		RateLimited: {action: "call_denied", outcome: audit.Blocked},
		Cancelled:   {action: "call_cancelled", outcome: audit.Blocked},
	}
	awaitingCompletionAudits = map[Status]completionAudit{
		Denied:    {"approval_declined", audit.Blocked, "rejected"},
		Failed:    {"call_failed", audit.Failed, "cancelled"},
		Expired:   {"approval_expired", audit.Blocked, "expired"},
		Cancelled: {"call_cancelled", audit.Blocked, "cancelled"},
	}
)

// GetInboxKey returns the pubsub key that is published when the agent gets a delivery.
func GetInboxKey(agentID ids.UUID) string { return "inbox/" + string(agentID) }

// insertDeliverySQL inserts the tool.result delivery of the invocation $1. It reads recipientColumns from the CTE named updated.
const (
	recipientColumns  = `company_id, agent_id, user_id, conversation_id, delivery_id`
	insertDeliverySQL = `
		INSERT INTO deliveries (id, company_id, agent_id, user_id, type, invocation_id, conversation_id, push_due_at)
		SELECT delivery_id, company_id, agent_id, user_id, 'tool.result', $1, conversation_id,
			(SELECT now() FROM agent_webhooks w WHERE w.agent_id = updated.agent_id)
		FROM updated WHERE delivery_id IS NOT NULL`
)

// recordLateResponse audits a response that arrived after the claim had expired. The call's stored result is unchanged.
func (s *Store) recordLateResponse(ctx context.Context, c *call, outcome terminalResult) error {
	stored, err := s.loadCall(ctx, c.ID, false)
	if err != nil || stored.Status == outcome.status && stored.ErrorCode == outcome.getErrorCode() {
		return err // an ambiguous commit succeeded, or another send got the same response
	}
	details, result := s.describeCompletion(c, outcome)
	batch := &pgx.Batch{}
	batch.Queue(`UPDATE invocations SET sealed_late_summary = $2 WHERE id = $1`, c.ID, result.Seal(s.keys, c.ID, callcontent.LateColumn))
	audit.QueueEvent(batch, c.GetCaller(), c.newAuditEvent("late_answer", audit.Unknown, outcome.getReasonCode(), details))
	return s.commits.SendBatch(ctx, batch)
}
