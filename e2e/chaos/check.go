package main

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/audit/callcontent"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/vault"
)

// report holds the statistics and the invariant violations of one run.
type report struct {
	invocationCount, requestCount int
	outcomeCounts, faultCounts    map[string]int
	violations                    []string
}

func (r *report) addViolation(format string, args ...any) {
	r.violations = append(r.violations, fmt.Sprintf(format, args...))
}

func (r report) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d invocations, %d requests at the provider\n", r.invocationCount, r.requestCount)
	for _, counts := range []map[string]int{r.faultCounts, r.outcomeCounts} {
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			fmt.Fprintf(&text, "%7d  %s\n", counts[name], name)
		}
		text.WriteString("\n")
	}
	fmt.Fprintf(&text, "%d violations\n", len(r.violations))
	for _, violation := range r.violations[:min(len(r.violations), 50)] {
		text.WriteString("  " + violation + "\n")
	}
	return text.String()
}

// ledgerEntry is the ledger's record of one invocation.
type ledgerEntry struct {
	invocation.Invocation
	callcontent.Row
	Operation                                                           string
	Accepted, Approved, RequiresDelivery                                bool
	ClaimCount, ApprovalRequestCount, ApprovalCount, TerminalEventCount int // counts of audit events
	Deliveries                                                          []string
	Edit                                                                string // the body argument after an approver's edit
	VoterCount                                                          int    // distinct users whose audited approval matches the final arguments hash
	CreditedAmount                                                      int    // the amount that its transfer credited to the agent
	Reinserted                                                          bool   // a rollback lost its row and its claim's audit event, and the sending process inserted the row again
	LastClaimAt                                                         *time.Time
}

const isReinsertedSQL = `(i.send_count > 0 AND i.started_at IS NULL)`

const selectEntriesSQL = `
	SELECT i.id, i.entry_point, i.status, i.error_code, i.no_effect, i.send_count, i.action_request_id, i.retry_of, i.provider_key, i.token_id, i.created_at,
		` + callcontent.Columns + `, i.decision IS NOT NULL AS accepted,
		EXISTS (SELECT FROM action_requests WHERE id = i.action_request_id AND status = 'approved' AND decided_at <= expires_at) AS approved,
		i.deliver AS requires_delivery, ` + isReinsertedSQL + ` AS reinserted, pushes.ids AS deliveries,
		coalesce((SELECT sum(amount) FROM wallet_entries WHERE transfer_id = i.provider_key AND amount > 0), 0) AS credited_amount, events.*
	FROM invocations i
	LEFT JOIN (SELECT invocation_id, array_agg(id) AS ids FROM deliveries GROUP BY 1) pushes ON pushes.invocation_id = i.id,
	LATERAL (
		SELECT count(*) FILTER (WHERE action = 'tool_gateway.call_allowed') AS claim_count,
			max(created_at) FILTER (WHERE action = 'tool_gateway.call_allowed') AS last_claim_at,
			count(*) FILTER (WHERE action = 'tool_gateway.approval_requested') AS approval_request_count,
			count(*) FILTER (WHERE action = 'tool_gateway.approval_granted') AS approval_count,
			count(DISTINCT actor_id) FILTER (WHERE action ~ '\.approval_(voted|granted)$'
				AND details->>'argumentsHash' = coalesce(nullif(i.edited_hash, ''), i.arguments_hash)) AS voter_count,
			count(*) FILTER (WHERE action ~ '\.(call_(completed|failed|denied|cancelled)|approval_(declined|expired))$') AS terminal_event_count
		FROM audit_events WHERE entity_id = i.id
	) events ORDER BY i.created_at`

var operationPattern, editPattern = regexp.MustCompile(`op-\d+`), regexp.MustCompile(`edit-\d`)

// readEntries reads every invocation, and extracts its operation name and its edit from the sealed summaries.
func readEntries(ctx context.Context, ledger *pgxpool.Pool, master vault.MasterKey) ([]ledgerEntry, error) {
	keys, err := vault.Open(ctx, ledger, master)
	if err != nil {
		return nil, err
	}
	entries, err := db.QueryAll[ledgerEntry](ctx, ledger, selectEntriesSQL)
	for i := range entries {
		e := &entries[i]
		summaries := e.Open(keys, e.ID)
		e.Operation = operationPattern.FindString(summaries.Requested.ArgumentsSummary.Summary)
		if edited := summaries.Edited.ArgumentsSummary; edited != nil {
			e.Edit = editPattern.FindString(edited.Summary)
		}
	}
	return entries, err
}

// checkInvariants compares three independent records: the clients' operations, the external server's requests and the ledger.
func checkInvariants(ctx context.Context, c *cluster, operations []operation, external externalRecord) (report, error) {
	ledger := c.ledger
	entries, err := readEntries(ctx, ledger, c.masterKey)
	if err != nil {
		return report{}, err
	}
	r := compareRecords(entries, operations, external, c.faultRecord)
	isUnbalanced, err := db.QueryValue[bool](ctx, ledger, `
		SELECT sum(balance) <> 0 OR bool_or(owner_type <> 'company' AND balance < 0)
			OR bool_or(balance <> (SELECT coalesce(sum(amount), 0) FROM wallet_entries e WHERE e.owner_id = w.owner_id)) FROM wallets w`)
	if isUnbalanced {
		r.addViolation("the wallet balances do not match their entries")
	}
	if err != nil {
		return r, err
	}
	// A call that is denied for a revoked token, or marked after a rollback, is decided without evaluating policies.
	countDifference, err := db.QueryValue[int](ctx, ledger, `
		SELECT (SELECT count(*) FROM invocations i WHERE decision->>'reasonCode' NOT IN ('restored_from_backup', 'deny_caller_revoked') AND NOT `+isReinsertedSQL+`)
			- (SELECT coalesce(sum(call_count), 0) FROM shadow_counts)::bigint`)
	if countDifference != 0 {
		r.addViolation("the count of the shadow policy, which matches every call, differs from the invocation count by %d", countDifference)
	}
	if err != nil {
		return r, err
	}
	err = r.checkBudgetTotal(ctx, ledger)
	return r, err
}

// checkBudgetTotal verifies that the budget, to which each call adds 1, retains exactly the calls that may have had an effect.
// A call whose decision a rollback lost has no reservation. A call that awaited approval during a rollback may retain one without an effect.
func (r *report) checkBudgetTotal(ctx context.Context, ledger *pgxpool.Pool) error {
	var total, minTotal, maxTotal int
	err := ledger.QueryRow(ctx, `
		SELECT (SELECT coalesce(sum(used), 0) FROM budget_counters)::bigint, count(*) FILTER (WHERE may_have_effect), count(*) FILTER (WHERE may_have_effect OR possibly_run)
		FROM (
			SELECT i.status = 'succeeded' OR i.error_code = 'outcome_unknown' OR i.send_count > 0 AND NOT i.no_effect AS may_have_effect, r.possibly_run
			FROM invocations i LEFT JOIN action_requests r ON r.id = i.action_request_id
			WHERE i.decision->>'reasonCode' <> 'restored_from_backup' AND NOT `+isReinsertedSQL+`) calls`).Scan(&total, &minTotal, &maxTotal)
	if total < minTotal || total > maxTotal {
		r.addViolation("the budget's total is %d, but must be from %d to %d", total, minTotal, maxTotal)
	}
	return err
}

func compareRecords(entries []ledgerEntry, operations []operation, external externalRecord, faults faultRecord) report {
	r := report{invocationCount: len(entries), outcomeCounts: map[string]int{}}
	byOperation := map[string][]ledgerEntry{}
	for _, e := range entries {
		byOperation[e.Operation] = append(byOperation[e.Operation], e)
		r.outcomeCounts[strings.TrimSpace(string(e.Status)+" "+e.ErrorCode)]++
		r.checkTerminalState(e)
		if revokedAt, isRevoked := faults.revokedAt[e.TokenID]; isRevoked && e.LastClaimAt != nil && e.LastClaimAt.After(revokedAt) {
			r.addViolation("%s was claimed %s after its token was revoked", e.ID, e.LastClaimAt.Sub(revokedAt))
		}
	}
	for _, op := range operations {
		entries, requests := byOperation[op.name], external.requests[op.name]
		r.requestCount += len(requests)
		if rollbacks := faults.listRollbacksDuring(op.active); len(rollbacks) > 0 {
			r.checkRolledBack(op, entries, requests, rollbacks)
			continue
		}
		for _, e := range entries {
			r.checkDelivery(e, external.results[e.ID])
			if faults.unsubscribedAt.IsZero() || op.active.end.Before(faults.unsubscribedAt) {
				r.checkNotifications(e, external.notifications[e.ID])
			}
			if e.Status == invocation.Succeeded && op.rule != ruleCharge {
				r.outcomeCounts["succeeded, of which on "+op.connection]++
			}
		}
		if op.requestCount > 1 {
			r.outcomeCounts["operations with no key that were retried"]++
		}
		r.checkEffects(op, entries, requests)
		r.checkApprovals(op, entries, external.bodies[op.name])
		r.checkResponses(op, entries)
	}
	return r
}

// checkRolledBack checks an operation whose later states the ledger may have lost, so only its effect count can be compared.
// A call whose row was retained must not be resent. If its admission was lost, the client's retry cannot be deduplicated,
// so each such rollback permits one more effect.
func (r *report) checkRolledBack(op operation, entries []ledgerEntry, requestKeys []string, rollbacks []interval) {
	r.outcomeCounts["operations active during a rollback"]++
	maxEffects := 1
	for _, rollback := range rollbacks {
		if !slices.ContainsFunc(entries, func(e ledgerEntry) bool { return e.CreatedAt.Before(rollback.end) && !e.NoEffect }) {
			maxEffects++
		}
	}
	switch effects := countEffects(op, requestKeys); {
	case effects > 0 && op.rule == ruleBlock:
		r.addViolation("%s (%s) had an effect with no allow or approval", op.name, op.rule)
	case effects > maxEffects:
		r.addViolation("duplicate effect after a rollback: %s had %d", op.name, effects)
	case effects > 1:
		r.outcomeCounts["operations active during a rollback, of which lost with their key and run again"]++
	case !op.hasOutcome():
		r.addViolation("%s received no terminal response; the last was %+v", op.name, op.lastResponse)
	}
}

func countEffects(op operation, requestKeys []string) int {
	if op.connection == "keyed" && !slices.Contains(requestKeys, "") {
		return len(slices.Compact(slices.Sorted(slices.Values(requestKeys))))
	}
	return len(requestKeys)
}

func (op operation) hasOutcome() bool {
	return slices.ContainsFunc(op.responses, func(response callResponse) bool { return response.isTerminal })
}

func (r *report) checkTerminalState(e ledgerEntry) {
	switch {
	case !e.Status.IsTerminal():
		r.addViolation("%s did not complete: its status is %s", e.ID, e.Status)
	case e.TerminalEventCount != 1:
		r.addViolation("%s has %d terminal audit events", e.ID, e.TerminalEventCount)
	case e.ClaimCount != e.SendCount && !e.Reinserted:
		r.addViolation("%s was sent %d times, and the audit has %d", e.ID, e.SendCount, e.ClaimCount)
	case e.RetryOf == nil && (e.ActionRequestID != "" && e.ApprovalRequestCount != 1 || e.Approved && e.ApprovalCount != 1):
		r.addViolation("%s has %d approval requests and %d approvals in the audit", e.ID, e.ApprovalRequestCount, e.ApprovalCount)
	}
}

func (r *report) checkDelivery(e ledgerEntry, pushes []webhookPush) {
	if !e.Accepted || !e.RequiresDelivery && e.EntryPoint != invocation.EntryPointHook {
		return
	}
	if len(e.Deliveries) != 1 || !slices.ContainsFunc(pushes, func(push webhookPush) bool { return push.isAcknowledged }) {
		r.addViolation("%s was not delivered once: the ledger has %v, and the webhook received %v", e.ID, e.Deliveries, pushes)
		return
	}
	for _, push := range pushes {
		if push.deliveryID != e.Deliveries[0] || push.status != e.GetToolResult().Status {
			r.addViolation("%s is %s, and was pushed as %v", e.ID, e.Status, push)
		}
	}
}

func (r *report) checkEffects(op operation, entries []ledgerEntry, requestKeys []string) {
	effects := countEffects(op, requestKeys)
	var isAuthorized, succeeded, mayHaveEffect bool
	var claims, results int
	transfers := map[string]bool{} // by provider key, which a retry shares with the original call
	for _, e := range entries {
		if e.CreditedAmount > 0 {
			transfers[e.ProviderKey] = true
		}
		if claims += e.ClaimCount; !e.NoEffect {
			results++
		}
		if e.CreditedAmount != 0 && e.CreditedAmount != op.amount || e.CreditedAmount != 0 && e.Status != invocation.Succeeded && !e.NoEffect {
			r.addViolation("%s is %s, and transferred %d coins of %d", e.ID, e.Status, e.CreditedAmount, op.amount)
		}
		isAuthorized = isAuthorized || op.rule == ruleAllow && e.ClaimCount > 0 || (op.rule == ruleApproval || op.rule == ruleQuorum) && e.ClaimCount > 0 && e.Approved || op.rule == ruleCharge && e.Approved
		succeeded = succeeded || e.Status == invocation.Succeeded
		mayHaveEffect = mayHaveEffect || e.Status == invocation.Succeeded || e.Status == invocation.Failed && !e.NoEffect || !e.Status.IsTerminal()
	}
	switch effects += len(transfers); {
	case effects > 1:
		r.addViolation("duplicate effect: %s had %d", op.name, effects)
	case effects == 1 && !isAuthorized:
		r.addViolation("%s (%s) had an effect with no allow or approval", op.name, op.rule)
	case effects == 1 && !mayHaveEffect:
		r.addViolation("%s had an effect, but the ledger records no effect", op.name)
	case effects == 0 && succeeded:
		r.addViolation("%s succeeded with no effect", op.name)
	case len(requestKeys) > claims:
		r.addViolation("%s reached the provider %d times under %d claims", op.name, len(requestKeys), claims)
	case results > 1:
		r.addViolation("%s has %d terminal results, but its retries should have been deduplicated", op.name, results)
	}
}

// checkApprovals verifies that the required number of users approved the exact arguments that the provider received.
func (r *report) checkApprovals(op operation, entries []ledgerEntry, bodies []string) {
	for _, e := range entries {
		if e.Approved && e.ApprovalRequestCount > 0 && e.VoterCount < map[string]int{ruleApproval: 1, ruleCharge: 1, ruleQuorum: 2}[op.rule] {
			r.addViolation("%s (%s) was approved by %d users", e.ID, op.rule, e.VoterCount)
		}
		if e.Edit != "" && e.Status == invocation.Succeeded {
			r.outcomeCounts["succeeded, of which edited"]++
		}
	}
	for _, body := range bodies {
		if !slices.ContainsFunc(entries, func(e ledgerEntry) bool { return e.ClaimCount > 0 && !e.NoEffect && e.Edit == body }) {
			r.addViolation("%s reached the provider with the body %q, which was not the one approved", op.name, body)
		}
	}
}

// checkNotifications verifies that the channel received the approval request and its resolution.
func (r *report) checkNotifications(e ledgerEntry, types []string) {
	if e.ApprovalRequestCount > 0 && (len(types) == 0 || types[0] != "approval.requested" || !slices.Contains(types, "approval.resolved")) {
		r.addViolation("%s required approval, but the channel received %v", e.ID, types)
	}
}

// checkResponses verifies that each response that a client received matches an invocation and its result in the ledger.
func (r *report) checkResponses(op operation, entries []ledgerEntry) {
	if !op.hasOutcome() {
		r.addViolation("%s received no terminal response; the last was %+v", op.name, op.lastResponse)
	}
	for _, response := range op.responses {
		if !slices.ContainsFunc(entries, func(e ledgerEntry) bool {
			isSameOutcome := e.Status == response.status || response.status == "" && e.ErrorCode == response.code
			return (!response.isTerminal || isSameOutcome) && (response.invocationID == "" || response.invocationID == e.ID)
		}) {
			r.addViolation("%s received the response %+v, which the ledger does not have", op.name, response)
		}
	}
}
