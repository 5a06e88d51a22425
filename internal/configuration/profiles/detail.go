package profiles

import (
	"context"
	"fmt"

	"toolgate/internal/access"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/spelling"
	"toolgate/internal/policy"
)

// Detail is a profile with its entries, bindings and computed summary.
type Detail struct {
	Profile
	NewToolsPendingCount int       `json:"newToolsPendingCount"`
	Entries              []Entry   `json:"entries"`
	Bindings             []Binding `json:"bindings"`
	Summary              Summary   `json:"summary"`
	Warnings             []Warning `json:"warnings"`

	pendingTools []*policy.Tool
}

// Warning reports an entry that selects no tool.
type Warning struct {
	Code    string   `json:"code"`
	EntryID ids.UUID `json:"entryId"`
	Message string   `json:"message"`
}

// Summary counts a profile's tools, bindings and agents.
type Summary struct {
	AccessMode              string `json:"accessMode"` // "selected", or "all_except" if the default action is allow
	AllowedToolCount        int    `json:"allowedToolCount"`
	AllowedApplicationCount int    `json:"allowedApplicationCount"`
	ExcludedToolCount       int    `json:"excludedToolCount"`
	TotalToolCount          int    `json:"totalToolCount"`
	AssignmentCount         int    `json:"assignmentCount"`
	AppliesToAgentCount     int    `json:"appliesToAgentCount"` // for calls without an issue, routine or project
	IsCompanyDefault        bool   `json:"isCompanyDefault"`
}

// loadInventory returns the tools of the company's current snapshot.
func (s *Service) loadInventory(ctx context.Context, actor access.Actor) (*policy.Inventory, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, err
	}
	return snap.Catalog.GetInventory(), nil
}

func loadDetail(ctx context.Context, q db.Querier, companyID, id ids.UUID, inventory *policy.Inventory) (Detail, error) {
	profile, err := FindProfile(ctx, q, companyID, id)
	if err != nil {
		return Detail{}, err
	}
	details, err := loadDetails(ctx, q, companyID, []Profile{profile}, inventory)
	if err != nil {
		return Detail{}, err
	}
	return details[0], nil
}

func loadDetails(ctx context.Context, q db.Querier, companyID ids.UUID, profiles []Profile, inventory *policy.Inventory) ([]Detail, error) {
	details, byID, requestedIDs := make([]Detail, len(profiles)), map[ids.UUID]*Detail{}, make([]ids.UUID, len(profiles))
	for i, p := range profiles {
		details[i].Profile, byID[p.ID], requestedIDs[i] = p, &details[i], p.ID
	}

	entries, err := ListEntries(ctx, q, companyID, requestedIDs...)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		byID[e.ProfileID].Entries = append(byID[e.ProfileID].Entries, e)
	}
	bindings, err := ListBindings(ctx, q, companyID, requestedIDs...)
	if err != nil {
		return nil, err
	}
	for _, b := range bindings {
		d := byID[b.ProfileID]
		d.Bindings = append(d.Bindings, b)
		d.Summary.AssignmentCount++
		d.Summary.IsCompanyDefault = d.Summary.IsCompanyDefault || b.TargetType == policy.TargetCompany
	}

	for i := range details {
		details[i].countTools(inventory)
	}
	agentCounts, err := db.QueryAll[struct {
		ID         ids.UUID
		AgentCount int
	}](ctx, q, countAffectedAgentsSQL, companyID, requestedIDs)
	for _, r := range agentCounts {
		byID[r.ID].Summary.AppliesToAgentCount = r.AgentCount
	}
	return details, err
}

// countAffectedAgentsSQL counts the agents to which each profile applies. A non-app profile that is bound to an agent
// overrides company bindings, and app profiles that are bound to the same agent.
const countAffectedAgentsSQL = `
	SELECT p.id, count(DISTINCT a.id) AS agent_count
	FROM profiles p
	JOIN profile_bindings b ON b.company_id = $1 AND b.profile_id = p.id
	JOIN agents a ON a.company_id = $1 AND a.status <> 'terminated' AND (
		b.target_type = 'agent' AND b.target_id = a.id AND p.app_connection_id IS NULL OR
		(b.target_type = 'company' OR b.target_type = 'agent' AND b.target_id = a.id) AND a.id NOT IN (
			SELECT target_id FROM profile_bindings JOIN profiles overriding ON overriding.id = profile_id
			WHERE overriding.company_id = $1 AND target_type = 'agent' AND overriding.app_connection_id IS NULL))
	WHERE p.id = ANY($2) GROUP BY p.id`

func (d *Detail) countTools(inventory *policy.Inventory) {
	for _, e := range d.Entries {
		if e.ToolName != nil && !inventory.HasToolName(*e.ToolName) {
			suggestion := spelling.FormatSuggestion(spelling.FindNearest(*e.ToolName, inventory.ListToolNames()))
			d.Warnings = append(d.Warnings, Warning{"unknown_tool", e.ID, fmt.Sprintf("The profile %q names the tool %q, which no connection offers%s", d.Name, *e.ToolName, suggestion)})
		}
		equivalent := policy.Policy{Type: policy.TypeAllow, Conditions: e.Conditions}
		if e.Effect == "exclude" {
			equivalent.Type = policy.TypeBlock
		}
		for _, warning := range equivalent.CheckBypasses(func(string) bool { return false }) {
			d.Warnings = append(d.Warnings, Warning{warning.Code, e.ID, fmt.Sprintf("An entry of the profile %q %s", d.Name, warning.Message)})
		}
	}
	p := d.ToPolicyProfile(GetEntryFields(d.Entries))
	coverage := p.ComputeCoverage(inventory)
	d.pendingTools, d.NewToolsPendingCount = coverage.Pending, len(coverage.Pending)
	d.Summary.AccessMode = "selected"
	if p.DefaultAllow {
		d.Summary.AccessMode = "all_except"
	}
	d.Summary.AllowedToolCount, d.Summary.AllowedApplicationCount = coverage.Allowed, coverage.Applications
	d.Summary.TotalToolCount, d.Summary.ExcludedToolCount = coverage.Total, coverage.Total-coverage.Allowed
}
