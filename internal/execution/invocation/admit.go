package invocation

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/jsonapi"
)

// unkeyedDedupWindow is how long a completed call without an idempotency key is deduplicated if its result was never returned.
const unkeyedDedupWindow = time.Hour

var errKeyReused = apierror.New(apierror.KindUnprocessable, "idempotency_key_reused",
	"This idempotency key was used with another tool or other arguments")

func (inv *Invocation) hasSameRequest(c *call) bool {
	return inv.EntryID == c.EntryID && inv.ArgumentsHash == c.ArgumentsHash
}

// admitCall commits the row for c. If c duplicates an existing call, it inserts nothing and returns that call.
func (s *Store) admitCall(ctx context.Context, c *call) (existing *Invocation, err error) {
	for batch := new(pgx.Batch); ; {
		s.limitWebhookRetries(batch, c)
		inserted := s.queueInsert(batch, c)
		if err := s.commits.SendBatch(ctx, batch); err != nil || *inserted {
			return nil, err
		}
		batch = new(pgx.Batch)
		c.setRetryOf(nil)
		existing, err := s.findByDedupKey(ctx, c)
		switch {
		case apierror.IsNotFound(err):
			continue // the conflicting row released the key after the insert
		case err != nil:
			return nil, err
		case existing.isDedupExpired():
		case !existing.hasSameRequest(c):
			return nil, errKeyReused
		case existing.ResultReturnedAt == nil:
			return existing, nil
		default:
			c.setRetryOf(existing)
		}
		batch.Queue(`UPDATE invocations SET dedup_active = false WHERE id = $1 AND dedup_active`, existing.ID)
	}
}

// findByDedupKey returns the call that has c.DedupKey active. If WriteResults is returning that call's result,
// FOR SHARE waits until the write has succeeded or failed.
func (s *Store) findByDedupKey(ctx context.Context, c *call) (*Invocation, error) {
	const selectByKey = `SELECT ` + invocationColumns + ` FROM invocations i WHERE i.company_id = $1 AND i.dedup_key = $2 AND i.dedup_active`
	existing, err := db.QueryOne[Invocation](ctx, s.pool, "Invocation", selectByKey, c.CompanyID, c.DedupKey)
	if err == nil && existing.needsReturnRecord() {
		existing, err = db.QueryOne[Invocation](ctx, s.pool, "Invocation", selectByKey+` FOR SHARE`, c.CompanyID, c.DedupKey)
	}
	return &existing, err
}

// isDedupExpired is always false if HasIdempotencyKey is set: such a key is valid until retention deletes the row.
func (inv *Invocation) isDedupExpired() bool {
	return !inv.HasIdempotencyKey && inv.EndedAt != nil && time.Since(*inv.EndedAt) > unkeyedDedupWindow
}

// setRetryOf makes c a retry of existing, which must have had no effect. A nil existing resets c to a first attempt.
// A retry inherits ProviderKey and an unexpired approval, which authorizeCall accepts only for the same TargetFingerprint.
// An approval of edited arguments is not inherited, because the retry has the original arguments.
func (c *call) setRetryOf(existing *Invocation) {
	c.RetryOf, c.ProviderKey = nil, c.ID
	c.ActionRequestID, c.TargetFingerprint, c.ApprovalRequestedAt, c.ExpiresAt = "", "", nil, nil
	if existing == nil {
		return
	}
	c.RetryOf, c.ProviderKey = &existing.ID, existing.ProviderKey
	if existing.EditedHash == "" && existing.ExpiresAt != nil && time.Now().Before(*existing.ExpiresAt) {
		c.ActionRequestID, c.TargetFingerprint, c.ApprovalRequestedAt, c.ExpiresAt = existing.ActionRequestID, existing.TargetFingerprint, existing.ApprovalRequestedAt, existing.ExpiresAt
	}
}

// The columns and placeholders of insertInvocationSQL correspond line by line to the arguments in queueInsert.
// pgx.StrictNamedArgs would parse the SQL again for every call.
var insertInvocationSQL = `
	INSERT INTO invocations (
		id, company_id, entry_point, token_kind, token_id, root_id, agent_id, user_id,
		run_id, gateway_id, issue_id, project_id, routine_id, conversation_id,
		entry_id, connection_id, application_id, tool_name, scope, upstream_tool_name, risk_level,
		sealed_arguments, sealed_headers, arguments_hash, sealed_arguments_summary, timeout_ms,
		dedup_key, has_idempotency_key, dedup_active, provider_key, retry_of,
		action_request_id, target_fingerprint, approval_requested_at, expires_at,
		deliver, identity_owner_id, elicitation_modes, result_labels, held_labels, status, due_at)
	SELECT
		$1, $2, $3, $4, $5, $6, $7, $8,
		$9, $10, $11, $12, $13, $14,
		$15, $16, $17, $18, $19, $20, $21,
		$22, $23, $24, $25, $26,
		$27, $28, $29, $30, $31,
		$32, $33, $34, $35,
		$36, $37, $38, $39, ` + heldLabelsSQL + `, 'pending', now()
	WHERE NOT EXISTS (SELECT FROM invocations WHERE dedup_key = $27 AND dedup_active)
	ON CONFLICT DO NOTHING RETURNING held_labels`

// queueInsert inserts the row for c, unless another row has the same active dedup_key or the same retry_of.
func (s *Store) queueInsert(batch *pgx.Batch, c *call) (inserted *bool) {
	var sealedHeaders []byte
	if len(c.headers) > 0 {
		sealedHeaders = s.keys.Seal(getHeadersAAD(c.ID), jsonapi.MustMarshal(c.headers))
	}
	sealedSummary := callcontent.Content{ArgumentsSummary: c.summary}.Seal(s.keys, c.ID, callcontent.ArgumentsColumn)
	inserted = new(bool)
	batch.Queue(insertInvocationSQL,
		c.ID, c.CompanyID, string(c.EntryPoint), string(c.TokenKind), c.TokenID, c.RootID, c.AgentID, c.UserID,
		c.RunID, c.GatewayID, c.IssueID, c.ProjectID, c.RoutineID, c.ConversationID,
		c.EntryID, c.ConnectionID, c.ApplicationID, c.ToolName, c.Scope, c.UpstreamToolName, string(c.RiskLevel),
		s.keys.Seal(getArgumentsAAD(c.ID), c.arguments), sealedHeaders, c.ArgumentsHash, sealedSummary, c.TimeoutMs,
		c.DedupKey, c.HasIdempotencyKey, c.DedupActive, c.ProviderKey, c.RetryOf,
		c.ActionRequestID, c.TargetFingerprint, c.ApprovalRequestedAt, c.ExpiresAt,
		c.EntryPoint == EntryPointHook, c.IdentityOwnerID, int16(c.ElicitationModes), int16(c.ResultLabels), c.checkedHolderID,
	).Query(func(rows pgx.Rows) error {
		if *inserted = rows.Next(); !*inserted {
			return rows.Err()
		}
		return rows.Scan((*int16)(&c.HeldLabels))
	})
	s.queueRepairUpdate(batch, c)
	return inserted
}
