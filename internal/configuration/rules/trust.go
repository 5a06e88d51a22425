package rules

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"time"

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
	// ActiveTrustRuleSQL is an SQL condition on policies that selects trust rules that are neither revoked nor expired.
	ActiveTrustRuleSQL = `policy_type = 'trust_rule' AND enabled AND coalesce((config #>> '{trustRule,expiresAt}')::timestamptz > clock_timestamp(), true)`
	// sameTrustScopeSQL selects the trust rules of company $1 with the selectors $2 and the conditions $4, and with the argument filter, tool version and waiver of config $3.
	sameTrustScopeSQL = `company_id = $1 AND policy_type = 'trust_rule' AND selectors::jsonb = $2::jsonb
		AND coalesce(conditions::jsonb, 'null') = coalesce($4::jsonb, 'null')
		AND (config #> '{trustRule,argumentFilters}')::jsonb = $3::jsonb #> '{trustRule,argumentFilters}'
		AND (config #> '{trustRule,waiver}')::jsonb IS NOT DISTINCT FROM $3::jsonb #> '{trustRule,waiver}'
		AND config #>> '{trustRule,catalogVersionHash}' = $3::jsonb #>> '{trustRule,catalogVersionHash}'`
)

// TrustRuleList is a page of trust rules, revoked ones included.
type TrustRuleList struct {
	TrustRules []Policy `json:"trustRules"`
	jsonapi.Page
}

// ListTrustRules returns a page of the company's trust rules. Enabled is false for an expired rule.
func (s *Service) ListTrustRules(ctx context.Context, actor access.Actor, in jsonapi.Paging) (TrustRuleList, error) {
	list, err := listPolicies(ctx, s.Pool, actor.CompanyID, true, in)
	for i := 0; i < len(list.Policies) && err == nil; i++ {
		rule := &list.Policies[i]
		err = rule.editTrust(func(t *policy.Trust) {
			rule.Enabled = rule.Enabled && (t.ExpiresAt == nil || t.ExpiresAt.After(time.Now()))
		})
	}
	return TrustRuleList{TrustRules: list.Policies, Page: list.Page}, err
}

// editTrust applies edit to the trust rule's Config, and copies the current hit count into it.
func (p *Policy) editTrust(edit func(*policy.Trust)) error {
	var config policy.TrustConfig
	if err := json.Unmarshal(p.Config, &config); err != nil {
		return err
	}
	config.TrustRule.HitCount, config.TrustRule.LastHitAt = p.HitCount, p.LastHitAt
	edit(&config.TrustRule)
	p.Config = jsonapi.MustMarshal(config)
	return nil
}

type TrustRuleSpec struct {
	Name        string  // if empty, the existing rule's name, or one derived from the tool
	Description *string // if nil, the existing rule's description
	Priority    *int    // if nil, the rule is moved before the policies that would override it
	Selectors   jsontext.Value
	Conditions  jsontext.Value
	Trust       policy.Trust

	ApprovedCall     policy.Call // a call that the rule must allow; its Tool must not be nil
	ApprovalPolicyID ids.UUID    // the policy that required approval for ApprovedCall, if any
}

// SaveTrustRule stores a trust rule within an audit.ChangeConfig. It returns an error if a policy overrides the rule.
func SaveTrustRule(ctx context.Context, tx pgx.Tx, actor access.Actor, spec TrustRuleSpec) (Policy, error) {
	if spec.Trust.Waiver != nil {
		return spec.insertWaiver(ctx, tx, actor)
	}
	rule, err := spec.upsertRule(ctx, tx, actor)
	if err != nil {
		return rule, err
	}
	if err := ensureTrustEffect(ctx, tx, actor.CompanyID, rule.ID, spec.ApprovalPolicyID, spec.ApprovedCall, spec.Priority == nil); err != nil {
		return rule, err
	}
	return findPolicy(ctx, tx, actor.CompanyID, rule.ID, true)
}

// upsertRule inserts the rule, unless an equivalent rule is active. That rule then gets Trust.ExpiresAt and the other fields that s sets.
func (s TrustRuleSpec) upsertRule(ctx context.Context, tx pgx.Tx, actor access.Actor) (Policy, error) {
	config := jsonapi.MustMarshal(policy.TrustConfig{TrustRule: s.Trust})
	rule, err := db.QueryOne[Policy](ctx, tx, "Trust rule", `
		SELECT `+policyColumns+` FROM policies WHERE `+sameTrustScopeSQL+` AND `+ActiveTrustRuleSQL+`
		ORDER BY `+evaluationOrder+` LIMIT 1`, actor.CompanyID, s.Selectors, config, s.Conditions)
	if apierror.IsNotFound(err) {
		return insertPolicy(ctx, tx, actor, PolicyFields{
			Name: cmp.Or(s.Name, fmt.Sprintf("Trust %.150s", s.ApprovedCall.Tool.Name)), Description: s.Description, PolicyType: policy.TypeTrustRule,
			Priority: *cmp.Or(s.Priority, new(defaultTrustPriority)), Enabled: true, Selectors: s.Selectors, Conditions: s.Conditions, Config: config,
		})
	} else if err != nil {
		return rule, err
	}
	if err := rule.editTrust(func(t *policy.Trust) { t.ExpiresAt = s.Trust.ExpiresAt }); err != nil {
		return rule, err
	}
	_, err = tx.Exec(ctx, `UPDATE policies SET name = $2, description = $3, priority = $4, config = $5, updated_at = clock_timestamp() WHERE id = $1`,
		rule.ID, cmp.Or(s.Name, rule.Name), cmp.Or(s.Description, rule.Description), cmp.Or(s.Priority, &rule.Priority), rule.Config)
	return rule, err
}

type RevokeRequest struct {
	jsonapi.ByID
	Reason *string `json:"reason" validate:"omitnil,max=4000"`
}

// RevokeTrustRule permanently revokes a trust rule and any other with the same caller, tool, arguments and conditions. A repeated call
// preserves the first revocation record, and does not affect a rule created since.
func (s *Service) RevokeTrustRule(ctx context.Context, actor access.Actor, in RevokeRequest) (Policy, error) {
	return audit.ChangeConfig(ctx, s.Pool, actor, "tool_trust_rule.revoked", func(tx pgx.Tx, entry *audit.Entry) (Policy, error) {
		rule, err := findPolicy(ctx, tx, actor.CompanyID, in.ID, true)
		if err == nil && !rule.IsRevocableBy(actor) {
			err = access.Admin.Check(actor)
		}
		if err != nil {
			return rule, err
		}
		revoked, err := db.QueryAll[Policy](ctx, tx, `
			SELECT `+policyColumns+` FROM policies WHERE `+sameTrustScopeSQL+` AND enabled AND $5`,
			actor.CompanyID, rule.Selectors, rule.Config, rule.Conditions, rule.Enabled)
		if err != nil {
			return rule, err
		}
		details := struct {
			Reason       *string    `json:"reason"`
			DuplicateIDs []ids.UUID `json:"duplicateIds,omitempty"`
		}{Reason: in.Reason}
		for _, p := range revoked {
			if err := p.revoke(ctx, tx, actor, in.Reason); err != nil {
				return rule, err
			}
			if p.ID != rule.ID {
				details.DuplicateIDs = append(details.DuplicateIDs, p.ID)
			}
		}
		*entry = audit.Entry{ID: rule.ID, After: details}
		return findPolicy(ctx, tx, actor.CompanyID, rule.ID, true)
	})
}

func (p *Policy) revoke(ctx context.Context, tx pgx.Tx, actor access.Actor, reason *string) error {
	if err := p.editTrust(func(t *policy.Trust) {
		t.RevokedAt, t.RevocationReason, t.RevokedByUserID = new(time.Now()), reason, actor.UserID
	}); err != nil {
		return err
	}
	_, err := tx.Exec(ctx, `UPDATE policies SET enabled = false, config = $2, updated_at = clock_timestamp() WHERE id = $1`, p.ID, p.Config)
	return err
}
