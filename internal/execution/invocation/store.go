package invocation

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"toolgate/internal/audit/callcontent"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/platform/telemetry"
)

// Store reads invocations and commits their transitions. It makes no authorization decision.
type Store struct {
	*resources
	snapshots   *snapshot.Cache    // only for delayConfigChanges
	configLocks singleflight.Group // by company ID; see delayConfigChanges
	admitted    sync.Map           // invocation ID to *call; see cacheAdmitted

	budgetRejections budgetRejectionTimes // see needsBudgetPrecheck
}

// TokenOwnerSQL is Invocation.TokenOwnerID for the invocation with the alias i.
const TokenOwnerSQL = `CASE WHEN i.token_kind = 'gateway' AND i.user_id IS NULL THEN (SELECT creator_id FROM tokens WHERE id = i.token_id) END`

const invocationColumns = `i.id, i.company_id, i.entry_point, i.token_kind, i.token_id, i.root_id, i.agent_id, i.user_id, i.run_id, i.gateway_id,
	i.issue_id, i.project_id, i.routine_id, i.conversation_id, i.entry_id, i.connection_id, i.application_id,
	i.tool_name, i.scope, i.upstream_tool_name, i.risk_level, i.arguments_hash, i.edited_hash, i.timeout_ms,
	i.dedup_key, i.has_idempotency_key, i.dedup_active, i.provider_key, i.retry_of, i.result_returned_at, i.result_replayed,
	i.status, i.decision, i.decided_at, i.target_fingerprint, i.identity_owner_id, i.action_request_id, i.approval_requested_at, i.expires_at, i.claim_token, i.send_count,
	i.elicitation_modes, i.input_round, i.input_status, i.result_labels, i.held_labels, ` + TokenOwnerSQL + ` AS token_owner_id,
	i.sealed_task IS NOT NULL AS has_task, i.error_code, i.no_effect, i.filter_report, i.created_at, i.ended_at`

// The AEAD associated data of each sealed column. The returned strings must not change.
func getArgumentsAAD(id string) string         { return id + "/arguments" }
func getOriginalArgumentsAAD(id string) string { return id + "/asked" }
func getEditAAD(id string) string              { return id + "/edit" }
func getHeadersAAD(id string) string           { return id + "/headers" }
func getOutcomeAAD(id string) string           { return id + "/outcome" }

const selectWithOutcome = `SELECT ` + invocationColumns + `, i.sealed_outcome, i.sealed_edit, i.sealed_repair FROM invocations i WHERE i.company_id = $1 AND `

type rowWithOutcome struct {
	Invocation
	SealedOutcome, SealedEdit, SealedRepair []byte
}

// Find returns one of a company's invocations, with its outcome if it has completed.
func (s *Store) Find(ctx context.Context, companyID ids.UUID, id string) (*Invocation, error) {
	return s.findWhere(ctx, `i.id = $2`, companyID, id)
}

func (s *Store) findWhere(ctx context.Context, condition string, args ...any) (*Invocation, error) {
	row, err := db.QueryOne[rowWithOutcome](ctx, s.pool, "Invocation", selectWithOutcome+condition, args...)
	if err != nil {
		return nil, err
	}
	return s.unsealOutcome(&row), nil
}

// FindAll returns those of invocationIDs that exist in the company, by ID.
func (s *Store) FindAll(ctx context.Context, companyID ids.UUID, invocationIDs []string) (map[string]*Invocation, error) {
	rows, err := db.QueryAll[rowWithOutcome](ctx, s.pool, selectWithOutcome+`i.id = ANY($2)`, companyID, invocationIDs)
	if err != nil {
		return nil, err
	}
	found := make(map[string]*Invocation, len(rows))
	for _, row := range rows {
		found[row.ID] = s.unsealOutcome(&row)
	}
	return found, nil
}

// unsealOutcome reports a corrupt outcome as the call's error, so that one row cannot fail a whole list.
func (s *Store) unsealOutcome(row *rowWithOutcome) *Invocation {
	inv := row.Invocation
	if s.unsealRepair(&inv, row.SealedRepair); row.SealedOutcome == nil {
		return &inv
	}
	outcome, err := s.keys.Unseal(getOutcomeAAD(inv.ID), row.SealedOutcome)
	if err == nil && inv.Status != Succeeded {
		err = json.Unmarshal(outcome, &inv.Error)
	} else {
		inv.Result = outcome
	}
	if err == nil && inv.ErrorCode != CodeInternalError { // a corrupt edit may have caused the internal error
		err = s.unsealEdit(&inv, row.SealedEdit)
	}
	if err != nil {
		s.log.Error("stored result is unreadable", "invocation", inv.ID, "error", err)
		telemetry.CountPermanentError("result")
		inv.markResultUnreadable()
	}
	return &inv
}

var errArgumentsUnreadable = apierror.Conflict("arguments_unreadable", "The call's stored arguments are corrupt, so it cannot run. Decline it")

// UnsealArguments decrypts an open call's arguments for an approver. It fails only if they are corrupt.
func (s *Store) UnsealArguments(id string, sealed []byte) (jsontext.Value, error) {
	arguments, err := s.keys.Unseal(getArgumentsAAD(id), sealed)
	if err != nil {
		s.log.Error("stored arguments are unreadable", "invocation", id, "error", err)
		return nil, errArgumentsUnreadable
	}
	return arguments, nil
}

// loadCall reads a call for a transition. It reads and unseals the arguments only if withArguments is set.
func (s *Store) loadCall(ctx context.Context, id string, withArguments bool) (*call, error) {
	return s.loadCallFrom(ctx, s.pool, id, withArguments)
}

func (s *Store) loadCallFrom(ctx context.Context, q db.Querier, id string, withArguments bool) (*call, error) {
	row, err := db.QueryOne[struct {
		Invocation
		callcontent.Row
		SealedArguments, SealedHeaders      []byte
		SealedOriginalArguments, SealedEdit []byte
		SealedTask, SealedRepair            []byte
		TaskCancelReason                    string
		ApprovalState                       ApprovalState
		Version                             int
		ConfigVersion                       int64
		TokenRevoked, CallerRevoked         bool
		PossiblyRun                         bool
		DueIn                               time.Duration
		PushID                              string
	}](ctx, q, "Invocation", `
		SELECT `+invocationColumns+`, `+callcontent.Columns+`, i.sealed_headers, i.sealed_edit, i.sealed_repair, i.sealed_task, i.task_cancel_reason,
			CASE WHEN $2 THEN i.sealed_arguments END AS sealed_arguments, CASE WHEN $2 THEN i.sealed_original_arguments END AS sealed_original_arguments,
			coalesce(r.approval_state, '{}') AS approval_state, coalesce(r.version, 0) AS version, coalesce(r.possibly_run, false) AS possibly_run,
			(SELECT config_version FROM companies WHERE id = i.company_id),
			is_token_revoked(i.token_id, i.root_id) AS token_revoked, i.status = 'awaiting_approval' AND `+CallerRevokedSQL+` AS caller_revoked,
			i.due_at - clock_timestamp() AS due_in,
			coalesce((SELECT id FROM deliveries WHERE id = i.delivery_id AND push_due_at IS NOT NULL), '') AS push_id
		FROM invocations i LEFT JOIN action_requests r ON r.id = i.action_request_id WHERE i.id = $1`, id, withArguments)
	if err != nil {
		return nil, err
	}
	c := &call{
		Invocation: row.Invocation, summary: row.Open(s.keys, id).GetCurrentArguments(), approvalState: row.ApprovalState, approvalVersion: row.Version,
		configVersion: row.ConfigVersion, tokenRevoked: row.TokenRevoked, callerRevoked: row.CallerRevoked, dueIn: row.DueIn, pushID: row.PushID,
		possiblyRun: row.PossiblyRun,
	}
	unseal := func(aad string, sealed []byte) []byte {
		if sealed == nil {
			return nil
		}
		plaintext, err := s.keys.Unseal(aad, sealed)
		c.unsealErr = errors.Join(c.unsealErr, err)
		return plaintext
	}
	s.unsealRepair(&c.Invocation, row.SealedRepair)
	c.unsealErr = s.unsealEdit(&c.Invocation, row.SealedEdit)
	c.arguments, c.originalArguments = unseal(getArgumentsAAD(id), row.SealedArguments), unseal(getOriginalArgumentsAAD(id), row.SealedOriginalArguments)
	if task := unseal(getTaskAAD(id), row.SealedTask); task != nil {
		c.taskCancelReason, c.unsealErr = row.TaskCancelReason, errors.Join(c.unsealErr, json.Unmarshal(task, &c.task))
	}
	if headers := unseal(getHeadersAAD(id), row.SealedHeaders); headers != nil {
		return c, json.Unmarshal(headers, &c.headers)
	}
	return c, nil
}

// ListOverdue returns open calls whose due_at or next reminder passed more than 5 s ago, regardless of the state of their workflows.
func (s *Store) ListOverdue(ctx context.Context, limit int) ([]Ref, error) {
	return db.QueryAll[Ref](ctx, s.pool, `
		SELECT * FROM (
			SELECT id, agent_id, scope FROM invocations WHERE ended_at IS NULL AND due_at < now() - interval '5 seconds'
			UNION SELECT i.id, i.agent_id, i.scope FROM action_requests r JOIN invocations i ON i.id = r.invocation_id
			WHERE r.next_reminder_at < now() - interval '5 seconds' AND i.ended_at IS NULL
		) overdue ORDER BY random() LIMIT $1`, limit)
}

// loadWithoutJSON reads only what completeCall needs, for a row whose decision or approval_state cannot be decoded.
func (s *Store) loadWithoutJSON(ctx context.Context, id string) (*call, error) {
	row, err := db.QueryOne[struct {
		Invocation
		Version int
		DueIn   time.Duration
	}](ctx, s.pool, "Invocation", `
		SELECT `+strings.Replace(invocationColumns, "i.decision,", "", 1)+`, coalesce(r.version, 0) AS version, i.due_at - clock_timestamp() AS due_in
		FROM invocations i LEFT JOIN action_requests r ON r.id = i.action_request_id WHERE i.id = $1`, id)
	return &call{Invocation: row.Invocation, approvalVersion: row.Version, dueIn: row.DueIn, summary: &redact.Summary{}}, err
}

func (s *Store) unsealEdit(inv *Invocation, sealed []byte) error {
	if sealed == nil {
		return nil
	}
	plaintext, err := s.keys.Unseal(getEditAAD(inv.ID), sealed)
	if err != nil {
		return err
	}
	return json.Unmarshal(plaintext, &inv.Edit)
}

// MarkReturned records that the caller has received the results of these calls, for example by acknowledging their deliveries.
func (s *Store) MarkReturned(ctx context.Context, invocationIDs ...string) error {
	_, err := s.pool.Exec(ctx, markReturnedSQL+`id = ANY($1) AND ended_at IS NOT NULL AND dedup_active AND (NOT has_idempotency_key OR no_effect)`, invocationIDs)
	return err
}

// CountDeferred returns the number of a company's invocations that are waiting for a runtime.
func CountDeferred(ctx context.Context, q db.Querier, companyID ids.UUID) (int, error) {
	return db.QueryValue[int](ctx, q, `SELECT count(*) FROM invocations WHERE ended_at IS NULL AND status = 'deferred' AND company_id = $1`, companyID)
}
