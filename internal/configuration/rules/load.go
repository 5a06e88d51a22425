// Package rules stores a company's policies, trust rules, rate counters and budget totals, and loads the input of the policy engine.
package rules

import (
	"context"
	"fmt"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

// LoadRules reads a company's rules. It runs several queries, so q should be a repeatable-read transaction.
func LoadRules(ctx context.Context, q db.Querier, companyID ids.UUID) (loaded policy.Rules, err error) {
	loaded.CompanyID = companyID
	if loaded.Profiles, err = loadProfiles(ctx, q, companyID); err != nil {
		return loaded, fmt.Errorf("load profiles: %w", err)
	}
	if loaded.Policies, err = loadPolicies(ctx, q, companyID); err != nil {
		return loaded, fmt.Errorf("load policies: %w", err)
	}
	if loaded.Grants, err = loadGrants(ctx, q, companyID); err != nil {
		return loaded, fmt.Errorf("load grants: %w", err)
	}
	return loaded, nil
}

func loadProfiles(ctx context.Context, q db.Querier, companyID ids.UUID) ([]policy.Profile, error) {
	profiles, err := db.QueryAll[policy.Profile](ctx, q, `
		SELECT id, name, status = 'active' AS active, default_action = 'allow' AS default_allow, app_connection_id, created_at
		FROM profiles WHERE company_id = $1 ORDER BY id`, companyID)
	if err != nil {
		return nil, err
	}
	byID, profileIDs := map[ids.UUID]*policy.Profile{}, make([]ids.UUID, len(profiles))
	for i, p := range profiles {
		byID[p.ID], profileIDs[i] = &profiles[i], p.ID
	}

	entries, err := db.QueryAll[struct {
		ProfileID ids.UUID
		policy.Entry
	}](ctx, q, `
		SELECT profile_id, selector_type, effect = 'exclude' AS exclude, conditions,
			coalesce(application_id::text, connection_id::text, catalog_entry_id::text, tool_name, risk_level) AS value
		FROM profile_entries WHERE company_id = $1 AND profile_id = ANY($2)`, companyID, profileIDs)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		byID[e.ProfileID].Entries = append(byID[e.ProfileID].Entries, e.Entry)
	}

	bindings, err := db.QueryAll[struct {
		ProfileID ids.UUID
		policy.Binding
	}](ctx, q, `
		SELECT profile_id, target_type AS type, target_id AS id, priority, created_at
		FROM profile_bindings WHERE company_id = $1 AND profile_id = ANY($2)`, companyID, profileIDs)
	for _, b := range bindings {
		byID[b.ProfileID].Bindings = append(byID[b.ProfileID].Bindings, b.Binding)
	}
	return profiles, err
}

func loadPolicies(ctx context.Context, q db.Querier, companyID ids.UUID) ([]policy.Policy, error) {
	return db.QueryAll[policy.Policy](ctx, q, `
		SELECT id, name, coalesce(description, '') AS description, policy_type AS type, priority, position, NOT enabled AS disabled, shadow,
			selectors, conditions, config, created_at, rule_updated_at AS updated_at
		FROM policies WHERE company_id = $1`, companyID)
}

// loadGrants returns the tools:use grants of active members. It excludes viewers, who may not call tools.
func loadGrants(ctx context.Context, q db.Querier, companyID ids.UUID) ([]policy.Grant, error) {
	members, err := db.QueryAll[struct {
		PrincipalType string
		PrincipalID   ids.UUID
		Grants        []identity.Grant
	}](ctx, q, `
		SELECT principal_type, principal_id, grants FROM memberships
		WHERE company_id = $1 AND status = 'active' AND membership_role NOT IN ('viewer', 'caller') AND json_array_length(grants) > 0`, companyID)
	var grants []policy.Grant
	for _, m := range members {
		for _, g := range m.Grants {
			if g.PermissionKey == access.UseTools {
				grants = append(grants, policy.Grant{PrincipalType: m.PrincipalType, PrincipalID: m.PrincipalID, Scope: g.Scope})
			}
		}
	}
	return grants, err
}
