package mcpwire

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"

	"toolgate/connectors"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/limits"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/platform/telemetry"
)

// maxEmptyPages is the maximum by which the page count of a listing may exceed its item count.
const maxEmptyPages = 100

// listSpec describes a paginated list method, such as tools/list for the noun "tool".
type listSpec struct {
	noun      string
	maxCount  int
	limitHint string // names the flag that sets maxCount
}

// ListTools fetches every page of tools/list. It returns an error instead of a partial list.
func ListTools(instanceLimits limits.Limits, fetch func(cursor string) (Message, error)) ([]jsontext.Value, error) {
	return listAllPages(instanceLimits, listSpec{"tool", instanceLimits.ToolsPerCompany, " (--max-tools)"}, fetch)
}

func listAllPages(instanceLimits limits.Limits, spec listSpec, fetch func(cursor string) (Message, error)) ([]jsontext.Value, error) {
	plural := spec.noun + "s"
	items, byteCount, cursor := []jsontext.Value{}, int64(0), ""
	seen := map[[sha256.Size]byte]bool{} // the digests of the pages. A cursor is opaque, so it may repeat for different pages
	for pageCount := 0; ; pageCount++ {
		response, err := fetch(cursor)
		if err != nil {
			return nil, err
		}
		result := response.Result
		pageItems, nextCursor, isValid := mcpproto.ParsePage(result, plural)
		if !isValid {
			return nil, NewInvalidResponseFailure("to " + plural + "/list has no list of " + plural)
		}
		skipDeepItems(pageItems, instanceLimits.JSONDepth)
		items, byteCount, cursor = append(items, pageItems...), byteCount+int64(len(result)), nextCursor
		digest := sha256.Sum256(result)
		switch {
		case len(items) > spec.maxCount:
			return nil, newRejectedResponseFailure(connectors.CodeTooLarge, "The upstream lists more than %d %s%s", spec.maxCount, plural, spec.limitHint)
		case byteCount > instanceLimits.ResultBytes:
			return nil, newRejectedResponseFailure(connectors.CodeTooLarge, "The upstream's %s list is larger than %d bytes (--max-result-bytes)", spec.noun, instanceLimits.ResultBytes)
		case cursor == "":
			return items, nil
		case seen[digest] && len(pageItems) > 0 || pageCount > len(items)+maxEmptyPages:
			return nil, NewInvalidResponseFailure("to " + plural + "/list has unbounded pagination")
		}
		seen[digest] = true
	}
}

// skipDeepItems replaces each item that is nested deeper than maxDepth with a connectors.SkippedTool, so that the other items remain usable.
func skipDeepItems(items []jsontext.Value, maxDepth int) {
	for i, item := range items {
		if jsonapi.CheckDepth(item, maxDepth) != nil {
			var skipped connectors.SkippedTool
			_ = json.Unmarshal(item, &skipped) // the name is optional
			skipped.Reason = fmt.Sprintf("Its definition is nested deeper than %d levels (--max-json-depth)", maxDepth)
			items[i] = jsonapi.MustMarshal(skipped)
		}
	}
}

// NewCallToolRequest returns the request for call, which is tools/call unless call.Method is set, in the format of revision.
func NewCallToolRequest(ctx context.Context, revision string, call connectors.Call) Request {
	p := params{
		Meta:         meta{IdempotencyKey: call.ProviderKey, TraceParent: getTraceParent(ctx)},
		Continuation: call.Continuation, elicitationModes: call.Credential.ElicitationModes, declaresApps: !call.Credential.OmitsApps,
	}
	arguments := jsonapi.CoalesceObject(call.Arguments)
	switch call.Method {
	case "":
		p.Name, p.Arguments, p.Task = call.Tool, &struct{}{}, newTaskOptions(revision, call.Definition)
	case mcpproto.MethodGetPrompt:
		p.Name, p.Arguments = call.Tool, &struct{}{}
	default:
		p.MethodParams, arguments = arguments, nil
	}
	p.Meta.LogLevel = getLogLevel(revision, call)
	r := p.newRequest(revision, cmp.Or(call.Method, "tools/call"), call.OnProgress != nil)
	r.arguments = arguments
	return r
}

// ParseToolResult returns the unmodified result of a successful tools/call response.
// The error for any other response is a *connectors.Task or a failure.
func ParseToolResult(instanceLimits limits.Limits, response Message) (jsontext.Value, error) {
	result, summary := response.Result, response.summary
	resultType, isTypeValid := decodeOptional[string](summary.ResultType)
	isError, isErrorValid := decodeOptional[bool](summary.IsError)
	switch {
	case result.Kind() != '{' || !isTypeValid || !isErrorValid:
		return nil, NewInvalidResponseFailure("is not a tool result")
	case jsonapi.CheckDepth(result, instanceLimits.JSONDepth) != nil:
		return nil, newDepthFailure(instanceLimits)
	case resultType == "input_required" && response.Revision == mcpproto.ModernRevision:
		return nil, &inputRequiredError{result}
	case resultType == "input_required":
		return nil, newInputFailure("its protocol revision has no input_required result. The call was not sent again")
	case resultType == "task":
		return nil, parseCreatedTask(result)
	case !jsonapi.IsNull(summary.Task) && (!bool(summary.Content) || bytes.Contains(summary.Task, []byte(`"taskId"`))):
		return nil, parseCreatedTask(summary.Task)
	case resultType != "" && resultType != "complete":
		return nil, NewInvalidResponseFailure("has an unknown resultType")
	case isError:
		return nil, &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: connectors.CodeToolError, Details: result,
			Message: appendUpstreamText("The tool reported an error", getFirstText(result))}
	}
	return result, nil
}

// decodeOptional decodes raw, and returns the zero value if raw is nil.
func decodeOptional[T any](raw jsontext.Value) (value T, isValid bool) {
	isValid = raw == nil || json.Unmarshal(raw, &value) == nil
	return value, isValid
}

func getFirstText(result jsontext.Value) string {
	var blocks struct {
		Content []struct {
			Text string `json:"text"`
		} `json:"content"`
	}
	if json.Unmarshal(result, &blocks) != nil || len(blocks.Content) == 0 {
		return ""
	}
	return blocks.Content[0].Text
}

func newDepthFailure(instanceLimits limits.Limits) error {
	return newRejectedResponseFailure("json_too_deep", "The upstream's response is nested deeper than %d levels (--max-json-depth)", instanceLimits.JSONDepth)
}

// newRejectedResponseFailure returns the failure for a response that was received but is not forwarded.
func newRejectedResponseFailure(code, format string, args ...any) error {
	return &connectors.Failure{Effect: connectors.EffectErrorResponse, Code: code, Message: fmt.Sprintf(format, args...)}
}

// TraceCall runs send in a client span, and again for each continuation that the server requests.
// transport is the network.transport attribute: "tcp" or "pipe".
// NewCallToolRequest propagates the span to the server.
func TraceCall(ctx context.Context, transport string, call connectors.Call, send func(context.Context, connectors.Call) (jsontext.Value, error)) (jsontext.Value, error) {
	if call.Method != "" { // the span's conventions are those of tools/call
		return sendWithContinuations(ctx, call, send)
	}
	span := telemetry.StartClientToolCall(ctx, transport)
	result, err := sendWithContinuations(span.BindTool(ctx, call.Tool), call, send)
	if _, isTask := errors.AsType[*connectors.Task](err); err != nil && !isTask {
		span.End(AsFailure(err).Code)
	} else {
		span.End("")
	}
	return result, err
}

// getLogLevel returns the level that call requests in its _meta, or "". The gateway filters the messages by its client's level.
func getLogLevel(revision string, call connectors.Call) string {
	if call.OnLog == nil || revision != mcpproto.ModernRevision {
		return ""
	}
	return "debug"
}

func getTraceParent(ctx context.Context) string {
	if !telemetry.IsTracingEnabled() {
		return ""
	}
	return telemetry.FormatTraceParent(ctx)
}
