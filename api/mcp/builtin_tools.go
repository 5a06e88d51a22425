package mcp

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"slices"

	"toolgate/internal/configuration/gateway"
	"toolgate/internal/configuration/toolschema"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/jsonapi"
)

var waitToolDefinition = formatCompactJSON(`{
	"name": %q, "title": "Wait for a pending call",
	"description": "Waits for a tool call that was reported as pending, and returns its result. It never runs the call a second time.",
	"inputSchema": {"type": "object", "required": ["invocationId"], "additionalProperties": false,
		"properties": {"invocationId": {"type": "string", "description": "The ID given in the pending result."}}},
	"annotations": {"readOnlyHint": true}}`, gateway.WaitToolName)

func buildOnDemandDefinitions(c gateway.OnDemandTools) [][]byte {
	return [][]byte{
		formatCompactJSON(`{
			"name": %q, "title": "Search tools",
			"description": "Finds the tools that you can use, best match first, each with its input schema. Call one with %s.",
			"inputSchema": {"type": "object", "additionalProperties": false, "properties": {
				"query": {"type": "string", "maxLength": 500, "description": "Words for what you want to do. Leave it out to see any tools."},
				"limit": {"type": "integer", "minimum": 1, "maximum": 50, "default": 10}}},
			"annotations": {"readOnlyHint": true}}`, c.SearchToolName, c.RunToolName),
		formatCompactJSON(`{
			"name": %q, "title": "Run a tool", "description": "Calls a tool that %s found.",
			"inputSchema": {"type": "object", "required": ["tool"], "additionalProperties": false, "properties": {
				"tool": {"type": "string", "description": "The tool's name."},
				"arguments": {"type": "object", "additionalProperties": true, "description": "Its arguments, as its input schema describes them."}}}}`,
			c.RunToolName, c.SearchToolName),
	}
}

func formatCompactJSON(format string, args ...any) []byte {
	return jsonapi.MustMarshal(jsontext.Value(fmt.Appendf(nil, format, args...)))
}

func (h *toolsHandler) searchTools(r request) (reply, error) {
	in := struct {
		Query string `json:"query" validate:"max=500"`
		Limit int    `json:"limit" validate:"min=1,max=50"`
	}{Limit: 10}
	if err := decodeArguments(&r, &in); err != nil {
		return reply{}, err
	}
	visible, err := h.listVisibleTools(r)
	if err != nil {
		return reply{}, err
	}
	cache := h.getToolCache(r)
	matches := discovery.Search(discovery.OmitAppOnlyTools(visible), func(tool discovery.Tool) discovery.Terms {
		return loadOrCompute(&cache.terms, tool, discovery.Tool.ExtractTerms)
	}, in.Query)
	definitions := h.encodeDefinitions(r, matches[:min(len(matches), in.Limit)], newNameFunc(r.exchange, visible))
	result := slices.Concat([]byte(`{"tools":[`), bytes.Join(definitions, []byte(",")), fmt.Appendf(nil, `],"total":%d}`, len(matches)))
	return r.newToolResultReply(r.encoder.encodeStructuredResult(result, false)), nil
}

// runTool calls the tool that its arguments name, exactly as a direct tools/call would.
func (h *toolsHandler) runTool(r request) (reply, error) {
	var in struct {
		Tool      string         `json:"tool" validate:"required"`
		Arguments jsontext.Value `json:"arguments" validate:"object"`
	}
	if err := decodeArguments(&r, &in); err != nil {
		return reply{}, err
	}
	tool, err := resolveTool(r.exchange, in.Tool)
	if err != nil {
		return reply{}, err
	}
	if tool.App.IsHiddenFromModel {
		return reply{}, newToolNotFoundError(in.Tool)
	}
	r.params.Name, r.params.Arguments = in.Tool, in.Arguments
	return h.submitCall(r, tool)
}

func (h *toolsHandler) waitForPendingCall(r request) (reply, error) {
	var in struct {
		InvocationID string `json:"invocationId" validate:"required,max=100,printascii"`
	}
	if err := decodeArguments(&r, &in); err != nil {
		return reply{}, err
	}
	handle, err := h.openPendingCall(r, in.InvocationID)
	if err != nil {
		return reply{}, toInBandError(err)
	}
	defer handle.Close()
	if timeout := max(getApprovalTimeout(r.gateway), minWaitTimeout); handle.IsUnsent() || handle.HasTask {
		h.waitWithRegistration(r, handle, timeout, false)
	} else {
		waitForCall(r, handle, timeout)
	}
	r.repair = toolschema.MergeRepairs(r.repair, r.getVisibleRepair(handle.Invocation))
	return newCallReply(r, handle), nil
}

// openPendingCall returns a handle for the call id. If r is a retry after an input_required result, it submits the responses.
func (h *toolsHandler) openPendingCall(r request, id string) (*invocation.Handle, error) {
	if r.params.RequestState == "" {
		return h.invocations.OpenHandle(r.Context(), r.Actor, id)
	}
	return h.invocations.ResumeCall(r.Context(), r.Actor, r.params.RequestState, r.listInputResponses(""), func(inv *invocation.Invocation) bool { return inv.ID == id })
}
