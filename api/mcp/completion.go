package mcp

import (
	"encoding/json/jsontext"
	"encoding/json/v2"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/execution/invocation"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/policy"
)

const promptRefType = "ref/prompt"

var emptyCompletion = jsontext.Value(`{"completion":{"values":[]}}`)

type completionParams struct {
	Ref struct {
		Type string `json:"type"`
		Name string `json:"name,omitzero"`
		URI  string `json:"uri,omitzero"`
	} `json:"ref"`
	Argument struct {
		Name  string `json:"name"`
		Value string `json:"value"`
	} `json:"argument"`
	Context struct {
		Arguments map[string]string `json:"arguments,omitzero"`
	} `json:"context,omitzero"`
}

// completeArgument serves completion/complete. The request carries the caller's text to the upstream, so it is sent only if
// the rules would allow the prompt or template without an approval. Otherwise there are no suggestions.
func (h *entriesHandler) completeArgument(r request) (reply, error) {
	if err := r.requireAction(gateway.CallAction); err != nil {
		return reply{}, err
	}
	var p completionParams
	if json.Unmarshal(r.message.Params, &p) != nil || p.Argument.Name == "" {
		return reply{}, newInvalidParamsError("params needs a ref and an argument with a name, and all argument values must be strings")
	}
	entry, arguments, err := p.resolveRef(r.exchange)
	if err != nil {
		return reply{}, err
	}
	needsFilter, isDenied := hasArgumentRules(r.exchange, entry), func(value string) bool { return p.isValueDenied(r.exchange, entry, value) }
	if previewEffect(r.exchange, entry, arguments) != policy.Allow || needsFilter && isDenied(p.Argument.Value) {
		return r.newResultReply(r.encoder.adaptMCPResult(emptyCompletion)...), nil
	}
	inv, err := h.submitListing(r, entry, p)
	if err != nil {
		return reply{}, err
	}
	switch upstreamErr := parseUpstreamError(inv); {
	case inv.Status == invocation.Succeeded && needsFilter:
		return r.newResultReply(r.encoder.adaptMCPResult(filterCompletion(inv.Result, isDenied))...), nil
	case inv.Status == invocation.Succeeded:
		return r.newResultReply(r.encoder.adaptMCPResult(inv.Result)...), nil
	case !inv.Status.IsTerminal(), inv.Status == invocation.Cancelled, upstreamErr != nil && upstreamErr.Code == mcpproto.CodeMethodNotFound:
		return r.newResultReply(r.encoder.adaptMCPResult(emptyCompletion)...), nil
	}
	return newEntryErrorReply(r, inv, nil), nil
}

// resolveRef converts p.Ref to the upstream's form, and returns its entry with the arguments that the rules evaluate.
func (p *completionParams) resolveRef(x *exchange) (entry *catalog.Tool, arguments jsontext.Value, err error) {
	switch p.Ref.Type {
	case promptRefType:
		if entry, err = resolvePrompt(x, p.Ref.Name); err != nil {
			return nil, nil, err
		}
		p.Ref.Name = entry.GetUpstreamName()
		return entry, jsonapi.MustMarshal(p.buildValues(p.Argument.Value)), nil
	case "ref/resource":
		entry, p.Ref.URI, err = resolveResource(x, p.Ref.URI)
		return entry, encodeReadArguments(p.Ref.URI), err
	}
	return nil, nil, newInvalidParamsError(`params.ref.type must be "ref/prompt" or "ref/resource"`)
}
