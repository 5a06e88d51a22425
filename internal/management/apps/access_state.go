package apps

import (
	"context"
	"slices"
	"strings"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// accessState is the stored objects that determine access to an app.
type accessState struct {
	connection    catalog.Connection
	tools         []catalog.Entry // including removed tools
	bareNames     map[ids.UUID]string
	profile       profiles.Profile // zero until the app is finished
	entries       []profiles.Entry
	bindings      []profiles.Binding
	approvalRules []rules.Policy // the generated rules, in the order of evaluation
}

func (a *accessState) load(ctx context.Context, services catalog.Services, actor access.Actor, connectionID ids.UUID) (err error) {
	if a.connection, err = catalog.FindConnection(ctx, services.Config.Pool, actor.CompanyID, connectionID); err != nil {
		return err
	}
	list, err := services.Entries.List(ctx, actor, catalog.ConnectionPageRequest{ByID: jsonapi.ByID{ID: connectionID}})
	if err != nil {
		return err
	}
	a.tools = list.Catalog
	a.bareNames, err = db.QueryValue[map[ids.UUID]string](ctx, services.Config.Pool,
		`SELECT coalesce(json_object_agg(id, bare_name), '{}') FROM catalog_entries WHERE connection_id = $1`, connectionID)
	if err != nil {
		return err
	}
	return a.loadProfileAndRules(ctx, services.Config.Pool)
}

// loadProfileAndRules reads the app's profile, its entries and bindings, and the generated rules.
func (a *accessState) loadProfileAndRules(ctx context.Context, q db.Querier) (err error) {
	c := a.connection
	if a.approvalRules, err = rules.ListApprovalPolicies(ctx, q, c.CompanyID, getRulePrefix(c)); err != nil {
		return err
	}
	// The prefix of the key "notes" also matches the rules of a connection with the key "notes.v2".
	a.approvalRules = slices.DeleteFunc(a.approvalRules, func(rule rules.Policy) bool {
		return strings.Contains(strings.TrimPrefix(rule.Name, getRulePrefix(c)), ".")
	})
	if a.profile, err = profiles.FindAppProfile(ctx, q, c.CompanyID, c.ID); apierror.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	if a.entries, err = profiles.ListEntries(ctx, q, c.CompanyID, a.profile.ID); err != nil {
		return err
	}
	a.bindings, err = profiles.ListBindings(ctx, q, c.CompanyID, a.profile.ID)
	return err
}

// getRulePrefix returns the name prefix of the generated rules. A renamed rule becomes an ordinary policy.
func getRulePrefix(c catalog.Connection) string { return "Ask first: " + c.Key + "." }

// getRiskRuleName returns the name of the generated rule for every tool that is not a read.
func (a *accessState) getRiskRuleName() string { return getRulePrefix(a.connection) + "* (changes)" }

func (a *accessState) getToolRuleName(entryID ids.UUID) string {
	return getRulePrefix(a.connection) + a.bareNames[entryID]
}

// findEnforcedRule returns the generated rule with this name, or nil if there is none or it is disabled or in shadow mode.
func (a *accessState) findEnforcedRule(name string) *rules.Policy {
	index := slices.IndexFunc(a.approvalRules, func(rule rules.Policy) bool { return rule.Name == name && rule.Enabled && !rule.Shadow })
	if index < 0 {
		return nil
	}
	return &a.approvalRules[index]
}

// newPermitFilter returns a function that reports whether profile, with entries, permits some call of a tool.
func newPermitFilter(profile profiles.Profile, entries []profiles.EntryFields) func(catalog.Entry) bool {
	permits := profile.ToPolicyProfile(entries).NewToolFilter()
	return func(t catalog.Entry) bool {
		tool := policy.Tool{
			EntryID: t.ID, ConnectionID: t.ConnectionID, ApplicationID: t.ApplicationID,
			Name: t.Name, GatewayName: t.GatewayName, Scope: t.Scope, Risk: t.RiskLevel, Reviewed: t.ReviewedAt != nil,
		}
		if t.PendingReviewSince != nil {
			tool.PendingReviewSince = *t.PendingReviewSince
		}
		return permits(&tool)
	}
}

// isUnreviewed reports whether t was added after the baseline and has not been reviewed.
func isUnreviewed(t catalog.Entry) bool { return t.PendingReviewSince != nil && t.ReviewedAt == nil }
