package console

import (
	"encoding/json/v2"

	"toolgate/internal/configuration/rules"
	"toolgate/internal/management/dryrun"
	"toolgate/internal/management/reporting"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/spelling"
	"toolgate/internal/policy"
)

type policyHandler struct {
	rules     *rules.Service
	dryRun    *dryrun.Service
	reporting *reporting.Service
}

func (h policyHandler) listEndpoints() []endpoint {
	const itemPath = "/policies/{policyId}"
	return []endpoint{
		newPage("/policies", h.showPolicies),
		newPage("/policies/new", h.showNewPolicy),
		newActionFunc("/policies/preview", h.reporting.PreviewPolicy, func(rc *requestContext, out reporting.PolicyPreview) error {
			return rc.renderPage("policy-preview", "Recent calls", out)
		}, addNewPolicyConditions),
		newPage(itemPath, h.showPolicy),
		newActionFunc("/policies", h.rules.CreatePolicy, showSavedPolicy, addNewPolicyConditions),
		newPost(itemPath, h.updatePolicy),
		newPost(itemPath+"/move", h.movePolicy),
		newActionFunc(itemPath+"/duplicate", h.rules.DuplicatePolicy, func(rc *requestContext, out rules.SavedPolicy) error {
			return rc.redirect("/policies/"+string(out.ID), "Copied. The copy is disabled")
		}),
		newRedirectAction(itemPath+"/delete", h.rules.DeletePolicy, "/policies", "Policy deleted"),
		newPage("/trust", h.showTrustRules),
		newAction("/trust/{policyId}/revoke", h.rules.RevokeTrustRule, "Trust rule revoked"),
		newPost("/policies/test", h.showDecision),
	}
}

type policyList struct {
	rowPage[rules.Policy]
	FirstID, LastID ids.UUID
	Warnings        map[ids.UUID][]policy.Warning
	ShadowReports   map[ids.UUID]*reporting.ShadowReport
	BudgetUsage     map[ids.UUID]*rules.BudgetUsage
}

func (policyList) GetSettings(p rules.Policy) policySettings {
	return parsePolicySettings(p.PolicyFields)
}

func (h policyHandler) showPolicies(rc *requestContext) error {
	list, err := callService(rc, h.rules.ListPolicies, jsonapi.Paging{})
	if err != nil {
		return err
	}
	page := policyList{rowPage: paginate(rc, list.Policies, func(p rules.Policy) ids.UUID { return p.ID })}
	if page.Warnings, err = h.loadPolicyWarnings(rc); err != nil {
		return err
	}
	if page.BudgetUsage, err = h.loadBudgetUsage(rc, page.Rows...); err != nil {
		return err
	}
	page.ShadowReports = map[ids.UUID]*reporting.ShadowReport{}
	for _, p := range page.Rows {
		if page.ShadowReports[p.ID], err = h.loadShadowReport(rc, p); err != nil {
			return err
		}
	}
	if len(list.Policies) > 0 {
		page.FirstID, page.LastID = list.Policies[0].ID, list.Policies[len(list.Policies)-1].ID
	}
	return rc.renderPage("policies", "Policies", page)
}

// showNewPolicy shows an empty form, or with ?template=KEY, a form with that template's values.
func (h policyHandler) showNewPolicy(rc *requestContext) error {
	list, err := callService(rc, h.rules.ListTemplates, jsonapi.None{})
	if err != nil {
		return err
	}
	form := newPolicyForm()
	if key := rc.GetQueryParam("template"); key != "" {
		index, err := findIndex(list.Templates, "Template", func(t rules.Template) bool { return t.Key == key })
		if err != nil {
			return err
		}
		form = buildPolicyForm(rules.Policy{PolicyFields: list.Templates[index].Policy})
	}
	form.Templates = list.Templates
	return rc.renderPage("policy", "New policy", form)
}

func addNewPolicyConditions(rc *requestContext, form formFields) error {
	return addPolicyConditions(rc, form, nil)
}

// showDecision shows a dry run's trace. It reports an unknown tool as an error, because the denial would look like the effect of a policy.
func (h policyHandler) showDecision(rc *requestContext) error {
	result, err := submitForm(rc, h.dryRun.Evaluate)
	if err != nil {
		return err
	}
	if result.Decision.ReasonCode == policy.ReasonMissingTool {
		return apierror.InvalidField("request.toolName", "is not offered by any connection"+spelling.FormatSuggestion(result.NearestToolName))
	}
	return rc.renderPage("trace", "Decision", result)
}

// findPolicy returns all policies in evaluation order, and the index of the one in the path.
func (h policyHandler) findPolicy(rc *requestContext) ([]rules.Policy, int, error) {
	list, err := callService(rc, h.rules.ListPolicies, jsonapi.Paging{})
	if err != nil {
		return nil, 0, err
	}
	index, err := findIndex(list.Policies, "Policy", func(p rules.Policy) bool { return p.ID == rc.getPathID("policyId").ID })
	return list.Policies, index, err
}

func (h policyHandler) showPolicy(rc *requestContext) error {
	policies, index, err := h.findPolicy(rc)
	if err != nil {
		return err
	}
	warnings, err := h.loadPolicyWarnings(rc)
	if err != nil {
		return err
	}
	form := buildPolicyForm(policies[index])
	form.Warnings = warnings[form.ID]
	if form.ShadowReport, err = h.loadShadowReport(rc, form.Policy); err != nil {
		return err
	}
	budgetUsage, err := h.loadBudgetUsage(rc, form.Policy)
	if err != nil {
		return err
	}
	form.BudgetUsage = budgetUsage[form.ID]
	return rc.renderPage("policy", form.Name, form)
}

func (h policyHandler) updatePolicy(rc *requestContext) error {
	saved, err := submitPatch(rc, h.rules.UpdatePolicy, func(_ *requestContext, form formFields) error {
		policies, index, err := h.findPolicy(rc)
		if err != nil {
			return err
		}
		stored := buildPolicyForm(policies[index])
		if err := addPolicyConditions(rc, form, stored.ArgumentConditions); err != nil {
			return err
		}
		stored.restoreUnchangedFields(form)
		return nil
	})
	if err != nil {
		return err
	}
	return showSavedPolicy(rc, saved)
}

// showSavedPolicy redirects to the list, or if the policy has warnings, to its own page, which shows them until they are resolved.
func showSavedPolicy(rc *requestContext, saved rules.SavedPolicy) error {
	if len(saved.Warnings) == 0 {
		return rc.redirect("/policies", "Policy saved")
	}
	return rc.redirect("/policies/"+string(saved.ID), "Policy saved, with "+formatCount(len(saved.Warnings), "warning"))
}

// loadPolicyWarnings returns the warnings by policy ID. A policy also has the warning of each policy that it makes unreachable.
func (h policyHandler) loadPolicyWarnings(rc *requestContext) (map[ids.UUID][]policy.Warning, error) {
	list, err := callService(rc, h.rules.ListWarnings, jsonapi.None{})
	warnings := map[ids.UUID][]policy.Warning{}
	for _, warning := range list.Warnings {
		warnings[warning.PolicyID] = append(warnings[warning.PolicyID], warning)
		if warning.ShadowedBy != "" {
			warnings[warning.ShadowedBy] = append(warnings[warning.ShadowedBy], warning)
		}
	}
	return warnings, err
}

// movePolicy swaps a policy with the one before it, or with ?to=down, the one after it.
func (h policyHandler) movePolicy(rc *requestContext) error {
	policies, index, err := h.findPolicy(rc)
	if err != nil {
		return err
	}
	swapIndex := max(index-1, 0)
	if rc.GetQueryParam("to") == "down" {
		swapIndex = min(index+1, len(policies)-1)
	}
	policies[index], policies[swapIndex] = policies[swapIndex], policies[index]
	var order rules.ReorderRequest
	for _, p := range policies {
		order.PolicyIDs = append(order.PolicyIDs, p.ID)
	}
	if _, err := callService(rc, h.rules.ReorderPolicies, order); err != nil {
		return err
	}
	return rc.redirect("", "Moved to position "+formatNumber(swapIndex+1))
}

// loadShadowReport returns nil unless p is enabled in shadow mode and the user may read its report.
func (h policyHandler) loadShadowReport(rc *requestContext, p rules.Policy) (*reporting.ShadowReport, error) {
	if !p.Enabled || !p.Shadow || rc.checkPermission(h.reporting.GetShadowReport) != nil {
		return nil, nil
	}
	report, err := callService(rc, h.reporting.GetShadowReport, jsonapi.ByID{ID: p.ID})
	return &report, err
}

type trustRule struct {
	rules.Policy
	policy.TrustConfig
	rules.TrustStatus
}

type trustPage struct {
	Rules []trustRule
	jsonapi.Page
}

func (h policyHandler) showTrustRules(rc *requestContext) error {
	list, err := callService(rc, h.rules.ListTrustRules, rc.getPaging())
	if err != nil {
		return err
	}
	snap, err := rc.loadSnapshot()
	if err != nil {
		return err
	}
	page := trustPage{Page: list.Page}
	for _, stored := range list.TrustRules {
		rule := trustRule{Policy: stored}
		if err := json.Unmarshal(stored.Config, &rule.TrustConfig); err != nil {
			return err
		}
		if rule.TrustStatus, err = rules.GetTrustStatus(snap.Engine, snap.Catalog.Entries, stored, rule.TrustRule); err != nil {
			return err
		}
		page.Rules = append(page.Rules, rule)
	}
	return rc.renderPage("trust", "Trust rules", page)
}
