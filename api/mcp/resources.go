package mcp

import (
	"encoding/json/jsontext"
	"time"

	"toolgate/internal/configuration/catalog"
	"toolgate/internal/configuration/gateway"
	"toolgate/internal/platform/apierror"
	"toolgate/internal/platform/jsonapi"
	"toolgate/internal/platform/mcpproto"
	"toolgate/internal/policy"
)

const (
	maxURIBytes          = 8192
	codeResourceNotFound = "resource_not_found"
)

// entriesHandler serves resources, prompts and completion. Every request to an upstream is an invocation of a catalog entry.
type entriesHandler struct{ tools *toolsHandler }

func (h *entriesHandler) registerMethods(methods map[string]method) {
	methods[mcpproto.MethodListResources] = method{serve: h.listResources}
	methods[mcpproto.MethodListTemplates] = method{serve: h.listResources}
	methods[mcpproto.MethodReadResource] = method{serve: h.readResource}
	methods[mcpproto.MethodListPrompts] = method{serve: h.listPrompts}
	methods[mcpproto.MethodGetPrompt] = method{serve: h.getPrompt, requiresName: true}
	methods[mcpproto.MethodComplete] = method{serve: h.completeArgument}
}

func (h *entriesHandler) readResource(r request) (reply, error) {
	if err := r.requireAction(gateway.CallAction); err != nil {
		return reply{}, err
	}
	entry, upstreamURI, err := resolveResource(r.exchange, r.params.URI)
	if err != nil {
		return newResourceErrorReply(r, err)
	}
	r.params.Name, r.params.Arguments = entry.GatewayName, encodeReadArguments(upstreamURI)
	return h.tools.submitCall(r, entry)
}

// newResourceErrorReply returns the error that MCP specifies if err reports that params.uri is unknown, and otherwise err.
func newResourceErrorReply(r request, err error) (reply, error) {
	if apiErr := apierror.From(err); apiErr != nil && apiErr.Code == codeResourceNotFound {
		return r.newErrorReply(rpcError{Code: getResourceNotFoundCode(r), Message: apiErr.Message, Data: errorData{ReasonCode: apiErr.Code, URI: r.params.URI}}), nil
	}
	return reply{}, err
}

// resolveResource finds the entry for a URI or URI template. It can return a hidden entry, so that a read is denied with a reason and audited.
func resolveResource(x *exchange, uri string) (_ *catalog.Tool, upstreamURI string, _ error) {
	if uri == "" || len(uri) > maxURIBytes {
		return nil, "", toInBandError(newInvalidParamsError("A URI must have 1 to %d bytes", maxURIBytes))
	}
	if ambiguousURIPattern.MatchString(uri) {
		return nil, "", toInBandError(newInvalidParamsError(`A URI must not have a ".." path segment, a control character, or a leading or trailing space`))
	}
	mapper := newURIMapper(x)
	entry, upstreamURI := mapper.resolveURI(uri)
	if len(mapper.visible) == 0 && entry == nil {
		entry = findOnlyUserOfScheme(mapper.all, uri)
	}
	if entry == nil {
		return nil, "", apierror.New(apierror.KindInBand, codeResourceNotFound, "Resource not found. Use a URI as this gateway listed or returned it")
	}
	return entry, selectStricterSpelling(x, entry, upstreamURI), nil
}

// selectStricterSpelling returns the normalized form of upstreamURI if the rules restrict that form more, so that another spelling
// cannot bypass them. Otherwise it returns upstreamURI, because a server may compare URIs as text.
func selectStricterSpelling(x *exchange, entry *catalog.Tool, upstreamURI string) string {
	normalized := normalizeURI(upstreamURI)
	if normalized == upstreamURI || previewEffect(x, entry, encodeReadArguments(upstreamURI)) == policy.Deny ||
		previewEffect(x, entry, encodeReadArguments(normalized)) == policy.Allow {
		return upstreamURI
	}
	return normalized
}

func getResourceNotFoundCode(r request) int64 {
	if r.isModern() {
		return mcpproto.CodeInvalidParams
	}
	return mcpproto.CodeLegacyResourceNotFound
}

// encodeReadArguments returns the arguments of a read, which are also its params.
func encodeReadArguments(upstreamURI string) jsontext.Value {
	return jsonapi.MustMarshal(mcpproto.ResourceParams{URI: upstreamURI})
}

// previewEffect returns the effect that the rules would have on the caller's invocation of entry with arguments.
func previewEffect(x *exchange, entry *catalog.Tool, arguments jsontext.Value) policy.Effect {
	return x.snapshot.Engine.Decide(policy.Call{Tool: &entry.Tool, Caller: x.snapshot.BuildCaller(x.Actor), Arguments: arguments}, time.Now()).Effect
}
