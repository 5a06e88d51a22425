package approval

import (
	"cmp"
	"context"
	"slices"

	"toolgate/internal/access"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/policy"
)

// markUnsatisfiableQuorums sets QuorumUnsatisfiable in each pending row. It reads the members only if a row has a quorum.
func (s *Service) markUnsatisfiableQuorums(ctx context.Context, actor access.Actor, rows []requestRow) error {
	hasOpenQuorum := func(r requestRow) bool { return r.Status == "pending" && r.ApprovalState.RequiresQuorum() }
	if !slices.ContainsFunc(rows, hasOpenQuorum) {
		return nil
	}
	approvers, err := rules.ListApprovers(ctx, s.Pool, actor.CompanyID)
	if err != nil {
		return err
	}
	for i, r := range rows {
		rows[i].QuorumUnsatisfiable = hasOpenQuorum(r) && slices.ContainsFunc(r.ApprovalState.Quorums, func(q invocation.Quorum) bool { return !r.canMeetQuorum(q, approvers) })
	}
	return nil
}

// canMeetQuorum reports whether enough approvers can still vote for q. The payer's quorum has no policy, and only the payer decides it.
func (r requestRow) canMeetQuorum(q invocation.Quorum, approvers []policy.Approver) bool {
	missingCount := r.ApprovalState.CountMissingVotes(q, r.RequestedByUserID)
	for _, a := range approvers {
		mayDecide := a.IsAdmin || a.UserID == r.IdentityOwnerUserID || r.IdentityOwnerUserID == "" && (a.DecidesSharedCalls || a.UserID == r.PayerUserID)
		isExcluded := q.ExcludeRequester && a.UserID == cmp.Or(r.RequestedByUserID, r.ApprovalState.TokenCreatorID)
		if mayDecide && !isExcluded && (q.CanEverCount(a) || !q.RestrictsApprovers()) && !r.ApprovalState.HasVoted(a.UserID) {
			missingCount--
		}
	}
	return missingCount <= 0 || q.PolicyID == ""
}

// checkDecliner is checkDecider, except that any admin may decline a request that can never be approved.
func (r requestRow) checkDecliner(actor access.Actor) error {
	if r.QuorumUnsatisfiable && actor.IsUser() && actor.IsAdmin() {
		return nil
	}
	return r.checkDecider(actor)
}
