package apps

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/profiles"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// The values of AccessChoices.Tools.
const (
	ToolAllow    = "allow"
	ToolAskFirst = "ask_first"
	ToolOff      = "off"
)

// AccessChoices are the controls of an app's Access page.
type AccessChoices struct {
	AllAgents  bool       `json:"allAgents"`
	AgentIDs   []ids.UUID `json:"agentIds" validate:"max=1000,dive,required"`   // ignored if AllAgents is true
	GatewayIDs []ids.UUID `json:"gatewayIds" validate:"max=1000,dive,required"` // ignored if AllAgents is true
	// PerTool is false for the default: reads are allowed, and every other tool requires approval. Tools is then ignored.
	PerTool bool                `json:"perTool"`
	Tools   map[ids.UUID]string `json:"tools" validate:"dive,oneof=allow ask_first off"` // a missing tool is ToolOff
}

// AccessView is an app's access as it is stored, or the defaults if the app is not finished.
type AccessView struct {
	AccessChoices
	Profile       profiles.Profile   // zero if the app is not finished
	Catalog       []catalog.Entry    // the upstream's current tools
	OtherBindings []profiles.Binding // those that AccessChoices does not control
	Version       string             // for AccessUpdate.IfVersion
}

// GetAccess returns the data of the Access page. The caller must check that actor may list profiles.
func (s *Service) GetAccess(ctx context.Context, actor access.Actor, connectionID ids.UUID) (view AccessView, err error) {
	var state accessState
	err = db.RunInReadTx(ctx, s.Pool, func(tx pgx.Tx) error { return state.load(ctx, s.Catalog.WithTx(tx), actor, connectionID) })
	view = AccessView{AccessChoices: state.getChoices(), Profile: state.profile}
	view.Version = jsonapi.HashContent(view.AccessChoices)
	view.Catalog = slices.DeleteFunc(state.tools, func(t catalog.Entry) bool { return t.RemovedAt != nil })
	view.OtherBindings = slices.DeleteFunc(state.bindings, func(b profiles.Binding) bool { return !view.isOtherBinding(b) })
	return view, err
}

// isOtherBinding reports whether saving c retains b, regardless of c.AgentIDs and c.GatewayIDs.
func (c AccessChoices) isOtherBinding(b profiles.Binding) bool {
	if b.TargetType == policy.TargetGateway {
		return c.AllAgents
	}
	return b.TargetType != policy.TargetCompany && b.TargetType != policy.TargetAgent
}

// getChoices omits ToolOff from Tools, so that a new tool does not make an open form stale.
func (a *accessState) getChoices() AccessChoices {
	isFinished := a.profile.ID != ""
	choices := AccessChoices{AllAgents: !isFinished, Tools: map[ids.UUID]string{}}
	for _, binding := range a.bindings {
		switch binding.TargetType {
		case policy.TargetCompany:
			choices.AllAgents = true
		case policy.TargetAgent:
			choices.AgentIDs = append(choices.AgentIDs, binding.TargetID)
		case policy.TargetGateway:
			choices.GatewayIDs = append(choices.GatewayIDs, binding.TargetID)
		}
	}
	slices.Sort(choices.AgentIDs)
	slices.Sort(choices.GatewayIDs)

	profile, entries, writesNeedApproval := a.profile, profiles.GetEntryFields(a.entries), a.findEnforcedRule(a.getRiskRuleName()) != nil
	if !isFinished {
		profile.CreatedAt = time.Now()
		entries, writesNeedApproval = []profiles.EntryFields{newConnectionEntry(a.connection.ID)}, true
	}
	choices.PerTool = !writesNeedApproval || !slices.ContainsFunc(entries, newConnectionEntry(a.connection.ID).Equal)
	permits := newPermitFilter(profile, entries)
	for _, t := range a.tools {
		switch {
		case t.RemovedAt != nil:
		case !permits(t):
			choices.PerTool = choices.PerTool || t.PendingReviewSince == nil
		case t.IsWrite && writesNeedApproval, isUnreviewed(t):
			choices.Tools[t.ID] = ToolAskFirst
		case a.findEnforcedRule(a.getToolRuleName(t.ID)) != nil:
			choices.Tools[t.ID], choices.PerTool = ToolAskFirst, true
		default:
			choices.Tools[t.ID] = ToolAllow
		}
	}
	return choices
}

// AccessUpdate is a submitted Access page.
type AccessUpdate struct {
	ConnectionID ids.UUID `json:"-" path:"connectionId"`
	AccessChoices
	// VersionHashes has the versionHash of each unreviewed tool whose definition the page showed.
	VersionHashes map[ids.UUID]string `json:"versionHashes"`
	IfVersion     string              `json:"ifVersion"`
}

// UpdateAccess saves the choices that differ from the stored ones, and activates a draft connection.
// Enabling an unreviewed tool accepts its version. The caller must check that actor may call Finish.
func (s *Service) UpdateAccess(ctx context.Context, actor access.Actor, in AccessUpdate) (FinishResult, error) {
	maps.DeleteFunc(in.Tools, func(_ ids.UUID, choice string) bool { return choice == ToolOff })
	return s.editAccess(ctx, actor, in.ConnectionID, in.AccessChoices, func(e *accessEditor) error {
		current, isFinished := e.getChoices(), e.profile.ID != ""
		if err := jsonapi.CheckVersion(in.IfVersion, current); err != nil {
			return err
		}
		if e.connection.Status == "draft" {
			if err := e.activateConnection(); err != nil {
				return err
			}
		}
		if !isFinished || in.PerTool != current.PerTool || in.PerTool && !maps.Equal(in.Tools, current.Tools) {
			if err := e.saveToolChoices(in, current); err != nil {
				return err
			}
		}
		if isFinished && in.AllAgents && current.AllAgents {
			return nil // the page does not show agent bindings in this mode, so they are retained
		}
		return e.saveBindings(buildTargets(actor.CompanyID, in.AllAgents, in.AgentIDs, in.GatewayIDs), in.isOtherBinding)
	})
}

func (e *accessEditor) saveToolChoices(in AccessUpdate, current AccessChoices) error {
	if !in.PerTool {
		if err := e.saveEntries(true, nil); err != nil {
			return err
		}
		return e.saveApprovalRules(true, nil)
	}
	enabled := slices.Collect(maps.Keys(in.Tools))
	if err := e.checkToolIDs(enabled); err != nil {
		return err
	}
	accepted := map[ids.UUID]string{}
	for _, t := range e.tools {
		if hash, choice := in.VersionHashes[t.ID], in.Tools[t.ID]; hash != "" && isUnreviewed(t) && choice != "" && choice != current.Tools[t.ID] {
			accepted[t.ID] = hash
		}
	}
	if err := e.acceptVersions(nil, accepted); err != nil {
		return err
	}
	byRisk, approvalToolIDs := e.planApprovalRules(in.Tools)
	if err := e.saveEntries(false, enabled); err != nil {
		return err
	}
	return e.saveApprovalRules(byRisk, approvalToolIDs)
}

// planApprovalRules returns the arguments of saveApprovalRules for per-tool choices. Only ToolAllow removes a tool's rule:
// another profile may permit a tool that is off in the app's profile, and it must still require approval there.
func (a *accessState) planApprovalRules(choices map[ids.UUID]string) (byRisk bool, toolIDs []ids.UUID) {
	writesNeedApproval := a.profile.ID == "" || a.findEnforcedRule(a.getRiskRuleName()) != nil
	byRisk = writesNeedApproval && !slices.ContainsFunc(a.tools, func(t catalog.Entry) bool { return t.IsWrite && choices[t.ID] == ToolAllow })
	for _, t := range a.tools {
		switch {
		case choices[t.ID] == ToolAllow:
		case a.findEnforcedRule(a.getToolRuleName(t.ID)) != nil:
			toolIDs = append(toolIDs, t.ID)
		case t.IsWrite && byRisk:
		case choices[t.ID] == ToolAskFirst, t.IsWrite && writesNeedApproval:
			toolIDs = append(toolIDs, t.ID)
		}
	}
	return byRisk, toolIDs
}
