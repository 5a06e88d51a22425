package session

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"strings"
	"time"

	"toolgate/connectors"
	"toolgate/internal/access"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/ids"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
)

const (
	defaultTimeout = 10 * time.Second
	maxTimeout     = time.Minute
	// recoveryTimeout is added to a call's timeout, to allow for queueing and for recovery after a worker crash.
	recoveryTimeout = 15 * time.Second
)

// ErrToolRequired is the error for a call without a tool name.
var ErrToolRequired = apierror.BadRequest(`"tool" is required and must be a string`)

// Call is the request body of a tool call.
type Call struct {
	Tool                    string         `json:"tool" validate:"required,max=1000"`
	Parameters              jsontext.Value `json:"parameters"`
	TimeoutMs               *int64         `json:"timeoutMs"`
	ApprovedActionRequestID ids.UUID       `json:"approvedActionRequestId"`
	IdempotencyKey          string         `json:"idempotencyKey"`
}

// Call runs a tool, or joins the earlier call of which in is a retry. The returned call is in a terminal state,
// unless it awaits approval or the wait timed out. The caller must close the handle.
func (s *Service) Call(ctx context.Context, actor access.Actor, in Call) (*invocation.Handle, *catalog.Tool, error) {
	snap, err := s.Snapshots.Get(ctx, actor)
	if err != nil {
		return nil, nil, err
	}
	tool := cmp.Or(snap.Catalog.FindByGatewayName(in.Tool), snap.Catalog.FindByScope(in.Tool))
	if tool == nil {
		return nil, nil, apierror.New(apierror.KindNotFound, "tool_not_found", "Tool %q not found", in.Tool).WithDetails(toolNotFoundDetails{in.Tool})
	}
	var handle *invocation.Handle
	if in.ApprovedActionRequestID != "" {
		handle, err = s.findApprovedCall(ctx, actor, tool, in)
	}
	if handle == nil && err == nil {
		handle, err = s.Invocations.Submit(ctx, invocation.Request{
			EntryPoint: invocation.EntryPointSession, Caller: actor, Tool: tool, ToolName: in.Tool, Arguments: in.Parameters,
			IdempotencyKey: in.IdempotencyKey, Timeout: ResolveTimeout(tool, in.TimeoutMs),
		})
	}
	if err != nil {
		return nil, nil, err
	}
	WaitForCall(ctx, handle)
	return handle, tool, nil
}

type toolNotFoundDetails struct {
	Tool string `json:"tool"`
}

// ResolveTimeout returns the upstream timeout of a call. A connection's timeout replaces both defaultTimeout and maxTimeout.
func ResolveTimeout(tool *catalog.Tool, requestedMs *int64) time.Duration {
	connectionTimeout := tool.Connection.Timeout
	return clampDuration(requestedMs, cmp.Or(connectionTimeout, defaultTimeout), time.Millisecond, cmp.Or(connectionTimeout, maxTimeout))
}

// WaitForCall waits for a call unless it awaits approval. It then marks the handle as detached, so that a retry can join an incomplete call.
func WaitForCall(ctx context.Context, handle *invocation.Handle) {
	if handle.Status != invocation.AwaitingApproval {
		handle.WaitFor(ctx, time.Duration(handle.TimeoutMs)*time.Millisecond+recoveryTimeout)
	}
	handle.MarkDetached(ctx)
}

// findApprovedCall returns the invocation of in.ApprovedActionRequestID. It returns a nil handle if a new call should be
// submitted, which is the case once the caller has received a result that reports no effect.
func (s *Service) findApprovedCall(ctx context.Context, actor access.Actor, tool *catalog.Tool, in Call) (*invocation.Handle, error) {
	original, err := s.Invocations.FindByActionRequest(ctx, actor.CompanyID, in.ApprovedActionRequestID)
	switch {
	case err != nil:
		return nil, err
	case original.TokenKind == access.GatewayToken || original.EntryPoint == invocation.EntryPointTest || original.AgentID != actor.AgentID || original.UserID != actor.UserID:
		return nil, newForbiddenError("action_scope_mismatch", "The action request belongs to another caller")
	case original.EntryID != tool.EntryID:
		return nil, apierror.Conflict("action_tool_mismatch", "The action request is for another tool")
	}
	if !jsonapi.IsNull(in.Parameters) {
		if err := s.requireSameArguments(original, tool, in.Parameters); err != nil {
			return nil, err
		}
		if original.NoEffect && original.ResultReturnedAt != nil {
			return nil, nil
		}
	}
	handle, err := s.Invocations.OpenHandle(ctx, actor, original.ID)
	if err == nil {
		handle.Replayed = original.ResultReturnedAt != nil
	}
	return handle, err
}

func (s *Service) requireSameArguments(original *invocation.Invocation, tool *catalog.Tool, parameters jsontext.Value) error {
	arguments, _, err := tool.PrepareOrRepairArguments(parameters)
	if err != nil {
		return err
	}
	isSame, err := s.Invocations.HasArguments(original, arguments)
	if err == nil && !isSame {
		return apierror.Conflict("signed_arguments_mismatch", "The arguments differ from those of the action request")
	}
	return err
}

// Result is a tool's result in the format of the session API.
type Result struct {
	Content string `json:"content"` // the text blocks, joined with newlines
	// Data is the complete MCP result, with transport and spawnedLocalProcess added.
	// The result of a non-MCP connector is its structuredContent, and is repeated as JSON in its only text block.
	Data  map[string]jsontext.Value `json:"data"`
	Error string                    `json:"error,omitzero"` // set if data.isError is true
}

// BuildResult returns the upstream's result, which may be a tool error. It returns nil if there is none, or if the call is superseded.
func BuildResult(call *invocation.Handle, kind connectors.Kind) *Result {
	upstreamResult := call.Result
	if call.ErrorCode == connectors.CodeToolError {
		upstreamResult = call.Error.Details
	}
	if upstreamResult == nil || call.Superseded {
		return nil
	}
	result := &Result{}
	if !kind.IsMCP || json.Unmarshal(upstreamResult, &result.Data) != nil {
		result.Data = map[string]jsontext.Value{"content": jsonapi.MustMarshal(connectors.BuildContent(upstreamResult)), "structuredContent": upstreamResult}
	}
	if result.Data["structuredContent"] == nil {
		result.Data["structuredContent"] = jsontext.Value("null")
	}
	if masking := call.GetMasking(); masking != nil {
		result.appendNotice(masking.Notice)
	}
	if replay := call.GetReplay(); replay != nil {
		result.appendNotice(replay.Notice)
	}
	result.Content = joinTextBlocks(result.Data["content"])
	transport := strings.Replace(kind.Transport, "remote_http", "mcp_http", 1)
	result.Data["transport"] = jsonapi.MustMarshal(transport)
	result.Data["spawnedLocalProcess"] = jsonapi.MustMarshal(transport == "local_stdio")
	result.Data["isError"] = jsonapi.MustMarshal(call.Error != nil)
	if call.Error != nil {
		result.Error = call.Error.Message
	}
	return result
}

func (r *Result) appendNotice(notice string) {
	var blocks []jsontext.Value
	_ = json.Unmarshal(r.Data["content"], &blocks) // an upstream may omit content
	r.Data["content"] = jsonapi.MustMarshal(append(blocks, jsonapi.MustMarshal(mcpproto.NewTextBlock(notice))))
}

func joinTextBlocks(content jsontext.Value) string {
	var blocks []mcpproto.TextBlock
	_ = json.Unmarshal(content, &blocks) // content of another type yields no text, and remains in Result.Data
	var texts []string
	for _, b := range blocks {
		if b.Type == "text" {
			texts = append(texts, b.Text)
		}
	}
	return strings.Join(texts, "\n")
}
