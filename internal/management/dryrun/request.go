package dryrun

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/auth/identity"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/snapshot"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/db"
	"toolgate/internal/platform/ids"
	"toolgate/internal/policy"
)

type Request struct {
	Actor            Actor       `json:"actor"`
	RunContext       RunContext  `json:"runContext"`
	Request          ToolRequest `json:"request"`
	ConsumeRateLimit bool        `json:"consumeRateLimit"` // requires an admin
	WriteAuditEvent  bool        `json:"writeAuditEvent"`
	// HeldLabels are data-flow labels that the caller holds, in addition to those recorded for its token or run.
	HeldLabels []string `json:"heldLabels,omitempty" validate:"max=2,dive,oneof=untrusted_content private_data"`

	// Setting both makes the result depend only on the configuration.
	At             time.Time `json:"-"` // the current time if zero
	IgnoreCounters bool      `json:"-"`
}

// Caller is a short form of Actor and RunContext. If all IDs are empty, only company-wide rules apply.
type Caller struct {
	AgentID   ids.UUID `json:"agentId"`
	GatewayID ids.UUID `json:"gatewayId"`
	UserID    ids.UUID `json:"userId"` // the calling user, or the user for whom the agent acts
	ProjectID ids.UUID `json:"projectId"`
	RoutineID ids.UUID `json:"routineId"`
	IssueID   ids.UUID `json:"issueId"`

	HeldLabels []string `json:"heldLabels,omitempty" validate:"max=2,dive,oneof=untrusted_content private_data"` // see Request
}

// BuildRequest returns the Request for a call by c to tool.
func (c Caller) BuildRequest(tool string, arguments jsontext.Value) Request {
	actor := Actor{ActorType: policy.ActorSystem, ActorID: "dry-run", AgentID: c.AgentID, UserID: c.UserID}
	switch {
	case c.GatewayID != "" && c.UserID != "":
		actor.ActorType = policy.ActorUser
	case c.GatewayID != "":
	case c.AgentID != "":
		actor.ActorType = policy.ActorAgent
	case c.UserID != "":
		actor.ActorType = policy.ActorUser
	}
	return Request{
		Actor: actor, Request: ToolRequest{ToolName: tool, Arguments: arguments}, HeldLabels: c.HeldLabels,
		RunContext: RunContext{GatewayID: c.GatewayID, ProjectID: c.ProjectID, RoutineID: c.RoutineID, IssueID: c.IssueID},
	}
}

// Actor is the simulated caller. ActorID is the ID of the agent or the user, or of the gateway token for the system type.
type Actor struct {
	ActorType string   `json:"actorType" validate:"oneof=agent user system plugin"`
	ActorID   string   `json:"actorId" validate:"notblank,max=240"`
	AgentID   ids.UUID `json:"agentId"`
	UserID    ids.UUID `json:"userId"` // the user for whom the agent acts
	TokenID   ids.UUID `json:"tokenId"`
}

// RunContext is the simulated call's context. Empty fields default to those of the run HeartbeatRunID.
type RunContext struct {
	HeartbeatRunID ids.UUID `json:"heartbeatRunId"`
	IssueID        ids.UUID `json:"issueId"`
	ProjectID      ids.UUID `json:"projectId"`
	RoutineID      ids.UUID `json:"routineId"`
	GatewayID      ids.UUID `json:"gatewayId"`
}

// ToolRequest is the tool, by any of its names, and the arguments. IdempotencyKey and SideEffecting do not affect the decision.
type ToolRequest struct {
	ToolName       string         `json:"toolName" validate:"notblank,max=1000"`
	ApplicationID  ids.UUID       `json:"applicationId"`
	ConnectionID   ids.UUID       `json:"connectionId"`
	CatalogEntryID ids.UUID       `json:"catalogEntryId"`
	Arguments      jsontext.Value `json:"arguments" validate:"object"`
	IdempotencyKey string         `json:"idempotencyKey"`
	SideEffecting  bool           `json:"sideEffecting"`
}

// invalidCallerError reports a caller that cannot exist. Evaluate converts it to a denial.
type invalidCallerError struct{ reasonCode, explanation string }

func (i *invalidCallerError) Error() string { return i.explanation }

// The reason codes for a caller that does not exist.
const (
	ReasonNoAgent   = "deny_missing_agent"
	ReasonNoGateway = "deny_company_boundary"
)

var (
	errNoAgent     = &invalidCallerError{ReasonNoAgent, "The agent is not in this company."}
	errRunMismatch = &invalidCallerError{"deny_run_context_mismatch", "The run is unknown, is another agent's, or has another context."}
	errNoGateway   = &invalidCallerError{ReasonNoGateway, "The company has no such gateway."}
)

// resolveCaller returns the policy.Caller that a live call would pass to the engine.
func (r Request) resolveCaller(ctx context.Context, q db.Querier, snap *snapshot.Snapshot, companyID ids.UUID) (policy.Caller, error) {
	a := access.Actor{
		CompanyID: companyID, AgentID: r.Actor.AgentID, UserID: r.Actor.UserID, TokenID: r.Actor.TokenID, GatewayID: r.RunContext.GatewayID,
		IssueID: r.RunContext.IssueID, ProjectID: r.RunContext.ProjectID, RoutineID: r.RunContext.RoutineID,
	}
	actorID, _ := ids.Parse(r.Actor.ActorID) // a value that is not a UUID matches no selector
	switch r.Actor.ActorType {
	case policy.ActorAgent:
		a.AgentID = cmp.Or(a.AgentID, actorID)
	case policy.ActorUser:
		a.UserID = cmp.Or(a.UserID, actorID)
	default:
		a.TokenID = cmp.Or(a.TokenID, actorID)
	}
	if a.AgentID != "" || r.Actor.ActorType == policy.ActorAgent {
		if _, err := identity.FindAgent(ctx, q, companyID, a.AgentID); err != nil {
			return policy.Caller{}, replaceNotFound(errNoAgent, err)
		}
	}
	if id := r.RunContext.HeartbeatRunID; id != "" {
		run, err := identity.FindRun(ctx, q, companyID, id)
		if err != nil {
			return policy.Caller{}, replaceNotFound(errRunMismatch, err)
		}
		if !mergeRunContext(&a, run) {
			return policy.Caller{}, errRunMismatch
		}
	}
	if g := snap.Gateways[a.GatewayID]; g != nil { // empty fields default to the gateway's context
		gatewayContext := g.ApplyContext(access.Actor{})
		a.AgentID, a.ProjectID = cmp.Or(a.AgentID, gatewayContext.AgentID), cmp.Or(a.ProjectID, gatewayContext.ProjectID)
		a.IssueID, a.RoutineID = cmp.Or(a.IssueID, gatewayContext.IssueID), cmp.Or(a.RoutineID, gatewayContext.RoutineID)
	}
	caller := snap.BuildCaller(a)
	caller.ActorType = r.Actor.ActorType
	if a.GatewayID != "" && caller.Gateway == nil {
		return caller, errNoGateway
	}
	return caller, nil
}

func replaceNotFound(callerErr *invalidCallerError, err error) error {
	if apierror.IsNotFound(err) {
		return callerErr
	}
	return err
}

// mergeRunContext fills a's empty context fields from run. It returns false if a non-empty field conflicts with run.
func mergeRunContext(a *access.Actor, run identity.Run) bool {
	a.UserID = cmp.Or(a.UserID, run.ResponsibleUserID)
	for requested, runValue := range map[*ids.UUID]ids.UUID{
		&a.AgentID: run.AgentID, &a.IssueID: run.IssueID, &a.ProjectID: run.ProjectID, &a.RoutineID: run.RoutineID,
	} {
		if *requested = cmp.Or(*requested, runValue); runValue != "" && *requested != runValue {
			return false
		}
	}
	return true
}

// findTool returns the one tool that matches the request, or nil. If ConnectionID is set and no tool
// matches, it returns a hypothetical tool of that connection.
func (r ToolRequest) findTool(toolCatalog *catalog.Catalog) (*catalog.Tool, error) {
	matches := func(requested, actual ids.UUID) bool { return requested == "" || requested == actual }
	var byUpstreamName []*catalog.Tool
	for _, t := range toolCatalog.Entries {
		switch {
		case t.Removed, !matches(r.CatalogEntryID, t.EntryID), !matches(r.ConnectionID, t.ConnectionID), !matches(r.ApplicationID, t.ApplicationID):
		case r.ToolName == t.GatewayName, r.ToolName == t.Scope:
			return t, nil
		case r.ToolName == t.Name:
			byUpstreamName = append(byUpstreamName, t)
		}
	}
	switch len(byUpstreamName) {
	case 0:
		if connection := toolCatalog.FindConnection(r.ConnectionID); connection != nil && r.CatalogEntryID == "" && matches(r.ApplicationID, connection.ApplicationID) {
			return connection.NewHypotheticalTool(r.ToolName), nil
		}
		return nil, nil
	case 1:
		return byUpstreamName[0], nil
	default:
		return nil, apierror.Unprocessable("Several connections have the tool %q: set request.connectionId, or a full name such as %s",
			r.ToolName, byUpstreamName[0].Scope)
	}
}
