package apps

import (
	"encoding/json/jsontext"
	"fmt"
	"slices"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const approvalRulePriority = 50

var defaultApprovalConfig = jsontext.Value(`{"onlyIfAllowed":true}`)

// saveApprovalRules saves one rule for each tool in toolIDs and, if byRisk is true, one rule that matches every tool that is not a read.
// A stored rule that is still required retains its ID, position and settings.
func (e *accessEditor) saveApprovalRules(byRisk bool, toolIDs []ids.UUID) error {
	isRequiredByName := map[string]bool{}
	if byRisk {
		rule := newApprovalRule(e.getRiskRuleName(), "connectionId", e.connection.ID)
		rule.Conditions, isRequiredByName[rule.Name] = jsontext.Value(`{"risk":{"isWrite":true}}`), true
		if err := e.enforceApprovalRule(rule, nil); err != nil {
			return err
		}
	}
	riskRule := e.findEnforcedRule(e.getRiskRuleName())
	for _, t := range e.tools {
		rule := newApprovalRule(e.getToolRuleName(t.ID), "catalogEntryId", t.ID)
		switch stored := e.findEnforcedRule(rule.Name); {
		case slices.Contains(toolIDs, t.ID):
			predecessor := riskRule
			if !t.IsWrite {
				predecessor = nil
			}
			if err := e.enforceApprovalRule(rule, predecessor); err != nil {
				return err
			}
			isRequiredByName[rule.Name] = true
		case byRisk && t.IsWrite && stored != nil:
			// The tool still requires approval, so its own rule is retained if it has a custom quorum or expiry.
			isRequiredByName[rule.Name] = jsonapi.HashContent(stored.Config) != jsonapi.HashContent(defaultApprovalConfig)
		}
	}
	for _, stored := range e.approvalRules {
		if !isRequiredByName[stored.Name] {
			e.modified = true
			if err := rules.DeleteApprovalPolicy(e.ctx, e.tx, stored.ID); err != nil {
				return err
			}
		}
	}
	return nil
}

func newApprovalRule(name, selectorKey string, id ids.UUID) rules.PolicyFields {
	return rules.PolicyFields{
		Name: name, PolicyType: policy.TypeRequireApproval, Priority: approvalRulePriority, Enabled: true,
		Selectors: fmt.Appendf(nil, `{%q:%q}`, selectorKey, id), Config: defaultApprovalConfig,
	}
}

// enforceApprovalRule enables the stored rule with rule's name, or creates rule.
// A created rule takes the position and settings of predecessor, if that is not nil.
func (e *accessEditor) enforceApprovalRule(rule rules.PolicyFields, predecessor *rules.Policy) error {
	if e.findEnforcedRule(rule.Name) != nil {
		return nil
	}
	e.modified = true
	if index := slices.IndexFunc(e.approvalRules, func(stored rules.Policy) bool { return stored.Name == rule.Name }); index >= 0 {
		_, err := (&rules.Service{Pool: e.tx}).UpdatePolicy(e.ctx, e.actor, jsonapi.Patch[rules.PolicyFields]{
			ByID:   jsonapi.ByID{ID: e.approvalRules[index].ID},
			Fields: map[string]jsontext.Value{"enabled": jsontext.Value("true"), "shadow": jsontext.Value("false")},
		})
		return err
	}
	if predecessor == nil {
		_, err := rules.AddPolicy(e.ctx, e.tx, e.actor, rule)
		return err
	}
	rule.Description, rule.Config = predecessor.Description, predecessor.Config
	return rules.InsertPolicyBefore(e.ctx, e.tx, e.actor, rule, predecessor.ID)
}
