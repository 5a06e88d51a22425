package rules

import (
	"context"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const (
	defaultPriority      = 100
	defaultTrustPriority = 40
	priorityStep         = 100 // between adjacent policies after a reorder

	evaluationOrder = "priority, position, created_at, id"
)

// orderEntry is a policy or trust rule in the company's order of evaluation.
type orderEntry struct {
	ID         ids.UUID
	PolicyType string
	Priority   int
}

func (e orderEntry) isTrustRule() bool { return e.PolicyType == policy.TypeTrustRule }

func loadOrder(ctx context.Context, q db.Querier, companyID ids.UUID) ([]orderEntry, error) {
	return db.QueryAll[orderEntry](ctx, q, `SELECT id, policy_type, priority FROM policies WHERE company_id = $1 ORDER BY `+evaluationOrder, companyID)
}

// saveOrder stores each entry's Priority, and its index in order as its position. It leaves updated_at unchanged.
func saveOrder(ctx context.Context, tx pgx.Tx, companyID ids.UUID, order []orderEntry) error {
	policyIDs, priorities := make([]ids.UUID, len(order)), make([]int, len(order))
	for i, entry := range order {
		policyIDs[i], priorities[i] = entry.ID, entry.Priority
	}
	_, err := tx.Exec(ctx, `
		UPDATE policies p SET priority = target.priority, position = target.position
		FROM unnest($2::uuid[], $3::integer[]) WITH ORDINALITY AS target (id, priority, position)
		WHERE p.company_id = $1 AND p.id = target.id AND (p.priority, p.position) <> (target.priority, target.position)`,
		companyID, policyIDs, priorities)
	return err
}

func findPolicyIndex(order []orderEntry, id ids.UUID) int {
	return slices.IndexFunc(order, func(entry orderEntry) bool { return entry.ID == id })
}

// movePolicyBefore moves the policy movedID directly before successorID, and gives it that policy's priority.
func movePolicyBefore(ctx context.Context, tx pgx.Tx, companyID, movedID, successorID ids.UUID) error {
	order, err := loadOrder(ctx, tx, companyID)
	if err != nil {
		return err
	}
	oldIndex := findPolicyIndex(order, movedID)
	moved := order[oldIndex]
	order = slices.Delete(order, oldIndex, oldIndex+1)
	newIndex := findPolicyIndex(order, successorID)
	moved.Priority = order[newIndex].Priority
	return saveOrder(ctx, tx, companyID, slices.Insert(order, newIndex, moved))
}

// InsertPolicyBefore stores a policy directly before the policy successorID, within an audit.ChangeConfig. It does
// not validate f, whose settings must come from a stored policy.
func InsertPolicyBefore(ctx context.Context, tx pgx.Tx, actor access.Actor, f PolicyFields, successorID ids.UUID) error {
	created, err := insertPolicy(ctx, tx, actor, f)
	if err != nil {
		return err
	}
	return movePolicyBefore(ctx, tx, actor.CompanyID, created.ID, successorID)
}

// getLastPriority returns the priority at which a new policy is evaluated last. It is at least defaultPriority.
func getLastPriority(ctx context.Context, q db.Querier, companyID ids.UUID) (int, error) {
	return db.QueryValue[int](ctx, q, `
		SELECT greatest(max(priority), $2) FROM policies WHERE company_id = $1 AND policy_type <> 'trust_rule'`, companyID, defaultPriority)
}

// renumberPolicies returns current with its policies in the order of policyIDs, at multiples of priorityStep.
// Each trust rule stays after every require_approval policy that preceded it, so that it waives no more approvals than before.
func renumberPolicies(current []orderEntry, policyIDs []ids.UUID) []orderEntry {
	rank := make(map[ids.UUID]int, len(policyIDs))
	for i, id := range policyIDs {
		rank[id] = i + 1
	}
	groups := make([][]orderEntry, len(policyIDs)+1) // groups[n] is the policy of rank n, followed by trust rules
	lastApprovalRank := 0
	for _, entry := range current {
		switch {
		case !entry.isTrustRule():
			entry.Priority = priorityStep * rank[entry.ID]
			groups[rank[entry.ID]] = []orderEntry{entry}
			if entry.PolicyType == policy.TypeRequireApproval {
				lastApprovalRank = max(lastApprovalRank, rank[entry.ID])
			}
		case lastApprovalRank == 0:
			entry.Priority = min(entry.Priority, priorityStep-1)
			groups[0] = append(groups[0], entry)
		default:
			entry.Priority = priorityStep * lastApprovalRank
			groups[lastApprovalRank] = append(groups[lastApprovalRank], entry)
		}
	}
	return slices.Concat(groups...)
}

// ListApprovalPolicies returns the require_approval policies whose names start with namePrefix, in the order of evaluation.
func ListApprovalPolicies(ctx context.Context, q db.Querier, companyID ids.UUID, namePrefix string) ([]Policy, error) {
	return db.QueryAll[Policy](ctx, q, `
		SELECT `+policyColumns+` FROM policies
		WHERE company_id = $1 AND policy_type = 'require_approval' AND starts_with(name, $2) ORDER BY `+evaluationOrder, companyID, namePrefix)
}

// ReorderRequest lists policy IDs in the order of evaluation. It excludes trust rules.
type ReorderRequest struct {
	PolicyIDs []ids.UUID `json:"policyIds" validate:"min=1,unique,dive,required"`
}

// ReorderPolicies assigns the priorities 100, 200, and so on. It leaves RuleUpdatedAt unchanged, since an
// edited block policy denies every matching call that awaits approval.
func (s *Service) ReorderPolicies(ctx context.Context, actor access.Actor, in ReorderRequest) (PolicyList, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_policy.reordered", func(tx pgx.Tx, entry *audit.Entry) (PolicyList, error) {
		current, err := loadOrder(ctx, tx, actor.CompanyID)
		if err != nil {
			return PolicyList{}, err
		}
		var before []ids.UUID
		for _, p := range current {
			if !p.isTrustRule() {
				before = append(before, p.ID)
			}
		}
		if !slices.Equal(slices.Sorted(slices.Values(before)), slices.Sorted(slices.Values(in.PolicyIDs))) {
			return PolicyList{}, apierror.Unprocessable("Reorder must include every non-trust policy for the company")
		}
		*entry = audit.Entry{ID: actor.CompanyID, Before: ReorderRequest{before}, After: in}
		if err := saveOrder(ctx, tx, actor.CompanyID, renumberPolicies(current, in.PolicyIDs)); err != nil {
			return PolicyList{}, err
		}
		return listPolicies(ctx, tx, actor.CompanyID, false, jsonapi.Paging{})
	})
}

// ReorderEqualPriorities puts in.PolicyIDs, which share a priority, in that order. The index of every other policy is unchanged.
func (s *Service) ReorderEqualPriorities(ctx context.Context, actor access.Actor, in ReorderRequest) error {
	_, err := audit.ChangeConfig(ctx, s.Pool, actor, "tool_policy.reordered", func(tx pgx.Tx, entry *audit.Entry) (zero jsonapi.None, err error) {
		order, err := loadOrder(ctx, tx, actor.CompanyID)
		if err != nil {
			return zero, err
		}
		remaining := in.PolicyIDs
		for i := range order {
			if slices.Contains(in.PolicyIDs, order[i].ID) {
				order[i].ID, remaining = remaining[0], remaining[1:]
			}
		}
		*entry = audit.Entry{ID: actor.CompanyID, After: in}
		return zero, saveOrder(ctx, tx, actor.CompanyID, order)
	})
	return err
}
