package hooks

import (
	"context"
	"encoding/json/jsontext"

	"toolgate/internal/access"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/policy"
)

// ScopeList lists the tools that an agent may request.
type ScopeList struct {
	Tools []Scope `json:"tools"`
}

// Scope describes one tool. Name is the requested_scope of a call to it.
type Scope struct {
	Name               string         `json:"scope"`
	Description        string         `json:"description"`
	InputSchema        jsontext.Value `json:"input_schema"`
	Risk               policy.Risk    `json:"risk"`
	MayRequireApproval bool           `json:"may_require_approval"`
}

func (h *Handler) listScopes(ctx context.Context, actor access.Actor, _ jsonapi.None) (list ScopeList, err error) {
	tools, err := h.Discovery.List(ctx, actor)
	for _, t := range discovery.OmitAppOnlyTools(tools) {
		list.Tools = append(list.Tools, Scope{t.Scope, t.Description, t.InputSchema, t.Risk, t.MayRequireApproval})
	}
	return list, err
}
