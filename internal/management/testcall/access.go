// Package testcall reports an agent's effective access to a connection, and lets a user make a real call with that access.
package testcall

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/execution/approval"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// Service implements the test routes of a connection.
type Service struct {
	Pool        *pgxpool.Pool
	Snapshots   *snapshot.Cache
	Invocations *invocation.Submitter
	Approvals   *approval.Service
}

// The values of the decision field in these routes' responses.
const (
	decisionAllowed  = "allowed"
	decisionAskFirst = "ask_first"
	decisionOff      = "off"
)

// selectTestableAgentsSQL selects the agents that a user can test as: all for an admin, and otherwise those that have a run
// with the user as responsible user. $1 is the company ID, $2 the user ID, and $3 whether the user is an admin.
var selectTestableAgentsSQL = `
	SELECT ` + identity.AgentColumns + ` FROM agents WHERE company_id = $1 AND status NOT IN ('terminated', 'pending_approval')
		AND ($3 OR id IN (SELECT agent_id FROM runs WHERE company_id = $1 AND responsible_user_id = $2))`

func (s *Service) requireTestable(ctx context.Context, actor access.Actor, agentID ids.UUID) error {
	if _, err := identity.FindAgent(ctx, s.Pool, actor.CompanyID, agentID); err != nil {
		return err
	}
	isTestable, err := db.QueryValue[bool](ctx, s.Pool, `SELECT EXISTS (`+selectTestableAgentsSQL+` AND id = $4)`, actor.CompanyID, actor.UserID, actor.HasPermission(access.ToolsAdmin), agentID)
	if err == nil && !isTestable {
		return apierror.New(apierror.KindForbidden, "agent_not_assignable", "The agent must be active and, unless you are an admin, must have a run for which you are the responsible user")
	}
	return err
}

func (s *Service) loadConnection(ctx context.Context, actor access.Actor, id ids.UUID) (*snapshot.Snapshot, *catalog.CompiledConnection, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, nil, err
	}
	if connection := snap.Catalog.FindConnection(id); connection != nil {
		return snap, connection, nil
	}
	return nil, nil, apierror.NotFound("Connection")
}

// Counts is the number of a connection's tools per decision, for one agent.
type Counts struct {
	ConnectionID  ids.UUID `json:"connectionId"`
	ToolCount     int      `json:"toolCount"`
	AllowedCount  int      `json:"allowedCount"`
	AskFirstCount int      `json:"askFirstCount"`
	OffCount      int      `json:"offCount"`
}

// classifyTools returns the counts, and the decision for each tool that is visible to caller.
func classifyTools(snap *snapshot.Snapshot, connection *catalog.CompiledConnection, caller policy.Caller) (Counts, map[*catalog.Tool]string) {
	counts, decisions := Counts{ConnectionID: connection.ID}, map[*catalog.Tool]string{}
	for _, t := range discovery.FilterVisible(connection.Tools, snap, caller, time.Now()) {
		if t.MayRequireApproval {
			counts.AskFirstCount++
			decisions[t.Tool] = decisionAskFirst
		} else {
			counts.AllowedCount++
			decisions[t.Tool] = decisionAllowed
		}
	}
	for _, t := range connection.Tools {
		if !t.Removed {
			counts.ToolCount++
		}
	}
	counts.OffCount = counts.ToolCount - len(decisions)
	return counts, decisions
}

func newAgentCaller(agentID ids.UUID) policy.Caller {
	return policy.Caller{ActorType: policy.ActorAgent, AgentID: agentID}
}

// Agent is an agent with its access to one connection.
type Agent struct {
	identity.Agent
	EffectiveAccess Counts `json:"effectiveAccess" db:"-"`
}

type AgentList struct {
	Agents []Agent `json:"agents"`
	jsonapi.Page
}

// ListAgents returns a page of the agents that actor can test as.
func (s *Service) ListAgents(ctx context.Context, actor access.Actor, in catalog.ConnectionPageRequest) (list AgentList, err error) {
	snap, connection, err := s.loadConnection(ctx, actor, in.ID)
	if err != nil {
		return list, err
	}
	page := in.WithDefaultLimit()
	agents, err := db.QueryAll[Agent](ctx, s.Pool, selectTestableAgentsSQL+` AND id > $4 ORDER BY id LIMIT $5`,
		actor.CompanyID, actor.UserID, actor.HasPermission(access.ToolsAdmin), page.GetCursorArg(), page.GetLimitArg())
	list.Agents, list.Page = jsonapi.Paginate(page, agents, func(a Agent) ids.UUID { return a.ID })
	for i := range list.Agents {
		list.Agents[i].EffectiveAccess, _ = classifyTools(snap, connection, newAgentCaller(list.Agents[i].ID))
	}
	return list, err
}

// AgentRef is the path parameters of GetAccess.
type AgentRef struct {
	ConnectionID ids.UUID `json:"-" path:"connectionId"`
	AgentID      ids.UUID `json:"-" path:"agentId"`
}

// ToolAccess is an agent's access to one tool. ReasonCode and MatchedPolicyIDs are those of a call without arguments.
type ToolAccess struct {
	ToolName           string      `json:"toolName"`
	GatewayToolName    string      `json:"gatewayToolName"`
	DisplayName        string      `json:"displayName"`
	Risk               policy.Risk `json:"risk"`
	Decision           string      `json:"decision" validate:"oneof=allowed ask_first off"`
	ReasonCode         string      `json:"reasonCode"`
	MatchedPolicyIDs   []ids.UUID  `json:"matchedPolicyIds"`
	DependsOnArguments bool        `json:"dependsOnArguments"` // a call without arguments gets a different decision
}

// AccessSummary is an agent's access to each of a connection's tools.
type AccessSummary struct {
	Counts
	LastChangedAt time.Time    `json:"lastChangedAt"` // time of the company's latest configuration change
	Tools         []ToolAccess `json:"tools"`
}

type AccessResponse struct {
	Access AccessSummary `json:"access"`
}

var decisionsByEffect = map[policy.Effect]string{policy.Allow: decisionAllowed, policy.DeferRuntime: decisionAllowed, policy.RequireApproval: decisionAskFirst}

// GetAccess returns an agent's access to each tool of a connection, for calls outside any run.
func (s *Service) GetAccess(ctx context.Context, actor access.Actor, in AgentRef) (AccessResponse, error) {
	if err := s.requireTestable(ctx, actor, in.AgentID); err != nil {
		return AccessResponse{}, err
	}
	snap, connection, err := s.loadConnection(ctx, actor, in.ConnectionID)
	if err != nil {
		return AccessResponse{}, err
	}
	caller := newAgentCaller(in.AgentID)
	counts, decisions := classifyTools(snap, connection, caller)
	summary := AccessSummary{Counts: counts}
	if summary.LastChangedAt, err = db.QueryValue[time.Time](ctx, s.Pool, `SELECT configured_at FROM companies WHERE id = $1`, actor.CompanyID); err != nil {
		return AccessResponse{}, err
	}
	for _, t := range connection.Tools {
		if t.Removed {
			continue
		}
		noArgumentsDecision := snap.Engine.Decide(policy.Call{Tool: &t.Tool, Caller: caller, Arguments: jsonapi.CoalesceObject(nil)}, time.Now())
		if decisions[t] == "" {
			noArgumentsDecision, _ = snap.ApplyMandatoryChecks(noArgumentsDecision, t, caller, nil) // replaces the decision if a check outside the policy engine denies the call
		}
		summary.Tools = append(summary.Tools, ToolAccess{
			ToolName: t.Name, GatewayToolName: t.GatewayName, DisplayName: cmp.Or(t.Title, t.Name), Risk: t.Risk, Decision: cmp.Or(decisions[t], decisionOff),
			ReasonCode: noArgumentsDecision.ReasonCode, MatchedPolicyIDs: noArgumentsDecision.MatchedPolicyIDs, DependsOnArguments: decisions[t] != "" && decisions[t] != decisionsByEffect[noArgumentsDecision.Effect],
		})
	}
	return AccessResponse{summary}, nil
}
