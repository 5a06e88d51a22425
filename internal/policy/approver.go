package policy

import (
	"fmt"
	"slices"

	"toolgate/internal/platform/ids"
)

// Approver is a member whose role can decide action requests.
type Approver struct {
	UserID   ids.UUID
	GroupIDs []ids.UUID
	IsAdmin  bool
	// DecidesSharedCalls is false if the company restricts decisions to admins, and the member is not one.
	DecidesSharedCalls bool
	HasCallerRole      bool // the member decides only where a quorum names them or their group
}

// CanEverCount reports whether the approver's vote counts for q, before or after escalation. It ignores ExcludeRequester.
func (q Quorum) CanEverCount(a Approver) bool {
	return !q.NamesApprovers() && !a.HasCallerRole || slices.Contains(q.ListNamedUserIDs(), a.UserID) ||
		slices.ContainsFunc(q.ListNamedGroupIDs(), func(id ids.UUID) bool { return slices.Contains(a.GroupIDs, id) })
}

// CheckQuorum returns a warning, whose message lacks the subject, if approvers are too few for the policy's quorum.
func (p Policy) CheckQuorum(approvers []Approver) []Warning {
	q := compileRule(&p, newFieldTree()).quorum
	if q == nil || !q.RestrictsApprovers() {
		return nil
	}
	var deciderCount, eligibleCount int
	for _, a := range approvers {
		if a.DecidesSharedCalls && (!a.HasCallerRole || q.CanEverCount(a)) {
			if deciderCount++; q.CanEverCount(a) {
				eligibleCount++
			}
		}
	}
	message := fmt.Sprintf("has a quorum that cannot be met: requiredApprovals is %d, and the number of members who may approve is %d", q.RequiredApprovals, eligibleCount)
	if q.ExcludeRequester && eligibleCount == q.RequiredApprovals && eligibleCount == deciderCount {
		message += ", including the requester, whom the policy excludes"
	} else if eligibleCount >= q.RequiredApprovals {
		return nil
	}
	return []Warning{{Code: "unsatisfiable_quorum", Message: message}}
}
