package rules

import (
	"context"
	"fmt"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// WarningList contains the warnings of all of a company's policies.
type WarningList struct {
	Warnings []policy.Warning `json:"warnings"`
}

// ListWarnings checks each stored policy against the current tools, members and other policies.
func (s *Service) ListWarnings(ctx context.Context, actor access.Actor, _ jsonapi.None) (WarningList, error) {
	tools, err := s.LoadTools(ctx, actor)
	if err != nil {
		return WarningList{}, err
	}
	policies, err := loadPolicies(ctx, s.Pool, actor.CompanyID)
	if err != nil {
		return WarningList{}, err
	}
	warnings, err := checkPolicies(ctx, s.Pool, actor.CompanyID, tools, policies...)
	return WarningList{append(policy.FindAllUnreachable(policies), warnings...)}, err
}

// CheckDraft returns the warnings of an unsaved policy, except those that depend on its position among the other policies.
func (s *Service) CheckDraft(ctx context.Context, actor access.Actor, draft policy.Policy) ([]policy.Warning, error) {
	tools, err := s.LoadTools(ctx, actor)
	if err != nil {
		return nil, err
	}
	return checkPolicies(ctx, s.Pool, actor.CompanyID, tools, draft)
}

// checkPolicies returns warnings, not errors, because a policy may be created before its tools and approvers.
func checkPolicies(ctx context.Context, q db.Querier, companyID ids.UUID, tools []*catalog.Tool, policies ...policy.Policy) (warnings []policy.Warning, _ error) {
	approvers, err := ListApprovers(ctx, q, companyID)
	if err != nil {
		return nil, err
	}
	checker := newCatalogChecker(tools)
	for _, p := range policies {
		if p.Type == policy.TypeTrustRule {
			continue
		}
		usage, config := p.ParseUsage(), parseConfigFields(p.Config)
		usage.Fields = append(usage.Fields, config.listAmountFields()...)
		found := checker.checkToolNames(usage)
		found = append(found, checker.checkFields(usage)...)
		found = append(found, checker.checkResultPaths(usage, config.Paths)...)
		found = append(found, p.CheckBypasses(func(name string) bool { return checker.findField(usage, name).Types != nil })...)
		found = append(found, p.CheckQuorum(approvers)...)
		for _, warning := range found {
			warning.PolicyID, warning.Message = p.ID, formatSubject(p.Name)+" "+warning.Message
			warnings = append(warnings, warning)
		}
	}
	return warnings, nil
}

func formatSubject(policyName string) string {
	if policyName == "" {
		return "The policy"
	}
	return fmt.Sprintf("The policy %q", policyName)
}
