package policy

import (
	"cmp"
	"encoding/json/jsontext"
	"slices"
	"time"

	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
)

const (
	maxApprovalSeconds = 365 * 24 * 60 * 60
	maxApprovals       = 20
	maxApprovers       = 100
)

// approvalConfig is the config of a require_approval policy.
type approvalConfig struct {
	onlyIfAllowed bool
	ttl           time.Duration
	quorum        *Quorum // nil if the policy configures neither approvers nor reminders
}

// Quorum is one policy's approver requirements and reminder schedule.
type Quorum struct {
	PolicyID             ids.UUID   `json:"policyId"`
	RequiredApprovals    int        `json:"requiredApprovals"`
	ApproverUserIDs      []ids.UUID `json:"approverUserIds"` // if this and ApproverGroupIDs are empty, any member who may decide can approve
	ApproverGroupIDs     []ids.UUID `json:"approverGroupIds,omitempty"`
	ExcludeRequester     bool       `json:"excludeRequester"`
	RemindEverySeconds   int        `json:"remindEverySeconds,omitzero"`
	EscalateAfterSeconds int        `json:"escalateAfterSeconds,omitzero"`
	EscalationUserIDs    []ids.UUID `json:"escalationUserIds,omitempty"`
	EscalationGroupIDs   []ids.UUID `json:"escalationGroupIds,omitempty"`

	SavedAt time.Time `json:"-"` // the policy's UpdatedAt
}

// RestrictsApprovers reports whether one approval from an arbitrary approver is insufficient.
func (q Quorum) RestrictsApprovers() bool {
	return q.RequiredApprovals > 1 || q.NamesApprovers() || q.ExcludeRequester
}

// NamesApprovers reports whether only the listed users and the members of the listed groups may approve.
func (q Quorum) NamesApprovers() bool { return len(q.ApproverUserIDs)+len(q.ApproverGroupIDs) > 0 }

// ListNamedGroupIDs returns the sorted union of ApproverGroupIDs and EscalationGroupIDs.
func (q Quorum) ListNamedGroupIDs() []ids.UUID {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(q.ApproverGroupIDs, q.EscalationGroupIDs))))
}

// ListNamedUserIDs returns the sorted union of ApproverUserIDs and EscalationUserIDs.
func (q Quorum) ListNamedUserIDs() []ids.UUID {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(q.ApproverUserIDs, q.EscalationUserIDs))))
}

func parseApprovalConfig(p *Policy, raw jsontext.Value) (approvalConfig, error) {
	var config approvalConfig
	var seconds int
	q := Quorum{PolicyID: p.ID, RequiredApprovals: 1, SavedAt: p.UpdatedAt}
	err := forEachKey("config", raw, func(path, key string, value jsontext.Value) (err error) {
		switch key {
		case "onlyIfAllowed":
			config.onlyIfAllowed, err = readBool(path, value)
		case "expiresInSeconds":
			seconds, err = readInt(path, value, 1, maxApprovalSeconds)
		case "requiredApprovals":
			q.RequiredApprovals, err = readInt(path, value, 1, maxApprovals)
		case "approverUserIds":
			q.ApproverUserIDs, err = readApproverIDs(path, value, "user")
		case "approverGroupIds":
			q.ApproverGroupIDs, err = readApproverIDs(path, value, "group")
		case "excludeRequester":
			q.ExcludeRequester, err = readBool(path, value)
		case "remindEverySeconds":
			q.RemindEverySeconds, err = readInt(path, value, 1, maxApprovalSeconds)
		case "escalateAfterSeconds":
			q.EscalateAfterSeconds, err = readInt(path, value, 1, maxApprovalSeconds)
		case "escalationUserIds":
			q.EscalationUserIDs, err = readApproverIDs(path, value, "user")
		case "escalationGroupIds":
			q.EscalationGroupIDs, err = readApproverIDs(path, value, "group")
		default:
			err = newUnknownKeyError(path)
		}
		return err
	})
	config.ttl = time.Duration(seconds) * time.Second
	if q.RestrictsApprovers() || q.RemindEverySeconds > 0 {
		config.quorum = &q
	}
	return config, cmp.Or(err, q.validate(cmp.Or(seconds, int(DefaultApprovalTTL.Seconds()))))
}

// readApproverIDs reads a list of IDs. kind is "user" or "group", for the error message.
func readApproverIDs(path string, raw jsontext.Value, kind string) ([]ids.UUID, error) {
	listedIDs, err := readValue[[]ids.UUID](path, raw, "a list of "+kind+" IDs")
	if err == nil && (len(listedIDs) == 0 || len(listedIDs) > maxApprovers || slices.Contains(listedIDs, "")) {
		err = apierror.InvalidField(path, "must list 1 to 100 "+kind+" IDs")
	}
	return slices.Compact(slices.Sorted(slices.Values(listedIDs))), err
}

func (q Quorum) validate(expiresInSeconds int) error {
	hasEscalation := len(q.EscalationUserIDs)+len(q.EscalationGroupIDs) > 0
	switch {
	case hasEscalation != (q.EscalateAfterSeconds > 0):
		return apierror.InvalidField("config.escalateAfterSeconds", "and config.escalationUserIds or config.escalationGroupIds must be given together")
	case hasEscalation && !q.NamesApprovers():
		return apierror.InvalidField("config.escalationUserIds", "requires config.approverUserIds or config.approverGroupIds: without them, every approver can decide before escalation")
	case q.EscalateAfterSeconds >= expiresInSeconds:
		return apierror.InvalidField("config.escalateAfterSeconds", "must be less than the time in which the request expires")
	case q.RemindEverySeconds >= expiresInSeconds:
		return apierror.InvalidField("config.remindEverySeconds", "must be less than the time in which the request expires")
	}
	return nil
}

// ListApproverIDs returns the users that a valid policy lists as approvers or for escalation.
func (p Policy) ListApproverIDs() []ids.UUID {
	if q := compileRule(&p, newFieldTree()).quorum; q != nil {
		return q.ListNamedUserIDs()
	}
	return nil
}

// ValidateQuorum returns an error if eligibleUserIDs, the listed approvers who may decide, are too few for the policy's quorum.
// It accepts a quorum that names a group, whose members can change.
func (p Policy) ValidateQuorum(eligibleUserIDs []ids.UUID) error {
	r := compileRule(&p, newFieldTree())
	count := len(eligibleUserIDs)
	selectsOnlyApprovers := func(c constraint) bool {
		return c.attribute == userID && c.values != nil && !slices.ContainsFunc(c.values, func(id string) bool { return !slices.Contains(eligibleUserIDs, ids.UUID(id)) })
	}
	if r.quorum.ExcludeRequester && slices.ContainsFunc(r.constraints, selectsOnlyApprovers) {
		count--
	}
	if count < r.quorum.RequiredApprovals && len(r.quorum.ListNamedGroupIDs()) == 0 {
		return apierror.Unprocessable("The quorum cannot be met: the policy requires %d approvals, and %d of its listed approvers may decide", r.quorum.RequiredApprovals, count)
	}
	return nil
}

// applyQuorums adds to v the quorum of every matching policy that precedes the first matching allow policy, so that
// neither a trust rule nor a less strict require_approval policy bypasses a quorum.
func (s *evalContext) applyQuorums(result evalResult, args argumentSource) evalResult {
	for _, r := range s.rules {
		if r.quorum == nil && r.Type != TypeAllow {
			continue
		}
		switch match, failedPredicate := r.matchArguments(args); {
		case match == mismatched, match == indeterminate && r.quorum == nil:
		case match == indeterminate:
			return newBlockedResult(r, failedPredicate)
		case r.quorum == nil:
			return result
		case result.effect == Allow && r.quorum.RestrictsApprovers():
			result = evalResult{effect: RequireApproval, reason: ReasonApprovalPolicy, rule: r, quorums: append(result.quorums, *r.quorum)}
		default:
			result.quorums = append(result.quorums, *r.quorum)
		}
	}
	return result
}
