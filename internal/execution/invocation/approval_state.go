package invocation

import (
	"cmp"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/execution/dataflow"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/redact"
	"toolgate/internal/policy"
)

// maxReminders bounds the notifications and workflow history events of one request.
const maxReminders = 50

// ApprovalState holds the required quorums and the votes of an action request.
// Each quorum is copied from its policy when approval is requested or the arguments are edited.
type ApprovalState struct {
	Quorums  []Quorum    `json:"quorums"`
	Votes    []Vote      `json:"votes"` // for the current arguments
	LastEdit *EditRecord `json:"correction,omitzero"`
	EditKey  string      `json:"editKey,omitzero"` // identifies a duplicate of the last edit request

	// ExceededBudgets are the budgets that the call exceeded when approval was requested, or at the last edit.
	ExceededBudgets []policy.BudgetState `json:"exceededBudgets,omitempty"`

	// TokenCreatorID is the user who created the caller's token. That user is the requester if the call has no UserID.
	TokenCreatorID ids.UUID `json:"tokenCreatorId,omitzero"`

	DataFlow *dataflow.Evidence `json:"dataFlow,omitzero"`

	ReminderCount       int `json:"reminders,omitzero"`
	LastReminderSeconds int `json:"nudgedSeconds,omitzero"` // the request's age at the last reminder or escalation
}

// Quorum is the approval requirement of one policy. The payer of a charge is a Quorum with no PolicyID.
type Quorum struct {
	policy.Quorum
	Escalated bool `json:"escalated"`
}

// Vote is one user's approval.
type Vote struct {
	UserID ids.UUID  `json:"userId"`
	At     time.Time `json:"at"`
	// GroupIDs are the groups that a quorum names, and that the user belonged to at the time of the vote.
	GroupIDs []ids.UUID `json:"groupIds,omitempty"`
	// HasCallerRole is set if the user had access.CallerRole. The vote then does not count for a quorum that restricts approvers without naming any.
	HasCallerRole bool `json:"hasCallerRole,omitzero"`
}

// EditRecord describes the last edit of a call's arguments. Changes are relative to the original arguments.
type EditRecord struct {
	UserID  ids.UUID        `json:"userId"`
	At      time.Time       `json:"at"`
	Changes []redact.Change `json:"changes"` // empty in the stored state; sealed with the edited summary
}

func (q Quorum) listApprovers() []ids.UUID {
	if q.Escalated {
		return q.ListNamedUserIDs()
	}
	return q.ApproverUserIDs
}

func (q Quorum) listApproverGroups() []ids.UUID {
	if q.Escalated {
		return q.ListNamedGroupIDs()
	}
	return q.ApproverGroupIDs
}

// isEligible reports whether a vote of userID, who is a member of groupIDs, counts for q.
func (s ApprovalState) isEligible(q Quorum, userID, requesterID ids.UUID, groupIDs ...ids.UUID) bool {
	if q.ExcludeRequester && userID == cmp.Or(requesterID, s.TokenCreatorID) {
		return false
	}
	return !q.NamesApprovers() || slices.Contains(q.listApprovers(), userID) ||
		slices.ContainsFunc(q.listApproverGroups(), func(id ids.UUID) bool { return slices.Contains(groupIDs, id) })
}

// newVote returns the actor's vote at the current time.
func (s ApprovalState) newVote(actor access.Actor) Vote {
	vote := Vote{UserID: actor.UserID, At: time.Now(), HasCallerRole: actor.HasCallerRole()}
	for _, id := range actor.GroupIDs {
		if slices.ContainsFunc(s.Quorums, func(q Quorum) bool { return slices.Contains(q.ListNamedGroupIDs(), id) }) {
			vote.GroupIDs = append(vote.GroupIDs, id)
		}
	}
	return vote
}

// RequiresQuorum reports whether one approval by an arbitrary approver is insufficient.
func (s ApprovalState) RequiresQuorum() bool {
	return slices.ContainsFunc(s.Quorums, Quorum.RestrictsApprovers)
}

// CanVote reports whether userID, who is a member of groupIDs, may decide a call that was made on behalf of requesterID.
func (s ApprovalState) CanVote(userID, requesterID ids.UUID, groupIDs ...ids.UUID) bool {
	return !s.RequiresQuorum() || slices.ContainsFunc(s.Quorums, func(q Quorum) bool {
		return q.RestrictsApprovers() && s.isEligible(q, userID, requesterID, groupIDs...)
	})
}

// NamesApprover reports whether a quorum names userID or one of groupIDs, and accepts that user's vote.
func (s ApprovalState) NamesApprover(userID, requesterID ids.UUID, groupIDs ...ids.UUID) bool {
	return slices.ContainsFunc(s.Quorums, func(q Quorum) bool { return q.NamesApprovers() && s.isEligible(q, userID, requesterID, groupIDs...) })
}

// HasVoted reports whether userID has approved the current arguments.
func (s ApprovalState) HasVoted(userID ids.UUID) bool {
	return slices.ContainsFunc(s.Votes, func(v Vote) bool { return v.UserID == userID })
}

// CountMissingVotes returns the number of further votes that q requires.
func (s ApprovalState) CountMissingVotes(q Quorum, requesterID ids.UUID) int {
	missingCount := q.RequiredApprovals
	for _, vote := range s.Votes {
		isRoleAccepted := !vote.HasCallerRole || q.NamesApprovers() || !q.RestrictsApprovers()
		if isRoleAccepted && s.isEligible(q, vote.UserID, requesterID, vote.GroupIDs...) {
			missingCount--
		}
	}
	return max(missingCount, 0)
}

// CountApprovalsNeeded returns the minimum number of further votes. A vote counts in every quorum for which its user is eligible.
func (s ApprovalState) CountApprovalsNeeded(requesterID ids.UUID) int {
	needed := max(1-len(s.Votes), 0)
	for _, q := range s.Quorums {
		needed = max(needed, s.CountMissingVotes(q, requesterID))
	}
	return needed
}

// ListAwaitedApprovers returns the named approvers who have not voted and are eligible for an unmet quorum.
func (s ApprovalState) ListAwaitedApprovers(requesterID ids.UUID) (awaited []ids.UUID) {
	for _, q := range s.Quorums {
		for _, userID := range q.listApprovers() {
			if s.CountMissingVotes(q, requesterID) > 0 && s.isEligible(q, userID, requesterID) && !s.HasVoted(userID) && !slices.Contains(awaited, userID) {
				awaited = append(awaited, userID)
			}
		}
	}
	return awaited
}

// ListAwaitedGroups returns the groups whose members are eligible for an unmet quorum.
func (s ApprovalState) ListAwaitedGroups(requesterID ids.UUID) (awaited []ids.UUID) {
	for _, q := range s.Quorums {
		if s.CountMissingVotes(q, requesterID) > 0 {
			awaited = append(awaited, q.listApproverGroups()...)
		}
	}
	slices.Sort(awaited)
	return slices.Compact(awaited)
}

func (s ApprovalState) hasPolicyQuorum(policyID ids.UUID) bool {
	return slices.ContainsFunc(s.Quorums, func(q Quorum) bool { return q.PolicyID == policyID })
}

// addQuorums returns a copy that also has those quorums whose PolicyID is new.
func (s ApprovalState) addQuorums(quorums []policy.Quorum) ApprovalState {
	for _, q := range quorums {
		if !s.hasPolicyQuorum(q.PolicyID) {
			s.Quorums = append(slices.Clip(s.Quorums), Quorum{Quorum: q})
		}
	}
	return s
}

// getNextReminderOffset returns the request's age at which the next reminder or escalation is due, or 0 if there is none.
func (s ApprovalState) getNextReminderOffset(requesterID ids.UUID) time.Duration {
	var offsets []int
	for _, q := range s.Quorums {
		if interval := q.RemindEverySeconds; interval > 0 && s.ReminderCount < maxReminders {
			offsets = append(offsets, (s.LastReminderSeconds/interval+1)*interval)
		}
		if s.canEscalate(q, requesterID) {
			offsets = append(offsets, q.EscalateAfterSeconds)
		}
	}
	if len(offsets) == 0 {
		return 0
	}
	return time.Duration(slices.Min(offsets)) * time.Second
}

func (s ApprovalState) canEscalate(q Quorum, requesterID ids.UUID) bool {
	return q.EscalateAfterSeconds > 0 && !q.Escalated && s.CountMissingVotes(q, requesterID) > 0
}

// applyReminder returns the state after every reminder and escalation that is due at waitDuration. Missed reminders are merged into one.
func (s ApprovalState) applyReminder(waitDuration time.Duration, requesterID ids.UUID) (_ ApprovalState, escalated bool) {
	s.LastReminderSeconds, s.Quorums = int(waitDuration.Seconds()), slices.Clone(s.Quorums)
	for i, q := range s.Quorums {
		if s.canEscalate(q, requesterID) && q.EscalateAfterSeconds <= s.LastReminderSeconds {
			s.Quorums[i].Escalated, escalated = true, true
		}
	}
	if !escalated {
		s.ReminderCount++
	}
	return s, escalated
}
