package apps

import (
	"context"
	"encoding/json/jsontext"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/audit"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/configuration/rules"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

const allAgents = "all_agents"

// Defaults describes the values that Finish uses for omitted fields.
type Defaults struct {
	Access             string   `json:"access"`
	AskFirstRiskLevels []string `json:"askFirstRiskLevels"`
}

var defaults = Defaults{Access: allAgents, AskFirstRiskLevels: []string{"write", "destructive"}}

// FinishRequest selects who may use an app's tools, and which tools require approval.
type FinishRequest struct {
	ConnectionID ids.UUID       `json:"-" path:"connectionId"`
	Access       jsontext.Value `json:"access,omitzero"` // "all_agents", the default, or {agentIds, gatewayIds}
	// Enabled defaults to all tools.
	Enabled []ids.UUID `json:"enabledCatalogEntryIds,omitzero"`
	// AskFirst lists the tools that require approval, and also enables them. It defaults to all tools that are not read-only.
	AskFirst []ids.UUID `json:"askFirstCatalogEntryIds,omitzero"`
	// ReviewedVersionHashes accepts new and changed tools. It maps a catalog entry's ID to the versionHash that was reviewed.
	ReviewedVersionHashes map[ids.UUID]string `json:"reviewedVersionHashes,omitzero"`
	// Reviewed lists tools that must be in the accepted state afterwards. Each that is pending review needs a hash in ReviewedVersionHashes.
	Reviewed               []ids.UUID `json:"reviewedCatalogEntryIds,omitzero"`
	PreserveExistingAccess bool       `json:"preserveExistingAccess,omitzero"`
}

// FinishResult is an app's connection, and the profile and policies generated for it.
type FinishResult struct {
	Connection      catalog.Connection `json:"connection"`
	Profile         profiles.Profile   `json:"profile"`
	ProfileEntries  []profiles.Entry   `json:"profileEntries"`
	ProfileBindings []profiles.Binding `json:"profileBindings"`
	Policies        []rules.Policy     `json:"policies"`
}

// Finish saves an app's profile, bindings and approval rules, and writes only the rows that differ.
// It activates a connection that is a draft or has no profile yet; any other connection retains its status.
func (s *Service) Finish(ctx context.Context, actor access.Actor, in FinishRequest) (FinishResult, error) {
	targets, err := parseTargets(actor, in.Access)
	if err != nil {
		return FinishResult{}, err
	}
	return s.editAccess(ctx, actor, in.ConnectionID, in, func(e *accessEditor) error {
		if err := e.checkToolIDs(slices.Concat(in.Enabled, in.AskFirst, in.Reviewed, slices.Collect(maps.Keys(in.ReviewedVersionHashes)))); err != nil {
			return err
		}
		if e.connection.Status == "draft" || e.profile.ID == "" {
			if err := e.activateConnection(); err != nil {
				return err
			}
		}
		if err := e.acceptVersions(in.Reviewed, in.ReviewedVersionHashes); err != nil {
			return err
		}
		if err := e.saveEntries(in.Enabled == nil, slices.Concat(in.Enabled, in.AskFirst)); err != nil {
			return err
		}
		if err := e.saveApprovalRules(in.AskFirst == nil, in.AskFirst); err != nil {
			return err
		}
		return e.saveBindings(targets, func(profiles.Binding) bool { return in.PreserveExistingAccess })
	})
}

// editAccess runs edit in one transaction, and audits request unless edit wrote nothing.
func (s *Service) editAccess(ctx context.Context, actor access.Actor, connectionID ids.UUID, request any, edit func(*accessEditor) error) (FinishResult, error) {
	if err := RequireEnabled(ctx, s.Pool); err != nil {
		return FinishResult{}, err
	}
	return audit.ChangeConfigIfModified(ctx, s.Pool, actor, "tool_connection.app_finished", func(tx pgx.Tx, entry *audit.Entry) (FinishResult, error) {
		e := &accessEditor{ctx: ctx, tx: tx, actor: actor, catalog: s.Catalog.WithTx(tx)}
		if err := e.load(ctx, e.catalog, actor, connectionID); err != nil {
			return FinishResult{}, err
		}
		if err := s.Catalog.Connections.CheckAccessEditable(e.connection); err != nil {
			return FinishResult{}, err
		}
		if err := edit(e); err != nil {
			return FinishResult{}, err
		}
		*entry = audit.Entry{ID: connectionID, ApplicationID: e.connection.ApplicationID, ConnectionID: connectionID, After: request}
		err := e.loadProfileAndRules(ctx, tx)
		if err == nil && !e.modified {
			err = audit.ErrUnchanged
		}
		return FinishResult{e.connection, e.profile, e.entries, e.bindings, e.approvalRules}, err
	})
}

func parseTargets(actor access.Actor, rawValue jsontext.Value) (targets []profiles.Target, err error) {
	if jsonapi.IsNull(rawValue) || string(rawValue) == `"`+allAgents+`"` {
		return buildTargets(actor.CompanyID, true, nil, nil), nil
	}
	var explicitAccess struct {
		AgentIDs   []ids.UUID `json:"agentIds" validate:"required,max=1000,dive,required"`
		GatewayIDs []ids.UUID `json:"gatewayIds" validate:"max=1000,dive,required"`
	}
	if jsonapi.Decode(rawValue, &explicitAccess) != nil {
		return nil, apierror.InvalidField("access", `must be "all_agents" or {"agentIds": [...]}, with optional "gatewayIds"`)
	}
	return buildTargets(actor.CompanyID, false, explicitAccess.AgentIDs, explicitAccess.GatewayIDs), nil
}

func buildTargets(companyID ids.UUID, allAgents bool, agentIDs, gatewayIDs []ids.UUID) (targets []profiles.Target) {
	if allAgents {
		return []profiles.Target{{TargetType: policy.TargetCompany, TargetID: companyID}}
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(agentIDs))) {
		targets = append(targets, profiles.Target{TargetType: policy.TargetAgent, TargetID: id})
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(gatewayIDs))) {
		targets = append(targets, profiles.Target{TargetType: policy.TargetGateway, TargetID: id})
	}
	return targets
}
