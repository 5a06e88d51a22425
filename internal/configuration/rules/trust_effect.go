package rules

import (
	"context"
	"encoding/json/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// TrustSelectors are the selectors that promotion sets on a trust rule.
type TrustSelectors struct {
	AgentID      ids.UUID `json:"agentId"`
	GatewayID    ids.UUID `json:"gatewayId"`
	TokenID      ids.UUID `json:"tokenId"`
	UserID       ids.UUID `json:"userId"`
	ProjectID    ids.UUID `json:"projectId"`
	IssueID      ids.UUID `json:"issueId"`
	ConnectionID ids.UUID `json:"connectionId"`
	ToolName     string   `json:"toolName"`
}

// BuildCall returns a call that the selectors match. Its Tool is nil if tools no longer has the tool.
func (s TrustSelectors) BuildCall(tools []*catalog.Tool, argumentsHash string) policy.Call {
	call := policy.Call{ArgumentsHash: argumentsHash, Caller: policy.Caller{
		AgentID: s.AgentID, TokenID: s.TokenID, UserID: s.UserID, ProjectID: s.ProjectID, IssueID: s.IssueID,
	}}
	if s.GatewayID == "" {
		call.Caller.ActorType = policy.ActorAgent
	} else {
		call.Caller.Gateway = &policy.Gateway{ID: s.GatewayID} // the selectors do not determine whether the actor is a user or the system
	}
	if index := slices.IndexFunc(tools, func(t *catalog.Tool) bool {
		return t.ConnectionID == s.ConnectionID && t.Name == s.ToolName && !t.Removed
	}); index >= 0 {
		call.Tool = &tools[index].Tool
	}
	return call
}

// CheckTrust evaluates the stored policies for call, whose Tool must not be nil.
func CheckTrust(ctx context.Context, q db.Querier, companyID ids.UUID, call policy.Call) (policy.TrustCheck, error) {
	policies, err := loadPolicies(ctx, q, companyID)
	if err != nil {
		return policy.TrustCheck{}, err
	}
	return policy.Compile(policy.Rules{CompanyID: companyID, Policies: policies}).CheckTrust(call, time.Now()), nil
}

// ensureTrustEffect returns an error that names the policy that overrides the trust rule ruleID for call, if any. If canMove is true, it first
// moves the rule before the policy overridingID, and before any other that unconditionally requires approval.
func ensureTrustEffect(ctx context.Context, tx pgx.Tx, companyID, ruleID, overridingID ids.UUID, call policy.Call, canMove bool) error {
	for {
		order, err := loadOrder(ctx, tx, companyID)
		if err != nil {
			return err
		}
		index := findPolicyIndex(order, overridingID)
		if canMove && index >= 0 && index < findPolicyIndex(order, ruleID) && order[index].PolicyType == policy.TypeRequireApproval {
			if err := movePolicyBefore(ctx, tx, companyID, ruleID, overridingID); err != nil {
				return err
			}
		}
		check, err := CheckTrust(ctx, tx, companyID, call)
		_, matches := check.Filters[ruleID] // false if the request added selectors that call does not match
		switch overriding := check.OverriddenBy; {
		case err != nil, overriding == nil, !matches:
			return err
		case overriding.Type != policy.TypeRequireApproval:
			return apierror.Unprocessable("The policy %q blocks these calls, and a trust rule cannot override it", overriding.Name)
		case check.HasQuorum:
			return apierror.Unprocessable("The policy %q requires a quorum for these calls, and a trust rule cannot override it", overriding.Name)
		case !canMove, overriding.ID == overridingID:
			return apierror.Unprocessable("The policy %q (priority %d) requires approval before this trust rule is evaluated. Send a lower priority, or omit priority",
				overriding.Name, overriding.Priority)
		default:
			overridingID = overriding.ID
		}
	}
}

// TrustStatus reports whether an enabled trust rule is effective.
type TrustStatus struct {
	ToolChanged    bool   // the tool was removed, or its version differs from the rule's
	OverriddenBy   string // the name of a policy that requires approval or blocks regardless of the rule
	OverlapsOthers bool   // another trust rule allows some of the same calls
}

// GetTrustStatus evaluates the trust rule p against engine and tools.
func GetTrustStatus(engine *policy.Engine, tools []*catalog.Tool, p Policy, trust policy.Trust) (status TrustStatus, err error) {
	var selectors TrustSelectors
	if err := json.Unmarshal(p.Selectors, &selectors); err != nil {
		return status, err
	}
	call := selectors.BuildCall(tools, trust.ArgumentFilters.ExactHash)
	if call.Tool == nil || call.Tool.Changed || call.Tool.VersionHash != trust.CatalogVersionHash {
		return TrustStatus{ToolChanged: true}, nil
	}
	check := engine.CheckTrust(call, time.Now())
	if _, matches := check.Filters[p.ID]; matches && check.OverriddenBy != nil {
		status.OverriddenBy = check.OverriddenBy.Name
	}
	for id, filters := range check.Filters {
		if id != p.ID && (trust.ArgumentFilters.AllowAny || filters.Matches(call.ArgumentsHash)) {
			status.OverlapsOthers = true
		}
	}
	return status, nil
}
