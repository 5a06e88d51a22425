package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"

	"toolgate/connectors"
	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/discovery"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
)

// listPrompts serves prompts/list from the catalog, always as a single page.
func (h *entriesHandler) listPrompts(r request) (reply, error) {
	if err := r.requireAction(gateway.ListAction); err != nil {
		return reply{}, err
	}
	if r.params.Cursor != "" {
		return reply{}, errForeignCursor
	}
	return r.newListReply("prompts", encodePromptList(r.exchange, listVisibleEntries(r.exchange, connectors.PromptEntry)), ""), nil
}

// encodePromptList returns the definitions that prompts/list has for a caller who can see visible.
// Under upstream naming, a prompt omits its prefix unless another prompt has that name, with or without a prefix.
func encodePromptList(x *exchange, visible []discovery.Tool) [][]byte {
	nameCounts := map[string]int{}
	for _, prompt := range x.snapshot.Catalog.ListByKind(connectors.PromptEntry) {
		nameCounts[prompt.GetExposedName()]++
	}
	for _, prompt := range visible {
		nameCounts[prompt.GetUpstreamName()]++
	}
	definitions := make([][]byte, len(visible))
	for i, prompt := range visible {
		name := prompt.GetUpstreamName()
		if x.gateway.ToolNaming != gateway.UpstreamNaming || nameCounts[name] > 1 {
			name = prompt.GetExposedName()
		}
		definitions[i] = encodePrompt(prompt, name)
	}
	return definitions
}

// promptDefinition omits the members that are null, which strict clients reject.
type promptDefinition struct {
	Name           string           `json:"name"`
	Title          string           `json:"title,omitzero"`
	Description    string           `json:"description,omitzero"`
	Arguments      []promptArgument `json:"arguments,omitzero"`
	InputSchema    jsontext.Value   `json:"inputSchema,omitzero"` // added by the connector, and not listed
	UnknownMembers jsontext.Value   `json:",embed"`
}

type promptArgument struct {
	Name           string         `json:"name"`
	Title          string         `json:"title,omitzero"`
	Description    string         `json:"description,omitzero"`
	Required       *bool          `json:"required,omitzero"`
	UnknownMembers jsontext.Value `json:",embed"`
}

func encodePrompt(prompt discovery.Tool, name string) []byte {
	var listed promptDefinition
	_ = json.Unmarshal(prompt.Definition, &listed) // the connector has validated it
	listed.Name, listed.Description, listed.InputSchema = name, prompt.FormatDescription(), nil
	return jsonapi.MustMarshal(listed)
}

func (h *entriesHandler) getPrompt(r request) (reply, error) {
	if err := r.requireAction(gateway.CallAction); err != nil {
		return reply{}, err
	}
	prompt, err := resolvePrompt(r.exchange, r.params.Name)
	if err != nil {
		return reply{}, err
	}
	notFoundErr := newPromptNotFoundError(r.params.Name)
	r.params.Name = prompt.GatewayName
	response, err := h.tools.submitCall(r, prompt)
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Code == "tool_not_found" {
		err = notFoundErr
	}
	return response, err
}

// resolvePrompt finds a prompt by name. It also returns a hidden prompt, so that the request is denied with a reason and audited.
func resolvePrompt(x *exchange, name string) (*catalog.Tool, error) {
	prompts := x.snapshot.Catalog.ListByKind(connectors.PromptEntry)
	if index := slices.IndexFunc(prompts, func(p *catalog.Tool) bool { return p.GetExposedName() == name }); index >= 0 {
		return prompts[index], nil
	}
	candidates := slices.DeleteFunc(slices.Clone(prompts), func(p *catalog.Tool) bool { return p.GetUpstreamName() != name })
	if x.gateway.ToolNaming != gateway.UpstreamNaming || len(candidates) == 0 {
		return nil, newPromptNotFoundError(name)
	}
	switch visible := filterVisibleTools(x, candidates...); len(visible) {
	case 0:
		return candidates[0], nil
	case 1:
		return visible[0].Tool, nil
	default:
		return nil, apierror.New(apierror.KindInBand, "prompt_not_found", "More than one prompt is named %q. Use a full name, such as %q.", name, visible[0].GetExposedName())
	}
}

func newPromptNotFoundError(name string) error {
	return apierror.New(apierror.KindInBand, "prompt_not_found", "This gateway has no prompt named %.200q", name)
}
