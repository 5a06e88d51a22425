package invocation

import "cmp"

// UnresolvedOutcomeSQL is true for a row of invocations that completed as outcome_unknown and has no manual resolution.
// A listing or a read needs none, since it has no effect, nor does a client's call, whose user saw its outcome.
// The condition must imply the predicate of the partial index unresolved_invocations.
const UnresolvedOutcomeSQL = `(error_code = 'outcome_unknown' AND manual_resolution = '' AND entry_point <> 'client'
	AND risk_level NOT IN ('read', 'low') AND NOT ` + isListingSQL + `)`

// RequestStatusSQL is the public status of the action request with the alias r, whose invocation has the alias i.
// An approved request follows its invocation. A pending request is expired once its deadline has passed, and cancelled
// once its caller is revoked, even before that transition commits.
const RequestStatusSQL = `CASE
	WHEN r.status = 'pending' AND r.expires_at <= now() THEN 'expired'
	WHEN r.status = 'pending' AND ` + CallerRevokedSQL + ` THEN 'cancelled'
	WHEN r.status <> 'approved' THEN r.status
	WHEN i.status = 'succeeded' THEN 'executed'
	WHEN i.status IN ('executing', 'cancelled') THEN i.status
	WHEN i.ended_at IS NULL THEN 'approved'
	ELSE 'failed' END`

// getRequestStatus returns the value that RequestStatusSQL will have after the transition from previous to next, which must be
// AwaitingApproval or terminal. A notification needs that value before the transition commits.
func getRequestStatus(previous, next Status) string {
	switch {
	case next == AwaitingApproval:
		return "pending"
	case previous == AwaitingApproval, next == Cancelled:
		return awaitingCompletionAudits[next].requestStatus
	case next == Succeeded:
		return "executed"
	default:
		return "failed"
	}
}

// GetDisplayStatus returns status, unless errorCode is outcome_unknown. Then it returns resolution, or errorCode if resolution is empty.
func GetDisplayStatus(status, errorCode, resolution string) string {
	if errorCode == CodeOutcomeUnknown {
		return cmp.Or(resolution, errorCode)
	}
	return status
}
