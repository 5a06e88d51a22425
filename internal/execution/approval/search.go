package approval

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"strings"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit/callcontent"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
)

// maxSearchedRequests bounds the newest requests that one search reads. It equals the default limit on a company's waiting calls.
const maxSearchedRequests = 100_000

// searchRow has what a search needs of one request.
type searchRow struct {
	ID           ids.UUID
	InvocationID string
	MatchesName  bool
	DeciderCriteria
	summaries       callcontent.Row
	sealedArguments []byte
}

// searchRequests returns the requests that match the fields of c, and that have text, which is in lower case, in a name, an ID or their arguments.
// Arguments are sealed, so no index can serve the search: it unseals those of each request.
func (s *Service) searchRequests(ctx context.Context, actor access.Actor, c Criteria, storedStatuses []string, text string) (matchedIDs []ids.UUID, err error) {
	condition, args := c.buildFieldCondition([]any{actor.CompanyID, actor.UserID, actor.IsAdmin(), storedStatuses, text, maxListedArgumentBytes, maxSearchedRequests})
	const hasName = `strpos(lower(name), $5) > 0`
	rows, err := s.Pool.Query(ctx, `
		SELECT r.id, i.id, (strpos(lower(concat_ws(' ', i.scope, i.id, r.id)), $5) > 0
				OR i.connection_id IN (SELECT id FROM connections WHERE company_id = $1 AND `+hasName+`)
				OR i.agent_id IN (SELECT id FROM agents WHERE company_id = $1 AND `+hasName+`)
				OR i.user_id IN (SELECT id FROM users WHERE `+hasName+`)
				OR i.token_id IN (SELECT id FROM tokens WHERE company_id = $1 AND kind = 'gateway'
					AND (`+hasName+` OR user_id IS NULL AND creator_id IN (SELECT id FROM users WHERE `+hasName+`)))) IS TRUE,
			CASE WHEN r.requires_quorum THEN r.approval_state ELSE '{}' END, i.user_id, r.payer_id, i.identity_owner_id,
			(SELECT approvers = 'admins' FROM companies WHERE id = $1),
			i.sealed_arguments_summary, i.sealed_edited_summary, i.arguments_summary, i.edited_summary,
			CASE WHEN octet_length(i.sealed_arguments) <= $6 THEN i.sealed_arguments END
		FROM (SELECT * FROM action_requests r WHERE `+visibleRequestsSQL+` AND status = ANY ($4) AND `+condition+` ORDER BY id DESC LIMIT $7) r,
			LATERAL (SELECT * FROM invocations WHERE id = r.invocation_id LIMIT 1) i`, args...)
	if err != nil {
		return nil, err
	}
	var row searchRow
	_, err = pgx.ForEachRow(rows, []any{
		&row.ID, &row.InvocationID, &row.MatchesName, &row.StoredApprovalState, &row.RequestedByUserID, &row.PayerUserID, &row.IdentityOwnerUserID, &row.AdminsOnly,
		&row.summaries.SealedArgumentsSummary, &row.summaries.SealedEditedSummary, &row.summaries.LegacyArgumentsSummary, &row.summaries.LegacyEditedSummary, &row.sealedArguments,
	}, func() error {
		if row.MatchesName || s.matchesArguments(actor, row, text) {
			matchedIDs = append(matchedIDs, row.ID)
		}
		row = searchRow{}
		return nil
	})
	return matchedIDs, err
}

// matchesArguments tests only the text that a list shows to actor, so that a search discloses no masked or private value.
func (s *Service) matchesArguments(actor access.Actor, row searchRow, text string) bool {
	canDecide := row.Check(actor) == nil
	if !actor.CanReadContent(access.Call{UserID: row.RequestedByUserID, IdentityOwnerID: row.IdentityOwnerUserID, ActorMayDecide: canDecide}) {
		return false
	}
	if !canDecide || row.sealedArguments == nil {
		summary := row.summaries.Open(s.Keys, row.InvocationID).GetCurrentArguments()
		return summary != nil && containsText(jsontext.Value(summary.Summary), text)
	}
	arguments, err := s.Invocations.Store.UnsealArguments(row.InvocationID, row.sealedArguments)
	if err != nil || !containsText(arguments, text) { // masking costs more than matching
		return false
	}
	masked, _ := redact.Mask(arguments)
	return containsText(masked, text)
}

// containsText reports whether text, which is in lower case, occurs in value as it is encoded, or in one of its unescaped strings.
// value may be truncated.
func containsText(value jsontext.Value, text string) bool {
	if bytes.Contains(bytes.ToLower(value), []byte(text)) {
		return true
	}
	if !bytes.ContainsRune(value, '\\') {
		return false
	}
	for decoder := jsontext.NewDecoder(bytes.NewBuffer(value)); ; {
		token, err := decoder.ReadToken()
		if err != nil || strings.Contains(strings.ToLower(token.String()), text) {
			return err == nil
		}
	}
}
