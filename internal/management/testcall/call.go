package testcall

import (
	"context"
	"encoding/json/jsontext"
	"slices"
	"time"

	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/execution/session"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
)

// CallRequest is the input of CallTool. ToolName is the tool's name, gateway name or scope.
type CallRequest struct {
	jsonapi.ByID
	AgentID        ids.UUID       `json:"agentId" validate:"required"`
	ToolName       string         `json:"toolName" validate:"required,max=1000"`
	Parameters     jsontext.Value `json:"parameters"`
	IdempotencyKey string         `json:"idempotencyKey"`
}

// TerminalResult is a call's result or error. It is empty until the call completes.
type TerminalResult struct {
	Result *session.Result     `json:"result,omitzero"`
	Error  *Failure            `json:"error,omitzero"`
	Edited *invocation.Edit    `json:"edited,omitzero"`
	Replay *invocation.Replay  `json:"replay,omitzero"`
	Masked *invocation.Masking `json:"masked,omitzero"`
}

// Failure is the error of a call that has no result.
type Failure struct {
	Message    string         `json:"message"`
	ReasonCode string         `json:"reasonCode"`
	Details    jsontext.Value `json:"details,omitzero"`
}

func buildTerminalResult(handle *invocation.Handle, connection *catalog.CompiledConnection) TerminalResult {
	result := TerminalResult{Result: session.BuildResult(handle, connection.Kind), Edited: handle.GetAppliedEdit(), Replay: handle.GetReplay(), Masked: handle.GetMasking()}
	if failure := handle.GetError(); result.Result == nil && failure != nil {
		result.Error = &Failure{failure.Message, failure.Code, failure.Details}
	}
	return result
}

// Outcome is the decision and the result of a test call.
type Outcome struct {
	Decision        string   `json:"decision" validate:"oneof=allowed ask_first off"`
	InvocationID    string   `json:"invocationId"`
	ActionRequestID ids.UUID `json:"actionRequestId,omitzero"`
	TerminalResult
	Repaired *toolschema.ArgumentRepair `json:"repaired,omitzero"`
}

// CallTool executes a real call as actor, with the agent's access. The caller must close the returned handle.
func (s *Service) CallTool(ctx context.Context, actor access.Actor, in CallRequest) (Outcome, *invocation.Handle, error) {
	if err := s.requireTestable(ctx, actor, in.AgentID); err != nil {
		return Outcome{}, nil, err
	}
	_, connection, err := s.loadConnection(ctx, actor, in.ID)
	if err != nil {
		return Outcome{}, nil, err
	}
	index := slices.IndexFunc(connection.Tools, func(t *catalog.Tool) bool {
		return !t.Removed && (in.ToolName == t.Name || in.ToolName == t.GatewayName || in.ToolName == t.Scope)
	})
	if index < 0 {
		return Outcome{}, nil, apierror.New(apierror.KindNotFound, "tool_not_found", "The connection has no tool %q", in.ToolName)
	}
	actor.AgentID = in.AgentID
	handle, err := s.Invocations.Submit(ctx, invocation.Request{
		EntryPoint: invocation.EntryPointTest, Caller: actor, Tool: connection.Tools[index], ToolName: in.ToolName, Arguments: in.Parameters,
		IdempotencyKey: in.IdempotencyKey, Timeout: session.ResolveTimeout(connection.Tools[index], nil),
	})
	if err != nil {
		return Outcome{}, nil, err
	}
	session.WaitForCall(ctx, handle)
	outcome := Outcome{Decision: decisionOff, InvocationID: handle.ID, ActionRequestID: handle.ActionRequestID, TerminalResult: buildTerminalResult(handle, connection), Repaired: handle.Repair}
	if decision, ok := decisionsByEffect[handle.Decision.Effect]; ok {
		outcome.Decision = decision
	}
	return outcome, handle, nil
}

// RequestRef is the path parameters of GetProgress.
type RequestRef struct {
	ConnectionID    ids.UUID `json:"-" path:"connectionId"`
	ActionRequestID ids.UUID `json:"-" path:"actionRequestId"`
}

// Progress is the state of a test call that required approval.
type Progress struct {
	ActionRequestID ids.UUID       `json:"actionRequestId"`
	InvocationID    string         `json:"invocationId"`
	Phase           string         `json:"phase" validate:"oneof=waiting running done denied cancelled expired"`
	Parameters      jsontext.Value `json:"parameters"` // redacted; a JSON string if they were truncated
	RequestedAt     time.Time      `json:"requestedAt"`
	ResolvedAt      *time.Time     `json:"resolvedAt"`
	DurationMs      *int64         `json:"durationMs"` // from the approval decision to completion
	TerminalResult
}

var phasesByRequestStatus = map[string]string{
	"pending": "waiting", "approved": "running", "executing": "running", "executed": "done", "failed": "done",
	"rejected": "denied", "cancelled": "cancelled", "expired": "expired",
}

// GetProgress returns a test call's state to the user who made it, or to an admin. The caller must close the returned handle.
func (s *Service) GetProgress(ctx context.Context, actor access.Actor, in RequestRef) (Progress, *invocation.Handle, error) {
	_, connection, err := s.loadConnection(ctx, actor, in.ConnectionID)
	if err != nil {
		return Progress{}, nil, err
	}
	request, err := s.Approvals.Get(ctx, actor, jsonapi.ByID{ID: in.ActionRequestID})
	if err != nil {
		return Progress{}, nil, err
	}
	handle, err := s.Invocations.OpenHandle(ctx, actor, request.InvocationID)
	if err != nil {
		return Progress{}, nil, err
	}
	if handle.EntryPoint != invocation.EntryPointTest || handle.ConnectionID != connection.ID || handle.UserID != actor.UserID && !actor.IsAdmin() {
		handle.Close()
		return Progress{}, nil, apierror.NotFound("Action request")
	}
	progress := Progress{
		ActionRequestID: request.ID, InvocationID: handle.ID, Phase: phasesByRequestStatus[request.Status], RequestedAt: request.CreatedAt,
		Parameters: jsontext.Value(request.CanonicalArgumentsSummary.Summary), ResolvedAt: request.ResolvedAt,
	}
	if !progress.Parameters.IsValid() {
		progress.Parameters = jsonapi.MustMarshal(request.CanonicalArgumentsSummary.Summary)
	}
	if request.ResolvedAt != nil {
		progress.TerminalResult = buildTerminalResult(handle, connection)
		if request.DecidedAt != nil {
			progress.DurationMs = new(max(0, request.ResolvedAt.Sub(*request.DecidedAt).Milliseconds()))
		}
	}
	return progress, handle, nil
}
