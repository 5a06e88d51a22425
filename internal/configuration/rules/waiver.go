package rules

import (
	"context"
	"encoding/json/v2"
	"fmt"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// FindWaiver returns the trust rule with a policy.Waiver that was created from the action request, even if it is no longer active.
func FindWaiver(ctx context.Context, q db.Querier, companyID, actionRequestID ids.UUID) (policy.Trust, error) {
	row, err := db.QueryOne[struct{ Config policy.TrustConfig }](ctx, q, "Trust rule", `
		SELECT config FROM policies WHERE company_id = $1 AND policy_type = 'trust_rule'
			AND config #> '{trustRule,waiver}' IS NOT NULL AND config #>> '{trustRule,sourceActionRequestId}' = $2`, companyID, string(actionRequestID))
	return row.Config.TrustRule, err
}

// insertWaiver stores a rule that has Trust.Waiver. Its priority has no effect, so no policy is moved.
func (s TrustRuleSpec) insertWaiver(ctx context.Context, tx pgx.Tx, actor access.Actor) (Policy, error) {
	return insertPolicy(ctx, tx, actor, PolicyFields{
		Name: fmt.Sprintf("Trust %.150s temporarily", s.ApprovedCall.Tool.Name), PolicyType: policy.TypeTrustRule, Priority: defaultTrustPriority,
		Enabled: true, Selectors: s.Selectors, Config: jsonapi.MustMarshal(policy.TrustConfig{TrustRule: s.Trust}),
	})
}

// IsRevocableBy reports whether actor is an admin, or created the trust rule p by approving a call for a limited time.
func (p Policy) IsRevocableBy(actor access.Actor) bool {
	var config policy.TrustConfig
	return access.Admin.Check(actor) == nil || p.CreatedByUserID == actor.UserID && json.Unmarshal(p.Config, &config) == nil && config.TrustRule.Waiver != nil
}
